"""Writing training, validation and evaluation into a run's history."""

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
from ipu_t5.checkpoints.history import History, add_events, result_entry, training_entry
from ipu_t5.checkpoints.manager import Checkpoint
from ipu_t5.core import __version__
from ipu_t5.core.errors import first_line
from ipu_t5.core.logging import log
from ipu_t5.decoding import SearchConfig
from ipu_t5.decoding.options import changed_options
from ipu_t5.estimators.interface import Estimator
from ipu_t5.estimators.ipu.estimator import IPUEstimator
from ipu_t5.reports.hyperparameters import Hyperparameters
from ipu_t5.training.callbacks import Callback, TrainingRun
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.loop import StepRecord
from ipu_t5.training.run_settings import plain

if TYPE_CHECKING:
    from ipu_t5.data.seqio.task_set import TaskSet
    from ipu_t5.evaluation.evaluator import EvalRecord
    from ipu_t5.training.job import TrainingJob


_LIBRARIES = ("torch", "poptorch", "transformers", "seqio", "sentencepiece")
_AUTOMATIC = "automatic"


def with_recorder(job: TrainingJob, tasks: TaskSet, start: InitialState) -> TrainingJob:
    """The job, with a recorder ahead of the user's callbacks, so that those find each step already on disk."""
    details, schedule = {}, job.settings.learning_rate_schedule
    if validation := job.settings.validation:
        decoding = _decoding(SearchConfig.of(validation.decoding, job.rows.lengths.targets), validation.rank_labels)
        decoding["decoding"].update(job.validation_method)
        details = {"max_examples": plain(validation.max_examples), **({} if validation.loss_only else decoding)}
    recorder = TrainingRecorder(
        functools.partial(describe_call, job, tasks, start, schedule), not start.resumed, details
    )
    return dataclasses.replace(job, callbacks=(recorder, *job.callbacks))


class TrainingRecorder(Callback):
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

    def on_step(self, run: TrainingRun, record: StepRecord) -> None:
        with self._writing(run) as history:
            history.add([training_entry(record)])

    def on_validation(self, run: TrainingRun, results: Sequence[StepRecord]) -> None:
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
    """Writes each result of a call to `eval` into the run's history."""

    model_dir: Path
    split: str
    rank_labels: bool | Sequence[str]
    max_examples: int | None = None

    def __call__(self, record: EvalRecord) -> None:
        is_sample = self.max_examples is not None and record.examples >= self.max_examples
        details = {
            "split": self.split,
            "examples": record.examples,
            "max_examples": self.max_examples if is_sample else None,
        }
        entry = result_entry("eval", record.result, **details, **_decoding(record.options, self.rank_labels))
        entry["decoding"].update(plain(record.method))
        try:
            if os.access(self.model_dir, os.W_OK):
                History(self.model_dir).add_eval(entry, record.mistakes, record.folder)
            else:  # It is someone else's run, or there is none.
                add_events(record.folder, [entry])
        except OSError as error:
            log.warning(
                f"Can't record these results in {self.model_dir} ({first_line(error)}). Reports will lack them."
            )


def _decoding(options: SearchConfig, rank_labels: bool | Sequence[str]) -> dict[str, Any]:
    if rank_labels:
        return {"decoding": {"rank_labels": True}}
    return {"decoding": plain({**changed_options(options), "max_length": options.max_length})}


def describe_call(
    job: TrainingJob, tasks: TaskSet, start: InitialState, schedule: Any, run: TrainingRun, trainer: Mapping[str, Any]
) -> dict[str, Any]:
    """`trainer` holds the estimator's own choices, and is empty until the first save."""
    estimator = _with_precision(job.estimator, trainer.get("precision"))
    hyperparameters = Hyperparameters(
        learning_rate=None,  # This and the number of steps are read from the steps that were made.
        seed=job.settings.seed,
        distributed_type=_device_type(estimator, trainer),
        total_train_batch_size=job.rows.size,
        optimizer=plain(job.settings.optimizer),
        lr_scheduler_type=_schedule_name(plain(schedule)),
        lr_scheduler_warmup_steps=_warmup_steps(schedule, run.last_step - start.origin.get("first_step", 0)),
        training_precision=trainer.get("precision"),
        label_smoothing_factor=job.objective.label_smoothing,
        **(_ipu_sizes(job, estimator, start) if isinstance(estimator, IPUEstimator) else _sizes(job, trainer)),
    )
    description = {
        "last_step": run.last_step,
        "device": estimator.describe(),
        "origin": start.origin,
        "data": _data(tasks, start),
        "hyperparameters": hyperparameters.listed(),
        "settings": run.settings,
        "versions": library_versions(),
    }
    return plain(description)


@functools.lru_cache(maxsize=None)
def library_versions() -> Mapping[str, str]:
    found = {"ipu_t5": __version__, "Python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _with_precision(estimator: Any, precision: str | None) -> Estimator:
    is_open = precision and dataclasses.is_dataclass(estimator) and getattr(estimator, "precision", None) == "auto"
    return dataclasses.replace(estimator, precision=precision) if is_open else estimator


def _data(tasks: TaskSet, start: InitialState) -> dict[str, Any]:
    data = {"name": tasks.name, "split": tasks.split}
    arguments: Any = getattr(getattr(tasks.provider, "source", None), "arguments", dict)() or {}
    template = arguments.get("inputs")
    return {
        **data,
        "shares": {task.name: share for task, share in tasks.drawn_tasks(start.vocabulary)},
        **({"template": template} if isinstance(template, str) and "{" in template else {}),
    }


def _device_type(estimator: Estimator, trainer: Mapping[str, Any]) -> str | None:
    if isinstance(estimator, IPUEstimator):
        return "IPU" if estimator.target == "hardware" else "CPU"  # Its other targets only imitate one.
    kind = {"cpu": "CPU", "cuda": "GPU"}.get(trainer.get("device", ""))
    return kind and ("multi-" if estimator.process_group().size > 1 else "") + kind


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


def _ipu_sizes(job: TrainingJob, estimator: IPUEstimator, start: InitialState) -> dict[str, Any]:
    plan, rows = estimator.plan(job.workload(start.network), job.settings.optimizer), estimator.inference_batch_size
    return {
        "train_batch_size": plan.micro_batch_size,
        "gradient_accumulation_steps": plan.accumulation,
        "eval_batch_size": rows or _AUTOMATIC,
        "total_eval_batch_size": rows * estimator.config.batch_size_factor(for_inference=True) if rows else _AUTOMATIC,
    }


def _schedule_name(schedule: Any) -> str:
    if isinstance(schedule, list):
        return " x ".join(map(str, schedule))
    return "constant" if schedule is None or isinstance(schedule, numbers.Real) else str(schedule)


def _warmup_steps(schedule: Any, total: int) -> int | str:
    """Only our own schedules say where their warm-up ends."""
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
