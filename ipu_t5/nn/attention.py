"""Multi-head attention, T5's relative position bias, and the backends that attend without a KV cache."""

from __future__ import annotations

import math
from typing import Iterable, NamedTuple, Protocol, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_t5.core.torch_defaults import autocast_dtype
from ipu_t5.nn.dropout import dropout_mask
from ipu_t5.nn.kernels import training
from ipu_t5.nn.kernels.dense import SAFE_MASK, dot_product_attention, fused_attention
from ipu_t5.nn.kernels.native import Kernels
from ipu_t5.nn.layers import OutputProjection, Projection, project_jointly
from ipu_t5.nn.layouts import Layout, PackedRowsLayout, UnpaddedLayout

# Finite, because a padding query may see no key at all, and a softmax over -inf gives NaN.
MASKED = -1e9


class AttentionBackend(Protocol):
    """A way to compute attention: it knows which keys each query sees, and where they are kept.

    All layers of a stack share one. Those for decoding are in `decoding`.
    """

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        """[..., d_model] -> [..., heads, d_kv]"""


class PositionBias(nn.Module):
    """T5's relative position bias: a learned score for each head and bucket of distances.

    The buckets are exact when near, and logarithmic when far.
    """

    def __init__(self, num_buckets: int, max_distance: int, num_heads: int, causal: bool):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_buckets, num_heads, dtype=torch.float32))
        self._causal = causal
        self._max_distance = max_distance

    def initialize(self, generator: torch.Generator) -> None:
        bound = math.sqrt(6 / sum(self.weight.shape))  # Glorot's.
        self.weight.detach().uniform_(-bound, bound, generator=generator)

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Positions [queries] and [keys] -> [heads, queries, keys]. A causal bias masks the future."""
        relative_position = keys[None, :] - queries[:, None]
        buckets = self.weight.shape[0] if self._causal else self.weight.shape[0] // 2
        bucket = self._bucket(relative_position.abs(), buckets)
        if not self._causal:
            bucket = bucket + (relative_position > 0).to(bucket.dtype) * buckets
        bias = F.embedding(bucket, self.weight).float().permute(2, 0, 1)
        return bias.masked_fill(relative_position > 0, MASKED) if self._causal else bias

    def _bucket(self, distance: Tensor, buckets: int) -> Tensor:
        exact = buckets // 2
        fraction = torch.log(distance.clamp(min=1).float() / exact) / math.log(self._max_distance / exact)
        far = exact + (fraction * (buckets - exact)).to(distance.dtype)
        return torch.where(distance < exact, distance, far.clamp(max=buckets - 1))


class Attention(nn.Module):
    """Multi-head attention's four projections. An `AttentionBackend` does what lies between them."""

    def __init__(self, d_model: int, num_heads: int, d_kv: int, dropout_rate: float):
        super().__init__()
        d_attention = num_heads * d_kv
        # T5 doesn't scale its scores: the factor is folded into the queries' initial weights.
        self.q = Projection(d_model, d_attention, std=(d_model * d_kv) ** -0.5)
        self.k = Projection(d_model, d_attention, std=d_model**-0.5)
        self.v = Projection(d_model, d_attention, std=d_model**-0.5)
        self.o = OutputProjection(d_attention, d_model, std=d_attention**-0.5)
        self._head_shape = (num_heads, d_kv)
        self._dropout_rate = dropout_rate
        self._position_bias: tuple[PositionBias, ...] = ()  # In a tuple, so that a shared one is no submodule here.

    @property
    def position_bias(self) -> PositionBias:
        """A self-attention layer's bias: its own, or the one that it shares with other layers."""
        return self._position_bias[0]

    def set_position_bias(self, bias: PositionBias, is_owner: bool) -> None:
        """Gives it its bias. Only the owner lists the table among its parameters."""
        self._position_bias = (bias,)
        if is_owner:
            self.relative_attention_bias = bias

    def forward(self, x: Tensor, backend: AttentionBackend) -> Tensor:
        return self.o(backend.attend(self, x).flatten(-2))

    def queries(self, x: Tensor) -> Tensor:
        """[..., d_model] -> [..., heads, d_kv]"""
        return self._split_heads(self.q(x))

    def keys_and_values(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """[..., d_model] -> [..., heads, d_kv] twice"""
        keys, values = self._split_heads(self.k(source)), self._split_heads(self.v(source))
        return keys, self.key_dropout(values, (*values.shape[:-1], 1))

    def project_jointly(self, names: str, x: Tensor) -> Tensor:
        """Several projections, such as "qkv", with no dropout. [..., d_model] -> [..., names, heads, d_kv]"""
        return self._split_heads(project_jointly([getattr(self, name) for name in names], x))

    def key_dropout(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Attention dropout. Mesh drops the same weights for every query, so the mask's `shape` has no query axis."""
        return x * dropout_mask(x, shape, self._dropout_rate) if self.training and self._dropout_rate else x

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-1], *self._head_shape)


class PackedAttention:
    """Segment-masked attention: each token sees the tokens of its own example only, in either layout."""

    def __init__(
        self, queries: Layout, keys: Layout, biases: list[Tensor], memory: Tensor | None, adds_own_bias: bool = False
    ):
        self._queries, self._keys = queries, keys
        self._adds_own_bias = adds_own_bias  # Then `biases` are only masks.
        self._biases = biases  # For each block. They broadcast to [rows, heads, queries, keys].
        self._memory = memory

    @classmethod
    def for_self_attention(cls, layout: Layout, shared_bias: PositionBias | None) -> PackedAttention:
        """Self-attention. With no `shared_bias`, each layer computes its own, on its own pipeline stage.

        A shared one is computed here, not by the first layer to ask, since a layer may run twice when it is recomputed.
        """
        masks = [_segment_mask(ids, ids) for ids in layout.segment_ids]
        if shared_bias is None:
            return cls(layout, layout, masks, memory=None, adds_own_bias=True)
        return cls(layout, layout, _with_position_bias(masks, shared_bias), memory=None)

    @classmethod
    def for_cross_attention(cls, decoder: Layout, encoder: Layout, memory: Tensor) -> PackedAttention:
        """Cross-attention to `memory`, the encoder's output."""
        return cls(decoder, encoder, list(map(_segment_mask, decoder.segment_ids, encoder.segment_ids)), memory)

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        keys, values = attention.keys_and_values(x if self._memory is None else self._memory)
        blocks = zip(  # [rows, length, heads, d_kv] each
            self._queries.to_blocks(attention.queries(x)),
            self._keys.to_blocks(keys),
            self._keys.to_blocks(values),
            _with_position_bias(self._biases, attention.position_bias) if self._adds_own_bias else self._biases,
        )
        attended = [
            dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), b) for q, k, v, b in blocks
        ]
        return self._queries.from_blocks([block.transpose(1, 2) for block in attended])


class NativeAttention:
    """`PackedAttention` for training on a CPU: a native kernel takes each example where it lies, with no padding.

    With a `memory` it is cross-attention. In self-attention with no `shared_bias`, each layer computes its own.
    """

    def __init__(
        self,
        kernels: Kernels,
        queries: UnpaddedLayout,
        keys: UnpaddedLayout,
        shared_bias: PositionBias | None = None,
        memory: Tensor | None = None,
    ):
        self._kernels = kernels
        self._spans = training.AttentionSpans(queries.lengths, keys.lengths)
        self._memory = memory
        self._bias = None if shared_bias is None else self._by_distance(shared_bias)

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        keys, values = attention.keys_and_values(x if self._memory is None else self._memory)
        has_own_bias = self._bias is None and self._memory is None
        bias = self._by_distance(attention.position_bias) if has_own_bias else self._bias
        return training.UnpaddedAttention.apply(self._kernels, self._spans, attention.queries(x), keys, values, bias)

    def _by_distance(self, position_bias: PositionBias) -> Tensor:
        """[heads, 2 * longest - 1], by the key's position less the query's."""
        longest = self._spans.longest
        return position_bias(torch.tensor([longest - 1]), torch.arange(2 * longest - 1))[:, 0].contiguous()


class FusedAttention(NamedTuple):
    """`PackedAttention` for a GPU: one call to a fused kernel in each layer, on a bias that is prepared once."""

    queries: PackedRowsLayout
    keys: PackedRowsLayout
    bias: Tensor  # [rows, heads or 1, queries, keys], as `fused_attention` takes it.
    memory: Tensor | None = None
    adds_own_bias: bool = False  # Then `bias` is only a mask.
    value_scales: Tensor | None = None  # [rows, keys, heads, 1]: one layer's dropout.

    @classmethod
    def for_self_attention(cls, layout: PackedRowsLayout, shared_bias: PositionBias | None) -> FusedAttention:
        """Self-attention. With no `shared_bias`, each layer computes its own."""
        mask = _safe_mask(layout, layout)
        if shared_bias is None:
            return cls(layout, layout, mask, adds_own_bias=True)
        return cls(layout, layout, _with_safe_position_bias(mask, shared_bias))

    @classmethod
    def for_cross_attention(
        cls, decoder: PackedRowsLayout, encoder: PackedRowsLayout, memory: Tensor
    ) -> FusedAttention:
        """Cross-attention to `memory`, the encoder's output."""
        return cls(decoder, encoder, _safe_mask(decoder, encoder), memory)

    def with_dropout(self, num_heads: int, rate: float) -> FusedAttention:
        """The same for one layer, with its dropout drawn."""
        rows, _, _, keys = self.bias.shape
        return self._replace(value_scales=dropout_mask(self.bias, (rows, keys, num_heads, 1), rate))

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        if self.memory is None:
            q, k, v = self.queries.to_blocks(attention.project_jointly("qkv", x))[0].unbind(2)
        else:
            q = self.queries.to_blocks(attention.queries(x))[0]  # [rows, length, heads, d_kv], as all three are.
            k, v = self.keys.to_blocks(attention.project_jointly("kv", self.memory))[0].unbind(2)
        if self.value_scales is not None:
            v = v * self.value_scales.to(v.dtype)
        bias = _with_safe_position_bias(self.bias, attention.position_bias) if self.adds_own_bias else self.bias
        attended = fused_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias.to(q.dtype))
        return self.queries.from_blocks([attended.transpose(1, 2)])

    def tensors(self) -> list[Tensor]:
        """What `attend` reads. From batch to batch with the same row lengths, only their first axes differ."""
        present = [tensor for tensor in (self.bias, self.memory, self.value_scales) if tensor is not None]
        return [*present, *self.queries.tensors(), *self.keys.tensors()]


def _safe_mask(queries: PackedRowsLayout, keys: PackedRowsLayout) -> Tensor:
    """[rows, 1, queries, keys], in the dtype that attention is computed in."""
    is_hidden = queries.segment_ids[0][:, None, :, None] != keys.segment_ids[0][:, None, None, :]
    return is_hidden.to(autocast_dtype(is_hidden.device) or torch.float32).mul_(SAFE_MASK)


def _with_safe_position_bias(mask: Tensor, position_bias: PositionBias) -> Tensor:
    """[rows, 1, length, length] -> [rows, heads, length, length]"""
    positions = torch.arange(mask.shape[-1], device=mask.device)
    bias = position_bias(positions, positions).clamp(min=SAFE_MASK).to(mask.dtype).contiguous()
    return torch.where(mask == 0, bias, mask)  # A sum of two masks might overflow float16.


class AbsorbedCrossAttention:
    """Cross-attention for a few queries and many keys, as when the target is a label.

    Since q . (K m) = (K^T q) . m, it projects the queries back to `memory`, instead of all of `memory` forward. The
    values' projection likewise waits until they have been weighed. That spares a seventh of an input token's work.
    """

    def __init__(self, decoder: Layout, encoder: Layout, memory: Tensor):
        self._decoder = decoder
        self._memories = encoder.to_blocks(memory)  # [rows, keys, d_model] each
        self._masks = [mask.transpose(1, 2) for mask in map(_segment_mask, decoder.segment_ids, encoder.segment_ids)]

    @staticmethod
    def is_cheaper(num_heads: int, d_kv: int, lengths: Iterable[Sequence[int]]) -> bool:
        """Whether it takes less work than the usual form, for examples of these (input, decoder) lengths."""
        d_attention = num_heads * d_kv
        saved = 0
        for inputs, targets in lengths:
            added = 2 * targets * (d_attention + num_heads * inputs)  # These products are thin, and so count double.
            saved += inputs * d_attention - added
        return saved > 0

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        queries = attention.queries(x)  # [tokens, heads, d_kv]
        key_weight, value_weight = (p.matrix().unflatten(0, queries.shape[1:]) for p in (attention.k, attention.v))
        absorbed = torch.einsum("thk,hkm->thm", queries, key_weight)
        attended = []
        for block, memory, mask in zip(self._decoder.to_blocks(absorbed), self._memories, self._masks):
            rows, length, heads, _ = block.shape
            keys = memory.shape[1]
            scores = (block.flatten(1, 2) @ memory.transpose(1, 2)).view(rows, length, heads, keys).float() + mask
            weights = attention.key_dropout(scores.softmax(-1).to(block.dtype), (rows, 1, heads, keys))
            attended.append((weights.flatten(1, 2) @ memory).view(block.shape))
        return torch.einsum("thm,hkm->thk", self._decoder.from_blocks(attended), value_weight)


def _with_position_bias(masks: list[Tensor], position_bias: PositionBias) -> list[Tensor]:
    """[rows, 1, length, length] -> [rows, heads, length, length], for each block.

    An example's tokens are adjacent, so their distances don't depend on where it starts.
    """
    positions = torch.arange(max(mask.shape[-1] for mask in masks), device=masks[0].device)
    bias = position_bias(positions, positions)
    return [bias[:, : mask.shape[-1], : mask.shape[-1]] + mask for mask in masks]


def _segment_mask(query_segments: Tensor, key_segments: Tensor) -> Tensor:
    """[rows, queries] and [rows, keys] -> [rows, 1, queries, keys]"""
    return (query_segments[:, None, :, None] != key_segments[:, None, None, :]).float() * MASKED
