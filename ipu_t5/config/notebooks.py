"""Lets a notebook's cell run twice. gin and seqio refuse a second definition of a name, which suits only scripts."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Callable

import gin

from ipu_t5.config import gin_internals

if TYPE_CHECKING:
    from seqio.dataset_providers import DatasetProviderBase, DatasetProviderRegistry


def allow_rerunning_cells() -> None:
    """Lets a second definition replace the first, in IPython. Anywhere else it does nothing."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and _before_cell not in shell.events.callbacks["pre_run_cell"]:
        gin.enter_interactive_mode()
        gin_internals.allow_redefining_constants()
        shell.events.register("pre_run_cell", _before_cell)


def _before_cell(*_: object) -> None:
    gin_internals.unlock()  # `gin.parse_config_files_and_bindings` locks gin, against its own rerun.
    gin_internals.refresh_references()
    # A second definition needs a first, so by then seqio is loaded, and we needn't be the ones to load it.
    registry = getattr(sys.modules.get("seqio.dataset_providers"), "DatasetProviderRegistry", None)
    if registry is not None and not hasattr(registry.add_provider, "__wrapped__"):
        registry.add_provider = _replacing(registry.add_provider.__func__)


def _replacing(add_provider: Callable[..., None]) -> classmethod:
    """seqio's `add_provider`, made to replace a Task or Mixture of the same name, unless the new one is refused."""

    @functools.wraps(add_provider)
    def replace(registry: type[DatasetProviderRegistry], name: str, provider: DatasetProviderBase) -> None:
        earlier = registry.get(name) if name in registry.names() else None
        registry.remove(name)
        try:
            add_provider(registry, name, provider)
        except Exception:
            if earlier is not None:
                add_provider(registry, name, earlier)
            raise

    return classmethod(replace)
