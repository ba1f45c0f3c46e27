"""The decoder in plain PyTorch. It runs on a GPU, and on a CPU it is the native decoder's reference and fallback."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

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
Recorder = Callable[[StepFn], StepFn]

_MIN_WIDTH = 32  # Of the keys in a recorded step. With fewer, a short output would need several recordings.
_MAX_RECORDINGS = 4  # Each keeps its activations. A job's shapes change slowly.


class _Inputs(NamedTuple):
    """A `Step` as tensors, with each run of slots padded to one width."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    self_slots: Tensor  # [tokens, width]
    cross_slots: Tensor  # [tokens, another width]
    attributes: Any  # As in `Conditions`.
    summary: Any


class TorchDecoder:
    """A scheduler's `Decoder`, whose passes take about `max_bytes` at most.

    With `record`, steps are padded to a few shapes, since the cost of one on a GPU is that of launching its kernels.
    It turns a step into one that replays it, such as a CUDA graph, and may run the step to learn it.
    """

    def __init__(self, network: T5, cache: KVCache, max_bytes: int, record: Recorder | None = None):
        self.cache = cache
        self.cheap_rows = 64 if record else 8
        self._network, self._max_bytes, self._record = network, max_bytes, record
        self._device = cache.entries.device
        half = network.architecture.num_heads * PAGE
        self._entries = {  # The cache from a layer's first key on, and from its first value. Its attentions share them.
            attention: (cache.entries[2 * layer * half :], cache.entries[(2 * layer + 1) * half :])
            for layer, block in enumerate(network.decoder.blocks)
            for attention in (block.self_attention, block.cross_attention)
            if attention is not None
        }
        self._recordings: dict[tuple[int, ...], tuple[_Inputs, StepFn]] = {}
        self._last_shape: tuple[int, ...] = ()

    def encode(self, prompts: Sequence[Prompt], tables: Sequence[SlotTable]) -> None:
        architecture = self._network.architecture
        for batch in self._batches(prompts):
            memory, attributes = self._encode(prompts[batch])
            slots = np.concatenate([table.inputs for table in tables[batch]])
            rows = _rows(self._indices(slots), architecture.num_heads)
            for block in self._network.decoder.blocks:
                if (attention := block.cross_attention) is not None:
                    _store(self._entries[attention], rows, attention.keys_and_values(memory))
            set_conditions(tables[batch], attributes, memory if architecture.cut_cross_attention else None)

    def encoder_outputs(self, prompts: Sequence[Prompt]) -> Iterator[Tensor]:
        """The encoder's output for each prompt, [tokens, d_model]. It stores nothing in the cache."""
        for batch in self._batches(prompts):
            memory, _ = self._encode(prompts[batch])
            yield from memory.split([len(prompt.inputs) for prompt in prompts[batch]])

    def _batches(self, prompts: Sequence[Prompt]) -> Iterator[slice]:
        costs = [encoding_bytes(self._network.architecture, len(prompt.inputs)) for prompt in prompts]
        return slices_within(costs, self._max_bytes)

    def _encode(self, prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor | None]:
        """The encoder's output, [tokens, d_model], and each prompt's attribute."""
        network, architecture = self._network, self._network.architecture
        layout, _ = flat_layouts([(len(prompt.inputs), 1) for prompt in prompts], self._device)
        attributes = attribute_indices([prompt.attribute for prompt in prompts], architecture.attribute_embeddings)
        per_token = None if attributes is None else layout.per_token(copy_to_device(attributes, self._device))
        embedded = network.shared(self._indices(np.concatenate([prompt.inputs for prompt in prompts])))
        return network.encode(embedded, layout, per_token), attributes

    def step(self, step: Step, candidates: int) -> Logits:
        # A search that was put off gives all its tokens again, and each token is padded to the step's longest runs.
        keys = int(step.spans[:, 2].max() + step.spans[:, 4].max())
        size = max(1, self._max_bytes // decoding_bytes(self._network.architecture, keys))
        hidden = torch.cat([self._outputs(part) for part in step.split(size)])
        return Logits.of(self._network.logits(hidden).float(), candidates)

    def _outputs(self, step: Step) -> Tensor:
        """The decoder's output for the tokens that need logits, [outputs, d_model], from one pass."""
        shape: tuple[int, ...] = (len(step.tokens), int(step.spans[:, 2].max()), int(step.spans[:, 4].max()))
        outputs = self._indices(step.outputs)
        if self._record:
            shape = (_power_of_two(shape[0]), *(_power_of_two(max(width, _MIN_WIDTH)) for width in shape[1:]))
        inputs = self._inputs(step, *shape)
        hidden = self._replay(inputs, shape, self._record) if self._record else self._hidden(inputs)
        return hidden[outputs]

    def _inputs(self, step: Step, count: int, self_width: int, cross_width: int) -> _Inputs:
        padding = count - len(step.tokens)
        spans = np.pad(step.spans, ((0, padding), (0, 0)))
        tables = []
        for column, width in ((1, self_width), (3, cross_width)):
            starts, lengths, offsets = spans[:, column, None], spans[:, column + 1, None], np.arange(width)
            tables.append(np.where(offsets < lengths, step.slots.take(starts + offsets, mode="clip"), PADDING_SLOT))
        owners = np.pad(np.arange(len(step.tokens)), (0, padding))  # Padding borrows the first token.
        conditions = step.conditions.map(lambda tensor: copy_to_device(tensor[owners], self._device))
        tokens, positions, self_slots, cross_slots = map(self._indices, (step.tokens[owners], spans[:, 0], *tables))
        return _Inputs(tokens, positions, self_slots, cross_slots, *conditions)

    def _replay(self, inputs: _Inputs, shape: tuple[int, ...], record: Recorder) -> Tensor:
        """Runs a step from its shape's recording. A recording costs several steps, so a shape must first come twice."""
        is_repeated, self._last_shape = shape == self._last_shape, shape
        if shape not in self._recordings:
            if not is_repeated:
                return self._hidden(inputs)
            if len(self._recordings) == _MAX_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[shape] = inputs, record(functools.partial(self._hidden, inputs))
        buffers, replay = self._recordings[shape]
        for buffer, tensor in zip(buffers, inputs):
            if buffer is not tensor:
                buffer.copy_(tensor)
        return replay()

    def _hidden(self, inputs: _Inputs) -> Tensor:
        """The decoder's output, [tokens, d_model]. Running a step twice changes nothing."""
        heads, max_gathered = self._network.architecture.num_heads, self._max_bytes if self._record else None
        context = BlockContext(
            _CachedAttention(self._entries, _rows(inputs.self_slots, heads), inputs.positions, max_gathered),
            _CachedAttention(self._entries, _rows(inputs.cross_slots, heads), None, max_gathered),
            conditions=Conditions(inputs.attributes, inputs.summary),
        )
        return self._network.decoder(self._network.shared(inputs.tokens), context)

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


def _power_of_two(number: int) -> int:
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
