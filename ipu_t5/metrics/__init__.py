"""Metrics in seqio's form, under the T5 library's names.

Each returns a dict of scores by name, and all scores but the loss are percentages. Each imports its library when it is
first called: together they take seconds to load.
"""

from __future__ import annotations

from typing import Iterable, Sequence

from ipu_t5.core.checks import check_choice
from ipu_t5.core.errors import UserError
from ipu_t5.metrics.classification import (
    accuracy,
    all_match,
    f1_score_with_invalid,
    macro_f1,
    matthews_corrcoef,
    mean_multiclass_f1,
    pearson_corrcoef,
    sequence_accuracy,
    spearman_corrcoef,
)
from ipu_t5.metrics.groups import Metric, deduplicate_metric, mean_group_metric, multirc_f1_over_all_answers
from ipu_t5.metrics.json_objects import json_exact_match, json_f1, json_validity
from ipu_t5.metrics.ranking import mean_average_precision, mean_reciprocal_rank, ndcg
from ipu_t5.metrics.text import bleu, chrf, rouge, squad, token_loss, trivia_qa

__all__ = [
    "Metric",
    "accuracy",
    "all_match",
    "as_metrics",
    "bleu",
    "chrf",
    "deduplicate_metric",
    "f1_score_with_invalid",
    "json_exact_match",
    "json_f1",
    "json_validity",
    "macro_f1",
    "matthews_corrcoef",
    "mean_average_precision",
    "mean_group_metric",
    "mean_multiclass_f1",
    "mean_reciprocal_rank",
    "metric_name",
    "multirc_f1_over_all_answers",
    "ndcg",
    "pearson_corrcoef",
    "rouge",
    "sequence_accuracy",
    "spearman_corrcoef",
    "squad",
    "token_loss",
    "trivia_qa",
]

# Those that take text, and so suit `add_task`.
_BY_NAME: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (
        accuracy,
        sequence_accuracy,
        macro_f1,
        matthews_corrcoef,
        pearson_corrcoef,
        spearman_corrcoef,
        bleu,
        chrf,
        rouge,
        squad,
        json_validity,
        json_exact_match,
        json_f1,
    )
}


def as_metrics(metrics: Sequence[str | Metric] | str | Metric) -> list[Metric]:
    """The metric functions for `add_task`'s `metrics`.

    Args:
        metrics: A built-in metric's name, a seqio metric function, or a list of those.
    """
    listed = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
    if not isinstance(listed, Iterable):
        raise UserError(f"metrics must be a name, a function or a list of those, not {metrics!r}. For none, give [].")
    return [
        metric if callable(metric) else _BY_NAME[check_choice("A metric", metric, list(_BY_NAME))] for metric in listed
    ]


def metric_name(metric: Metric) -> str | None:
    """The name by which `add_task` knows a metric, or None if it has none.

    Args:
        metric: A metric function.
    """
    return next((name for name, known in _BY_NAME.items() if known is metric), None)
