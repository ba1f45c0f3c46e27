"""Forward and backward passes in which every process runs all the layers, on its own share of the rows."""

from __future__ import annotations

import abc
import contextlib
from dataclasses import dataclass
from typing import Any, ContextManager

import torch
from torch import Tensor, nn

from ipu_t5.core.meta_tensors import materialize, meta_copy
from ipu_t5.estimators.distributed.process_group import ProcessMesh
from ipu_t5.estimators.distributed.sharding import lay_out
from ipu_t5.estimators.interface import Workload
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.estimators.pytorch.prepacking import forget_copies
from ipu_t5.estimators.pytorch.recompute import recomputing
from ipu_t5.nn.features import Features


@dataclass
class ParallelStrategy(abc.ABC):
    workload: Workload
    placement: Placement
    mesh: ProcessMesh
    micro_batch_size: int | None
    recompute: bool

    def __post_init__(self) -> None:
        forget_copies(self.workload.module)
        self._recomputed = self.workload.cut_points if self.recompute else ()
        # Recomputing holds one layer's activations and every layer's input: about as much as four layers'.
        self._max_bytes = self.placement.max_bytes * max(1, len(self._recomputed) // 4)
        self.module = self._build()  # Has the parameters that this process holds, under the workload's names.

    @abc.abstractmethod
    def run(self, batch: Any, scale: float) -> Tensor:
        """Leaves the gradient of `scale` x the summed loss, averaged over the shares. Returns this share's loss."""

    @abc.abstractmethod
    def _build(self) -> nn.Module: ...


class _FlatPasses(ParallelStrategy):
    _runner: Any

    def run(self, batch: Any, scale: float) -> Tensor:
        share = batch.shares(self.mesh.ways)[self.mesh.share]
        parts = list(self.workload.flat_parts(share, self._max_bytes, self.micro_batch_size))
        self._runner.train()  # An objective may have decoded since the last step.
        passes, total = self._count(len(parts)), torch.zeros((), device=self.placement.device)
        for index in range(passes):
            with self._exchanging(is_last=index == passes - 1):
                if index < len(parts):
                    total += self._pass(parts[index], scale)
                else:  # The others wait for this process in each exchange.
                    self._pass(self._filler(batch), 0.0)
        return total

    def _pass(self, features: Features, scale: float) -> Tensor:
        with self.placement.autocast(), recomputing(self.module, self._recomputed):
            loss = self._runner(**self.placement.send(features))
        (loss * scale).backward()
        return loss.detach()

    def _filler(self, batch: Any) -> Features:
        """The least that there is to compute on."""
        return next(self.workload.flat_parts(batch, 1, None))

    @abc.abstractmethod
    def _count(self, parts: int) -> int:
        """The passes to make, if this process's share is in so many parts."""

    @abc.abstractmethod
    def _exchanging(self, is_last: bool) -> ContextManager[Any]: ...


class ReplicatedDataParallel(_FlatPasses):
    """DDP, on the workload's own module."""

    def _build(self) -> nn.Module:
        module = self.workload.module
        materialize(module, self.placement.device)
        self._runner = nn.parallel.DistributedDataParallel(
            module.to(self.placement.device),
            process_group=self.mesh.groups["replicas"],
            gradient_as_bucket_view=True,
        )
        self._is_warm = False
        return module

    def run(self, batch: Any, scale: float) -> Tensor:
        if not self._is_warm:
            # DDP regroups the gradients after its first pass. Were that a real one, resuming would change the rounding.
            self._runner.train()
            with self.placement.seeded(0):
                self._pass(self._filler(batch), 0.0)
            self._runner.zero_grad()
            self._is_warm = True
        return super().run(batch, scale)

    def _count(self, parts: int) -> int:
        return max(parts, 1)

    def _exchanging(self, is_last: bool) -> ContextManager[Any]:
        return contextlib.nullcontext() if is_last else self._runner.no_sync()


class ShardedDataParallel(_FlatPasses):
    """FSDP2, on a copy. Each pass gathers a layer's weights when it needs them, and scatters their gradients."""

    def _build(self) -> nn.Module:
        self._runner = meta_copy(self.workload.module)
        lay_out(self._runner, self._runner, self.workload, self.mesh, self.placement)
        return self._runner

    def _count(self, parts: int) -> int:
        return max(1, *self.mesh.process_group.gather(parts))

    def _exchanging(self, is_last: bool) -> ContextManager[Any]:
        self._runner.set_requires_all_reduce(is_last)  # Among replicas.
        return contextlib.nullcontext()
