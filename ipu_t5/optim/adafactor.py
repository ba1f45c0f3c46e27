"""Adafactor's update rule, as Mesh TensorFlow has it, for a stack of whole or sharded parameters.

Its slots are `vr` [rows] and `vc` [columns] for a factored matrix, `v` for any other tensor, and `m` with momentum.
On a CPU, memory traffic is its whole cost. So it works in the gradients' storage, and applies the scale of each row
and of each tensor in the same pass as it changes the weights.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ipu_t5.nn.kernels import training
from ipu_t5.nn.kernels.native import Kernels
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
    is_factored = factored and len(shape) == 2 and min(shape) >= min_dim_size_to_factor
    kernels = _native_kernels(chunk) if is_factored and not beta1 else None
    if is_factored:
        scale, column_scale = _factored_scales(chunk, updates, one_minus_beta2, epsilon1, kernels)
        if kernels:  # They scale the columns as they read them.
            row_norms = training.row_norms(kernels, updates[0], column_scale[0])[None]
        else:
            row_norms = torch.linalg.vector_norm(updates.mul_(column_scale), dim=2, keepdim=True)
        measured = row_norms.mul_(scale)  # [n, rows, 1], with the norms of the scaled updates, which are never made.
    else:
        updates.mul_(chunk.moving_average("v", updates.square().add_(epsilon1), one_minus_beta2).rsqrt())
        scale, measured = updates.new_ones(len(updates), *[1] * len(shape)), updates

    weights = stack(chunk.parameters)
    if multiply_by_parameter_scale:
        update_norms, weight_norms = chunk.norms(  # [n, 1, ...]
            measured, training.row_norms(kernels, weights[0])[None] if kernels else weights
        )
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
    elif kernels:
        training.subtract_scaled_(kernels, chunk.parameters[0], updates[0], column_scale[0], scale[0])
    else:
        chunk.subtract(updates, scale)


def _native_kernels(chunk: Chunk) -> Kernels | None:
    """The native kernels, for a chunk that is one contiguous matrix."""
    matrices = [*chunk.parameters, *chunk.gradients]
    is_suitable = len(matrices) == 2 and all(matrix.is_contiguous() for matrix in matrices)
    return training.kernels_for(*matrices) if is_suitable else None


def _factored_scales(
    chunk: Chunk, gradients: Tensor, one_minus_beta2: float, epsilon1: float, kernels: Kernels | None
) -> tuple[Tensor, Tensor]:
    """Updates `vr` and `vc`. Returns [n, rows, 1] and [n, 1, columns], whose product is 1 / sqrt(second moment)."""
    num_rows, num_columns = chunk.full_shape
    if kernels:
        row_sums, column_sums = (sums[None] for sums in training.square_sums(kernels, gradients[0]))
    else:
        squares = gradients * gradients
        row_sums, column_sums = squares.sum(2), squares.sum(1)
    rows = chunk.moving_average("vr", row_sums.div_(num_columns).add_(epsilon1), one_minus_beta2)
    row_totals, column_sums = chunk.sum_over_shards(rows.sum(1, keepdim=True), column_sums)
    columns = chunk.moving_average("vc", column_sums.div_(num_rows).add_(epsilon1), one_minus_beta2)
    return (rows / row_totals.div_(num_rows)).rsqrt_().unsqueeze(2), columns.rsqrt().unsqueeze(1)
