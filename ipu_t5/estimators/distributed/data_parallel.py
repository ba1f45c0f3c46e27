"""Data parallelism, with DDP or FSDP: every process runs all the layers, on its own share of the rows."""

from __future__ import annotations

import abc
import contextlib
from dataclasses import dataclass
from typing import Any, ContextManager

import torch
from torch import Tensor, nn

from ipu_t5.core.batch import Batch
from ipu_t5.core.meta_tensors import meta_copy
from ipu_t5.estimators.distributed.process_group import ProcessGrid
from ipu_t5.estimators.distributed.sharding import shard_and_load
from ipu_t5.estimators.interface import Workload
from ipu_t5.estimators.pytorch.device_weights import placed_for_training
from ipu_t5.estimators.pytorch.inference_weights import clear_inference_weights
from ipu_t5.estimators.pytorch.placement import Placement, seeded
from ipu_t5.estimators.pytorch.recompute import activation_budget, recomputing
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import Features


@dataclass
class ParallelStrategy(abc.ABC):
    """A way to divide a step's forward and backward passes among the processes."""

    workload: Workload
    placement: Placement
    grid: ProcessGrid
    micro_batch_size: int | None
    recompute: bool

    def __post_init__(self) -> None:
        clear_inference_weights(self.workload.module)
        self.until_closed = contextlib.ExitStack()  # The trainer closes it.
        if self.placement.is_gpu:  # What validation has left there.
            self.until_closed.callback(clear_inference_weights, self.workload.module)
        self._recomputed = self.workload.cut_points if self.recompute else ()
        self._max_bytes = activation_budget(self.placement.max_bytes, self._recomputed)
        self.module = self._build()  # Has the parameters that this process holds, under the workload's names.

    def seeded(self, seed: int) -> ContextManager[None]:
        """The context for `run`, in which dropout depends only on `seed`."""
        return seeded(self.module, self.placement.device, seed)

    @abc.abstractmethod
    def run(self, batch: Batch, scale: float) -> Tensor:
        """Leaves the gradient of `scale` x the summed loss, averaged over the shares. Returns this share's loss."""

    @abc.abstractmethod
    def _build(self) -> nn.Module: ...


class _DataParallel(ParallelStrategy):
    """A strategy in which each process runs its share as flat micro-batches."""

    _wrapped: Any  # The module as DDP or FSDP has wrapped it. They add different methods.

    def run(self, batch: Batch, scale: float) -> Tensor:
        share = batch.shares(self.grid.dp_size)[self.grid.dp_rank]
        micro_batches = list(self.workload.flat_micro_batches(share, self._max_bytes, self.micro_batch_size))
        self._wrapped.train()  # An objective may have decoded since the last step.
        passes = self._count_passes(len(micro_batches))
        total = torch.zeros((), dtype=torch.float32, device=self.placement.device)
        for index in range(passes):
            with self._gradient_sync(is_last=index == passes - 1):
                if index < len(micro_batches):
                    total += self._forward_backward(micro_batches[index], scale)
                else:  # The others wait for this process in each exchange.
                    self._forward_backward(self._dummy_micro_batch(batch), 0.0)
        return total

    def _forward_backward(self, features: Features, scale: float) -> Tensor:
        with self.placement.autocast(), recomputing(self.module, self._recomputed):
            loss = self._wrapped(**self.placement.to_device(features))
        (loss * scale).backward()
        return loss.detach()

    def _dummy_micro_batch(self, batch: Batch) -> Features:
        """The smallest micro-batch, for a pass whose gradient doesn't count."""
        return next(self.workload.flat_micro_batches(batch, 1, None))

    @abc.abstractmethod
    def _count_passes(self, micro_batches: int) -> int:
        """The passes to make, if this process's share has so many micro-batches."""

    @abc.abstractmethod
    def _gradient_sync(self, is_last: bool) -> ContextManager[object]:
        """The context for one pass, which leaves the exchange among replicas to the last."""


class ReplicatedDataParallel(_DataParallel):
    """DDP, on the workload's own module."""

    def _build(self) -> nn.Module:
        module = self.workload.module
        self.until_closed.enter_context(placed_for_training(module, self.placement))
        self._wrapped = nn.parallel.DistributedDataParallel(
            module,
            process_group=self.grid.groups["replicas"],
            gradient_as_bucket_view=True,
            # Looking costs time, and our T5 uses all of its parameters. Another model may skip a pooler or a layer.
            find_unused_parameters=not any(isinstance(inner, T5) for inner in module.modules()),
        )
        self._is_warm = False
        return module

    def run(self, batch: Batch, scale: float) -> Tensor:
        if not self._is_warm:
            # DDP regroups the gradients after its first pass. Were that a real one, resuming would change the rounding.
            self._wrapped.train()
            with self.seeded(0):
                self._forward_backward(self._dummy_micro_batch(batch), 0.0)
            self._wrapped.zero_grad()
            self._is_warm = True
        return super().run(batch, scale)

    def _count_passes(self, micro_batches: int) -> int:
        return max(micro_batches, 1)

    def _gradient_sync(self, is_last: bool) -> ContextManager[object]:
        return contextlib.nullcontext() if is_last else self._wrapped.no_sync()


class ShardedDataParallel(_DataParallel):
    """FSDP2, on a copy. Each pass gathers a layer's weights when it needs them, and scatters their gradients."""

    def _build(self) -> nn.Module:
        self._wrapped = meta_copy(self.workload.module)
        shard_and_load(self._wrapped, self._wrapped, self.workload, self.grid, self.placement)
        return self._wrapped

    def _count_passes(self, micro_batches: int) -> int:
        return max(1, *self.grid.process_group.gather(micro_batches))

    def _gradient_sync(self, is_last: bool) -> ContextManager[object]:
        self._wrapped.set_requires_all_reduce(is_last)  # Among replicas.
        return contextlib.nullcontext()
