"""`TableTask`: a table's rows as a Task. It shuffles, tokenizes and evaluates them, with no seqio or TensorFlow."""

from __future__ import annotations

import abc
import array
import collections
import contextlib
import functools
import hashlib
import random
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ipu_t5.core.batch import Example
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import derive_seed, shuffled_indices, splitmix64
from ipu_t5.data.attribute_sample import SampledSplits
from ipu_t5.data.eval_set import (
    MAX_LABELS,
    SEED,
    EvalSet,
    empty_split_error,
    label_spelling,
    labels_among,
    sample_indices,
)
from ipu_t5.data.group_by_attribute import Attribute, check_attribute_count
from ipu_t5.data.protocol import AttributePart, Reader, Task
from ipu_t5.data.tables.row_cache import RowsOnDisk, take
from ipu_t5.data.texts import UNCUT, LongestTexts, Pair, TaskTexts, references_of
from ipu_t5.metrics import Metric
from ipu_t5.metrics.references import targets_for
from ipu_t5.tokenizers.normalization import comparable_text
from ipu_t5.tokenizers.vocabulary import Vocabulary

MakeExample = Callable[[int, int], Example]  # Takes a row's position, and how many times it has been read before.
RowGroups = Sequence[Sequence[int]]  # Positions of rows, in groups that take turns.

_ORDER_BLOCK = 4096  # So much of an epoch's order is worked out at a time.
_LONG_TEXT = 10_000  # Characters, from which a row's tokens are kept for its next use.
_LONG_ROWS_KEPT = 256


class TableTask(Task):
    """A Task whose rows can be fetched by number. A subclass supplies them."""

    metric_functions: Sequence[Metric] = ()

    @abc.abstractmethod
    def pairs(self, split: str) -> Sequence[Pair]:
        """A split's texts. They stay the same for the life of this object, whatever happens to their files."""

    @abc.abstractmethod
    def attributes(self, split: str) -> Sequence[Attribute] | None:
        """Each row's attribute, if the rows have them."""

    def shortened_inputs(self, split: str, position: int, vocabulary: Vocabulary, length: int) -> str | None:
        """A long row's input, cut field by field. None means that cutting off its end loses no more."""
        return None

    def also_in_train(self, split: str, positions: np.ndarray) -> int:
        """How many of these rows have an input that is trained on."""
        return 0

    def row_groups(self, split: str, positions: Sequence[int]) -> RowGroups:
        """These rows, in the groups that training draws from equally."""
        return [positions]

    @property
    def has_metrics(self) -> bool:  # type: ignore[override]
        return bool(self.metric_functions)

    def known_size(self, split: str) -> int:
        return len(self.pairs(split))

    def count(self, split: str, lengths: Mapping[str, int] | None = None, must_end: bool = False) -> int:
        return self.known_size(split)

    def texts(
        self, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int], limit: int | None = None
    ) -> TaskTexts:
        return TaskTexts(self.name, split, self.pairs(split), vocabulary, limit)

    def longest_texts(self, split: str, vocabulary: Vocabulary) -> LongestTexts:
        if self.is_benchmark:
            return LongestTexts(Lengths(0, 0))
        return LongestTexts.of(self.texts(split, vocabulary, UNCUT), self.attribute_splits is not None)

    def longest_examples(self, split: str, vocabulary: Vocabulary) -> Lengths:
        sides = zip(*self.texts(split, vocabulary, UNCUT).originals())
        return Lengths(*(max(vocabulary.lengths(side)) for side in sides))

    def reader(self, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int], seed: int) -> Reader:
        if not (count := self.known_size(split)):
            raise empty_split_error(self.name, split)
        groups = self.row_groups(split, range(count))
        return RowReader(self.name, groups, self.example_maker(split, vocabulary, lengths), seed)

    def attribute_counts(self, split: str, vocabulary: Vocabulary, limit: int | None = None) -> Mapping[Attribute, int]:
        return collections.Counter(self.attributes(split) or ())

    def by_attribute(
        self, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int], seed: int, resources: contextlib.ExitStack
    ) -> dict[Attribute, AttributePart]:
        attributes = self.attributes(split)
        if attributes is None:
            raise UserError(
                f"group_by_attribute needs an attribute for each row, and those of {self.name!r} have none. "
                "Name its column, as in attribute='language' (--attribute), or leave out group_by_attribute."
            )
        if not attributes:
            raise empty_split_error(self.name, split)
        positions: dict[Attribute, array.array[int]] = collections.defaultdict(lambda: array.array("q"))
        for position, attribute in enumerate(attributes):
            positions[attribute].append(position)
            check_attribute_count(len(positions), self.name)
        make_example = self.example_maker(split, vocabulary, lengths)
        return {
            name: AttributePart(
                functools.partial(RowReader, self.name, self.row_groups(split, own), make_example), len(own)
            )
            for name, own in positions.items()
        }

    def eval_set(
        self, split: str, vocabulary: Vocabulary, sequence_length: Mapping[str, int] | None, limit: int | None = None
    ) -> EvalSet:
        return TableEvalSet(self, split, vocabulary, sequence_length, limit)

    def training_targets(self) -> Iterator[str] | None:
        """The targets of the training split, or None if it has none."""
        if "train" not in self.splits:
            return None
        return (reference for _, target in self.pairs("train") for reference in references_of(target))

    def is_unlabelled(self, split: str, pairs: Iterable[Pair], of_model: Sequence[str], needs_labels: bool) -> bool:
        """Whether all these rows have one target that is no label, such as -1. Any other lack of labels is refused.

        The labels are those of the training split, or without one, those `of_model`.
        """
        found = {reference.strip() for _, target in pairs for reference in references_of(target)}
        trained = self.training_targets()
        if trained is not None and (len(found) > MAX_LABELS + 1 or any(target.strip() in found for target in trained)):
            return False
        labels = of_model if trained is None else labels_among(self.training_targets() or ())
        if len(labels) < 2 or not found.isdisjoint(labels) or len(found) > len(labels) + 1:
            return False
        if len(found) == 1 and not needs_labels and label_spelling(min(found)) not in map(label_spelling, labels):
            return True
        raise UserError(
            f"No target in the {split!r} split of {self.name!r} is a label that is trained on: it has "
            f"{sorted(found)!r:.120}, and the labels are {list(labels)!r:.120}. "
            "Spell them alike, or choose another column as targets."
        )

    def example_maker(self, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int]) -> MakeExample:
        """Makes the function that tokenizes and cuts a row. A row's references take turns as its target."""
        pairs = self.pairs(split)
        limits = Lengths.of(lengths)
        long_rows: dict[tuple[int, int], Example] = {}

        def make_example(position: int, turn: int) -> Example:
            text, target = pairs[position]
            references = references_of(target)
            turn %= len(references)
            if kept := long_rows.get((position, turn)):
                return kept
            inputs = vocabulary.encode(text)
            if len(inputs) + vocabulary.special_length > limits.inputs:
                shortened = self.shortened_inputs(split, position, vocabulary, limits.inputs)
                inputs = inputs if shortened is None else vocabulary.encode(shortened)
            targets = vocabulary.encode(references[turn])
            example = Example(vocabulary.sequence(inputs, limits.inputs), vocabulary.sequence(targets, limits.targets))
            if len(text) + len(references[turn]) >= _LONG_TEXT and len(long_rows) < _LONG_ROWS_KEPT:
                long_rows[position, turn] = example
            return example

        return make_example


class TableAttributeTask(TableTask):
    """A table with a column of attributes, as an attribute Task: its targets, each under its attribute's name."""

    label_words = ()

    def __init__(self, table: TableTask):
        self.name = table.name
        self.splits = table.splits
        self.attribute_splits = SampledSplits(self.name, self.splits, self._rows)
        self._table = table

    def pairs(self, split: str) -> Sequence[Pair]:
        pairs, attributes = self._table.pairs(split), self.attributes(split) or ()

        def take_pairs(positions: np.ndarray) -> list[Pair]:
            rows = zip(take(attributes, positions), take(pairs, positions))
            return [(str(name), references_of(target)[0]) for name, (_, target) in rows]

        return RowsOnDisk(len(pairs), take_pairs)

    def attributes(self, split: str) -> Sequence[Attribute] | None:
        return self._table.attributes(split)

    def row_groups(self, split: str, positions: Sequence[int]) -> RowGroups:
        return self._table.row_groups(split, positions)

    def hold_out(self) -> None:
        self._table.hold_out()

    def is_mostly_new(self, split: str) -> bool:
        return self._table.is_mostly_new(split)

    def record_training(self, split: str) -> None:
        self._table.record_training(split)

    def check(self) -> None:
        self._table.check()

    def fingerprint(self, split: str) -> str:
        return fingerprint_of(["by attribute", self._table.fingerprint(split)])

    def _rows(self, split: str) -> Iterator[tuple[Attribute, str]]:
        return zip(self.attributes(split) or (), (str(text) for _, text in self.pairs(split)))


def fingerprint_of(facts: Sequence[Any]) -> str:
    """A short hash of a list of plain values."""
    return hashlib.sha256(repr(list(facts)).encode()).hexdigest()[:16]


class RowReader(Reader):
    """The `Reader` of a table. Its groups take turns, and each is read in a new order in each of its epochs.

    An example depends only on the seed and on how many came before, so that count is the whole position.
    """

    def __init__(self, name: str, groups: RowGroups, make_example: MakeExample, seed: int):
        self.name = name
        self.epoch_size = sum(map(len, groups))
        self._groups = groups
        self._make_example = make_example
        self._seed = seed
        self._orders: dict[int, tuple[tuple[int, int], np.ndarray]] = {}  # Each group's epoch and block, and its order.
        self._ready: dict[int, Example] = {}  # Those that have been read ahead, by position.

    def start(self, saved: Mapping[str, Any] | None, buffers: Path | None, is_same_data: bool) -> None:
        # In a table that has grown or shrunk, it goes on at the same epoch.
        size = sum(map(len, self._groups))
        self.examples_read = saved["examples_read"] * size // (saved.get("epoch_size") or size) if saved else 0

    def __next__(self) -> Example:
        example = self._ready.pop(self.examples_read, None) or self._example(self.examples_read)
        self.examples_read += 1
        return example

    def read_ahead(self, count: int) -> None:
        with contextlib.suppress(Exception):  # The step that needs the row raises it again.
            for index in range(self.examples_read, self.examples_read + count):
                if index not in self._ready:
                    self._ready[index] = self._example(index)

    def read_last_again(self) -> Example:
        return self._example(max(self.examples_read - 1, 0))

    def tell(self) -> int:
        return self.examples_read

    def seek(self, position: int) -> None:
        self.examples_read = position

    def save(self, prefix: Path) -> dict[str, Any]:
        return {"examples_read": self.examples_read, "epoch_size": self.epoch_size}

    def _example(self, index: int) -> Example:
        turn, group = divmod(index, len(self._groups))
        positions = self._groups[group]
        epoch, offset = divmod(turn, len(positions))
        block, place = divmod(offset, _ORDER_BLOCK)
        if group not in self._orders or self._orders[group][0] != (epoch, block):
            seed = derive_seed(self._seed, self.name, group, epoch)
            self._orders[group] = (epoch, block), _order(len(positions), block, seed)
        position = int(positions[self._orders[group][1][place]])
        return self._make_example(position, position + epoch)


def _order(count: int, block: int, seed: int) -> np.ndarray:
    """One block of a shuffle of `count` rows."""
    if count <= _ORDER_BLOCK:  # Far quicker, for a table that is so small that its epochs come often.
        return np.argsort(splitmix64(np.arange(count, dtype=np.uint64) + np.uint64(seed << 32)))
    return shuffled_indices(np.arange(block * _ORDER_BLOCK, min((block + 1) * _ORDER_BLOCK, count)), count, seed)


class TableEvalSet(EvalSet):
    """A table's `EvalSet`. Rows are chosen by number, so that a sample of a large file costs no more than its size."""

    def __init__(
        self,
        task: TableTask,
        split: str,
        vocabulary: Vocabulary,
        sequence_length: Mapping[str, int] | None,
        limit: int | None,
    ):
        pairs = task.pairs(split)
        positions = np.array(sample_indices(len(pairs), limit, random.Random(SEED)), np.int64)
        make_example = task.example_maker(split, vocabulary, sequence_length or UNCUT)
        examples = [make_example(position, 0) for position in positions.tolist()]
        super().__init__(task.name, split, examples, sequence_length, task.metric_functions)
        self.is_benchmark = task.is_benchmark
        self.is_sample = len(positions) < len(pairs)
        self.also_in_train = task.also_in_train(split, positions)
        self._task = task
        self._vocabulary = vocabulary
        self._pairs: list[Pair] = take(pairs, positions)
        attributes = task.attributes(split)
        self.attributes = take(attributes, positions) if attributes else ()
        self._has_references = not all(isinstance(target, str) for _, target in self._pairs)

    def texts(self, feature: str) -> list[Any]:
        return [text if feature == "inputs" else references_of(target)[0] for text, target in self._pairs]

    def postprocess(self, texts: Sequence[Any], is_target: bool = False) -> list[Any]:
        if is_target and self._has_references:
            return [self.postprocess(references_of(target)) for _, target in self._pairs]
        return [comparable_text(text, self._vocabulary) for text in texts]

    def check_labels(self, of_model: Sequence[str], needs_labels: bool) -> None:
        if self.has_metrics and self._task.is_unlabelled(self.split, self._pairs, of_model, needs_labels):
            log.info(
                f"The {self.split!r} split of {self.name!r} has one target, {self.texts('targets')[0]!r:.40}, which "
                "isn't a label that is trained on. So it counts as unlabelled."
            )
            self.metric_functions = []

    def _keep(self, indices: Sequence[int]) -> None:
        self._pairs = [self._pairs[index] for index in indices]

    def _training_targets(self) -> Iterator[str] | None:
        return self._task.training_targets()

    def _targets_for(self, metric: Metric, predictions: Sequence[Any]) -> Sequence[Any]:
        return targets_for(metric, self.targets, predictions) if self._has_references else self.targets
