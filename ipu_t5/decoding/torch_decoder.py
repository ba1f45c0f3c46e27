"""The decoder in plain PyTorch. It runs on a GPU, and on a CPU it is the native decoder's reference and fallback."""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Protocol, Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_t5.decoding.kv_cache.paged import PADDING_SLOT, PAGE, KVCache, SlotTable, Step
from ipu_t5.decoding.logits import Logits
from ipu_t5.decoding.search import Prompt
from ipu_t5.models.costs import decoding_bytes, encoding_bytes, slices_within
from ipu_t5.models.t5 import T5, BlockContext
from ipu_t5.nn.attention import MASKED, Attention, PositionBias
from ipu_t5.nn.conditioning import Conditions
from ipu_t5.nn.features import attribute_indices, copy_to_device
from ipu_t5.nn.kernels.dense import dot_product_attention
from ipu_t5.nn.kernels.sparse import RaggedAttention
from ipu_t5.nn.layouts import flat_layouts

StepFn = Callable[[], Tensor]

# The least sizes of a recorded step. Smaller ones would be no faster, and would need recordings of their own.
_MIN_TOKENS = 8
_MIN_WIDTH = 32


class Recorder(Protocol):
    """Records steps whose tensors stay in place, as CUDA graphs do."""

    def record(self, step: StepFn) -> StepFn | None:
        """A function that replays `step`, whose result is valid until any is replayed. None if it can't record."""

    def clear(self) -> None:
        """Frees the memory of the recordings, which must not be replayed again."""


class _Shape(NamedTuple):
    """The size that a step is padded to."""

    tokens: int
    self_width: int
    cross_width: int


class _Inputs(NamedTuple):
    """A `Step` as tensors of one `_Shape`."""

    # int32 [tokens, 2 + self_width + cross_width]: the id, the position and both runs of slots, to cross in one copy.
    indices: Tensor
    attributes: Any  # As in `Conditions`.
    summary: Any


class TorchDecoder:
    """A scheduler's `Decoder`, whose passes take about `max_bytes` at most.

    With a `recorder`, steps are padded to a few shapes, since the cost of one on a GPU is that of launching its
    kernels. Each shape is recorded once. A recording reads the network's weights and the cache where they were then.
    """

    def __init__(self, network: T5, cache: KVCache, max_bytes: int, recorder: Recorder | None = None):
        self.network, self.cache, self.max_bytes = network, cache, max_bytes
        self.cheap_rows = 64 if recorder else 8
        self._recorder = recorder
        self._memory_share = 1.0
        self._device = cache.entries.device
        half = network.architecture.num_heads * PAGE
        self._entries = {  # The cache from a layer's first key on, and from its first value. Its attentions share them.
            attention: (cache.entries[2 * layer * half :], cache.entries[(2 * layer + 1) * half :])
            for layer, block in enumerate(network.decoder.blocks)
            for attention in (block.self_attention, block.cross_attention)
            if attention is not None
        }
        self._recordings: dict[_Shape, tuple[_Inputs, StepFn]] = {}
        self._times_seen: collections.Counter[_Shape] = collections.Counter()

    def limit_memory(self, share: float) -> None:
        if share < self._memory_share and self._recorder:
            self._recordings.clear()
            self._times_seen.clear()
            self._recorder.clear()
        self._memory_share = share

    @property
    def _pass_bytes(self) -> int:
        return int(self.max_bytes * self._memory_share)

    def encode(self, prompts: Sequence[Prompt], tables: Sequence[SlotTable]) -> None:
        architecture = self.network.architecture
        for batch in self._batches(prompts):
            memory, attributes = self._encode(prompts[batch])
            slots = np.concatenate([table.inputs for table in tables[batch]])
            rows = _rows(self._indices(slots), architecture.num_heads)
            for block in self.network.decoder.blocks:
                if (attention := block.cross_attention) is not None:
                    _store(self._entries[attention], rows, attention.keys_and_values(memory))
            set_conditions(tables[batch], attributes, memory if architecture.cut_cross_attention else None)

    def encoder_outputs(self, prompts: Sequence[Prompt]) -> Iterator[Tensor]:
        """The encoder's output for each prompt, [tokens, d_model]. It stores nothing in the cache."""
        for batch in self._batches(prompts):
            memory, _ = self._encode(prompts[batch])
            yield from memory.split([len(prompt.inputs) for prompt in prompts[batch]])

    def _batches(self, prompts: Sequence[Prompt]) -> Iterator[slice]:
        costs = [encoding_bytes(self.network.architecture, len(prompt.inputs)) for prompt in prompts]
        return slices_within(costs, self._pass_bytes)

    def _encode(self, prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor | None]:
        """The encoder's output, [tokens, d_model], and each prompt's attribute."""
        network, architecture = self.network, self.network.architecture
        layout, _ = flat_layouts([(len(prompt.inputs), 1) for prompt in prompts], self._device)
        attributes = attribute_indices([prompt.attribute for prompt in prompts], architecture.attribute_embeddings)
        per_token = None if attributes is None else layout.per_token(copy_to_device(attributes, self._device))
        embedded = network.shared(self._indices(np.concatenate([prompt.inputs for prompt in prompts])))
        return network.encode(embedded, layout, per_token), attributes

    def step(self, step: Step, candidates: int) -> Logits:
        # A search that was put off gives all its tokens again, and each token is padded to the step's longest runs.
        _, *widths = self._shape(step)
        size = max(1, self._pass_bytes // decoding_bytes(self.network.architecture, sum(widths)))
        if self._recorder:
            size = power_of_two(size + 1) // 2  # So that padding takes no part past it.
        hidden = torch.cat([self._outputs(part) for part in step.split(size)])
        return Logits.of(self.network.logits(hidden).float(), candidates)

    def _shape(self, step: Step) -> _Shape:
        sizes = len(step.tokens), int(step.spans[:, 2].max()), int(step.spans[:, 4].max())
        if not self._recorder:
            return _Shape(*sizes)
        return _Shape(*map(power_of_two, map(max, sizes, (_MIN_TOKENS, _MIN_WIDTH, _MIN_WIDTH))))

    def _outputs(self, step: Step) -> Tensor:
        """The decoder's output for the tokens that need logits, [outputs, d_model], from one pass."""
        shape = self._shape(step)
        inputs, outputs = self._inputs(step, shape), self._indices(step.outputs)
        if self._recorder:
            self._times_seen[shape] += 1
            is_due = self._times_seen[shape] == 2  # A recording costs several steps, so a shape must first come twice.
            if is_due and (replay := self._recorder.record(functools.partial(self._hidden, inputs, shape))):
                self._recordings[shape] = inputs, replay
        if shape not in self._recordings:
            return self._hidden(inputs, shape)[outputs]
        buffers, replay = self._recordings[shape]
        for buffer, tensor in zip(buffers, inputs):
            if buffer is not tensor:
                buffer.copy_(tensor)
        return replay()[outputs]

    def _inputs(self, step: Step, shape: _Shape) -> _Inputs:
        count = len(step.tokens)
        owners = np.pad(np.arange(count), (0, shape.tokens - count))  # Padding borrows the first token, at position 0.
        indices = np.full((shape.tokens, 2 + shape.self_width + shape.cross_width), PADDING_SLOT, np.int32)
        indices[:, 0], indices[:count, 1], indices[count:, 1] = step.tokens[owners], step.spans[:, 0], 0
        for column, first in ((1, 2), (3, 2 + shape.self_width)):
            starts, lengths = step.spans[:, column, None], step.spans[:, column + 1, None]
            offsets = np.arange(lengths.max())
            slots = step.slots.take(starts + offsets, mode="clip")
            np.copyto(indices[:count, first : first + len(offsets)], slots, where=offsets < lengths)
        conditions = step.conditions.map(lambda tensor: copy_to_device(tensor[owners], self._device))
        return _Inputs(copy_to_device(indices, self._device), *conditions)

    def _hidden(self, inputs: _Inputs, shape: _Shape) -> Tensor:
        """The decoder's output, [tokens, d_model]. Running a step twice changes nothing."""
        heads, max_gathered = self.network.architecture.num_heads, self._pass_bytes if self._recorder else None
        indices = inputs.indices.long()
        self_slots, cross_slots = indices[:, 2:].split([shape.self_width, shape.cross_width], 1)
        context = BlockContext(
            _CachedAttention(self._entries, _rows(self_slots, heads), indices[:, 1], max_gathered),
            _CachedAttention(self._entries, _rows(cross_slots, heads), None, max_gathered),
            conditions=Conditions(inputs.attributes, inputs.summary),
        )
        return self.network.decoder(self.network.shared(indices[:, 0]), context)

    def _indices(self, array: np.ndarray) -> Tensor:
        return copy_to_device(array.astype(np.int64), self._device)


def set_conditions(tables: Sequence[SlotTable], attributes: Tensor | None, memory: Tensor | None) -> None:
    """Gives each table its input's attribute, and the row of `memory`, [tokens, d_model], for its first token."""
    if attributes is None and memory is None:
        return
    firsts = np.cumsum([0, *(len(table.inputs) for table in tables[:-1])])
    conditions = Conditions(attributes, None if memory is None else memory[firsts])
    for index, table in enumerate(tables):
        table.conditions = Conditions(*(None if each is None else each[index, None] for each in conditions))


def power_of_two(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << (number - 1).bit_length()


def _rows(slots: Tensor, heads: int) -> Tensor:
    """Each head's row for these slots. [tokens, ...] -> [tokens, heads, ...]"""
    offsets = torch.arange(0, heads * PAGE, PAGE, device=slots.device)
    return slots[:, None] + offsets.view(heads, *[1] * (slots.dim() - 1))


def _store(entries: Sequence[Tensor], rows: Tensor, keys_and_values: Sequence[Tensor]) -> None:
    """Writes keys and values, [tokens, heads, d_kv] each, to these `rows`, [tokens, heads], of a layer's `entries`."""
    for table, tensor in zip(entries, keys_and_values):
        table.index_copy_(0, rows.flatten(), tensor.flatten(0, 1).to(table.dtype))


class _CachedAttention:
    """The `AttentionBackend` of one step, in which each token sees its `rows`, [tokens, heads, width], of the cache.

    With `positions` it is self-attention. With `max_gathered`, it copies out so many bytes of keys and values at a
    time, in fixed shapes. Otherwise it reads them where they are, which only a CPU does well.
    """

    def __init__(
        self,
        entries: Mapping[Attention, Sequence[Tensor]],
        rows: Tensor,
        positions: Tensor | None,
        max_gathered: int | None,
    ):
        self._entries, self._rows, self._positions, self._max_gathered = entries, rows, positions, max_gathered
        self._kernels: dict[PositionBias | None, Callable[..., Tensor]] = {}
        if positions is not None:
            self._own_rows = rows.gather(2, positions[:, None, None].expand(-1, rows.shape[1], 1))

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        position_bias = None
        if self._positions is not None:
            position_bias = attention.position_bias
            _store(self._entries[attention], self._own_rows, attention.keys_and_values(x))
        if position_bias not in self._kernels:
            self._kernels = {position_bias: self._kernel(position_bias)}  # A layer's own bias isn't needed again.
        return self._kernels[position_bias](attention.queries(x), *self._entries[attention])

    def _kernel(self, position_bias: PositionBias | None) -> Callable[..., Tensor]:
        """A function of the queries, keys and values, for all layers with this bias."""
        rows = self._rows
        is_real = (rows[:, :1] != PADDING_SLOT).expand_as(rows)
        if position_bias is None:
            bias = (~is_real).float() * MASKED
        else:  # It masks the future, and so the padding.
            bias = position_bias(self._positions, torch.arange(rows.shape[2], device=rows.device)).transpose(0, 1)
        if self._max_gathered is not None:
            return functools.partial(_gathered_attention, rows, bias[:, :, None].contiguous(), self._max_gathered)
        return RaggedAttention(rows[is_real], is_real.sum(2).flatten(), bias[is_real]).dot_product_attention


def _gathered_attention(
    rows: Tensor, bias: Tensor, max_bytes: int, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Attention of `queries`, [tokens, heads, d_kv], to these `rows`, [tokens, heads, width], of keys and values."""
    size = max(1, max_bytes // (2 * rows[0].numel() * keys.shape[-1] * keys.element_size()))
    attended = [
        dot_product_attention(q[:, :, None].to(keys.dtype), keys[r], values[r], b)
        for q, r, b in zip(queries.split(size), rows.split(size), bias.split(size))
    ]
    return torch.cat(attended)[:, :, 0]
