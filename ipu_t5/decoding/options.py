"""The decoding options. A new one is a field of `Decoding`, and every method that decodes then takes it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Mapping

from ipu_t5.core.checks import UNSET, check_float, check_int, check_type
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.lengths import DEFAULT_LENGTH


@dataclass(frozen=True)
class Decoding:
    """How outputs are chosen: greedily, by beam search or by sampling.

    `Model.predict`, `eval`, `export` and `Validation` take one as `decoding`, and its fields as keywords, which win.

    Args:
        beam_size: Above 1, uses beam search.
        temperature: Above 0, samples.
        keep_top_k: Samples from so many of the likeliest tokens. -1 means all.
        top_p: Samples from the likeliest tokens that together hold so much of the probability.
        alpha: The exponent of beam search's length penalty, which is Mesh's: ((5 + length) / 6) ** `alpha`.
        max_length: The most tokens to write, EOS included. None means the targets' `sequence_length`, or without one
            512, or more if the training targets were longer.
    """

    beam_size: int = 1
    temperature: float = 0.0
    keep_top_k: int = -1
    top_p: float = 1.0
    alpha: float = 0.6
    max_length: int | None = None

    def __post_init__(self) -> None:
        check_int("beam_size", self.beam_size)
        check_float("temperature", self.temperature)
        check_float("alpha", self.alpha)
        if self.max_length is not None:
            check_int("max_length", self.max_length)
        if self.keep_top_k != -1:
            check_int("keep_top_k, unless it is -1 for no limit,", self.keep_top_k)
        if not 0 < check_float("top_p", self.top_p) <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        truncates = self.keep_top_k != -1 or self.top_p < 1
        if self.beam_size > 1 and (self.temperature or truncates):
            raise UserError("Beam search doesn't sample. Set beam_size=1, or leave out temperature, keep_top_k, top_p.")
        if truncates and not self.temperature:
            raise UserError("keep_top_k and top_p only affect sampling. Set a temperature too, such as 1.0.")


DEFAULT_OPTIONS: Mapping[str, Any] = {field.name: field.default for field in dataclasses.fields(Decoding)}


def with_options(decoding: Decoding | None, options: Mapping[str, Any]) -> Decoding:
    """`decoding`, or with None the defaults, and `options` in place of the fields that they name."""
    for name in options:
        if name not in DEFAULT_OPTIONS:
            raise UserError(
                f"There is no argument or decoding option {name!r}. The decoding options are "
                f"{', '.join(DEFAULT_OPTIONS)}.{did_you_mean(name, DEFAULT_OPTIONS)}"
            )
    values = dict(DEFAULT_OPTIONS) if decoding is None else options_of(check_type("decoding", decoding, Decoding))
    values.update(given_options(options))
    return Decoding(**values)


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
    as_transformers: bool = False  # Beam search follows Transformers' rules instead of Mesh's.

    def __post_init__(self) -> None:
        super().__post_init__()
        if check_int("n_best", self.n_best) > self.beam_size and not self.temperature:
            raise UserError(f"n_best={self.n_best} needs a beam_size of {self.n_best} or more, or a temperature.")

    @classmethod
    def of(cls, decoding: Decoding, target_length: int = DEFAULT_LENGTH, n_best: int = 1) -> SearchConfig:
        """The settings for `decoding`. The model's `target_length` serves where that has no `max_length`."""
        return cls(**{**options_of(decoding), "max_length": decoding.max_length or target_length}, n_best=n_best)

    @property
    def beams(self) -> int:
        """How many outputs are in progress for each input."""
        return max(self.beam_size, self.n_best)
