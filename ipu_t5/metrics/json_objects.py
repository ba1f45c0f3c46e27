"""Metrics for outputs that are JSON: validity, exact match and F1 over fields."""

from __future__ import annotations

import collections
import json
from typing import Any, Iterator, Sequence

from ipu_t5.core.errors import UserError

_INVALID = object()


def json_validity(targets: Sequence[Any], predictions: Sequence[str]) -> dict[str, float]:
    """The share of predictions that are JSON, as `json_validity`.

    Args:
        targets: Not used.
        predictions: The model's text for each example.
    """
    return {"json_validity": 100 * sum(_parsed(text) is not _INVALID for text in predictions) / len(predictions)}


def json_exact_match(targets: Sequence[str | Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    """The share of predictions with their target's value, whatever the spacing or key order, as `json_exact_match`.

    Args:
        targets: JSON text for each example, or a list of such texts, of which any may match.
        predictions: The model's text for each example.
    """
    right = sum(_parsed(text) in _references(target) for target, text in zip(targets, predictions))
    return {"json_exact_match": 100 * right / len(targets)}


def json_f1(targets: Sequence[str | Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    """F1 over the fields of all examples together, as `json_f1`.

    A field is a string, number, boolean, null or empty container, with the keys that lead to it. Its place in a list
    doesn't count. A prediction that isn't JSON has no fields.

    Args:
        targets: JSON text for each example, or a list of such texts, of which the nearest counts.
        predictions: The model's text for each example.
    """
    shared = total = 0
    for target, text in zip(targets, predictions):
        found = collections.Counter(_fields(_parsed(text)))
        wanted = (collections.Counter(_fields(reference)) for reference in _references(target))
        counts = [(sum((found & each).values()), sum((found + each).values())) for each in wanted]
        own_shared, own_total = max(counts, key=lambda pair: pair[0] / pair[1])
        shared, total = shared + own_shared, total + own_total
    return {"json_f1": 100 * 2 * shared / total}


def _references(target: str | Sequence[str]) -> list[Any]:
    values = [_parsed(text) for text in ([target] if isinstance(target, str) else target)]
    if _INVALID in values:
        raise UserError(f"The target {target!r:.80} isn't JSON. Mend it, or use a metric of text, such as accuracy.")
    return values


def _parsed(text: str) -> Any:
    """The text's value, or `_INVALID`. Booleans become bytes, since Python takes True for 1."""
    try:
        return _with_distinct_booleans(json.loads(text, parse_constant=int))  # `int` refuses NaN, which isn't JSON.
    except (ValueError, RecursionError):
        return _INVALID


def _with_distinct_booleans(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_distinct_booleans(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_distinct_booleans(item) for item in value]
    return str(value).encode() if isinstance(value, bool) else value


def _fields(value: Any, path: tuple[str | None, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if isinstance(value, (dict, list)):
        if not value:
            yield path, type(value)
        for key, item in value.items() if isinstance(value, dict) else ((None, item) for item in value):
            yield from _fields(item, (*path, key))
    elif value is not _INVALID:
        yield path, value
