"""Errors that a user can fix. Each message names the cause and the remedy."""

from __future__ import annotations

import difflib
import enum
from typing import Iterable, Sequence

from ipu_t5.core.escaping import printable

ONE_INPUT_IS_TOO_LARGE = (
    "The GPU ran out of memory, even for one input at a time. Shorten the longest input, lower beam_size or "
    "max_length, free the GPU's memory, or if it ran in float32, use precision='float16'."
)


class UserError(ValueError):
    """Bad input or settings. The command line prints these without a traceback."""

    def __str__(self) -> str:
        return printable(super().__str__())


class UnknownArgumentError(UserError, TypeError):
    """A keyword that a call doesn't take."""


class NotFoundError(UserError, FileNotFoundError):
    """A file, folder, checkpoint or hub model that isn't there."""


class WriteError(UserError, OSError):
    """A file that couldn't be written, as on a full disk."""


class NotInstalledError(UserError, ImportError):
    """A library that a feature needs, and that isn't installed."""


class NoMemoryError(UserError):
    """A step that doesn't fit on the device, and has changed no weight."""


class NotFiniteError(UserError):
    """A loss, gradient or weight that is infinite or NaN."""

    finding = ""  # What isn't finite, and at which step.

    @classmethod
    def without_saving(cls, finding: str) -> NotFiniteError:
        """The error for a run that stops without saving. `finding` is such as "The loss at step 3 is nan"."""
        error = cls(
            f"{finding}, so training stopped without saving. "
            "Resume from the last checkpoint with a lower learning rate, or if it ran in 16 bits, in float32."
        )
        error.finding = finding
        return error


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Returns a sentence with the choices nearest to `name`, led by a space, or "" if none is near."""
    near = difflib.get_close_matches(name, list(choices), n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def first_line(error: BaseException) -> str:
    """Shortens another library's error for quoting in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class Remedy(enum.Enum):
    """A change of settings whose names differ between front doors. Its value words it for an estimator's user."""

    FLOAT16 = "precision='float16'"
    NO_CLIPPING = "max_grad_norm=None"
    SMALLER_BATCHES = "a smaller micro_batch_size, inference_batch_size, sequence_length or matmul_proportion"
    MATCH_IPUS = "IPUEstimator's ipus to match it"
    SIMULATE_IPUS = "target='ipu_model' to simulate IPUs on the CPU"
    REHEARSE = "IPUEstimator(target='rehearsal') to try the settings without an IPU"


class DeviceError(UserError):
    """A device that is missing or too small."""

    cause = ""  # Whole sentences.
    remedies: Sequence[Remedy | str] = ()  # Alternatives, each of which can follow "Use".

    @classmethod
    def of(cls, cause: str, remedies: Sequence[Remedy | str]) -> DeviceError:
        phrases = [remedy.value if isinstance(remedy, Remedy) else remedy for remedy in remedies]
        error = cls(f"{cause} Use {' or '.join(phrases)}.")
        error.cause = cause
        error.remedies = remedies
        return error
