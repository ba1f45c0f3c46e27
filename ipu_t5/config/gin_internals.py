"""Every use of gin's private members, for what it has no public way to do. Its version is bounded for these.

`import ipu_t5` imports this, so it must load nothing heavy.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import os
import threading
from typing import IO, Any, Callable, ContextManager, Dict, Iterable, Iterator, Tuple

import gin
from gin import resource_reader

from ipu_t5.checkpoints.gin_parser import Macro, Reference
from ipu_t5.core.errors import UserError

GinState = Dict[Tuple[str, str], Dict[str, Any]]  # {(scope, full selector): {argument: unevaluated value}}
OpenFile = Callable[[str], ContextManager[IO[str]]]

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


def imported_modules() -> list[str]:
    """The modules that parsed gin has imported, less gin's switches, this package and whichever script is running."""
    modules = {statement.module for statement in gin.config._IMPORTS}
    return sorted(name for name in modules if name not in ("ipu_t5", "__main__") and not name.startswith("__gin__."))


def has_imports() -> bool:
    """Whether any gin that was parsed has imported what may be the user's code."""
    return bool(imported_modules())


def check_no_macro_loop() -> None:
    """Refuses a macro whose value leads back to it, which gin would evaluate until the stack overflows."""
    uses = {
        name: [as_data(reference) for reference in gin.config.iterate_references(arguments)]
        for (name, selector), arguments in gin.config._CONFIG.items()
        if selector == MACRO_SELECTOR
    }

    def follow(path: list[str]) -> None:
        if path[-1] in path[:-1]:
            loop = " -> ".join(f"%{name}" for name in path[path.index(path[-1]) :])
            raise UserError(f"The gin macro %{path[-1]} leads back to itself: {loop}. Give one of these a value.")
        for used in uses.get(path[-1], ()):
            if isinstance(used, Macro):
                follow([*path, used.name])
        uses.pop(path[-1], None)  # No loop passes through it.

    for name in list(uses):
        follow([name])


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


def lasting_selector(target: Any) -> str | None:
    """The shortest selector of a configurable, a reference or a full selector, for a file that is parsed elsewhere.

    None means that importing its module won't register it: it isn't configurable, or only by dynamic registration.
    """
    if isinstance(target, gin.config.ConfigurableReference):
        found = target.configurable
    elif isinstance(target, str):
        found = gin.config._REGISTRY[target]
    else:
        found = next((each for _, each in gin.config._REGISTRY.items() if each.wrapper is target), None)
    if found is None or found.import_source:
        return None
    matching_selectors(f"ipu_t5.{found.name}")  # Registers any namesake of ours that would come later.
    return gin.config.ImportManager([]).minimal_selector(found)


def register_alias(public: Callable[..., Any], full_selector: str) -> None:
    """Lets dynamic registration, which goes by objects and not by names, find a configurable through its wrapper."""
    gin.config._INVERSE_REGISTRY[public] = gin.config._REGISTRY[full_selector]._replace(wrapped=public)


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


def add_first_file_reader(open_file: OpenFile, can_open: Callable[[str], bool]) -> None:
    """As `gin.config.register_file_reader`, but ahead of the readers that gin has."""
    gin.config._FILE_READERS.insert(0, (open_file, can_open))


def remove_disk_readers() -> None:
    """Removes gin's own two readers, of paths and of packages' files, for one that does the work of both."""
    own = (os.path.isfile, resource_reader.system_path_file_exists)
    gin.config._FILE_READERS[:] = [reader for reader in gin.config._FILE_READERS if reader[1] not in own]


def file_readers() -> list[tuple[OpenFile, Callable[[str], bool]]]:
    """Each reader's way to open a file, and its test of whether it can, in the order that gin tries them."""
    return list(gin.config._FILE_READERS)


def on_search_path(name: str) -> list[str]:
    """The places at which gin looks for a file of this name, in order."""
    # As text, since a `Path` would drop one slash of a user's reader's `scheme://`.
    places = (os.path.join(prefix, name) for prefix in gin.config._LOCATION_PREFIXES)  # noqa: PTH118
    return list(dict.fromkeys(places))


def package_file(name: str) -> str | None:
    """The path that gin reads `my_package/configs/run.gin` from, if the name's folder is an importable package."""
    with contextlib.suppress(ImportError, ValueError, TypeError, AttributeError):  # A plain folder gives a TypeError.
        return resource_reader._parse_config_path(name)
    return None


def unlock() -> None:
    """Undoes `gin.finalize`, and keeps the bindings."""
    gin.config._set_config_is_locked(False)


def refresh_references() -> None:
    """Points each bound `@name` at the latest definition of that name."""
    for reference in gin.config.iterate_references(gin.config._CONFIG):
        if matching_selectors(reference.selector) != [reference.configurable.selector]:
            # It was an import's alias under dynamic registration, or has since got a namesake.
            reference._scoped_selector = "/".join([*reference.scopes, reference.configurable.selector])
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
