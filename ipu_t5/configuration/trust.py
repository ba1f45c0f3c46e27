"""A run's folder may come from anyone, so its saved gin file must never run code that came with it."""

from __future__ import annotations

import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from gin import config_parser

from ipu_t5.checkpoints.mesh.bindings import statements
from ipu_t5.errors import UserError


def refuse_code(text: str, path: Path) -> None:
    """Importing the user's own modules, from outside the folder, is fine: that is how a record finds their Tasks."""
    for statement in statements(text, str(path)):
        if isinstance(statement, config_parser.IncludeStatement):
            raise UserError(f"{path} includes another file, as no run's record does. Remove that line.")
        if not isinstance(statement, config_parser.ImportStatement):
            continue
        if statement.module.partition(".")[0] == "__gin__":  # Dynamic registration can call any function at all.
            raise UserError(f"{path} turns on gin's dynamic registration, which could run anything. Remove that line.")
        if _would_run_from(statement.module, path.parent.resolve()):
            raise UserError(
                f"{path} imports {statement.module}, which is code in the run's own folder, and ipu_t5 runs none "
                f"unasked. If you trust it, pass --module_import {statement.module}."
            )


def _would_run_from(module: str, folder: Path) -> bool:
    """Looks for each package on the way without importing it. One that is imported already runs nothing more."""
    parts = module.split(".")
    search: Any = sys.path
    for count, part in enumerate(parts, start=1):
        if loaded := sys.modules.get(".".join(parts[:count])):
            search = list(getattr(loaded, "__path__", ()))
            continue
        spec = PathFinder.find_spec(part, search)
        if spec and spec.origin and _is_within(Path(spec.origin), folder):
            return True
        # A namespace package's own list would work itself out again from `sys.path`.
        search = [str(Path(place, part)) for place in search]
    return False


def _is_within(file: Path, folder: Path) -> bool:
    """Either it or a link to it. An environment that lives in the folder, as with model_dir=".", is the user's own."""
    is_inside = any(folder == parent.resolve() for parent in [*file.absolute().parents, *file.resolve().parents])
    return is_inside and not (folder in Path(sys.prefix).resolve().parents and Path(sys.prefix) in file.parents)
