"""Tasks and Mixtures by name.

The names live in seqio's registries, where users' own code looks for them. But importing seqio takes seconds, and it
may not be installed. So ours wait here until something else has loaded it.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any, Callable, TypeVar, cast

from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.setting_names import advice
from ipu_t5.data.dataset import TableProvider
from ipu_t5.data.mixture import Mixture
from ipu_t5.data.protocol import MixtureProvider, Provider, TaskProvider

Function = TypeVar("Function", bound=Callable[..., Any])

_waiting: dict[str, TableProvider | Mixture] = {}


def load_seqio() -> ImportError | None:
    """Imports seqio, and registers with it whatever is waiting. If it isn't installed, returns the error."""
    try:
        importlib.import_module("ipu_t5.core.tensorflow")
    except ImportError as error:
        return error
    from ipu_t5.data.seqio import providers

    while _waiting:
        provider = _waiting.pop(next(iter(_waiting)))
        if not providers.is_registered(provider.name):  # Any that seqio has is the later one.
            providers.register(provider)
    return None


def register(provider: TableProvider | Mixture) -> Any:
    """Registers it in place of any Task or Mixture of its name. Returns seqio's form of it, if seqio is loaded."""
    if not _uses_seqio():
        _waiting.pop(provider.name, None)
        _waiting[provider.name] = provider
        return provider
    from ipu_t5.data.seqio import providers

    return providers.register(provider)


def registers(define: Function) -> Function:
    """Makes a function register the provider that it defines, and return seqio's form of it if seqio is installed.

    The result's `without_loading_seqio` is for gin and the command line, which only pass it on to a `Model`.
    """

    @functools.wraps(define)
    def without_loading_seqio(*arguments: Any, **keywords: Any) -> Any:
        return register(define(*arguments, **keywords))

    @functools.wraps(define)
    def with_seqio(*arguments: Any, **keywords: Any) -> Any:
        provider = define(*arguments, **keywords)
        load_seqio()
        return register(provider)

    vars(with_seqio)["without_loading_seqio"] = without_loading_seqio
    return cast(Function, with_seqio)


def names() -> list[str]:
    """The names of all registered Tasks and Mixtures."""
    if not _uses_seqio():
        return sorted(_waiting)
    from ipu_t5.data.seqio import providers

    return providers.registered_names()


def is_registered(name: str) -> bool:
    if not _uses_seqio():
        return name in _waiting
    from ipu_t5.data.seqio import providers

    return providers.is_registered(name)


def is_provider(value: object) -> bool:
    """Whether it is a Task or a Mixture: ours, or seqio's."""
    return isinstance(value, (TaskProvider, MixtureProvider)) or hasattr(type(value), "output_features")


def find(mixture_or_task: Any) -> Provider:
    """The provider for a registered name, a `Dataset`, or a seqio Task or Mixture."""
    if isinstance(mixture_or_task, (TaskProvider, MixtureProvider)):
        return mixture_or_task
    if not is_provider(mixture_or_task) and not (isinstance(mixture_or_task, str) and is_registered(mixture_or_task)):
        hint = did_you_mean(str(mixture_or_task), names())
        if absence := load_seqio():
            hint += f" If it is a built-in one: {absence}"
        how = advice(
            python="with ipu_t5.add_task or by importing its module",
            command_line="with --module_import, or give --train_file",
        )
        raise UserError(
            f"No Task or Mixture is named {mixture_or_task!r:.80}.{hint or ' `ipu-t5 tasks` lists the built-in ones.'} "
            f"Register your own first, {how}."
        )
    if not _uses_seqio():
        return _waiting[mixture_or_task]
    from ipu_t5.data.seqio import providers

    return providers.find(mixture_or_task)


def latest(provider: Provider) -> Provider:
    """The Task that now has this one's name. A Mixture keeps its members, even after `add_task` has replaced one."""
    if isinstance(provider, TableProvider) and provider.is_named and is_registered(provider.name):
        found = find(provider.name)
        return found if isinstance(found, TaskProvider) else provider
    return provider


def _uses_seqio() -> bool:
    return sys.modules.get("seqio") is not None and load_seqio() is None
