"""Cells as JSON text, for a column of objects and for a template that spells JSON."""

from __future__ import annotations

import datetime
import decimal
import json
import math
import numbers
from typing import Any, Mapping

import numpy as np

from ipu_t5.data.tables.table import ErrorCell, Problem

LISTS = (list, tuple, np.ndarray)


class JsonLiteral(str):
    """A number or a boolean from a JSON file, as it was typed."""


def holds_objects(value: Any) -> bool:
    """Whether it is an object, or a list with one somewhere in it."""
    return isinstance(value, Mapping) or (isinstance(value, LISTS) and any(map(holds_objects, value)))


def json_text(value: Any) -> str:
    """The value as `json.dumps(value, ensure_ascii=False)` writes it. NaN is null, and a date is in ISO's form.

    Raises:
        ValueError: JSON has no form for a part of it. The message is the end of a sentence about the cell.
    """
    if isinstance(value, Problem):
        raise ValueError(f"is in doubt: {value}")
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json_text(str(key))}: {json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, LISTS):
        return "[" + ", ".join(map(json_text, value)) + "]"
    if isinstance(value, JsonLiteral):
        if "Infinity" not in value:
            return str(value)
    elif isinstance(value, (bool, np.bool_)):
        return json.dumps(bool(value))
    elif value is None or isinstance(value, ErrorCell):
        return "null"
    elif isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    elif isinstance(value, (numbers.Real, decimal.Decimal, datetime.date, datetime.time)):
        if value != value:  # NaN, or pandas' NaT.
            return "null"
        if isinstance(value, (datetime.date, datetime.time)):
            return json.dumps(value.isoformat())
        if value not in (math.inf, -math.inf):
            return str(value)
    raise ValueError(f"holds {value!r:.80}, which JSON can't")
