"""MAP, MRR and nDCG, against trec_eval and scikit-learn."""

import statistics

import numpy as np
import pytest

from ipu_t5 import UserError
from ipu_t5.metrics import mean_average_precision, mean_reciprocal_rank, ndcg

_GENERATOR = np.random.default_rng(0)
SIZES = _GENERATOR.integers(1, 20, 60)
GRADES = [_GENERATOR.choice([0, 0, 0, 0, 1, 2, 3], size).tolist() for size in SIZES]
SCORES = [_GENERATOR.permutation(size).astype(float).tolist() for size in SIZES]


@pytest.mark.parametrize(
    "metric, k, name, theirs",
    [
        (mean_average_precision, None, "map", "map"),
        (mean_average_precision, 5, "map@5", "map_cut_5"),
        (mean_reciprocal_rank, None, "mrr", "recip_rank"),
        (mean_reciprocal_rank, 1, "mrr@1", "success_1"),
        (ndcg, None, "ndcg", "ndcg"),
        (ndcg, 5, "ndcg@5", "ndcg_cut_5"),
    ],
)
def test_each_is_trec_evals(metric, k, name, theirs):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    qrels, run = (
        {str(query): {str(document): value for document, value in enumerate(row)} for query, row in enumerate(rows)}
        for rows in (GRADES, SCORES)
    )
    results = pytrec_eval.RelevanceEvaluator(qrels, {theirs}).evaluate(run)
    assert len(results) == len(GRADES) and not all(map(any, GRADES))
    expected = 100 * statistics.fmean(result[theirs] for result in results.values())
    assert metric(GRADES, SCORES, k) == {name: pytest.approx(expected)}


def test_map_and_ndcg_are_scikit_learns():
    from sklearn.metrics import average_precision_score, ndcg_score

    grades, scores = np.array([[0, 2, 0, 1, 3]]), np.array([[0.3, -1.0, 0.9, 0.5, 0.1]])
    assert ndcg(grades, scores, k=4)["ndcg@4"] == pytest.approx(100 * ndcg_score(grades, scores, k=4))
    expected = 100 * average_precision_score(grades[0] > 0, scores[0])
    assert mean_average_precision(grades, scores)["map"] == pytest.approx(expected)


@pytest.mark.parametrize("metric", [mean_average_precision, mean_reciprocal_rank, ndcg])
def test_equal_scores_gain_nothing_from_the_order_given(metric):
    assert metric([[1, 0, 0]], [[0.5] * 3]) == metric([[0, 0, 1]], [[0.5] * 3]) == metric([[0, 0, 1]], [[3, 2, 1]])


@pytest.mark.parametrize(
    "targets, predictions, message",
    [
        ([], [], "at least one query"),
        ([[1]], [[1], [2]], "targets for 1 queries and predictions for 2"),
        ([[1, 0]], [[1]], "query 0 has 2 targets and 1 predictions"),
        ([1, 0], [0.5, 0.2], "a list of numbers for each query"),
        ([["true"]], [[1]], "a list of numbers for each query"),
        ([[1]], [[float("nan")]], "Query 0 has"),
    ],
)
def test_what_is_no_ranking_is_refused(targets, predictions, message):
    with pytest.raises(UserError, match=message):
        ndcg(targets, predictions)
