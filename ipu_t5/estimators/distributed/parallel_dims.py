"""How the processes are arranged: replicas x shards x stages, with what the user left open filled in."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple, Sequence

import torch

from ipu_t5.core import versions
from ipu_t5.core.checks import check_int
from ipu_t5.core.errors import UserError
from ipu_t5.estimators.interface import Workload
from ipu_t5.estimators.planning.layer_splits import assign_stages, balanced_split
from ipu_t5.estimators.planning.plan import OVERHEAD_BYTES, MemoryEstimate, Stage
from ipu_t5.models.costs import LayerCost
from ipu_t5.optim.optimizers import LAMB, SGD, Adafactor, AdamW, Optimizer

_USABLE_FRACTION = 0.9  # Of a device's memory. The rest is for the runtime and fragmentation.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class ParallelDims(NamedTuple):
    """The numbers of replicas, shards and stages, whose product is the number of processes."""

    replicas: int
    shards: int
    pipeline: Sequence[Stage] = ()  # Its stages. Empty without a pipeline.
    reason: str = ""  # For an automatic choice.

    @property
    def stages(self) -> int:
        return len(self.pipeline) or 1

    def __str__(self) -> str:
        sizes = {"replicas": self.replicas, "shards": self.shards, "stages": self.stages}
        summary = " x ".join(f"{size} {name}" for name, size in sizes.items() if size > 1) or "1 replica"
        stages = [f"  stage {index}: {stage.describe()}" for index, stage in enumerate(self.pipeline)]
        return "\n".join([f"{summary}{self.reason}.", *stages])


class ParallelConfig(NamedTuple):
    """The sizes that the user asked for. None is left open."""

    replicas: int | None
    shards: int | None
    stages: int
    layers_per_stage: Sequence[int] | None

    @classmethod
    def of(
        cls, replicas: int | None, shards: int | None, stages: int | None, layers: Sequence[int] | None
    ) -> ParallelConfig:
        """From a `DistributedEstimator`'s fields, of which `layers` implies the number of stages."""
        if layers is None:
            return cls(replicas, shards, stages or 1, None)
        if not isinstance(layers, (list, tuple)) or not layers or stages not in (None, len(layers)):
            raise UserError(f"layers_per_stage must be a list with a number for each stage, not {layers!r}.")
        # The ends have the embedding and the head to do.
        ends = (0, len(layers) - 1)
        counts = [
            check_int(f"layers_per_stage[{index}]", count, minimum=0 if index in ends else 1)
            for index, count in enumerate(layers)
        ]
        return cls(replicas, shards, len(counts), counts)

    def check(self, processes: int) -> None:
        """Refuses sizes that don't suit this number of processes, or this release of torch."""
        given = (self.replicas or 1) * (self.shards or 1) * self.stages
        is_open = None in (self.replicas, self.shards)
        if processes % given or (given != processes and not is_open):
            asked = {"replicas": self.replicas, "shards": self.shards, "stages": self.stages}
            sizes = " x ".join(f"{name}={size}" for name, size in asked.items() if size)
            needed = f"a multiple of {given}" if is_open else str(given)
            raise UserError(
                f"{sizes} needs {needed} processes, but the world size is {processes}. "
                f"Start it with `torchrun --nproc_per_node {given}`, or use sizes whose product is {processes}."
            )
        versions.check_parallelism(sharded=(self.shards or 1) > 1, pipelined=self.stages > 1)

    def resolve(self, processes: int, workload: Workload, optimizer: Optimizer, free_bytes: int) -> ParallelDims:
        """Fills in the open sizes. Each process has `free_bytes` for weights, gradients and the optimizer's state."""
        pipeline = self._pipeline(workload, optimizer, free_bytes)
        dp_size = processes // self.stages
        if self.replicas or self.shards or dp_size == 1:
            replicas = self.replicas or dp_size // (self.shards or 1)
            dims = ParallelDims(replicas, dp_size // replicas, pipeline)
        else:
            needed = _replica_bytes(workload, optimizer, pipeline)
            reason = (
                f", since a replica needs about {needed / 1e6:,.0f} MB and a process has {free_bytes / 1e6:,.0f} MB"
            )
            shards = 1 if needed <= free_bytes else dp_size
            dims = ParallelDims(dp_size // shards, shards, pipeline, reason)
        versions.check_parallelism(sharded=dims.shards > 1, pipelined=False)
        if dims.shards > 1 and type(optimizer) not in (Adafactor, AdamW, LAMB, SGD):
            raise UserError(
                f"{type(optimizer).__name__} doesn't know how to update a part of a tensor. "
                "Use Adafactor, AdamW, LAMB or SGD, or shards=1."
            )
        return dims

    def _pipeline(self, workload: Workload, optimizer: Optimizer, free_bytes: int) -> list[Stage]:
        if self.stages == 1:
            return []
        profile = workload.profile()
        if profile.tied:  # The last stage has a copy of the table.
            table = profile.embedding
            profile = profile._replace(head=profile.head._replace(parameters=table.parameters, trained=table.trained))
        last = self.stages - 1
        layers = len(profile.layers)
        if self.stages > layers:
            raise UserError(
                f"stages={self.stages} is more than the model's {layers} layers, counting the encoder's and the "
                f"decoder's. Use at most {layers} stages, and the other processes as replicas or shards."
            )
        # The planner adds an IPU's overhead to each stage. A process's is already left out of `free_bytes`.
        target = OVERHEAD_BYTES + free_bytes * (self.shards or 1)
        balanced = balanced_split(profile, _StageMemory.of(optimizer), self.stages, last, target)
        if sum(self.layers_per_stage or balanced) != layers:
            raise UserError(
                f"layers_per_stage={self.layers_per_stage} doesn't add up to the model's {layers} layers, counting the "
                f"encoder's and the decoder's. Leave it out to get {balanced}."
            )
        return assign_stages(profile, self.layers_per_stage or balanced, last)


class _StageMemory(MemoryEstimate):
    """What a process holds for its stage. Activations are left out, since micro-batches are sized to `memory_gb`."""

    @classmethod
    def of(cls, optimizer: Optimizer) -> _StageMemory:
        return cls(weight_bytes=4, training=True, state_bytes=4 * (1 + optimizer.full_size_slots))

    def stage(self, parts: Sequence[LayerCost], later_stages: int, rows: int) -> tuple[int, int]:
        return self.resident(parts), 0


def device_bytes(device: torch.device) -> int:
    """The memory that one process may use. On a CPU, those of one machine share its memory."""
    if device.type == "cuda":
        return int(_USABLE_FRACTION * torch.cuda.get_device_properties(device).total_memory)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # No container, or no limit.
        total = min(total, int(_CONTAINER_LIMIT.read_text()))
    return int(_USABLE_FRACTION * total / int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _replica_bytes(workload: Workload, optimizer: Optimizer, pipeline: Sequence[Stage]) -> int:
    """The memory for the fullest stage's weights, gradients, reduction buffers and optimizer state."""
    if pipeline:
        return max(_StageMemory.of(optimizer).resident(stage.parts) for stage in pipeline)
    parameters = list(workload.module.parameters())
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    return 4 * (sum(parameter.numel() for parameter in parameters) + (2 + optimizer.full_size_slots) * trained)
