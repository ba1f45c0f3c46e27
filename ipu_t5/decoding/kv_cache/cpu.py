"""The KV cache for a CPU, where the cost of attention is that of reading its keys and values.

So they stay where they were first written. Beams that share a past, or an input, list the same slots.
"""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_t5.models.architecture import Architecture
from ipu_t5.models.costs import slices_within
from ipu_t5.models.t5 import T5, BlockContext
from ipu_t5.nn.attention import AbsorbedCrossAttention, Attention, PositionBias
from ipu_t5.nn.conditioning import Conditions
from ipu_t5.nn.kernels.sparse import RaggedAttention
from ipu_t5.nn.layouts import UnpaddedLayout, flat_layouts

_INITIAL_CAPACITY = 16
_TOKENS_PER_PASS = 1024  # Of the encoder. More would fall out of the processor's cache.


class CacheFullError(Exception):
    """The outputs have grown too long for so many to be decoded together."""


class CachedDecoder:
    """A search's `Decoder` on a CPU. It begins by encoding `inputs`, best given in order of length.

    A step raises `CacheFullError` if the outputs' keys and values would take over `max_bytes`. `attributes`, [inputs],
    are for a network that embeds them.
    """

    def __init__(
        self,
        network: T5,
        inputs: Sequence[np.ndarray],
        beams: int,
        max_bytes: float = math.inf,
        attributes: Tensor | None = None,
    ):
        self._network = network
        lengths = [len(tokens) for tokens in inputs]
        runs = slices_within(lengths, _TOKENS_PER_PASS)
        sizes = torch.tensor(lengths)
        memory = torch.cat([_encode(network, inputs[r], None if attributes is None else attributes[r]) for r in runs])
        self._self_attention = _SelfAttentionCache(len(inputs), network.architecture.num_heads, beams, max_bytes)
        is_cut = network.architecture.cut_cross_attention
        self._cross_attention = None if is_cut else _CrossAttentionCache(network.architecture, memory, sizes)
        self._conditions = Conditions(attributes, memory[sizes.cumsum(0) - sizes] if is_cut else None)  # [live, ...]

    def step(self, tokens: Tensor) -> Tensor:
        self._self_attention.advance()
        if self._cross_attention:
            self._cross_attention.advance()
        conditions = self._conditions.map(lambda per_input: per_input.repeat_interleave(tokens.shape[1], 0))
        context = BlockContext(self._self_attention, self._cross_attention, conditions=conditions)
        hidden = self._network.decoder(self._network.shared(tokens.flatten()), context)
        return self._network.logits(hidden).float().unflatten(0, tokens.shape)

    def select(self, inputs: Tensor, beams: Tensor) -> None:
        self._self_attention.select(inputs, beams)
        self._conditions = self._conditions.map(lambda per_input: per_input[inputs])
        if self._cross_attention:
            self._cross_attention.select(inputs, beams.shape[1])


def _encode(network: T5, inputs: Sequence[np.ndarray], attributes: Tensor | None) -> Tensor:
    """Returns the encoder's output, [tokens, d_model]."""
    layout = UnpaddedLayout.unpadded([len(tokens) for tokens in inputs], torch.device("cpu"))
    embedded = network.shared(torch.as_tensor(np.concatenate(inputs), dtype=torch.int64))
    return network.encode(embedded, layout, None if attributes is None else layout.per_token(attributes))


class _SelfAttentionCache:
    """The self-attention KV cache. Each beam sees the tokens that it and its ancestors have written."""

    def __init__(self, inputs: int, heads: int, beams: int, max_bytes: float):
        self._shape = (inputs, heads, beams, _INITIAL_CAPACITY)
        self._max_bytes = max_bytes
        self._caches: dict[Attention, list[Tensor]] = {}  # Keys and values, [*shape, d_kv] each
        self._rows = torch.arange(inputs)  # [live]: each input's place in the caches
        self._writers = torch.zeros(inputs, 1, 0, dtype=torch.int64)  # [live, beams, length]: the beam that wrote it

    @property
    def length(self) -> int:
        return self._writers.shape[2]

    def advance(self) -> None:
        """Makes room for one more position."""
        if self.length == self._shape[3]:
            self._grow()
        live, beams, _ = self._writers.shape
        _, heads, max_beams, capacity = self._shape
        self._writers = torch.cat([self._writers, torch.arange(beams).expand(live, beams)[..., None]], 2)
        starts = (self._rows[:, None] * heads + torch.arange(heads)) * (max_beams * capacity)  # [live, heads]
        within = self._writers * capacity + torch.arange(self.length)
        slots = starts[:, None, :, None] + within[:, :, None, :]  # [live, beams, heads, length]
        self._newest = slots[..., -1].flatten()
        self._slots = slots
        self._backends: dict[PositionBias, RaggedAttention] = {}

    def _backend(self, position_bias: PositionBias) -> RaggedAttention:
        if position_bias not in self._backends:
            positions = torch.arange(self.length)
            bias = position_bias(positions[-1:], positions)[:, 0].expand(self._slots.shape)
            counts = torch.full_like(self._newest, self.length)
            self._backends[position_bias] = RaggedAttention(self._slots.flatten(), counts, bias.flatten())
        return self._backends[position_bias]

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        queries, *newest = attention.queries_keys_and_values(x)
        d_kv = queries.shape[-1]
        if attention not in self._caches:
            self._caches[attention] = [torch.empty(*self._shape, d_kv, dtype=torch.float32) for _ in newest]
        for cache, rows in zip(self._caches[attention], newest):
            cache.view(-1, d_kv).index_copy_(0, self._newest, rows.float().reshape(-1, d_kv))
        return self._backend(attention.position_bias).dot_product_attention(queries, *self._caches[attention])

    def select(self, inputs: Tensor, beams: Tensor) -> None:
        self._rows, self._writers = self._rows[inputs], self._writers[inputs[:, None], beams]

    def _grow(self) -> None:
        """Lengthens the caches, and drops the inputs that have ended. Most outputs end far below the cap."""
        self._shape = (len(self._rows), *self._shape[1:3], self.length + max(_INITIAL_CAPACITY, self.length // 2))
        slot_bytes = sum(cache.shape[-1] * cache.element_size() for pair in self._caches.values() for cache in pair)
        if math.prod(self._shape) * slot_bytes > self._max_bytes:
            raise CacheFullError
        for pair in self._caches.values():
            for index, old in enumerate(pair):
                pair[index] = old.new_empty(*self._shape, old.shape[-1])
                torch.index_select(old, 0, self._rows, out=pair[index][:, :, :, : self.length])
        self._rows = torch.arange(len(self._rows))


class _CrossAttentionCache:
    """The cross-attention KV cache, which is filled only once the outputs have grown long enough to repay that.

    Until then it attends in the absorbed form. Short outputs, such as labels, end before.
    """

    def __init__(self, architecture: Architecture, memory: Tensor, lengths: Tensor):
        self._architecture, self._memory = architecture, memory
        self._starts, self._lengths = lengths.cumsum(0) - lengths, lengths  # [live] each
        self._beams = 1
        self._queries_made = 0  # For each input
        self._caches: dict[Attention, list[Tensor]] = {}  # Keys and values, [heads, tokens, d_kv] each
        self._backend: AbsorbedCrossAttention | RaggedAttention | None = None

    def advance(self) -> None:
        self._queries_made += self._beams
        if self._caches:
            self._backend = self._backend or self._list_slots()
            return
        sizes = self._lengths.tolist()
        # Counted twice, so that a long output loses at most half of what the projection costs.
        so_far = [(size, 2 * self._queries_made) for size in sizes]
        if not AbsorbedCrossAttention.is_cheaper(self._architecture.num_heads, self._architecture.d_kv, so_far):
            self._drop_ended()
            self._backend = self._list_slots()
        elif self._backend is None:
            self._drop_ended()
            encoder, decoder = flat_layouts([(size, self._beams) for size in sizes], self._memory.device)
            self._backend = AbsorbedCrossAttention(decoder, encoder, self._memory)

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        assert self._backend is not None
        if isinstance(self._backend, AbsorbedCrossAttention):
            return self._backend.attend(attention, x)
        if attention not in self._caches:
            pair = attention.keys_and_values(self._memory)
            self._caches[attention] = [tensor.transpose(0, 1).contiguous().float() for tensor in pair]
        return self._backend.dot_product_attention(attention.queries(x), *self._caches[attention])

    def select(self, inputs: Tensor, beams: int) -> None:
        if (len(inputs), beams) != (len(self._lengths), self._beams):
            self._starts, self._lengths = self._starts[inputs], self._lengths[inputs]
            self._beams = beams
            self._backend = None

    def _drop_ended(self) -> None:
        if self._lengths.sum() < len(self._memory):
            self._memory = self._memory.index_select(0, _ranges(self._starts, self._lengths))
            self._starts = self._lengths.cumsum(0) - self._lengths

    def _list_slots(self) -> RaggedAttention:
        heads, tokens = self._architecture.num_heads, len(self._memory)
        shape = (len(self._lengths), self._beams, heads)
        firsts = (self._starts[:, None, None] + torch.arange(heads) * tokens).expand(shape).flatten()
        counts = self._lengths[:, None, None].expand(shape).flatten()
        return RaggedAttention(_ranges(firsts, counts), counts)


def _ranges(starts: Tensor, counts: Tensor) -> Tensor:
    """[5, 0] and [2, 3] -> [5, 6, 0, 1, 2]"""
    shifts = (starts - (counts.cumsum(0) - counts)).repeat_interleave(counts)
    return torch.arange(len(shifts)) + shifts
