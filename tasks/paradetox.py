"""ParaDetox (Logacheva et al. 2022): toxic sentences, each with up to three neutral rewrites by crowd workers."""

from __future__ import annotations

import csv
import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.input_files import InputFile
from ipu_t5.data import public_datasets
from ipu_t5.data.attribute_dataset import AttributeDataset
from ipu_t5.data.attribute_splits import Pairs, References, Texts

NAMES = {"paradetox": 0, "paradetox_200_pairs": 200, "paradetox_paired": None}  # With the pairs that each trains on.

_FILE = "paradetox/paradetox.tsv"
_COLUMNS = ("toxic", "neutral1", "neutral2", "neutral3")
_SPLITS = {"train": range(15, 100), "validation": range(5), "test": range(5, 15)}  # Of a source's hash, modulo 100.


class ParaDetox(AttributeDataset):
    """The built-in Task of one of the `NAMES`. All have the same held-out splits."""

    is_benchmark = True

    def __init__(self, name: str):
        super().__init__(name, lambda lenient: _Splits(NAMES[name]))

    def is_available_offline(self, split: str) -> bool:
        return _path() is not None


class _Row(NamedTuple):
    source: str
    rewrites: tuple[str, ...]


class _Splits:
    names = tuple(_SPLITS)

    def __init__(self, pairs: int | None):
        self._pairs = pairs  # None means all.

    def texts(self, split: str) -> Texts:
        """Held-out splits have only toxic texts. Unless all pairs are given, training's two sides share no row."""
        rows = self._rows[split]
        if split != "train":
            return {"toxic": [row.source for row in rows]}
        toxic, neutral = (rows, rows) if self._pairs is None else (rows[::2], rows[1::2])
        return {"neutral": [row.rewrites[0] for row in neutral], "toxic": [row.source for row in toxic]}

    def references(self, split: str) -> References:
        return {} if split == "train" else {("toxic", "neutral"): [row.rewrites for row in self._rows[split]]}

    def pairs(self) -> Pairs:
        rows = self._rows["train"]
        if self._pairs is None:
            return {("toxic", "neutral"): [(row.source, rewrite) for row in rows for rewrite in row.rewrites]}
        pairs = [(row.source, row.rewrites[0]) for row in rows[::2][: self._pairs]]
        return {("toxic", "neutral"): pairs} if pairs else {}

    @functools.cached_property
    def _rows(self) -> dict[str, list[_Row]]:
        """Each split's rows, in the order of their hashes. A row that shares a text with an earlier one is dropped."""
        rows = sorted(_read(), key=lambda row: (_hash(row.source), row))
        found: dict[str, list[_Row]] = {}
        seen: set[int] = set()
        for split in reversed(self.names):
            found[split] = []
            for row in rows:
                if _hash(row.source) % 100 in _SPLITS[split]:
                    keys = set(map(_hash, (row.source, *row.rewrites)))
                    if seen.isdisjoint(keys):
                        found[split].append(row)
                        seen |= keys
            if not found[split]:
                raise UserError(f"{_path()} has too few rows for a {split} split. Use the file as it was published.")
        return found


def _read() -> list[_Row]:
    path = _path()
    if path is None:
        raise NotFoundError(
            f"Found no {_FILE} under {public_datasets.DATA_DIR_VARIABLE} ({public_datasets.data_dir() or 'not set'}). "
            "Put it there, from github.com/s-nlp/paradetox."
        )
    reader = csv.DictReader(InputFile(path).lines(newline=""), delimiter="\t", restval="", strict=True)
    rows = []
    try:
        if tuple(reader.fieldnames or ()) != _COLUMNS:
            raise csv.Error(f"the columns aren't {', '.join(_COLUMNS)}")
        for record in reader:
            source, *rewrites = (record[name].strip() for name in _COLUMNS)
            if None in record or not source or not any(rewrites):
                raise csv.Error("it isn't a sentence with one to three rewrites")
            rows.append(_Row(source, tuple(filter(None, rewrites))))
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Use the file as it was published.") from None
    return rows


def _path() -> Path | None:
    folder = public_datasets.data_dir()
    return folder / _FILE if folder and (folder / _FILE).is_file() else None


def _hash(text: str) -> int:
    """The same for texts that differ only in case, spacing or punctuation, as the file's two sides often do."""
    letters = "".join(filter(str.isalnum, text.casefold()))
    return int.from_bytes(hashlib.sha256(letters.encode()).digest()[:8], "big")
