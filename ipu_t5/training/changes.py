"""A run's settings as JSON values, and what follows when it resumes with others."""

from __future__ import annotations

import dataclasses
import numbers
import os
from typing import Any, Mapping

from ipu_t5.messages import log

_OTHER_STEPS = (
    "The data goes on from the same place, but a step now holds another number of examples. Steps, the schedule and "
    "the learning rate aren't rescaled to match."
)
_EFFECTS = {
    "batch_size": _OTHER_STEPS,
    "pack": _OTHER_STEPS,
    "sequence_length": "The data goes on from the same place, cut to the new lengths.",
    "optimizer": "It goes on from its saved state, with the new settings.",
    "learning_rate_schedule": "The new one is read at the run's step, so a warm-up that lies behind isn't repeated.",
    "objective": "Losses from here on don't compare with earlier ones.",
    "dropout_rate": "Training losses from here on don't compare with earlier ones.",
    "variable_filter": "Parameters that weren't trained before start with fresh optimizer state.",
}


def plain(value: Any) -> Any:
    """A JSON value that is the same in every process. A configured object becomes text, such as "AdamW(eps=1e-08)"."""
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (
            f"{each.name}={plain(getattr(value, each.name))!r}" for each in dataclasses.fields(value) if each.repr
        )
        return f"{type(value).__name__}({', '.join(fields)})"
    return getattr(value, "__name__", type(value).__name__)


def report_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Takes `plain` settings. The stream reports changes in the data, and the estimator another kind of optimizer."""
    for name, effect in _EFFECTS.items():
        if name not in before or name not in now or before[name] == now[name]:
            continue
        if name == "optimizer" and str(before[name]).partition("(")[0] != str(now[name]).partition("(")[0]:
            continue
        log.warning(f"{name} was {_shown(before[name])}, and is now {_shown(now[name])}. {effect}")


def _shown(value: Any) -> str:
    return "the default" if value is None else str(value)
