"""The training loop."""

from __future__ import annotations

import itertools
import math
import time
from typing import Any, Callable, Dict, Iterator, Sequence

from ipu_t5.core.batch import Batch
from ipu_t5.core.errors import NotFiniteError, UserError
from ipu_t5.estimators.interface import StepBatch, StepResult, Trainer
from ipu_t5.schedules import Schedule
from ipu_t5.training.interrupts import StopWithoutSaving

StepRecord = Dict[str, Any]


class LoopHook:
    """The library's own extension point of the loop: checkpointing, validation and progress are hooks.

    A hook runs in every process, in the order given, and may make collective calls. Users subclass `Callback` instead,
    which runs on rank 0 only, and can't lose a step by raising. `CallbackHandler` is the hook that calls those.
    """

    def on_start(self, step: int, last_step: int) -> None:
        """Comes before the first step. `step` steps have been made so far."""

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        """Follows each call to the estimator. The weights and the data are at the last record's step."""

    def on_error(self, step: int, error: BaseException) -> None:
        """Follows any error, a hook's too, that has left the weights whole at `step`. The loop then raises it."""

    def on_stop(self, step: int) -> None:
        """Follows the last step, whether or not that is the one planned, unless something has raised."""

    def on_exit(self) -> None:
        """Runs however the loop ends."""


def run_loop(
    trainer: Trainer,
    batches: Iterator[StepBatch],
    schedule: Schedule,
    step: int,
    last_step: int,
    hooks: Sequence[LoopHook] = (),
    should_stop: Callable[[], object] = lambda: False,
) -> list[StepRecord]:
    """Trains from `step` to exactly `last_step`, and returns a record of each step made.

    `should_stop` is asked before each call to the trainer, and a true answer ends the loop early.
    """
    history: list[StepRecord] = []
    is_whole = True
    try:
        for hook in hooks:
            hook.on_start(step, last_step)
        while not should_stop() and step < last_step:
            count = min(trainer.steps_per_call, last_step - step)
            began = time.perf_counter()
            inputs = list(itertools.islice(batches, count))
            if len(inputs) < count:
                raise UserError(f"The batches ran out at step {step + len(inputs)} of {last_step}. Repeat them.")
            rates = [schedule(step + index, last_step) for index in range(count)]
            is_whole = False
            try:
                updates = trainer.run(step, inputs, rates)
            except BaseException as error:
                is_whole = isinstance(error, NotFiniteError) or not trainer.is_mid_update
                raise
            seconds = (time.perf_counter() - began) / count
            records = [_step_record(step + 1 + index, inputs[index], updates[index], seconds) for index in range(count)]
            step += count
            is_whole = True
            history += records
            for hook in hooks:
                hook.on_steps(records)
        for hook in hooks:
            hook.on_stop(step)
    except BaseException as error:
        for hook in hooks if is_whole and not isinstance(error, StopWithoutSaving) else ():
            hook.on_error(step, error)
        raise
    finally:
        for hook in hooks:
            hook.on_exit()
    return history


def is_due(records: Sequence[StepRecord], every: int | None) -> bool:
    """Whether one of these steps is a multiple of `every`, or for None, ends an epoch."""
    return any((record["step"] % every if every else record["epoch"] % 1) == 0 for record in records)


def _step_record(step: int, batch: StepBatch, update: StepResult, seconds: float) -> StepRecord:
    if not math.isfinite(update.loss):  # An IPU has made the update already.
        raise NotFiniteError.without_saving(f"The loss at step {step} is {update.loss}")
    record = {"step": step, **update._asdict(), "examples": batch.num_examples, "tokens": batch.num_tokens}
    record["seconds"] = seconds
    if batch.attribute is not None:
        record["attribute"] = batch.attribute
    if isinstance(batch, Batch) and batch.epoch is not None:
        record["epoch"] = batch.epoch
    return record
