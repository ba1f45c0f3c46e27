"""Keeps TensorFlow and triton from crashing each other. It imports neither.

Each has its own copy of LLVM. The wheels of TensorFlow 2.20 and 2.21 make theirs visible to the whole process, by
mistake (tensorflow/tensorflow#124205). triton 3.7 then calls that one as it loads, and dies of a segmentation fault.
torch loads triton, if it is installed, as soon as anyone builds an optimizer.
"""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

_GLOBAL_SYMBOLS = "tensorflow.python.pywrap_dlopen_global_flags"  # The module that those wheels shouldn't have.


def prevent_llvm_clash() -> None:
    """Has TensorFlow keep its symbols to itself, as its other releases do. If it is too late for that, hides triton."""
    modules: dict[str, Any] = sys.modules  # Importing a name whose entry is None fails, as if it weren't installed.
    if "triton" in modules or importlib.util.find_spec("triton") is None:
        return
    if modules.get(_GLOBAL_SYMBOLS) is None:
        modules[_GLOBAL_SYMBOLS] = None
    elif _triton_would_crash():
        modules["triton"] = None  # torch does without it, and no kernel of ours is triton's.


def _triton_would_crash() -> bool:
    from importlib.metadata import distributions

    from packaging.version import Version

    found = next(iter(distributions(name="triton")), None)
    return found is None or Version(found.version).release >= (3, 7)
