"""`TextModel`: a loaded model, which answers texts and rows."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Protocol, Sequence

import numpy as np

from ipu_t5.core.checks import UNSET, check_seed, checks_arguments
from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import advice, renamed_settings, setting
from ipu_t5.core.torch_defaults import torch_defaults
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.decoding.options import DEFAULT_OPTIONS, Decoding, SearchConfig, chosen_options
from ipu_t5.inference.classification import chosen_labels, label_probabilities
from ipu_t5.inference.inputs import Inputs, Texts, is_one_input, paired_texts, read_texts
from ipu_t5.inference.prediction import Prediction, Scores, as_results
from ipu_t5.inference.ranking import ranking_inputs, relevance_scores
from ipu_t5.inference.runner import ModelRunner


class Rewriter(Protocol):
    """A plug-in that a model may carry: its own way from texts to predictions, in place of plain decoding."""

    @property
    def attributes(self) -> Sequence[Attribute]:
        """What it can rewrite toward."""

    def rewrite(
        self,
        model: ModelRunner,
        texts: Sequence[str],
        options: SearchConfig,
        seed: int,
        attribute: Attribute | Sequence[Attribute] | None,
        strength: float | None,
    ) -> list[list[Prediction]]:
        """As `ModelRunner.predict`. `attribute` and `strength` are the caller's, which nothing else reads."""

    def stream(
        self,
        model: ModelRunner,
        text: str,
        options: SearchConfig,
        seed: int,
        attribute: Attribute | None,
        strength: float | None,
    ) -> Iterator[str]:
        """One text's rewrite, in as many pieces as it can. It refuses a bad request before the first is asked for."""


class TextModel:
    """A model in memory, which knows its template, labels, lengths and decoding settings. `load` makes one.

    Its methods take a string, a list of strings, or rows: dicts, a frame, or a table as an `os.PathLike`. A text gets
    the template that the model was trained with, unless it already fits it, and rows fill it from their columns.
    Several threads may use one at once.
    """

    def __init__(self, runner: ModelRunner, rewriter: Rewriter | None = None, seed: int = 0):
        self.runner = runner
        self.rewriter = rewriter
        self.seed = seed

    @checks_arguments(DEFAULT_OPTIONS)
    @torch_defaults()
    def predict(
        self,
        texts: Texts,
        decoding: Decoding | None = None,
        *,
        inputs: int | str | None = UNSET,
        attribute: Attribute | Sequence[Attribute] | None = None,
        n_best: int | None = None,
        return_scores: bool = False,
        seed: int | None = None,
        strength: float | None = None,
        **options: Any,
    ) -> Any:
        """Returns a string for one string or row, and otherwise a list with one for each, in order.

        Args:
            texts: The texts or rows.
            decoding: How outputs are chosen. None means as the model's `generation_config.json` says, or greedily.
            inputs: The column that holds the texts, or another template, as for `Dataset`. "{0}" or None means none.
            attribute: For a model trained on an attribute Task: what to rewrite toward, or a list with one for each.
            n_best: Returns a list of so many for each input, best first.
            return_scores: Returns `Prediction(text, score)` in place of each string.
            seed: For sampling. None means the run's, or 0.
            strength: How much a rewrite may change to get to `attribute`. None means 1, and 0 copies.
            **options: Any field of `Decoding`. These win.
        """
        search = self.runner.search_config(chosen_options(decoding, options), 1 if n_best is None else n_best)
        seed = self.seed if seed is None else check_seed(seed)
        prompts = self.read_inputs(texts, inputs)
        if self.rewriter:
            predictions = self.rewriter.rewrite(self.runner, prompts, search, seed, attribute, strength)
        else:
            check_no_rewriting(attribute, strength)
            predictions = self.runner.predict(prompts, search, seed)
        results = as_results(predictions, as_lists=n_best is not None, with_scores=return_scores)
        return results[0] if is_one_input(texts) else results

    @checks_arguments(DEFAULT_OPTIONS)
    def stream(
        self,
        text: str | Mapping[str, Any],
        decoding: Decoding | None = None,
        *,
        inputs: int | str | None = UNSET,
        attribute: Attribute | None = None,
        seed: int | None = None,
        strength: float | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Yields the output for one text or row as it is written, in pieces that join to what `predict` returns.

        It comes in one piece from beam search, `Infilling`, an IPU or several processes.

        Args:
            text: A string, or a dict with the template's columns.
            decoding: As for `predict`.
            inputs: As for `predict`.
            attribute: As for `predict`.
            seed: As for `predict`.
            strength: As for `predict`.
            **options: Any field of `Decoding`. These win.
        """
        if not is_one_input(text):
            raise UserError(f"stream takes one text or row, not {text!r:.80}. Use predict for several.")
        search = self.runner.search_config(chosen_options(decoding, options))
        seed = self.seed if seed is None else check_seed(seed)
        (prompt,) = self.read_inputs(text, inputs)
        if self.rewriter:
            with torch_defaults():
                pieces = self.rewriter.stream(self.runner, prompt, search, seed, attribute, strength)
            return _with_torch_defaults(pieces)
        if search.beam_size > 1 or not prompt.strip():
            arguments = {"inputs": inputs, "attribute": attribute, "seed": seed, "strength": strength, **options}
            return filter(None, [self.predict(text, decoding, **arguments)])
        check_no_rewriting(attribute, strength)
        runner, (tokens,), _ = self.runner.tokenize("the text to predict from", [prompt])
        return _with_torch_defaults(runner.stream(runner.prompts([tokens], search, seed, [prompt])[0], search))

    @checks_arguments()
    @torch_defaults()
    def classify(self, texts: Texts, labels: Sequence[str] | None = None, *, inputs: int | str | None = UNSET) -> Any:
        """Returns a dict from label to probability, likeliest first, for one string or row, or a list of such dicts.

        The probabilities are the softmax of what `score` gives the labels, so they sum to 1.

        Args:
            texts: The texts or rows.
            labels: The outputs to choose among. None means the labels that the model was trained on.
            inputs: As for `predict`.
        """
        labels = chosen_labels(labels, self.runner.config.labels)
        results = label_probabilities(self.runner, self.read_inputs(texts, inputs), labels)
        return results[0] if is_one_input(texts) else results

    @checks_arguments()
    @torch_defaults()
    def rank(
        self, query: str, documents: Texts, *, prompt: str | None = None, words: Sequence[str] | None = None
    ) -> list[float]:
        """Returns a score for each document, in the order given: the log-probability of "true" against "false".

        Args:
            query: What the documents should be relevant to.
            documents: Texts, or a table of one column.
            prompt: A template with the fields `{query}` and `{document}`. None means the one that the model was
                trained with, or else monoT5's, "Query: {query} Document: {document} Relevant:".
            words: The answer for a relevant document, and then the other. None means the model's two labels, or else
                "true" and "false". Only the first token in which they differ counts.
        """
        with renamed_settings(inputs="documents=read_texts(file, column)"):
            texts = read_texts([documents] if is_one_input(documents) else documents)
        return relevance_scores(self.runner, *ranking_inputs(self.runner, query, texts, prompt, words))

    @checks_arguments()
    @torch_defaults()
    def embed(self, texts: Texts, *, inputs: int | str | None = UNSET) -> np.ndarray:
        """Returns the mean of the encoder's output over each text's tokens, float32 `[texts, d_model]`.

        Args:
            texts: The texts or rows. One string or row gives `[d_model]`.
            inputs: As for `predict`.
        """
        embeddings = self.runner.embed(self.read_inputs(texts, inputs))
        return embeddings[0] if is_one_input(texts) else embeddings

    @checks_arguments()
    def score(self, inputs: Texts, targets: Texts, *, template: int | str | None = UNSET) -> list[float]:
        """Returns each target's summed log-probability, EOS included.

        Args:
            inputs: The texts or rows.
            targets: Texts. With k times more than inputs, each input serves k in a row. A lone one serves all.
            template: As `predict`'s `inputs`.
        """
        return self.score_targets(inputs, targets, template).scores

    @torch_defaults()
    def score_targets(self, inputs: Texts, targets: Texts, template: int | str | None = UNSET) -> Scores:
        """As `score`, with each target's text and length too."""
        choice = advice(python="targets=read_texts(file, column)", command_line="a --target_file of one column")
        with renamed_settings(inputs=choice):
            candidates = read_texts([targets] if is_one_input(targets) else targets)
        with renamed_settings(inputs=setting("template")):
            sources = self.read_inputs(inputs, template)
        return self.runner.score_texts(*paired_texts(sources, candidates))

    def read_inputs(self, texts: Texts, inputs: int | str | None = UNSET) -> list[str]:
        """A user's texts or rows, in the model's template or in `inputs`, for `ModelRunner.tokenize`."""
        return Inputs.of([texts] if is_one_input(texts) else texts).for_model(self.runner.config, inputs)


def _with_torch_defaults(pieces: Iterator[str]) -> Iterator[str]:
    """Makes each piece within `torch_defaults`, and leaves the reader's own settings in force between them."""
    yield from iter(torch_defaults()(lambda: next(pieces, "")), "")


def check_no_rewriting(attribute: object, strength: object) -> None:
    """Refuses a rewriter's arguments, for a model that has none."""
    if attribute is not None or strength is not None:
        given = setting("strength" if attribute is None else "attribute")
        raise UserError(
            f"This model wasn't trained to rewrite, so it takes no {given}. "
            "Train it on rows with attributes and a recipe, such as objective=ipu_t5.Rewriting(), or leave that out."
        )
