"""Holding out a validation split, and a run's record of which rows it has held out and which it has trained on.

Rows are known by a key: a hash of their input's cells, without case or spacing. So equal inputs stay together, and
neither the order of a file nor a template's words matter.
"""

from __future__ import annotations

import functools
import hashlib
import numbers
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, Callable, Collection, Iterable, Optional, Sequence

import numpy as np

from ipu_t5.core.atomic_files import atomic_file
from ipu_t5.core.checks import check_float, check_int
from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.seeds import derive_seed, splitmix64
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.data.texts import Pair

RECORD_FILE = "held_out.npz"

# For a run that began without a record. It takes a Task's name, its pairs before any were held out, its validation_size
# and seed, and whether it is for attribute transfer. It returns the rows held out, or None if the run never saw these.
RecoverSplit = Callable[[str, Sequence[Pair], Optional[float], int, bool], Optional[np.ndarray]]

_NO_KEYS = np.zeros(0, np.int64)
_HELD_OUT, _FREE, _TRAINED = range(3)
_POINT_ZERO = re.compile(r"\.0\b")  # Whether a cell reads as 3 or as 3.0 depends on the rest of its column.


def input_key(text: str) -> bytes:
    return digest(_POINT_ZERO.sub("", " ".join(text.casefold().split())))


def digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=8).digest()


def as_keys(digests: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), "<i8")


def check_validation_size(size: float | None, splits: Collection[str]) -> int | float | None:
    """Checks `validation_size`, a number of rows or a share of them, for a Task with these splits, and returns it."""
    if size is None:
        return None
    if "train" not in splits or "validation" in splits:
        remedy = advice(
            python="Give 'train' and not the other.", command_line="Give it with --train_file and no --validation_file."
        )
        raise UserError(f"{setting('validation_size')} makes a 'validation' split out of 'train'. {remedy}")
    if isinstance(size, numbers.Integral):
        return check_int("validation_size", size)
    subject = f"{setting('validation_size')}, unless it is a whole number of rows,"
    return check_float(subject, size, minimum=1e-12, below=1)


class KeySet:
    """A set of keys, at 8 bytes each."""

    def __init__(self, keys: np.ndarray = _NO_KEYS):
        self.keys = _NO_KEYS
        self.add(keys)

    def add(self, keys: np.ndarray) -> None:
        merged = np.concatenate([self.keys, keys])
        merged.sort()
        self.keys = merged[_run_starts(merged)]

    def has(self, keys: np.ndarray) -> np.ndarray:
        """For each of `keys`, whether it is in the set."""
        if not len(self.keys):
            return np.zeros(len(keys), bool)
        return self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys


class SplitRecord:
    """The keys of the rows that a run has held out, and of those that it has trained on. No row ever changes sides.

    Each call of a `Model` has its own. Only training writes it back.

    Args:
        run: The run's folder, if it has begun.
        began_without: Whether its latest checkpoint is from before runs kept a record.
        recover: Works out what such a run has held out.

    Attributes:
        held_out: The keys that are held out, in the order in which they are evaluated.
        began_without: Such a run also goes on reading its files by the guesses that it began with.
    """

    def __init__(self, run: Path | None = None, began_without: bool = False, recover: RecoverSplit | None = None):
        self._file = run / RECORD_FILE if run and (run / RECORD_FILE).exists() else None
        self._recover = recover
        self.began_without = began_without or bool(self._read("began_without").any())
        self.held_out = self._read("held_out")
        self._sizes = set(self._read("sizes").tolist())  # Each validation_size that has been met.
        self._fingerprints = set(self._read("fingerprints").tolist())  # Of the splits whose keys are in `trained`.
        self._recovered = set(self._read("recovered").tolist())  # The names of Tasks.
        self._tables = set(self._read("tables").tolist())  # Each `_table_id` whose held-out positions are in the file.
        self._places: dict[str, np.ndarray] = {}  # The same positions, where this call has changed them.
        self._kept = KeySet()  # What this call's Tasks have left for training, which another Task mustn't hold out.
        self._has_changed = False

    @functools.cached_property
    def trained(self) -> KeySet:
        return KeySet(self._read("trained"))

    def add_training(self, fingerprint: str, keys: Callable[[], np.ndarray]) -> None:
        """Notes that a split is trained on. One that was noted before costs nothing."""
        if fingerprint not in self._fingerprints:
            self._fingerprints.add(fingerprint)
            self.trained.add(keys())
            self._has_changed = True

    def is_mostly_new(self, fingerprint: str, keys: Callable[[], np.ndarray]) -> bool:
        """Whether the run has trained on rows, but on fewer than half of this split's."""
        if fingerprint in self._fingerprints or not len(self.trained.keys):
            return False
        known = self.trained.has(keys())
        return 2 * int(known.sum()) < len(known)

    def recover(
        self, name: str, pairs: Sequence[Pair], keys: np.ndarray, size: float | None, seed: int, for_attributes: bool
    ) -> None:
        """For a run that `began_without` a record, notes which of these rows it has held out, and which trained on."""
        if not self._recover or name in self._recovered:
            return
        if (held_out := self._recover(name, pairs, size, seed, for_attributes)) is not None:
            self._recovered.add(name)
            self._has_changed = True
            self._hold_out(keys[held_out])
            self.trained.add(np.delete(keys, held_out))
            self._sizes.update([size] if size and len(held_out) else [])

    def divide_table(
        self, name: str, keys: np.ndarray, labels: np.ndarray, size: float | None, seed: int
    ) -> np.ndarray:
        """As `divide`, but a row whose input has changed keeps its side, if the table has the targets that it had.

        So it is when the texts were cleaned, or are read from other columns.
        """
        table = _table_id(name, labels)
        places = self._read(table) if table in self._tables else _NO_KEYS
        if not KeySet(self.held_out).has(keys[places]).all():
            is_new = ~(self.trained.has(keys) | KeySet(self.held_out).has(keys))
            self.trained.add(np.delete(keys, places)[np.delete(is_new, places)])
            self._hold_out(keys[places][is_new[places] & ~self.trained.has(keys[places])])
        held = self.divide(keys, labels, size, seed)
        if len(held) and not np.array_equal(held, places):
            self._places[table] = held
            self._has_changed = True
        return held

    def divide(self, keys: np.ndarray, labels: np.ndarray, size: float | None, seed: int) -> np.ndarray:
        """Returns the positions of the rows that are held out, after adding new ones if there are fewer than `size`.

        Args:
            keys: Each row's key.
            labels: A hash of each row's target. If they look like labels, each gets its share of the rows.
            size: A number of rows, a share of them, or None to hold out no more.
            seed: Chooses the new ones.
        """
        held = self._held_out_rows(keys)
        if size is None:  # In a recovered Mixture, one Task may have trained on inputs that another holds out.
            return held[~self.trained.has(keys[held])] if self.began_without else held
        asked = setting("validation_size", size)
        wanted = size if isinstance(size, int) else max(1, round(size * len(keys)))
        if wanted >= len(keys):
            raise UserError(f"{asked} leaves none of the {len(keys):,} rows to train on. Make it smaller.")
        if len(held) < wanted:
            is_trained = self.trained.has(keys)
            sides = np.where(is_trained | self._kept.has(keys), _TRAINED, _FREE).astype(np.int8)
            sides[held] = _HELD_OUT
            unseen = len(keys) - int(is_trained.sum())
            if unseen < wanted and not (len(held) and size in self._sizes):
                raise UserError(
                    f"{asked} asks for {wanted:,} rows, and this run has trained on all but {unseen:,}. "
                    f"Ask for no more than those, give a validation file, or use a new {setting('model_dir')}."
                )
            self._hold_out(keys[_choose_rows(keys, labels, sides, wanted - len(held), seed)])
            held = self._held_out_rows(keys)
        if not 0 < len(held) < len(keys):
            raise UserError(
                f"{asked} can't divide these {len(keys):,} rows, since equal inputs stay together, and "
                "on the side that the run has put them. Give it more distinct inputs, or give a validation file."
            )
        self._has_changed |= size not in self._sizes
        self._sizes.add(size)
        self._kept.add(np.delete(keys, held))
        return held

    def write(self, run: Path, is_new_run: bool) -> None:
        """Writes it into the run's folder, if it has changed."""
        if self._has_changed:
            arrays: dict[str, Any] = {
                "sizes": sorted(self._sizes),
                "fingerprints": sorted(self._fingerprints),
                "began_without": self.began_without,
                "recovered": sorted(self._recovered),
                "tables": sorted({*self._tables, *self._places}),
                **{table: self._read(table) for table in self._tables},
                **self._places,
            }
            with atomic_file(run / RECORD_FILE) as temporary, temporary.open("wb") as file:
                np.savez(file, held_out=self.held_out, trained=self.trained.keys, **arrays)
        elif is_new_run:  # Any that is there is of a run whose checkpoints were deleted.
            (run / RECORD_FILE).unlink(missing_ok=True)

    def _hold_out(self, keys: np.ndarray) -> None:
        merged = np.concatenate([self.held_out, keys])
        self._has_changed |= bool(len(keys))
        self.held_out = merged[np.sort(np.unique(merged, return_index=True)[1])]

    def _held_out_rows(self, keys: np.ndarray) -> np.ndarray:
        """The positions of the rows that have held-out keys, in the record's order."""
        positions = np.flatnonzero(KeySet(self.held_out).has(keys))
        order = np.argsort(self.held_out)
        ranks = order[np.searchsorted(self.held_out, keys[positions], sorter=order)]
        positions = positions[np.argsort(ranks, kind="stable")]
        is_copy = ~_run_starts(keys[positions])
        # A recovered split may have copies of an input on both sides, and those that were trained on stay there.
        return positions[~(is_copy & self.trained.has(keys[positions]))] if is_copy.any() else positions

    def _read(self, name: str) -> np.ndarray:
        if not self._file:
            return _NO_KEYS
        try:
            with np.load(self._file) as arrays:
                return arrays[name]
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(
                f"Can't read {self._file}, which says what this run has held out ({first_line(error)}). Restore it. "
                "Or delete it, if the data hasn't changed since the run began."
            ) from None


def _table_id(name: str, labels: np.ndarray) -> str:
    """A hash of a table's name and of its targets in order."""
    return hashlib.blake2b(name.encode() + labels.tobytes(), digest_size=8).hexdigest()


def _choose_rows(keys: np.ndarray, labels: np.ndarray, sides: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Chooses free inputs that have `count` rows in all, or as near as may be. Returns a position of each, rising."""
    order = np.lexsort((labels, sides, keys))
    starts = np.flatnonzero(_run_starts(keys[order]))
    rows = order[starts]  # One for each distinct input.
    copies = np.diff(starts, append=len(keys))
    lots = splitmix64(keys[rows].astype(np.uint64) + np.uint64(derive_seed(seed, "validation")))
    queue = np.lexsort((lots, _stratified_priorities(labels[rows], sides[rows], lots)))
    queue = queue[sides[rows[queue]] == _FREE]
    if not (sides == _TRAINED).any():
        queue = queue[:-1]  # One is left to train on.
    chosen = [] if (sides == _HELD_OUT).any() or (copies[queue] <= count).any() else [queue[:1]]
    while len(queue := queue[copies[queue] <= count]):
        taken = int(np.searchsorted(np.cumsum(copies[queue]), count, side="right"))
        chosen.append(queue[:taken])
        count -= int(copies[queue[:taken]].sum())
        queue = queue[taken:]
    return np.sort(rows[np.concatenate([_NO_KEYS, *chosen])])


def _stratified_priorities(labels: np.ndarray, sides: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """A number for each input, lowest first to be held out, such that any first so many have the labels' shares.

    One of each label comes before all others, and the last of each after them.
    """
    order = np.lexsort((lots, sides, labels))
    starts = np.flatnonzero(_run_starts(labels[order]))
    if 2 * len(starts) > len(labels):  # They aren't labels.
        return np.zeros(len(labels))
    counts = np.diff(starts, append=len(labels))
    priorities = np.empty(len(labels))
    priorities[order] = (np.arange(len(labels)) - np.repeat(starts, counts) + 0.5) / np.repeat(counts, counts)
    priorities[order[starts]] = -counts
    priorities[order[starts + counts - 1]] = 1
    return priorities


def _run_starts(values: np.ndarray) -> np.ndarray:
    """For each value, whether it differs from the one before."""
    return np.concatenate([np.ones(min(1, len(values)), bool), values[1:] != values[:-1]])
