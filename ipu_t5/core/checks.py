"""Checks on the arguments that users give. Each returns the value, or raises a `UserError` that names it.

On the command line the error names the flag, by `setting_names.setting`.
"""

from __future__ import annotations

import enum
import functools
import inspect
import math
import numbers
import os
import sys
from pathlib import Path
from typing import Any, Callable, Collection, Iterable, Sequence, TypeVar, Union, cast

from ipu_t5.core.errors import UnknownArgumentError, UserError, did_you_mean
from ipu_t5.core.setting_names import setting, suggest_argument, suggest_trainers_argument

T = TypeVar("T")
Call = TypeVar("Call", bound=Callable[..., Any])
PathLike = Union[str, "os.PathLike[str]"]


class _Unset(enum.Enum):
    UNSET = enum.auto()

    def __repr__(self) -> str:
        return "..."


UNSET: Any = _Unset.UNSET  # The default of an argument that the run supplies. None is a value like any other.


MAX_STEPS = 10**12  # Mesh's gin files say 10**9 for "until stopped".
MAX_SEED = 2**64 - 1
_MAX_LISTED = 30
_MAX_COUNT = 2**63 - 1  # What Python's slices, NumPy and torch can hold.


def check_int(name: str, value: object, minimum: int = 1, maximum: int = _MAX_COUNT) -> int:
    """Checks for a whole number from `minimum` to `maximum`. A bool isn't one, and a NumPy integer is."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        kind = "a positive whole number" if minimum == 1 else f"a whole number, {minimum} or more"
        raise UserError(f"{setting(name)} must be {kind}, not {value!r}.")
    if int(value) > maximum:
        raise UserError(f"{setting(name)} must be at most {maximum:,}, not {int(value):,}.")
    return int(value)


def check_seed(value: object) -> int:
    """Checks for a seed: a whole number that fits in 64 bits."""
    return check_int("seed", value, 0, MAX_SEED)


def check_float(name: str, value: object, minimum: float = 0.0, below: float = math.inf) -> float:
    """Checks for a number from `minimum` up to, but not including, `below`. NaN and infinity fail."""
    number: Any = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if isinstance(number, int) and number > sys.float_info.max:
        number = math.inf
    if not minimum <= number < below:
        kind = "a finite number" if number == below == math.inf else "a number"
        limit = "" if below == math.inf else f" and below {below:g}"
        raise UserError(f"{setting(name)} must be {kind}, at least {minimum:g}{limit}, not {value!r}.")
    return float(number)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """Checks for one of `choices`, and suggests the nearest."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise UserError(f"{setting(name)} must be one of {listed}, not {value!r}.{did_you_mean(str(value), choices)}")
    return value


def check_type(name: str, value: T, kind: type) -> T:
    """Checks for a bool, or for an object of one of the classes that ipu_t5 exports."""
    if not isinstance(value, kind):
        expected = "True or False" if kind is bool else f"an ipu_t5.{kind.__name__} object"
        raise UserError(f"{setting(name)} must be {expected}, not {value!r}.")
    return value


def check_keywords(call: str, keywords: Iterable[str], known: Collection[str], is_trainers: bool = False) -> None:
    """Refuses a keyword that isn't `known`, and suggests ours, for a misspelling or for Transformers' name."""
    for name in keywords:
        if name not in known:
            hint = (suggest_trainers_argument if is_trainers else suggest_argument)(name, known)
            hint = hint or (
                f" It takes {', '.join(known)}." if len(known) <= _MAX_LISTED else " docs/api.md lists them."
            )
            raise UnknownArgumentError(f"{call} has no argument {name!r}.{hint}")


def checks_arguments(options: Collection[str] = (), is_trainers: bool = False) -> Callable[[Call], Call]:
    """A decorator for a public function, method or class, which refuses an unknown keyword, and text for a `bool`.

    `options` names the keywords that its `**options` takes. Without them, it is left to check those itself.
    `is_trainers` marks a call of `ipu_t5.trainer`, whose users have no use for `Model`'s settings.
    """

    def decorate(call: Any) -> Any:
        if inspect.isfunction(call):
            return _checking(call, call.__name__, options, is_trainers)
        call.__init__ = _checking(call.__init__, call.__name__, options, is_trainers)
        return call

    return decorate


def _checking(function: Call, name: str, options: Collection[str], is_trainers: bool) -> Call:
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    named = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    known = [each for each in dict.fromkeys([*named, *options]) if each != "self"]
    takes_any = not options and any(each.kind is each.VAR_KEYWORD for each in parameters)
    booleans = {each.name for each in parameters if each.annotation in ("bool", "bool | None")}

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        check_keywords(name, () if takes_any else keywords, known, is_trainers)
        for key, value in signature.bind_partial(*arguments, **keywords).arguments.items():
            if key in booleans and value not in (True, False, None, UNSET):
                check_type(key, value, bool)
        return function(*arguments, **keywords)

    vars(checked)["__signature__"] = signature  # gin reads it without unwrapping.
    return cast(Call, checked)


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
