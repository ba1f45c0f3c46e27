"""Sparse kernels for a CPU: a ReLU feed-forward layer that skips its zeros, and attention over listed keys.

In a trained T5 1.0, a token fires about one neuron in twenty. Of the six products in the layer's forward and backward
passes, only the first needs the others. The rest become sums over lists of rows, with the same result.
"""

from __future__ import annotations

import functools
import threading
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_MAX_FIRING = 0.12  # In float32, dense products win from about twice this share.
_MAX_THREADS = 8  # The lists are made by one thread, which beyond this would keep the others waiting.
_FILTERS_LOCK = threading.Lock()


class CSRIndices(NamedTuple):
    """The entries of a sparse matrix: row `i` has `columns[offsets[i] : offsets[i + 1]]`."""

    columns: Tensor
    offsets: Tensor

    def times(self, values: Tensor, table: Tensor) -> Tensor:
        """With `values` as its entries, multiplies [columns, width] -> [rows, width]."""
        return F.embedding_bag(self.columns, table.detach(), self.offsets[:-1], mode="sum", per_sample_weights=values)

    def dots(self, left: Tensor, table: Tensor, base: Tensor | None = None) -> Tensor:
        """These entries of `left @ table.T`, plus `base`."""
        base = torch.zeros(len(self.columns)) if base is None else base
        _spend_beta_warning()
        size = (len(left), len(table))
        pattern = torch.sparse_csr_tensor(self.offsets, self.columns, base, size, check_invariants=False)
        return torch.sparse.sampled_addmm(pattern, left, table.t()).values()


@functools.lru_cache(maxsize=None)
def _spend_beta_warning() -> None:
    """torch says once that sparse tensors are in beta. Filtering at each call would race with other threads."""
    with _FILTERS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        nothing = torch.zeros(1, dtype=torch.int64)
        torch.sparse_csr_tensor(nothing, nothing[:0], torch.zeros(0), (0, 0), check_invariants=False)


class ActiveNeurons:
    """The positive entries of [tokens, neurons]."""

    def __init__(self, hidden: np.ndarray, fires: np.ndarray):
        self._places, (tokens, self._neurons) = np.flatnonzero(fires), hidden.shape
        offsets = np.searchsorted(self._places, np.arange(tokens + 1) * self._neurons)
        self._tokens = np.repeat(np.arange(tokens), np.diff(offsets))
        self.by_token = CSRIndices(
            torch.from_numpy(self._places - self._tokens * self._neurons), torch.from_numpy(offsets)
        )
        self.values = torch.from_numpy(hidden.take(self._places))

    @classmethod
    def find(cls, hidden: Tensor) -> ActiveNeurons | None:
        """None where dense products are faster."""
        if torch.get_num_threads() > _MAX_THREADS:
            return None
        array = hidden.detach().float().numpy()  # NumPy's comparing and listing are several times faster than torch's.
        fires = ~(array <= 0)  # A NaN fires, and so still reaches the loss.
        return cls(array, fires) if np.count_nonzero(fires) <= _MAX_FIRING * fires.size else None

    def pick(self, dense: Tensor) -> Tensor:
        return dense.flatten().index_select(0, torch.from_numpy(self._places))

    def by_neuron(self) -> tuple[CSRIndices, Tensor]:
        """The transposed lists, and the order that they need their values in."""
        neurons = self.by_token.columns.numpy().astype(np.min_scalar_type(self._neurons))  # Short ones sort by radix.
        order = np.argsort(neurons, kind="stable")
        offsets = np.concatenate([[0], np.bincount(neurons, minlength=self._neurons).cumsum()])
        return CSRIndices(torch.from_numpy(self._tokens[order]), torch.from_numpy(offsets)), torch.from_numpy(order)


class SparseFeedForward(torch.autograd.Function):
    """`(relu(x @ wi.T) * keep) @ wo.T`, given the first product's `firing`, and dropout's `keep` at its entries."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, wi: Tensor, wo: Tensor, firing: ActiveNeurons, keep: Tensor) -> Tensor:
        ctx.firing = firing
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, wi, wo, keep)
        return firing.by_token.times(firing.values * keep, wo.t().contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, wi, wo, keep), firing, gradient = ctx.saved_tensors, ctx.firing, gradient.contiguous()
        for_x, for_wi, for_wo = ctx.needs_input_grad[:3]
        of_values = firing.by_token.dots(gradient, wo.t().contiguous()).mul_(keep)
        grad_x = firing.by_token.times(of_values, wi) if for_x else None
        if not (for_wi or for_wo):
            return grad_x, None, None, None, None
        by_neuron, order = firing.by_neuron()
        return (
            grad_x,
            by_neuron.times(of_values[order], x.contiguous()) if for_wi else None,
            by_neuron.times((firing.values * keep)[order], gradient).t().contiguous() if for_wo else None,
            None,
            None,
        )


class RaggedAttention:
    """Query `i` sees the next `counts[i]` of `slots`, which are rows of a table. Adjacent slots are the fastest."""

    def __init__(self, slots: Tensor, counts: Tensor, bias: Tensor | None = None):
        self._lists, self._bias = CSRIndices(slots, F.pad(counts.cumsum(0), (1, 0))), bias
        self._query_of_slot = torch.repeat_interleave(counts, output_size=len(slots))

    def dot_product_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`keys` and `values` are float32 tables of [..., d_kv]. The result is shaped like `queries`."""
        d_kv = queries.shape[-1]
        scores = self._lists.dots(queries.float().reshape(-1, d_kv), keys.view(-1, d_kv), self._bias)  # [slots]
        weights = scores.sub_(self._reduce(scores, "max").index_select(0, self._query_of_slot)).exp_()
        mixed = self._lists.times(weights, values.view(-1, d_kv))
        return mixed.div_(self._reduce(weights, "sum")[:, None]).view(queries.shape)

    def _reduce(self, values: Tensor, how: str) -> Tensor:
        return torch.segment_reduce(values, how, offsets=self._lists.offsets, unsafe=True)
