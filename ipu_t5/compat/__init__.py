"""Runs code that was written for the T5 library. `t5` stands in for its package, and `command` for its command."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Sequence

from ipu_t5.core.errors import UserError

__all__ = ["install"]

_STAND_IN = f"{__name__}.t5"


def install() -> None:
    """Makes `import t5`, and its submodules, find the stand-in, even where the T5 library is installed."""
    loaded = sys.modules.get("t5")
    if loaded is not None and loaded.__name__ != _STAND_IN:
        raise UserError("The T5 library is already imported. Call ipu_t5.compat.install() before `import t5`.")
    if _AliasFinder not in sys.meta_path:
        sys.meta_path.insert(0, _AliasFinder)


def __getattr__(name: str) -> ModuleType:
    if name != "t5":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(_STAND_IN)  # Loads seqio.


class _AliasFinder:
    """The import hook for `t5`. It gives both names one module object, so that nothing is registered twice."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "t5":
            return None
        if path and importlib.util.find_spec(f"{__name__}.{name}") is None:
            from ipu_t5.compat.missing_names import missing_name_message

            siblings = [file.stem for file in Path(path[0]).iterdir()]
            raise ModuleNotFoundError(missing_name_message(name, siblings), name=name)
        return importlib.util.spec_from_loader(name, cls)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"{__name__}.{module.__name__}")
