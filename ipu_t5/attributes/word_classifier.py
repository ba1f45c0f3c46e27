"""A logistic regression on words and word pairs, which can say how much each word counts."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Iterable, Sequence

import numpy as np

from ipu_t5.attributes.shared_phrases import distinct_texts, shared_phrases
from ipu_t5.attributes.words import hashed, plain, split_words

_BUCKETS = 2**19


@dataclass(frozen=True, eq=False)
class WordClassifier:
    weights: np.ndarray  # [buckets, attributes]
    biases: np.ndarray  # [attributes]

    @classmethod
    def empty(cls, attributes: int) -> WordClassifier:
        return cls(np.zeros((_BUCKETS, attributes), np.float16), np.zeros(attributes, np.float32))

    @classmethod
    def fit(cls, texts: Sequence[Sequence[str]]) -> WordClassifier:
        """`texts` has a list for each attribute. All count equally, however many texts they have.

        Only the words and pairs that several texts share are fitted. A weight for any other would give its text away.
        """
        from scipy import sparse  # These take a second to load, and predicting needs neither.
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        distinct = [distinct_texts(own) for own in texts]
        # A text that has several attributes is a row for each, and still only one text.
        shared = shared_phrases(
            [feature for own in distinct if key in own for feature in _features(split_words(own[key]))]
            for key in {key for own in distinct for key in own}
        )
        if not shared:
            return cls.empty(len(texts))
        rows = [
            _buckets(feature for feature in _features(split_words(text)) if feature in shared)
            for own in distinct
            for text in own.values()
        ]
        used, columns = np.unique(np.concatenate(rows), return_inverse=True)
        matrix = sparse.csr_matrix((np.ones(len(columns)), columns, np.cumsum([0, *map(len, rows)])))
        labels = np.repeat(np.arange(len(texts)), [len(own) for own in distinct])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # The last decimals don't change which words count.
            fitted = LogisticRegression(class_weight="balanced", max_iter=200).fit(matrix, labels)
        # With two attributes, scikit-learn gives only the second one's log-odds.
        spread = np.array([[-0.5, 0.5]]) if len(texts) == 2 else np.eye(len(texts))
        weights = np.zeros((_BUCKETS, len(texts)), np.float16)
        weights[used] = fitted.coef_.T @ spread
        return cls(weights, (fitted.intercept_ @ spread).astype(np.float32))

    def log_odds(self, words: Sequence[str], attribute: int) -> float:
        return float(_log_odds(self._of_features(words).sum(0) + self.biases, attribute))

    def support(self, words: Sequence[str], attribute: int) -> np.ndarray:
        """[words]: how far the attribute's log-odds would fall without each word and the two pairs that it is in."""
        weights = self._of_features(words)
        alone, pairs = weights[: len(words)], weights[len(words) :]  # [words, attributes], [words + 1, attributes]
        logits = weights.sum(0) + self.biases
        return _log_odds(logits, attribute) - _log_odds(logits - alone - pairs[:-1] - pairs[1:], attribute)

    def _of_features(self, words: Sequence[str]) -> np.ndarray:
        return self.weights[_buckets(_features(words))].astype(np.float32)


def _features(words: Sequence[str]) -> list[str]:
    """Each word, and then each pair. The text's two edges count in the pairs."""
    own = plain(words)
    return [*own, *(f"{first} {second}" for first, second in zip(["", *own], [*own, ""]))]


def _buckets(features: Iterable[str]) -> np.ndarray:
    return hashed(features) % _BUCKETS


def _log_odds(logits: np.ndarray, attribute: int) -> np.ndarray:
    """[..., attributes] -> [...]"""
    return logits[..., attribute] - np.logaddexp.reduce(np.delete(logits, attribute, -1), -1)
