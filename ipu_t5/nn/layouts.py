"""Layouts, the two ways to arrange a stack's tokens: fixed rows, and flat.

Position-wise layers don't care which is in use. Attention asks the layout for padded blocks of
[rows, length, ...], and the segment ids that say which example each position of a block belongs to.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any, Protocol, Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_t5.core import gpu_paths
from ipu_t5.core.torch_defaults import autocast_dtype
from ipu_t5.nn.dropout import dropout_mask
from ipu_t5.nn.features import copy_to_device
from ipu_t5.nn.kernels.dense import can_fuse_attention

# A block may hold this many times the attention scores that its examples need...
_PADDING_ALLOWED = 1.3
# ...plus this many, which cost about as much as the calls for one more block.
_SCORES_PER_CALL = 4096

# On a GPU, attention's rows have one of these lengths, or a multiple of the last. Each is compiled on its own.
_ROW_LENGTHS = (128, 256, 512)
_SHORT_TARGETS = 4  # Targets that are this many times shorter than their inputs get rows that are too.
# One very long example would make the rows of all the others as long. Past both of these, they are grouped instead.
_MAX_PACKED_SCORES = 2**25
_MAX_PACKED_PADDING = 8


class Layout(Protocol):
    """An arrangement of tokens, which attention can turn into padded blocks and back."""

    segment_ids: Sequence[Tensor]  # [rows, length] for each block. 0 is padding.

    def to_blocks(self, x: Tensor) -> Sequence[Tensor]:
        """The tokens' values -> [rows, length, ...] for each block"""

    def from_blocks(self, blocks: Sequence[Tensor]) -> Tensor:
        """The reverse of `to_blocks`."""

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        """Drops the same features all along a sequence, as Mesh does."""


class FixedShapeLayout:
    """Tokens as [rows, length], with several examples to a row if packed. Shapes never depend on the data."""

    def __init__(self, segment_ids: Tensor):
        self.segment_ids: Sequence[Tensor] = [segment_ids]

    def to_blocks(self, x: Tensor) -> Sequence[Tensor]:
        return [x]

    def from_blocks(self, blocks: Sequence[Tensor]) -> Tensor:
        return blocks[0]

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return x * dropout_mask(x, (x.shape[0], 1, x.shape[2]), rate)


class UnpaddedLayout:
    """Tokens as [tokens], one example after another with no padding.

    Each of `groups` is a run of examples that attention pads to one length.
    """

    def __init__(self, lengths: Sequence[int], groups: Sequence[slice], device: torch.device):
        sizes = np.asarray(lengths)
        real = [np.arange(sizes[group].max()) < sizes[group, None] for group in groups]  # [rows, length] each
        slot_is_real = np.concatenate([block.ravel() for block in real])
        slot_of_token = np.flatnonzero(slot_is_real)
        token_of_slot = np.zeros(len(slot_is_real), np.int64)  # Padding borrows token 0, and is masked.
        token_of_slot[slot_of_token] = np.arange(sizes.sum())

        self.segment_ids: Sequence[Tensor] = [copy_to_device(block, device).int() for block in real]
        self.lengths = lengths
        self._slot_of_token = copy_to_device(slot_of_token, device)
        self._token_of_slot = copy_to_device(token_of_slot, device)
        self._example_of_token = copy_to_device(np.repeat(np.arange(len(sizes)), sizes), device)
        self._is_padded = not slot_is_real.all()

    @classmethod
    def unpadded(cls, lengths: Sequence[int], device: torch.device) -> UnpaddedLayout:
        """A layout with a block for each run of one length, so that nothing is padded."""
        starts = [0, *(np.flatnonzero(np.diff(lengths)) + 1)]
        return cls(lengths, list(map(slice, starts, [*starts[1:], len(lengths)])), device)

    def to_blocks(self, x: Tensor) -> Sequence[Tensor]:
        padded = x.index_select(0, self._token_of_slot) if self._is_padded else x
        slots = padded.split([ids.numel() for ids in self.segment_ids])
        return [block.unflatten(0, ids.shape) for block, ids in zip(slots, self.segment_ids)]

    def from_blocks(self, blocks: Sequence[Tensor]) -> Tensor:
        slots = torch.cat([block.flatten(0, 1) for block in blocks])
        return slots.index_select(0, self._slot_of_token) if self._is_padded else slots

    def per_token(self, per_example: Tensor) -> Tensor:
        """[examples, ...] -> [tokens, ...]"""
        return per_example.index_select(0, self._example_of_token)

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return _ScaleByExample.apply(x, *self.dropout_masks(x, x.shape[1], rate))

    def dropout_masks(self, like: Tensor, width: int, rate: float) -> tuple[Tensor, Tensor]:
        """Draws `dropout`'s masks, [examples, width], in the dtype of `like`. Also returns each token's example."""
        return dropout_mask(like, (len(self.lengths), width), rate), self._example_of_token


@dataclass(frozen=True)
class LayoutDropout:
    """A layout's dropout at one rate, as a function."""

    layout: Layout
    rate: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.layout.dropout(x, self.rate)


class PackedRowsLayout(UnpaddedLayout):
    """Tokens as [tokens], which attention packs into a single block, with several examples to a row.

    `rows` lists the examples of each row. The block's padding is zeros.
    """

    def __init__(self, lengths: Sequence[int], rows: Sequence[Sequence[int]], length: int, device: torch.device):
        sizes = np.asarray(lengths)
        first_slots, segments = [0] * len(lengths), [0] * len(lengths)
        for index, row in enumerate(rows):
            slot = index * length
            for segment, example in enumerate(row, 1):
                first_slots[example], segments[example] = slot, segment
                slot += lengths[example]
        example_of_token = np.repeat(np.arange(len(sizes)), sizes)
        slot_of_token = np.arange(sizes.sum()) + (first_slots - (sizes.cumsum() - sizes))[example_of_token]
        segment_ids = np.zeros(len(rows) * length, np.int32)
        segment_ids[slot_of_token] = np.asarray(segments)[example_of_token]

        self.segment_ids = [copy_to_device(segment_ids.reshape(len(rows), length), device)]
        self.lengths = lengths
        self._slot_of_token = copy_to_device(slot_of_token, device)
        self._example_of_token = copy_to_device(example_of_token, device)

    def to_blocks(self, x: Tensor) -> Sequence[Tensor]:
        rows, length = self.segment_ids[0].shape
        slots = x.new_zeros(rows * length, *x.shape[1:]).index_copy_(0, self._slot_of_token, x)
        return [slots.unflatten(0, (rows, length))]

    def from_blocks(self, blocks: Sequence[Tensor]) -> Tensor:
        return blocks[0].flatten(0, 1).index_select(0, self._slot_of_token)

    def tensors(self) -> list[Tensor]:
        """What `to_blocks` and `from_blocks` read."""
        return [*self.segment_ids, self._slot_of_token]


class DrawnDropout:
    """Dropout whose masks, [examples, width], have been drawn. Each call uses up as many columns as it needs."""

    def __init__(self, masks: Tensor, example_of_token: Tensor):
        self._masks, self._example_of_token = masks, example_of_token
        self._used = 0

    def __call__(self, x: Tensor) -> Tensor:
        masks = self._masks.narrow(1, self._used, x.shape[1])
        self._used += x.shape[1]
        return _ScaleByExample.apply(x, masks.to(x.dtype), self._example_of_token)

    def tensors(self) -> list[Tensor]:
        """What a call reads."""
        return [self._masks, self._example_of_token]


class _ScaleByExample(torch.autograd.Function):
    """`x * masks[example_of_token]`, keeping one mask an example for the backward pass instead of one a token."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, masks: Tensor, example_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(masks, example_of_token)
        return masks.index_select(0, example_of_token).mul_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        masks, example_of_token = ctx.saved_tensors
        return masks.index_select(0, example_of_token).mul_(gradient), None, None


def flat_layouts(lengths: Sequence[tuple[int, int]], device: torch.device) -> tuple[UnpaddedLayout, UnpaddedLayout]:
    """The encoder's and decoder's layouts for examples of these (input, decoder) lengths, best given sorted."""
    inputs, targets = zip(*lengths)
    dtype = autocast_dtype(device) or torch.float32
    if gpu_paths.takes("packed attention", device) and can_fuse_attention(device, dtype):
        room = _row_lengths(inputs, targets)
        rows = _pack(lengths, room)
        needed = sum(_scores(*pair) for pair in lengths)
        if len(rows) * _scores(*room) <= max(_MAX_PACKED_SCORES, _MAX_PACKED_PADDING * needed):
            return PackedRowsLayout(inputs, rows, room[0], device), PackedRowsLayout(targets, rows, room[1], device)
    groups = _group_similar_lengths(lengths)
    return UnpaddedLayout(inputs, groups, device), UnpaddedLayout(targets, groups, device)


def _row_lengths(inputs: Sequence[int], targets: Sequence[int]) -> tuple[int, int]:
    """The lengths of the encoder's and the decoder's packed rows."""
    longest = max(*inputs, *targets)
    length = next((size for size in _ROW_LENGTHS if size >= longest), longest + -longest % _ROW_LENGTHS[-1])
    are_short = _SHORT_TARGETS * max(targets) <= length and _SHORT_TARGETS * sum(targets) <= sum(inputs)
    return length, length // _SHORT_TARGETS if are_short else length


def _pack(lengths: Sequence[tuple[int, int]], room: tuple[int, int]) -> list[list[int]]:
    """The examples of each row. A row takes the longest that are left while they fit, and then the shortest."""
    left = collections.deque(sorted(range(len(lengths)), key=lambda example: sum(lengths[example])))
    rows = []
    while left:
        row, (inputs, targets) = [], room
        for end, take in ((-1, left.pop), (0, left.popleft)):
            while left and (pair := lengths[left[end]])[0] <= inputs and pair[1] <= targets:
                row.append(take())
                inputs, targets = inputs - pair[0], targets - pair[1]
        rows.append(row)
    return rows


def _scores(inputs: int, targets: int) -> int:
    return inputs * inputs + inputs * targets + targets * targets


def _group_similar_lengths(lengths: Sequence[tuple[int, int]]) -> list[slice]:
    starts = [0]
    needed = 0  # The scores that the current group's examples need.
    longest = (0, 0)
    for index, pair in enumerate(lengths):
        needed += _scores(*pair)
        longest = (max(longest[0], pair[0]), max(longest[1], pair[1]))
        padded = (index + 1 - starts[-1]) * _scores(*longest)
        if padded > _PADDING_ALLOWED * needed + _SCORES_PER_CALL:
            starts.append(index)
            needed = _scores(*pair)
            longest = pair
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], len(lengths)])]
