"""Sparse kernels for a CPU: a ReLU feed-forward layer that skips its zeros, and attention over listed keys.

In a trained T5 1.0, a token activates about one neuron in twenty. Of the six products in the layer's forward and
backward passes, only the first needs the others. The rest become sums over lists of rows, with the same result.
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

from ipu_t5.core.probes import Results, probe, trial_inputs, with_gradients

_MAX_ACTIVE_SHARE = 0.12  # Of the neurons. In float32, dense products win from about twice this share.
_MAX_THREADS = 8  # The indices are made by one thread, which beyond this would keep the others waiting.
_FILTERS_LOCK = threading.Lock()


class CSRIndices(NamedTuple):
    """A sparse matrix's pattern, in CSR form: row `i` has `columns[offsets[i] : offsets[i + 1]]`."""

    columns: Tensor
    offsets: Tensor

    def matmul(self, values: Tensor, table: Tensor) -> Tensor:
        """The matrix with `values` as its entries, times `table`. [columns, width] -> [rows, width]"""
        return F.embedding_bag(self.columns, table.detach(), self.offsets[:-1], mode="sum", per_sample_weights=values)

    def sampled_matmul(self, left: Tensor, table: Tensor, base: Tensor | None = None) -> Tensor:
        """These entries of `left @ table.T`, plus `base`."""
        base = torch.zeros(len(self.columns), dtype=torch.float32) if base is None else base
        _silence_beta_warning()
        size = (len(left), len(table))
        pattern = torch.sparse_csr_tensor(self.offsets, self.columns, base, size, check_invariants=False)
        return torch.sparse.sampled_addmm(pattern, left, table.t()).values()


@functools.lru_cache(maxsize=None)
def _silence_beta_warning() -> None:
    """Uses up torch's one warning that sparse tensors are in beta. A filter at each call would race with threads."""
    with _FILTERS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        nothing = torch.zeros(1, dtype=torch.int64)
        torch.sparse_csr_tensor(
            nothing, nothing[:0], torch.zeros(0, dtype=torch.float32), (0, 0), check_invariants=False
        )


class ActiveNeurons:
    """The entries of [tokens, neurons] that a ReLU lets through."""

    def __init__(self, hidden: np.ndarray, is_active: np.ndarray):
        tokens, self._neurons = hidden.shape
        self._flat_indices = np.flatnonzero(is_active)
        offsets = np.searchsorted(self._flat_indices, np.arange(tokens + 1) * self._neurons)
        self._tokens = np.repeat(np.arange(tokens), np.diff(offsets))
        self.by_token = CSRIndices(
            torch.from_numpy(self._flat_indices - self._tokens * self._neurons), torch.from_numpy(offsets)
        )
        self.values = torch.from_numpy(hidden.take(self._flat_indices))

    @classmethod
    def find(cls, hidden: Tensor) -> ActiveNeurons | None:
        """The active neurons of `hidden`, or None where dense products are faster."""
        if torch.get_num_threads() > _MAX_THREADS:
            return None
        array = hidden.detach().float().numpy()  # NumPy's comparing and listing are several times faster than torch's.
        is_active = ~(array <= 0)  # A NaN is active, and so still reaches the loss.
        return cls(array, is_active) if np.count_nonzero(is_active) <= _MAX_ACTIVE_SHARE * is_active.size else None

    def gather(self, table: Tensor, row_of_token: Tensor) -> Tensor:
        """These entries of `table[row_of_token]`, which is [tokens, neurons]."""
        indices = row_of_token.numpy()[self._tokens] * self._neurons + self.by_token.columns.numpy()
        return table.flatten().index_select(0, torch.from_numpy(indices))

    def by_neuron(self) -> tuple[CSRIndices, Tensor]:
        """The transposed indices, and the order that they need their values in."""
        neurons = self.by_token.columns.numpy().astype(np.min_scalar_type(self._neurons))  # Short ones sort by radix.
        order = np.argsort(neurons, kind="stable")
        offsets = np.concatenate([[0], np.bincount(neurons, minlength=self._neurons).cumsum()])
        return CSRIndices(torch.from_numpy(self._tokens[order]), torch.from_numpy(offsets)), torch.from_numpy(order)


class SparseFeedForward(torch.autograd.Function):
    """`dropout(relu(x @ wi.T)) @ wo.T`, given the first product's `active` entries and dropout's scale for each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, wi: Tensor, wo: Tensor, active: ActiveNeurons, dropout_scale: Tensor) -> Tensor:
        ctx.active = active
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, wi, wo, dropout_scale)
        return active.by_token.matmul(active.values * dropout_scale, wo.t().contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, wi, wo, dropout_scale = ctx.saved_tensors
        needs_x, needs_wi, needs_wo = ctx.needs_input_grad[:3]
        active = ctx.active
        gradient = gradient.contiguous()
        grad_values = active.by_token.sampled_matmul(gradient, wo.t().contiguous()).mul_(dropout_scale)
        grad_x = active.by_token.matmul(grad_values, wi) if needs_x else None
        grad_wi = grad_wo = None
        if needs_wi or needs_wo:
            by_neuron, order = active.by_neuron()
            if needs_wi:
                grad_wi = by_neuron.matmul(grad_values[order], x.contiguous())
            if needs_wo:
                grad_wo = by_neuron.matmul((active.values * dropout_scale)[order], gradient).t().contiguous()
        return grad_x, grad_wi, grad_wo, None, None


@probe("the sparse feed-forward layer")
def sparse_feed_forward_works() -> Results:
    x, wi, wo, scales = trial_inputs((6, 16), (12, 16), (16, 12), (6, 12))
    x[1] = 0  # A token that activates nothing.
    hidden = (x @ wi.t()).numpy()
    active = ActiveNeurons(hidden, hidden > 0)
    dropout_scale = active.gather(scales, torch.arange(6))
    sparse = with_gradients(lambda *inputs: SparseFeedForward.apply(*inputs, active, dropout_scale), x, wi, wo)
    return sparse, with_gradients(lambda x, wi, wo: (F.relu(x @ wi.t()) * scales) @ wo.t(), x, wi, wo)


class RaggedAttention:
    """Attention in which each query has its own list of keys, as in paged attention.

    Query `i` sees the next `counts[i]` of `slots`, which are rows of a table. Adjacent slots are the fastest.
    """

    def __init__(self, slots: Tensor, counts: Tensor, bias: Tensor | None = None):
        self._indices = CSRIndices(slots, F.pad(counts.cumsum(0), (1, 0)))
        self._bias = bias
        self._query_of_slot = torch.repeat_interleave(counts, output_size=len(slots))

    def dot_product_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attends to `keys` and `values`, float32 tables of [..., d_kv]. The result is shaped like `queries`."""
        d_kv = queries.shape[-1]
        attend = self._sparse_attention if _sparse_attention_works() else self._plain_attention
        return attend(queries.float().reshape(-1, d_kv), keys.view(-1, d_kv), values.view(-1, d_kv)).view(queries.shape)

    def _sparse_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scores = self._indices.sampled_matmul(queries, keys, self._bias)  # [slots]
        weights = scores.sub_(self._reduce(scores, "max").index_select(0, self._query_of_slot)).exp_()
        return self._indices.matmul(weights, values).div_(self._reduce(weights, "sum")[:, None])

    def _plain_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The same, on a copy of each slot's query, key and value."""
        slots, owners = self._indices.columns, self._query_of_slot
        scores = (queries[owners] * keys[slots]).sum(1) + (0 if self._bias is None else self._bias)  # [slots]
        maxima = scores.new_full([len(queries)], -torch.inf).scatter_reduce_(0, owners, scores, "amax")
        weights = (scores - maxima[owners]).exp()
        attended = torch.zeros_like(queries).index_add_(0, owners, weights[:, None] * values[slots])
        return attended / torch.zeros_like(maxima).index_add_(0, owners, weights)[:, None]

    def _reduce(self, values: Tensor, how: str) -> Tensor:
        return torch.segment_reduce(values, how, offsets=self._indices.offsets, unsafe=True)


@probe("sparse attention")
def _sparse_attention_works() -> Results:
    *tables, bias = trial_inputs((3, 8), (6, 8), (6, 8), (8,))
    # As in a beam search, a query's slots are out of order, and queries share some.
    attention = RaggedAttention(torch.tensor([4, 0, 2, 5, 4, 1, 3, 2]), torch.tensor([3, 1, 4]), bias)
    return [attention._sparse_attention(*tables)], [attention._plain_attention(*tables)]
