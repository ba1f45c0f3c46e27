"""Several processes on CPUs or GPUs, through torch.distributed. No other package imports that."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any, Sequence

import torch

from ipu_t5.core.checks import check_choice, check_float, check_int
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.estimators.distributed.data_parallel import ReplicatedDataParallel, ShardedDataParallel
from ipu_t5.estimators.distributed.parallel_dims import ParallelConfig, ParallelDims, device_bytes
from ipu_t5.estimators.distributed.pipeline_parallel import PipelineParallel
from ipu_t5.estimators.distributed.process_group import ProcessMesh, join, world_size
from ipu_t5.estimators.distributed.trainer import DistributedTrainer
from ipu_t5.estimators.distributed_predictor import DistributedPredictor
from ipu_t5.estimators.interface import Estimator, Predictor, Trainer, TrainerState, Workload
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.models.t5 import T5
from ipu_t5.optim.optimizers import Optimizer

__all__ = ["DistributedEstimator"]

_AS_FOR_ONE_PROCESS = ("precision", "micro_batch_size", "memory_gb", "recompute")


@dataclass(frozen=True)
class DistributedEstimator(Estimator):
    """Runs a model over the processes that `torchrun` starts, which must number replicas x shards x stages.

    Args:
        replicas: Copies of the model, which divide each step's rows.
        shards: Processes that divide a replica's weights, gradients and optimizer state, and its rows too. Of these
            two, one left open takes the remaining processes. With both open, they are replicas if the model fits.
        stages: Processes that divide the layers, as a pipeline.
        layers_per_stage: Counting the encoder's and then the decoder's. None balances them, as on IPUs.
        device: "cpu" or "cuda". None means a GPU for each process, if there are any.
        precision: As for `TorchEstimator`.
        micro_batch_size: Rows in one pass of one process. None fits passes to `memory_gb`.
        memory_gb: About how much each process may spend on activations.
        recompute: Whether layers run again in the backward pass instead of keeping their activations.
        timeout: Seconds to wait for a process that has gone silent.
    """

    replicas: int | None = None
    shards: int | None = None
    stages: int | None = None
    layers_per_stage: Sequence[int] | None = None
    device: str | None = None
    precision: str = "auto"
    micro_batch_size: int | None = None
    memory_gb: float | None = None
    recompute: bool = False
    timeout: float = 600.0

    def __post_init__(self) -> None:
        for name in ("replicas", "shards", "stages"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))
        if self.device is not None:
            check_choice("A DistributedEstimator's device", self.device, ("cpu", "cuda"))
        check_float("timeout", self.timeout, minimum=1)
        self._wishes.check(world_size())
        self._alone()  # Refuses the settings that the two have in common.

    @classmethod
    def like(cls, alone: TorchEstimator, **settings: Any) -> DistributedEstimator:
        """With one process's settings, where `settings` say nothing else."""
        shared = {name: getattr(alone, name) for name in _AS_FOR_ONE_PROCESS}
        return cls(**{"device": alone.device and alone.device.partition(":")[0], **shared, **settings})

    @property
    def data_parallelism(self) -> int:
        return world_size() // self._wishes.stages

    @property
    def defers_weights(self) -> bool:
        return world_size() > 1

    def process_group(self) -> ProcessGroup:
        return join(self.timeout) if world_size() > 1 else ProcessGroup()

    def for_the_record(self) -> Estimator:
        """Without the layout, so that the run can go on with any number of processes."""
        return self._alone()

    def for_inference(self) -> Estimator:
        return replace(self, precision=self._alone().for_inference().precision)

    def describe(self) -> str:
        if world_size() == 1:
            return self._alone().describe()
        return f"{world_size()} processes, the first on {self._local().describe()}"

    def plan(self, workload: Workload, optimizer: Optimizer) -> ParallelDims:
        return self._grid(workload, optimizer, self._placement(None))

    def trainer(self, workload: Workload, optimizer: Optimizer, seed: int, saved: TrainerState | None) -> Trainer:
        if world_size() == 1:
            return self._alone().trainer(workload, optimizer, seed, saved)
        if self.precision == "int8":
            raise UserError("precision='int8' is for inference only. Train with precision='auto'.")
        placement = self._placement(saved)
        grid = self._grid(workload, optimizer, placement)
        log.info(f"Training as {grid}")
        mesh = ProcessMesh(join(self.timeout), grid, placement.device)
        kind = (
            PipelineParallel if grid.stages > 1 else ShardedDataParallel if grid.shards > 1 else ReplicatedDataParallel
        )
        with mesh.process_group.watching():
            passes = kind(workload, placement, mesh, self.micro_batch_size, self.recompute)
            trainer = DistributedTrainer(passes, optimizer, seed)
        if saved:
            trainer.restore(saved)
        return trainer

    def predictor(self, network: T5, lengths: Lengths) -> Predictor:
        if world_size() == 1:
            return self._alone().predictor(network, lengths)
        return DistributedPredictor(self.process_group(), self._local(), network, lengths)

    @property
    def _wishes(self) -> ParallelConfig:
        return ParallelConfig.of(self.replicas, self.shards, self.stages, self.layers_per_stage)

    def _alone(self, device: str | None = None) -> TorchEstimator:
        shared = {name: getattr(self, name) for name in _AS_FOR_ONE_PROCESS}
        return TorchEstimator(device or self.device, layout="flat", **shared)

    def _local(self) -> TorchEstimator:
        return self._alone(self.process_group().on_every_rank(self._own_device)[self.process_group().rank])

    def _own_device(self) -> str:
        if self.device == "cpu" or not torch.cuda.is_available():
            return "cpu"
        index, gpus = int(os.environ.get("LOCAL_RANK", self.process_group().rank)), torch.cuda.device_count()
        if index >= gpus:
            raise UserError(f"A machine has more processes than its {gpus} GPUs. Use --nproc_per_node {gpus}.")
        torch.cuda.set_device(index)
        return f"cuda:{index}"

    def _placement(self, saved: TrainerState | None) -> Placement:
        """Where machines differ, all take what suits the weakest."""
        device, process_group = self._local().device, self.process_group()
        own = Placement.choose(device, self.precision, self.memory_gb, saved.settings if saved else {})
        process_group.check_same("the kind of device", own.device.type, "Give every machine GPUs, or use device='cpu'.")
        precisions, budgets = zip(*process_group.gather((own.precision, own.max_bytes)))
        return Placement(own.device, own.precision if len(set(precisions)) == 1 else "float32", min(budgets))

    def _grid(self, workload: Workload, optimizer: Optimizer, placement: Placement) -> ParallelDims:
        process_group = self.process_group()
        process_group.check_same("the layout", self._wishes, "Start every process with the same settings.")
        room = min(process_group.gather(device_bytes(placement.device))) - placement.max_bytes
        return self._wishes.grid(process_group.size, workload, optimizer, room)
