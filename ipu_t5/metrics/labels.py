"""Metrics for classes and numbers."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log


def accuracy(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """Exact match."""
    return {"accuracy": 100 * float(sum(target == found for target, found in zip(targets, predictions))) / len(targets)}


def sequence_accuracy(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    return {"sequence_accuracy": accuracy(targets, predictions)["accuracy"]}


def all_match(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """All or nothing."""
    return {"exact_match": 100.0 * (list(targets) == list(predictions))}


def f1_score_with_invalid(targets: Sequence[int], predictions: Sequence[int]) -> dict[str, float]:
    """F1 of class 1. A prediction that is neither 0 nor 1 counts as the wrong class."""
    from sklearn.metrics import f1_score

    valid = [found if found in (0, 1) else 1 - target for target, found in zip(targets, predictions)]
    return {"f1": 100 * float(f1_score(targets, valid, zero_division=0))}


def macro_f1(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """The mean F1 of the classes among the targets. Any other text is a miss, not a class of its own."""
    return {"macro_f1": _mean_f1(targets, predictions, sorted(set(targets)))}


def mean_multiclass_f1(num_classes: int) -> Callable[..., dict[str, float]]:
    def mean_f1(targets: Sequence[int], predictions: Sequence[int]) -> dict[str, float]:
        return {f"mean_{num_classes}class_f1": _mean_f1(targets, predictions, list(range(num_classes)))}

    return mean_f1


def matthews_corrcoef(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    import sklearn.metrics

    return _correlation("matthews_corrcoef", sklearn.metrics.matthews_corrcoef, targets, predictions)


def pearson_corrcoef(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """Takes numbers, or text. A prediction that isn't a number counts as -1."""
    from scipy.stats import pearsonr

    return _correlation("pearson_corrcoef", lambda x, y: pearsonr(x, y)[0], *_numbers(targets, predictions))


def spearman_corrcoef(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """Takes what `pearson_corrcoef` does."""
    from scipy.stats import spearmanr

    return _correlation("spearman_corrcoef", lambda x, y: spearmanr(x, y)[0], *_numbers(targets, predictions))


def finite_number(value: Any, default: float) -> float:
    """Python reads "nan" and "infinity" as numbers, and one such prediction would spoil a whole correlation."""
    try:
        number = float(value)
    except ValueError:
        return default
    return number if math.isfinite(number) else default


def _mean_f1(targets: Sequence[Any], predictions: Sequence[Any], classes: Sequence[Any]) -> float:
    from sklearn.metrics import f1_score

    return 100 * float(f1_score(targets, predictions, labels=classes, average="macro", zero_division=0))


def _numbers(targets: Sequence[Any], predictions: Sequence[Any]) -> tuple[list[float], list[float]]:
    for target in targets:
        if math.isnan(finite_number(target, math.nan)):
            raise UserError(f"A correlation needs numbers, but one target is {target!r:.80}. Choose another metric.")
    return [float(target) for target in targets], [finite_number(found, -1.0) for found in predictions]


def _correlation(
    name: str, compute: Callable[..., Any], targets: Sequence[Any], predictions: Sequence[Any]
) -> dict[str, float]:
    """With a constant side the formula is 0/0. NaN isn't JSON and can't be ranked, so that gives 0, which is chance."""
    for side, values in (("prediction", predictions), ("target", targets)):
        if len(set(values)) == 1:
            log.warning(f"Every {side} is the same, so {name} is undefined. It is reported as 0.")
            return {name: 0.0}
    return {name: 100 * float(compute(targets, predictions))}
