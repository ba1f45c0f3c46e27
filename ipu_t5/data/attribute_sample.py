"""`SampledSplits`: the texts by attribute of a Task that may be too long to hold in memory."""

from __future__ import annotations

import collections
import zlib
from typing import Callable, Iterable, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.data.attribute_splits import MAX_ATTRIBUTES, Pairs, References, Texts
from ipu_t5.data.eval_set import empty_split_error
from ipu_t5.data.group_by_attribute import Attribute, in_order

MAX_TEXTS = 100_000  # Of one attribute. More would slow a recipe's fit without changing which words count.


class SampledSplits:
    """The `AttributeSplits` of a Task whose `rows(split)` are (attribute, text). Each split is read once.

    It counts every row, and keeps up to `MAX_TEXTS` of each attribute. They are chosen by their content, so that a
    source which shuffles without a seed gives a resumed run the same ones.
    """

    def __init__(self, task: str, names: Sequence[str], rows: Callable[[str], Iterable[tuple[Attribute, str]]]):
        self.names = names
        self._task = task
        self._rows = rows
        self._read_splits: dict[str, tuple[Texts, dict[Attribute, int]]] = {}

    def texts(self, split: str) -> Texts:
        return self._read(split)[0]

    def counts(self, split: str) -> dict[Attribute, int]:
        """The rows of each attribute, in the sample or not."""
        return self._read(split)[1]

    def references(self, split: str) -> References:
        return {}

    def pairs(self) -> Pairs:
        return {}

    def _read(self, split: str) -> tuple[Texts, dict[Attribute, int]]:
        if split in self._read_splits:
            return self._read_splits[split]
        kept: Texts = collections.defaultdict(list)
        counts: collections.Counter[Attribute] = collections.Counter()
        for name, text in self._rows(split):
            self._check(name, len(counts) + (name not in counts), split)
            counts[name] += 1
            if text.strip():
                kept[name].append(text)
                if len(kept[name]) == 2 * MAX_TEXTS:
                    kept[name] = _sample(kept[name])
        if not counts:
            raise empty_split_error(self._task, split)
        names = in_order(counts)
        for name in names:
            if not kept[name]:
                raise UserError(f"The attribute {name!r} has only blank targets in {self._task!r}. Give it texts.")
            if counts[name] > MAX_TEXTS and split != "train":
                log.info(f"Taking {MAX_TEXTS:,} of the {counts[name]:,} texts of {name!r} in the {split!r} split.")
            if counts[name] > MAX_TEXTS or split == "train":
                kept[name] = _sample(kept[name])
        self._read_splits[split] = {name: kept[name] for name in names}, {name: counts[name] for name in names}
        return self._read_splits[split]

    def _check(self, name: Attribute, attributes: int, split: str) -> None:
        if name == "":
            raise UserError(f"A row in the {split!r} split of {self._task!r} has a blank attribute. Give it one.")
        if attributes > MAX_ATTRIBUTES:
            raise UserError(
                f"{self._task!r} has over {MAX_ATTRIBUTES} attributes, which is the limit for rewriting. "
                "Choose a column or feature whose values recur, or merge the rare ones."
            )


def _sample(texts: Sequence[str]) -> list[str]:
    return sorted(texts, key=lambda text: (zlib.crc32(text.encode(errors="replace")), text))[:MAX_TEXTS]
