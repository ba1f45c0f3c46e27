"""What one call to `train` did, as JSON values. Reports and model cards use these, not today's settings."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import math
import numbers
import platform
from typing import TYPE_CHECKING, Any, Mapping

import ipu_t5
from ipu_t5 import schedules
from ipu_t5.estimators import IPUEstimator
from ipu_t5.estimators.interface import Estimator
from ipu_t5.loading import Start
from ipu_t5.reports.hyperparameters import Hyperparameters
from ipu_t5.training.callbacks import TrainingRun
from ipu_t5.training.run_settings import plain

if TYPE_CHECKING:
    from ipu_t5.data.task_set import TaskSet
    from ipu_t5.training.job import TrainingJob

_LIBRARIES = ("torch", "poptorch", "transformers", "seqio", "sentencepiece")
_AUTOMATIC = "automatic"


def describe_call(
    job: TrainingJob, tasks: TaskSet, start: Start, schedule: Any, run: TrainingRun, trainer: Mapping[str, Any]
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
    found = {"ipu_t5": ipu_t5.__version__, "Python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _with_precision(estimator: Any, precision: str | None) -> Estimator:
    is_open = precision and dataclasses.is_dataclass(estimator) and getattr(estimator, "precision", None) == "auto"
    return dataclasses.replace(estimator, precision=precision) if is_open else estimator


def _data(tasks: TaskSet, start: Start) -> dict[str, Any]:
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
    return kind and ("multi-" if estimator.team().size > 1 else "") + kind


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


def _ipu_sizes(job: TrainingJob, estimator: IPUEstimator, start: Start) -> dict[str, Any]:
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
