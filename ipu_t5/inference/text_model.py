"""`TextModel`: the one path from text to text, and from text to scores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Callable, NamedTuple, Protocol, Sequence

import numpy as np

from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.core.batch import EOS_ID, Example, truncate_and_append_eos
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.logging import log, progress_bar
from ipu_t5.core.seeds import derive_seed
from ipu_t5.data.checks.audit import Audit, Auditor
from ipu_t5.data.grouping import Attribute
from ipu_t5.data.tables.templates import FilledText
from ipu_t5.data.truncation import shortened
from ipu_t5.decoding import Hypothesis, Prompt, SearchConfig
from ipu_t5.estimators.interface import Predictor
from ipu_t5.tokenizers.vocabulary import Vocabulary

_QUIET_SECONDS = 2  # A quick call shows no bar.


class Prediction(NamedTuple):
    """An output with its score, as `predict` returns it with `return_scores`.

    Args:
        text: The output.
        score: Its summed log-probability. In beam search, that is divided by the length penalty.
    """

    text: str
    score: float


class Scores(NamedTuple):
    """Targets, each with its summed log-probability and its length in tokens."""

    scores: list[float]
    targets: list[str]
    lengths: list[int]


class Rewriter(Protocol):
    """A model's own way from texts to predictions, which takes the place of plain decoding."""

    def rewrite(
        self,
        model: TextModel,
        texts: Sequence[str],
        options: SearchConfig,
        seed: int,
        attribute: Attribute | Sequence[Attribute] | None,
        strength: float | None,
    ) -> list[list[Prediction]]: ...


@dataclass(frozen=True)
class TextModel:
    """A network on its device, with its vocabulary and lengths. All inference goes through one."""

    step: int
    make_predictor: Callable[[Lengths], Predictor]
    vocabulary: Vocabulary
    config: InferenceConfig
    auditor: Auditor
    rewriter: Rewriter | None = None

    @property
    def lengths(self) -> Lengths:
        return self.config.lengths

    @cached_property
    def predictor(self) -> Predictor:
        return self.make_predictor(self.lengths)

    def with_lengths(self, lengths: Lengths) -> TextModel:
        """This model, with other lengths. Only a device with fixed shapes needs another predictor for them."""
        return self if lengths == self.lengths else replace(self, config=replace(self.config, lengths=lengths))

    def holding(self, subject: str, inputs: Sequence[str], targets: Sequence[str] = ()) -> TextModel:
        """This model, with lengths that cut none of the texts, unless the user gave it others."""
        if self.config.sequence_length:
            return self
        longest = Lengths(*(max(self.vocabulary.lengths(side), default=0) for side in (inputs, targets)))
        return self.with_lengths(self.lengths.holding(longest, subject))

    def predict(
        self,
        texts: Sequence[str],
        options: SearchConfig,
        seed: int,
        attribute: Attribute | Sequence[Attribute] | None = None,
        strength: float | None = None,
    ) -> list[list[Prediction]]:
        """Returns the `n_best` for each text. A blank text keeps its place, with blank predictions."""
        if self.rewriter:
            return self.rewriter.rewrite(self, texts, options, seed, attribute, strength)
        if attribute is not None or strength is not None:
            raise UserError(
                "This model wasn't trained to rewrite, so it takes no attribute or strength. "
                "Train it on a Task from ipu_t5.add_attribute_task, or leave those out."
            )
        model = self.holding("the texts to predict from", texts)
        model.audit("the texts to predict from", texts)
        filled = [index for index, text in enumerate(texts) if text.strip()]
        inputs = self._encode([texts[index] for index in filled], model.lengths.inputs)
        found = dict(zip(filled, model.generate(inputs, options, seed)))
        blank = [Hypothesis([], 0.0)] * options.n_best
        return [
            [Prediction(self.vocabulary.decode(tokens), score) for tokens, score in found.get(index, blank)]
            for index in range(len(texts))
        ]

    def generate(self, inputs: Sequence[np.ndarray], options: SearchConfig, seed: int) -> list[list[Hypothesis]]:
        prompts = [Prompt(tokens, seed=derive_seed(seed, "sample", index)) for index, tokens in enumerate(inputs)]
        return self.answer(prompts, options)

    def search(self, prompts: Sequence[Prompt], options: SearchConfig) -> list[list[Hypothesis]]:
        with progress_bar(total=len(prompts), desc="Decoding", leave=False, delay=_QUIET_SECONDS) as bar:
            return self.predictor.generate(prompts, options, bar.update)

    def answer(self, prompts: Sequence[Prompt], options: SearchConfig) -> list[list[Hypothesis]]:
        """As `search`, for outputs that reach the user, who must hear if any was cut off."""
        results = self.search(prompts, options)
        capped = sum(best.tokens[-1] != EOS_ID for best, *_ in results)
        if capped:
            log.warning(
                f"{capped} of {len(results)} outputs hit the length cap of {options.max_length} tokens and were cut "
                "off. Raise max_length, or the targets' sequence_length."
            )
        return results

    def score_texts(self, inputs: Sequence[str], targets: Sequence[str]) -> Scores:
        model = self.holding("the texts to score", inputs, targets)
        model.audit("the texts to score", inputs, targets)
        pairs = zip(self._encode(inputs, model.lengths.inputs), self._encode(targets, model.lengths.targets))
        examples = [Example(*pair) for pair in pairs]
        return Scores(model.score(examples), list(targets), [len(example.targets) for example in examples])

    def score(self, examples: Sequence[Example]) -> list[float]:
        with progress_bar(total=len(examples), desc="Scoring", leave=False, delay=_QUIET_SECONDS) as bar:
            return self.predictor.score(examples, bar.update)

    def rank(self, inputs: Sequence[np.ndarray], words: Sequence[str]) -> list[tuple[str, Hypothesis]]:
        """The likeliest of `words` for each input, with its ids and score."""
        choices = [np.array([*self.vocabulary.encode(word), EOS_ID]) for word in words]
        scores = np.reshape(
            self.score([Example(ids, choice) for ids in inputs for choice in choices]), (-1, len(words))
        )
        return [(words[i], Hypothesis(choices[i].tolist(), float(row[i]))) for row, i in zip(scores, scores.argmax(1))]

    def audit(
        self,
        subject: str,
        inputs: Sequence[str],
        targets: Sequence[str] = (),
        cap: int | None = None,
        published: bool = False,
    ) -> None:
        """Warns of text that is cut or lost, or refuses it. `cap` stands in for the targets' length."""
        lengths = self.lengths._replace(targets=cap or self.lengths.targets)
        self.auditor.report(subject, Audit(self.vocabulary, lengths).add(inputs, targets), published=published)

    def _encode(self, texts: Sequence[str], length: int) -> list[np.ndarray]:
        return [truncate_and_append_eos(self._tokens(text, length), length) for text in texts]

    def _tokens(self, text: str, length: int) -> list[int]:
        tokens = self.vocabulary.encode(text)
        if len(tokens) >= length and isinstance(text, FilledText) and not text.template.ends_in_its_field:
            return self.vocabulary.encode(shortened(text, self.vocabulary, length))
        return tokens
