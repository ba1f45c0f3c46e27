"""`ModelRunner`, which tokenizes texts and runs a network on them, for `TextModel`, evaluation and validation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.core.batch import Example
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.logging import log, progress_bar
from ipu_t5.core.seeds import derive_seed
from ipu_t5.core.setting_names import setting
from ipu_t5.data.checks.text_policy import Audit, Auditor
from ipu_t5.data.tables.templates import FilledText
from ipu_t5.data.truncation import truncate_fields
from ipu_t5.decoding.options import DEFAULT_OPTIONS, SearchConfig
from ipu_t5.decoding.search import Hypothesis, Prompt
from ipu_t5.decoding.trie import Trie
from ipu_t5.estimators.interface import Predictor
from ipu_t5.inference.constraints import constrained, processor_of
from ipu_t5.inference.prediction import Prediction, Scores
from ipu_t5.tokenizers.vocabulary import Vocabulary

_QUIET_SECONDS = 2  # A quick call shows no bar.


class Tokenized(NamedTuple):
    """Texts as ids that end as the model's training examples did, with the model whose lengths they fit."""

    model: ModelRunner
    inputs: list[np.ndarray]
    targets: list[np.ndarray]


@dataclass(frozen=True)
class ModelRunner:
    """A network on its device, with its vocabulary and lengths. Its texts are in the model's template already.

    Attributes:
        step: The step that its weights are at.
        make_predictor: Puts the network on its device, for rows of the given lengths.
        config: Its templates, labels and lengths.
        auditor: Warns of text that is cut or lost, or refuses it.
    """

    step: int
    make_predictor: Callable[[Lengths], Predictor]
    vocabulary: Vocabulary
    config: InferenceConfig
    auditor: Auditor

    @property
    def lengths(self) -> Lengths:
        return self.config.lengths

    @cached_property
    def predictor(self) -> Predictor:
        return self.make_predictor(self.lengths)

    def with_lengths(self, lengths: Lengths) -> ModelRunner:
        """This model, with other lengths. Only a device with fixed shapes needs another predictor for them."""
        return self if lengths == self.lengths else replace(self, config=replace(self.config, lengths=lengths))

    def search_config(self, options: Mapping[str, Any], n_best: int = 1) -> SearchConfig:
        """The search for a call that gave these `options`. The others are the model's own."""
        search = self.config.search_config(options, n_best)
        if search.beam_size == 1 and options.get("alpha", DEFAULT_OPTIONS["alpha"]) != DEFAULT_OPTIONS["alpha"]:
            message = f"Only beam search uses {setting('alpha')}. Set a {setting('beam_size')} too, such as 4."
            if self.auditor.once(message):
                log.warning(message)
        return search

    def predict(self, texts: Sequence[str], options: SearchConfig, seed: int) -> list[list[Prediction]]:
        """Returns the `n_best` for each text. A blank text keeps its place, with blank predictions."""
        model, inputs, _ = self.tokenize("the texts to predict from", texts)
        not_blank = [index for index, text in enumerate(texts) if text.strip()]
        found = model.generate([inputs[i] for i in not_blank], options, seed, [texts[i] for i in not_blank])
        hypotheses = dict(zip(not_blank, found))
        blank = [Hypothesis([], 0.0)] * options.n_best
        return [
            [Prediction(self.vocabulary.decode(tokens), score) for tokens, score in hypotheses.get(index, blank)]
            for index in range(len(texts))
        ]

    def tokenize(self, subject: str, inputs: Sequence[str], targets: Sequence[str] = ()) -> Tokenized:
        """Encodes each text once, and warns of what is cut or lost, or refuses it. `subject` names the texts.

        The lengths grow to fit them, unless the user gave a `sequence_length`.
        """
        input_ids = [self.vocabulary.encode(text) for text in inputs]
        target_ids = [self.vocabulary.encode(text) for text in targets]
        input_lengths = [len(ids) + self._special_length("inputs") for ids in input_ids]
        target_lengths = [len(ids) + self._special_length("targets") for ids in target_ids]
        lengths = self.lengths
        if not self.config.sequence_length:
            lengths = lengths.grown_to_fit(
                Lengths(max(input_lengths, default=0), max(target_lengths, default=0)), subject
            )

        audit = Audit(self.vocabulary, lengths)
        for side, texts, counts in ((audit.inputs, inputs, input_lengths), (audit.targets, targets, target_lengths)):
            side.lengths.update(counts)
            side.add_characters(texts)
        self.auditor.report_call(subject, audit)

        return Tokenized(
            self.with_lengths(lengths),
            [self._truncate(text, ids, lengths.inputs, "inputs") for text, ids in zip(inputs, input_ids)],
            [self._truncate(text, ids, lengths.targets, "targets") for text, ids in zip(targets, target_ids)],
        )

    def prompts(
        self, inputs: Sequence[np.ndarray], options: SearchConfig, seed: int, texts: Sequence[str]
    ) -> list[Prompt]:
        """The prompt for each input, which is the ids of one of `texts`. Each samples with a seed of its own."""
        prompts = [Prompt(tokens, seed=derive_seed(seed, "sample", index)) for index, tokens in enumerate(inputs)]
        return constrained(prompts, texts, options, self.vocabulary, self.config.templates)

    def generate(
        self, inputs: Sequence[np.ndarray], options: SearchConfig, seed: int, texts: Sequence[str], task: str = ""
    ) -> list[list[Hypothesis]]:
        """The `n_best` outputs for each input, as ids. A `task`'s are counted apart, for the warning of the cap."""
        return self.search(self.prompts(inputs, options, seed, texts), options, task=task)

    def stream(self, prompt: Prompt, options: SearchConfig) -> Iterator[str]:
        """Yields one prompt's greedy or sampled output, in pieces."""
        tokens: list[int] = []
        sent = 0
        for tokens in self.predictor.stream(prompt, options):
            text = settled_text(self.vocabulary, tokens)
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)
        self.checked(prompt, [Hypothesis(tokens, 0.0)])
        self._warn_if_cut([prompt], [tokens], options)
        if rest := self.vocabulary.decode(tokens)[sent:]:
            yield rest

    def search(
        self, prompts: Sequence[Prompt], options: SearchConfig, *, warn_if_cut: bool = True, task: str = ""
    ) -> list[list[Hypothesis]]:
        """Decodes prompts. `warn_if_cut` is for outputs that reach the user, who must hear if any hit `max_length`."""
        with progress_bar(total=len(prompts), desc="Decoding", leave=False, delay=_QUIET_SECONDS) as bar:
            results = self.predictor.generate(prompts, options, bar.update)
        results = list(map(self.checked, prompts, results))
        if warn_if_cut:
            self._warn_if_cut(prompts, [best.tokens for best, *_ in results], options, task)
        return results

    def score_texts(self, inputs: Sequence[str], targets: Sequence[str]) -> Scores:
        """Scores each target, given its input."""
        model, input_ids, target_ids = self.tokenize("the texts to score", inputs, targets)
        examples = [Example(*pair) for pair in zip(input_ids, target_ids)]
        return Scores(model.score(examples), list(targets), [len(example.targets) for example in examples])

    def score(self, examples: Sequence[Example]) -> list[float]:
        """The summed log-probability of each example's target."""
        with progress_bar(total=len(examples), desc="Scoring", leave=False, delay=_QUIET_SECONDS) as bar:
            return self.predictor.score(examples, bar.update)

    def score_labels(self, inputs: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each input, the summed log-probability of each of `labels`. The encoder runs once for an input."""
        with progress_bar(total=len(inputs), desc="Scoring", leave=False, delay=_QUIET_SECONDS) as bar:
            return self.predictor.score_labels([Prompt(tokens) for tokens in inputs], Trie(labels), bar.update)

    def label_ids(self, labels: Sequence[str], argument: str) -> list[np.ndarray]:
        """Each label's ids, cut as targets are. Two with the same ids are refused. `argument` is what gives labels."""
        length = self.lengths.targets if self.config.sequence_length else None
        targets = [self._sequence(self.vocabulary.encode(label), length, "targets") for label in labels]
        seen: dict[bytes, str] = {}
        for label, ids in zip(labels, targets):
            if (other := seen.setdefault(ids.tobytes(), label)) != label:
                is_cut = self.vocabulary.encode(label) != self.vocabulary.encode(other)
                cause = f"sequence_length cuts both to {len(ids)} tokens" if is_cut else "vocabulary spells them alike"
                raise UserError(
                    f"This model can't tell the labels {other!r:.60} and {label!r:.60} apart, since its {cause}. "
                    f"Give {setting(argument)} without one of them, or in other words."
                )
        return targets

    def rank_labels(self, inputs: Sequence[np.ndarray], labels: Sequence[str]) -> list[tuple[str, Hypothesis]]:
        """The likeliest of `labels` for each input, with its ids and score."""
        ids = self.label_ids(labels, "rank_labels")
        best = [(int(row.argmax()), float(row.max())) for row in self.score_labels(inputs, ids)]
        return [(labels[index], Hypothesis(ids[index].tolist(), score)) for index, score in best]

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """The mean of the encoder's output over each text's tokens, float32 [texts, d_model]."""
        model, inputs, _ = self.tokenize("the texts to embed", texts)
        with progress_bar(total=len(inputs), desc="Encoding", leave=False, delay=_QUIET_SECONDS) as bar:
            return model.predictor.embed([Prompt(tokens) for tokens in inputs], bar.update)

    def checked(self, prompt: Prompt, found: list[Hypothesis]) -> list[Hypothesis]:
        """The outputs that fit the prompt's constraint. An error names the input, which may be one of a million."""
        processor = processor_of(prompt)
        try:
            return processor.checked(found) if processor else found
        except UserError as error:
            raise UserError(f"{error} Its input is {self.vocabulary.decode(prompt.inputs.tolist())!r:.200}.") from None

    def was_cut(self, prompt: Prompt, tokens: Sequence[int]) -> bool:
        """Whether the length cap ended this output sooner than the model would have."""
        processor = processor_of(prompt)
        return processor.was_closed(tokens) if processor else tokens[-1] != self.vocabulary.eos_id

    def _warn_if_cut(
        self, prompts: Sequence[Prompt], outputs: Sequence[list[int]], options: SearchConfig, task: str = ""
    ) -> None:
        if cut := sum(map(self.was_cut, prompts, outputs)):
            fate = "closed early, which leaves them valid but incomplete" if options.constraint else "cut off"
            problem = f"outputs hit the length cap of {options.max_length} tokens and were {fate}"
            if self.auditor.is_news(cut, problem, (task, self.step)):
                remedy = self.auditor.once(f" Raise {setting('max_length')}, or train for longer.")
                log.warning(f"{cut} of {len(outputs)} {problem}.{remedy}")

    def _truncate(self, text: str, ids: list[int], length: int, feature: str) -> np.ndarray:
        """The text's `ids` within `length`, with any EOS. A template keeps its own words, and its fields are cut."""
        is_long = len(ids) + self._special_length(feature) > length
        if is_long and isinstance(text, FilledText) and not text.template.ends_in_its_field:
            ids = self.vocabulary.encode(truncate_fields(text, self.vocabulary, length))
        return self._sequence(ids, length, feature)

    def _special_length(self, feature: str) -> int:
        return self.vocabulary.special_length - (feature in self.config.without_eos)

    def _sequence(self, ids: list[int], length: int | None, feature: str) -> np.ndarray:
        """As `Vocabulary.sequence`, with no EOS if the model's Tasks had none. An empty text needs it all the same."""
        if ids and feature in self.config.without_eos:
            return self.vocabulary.sequence(ids)[:-1][:length]
        return self.vocabulary.sequence(ids, length)


def settled_text(vocabulary: Vocabulary, tokens: Sequence[int]) -> str:
    """The part of an unfinished output's text that no later token can change.

    A character may take several tokens, and reads as U+FFFD until its last. Some decoders drop a space before
    punctuation.
    """
    return vocabulary.decode(tokens).rstrip("\ufffd ")
