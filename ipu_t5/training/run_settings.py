"""A run's settings: the one typed record of them, their two JSON forms, and what follows from changing one.

`to_json` is the form that a checkpoint stores and a resumed run reads back. `to_readable` is the form for people, in
callbacks, the history and reports.
"""

from __future__ import annotations

import dataclasses
import numbers
import os
from dataclasses import dataclass
from typing import Any, Mapping

from ipu_t5.core.checks import check_float, check_int, check_seed, check_type
from ipu_t5.core.lengths import BatchShape, BatchSize, Lengths, feature_lengths, rows_per_step
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import setting
from ipu_t5.data.checks.text_policy import TextPolicy
from ipu_t5.data.group_by_attribute import Grouping, check_grouping
from ipu_t5.data.registry import is_provider
from ipu_t5.estimators.interface import Estimator
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.nn.lora import LoRA
from ipu_t5.optim.optimizers import Adafactor, Optimizer
from ipu_t5.schedules import ScheduleSpec, as_schedule
from ipu_t5.training.objective import Objective, VariableFilter, as_predicate
from ipu_t5.training.validation import Validation

CLASS_KEY = "@"  # In the JSON form of an object: its class's name, "dict", or None for code, which can't be stored.

_STEP_SIZE_CHANGED = (
    "The data goes on from the same place, but a step now holds another number of examples. Steps, the schedule and "
    "the learning rate aren't rescaled to match."
)
_ON_CHANGE = {  # What a run says when it resumes with another value, where that has a consequence.
    "batch_size": _STEP_SIZE_CHANGED,
    "pack": _STEP_SIZE_CHANGED,
    "sequence_length": "The data goes on from the same place.",
    "optimizer": "It goes on from its saved state, with the new settings.",
    "learning_rate_schedule": "The new one is read at the run's step, so a warm-up that lies behind isn't repeated.",
    "objective": "Losses from here on don't compare with earlier ones.",
    "dropout_rate": "Training losses from here on don't compare with earlier ones.",
    "variable_filter": "Parameters that weren't trained before start with fresh optimizer state.",
}


@dataclass(frozen=True)
class RunSettings:
    """The arguments of `Model` that each checkpoint saves, with the defaults of a new run."""

    batch_size: BatchSize = 32
    sequence_length: Mapping[str, int] | None = None
    pack: bool = False
    learning_rate_schedule: ScheduleSpec | None = None
    optimizer: Optimizer = dataclasses.field(default_factory=Adafactor)
    dropout_rate: float | None = None
    variable_filter: VariableFilter = None
    lora: LoRA | None = None
    group_by_attribute: Grouping = False
    estimator: Estimator = dataclasses.field(default_factory=TorchEstimator)
    save_checkpoints_steps: int | None = None
    keep_checkpoint_max: int | None = None
    seed: int = 0
    objective: Objective = dataclasses.field(default_factory=Objective)
    text_policy: TextPolicy = dataclasses.field(default_factory=TextPolicy)
    validation: Validation | None = None

    def __post_init__(self) -> None:
        for name, kind in {"estimator": Estimator, "objective": Objective, "text_policy": TextPolicy}.items():
            check_type(name, getattr(self, name), kind)
        check_type("pack", self.pack, bool)
        if self.save_checkpoints_steps is not None:
            check_int("save_checkpoints_steps", self.save_checkpoints_steps)
        object.__setattr__(self, "seed", check_seed(self.seed))
        object.__setattr__(self, "group_by_attribute", check_grouping(self.group_by_attribute))
        if self.sequence_length is not None:
            object.__setattr__(self, "sequence_length", feature_lengths(self.sequence_length))
        if self.dropout_rate is not None:
            check_float("dropout_rate", self.dropout_rate, below=1)
        if self.keep_checkpoint_max is not None:
            check_int("keep_checkpoint_max", self.keep_checkpoint_max)
        if self.lora is not None:
            check_type("lora", self.lora, LoRA)
        if self.validation is not None:
            check_type("validation", self.validation, Validation)
        as_predicate(self.variable_filter)
        as_schedule(self.rate)
        self.rows(Lengths())

    @property
    def rate(self) -> ScheduleSpec:
        """The learning rate or schedule that was given, or else the optimizer's own."""
        schedule = self.learning_rate_schedule
        return self.optimizer.default_learning_rate if schedule is None else schedule

    def rows(self, automatic: Lengths) -> BatchShape:
        """The shape of a step's batch. The `automatic` lengths serve if there is no `sequence_length`."""
        lengths = dict(self.sequence_length or automatic._asdict())
        size = rows_per_step(self.batch_size, Lengths.of(lengths), self.estimator.data_parallelism)
        return BatchShape(size, lengths, self.pack)

    def as_trained(self, rows: BatchShape, dropout_rate: float) -> RunSettings:
        """The settings for the run to save: what was left to the model or the number of processes is filled in."""
        estimator = self.estimator.for_checkpoint()
        is_in_tokens = isinstance(self.batch_size, (tuple, list)) and self.batch_size[0].startswith("tokens")
        size: BatchSize = ("tokens_per_batch", rows.size * max(rows.lengths)) if is_in_tokens else rows.size
        return dataclasses.replace(self, batch_size=size, dropout_rate=dropout_rate, estimator=estimator)

    def by_name(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def to_json(self) -> dict[str, Any]:
        return {name: to_json(value) for name, value in self.by_name().items()}

    def report_changes(self, saved: Mapping[str, Any]) -> None:
        """Warns of each setting that differs from the `saved` one, and says what follows.

        The stream reports changes in the data, and the estimator another kind of optimizer.
        """
        for name, now in self.to_json().items():
            if name not in _ON_CHANGE or _is_same_setting(saved.get(name, now), now):
                continue
            if name != "optimizer" or saved[name][CLASS_KEY] == now[CLASS_KEY]:
                was = "the default" if saved[name] is None else _stored_to_readable(saved[name])
                value = "the default" if now is None else _stored_to_readable(now)
                log.warning(f"{setting(name)} was {was}, and is now {value}. {_ON_CHANGE[name]}")


def to_json(value: Any) -> Any:
    """A setting as JSON values, from which it can be made again unless it holds code."""
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, (list, tuple)):
        return list(map(to_json, value))
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != CLASS_KEY for key in value):
            return {key: to_json(item) for key, item in value.items()}
        return {CLASS_KEY: "dict", "items": to_json(list(value.items()))}
    if is_provider(value) and getattr(value, "is_named", True):  # Only its name can stand for a Task.
        return value.name
    kind = value if isinstance(value, type) else type(value)
    if dataclasses.is_dataclass(kind) and kind.__module__.startswith("ipu_t5."):
        arguments = arguments_of(kind() if value is kind else value)
        return {CLASS_KEY: kind.__name__, **{name: to_json(item) for name, item in arguments.items()}}
    return {CLASS_KEY: None, "was": to_readable(value)}


def arguments_of(value: Any) -> dict[str, Any]:
    """The arguments that make a settings object again. An `IPUConfig` leaves out those that it derived."""
    if hasattr(value, "as_given"):
        return value.as_given()
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def to_readable(value: Any) -> Any:
    """A setting as JSON values for people to read. An object becomes text, such as "AdamW(eps=1e-08)"."""
    if isinstance(value, Mapping):
        return {str(key): to_readable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(to_readable, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        shown = {
            field.name: to_readable(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr
        }
        return _format_call(type(value).__name__, shown)
    if value is None or isinstance(value, (str, numbers.Real, os.PathLike)):
        return to_json(value)
    return getattr(value, "__name__", type(value).__name__)


def _stored_to_readable(stored: Any) -> Any:
    """As `to_readable`, from what `to_json` stored, since the object itself may be gone."""
    if isinstance(stored, list):
        return list(map(_stored_to_readable, stored))
    if not isinstance(stored, dict) or CLASS_KEY not in stored:
        return stored
    arguments = {name: _stored_to_readable(value) for name, value in stored.items() if name != CLASS_KEY}
    return _format_call(stored[CLASS_KEY], arguments) if stored[CLASS_KEY] else stored["was"]


def _format_call(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def _is_same_setting(saved: Any, now: Any) -> bool:
    """Compares two stored settings. A class may have gained an argument since, and code can't be compared."""
    if isinstance(saved, list) and isinstance(now, list):
        return len(saved) == len(now) and all(map(_is_same_setting, saved, now))
    if isinstance(saved, dict) and isinstance(now, dict) and CLASS_KEY in saved and CLASS_KEY in now:
        is_code = saved[CLASS_KEY] is None and now[CLASS_KEY] is None
        return is_code or all(_is_same_setting(value, now.get(name)) for name, value in saved.items())
    return saved == now
