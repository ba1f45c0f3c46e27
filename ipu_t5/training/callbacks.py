"""Callbacks: a user's own code, called at each step, validation and save of a run, and able to stop it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping, Sequence

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.training.loop import LoopHook, StepRecord


@dataclass
class TrainingRun:
    """One call to `train` or `finetune`, as callbacks see it.

    Args:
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
        """Has the run save a checkpoint and return, without making another step.

        Args:
            reason: For the log. The first one given is kept.
        """
        self.stop_reason = self.stop_reason or str(reason) or "a callback asked for it"


class Callback:
    """The base class of callbacks. Override any of its methods, and pass the object in `Model(callbacks=[...])`.

    Of several processes, only the first calls them. If one raises, the run saves a checkpoint and then raises that.
    """

    def on_start(self, run: TrainingRun) -> None:
        """Called before the first step, and before a new run's first save.

        Args:
            run: The call to `train`. Every method is given the same object.
        """

    def on_step(self, run: TrainingRun, record: StepRecord) -> None:
        """Called after each step.

        Args:
            run: The call to `train`.
            record: The dict that `train` returns for the step: step, loss, learning_rate, examples, tokens, seconds.
        """

    def on_validation(self, run: TrainingRun, results: Sequence[StepRecord]) -> None:
        """Called after each validation, which follows its step's `on_step`.

        Args:
            run: The call to `train`.
            results: A dict for each Task: step, task, split, loss and its metrics.
        """

    def on_save(self, run: TrainingRun, checkpoint: Path) -> None:
        """Called last in a step, once the checkpoint of `run.step` is complete.

        Args:
            run: The call to `train`.
            checkpoint: The checkpoint's folder.
        """

    def on_end(self, run: TrainingRun) -> None:
        """Called however the call ends, provided that `on_start` was, unless the process is killed.

        Args:
            run: The call to `train`. Its `stop_reason` says why it ended early, if it was asked to.
        """


def checked_callbacks(callbacks: object) -> tuple[Callback, ...]:
    """Returns `Model`'s argument as a tuple. It may be None, one callback or a list of them."""
    if callbacks is None:
        return ()
    given: Sequence[Any] = callbacks if isinstance(callbacks, (list, tuple)) else [callbacks]
    for callback in given:
        if not isinstance(callback, Callback):
            raise UserError(
                f"callbacks must be objects of a subclass of ipu_t5.Callback, as in [MyCallback()], not {callback!r}."
            )
    return tuple(given)


class CallbackHandler(LoopHook):
    """The loop's hook that calls the callbacks on rank 0, and tells every process if one wants to stop."""

    def __init__(self, run: TrainingRun, callbacks: Sequence[Callback], process_group: ProcessGroup):
        self.run = run
        self._callbacks = callbacks
        self._process_group = process_group
        self._started: list[Callback] = []
        self._error: BaseException | None = None

    def on_start(self, step: int, last_step: int) -> None:
        self.run.stop_reason = self._process_group.on_rank_zero(self._start, no_timeout=True)

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        self.run.step = records[-1]["step"]
        self._dispatch("on_step", [dict(record) for record in records])

    def on_validation(self, results: Sequence[StepRecord]) -> None:
        self._dispatch("on_validation", [[dict(result) for result in results]])

    def on_save(self, checkpoint: Path) -> None:
        self._dispatch("on_save", [checkpoint])

    def on_exit(self) -> None:
        """Calls `on_end`. It waits for no other process, since they may be gone."""
        self._call("on_end")

    def stop_with_error(self, error: BaseException, source: str) -> None:
        """Stops the run, and keeps the first error for `raise_error`, so that the steps made so far are saved."""
        self._error = self._error or error
        self.run.stop(f"{source} raised {type(error).__name__}: {first_line(error)}")

    def raise_error(self) -> None:
        """Raises the kept error, if there is one, on every process."""

        def raise_own() -> None:
            if self._error:
                raise self._error

        self._process_group.on_rank_zero(raise_own, no_timeout=True)

    def _start(self) -> str | None:
        for callback in self._callbacks:
            callback.on_start(self.run)
            self._started.append(callback)
        return self.run.stop_reason

    def _dispatch(self, event: str, arguments: Sequence[object]) -> None:
        """Calls the method `event` with each of `arguments` in turn."""

        def dispatch() -> str | None:
            for argument in arguments:
                self._call(event, argument)
            return self.run.stop_reason

        self.run.stop_reason = self._process_group.on_rank_zero(
            dispatch, no_timeout=True
        )  # An upload may take its time.

    def _call(self, event: str, *arguments: object) -> None:
        for callback in self._started:
            try:
                getattr(callback, event)(self.run, *arguments)
            except (Exception, SystemExit) as error:
                self.stop_with_error(error, f"{type(callback).__name__}.{event}")
