"""A home for code that was written for the T5 library. `t5` stands in for its package."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ipu_t5.core.errors import UserError

__all__ = ["install"]

_STAND_IN = f"{__name__}.t5"


def install() -> None:
    """Makes `import t5`, and its submodules, find the stand-in, even where the T5 library is installed."""
    loaded = sys.modules.get("t5")
    if loaded is not None and loaded.__name__ != _STAND_IN:
        raise UserError("The T5 library is already imported. Call ipu_t5.compat.install() before `import t5`.")
    if _Aliases not in sys.meta_path:
        sys.meta_path.insert(0, _Aliases)


def __getattr__(name: str) -> ModuleType:
    if name != "t5":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(_STAND_IN)  # Loads seqio.


class _Aliases:
    """Gives both names one module object, so that nothing is registered twice."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] != "t5":
            return None
        if name != "t5" and importlib.util.find_spec(f"{__name__}.{name}") is None:
            from ipu_t5.compat.missing_names import missing_name_error

            siblings = [file.stem for file in Path(path[0]).iterdir()]
            raise ModuleNotFoundError(missing_name_error(name, siblings), name=name)
        return importlib.util.spec_from_loader(name, cls)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: Any) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"{__name__}.{module.__name__}")
