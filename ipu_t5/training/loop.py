"""The training loop."""

from __future__ import annotations

import itertools
import math
import time
from typing import Any, Callable, Dict, Iterator, Sequence

from ipu_t5.core.errors import NoMemoryError, NotFiniteError, UserError
from ipu_t5.estimators.interface import StepBatch, StepResult, Trainer
from ipu_t5.schedules import Schedule

StepRecord = Dict[str, Any]


class Hook:
    """Work that surrounds the steps, in every process. Users have `Callback` instead."""

    def on_start(self, step: int, last_step: int) -> None:
        """`step` steps have been made so far."""

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        """Follows each call to the estimator. The weights and the data are at the last record's step."""

    def on_refused_step(self, step: int, error: NotFiniteError | NoMemoryError) -> None:
        """The estimator has stopped short of an update, so the weights are still at `step`. The loop then raises."""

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
    hooks: Sequence[Hook] = (),
    should_stop: Callable[[], object] = bool,
) -> list[StepRecord]:
    """Trains from `step` to exactly `last_step`, unless it should stop, and returns a record of each step made."""
    history: list[StepRecord] = []
    try:
        for hook in hooks:
            hook.on_start(step, last_step)
        while not should_stop() and step < last_step:
            count = min(trainer.steps_per_call, last_step - step)
            began = time.perf_counter()
            drawn = list(itertools.islice(batches, count))
            if len(drawn) < count:
                raise UserError(f"The batches ran out at step {step + len(drawn)} of {last_step}. Repeat them.")
            try:
                updates = trainer.run(step, drawn, [schedule(step + index, last_step) for index in range(count)])
            except (NotFiniteError, NoMemoryError) as error:
                for hook in hooks:
                    hook.on_refused_step(step, error)
                raise
            seconds = (time.perf_counter() - began) / count
            records = [_record(step + 1 + index, drawn[index], updates[index], seconds) for index in range(count)]
            step += count
            history += records
            for hook in hooks:
                hook.on_steps(records)
        for hook in hooks:
            hook.on_stop(step)
    finally:
        for hook in hooks:
            hook.on_exit()
    return history


def _record(step: int, batch: StepBatch, update: StepResult, seconds: float) -> StepRecord:
    if not math.isfinite(update.loss):  # An IPU has made the update already.
        raise NotFiniteError.unsaved(f"The loss at step {step} is {update.loss}")
    record = {"step": step, **update._asdict(), "examples": batch.num_examples, "tokens": batch.num_tokens}
    return {**record, "seconds": seconds, **({} if batch.attribute is None else {"attribute": batch.attribute})}
