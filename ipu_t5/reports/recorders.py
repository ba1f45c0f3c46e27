"""Writing training, validation and evaluation into a run's history, with the hyperparameters that a card shows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import math
import numbers
import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, Sequence

from ipu_t5 import schedules
from ipu_t5.checkpoints.history import Evaluation, History, add_events, result_entry, training_entry
from ipu_t5.checkpoints.manager import Checkpoint
from ipu_t5.core import __version__
from ipu_t5.core.errors import first_line
from ipu_t5.core.logging import log
from ipu_t5.data.task_set import TaskSet
from ipu_t5.decoding.options import SearchConfig, changed_options, options_of
from ipu_t5.estimators.interface import Estimator
from ipu_t5.training.callbacks import Callback, TrainingRun
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.loop import StepRecord
from ipu_t5.training.run_settings import to_readable

if TYPE_CHECKING:
    from ipu_t5.estimators.ipu.estimator import IPUEstimator
    from ipu_t5.evaluation.evaluator import EvalRecord
    from ipu_t5.training.job import TrainingJob


_LIBRARIES = ("torch", "poptorch", "transformers", "seqio", "sentencepiece")
_AUTOMATIC = "automatic"


def with_recorder(job: TrainingJob, tasks: TaskSet, initial: InitialState) -> TrainingJob:
    """The job, with a recorder ahead of the user's callbacks, so that those find each step already on disk."""
    details: dict[str, Any] = {}
    if validation := job.settings.validation:
        details["max_examples"] = to_readable(validation.max_examples)
        if not validation.loss_only:
            options = SearchConfig.of(options_of(validation.decoding), job.rows.lengths.targets)
            details["decoding"] = _decoding(options, validation.rank_labels, job.scorer_details)
    recorder = TrainingRecorder(functools.partial(_describe_call, job, tasks, initial), not initial.resumed, details)
    return dataclasses.replace(job, callbacks=(recorder, *job.callbacks))


class TrainingRecorder(Callback):
    """The callback that writes steps, validations and settings into the run's history.

    It writes each step before it can be saved, so that a checkpoint is never ahead of the history.
    """

    def __init__(
        self,
        describe: Callable[[TrainingRun, Mapping[str, Any]], dict[str, Any]],
        is_new_run: bool,
        validation_details: Mapping[str, Any],
    ):
        self._describe = describe
        self._is_new_run = is_new_run
        self._validation_details = validation_details
        self._description: dict[str, Any] = {}
        self._has_warned = False

    def on_start(self, run: TrainingRun) -> None:
        # If this fails, so does the call: no step is lost yet, and going on could record some twice.
        History(run.model_dir).rewind(run.first_step, self._is_new_run)
        self._write_description(run, {})

    def on_step(self, run: TrainingRun, record: StepRecord) -> None:
        with self._writing(run) as history:
            history.add([training_entry(record)])

    def on_validation(self, run: TrainingRun, results: Sequence[StepRecord]) -> None:
        details = {**self._validation_details, "best_step": run.best_step}
        entries = [result_entry("validation", result, split=result["split"], **details) for result in results]
        with self._writing(run) as history:
            history.add(entries, may_repeat=run.step == run.first_step)

    def on_save(self, run: TrainingRun, checkpoint: Path) -> None:
        """Describes the call again: only a checkpoint tells what the estimator chose, where it was free to."""
        self._write_description(run, Checkpoint(checkpoint).state().get("trainer", {}))

    def _write_description(self, run: TrainingRun, trainer: Mapping[str, Any]) -> None:
        description = self._describe(run, trainer)
        if description != self._description:
            with self._writing(run) as history:
                history.set_settings(run.first_step, description)
                self._description = description

    @contextlib.contextmanager
    def _writing(self, run: TrainingRun) -> Iterator[History]:
        """Yields the history, and only warns if it can't be written. The disk may have room again by the next save."""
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
    """Writes the results of a call to `eval` into the run's history."""

    model_dir: Path
    split: str
    rank_labels: bool | Sequence[str]
    max_examples: int | None = None
    _pending: list[Evaluation] = dataclasses.field(default_factory=list)

    def __call__(self, record: EvalRecord) -> None:
        is_sample = self.max_examples is not None and record.examples >= self.max_examples
        details = {
            "split": self.split,
            "examples": record.examples,
            "max_examples": self.max_examples if is_sample else None,
        }
        decoding = _decoding(record.options, self.rank_labels, record.details)
        entry = result_entry("eval", record.result, **details, decoding=decoding)
        self._pending.append(Evaluation(entry, record.error_analysis, record.folder))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Writes the block's results at its end, however that comes. Each write reads the whole history."""
        try:
            yield
        finally:
            if self._pending:
                self._write()
            self._pending.clear()

    def _write(self) -> None:
        try:
            if os.access(self.model_dir, os.W_OK):
                History(self.model_dir).add_evals(self._pending)
            else:  # It is someone else's run, or there is none.
                for entry, _, folder in self._pending:
                    add_events(folder, [entry])
        except OSError as error:
            log.warning(
                f"Can't record these results in {self.model_dir} ({first_line(error)}). Reports will lack them."
            )


def _decoding(options: SearchConfig, rank_labels: bool | Sequence[str], details: Mapping[str, Any]) -> dict[str, Any]:
    """How a result's outputs were made and judged."""
    search = {"rank_labels": True} if rank_labels else {**changed_options(options), "max_length": options.max_length}
    return to_readable({**search, **details})


def _describe_call(
    job: TrainingJob, tasks: TaskSet, initial: InitialState, run: TrainingRun, trainer: Mapping[str, Any]
) -> dict[str, Any]:
    """The history's entry for a call to `train`: its device, data, hyperparameters, settings and versions.

    `trainer` holds the estimator's own choices, and is empty until the first save.
    """
    from ipu_t5.estimators.ipu.estimator import IPUEstimator  # Importing `Model` mustn't load the IPU's code.

    schedule = job.settings.learning_rate_schedule
    estimator = _with_precision(job.estimator, trainer.get("precision"))
    device_type: str | None
    if isinstance(estimator, IPUEstimator):
        device_type = "IPU" if estimator.target == "hardware" else "CPU"  # Its other targets only imitate one.
        sizes = _ipu_sizes(job, estimator, initial)
    else:
        device_type = _device_type(estimator, trainer)
        sizes = _sizes(job, trainer)
    hyperparameters = Hyperparameters(
        learning_rate=None,  # This and the number of steps are read from the steps that were made.
        seed=job.settings.seed,
        distributed_type=device_type,
        total_train_batch_size=job.rows.size,
        optimizer=to_readable(job.settings.optimizer),
        lr_scheduler_type="linear" if job.decays else _schedule_name(to_readable(schedule)),
        lr_scheduler_warmup_steps=_warmup_steps(schedule, run.last_step - initial.origin.get("first_step", 0)),
        num_epochs=job.epochs,
        training_precision=trainer.get("precision"),
        label_smoothing_factor=job.objective.label_smoothing,
        **sizes,
    )
    description = {
        "last_step": run.last_step,
        "device": estimator.describe(),
        "origin": initial.origin,
        "data": _data(tasks),
        "hyperparameters": hyperparameters.listed(),
        "settings": run.settings,
        "versions": library_versions(),
    }
    return to_readable(description)


@functools.lru_cache(maxsize=None)
def library_versions() -> Mapping[str, str]:
    """The versions of Python, ipu_t5 and those of its libraries that are installed."""
    found = {"ipu_t5": __version__, "Python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _with_precision(estimator: Any, precision: str | None) -> Estimator:
    """The estimator, with the precision that "auto" turned out to mean."""
    is_auto = precision and dataclasses.is_dataclass(estimator) and getattr(estimator, "precision", None) == "auto"
    return dataclasses.replace(estimator, precision=precision) if is_auto else estimator


def _data(tasks: TaskSet) -> dict[str, Any]:
    shares = {task.name: share for task, share in tasks.drawn}
    data = {"name": tasks.name, "split": tasks.split, "shares": shares}
    template = tasks.members[0].template if tasks.members[0].name == tasks.name else None  # A Mixture has none.
    if isinstance(template, str) and "{" in template:
        data["template"] = template
    return data


def _device_type(estimator: Estimator, trainer: Mapping[str, Any]) -> str | None:
    kind = {"cpu": "CPU", "cuda": "GPU"}.get(trainer.get("device", ""))
    return f"multi-{kind}" if kind and estimator.process_group().size > 1 else kind


def _sizes(job: TrainingJob, trainer: Mapping[str, Any]) -> dict[str, Any]:
    share = math.ceil(job.rows.size / job.estimator.data_parallelism)
    rows = getattr(job.estimator, "micro_batch_size", None)
    budget = f", to fit {trainer['max_bytes'] / 2**30:.3g} GB" if "max_bytes" in trainer else ""
    return {
        "train_batch_size": min(rows, share) if rows else f"{_AUTOMATIC}{budget}, at most {share}",
        "gradient_accumulation_steps": math.ceil(share / rows) if rows else _AUTOMATIC,
        "eval_batch_size": _AUTOMATIC,
        "total_eval_batch_size": _AUTOMATIC,
    }


def _ipu_sizes(job: TrainingJob, estimator: IPUEstimator, initial: InitialState) -> dict[str, Any]:
    plan = estimator.plan(job.workload(initial.network), job.settings.optimizer)
    rows = estimator.inference_batch_size
    return {
        "train_batch_size": plan.micro_batch_size,
        "gradient_accumulation_steps": plan.accumulation,
        "eval_batch_size": rows or _AUTOMATIC,
        "total_eval_batch_size": rows * estimator.config.batch_size_factor(for_inference=True) if rows else _AUTOMATIC,
    }


def _schedule_name(schedule: object) -> str:
    if isinstance(schedule, list):
        return " x ".join(map(str, schedule))
    return "constant" if schedule is None or isinstance(schedule, numbers.Real) else str(schedule)


def _warmup_steps(schedule: Any, total: int) -> int | str:
    """The steps of warm-up, as a number for our own schedules, which alone say where it ends."""
    if isinstance(schedule, (list, tuple)):
        factors = [_warmup_steps(factor, total) for factor in schedule]
        return max(factors) if all(isinstance(steps, int) for steps in factors) else "set by the schedule"
    if isinstance(schedule, type):
        schedule = schedule()
    if isinstance(schedule, schedules.LinearWarmup):
        length = schedule.steps_or_fraction
        return math.ceil(length * total if length <= 1 else length)
    if isinstance(schedule, (schedules.Noam, schedules.TruncatedRsqrt)):
        return int(schedule.warmup_steps)
    is_known = not callable(schedule) or isinstance(schedule, (schedules.LinearDecay, schedules.LinearDecayRate))
    return 0 if is_known else "set by the schedule"


@dataclasses.dataclass(frozen=True)
class Hyperparameters:
    """The hyperparameters of a model card, under optimum-graphcore's names and in its order.

    None means that one doesn't apply. A size is text where an estimator chooses it anew for each batch.
    """

    learning_rate: float | None
    train_batch_size: int | str
    eval_batch_size: int | str
    seed: int
    distributed_type: str | None
    gradient_accumulation_steps: int | str | None
    total_train_batch_size: int
    total_eval_batch_size: int | str
    optimizer: str
    lr_scheduler_type: str
    lr_scheduler_warmup_ratio: float | None = None
    lr_scheduler_warmup_steps: float | str | None = None
    training_steps: int | None = None
    num_epochs: float | None = None
    training_precision: str | None = None
    label_smoothing_factor: float | None = None

    def listed(self) -> dict[str, Any]:
        """The hyperparameters that apply, by the names that a card shows."""
        spelling = {"training_precision": "training precision"}
        return {spelling.get(name, name): value for name, value in vars(self).items() if value is not None}
