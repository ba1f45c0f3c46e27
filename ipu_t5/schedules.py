"""Learning-rate schedules, as in Mesh TensorFlow.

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

from ipu_t5.core.checks import check_float, check_type, checks_arguments
from ipu_t5.core.errors import UserError

Schedule = Callable[[int, int], float]
ScheduleSpec = Union[float, Callable[..., float], Sequence[Any]]


class _NonNegativeSettings:
    """A base that checks a schedule's fields."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            subject = f"{type(self).__name__}'s {name}"
            if name == "global_step":
                check_type(subject, value, bool)
            else:
                check_float(subject, value)


class _LinearSchedule(_NonNegativeSettings):
    """A schedule that counts its steps from where the run began, unless `global_step` is set."""

    global_step: bool  # Counts the steps of the pretrained model too, as Mesh does.

    def in_run(self, first_step: int) -> Schedule:
        """This schedule, for a run that began at `first_step`."""
        return self if self.global_step else lambda step, total: self(step - first_step, total - first_step)

    def __call__(self, step: int, total_train_steps: int) -> float:
        raise NotImplementedError


@checks_arguments()
@dataclass(frozen=True)
class Noam(_NonNegativeSettings):
    """T5's pretraining schedule: flat during the warm-up, then 1/sqrt(step), and a linear fall at the end.

    Args:
        warmup_steps: Until this step, the rate stays at `multiplier` / sqrt(`warmup_steps`).
        linear_decay_fraction: The share of the steps, at the end, over which the rate falls to 0. With 0, it doesn't.
        multiplier: Scales the rate.
        offset: The step that counts as the first. It is taken off the step and the total.
    """

    warmup_steps: int = 10_000
    linear_decay_fraction: float = 0.1
    multiplier: float = 1.0
    offset: int = 0

    def __call__(self, step: int, total_train_steps: int) -> float:
        step, total = step - self.offset, total_train_steps - self.offset
        rate = self.multiplier / math.sqrt(max(step, self.warmup_steps, 1))
        return rate * _ramp(total - step, self.linear_decay_fraction * total)


@checks_arguments()
@dataclass(frozen=True)
class TruncatedRsqrt(_NonNegativeSettings):
    """A rate of 1/sqrt(step), flat during the warm-up, with no fall at the end.

    Args:
        warmup_steps: Until this step, the rate stays at 1 / sqrt(`warmup_steps`).
    """

    warmup_steps: int = 10_000

    def __call__(self, step: int, total_train_steps: int) -> float:
        return 1 / math.sqrt(max(step, self.warmup_steps, 1))


@checks_arguments()
@dataclass(frozen=True)
class LinearWarmup(_LinearSchedule):
    """A factor that rises from 0 to 1 at the start. Put it in a list with a rate, as in `[0.001, LinearWarmup(100)]`.

    Args:
        steps_or_fraction: The length of the rise, in steps. At most 1, it is a fraction of the total.
        global_step: Count the steps of the pretrained model too, as Mesh TensorFlow does.
    """

    steps_or_fraction: float = 10_000
    global_step: bool = field(default=False, repr=False)

    def __call__(self, step: int, total_train_steps: int) -> float:
        return _ramp(step, _steps(self.steps_or_fraction, total_train_steps))


@checks_arguments()
@dataclass(frozen=True)
class LinearDecay(_LinearSchedule):
    """A factor that falls from 1 to 0 at the end. Put it in a list with a rate, as in `[0.001, LinearDecay(0.1)]`.

    Args:
        steps_or_fraction: The length of the fall, in steps. At most 1, it is a fraction of the total.
        global_step: Count the steps of the pretrained model too, as Mesh TensorFlow does.
    """

    steps_or_fraction: float = 0.1
    global_step: bool = field(default=False, repr=False)

    def __call__(self, step: int, total_train_steps: int) -> float:
        return _ramp(total_train_steps - step, _steps(self.steps_or_fraction, total_train_steps))


@checks_arguments()
@dataclass(frozen=True)
class LinearDecayRate(_LinearSchedule):
    """A rate that falls linearly from `initial_lr` to 0 at the end.

    Args:
        initial_lr: The rate before the fall.
        offset: The step at which the fall begins, if that is later than the run's start.
        global_step: Count the steps of the pretrained model too, as Mesh TensorFlow does.
    """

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
    """Turns a user's `learning_rate_schedule` into a function of the step and the total.

    Args:
        spec: A number, a function of `step` or `(step, total_train_steps)`, or a list of those to multiply.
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
    if isinstance(function, _LinearSchedule):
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


def depends_on_total(spec: ScheduleSpec, bound_arguments: Callable[[Any], Container[str]]) -> bool:
    """Whether a schedule's rates may change with the total number of steps. The arguments are `as_schedule`'s."""
    if isinstance(spec, (list, tuple)):
        return any(depends_on_total(factor, bound_arguments) for factor in spec)
    function: Any = spec() if isinstance(spec, type) else spec
    if isinstance(function, Noam):
        return function.linear_decay_fraction > 0
    if isinstance(function, LinearWarmup):
        return function.steps_or_fraction <= 1
    if not callable(function) or isinstance(function, TruncatedRsqrt):
        return False
    return _parameter_for_total(function, bound_arguments(function)) is not None


def _parameter_for_total(function: Callable[..., float], bound: Container[str]) -> inspect.Parameter | None:
    """The parameter that takes the total: total_train_steps, or else the only other one that still needs a value."""
    given = function.keywords if isinstance(function, functools.partial) else ()
    after_the_step = list(inspect.signature(function).parameters.values())[1:]
    free = [each for each in after_the_step if each.name not in bound and each.name not in given]
    named = [each for each in free if each.name == "total_train_steps"]
    required = [each for each in free if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]
    if named:
        return named[0]
    return required[0] if len(required) == 1 else None


def _steps(steps_or_fraction: float, total: int) -> float:
    return steps_or_fraction * total if steps_or_fraction <= 1 else steps_or_fraction


def _ramp(position: float, length: float) -> float:
    return min(1.0, position / length) if length > 0 else 1.0
