"""What gin can configure. Classes are registered from outside, so that the floors below know nothing of gin.

The IPU, distributed and attribute classes are imported and registered only when something names them. One that isn't
registered yet has no bindings, so it makes no difference to an object whether that has happened.
"""

from __future__ import annotations

import functools
import inspect
import threading
from typing import Any, Callable, TypeVar, cast

import gin

from ipu_t5 import schedules
from ipu_t5.config import gin_internals
from ipu_t5.config.gin_files import MODULE, gin_errors
from ipu_t5.config.stages import EarlierStages
from ipu_t5.core.checks import UNSET, check_keywords, checks_arguments
from ipu_t5.core.errors import UserError
from ipu_t5.core.processes import under_torchrun
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.core.torch_defaults import torch_defaults
from ipu_t5.data.add_task import add_attribute_task, add_task, add_unsupervised_task
from ipu_t5.data.checks.text_policy import TextPolicy
from ipu_t5.data.dataset import Dataset
from ipu_t5.decoding.options import DEFAULT_OPTIONS, Decoding
from ipu_t5.estimators.interface import Estimator
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.estimators.selection import best_estimator
from ipu_t5.models.architecture import Architecture
from ipu_t5.nn.lora import LoRA
from ipu_t5.optim.optimizers import OPTIMIZERS
from ipu_t5.training.add_mixture import add_mixture
from ipu_t5.training.objective import Objective
from ipu_t5.training.validation import Validation

Class = TypeVar("Class", bound=type)
Method = TypeVar("Method", bound=Callable[..., Any])

TOTALS = ("steps", "epochs")  # The two ways to say how long `train` trains.
_REGISTERING = threading.Lock()


def configurable_class(cls: Class) -> Class:
    """Makes every call of a class take gin's bindings, and check its arguments. Doing it twice changes nothing."""
    with _REGISTERING, gin.unlock_config():  # The user may have called `gin.finalize` before the class was needed.
        if not gin_internals.is_registered(f"{MODULE}.{cls.__name__}"):
            checks_arguments(_decoding_options(cls))(cls)
            gin.configurable(module=MODULE, allowlist=_bindable_arguments(cls))(cls)
            _wrap_gins_constructor(cls)
    return cls


def _wrap_gins_constructor(cls: Any) -> None:
    """Keeps gin's bindings from the fields of a `decoding` that is passed in Python, and its words from our errors."""
    with_bindings = cls.__init__
    parameters = inspect.signature(with_bindings).parameters

    @functools.wraps(with_bindings)
    def __init__(*arguments: Any, **keywords: Any) -> None:
        given = {**dict(zip(parameters, arguments)), **keywords}
        has_decoding = "decoding" in parameters and given.get("decoding") is not None
        masked = DEFAULT_OPTIONS.keys() - given.keys() if has_decoding else ()
        gin_internals.check_no_macro_loop()  # Plain gin may have parsed one.
        with gin_internals.original_errors(UserError):
            with_bindings(*arguments, **keywords, **dict.fromkeys(masked, UNSET))

    cls.__init__ = __init__


def configurable_method(method: Method) -> Method:
    """Lets `Model.<method>.<argument>` be bound. A model keeps the bindings that were in force when it was made."""
    name = method.__name__
    signature = inspect.signature(method)
    _register_reference(method, name, f"{MODULE}.Model", _bindable_arguments(method))
    checked = checks_arguments(_decoding_options(method))(method)

    @functools.wraps(method)
    def with_bindings(self: Any, *arguments: Any, **keywords: Any) -> Any:
        check_keywords(name, keywords, _argument_names(method))
        given = {**signature.bind_partial(self, *arguments, **keywords).arguments, **keywords}
        if given.get("decoding") is not None:  # It stands for all of its fields, so no binding changes one.
            given.update(DEFAULT_OPTIONS)
        if any(given.get(total) is not None for total in TOTALS):  # So does either of these for the other.
            given.update(dict.fromkeys(TOTALS))
        with gin_internals.using_bindings(self._arguments.bindings), gin_errors(f"the arguments of {name}"):
            unevaluated = bindings_of(f"Model.{name}")
            bound = {key: gin_internals.evaluate(value) for key, value in unevaluated.items() if key not in given}
        for key, parameter in signature.parameters.items():
            is_required = parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
            if bound.get(key) is gin.REQUIRED or (is_required and key not in {**given, **bound}):
                remedy = advice(python=f" Pass it, or bind Model.{name}.{key} in gin.", command_line="")
                raise UserError(f"{name} needs {setting(key)}.{remedy}")
        self._arguments.check_bindings(name)
        with torch_defaults():
            return checked(self, *arguments, **bound, **keywords)

    gin_internals.register_alias(with_bindings, f"{MODULE}.Model.{name}")
    return cast(Method, with_bindings)


def bindings_of(name: str) -> dict[str, Any]:
    """What gin binds of one of our configurables, such as "Model.train", with nothing evaluated or imported."""
    selector = f"{MODULE}.{name}"
    return gin.get_bindings(selector, resolve_references=False) if gin_internals.is_registered(selector) else {}


def settings_class(name: str) -> type | None:
    """The settings class of this name, if there is one, imported and registered.

    Each is a dataclass whose fields are its whole state. A run's saved settings and operative config rely on that.
    """
    register(name)
    return _settings_classes.get(name)


def is_settings_class(cls: Any) -> bool:
    return isinstance(cls, type) and settings_class(cls.__name__) is cls


def is_settings_class_name(name: str) -> bool:
    """Whether `settings_class` would find one. It imports nothing."""
    return name in _settings_classes or (name in _ON_DEMAND and name != _IPU_CONFIG_READER)


def register(name: str) -> None:
    """Imports and registers a configurable that is left until it is needed. Any other name changes nothing."""
    if name in _ON_DEMAND and name not in _settings_classes:
        _ON_DEMAND[name]()


def default_estimator(saved: Estimator | None = None) -> Estimator:
    """The estimator for a model that was given none, and that resumes a run which `saved` this one.

    Binding an IPU's settings asks for an IPU, which must never fall back to another device in silence.
    """
    if saved is not None and type(saved) is _settings_classes.get("IPUEstimator"):
        return saved
    if bindings_of("IPUEstimator") or bindings_of("IPUConfig"):
        from ipu_t5.estimators.ipu.estimator import IPUEstimator

        return IPUEstimator()
    distributed = gin_internals.evaluate(bindings_of("DistributedEstimator"))
    if distributed or under_torchrun():
        from ipu_t5.estimators.distributed.estimator import DistributedEstimator

        one_process = saved if isinstance(saved, TorchEstimator) else TorchEstimator()
        return DistributedEstimator.like(one_process, **distributed)  # Settings for one process keep their meaning.
    return saved or best_estimator()


def _bindable_arguments(function: Callable[..., Any]) -> list[str] | None:
    """gin's allowlist, in which the decoding options stand for `**options`. Without one, a misspelt name would pass."""
    return _argument_names(function) if _decoding_options(function) else None


def _argument_names(function: Callable[..., Any]) -> list[str]:
    names = dict.fromkeys([*inspect.signature(function).parameters, *_decoding_options(function)])
    return [name for name in names if name not in ("self", "options")]


def _decoding_options(function: Callable[..., Any]) -> list[str]:
    """The keywords that a method's or a settings class's `**options` stands for, if it has that."""
    return list(DEFAULT_OPTIONS) if "options" in inspect.signature(function).parameters else []


def _register_reference(
    function: Callable[..., Any], name: str, module: str = MODULE, allowlist: list[str] | None = None
) -> None:
    """Makes `function` take bindings only when gin itself calls it, as in `@add_task()`."""
    with _REGISTERING, gin.unlock_config():
        if not gin_internals.is_registered(f"{module}.{name}"):
            gin.register(name, module=module, allowlist=allowlist)(function)


def _register_settings(*classes: type) -> None:
    for cls in classes:
        _settings_classes[cls.__name__] = configurable_class(cls)


def _register_ipu() -> None:
    from ipu_t5.estimators.ipu.config import IPUConfig
    from ipu_t5.estimators.ipu.estimator import IPUEstimator

    _register_settings(IPUConfig, IPUEstimator)
    _register_reference(IPUConfig.from_pretrained, _IPU_CONFIG_READER)


def _register_distributed() -> None:
    from ipu_t5.estimators.distributed.estimator import DistributedEstimator

    _register_settings(DistributedEstimator)


def _register_attributes() -> None:
    from ipu_t5.attributes.cycle import Cycle
    from ipu_t5.attributes.infilling import Infilling
    from ipu_t5.attributes.judges import Judges
    from ipu_t5.attributes.rewriting import Rewriting

    _register_settings(Cycle, Infilling, Judges, Rewriting)


_IPU_CONFIG_READER = "ipu_config_from_pretrained"
_ON_DEMAND = {
    "IPUConfig": _register_ipu,
    "IPUEstimator": _register_ipu,
    _IPU_CONFIG_READER: _register_ipu,
    "DistributedEstimator": _register_distributed,
    "Cycle": _register_attributes,
    "Infilling": _register_attributes,
    "Judges": _register_attributes,
    "Rewriting": _register_attributes,
}
_settings_classes: dict[str, type] = {}  # Those that are registered so far, by name.

_register_settings(Decoding, LoRA, Objective, TextPolicy, TorchEstimator, Validation, *OPTIMIZERS.values())
_register_settings(
    schedules.Noam, schedules.TruncatedRsqrt, schedules.LinearWarmup, schedules.LinearDecay, schedules.LinearDecayRate
)
# A checkpoint's architecture, or another Task added from Python, mustn't pick up the bindings of these.
_register_reference(checks_arguments()(Architecture), "Architecture")
_register_reference(EarlierStages, "EarlierStages")
_register_reference(Dataset, "Dataset")
for _function in (add_task, add_mixture, add_attribute_task):
    _register_reference(vars(_function)["without_loading_seqio"], _function.__name__)
    gin_internals.register_alias(_function, f"{MODULE}.{_function.__name__}")
_register_reference(add_unsupervised_task, "add_unsupervised_task")
