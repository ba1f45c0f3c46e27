"""The native kernels for training on a CPU in float32, as functions of tensors. `csrc/training.h` has their arithmetic.

Each fuses several of PyTorch's passes over memory. Its caller has the plain form, and chooses by `kernels_for`.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ipu_t5.core import gpu_paths
from ipu_t5.core.probes import Results, probe, trial_inputs, with_gradients
from ipu_t5.core.torch_defaults import autocast_dtype
from ipu_t5.nn.kernels import native
from ipu_t5.nn.kernels.native import Kernels

GATED_ACTIVATIONS = ("gelu_tanh", "silu")
_TASK_ELEMENTS = 2**16  # Tasks depend on the shape alone, so that threads change no sum's order.
_TASK_MULTIPLICATIONS = 2**20  # The least of a product that is worth a thread.


def kernels_for(*matrices: Tensor) -> Kernels | None:
    """The kernels to run on these, or None if any isn't a float32 matrix on a CPU, or there are none that work."""
    for x in matrices:
        if not (x.is_cpu and x.dtype == torch.float32 and x.dim() == 2) or gpu_paths.is_gpu(x.device):
            return None
        if type(x) not in (Tensor, torch.nn.Parameter) or not x.numel():  # A subclass may have no memory of its own.
            return None
    kernels = None if autocast_dtype(matrices[0].device) else next(filter(_kernels_work, native.candidates()), None)
    # A step goes back and forth between these and torch's, so two pools of threads would spin on each other's cores.
    return kernels if kernels and native.shares_threads(kernels, torch.get_num_threads()) else None


def kernels_for_training(*matrices: Tensor) -> Kernels | None:
    """`kernels_for`, in a pass that takes gradients."""
    return kernels_for(*matrices) if torch.is_grad_enabled() else None


def _row_tasks(x: Tensor) -> int:
    return min(len(x), math.ceil(x.numel() / _TASK_ELEMENTS))


def _empty_like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def product(kernels: Kernels, a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """`a @ b`, with no gradient, added to any `total` in place. Either may be transposed."""
    (rows, depth), columns = a.shape, b.shape[1]
    result = a.new_empty(rows, columns) if total is None else total
    if len(b) != depth or result.shape != (rows, columns) or not result.is_contiguous():
        raise RuntimeError(f"A matrix of {list(a.shape)} can't be multiplied by one of {list(b.shape)}.")
    tasks = max(1, min(torch.get_num_threads(), rows * depth * columns // _TASK_MULTIPLICATIONS))
    kernels.run("product", tasks, [a, b, result], [total is not None, _tasks_across(rows, columns, tasks)])
    return result


@functools.lru_cache(maxsize=256)
def _tasks_across(rows: int, columns: int, tasks: int) -> int:
    """The width of the grid of tasks that reads the least. A task copies its columns, so they count double."""
    widths = [across for across in range(1, tasks + 1) if tasks % across == 0]
    return min(widths, key=lambda across: rows * across / tasks + 2 * columns / across)


class RMSNorm(torch.autograd.Function):
    """RMSNorm of [tokens, d_model], in one pass each way."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x, weight = x.contiguous(), weight.contiguous()
        result, scale = _empty_like(x), x.new_empty(len(x), 1)
        kernels.run("norm", _row_tasks(x), [x, weight[None], result, scale], [epsilon])
        ctx.kernels = kernels
        ctx.save_for_backward(x, weight, scale)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        grad_x, parts = _empty_like(x), x.new_empty(_row_tasks(x), x.shape[1])
        ctx.kernels.run("norm_backward", len(parts), [x, weight[None], gradient.contiguous(), scale, grad_x, parts])
        return None, grad_x, parts.sum(0), None


class GatedActivation(torch.autograd.Function):
    """`activation(x) * gate * masks[example_of_token]`, which keeps only its inputs."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, activation: str, x: Tensor, gate: Tensor, masks: Tensor, example_of_token: Tensor
    ) -> Tensor:
        inputs = [x.contiguous(), gate.contiguous(), masks.contiguous(), example_of_token[:, None]]
        ctx.kernels, ctx.numbers = kernels, [native.ACTIVATIONS.index(activation)]
        ctx.save_for_backward(*inputs)
        result = _empty_like(x)
        kernels.run("gate", _row_tasks(x), [*inputs, result], ctx.numbers)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        results = _empty_like(gradient), _empty_like(gradient)
        views = [*ctx.saved_tensors, gradient.contiguous(), *results]
        ctx.kernels.run("gate_backward", _row_tasks(gradient), views, ctx.numbers)
        return None, None, *results, None, None


class ResidualDropout(torch.autograd.Function):
    """`residual + x * masks[example_of_token]`"""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, residual: Tensor, x: Tensor, masks: Tensor, example_of_token: Tensor
    ) -> Tensor:
        result, dropout = _empty_like(x), [masks.contiguous(), example_of_token[:, None]]
        kernels.run("dropout", _row_tasks(x), [x.contiguous(), *dropout, residual.contiguous(), result])
        ctx.kernels = kernels
        ctx.save_for_backward(*dropout)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = _empty_like(gradient)
        ctx.kernels.run("dropout", _row_tasks(grad_x), [gradient.contiguous(), *ctx.saved_tensors, None, grad_x])
        return None, gradient, grad_x, None, None


class AttentionSpans:
    """Where each example's queries, keys and scores lie, for examples with these counts of queries and keys."""

    def __init__(self, queries: Sequence[int], keys: Sequence[int]):
        sizes = np.array([queries, keys, np.multiply(queries, keys)], np.int64)
        starts = sizes.cumsum(1) - sizes
        self.table = torch.from_numpy(np.stack([starts[0], sizes[0], starts[1], sizes[1], starts[2]], 1))
        self.totals = sizes.sum(1).tolist()  # Queries, keys, and one head's scores.
        self.longest, self.most_scores = int(sizes[:2].max()), int(sizes[2].max())


class UnpaddedAttention(torch.autograd.Function):
    """Attention within each example, on [tokens, heads, d_kv] with no padding.

    Any `bias` is [heads, 2 * spans.longest - 1], by the key's position less the query's.
    """

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, spans: AttentionSpans, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
    ) -> Tensor:
        heads, (queries, keys, scores) = q.shape[1], spans.totals
        fits = len(q) == queries and k.shape == v.shape == (keys, *q.shape[1:])
        if not fits or (bias is not None and bias.shape != (heads, 2 * spans.longest - 1)):
            raise ValueError("Attention's tensors don't have the lengths of its layout.")
        # Detached, since torch 2.0 can't save a view that was made here when the layer is recomputed.
        inputs = [*(x.detach().contiguous().flatten(1) for x in (q, k, v)), spans.table, q.new_empty(1, heads * scores)]
        result = _empty_like(q)
        views = [*inputs, None if bias is None else bias.contiguous(), result.flatten(1)]
        kernels.run("attention", len(spans.table) * heads, views, [heads])
        ctx.kernels, ctx.spans = kernels, spans
        ctx.save_for_backward(*inputs)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, spans, heads = ctx.saved_tensors, ctx.spans, gradient.shape[1]
        tasks = len(spans.table) * heads
        results = [_empty_like(x) for x in inputs[:3]]
        parts = gradient.new_zeros(tasks, 2 * spans.longest - 1) if ctx.needs_input_grad[5] else None
        views = [*inputs, parts, gradient.contiguous().flatten(1), *results]
        ctx.kernels.run("attention_backward", tasks, views, [heads], spans.most_scores)
        grad_bias = None if parts is None else parts.unflatten(0, (-1, heads)).sum(0)
        return None, None, *(x.unflatten(1, (heads, -1)) for x in results), grad_bias


def loss_and_gradient(
    kernels: Kernels, logits: Tensor, targets: Tensor, weights: Tensor, z_loss: float, smoothing: float
) -> Tensor:
    """Sums the weighted losses, and overwrites contiguous `logits` with the gradient. The others are [tokens, 1]."""
    if targets.min() < 0 or targets.max() >= logits.shape[1]:
        raise IndexError(f"A target is outside the vocabulary of {logits.shape[1]:,} ids.")
    losses = logits.new_empty(len(logits), 1)
    kernels.run("loss", _row_tasks(logits), [logits, targets.long(), weights.float(), losses], [z_loss, smoothing])
    return losses.sum()


def square_sums(kernels: Kernels, x: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of a contiguous matrix's squares, for each row and for each column."""
    rows, parts = x.new_empty(len(x), 1), x.new_empty(_row_tasks(x), x.shape[1])
    kernels.run("square_sums", len(parts), [x, rows, parts])
    return rows[:, 0], parts.sum(0)


def row_norms(kernels: Kernels, x: Tensor, column_scale: Tensor | None = None) -> Tensor:
    """The L2 norms of the rows of a contiguous `x`, times any `column_scale`, [1, columns]. -> [rows, 1]"""
    norms = x.new_empty(len(x), 1)
    kernels.run("row_norms", _row_tasks(x), [x, column_scale, norms], scratch=x.shape[1])
    return norms


def subtract_scaled_(kernels: Kernels, weights: Tensor, x: Tensor, column_scale: Tensor, row_scale: Tensor) -> None:
    """`weights -= x * column_scale * row_scale`, for contiguous matrices, [1, columns] and [rows, 1]."""
    kernels.run("subtract_scaled", _row_tasks(x), [x, column_scale, row_scale, weights])
    weights[:0].zero_()  # Advances its version, by which torch and our caches know that it has changed.


@probe("the native kernels for training")
def _kernels_work(kernels: Kernels) -> Results:
    """The user's compiler built them. The sizes give each kernel whole vectors and a remainder."""
    x, y, weight, bias = trial_inputs((13, 70), (13, 70), (70,), (2, 25))
    examples, spans = torch.zeros(13, dtype=torch.int64), AttentionSpans([13], [13])
    distances = torch.arange(13)[None] - torch.arange(13)[:, None] + 12

    def fused(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        normed = RMSNorm.apply(kernels, x, weight, 1e-6)
        gated = GatedActivation.apply(kernels, "gelu_tanh", normed, y, weight.detach()[None], examples)
        q, k, v = (each.view(13, 2, 35) for each in (gated, x, y))
        attended = UnpaddedAttention.apply(kernels, spans, q, k, v, bias).flatten(1)
        return ResidualDropout.apply(kernels, x, attended, weight.detach()[None], examples)

    def plain(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        normed = x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * weight
        gated = F.gelu(normed, approximate="tanh") * y * weight.detach()
        q, k, v = (each.view(13, 2, 35).transpose(0, 1) for each in (gated, x, y))
        attended = ((q @ k.transpose(1, 2) + bias[:, distances]).softmax(-1) @ v).transpose(0, 1).flatten(1)
        return x + attended * weight.detach()

    logits, updated, row_scale = x.clone(), y.clone(), x[:, :1]
    loss_and_gradient(kernels, logits, examples[:, None], torch.ones_like(row_scale), 0, 0)
    subtract_scaled_(kernels, updated, x, weight[None], row_scale)
    pairs = [
        *zip(with_gradients(fused, x, y, weight, bias), with_gradients(plain, x, y, weight, bias)),
        (product(kernels, x.t(), y), x.t() @ y),
        (logits, x.softmax(1) - F.one_hot(examples, 70)),
        *zip(square_sums(kernels, x), (x.square().sum(1), x.square().sum(0))),
        (row_norms(kernels, x, weight[None]), (x * weight).norm(dim=1, keepdim=True)),
        (updated, y - x * weight * row_scale),
    ]
    return [found for found, _ in pairs], [expected for _, expected in pairs]
