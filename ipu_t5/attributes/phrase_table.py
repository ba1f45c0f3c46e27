"""`PhraseTable`: the phrases that mark each attribute, by their context, for turning a text without the network."""

from __future__ import annotations

import collections
import itertools
from typing import NamedTuple, Sequence

import numpy as np

from ipu_t5.attributes.corpus import even_sample
from ipu_t5.attributes.lexicon import MIN_TEXTS, normalized
from ipu_t5.attributes.markers import Markers
from ipu_t5.attributes.words import Gaps, is_word, leading_space, spans_from_indices, split_words

_MAX_WORDS = 400_000  # In all the texts that phrases are taken from, which bounds the table's size.
_MAX_VECTORS = 20_000
_DIMENSIONS = 48
_EDGE, _RARE = 0, 1  # The rows of the vectors for a text's edge, and for any rare word.

_MARKED = (1.0, 1.8)  # A word is in a gap if its mark is above a threshold from this range.
_WIDENING = 0.1  # The chance that a gap takes in a neighbour.
_MAX_PHRASE = 5  # In words.
_COMMON = 15  # A phrase's later uses are thinned out, so that rare ones get their turn.
_EMPTY_SHARE = 0.3  # Of the texts, which also give an empty phrase. Those stand for deleting.
_EMPTY_SIMILARITY = 0.55  # An empty phrase has no vector, and counts as so similar to any other.
_INSERTION_SITES = 8
_NEIGHBOURS = 40
_NOISE = 0.15


class _Phrases(NamedTuple):
    texts: list[str]
    keys: np.ndarray  # [phrases, 6 * dimensions]
    is_empty: np.ndarray  # [phrases]


class PhraseTable:
    """Swaps a text's marked phrases for those of another attribute that are most alike, in the most alike contexts.

    All that it knows comes from `texts`, a list for each attribute. It holds their phrases, and so is never saved.
    """

    def __init__(self, texts: Sequence[Sequence[str]]):
        self.markers = Markers.fit(texts)
        split = [_sample(group, _MAX_WORDS // len(texts)) for group in texts]
        self._ids, self._vectors = _word_vectors([normalized(words) for group in split for words in group])
        random = np.random.default_rng(0)
        self._phrases = [self._collect(group, attribute, random) for attribute, group in enumerate(split)]

    @property
    def is_usable(self) -> bool:
        """Whether two attributes have phrases, so that any text can be turned toward another."""
        return sum(bool(phrases.texts) for phrases in self._phrases) >= 2

    def turned(self, words: Sequence[str], origin: int, target: int, random: np.random.Generator) -> list[str] | None:
        """A text that clearly has the attribute `target`, and needn't be fluent. None if it found none."""
        if not self._phrases[target].texts:
            return None
        turned = list(words)
        gaps = self._gaps(words, origin, random)
        for may_delete in (True, False) if gaps else ():
            turned = _replaced(words, gaps, self._look_up(words, gaps, target, may_delete, random)[0])
            if self.markers.is_clear(turned, target):
                return turned
        if not turned:
            return None
        # An attribute may be the mere lack of marks, as neutral text is beside toxic. Then one has to be put in.
        places = random.permutation(len(turned))[:_INSERTION_SITES].tolist()
        sites = [(place, place + size) for place in places for size in (0, 1) if not size or is_word(turned[place])]
        phrases, similarities = self._look_up(turned, sites, target, False, random)
        best = int(np.argmax(similarities + [_EMPTY_SIMILARITY * (start == end) for start, end in sites]))
        turned = _replaced(turned, (sites[best],), [phrases[best]])
        return turned if self.markers.is_clear(turned, target) else None

    def _gaps(self, words: Sequence[str], attribute: int, random: np.random.Generator) -> Gaps:
        marked = np.flatnonzero(self.markers.marks(words, attribute) > random.uniform(*_MARKED))
        neighbours = np.concatenate([marked - 1, marked + 1]).clip(0, len(words) - 1)
        places = [*marked, *neighbours[random.random(len(neighbours)) < _WIDENING]]
        return spans_from_indices(int(place) for place in places if is_word(words[place]))

    def _collect(self, texts: Sequence[list[str]], attribute: int, random: np.random.Generator) -> _Phrases:
        phrases, keys = [], []
        uses: collections.Counter[str] = collections.Counter()
        for words in texts:
            if not self.markers.is_clear(words, attribute):
                continue
            gaps = [(start, end) for start, end in self._gaps(words, attribute, random) if end - start <= _MAX_PHRASE]
            if random.random() < _EMPTY_SHARE:
                place = int(random.integers(len(words) + 1))
                gaps.append((place, place))
            for (start, end), key in zip(gaps, self._keys(words, gaps)):
                phrase = "".join(words[start:end])
                if phrase and not start:  # Its capital and its lack of a space are its place's, and not its own.
                    phrase = " " * any(map(leading_space, words)) + phrase[0].lower() + phrase[1:]
                uses[phrase] += 1
                if not phrase or random.random() ** 2 < _COMMON / uses[phrase]:
                    phrases.append(phrase)
                    keys.append(key)
        return _Phrases(phrases, np.array(keys), np.array([not phrase for phrase in phrases]))

    def _keys(self, words: Sequence[str], gaps: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """For each gap, the vectors of the two words before it, its mean, its last word, and the two after it."""
        vectors = self._vectors[
            [_EDGE, _EDGE, *(self._ids.get(word, _RARE) for word in normalized(words)), _EDGE, _EDGE]
        ]
        keys = []
        for start, end in gaps:
            total = vectors[start + 2 : end + 2].sum(0)
            inside = [0.9 * total / (np.linalg.norm(total) + 1e-9), 0.6 * (end > start) * vectors[end + 1]]
            before, after = [0.55 * vectors[start], vectors[start + 1]], [vectors[end + 2], 0.55 * vectors[end + 3]]
            keys.append(np.concatenate([*before, *inside, *after], dtype=np.float32))
        return keys

    def _look_up(
        self,
        words: Sequence[str],
        gaps: Sequence[tuple[int, int]],
        attribute: int,
        may_delete: bool,
        random: np.random.Generator,
    ) -> tuple[list[str], np.ndarray]:
        """For each gap, one of the nearest phrases, and its similarity."""
        phrases = self._phrases[attribute]
        similarities = np.array(self._keys(words, gaps)) @ phrases.keys.T  # [gaps, phrases]
        similarities[:, phrases.is_empty] += _EMPTY_SIMILARITY if may_delete else -np.inf
        count = min(_NEIGHBOURS, len(phrases.texts))
        nearest = np.sort(np.argpartition(-similarities, count - 1)[:, :count])  # [gaps, count]
        noised = np.take_along_axis(similarities, nearest, 1) + _NOISE * random.gumbel(size=nearest.shape)
        return [phrases.texts[row[best]] for row, best in zip(nearest, noised.argmax(1))], noised.max(1)


def _sample(texts: Sequence[str], words: int) -> list[list[str]]:
    """Distinct texts of about so many words in all, each split into its words."""
    distinct = [text.strip() for text in dict.fromkeys(texts)]
    mean_length = float(np.mean([len(split_words(text)) for text in even_sample(distinct, 200)]))
    return [split_words(text) for text in even_sample(distinct, int(words / max(1, mean_length)) + 1)]


def _word_vectors(texts: Sequence[list[str]]) -> tuple[dict[str, int], np.ndarray]:
    """Each common word's row, and unit vectors, [rows, dimensions], which are close if words have like neighbours."""
    from scipy import sparse  # These take a second to load, and predicting needs neither.
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    counts = collections.Counter(itertools.chain.from_iterable(texts))
    common = (word for word, count in counts.most_common(_MAX_VECTORS) if count >= MIN_TEXTS)
    ids = {word: row for row, word in enumerate(common, start=_RARE + 1)}
    size = len(ids) + _RARE + 1
    rows = [row for words in texts for row in (_EDGE, _EDGE, *(ids.get(word, _RARE) for word in words))]
    stream = np.array([*rows, _EDGE, _EDGE])
    frequencies = np.bincount(stream, minlength=size).astype(float)
    blocks = []
    for distance in (1, 2):
        ones = np.ones(len(stream) - distance)
        seen = sparse.csr_matrix((ones, (stream[:-distance], stream[distance:])), (size, size)).tocoo()
        # Pointwise mutual information, kept positive, and trusted less for a pair that was seen only a few times.
        expected = frequencies[seen.row] * frequencies[seen.col] / len(stream)
        seen.data = np.log1p(seen.data / expected / 2) * np.sqrt(seen.data / (seen.data + 3)) / distance
        blocks += [seen, seen.T]
    matrix = normalize(sparse.hstack(blocks).tocsr())
    left, values, _ = randomized_svd(matrix, min(_DIMENSIONS, size), n_iter=3, random_state=0)
    return ids, normalize(left * np.sqrt(values)).astype(np.float32)


def _replaced(words: Sequence[str], gaps: Gaps, phrases: Sequence[str]) -> list[str]:
    """The words, with a phrase in each gap. The text begins with a capital if it did."""
    parts = [" " * any(map(leading_space, words)) + words[0], *words[1:]]
    for (start, end), phrase in reversed(list(zip(gaps, phrases))):
        parts[start:end] = [phrase]
    text = "".join(parts).strip()
    return split_words(text[:1].upper() + text[1:] if words[0][0].isupper() else text)
