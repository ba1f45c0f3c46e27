"""`DistributedEstimator`: several processes on CPUs or GPUs. No other package imports torch.distributed."""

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
from ipu_t5.estimators.distributed.data_parallel import ParallelStrategy, ReplicatedDataParallel, ShardedDataParallel
from ipu_t5.estimators.distributed.parallel_dims import ParallelConfig, ParallelDims, device_bytes
from ipu_t5.estimators.distributed.pipeline_parallel import PipelineParallel
from ipu_t5.estimators.distributed.process_group import ProcessGrid, join, world_size
from ipu_t5.estimators.distributed.trainer import DistributedTrainer
from ipu_t5.estimators.distributed_predictor import DistributedPredictor
from ipu_t5.estimators.interface import Estimator, Predictor, Trainer, TrainerState, Workload
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.estimators.pytorch.placement import Placement, check_trainable
from ipu_t5.models.t5 import T5
from ipu_t5.optim.optimizers import Optimizer

_SHARED_FIELDS = ("precision", "micro_batch_size", "memory_gb", "recompute", "tune_allocator")


@dataclass(frozen=True)
class DistributedEstimator(Estimator):
    """Runs a model over the processes that `torchrun` starts, which must number replicas x shards x stages.

    Args:
        replicas: Copies of the model, which divide each step's rows.
        shards: Processes that divide a replica's weights, gradients and optimizer state, and its rows too. Of these
            two, one left open takes the remaining processes. With both open, they are replicas if the model fits.
        stages: Processes that divide the layers, as a pipeline.
        layers_per_stage: Counting the encoder's and then the decoder's. None balances their arithmetic, as far as
            each process's memory allows.
        device: "cpu" or "cuda". None means a GPU for each process, if there are any.
        precision: As for `TorchEstimator`.
        micro_batch_size: Rows in one pass of one process. None fits passes to `memory_gb`.
        memory_gb: About how much each process may spend on activations.
        recompute: Whether layers run again in the backward pass instead of keeping their activations.
        timeout: Seconds to wait for a process that has gone silent.
        tune_allocator: As for `TorchEstimator`.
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
    tune_allocator: bool = True

    def __post_init__(self) -> None:
        for name in ("replicas", "shards", "stages"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))
        if self.device is not None:
            check_choice("A DistributedEstimator's device", self.device, ("cpu", "cuda"))
        check_float("timeout", self.timeout, minimum=1, below=1e8)
        self._parallel_config.check(world_size())
        self._single_process()  # Checks the settings that the two have in common.

    @classmethod
    def like(cls, alone: TorchEstimator, **settings: Any) -> DistributedEstimator:
        """Makes one that has a single process's settings.

        Args:
            alone: The estimator whose settings to take, with any GPU's number left out.
            **settings: Fields of `DistributedEstimator`, which override those.
        """
        shared = {name: getattr(alone, name) for name in _SHARED_FIELDS}
        shared["device"] = None if alone.device is None else torch.device(alone.device).type
        return cls(**{**shared, **settings})

    @property
    def data_parallelism(self) -> int:
        return world_size() // self._parallel_config.stages

    @property
    def defers_weights(self) -> bool:
        return world_size() > 1

    def process_group(self) -> ProcessGroup:
        return join(self.timeout) if world_size() > 1 else ProcessGroup()

    def for_checkpoint(self) -> Estimator:
        """One process's settings, so that the run can go on with any number of processes."""
        return self._single_process()

    def for_inference(self) -> Estimator:
        return replace(self, precision=self._single_process().for_inference().precision)

    def describe(self) -> str:
        if world_size() == 1:
            return self._single_process().describe()
        return f"{world_size()} processes, the first on {self._local().describe()}"

    def plan(self, workload: Workload, optimizer: Optimizer) -> ParallelDims:
        return self._dims(workload, optimizer, self._placement(None))

    def trainer(self, workload: Workload, optimizer: Optimizer, seed: int, saved: TrainerState | None) -> Trainer:
        if world_size() == 1:
            return self._single_process().trainer(workload, optimizer, seed, saved)
        check_trainable(self.precision)
        placement = self._placement(saved)
        dims = self._dims(workload, optimizer, placement)
        log.info(f"Training as {dims}")
        grid = ProcessGrid(join(self.timeout), dims, placement.device)
        with grid.process_group.reporting_lost_peers():
            strategy = _strategy_for(dims)(workload, placement, grid, self.micro_batch_size, self.recompute)
            trainer = DistributedTrainer(strategy, optimizer, seed)
        if saved:
            trainer.restore(saved)
        return trainer

    def predictor(self, network: T5, lengths: Lengths) -> Predictor:
        if world_size() == 1:
            return self._single_process().predictor(network, lengths)
        return DistributedPredictor(self.process_group(), self._local(), network, lengths)

    @property
    def _parallel_config(self) -> ParallelConfig:
        return ParallelConfig.of(self.replicas, self.shards, self.stages, self.layers_per_stage)

    def _single_process(self, device: str | None = None) -> TorchEstimator:
        shared = {name: getattr(self, name) for name in _SHARED_FIELDS}
        return TorchEstimator(device or self.device, layout="flat", **shared)

    def _local(self) -> TorchEstimator:
        """This process's estimator, on its own device. If any process has none, all raise."""
        process_group = self.process_group()
        return self._single_process(process_group.on_every_rank(self._own_device)[process_group.rank])

    def _own_device(self) -> str:
        if self.device == "cpu" or not torch.cuda.is_available():
            return "cpu"
        index = int(os.environ.get("LOCAL_RANK", self.process_group().rank))
        gpus = torch.cuda.device_count()
        if index >= gpus:
            raise UserError(f"A machine has more processes than its {gpus} GPUs. Use --nproc_per_node {gpus}.")
        torch.cuda.set_device(index)
        return f"cuda:{index}"

    def _placement(self, saved: TrainerState | None) -> Placement:
        """This process's placement. Where machines differ, all take the precision and memory of the weakest."""
        process_group = self.process_group()
        own = Placement.choose(self._local().device, self.precision, self.memory_gb, saved.settings if saved else {})
        process_group.check_same("the kind of device", own.device.type, "Give every machine GPUs, or use device='cpu'.")
        precisions, budgets = zip(*process_group.gather((own.precision, own.max_bytes)))
        precision = own.precision if len(set(precisions)) == 1 else "float32"
        return Placement(own.device, precision, min(budgets), self.tune_allocator)

    def _dims(self, workload: Workload, optimizer: Optimizer, placement: Placement) -> ParallelDims:
        process_group = self.process_group()
        process_group.check_same("the layout", self._parallel_config, "Start every process with the same settings.")
        free_bytes = min(process_group.gather(device_bytes(placement.device))) - placement.max_bytes
        return self._parallel_config.resolve(process_group.size, workload, optimizer, free_bytes)


def _strategy_for(dims: ParallelDims) -> type[ParallelStrategy]:
    if dims.stages > 1:
        return PipelineParallel
    return ShardedDataParallel if dims.shards > 1 else ReplicatedDataParallel
