"""Training in several processes, which make each step together."""

from __future__ import annotations

import contextlib
from typing import Iterator, Sequence, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ipu_t5.core.batch import Batch
from ipu_t5.core.errors import UserError
from ipu_t5.core.seeds import derive_seed
from ipu_t5.estimators.distributed.data_parallel import ParallelStrategy
from ipu_t5.estimators.distributed.sharding import ShardedParameters, local_rows
from ipu_t5.estimators.interface import StepBatch, StepResult, TrainerState
from ipu_t5.estimators.optimizer_step import OptimizerStep, loss_and_squared_norm
from ipu_t5.optim.optimizers import Optimizer, is_sharded_slot


class DistributedTrainer:
    """The `Trainer` of a `DistributedEstimator`. Every process is given the whole batch, and takes its own share."""

    steps_per_call = 1
    is_mid_update = True  # Where one process has raised, the others may be inside an exchange.

    def __init__(self, strategy: ParallelStrategy, optimizer: Optimizer, seed: int):
        self._strategy = strategy
        self._seed = seed
        self._placement = strategy.placement
        self._grid = strategy.grid
        self._parameters = ShardedParameters(strategy.workload, strategy.module, self._grid)
        shards = self._parameters.shards()
        self._step = OptimizerStep(optimizer, self._parameters.trained, self._placement.precision, shards)
        self._until_closed = strategy.until_closed
        if shards is None:  # Shards are for when memory is short.
            self._until_closed.enter_context(self._placement.tuned_allocator())

    def run(self, steps_made: int, batches: Sequence[StepBatch], learning_rates: Sequence[float]) -> list[StepResult]:
        (batch,) = batches
        (learning_rate,) = learning_rates
        grid = self._grid
        loss_tokens = max(batch.loss_tokens, 1)
        with grid.process_group.reporting_lost_peers(), self._during_step(steps_made + 1):
            with self._strategy.seeded(derive_seed(self._seed, "dropout", steps_made, grid.process_group.rank)):
                # Gradients are averaged over the shares, and what is wanted is their sum.
                scale = self._step.loss_scale * grid.dp_size / loss_tokens
                local_loss = self._strategy.run(cast(Batch, batch), scale)  # Or another kind that has `shares`.
            self._parameters.collect_gradients()
            totals = loss_and_squared_norm(local_loss, self._parameters.counted_here())
            dist.all_reduce(totals, group=grid.world)
            summed_loss = self._step.run(steps_made + 1, learning_rate, totals)
        return [StepResult(summed_loss / loss_tokens, learning_rate)]

    def state(self) -> TrainerState:
        settings = {**self._step.settings(), **self._placement.settings()}
        return TrainerState(settings, self._parameters.full_state(self._step.slots()))

    def restore(self, saved: TrainerState) -> None:
        def local_part(slot: str, full: Tensor) -> Tensor:
            return local_rows(full, self._grid) if is_sharded_slot(slot, full) else full

        self._step.restore(saved, local_part)

    def close(self) -> None:
        self._step.close()
        self._parameters.release()
        vars(self).pop("_strategy", None)  # DDP's hooks stay on the workload's parameters for as long as it lives.
        self._until_closed.close()

    @contextlib.contextmanager
    def _during_step(self, step: int) -> Iterator[None]:
        """Explains running out of memory, and clears the gradients whatever happens."""
        try:
            yield
        except torch.cuda.OutOfMemoryError as error:  # The others are inside an exchange, so it can't try again.
            raise UserError(
                f"Rank {self._grid.process_group.rank} ran out of GPU memory at step {step}. Resume with a lower "
                "memory_gb or micro_batch_size in DistributedEstimator, with recompute=True, or with more shards."
            ) from error
        finally:
            self._step.zero_grad()
