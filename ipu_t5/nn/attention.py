"""Attention, its relative position bias, and the rule for what each token sees."""

from __future__ import annotations

import math
from typing import Iterable, Protocol, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_t5.models.architecture import Architecture
from ipu_t5.nn.kernels.dense import dot_product_attention
from ipu_t5.nn.layers import OutputProjection, Projection
from ipu_t5.nn.layouts import Layout

# Finite, because a padding query may see no key at all, and a softmax over -inf gives NaN.
MASKED = -1e9


class AttentionBackend(Protocol):
    """Knows which keys each query sees, and where they are kept. All layers of a stack share one."""

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        """[..., d_model] -> [..., heads, d_kv]"""


class PositionBias(nn.Module):
    """A learned score for each head and bucket of distances: exact when near, logarithmic when far."""

    def __init__(self, architecture: Architecture, causal: bool):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(architecture.relative_attention_num_buckets, architecture.num_heads))
        self._causal = causal
        self._max_distance = architecture.relative_attention_max_distance

    def initialize(self) -> None:
        nn.init.xavier_uniform_(self.weight)

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Positions [queries] and [keys] -> [heads, queries, keys]. A causal bias masks the future."""
        ahead = keys[None, :] - queries[:, None]
        buckets = self.weight.shape[0] if self._causal else self.weight.shape[0] // 2
        bucket = self._bucket(ahead.abs(), buckets)
        if not self._causal:
            bucket = bucket + (ahead > 0).to(bucket.dtype) * buckets
        bias = F.embedding(bucket, self.weight).float().permute(2, 0, 1)
        return bias.masked_fill(ahead > 0, MASKED) if self._causal else bias

    def _bucket(self, distance: Tensor, buckets: int) -> Tensor:
        exact = buckets // 2
        fraction = torch.log(distance.clamp(min=1).float() / exact) / math.log(self._max_distance / exact)
        far = exact + (fraction * (buckets - exact)).to(distance.dtype)
        return torch.where(distance < exact, distance, far.clamp(max=buckets - 1))


class Attention(nn.Module):
    def __init__(self, architecture: Architecture):
        super().__init__()
        d_model, d_attention = architecture.d_model, architecture.d_attention
        # T5 doesn't scale its scores: the factor is folded into the queries' initial weights.
        self.q = Projection(d_model, d_attention, std=(d_model * architecture.d_kv) ** -0.5)
        self.k = Projection(d_model, d_attention, std=d_model**-0.5)
        self.v = Projection(d_model, d_attention, std=d_model**-0.5)
        self.o = OutputProjection(d_attention, d_model, std=d_attention**-0.5)
        self.together: nn.Module | None = None  # In a copy for inference: q, k and v as one projection.
        self._heads = (architecture.num_heads, architecture.d_kv)
        self._dropout_rate = architecture.dropout_rate

    def forward(self, x: Tensor, sight: AttentionBackend) -> Tensor:
        return self.o(sight.attend(self, x).flatten(-2))

    def queries(self, x: Tensor) -> Tensor:
        """[..., d_model] -> [..., heads, d_kv]"""
        return self._split_heads(self.q(x))

    def keys_and_values(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """[..., d_model] -> [..., heads, d_kv] twice"""
        keys, values = self._split_heads(self.k(source)), self._split_heads(self.v(source))
        return keys, self.drop_keys(values, (*values.shape[:-1], 1))

    def queries_keys_and_values(self, x: Tensor, source: Tensor | None = None) -> tuple[Tensor, ...]:
        """The keys and values are those of `source`, or else of `x` itself."""
        if self.together is not None:
            return self.together(x).unflatten(-1, (3, *self._heads)).unbind(-3)
        keys, values = self.keys_and_values(x if source is None else source)
        return self.queries(x), keys, values

    def drop_keys(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Mesh drops the same attention weights for every query, so the mask has a `shape` of keys and heads only."""
        return x * F.dropout(x.new_ones(shape), self._dropout_rate) if self.training and self._dropout_rate else x

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-1], *self._heads)


class PackedAttention:
    """Lets each token see the tokens of its own example only, in either layout."""

    def __init__(self, queries: Layout, keys: Layout, biases: list[Tensor], memory: Tensor | None):
        self._queries, self._keys, self._biases, self._memory = queries, keys, biases, memory

    @classmethod
    def within(cls, layout: Layout, position_bias: PositionBias) -> PackedAttention:
        """Self-attention. An example's tokens are adjacent, so their distances don't depend on where it starts."""
        longest = max(ids.shape[1] for ids in layout.segment_ids)
        positions = torch.arange(longest, device=layout.segment_ids[0].device)
        bias = position_bias(positions, positions)
        biases = [bias[:, : ids.shape[1], : ids.shape[1]] + _mask(ids, ids) for ids in layout.segment_ids]
        return cls(layout, layout, biases, memory=None)

    @classmethod
    def across(cls, decoder: Layout, encoder: Layout, memory: Tensor) -> PackedAttention:
        """Cross-attention to `memory`, the encoder's output."""
        return cls(decoder, encoder, list(map(_mask, decoder.segment_ids, encoder.segment_ids)), memory)

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        queries, keys, values = attention.queries_keys_and_values(x, self._memory)
        blocks = zip(  # [rows, length, heads, d_kv] each
            self._queries.to_blocks(queries),
            self._keys.to_blocks(keys),
            self._keys.to_blocks(values),
            self._biases,
        )
        mixed = [
            dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), b) for q, k, v, b in blocks
        ]
        return self._queries.from_blocks([block.transpose(1, 2) for block in mixed])


class AbsorbedCrossAttention:
    """Cross-attention for a few queries and many keys, as when the target is a label.

    Since q . (K m) = (K^T q) . m, it projects the queries back to `memory`, instead of all of `memory` forward. The
    values' projection likewise waits until they have been weighed. That spares a seventh of an input token's work.
    """

    def __init__(self, decoder: Layout, encoder: Layout, memory: Tensor):
        self._decoder, self._memories = decoder, encoder.to_blocks(memory)  # [rows, keys, d_model] each
        self._masks = [mask.transpose(1, 2) for mask in map(_mask, decoder.segment_ids, encoder.segment_ids)]

    @staticmethod
    def pays(architecture: Architecture, lengths: Iterable[Sequence[int]]) -> bool:
        """For examples of these (input, decoder) lengths. Its products are thin, and so count double."""
        width, heads = architecture.d_attention, architecture.num_heads
        return sum(2 * targets * (width + heads * inputs) - inputs * width for inputs, targets in lengths) < 0

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        queries = attention.queries(x)  # [tokens, heads, d_kv]
        to_keys, to_values = (p.matrix().unflatten(0, queries.shape[1:]) for p in (attention.k, attention.v))
        wide = torch.einsum("thk,hkm->thm", queries, to_keys)
        mixed = []
        for block, memory, mask in zip(self._decoder.to_blocks(wide), self._memories, self._masks):
            (rows, length, heads, _), keys = block.shape, memory.shape[1]
            scores = (block.flatten(1, 2) @ memory.transpose(1, 2)).view(rows, length, heads, keys).float() + mask
            weights = attention.drop_keys(scores.softmax(-1).to(block.dtype), (rows, 1, heads, keys))
            mixed.append((weights.flatten(1, 2) @ memory).view(block.shape))
        return torch.einsum("thm,hkm->thk", self._decoder.from_blocks(mixed), to_values)


def _mask(query_segments: Tensor, key_segments: Tensor) -> Tensor:
    """[rows, queries] and [rows, keys] -> [rows, 1, queries, keys]"""
    return (query_segments[:, None, :, None] != key_segments[:, None, None, :]).float() * MASKED
