"""Errors for the T5 library's names that the stand-in doesn't have."""

from __future__ import annotations

import difflib
import opcode
import sys
from typing import Any, Callable, Iterable, Mapping


def missing_name_error(name: str, siblings: Iterable[str]) -> str:
    public = [sibling for sibling in siblings if not sibling.startswith("_")]
    nearest = difflib.get_close_matches(name.rpartition(".")[2], public, n=2, cutoff=0)
    return (
        f"ipu_t5's stand-in for the T5 library has no {name}. The nearest that it has: {', '.join(nearest)}. "
        "docs/migrating.md lists them all."
    )


def module_getattr(module_name: str, computed: Mapping[str, Callable[[], Any]] | None = None) -> Callable[[str], Any]:
    """A `__getattr__` for one of the stand-in's modules. The `computed` names get their values when asked for."""

    def missing(name: str) -> Any:
        if computed and name in computed:
            return computed[name]()
        module, caller = sys.modules[module_name], sys._getframe(1)
        offered = [*getattr(module, "__all__", ()), *(computed or ())]
        message = missing_name_error(f"{module_name[module_name.index('.t5') + 1 :]}.{name}", offered)
        # `from module import name` would replace an AttributeError's message with its own.
        is_import = opcode.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
        raise (ImportError if is_import else AttributeError)(message)

    return missing
