"""Sequence packing: several short examples in one row of a batch."""

from __future__ import annotations

from typing import Iterator

from ipu_t5.core.batch import Example
from ipu_t5.core.lengths import Lengths


def pack_rows(
    examples: Iterator[Example], num_rows: int, lengths: Lengths
) -> tuple[list[list[Example]], Example | None]:
    """Packs by first fit: each example goes in the first row with room.

    Also returns the first one that fit none. If the examples run out before that, there may be fewer rows.
    """
    rows: list[list[Example]] = [[] for _ in range(num_rows)]
    room = [lengths] * num_rows
    for example in examples:
        inputs, targets = len(example.inputs), example.decoder_length
        index = next((i for i, free in enumerate(room) if inputs <= free.inputs and targets <= free.targets), None)
        if index is None:
            return rows, example
        rows[index].append(example)
        room[index] = Lengths(room[index].inputs - inputs, room[index].targets - targets)
    return [row for row in rows if row], None
