"""Metrics for classification and regression: accuracy, F1 and correlations."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log


def accuracy(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """The share of predictions that equal their targets, as `accuracy`.

    Args:
        targets: The right answer for each example: text, a class index or any other value.
        predictions: The model's answer for each example, in the same form.
    """
    return {"accuracy": 100 * float(sum(target == found for target, found in zip(targets, predictions))) / len(targets)}


def sequence_accuracy(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """The same score as `accuracy`, under the name `sequence_accuracy`.

    Args:
        targets: The right answer for each example: text, a class index or any other value.
        predictions: The model's answer for each example, in the same form.
    """
    return {"sequence_accuracy": accuracy(targets, predictions)["accuracy"]}


def all_match(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """100 if every prediction equals its target and otherwise 0, as `exact_match`.

    Args:
        targets: The right answer for each example: text, a class index or any other value.
        predictions: The model's answer for each example, in the same form.
    """
    return {"exact_match": 100.0 * (list(targets) == list(predictions))}


def f1_score_with_invalid(targets: Sequence[int], predictions: Sequence[int]) -> dict[str, float]:
    """The F1 of class 1, as `f1`.

    Args:
        targets: 0 or 1 for each example.
        predictions: The predicted classes. One that is neither 0 nor 1 counts as the wrong class.
    """
    from sklearn.metrics import f1_score

    valid = [found if found in (0, 1) else 1 - target for target, found in zip(targets, predictions)]
    return {"f1": 100 * float(f1_score(targets, valid, zero_division=0))}


def macro_f1(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """The mean F1 of the classes among the targets, as `macro_f1`.

    Args:
        targets: The right class for each example, as text or an index.
        predictions: The predicted classes. One that no target has is a miss, not a class of its own.
    """
    return {"macro_f1": _mean_f1(targets, predictions, sorted(set(targets)))}


def mean_multiclass_f1(num_classes: int) -> Callable[..., dict[str, float]]:
    """Makes a metric: the mean F1 of class indices, as `mean_3class_f1` for three classes.

    Args:
        num_classes: The classes are 0 to `num_classes` - 1. Any other prediction is a miss.
    """

    def mean_f1(targets: Sequence[int], predictions: Sequence[int]) -> dict[str, float]:
        return {f"mean_{num_classes}class_f1": _mean_f1(targets, predictions, list(range(num_classes)))}

    return mean_f1


def matthews_corrcoef(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """Matthews' correlation, as `matthews_corrcoef`. If either side is constant, it is 0.

    Args:
        targets: The right class for each example, as text or an index.
        predictions: The predicted class for each example, in the same form.
    """
    import sklearn.metrics

    return _correlation("matthews_corrcoef", sklearn.metrics.matthews_corrcoef, targets, predictions)


def pearson_corrcoef(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """Pearson's correlation, as `pearson_corrcoef`. If either side is constant, it is 0.

    Args:
        targets: The right number for each example, or text that spells it.
        predictions: The predicted numbers, likewise. Text that isn't a number counts as -1.
    """
    from scipy.stats import pearsonr

    return _correlation("pearson_corrcoef", lambda x, y: pearsonr(x, y)[0], *_numbers(targets, predictions))


def spearman_corrcoef(targets: Sequence[Any], predictions: Sequence[Any]) -> dict[str, float]:
    """Spearman's rank correlation, as `spearman_corrcoef`. If either side is constant, it is 0.

    Args:
        targets: The right number for each example, or text that spells it.
        predictions: The predicted numbers, likewise. Text that isn't a number counts as -1.
    """
    from scipy.stats import spearmanr

    return _correlation("spearman_corrcoef", lambda x, y: spearmanr(x, y)[0], *_numbers(targets, predictions))


def finite_number(value: Any, default: float) -> float:
    """The value as a finite float, or `default`. One prediction of "nan" would spoil a whole correlation."""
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
    """A correlation, or 0, which is chance, if a side is constant. That gives NaN, which isn't JSON and has no rank."""
    for side, values in (("prediction", predictions), ("target", targets)):
        if len(set(values)) == 1:
            log.warning(f"Every {side} is the same, so {name} is undefined. It is reported as 0.")
            return {name: 0.0}
    return {name: 100 * float(compute(targets, predictions))}
