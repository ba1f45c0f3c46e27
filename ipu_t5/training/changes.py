"""A run's settings as JSON values."""

from __future__ import annotations

import dataclasses
import numbers
import os
from typing import Any, Mapping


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
