"""Stands in for `t5.evaluation.metrics`. As there, the tokenizers are fixed, and results hold only numbers."""

from __future__ import annotations

import statistics
from typing import Any, Callable, Sequence

from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.metrics import (
    Metric,
    accuracy,
    all_match,
    deduplicate_metric,
    f1_score_with_invalid,
    mean_group_metric,
    multirc_f1_over_all_answers,
    pearson_corrcoef,
    sequence_accuracy,
    spearman_corrcoef,
    text,
)
from ipu_t5.metrics import mean_multiclass_f1 as _mean_multiclass_f1
from ipu_t5.metrics.tokenization import ASCII

__all__ = [
    "accuracy",
    "all_match",
    "bleu",
    "deduplicate_metric",
    "f1_score_with_invalid",
    "mean_group_metric",
    "mean_multiclass_f1",
    "multirc_f1_over_all_answers",
    "pearson_corrcoef",
    "rouge",
    "rouge_mean",
    "sequence_accuracy",
    "sklearn_metrics_wrapper",
    "spearman_corrcoef",
    "squad",
    "trivia_qa",
]
__getattr__ = module_getattr(__name__)


def bleu(targets: Sequence[Any], predictions: Sequence[str], tokenizer: str = "intl") -> dict[str, float]:
    return {"bleu": text.bleu(targets, predictions, tokenizer)["bleu"]}


def squad(targets: Sequence[str | Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    scores = text.squad(targets, predictions, ASCII)
    return {"em": scores["em"], "f1": scores["f1"]}


def trivia_qa(targets: Sequence[str | Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    scores = text.trivia_qa(targets, predictions, ASCII)
    return {"em": scores["em"], "f1": scores["f1"]}


def rouge(
    targets: Sequence[str],
    predictions: Sequence[str],
    score_keys: Sequence[str] = text.ROUGE_KEYS,
    verbose: bool = True,
    **kwargs: Any,
) -> dict[str, float]:
    return text.bootstrapped_f_measures(text.rouge_scores(targets, predictions, score_keys, **kwargs))


def rouge_mean(
    targets: Sequence[str], predictions: Sequence[str], score_keys: Sequence[str] = text.ROUGE_KEYS, **kwargs: Any
) -> dict[str, float]:
    scores = text.rouge_scores(targets, predictions, score_keys, **kwargs)
    return {key: 100 * statistics.fmean(score[key].fmeasure for score in scores) for key in score_keys}


def mean_multiclass_f1(num_classes: int, **metric_fn_kwargs: Any) -> Metric:
    if not metric_fn_kwargs:
        return _mean_multiclass_f1(num_classes)
    options = {"labels": range(num_classes), "average": "macro", **metric_fn_kwargs}
    return sklearn_metrics_wrapper("f1_score", f"mean_{num_classes}class_f1", lambda score: 100 * score, **options)


def sklearn_metrics_wrapper(
    metric_str: str,
    metric_dict_str: str | None = None,
    metric_post_process_fn: Callable[[Any], Any] | None = None,
    **metric_fn_kwargs: Any,
) -> Metric:
    """Makes a seqio metric of the function `metric_str` in `sklearn.metrics`."""
    import sklearn.metrics

    if not hasattr(sklearn.metrics, metric_str):
        raise UserError(f"sklearn.metrics has no {metric_str!r}.{did_you_mean(metric_str, dir(sklearn.metrics))}")

    def metric(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, Any]:
        value = getattr(sklearn.metrics, metric_str)(targets, predictions, **metric_fn_kwargs)
        return {metric_dict_str or metric_str: metric_post_process_fn(value) if metric_post_process_fn else value}

    return metric
