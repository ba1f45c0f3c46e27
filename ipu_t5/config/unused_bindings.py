"""Finding bindings that gin accepts but that would do nothing, such as those of an optimizer that isn't in use.

Call these once everything is parsed.
"""

from __future__ import annotations

import inspect
from typing import Any, Callable, NamedTuple

import gin

from ipu_t5.checkpoints.gin_parser import Binding, Macro
from ipu_t5.config import gin_internals
from ipu_t5.config.gin_files import MODULE, NO_FILE, is_library_configurable, loose_bindings, names_needed, names_used
from ipu_t5.config.registry import is_settings_class
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.setting_names import our_settings, setting
from ipu_t5.optim.optimizers import OPTIMIZERS

_PLACEHOLDER = Macro("gin.REQUIRED")

# The configurables that act only as the value of one of `Model`'s arguments, by that argument.
CHOICES = {
    "optimizer": [cls.__name__ for cls in OPTIMIZERS.values()],
    "learning_rate_schedule": ["Noam", "TruncatedRsqrt", "LinearWarmup", "LinearDecay", "LinearDecayRate"],
    "objective": ["Objective", "Cycle", "Infilling", "Rewriting"],
    "estimator": ["TorchEstimator", "DistributedEstimator", "IPUEstimator", "IPUConfig"],
}
TASK_MAKERS = ("Dataset", "add_task", "add_mixture", "add_attribute_task", "add_unsupervised_task")
# What also takes part where one of those is chosen. An attribute Task turns a plain objective into `Rewriting`.
_IMPLIED = {"Objective": "Rewriting", "DistributedEstimator": "TorchEstimator", "IPUEstimator": "IPUConfig"}
# Those that take bindings only when gin calls them, each with a key that it is a value for.
_CALLED_BY_GIN = {
    "Architecture": "Model.model_spec",
    "ipu_config_from_pretrained": "IPUEstimator.config",
    **dict.fromkeys(TASK_MAKERS, "Model.train.mixture_or_task_name"),
}


class UnusedBinding(NamedTuple):
    """A binding that has no effect. It is surely a mistake, unless it is in a file, which may serve other runs too."""

    message: str
    is_mistake: bool


def find(model_setting: Callable[[str], Any] | None) -> list[UnusedBinding]:
    """The bindings of `parse_gin` that have no effect.

    Args:
        model_setting: Returns the value that training takes for one of `CHOICES`. With None, for a call that doesn't
            train, whatever could serve training is passed over, since one file may be given to every command.
    """
    used = names_used(gin_internals.bound_references())
    for scope, selector in [*gin_internals.calls_made(), (gin.current_scope_str(), "")]:
        if selector != gin_internals.MACRO_SELECTOR:
            used.update([f"@{selector.rpartition('.')[2]}"], (f"{part}/" for part in scope.split("/")))
    found = []
    for binding in loose_bindings():
        if not binding.argument:
            found.append(_unused_macro(binding, used))
        elif is_library_configurable(binding.selector):  # The user's code may call its own at any time.
            found.append(_unused_scope(binding, used) or _unused_configurable(binding, used, model_setting))
    return [unused for unused in found if unused and (model_setting or unused.is_mistake)]


def check_no_placeholders(method: str) -> None:
    """Refuses a `%gin.REQUIRED` that a call of this method of `Model` could meet."""
    for (scope, selector), arguments in gin_internals.current_bindings().items():
        name = selector[len(f"{MODULE}.") :] if selector.startswith(f"{MODULE}.") else selector
        if name.startswith("Model.") and name != f"Model.{method}":
            continue
        is_macro = selector == gin_internals.MACRO_SELECTOR
        for argument, value in arguments.items():
            if gin_internals.as_data(value) == _PLACEHOLDER:
                key = scope if is_macro else f"{scope}/{name}.{argument}".lstrip("/")
                if is_macro:  # T5X's files mark what each run must set in this way.
                    raise UserError(f"The gin macro {key} needs a value. Give it with --gin_param '{key} = ...'.")
                flag = setting(key) if setting(key) != key else "--gin_param"
                raise UserError(
                    f"{key} needs a value. A run's operative config leaves one open where it was a Python object. "
                    f"Give it with {flag}, or use Python."
                )


def _unused_macro(binding: Binding, used: set[str]) -> UnusedBinding | None:
    (name,) = (each[1:] for each in names_needed(binding))
    macros = {each[1:] for each in used if each.startswith("%")}
    if name in macros:
        return None
    model_arguments = inspect.signature(gin.get_configurable(f"{MODULE}.Model")).parameters
    keys = [f"Model.{name}"] if name in model_arguments else our_settings(name)
    hint = f" Did you mean {keys[0]}?" if keys else did_you_mean(name, macros)
    message = f"Nothing uses the macro {name}{_place(binding)}, so setting it changes nothing.{hint}"
    return UnusedBinding(message, is_mistake=bool(hint) or binding.source == NO_FILE)


def _unused_scope(binding: Binding, used: set[str]) -> UnusedBinding | None:
    if names_needed(binding) - {f"@{binding.name}"} <= used:
        return None
    unscoped = f"{binding.selector}.{binding.argument}{_place(binding)}"
    return UnusedBinding(f"Nothing runs in the scope {binding.scope!r}. Write {unscoped} without it.", is_mistake=True)


def _unused_configurable(
    binding: Binding, used: set[str], model_setting: Callable[[str], Any] | None
) -> UnusedBinding | None:
    if model_setting is None:
        return None
    name = binding.name
    argument = next((argument for argument, names in CHOICES.items() if name in names), None)
    if argument and not _may_use(model_setting(argument), name):
        key = f"Model.{argument}"
    elif name in _CALLED_BY_GIN and f"@{name}" not in used:
        key = _CALLED_BY_GIN[name]
    else:
        return None
    value = {"IPUConfig": "@IPUEstimator()"}.get(name, f"@{name}()")
    if name in ("LinearWarmup", "LinearDecay"):  # They are factors, and alone would make a rate of 1.
        value = f"[0.001, {value}]"
    message = f"{binding.key} is set{_place(binding)}, but {name} isn't in use. Add {key} = {value}."
    return UnusedBinding(message, is_mistake=binding.source == NO_FILE)


def _may_use(value: Any, name: str) -> bool:
    """Whether a setting of `Model` is the class `name`, holds one, or is the user's own code, which may make one."""
    if isinstance(value, (list, tuple)):
        return any(_may_use(item, name) for item in value)
    if value is None or isinstance(value, (int, float)):
        return False
    cls = value if isinstance(value, type) else type(value)
    return not is_settings_class(cls) or name in (cls.__name__, _IMPLIED.get(cls.__name__))


def _place(binding: Binding) -> str:
    return "" if binding.source == NO_FILE else f" in {binding.source}"
