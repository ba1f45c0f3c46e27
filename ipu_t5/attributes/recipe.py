"""`Recipe`, the base class of the ways to learn attribute transfer. One turns plain texts into examples."""

from __future__ import annotations

import abc
import zlib
from dataclasses import dataclass
from typing import Callable, ClassVar, NamedTuple, Sequence

import numpy as np

from ipu_t5.attributes.corpus import Corpus
from ipu_t5.attributes.phrase_table import PhraseTable
from ipu_t5.attributes.rewriter_config import RewriterConfig
from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.estimators.interface import Predictor
from ipu_t5.models.t5 import T5
from ipu_t5.tokenizers.vocabulary import Vocabulary
from ipu_t5.training.objective import Objective


class LabelledText(NamedTuple):
    """A training text, with its attribute's place."""

    tokens: np.ndarray  # Without the start ids and EOS.
    attribute: int


class RecipeContext(NamedTuple):
    """What a recipe is given that stays the same from step to step."""

    rewriter_config: RewriterConfig
    corpus: Corpus
    vocabulary: Vocabulary
    lengths: Lengths
    phrases: PhraseTable | None = None


@dataclass(frozen=True)
class Recipe(Objective, abc.ABC):
    """An objective for attribute Tasks."""

    is_recipe = True
    takes_pairs: ClassVar[bool] = False

    @abc.abstractmethod
    def rewriter_config(self, corpus: Corpus, vocabulary: Vocabulary, saved: RewriterConfig | None) -> RewriterConfig:
        """What the model will need to rewrite. `saved` is that of the checkpoint that the run resumes from."""

    def phrase_table(self, corpus: Corpus) -> PhraseTable | None:
        """The table that `examples` needs, if any. It is made again for each call to `train`, and never saved."""
        return None

    def for_validation(self) -> Recipe:
        """The recipe whose examples give the loss on held-out texts."""
        return self

    def network(self, network: T5, attributes: int, seed: int) -> T5:
        """The network to train for so many attributes: the same one, unless the recipe changes its architecture."""
        return network

    @abc.abstractmethod
    def examples(
        self, texts: Sequence[LabelledText], context: RecipeContext, predictor: Predictor, random: np.random.Generator
    ) -> list[list[Example]]:
        """A step's examples: `rows_per_row` lists, each with an example for every text.

        Validation counts an example's loss toward its `attribute`.
        """


@dataclass(frozen=True)
class RecipeObjective(Objective):
    """A recipe bound to one run's corpus, as the objective that its training job uses."""

    make_examples: Callable[[Batch, Predictor], Batch] = lambda batch, _: batch
    rows: int = 1

    @classmethod
    def of(
        cls, recipe: Recipe, context: RecipeContext, seed: int, oversampling_rates: Sequence[float] = ()
    ) -> RecipeObjective:
        """Binds a recipe. `oversampling_rates` has each attribute's chance that one of its texts replaces a batch's."""
        attributes_by_tokens = context.corpus.attributes_by_tokens(context.vocabulary, context.lengths.inputs)
        text_ids = context.vocabulary.text_ids

        def make_examples(batch: Batch, predictor: Predictor) -> Batch:
            texts = [
                LabelledText(text_ids(example.targets), attributes_by_tokens[tuple(text_ids(example.inputs))])
                for example in batch.examples
            ]
            # Seeded by the batch itself, so that a resumed run and every process draw the same noise.
            content = zlib.crc32(np.concatenate([example.targets for example in batch.examples]).astype("<i8").data)
            random = np.random.default_rng([seed, content])
            if any(oversampling_rates):
                texts = [_oversampled(oversampling_rates, context, random) or text for text in texts]
            terms = recipe.examples(texts, context, predictor, random)
            return Batch(_in_rows(terms, [len(row) for row in batch.rows], context.lengths), batch.attribute)

        return cls(recipe.z_loss, recipe.label_smoothing, make_examples, recipe.rows_per_row)

    @property
    def rows_per_row(self) -> int:
        return self.rows

    def prepare(self, batch: Batch, predictor: Predictor) -> Batch:
        return self.make_examples(batch, predictor)


def _oversampled(chances: Sequence[float], context: RecipeContext, random: np.random.Generator) -> LabelledText | None:
    """A random text of an attribute that is drawn by these chances, or None if none is drawn."""
    attribute = int(np.searchsorted(np.cumsum(chances), random.random(), side="right"))
    if attribute == len(chances):
        return None
    texts = context.corpus.texts[attribute]
    return labelled(texts[int(random.integers(len(texts)))], attribute, context)


def labelled(text: str, attribute: int, context: RecipeContext) -> LabelledText:
    """A text's tokens, as many as a target holds, with its attribute."""
    vocabulary = context.vocabulary
    return LabelledText(
        vocabulary.text_ids(vocabulary.sequence(vocabulary.encode(text), context.lengths.targets)), attribute
    )


def _in_rows(terms: Sequence[Sequence[Example]], sizes: Sequence[int], lengths: Lengths) -> list[list[Example]]:
    """Puts the examples in rows of the batch's `sizes`.

    A packed row whose examples have grown leaves its last texts for another epoch.
    """
    rows = []
    for end, size in zip(np.cumsum(sizes), sizes):
        new_rows = [examples[end - size : end] for examples in terms]
        used = np.cumsum(
            [[(len(each.inputs), each.decoder_length) for each in row_examples] for row_examples in new_rows], axis=1
        )
        kept = int((used <= lengths).all(axis=(0, 2)).sum())  # `used` is [terms, size, 2].
        rows += [list(row_examples[:kept]) for row_examples in new_rows]
    return rows
