"""The default recipe: T5's own span infilling under an attribute's name, of the words that give the attribute away."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from ipu_t5.attributes import words
from ipu_t5.attributes.corpus import Corpus
from ipu_t5.attributes.recipe import Recipe, RecipeContext, Text
from ipu_t5.attributes.rewriter_config import INFILLING, Lexicon, RewriterConfig
from ipu_t5.core.batch import Example, truncate_and_append_eos
from ipu_t5.core.checks import check_float
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.estimators.interface import Predictor
from ipu_t5.tokenizers.vocabulary import SentencePieceVocabulary, Vocabulary

QUESTION = "attribute: "  # Before a text, asks the model for its attribute.
MAX_GAPS = 20

_LEAST_MASKED = 0.05
_JITTER = 0.3  # In log-odds. Without it the model would never learn to fill in a plain word.
_WIDENING = 0.15  # The chance that a gap takes in a neighbour, so that the model learns to mend a phrase.
_ANSWER_WEIGHT = 2  # An answer has fewer tokens than a fill.


@dataclass(frozen=True)
class Infilling(Recipe):
    """The default recipe for attribute Tasks.

    Args:
        most_masked: The largest share of a text's words that is masked.
        classifying: The share of examples that ask for a text's attribute instead. Rewrites are ranked by the answer.
    """

    most_masked: float = 0.45
    classifying: float = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("most_masked", "classifying"):
            if not check_float(name, getattr(self, name), below=1):
                raise UserError(f"{name} must be above 0. Leave it out for its default.")

    def rewriter_config(self, corpus: Corpus, vocabulary: Vocabulary, saved: RewriterConfig | None) -> RewriterConfig:
        if not isinstance(vocabulary, SentencePieceVocabulary) or len(vocabulary.sentinel_ids) < MAX_GAPS:
            raise UserError(
                f"Infilling needs T5's sentinels, which the model's vocabulary (a {vocabulary}) lacks. "
                "Start from a T5 with a SentencePiece vocabulary, or use objective=ipu_t5.Cycle()."
            )
        if saved and saved.lexicon and saved.lexicon.is_shareable and saved.data == corpus.fingerprint:
            return saved
        log.info("Finding the words that mark each attribute.")
        codes = [f"{name}: " for name in corpus.attributes]
        lexicon = Lexicon.fit(corpus.texts)
        return RewriterConfig(
            INFILLING, corpus.attributes, codes, corpus.longest(vocabulary), corpus.fingerprint, lexicon
        )

    def examples(
        self, texts: Sequence[Text], room: RecipeContext, predictor: Predictor, random: np.random.Generator
    ) -> list[list[Example]]:
        questions = int(self.classifying * len(texts) + random.random())
        # The attributes take turns, and draw on the whole corpus, since a step may hold just one of them.
        first, count = int(random.integers(len(room.corpus.texts))), len(room.corpus.texts)
        asked = [_question((first + index) % count, room, random) for index in range(questions)]
        return [asked + [self._gapped(text, room, random) for text in texts[questions:]]]

    def _gapped(self, text: Text, room: RecipeContext, random: np.random.Generator) -> Example:
        assert room.rewriter_config.lexicon
        own = words.split_words(room.vocabulary.decode(text.tokens)) or ["."]
        telling = room.rewriter_config.lexicon.classifier.support(own, text.attribute) + _JITTER * random.gumbel(
            size=len(own)
        )
        count = max(1, round(len(own) * random.uniform(min(_LEAST_MASKED, self.most_masked), self.most_masked)))
        places = np.argsort(-telling)[:count]
        beside = np.concatenate([places - 1, places + 1]).clip(0, len(own) - 1)
        gaps = words.gaps_over([*places, *beside[random.random(len(beside)) < _WIDENING]])[:MAX_GAPS]
        while True:  # A gap that is cut off the input mustn't be asked for.
            inputs = room.vocabulary.encode(
                room.rewriter_config.codes[text.attribute] + words.with_sentinels(own, gaps)
            )
            targets = room.vocabulary.encode(words.contents(own, gaps))
            if len(own) == 1 or (len(inputs) < room.lengths.inputs and len(targets) < room.lengths.targets):
                return Example(
                    truncate_and_append_eos(inputs, room.lengths.inputs),
                    truncate_and_append_eos(targets, room.lengths.targets),
                )
            own = own[: len(own) * 9 // 10]
            gaps = tuple((start, min(end, len(own))) for start, end in gaps if start < len(own)) or ((0, 1),)


def _question(attribute: int, room: RecipeContext, random: np.random.Generator) -> Example:
    texts, encode = room.corpus.texts[attribute], room.vocabulary.encode
    inputs = truncate_and_append_eos(encode(QUESTION + texts[int(random.integers(len(texts)))]), room.lengths.inputs)
    answer = truncate_and_append_eos(encode(str(room.corpus.attributes[attribute])), room.lengths.targets)
    return Example(inputs, answer, np.full(len(answer), _ANSWER_WEIGHT, np.float32))
