"""CAE-T5's recipe (Laugier, Pavlopoulos, Sorensen and Dixon 2021): a denoising loss and a cycle loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np

from ipu_t5.attributes.corpus import Corpus, index_by_tokens
from ipu_t5.attributes.recipe import LabelledText, Recipe, RecipeContext
from ipu_t5.attributes.rewriter_config import CYCLE, RewriterConfig
from ipu_t5.core.batch import Example
from ipu_t5.core.checks import check_float, check_type
from ipu_t5.core.errors import UserError
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.estimators.interface import Predictor
from ipu_t5.models.resizing import with_cae_changes
from ipu_t5.models.t5 import T5
from ipu_t5.tokenizers.vocabulary import Vocabulary


@dataclass(frozen=True)
class Cycle(Recipe):
    """CAE-T5's recipe. The decoder is given an attribute's code, and then writes the text.

    Args:
        z_loss: As in `Objective`.
        label_smoothing: As in `Objective`.
        denoising_weight: Of the loss for restoring a text from its noised form.
        cycle_weight: Of the loss for restoring it from the model's own rewrite toward another attribute.
        noise_density: The chance that a token is noised.
        random_tokens: The share of noised tokens that become a random token. The others become a mask.
        temperature: For the cycle's rewrites. 0 is greedy.
        control_codes: {attribute: code}. None means each attribute's name, as in "Positive:".
        cut_cross_attention: Passes the whole source through one vector, so that copying is hard.
        attribute_embedding: Also adds an embedding of the attribute to every token.
    """

    denoising_weight: float = 1.0
    cycle_weight: float = 1.0
    noise_density: float = 0.15
    random_tokens: float = 0.1
    temperature: float = 0.0
    control_codes: Mapping[Attribute, str] | None = None
    cut_cross_attention: bool = False
    attribute_embedding: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float("denoising_weight", self.denoising_weight)
        check_float("cycle_weight", self.cycle_weight)
        if not self.denoising_weight and not self.cycle_weight:
            raise UserError("denoising_weight and cycle_weight are both 0, which leaves no loss. Make one positive.")
        check_float("temperature", self.temperature)
        for name in ("noise_density", "random_tokens"):
            if check_float(name, getattr(self, name)) > 1:
                raise UserError(f"{name} is a share, so it must be at most 1, not {getattr(self, name)}.")
        for name in ("cut_cross_attention", "attribute_embedding"):
            check_type(name, getattr(self, name), bool)
        codes = {} if self.control_codes is None else self.control_codes
        if not isinstance(codes, Mapping) or not all(isinstance(code, str) and code.strip() for code in codes.values()):
            raise UserError(f"control_codes must be such as {{'toxic': 'Toxic:', 'civil': 'Civil:'}}, not {codes!r}.")

    @property
    def rows_per_row(self) -> int:
        """One row for each of the two losses that has a weight."""
        return 2 if self.denoising_weight and self.cycle_weight else 1

    def rewriter_config(self, corpus: Corpus, vocabulary: Vocabulary, saved: RewriterConfig | None) -> RewriterConfig:
        names = [str(name) for name in corpus.attributes]
        given = {str(name): code for name, code in (self.control_codes or {}).items()}
        if given and set(given) != set(names):
            raise UserError(f"control_codes has {list(given)}. Give it one code for each of {corpus.attributes}.")
        codes = [given.get(name) or f"{name[0].upper()}{name[1:]}:" for name in names]
        index_by_tokens(
            codes, vocabulary, max(vocabulary.lengths(codes))
        )  # Refuses codes that the model can't tell apart.
        return RewriterConfig(CYCLE, corpus.attributes, codes, corpus.usual_max_length(vocabulary), corpus.fingerprint)

    def network(self, network: T5, attributes: int, seed: int) -> T5:
        return with_cae_changes(network, self.cut_cross_attention, attributes if self.attribute_embedding else 0, seed)

    def examples(
        self, texts: Sequence[LabelledText], context: RecipeContext, predictor: Predictor, random: np.random.Generator
    ) -> list[list[Example]]:
        vocabulary = context.vocabulary
        codes = [np.array(vocabulary.encode(code)) for code in context.rewriter_config.codes]
        length = context.lengths.targets - max(map(len, codes))
        if length <= vocabulary.special_length:
            raise UserError("The control codes leave no room for text. Raise the targets' sequence_length.")
        noised = [
            vocabulary.sequence(self._noised(text.tokens, vocabulary, random), context.lengths.inputs) for text in texts
        ]

        def reconstruction_examples(sources: Sequence[np.ndarray], weight: float) -> list[Example]:
            # The step's loss is a mean over the tokens of all its terms, and each term is to be a mean over its own.
            share = weight * self.rows_per_row
            targets = [vocabulary.sequence(text.tokens, length) for text in texts]
            return [
                Example(inputs, target, np.full(len(target), share, np.float32), codes[text.attribute], text.attribute)
                for inputs, target, text in zip(sources, targets, texts)
            ]

        terms = [reconstruction_examples(noised, self.denoising_weight)] if self.denoising_weight else []
        if self.cycle_weight:
            others = [(text.attribute + int(random.integers(1, len(codes)))) % len(codes) for text in texts]
            prompts = [
                Prompt(inputs, codes[other].tolist(), int(random.integers(2**30)), other)
                for inputs, other in zip(noised, others)
            ]
            cap = min(length, 2 * context.rewriter_config.longest)  # Early on, a rewrite may never end.
            hypotheses = predictor.generate(prompts, SearchConfig(temperature=self.temperature, max_length=cap))
            added = {*vocabulary.start_ids, vocabulary.eos_id}
            rewrites = [[token for token in best.tokens if token not in added] for best, *_ in hypotheses]
            sources = [vocabulary.sequence(tokens, context.lengths.inputs) for tokens in rewrites]
            terms.append(reconstruction_examples(sources, self.cycle_weight))
        return terms

    def _noised(self, tokens: np.ndarray, vocabulary: Vocabulary, random: np.random.Generator) -> np.ndarray:
        sentinels = vocabulary.sentinel_ids
        mask = sentinels[0] if sentinels else vocabulary.size - 1  # T5's last id, wherever a repair has left it.
        # The special ids come first, in all but a few vocabularies.
        special = {*vocabulary.control_ids, vocabulary.unk_id}
        first_plain = next(index for index in range(vocabulary.size) if index not in special)
        any_token = random.integers(first_plain, vocabulary.size, len(tokens))
        noise = np.where(random.random(len(tokens)) < self.random_tokens, any_token, mask)
        return np.where(random.random(len(tokens)) < self.noise_density, noise, tokens)
