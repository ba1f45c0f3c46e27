"""Makes classes and methods gin-configurable from outside, so that the floors below know nothing of gin."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
from typing import Any, Callable, Iterator, TypeVar, cast

import gin

from ipu_t5 import schedules
from ipu_t5.attributes.cycle import Cycle
from ipu_t5.attributes.infilling import Infilling
from ipu_t5.attributes.judges import Judges
from ipu_t5.config.gin_files import MODULE, gin_errors
from ipu_t5.core.errors import UserError
from ipu_t5.core.processes import under_torchrun
from ipu_t5.core.torch_defaults import torch_defaults
from ipu_t5.data.add_task import add_task, add_unsupervised_task
from ipu_t5.data.attribute_texts import add_attribute_task
from ipu_t5.data.checks.audit import TextPolicy
from ipu_t5.decoding.options import DEFAULT_OPTIONS, Decoding
from ipu_t5.estimators.distributed.estimator import DistributedEstimator
from ipu_t5.estimators.interface import Estimator
from ipu_t5.estimators.ipu.config import IPUConfig
from ipu_t5.estimators.ipu.estimator import IPUEstimator
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.estimators.selection import best_estimator
from ipu_t5.models.architecture import Architecture
from ipu_t5.nn.lora import LoRA
from ipu_t5.optim.optimizers import OPTIMIZERS
from ipu_t5.training.mixtures import add_mixture
from ipu_t5.training.objective import Objective
from ipu_t5.training.validation import Validation

Method = TypeVar("Method", bound=Callable[..., Any])

_SWAP_LOCK = threading.RLock()
# Dataclasses, whose fields are their whole state. A run's record relies on that.
SETTINGS_CLASSES: tuple[type, ...] = (
    *(Objective, TextPolicy, TorchEstimator, DistributedEstimator, IPUEstimator, IPUConfig, *OPTIMIZERS.values()),
    *(Infilling, Cycle, Judges),
    *(schedules.Noam, schedules.TruncatedRsqrt, schedules.LinearWarmup, schedules.LinearDecay),
    schedules.LinearDecayRate,
    LoRA,
    Decoding,
    Validation,
)


def _bindable(function: Callable[..., Any]) -> list[str] | None:
    """`**options` stands for the decoding options. Left to itself, gin would take any misspelled name for one."""
    names = list(inspect.signature(function).parameters)
    if "options" not in names:
        return None
    return [name for name in (*names, *DEFAULT_OPTIONS) if name not in ("self", "options")]


for _class in SETTINGS_CLASSES:
    gin.configurable(module=MODULE, allowlist=_bindable(_class))(_class)
# These take bindings only when gin itself calls them, as in `@add_task()`. A checkpoint's architecture, or another
# Task added from Python, mustn't pick them up.
gin.register(module=MODULE)(Architecture)
gin.register(module=MODULE)(add_task)
gin.register(module=MODULE)(add_mixture)
gin.register(module=MODULE)(add_attribute_task)
gin.register(module=MODULE)(add_unsupervised_task)
gin.register("ipu_config_from_pretrained", module=MODULE)(IPUConfig.from_pretrained)


def configurable_method(method: Method) -> Method:
    """Lets `Model.<method>.<argument>` be bound. A model keeps the bindings that were in force when it was made."""
    name, signature = method.__name__, inspect.signature(method)
    gin.register(name, module=f"{MODULE}.Model", allowlist=_bindable(method))(method)

    @functools.wraps(method)
    def with_bindings(self: Any, *arguments: Any, **keywords: Any) -> Any:
        given = {**signature.bind_partial(self, *arguments, **keywords).arguments, **keywords}
        if given.get("decoding") is not None:  # It stands for all of its fields, so no binding changes one.
            given.update(DEFAULT_OPTIONS)
        with in_force(self._arguments.bindings):
            unresolved = gin.get_bindings(f"{MODULE}.Model.{name}", resolve_references=False)
            # Copying is how gin evaluates macros and references.
            with gin_errors(f"the arguments of {name}"):
                bound = {key: copy.deepcopy(value) for key, value in unresolved.items() if key not in given}
        for key, parameter in signature.parameters.items():
            is_required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
            if bound.get(key) is gin.REQUIRED or (is_required and key not in {**given, **bound}):
                raise UserError(f"{name} needs {key}. Pass it, or bind Model.{name}.{key} in gin.")
        with torch_defaults():
            return method(self, *arguments, **bound, **keywords)

    return cast(Method, with_bindings)


def default_estimator(saved: Estimator | None = None) -> Estimator:
    """The estimator for a model that was given none, and that resumes a run which `saved` this one.

    Binding an IPU's settings asks for an IPU, which must never fall back to another device in silence.
    """
    if isinstance(saved, IPUEstimator):
        return saved
    if gin.get_bindings(IPUEstimator) or gin.get_bindings(IPUConfig):
        return IPUEstimator()
    own = gin.get_bindings(DistributedEstimator)
    if own or under_torchrun():  # Settings for one process keep their meaning.
        return DistributedEstimator.like(saved if isinstance(saved, TorchEstimator) else TorchEstimator(), **own)
    return saved or best_estimator()


def bound_arguments(function: Any) -> set[str]:
    """The arguments of a user's configurable that gin binds, in any scope."""
    own = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    return {
        argument
        for (_, selector), arguments in gin.config._CONFIG.items()
        if inspect.unwrap(gin.config._REGISTRY[selector].wrapped) is own
        for argument in arguments
    }


def current_bindings() -> dict[Any, Any]:
    """A copy of gin's state, with nothing evaluated: `@add_task()` must run only for a method that uses it."""
    return {key: dict(arguments) for key, arguments in gin.config._CONFIG.items()}


@contextlib.contextmanager
def in_force(bindings: dict[Any, Any]) -> Iterator[None]:
    """Puts a copy from `current_bindings` in place of gin's state."""
    with _SWAP_LOCK:
        others, gin.config._CONFIG = gin.config._CONFIG, bindings
        try:
            yield
        finally:
            gin.config._CONFIG = others
