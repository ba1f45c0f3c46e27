"""`Markers`: which words of a text give its attribute away, and whether a text has an attribute throughout."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from ipu_t5.attributes.corpus import even_sample
from ipu_t5.attributes.lexicon import MIN_TEXTS, Lexicon
from ipu_t5.attributes.words import is_word, split_words

_FEW_TEXTS = 1000  # In a smaller corpus, even the words of a single text have to count.
_SAMPLE = 500
_PUNCTUATION = 0.5  # Of its mark. An exclamation may lean one way, and can still serve the other.
_RARE = 5e-4  # A share of the words.

# In log-odds.
_USUAL_MARK = 3.5  # Of the most telling word in a review, or in an insult.
_IDIOM = 2.0  # A pair or triple is a marker above this,
_IDIOM_GAIN = 0.8  # if it says so much more than its parts,
_IDIOM_WORD = 1.5  # and none of its words has this mark alone.
_CLEAR = 1.0
_LEFTOVER = 1.5


@dataclass(frozen=True)
class Markers:
    """A lexicon's verdicts, on one scale for any corpus. It may know a single text's words, and so is never saved."""

    lexicon: Lexicon
    scale: float = 1.0

    @classmethod
    def fit(cls, texts: Sequence[Sequence[str]]) -> Markers:
        """Fits them to a list of texts for each attribute. Where all marks are faint, they are scaled up."""
        markers = cls(Lexicon.fit(texts, MIN_TEXTS if sum(map(len, texts)) > _FEW_TEXTS else 1))
        usual = max(
            float(np.median([markers.top_mark(split_words(text), attribute) for text in even_sample(group, _SAMPLE)]))
            for attribute, group in enumerate(texts)
        )
        return replace(markers, scale=max(1.0, _USUAL_MARK / usual)) if usual else markers

    def marks(self, words: Sequence[str], attribute: int) -> np.ndarray:
        """[words]: the geometric mean of a word's importance to the classifier, and its salience by the counts.

        The first alone would mark common words such as "was", and the second a subject that one attribute favours.
        The words of an idiom, such as "at best", share its mark.
        """
        importance = self._importance(words, attribute).clip(min=0)
        of_parts, *of_phrases = (self.scale * each for each in self.lexicon.ngrams.salience(words, attribute))
        alone = np.sqrt(importance * of_parts.clip(min=0))
        marks = alone.copy()
        for size, salience in enumerate(of_phrases, start=2):
            of_parts = np.maximum(of_parts[:-1], of_parts[1:])
            for start in np.flatnonzero(salience > np.maximum(_IDIOM, of_parts + _IDIOM_GAIN)):
                span = slice(start, start + size)
                if alone[span].max() < _IDIOM_WORD:
                    marks[span] = np.maximum(marks[span], np.sqrt(salience[start] * importance[span].max()))
            of_parts = np.maximum(of_parts, salience)
        return marks * [1.0 if is_word(word) else _PUNCTUATION for word in words]

    def top_mark(self, words: Sequence[str], attribute: int) -> float:
        return float(self.marks(words, attribute).max(initial=0))

    def rare_mark(self, words: Sequence[str], attribute: int) -> float:
        """As `top_mark`, but a word counts for less the commoner it is, and none for more than a usual mark."""
        rarity = np.sqrt(_RARE / self.lexicon.ngrams.frequencies(words, attribute).clip(min=_RARE))
        return float((self.marks(words, attribute).clip(max=_USUAL_MARK) * rarity).max(initial=0))

    def log_odds(self, words: Sequence[str], attribute: int) -> float:
        return self.scale * self.lexicon.classifier.log_odds(words, attribute)

    def is_clear(self, words: Sequence[str], attribute: int) -> bool:
        """Whether a text has the attribute throughout. A word against it must be outweighed by the three before it."""
        if not words or self.log_odds(words, attribute) <= _CLEAR:
            return False
        importance = self._importance(words, attribute)
        before = np.convolve(importance.clip(min=0), np.ones(4))[: len(words)]
        return bool((importance + before >= -_LEFTOVER).all())

    def _importance(self, words: Sequence[str], attribute: int) -> np.ndarray:
        return self.scale * self.lexicon.classifier.word_importance(words, attribute)
