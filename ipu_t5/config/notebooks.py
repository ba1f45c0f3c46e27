"""Lets a notebook's cell run twice. gin and seqio refuse a second definition of a name, which suits only scripts."""

from __future__ import annotations

import functools
import sys
from typing import Any

import gin


def allow_rerunning_cells() -> None:
    """Does nothing outside IPython."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None and _before_cell not in shell.events.callbacks["pre_run_cell"]:
        gin.enter_interactive_mode()
        gin.constant = gin.config.constant = _redefining(gin.config.constant)
        shell.events.register("pre_run_cell", _before_cell)


def _before_cell(*_: Any) -> None:
    gin.config._set_config_is_locked(False)  # `gin.parse_config_files_and_bindings` locks it, against its own rerun.
    for reference in gin.config.iterate_references(gin.config._CONFIG):
        reference.initialize()  # So that `@my_schedule` means its latest definition.
    # A second definition needs a first, so by then seqio is loaded, and we needn't be the ones to load it.
    registry = getattr(sys.modules.get("seqio.dataset_providers"), "DatasetProviderRegistry", None)
    if registry is not None and not hasattr(registry.add_provider, "__wrapped__"):
        registry.add_provider = _replacing(registry.add_provider.__func__)


def _redefining(constant: Any) -> Any:
    """gin's interactive mode covers configurables, but not constants."""

    @functools.wraps(constant)
    def redefine(name: str, value: Any) -> None:
        if name in gin.config._CONSTANTS:
            gin.config._CONSTANTS[name] = value
        else:
            constant(name, value)

    return redefine


def _replacing(add_provider: Any) -> Any:
    @functools.wraps(add_provider)
    def replace(registry: Any, name: str, provider: Any) -> Any:
        earlier = registry._REGISTRY.pop(name, None)
        try:
            return add_provider(registry, name, provider)
        except Exception:
            if earlier is not None:
                registry._REGISTRY[name] = earlier
            raise

    return classmethod(replace)
