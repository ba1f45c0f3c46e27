"""The check that comes between a step's backward pass and its update."""

from __future__ import annotations

import math
from typing import Iterable

import torch
from torch import Tensor

from ipu_t5.core.errors import NotFiniteError

_LEAST_LOSS_SCALE = 2.0**-10


def gradient_norm(parameters: Iterable[Tensor]) -> float:
    """It overflows where an optimizer's squares would, even if each element is finite."""
    gradients = [parameter.grad.float() for parameter in parameters if parameter.grad is not None]
    return float(torch.stack(torch._foreach_norm(gradients)).norm()) if gradients else 0.0


def check_finite_step(step: int, loss: float, norm: float, loss_scale: float | None) -> None:
    """In float16 an overflow is routine: the step is skipped and the `loss_scale` lowered, as long as that can help."""
    if not math.isfinite(loss):
        raise NotFiniteError.unsaved(f"The loss at step {step} is {loss}")
    if not math.isfinite(norm) and (loss_scale is None or loss_scale < _LEAST_LOSS_SCALE):
        raise NotFiniteError.unsaved(f"The gradient at step {step} isn't finite")
