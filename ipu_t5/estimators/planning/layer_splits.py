"""Dividing a model's layers among a pipeline's devices, so as to balance memory and arithmetic."""

from __future__ import annotations

import functools
import math
from typing import Sequence

from ipu_t5.estimators.planning.plan import OVERHEAD_BYTES, TARGET_BYTES, MemoryEstimate, Stage, stages_of
from ipu_t5.models.costs import ModelProfile


def assign_stages(profile: ModelProfile, layers_per_ipu: Sequence[int], head_ipu: int) -> list[Stage]:
    """The stages for a split of the layers. The embedding goes on IPU 0, and the head on `head_ipu`."""
    ipus = [ipu for ipu, count in enumerate(layers_per_ipu) for _ in range(count)]
    return stages_of([(0, profile.embedding), *zip(ipus, profile.layers), (head_ipu, profile.head)])


def balanced_split(
    profile: ModelProfile, costs: MemoryEstimate, ipus: int, head_ipu: int, target_bytes: int = TARGET_BYTES
) -> list[int]:
    """The split whose busiest IPU has the least arithmetic, among those within `target_bytes`, or else the smallest."""
    layers = profile.layers
    head_is_apart = head_ipu != ipus - 1  # It is then a stage of its own, after the last IPU's.
    # No IPU idles needlessly.
    min_layers = [1 if ipu not in (0, head_ipu) and ipu <= len(layers) else 0 for ipu in range(ipus)]

    @functools.lru_cache(maxsize=None)
    def load(ipu: int, start: int, end: int) -> tuple[int, int]:
        """An IPU's bytes and multiplications, if it gets these layers."""
        parts = [profile.embedding] if ipu == 0 else []
        parts += layers[start:end]
        if ipu == head_ipu and not head_is_apart:
            parts.append(profile.head)
        later_stages = ipus - ipu if head_is_apart else ipus - ipu - 1
        held, working = costs.stage(parts, later_stages, 1) if parts else (0, 0)
        if ipu == head_ipu and head_is_apart:
            head_held, head_working = costs.stage([profile.head], 0, 1)
            held += head_held
            working = max(working, head_working)
            parts.append(profile.head)
        return OVERHEAD_BYTES + held + working, sum(part.multiplications for part in parts)

    def search(limit: int | None) -> tuple[int, tuple[int, ...]]:
        """Minimizes the greatest memory, or within a `limit` on that, the greatest arithmetic."""

        @functools.lru_cache(maxsize=None)
        def best(ipu: int, start: int) -> tuple[float, float, tuple[int, ...]]:
            if ipu == ipus:
                return 0, 0, ()
            options: list[tuple[float, float, tuple[int, ...]]] = []
            for end in range(start + min_layers[ipu], len(layers) - sum(min_layers[ipu + 1 :]) + 1):
                if ipu == ipus - 1 and end < len(layers):
                    continue
                memory, work = load(ipu, start, end)
                if limit is None:
                    cost: float = memory
                else:
                    cost = work if memory <= limit else math.inf
                if options and (cost == math.inf or cost > min(options)[0]):
                    break  # Each further layer only adds to this IPU's cost.
                worst, squares, counts = best(ipu + 1, end)
                options.append((max(cost, worst), cost**2 + squares, (end - start, *counts)))  # Ties go to the evenest.
            return min(options)

        worst, _, counts = best(0, 0)
        return int(worst), counts

    least_memory, _ = search(None)
    return list(search(max(least_memory, target_bytes))[1])
