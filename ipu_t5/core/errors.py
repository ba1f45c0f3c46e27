"""Errors that a user can fix. Each message names the cause and the remedy."""

from __future__ import annotations

import difflib
from typing import Iterable


class UserError(ValueError):
    """Bad input or settings. The command line prints these without a traceback."""


class NotFoundError(UserError, FileNotFoundError):
    """A file, folder, checkpoint or hub model that isn't there."""


class WriteError(UserError, OSError):
    """A file of a run that couldn't be written, as on a full disk."""


class NoMemoryError(UserError):
    """A step that doesn't fit on the device, and has changed no weight."""


class NotFiniteError(UserError):
    """A loss, gradient or weight that is infinite or NaN."""

    finding = ""  # What isn't finite, and at which step.

    @classmethod
    def unsaved(cls, finding: str) -> NotFiniteError:
        """The error for a run that stops without saving. `finding` is such as "The loss at step 3 is nan"."""
        error = cls(
            f"{finding}, so training stopped without saving. "
            "Resume from the last checkpoint with a lower learning rate, or with precision='float32'."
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
