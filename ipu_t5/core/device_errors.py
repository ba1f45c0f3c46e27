"""Errors of a device, which keep their remedies apart so that each front door can name its own arguments."""

from __future__ import annotations

import enum
from typing import Sequence

from ipu_t5.core.errors import UserError


class Remedy(enum.Enum):
    """A change of settings whose names differ between front doors. Its value words it for an estimator's user."""

    FLOAT16 = "precision='float16'"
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
