"""One call to `train` or `finetune`: connects the data, the estimator and the callbacks, and runs the loop."""

from __future__ import annotations

import itertools
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ContextManager, Mapping, Protocol, Sequence, Union

from ipu_t5.checkpoints.run import RunFolder, write_errors
from ipu_t5.checkpoints.standing import Standing
from ipu_t5.data.grouping import Grouping
from ipu_t5.deferred import defer
from ipu_t5.errors import UserError
from ipu_t5.estimators.interface import Estimator, Trainer
from ipu_t5.evaluation.loaded_model import LoadedModel
from ipu_t5.inspection.audit import Auditor
from ipu_t5.inspection.training_text import audit_training_text
from ipu_t5.loading import Start
from ipu_t5.messages import log
from ipu_t5.network.t5 import T5
from ipu_t5.optimizers import Optimizer
from ipu_t5.processes import Team, torchrun_processes
from ipu_t5.schedules import Schedule
from ipu_t5.settings import Rows
from ipu_t5.training.callbacks import Audience, Callback, TrainingRun
from ipu_t5.training.changes import plain, report_changes
from ipu_t5.training.claim import Claim
from ipu_t5.training.interrupts import Interrupts
from ipu_t5.training.loop import Record, run_loop
from ipu_t5.training.objective import Objective
from ipu_t5.training.progress import MixtureReport, Progress
from ipu_t5.training.rescue import SKIPPED, Rescue
from ipu_t5.training.saving import Saver, saved_trainer_state
from ipu_t5.training.scorers import OpenScorers, Scorer, task_scorers
from ipu_t5.training.validation import Validation
from ipu_t5.training.validator import OWED, Referee, Validator
from ipu_t5.training.workload import T5Workload, VariableFilter

if TYPE_CHECKING:
    from ipu_t5.data.grouped_stream import GroupedStream
    from ipu_t5.data.stream import TrainingStream
    from ipu_t5.data.task_set import TaskSet

Stream = Union["TrainingStream", "GroupedStream"]


class SettingsRecord(Protocol):
    settings: Mapping[str, Any]

    def write(self, last_step: int) -> None: ...


@dataclass(frozen=True)
class TrainingJob:
    run: RunFolder
    estimator: Estimator
    rows: Rows
    objective: Objective
    optimizer: Optimizer
    schedule: Schedule
    variable_filter: VariableFilter
    save_every: int
    keep: int | None
    seed: int
    auditor: Auditor
    grouping: Grouping = False
    callbacks: Sequence[Callback] = ()
    validation: Validation | None = None
    open_scorers: OpenScorers = task_scorers
    claim: Claim = field(default_factory=Claim)

    def workload(self, network: T5) -> T5Workload:
        return T5Workload(network, self.objective, self.rows, self.variable_filter)

    def claimed(self) -> ContextManager[None]:
        """Locks the run and sets aside a damaged newest checkpoint. Choose the `Start`, and train, inside this."""
        return self.claim.held(self.run, self.estimator.team())

    def train(self, tasks: TaskSet, start: Start, last_step: int, record: SettingsRecord) -> list[Record]:
        """Of several processes, the first reads the data and sends each batch to the others."""
        if self.estimator.defers_weights:
            defer(start.network)  # Whole weights, as after a repair, would fall behind the shards that are trained.
        team, workload = self.estimator.team(), self.workload(start.network)
        self._check_processes(team, self.schedule(start.step, last_step))
        trainer_state = saved_trainer_state(start.resumed, start.network) if start.resumed else start.inherited
        with closing(self._stream(tasks, start)) as stream:
            team.once(lambda: self._open(stream, tasks, start))
            with closing(self.estimator.trainer(workload, self.optimizer, self.seed, trainer_state)) as trainer:
                return self._run(trainer, stream, tasks, start, last_step, record)

    def _run(
        self, trainer: Trainer, stream: Stream, tasks: TaskSet, start: Start, last_step: int, record: SettingsRecord
    ) -> list[Record]:
        """Everything that can refuse comes before the first write to disk, which is `record`'s."""
        team, lengths, saved = self.estimator.team(), self.rows.lengths, start.resumed.state() if start.resumed else {}
        run = TrainingRun(self.run.path, start.step, last_step, start.step, plain(record.settings))
        audience, interrupts = Audience(run, self.callbacks, team), Interrupts(team)
        referee = Referee(Standing.of(saved), saved.get(OWED) if self.validation else None)
        predictor = self.estimator.predictor(start.network, lengths)
        model = LoadedModel(start.step, predictor, start.vocabulary, lengths, self.auditor)
        validators = []
        if settings := self.validation:
            scorers = self._scorers(settings, tasks, start, model)
            referee.aim(settings, scorers)
            every = settings.every or self.save_every
            validators.append(Validator(settings, every, scorers, model, referee, team, run, audience, interrupts))
        if verdict := referee.verdict(self.validation.patience if self.validation else None):
            log.warning(
                f"Nothing to do: {self.run.path} stopped early at step {start.step}, because {verdict}. "
                "To go on, raise Validation's patience."
            )
            return []
        run.best_step = referee.standing.best_step if referee.standing else None
        report_changes(saved.get("settings", {}), run.settings)
        team.once(lambda: self._begin(record, last_step))

        saver = Saver(
            self.run, self.save_every, self.keep, start, trainer, stream, lengths.targets, team, run, audience, referee
        )
        rescue = Rescue(saver, predictor)
        hooks = [Progress(), audience, *validators, saver, rescue, MixtureReport(stream)]
        batches = (self.objective.prepare(team.once(stream.__next__), predictor) for _ in itertools.count())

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
        audience.raise_failure()
        interrupts.deliver()
        return history

    def _begin(self, record: SettingsRecord, last_step: int) -> None:
        with write_errors("the run's settings", self.run.path):
            self.claim.before_writing(self.run)
            record.write(last_step)

    def _scorers(self, settings: Validation, tasks: TaskSet, start: Start, model: LoadedModel) -> Mapping[str, Scorer]:
        """They read their data now, so that a broken file shows before the first step."""
        from ipu_t5.data.task_set import TaskSet

        try:
            held_out = TaskSet(tasks.provider if settings.task is None else settings.task, settings.split)
        except UserError as error:
            raise UserError(
                f"Can't validate. {error} Validation takes a task and a split, and add_task a validation_size."
            ) from None
        return self.open_scorers(held_out, settings, model, start, self.rows.feature_lengths)

    def _check_processes(self, team: Team, first_rate: float) -> None:
        if team.size == 1 and torchrun_processes() > 1:
            log.warning(
                f"{type(self.estimator).__name__} trains in each of torchrun's processes separately, so each needs a "
                "model_dir of its own. To train one model together, use estimator=None or a DistributedEstimator."
            )
        # Otherwise their copies of a weight would differ, and nothing would show it.
        team.agree("the seed", self.seed, "Give them one seed. Each draws its own dropout masks all the same.")
        team.agree("the learning rate", f"{first_rate:.6g}", "Give them one schedule.")

    def _stream(self, tasks: TaskSet, start: Start) -> Stream:
        from ipu_t5.data.grouped_stream import GroupedStream  # These load seqio.
        from ipu_t5.data.stream import TrainingStream

        if self.grouping:
            return GroupedStream(tasks, start.vocabulary, self.rows, self.seed, self.grouping)
        return TrainingStream(tasks, start.vocabulary, self.rows, self.seed)

    def _open(self, stream: Stream, tasks: TaskSet, start: Start) -> None:
        tasks.check_files()
        audit_training_text(tasks, start.vocabulary, self.rows, self.auditor)
        saved, folder = (start.resumed.state(), start.resumed.folder) if start.resumed else ({}, None)
        stream.start(start.step, saved.get("data"), folder)
        for _ in range(saved.get(SKIPPED, 0)):
            next(stream)
