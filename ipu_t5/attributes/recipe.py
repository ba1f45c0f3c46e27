"""What the recipes share. A recipe turns a batch of plain texts into examples to learn from."""

from __future__ import annotations

import abc
import zlib
from dataclasses import dataclass
from typing import Callable, NamedTuple, Sequence

import numpy as np

from ipu_t5.attributes.corpus import Corpus
from ipu_t5.attributes.rewriter_config import RewriterConfig
from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.estimators.interface import Predictor
from ipu_t5.models.t5 import T5
from ipu_t5.tokenizers.vocabulary import Vocabulary
from ipu_t5.training.objective import Objective


class Text(NamedTuple):
    tokens: np.ndarray  # Without EOS.
    attribute: int


class RecipeContext(NamedTuple):
    """What stays the same from step to step."""

    rewriter_config: RewriterConfig
    corpus: Corpus
    vocabulary: Vocabulary
    lengths: Lengths


@dataclass(frozen=True)
class Recipe(Objective, abc.ABC):
    """An objective for attribute Tasks."""

    is_recipe = True

    @abc.abstractmethod
    def rewriter_config(self, corpus: Corpus, vocabulary: Vocabulary, saved: RewriterConfig | None) -> RewriterConfig:
        """`saved` is that of the checkpoint that the run resumes from."""

    def network(self, network: T5, attributes: int, seed: int) -> T5:
        return network

    @abc.abstractmethod
    def examples(
        self, texts: Sequence[Text], room: RecipeContext, predictor: Predictor, random: np.random.Generator
    ) -> list[list[Example]]:
        """`rows_per_row` lists, each with an example for every text."""


@dataclass(frozen=True)
class RecipeObjective(Objective):
    """A recipe, as the objective of one call to `train`."""

    teach: Callable[[Batch, Predictor], Batch] = lambda batch, _: batch
    rows: int = 1

    @classmethod
    def of(cls, recipe: Recipe, room: RecipeContext, seed: int, extra_draws: Sequence[float] = ()) -> RecipeObjective:
        """`extra_draws` has, for each attribute, the chance that one of its texts takes the place of a batch's."""
        names = room.corpus.attributes_by_tokens(room.vocabulary, room.lengths.inputs)

        def teach(batch: Batch, predictor: Predictor) -> Batch:
            texts = [Text(example.targets[:-1], names[tuple(example.inputs[:-1])]) for example in batch.examples]
            # Seeded by the batch itself, so that a resumed run and every process draw the same noise.
            content = zlib.crc32(np.concatenate([example.targets for example in batch.examples]).astype("<i8").data)
            random = np.random.default_rng([seed, content])
            if any(extra_draws):
                texts = [_drawn(extra_draws, room, random) or text for text in texts]
            lists = recipe.examples(texts, room, predictor, random)
            return Batch(_in_rows(lists, [len(row) for row in batch.rows], room.lengths), batch.attribute)

        return cls(recipe.z_loss, recipe.label_smoothing, teach, recipe.rows_per_row)

    @property
    def rows_per_row(self) -> int:
        return self.rows

    def prepare(self, batch: Batch, predictor: Predictor) -> Batch:
        return self.teach(batch, predictor)


def _drawn(chances: Sequence[float], room: RecipeContext, random: np.random.Generator) -> Text | None:
    attribute = int(np.searchsorted(np.cumsum(chances), random.random(), side="right"))
    if attribute == len(chances):
        return None
    texts = room.corpus.texts[attribute]
    tokens = room.vocabulary.encode(texts[int(random.integers(len(texts)))])
    return Text(np.array(tokens[: room.lengths.targets - 1], np.int64), attribute)


def _in_rows(lists: Sequence[Sequence[Example]], sizes: Sequence[int], lengths: Lengths) -> list[list[Example]]:
    """A packed row whose examples have grown leaves its last texts for another epoch."""
    rows = []
    for end, size in zip(np.cumsum(sizes), sizes):
        owns = [examples[end - size : end] for examples in lists]
        used = np.cumsum([[(len(each.inputs), each.decoder_length) for each in own] for own in owns], axis=1)
        kept = int((used <= lengths).all(axis=(0, 2)).sum())  # `used` is [lists, size, 2].
        rows += [list(own[:kept]) for own in owns]
    return rows
