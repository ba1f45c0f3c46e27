"""One call to `train` or `finetune`: connects the data, the estimator and the callbacks, and runs the loop."""

from __future__ import annotations

import functools
import itertools
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Mapping, Protocol, Sequence

from ipu_t5.checkpoints.best_metric import BestMetric
from ipu_t5.checkpoints.manager import CheckpointManager
from ipu_t5.checkpoints.run_lock import RunLock
from ipu_t5.core.atomic_files import write_errors
from ipu_t5.core.batch import Batch
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchShape
from ipu_t5.core.logging import log
from ipu_t5.core.meta_tensors import defer
from ipu_t5.core.processes import ProcessGroup, torchrun_processes
from ipu_t5.data.checks.audit import Auditor, audit_training_text
from ipu_t5.estimators.interface import Estimator, Trainer
from ipu_t5.inference.text_model import TextModel
from ipu_t5.models.t5 import T5
from ipu_t5.schedules import Schedule
from ipu_t5.training.callbacks import Callback, CallbackHandler, TrainingRun
from ipu_t5.training.checkpointing import SKIPPED, SaveOnFailure, Saver, saved_trainer_state
from ipu_t5.training.early_stopping import PENDING_VALIDATION, EarlyStopping, Validator
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.interrupts import Interrupts
from ipu_t5.training.loop import StepRecord, run_loop
from ipu_t5.training.objective import Objective
from ipu_t5.training.progress import MixtureReport, Progress
from ipu_t5.training.run_settings import RunSettings, plain
from ipu_t5.training.validation import OpenScorers, Scorer, Validation, task_scorers
from ipu_t5.training.workload import T5Workload

if TYPE_CHECKING:
    from ipu_t5.data.seqio.grouped_stream import Stream
    from ipu_t5.data.seqio.task_set import TaskSet


class SettingsRecord(Protocol):
    """The settings as the run keeps them, and with `model_dir` and the starting weights, as callbacks see them."""

    settings: RunSettings

    def arguments(self) -> Mapping[str, Any]: ...

    def write(self, last_step: int) -> None: ...


@dataclass(frozen=True)
class TrainingJob:
    """Its `objective` is the settings', unless a recipe has made its own."""

    run: CheckpointManager
    settings: RunSettings
    rows: BatchShape
    objective: Objective
    schedule: Schedule
    auditor: Auditor
    run_lock: RunLock
    callbacks: Sequence[Callback] = ()
    open_scorers: OpenScorers = task_scorers
    validation_method: Mapping[str, str] = field(
        default_factory=dict
    )  # What else decides their scores, for the record.

    @property
    def estimator(self) -> Estimator:
        return self.settings.estimator

    def workload(self, network: T5) -> T5Workload:
        return T5Workload(network, self.objective, self.rows, self.settings.variable_filter)

    def train(self, tasks: TaskSet, start: InitialState, last_step: int, record: SettingsRecord) -> list[StepRecord]:
        """Of several processes, the first reads the data and sends each batch to the others."""
        if self.estimator.defers_weights:
            defer(start.network)  # Whole weights, as after a repair, would fall behind the shards that are trained.
        process_group, workload = self.estimator.process_group(), self.workload(start.network)
        self._check_processes(process_group, self.schedule(start.step, last_step))
        trainer_state = saved_trainer_state(start.resumed, start) if start.resumed else start.inherited
        with closing(self._stream(tasks, start)) as stream:
            process_group.on_rank_zero(lambda: self._open(stream, tasks, start))
            optimizer, seed = self.settings.optimizer, self.settings.seed
            with closing(self.estimator.trainer(workload, optimizer, seed, trainer_state)) as trainer:
                return self._run(trainer, stream, tasks, start, last_step, record)

    def _run(
        self,
        trainer: Trainer,
        stream: Stream,
        tasks: TaskSet,
        start: InitialState,
        last_step: int,
        record: SettingsRecord,
    ) -> list[StepRecord]:
        """Everything that can refuse comes before the first write to disk, which is `record`'s."""
        process_group, saved = self.estimator.process_group(), start.resumed.state() if start.resumed else {}
        run = TrainingRun(self.run.path, start.step, last_step, start.step, plain(record.arguments()))
        callback_handler, interrupts = CallbackHandler(run, self.callbacks, process_group), Interrupts(process_group)
        early_stopping = EarlyStopping(
            BestMetric.of(saved), saved.get(PENDING_VALIDATION) if self.settings.validation else None
        )
        make_predictor = functools.lru_cache(None)(functools.partial(self.estimator.predictor, start.network))
        model = TextModel(start.step, make_predictor, start.vocabulary, start.inference, self.auditor)
        predictor = model.predictor
        validators = []
        if settings := self.settings.validation:
            scorers = self._scorers(settings, tasks, start, model)
            early_stopping.aim(settings, scorers)
            every = settings.every or self.settings.save_checkpoints_steps
            validators.append(
                Validator(
                    settings, every, scorers, model, early_stopping, process_group, run, callback_handler, interrupts
                )
            )
        if verdict := early_stopping.verdict(self.settings.validation.patience if self.settings.validation else None):
            log.warning(
                f"Nothing to do: {self.run.path} stopped early at step {start.step}, because {verdict}. "
                "To go on, raise Validation's patience."
            )
            return []
        run.best_step = early_stopping.best_metric.best_step if early_stopping.best_metric else None
        record.settings.report_changes(saved.get("settings", {}))
        process_group.on_rank_zero(lambda: self._begin(record, last_step))

        saver = Saver(
            self.run, record.settings, start, trainer, stream, process_group, run, callback_handler, early_stopping
        )
        rescue = SaveOnFailure(saver, predictor)
        hooks = [Progress(), callback_handler, *validators, saver, rescue, MixtureReport(stream)]
        drawn = (process_group.on_rank_zero(stream.__next__) for _ in itertools.count())
        if start.origin.get("lengths_are_of_a_sample"):
            drawn = (self._unless_cut(batch, callback_handler) for batch in drawn)
        batches = (self.objective.prepare(batch, predictor) for batch in drawn)

        def should_stop() -> str | None:
            if reason := interrupts.reason_to_stop():
                run.stop(reason)
            return run.stop_reason

        with interrupts.held_back():
            history = run_loop(
                trainer, rescue.watching(batches), self.schedule, start.step, last_step, hooks, should_stop
            )
        if should_stop():
            log.info(f"Stopped at step {run.step}, which is saved, because {str(run.stop_reason).rstrip('.')}.")
        callback_handler.raise_failure()
        interrupts.deliver()
        return history

    def _unless_cut(self, batch: Batch, callback_handler: CallbackHandler) -> Batch:
        """A source that may be endless can't be measured in full. If a longer text comes, the run saves and stops."""
        inputs, targets = self.rows.lengths
        if any(len(each.inputs) >= inputs or len(each.targets) >= targets for each in batch.examples):
            error = UserError(
                f"A text is longer than the Task's first rows led training to expect, and doesn't fit {inputs:,} input "
                f"and {targets:,} target tokens. Give a sequence_length, and run it again."
            )
            callback_handler.fail(error, "the data")
        return batch

    def _begin(self, record: SettingsRecord, last_step: int) -> None:
        with write_errors("the run's settings", self.run.path):
            self.run_lock.before_writing(self.run)
            record.write(last_step)

    def _scorers(
        self, settings: Validation, tasks: TaskSet, start: InitialState, model: TextModel
    ) -> Mapping[str, Scorer]:
        """They read their data now, so that a broken file shows before the first step."""
        from ipu_t5.data.seqio.task_set import TaskSet

        try:
            held_out = TaskSet(tasks.provider if settings.task is None else settings.task, settings.split)
        except UserError as error:
            raise UserError(
                f"Can't validate. {error} Validation takes a task and a split, and add_task a validation_size. "
                "validation=None turns it off."
            ) from None
        return self.open_scorers(held_out, settings, model, start, self.settings.sequence_length)

    def _check_processes(self, process_group: ProcessGroup, first_rate: float) -> None:
        if process_group.size == 1 and torchrun_processes() > 1:
            log.warning(
                f"{type(self.estimator).__name__} trains in each of torchrun's processes separately, so each needs a "
                "model_dir of its own. To train one model together, use estimator=None or a DistributedEstimator."
            )
        # Otherwise their copies of a weight would differ, and nothing would show it.
        process_group.check_same(
            "the seed", self.settings.seed, "Give them one seed. Each draws its own dropout masks all the same."
        )
        process_group.check_same("the learning rate", f"{first_rate:.6g}", "Give them one schedule.")

    def _stream(self, tasks: TaskSet, start: InitialState) -> Stream:
        from ipu_t5.data.seqio.grouped_stream import GroupedStream  # These load seqio.
        from ipu_t5.data.seqio.stream import TrainingStream

        if self.settings.group_by_attribute:
            return GroupedStream(
                tasks, start.vocabulary, self.rows, self.settings.seed, self.settings.group_by_attribute
            )
        return TrainingStream(tasks, start.vocabulary, self.rows, self.settings.seed)

    def _open(self, stream: Stream, tasks: TaskSet, start: InitialState) -> None:
        tasks.check_files()
        audit_training_text(tasks, start.vocabulary, self.rows, self.auditor, bool(self.settings.sequence_length))
        saved, folder = (start.resumed.state(), start.resumed.folder) if start.resumed else ({}, None)
        stream.start(start.step, saved.get("data"), folder)
        for _ in range(saved.get(SKIPPED, 0)):
            next(stream)
