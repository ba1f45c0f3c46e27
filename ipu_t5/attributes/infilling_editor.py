"""`InfillingEditor`, the search with which a model of the infilling recipe rewrites."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from typing import NamedTuple, Sequence

import numpy as np

from ipu_t5.attributes.infilling import CLASSIFICATION_PREFIX, MAX_GAPS
from ipu_t5.attributes.lexicon import Lexicon
from ipu_t5.attributes.rewriter_config import RewriterConfig
from ipu_t5.attributes.words import (
    Gaps,
    fill_gaps,
    infilling_input,
    match_case,
    parse_fills,
    spans_from_indices,
    split_words,
)
from ipu_t5.core.batch import Example
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import derive_seed
from ipu_t5.core.setting_names import setting
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.inference.prediction import Prediction
from ipu_t5.inference.runner import ModelRunner

_NUM_FILLS = 4  # For each choice of gaps, unless the user asks for more beams.
_NUM_FINALISTS = 10  # The candidates for a text that the network is asked to classify.

# The weights in a rewrite's cost, chosen on Yelp's development sentences. `strength` multiplies the first two.
_CLASSIFIER_WEIGHT = 12.0  # -log p(attribute), by the network and the word classifier together.
_LEFTOVER_WEIGHT = 0.4  # The log-odds of the words still against the attribute, so that none is left.
_LIKELIHOOD_WEIGHT = 0.5  # -log p(fills)
_NGRAM_WEIGHT = 0.4  # `NgramCounts.penalty`
_CHANGE_WEIGHT = 0.3  # Each word, pair or triple that comes or goes, averaged over those three sizes.
_DELETION_WEIGHT = 0.7  # Each word that goes.

_NETWORK_SHARE = 0.75  # Of the log-odds. The word classifier chose the gaps, and so is easily satisfied.
_LEFTOVER_MARGIN = 0.5  # A word may go against the attribute by these log-odds without counting as left over.


class _Candidate(NamedTuple):
    text: str
    cost: float  # Every term but the classifiers'.
    lexicon_log_odds: float  # The word classifier's log-odds that it has the attribute.


@dataclasses.dataclass(frozen=True)
class InfillingEditor:
    """Rewrites by infilling: masks the words that go against the attribute, fills the gaps, and ranks the results."""

    model: ModelRunner
    rewriter_config: RewriterConfig
    options: SearchConfig
    seed: int
    strength: float

    def edit(self, requests: Sequence[tuple[str, int]]) -> list[list[Prediction]]:
        """For each text and attribute, some rewrites, best first. The text itself is among those considered."""
        candidates = [self._finalists(group) for group in self._candidates(requests)]
        to_classify = [([each.text for each in group], target) for group, (_, target) in zip(candidates, requests)]
        results = []
        for group, log_odds in zip(candidates, self._classify(to_classify)):
            predictions = [Prediction(each.text, self._score(each, odds)) for each, odds in zip(group, log_odds)]
            results.append(sorted(predictions, key=lambda prediction: -prediction.score))
        return results

    def _candidates(self, requests: Sequence[tuple[str, int]]) -> list[list[_Candidate]]:
        vocabulary = self.model.vocabulary
        split = [split_words(text) for text, _ in requests]
        plans = [
            (index, gaps)
            for index, importance in enumerate(self._word_importances(split, [target for _, target in requests]))
            for gaps in _gap_choices(-importance)
        ]
        prompts = [
            Prompt(
                self._encode(self.rewriter_config.codes[requests[index][1]] + infilling_input(split[index], gaps)),
                seed=derive_seed(self.seed, "sample", number),
            )
            for number, (index, gaps) in enumerate(plans)
        ]
        likelihoods = [{text: 0.0} for text, _ in requests]
        has_filled = False
        for (index, gaps), found in zip(plans, self.model.search(prompts, self._search_config(), warn_if_cut=False)):
            for tokens, score in found:
                fills = parse_fills(vocabulary.decode(tokens), len(gaps)) if tokens[-1] == vocabulary.eos_id else None
                if fills is not None:
                    has_filled = True
                    text = fill_gaps(split[index], gaps, match_case(split[index], gaps, fills))
                    likelihoods[index][text] = max(score, likelihoods[index].get(text, -math.inf))
        if plans and not has_filled:
            log.warning(
                f"No gap was filled within {setting('max_length')}, so the texts come back unchanged. "
                "Raise it, or train more."
            )
        return [
            [self._candidate(words, text, target, likelihood) for text, likelihood in found.items() if text.strip()]
            for words, (_, target), found in zip(split, requests, likelihoods)
        ]

    def _word_importances(self, texts: Sequence[list[str]], targets: Sequence[int]) -> list[np.ndarray]:
        """For each text, [words]: how far its target's log-odds would fall without each word."""
        if self._has_lexicon:
            return [self._lexicon.classifier.word_importance(words, target) for words, target in zip(texts, targets)]
        without = [["".join(words[:place] + words[place + 1 :]) for place in range(len(words))] for words in texts]
        requests = [(["".join(words), *others], target) for words, others, target in zip(texts, without, targets)]
        return [whole - np.array(others) for whole, *others in self._classify(requests)]

    def _classify(self, requests: Sequence[tuple[Sequence[str], int]]) -> list[list[float]]:
        """For each list of texts and its attribute, the network's log-odds that each text has it."""
        examples = [self._classification_example(text, target) for texts, target in requests for text in texts]
        scores = iter(self.model.score(examples))
        return [[_log_odds(next(scores)) for _ in texts] for texts, _ in requests]

    def _candidate(self, source: Sequence[str], text: str, target: int, likelihood: float) -> _Candidate:
        classifier = self._lexicon.classifier
        words = split_words(text)
        ngrams = [(_ngram_counts(source, size), _ngram_counts(words, size)) for size in (1, 2, 3)]
        leftover = float((-classifier.word_importance(words, target) - _LEFTOVER_MARGIN).clip(min=0).sum())
        cost = (
            self.strength * _LEFTOVER_WEIGHT * leftover
            - _LIKELIHOOD_WEIGHT * likelihood
            + _NGRAM_WEIGHT * self._lexicon.ngrams.penalty(source, words, target)
            + _CHANGE_WEIGHT * sum(_missing(old, new) + _missing(new, old) for old, new in ngrams) / len(ngrams)
            + _DELETION_WEIGHT * _missing(*ngrams[0])
        )
        return _Candidate(text, cost, classifier.log_odds(words, target))

    def _finalists(self, candidates: Sequence[_Candidate]) -> list[_Candidate]:
        count = max(_NUM_FINALISTS, self.options.n_best) if self._has_lexicon else len(candidates)
        return sorted(candidates, key=lambda candidate: -self._score(candidate, candidate.lexicon_log_odds))[:count]

    def _score(self, candidate: _Candidate, network_log_odds: float) -> float:
        share = _NETWORK_SHARE if self._has_lexicon else 1.0
        classifier_loss = float(np.logaddexp(0, -(share * network_log_odds + (1 - share) * candidate.lexicon_log_odds)))
        return -self.strength * _CLASSIFIER_WEIGHT * classifier_loss - candidate.cost

    def _search_config(self) -> SearchConfig:
        options = self.options
        cap = min(options.max_length, 2 * self.rewriter_config.longest)
        count = options.beam_size if options.beam_size > 1 else max(_NUM_FILLS, options.n_best)
        beams = 1 if options.temperature else count
        return dataclasses.replace(options, beam_size=beams, n_best=count, alpha=0.0, max_length=cap)

    def _classification_example(self, text: str, target: int) -> Example:
        return Example(
            self._encode(CLASSIFICATION_PREFIX + text), self._encode(str(self.rewriter_config.attributes[target]))
        )

    @property
    def _lexicon(self) -> Lexicon:
        assert self.rewriter_config.lexicon
        return self.rewriter_config.lexicon

    @functools.cached_property
    def _has_lexicon(self) -> bool:
        """Whether the lexicon has any word. If not, the network does the word classifier's work too."""
        return bool(self._lexicon.classifier.weights.any())

    def _encode(self, text: str) -> np.ndarray:
        return self.model.vocabulary.sequence(self.model.vocabulary.encode(text), self.model.lengths.inputs)


def _gap_choices(against: np.ndarray) -> list[Gaps]:
    """The sets of gaps to try. `against` is [words]: how far each goes against the attribute."""
    order = np.argsort(-against, kind="stable").tolist()
    counts = {1, 2, 3, 4, *(round(share * len(order)) for share in (0.3, 0.45))}
    choices = [
        *(order[:count] for count in sorted(counts)),
        *(order[1:2], order[0:3:2]),  # The most telling word may be fine once another has changed.
        *([order[0], order[0] + side] for side in (-1, 1)),  # Neighbours give room to mend the grammar.
        *([place + side for place in order[:count] for side in (-1, 0, 1)] for count in (1, 2)),
        [place + side for place in order[:2] for side in (-1, 0)],
    ]
    gaps = (spans_from_indices(place for place in places if 0 <= place < len(order))[:MAX_GAPS] for places in choices)
    return list(dict.fromkeys(filter(None, gaps)))


def _ngram_counts(words: Sequence[str], size: int) -> collections.Counter[tuple[str, ...]]:
    """Counts the n-grams of one size. The text's edges count in pairs and triples."""
    edge = [""] if size > 1 else []
    padded = [*edge, *(word.strip() for word in words), *edge]
    return collections.Counter(zip(*(padded[start:] for start in range(size))))


def _missing(old: collections.Counter[tuple[str, ...]], new: collections.Counter[tuple[str, ...]]) -> int:
    return sum((old - new).values())


def _log_odds(log_probability: float) -> float:
    return log_probability - math.log(max(-math.expm1(log_probability), 1e-4))
