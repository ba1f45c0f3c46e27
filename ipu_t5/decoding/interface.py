"""What a search takes and returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Sequence

import numpy as np
from torch import Tensor

from ipu_t5.core.checks import check_float, check_int
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import DEFAULT_LENGTH


class Decoder(Protocol):
    """Next-token logits for a batch of inputs, each with one beam at first. It remembers the tokens that it got."""

    def step(self, tokens: Tensor) -> Tensor:
        """[inputs, beams] -> float32 [inputs, beams, vocab_size], which the search may overwrite"""

    def select(self, inputs: Tensor, beams: Tensor) -> None:
        """Keeps only `inputs` [kept], in rising order. Their new beams continue the old `beams` [kept, new beams]."""


class Prompt(NamedTuple):
    inputs: np.ndarray
    prefix: Sequence[int] = ()  # Forced on the decoder, and left out of the output.
    seed: int = 0  # Each prompt has its own, so that its samples don't depend on the batch that it falls in.
    attribute: int = 0  # The index of the attribute to write in, for a network with attribute embeddings.


class Hypothesis(NamedTuple):
    tokens: list[int]  # Ends with EOS, unless the length cap cut it off.
    score: float  # The summed log-probability. In beam search, it is divided by the length penalty.


@dataclass(frozen=True)
class Decoding:
    beam_size: int = 1
    temperature: float = 0.0
    keep_top_k: int = -1
    top_p: float = 1.0
    alpha: float = 0.6
    max_length: int = DEFAULT_LENGTH
    n_best: int = 1
    as_transformers: bool = False  # Beam search follows Transformers' rules instead of Mesh's.

    def __post_init__(self) -> None:
        for name in ("beam_size", "max_length", "n_best"):
            check_int(name, getattr(self, name))
        check_float("temperature", self.temperature)
        check_float("alpha", self.alpha)
        if self.keep_top_k != -1:
            check_int("keep_top_k, unless it is -1 for no limit,", self.keep_top_k)
        if not 0 < check_float("top_p", self.top_p) <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        truncates = self.keep_top_k != -1 or self.top_p < 1
        if self.beam_size > 1 and (self.temperature or truncates):
            raise UserError("Beam search doesn't sample. Set beam_size=1, or leave out temperature, keep_top_k, top_p.")
        if truncates and not self.temperature:
            raise UserError("keep_top_k and top_p only affect sampling. Set a temperature too, such as 1.0.")
        if self.n_best > self.beam_size and not self.temperature:
            raise UserError(f"n_best={self.n_best} needs a beam_size of {self.n_best} or more, or a temperature.")

    @property
    def beams(self) -> int:
        """How many outputs are in progress for each input."""
        return max(self.beam_size, self.n_best)


def best_first(hypotheses: Sequence[Hypothesis]) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)
