"""Metrics for rankings, as trec_eval defines them. Each is a mean over queries, where one with no answer is 0.

Of documents with equal scores, the less relevant ranks first. So the order in which they are given earns nothing.
"""

from __future__ import annotations

import statistics
from typing import Callable, Sequence

import numpy as np

from ipu_t5.core.checks import check_int
from ipu_t5.core.errors import UserError

PerQuery = Sequence[Sequence[float]]


def mean_average_precision(targets: PerQuery, predictions: PerQuery, k: int | None = None) -> dict[str, float]:
    """The mean over queries of the average precision, as `map`, or with a cutoff of 10, `map@10`.

    Args:
        targets: For each query, each document's relevance. Any above 0 is relevant.
        predictions: For each query, each document's score, as `TextModel.rank` gives them.
        k: Counts only so many of the best documents.
    """

    def average_precision(grades: np.ndarray) -> float:
        ranks = np.flatnonzero(grades[:k]) + 1
        return (np.arange(1, len(ranks) + 1) / ranks).sum() / np.count_nonzero(grades)

    return _mean_over_queries("map", average_precision, targets, predictions, k)


def mean_reciprocal_rank(targets: PerQuery, predictions: PerQuery, k: int | None = None) -> dict[str, float]:
    """The mean over queries of 1 / the rank of the first relevant document, as `mrr`, or with a cutoff, `mrr@10`.

    Args:
        targets: For each query, each document's relevance. Any above 0 is relevant.
        predictions: For each query, each document's score, as `TextModel.rank` gives them.
        k: Counts only so many of the best documents.
    """

    def reciprocal_rank(grades: np.ndarray) -> float:
        return 1 / (np.flatnonzero(grades)[0] + 1) if grades[:k].any() else 0.0

    return _mean_over_queries("mrr", reciprocal_rank, targets, predictions, k)


def ndcg(targets: PerQuery, predictions: PerQuery, k: int | None = None) -> dict[str, float]:
    """The mean over queries of the normalized discounted cumulative gain, as `ndcg`, or with a cutoff, `ndcg@10`.

    Args:
        targets: For each query, each document's relevance, which is its gain. One below 0 counts as 0.
        predictions: For each query, each document's score, as `TextModel.rank` gives them.
        k: Counts only so many of the best documents.
    """

    def gain(grades: np.ndarray) -> float:
        return (grades / np.log2(np.arange(len(grades)) + 2))[:k].sum()

    return _mean_over_queries("ndcg", lambda grades: gain(grades) / gain(-np.sort(-grades)), targets, predictions, k)


def _mean_over_queries(
    name: str, measure: Callable[[np.ndarray], float], targets: PerQuery, predictions: PerQuery, k: int | None
) -> dict[str, float]:
    """`measure` takes one query's relevance grades, best score first, of which some are above 0."""
    if k is not None:
        name = f"{name}@{check_int('k', k)}"
    targets, predictions = list(targets), list(predictions)
    if len(targets) != len(predictions) or not targets:
        raise UserError(
            f"{name} got targets for {len(targets)} queries and predictions for {len(predictions)}. "
            "Give both for each query, and at least one query."
        )
    ranked = [_ranked_grades(name, index, *query) for index, query in enumerate(zip(targets, predictions))]
    return {name: 100 * statistics.fmean(measure(grades) if grades.any() else 0.0 for grades in ranked)}


def _ranked_grades(name: str, query: int, relevance: Sequence[float], predicted: Sequence[float]) -> np.ndarray:
    grades, scores = _numbers(name, query, relevance), _numbers(name, query, predicted)
    if len(grades) != len(scores):
        raise UserError(
            f"For {name}, query {query} has {len(grades)} targets and {len(scores)} predictions. "
            "Give both for each of its documents."
        )
    return grades.clip(min=0)[np.lexsort((grades, -scores))]


def _numbers(name: str, query: int, values: Sequence[float]) -> np.ndarray:
    try:
        numbers = np.array(values, np.float64)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if numbers.ndim != 1 or np.isnan(numbers).any():
        raise UserError(
            f"{name} needs a list of numbers for each query, one for each document. Query {query} has {values!r:.80}."
        )
    return numbers
