"""The corpus: the training text of a Task or Mixture by attribute, with its samples and its balance."""

from __future__ import annotations

import difflib
import itertools
from dataclasses import dataclass, field, replace
from typing import Any, Iterable, Mapping, NamedTuple, Sequence, TypeVar

import numpy as np

from ipu_t5.attributes.lexicon import distinct_texts
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import setting
from ipu_t5.data.attribute_sample import MAX_TEXTS
from ipu_t5.data.attribute_splits import Pairs
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.tokenizers.vocabulary import Vocabulary

T = TypeVar("T")

_MAX_IMBALANCE = 10  # The commonest attribute is drawn at most so many times as often as another.
_FEW_TEXTS = 5


class RewritePair(NamedTuple):
    """A text, and a rewrite of it toward some attribute."""

    source: str
    rewrite: str
    target: int  # The place of that attribute.


@dataclass(frozen=True)
class Corpus:
    """The texts of each attribute."""

    attributes: Sequence[Attribute]
    texts: Sequence[Sequence[str]]  # For each attribute, all of its texts or an even sample.
    fingerprint: Any  # A JSON value that changes with the texts.
    pairs: Mapping[int, Sequence[RewritePair]] = field(default_factory=dict)  # People's, by the place of the target.

    @classmethod
    def of(
        cls, parts: Iterable[Mapping[Attribute, Sequence[str]]], fingerprint: Any, pairs: Iterable[Pairs] = ()
    ) -> Corpus:
        """Joins the texts of several Tasks, by the attributes' names. A pair also serves the other way round."""
        merged: dict[str, tuple[Attribute, list[str]]] = {}
        for part in parts:
            for name, texts in part.items():
                merged.setdefault(str(name), (name, []))[1].extend(texts)
        if len(merged) < 2:
            raise UserError(f"There is nothing to transfer between: the only attribute is {[*merged]}. Add another.")
        samples = [even_sample(texts, MAX_TEXTS) for _, texts in merged.values()]
        by_target: dict[int, list[RewritePair]] = {}
        for direction, given in (item for part in pairs for item in part.items()):
            origin, target = (list(merged).index(str(name)) for name in direction)
            for source, rewrite in given:
                by_target.setdefault(target, []).append(RewritePair(source, rewrite, target))
                by_target.setdefault(origin, []).append(RewritePair(rewrite, source, origin))
        return cls([name for name, _ in merged.values()], samples, fingerprint, by_target)

    def with_pairs_within(self, vocabulary: Vocabulary, length: int) -> Corpus:
        """The corpus, less the pairs with a longer text. There is no telling where to cut both sides alike."""
        kept = {
            target: [pair for pair in pairs if max(len(vocabulary.encode(text)) for text in pair[:2]) < length]
            for target, pairs in self.pairs.items()
        }
        given, fitting = (sum(map(len, each.values())) // 2 for each in (self.pairs, kept))
        if fitting < given:
            log.warning(
                f"Leaving out {given - fitting:,} of {given:,} pairs, which are over {length} tokens. "
                f"Raise {setting('sequence_length')} to keep them."
            )
        elif given:
            log.info(f"Training on {given:,} pairs too.")
        return replace(self, pairs={target: pairs for target, pairs in kept.items() if pairs})

    def usual_max_length(self, vocabulary: Vocabulary) -> int:
        """The length in tokens that all but a hundredth of the texts keep within."""
        lengths = vocabulary.lengths([text for texts in self.texts for text in even_sample(texts, 2000)])
        return int(np.ceil(np.percentile(lengths, 99)))

    def attributes_by_tokens(self, vocabulary: Vocabulary, length: int) -> dict[tuple[int, ...], int]:
        """Each attribute's place, by the tokens of its name, which are an attribute Task's inputs."""
        return index_by_tokens([str(name) for name in self.attributes], vocabulary, length - vocabulary.special_length)


def index_by_tokens(names: Sequence[str], vocabulary: Vocabulary, max_tokens: int) -> dict[tuple[int, ...], int]:
    """Each name's place, by its tokens. It refuses names that have the same tokens."""
    places: dict[tuple[int, ...], int] = {}
    for index, name in enumerate(names):
        tokens = tuple(vocabulary.encode(name)[:max_tokens])
        if tokens in places:
            raise UserError(
                f"The model can't tell {names[places[tokens]]!r} from {name!r}, since they have the same tokens. "
                "Use short names in letters that its vocabulary has."
            )
        places[tokens] = index
    return places


def even_sample(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, spread evenly over all, since files are often sorted."""
    return [items[index * len(items) // count] for index in range(count)] if len(items) > count else list(items)


def seeded_sample(items: Sequence[T], count: int | None) -> list[T]:
    """At most `count` random items, in order, and the same every time.

    An even spread could keep step with a pattern in the rows.
    """
    return [items[index] for index in sorted(np.random.RandomState(0).permutation(len(items))[:count])]


def check_rare_attributes(corpus: Corpus) -> None:
    """Refuses a rare attribute that is a common one misspelt, and warns of the other rare ones."""
    sizes = {name: len(texts) for name, texts in zip(corpus.attributes, corpus.texts)}
    common = [name for name, size in sizes.items() if size > 2 * _FEW_TEXTS]
    rare = [name for name, size in sizes.items() if size < _FEW_TEXTS and common]
    for name, other in itertools.product(rare, common):
        if _are_alike(str(name), str(other)):
            raise UserError(
                f"The attribute {name!r} has only {sizes[name]} of the texts, and looks like a misspelling of "
                f"{other!r}. Correct it, or give it at least {_FEW_TEXTS} texts."
            )
    if rare:
        log.warning(f"The attributes {rare!r:.200} have under {_FEW_TEXTS} texts each, too few to learn them well.")


def oversampling_rates(corpus: Corpus, parts: Sequence[tuple[Mapping[Attribute, int], float]]) -> list[float]:
    """For each attribute, the chance that one of its texts takes an example's place in a step that isn't grouped.

    It brings each up to a tenth of the commonest's share. `parts` has each Task's counts and its share of the examples.
    """
    shares = dict.fromkeys(map(str, corpus.attributes), 0.0)
    for counts, rate in parts:
        for name, count in counts.items():
            shares[str(name)] += rate * count / sum(counts.values())
    shortfall = (max(shares.values()) / _MAX_IMBALANCE - np.array(list(shares.values()))).clip(min=0)
    for index in shortfall.nonzero()[0]:
        if len(distinct_texts(corpus.texts[index])) < _FEW_TEXTS:  # The network would learn so few by heart.
            shortfall[index] = 0
    return (shortfall / (sum(shares.values()) + shortfall.sum())).tolist()


def _are_alike(first: str, second: str) -> bool:
    """As "postive" and "Positive" are to "positive". Names such as "level1" and "level2" are meant to differ."""
    first, second = first.casefold(), second.casefold()
    is_close = abs(len(first) - len(second)) <= 1 and difflib.SequenceMatcher(None, first, second).ratio() > 0.85
    return first == second or (is_close and (first + second).isalpha())
