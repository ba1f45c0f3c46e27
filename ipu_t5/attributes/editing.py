"""Rewriting by infilling: opens gaps where a text goes against the attribute, fills them, and ranks the results."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from typing import NamedTuple, Sequence

import numpy as np

from ipu_t5.attributes import words
from ipu_t5.attributes.infilling import MAX_GAPS, QUESTION
from ipu_t5.attributes.rewriter_config import Lexicon, RewriterConfig
from ipu_t5.core.batch import EOS_ID, Example, truncate_and_append_eos
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import derive_seed
from ipu_t5.decoding import Prompt, SearchConfig
from ipu_t5.inference.text_model import Prediction, TextModel

_FILLS = 4  # For each choice of gaps, unless the user asks for more beams.
_FINALISTS = 10  # The drafts of a text that the network is asked about.

# What a rewrite pays for, chosen on Yelp's development sentences. `strength` multiplies the first two.
_DOUBT = 12.0  # -log p(attribute), by the network and the word classifier together.
_LEFTOVER = 0.4  # The log-odds of the words that still go against the attribute. It makes a rewrite go all the way.
_UNLIKELY = 0.5  # -log p(fills)
_ODD = 0.4  # `Phrases.oddness`
_CHANGED = 0.3  # Each word, pair or triple that comes or goes, averaged over those three sizes.
_LOST = 0.7  # Each word that goes.

_NETWORKS_SAY = 0.75  # Its share of the verdict. The word classifier chose the gaps, and so is easily satisfied.
_HARMLESS = 0.5  # A word may go against the attribute by these log-odds without counting as left over.


class _Draft(NamedTuple):
    text: str
    cost: float  # All but the doubt.
    by_words: float  # The word classifier's log-odds that it has the attribute.


@dataclasses.dataclass(frozen=True)
class Editor:
    model: TextModel
    rewriter_config: RewriterConfig
    options: SearchConfig
    seed: int
    strength: float

    def edit(self, asked: Sequence[tuple[str, int]]) -> list[list[Prediction]]:
        """For each text and attribute, some rewrites, best first. The text itself is among those considered."""
        drafts = [self._finalists(own) for own in self._drafts(asked)]
        verdicts = self._by_network([([draft.text for draft in own], to) for own, (_, to) in zip(drafts, asked)])
        ranked = [
            [Prediction(draft.text, self._merit(draft, by_network)) for draft, by_network in zip(own, verdict)]
            for own, verdict in zip(drafts, verdicts)
        ]
        return [sorted(own, key=lambda prediction: -prediction.score) for own in ranked]

    def _drafts(self, asked: Sequence[tuple[str, int]]) -> list[list[_Draft]]:
        vocabulary = self.model.vocabulary
        split = [words.split_words(text) for text, _ in asked]
        plans = [
            (index, gaps)
            for index, support in enumerate(self._supports(split, [target for _, target in asked]))
            for gaps in _gap_choices(-support)
        ]
        prompts = [
            Prompt(
                self._encode(self.rewriter_config.codes[asked[index][1]] + words.with_sentinels(split[index], gaps)),
                seed=derive_seed(self.seed, "sample", number),
            )
            for number, (index, gaps) in enumerate(plans)
        ]
        likelihoods = [{text: 0.0} for text, _ in asked]
        has_filled = False
        for (index, gaps), found in zip(plans, self.model.search(prompts, self._decoding())):
            for tokens, score in found:
                fills = words.read_fills(vocabulary.decode(tokens), len(gaps)) if tokens[-1] == EOS_ID else None
                if fills is not None:
                    has_filled = True
                    text = words.filled(split[index], gaps, words.in_their_case(split[index], gaps, fills))
                    likelihoods[index][text] = max(score, likelihoods[index].get(text, -math.inf))
        if plans and not has_filled:
            log.warning(
                "No gap was filled within max_length, so the texts come back unchanged. Raise it, or train more."
            )
        return [
            [self._draft(own, text, target, likelihood) for text, likelihood in found.items() if text.strip()]
            for own, (_, target), found in zip(split, asked, likelihoods)
        ]

    def _supports(self, texts: Sequence[list[str]], targets: Sequence[int]) -> list[np.ndarray]:
        """For each text, [words]: how far its target's log-odds would fall without each word."""
        if self._knows_words:
            return [self._lexicon.classifier.support(own, target) for own, target in zip(texts, targets)]
        without = [["".join(own[:place] + own[place + 1 :]) for place in range(len(own))] for own in texts]
        asked = [(["".join(own), *others], target) for own, others, target in zip(texts, without, targets)]
        return [whole - np.array(others) for whole, *others in self._by_network(asked)]

    def _by_network(self, asked: Sequence[tuple[Sequence[str], int]]) -> list[list[float]]:
        """For each list of texts and its attribute, the network's log-odds that each text has it."""
        scores = iter(self.model.score([self._question(text, target) for texts, target in asked for text in texts]))
        return [[_log_odds(next(scores)) for _ in texts] for texts, _ in asked]

    def _draft(self, source: Sequence[str], text: str, target: int, likelihood: float) -> _Draft:
        (classifier, phrases, _), own = self._lexicon, words.split_words(text)
        runs = [(_runs(source, size), _runs(own, size)) for size in (1, 2, 3)]
        cost = (
            self.strength * _LEFTOVER * float((-classifier.support(own, target) - _HARMLESS).clip(min=0).sum())
            - _UNLIKELY * likelihood
            + _ODD * phrases.oddness(source, own, target)
            + _CHANGED * sum(_missing(old, new) + _missing(new, old) for old, new in runs) / len(runs)
            + _LOST * _missing(*runs[0])
        )
        return _Draft(text, cost, classifier.log_odds(own, target))

    def _finalists(self, drafts: Sequence[_Draft]) -> list[_Draft]:
        count = max(_FINALISTS, self.options.n_best) if self._knows_words else len(drafts)
        return sorted(drafts, key=lambda draft: -self._merit(draft, draft.by_words))[:count]

    def _merit(self, draft: _Draft, by_network: float) -> float:
        say = _NETWORKS_SAY if self._knows_words else 1.0
        doubt = float(np.logaddexp(0, -(say * by_network + (1 - say) * draft.by_words)))
        return -self.strength * _DOUBT * doubt - draft.cost

    def _decoding(self) -> SearchConfig:
        options, cap = self.options, min(self.options.max_length, 2 * self.rewriter_config.longest)
        count = options.beam_size if options.beam_size > 1 else max(_FILLS, options.n_best)
        beams = 1 if options.temperature else count
        return dataclasses.replace(options, beam_size=beams, n_best=count, alpha=0.0, max_length=cap)

    def _question(self, text: str, target: int) -> Example:
        return Example(self._encode(QUESTION + text), self._encode(str(self.rewriter_config.attributes[target])))

    @property
    def _lexicon(self) -> Lexicon:
        assert self.rewriter_config.lexicon
        return self.rewriter_config.lexicon

    @functools.cached_property
    def _knows_words(self) -> bool:
        """With an empty lexicon, the network does the word classifier's work too."""
        return bool(self._lexicon.classifier.weights.any())

    def _encode(self, text: str) -> np.ndarray:
        return truncate_and_append_eos(self.model.vocabulary.encode(text), self.model.lengths.inputs)


def _gap_choices(against: np.ndarray) -> list[words.Gaps]:
    """Takes how far each word goes against the attribute."""
    order = np.argsort(-against, kind="stable").tolist()
    counts = {1, 2, 3, 4, *(round(share * len(order)) for share in (0.3, 0.45))}
    choices = [
        *(order[:count] for count in sorted(counts)),
        *(order[1:2], order[0:3:2]),  # The most telling word may be fine once another has changed.
        *([order[0], order[0] + side] for side in (-1, 1)),  # Neighbours give room to mend the grammar.
        *([place + side for place in order[:count] for side in (-1, 0, 1)] for count in (1, 2)),
        [place + side for place in order[:2] for side in (-1, 0)],
    ]
    gaps = (words.gaps_over(place for place in places if 0 <= place < len(order))[:MAX_GAPS] for places in choices)
    return list(dict.fromkeys(filter(None, gaps)))


def _runs(own: Sequence[str], size: int) -> collections.Counter[tuple[str, ...]]:
    """The text's edges count in pairs and triples."""
    edge = [""] * (size > 1)
    padded = [*edge, *(word.strip() for word in own), *edge]
    return collections.Counter(zip(*(padded[start:] for start in range(size))))


def _missing(old: collections.Counter[tuple[str, ...]], new: collections.Counter[tuple[str, ...]]) -> int:
    return sum((old - new).values())


def _log_odds(log_probability: float) -> float:
    return log_probability - math.log(max(-math.expm1(log_probability), 1e-4))
