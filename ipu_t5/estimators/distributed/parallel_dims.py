"""How the processes are arranged: replicas x shards x stages, with what the user left open filled in."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import torch

from ipu_t5.core import versions
from ipu_t5.core.checks import check_int
from ipu_t5.core.errors import UserError
from ipu_t5.estimators.interface import Workload
from ipu_t5.estimators.planning.layer_splits import balanced_split, place
from ipu_t5.estimators.planning.plan import Costs, Stage
from ipu_t5.optim.optimizers import LAMB, SGD, Adafactor, AdamW, Optimizer

_USABLE = 0.9  # Of a device's memory. The rest is for the runtime and fragmentation.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class ParallelDims(NamedTuple):
    replicas: int
    shards: int
    cuts: Sequence[Stage] = ()  # Empty without a pipeline.
    reason: str = ""  # For an automatic choice.

    @property
    def stages(self) -> int:
        return len(self.cuts) or 1

    def __str__(self) -> str:
        sizes = {"replicas": self.replicas, "shards": self.shards, "stages": self.stages}
        summary = " x ".join(f"{size} {name}" for name, size in sizes.items() if size > 1) or "1 replica"
        stages = [f"  stage {index}: {stage.describe()}" for index, stage in enumerate(self.cuts)]
        return "\n".join([f"{summary}{self.reason}.", *stages])


class ParallelConfig(NamedTuple):
    replicas: int | None
    shards: int | None
    stages: int
    layers_per_stage: Sequence[int] | None

    @classmethod
    def of(cls, replicas: int | None, shards: int | None, stages: int | None, layers: Any) -> ParallelConfig:
        if layers is None:
            return cls(replicas, shards, stages or 1, None)
        if not isinstance(layers, (list, tuple)) or not layers or stages not in (None, len(layers)):
            raise UserError(f"layers_per_stage must be a list with a number for each stage, not {layers!r}.")
        # The ends have the embedding and the head to do.
        counts = [
            check_int(f"layers_per_stage[{index}]", count, minimum=int(0 < index < len(layers) - 1))
            for index, count in enumerate(layers)
        ]
        return cls(replicas, shards, len(counts), counts)

    def check(self, processes: int) -> None:
        given = (self.replicas or 1) * (self.shards or 1) * self.stages
        is_open = None in (self.replicas, self.shards)
        if processes % given or (given != processes and not is_open):
            sizes = " x ".join(f"{name}={size}" for name, size in zip(self._fields, self[:3]) if size)
            raise UserError(
                f"{sizes} needs {'a multiple of ' * is_open}{given} processes, but the world size is {processes}. "
                f"Start it with `torchrun --nproc_per_node {given}`, or use sizes whose product is {processes}."
            )
        versions.check_parallelism(sharded=(self.shards or 1) > 1, pipelined=self.stages > 1)

    def grid(self, processes: int, workload: Workload, optimizer: Optimizer, room: int) -> ParallelDims:
        """`room` is the bytes that each process has for weights, gradients and the optimizer's state."""
        cuts, each = self._cuts(workload), processes // self.stages
        if self.replicas or self.shards or each == 1:
            replicas = self.replicas or each // (self.shards or 1)
            grid = ParallelDims(replicas, each // replicas, cuts)
        else:
            needed = _replica_bytes(workload, optimizer, cuts)
            reason = f", since a replica needs about {needed / 1e6:,.0f} MB and a process has {room / 1e6:,.0f} MB"
            grid = ParallelDims(each, 1, cuts, reason) if needed <= room else ParallelDims(1, each, cuts, reason)
        versions.check_parallelism(sharded=grid.shards > 1, pipelined=False)
        if grid.shards > 1 and type(optimizer) not in (Adafactor, AdamW, LAMB, SGD):
            raise UserError(
                f"{type(optimizer).__name__} doesn't know how to update a part of a tensor. "
                "Use Adafactor, AdamW, LAMB or SGD, or shards=1."
            )
        return grid

    def _cuts(self, workload: Workload) -> list[Stage]:
        if self.stages == 1:
            return []
        profile, last = workload.profile(), self.stages - 1
        layers = len(profile.layers)
        if self.stages > layers:
            raise UserError(
                f"stages={self.stages} is more than the model's {layers} layers, counting the encoder's and the "
                f"decoder's. Use at most {layers} stages, and the other processes as replicas or shards."
            )
        balanced = balanced_split(profile, Costs(weight_bytes=4, training=True), self.stages, last)
        if sum(self.layers_per_stage or balanced) != layers:
            raise UserError(
                f"layers_per_stage={self.layers_per_stage} doesn't add up to the model's {layers} layers, counting the "
                f"encoder's and the decoder's. Leave it out to get {balanced}."
            )
        return place(profile, self.layers_per_stage or balanced, last)


def device_bytes(device: torch.device) -> int:
    """What one process may use. On a CPU, those of one machine share its memory."""
    if device.type == "cuda":
        return int(_USABLE * torch.cuda.get_device_properties(device).total_memory)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # No container, or no limit.
        total = min(total, int(_CONTAINER_LIMIT.read_text()))
    return int(_USABLE * total / int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _replica_bytes(workload: Workload, optimizer: Optimizer, cuts: Sequence[Stage]) -> int:
    """For the fullest stage: weights, gradients, the buffers that these are summed in, and the optimizer's state."""
    if isinstance(optimizer, Adafactor):
        slots = bool(optimizer.beta1) + (not optimizer.factored)
    else:
        slots = bool(optimizer.momentum) if isinstance(optimizer, SGD) else 2
    if cuts:
        costs = Costs(weight_bytes=4, training=True, state_bytes=4 * (1 + slots))
        return max(costs.resident(stage.parts) for stage in cuts)
    return sum(4 * p.numel() * (1 + p.requires_grad * (2 + slots)) for p in workload.module.parameters())
