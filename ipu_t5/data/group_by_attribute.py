"""`group_by_attribute`: each attribute's share of the steps, and whose turn is next."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Union

from ipu_t5.core.checks import check_float
from ipu_t5.core.errors import UserError, did_you_mean

Attribute = Union[str, int]
Grouping = Union[bool, str, Mapping[Any, float]]

MAX_ATTRIBUTES = 1000


def in_order(names: Iterable[Attribute]) -> list[Attribute]:
    """Sorted, with numbers first."""
    return sorted(names, key=lambda name: (isinstance(name, str), name))


def check_attribute_count(count: int, task: str) -> None:
    if count > MAX_ATTRIBUTES:
        raise UserError(
            f"{task!r} has over {MAX_ATTRIBUTES:,} attributes, which is the limit for group_by_attribute. "
            "Choose a column or feature whose values recur, or merge the rare ones."
        )


def check_grouping(grouping: Grouping) -> Grouping:
    """Checks the setting `group_by_attribute`, and returns it."""
    if isinstance(grouping, Mapping) and grouping:
        if not sum(check_float(f"The weight of the attribute {name!r}", grouping[name]) for name in grouping):
            raise UserError("Every weight in group_by_attribute is 0. Make one positive.")
    elif not isinstance(grouping, bool) and grouping not in ("equal", "proportional"):
        raise UserError(
            f"group_by_attribute must be True, False, 'proportional' or weights such as {{'formal': 2, 'casual': 1}}, "
            f"not {grouping!r}."
        )
    return grouping


def step_shares(grouping: Grouping, sizes: Mapping[Attribute, float]) -> dict[Attribute, float]:
    """Each attribute's share of the steps, in a fixed order. Those that are given no weight are left out."""
    names = in_order(sizes)
    if isinstance(grouping, Mapping):
        for name in grouping:
            if name not in sizes:
                hint = did_you_mean(str(name), (name for name in names if isinstance(name, str)))
                raise UserError(f"No training row has the attribute {name!r}. Use those of {names!s:.300}.{hint}")
        if missing := [name for name in names if name not in grouping]:
            raise UserError(f"group_by_attribute has no weight for {missing!s:.300}. Give one, or 0 to leave it out.")
        weights = grouping
    else:
        weights = sizes if grouping == "proportional" else dict.fromkeys(names, 1)
    total = sum(weights.values())
    return {name: weights[name] / total for name in names if weights[name]}


def next_attribute(shares: Mapping[Attribute, float], turns: Mapping[Attribute, int]) -> Attribute:
    """The attribute that is furthest behind its share. Even the rarest has a turn in the first round."""
    return min(shares, key=lambda name: turns[name] / shares[name])
