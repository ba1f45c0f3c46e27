"""How often runs of up to three words occur under each attribute, for noticing where a rewrite joins words oddly."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from ipu_t5.attributes.shared_phrases import distinct_texts, shared_phrases
from ipu_t5.attributes.words import hashed, plain, split_words

_SMOOTHING = 20  # A context seen fewer times than this says little about what may follow it.


@dataclass(frozen=True, eq=False)
class Phrases:
    keys: np.ndarray  # [runs]: hashes, in order
    counts: np.ndarray  # [runs]
    totals: np.ndarray  # [attributes]: words

    @classmethod
    def count(cls, texts: Sequence[Sequence[str]]) -> Phrases:
        """`texts` has a list for each attribute. A run is kept where several of one attribute's texts share it."""
        counts: collections.Counter[str] = collections.Counter()
        totals = []
        for attribute, own in enumerate(texts):
            split = [split_words(text) for text in distinct_texts(own).values()]
            shared = shared_phrases(_spelled_runs(words, attribute) for words in split)
            counts.update(run for words in split for run in _spelled_runs(words, attribute) if run in shared)
            totals.append(sum(len(words) + 2 for words in split))
        keys, places = np.unique(hashed(counts), return_inverse=True)
        return cls(keys, np.bincount(places, list(counts.values())).astype(np.int32), np.array(totals))

    def oddness(self, source: Sequence[str], rewrite: Sequence[str], attribute: int) -> float:
        """Over the rewrite's new runs, in nats, how much rarer each last word is after the two before it than alone.

        A word that is commoner there earns nothing, or a rewrite would gain by swapping content for stock phrases.
        """
        if not len(self.keys):
            return 0.0
        runs = _runs(rewrite, attribute)
        runs = runs[:, ~np.isin(runs[2], _runs(source, attribute)[2])]
        places = np.searchsorted(self.keys, runs).clip(max=len(self.keys) - 1)
        word, pair, triple, before, two_before = np.where(self.keys[places] == runs, self.counts[places], 0)
        alone = (word + 1) / self.totals[attribute]
        after_one = (pair + _SMOOTHING * alone) / (before + _SMOOTHING)
        after_two = (triple + _SMOOTHING * after_one) / (two_before + _SMOOTHING)
        return float(np.log(alone / after_two).clip(min=0).sum())


def _runs(words: Sequence[str], attribute: int) -> np.ndarray:
    """[5, words + 2]: the word, pair and triple that end at each place, and the word and pair before it."""
    runs = hashed(_spelled_runs(words, attribute)).reshape(3, -1)
    return np.concatenate([runs, np.roll(runs[:2], 1, axis=1)])  # The last place's word and pair are edges too.


def _spelled_runs(words: Sequence[str], attribute: int) -> list[str]:
    """The word that ends at each place, then each pair, then each triple. The text's edges count as empty words."""
    own = ["", "", *plain(words), "", ""]
    return [f"{attribute} {' '.join(own[end - size : end])}" for size in (1, 2, 3) for end in range(3, len(own) + 1)]
