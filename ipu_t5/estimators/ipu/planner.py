"""The IPU planner, which fills in what an `IPUConfig` leaves open, and refuses what can't work before compiling."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Iterable, Iterator, Sequence

import torch

from ipu_t5.core.errors import UserError
from ipu_t5.estimators.ipu.config import IPUConfig, ModeSettings
from ipu_t5.estimators.ipu.optimizers import IPUOptimizer, clipping_bytes, state_bytes
from ipu_t5.estimators.planning.layer_splits import assign_stages, balanced_split
from ipu_t5.estimators.planning.plan import (
    MAX_IPUS,
    TARGET_BYTES,
    MemoryEstimate,
    Plan,
    minimum_accumulation,
    reserved_ipus,
)
from ipu_t5.models.costs import ModelProfile

_INFERENCE_ROWS = (8, 4, 2, 1)  # A call for one input still pays for them all.
# The rows' worth of time that a micro-batch is taken to cost besides its arithmetic. It only ranks the candidates.
_ROWS_OF_OVERHEAD = 0.5


@dataclasses.dataclass(frozen=True)
class Planner:
    """Chooses the `Plan` for a model, among those that a config allows."""

    config: IPUConfig
    profile: ModelProfile
    dtype: torch.dtype  # Of the weights.
    ipus: int | None  # The most to use. None means what the config asks for, or else the fewest that fit.

    def training(self, batch_size: int, optimizer: IPUOptimizer, micro_batch_size: int | None = None) -> Plan:
        """The plan with the fastest step, among those that leave room."""
        mode = self.config.mode(for_inference=False)
        plans: list[Plan] = []
        errors = []
        placements = functools.lru_cache(None)(lambda costs, width: list(self._placements(mode, costs, width)))
        for width in self._replica_widths(mode):
            # A replica with more IPUs than parts leaves some idle, which only a lack of memory justifies.
            if (self.ipus is None or width > len(self.profile.layers) + 1) and any(map(_leaves_room, plans)):
                break
            for replicas in self._replica_counts(mode, width):
                for placement in placements(self._training_costs(optimizer, replicas), width):
                    replicated = dataclasses.replace(placement, replicas=replicas)
                    try:
                        plans += self._with_batch_sizes(replicated, batch_size, micro_batch_size)
                    except UserError as error:
                        errors.append(error)
        if not plans:
            raise errors[-1]
        return min(plans, key=_training_rank)

    def inference(self, beams: int = 1, micro_batch_size: int | None = None) -> Plan:
        """The plan with the largest micro-batch, among those on the fewest IPUs that leave room."""
        mode = self.config.mode(for_inference=True)
        costs = MemoryEstimate(self._weight_bytes, training=False, beams=beams)
        plans: list[Plan] = []
        for width in self._replica_widths(mode):
            for placement in self._placements(mode, costs, width):
                sizes = [micro_batch_size] if micro_batch_size else _INFERENCE_ROWS
                plans += [_with_rows(placement, rows) for rows in sizes]
            if any(map(_leaves_room, plans)):
                break
        return min(plans, key=lambda plan: (max(*plan.memory, TARGET_BYTES), -plan.micro_batch_size, max(plan.memory)))

    def _replica_widths(self, mode: ModeSettings) -> list[int]:
        """The numbers of IPUs that a replica might have, fewest first."""
        width, replicas = mode.ipus_per_replica, mode.replication_factor
        limit = min(self.ipus or MAX_IPUS, MAX_IPUS)
        if replicas != (rounded_up := reserved_ipus(replicas)):
            raise UserError(
                f"IPUs are reserved in powers of two, which {replicas} replicas can't share equally. "
                f"Use {mode.prefix}replication_factor={rounded_up // 2} or {rounded_up}."
            )
        if (needed := reserved_ipus(width * replicas)) > limit:
            whose = f"ipus is {limit}" if self.ipus else f"one process gets at most {limit}"
            most = limit // reserved_ipus(width)
            remedy = f"{mode.prefix}replication_factor={most}" if most else f"at most {limit} IPUs in a replica"
            raise UserError(f"{replicas} replicas of {width} IPUs reserve {needed}, but {whose}. Use {remedy}.")
        splits = mode.serialized_embedding_splits_per_ipu or mode.serialized_projection_splits_per_ipu
        has_lists = list(mode.layers_per_ipu) != [-1] or splits or isinstance(mode.matmul_proportion, list)
        if width > 1 or has_lists:  # The config has settled it.
            return [width]
        most = min(limit // replicas, reserved_ipus(len(self.profile.layers) + 1))
        return [2**power for power in range(most.bit_length())]

    def _replica_counts(self, mode: ModeSettings, width: int) -> list[int]:
        if mode.replication_factor > 1 or self.ipus is None:
            return [mode.replication_factor]
        return [2**power for power in range((self.ipus // width).bit_length())]

    def _training_costs(self, optimizer: IPUOptimizer, replicas: int) -> MemoryEstimate:
        state: float = state_bytes(optimizer, self.dtype)
        if self.config.replicated_tensor_sharding:
            state /= replicas
        on_chip = 0 if self.config.optimizer_state_offchip else state
        recomputes = self.config.recompute_checkpoint_every_layer
        return MemoryEstimate(self._weight_bytes, True, on_chip, recomputes, clipping_bytes(optimizer, self.dtype))

    @property
    def _weight_bytes(self) -> int:
        return torch.finfo(self.dtype).bits // 8

    def _placements(self, mode: ModeSettings, costs: MemoryEstimate, width: int) -> Iterator[Plan]:
        """Plans for one row, with each place where the head might go."""
        head_ipus, pieces = self._head(mode, width)
        given = mode.matmul_proportion
        proportions = list(given) if isinstance(given, Sequence) else [given] * width
        for head_ipu in head_ipus:
            requested = _requested_split(mode, len(self.profile.layers))
            split = requested or balanced_split(self.profile, costs, width, head_ipu)
            stages = assign_stages(self.profile, split, head_ipu)
            memory = costs.memory(stages, width, 1)
            yield Plan(
                stages, memory, costs, proportions, pieces, 1, mode.replication_factor, mode.device_iterations
            ).without()

    def _head(self, mode: ModeSettings, width: int) -> tuple[list[int], int]:
        """The IPUs that the head may go on, and the pieces that its product is made in."""
        if not self.profile.is_t5:
            # As in optimum-graphcore, a head with weights of its own follows the last layer. It is never serialized.
            return [0 if self.profile.tied else width - 1], 1
        # A split that the user gave may have left room on IPU 0, where optimum-graphcore always puts the head.
        ipus = sorted({0, width - 1}) if not self.profile.tied and list(mode.layers_per_ipu) == [-1] else [0]
        table, head = mode.serialized_embedding_splits_per_ipu, mode.serialized_projection_splits_per_ipu
        if table and any(table[1:]):
            raise UserError(
                f"The embedding stays whole on IPU 0, so {mode.prefix}serialized_embedding_splits_per_ipu can't be "
                f"{table}. Use {mode.prefix}embedding_serialization_factor={sum(table)} instead."
            )
        if head:
            ipus = [ipu for ipu, count in enumerate(head) if count]
            if len(ipus) > 1 or (self.profile.tied and ipus != [0]):
                where = "IPU 0, with the embedding that it is tied to" if self.profile.tied else "one IPU"
                raise UserError(
                    f"The head stays on {where}, so {mode.prefix}serialized_projection_splits_per_ipu can't be {head}. "
                    f"Use {mode.prefix}projection_serialization_factor={sum(head)} instead."
                )
        pieces = sum(head) if head else mode.projection_serialization_factor or 1
        if pieces == 1:
            pieces = sum(table) if table else mode.embedding_serialization_factor or 1
        if self.profile.vocab_size % pieces:
            raise UserError(
                f"The head's {self.profile.vocab_size:,} outputs can't be cut into {pieces} equal pieces. "
                f"Use a serialization factor of {_nearest(pieces, _divisors(self.profile.vocab_size))}."
            )
        return ipus, pieces

    def _with_batch_sizes(self, placement: Plan, batch_size: int, micro_batch_size: int | None) -> list[Plan]:
        """The ways to make a step. An accumulation left open is rounded up, and the spare rows stay empty."""
        minimum = minimum_accumulation(placement.stages)
        replicas = placement.replicas
        given = self.config.gradient_accumulation_steps
        times = self.profile.rows_per_row
        if given > 1:  # It describes the user's batch. An objective's added rows make further micro-batches.
            pairs = [(_micro_batch_rows(given, minimum, replicas, batch_size, micro_batch_size), times * given)]
        else:
            share = math.ceil(times * batch_size / replicas)
            sizes = [micro_batch_size] if micro_batch_size else range(1, min(math.ceil(share / minimum), 256) + 1)
            pairs = [(rows, max(minimum, math.ceil(share / rows))) for rows in sizes]
        return [
            dataclasses.replace(_with_rows(placement, rows), accumulation=count, batch_size=times * batch_size)
            for rows, count in pairs
        ]


def _requested_split(mode: ModeSettings, layers: int) -> list[int] | None:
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


def _nearest_split(counts: Sequence[int], layers: int) -> list[int]:
    nearest = [max(count, 0) for count in counts]
    while sum(nearest) > layers:
        nearest[nearest.index(max(nearest))] -= 1
    while sum(nearest) < layers:
        nearest[min(reversed(range(len(nearest))), key=nearest.__getitem__)] += 1
    return nearest


def _micro_batch_rows(
    accumulation: int, minimum: int, replicas: int, batch_size: int, micro_batch_size: int | None
) -> int:
    """The micro-batch size that an accumulation given by the user implies."""
    rows = micro_batch_size or max(1, batch_size // (accumulation * replicas))
    if accumulation >= minimum and rows * accumulation * replicas == batch_size:
        return rows
    if accumulation < minimum:
        cause = f"gradient_accumulation_steps={accumulation} can't fill this pipeline, which needs {minimum} or more."
    else:
        cause = (
            f"batch_size={batch_size} isn't {micro_batch_size or 'a whole number of'} rows in a micro-batch x "
            f"gradient_accumulation_steps={accumulation} x {replicas} replicas."
        )
    share, spare = divmod(batch_size, replicas)
    counts = [] if spare else [count for count in _divisors(share) if count >= minimum]
    counts = [count for count in counts if micro_batch_size in (None, share // count)]
    remedies = [f"gradient_accumulation_steps={_nearest(accumulation, counts)}"] if counts else []
    if accumulation >= minimum:
        sizes = [rows] if micro_batch_size else [rows, rows + 1]
        remedies.append(f"batch_size={_nearest(batch_size, [size * accumulation * replicas for size in sizes])}")
    remedy = f"Use {', or '.join(remedies)}, or leave" if remedies else "Leave"
    raise UserError(f"{cause} {remedy} gradient_accumulation_steps to the planner.")


def _leaves_room(plan: Plan) -> bool:
    return max(plan.memory) <= TARGET_BYTES


def _with_rows(placement: Plan, rows: int) -> Plan:
    memory = placement.costs.memory(placement.stages, placement.ipus_per_replica, rows)
    return dataclasses.replace(placement, micro_batch_size=rows, memory=memory)


def _training_rank(plan: Plan) -> tuple[float, ...]:
    """The key that plans are sorted by: room to spare, and then the time of a step, which the busiest IPU sets."""
    work = [0] * plan.ipus_per_replica
    for ipu, parts in plan.stages:
        work[ipu] += sum(part.multiplications for part in parts)
    cycles = plan.accumulation + minimum_accumulation(plan.stages) - 1  # Filling and draining included.
    time = max(work) * (plan.micro_batch_size + _ROWS_OF_OVERHEAD) * cycles
    return max(*plan.memory, TARGET_BYTES), time, plan.ipus_per_replica * plan.replicas, max(plan.memory)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _nearest(wanted: int, choices: Iterable[int]) -> str:
    """The choices just below and just above, in words."""
    ordered = sorted(choices)
    below = [choice for choice in ordered if choice < wanted]
    above = [choice for choice in ordered if choice >= wanted]
    return " or ".join(map(str, below[-1:] + above[:1]))
