"""The logits processors behind `repetition_penalty`, `no_repeat_ngram_size` and `min_length`, as Transformers has them.

Each takes one input's beams, [beams, tokens so far], which begin with the start token, and their scores,
[beams, vocab_size]. It may change the scores in place.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ipu_t5.decoding.logits import LogitsProcessor
from ipu_t5.decoding.options import Decoding


@dataclass(frozen=True)
class RepetitionPenalty:
    """Makes each token that a beam has less likely: a positive score is divided, and a negative one multiplied."""

    penalty: float

    def __call__(self, beams: Tensor, scores: Tensor) -> Tensor:
        seen = scores.gather(1, beams)
        return scores.scatter_(1, beams, torch.where(seen < 0, seen * self.penalty, seen / self.penalty))


@dataclass(frozen=True)
class NoRepeatNGram:
    """Rules out each token that would complete a run of `size` tokens that its beam already has."""

    size: int

    def __call__(self, beams: Tensor, scores: Tensor) -> Tensor:
        length = beams.shape[1]
        if length < self.size:
            return scores
        ngrams = beams.unfold(1, self.size, 1)  # [beams, length - size + 1, size]
        would_repeat = (ngrams[:, :, :-1] == beams[:, None, length - self.size + 1 :]).all(2)
        penalties = scores.new_zeros(would_repeat.shape).masked_fill_(would_repeat, -torch.inf)
        return scores.scatter_add_(1, ngrams[:, :, -1], penalties)


@dataclass(frozen=True)
class MinLength:
    """Rules out EOS until a beam has `length` tokens."""

    length: int
    eos_id: int

    def __call__(self, beams: Tensor, scores: Tensor) -> Tensor:
        if beams.shape[1] < self.length:
            scores[:, self.eos_id] = -torch.inf
        return scores


def processors_for(options: Decoding, prefix_length: int, eos_id: int) -> list[LogitsProcessor]:
    """The processors that `options` ask for, in Transformers' order: the built-in ones, and then the user's."""
    processors: list[LogitsProcessor] = []
    if options.repetition_penalty != 1:
        processors.append(RepetitionPenalty(options.repetition_penalty))
    if options.no_repeat_ngram_size:
        processors.append(NoRepeatNGram(int(options.no_repeat_ngram_size)))
    if options.min_length > 1:
        processors.append(MinLength(prefix_length + options.min_length, eos_id))
    return [*processors, *options.logits_processors]
