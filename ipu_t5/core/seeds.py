"""Seeds for each random choice, derived from the run's one seed.

No generator lives from step to step, so a checkpoint's seed and counters are its whole random state.
"""

from __future__ import annotations

import hashlib

import numpy as np

_FEISTEL_ROUNDS = 8


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Returns the seed for one `purpose`, such as ("sample", 3).

    It has 30 bits, which leaves seqio room to add to it within an int32.
    """
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 2


def shuffled_indices(positions: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Which rows come at `positions` in a seeded shuffle of `count`, without making the rest of the shuffle.

    A Feistel network permutes the numbers below a power of four. Those that land beyond `count` go through it again.
    """
    half = np.uint64(max(2, ((count - 1).bit_length() + 1) // 2))
    mask = np.uint64(2 ** int(half) - 1)
    keys = [np.uint64(derive_seed(seed, "shuffle", round_)) for round_ in range(_FEISTEL_ROUNDS)]
    rows = positions.astype(np.uint64)
    pending = np.arange(len(positions))
    while len(pending):
        left, right = rows[pending] >> half, rows[pending] & mask
        for key in keys:
            left, right = right, left ^ (splitmix64(right + key) & mask)
        rows[pending] = (left << half) | right
        pending = pending[rows[pending] >= count]
    return rows.astype(np.int64)


def splitmix64(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: a hash of each `uint64`, which unlike NumPy's generators is the same in every release."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values
