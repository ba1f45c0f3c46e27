"""Mesh TensorFlow's learning-rate schedules.

Each is called with the number of steps already made, and the total that the call to `train` will reach. The linear ones
count both from where the run began, and the others, like a user's function, from the start of pretraining.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from dataclasses import dataclass, field
from typing import Any, Callable, Container, Sequence, Union

from ipu_t5.core.checks import check_float, check_type
from ipu_t5.core.errors import UserError

Schedule = Callable[[int, int], float]
ScheduleSpec = Union[float, Callable[..., float], Sequence[Any]]


class _NonNegativeSettings:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            subject = f"{type(self).__name__}'s {name}"
            check_type(subject, value, bool) if name == "global_step" else check_float(subject, value)


class _Linear(_NonNegativeSettings):
    global_step: bool  # Counts the steps of the pretrained model too, as Mesh does.

    def in_run(self, first_step: int) -> Schedule:
        """This schedule, for a run that began at `first_step`."""
        return self if self.global_step else lambda step, total: self(step - first_step, total - first_step)

    def __call__(self, step: int, total_train_steps: int) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class Noam(_NonNegativeSettings):
    """T5's pretraining schedule: flat during the warm-up, then 1/sqrt(step), and a linear fall at the end."""

    warmup_steps: int = 10_000
    linear_decay_fraction: float = 0.1
    multiplier: float = 1.0
    offset: int = 0

    def __call__(self, step: int, total_train_steps: int) -> float:
        step, total = step - self.offset, total_train_steps - self.offset
        rate = self.multiplier / math.sqrt(max(step, self.warmup_steps, 1))
        return rate * _ramp(total - step, self.linear_decay_fraction * total)


@dataclass(frozen=True)
class TruncatedRsqrt(_NonNegativeSettings):
    warmup_steps: int = 10_000

    def __call__(self, step: int, total_train_steps: int) -> float:
        return 1 / math.sqrt(max(step, self.warmup_steps, 1))


@dataclass(frozen=True)
class LinearWarmup(_Linear):
    """A factor that rises from 0 to 1. A length of at most 1 is a fraction of the total."""

    steps_or_fraction: float = 10_000
    global_step: bool = field(default=False, repr=False)

    def __call__(self, step: int, total_train_steps: int) -> float:
        return _ramp(step, _steps(self.steps_or_fraction, total_train_steps))


@dataclass(frozen=True)
class LinearDecay(_Linear):
    """A factor that falls from 1 to 0 at the end. A length of at most 1 is a fraction of the total."""

    steps_or_fraction: float = 0.1
    global_step: bool = field(default=False, repr=False)

    def __call__(self, step: int, total_train_steps: int) -> float:
        return _ramp(total_train_steps - step, _steps(self.steps_or_fraction, total_train_steps))


@dataclass(frozen=True)
class LinearDecayRate(_Linear):
    """A rate that falls from `initial_lr` to 0 at the end, from the run's start or, if that is later, step `offset`."""

    initial_lr: float = 0.1
    offset: int = 0
    global_step: bool = field(default=False, repr=False)

    def in_run(self, first_step: int) -> Schedule:
        return self if self.global_step else dataclasses.replace(self, offset=max(self.offset, first_step))

    def __call__(self, step: int, total_train_steps: int) -> float:
        return self.initial_lr * _ramp(total_train_steps - step, total_train_steps - self.offset)


def as_schedule(
    spec: ScheduleSpec, first_step: int = 0, bound_arguments: Callable[[Any], Container[str]] = lambda _: ()
) -> Schedule:
    """Accepts a number, a function of `step` or `(step, total_train_steps)`, or a list of those to multiply.

    Args:
        spec: The schedule, as the user gave it.
        first_step: The step at which the run began.
        bound_arguments: Names the arguments of a function that already have their values, as from gin.
    """
    if isinstance(spec, (list, tuple)):
        if not spec:
            raise UserError("learning_rate_schedule is an empty list. Give a rate, such as 0.001.")
        factors = [as_schedule(factor, first_step, bound_arguments) for factor in spec]
        return lambda step, total: math.prod(factor(step, total) for factor in factors)
    if not callable(spec):
        rate = check_float("learning_rate_schedule", spec)
        return lambda step, total: rate

    function = spec() if isinstance(spec, type) else spec
    if isinstance(function, _Linear):
        return function.in_run(first_step)
    parameter = _parameter_for_total(function, bound_arguments(function))

    def checked(step: int, total: int) -> float:
        if parameter is None:
            value = function(step)
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            value = function(step, total)
        else:
            value = function(step, **{parameter.name: total})
        return check_float(f"The learning rate for step {step + 1}", float(value))

    return checked


def _parameter_for_total(function: Callable[..., float], bound: Container[str]) -> inspect.Parameter | None:
    """The one named total_train_steps, or else the only one after the step that still needs a value."""
    given = function.keywords if isinstance(function, functools.partial) else ()
    after_the_step = list(inspect.signature(function).parameters.values())[1:]
    free = [each for each in after_the_step if each.name not in bound and each.name not in given]
    named = [each for each in free if each.name == "total_train_steps"]
    required = [each for each in free if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]
    return named[0] if named else required[0] if len(required) == 1 else None


def _steps(steps_or_fraction: float, total: int) -> float:
    return steps_or_fraction * total if steps_or_fraction <= 1 else steps_or_fraction


def _ramp(position: float, length: float) -> float:
    return min(1.0, position / length) if length > 0 else 1.0
