"""torch's multi-tensor operations, which are private, each with the loop that it stands for."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ipu_t5.core.probes import Results, probe, trial_inputs


def multiply_(tensors: list[Tensor], factor: float) -> None:
    """Multiplies each tensor by `factor`, in place."""
    if _foreach_works(tensors[0].device):
        torch._foreach_mul_(tensors, factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def add_(tensors: list[Tensor], others: Sequence[Tensor], alpha: float = 1.0) -> None:
    """Adds `alpha` times each of `others` to its tensor, in place."""
    if _foreach_works(tensors[0].device):
        torch._foreach_add_(tensors, list(others), alpha=alpha)
    else:
        for tensor, other in zip(tensors, others):
            tensor.add_(other, alpha=alpha)


def increment_(tensors: list[Tensor]) -> None:
    """Adds 1 to each tensor, in place."""
    if _foreach_works(tensors[0].device):
        torch._foreach_add_(tensors, 1)
    else:
        for tensor in tensors:
            tensor.add_(1)


def norms(tensors: list[Tensor]) -> Tensor:
    """Each tensor's L2 norm, [tensors]."""
    if _foreach_works(tensors[0].device):
        return torch.stack(torch._foreach_norm(tensors))
    return torch.stack([torch.linalg.vector_norm(tensor) for tensor in tensors])


@probe("multi-tensor operations")
def _foreach_works(device: torch.device) -> Results:
    a, b, other_a, other_b = trial_inputs((4, 3), (5,), (4, 3), (5,), device=device)
    expected = [a * 0.5 - 2 * other_a + 1, b * 0.5 - 2 * other_b + 1]
    tensors = [a, b]
    torch._foreach_mul_(tensors, 0.5)
    torch._foreach_add_(tensors, [other_a, other_b], alpha=-2.0)
    torch._foreach_add_(tensors, 1)
    return [*tensors, *torch._foreach_norm(tensors)], [*expected, *map(torch.linalg.vector_norm, expected)]
