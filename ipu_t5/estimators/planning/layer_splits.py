"""Dividing layers among a replica's IPUs: as the user asked, or so as to balance memory and arithmetic."""

from __future__ import annotations

import functools
from typing import Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.estimators.ipu.config import Mode
from ipu_t5.estimators.planning.plan import AIM_BYTES, OVERHEAD_BYTES, Costs, Stage, stages_of
from ipu_t5.models.costs import ModelProfile


def place(profile: ModelProfile, layers_per_ipu: Sequence[int], head_ipu: int) -> list[Stage]:
    ipus = [ipu for ipu, count in enumerate(layers_per_ipu) for _ in range(count)]
    return stages_of([(0, profile.embedding), *zip(ipus, profile.layers), (head_ipu, profile.head)])


def requested_split(mode: Mode, layers: int) -> list[int] | None:
    """`layers_per_ipu` with each -1 filled in, or None if the planner is to choose."""
    counts = list(mode.layers_per_ipu)
    if counts == [-1]:
        return None
    if len(counts) == 1:
        return [layers]
    open_ipus = [ipu for ipu, count in enumerate(counts) if count == -1]
    given = sum(counts) + len(open_ipus)
    if given > layers or (given < layers and not open_ipus):
        raise UserError(
            f"{mode.prefix}layers_per_ipu={counts} places {given} layers, but the model has {layers}, counting the "
            f"encoder's and the decoder's. The nearest split is {_nearest_split(counts, layers)}. "
            f"Or give only {mode.prefix}ipus_per_replica, and the planner will choose."
        )
    for ipu in open_ipus:
        counts[ipu] = (layers - given) // len(open_ipus)
    if open_ipus:
        counts[open_ipus[-1]] += layers - sum(counts)
    return counts


def balanced_split(profile: ModelProfile, costs: Costs, ipus: int, head_ipu: int) -> list[int]:
    """The split whose busiest IPU has the least arithmetic, among those that leave room, or else the most room."""
    layers = profile.layers
    returns = head_ipu != ipus - 1  # Whether the head is a stage of its own.
    fewest = [int(ipu not in (0, head_ipu) and ipu <= len(layers)) for ipu in range(ipus)]  # No IPU idles needlessly.

    @functools.lru_cache(maxsize=None)
    def load(ipu: int, start: int, end: int) -> tuple[int, int]:
        parts = [*([profile.embedding] if ipu == 0 else []), *layers[start:end]]
        parts += [profile.head] if ipu == head_ipu and not returns else []
        held, working = costs.stage(parts, ipus - 1 - ipu + returns, 1) if parts else (0, 0)
        if ipu == head_ipu and returns:
            head_held, head_working = costs.stage([profile.head], 0, 1)
            held, working, parts = held + head_held, max(working, head_working), [*parts, profile.head]
        return OVERHEAD_BYTES + held + working, sum(part.multiplications for part in parts)

    def search(limit: int | None) -> tuple[int, tuple[int, ...]]:
        """Minimizes the greatest memory, or within a `limit` on that, the greatest arithmetic."""

        @functools.lru_cache(maxsize=None)
        def best(ipu: int, start: int) -> tuple[float, float, tuple[int, ...]]:
            if ipu == ipus:
                return 0, 0, ()
            options = []
            for end in range(start + fewest[ipu], len(layers) - sum(fewest[ipu + 1 :]) + 1):
                if ipu == ipus - 1 and end < len(layers):
                    continue
                memory, work = load(ipu, start, end)
                cost = memory if limit is None else work if memory <= limit else float("inf")
                worst, squares, counts = best(ipu + 1, end)
                options.append((max(cost, worst), cost**2 + squares, (end - start, *counts)))  # Ties go to the evenest.
            return min(options)

        worst, _, counts = best(0, 0)
        return int(worst), counts

    least_memory, _ = search(None)
    return list(search(max(least_memory, AIM_BYTES))[1])


def _nearest_split(counts: Sequence[int], layers: int) -> list[int]:
    nearest = [max(count, 0) for count in counts]
    while sum(nearest) > layers:
        nearest[nearest.index(max(nearest))] -= 1
    while sum(nearest) < layers:
        nearest[min(reversed(range(len(nearest))), key=nearest.__getitem__)] += 1
    return nearest
