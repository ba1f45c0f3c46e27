"""Seeds for each random choice, derived from the run's one seed.

No generator lives from step to step, so a checkpoint's seed and counters are its whole random state.
"""

from __future__ import annotations

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Returns 30 bits, which leaves seqio room to add to them within an int32."""
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 2
