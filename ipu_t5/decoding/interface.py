"""What a search takes and returns."""

from __future__ import annotations

from typing import NamedTuple, Protocol, Sequence

import numpy as np
from torch import Tensor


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


def best_first(hypotheses: Sequence[Hypothesis]) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)
