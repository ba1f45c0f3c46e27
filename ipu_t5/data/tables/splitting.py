"""Shuffling rows and holding out a validation split, by row numbers alone, so that the rows needn't be in memory."""

from __future__ import annotations

import numbers
from typing import Collection, Sequence

import numpy as np

from ipu_t5.core.checks import check_float, check_int
from ipu_t5.core.errors import UserError
from ipu_t5.core.seeds import derive_seed
from ipu_t5.data.tables.row_cache import RowsOnDisk, take
from ipu_t5.data.tables.table import Row

_ROUNDS = 8


def shuffled_indices(positions: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Which rows come at `positions` in a seeded shuffle of `count`, without making the rest of the shuffle.

    A Feistel network permutes the numbers below a power of four. Those that land beyond `count` go through it again.
    """
    half = np.uint64(max(2, ((count - 1).bit_length() + 1) // 2))
    mask = np.uint64(2 ** int(half) - 1)
    keys = [np.uint64(derive_seed(seed, "shuffle", round_)) for round_ in range(_ROUNDS)]
    rows = positions.astype(np.uint64)
    pending = np.arange(len(positions))
    while len(pending):
        left, right = rows[pending] >> half, rows[pending] & mask
        for key in keys:
            left, right = right, left ^ (_splitmix64(right + key) & mask)
        rows[pending] = (left << half) | right
        pending = pending[rows[pending] >= count]
    return rows.astype(np.int64)


def _splitmix64(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def check_validation_size(size: float | None, splits: Collection[str]) -> int | float | None:
    """Checks `validation_size`, a number of rows or a share of them, for a Task with these splits, and returns it."""
    if size is None:
        return None
    if "train" not in splits or "validation" in splits:
        raise UserError("validation_size makes a 'validation' split out of 'train'. Give 'train' and not the other.")
    if isinstance(size, numbers.Integral):
        return check_int("validation_size", size)
    return check_float("validation_size, unless it is a whole number of rows,", size, minimum=1e-12, below=1)


def train_test_split(rows: Sequence[Row], size: float, seed: int) -> tuple[Sequence[Row], Sequence[Row]]:
    """Returns the rows that are kept and those held out, each in their own order."""
    count = size if isinstance(size, int) else max(1, round(size * len(rows)))
    if count >= len(rows):
        raise UserError(f"validation_size={size} leaves none of the {len(rows):,} rows to train on. Make it smaller.")
    held = np.sort(shuffled_indices(np.arange(count), len(rows), derive_seed(seed, "validation")))
    kept_before = held - np.arange(count)
    parts = (
        RowsOnDisk(len(rows) - count, lambda at: take(rows, at + np.searchsorted(kept_before, at, side="right"))),
        RowsOnDisk(count, lambda at: take(rows, held[at])),
    )
    return parts if isinstance(rows, RowsOnDisk) else (list(parts[0]), list(parts[1]))
