"""The data set protocol: all that training, evaluation and `check` know of their data.

A provider is a definition, such as a `Dataset` or a seqio Task, and reads nothing. Each call of a `Model` opens it as
a `Task`, which has splits, texts, metrics, a fingerprint and a `Reader` whose position can be saved.
"""

from __future__ import annotations

import abc
import contextlib
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence, Tuple, Union

from ipu_t5.core.batch import Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.data.attribute_splits import AttributeSplits
from ipu_t5.data.eval_set import EvalSet
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.data.held_out import SplitRecord
from ipu_t5.data.tables import Column
from ipu_t5.data.texts import LongestTexts, Pair, TaskTexts
from ipu_t5.tokenizers.vocabulary import Vocabulary

DefiningCall = Tuple[str, Dict[str, Any]]  # A function's name and its arguments.


class Reader(abc.ABC):
    """An endless iterator over one Task's examples, from a position that can be saved. Call `start` first."""

    name: str
    examples_read = 0
    epoch_size: int | None = None  # None until it is known.

    @abc.abstractmethod
    def start(self, saved: Mapping[str, Any] | None, buffers: Path | None, is_same_data: bool) -> None:
        """Goes on from what `save` returned, or else from the beginning. `buffers` has any files that it wrote."""

    @abc.abstractmethod
    def __next__(self) -> Example:
        """The next example."""

    @abc.abstractmethod
    def read_last_again(self) -> Example:
        """The example just before the position that it started from."""

    @abc.abstractmethod
    def tell(self) -> Any:
        """The position, for `seek`. It costs next to nothing."""

    @abc.abstractmethod
    def seek(self, position: Any) -> None:
        """Returns to a position that `tell` gave."""

    @abc.abstractmethod
    def save(self, prefix: Path) -> dict[str, Any]:
        """Returns the position as JSON values, which hold no text. Buffers go into files that begin with `prefix`."""

    def read_ahead(self, count: int) -> None:  # noqa: B027
        """May make the next `count` examples ready. The position doesn't move, and any error waits for its example."""

    def close(self) -> None:  # noqa: B027
        """Frees its threads and files."""


OpenReader = Callable[[int], Reader]  # Takes the seed of the order.


class AttributePart(NamedTuple):
    """The rows of a Task that have one attribute."""

    open_reader: OpenReader
    rows: int


class Task(abc.ABC):
    """A data set, as one call of a `Model` reads it.

    Attributes:
        is_benchmark: Whether it is built in, so that its figures depend on the published vocabulary and lengths.
        takes_lengths: Whether it makes its examples to fit the lengths that it is told, as span corruption does.
        hides_spans: Whether its targets are hidden spans, each after a sentinel, as in T5's pretraining.
        template: The `inputs` that its texts were made with.
        label_words: Its possible targets, if it declares them. Empty declares that they aren't labels.
        attribute_splits: Its texts by attribute, if it is for attribute transfer.
    """

    name: str
    splits: Sequence[str]
    has_metrics: bool
    is_benchmark = False
    takes_lengths = False
    hides_spans = False
    template: Column | None = None
    label_words: Sequence[str] | None = None
    attribute_splits: AttributeSplits | None = None

    def own_vocabulary(self) -> Vocabulary | None:
        """The vocabulary that it was written for, unless it takes the model's."""
        return None

    def features_without_eos(self, split: str, vocabulary: Vocabulary) -> list[str]:
        """Those of "inputs" and "targets" that it doesn't end with EOS."""
        return []

    @abc.abstractmethod
    def hold_out(self) -> None:
        """Chooses the validation rows now, if it holds some out of its training rows."""

    def is_mostly_new(self, split: str) -> bool:
        """Whether the run has trained on other rows, and on fewer than half of these."""
        return False

    @abc.abstractmethod
    def record_training(self, split: str) -> None:
        """Notes in the run's `SplitRecord` that the split's rows are trained on."""

    @abc.abstractmethod
    def check(self) -> None:
        """Reads all of a user's own splits, so that a broken validation file shows before training."""

    @abc.abstractmethod
    def known_size(self, split: str) -> int | None:
        """The rows in a split, if that is known without counting them."""

    @abc.abstractmethod
    def count(self, split: str, lengths: Mapping[str, int] | None = None, must_end: bool = False) -> int:
        """The rows in a split, counted if need be. With `must_end`, a source that may be endless is refused."""

    @abc.abstractmethod
    def fingerprint(self, split: str) -> str:
        """A value that changes with a split's data."""

    @abc.abstractmethod
    def pairs(self, split: str) -> Sequence[Pair] | None:
        """A split's texts by row number, if they can be had so."""

    @abc.abstractmethod
    def texts(
        self, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int], limit: int | None = None
    ) -> TaskTexts:
        """A split's texts: all of them, or with a `limit`, a sample."""

    @abc.abstractmethod
    def longest_texts(self, split: str, vocabulary: Vocabulary) -> LongestTexts:
        """Measures a split's longest texts, for a model that was given no `sequence_length` and so must cut none.

        A benchmark's texts are cut at the published lengths, and don't count.
        """

    @abc.abstractmethod
    def longest_examples(self, split: str, vocabulary: Vocabulary) -> Lengths:
        """The exact lengths of a split's longest input and longest target, when it is given no lengths at all."""

    @abc.abstractmethod
    def reader(self, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int], seed: int) -> Reader:
        """A split's examples, cut to `lengths`, in an order that depends only on the seed."""

    @abc.abstractmethod
    def attribute_counts(self, split: str, vocabulary: Vocabulary, limit: int | None = None) -> Mapping[Attribute, int]:
        """The rows of each attribute, or nothing if rows have none. A Task that can't seek reads at most `limit`."""

    def rewrite_metrics(
        self, attributes: Sequence[Attribute], sources: Sequence[str], rewrites: Sequence[str]
    ) -> dict[str, Any]:
        """An attribute Task's own metrics, of the rewrites of `sources` that have these `attributes`."""
        return {}

    @abc.abstractmethod
    def by_attribute(
        self, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int], seed: int, resources: contextlib.ExitStack
    ) -> dict[Attribute, AttributePart]:
        """Divides a split for `group_by_attribute`. The parts can be read until `resources` is closed."""

    @abc.abstractmethod
    def eval_set(
        self, split: str, vocabulary: Vocabulary, sequence_length: Mapping[str, int] | None, limit: int | None = None
    ) -> EvalSet:
        """A split's examples with the Task's metrics, or with a `limit` a sample, which is the same every time."""


class TaskProvider(abc.ABC):
    """The definition of a Task."""

    name: str
    splits: Sequence[str]

    @abc.abstractmethod
    def open(self, record: SplitRecord) -> Task:
        """The Task, for one call of the run that has this `record`."""

    @abc.abstractmethod
    def as_attribute_task(self, opened: Task, split: str, vocabulary: Vocabulary) -> Task | None:
        """What `open` gave, as an attribute Task whose texts are its targets. None if its rows have no attribute."""

    @property
    @abc.abstractmethod
    def defining_call(self) -> DefiningCall | None:
        """The call that makes it again, for the run's operative config. None if it can't be written down."""

    def has_split(self, split: str) -> bool:
        return split in self.splits

    def is_available_offline(self, split: str) -> bool | None:
        """Whether a built-in Task's data is at hand. Of any other there is no telling without reading it."""
        return None


class MixtureProvider(abc.ABC):
    """The definition of a Mixture."""

    name: str
    has_own_reader = False  # Whether it has its own way to draw from its Tasks, and not just rates.

    @property
    @abc.abstractmethod
    def members(self) -> Sequence[Provider]:
        """The Tasks and Mixtures that it draws from."""

    @abc.abstractmethod
    def rates(self, size: Callable[[Provider], int]) -> Sequence[float]:
        """A rate for each member. `size` counts a member's training rows."""

    @property
    @abc.abstractmethod
    def defining_call(self) -> DefiningCall | None:
        """As a Task's."""

    def own_reader(
        self,
        tasks: Sequence[Task],
        rates: Sequence[float],
        split: str,
        vocabulary: Vocabulary,
        lengths: Mapping[str, int],
    ) -> OpenReader:
        """One reader of all its Tasks, if it `has_own_reader`."""
        raise NotImplementedError


Provider = Union[TaskProvider, MixtureProvider]
