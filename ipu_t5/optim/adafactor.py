"""Adafactor's update rule, as Mesh TensorFlow has it, for a stack of whole or sharded parameters.

Its slots are `vr` [rows] and `vc` [columns] for a factored matrix, `v` for any other tensor, and `m` with momentum.
On a CPU, memory traffic is its whole cost. So it works in the gradients' storage, and applies the scale of each row
and of each tensor in the same pass as it changes the weights.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ipu_t5.optim.multi_tensor import Chunk, stack


def adafactor_update(
    chunk: Chunk,
    *,
    multiply_by_parameter_scale: bool,
    beta1: float,
    clipping_threshold: float | None,
    factored: bool,
    epsilon1: float,
    epsilon2: float,
    min_dim_size_to_factor: int,
    decay_exponent: float,
) -> None:
    """Makes one step. The keywords are the fields of `optimizers.Adafactor`."""
    shape = chunk.full_shape
    one_minus_beta2 = chunk.step**-decay_exponent
    updates = stack(chunk.gradients)  # [n, *shape]
    if factored and len(shape) == 2 and min(shape) >= min_dim_size_to_factor:
        scale, column_scale = _factored_scales(chunk, updates, one_minus_beta2, epsilon1)
        updates.mul_(column_scale)
        # [n, rows, 1], with the same norms as `updates * scale`, which is never made.
        measured = torch.linalg.vector_norm(updates, dim=2, keepdim=True).mul_(scale)
    else:
        updates.mul_(chunk.moving_average("v", updates.square().add_(epsilon1), one_minus_beta2).rsqrt())
        scale, measured = updates.new_ones(len(updates), *[1] * len(shape)), updates

    weights = stack(chunk.parameters)
    if multiply_by_parameter_scale:
        update_norms, weight_norms = chunk.norms(measured, weights)  # [n, 1, ...]
        rates = weight_norms.div_(shape.numel() ** 0.5).clamp_(min=epsilon2).mul_(chunk.learning_rate)
    else:
        (update_norms,) = chunk.norms(measured)
        rates = torch.full_like(update_norms, chunk.learning_rate)
    if chunk.weight_decay:
        chunk.subtract(weights, rates * chunk.weight_decay)
    del weights  # It may be a copy.

    if clipping_threshold is not None:  # On each update's root mean square.
        rates.div_(update_norms.div_(shape.numel() ** 0.5 * clipping_threshold).clamp_(min=1))
    scale.mul_(rates)
    if beta1:
        chunk.subtract(chunk.moving_average("m", updates.mul_(scale), 1 - beta1))
    else:
        chunk.subtract(updates, scale)


def _factored_scales(chunk: Chunk, gradients: Tensor, one_minus_beta2: float, epsilon1: float) -> tuple[Tensor, Tensor]:
    """Updates `vr` and `vc`. Returns [n, rows, 1] and [n, 1, columns], whose product is 1 / sqrt(second moment)."""
    num_rows = chunk.full_shape[0]
    squares = gradients * gradients
    rows = chunk.moving_average("vr", squares.mean(2).add_(epsilon1), one_minus_beta2)
    row_totals, column_sums = chunk.sum_over_shards(rows.sum(1, keepdim=True), squares.sum(1))
    columns = chunk.moving_average("vc", column_sums.div_(num_rows).add_(epsilon1), one_minus_beta2)
    return (rows / row_totals.div_(num_rows)).rsqrt_().unsqueeze(2), columns.rsqrt().unsqueeze(1)
