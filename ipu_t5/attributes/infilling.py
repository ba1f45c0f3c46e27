"""The infilling recipe: T5's own span infilling, under an attribute's name, of the words that give it away."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from ipu_t5.attributes.corpus import Corpus
from ipu_t5.attributes.lexicon import Lexicon
from ipu_t5.attributes.recipe import LabelledText, Recipe, RecipeContext
from ipu_t5.attributes.rewriter_config import INFILLING, RewriterConfig
from ipu_t5.attributes.words import infilling_input, infilling_target, spans_from_indices, split_words
from ipu_t5.core.batch import Example
from ipu_t5.core.checks import check_float
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.estimators.interface import Predictor
from ipu_t5.models.resizing import with_cae_changes
from ipu_t5.models.t5 import T5
from ipu_t5.tokenizers.vocabulary import PieceVocabulary, Vocabulary

CLASSIFICATION_PREFIX = "attribute: "  # Before a text, asks the model for its attribute.
MAX_GAPS = 20

_MIN_MASKED = 0.05
_JITTER = 0.3  # In log-odds. Without it the model would never learn to fill in a plain word.
_WIDENING = 0.15  # The chance that a gap takes in a neighbour, so that the model learns to mend a phrase.
_ANSWER_WEIGHT = 2  # An answer has fewer tokens than a fill.


@dataclass(frozen=True)
class Infilling(Recipe):
    """The recipe that masks the words that give a text's attribute away, and fills them in. It changes nothing else.

    Args:
        z_loss: As in `Objective`.
        label_smoothing: As in `Objective`.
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
        if not isinstance(vocabulary, PieceVocabulary) or len(vocabulary.sentinel_ids) < MAX_GAPS:
            raise UserError(
                f"Infilling needs T5's sentinels, which the model's vocabulary (a {vocabulary}) lacks. "
                "Start from a T5 that has <extra_id_0> and so on, or use objective=ipu_t5.Cycle()."
            )
        if saved and saved.lexicon and saved.lexicon.is_shareable and saved.data == corpus.fingerprint:
            return saved
        log.info("Finding the words that mark each attribute.")
        codes = [f"{name}: " for name in corpus.attributes]
        lexicon = Lexicon.fit(corpus.texts)
        longest = corpus.usual_max_length(vocabulary)
        return RewriterConfig(INFILLING, corpus.attributes, codes, longest, corpus.fingerprint, lexicon)

    def network(self, network: T5, attributes: int, seed: int) -> T5:
        # Refuses attribute embeddings, which would give away the answer to a classification.
        return with_cae_changes(network, attribute_embeddings=0)

    def examples(
        self, texts: Sequence[LabelledText], context: RecipeContext, predictor: Predictor, random: np.random.Generator
    ) -> list[list[Example]]:
        num_classified = int(self.classifying * len(texts) + random.random())
        # The attributes take turns, and draw on the whole corpus, since a step may hold just one of them.
        count = len(context.corpus.texts)
        first = int(random.integers(count))
        classifications = [
            _classification_example((first + index) % count, context, random) for index in range(num_classified)
        ]
        return [classifications + [self._infilling_example(text, context, random) for text in texts[num_classified:]]]

    def _infilling_example(self, text: LabelledText, context: RecipeContext, random: np.random.Generator) -> Example:
        assert context.rewriter_config.lexicon
        words = split_words(context.vocabulary.decode(text.tokens)) or ["."]
        importance = context.rewriter_config.lexicon.classifier.word_importance(words, text.attribute)
        importance = importance + _JITTER * random.gumbel(size=len(words))
        count = max(1, round(len(words) * random.uniform(min(_MIN_MASKED, self.most_masked), self.most_masked)))
        places = np.argsort(-importance)[:count]
        neighbours = np.concatenate([places - 1, places + 1]).clip(0, len(words) - 1)
        gaps = spans_from_indices([*places, *neighbours[random.random(len(neighbours)) < _WIDENING]])[:MAX_GAPS]
        code = context.rewriter_config.codes[text.attribute]
        while True:  # A gap that is cut off the input mustn't be asked for.
            inputs = context.vocabulary.encode(code + infilling_input(words, gaps))
            targets = context.vocabulary.encode(infilling_target(words, gaps))
            room = min(context.lengths.inputs - len(inputs), context.lengths.targets - len(targets))
            if len(words) == 1 or room >= context.vocabulary.special_length:
                return Example(
                    context.vocabulary.sequence(inputs, context.lengths.inputs),
                    context.vocabulary.sequence(targets, context.lengths.targets),
                    attribute=text.attribute,
                )
            words = words[: len(words) * 9 // 10]
            gaps = tuple((start, min(end, len(words))) for start, end in gaps if start < len(words)) or ((0, 1),)


def _classification_example(attribute: int, context: RecipeContext, random: np.random.Generator) -> Example:
    texts = context.corpus.texts[attribute]
    text = texts[int(random.integers(len(texts)))]
    encode = context.vocabulary.encode
    inputs = context.vocabulary.sequence(encode(CLASSIFICATION_PREFIX + text), context.lengths.inputs)
    answer = context.vocabulary.sequence(encode(str(context.corpus.attributes[attribute])), context.lengths.targets)
    return Example(inputs, answer, np.full(len(answer), _ANSWER_WEIGHT, np.float32), attribute=attribute)
