"""Training on one device: a step's forward and backward passes, in micro-batches that shrink if memory runs out."""

from __future__ import annotations

import contextlib
import time
from typing import Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from ipu_t5.core import gpu_paths
from ipu_t5.core.errors import NoMemoryError, UserError, first_line
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import derive_seed
from ipu_t5.estimators.interface import StepBatch, StepResult, TrainerState, Workload
from ipu_t5.estimators.optimizer_step import OptimizerStep, loss_and_squared_norm, slots_on_cpu
from ipu_t5.estimators.pytorch.block_compiler import BlockCompiler
from ipu_t5.estimators.pytorch.device_weights import placed_for_training
from ipu_t5.estimators.pytorch.inference_weights import clear_inference_weights
from ipu_t5.estimators.pytorch.placement import Placement, check_trainable, seeded
from ipu_t5.estimators.pytorch.recompute import activation_budget, recomputing
from ipu_t5.nn.features import Features
from ipu_t5.optim.optimizers import Optimizer


class MicroBatching(NamedTuple):
    """How a step is cut into forward and backward passes. See `TorchEstimator`."""

    layout: str
    rows: int | None
    recompute: bool


class TorchTrainer:
    """The `Trainer` of a `TorchEstimator`."""

    steps_per_call = 1
    is_mid_update = False

    def __init__(
        self,
        workload: Workload,
        optimizer: Optimizer,
        seed: int,
        placement: Placement,
        micro_batching: MicroBatching,
        compile_blocks: bool | None,
    ):
        check_trainable(placement.precision)
        clear_inference_weights(workload.module)
        self._until_closed = contextlib.ExitStack()
        self._until_closed.enter_context(placed_for_training(workload.module, placement))
        if placement.is_gpu:  # What validation has left there.
            self._until_closed.callback(clear_inference_weights, workload.module)
        self._workload = workload
        self._seed = seed
        self._placement = placement
        self._layout = micro_batching.layout
        self._recomputed = workload.cut_points if micro_batching.recompute else ()
        # The limits on a micro-batch, which shrink if memory runs out.
        self._max_rows = micro_batching.rows
        self._max_bytes = activation_budget(placement.max_bytes, self._recomputed)
        self._given_limits = self._limits()
        self._parameters = workload.trained_parameters()
        self._step = OptimizerStep(optimizer, self._parameters, placement.precision)
        self._is_on_gpu = gpu_paths.is_gpu(placement.device)
        self._compiler = BlockCompiler(workload.module, self._is_on_gpu and self._layout == "flat" and compile_blocks)
        self._last_step = 0
        self._read_ahead: Callable[[], None] | None = None
        self._until_closed.enter_context(placement.tuned_allocator())

    def look_ahead(self, last_step: int, read_ahead: Callable[[], None] | None = None) -> None:
        self._last_step = last_step
        self._read_ahead = read_ahead if self._is_on_gpu else None  # A CPU has no time to spare.

    def run(self, steps_made: int, batches: Sequence[StepBatch], learning_rates: Sequence[float]) -> list[StepResult]:
        (batch,) = batches
        (learning_rate,) = learning_rates
        step = steps_made + 1
        self.is_mid_update = False
        began = time.perf_counter()
        try:
            totals = self._compiled_passes(step, batch) if self._compiler.is_on else None
            if totals is None:
                totals = self._passes(step, batch)
            if self._read_ahead and step < self._last_step:  # The GPU is still working through the passes.
                self._read_ahead()
            self.is_mid_update = True
            loss = self._step.run(step, learning_rate, totals)
            self._compiler.note_step(time.perf_counter() - began, self._last_step - step)
            return [StepResult(loss, learning_rate)]
        except torch.cuda.OutOfMemoryError as error:  # Some weights may have been updated, so there is no trying again.
            raise UserError(
                f"The GPU ran out of memory in the optimizer at step {step}, so training stopped without "
                "saving. Use Adafactor, whose state is small, train fewer parameters, or shard the model over GPUs."
            ) from error
        finally:
            self._step.zero_grad()

    def state(self) -> TrainerState:
        settings = self._step.settings()
        if self._limits() != self._given_limits:
            settings["shrunk_passes"] = {"from": self._given_limits, "to": self._limits()}
        return TrainerState({**settings, **self._placement.settings()}, slots_on_cpu(self._step.slots()))

    def restore(self, saved: TrainerState) -> None:
        shrunk = saved.settings.get("shrunk_passes")
        if shrunk and shrunk["from"] == self._given_limits:
            self._max_rows, self._max_bytes = shrunk["to"]
        self._step.restore(saved)

    def close(self) -> None:
        self._step.close()
        self._until_closed.close()

    def _passes(self, step: int, batch: StepBatch) -> Tensor:
        """Leaves the step's gradients, and returns their `loss_and_squared_norm`."""
        while (loss := self._try_passes(step - 1, batch)) is None:
            self._shrink_micro_batches(step, batch)
        return loss_and_squared_norm(loss, self._parameters.values())

    def _compiled_passes(self, step: int, batch: StepBatch) -> Tensor | None:
        """`_passes` with compiled blocks. If they fail, it leaves no gradients and returns None.

        A step that ran a new graph is made again without it, with the same dropout, and the two are compared.
        """
        try:
            with self._placement.exclusive(), self._compiler.compiling():
                totals: Tensor | None = self._passes(step, batch)
        except Exception as error:  # If it isn't the compiler's, the plain passes raise it again.
            self._compiler.give_up(f"{type(error).__name__}: {first_line(error)}")
            totals = None
        if totals is not None and not self._compiler.needs_check:
            return totals
        self._step.zero_grad()
        if totals is None:
            return None
        plain = self._passes(step, batch)
        self._compiler.check(totals.tolist(), plain.tolist())
        return plain

    def _try_passes(self, steps_made: int, batch: StepBatch) -> Tensor | None:
        """Returns the loss, or None if memory ran out."""
        dropout = seeded(self._workload.module, self._placement.device, derive_seed(self._seed, "dropout", steps_made))
        with contextlib.suppress(torch.cuda.OutOfMemoryError), dropout, self._placement.exclusive():
            return self._accumulate_gradients(batch)
        # Only out here has the traceback let go of the activations.
        self._step.zero_grad()
        clear_inference_weights(self._workload.module)
        torch.cuda.empty_cache()
        return None

    def _accumulate_gradients(self, batch: StepBatch) -> Tensor:
        module = self._workload.module.train()
        loss_tokens = max(batch.loss_tokens, 1)
        total = torch.zeros((), dtype=torch.float32, device=self._placement.device)
        for features in self._micro_batches(batch):
            with self._placement.autocast(), recomputing(module, self._recomputed):
                loss = module(**self._placement.to_device(features)) / loss_tokens
            (loss.float() * self._step.loss_scale).backward()
            total += loss.detach()
        return total

    def _micro_batches(self, batch: StepBatch) -> Iterator[Features]:
        if self._layout == "flat":
            yield from self._workload.flat_micro_batches(batch, self._max_bytes, self._max_rows)
            return
        features = self._workload.fixed_rows(batch)
        rows = self._max_rows or max(1, self._max_bytes // self._workload.row_bytes())
        for tensors in zip(*(tensor.split(rows) for tensor in features.values())):
            yield dict(zip(features, tensors))

    def _shrink_micro_batches(self, step: int, batch: StepBatch) -> None:
        """Halves the limit on a micro-batch until this batch is cut into more of them."""
        before = self._count_micro_batches(batch)
        while (count := self._count_micro_batches(batch)) == before:
            if self._max_rows == 1 or self._max_bytes <= 1:
                raise NoMemoryError(
                    f"The GPU ran out of memory at step {step}, even with the smallest micro-batches. Resume with "
                    "TorchEstimator(recompute=True) or a shorter sequence_length, or shard the model over GPUs."
                )
            if self._max_rows:
                self._max_rows //= 2
            else:
                self._max_bytes //= 2
        log.warning(
            f"The GPU ran out of memory at step {step}. Trying it again in {count} micro-batches instead of {before}, "
            "and keeping them that small. Each step still holds the same examples."
        )

    def _count_micro_batches(self, batch: StepBatch) -> int:
        return sum(1 for _ in self._micro_batches(batch))

    def _limits(self) -> list[int | None]:
        """The limits on a micro-batch, in the form that a checkpoint keeps."""
        return [self._max_rows, self._max_bytes]
