"""Optimizer steps on one device, in micro-batches."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, NamedTuple, Sequence

import torch

from ipu_t5.core import versions
from ipu_t5.core.errors import NoMemoryError, UserError
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import derive_seed
from ipu_t5.estimators.interface import StepBatch, StepResult, TrainerState, Workload
from ipu_t5.estimators.pytorch.allocator import keeping_freed_memory
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.estimators.pytorch.prepacking import forget_copies
from ipu_t5.estimators.pytorch.recompute import recomputing
from ipu_t5.estimators.step import check_finite_step, gradient_norm
from ipu_t5.nn.features import Features
from ipu_t5.optim.optimizers import Optimizer


class MicroBatching(NamedTuple):
    """How a step is cut into forward and backward passes. See `TorchEstimator`."""

    layout: str
    rows: int | None
    recompute: bool


class TorchTrainer:
    steps_per_call = 1

    def __init__(
        self, workload: Workload, optimizer: Optimizer, seed: int, placement: Placement, passes: MicroBatching
    ):
        if placement.precision == "int8":
            raise UserError("precision='int8' is for inference only. Train with precision='auto'.")
        forget_copies(workload.module)
        workload.module.to(placement.device)
        self._workload, self._seed, self._placement = workload, seed, placement
        self._passes, self._recomputed = passes, workload.cut_points if passes.recompute else ()
        # Recomputing holds one layer's activations and every layer's input: about as much as four layers'.
        self._max_bytes = placement.max_bytes * max(1, len(self._recomputed) // 4)
        self._as_given = [self._passes.rows, self._max_bytes]  # These two shrink if memory runs out.
        self._parameters = workload.trained_parameters()
        self._optimizer_name = type(optimizer).__name__
        self._optimizer = optimizer.build(optimizer.groups(self._parameters))
        self._scaler = versions.gradient_scaler(placement.device, enabled=placement.precision == "float16")
        self._until_closed = contextlib.ExitStack()
        if placement.device.type == "cpu":
            self._until_closed.enter_context(keeping_freed_memory(2 * placement.max_bytes))

    def run(self, steps_made: int, batches: Sequence[StepBatch], learning_rates: Sequence[float]) -> list[StepResult]:
        (batch,), (learning_rate,) = batches, learning_rates
        while (loss := self._try_passes(steps_made, batch)) is None:
            self._shrink_passes(steps_made + 1, batch)
        try:
            loss_scale = self._scaler.get_scale() if self._scaler.is_enabled() else None
            check_finite_step(steps_made + 1, loss, gradient_norm(self._parameters.values()), loss_scale)
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate
            self._scaler.step(self._optimizer)
            self._scaler.update()
        except torch.cuda.OutOfMemoryError as error:  # Some weights may have been updated, so there is no trying again.
            raise UserError(
                f"The GPU ran out of memory in the optimizer at step {steps_made + 1}, so training stopped without "
                "saving. Use Adafactor, whose state is small, train fewer parameters, or shard the model over GPUs."
            ) from error
        finally:
            self._optimizer.zero_grad()
        return [StepResult(loss, learning_rate)]

    def _try_passes(self, steps_made: int, batch: StepBatch) -> float | None:
        """Returns the loss, or None if memory ran out."""
        seed = derive_seed(self._seed, "dropout", steps_made)
        with contextlib.suppress(torch.cuda.OutOfMemoryError), self._placement.seeded(seed):
            return float(self._accumulate_gradients(batch))
        # Only out here has the traceback let go of the activations.
        self._optimizer.zero_grad()
        torch.cuda.empty_cache()
        return None

    def _shrink_passes(self, step: int, batch: StepBatch) -> None:
        """Halves the limit on a pass until this batch is cut into more of them."""
        before = self._count_passes(batch)
        while (count := self._count_passes(batch)) == before:
            if self._passes.rows == 1 or self._max_bytes <= 1:
                raise NoMemoryError(
                    f"The GPU ran out of memory at step {step}, even with the smallest micro-batches. Resume with "
                    "TorchEstimator(recompute=True) or a shorter sequence_length, or shard the model over GPUs."
                )
            if self._passes.rows:
                self._passes = self._passes._replace(rows=self._passes.rows // 2)
            else:
                self._max_bytes //= 2
        log.warning(
            f"The GPU ran out of memory at step {step}. Trying it again in {count} micro-batches instead of {before}, "
            "and keeping them that small. Each step still holds the same examples."
        )

    def _count_passes(self, batch: StepBatch) -> int:
        return sum(1 for _ in self._micro_batches(batch))

    def _accumulate_gradients(self, batch: StepBatch) -> torch.Tensor:
        module, count = self._workload.module.train(), max(batch.loss_tokens, 1)
        total = torch.zeros((), device=self._placement.device)
        for features in self._micro_batches(batch):
            with self._placement.autocast(), recomputing(module, self._recomputed):
                loss = module(**self._placement.send(features)) / count
            self._scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def _micro_batches(self, batch: StepBatch) -> Iterator[Features]:
        if self._passes.layout == "flat":
            yield from self._workload.flat_parts(batch, self._max_bytes, self._passes.rows)
            return
        features = self._workload.fixed_rows(batch)
        rows = self._passes.rows or max(1, self._max_bytes // self._workload.row_bytes())
        for tensors in zip(*(tensor.split(rows) for tensor in features.values())):
            yield dict(zip(features, tensors))

    def state(self) -> TrainerState:
        settings: dict[str, Any] = {"optimizer": self._optimizer_name, "loss_scale": self._scaler.state_dict()}
        if (now := [self._passes.rows, self._max_bytes]) != self._as_given:
            settings["shrunk_passes"] = {"from": self._as_given, "to": now}
        tensors = {
            f"{name}/{slot}": tensor.cpu()
            for name, parameter in self._parameters.items()
            for slot, tensor in self._optimizer.state.get(parameter, {}).items()
        }
        return TrainerState({**settings, **self._placement.settings()}, tensors)

    def restore(self, saved: TrainerState) -> None:
        if saved.settings.get("loss_scale"):
            self._scaler.load_state_dict(saved.settings["loss_scale"])
        if (shrunk := saved.settings.get("shrunk_passes")) and shrunk["from"] == self._as_given:
            rows, self._max_bytes = shrunk["to"]
            self._passes = self._passes._replace(rows=rows)
        for name, slot, tensor in saved.slots_for(self._optimizer_name, self._parameters):
            device = "cpu" if slot == "step" else self._placement.device
            self._optimizer.state[self._parameters[name]][slot] = tensor.to(device, copy=True)

    def close(self) -> None:
        self._optimizer.zero_grad()
        self._optimizer.state.clear()
        self._until_closed.close()
