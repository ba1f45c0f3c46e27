"""The default recipe: the model writes a whole rewrite, and learns from pairs that are made as it trains."""

from __future__ import annotations

import collections
import difflib
import itertools
from dataclasses import dataclass, replace
from typing import Callable, Sequence

import numpy as np

from ipu_t5.attributes.corpus import Corpus, RewritePair
from ipu_t5.attributes.guided_rewrites import Request, guided_rewrites
from ipu_t5.attributes.lexicon import normalized
from ipu_t5.attributes.phrase_table import PhraseTable
from ipu_t5.attributes.recipe import LabelledText, Recipe, RecipeContext
from ipu_t5.attributes.rewriter_config import REWRITING, RewriterConfig
from ipu_t5.attributes.words import split_words
from ipu_t5.core.batch import Example
from ipu_t5.core.checks import check_float
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.estimators.interface import Predictor
from ipu_t5.models.resizing import with_cae_changes
from ipu_t5.models.t5 import T5
from ipu_t5.tokenizers.vocabulary import Vocabulary

_HALF_SHARE_PAIRS = 800  # With so many of people's pairs toward an attribute, they are half of its examples.
_COPIES = 0.03  # The share of the table's examples in which a text has the attribute already.
_FORWARD = 0.85  # The chance that a good rewrite is learnt as the target, and not as the source.
_TRIES = 10  # The texts that are tried for one example.
_CONTENDERS = 3  # The most marked of so many texts is taken.
_SHORT = 8  # In words. A shorter text has no second clause to learn from, and counts as less marked.
_MOST_CHANGED = 0.5  # Of a text's words.


@dataclass(frozen=True)
class Rewriting(Recipe):
    """The default recipe for attribute Tasks. Its model writes the whole rewrite in one pass.

    It learns from pairs that are made as it trains, each of a real text and a version with another attribute. A Task's
    `pairs` take a further share, which grows with their number.

    Args:
        z_loss: As in `Objective`.
        label_smoothing: As in `Objective`.
        own_rewrites: The share of texts for which the model tries to write that version. A table of phrases makes the
            rest. With 0, training decodes nothing.
        edit_weight: In the loss, of the first token of each change. Other tokens have 1.
    """

    own_rewrites: float = 0.7
    edit_weight: float = 2.5

    takes_pairs = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if check_float("own_rewrites", self.own_rewrites) > 1:
            raise UserError(f"own_rewrites is a share, so it must be at most 1, not {self.own_rewrites}.")
        if not check_float("edit_weight", self.edit_weight):
            raise UserError("edit_weight must be above 0. Leave it out for its default.")

    def rewriter_config(self, corpus: Corpus, vocabulary: Vocabulary, saved: RewriterConfig | None) -> RewriterConfig:
        codes = [f"{name}: " for name in corpus.attributes]
        longest = corpus.usual_max_length(vocabulary)
        return RewriterConfig(REWRITING, corpus.attributes, codes, longest, corpus.fingerprint)

    def phrase_table(self, corpus: Corpus) -> PhraseTable:
        log.info("Finding the phrases that mark each attribute.")
        table = PhraseTable(corpus.texts)
        if not table.is_usable and not corpus.pairs:
            raise UserError(
                f"No words set the texts of {list(corpus.attributes)} clearly apart, so Rewriting could only learn to "
                "copy. Give more texts, or some pairs."
            )
        return table

    def for_validation(self) -> Rewriting:
        # The loss on its own rewrites would say how sure the model is, and not how good.
        return replace(self, own_rewrites=0.0)

    def network(self, network: T5, attributes: int, seed: int) -> T5:
        # Refuses attribute embeddings, since the code alone names the target.
        return with_cae_changes(network, attribute_embeddings=0)

    def examples(
        self, texts: Sequence[LabelledText], context: RecipeContext, predictor: Predictor, random: np.random.Generator
    ) -> list[list[Example]]:
        maker = _PairMaker(context, random)
        attributes = [text.attribute for text in texts]
        pairs = [maker.given(attribute) for attribute in attributes]
        places = [place for place, pair in enumerate(pairs) if not pair and random.random() < self.own_rewrites]
        for place, pair in zip(places, maker.rewritten([attributes[place] for place in places], predictor)):
            pairs[place] = pair
        return [[self._example(pair or maker.swapped(own), own, context) for pair, own in zip(pairs, attributes)]]

    def _example(self, pair: RewritePair, attribute: int, context: RecipeContext) -> Example:
        vocabulary, lengths = context.vocabulary, context.lengths
        inputs = vocabulary.encode(context.rewriter_config.codes[pair.target] + pair.source)
        source, rewrite = vocabulary.encode(pair.source), vocabulary.encode(pair.rewrite)
        # What is cut off the input mustn't be asked for.
        cut = max(0, len(inputs) + vocabulary.special_length - lengths.inputs)
        targets = vocabulary.sequence(rewrite[: max(1, len(rewrite) - cut)], lengths.targets)
        # A change has many wordings and a copy has one, so greedy search would copy wherever it is in any doubt.
        weights = np.ones(len(targets), np.float32)
        matcher = difflib.SequenceMatcher(None, vocabulary.sequence(source).tolist(), targets.tolist(), autojunk=False)
        edits = [start for kind, _, _, start, _ in matcher.get_opcodes() if kind != "equal" and start < len(targets)]
        weights[edits] = self.edit_weight
        return Example(vocabulary.sequence(inputs, lengths.inputs), targets, weights, attribute=attribute)


class _PairMaker:
    """Makes one step's pairs. It keeps nothing for the next step, so a run resumes exactly."""

    def __init__(self, context: RecipeContext, random: np.random.Generator):
        assert context.phrases
        self._context, self._phrases, self._random = context, context.phrases, random

    def given(self, attribute: int) -> RewritePair | None:
        """One of people's pairs toward the attribute, as often as their share says."""
        pairs = self._context.corpus.pairs.get(attribute, ())
        share = len(pairs) / (len(pairs) + _HALF_SHARE_PAIRS) if self._phrases.is_usable else 1.0
        return pairs[int(self._random.integers(len(pairs)))] if self._random.random() < share and pairs else None

    def rewritten(self, attributes: Sequence[int], predictor: Predictor) -> list[RewritePair | None]:
        """For each attribute, a real text and the model's rewrite of it, or None where that failed.

        Learning to undo a rewrite (back-translation) teaches the decoder only what people wrote, so a flawed one will
        do. Learning to write a good one shows the encoder real sources, and makes the guidance unnecessary.
        """
        markers = self._phrases.markers
        # The model soon knows the commonest markers, and learns most from the others.
        requests = [Request(self._real_text(own, markers.rare_mark), own, self._other_than(own)) for own in attributes]
        rewrites = guided_rewrites(requests, markers, self._context, predictor)
        pairs: list[RewritePair | None] = []
        for (real, origin, target), rewrite in zip(requests, rewrites):
            if not rewrite or not _is_close(split_words(real), split_words(rewrite.text)):
                pairs.append(None)
            elif rewrite.is_good and self._random.random() < _FORWARD:
                pairs.append(RewritePair(real, rewrite.text, target))
            else:
                pairs.append(RewritePair(rewrite.text, real, origin))
        return pairs

    def swapped(self, attribute: int) -> RewritePair:
        """A real text as the rewrite, with a source from the phrase table. Now and then it is its own source."""
        top_mark = self._phrases.markers.top_mark  # A faint mark is more often a subject than an attribute.
        for _ in range(0 if self._random.random() < _COPIES else _TRIES):
            real = self._real_text(attribute, top_mark)
            words = split_words(real)
            source = self._phrases.turned(words, attribute, self._other_than(attribute), self._random)
            if source and _is_close(words, source):
                return RewritePair("".join(source), real, attribute)
        real = self._real_text(attribute, top_mark)
        return RewritePair(real, real, attribute)

    def _real_text(self, attribute: int, mark: Callable[[Sequence[str], int], float]) -> str:
        """A random text of the attribute, with a high `mark`. It has the attribute throughout, unless few do."""
        texts, markers = self._context.corpus.texts[attribute], self._phrases.markers
        drawn = [self._start_of(texts[index]) for index in self._random.integers(len(texts), size=_TRIES)]
        clear = (words for words in drawn if markers.is_clear(words, attribute))
        best = max(
            itertools.islice(clear, _CONTENDERS),
            key=lambda words: mark(words, attribute) * min(1, len(words) / _SHORT) ** 2,
            default=drawn[0],
        )
        return "".join(best)

    def _start_of(self, text: str) -> list[str]:
        """A text's words, as far as they fit in an example. A marker past its end couldn't be learnt."""
        vocabulary = self._context.vocabulary
        room = max(1, min(self._context.lengths) - vocabulary.special_length)
        words = split_words(text.strip())[:room]
        while len(words) > 1 and len(vocabulary.encode("".join(words))) > room:
            words = words[: len(words) * 9 // 10]
        return words

    def _other_than(self, attribute: int) -> int:
        count = len(self._context.corpus.texts)
        return (attribute + int(self._random.integers(1, count))) % count


def _is_close(real: Sequence[str], made: Sequence[str]) -> bool:
    old, new = (collections.Counter(normalized(words)) for words in (real, made))
    return max(sum((old - new).values()), sum((new - old).values())) <= max(2, _MOST_CHANGED * len(real))
