"""Writing training, validation and evaluation into a run's history."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, Sequence

from ipu_t5.attributes.recipe import Lessons
from ipu_t5.checkpoints.run import Checkpoint
from ipu_t5.decoding import Decoding
from ipu_t5.errors import first_line
from ipu_t5.evaluation.review import Case, review
from ipu_t5.history import History
from ipu_t5.history.run_history import add_events, result_entry, training_entry
from ipu_t5.loading import Start
from ipu_t5.messages import log
from ipu_t5.reports.description import describe_call
from ipu_t5.training.callbacks import Callback, TrainingRun
from ipu_t5.training.loop import Record
from ipu_t5.training.run_settings import plain

if TYPE_CHECKING:
    from ipu_t5.data.task_set import TaskSet
    from ipu_t5.evaluation.evaluate import Outcome
    from ipu_t5.training.job import TrainingJob


def recorded(job: TrainingJob, tasks: TaskSet, start: Start) -> TrainingJob:
    """The job, with a recorder ahead of the user's callbacks, so that those find each step already on disk."""
    details, schedule = {}, job.settings.learning_rate_schedule
    if validation := job.settings.validation:
        decoding = _decoding(validation.decoding(job.rows.lengths.targets), validation.rank_labels)
        if isinstance(job.objective, Lessons):
            decoding["decoding"]["classifier"] = "quick"
        details = {"max_examples": plain(validation.max_examples), **({} if validation.loss_only else decoding)}
    recorder = Recorder(functools.partial(describe_call, job, tasks, start, schedule), not start.resumed, details)
    return dataclasses.replace(job, callbacks=(recorder, *job.callbacks))


class Recorder(Callback):
    """Writes each step before it can be saved, so that a checkpoint is never ahead of the history."""

    def __init__(
        self,
        describe: Callable[[TrainingRun, Mapping[str, Any]], dict[str, Any]],
        is_new_run: bool,
        validation_details: Mapping[str, Any],
    ):
        self._describe, self._is_new_run, self._validation_details = describe, is_new_run, validation_details
        self._description: dict[str, Any] = {}
        self._has_warned = False

    def on_start(self, run: TrainingRun) -> None:
        # If this fails, so does the call: no step is lost yet, and going on could record some twice.
        History(run.model_dir).rewind(run.first_step, self._is_new_run)
        self._write_description(run, {})

    def on_step(self, run: TrainingRun, record: Record) -> None:
        with self._writing(run) as history:
            history.add([training_entry(record)])

    def on_validation(self, run: TrainingRun, results: Sequence[Record]) -> None:
        details = {**self._validation_details, "best_step": run.best_step}
        entries = [result_entry("validation", result, split=result["split"], **details) for result in results]
        with self._writing(run) as history:
            history.add(entries, may_repeat=run.step == run.first_step)

    def on_save(self, run: TrainingRun, checkpoint: Path) -> None:
        """Only a checkpoint tells what the estimator chose, where the settings left it free."""
        self._write_description(run, Checkpoint(checkpoint).state().get("trainer", {}))

    def _write_description(self, run: TrainingRun, trainer: Mapping[str, Any]) -> None:
        description = self._describe(run, trainer)
        if description != self._description:
            with self._writing(run) as history:
                history.set_settings(run.first_step, description)
                self._description = description

    @contextlib.contextmanager
    def _writing(self, run: TrainingRun) -> Iterator[History]:
        """A log isn't worth stopping a run for. The disk may have room again by the next save."""
        try:
            yield History(run.model_dir)
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    f"Can't record step {run.step} in {run.model_dir} ({first_line(error)}). Training goes on, with "
                    "a gap in its curves. Free some space before the next checkpoint."
                )
            self._has_warned = True


@dataclasses.dataclass(frozen=True)
class EvalRecorder:
    """An `Evaluation`'s `on_outcome`."""

    model_dir: Path
    split: str
    options: Decoding
    rank_labels: bool | Sequence[str]
    max_examples: int | None = None

    def __call__(self, outcome: Outcome) -> None:
        self.add(outcome.folder, outcome.result, len(outcome.data.examples), {}, _review(outcome))

    def add(
        self,
        summary_dir: Path,
        result: Mapping[str, Any],
        examples: int,
        method: Mapping[str, Any],
        mistakes: Mapping[str, Any] | None = None,
    ) -> None:
        """Records one Task's result. `method` is what else decided it, and `mistakes` is what `review` returns."""
        is_sample = self.max_examples is not None and examples >= self.max_examples
        details = {"split": self.split, "examples": examples, "max_examples": self.max_examples if is_sample else None}
        entry = result_entry("eval", result, **details, **_decoding(self.options, self.rank_labels))
        entry["decoding"].update(plain(method))
        try:
            if os.access(self.model_dir, os.W_OK):
                History(self.model_dir).add_eval(entry, mistakes or review([]), summary_dir)
            else:  # It is someone else's run, or there is none.
                add_events(summary_dir, [entry])
        except OSError as error:
            log.warning(
                f"Can't record these results in {self.model_dir} ({first_line(error)}). Reports will lack them."
            )


def _decoding(options: Decoding, rank_labels: bool | Sequence[str]) -> dict[str, Any]:
    if rank_labels:
        return {"decoding": {"rank_labels": True}}
    usual = dataclasses.asdict(Decoding(max_length=options.max_length))
    changed = {name: value for name, value in dataclasses.asdict(options).items() if value != usual[name]}
    return {"decoding": plain({**changed, "max_length": options.max_length})}


def _review(outcome: Outcome) -> dict[str, Any]:
    data = outcome.data
    columns = data.texts("inputs"), data.texts("targets"), outcome.texts, outcome.scores
    return review([Case(*row) for row in zip(*columns, data.targets, outcome.predictions)])
