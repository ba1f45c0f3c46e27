"""One call to `train` or `finetune`: connects the data, the estimator and the callbacks, and runs the loop."""

from __future__ import annotations

import functools
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Iterator, Mapping, Protocol, Sequence

from ipu_t5.checkpoints.best_metric import BestMetric
from ipu_t5.checkpoints.history import History, keep_earlier_records
from ipu_t5.checkpoints.manager import CheckpointManager
from ipu_t5.checkpoints.run_lock import RunLock
from ipu_t5.core.atomic_files import write_errors
from ipu_t5.core.batch import Batch
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchShape
from ipu_t5.core.logging import log
from ipu_t5.core.meta_tensors import defer
from ipu_t5.core.processes import ProcessGroup, torchrun_processes
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.data.checks.text_policy import Auditor, audit_training_text
from ipu_t5.data.streams import GroupedStream, Stream, TrainingStream
from ipu_t5.data.task_set import TaskSet
from ipu_t5.estimators.interface import Estimator, LookingAhead, Predictor, Trainer
from ipu_t5.inference.runner import ModelRunner
from ipu_t5.models.t5 import T5
from ipu_t5.schedules import Schedule
from ipu_t5.training.callbacks import Callback, CallbackHandler, TrainingRun
from ipu_t5.training.checkpointing import (
    DEFAULT_SAVE_STEPS,
    SKIPPED_BATCHES,
    CheckpointSaver,
    SaveOnFailure,
    StreamCommitter,
    initial_trainer_state,
)
from ipu_t5.training.early_stopping import PENDING_VALIDATION, EarlyStopping
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.interrupts import Interrupts
from ipu_t5.training.loop import LoopHook, StepRecord, run_loop
from ipu_t5.training.objective import Objective, T5Workload
from ipu_t5.training.open_tasks import find_provider
from ipu_t5.training.progress import MixtureReporter, ProgressReporter
from ipu_t5.training.run_settings import RunSettings, to_readable
from ipu_t5.training.validation import ScorerFactory, Validation, Validator, task_scorers, validation_goal


class SettingsWriter(Protocol):
    """What writes a run's settings into its folder, before the first step."""

    settings: RunSettings

    def arguments(self) -> Mapping[str, Any]:
        """The settings, with `model_dir` and the starting weights, as callbacks see them."""

    def write(self, last_step: int) -> None:
        """Writes them. It is called on rank 0 only."""


@dataclass(frozen=True)
class TrainingJob:
    """All that one call to `train` needs, apart from its Tasks and its initial state.

    Attributes:
        checkpoints: The run's folder.
        rows: The shape of a step's batch.
        objective: That of the `settings`, unless a plug-in has bound it to this run's data.
        make_scorers: Makes what measures each Task in validation.
        scorer_details: What else decides those scores, for the run's history.
        epochs: The total to reach, if the call counts those and not steps.
    """

    checkpoints: CheckpointManager
    settings: RunSettings
    rows: BatchShape
    objective: Objective
    schedule: Schedule
    auditor: Auditor
    run_lock: RunLock
    callbacks: Sequence[Callback] = ()
    make_scorers: ScorerFactory = task_scorers
    scorer_details: Mapping[str, str] = field(default_factory=dict)
    epochs: float | None = None

    @property
    def estimator(self) -> Estimator:
        return self.settings.estimator

    @property
    def process_group(self) -> ProcessGroup:
        return self.estimator.process_group()

    @property
    def decays(self) -> bool:
        """Whether it makes the learning rate fall to 0 at the end, as it does by default when it counts epochs."""
        return bool(self.epochs) and self.settings.learning_rate_schedule is None

    @property
    def _save_every(self) -> int | None:
        """The steps between checkpoints, or None for an epoch."""
        return self.settings.save_checkpoints_steps or (None if self.epochs else DEFAULT_SAVE_STEPS)

    def workload(self, network: T5) -> T5Workload:
        """The network with this job's loss and batch shape, for the estimator to train or plan."""
        return T5Workload(network, self.objective, self.rows, self.settings.variable_filter)

    def train(
        self, tasks: TaskSet, initial: InitialState, last_step: int | None, record: SettingsWriter
    ) -> list[StepRecord]:
        """Opens the data and the estimator's trainer, trains up to `last_step` or `epochs`, and returns the records."""
        if self.estimator.defers_weights:
            defer(initial.network)  # Whole weights, as after a repair, would fall behind the shards that are trained.
        workload = self.workload(initial.network)
        trainer_state = initial_trainer_state(initial)
        with closing(self._stream(tasks, initial)) as stream:
            self.process_group.on_rank_zero(lambda: self._start_stream(stream, tasks, initial))
            job, last_step = self._for_epochs(stream, initial) if last_step is None else (self, last_step)
            is_validation_owed = self.settings.validation and PENDING_VALIDATION in initial.saved_state()
            if last_step == initial.step and not is_validation_owed:
                log.warning(
                    f"Nothing to do: {self.checkpoints.path} has made {self.epochs:g} epochs of {tasks.name!r}. "
                    f"Ask for more in total, or use a new {setting('model_dir')}."
                )
                return []
            self._check_processes(job.schedule(initial.step, last_step))
            trainer = self.estimator.trainer(workload, self.settings.optimizer, self.settings.seed, trainer_state)
            with closing(trainer):
                return job._run(trainer, stream, tasks, initial, last_step, record)

    def _for_epochs(self, stream: Stream, initial: InitialState) -> tuple[TrainingJob, int]:
        """The job with any decay of its learning rate, and the step at which it will have made its epochs."""
        began, steps = self.process_group.on_rank_zero(
            lambda: (stream.first_step, stream.count_batches()), no_timeout=True
        )

        def decayed(step: int, last_step: int) -> float:
            # From where this data began: an earlier Task's steps don't count.
            return self.schedule(step, last_step) * (last_step - step) / max(1, last_step - began)

        return replace(self, schedule=decayed) if self.decays else self, initial.step + steps

    def _run(
        self,
        trainer: Trainer,
        stream: Stream,
        tasks: TaskSet,
        initial: InitialState,
        last_step: int,
        record: SettingsWriter,
    ) -> list[StepRecord]:
        """Makes the hooks, and runs the loop with them."""
        run = TrainingRun(self.checkpoints.path, initial.step, last_step, initial.step, to_readable(record.arguments()))
        callback_handler = CallbackHandler(run, self.callbacks, self.process_group)
        interrupts = Interrupts(self.process_group)
        model = self._runner(initial)
        predictor = model.predictor

        early_stopping = self._early_stopping(initial)
        tasks.record_training()
        validators = self._validators(tasks, initial, model, early_stopping, callback_handler, interrupts)
        if reason := early_stopping.reason_to_stop():
            patience = setting("Validation's patience")
            log.warning(
                f"Nothing to do: {self.checkpoints.path} stopped early at step {initial.step}, because {reason}. "
                f"To go on, raise {patience}."
            )
            return []
        run.best_step = early_stopping.best_step

        # Everything that can refuse has come before this, the first write to disk.
        self._write_settings(record, tasks, initial, last_step)

        saver = CheckpointSaver(
            self.checkpoints,
            record.settings,
            initial,
            trainer,
            stream,
            self.process_group,
            callback_handler,
            early_stopping,
            self._save_every,
        )
        save_on_failure = SaveOnFailure(saver, predictor)
        # The saver follows the validator, so that a checkpoint holds the validation of its own step.
        hooks = [
            StreamCommitter(stream),
            ProgressReporter(),
            callback_handler,
            *validators,
            saver,
            save_on_failure,
            MixtureReporter(stream),
        ]
        batches = save_on_failure.track(self._batches(stream, initial, predictor, callback_handler, save_on_failure))

        def schedule(step: int, last_step: int) -> float:
            return save_on_failure.together(lambda: self.schedule(step, last_step))

        if isinstance(trainer, LookingAhead):
            trainer.look_ahead(last_step, stream.read_ahead)
        return self._run_until_stopped(trainer, batches, schedule, hooks, callback_handler, interrupts)

    def _run_until_stopped(
        self,
        trainer: Trainer,
        batches: Iterator[Batch],
        schedule: Schedule,
        hooks: Sequence[LoopHook],
        callback_handler: CallbackHandler,
        interrupts: Interrupts,
    ) -> list[StepRecord]:
        """Runs the loop. A signal, or a callback's error, takes effect only once the steps are saved."""
        run = callback_handler.run

        def should_stop() -> str | None:
            if reason := interrupts.reason_to_stop():
                run.stop(reason)
            return run.stop_reason

        with interrupts.deferred_signals():
            history = run_loop(trainer, batches, schedule, run.first_step, run.last_step, hooks, should_stop)
        if reason := should_stop():
            log.info(f"Stopped at step {run.step}, which is saved, because {str(reason).rstrip('.')}.")
        callback_handler.raise_error()
        interrupts.deliver()
        return history

    def _runner(self, initial: InitialState) -> ModelRunner:
        """The network that is being trained, for validation and the objective to decode and score with."""
        make_predictor = functools.lru_cache(None)(functools.partial(self.estimator.predictor, initial.network))
        return ModelRunner(initial.step, make_predictor, initial.vocabulary, initial.inference, self.auditor)

    def _early_stopping(self, initial: InitialState) -> EarlyStopping:
        saved = initial.saved_state()
        if validation := self.settings.validation:
            return EarlyStopping(BestMetric.of(saved), validation.patience, saved.get(PENDING_VALIDATION))
        return EarlyStopping(BestMetric.of(saved))

    def _validators(
        self,
        tasks: TaskSet,
        initial: InitialState,
        model: ModelRunner,
        early_stopping: EarlyStopping,
        callback_handler: CallbackHandler,
        interrupts: Interrupts,
    ) -> list[Validator]:
        """One hook or none. Its data is read now, so that a broken file shows before the first step."""
        validation = self.settings.validation
        if not validation:
            return []
        held_out = _validation_tasks(validation, tasks, self.checkpoints)
        scorers = self.make_scorers(held_out, validation, model, initial, self.settings.sequence_length)
        early_stopping.set_goal(to_readable(validation_goal(validation, scorers)))
        every = validation.every or self._save_every
        return [
            Validator(
                validation, every, scorers, model, early_stopping, self.process_group, callback_handler, interrupts
            )
        ]

    def _batches(
        self,
        stream: Stream,
        initial: InitialState,
        predictor: Predictor,
        callback_handler: CallbackHandler,
        save_on_failure: SaveOnFailure,
    ) -> Iterator[Batch]:
        """Each step's batch. Of several processes, the first reads the data and sends it to the others."""

        def next_batch() -> Batch:
            batch = self.process_group.on_rank_zero(stream.__next__)
            if initial.origin.get("lengths_are_of_a_sample"):
                self._stop_if_truncated(batch, callback_handler)
            return replace(self.objective.prepare(batch, predictor), epoch=batch.epoch)

        while True:
            yield save_on_failure.together(next_batch)

    def _stop_if_truncated(self, batch: Batch, callback_handler: CallbackHandler) -> None:
        """Has the run save and stop if a text was cut. A source that may be endless can't be measured beforehand."""
        inputs, targets = self.rows.lengths
        if any(len(each.inputs) >= inputs or len(each.targets) >= targets for each in batch.examples):
            error = UserError(
                f"A text is longer than the Task's first rows led training to expect, and doesn't fit {inputs:,} input "
                f"and {targets:,} target tokens. Give a {setting('sequence_length')}, and run it again."
            )
            callback_handler.stop_with_error(error, "the data")

    def _write_settings(self, record: SettingsWriter, tasks: TaskSet, initial: InitialState, last_step: int) -> None:
        def write() -> None:
            with write_errors("the run's settings", self.checkpoints.path):
                History(self.checkpoints.path).check_own()
                self.run_lock.before_writing(self.checkpoints)
                if not initial.resumed:
                    keep_earlier_records(self.checkpoints.path)
                record.write(last_step)
                tasks.record.write(self.checkpoints.path, is_new_run=not initial.resumed)

        record.settings.report_changes(initial.saved_state().get("settings", {}))
        self.process_group.on_rank_zero(write)

    def _check_processes(self, first_rate: float) -> None:
        process_group = self.process_group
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

    def _stream(self, tasks: TaskSet, initial: InitialState) -> Stream:
        arguments = tasks, initial.vocabulary, self.rows, self.settings.seed, self.epochs
        grouping = self.settings.group_by_attribute
        return GroupedStream(*arguments, grouping) if grouping else TrainingStream(*arguments)

    def _start_stream(self, stream: Stream, tasks: TaskSet, initial: InitialState) -> None:
        """Checks the training text, and moves the stream to where the run left off."""
        tasks.check_files()
        audit_training_text(tasks, initial.vocabulary, self.rows, self.auditor, bool(self.settings.sequence_length))
        saved = initial.saved_state()
        stream.start(initial.step, saved.get("data"), initial.resumed.buffers() if initial.resumed else None)
        for _ in range(saved.get(SKIPPED_BATCHES, 0)):
            next(stream)
        stream.commit()


def _validation_tasks(validation: Validation, trained: TaskSet, run: CheckpointManager) -> TaskSet:
    try:
        provider = (
            trained.provider if validation.task is None else find_provider(validation.task, validation.split, run)
        )
        if provider == trained.provider:
            return trained.with_split(validation.split)
        return TaskSet(provider, validation.split, trained.record)
    except UserError as error:
        remedy = advice(
            python="Validation takes a task and a split, and a Dataset a validation_size. "
            "validation=None turns it off.",
            command_line="For your own files, give --validation_file or --validation_size.",
        )
        raise UserError(f"Can't validate. {error} {remedy}") from None
