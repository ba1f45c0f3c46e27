"""A pipeline's plan: which IPU runs each part of a model, how a call's rows are divided, and the memory it takes.

A pipeline of processes is planned in the same terms, with a process in place of each IPU.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Collection, NamedTuple, Sequence

from ipu_t5.models.costs import LayerCost

IPU_BYTES = 900 * 10**6  # A Mk2's memory.
TARGET_BYTES = 720 * 10**6  # What the planner stays under if it can. Estimates are rough, and a failed compile is slow.
FAR_OVER_BYTES = 1125 * 10**6  # A quarter over. Up to here, the estimate's error may be all that is wrong.
MAX_IPUS = 64  # For one process.

OVERHEAD_BYTES = 100 * 10**6  # An allowance on each IPU for code, exchange buffers and matmul scratch space.


class Stage(NamedTuple):
    """A pipeline stage: parts of a model that run one after another on one IPU."""

    ipu: int
    parts: Sequence[LayerCost]

    def describe(self) -> str:
        groups = itertools.groupby(self.parts, key=lambda part: part.group)
        return ", ".join(_describe(name, [part.module.rpartition(".")[2] for part in parts]) for name, parts in groups)


def stages_of(placed: Sequence[tuple[int, LayerCost]]) -> list[Stage]:
    """Groups (IPU, part) pairs into stages. A new one begins wherever the forward pass changes IPU."""
    return [Stage(ipu, [part for _, part in run]) for ipu, run in itertools.groupby(placed, key=lambda pair: pair[0])]


def minimum_accumulation(stages: Sequence[Stage]) -> int:
    """The fewest micro-batches that fill the pipeline. Each stage but the last runs again for the backward pass."""
    return 2 * len(stages) - 1


def reserved_ipus(ipus: int) -> int:
    """How many IPUs get reserved in order to use so many, since they come in powers of two."""
    return 1 << (ipus - 1).bit_length()


@dataclasses.dataclass(frozen=True)
class Plan:
    """The stages and batch sizes that a graph is compiled for. Its `str` is a table for people to read."""

    stages: Sequence[Stage]
    memory: Sequence[int]  # Estimated bytes on each IPU of a replica.
    costs: MemoryEstimate  # What they were estimated by.
    matmul_proportions: Sequence[float]  # For each IPU of a replica.
    head_pieces: int  # The head's serialization factor.
    micro_batch_size: int
    replicas: int
    device_iterations: int
    accumulation: int = 1
    batch_size: int | None = None  # Real rows in a training step. None for inference.

    @property
    def ipus_per_replica(self) -> int:
        return len(self.memory)

    @property
    def layers_per_ipu(self) -> list[int]:
        ipus = [ipu for ipu, parts in self.stages for part in parts if part.group not in ("embedding", "head")]
        return [ipus.count(ipu) for ipu in range(self.ipus_per_replica)]

    @property
    def rows_per_step(self) -> int:
        """The rows of all micro-batches in a step. Those beyond `batch_size` are empty, and add nothing to the loss."""
        return self.micro_batch_size * self.accumulation * self.replicas

    @property
    def rows_per_call(self) -> int:
        return self.rows_per_step * self.device_iterations

    @property
    def fits(self) -> bool:
        """Whether it is estimated to fit. Only Poplar's compiler can tell for sure."""
        return max(self.memory) <= IPU_BYTES

    def verdict(self) -> str:
        """Whether it is estimated to fit, and if not, what fills the fullest IPU. It is in whole sentences."""
        purpose = "Inference" if self.batch_size is None else "Training"
        fullest = max(self.memory)
        ipu = self.memory.index(fullest)
        estimate = f"IPU {ipu}, the fullest, is estimated to need {megabytes(fullest)} of its {megabytes(IPU_BYTES)}"
        if self.fits:
            return f"{purpose} should fit. {estimate}."
        shares = self.costs.shares(self.stages, ipu, self.micro_batch_size)
        uses = [f"{megabytes(shares[use])} for {use}" for use in sorted(shares, key=lambda use: -shares[use])]
        finding = "doesn't fit" if self.is_far_over else "may not fit"
        return f"{purpose} {finding}. {estimate}: {', '.join(uses[:-1])} and {uses[-1]}.{self._oversized_part()}"

    @property
    def is_far_over(self) -> bool:
        """Whether it is further from fitting than an error in the estimate can explain."""
        return max(self.memory) > FAR_OVER_BYTES or max(self.resident_memory) > IPU_BYTES

    @property
    def resident_memory(self) -> list[int]:
        """Each IPU's bytes of weights, gradients and optimizer state. Unlike activations, those are no estimate."""
        return [self.costs.resident(_parts_on(self.stages, ipu)) for ipu in range(self.ipus_per_replica)]

    def _oversized_part(self) -> str:
        """A sentence, led by a space, about a part that no split can find room for, or else ""."""
        part = max((part for stage in self.stages for part in stage.parts), key=lambda x: self.costs.resident([x]))
        if (needed := self.costs.resident([part])) <= IPU_BYTES:
            return ""
        name = f"The {part.group}" if part.group in ("embedding", "head") else "One layer"
        return f" {name} alone holds {megabytes(needed)} and can't be divided, so more IPUs alone won't help."

    @property
    def ipu_ids(self) -> list[int]:
        """What poptorch is to call each IPU.

        An offline target has as many IPUs as the highest id implies, where hardware has a power of two, and the
        executable cache tells the two apart. Inference, which often uses only some of a replica, skips ids to match.
        """
        *others, last = range(self.ipus_per_replica)
        return [*others, reserved_ipus(last + 1) - 1 if self.batch_size is None else last]

    def without(self, groups: Collection[str] = ()) -> Plan:
        """The plan for a graph that leaves out some groups of parts. IPUs that have nothing to do are dropped."""
        placed = [(ipu, part) for ipu, parts in self.stages for part in parts if part.group not in groups]
        used = sorted({ipu for ipu, _ in placed})
        return dataclasses.replace(
            self,
            stages=stages_of([(used.index(ipu), part) for ipu, part in placed]),
            memory=[self.memory[ipu] for ipu in used],
            matmul_proportions=[self.matmul_proportions[ipu] for ipu in used],
        )

    def __str__(self) -> str:
        rows = [("stage", "IPU", "layers", "parameters", "estimated memory")]
        seen = set()
        for index, stage in enumerate(self.stages):
            parameters = sum(part.parameters for part in stage.parts)
            memory = "counted above" if stage.ipu in seen else megabytes(self.memory[stage.ipu])
            rows.append(
                (str(index), str(stage.ipu), stage.describe(), f"{parameters:,}" if parameters else "tied", memory)
            )
            seen.add(stage.ipu)
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, ">><>>", widths)) for row in rows]
        return "\n".join([*table, *self._summary()])

    def _summary(self) -> list[str]:
        ipus = self.ipus_per_replica * self.replicas
        idle = "" if reserved_ipus(ipus) == ipus else f", of {reserved_ipus(ipus)} reserved"
        lines = [f"IPUs: {self.ipus_per_replica} in a replica x {self.replicas} replicas = {ipus}{idle}"]
        if self.batch_size is None:
            lines.append(f"Rows in a micro-batch: {self.micro_batch_size}")
        else:
            empty = self.rows_per_step - self.batch_size
            lines.append(
                f"Rows in a step: micro-batch {self.micro_batch_size} x accumulation {self.accumulation} x "
                f"{self.replicas} replicas = {self.rows_per_step}" + (f", {empty} of them empty" if empty else "")
            )
            lines.append(f"Steps in a call: {self.device_iterations}")
        return lines


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def _parts_on(stages: Sequence[Stage], ipu: int) -> list[LayerCost]:
    return [part for stage in stages if stage.ipu == ipu for part in stage.parts]


def _describe(group: str, indices: Sequence[str]) -> str:
    if group in ("embedding", "head"):
        return group
    return f"{group} {indices[0]}" + (f"-{indices[-1]}" if len(indices) > 1 else "")


@dataclasses.dataclass(frozen=True)
class MemoryEstimate:
    """The estimate of the bytes that stages need, for one precision, optimizer and way of running."""

    weight_bytes: int
    training: bool
    state_bytes: float = 0  # The optimizer's, on chip, for each trained parameter.
    checkpoint_layers: bool = False
    clipping_bytes: int = 0  # For each trained parameter, if clipping needs a float32 copy of its gradient.
    beams: int = 1

    def resident(self, parts: Sequence[LayerCost]) -> int:
        """The bytes of weights, gradient accumulators and optimizer state, which don't depend on the batch."""
        per_trained = self.weight_bytes + self.clipping_bytes + self.state_bytes if self.training else 0
        return int(sum(part.parameters * self.weight_bytes + part.trained * per_trained for part in parts))

    def stage(self, parts: Sequence[LayerCost], later_stages: int, rows: int) -> tuple[int, int]:
        """Returns the bytes that a stage always holds, and those that it needs only while it runs."""
        activations = [part.activations.bytes(self.weight_bytes) for part in parts]
        received = parts[0].received.bytes(self.weight_bytes)
        if not self.training:
            caches = self.beams * self.weight_bytes * sum(part.cache for part in parts)
            return self.resident(parts) + rows * caches, rows * (received + max(activations))
        if self.checkpoint_layers and later_stages:
            received += sum(4 * part.output for part in parts[:-1])
            activations = [max(activations)]
        # A stage stashes its inputs for every micro-batch in flight, and recomputes the rest for one at a time.
        in_flight = 2 * later_stages + 1
        return self.resident(parts) + rows * in_flight * received, rows * sum(activations)

    def memory(self, stages: Sequence[Stage], ipus: int, rows: int) -> list[int]:
        """The bytes on each IPU. Stages that share one take turns, so only the larger working space counts."""
        held, working = [OVERHEAD_BYTES] * ipus, [0] * ipus
        for index, (ipu, parts) in enumerate(stages):
            stage_held, stage_working = self.stage(parts, len(stages) - 1 - index, rows)
            held[ipu] += stage_held
            working[ipu] = max(working[ipu], stage_working)
        return [sum(pair) for pair in zip(held, working)]

    def shares(self, stages: Sequence[Stage], ipu: int, rows: int) -> dict[str, int]:
        """What `memory` gives for one IPU, by what the bytes are for. Uses that take nothing are left out."""
        parts = _parts_on(stages, ipu)
        own = [self.stage(x.parts, len(stages) - 1 - index, rows) for index, x in enumerate(stages) if x.ipu == ipu]
        held, working = zip(*own)
        trained = sum(part.trained for part in parts) if self.training else 0
        kept = "the inputs and position biases of micro-batches in flight" if self.training else "the KV cache"
        shares = {
            "weights": self.weight_bytes * sum(part.parameters for part in parts),
            "gradients": (self.weight_bytes + self.clipping_bytes) * trained,
            "optimizer state": int(self.state_bytes * trained),
            f"the activations of {rows} {'rows' if rows > 1 else 'row'}": max(working),
            kept: sum(held) - self.resident(parts),
            "code and scratch space": OVERHEAD_BYTES,
        }
        return {use: size for use, size in shares.items() if size >= 0.5e6}
