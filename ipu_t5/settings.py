"""Checks on settings, and the forms in which users give them."""

from __future__ import annotations

import enum
import math
import numbers
import os
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence, Tuple, TypeVar, Union

from ipu_t5.errors import UserError, did_you_mean

T = TypeVar("T")
PathLike = Union[str, "os.PathLike[str]"]
SequenceLength = Union[int, Mapping[str, int], None]
BatchSize = Union[int, Tuple[str, int]]

DEFAULT_LENGTH = 512
MAX_LENGTH = 4096  # The most tokens in a text, unless the user gives a sequence_length. Attention's cost is quadratic.
_BATCH_UNITS = ("sequences_per_batch", "tokens_per_batch", "sequences_per_replica", "tokens_per_replica")


class _Unset(enum.Enum):
    UNSET = enum.auto()

    def __repr__(self) -> str:
        return "..."


UNSET: Any = _Unset.UNSET  # The default of an argument that the run supplies. None is a value like any other.


class Lengths(NamedTuple):
    """The most tokens, EOS included, that a row holds on each side."""

    inputs: int = DEFAULT_LENGTH
    targets: int = DEFAULT_LENGTH

    @classmethod
    def of(cls, feature_lengths: Mapping[str, int]) -> Lengths:
        return cls(feature_lengths["inputs"], feature_lengths["targets"])

    def holding(self, longest: Lengths, subject: str) -> Lengths:
        """Each is doubled until it holds the `longest` text of its side, so that fixed shapes seldom change."""
        grown = []
        for side, length, needed in zip(self._fields, self, longest):
            if needed > max(length, MAX_LENGTH):
                raise UserError(
                    f"In {subject}, one of the {side} has over {MAX_LENGTH:,} tokens, which is the limit when there is "
                    "no sequence_length. Give a sequence_length: a larger one to keep it whole, or any other to cut it."
                )
            while length < needed:
                length *= 2
            grown.append(length)
        return Lengths(*grown)


class Rows(NamedTuple):
    """The shape of a step's batch."""

    size: int
    feature_lengths: Mapping[str, int]
    pack: bool

    @property
    def lengths(self) -> Lengths:
        return Lengths.of(self.feature_lengths)


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        kind = "a positive whole number" if minimum == 1 else f"a whole number, {minimum} or more"
        raise UserError(f"{name} must be {kind}, not {value!r}.")
    return int(value)


def real_number(name: str, value: Any, minimum: float = 0.0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not minimum <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise UserError(f"{name} must be a number, at least {minimum:g}{limit}, not {value!r}.")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise UserError(f"{name} must be one of {listed}, not {value!r}.{did_you_mean(str(value), choices)}")
    return value


def instance_of(name: str, value: T, kind: type) -> T:
    if not isinstance(value, kind):
        expected = "True or False" if kind is bool else f"an ipu_t5.{kind.__name__} object"
        raise UserError(f"{name} must be {expected}, not {value!r}.")
    return value


def local_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)) or path == "":
        raise UserError(f"Expected a path, not {path!r}.")
    if "://" in os.fspath(path):
        raise UserError(f"{path} is a URL, and ipu_t5 works on local paths. Copy or mount it first.")
    return Path(path).expanduser()


def writable_folder(path: Any) -> Path:
    """Checks that files could be written into `path`, without making it."""
    folder = local_path(path)
    nearest = next(parent for parent in [folder.absolute(), *folder.absolute().parents] if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        problem = "is read-only" if nearest.is_dir() else "is a file"
        raise UserError(f"Can't write into {folder}, because {nearest} {problem}. Choose another place.")
    return folder


def writable_file(path: Any) -> Path:
    writable_folder(local_path(path).parent)
    return local_path(path)


def feature_lengths(sequence_length: SequenceLength) -> dict[str, int]:
    """Returns a length for `inputs`, `targets` and any further feature that the user named."""
    if not isinstance(sequence_length, Mapping):
        length = DEFAULT_LENGTH if sequence_length is None else whole_number("sequence_length", sequence_length)
        return {"inputs": length, "targets": length}
    if not {"inputs", "targets"} <= set(sequence_length):
        raise UserError(
            f"sequence_length needs both 'inputs' and 'targets', as in {{'inputs': 512, 'targets': 64}}, "
            f"not {dict(sequence_length)!r}."
        )
    return {name: whole_number(f"sequence_length[{name!r}]", length) for name, length in sequence_length.items()}


def rows_per_step(batch_size: BatchSize, lengths: Lengths, replicas: int = 1) -> int:
    """Resolves an int, or one of Mesh's `(unit, count)` pairs, to rows over all devices."""
    if not isinstance(batch_size, (tuple, list)) or len(batch_size) != 2:
        return whole_number("batch_size", batch_size)
    unit = one_of("batch_size's unit", batch_size[0], _BATCH_UNITS)
    count = whole_number("batch_size", batch_size[1]) * (replicas if unit.endswith("replica") else 1)
    if unit.startswith("sequences"):
        return count
    rows, remainder = divmod(count, max(lengths))
    if remainder:
        raise UserError(
            f"batch_size {tuple(batch_size)!r} isn't a whole number of rows. "
            f"Use a multiple of the longest sequence length, {max(lengths)}."
        )
    return rows
