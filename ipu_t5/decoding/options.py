"""The decoding options. A new one is a field of `Decoding`, and every method that decodes then takes it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Sequence

from ipu_t5.core.checks import UNSET, check_choice, check_float, check_int, check_keywords, check_type
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import DEFAULT_LENGTH, MAX_GIVEN_LENGTH
from ipu_t5.core.setting_names import setting
from ipu_t5.decoding.schemas import schema_text

MAX_BEAMS = 1024  # The most outputs in progress for one input: a beam_size, or an n_best.
CONSTRAINTS = ("choices", "regex", "json_schema")
_MAX_ALPHA = 50  # Past about 70, the penalty of the longest output overflows.
_MAX_PENALTY = 1e6
_MIN_TEMPERATURE = 1e-30  # Logits are divided by it, and mustn't overflow.


@dataclass(frozen=True)
class Decoding:
    """How outputs are chosen: greedily, by beam search or by sampling.

    `predict`, `stream`, `eval`, `export` and `Validation` take one as `decoding`, in place of the model's own settings.
    They take its fields as keywords too, which win over either.

    Args:
        beam_size: Above 1, uses beam search.
        temperature: Above 0, samples.
        keep_top_k: Samples from so many of the likeliest tokens. -1 means all.
        top_p: Samples from the likeliest tokens that together hold so much of the probability.
        alpha: The exponent of beam search's length penalty, which is Mesh's: ((5 + length) / 6) ** `alpha`.
        max_length: The most tokens to write, EOS included. None means the targets' `sequence_length`, or without one
            512, or more if the training targets were longer.
        min_length: The fewest tokens to write, EOS included.
        no_repeat_ngram_size: Above 0, no run of so many tokens comes twice in an output.
        repetition_penalty: Above 1, makes each token less likely once it has been written. 1.2 is mild.
        choices: Holds each output to one of these texts. This and the next two need the extra `structured`.
        regex: Holds each output to this regular expression, as a whole.
        json_schema: Holds each output to this JSON Schema: a dict, JSON text, a file or a Pydantic class.
        extractive: Makes each of the schema's free strings a span of the input, so that no value is made up.
        draft: Whether greedy decoding guesses that the output goes on as its input does, and checks several tokens in
            one step. That changes no output. "auto" does so while an output is copying and the step has room to spare,
            "input" wherever it can, and "none" never.
        as_transformers: Beam search follows Transformers' rules. Its length penalty is then length ** `alpha`.
        early_stopping: Beam search ends as soon as it has enough outputs, though an open beam might yet beat them.
        logits_processors: Your own functions, such as Transformers' `LogitsProcessor`s. At each step, each takes one
            input's tokens so far, [beams, tokens], and their next token's scores, [beams, vocab_size], to new scores.
    """

    beam_size: int = 1
    temperature: float = 0.0
    keep_top_k: int = -1
    top_p: float = 1.0
    alpha: float = 0.6
    max_length: int | None = None
    min_length: int = 0
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    choices: Sequence[str] | None = None
    regex: str | None = None
    json_schema: Any = None
    extractive: bool = False
    draft: str = "auto"
    as_transformers: bool = False
    early_stopping: bool = False
    logits_processors: Sequence[Callable[..., Any]] = ()

    def __post_init__(self) -> None:
        check_int("beam_size", self.beam_size, maximum=MAX_BEAMS)
        if check_float("temperature", self.temperature):
            check_float("temperature", self.temperature, _MIN_TEMPERATURE)
        check_float("alpha", self.alpha, below=_MAX_ALPHA)
        if self.max_length is not None:
            check_int("max_length", self.max_length, maximum=MAX_GIVEN_LENGTH)
        check_int("min_length", self.min_length, 0, MAX_GIVEN_LENGTH)
        check_int("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, MAX_GIVEN_LENGTH)
        check_float("repetition_penalty", self.repetition_penalty, 1 / _MAX_PENALTY, _MAX_PENALTY)
        check_type("as_transformers", self.as_transformers, bool)
        check_type("early_stopping", self.early_stopping, bool)
        processors = self.logits_processors
        if not isinstance(processors, (list, tuple)) or not all(map(callable, processors)):
            raise UserError(f"logits_processors must be a list of functions, not {processors!r:.80}.")
        object.__setattr__(self, "logits_processors", tuple(processors))
        if self.keep_top_k != -1:
            check_int(f"{setting('keep_top_k')}, unless it is -1 for no limit,", self.keep_top_k)
        if not 0 < check_float("top_p", self.top_p) <= 1:
            raise UserError(f"{setting('top_p')} must be above 0 and at most 1, not {self.top_p!r}.")
        if check_choice("draft", self.draft, ("auto", "input", "none")) == "input" and (
            self.beam_size > 1 or self.temperature
        ):
            raise UserError(f"Only greedy decoding takes drafts. Leave out {setting('draft', 'input')}.")
        changed = changed_options(self)
        sampling = " and ".join(setting(name) for name in ("temperature", "keep_top_k", "top_p") if name in changed)
        if sampling and self.beam_size > 1:
            raise UserError(f"Beam search doesn't sample. Set {setting('beam_size', 1)}, or leave out {sampling}.")
        if sampling and not self.temperature:
            raise UserError(f"Only sampling uses {sampling}. Set a {setting('temperature')} too, such as 1.0.")
        self._check_constraint()

    @property
    def constraint(self) -> str | None:
        """The name of whichever of `choices`, `regex` and `json_schema` is set."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def _check_constraint(self) -> None:
        if len(given := [setting(name) for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise UserError(f"Give only one of {' and '.join(given)}.")
        if check_type("extractive", self.extractive, bool) and self.json_schema is None:
            raise UserError(f"{setting('extractive')} needs a {setting('json_schema')}, whose strings it limits.")
        if (choices := self.choices) is not None:
            if not (isinstance(choices, (list, tuple)) and choices and all(isinstance(x, str) for x in choices)):
                raise UserError(f"{setting('choices')} must be a list of strings, not {choices!r:.80}.")
            object.__setattr__(self, "choices", tuple(choices))
        if self.regex is not None:
            check_type("regex", self.regex, str)
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", schema_text(self.json_schema))


DEFAULT_OPTIONS: Mapping[str, Any] = {field.name: field.default for field in dataclasses.fields(Decoding)}


def with_options(decoding: Decoding | None, options: Mapping[str, Any]) -> Decoding:
    """`decoding`, or with None the defaults, and `options` in place of the fields that they name."""
    return Decoding(**{**DEFAULT_OPTIONS, **chosen_options(decoding, options)})


def chosen_options(decoding: Decoding | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a call chose: its keywords, over its `decoding`, which stands for every field."""
    check_keywords("Decoding", options, DEFAULT_OPTIONS)
    values = {} if decoding is None else options_of(check_type("decoding", decoding, Decoding))
    return {**values, **given_options(options)}


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that have a value. None is one only where it is the default, as for `max_length`."""
    return {
        name: value
        for name, value in options.items()
        if value is not UNSET and (value is not None or DEFAULT_OPTIONS.get(name) is None)
    }


def options_of(decoding: Decoding) -> dict[str, Any]:
    """The fields of `Decoding`, by name."""
    return {name: getattr(decoding, name) for name in DEFAULT_OPTIONS}


def changed_options(decoding: Decoding) -> dict[str, Any]:
    """The options that differ from the defaults."""
    return {name: value for name, value in options_of(decoding).items() if value != DEFAULT_OPTIONS[name]}


@dataclass(frozen=True)
class SearchConfig(Decoding):
    """A search's settings: a `Decoding` whose `max_length` is settled, and what its caller adds."""

    max_length: int = DEFAULT_LENGTH
    n_best: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if check_int("n_best", self.n_best, maximum=MAX_BEAMS) > self.beam_size and not self.temperature:
            raise UserError(
                f"{setting('n_best', self.n_best)} needs a {setting('beam_size')} of {self.n_best} or more, "
                f"or a {setting('temperature')}."
            )

    @classmethod
    def of(cls, options: Mapping[str, Any], target_length: int = DEFAULT_LENGTH, n_best: int = 1) -> SearchConfig:
        """The settings for these `options`. The model's `target_length` serves where they have no `max_length`."""
        if options.get("max_length") is None:
            options = {**options, "max_length": min(target_length, MAX_GIVEN_LENGTH)}
        return cls(**options, n_best=n_best)

    @property
    def beams(self) -> int:
        """How many outputs are in progress for each input."""
        return max(self.beam_size, self.n_best)
