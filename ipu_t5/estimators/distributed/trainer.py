"""Optimizer steps that every process makes together."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Iterator, Sequence

import torch
import torch.distributed as dist

from ipu_t5.core.errors import UserError
from ipu_t5.core.meta_tensors import value_of
from ipu_t5.core.seeds import derive_seed
from ipu_t5.estimators.distributed.data_parallel import ParallelStrategy
from ipu_t5.estimators.distributed.sharding import ShardedParameters, own_rows
from ipu_t5.estimators.interface import StepBatch, StepResult, TrainerState
from ipu_t5.estimators.pytorch.allocator import keeping_freed_memory
from ipu_t5.estimators.step import check_finite_step
from ipu_t5.optim.optimizers import Optimizer
from ipu_t5.optim.sharded import build_for_shards, is_cut_by_rows

# torch's GradScaler can't be told of an overflow in another process. This is its rule, and its form of state.
_FRESH_LOSS_SCALE = {
    **{"scale": 2.0**16, "growth_factor": 2.0, "backoff_factor": 0.5},
    **{"growth_interval": 2000, "_growth_tracker": 0},
}


class DistributedTrainer:
    """Every process is given the whole batch, and takes its own share."""

    steps_per_call = 1

    def __init__(self, passes: ParallelStrategy, optimizer: Optimizer, seed: int):
        mesh, placement = passes.mesh, passes.placement
        self._passes, self._seed, self._placement, self._mesh = passes, seed, placement, mesh
        self._holdings = ShardedParameters(passes.workload, passes.module, mesh)
        self._optimizer_name = type(optimizer).__name__
        self._max_norm = getattr(optimizer, "max_grad_norm", None)
        self._optimizer = self._build(optimizer)
        self._loss_scale: dict[str, Any] = dict(_FRESH_LOSS_SCALE) if placement.precision == "float16" else {}
        self._until_closed = contextlib.ExitStack()
        if placement.device.type == "cpu" and mesh.grid.shards == 1:  # Shards are for when memory is short.
            self._until_closed.enter_context(keeping_freed_memory(2 * placement.max_bytes))

    def run(self, steps_made: int, batches: Sequence[StepBatch], learning_rates: Sequence[float]) -> list[StepResult]:
        (batch,), (learning_rate,) = batches, learning_rates
        mesh, count = self._mesh, max(batch.loss_tokens, 1)
        with mesh.process_group.watching(), self._stepping(steps_made + 1):
            with self._placement.seeded(derive_seed(self._seed, "dropout", steps_made, mesh.process_group.rank)):
                # Gradients are averaged over the shares, and what is wanted is their sum.
                loss = self._passes.run(batch, self._loss_scale.get("scale", 1.0) * mesh.ways / count)
            self._holdings.collect_gradients()
            dist.all_reduce(loss, group=mesh.world)
            if self._settle_gradients(steps_made + 1, float(loss)):
                for group in self._optimizer.param_groups:
                    group["lr"] = learning_rate
                self._optimizer.step()
        return [StepResult(float(loss) / count, learning_rate)]

    def state(self) -> TrainerState:
        settings = {"optimizer": self._optimizer_name, "loss_scale": dict(self._loss_scale)}
        slots = {name: self._optimizer.state.get(part, {}) for name, part in self._holdings.trained.items()}
        return TrainerState({**settings, **self._placement.settings()}, self._holdings.publish(slots))

    def restore(self, saved: TrainerState) -> None:
        if self._loss_scale:
            self._loss_scale.update(saved.settings.get("loss_scale") or {})
        for name, slot, tensor in saved.slots_for(self._optimizer_name, self._holdings.trained):
            whole, device = value_of(tensor), "cpu" if slot == "step" else self._mesh.device
            part = own_rows(whole, self._mesh) if is_cut_by_rows(slot, whole) else whole
            self._optimizer.state[self._holdings.trained[name]][slot] = part.to(device, copy=True)

    def close(self) -> None:
        self._optimizer.zero_grad()
        self._optimizer.state.clear()
        self._holdings.release()
        vars(self).pop("_passes", None)  # DDP's hooks stay on the workload's parameters for as long as it lives.
        self._until_closed.close()

    def _build(self, optimizer: Any) -> torch.optim.Optimizer:
        parts = self._holdings.trained
        if not parts:  # This stage is frozen.
            return torch.optim.SGD([{"params": []}], lr=0.0)
        if self._max_norm is not None:
            optimizer = dataclasses.replace(optimizer, max_grad_norm=None)  # It would see only this process's.
        if self._mesh.grid.shards == 1:
            return optimizer.build(optimizer.groups(parts))
        shapes = {part: self._holdings.originals[name].shape for name, part in parts.items()}
        return build_for_shards(optimizer, optimizer.groups(parts), shapes, self._mesh.groups["shards"])

    @contextlib.contextmanager
    def _stepping(self, step: int) -> Iterator[None]:
        try:
            yield
        except torch.cuda.OutOfMemoryError as error:  # The others are inside an exchange, so it can't try again.
            raise UserError(
                f"Rank {self._mesh.process_group.rank} ran out of GPU memory at step {step}. "
                "Resume with a lower memory_gb or "
                "micro_batch_size in DistributedEstimator, with recompute=True, or with more shards."
            ) from error
        finally:
            self._optimizer.zero_grad()

    def _settle_gradients(self, step: int, loss: float) -> bool:
        """Unscales, checks and clips them. Returns False if they have overflowed in float16, on any process."""
        if self._loss_scale:
            self._scale_gradients(1 / self._loss_scale["scale"])
        norm = self._holdings.gradient_norm()
        check_finite_step(step, loss, float(norm), self._loss_scale.get("scale"))
        if self._max_norm is not None:
            self._scale_gradients((self._max_norm / (norm + 1e-6)).clamp(max=1))
        return self._adapt_loss_scale(bool(norm.isfinite())) if self._loss_scale else True

    def _scale_gradients(self, factor: Any) -> None:
        for part in self._holdings.trained.values():
            if part.grad is not None:
                part.grad.mul_(factor)

    def _adapt_loss_scale(self, is_finite: bool) -> bool:
        state = self._loss_scale
        state["_growth_tracker"] += 1
        if not is_finite or state["_growth_tracker"] >= state["growth_interval"]:
            state["scale"] *= state["growth_factor" if is_finite else "backoff_factor"]
            state["_growth_tracker"] = 0
        return is_finite
