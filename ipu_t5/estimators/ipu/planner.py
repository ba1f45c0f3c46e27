"""Fills in what an `IPUConfig` leaves open, and refuses what can't work, before anything is compiled."""

from __future__ import annotations

import dataclasses
import math
from typing import Iterable, Iterator, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.estimators.ipu.config import IPUConfig, Mode
from ipu_t5.estimators.planning.layer_splits import balanced_split, place, requested_split
from ipu_t5.estimators.planning.plan import AIM_BYTES, IPU_BYTES, MAX_IPUS, Costs, Plan, minimum_accumulation, reserved
from ipu_t5.models.costs import ModelProfile
from ipu_t5.optim.optimizers import SGD, Optimizer

_INFERENCE_ROWS = (8, 4, 2, 1)  # A call for one input still pays for them all.
# The rows' worth of time that a micro-batch is taken to cost besides its arithmetic. It only ranks the candidates.
_ROWS_OF_OVERHEAD = 0.5


@dataclasses.dataclass(frozen=True)
class Planner:
    config: IPUConfig
    profile: ModelProfile
    weight_bytes: int
    ipus: int | None  # The most to use. None means what the config asks for, or else the fewest that fit.

    def training(self, batch_size: int, optimizer: Optimizer, micro_batch_size: int | None = None) -> Plan:
        mode, plans, refusals = self.config.mode(for_inference=False), [], []
        for width in self._widths(mode):
            for replicas in self._replica_counts(mode, width):
                costs = self._training_costs(optimizer, replicas)
                for layout in self._layouts(mode, costs, width, replicas):
                    try:
                        self._check_resident(layout, costs)
                        plans += self._batchings(layout, costs, batch_size, micro_batch_size)
                    except UserError as refusal:
                        refusals.append(refusal)
            if self.ipus is None and any(max(plan.memory) <= AIM_BYTES for plan in plans):
                break
        if not plans:
            raise refusals[-1]
        return min(plans, key=_training_rank)

    def inference(self, beams: int = 1, micro_batch_size: int | None = None) -> Plan:
        mode, costs = self.config.mode(for_inference=True), Costs(self.weight_bytes, training=False, beams=beams)
        plans: list[Plan] = []
        for width in self._widths(mode):
            for layout in self._layouts(mode, costs, width, mode.replication_factor):
                sizes = [micro_batch_size] if micro_batch_size else _INFERENCE_ROWS
                plans += [_with_rows(layout, costs, rows) for rows in sizes]
            if any(max(plan.memory) <= AIM_BYTES for plan in plans):
                break
        best = min(plans, key=lambda plan: (max(*plan.memory, AIM_BYTES), -plan.micro_batch_size, max(plan.memory)))
        self._check_resident(best, costs)
        return best

    def _widths(self, mode: Mode) -> list[int]:
        """The numbers of IPUs that a replica might have, fewest first."""
        width, replicas, limit = mode.ipus_per_replica, mode.replication_factor, min(self.ipus or MAX_IPUS, MAX_IPUS)
        if replicas != reserved(replicas):
            raise UserError(
                f"IPUs are reserved in powers of two, which {replicas} replicas can't share equally. "
                f"Use {mode.prefix}replication_factor={reserved(replicas) // 2} or {reserved(replicas)}."
            )
        if reserved(width * replicas) > limit:
            whose = f"ipus is {limit}" if self.ipus else f"one process gets at most {limit}"
            most = limit // reserved(width)
            remedy = f"{mode.prefix}replication_factor={most}" if most else f"at most {limit} IPUs in a replica"
            raise UserError(
                f"{replicas} replicas of {width} IPUs reserve {reserved(width * replicas)}, but {whose}. Use {remedy}."
            )
        splits = mode.serialized_embedding_splits_per_ipu or mode.serialized_projection_splits_per_ipu
        if width > 1 or list(mode.layers_per_ipu) != [-1] or splits or isinstance(mode.matmul_proportion, list):
            return [width]
        most = min(limit // replicas, len(self.profile.layers) + 1)
        return [2**power for power in range(most.bit_length())]

    def _replica_counts(self, mode: Mode, width: int) -> list[int]:
        if mode.replication_factor > 1 or self.ipus is None:
            return [mode.replication_factor]
        return [2**power for power in range((self.ipus // width).bit_length())]

    def _training_costs(self, optimizer: Optimizer, replicas: int) -> Costs:
        # The first moment has the weights' type, and the second is float32.
        state: float = (4 if optimizer.momentum else 0) if isinstance(optimizer, SGD) else self.weight_bytes + 4
        if self.config.replicated_tensor_sharding:
            state /= replicas
        on_chip = 0 if self.config.optimizer_state_offchip else state
        return Costs(self.weight_bytes, True, on_chip, self.config.recompute_checkpoint_every_layer)

    def _layouts(self, mode: Mode, costs: Costs, width: int, replicas: int) -> Iterator[Plan]:
        """Plans for one row, with each place where the head might go."""
        head_ipus, pieces = self._head(mode, width)
        given = mode.matmul_proportion
        proportions = list(given) if isinstance(given, Sequence) else [given] * width
        for head_ipu in head_ipus:
            split = requested_split(mode, len(self.profile.layers)) or balanced_split(
                self.profile, costs, width, head_ipu
            )
            stages = place(self.profile, split, head_ipu)
            memory = costs.memory(stages, width, 1)
            yield Plan(stages, memory, proportions, pieces, 1, replicas, mode.device_iterations).without()

    def _head(self, mode: Mode, width: int) -> tuple[list[int], int]:
        """The IPUs that the head may go on, and the pieces that its product is made in."""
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

    def _check_resident(self, plan: Plan, costs: Costs) -> None:
        """Unlike activations, these bytes are no estimate."""
        for ipu in range(plan.ipus_per_replica):
            needed = costs.resident([part for stage in plan.stages if stage.ipu == ipu for part in stage.parts])
            if needed > IPU_BYTES:
                remedies = ["precision='float16'"] * (self.weight_bytes > 2)
                remedies += ["optimizer_state_offchip=True"] * bool(costs.state_bytes)
                held = "weights, gradients and optimizer state" if costs.training else "weights"
                raise UserError(
                    f"IPU {ipu} would need {needed / 1e6:,.0f} MB for {held} alone, and has {IPU_BYTES // 10**6}. "
                    f"Use {' or '.join([*remedies, 'more IPUs in a replica'])}."
                )

    def _batchings(self, layout: Plan, costs: Costs, batch_size: int, micro_batch_size: int | None) -> list[Plan]:
        """The ways to make a step. An accumulation left open is rounded up, and the spare rows stay empty."""
        least, replicas = minimum_accumulation(layout.stages), layout.replicas
        given, times = self.config.gradient_accumulation_steps, self.profile.rows_per_row
        if given > 1:  # It describes the user's batch. An objective's added rows make further micro-batches.
            pairs = [(_rows_for(given, least, replicas, batch_size, micro_batch_size), times * given)]
        else:
            share = math.ceil(times * batch_size / replicas)
            sizes = [micro_batch_size] if micro_batch_size else range(1, min(math.ceil(share / least), 256) + 1)
            pairs = [(rows, max(least, math.ceil(share / rows))) for rows in sizes]
        return [
            dataclasses.replace(_with_rows(layout, costs, rows), accumulation=count, batch_size=times * batch_size)
            for rows, count in pairs
        ]


def _rows_for(accumulation: int, least: int, replicas: int, batch_size: int, micro_batch_size: int | None) -> int:
    """The micro-batch size that an accumulation given by the user implies."""
    rows = micro_batch_size or max(1, batch_size // (accumulation * replicas))
    if accumulation >= least and rows * accumulation * replicas == batch_size:
        return rows
    if accumulation < least:
        cause = f"gradient_accumulation_steps={accumulation} can't fill this pipeline, which needs {least} or more."
    else:
        cause = (
            f"batch_size={batch_size} isn't {micro_batch_size or 'a whole number of'} rows in a micro-batch x "
            f"gradient_accumulation_steps={accumulation} x {replicas} replicas."
        )
    share, spare = divmod(batch_size, replicas)
    counts = [] if spare else [count for count in _divisors(share) if count >= least]
    counts = [count for count in counts if micro_batch_size in (None, share // count)]
    remedies = [f"gradient_accumulation_steps={_nearest(accumulation, counts)}"] if counts else []
    if accumulation >= least:
        sizes = [rows] if micro_batch_size else [rows, rows + 1]
        remedies.append(f"batch_size={_nearest(batch_size, [size * accumulation * replicas for size in sizes])}")
    remedy = f"Use {', or '.join(remedies)}, or leave" if remedies else "Leave"
    raise UserError(f"{cause} {remedy} gradient_accumulation_steps to the planner.")


def _with_rows(layout: Plan, costs: Costs, rows: int) -> Plan:
    memory = costs.memory(layout.stages, layout.ipus_per_replica, rows)
    return dataclasses.replace(layout, micro_batch_size=rows, memory=memory)


def _training_rank(plan: Plan) -> tuple[float, ...]:
    """Room to spare comes first, and then the time of a step, which the busiest IPU sets."""
    work = [0] * plan.ipus_per_replica
    for ipu, parts in plan.stages:
        work[ipu] += sum(part.multiplications for part in parts)
    beats = plan.accumulation + minimum_accumulation(plan.stages) - 1  # Filling and draining included.
    time = max(work) * (plan.micro_batch_size + _ROWS_OF_OVERHEAD) * beats
    return max(*plan.memory, AIM_BYTES), time, plan.ipus_per_replica * plan.replicas, max(plan.memory)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _nearest(wanted: int, choices: Iterable[int]) -> str:
    """The choices just below and just above, in words."""
    ordered = sorted(choices)
    near = [choice for choice in ordered if choice < wanted][-1:] + [c for c in ordered if c >= wanted][:1]
    return " or ".join(map(str, near))
