"""Errors for the T5 library's names that the stand-in doesn't have."""

from __future__ import annotations

import difflib
import sys
from typing import Any, Callable, Iterable, Mapping


def missing_name_message(name: str, siblings: Iterable[str]) -> str:
    """Says that the stand-in lacks the dotted `name`, and which of `siblings` are nearest."""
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
        module = sys.modules[module_name]
        offered = [*getattr(module, "__all__", ()), *(computed or ())]
        t5_module_name = module_name[module_name.index(".t5") + 1 :]
        raise AttributeError(missing_name_message(f"{t5_module_name}.{name}", offered))

    return missing
