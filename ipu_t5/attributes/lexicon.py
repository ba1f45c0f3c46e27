"""The lexicon: a word classifier and n-gram counts for each attribute, which the recipes rank words by.

Infilling exports it. To keep training text out of that, it knows only phrases that several distinct texts share.
"""

from __future__ import annotations

import collections
import unicodedata
import warnings
import zlib
from dataclasses import dataclass
from typing import Iterable, NamedTuple, Sequence

import numpy as np
from safetensors import numpy as safetensors

from ipu_t5.attributes.words import split_words

MIN_TEXTS = 3  # A lexicon knows a phrase only if so many distinct texts have it.

_BUCKETS = 2**19  # The word classifier's features are hashed into so many.
_SMOOTHING = 20  # A context seen fewer times than this says little about what may follow it.
_PRIOR_COUNT = 2  # Added to both sides of a ratio, so that a rare phrase says little.


def distinct_texts(texts: Sequence[str]) -> dict[str, str]:
    """The first spelling of each text, by its letters and digits alone."""
    found: dict[str, str] = {}
    for text in texts:
        found.setdefault(letters_and_digits(text), text)
    return found


def letters_and_digits(text: str) -> str:
    """What is left without case, accents, width, spacing, punctuation and invisible characters."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def shared_phrases(phrases_by_text: Iterable[Iterable[str]], min_texts: int) -> set[str]:
    """The phrases that `min_texts` of the texts have. It counts them as text, since rare ones can share a hash."""
    counts = collections.Counter(phrase for phrases in phrases_by_text for phrase in set(phrases))
    return {phrase for phrase, count in counts.items() if count >= min_texts}


def normalized(words: Sequence[str]) -> list[str]:
    return [word.strip().casefold() for word in words]


def _hashed(phrases: Iterable[str]) -> np.ndarray:
    """32 bits each, to save room. This is no disguise: anyone with a word list can find them again."""
    return np.array([zlib.crc32(phrase.encode(errors="replace")) for phrase in phrases], np.uint32)


@dataclass(frozen=True, eq=False)
class WordClassifier:
    """A logistic regression on words and word pairs, which can say how much each word counts."""

    weights: np.ndarray  # [buckets, attributes]
    biases: np.ndarray  # [attributes]

    @classmethod
    def empty(cls, attributes: int) -> WordClassifier:
        return cls(np.zeros((_BUCKETS, attributes), np.float16), np.zeros(attributes, np.float32))

    @classmethod
    def fit(cls, texts: Sequence[Sequence[str]], min_texts: int = MIN_TEXTS) -> WordClassifier:
        """Fits it to a list of texts for each attribute. All attributes count equally, however many texts they have.

        Only the words and pairs that several texts share are fitted. A weight for any other would give its text away.
        """
        from scipy import sparse  # These take a second to load, and predicting needs neither.
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        distinct = [distinct_texts(group) for group in texts]
        # A text that has several attributes is a row for each, and still only one text.
        shared = shared_phrases(
            (
                [feature for group in distinct if key in group for feature in _features(split_words(group[key]))]
                for key in {key for group in distinct for key in group}
            ),
            min_texts,
        )
        if not shared:
            return cls.empty(len(texts))
        rows = [
            _buckets(feature for feature in _features(split_words(text)) if feature in shared)
            for group in distinct
            for text in group.values()
        ]
        used, columns = np.unique(np.concatenate(rows), return_inverse=True)
        matrix = sparse.csr_matrix((np.ones(len(columns)), columns, np.cumsum([0, *map(len, rows)])))
        labels = np.repeat(np.arange(len(texts)), [len(group) for group in distinct])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # The last decimals don't change which words count.
            fitted = LogisticRegression(class_weight="balanced", max_iter=200).fit(matrix, labels)
        # With two attributes, scikit-learn gives only the second one's log-odds.
        spread = np.array([[-0.5, 0.5]]) if len(texts) == 2 else np.eye(len(texts))
        weights = np.zeros((_BUCKETS, len(texts)), np.float16)
        weights[used] = fitted.coef_.T @ spread
        return cls(weights, (fitted.intercept_ @ spread).astype(np.float32))

    def log_odds(self, words: Sequence[str], attribute: int) -> float:
        """The log-odds that a text of these words has the attribute."""
        return float(_log_odds(self._feature_weights(words).sum(0) + self.biases, attribute))

    def word_importance(self, words: Sequence[str], attribute: int) -> np.ndarray:
        """[words]: how far the attribute's log-odds would fall without each word and the two pairs that it is in."""
        weights = self._feature_weights(words)
        alone = weights[: len(words)]  # [words, attributes]
        pairs = weights[len(words) :]  # [words + 1, attributes]
        logits = weights.sum(0) + self.biases
        return _log_odds(logits, attribute) - _log_odds(logits - alone - pairs[:-1] - pairs[1:], attribute)

    def _feature_weights(self, words: Sequence[str]) -> np.ndarray:
        return self.weights[_buckets(_features(words))].astype(np.float32)


def _features(words: Sequence[str]) -> list[str]:
    """Each word, and then each pair. The text's two edges count in the pairs."""
    tokens = normalized(words)
    return [*tokens, *(f"{first} {second}" for first, second in zip(["", *tokens], [*tokens, ""]))]


def _buckets(features: Iterable[str]) -> np.ndarray:
    return _hashed(features) % _BUCKETS


def _log_odds(logits: np.ndarray, attribute: int) -> np.ndarray:
    """[..., attributes] -> [...]"""
    return logits[..., attribute] - np.logaddexp.reduce(np.delete(logits, attribute, -1), -1)


@dataclass(frozen=True, eq=False)
class NgramCounts:
    """How often each n-gram of up to three words occurs under each attribute, for noticing unusual joins."""

    keys: np.ndarray  # [ngrams]: hashes, in order
    counts: np.ndarray  # [ngrams]
    totals: np.ndarray  # [attributes]: words

    @classmethod
    def count(cls, texts: Sequence[Sequence[str]], min_texts: int = MIN_TEXTS) -> NgramCounts:
        """Counts a list of texts for each attribute. An n-gram is kept if several of one attribute's texts share it."""
        counts: collections.Counter[str] = collections.Counter()
        totals = []
        for attribute, group in enumerate(texts):
            split = [split_words(text) for text in distinct_texts(group).values()]
            shared = shared_phrases((_ngrams(words, attribute) for words in split), min_texts)
            counts.update(ngram for words in split for ngram in _ngrams(words, attribute) if ngram in shared)
            totals.append(sum(len(words) + 2 for words in split))
        keys, places = np.unique(_hashed(counts), return_inverse=True)
        return cls(keys, np.bincount(places, list(counts.values())).astype(np.int32), np.array(totals))

    def penalty(self, source: Sequence[str], rewrite: Sequence[str], attribute: int) -> float:
        """How unusual the n-grams are that a rewrite adds to its source, in nats.

        It sums how much rarer each last word is after the two before it than alone. A word that is commoner there earns
        nothing, or a rewrite would gain by swapping content for stock phrases.
        """
        if not len(self.keys):
            return 0.0
        ngrams = _ngram_hashes(rewrite, attribute)
        ngrams = ngrams[:, ~np.isin(ngrams[2], _ngram_hashes(source, attribute)[2])]
        word, pair, triple, before, two_before = self._counts_of(ngrams)
        alone = (word + 1) / self.totals[attribute]
        after_one = (pair + _SMOOTHING * alone) / (before + _SMOOTHING)
        after_two = (triple + _SMOOTHING * after_one) / (two_before + _SMOOTHING)
        return float(np.log(alone / after_two).clip(min=0).sum())

    def salience(self, words: Sequence[str], attribute: int) -> list[np.ndarray]:
        """The log-ratio of each n-gram's frequency in an attribute to that in the others (Li et al. 2018).

        It is [words], then [words - 1] for the pairs, and [words - 2] for the triples.
        """
        hashes = np.array([_hashed(_ngrams(words, each)) for each in range(len(self.totals))])
        counts = self._counts_of(hashes).reshape(len(self.totals), 3, -1)  # [attributes, 3, words + 2]
        own, others = counts[attribute], counts.sum(0) - counts[attribute]
        share = self.totals[attribute] / self.totals.sum()
        ratios = np.log((own / (2 * share) + _PRIOR_COUNT) / (others / (2 - 2 * share) + _PRIOR_COUNT))
        return [ratios[size, size : len(words)] for size in range(3)]

    def frequencies(self, words: Sequence[str], attribute: int) -> np.ndarray:
        """[words]: each one's share of the attribute's words."""
        return self._counts_of(_hashed(_ngrams(words, attribute)[: len(words)])) / self.totals[attribute]

    def _counts_of(self, hashes: np.ndarray) -> np.ndarray:
        if not len(self.keys):
            return np.zeros(hashes.shape, np.int32)
        places = np.searchsorted(self.keys, hashes).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == hashes, self.counts[places], 0)


def _ngram_hashes(words: Sequence[str], attribute: int) -> np.ndarray:
    """[5, words + 2]: the word, pair and triple that end at each place, and the word and pair before it."""
    ngrams = _hashed(_ngrams(words, attribute)).reshape(3, -1)
    return np.concatenate([ngrams, np.roll(ngrams[:2], 1, axis=1)])  # The last place's word and pair are edges too.


def _ngrams(words: Sequence[str], attribute: int) -> list[str]:
    """The word that ends at each place, then each pair, then each triple. The text's edges count as empty words."""
    padded = ["", "", *normalized(words), "", ""]
    return [
        f"{attribute} {' '.join(padded[end - size : end])}" for size in (1, 2, 3) for end in range(3, len(padded) + 1)
    ]


class Lexicon(NamedTuple):
    """What a recipe knows of each attribute's words."""

    classifier: WordClassifier
    ngrams: NgramCounts
    min_texts: int = MIN_TEXTS  # So many distinct training texts have each word and phrase that it knows.

    @classmethod
    def fit(cls, texts: Sequence[Sequence[str]], min_texts: int = MIN_TEXTS) -> Lexicon:
        """Fits one to a list of texts for each attribute."""
        return cls(WordClassifier.fit(texts, min_texts), NgramCounts.count(texts, min_texts), min_texts)

    @classmethod
    def empty(cls, attributes: int) -> Lexicon:
        return cls(WordClassifier.empty(attributes), NgramCounts.count([[]] * attributes))

    @classmethod
    def from_bytes(cls, content: bytes) -> Lexicon:
        saved = safetensors.load(content)
        classifier = WordClassifier(saved["weights"], saved["biases"])
        ngrams = NgramCounts(saved["keys"], saved["counts"], saved["totals"])
        return cls(classifier, ngrams, int(saved["min_texts"].item()) if "min_texts" in saved else 1)

    def to_bytes(self) -> bytes:
        return safetensors.save({**vars(self.classifier), **vars(self.ngrams), "min_texts": np.array([self.min_texts])})

    @property
    def is_shareable(self) -> bool:
        """Whether it is known to hold only phrases that enough texts share."""
        return self.min_texts >= MIN_TEXTS
