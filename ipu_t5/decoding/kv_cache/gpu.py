"""The KV cache for a GPU, where the cost of a step is that of launching its kernels.

So a step keeps its shapes and its buffers, and can be recorded once and replayed. An input that has ended idles.
"""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ipu_t5.models.t5 import T5, BlockContext
from ipu_t5.nn.attention import MASKED, Attention, PositionBias
from ipu_t5.nn.conditioning import Conditions
from ipu_t5.nn.features import copy_to_device
from ipu_t5.nn.kernels.dense import dot_product_attention
from ipu_t5.nn.layouts import UnpaddedLayout

StepFn = Callable[[], Tensor]
_INITIAL_CAPACITY = 32


class PaddedDecoder:
    """A search's `Decoder` on a GPU. It begins by encoding `inputs`.

    `record` turns a step into one that replays it, such as a CUDA graph, and may run the step to learn it.
    """

    def __init__(
        self,
        network: T5,
        inputs: Sequence[np.ndarray],
        beams: int,
        record: Callable[[StepFn], StepFn],
        attributes: Tensor | None = None,
    ):
        self._network = network
        self._record = record
        self._device = network.shared.weight.device
        layout = UnpaddedLayout([len(tokens) for tokens in inputs], [slice(None)], self._device)
        embedded = network.shared(copy_to_device(np.concatenate(inputs).astype(np.int64), self._device))
        attributes = None if attributes is None else copy_to_device(attributes, self._device)  # [inputs]
        memory = network.encode(embedded, layout, None if attributes is None else layout.per_token(attributes))
        summary = layout.to_blocks(memory)[0][:, 0] if network.architecture.cut_cross_attention else None
        self._conditions = Conditions(attributes, summary).map(lambda per_input: per_input[:, None])  # For every beam
        self._cross_attention = _CrossAttentionCache(memory, layout)
        self._self_attention = _SelfAttentionCache(len(inputs), beams, self._device)
        self._tokens = torch.zeros(len(inputs), beams, dtype=torch.int64, device=self._device)
        self._live = torch.arange(len(inputs), device=self._device)  # The row of each input that the search still has.
        self._replay: StepFn | None = None

    def step(self, tokens: Tensor) -> Tensor:
        beams = tokens.shape[1]
        self._tokens[self._live, :beams] = copy_to_device(tokens, self._device)
        has_grown = self._self_attention.advance()
        if has_grown or self._replay is None:
            self._replay = self._record(self._logits)
        return self._replay()[self._live, :beams]

    def select(self, inputs: Tensor, beams: Tensor) -> None:
        self._live = self._live[copy_to_device(inputs, self._device)]
        writers = self._self_attention.writers
        writers[self._live, : beams.shape[1]] = writers[
            self._live[:, None], copy_to_device(beams.contiguous(), self._device)
        ]

    def _logits(self) -> Tensor:
        """The step that gets recorded. Running it twice at one position changes nothing."""
        network = self._network
        self._self_attention.update_mask()
        context = BlockContext(self._self_attention, self._cross_attention, conditions=self._conditions)
        return network.logits(network.decoder(network.shared(self._tokens), context)).float()


class _SelfAttentionCache:
    """The self-attention KV cache. Of what all its input's beams wrote, a beam sees its ancestors' share."""

    def __init__(self, rows: int, beams: int, device: torch.device):
        self.writers = torch.zeros(rows, beams, _INITIAL_CAPACITY, dtype=torch.int64, device=device)  # Of each position
        self._beams = torch.arange(beams, device=device)
        self._length = 0
        self._position = torch.zeros(1, dtype=torch.int64, device=device)  # A number would be recorded as a constant.
        self._caches: dict[Attention, list[Tensor]] = {}  # Keys and values, [rows, heads, capacity, beams, d_kv] each

    def advance(self) -> bool:
        """Moves to the next position, and returns whether that took new buffers."""
        is_full = self._length == self.writers.shape[2]
        if is_full:
            self.writers = F.pad(self.writers, (0, self._length))
            for attention, pair in self._caches.items():
                self._caches[attention] = [F.pad(cache, (0, 0, 0, 0, 0, self._length)) for cache in pair]
        self.writers[:, :, self._length] = self._beams
        self._position.fill_(self._length)
        self._length += 1
        return is_full

    def update_mask(self) -> None:
        self._slots = torch.arange(self.writers.shape[2], device=self._position.device)
        by_others = self.writers[:, None, :, :, None] != self._beams  # [rows, 1, beams, capacity, beams]
        self._mask = by_others.float() * MASKED
        self._biases: dict[PositionBias, Tensor] = {}

    def _bias(self, position_bias: PositionBias) -> Tensor:
        if position_bias not in self._biases:
            bias = position_bias(self._position, self._slots)
            self._biases[position_bias] = (bias[..., None] + self._mask).flatten(-2)
        return self._biases[position_bias]

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        queries, *newest = (tensor.transpose(1, 2) for tensor in attention.queries_keys_and_values(x))
        if attention not in self._caches:
            rows, heads, beams, d_kv = queries.shape
            shape = (rows, heads, self.writers.shape[2], beams, d_kv)
            self._caches[attention] = [tensor.new_zeros(shape) for tensor in newest]
        keys, values = (
            cache.index_copy_(2, self._position, tensor[:, :, None]).flatten(2, 3)
            for cache, tensor in zip(self._caches[attention], newest)
        )
        return dot_product_attention(queries, keys, values, self._bias(attention.position_bias)).transpose(1, 2)


class _CrossAttentionCache:
    """The cross-attention KV cache. An input's beams share its keys and values, acting as its queries."""

    def __init__(self, memory: Tensor, layout: UnpaddedLayout):
        self._memory, self._layout = memory, layout
        self._bias = (layout.segment_ids[0] == 0)[:, None, None, :].float() * MASKED  # [rows, 1, 1, length]
        self._caches: dict[Attention, list[Tensor]] = {}  # Keys and values, [rows, heads, length, d_kv] each

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        if attention not in self._caches:
            blocks = [self._layout.to_blocks(flat)[0] for flat in attention.keys_and_values(self._memory)]
            self._caches[attention] = [block.transpose(1, 2).contiguous() for block in blocks]
        keys, values = self._caches[attention]
        return dot_product_attention(attention.queries(x).transpose(1, 2), keys, values, self._bias).transpose(1, 2)
