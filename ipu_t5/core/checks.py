"""Checks on the arguments that users give. Each returns the value, or raises a `UserError` that names it."""

from __future__ import annotations

import enum
import math
import numbers
import os
from pathlib import Path
from typing import Any, Sequence, TypeVar, Union

from ipu_t5.core.errors import UserError, did_you_mean

T = TypeVar("T")
PathLike = Union[str, "os.PathLike[str]"]


class _Unset(enum.Enum):
    UNSET = enum.auto()

    def __repr__(self) -> str:
        return "..."


UNSET: Any = _Unset.UNSET  # The default of an argument that the run supplies. None is a value like any other.


def check_int(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """Checks for a whole number from `minimum` to `maximum`. A bool isn't one, and a NumPy integer is."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        kind = "a positive whole number" if minimum == 1 else f"a whole number, {minimum} or more"
        raise UserError(f"{name} must be {kind}, not {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise UserError(f"{name} must be at most {maximum:,}, not {int(value):,}.")
    return int(value)


def check_float(name: str, value: object, minimum: float = 0.0, below: float = math.inf) -> float:
    """Checks for a number from `minimum` up to, but not including, `below`. NaN fails."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not minimum <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise UserError(f"{name} must be a number, at least {minimum:g}{limit}, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """Checks for one of `choices`, and suggests the nearest."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise UserError(f"{name} must be one of {listed}, not {value!r}.{did_you_mean(str(value), choices)}")
    return value


def check_type(name: str, value: T, kind: type) -> T:
    """Checks for a bool, or for an object of one of the classes that ipu_t5 exports."""
    if not isinstance(value, kind):
        expected = "True or False" if kind is bool else f"an ipu_t5.{kind.__name__} object"
        raise UserError(f"{name} must be {expected}, not {value!r}.")
    return value


def local_path(path: object) -> Path:
    """Returns the argument as a `Path`, with `~` expanded. It refuses a URL."""
    if not isinstance(path, (str, os.PathLike)) or path == "":
        raise UserError(f"Expected a path, not {path!r}.")
    if "://" in os.fspath(path):
        raise UserError(f"{path} is a URL, and ipu_t5 works on local paths. Copy or mount it first.")
    return Path(path).expanduser()


def check_writable_folder(path: object) -> Path:
    """Checks that files could be written into `path`, without making it."""
    folder = local_path(path)
    nearest = next(parent for parent in [folder.absolute(), *folder.absolute().parents] if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        problem = "is read-only" if nearest.is_dir() else "is a file"
        raise UserError(f"Can't write into {folder}, because {nearest} {problem}. Choose another place.")
    return folder


def check_writable_file(path: object) -> Path:
    """Checks that a file could be written at `path`, without making it or its folder."""
    check_writable_folder(local_path(path).parent)
    return local_path(path)


def check_not_input(output: Path, *inputs: object) -> None:
    """Checks that writing `output` would replace none of a call's input files."""
    for given in inputs:
        if (
            isinstance(given, (str, os.PathLike))
            and output.is_file()
            and local_path(given).resolve() == output.resolve()
        ):
            raise UserError(f"{output} is an input of this call, and its output would replace it. Use another name.")
