"""A step's logits, and the ways to pick tokens from them: the likeliest few, or a draw."""

from __future__ import annotations

import abc
from typing import Callable, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ipu_t5.decoding.options import Decoding

# As in Transformers: from one input's beams, [beams, tokens so far], and their scores, [beams, vocab_size], to scores.
LogitsProcessor = Callable[[Tensor, Tensor], Tensor]

_BLOCK = 128  # The tokens that `top` takes one maximum over.

# The logits in one draw of samples. Each takes about 50 bytes there.
_MAX_CPU_LOGITS = 2**20
_MAX_GPU_LOGITS = 2**24


class TokenFilter(abc.ABC):
    """A logits processor that only rules tokens out. Greedy search skips it at a step if it allows the likeliest."""

    @abc.abstractmethod
    def __call__(self, beams: Tensor, scores: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def allows(self, beam: Sequence[int], token: int) -> bool:
        """Whether `token` may follow a lone beam."""


class Logits(NamedTuple):
    """The logits of a step's rows, with each row's likeliest tokens, best first."""

    values: Tensor  # float32 [rows, vocab_size]
    normalizers: Tensor  # [rows]: a logit less this is a log-probability.
    best_ids: np.ndarray  # [rows, count]
    best_log_probs: np.ndarray  # [rows, count]

    @classmethod
    def of(cls, values: Tensor, count: int) -> Logits:
        """Finds the `count` likeliest tokens in each row of `values`."""
        best, ids = top(values, count)
        log_sums = (values - best[:, :1]).exp_().sum(1).log_()
        log_probs = best - best[:, :1] - log_sums[:, None]
        return cls(values, best[:, 0] + log_sums, ids.cpu().numpy(), log_probs.cpu().numpy())


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest of `scores`, [rows, vocab_size], and their ids, [rows, count] each, best first."""
    rows, vocab_size = scores.shape
    if vocab_size <= 2 * count * _BLOCK:
        return _top(scores, min(count, vocab_size))
    # On a CPU, a maximum is ten times faster than its index. The best tokens lie in the blocks with the best maxima.
    if vocab_size % _BLOCK:
        scores = F.pad(scores, (0, -vocab_size % _BLOCK), value=-torch.inf)
    blocks = scores.unflatten(1, (-1, _BLOCK))
    chosen = _top(blocks.amax(2), count)[1]  # [rows, count]
    best, within = _top(blocks[torch.arange(rows, device=chosen.device)[:, None], chosen].flatten(1), count)
    return best, (chosen.gather(1, within // _BLOCK) * _BLOCK + within % _BLOCK).clamp_(max=vocab_size - 1)


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # `max` takes the first of equals, as Transformers' greedy search does. `topk` takes any.
    values, indices = scores.max(1, keepdim=True) if count == 1 else scores.topk(count)
    return values, indices


def draw(scores: Tensor, rows: np.ndarray, uniform: np.ndarray, options: Decoding) -> np.ndarray:
    """A token for each of these `rows` of `scores`, found by inverting its cumulative distribution at `uniform`."""
    size = max(1, (_MAX_GPU_LOGITS if scores.is_cuda else _MAX_CPU_LOGITS) // scores.shape[1])
    chunks = zip(*(torch.as_tensor(array, device=scores.device).split(size) for array in (rows, uniform)))
    return torch.cat([_draw(scores[indices], points, options) for indices, points in chunks]).cpu().numpy()


def _draw(scores: Tensor, uniform: Tensor, options: Decoding) -> Tensor:
    ids = None
    if options.keep_top_k != -1 or options.top_p < 1:
        vocab_size = scores.shape[1]
        scores, ids = scores.topk(vocab_size if options.keep_top_k == -1 else min(options.keep_top_k, vocab_size))
    probabilities = (scores.double() / options.temperature).softmax(1)
    if options.top_p < 1:
        before = probabilities.cumsum(1) - probabilities
        probabilities = probabilities.masked_fill(before >= options.top_p, 0)
    cumulative = probabilities.cumsum(1)
    index = (cumulative <= uniform[:, None] * cumulative[:, -1:]).sum(1, keepdim=True)
    return (index if ids is None else ids.gather(1, index))[:, 0]
