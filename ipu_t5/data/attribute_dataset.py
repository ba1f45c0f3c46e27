"""Tasks for attribute transfer. An example's inputs are its attribute's name, and its targets are the text."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.data.attribute_splits import AttributeSplits, Pairs, References, Texts
from ipu_t5.data.dataset import TableProvider, check_name
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.data.held_out import SplitRecord, as_keys, input_key
from ipu_t5.data.protocol import DefiningCall
from ipu_t5.data.table_task import TableTask, fingerprint_of
from ipu_t5.data.texts import Pair


class AttributeDataset(TableProvider):
    """Unpaired texts, each with an attribute. `validation_size` is of each attribute's distinct training texts.

    `texts(lenient)` gives the splits, to be read as `ColumnRequest`'s argument of that name says.
    """

    is_named = True
    is_benchmark = False

    def __init__(
        self,
        name: str,
        texts: Callable[[bool], AttributeSplits],
        validation_size: float | None = None,
        seed: int = 0,
        defining_call: DefiningCall | None = None,
    ):
        self.name = check_name(name)
        self.splits = (*texts(False).names, "validation") if validation_size else tuple(texts(False).names)
        self.texts = texts
        self.validation_size = validation_size
        self.seed = seed
        self._defining_call = defining_call

    @property
    def defining_call(self) -> DefiningCall | None:
        return self._defining_call

    def open(self, record: SplitRecord) -> AttributeTask:
        return AttributeTask(self, record)


class _OpenedSplits:
    """The `AttributeSplits` of one call: each split is read once, and every copy of a held-out text leaves training."""

    def __init__(self, dataset: AttributeDataset, record: SplitRecord):
        self.names = dataset.splits
        self._dataset = dataset
        self._given = dataset.texts(record.began_without)
        self._record = record
        self._texts: dict[str, Texts] = {}
        self._references: dict[str, References] = {}
        self._pairs: Pairs | None = None

    def texts(self, split: str) -> Texts:
        if split not in self._texts:
            if split == "train" or split not in self._given.names:
                self._divide(self._given.texts("train"))
                self._add_pairs()
            else:
                self._texts[split] = self._given.texts(split)
        return self._texts[split]

    def references(self, split: str) -> References:
        if split not in self._references:
            self._references[split] = self._given.references(split)
        return self._references[split]

    def pairs(self) -> Pairs:
        if self._pairs is None:
            self.texts("train")
        return self._pairs or {}

    def _add_pairs(self) -> None:
        """Keeps the pairs that share no text with what is held out, and counts their texts as training texts."""
        self._pairs = given = self._given.pairs()
        if not given:
            return
        held_out = set(self._record.held_out.tolist())
        for split in set(self.names) - {"train"}:
            references = [texts for own in self.references(split).values() for texts in own]
            groups = [*self.texts(split).values(), *references]
            held_out.update(_keys([text for texts in groups for text in texts]).tolist())
        self._pairs = {
            direction: [pair for pair in pairs if held_out.isdisjoint(_keys(pair).tolist())]
            for direction, pairs in given.items()
        }
        if dropped := sum(map(len, given.values())) - sum(map(len, self._pairs.values())):
            log.warning(f"Leaving out {dropped:,} of {self._dataset.name!r}'s pairs, which have a held-out text.")
        train = self._texts["train"] = dict(self._texts["train"])
        for direction, pairs in self._pairs.items():
            for name, texts in zip(direction, zip(*pairs)):
                train[name] = [*train[name], *filter(_not_in(train[name]), dict.fromkeys(texts))]

    def _divide(self, whole: Texts) -> None:
        dataset, record = self._dataset, self._record
        size = dataset.validation_size
        if record.began_without:
            keys = _keys([text for texts in whole.values() for text in texts])
            record.recover(dataset.name, _pairs(whole), keys, size, dataset.seed, for_attributes=True)
        if not size and not len(record.held_out):
            self._texts["train"] = whole
            return
        kept, held_out = {}, {}
        for name, texts in whole.items():
            distinct = list(dict.fromkeys(texts))
            try:
                positions = record.divide(_keys(distinct), np.zeros(len(distinct), np.int64), size, dataset.seed)
            except UserError as error:
                raise UserError(f"For the attribute {name!r}, {error}") from None
            held_out[name] = [distinct[position] for position in positions]
            kept[name] = list(filter(_not_in(held_out[name]), texts))
        self._texts.update({"train": kept, "validation": held_out} if size else {"train": kept})


class AttributeTask(TableTask):
    """An `AttributeDataset`, as one call reads it."""

    label_words = ()  # Its targets are training texts, however few and short they are.
    attribute_splits: AttributeSplits

    def __init__(self, dataset: AttributeDataset, record: SplitRecord):
        self.name = dataset.name
        self.splits = dataset.splits
        self.is_benchmark = dataset.is_benchmark
        self.attribute_splits = _OpenedSplits(dataset, record)
        self._holds_out = bool(dataset.validation_size)
        self._record = record
        self._pairs: dict[str, list[Pair]] = {}
        self._fingerprints: dict[str, str] = {}

    def pairs(self, split: str) -> Sequence[Pair]:
        if split not in self._pairs:
            self._pairs[split] = _pairs(self.attribute_splits.texts(split))
        return self._pairs[split]

    def attributes(self, split: str) -> list[Attribute]:
        return [name for name, texts in self.attribute_splits.texts(split).items() for _ in texts]

    def hold_out(self) -> None:
        if self._holds_out:
            self.attribute_splits.texts("train")

    def record_training(self, split: str) -> None:
        groups = self.attribute_splits.texts(split).values()
        self._record.add_training(self.fingerprint(split), lambda: _keys([text for own in groups for text in own]))

    def check(self) -> None:
        """Reads every split and its references, and checks that each attribute is in the training split."""
        if self.is_benchmark:  # A split that isn't there matters only to a call that asks for it.
            return
        splits = self.attribute_splits
        known = list(splits.texts("train")) if "train" in self.splits else []
        for split in self.splits:
            splits.references(split)
            for name in splits.texts(split):
                if known and str(name) not in map(str, known):
                    raise UserError(f"The {split!r} split has the attribute {name!r}. Use those of 'train': {known}.")

    def fingerprint(self, split: str) -> str:
        if split not in self._fingerprints:
            rewritten = self.attribute_splits.pairs().items() if split == "train" else ()
            self._fingerprints[split] = fingerprint_of([self.known_size(split), *self.pairs(split), *rewritten])
        return self._fingerprints[split]


def _pairs(by_attribute: Texts) -> list[Pair]:
    return [(str(name), text) for name, texts in by_attribute.items() for text in texts]


def _keys(texts: Sequence[str]) -> np.ndarray:
    return as_keys(map(input_key, texts))


def _not_in(texts: Sequence[str]) -> Callable[[str], bool]:
    excluded = set(texts)
    return lambda text: text not in excluded
