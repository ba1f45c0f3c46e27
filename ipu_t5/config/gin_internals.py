"""Every use of gin's private members, for what it has no public way to do. Its version is bounded for these.

`import ipu_t5` imports this, so it must load nothing heavy.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
from typing import IO, Any, Callable, Dict, Iterable, Iterator, Tuple

import gin

from ipu_t5.checkpoints.gin_parser import Macro, Reference

GinState = Dict[Tuple[str, str], Dict[str, Any]]  # {(scope, full selector): {argument: unevaluated value}}

MACRO_SELECTOR = "gin.macro"  # gin keeps `NAME = 1` as `NAME/gin.macro.value = 1`.

_SWAP_LOCK = threading.RLock()


def current_bindings() -> GinState:
    """A copy of gin's bindings, with nothing evaluated: `@add_task()` must run only for a method that uses it."""
    return {key: dict(arguments) for key, arguments in gin.config._CONFIG.items()}


@contextlib.contextmanager
def using_bindings(bindings: GinState) -> Iterator[None]:
    """Puts `bindings` in place of gin's own for a while. Other threads that want to do so wait."""
    with _SWAP_LOCK:
        others = gin.config._CONFIG
        gin.config._CONFIG = bindings
        try:
            yield
        finally:
            gin.config._CONFIG = others


def add_bindings(bindings: GinState) -> None:
    """Binds these over gin's own."""
    for key, arguments in bindings.items():
        gin.config._CONFIG.setdefault(key, {}).update(arguments)


def replace_bindings(bindings: GinState) -> None:
    """Binds these and no others. Unlike `gin.clear_config`, it keeps the imports and the lock."""
    gin.config._CONFIG.clear()
    add_bindings(bindings)


def unbind(selector: str, arguments: Iterable[str]) -> None:
    """Removes the unscoped bindings of these arguments of a full selector, where there are any."""
    bound = gin.config._CONFIG.get(("", selector), {})
    for argument in arguments:
        bound.pop(argument, None)


def bound_arguments(function: Callable[..., Any]) -> set[str]:
    """The arguments of a user's configurable that gin binds, in any scope."""
    unwrapped = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    return {
        argument
        for (_, selector), arguments in gin.config._CONFIG.items()
        if inspect.unwrap(gin.config._REGISTRY[selector].wrapped) is unwrapped
        for argument in arguments
    }


def has_imports() -> bool:
    """Whether any gin that was parsed had an import statement."""
    return bool(gin.config._IMPORTS)


def calls_made() -> list[tuple[str, str]]:
    """The scope and the full selector of each configurable that has been called since gin was last cleared."""
    with gin.config._OPERATIVE_CONFIG_LOCK:
        return list(gin.config._OPERATIVE_CONFIG)


def evaluate(value: Any) -> Any:
    """A bound value, with its macros filled in and its `@name()` references called."""
    return copy.deepcopy(value)  # Copying is how gin evaluates.


def as_data(value: Any) -> Any:
    """One of gin's live references as a `Macro` or a `Reference`. Any other value comes back as it is."""
    if not isinstance(value, gin.config.ConfigurableReference):
        return value
    if repr(value).startswith("%"):
        return Macro("/".join(value.scopes))
    return Reference(value.scoped_selector, value.evaluate)


def bound_references() -> list[Macro | Reference]:
    """The macros and configurables that gin's bindings refer to."""
    return [as_data(reference) for reference in gin.config.iterate_references(gin.config._CONFIG)]


def original_error(error: BaseException) -> BaseException:
    """An error as it was raised. gin wraps one in a subclass of the same name, whose message says which call failed."""
    while (inner := error.__context__) is not None:
        if type(error).__base__ is not type(inner) or type(error).__name__ != type(inner).__name__:
            break
        error = inner
    return error


@contextlib.contextmanager
def original_errors(kind: type[BaseException]) -> Iterator[None]:
    """Lets errors of this `kind` leave a configurable as they were raised."""
    try:
        yield
    except kind as error:
        original = original_error(error)
        raise original from original.__cause__


def is_registered(full_selector: str) -> bool:
    """Whether gin has this configurable already. Asking registers nothing."""
    return full_selector in gin.config._REGISTRY


def matching_selectors(selector: str) -> list[str]:
    """The full selectors of the configurables that `selector` could mean."""
    return gin.config._REGISTRY.matching_selectors(selector)


def configurable_names() -> set[str]:
    """The last part of each configurable's selector."""
    return {selector.rpartition(".")[2] for selector, _ in gin.config._REGISTRY.items()}


def on_unknown_selector(register: Callable[[str], None]) -> None:
    """Makes gin call `register` with the last part of a selector that it doesn't know, and then look again."""
    registry = gin.config._REGISTRY
    find = registry.matching_selectors

    def find_or_register(selector: str) -> list[str]:
        if not find(selector):
            register(selector.rpartition(".")[2])
        return find(selector)

    registry.matching_selectors = find_or_register


def add_first_file_reader(open_file: Callable[[str], IO[str]], can_open: Callable[[str], bool]) -> None:
    """As `gin.config.register_file_reader`, but ahead of the readers that gin has."""
    gin.config._FILE_READERS.insert(0, (open_file, can_open))


def unlock() -> None:
    """Undoes `gin.finalize`, and keeps the bindings."""
    gin.config._set_config_is_locked(False)


def refresh_references() -> None:
    """Points each bound `@name` at the latest definition of that name."""
    for reference in gin.config.iterate_references(gin.config._CONFIG):
        reference.initialize()


def allow_redefining_constants() -> None:
    """Lets `gin.constant` replace a value. gin's interactive mode covers configurables, but not constants."""
    define = gin.config.constant

    @functools.wraps(define)
    def redefine(name: str, value: Any) -> None:
        if name in gin.config._CONSTANTS:
            gin.config._CONSTANTS[name] = value
        else:
            define(name, value)

    gin.constant = gin.config.constant = redefine
