"""A Task's texts as they are before tokenizing and cutting, and the lengths of the longest."""

from __future__ import annotations

import collections
import contextlib
import itertools
from typing import Generator, Iterable, Iterator, NamedTuple, Sequence, Tuple, TypeVar, Union

from ipu_t5.core.lengths import DEFAULT_LENGTH, Lengths
from ipu_t5.core.logging import progress_bar
from ipu_t5.tokenizers.vocabulary import Vocabulary

T = TypeVar("T")
Target = Union[str, Tuple[str, ...]]  # One text, or several references.
Pair = Tuple[str, Target]

TEXT_FEATURES = ("inputs", "targets")
UNCUT = dict.fromkeys(TEXT_FEATURES, 2**31 - 1)  # Lengths that no text reaches.

_SAMPLE_RUNS = 20  # A sample of a file is so many runs of rows, spread evenly, since files are often sorted.
_CHUNK_SIZE = 2000
_CONTROL_CODE_TOKENS = 32  # A recipe puts its attribute's control code beside the text, on either side.


def references_of(target: Target) -> tuple[str, ...]:
    return (target,) if isinstance(target, str) else target


def chunks(items: Iterable[T], size: int = _CHUNK_SIZE) -> Iterator[list[T]]:
    """The items in lists of `size`, the last perhaps shorter."""
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


class TaskTexts:
    """An iterable of a split's (input, target) texts: all of its `pairs`, or with a `limit`, a sample.

    A row with several references gives its first. `originals` and `untokenized` give a pair for each.
    """

    def __init__(self, name: str, split: str, pairs: Sequence[Pair], vocabulary: Vocabulary, limit: int | None = None):
        self._name = name
        self._split = split
        self._pairs = pairs
        self._limit = limit
        self.vocabulary = vocabulary
        self.rows: int | None = len(pairs)
        self.is_sample = False  # Known once it has been read.
        # Generated text, such as span corruption's, is made to fit and has no earlier form.
        self.is_original = True
        self.generated_lengths: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)

    @property
    def subject(self) -> str:
        """What was read, in words for a message."""
        return f"{'a sample of ' if self.is_sample else ''}the {self._split!r} split of {self._name!r}"

    def __iter__(self) -> Iterator[Sequence[str]]:
        return ((inputs, references_of(target)[0]) for inputs, target in self._with_progress(self._sample()))

    def originals(self) -> Iterator[Sequence[str]]:
        """The texts as they were before tokenizing. It stops at once if the Task keeps none."""
        rows = self._with_progress(self._sample())
        return ((inputs, reference) for inputs, target in rows for reference in references_of(target))

    def untokenized(self) -> Iterator[Sequence[str]]:
        """As `originals`, but it tokenizes nothing, and ends even if the Task doesn't."""
        return self.originals()

    def passages(self) -> Iterator[str]:
        """The plain text that an unsupervised Task makes its examples from. Other Tasks have none."""
        return iter(())

    def _with_progress(self, rows: Generator[T, None, None]) -> Iterator[T]:
        total = min(self.rows, self._limit or self.rows) if self.rows else None
        with contextlib.closing(rows):
            yield from progress_bar(iterable=rows, total=total, desc=self._name, leave=False, delay=2)

    def _sample(self) -> Generator[Pair, None, None]:
        count = len(self._pairs)
        if self._limit is None or count <= self._limit:
            yield from self._pairs
            return
        self.is_sample = True
        for run in range(_SAMPLE_RUNS):
            start, stop = run * count // _SAMPLE_RUNS, (run + 1) * count // _SAMPLE_RUNS
            yield from self._pairs[start : min(stop, start + (self._limit + run) // _SAMPLE_RUNS)]


class LongestTexts(NamedTuple):
    """The lengths of a split's longest input and longest target, and whether only a sample was read."""

    lengths: Lengths  # In tokens, EOS included. Texts under the default length may go uncounted.
    is_sample: bool = False

    @classmethod
    def of(cls, texts: TaskTexts, for_attributes: bool) -> LongestTexts:
        longest = Lengths(0, 0)
        for chunk in chunks(texts.originals()):
            sides = (list(filter(_may_be_long, side)) for side in zip(*chunk))
            longest = Lengths(*map(max, longest, (max(texts.vocabulary.lengths(side), default=0) for side in sides)))
        found = cls(longest, texts.is_sample)
        return found.with_control_codes() if for_attributes else found

    def with_control_codes(self) -> LongestTexts:
        """The lengths that an attribute Task's recipe needs for these texts."""
        length = max(self.lengths) + _CONTROL_CODE_TOKENS
        return self._replace(lengths=Lengths(length, length))


def _may_be_long(text: str) -> bool:
    """Whether a text could exceed the default length.

    A token takes at least a character of ASCII. Others may be several bytes, or normalize to several characters.
    """
    return len(text) * (1 if text.isascii() else 18) + 2 > DEFAULT_LENGTH
