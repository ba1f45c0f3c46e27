"""Seeds for each random choice, derived from the run's one seed.

No generator lives from step to step, so a checkpoint's seed and counters are its whole random state.
"""

from __future__ import annotations

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Returns the seed for one `purpose`, such as ("sample", 3).

    It has 30 bits, which leaves seqio room to add to it within an int32.
    """
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 2
