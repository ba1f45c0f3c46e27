"""Metrics over rows that belong together. A target is {"value": ..., "group": ...}, a prediction {"value": ...}."""

from __future__ import annotations

import statistics
from typing import Any, Callable, Mapping, Sequence

from ipu_t5.metrics.classification import f1_score_with_invalid
from ipu_t5.metrics.tokenization import tokenizer_name

Metric = Callable[..., Mapping[str, Any]]
GroupedValues = Sequence[Mapping[str, Any]]


def mean_group_metric(
    metric_fn: Metric, group_key: str = "group", value_key: str = "value", return_subgroup_scores: bool = False
) -> Metric:
    """Makes a metric that scores each group alone, and takes the mean.

    Args:
        metric_fn: The metric for one group's values.
        group_key: The key of a target's group.
        value_key: The key of the value to score, in targets and predictions.
        return_subgroup_scores: Add each group's own scores, as "<group>-<name>".
    """

    def mean_over_groups(targets: GroupedValues, predictions: GroupedValues) -> dict[str, Any]:
        groups = _groups(targets, predictions, group_key, value_key)
        scores = {group: metric_fn(*zip(*pairs)) for group, pairs in groups.items()}
        means = {name: _mean([each[name] for each in scores.values()]) for name in next(iter(scores.values()))}
        own = {f"{group}-{name}": value for group, each in scores.items() for name, value in each.items()}
        return {**means, **own} if return_subgroup_scores else means

    return mean_over_groups


def deduplicate_metric(metric_fn: Metric, group_key: str = "group", value_key: str = "value") -> Metric:
    """Makes a metric that scores only the first row of each group.

    Args:
        metric_fn: The metric for those rows' values.
        group_key: The key of a target's group.
        value_key: The key of the value to score, in targets and predictions.
    """

    def once_for_each_group(targets: GroupedValues, predictions: GroupedValues) -> Mapping[str, Any]:
        groups = _groups(targets, predictions, group_key, value_key)
        return metric_fn(*zip(*(first for first, *_ in groups.values())))

    return once_for_each_group


def multirc_f1_over_all_answers(targets: GroupedValues, predictions: GroupedValues) -> dict[str, float]:
    """MultiRC's F1 over all answers, whatever their questions, as `f1`.

    Args:
        targets: For each answer, a dict whose "value" is 0 or 1.
        predictions: The predicted classes, in the same form.
    """
    return f1_score_with_invalid([row["value"] for row in targets], [row["value"] for row in predictions])


def _mean(values: Sequence[Any]) -> float | str:
    """The mean of scores, or of tokenizers' names, their union."""
    if isinstance(values[0], str):
        return tokenizer_name(name for value in values for name in value.split("+"))
    return statistics.fmean(values)


def _groups(
    targets: GroupedValues, predictions: GroupedValues, group_key: str, value_key: str
) -> dict[Any, list[tuple[Any, Any]]]:
    groups: dict[Any, list[tuple[Any, Any]]] = {}
    for target, found in zip(targets, predictions):
        groups.setdefault(target[group_key], []).append((target[value_key], found[value_key]))
    return groups
