"""The training text of a Task or Mixture, by attribute."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterable, Mapping, Sequence, TypeVar

import numpy as np

from ipu_t5.data.grouping import Attribute
from ipu_t5.errors import UserError
from ipu_t5.vocabulary import Vocabulary

T = TypeVar("T")

_MOST_TEXTS = 100_000  # Of one attribute. More would slow the classifier's fit without changing which words count.


@dataclass(frozen=True)
class Corpus:
    attributes: Sequence[Attribute]
    texts: Sequence[Sequence[str]]  # For each attribute, all of its texts or an even sample.
    fingerprint: Any

    @classmethod
    def of(cls, parts: Iterable[Mapping[Attribute, Sequence[str]]], fingerprint: Any) -> Corpus:
        merged: dict[str, tuple[Attribute, list[str]]] = {}
        for name, texts in (item for part in parts for item in part.items()):
            merged.setdefault(str(name), (name, []))[1].extend(texts)
        if len(merged) < 2:
            raise UserError(f"There is nothing to transfer between: the only attribute is {[*merged]}. Add another.")
        samples = [evenly(texts, _MOST_TEXTS) for _, texts in merged.values()]
        return cls([name for name, _ in merged.values()], samples, fingerprint)

    def longest(self, vocabulary: Vocabulary) -> int:
        """The length in tokens that all but a hundredth of the texts keep within."""
        lengths = vocabulary.lengths([text for texts in self.texts for text in evenly(texts, 2000)])
        return int(np.ceil(np.percentile(lengths, 99)))

    def attributes_by_tokens(self, vocabulary: Vocabulary, length: int) -> dict[tuple[int, ...], int]:
        """An attribute Task's inputs are the attribute's name."""
        return distinct([str(name) for name in self.attributes], vocabulary, length - 1)


def distinct(names: Sequence[str], vocabulary: Vocabulary, most_tokens: int) -> dict[tuple[int, ...], int]:
    """Each name's place, by its tokens."""
    places: dict[tuple[int, ...], int] = {}
    for index, name in enumerate(names):
        tokens = tuple(vocabulary.encode(name)[:most_tokens])
        if tokens in places:
            raise UserError(
                f"The model can't tell {names[places[tokens]]!r} from {name!r}, since they have the same tokens. "
                "Use short names in letters that its vocabulary has."
            )
        places[tokens] = index
    return places


def evenly(items: Sequence[T], count: int) -> list[T]:
    """At most `count`, spread over all, since files are often sorted."""
    return [items[index * len(items) // count] for index in range(count)] if len(items) > count else list(items)


def seeded_sample(items: Sequence[T], count: int | None) -> list[T]:
    """At most `count`, in order, and the same every time. An even spread could keep step with a pattern in the rows."""
    return [items[index] for index in sorted(np.random.RandomState(0).permutation(len(items))[:count])]
