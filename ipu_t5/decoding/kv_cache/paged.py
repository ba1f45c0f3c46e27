"""The paged KV cache, and the `Step` that tells a decoder where in it each token's keys and values are.

A slot holds one token's keys and values for every layer: an input's for cross-attention, or an output's for
self-attention. They stay where they were first written, so beams that share a past list the same slots.
"""

from __future__ import annotations

import heapq
from operator import itemgetter
from typing import Iterator, NamedTuple, Sequence

import numpy as np
import torch

from ipu_t5.models.architecture import Architecture
from ipu_t5.nn.conditioning import Conditions
from ipu_t5.nn.kernels.native import aligned_empty

PAGE = 8  # The slots that are handed out together.
PADDING_SLOT = 0  # Never handed out, and always finite, so that padding may read it and write to it.
_WITHIN_PAGE = np.arange(PAGE, dtype=np.int32)


def pages_for(input_length: int, beams: int, positions: int) -> int:
    """The pages of one input whose beams have so many positions."""
    return -(-input_length // PAGE) + beams * -(-positions // PAGE)


def page_bytes(architecture: Architecture, dtype: torch.dtype) -> int:
    return PAGE * architecture.decoder_layers * 2 * architecture.d_attention * torch.finfo(dtype).bits // 8


class SlotTable:
    """The slots of one input and of its beams."""

    def __init__(self, pages: list[int], input_length: int, beams: int):
        self.pages = pages  # The first slot of each.
        self.inputs = _slots_of(pages)[:input_length]  # [input length]
        self.outputs = np.empty((beams, 0), np.int32)  # [beams, reserved positions]
        self.length = 0  # The positions whose keys and values are in the cache.
        self.conditions = Conditions()  # [1, ...] each. The encoder sets them, for a network that has any.

    def continue_from(self, parents: Sequence[int], length: int) -> None:
        """Makes each beam a continuation of the first `length` positions of its parent. Later ones stay its own."""
        self.length = length
        if len(self.outputs) > 1:
            self.outputs[: len(parents), :length] = self.outputs[parents, :length]

    def branch(self, length: int, positions: Sequence[int]) -> list[np.ndarray]:
        """Gives slots to a tree of tokens that grows from a lone beam of `length`. Returns the slots that each sees.

        The beam is left with the path to the last of them, and the other slots are spare again after the step.
        """
        self.outputs = self.outputs.copy()  # The step already refers to the beam's.
        (slots,), seen = self.outputs, []
        for spare, position in enumerate(positions, length):
            slots[position], slots[spare] = slots[spare], slots[position]
            seen.append(slots[: position + 1].copy())
        return seen


class KVCache:
    """Keys and values in `pages` pages of slots. On a CPU, a page takes no memory until it is first used.

    `entries` is [pages, layers, 2, heads, PAGE, d_kv], flattened to [rows, d_kv]. A slot's number is the row of its
    first layer's first key. Each further head, half and layer is `PAGE` rows on.
    """

    def __init__(self, architecture: Architecture, pages: int, dtype: torch.dtype, device: torch.device):
        page_rows = architecture.decoder_layers * 2 * architecture.num_heads * PAGE
        shape = ((1 + pages) * page_rows, architecture.d_kv)
        self.entries = (
            aligned_empty(shape, dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)
        )
        self.pages, self._page_rows = pages, page_rows
        self.bytes = pages * page_bytes(architecture, dtype)
        self.clear()

    def clear(self) -> None:
        """Frees every page."""
        rows = self._page_rows
        self.entries[:rows] = 0
        self._free = list(range(rows, len(self.entries), rows))  # A heap, so the same few are used again.

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def add(self, input_length: int, beams: int) -> SlotTable:
        """Slots for a new input. There must be pages for it."""
        return SlotTable(self._take(pages_for(input_length, 0, 0)), input_length, beams)

    def reserve(self, table: SlotTable, positions: int) -> bool:
        """Gives each of the table's beams slots for so many positions, or returns False if there are too few."""
        beams, reserved = table.outputs.shape
        if positions <= reserved:
            return True
        needed = pages_for(0, beams, positions - reserved)
        if needed > self.free_pages:
            return False
        pages = self._take(needed)
        table.pages += pages
        table.outputs = np.concatenate([table.outputs, _slots_of(pages).reshape(beams, -1)], 1)
        return True

    def release(self, table: SlotTable) -> None:
        while table.pages:
            heapq.heappush(self._free, table.pages.pop())

    def _take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]


def _slots_of(pages: Sequence[int]) -> np.ndarray:
    return (np.array(pages, np.int32)[:, None] + _WITHIN_PAGE).ravel()


class Feed(NamedTuple):
    """One input's share of a step.

    With `draft_positions`, the draft is a tree, depth first: each token follows the latest one at the position before.
    """

    table: SlotTable
    beams: Sequence[Sequence[int]]  # All the tokens of each beam. The step takes those that aren't in the cache yet.
    draft: Sequence[int] = ()  # More tokens, to follow those of a lone beam.
    draft_positions: Sequence[int] = ()


class Step(NamedTuple):
    """The tokens of one pass through the decoder: any number from each beam, at any positions.

    A token sees two runs of `slots`: its beam's up to its own, which it first writes, and its input's.
    """

    tokens: np.ndarray  # int64 [tokens]
    spans: np.ndarray  # int32 [tokens, 5]: the position, and then the start and the length of each run
    slots: np.ndarray  # int32
    outputs: np.ndarray  # int32: the tokens that need logits. They are each beam's last, and its draft.
    conditions: Conditions  # [tokens, ...] each

    @classmethod
    def of(cls, feeds: Sequence[Feed]) -> Step:
        tokens: list[int] = []
        spans: list[int] = []
        outputs: list[int] = []
        runs, counts, end = [], [], 0
        for table, beams, draft, draft_positions in feeds:
            input_start, input_length, first = end, len(table.inputs), len(tokens)
            runs.append(table.inputs)
            end += input_length
            for slots, beam in zip(table.outputs, beams):
                tokens += beam[table.length :]
                outputs += range(len(tokens) - 1, len(tokens) + len(draft))
                tokens += draft
                for position in range(table.length, len(beam) + len(draft) - len(draft_positions)):
                    spans += position, end, position + 1, input_start, input_length
                runs.append(slots)
                end += len(slots)
            for slots in table.branch(len(beams[0]), draft_positions) if draft_positions else ():
                spans += len(slots) - 1, end, len(slots), input_start, input_length
                runs.append(slots)
                end += len(slots)
            counts.append(len(tokens) - first)
        return cls(
            np.array(tokens, np.int64),
            np.array(spans, np.int32).reshape(-1, 5),
            np.concatenate(runs),
            np.array(outputs, np.int32),
            _per_token([feed.table.conditions for feed in feeds], counts),
        )

    def split(self, size: int) -> Iterator[Step]:
        """Steps of at most `size` tokens, which do this one's work if they run in order."""
        for start in range(0, len(self.tokens), size):
            own = slice(start, start + size)
            outputs = self.outputs[(own.start <= self.outputs) & (self.outputs < own.stop)] - start
            yield Step(self.tokens[own], self.spans[own], self.slots, outputs, self.conditions.map(itemgetter(own)))


def _per_token(conditions: Sequence[Conditions], counts: Sequence[int]) -> Conditions:
    if all(tensor is None for tensor in conditions[0]):
        return conditions[0]
    owners = np.repeat(np.arange(len(counts)), counts)
    return Conditions(*(None if each[0] is None else torch.cat(each)[owners] for each in zip(*conditions)))
