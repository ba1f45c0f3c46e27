"""A model's loss, row by row.

Transformers' models return a mean over the batch, in which padding rows would count, from a `cross_entropy` that an IPU
can't weigh or smooth. Where that matters, the loss is worked out from the logits instead, by the formula that agrees
with the model's own.
"""

from __future__ import annotations

import contextlib
import math
from typing import Callable, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from ipu_t5.models.losses import token_losses

IGNORE_INDEX = -100  # A label that adds nothing to the loss.


class LossFormula(NamedTuple):
    """One way to compute a loss from logits and labels."""

    rows: Callable[[Tensor, Tensor, float], Tensor]  # Logits, labels and smoothing -> [rows], each row's summed loss.
    count: Callable[[Tensor], int]  # Labels -> what the sum is divided by.
    smooths: bool = False  # Whether it supports label smoothing.


def count_labels(labels: Tensor) -> int:
    """The labels that aren't ignored, or for floating-point labels, the rows."""
    return len(labels) if labels.is_floating_point() else int((labels != IGNORE_INDEX).sum())


def _cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    labels = labels.reshape(logits.shape[:-1])
    losses = token_losses(logits, labels.clamp(min=0), label_smoothing=smoothing) * (labels != IGNORE_INDEX).float()
    return losses.reshape(len(losses), -1).sum(1)


def _next_token_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    return _cross_entropy(logits[:, :-1], labels[:, 1:], smoothing)


def _squared_error(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    errors = (logits.float() - labels.float().reshape(logits.shape)).reshape(len(logits), -1)
    return (errors * errors).mean(1)


def _binary_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    logits = logits.float()
    return (F.softplus(logits) - logits * labels.float().reshape(logits.shape)).reshape(len(logits), -1).mean(1)


CROSS_ENTROPY = LossFormula(_cross_entropy, count_labels, smooths=True)
_FORMULAS = (
    CROSS_ENTROPY,
    LossFormula(_next_token_cross_entropy, lambda labels: count_labels(labels[:, 1:]), smooths=True),
    LossFormula(_squared_error, len),
    LossFormula(_binary_cross_entropy, len),
)


def matching_formula(loss: Tensor, logits: Tensor, labels: Tensor) -> LossFormula | None:
    """The formula that gives `loss`, if any does."""
    losses = {}
    for formula in _FORMULAS:
        with contextlib.suppress(RuntimeError, IndexError):  # The shapes or types aren't this formula's.
            losses[formula] = float(formula.rows(logits, labels, 0.0).sum()) / max(formula.count(labels), 1)
    near = [formula for formula in losses if math.isclose(losses[formula], float(loss), rel_tol=1e-4, abs_tol=1e-6)]
    return min(near, key=lambda formula: abs(losses[formula] - float(loss)), default=None)
