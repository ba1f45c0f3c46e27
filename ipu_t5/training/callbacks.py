"""What a user's own code hears of a run, and how it can stop one."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping, Sequence

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.training.loop import Hook, StepRecord


@dataclass
class TrainingRun:
    """One call to `train` or `finetune`, as callbacks see it.

    Attributes:
        model_dir: The run's folder.
        first_step: The step that this call began from. An earlier call may have reported later steps and then died
            before saving them. Those are made, and reported, again.
        last_step: The step that it is to reach.
        step: The step that the weights are at.
        settings: The `Model`'s, as JSON values.
        stop_reason: Why it is stopping early, or None.
        best_step: The step of the best validation so far, or None.
    """

    model_dir: Path
    first_step: int
    last_step: int
    step: int
    settings: Mapping[str, Any] = field(default_factory=dict)
    stop_reason: str | None = None
    best_step: int | None = None

    def stop(self, reason: str = "a callback asked for it") -> None:
        """Has the run save a checkpoint and return, without making another step."""
        self.stop_reason = self.stop_reason or str(reason) or "a callback asked for it"


class Callback:
    """Override any of these, and pass the object in `Model(callbacks=[...])`.

    Of several processes, only the first calls them. If one raises, the run saves a checkpoint and then raises that.
    """

    def on_start(self, run: TrainingRun) -> None:
        """Comes before the first step, and before a new run's first save."""

    def on_step(self, run: TrainingRun, record: StepRecord) -> None:
        """Follows each step, with the dict that `train` returns for it."""

    def on_validation(self, run: TrainingRun, results: Sequence[StepRecord]) -> None:
        """Follows `on_step`, with a dict for each Task: step, task, split, loss and its metrics."""

    def on_save(self, run: TrainingRun, checkpoint: Path) -> None:
        """Comes last in a step, once the checkpoint of `run.step` is whole."""

    def on_end(self, run: TrainingRun) -> None:
        """Follows `on_start` however the call ends, unless the process is killed."""


def checked_callbacks(callbacks: Any) -> tuple[Callback, ...]:
    given = () if callbacks is None else callbacks if isinstance(callbacks, (list, tuple)) else [callbacks]
    for callback in given:
        if not isinstance(callback, Callback):
            raise UserError(
                f"callbacks must be objects of a subclass of ipu_t5.Callback, as in [MyCallback()], not {callback!r}."
            )
    return tuple(given)


class CallbackHandler(Hook):
    """Tells the callbacks on the first process, and has every process learn if they want to stop."""

    def __init__(self, run: TrainingRun, callbacks: Sequence[Callback], process_group: ProcessGroup):
        self._run, self._callbacks, self._process_group = run, callbacks, process_group
        self._started: list[Callback] = []
        self._failure: Exception | None = None

    def on_start(self, step: int, last_step: int) -> None:
        self._run.stop_reason = self._process_group.on_rank_zero(self._start, no_timeout=True)

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        self._run.step = records[-1]["step"]
        self._tell("on_step", [dict(record) for record in records])

    def validated(self, results: Sequence[StepRecord]) -> None:
        self._tell("on_validation", [[dict(result) for result in results]])

    def saved(self, checkpoint: Path) -> None:
        self._tell("on_save", [checkpoint])

    def on_exit(self) -> None:
        """Waits for no other process, since they may be gone."""
        self._call("on_end")

    def fail(self, error: Exception, culprit: str) -> None:
        """Holds an error back until the steps made so far are saved."""
        self._failure = self._failure or error
        self._run.stop(f"{culprit} raised {type(error).__name__}: {first_line(error)}")

    def raise_failure(self) -> None:
        def raise_own() -> None:
            if self._failure:
                raise self._failure

        self._process_group.on_rank_zero(raise_own, no_timeout=True)

    def _start(self) -> str | None:
        for callback in self._callbacks:
            callback.on_start(self._run)
            self._started.append(callback)
        return self._run.stop_reason

    def _tell(self, event: str, subjects: Sequence[Any]) -> None:
        def tell() -> str | None:
            for subject in subjects:
                self._call(event, subject)
            return self._run.stop_reason

        self._run.stop_reason = self._process_group.on_rank_zero(tell, no_timeout=True)  # An upload may take its time.

    def _call(self, event: str, *subject: Any) -> None:
        for callback in self._started:
            try:
                getattr(callback, event)(self._run, *subject)
            except Exception as error:
                self.fail(error, f"{type(callback).__name__}.{event}")
