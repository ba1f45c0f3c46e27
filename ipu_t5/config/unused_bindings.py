"""Checks for bindings that gin accepts but that would do nothing: it takes any name for a macro or a scope.

Call them once everything is parsed.
"""

from __future__ import annotations

import inspect
from typing import Callable, Iterator, Sequence

import gin
from gin import config_parser

from ipu_t5 import schedules
from ipu_t5.checkpoints.gin_parser import Binding, Macro, Reference, map_leaves, parse_statements, read_text
from ipu_t5.config import gin_internals
from ipu_t5.config.gin_files import MODULE, find_file, is_library_configurable
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.optim.optimizers import OPTIMIZERS, Optimizer

_PARAMETER = "--gin_param"
_PLACEHOLDER = Macro("gin.REQUIRED")


def check_macros_and_scopes_used(files: Sequence[str], parameters: Sequence[str]) -> None:
    """Refuses a macro or a scope that these gin files and --gin_param bindings set, and that nothing refers to."""
    # gin keeps neither where a binding came from nor those that later ones replaced, so these are read as data.
    bindings = [binding for file in files for binding in _file_bindings(file)] + _parameter_bindings(parameters)
    values = list(gin_internals.bound_references())
    for binding in bindings:
        map_leaves(values.append, binding.value)
    macros = {value.name for value in values if isinstance(value, Macro)}
    selectors = [f"/{value.selector}" for value in values if isinstance(value, Reference)]
    for binding in bindings:
        if not binding.argument:
            _check_macro_used(binding, macros)
            continue
        is_scope_used = not binding.scope or any(f"/{binding.scope}/" in selector for selector in selectors)
        if not is_scope_used and is_library_configurable(binding.selector):
            unscoped = f"{binding.selector}.{binding.argument}"
            raise UserError(f"Nothing runs in the scope {binding.scope!r}. Write {unscoped} without it.")


def check_training_settings_used(parameters: Sequence[str], optimizer: Callable[[], Optimizer]) -> None:
    """Refuses a --gin_param binding of an optimizer or a schedule that the model doesn't use."""
    optimizers = {cls.__name__ for cls in OPTIMIZERS.values()}
    referenced = {value.name for value in gin_internals.bound_references() if isinstance(value, Reference)}
    for binding in _parameter_bindings(parameters):
        name = binding.name
        if binding.argument and name in optimizers and name != type(optimizer()).__name__:
            raise UserError(f"{binding.key} is set, but {name} isn't in use. Add Model.optimizer = @{name}().")
        if binding.argument and inspect.isclass(getattr(schedules, name, None)) and name not in referenced:
            raise UserError(
                f"{binding.key} is set, but {name} isn't in use. Add Model.learning_rate_schedule = @{name}()."
            )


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
                raise UserError(
                    f"{key} needs a value. A run's operative config leaves one open where it was a Python object. "
                    "Give it with --gin_param or a flag, or use Python."
                )


def _check_macro_used(macro: Binding, used: set[str]) -> None:
    name = f"{macro.scope}/{macro.selector}" if macro.scope else macro.selector
    if name in used:
        return
    model_arguments = inspect.signature(gin.get_configurable(f"{MODULE}.Model")).parameters
    hint = f" Did you mean Model.{name}?" if name in model_arguments else did_you_mean(name, used)
    if hint or macro.source == _PARAMETER:  # A file may well hold macros for other files' use.
        raise UserError(f"Nothing uses the macro {name}, so setting it would change nothing.{hint}")


def _parameter_bindings(parameters: Sequence[str]) -> list[Binding]:
    return [each for text in parameters for each in parse_statements(text, _PARAMETER) if isinstance(each, Binding)]


def _file_bindings(file: str) -> Iterator[Binding]:
    """The bindings of a gin file and of those that it includes."""
    path = find_file(file)
    parsed = parse_statements(read_text(path), file) if path else []
    imports = [each.module for each in parsed if isinstance(each, config_parser.ImportStatement)]
    is_dynamic = "__gin__.dynamic_registration" in imports  # Its names then have a meaning that only gin knows.
    for statement in parsed:
        if isinstance(statement, config_parser.IncludeStatement):
            yield from _file_bindings(statement.filename)
        elif isinstance(statement, Binding) and not is_dynamic:
            yield statement
