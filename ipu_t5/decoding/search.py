"""Greedy decoding, sampling and beam search, over any source of logits."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ipu_t5.decoding.options import SearchConfig
from ipu_t5.models.architecture import Architecture

_BLOCK = 128  # The tokens that `topk_log_probs` takes one maximum over.

# The logits in one draw of samples. Each takes about 50 bytes there.
_MAX_CPU_LOGITS = 2**20
_MAX_GPU_LOGITS = 2**24


class Decoder(Protocol):
    """A source of next-token logits for a batch of inputs, each with one beam at first.

    It remembers the tokens that it was given, usually in a KV cache.
    """

    def step(self, tokens: Tensor) -> Tensor:
        """[inputs, beams] -> float32 [inputs, beams, vocab_size], which the search may overwrite"""

    def select(self, inputs: Tensor, beams: Tensor) -> None:
        """Keeps only `inputs` [kept], in rising order. Their new beams continue the old `beams` [kept, new beams]."""


class Prompt(NamedTuple):
    """One input to decode."""

    inputs: np.ndarray
    prefix: Sequence[int] = ()  # Forced on the decoder, and left out of the output.
    seed: int = 0  # Each prompt has its own, so that its samples don't depend on the batch that it falls in.
    attribute: int = 0  # The index of the attribute to write in, for a network with attribute embeddings.


class Hypothesis(NamedTuple):
    """One output of a search."""

    tokens: list[int]  # Ends with EOS, unless the length cap cut it off.
    score: float  # The summed log-probability. In beam search, it is divided by the length penalty.


def decode(
    decoder: Decoder, prompts: Sequence[Prompt], options: SearchConfig, architecture: Architecture
) -> list[list[Hypothesis]]:
    """Returns `options.n_best` outputs for each prompt, best first. The prompts' prefixes must be of one length."""
    start_id = architecture.decoder_start_token_id
    forced = torch.as_tensor(np.array([[start_id, *prompt.prefix] for prompt in prompts]), dtype=torch.int64)
    for position in range(forced.shape[1] - 1):
        decoder.step(forced[:, position, None])
    search = beam_search if options.beam_size > 1 else sample
    return search(decoder, forced[:, -1:], prompts, options, architecture.eos_token_id)


def sample(
    decoder: Decoder, tokens: Tensor, prompts: Sequence[Prompt], options: SearchConfig, eos_id: int
) -> list[list[Hypothesis]]:
    """Greedy decoding, or `n_best` independent samples for each input. It continues from `tokens`, [inputs, 1]."""
    shape = (len(prompts), options.n_best)
    outputs = torch.zeros(*shape, options.max_length, dtype=torch.int64)
    lengths = torch.zeros(shape, dtype=torch.int64)
    scores = torch.zeros(shape, dtype=torch.float32)
    generators = [np.random.default_rng(prompt.seed) for prompt in prompts]
    live = torch.arange(len(prompts))  # The inputs that still have an open sample.
    is_open = torch.ones(shape, dtype=torch.bool)  # [live, samples]

    for position in range(options.max_length):
        beams = tokens.shape[1]
        logits = decoder.step(tokens).expand(-1, options.n_best, -1)
        if options.temperature:
            uniform = np.array([generators[index].random(options.n_best) for index in live.tolist()])
            log_probs, chosen = _draw_in_chunks(logits, torch.as_tensor(uniform, device=logits.device), options)
        else:
            log_probs, chosen = (tensor[..., 0] for tensor in topk_log_probs(logits, 1))
        tokens = chosen.cpu()
        outputs[live, :, position] = tokens
        lengths[live] += is_open
        scores[live] += log_probs.cpu().masked_fill(~is_open, 0)

        is_open = is_open & (tokens != eos_id)
        kept = is_open.any(1).nonzero()[:, 0]
        if not len(kept):
            break
        if len(kept) < len(live) or beams < options.n_best:
            decoder.select(kept, (torch.arange(options.n_best) % beams).expand(len(kept), -1))
            live, is_open, tokens = live[kept], is_open[kept], tokens[kept]

    return [
        _best_first([Hypothesis(ids[:length].tolist(), float(score)) for ids, length, score in zip(*per_input)])
        for per_input in zip(outputs, lengths, scores)
    ]


def _draw_in_chunks(logits: Tensor, uniform: Tensor, options: SearchConfig) -> tuple[Tensor, Tensor]:
    """Returns log-probabilities and tokens, [inputs, samples] each."""
    max_logits = _MAX_GPU_LOGITS if logits.is_cuda else _MAX_CPU_LOGITS
    rows = max(1, max_logits // logits[0].numel())
    log_probs = logits.new_empty(uniform.shape)
    chosen = torch.empty_like(uniform, dtype=torch.int64)
    for start in range(0, len(logits), rows):
        chunk = slice(start, start + rows)
        chosen[chunk] = _draw(logits[chunk], uniform[chunk], options)
        log_probs[chunk] = logits[chunk].log_softmax(-1).gather(-1, chosen[chunk, :, None])[..., 0]
    return log_probs, chosen


def _draw(logits: Tensor, uniform: Tensor, options: SearchConfig) -> Tensor:
    """Picks a token for each of [inputs, samples], by inverting the cumulative distribution at `uniform`."""
    ids = None
    if options.keep_top_k != -1 or options.top_p < 1:
        vocab_size = logits.shape[-1]
        logits, ids = logits.topk(vocab_size if options.keep_top_k == -1 else min(options.keep_top_k, vocab_size))
    probabilities = (logits.double() / options.temperature).softmax(-1)
    if options.top_p < 1:
        before = probabilities.cumsum(-1) - probabilities
        probabilities = probabilities.masked_fill(before >= options.top_p, 0)
    cumulative = probabilities.cumsum(-1)
    index = (cumulative <= uniform[..., None] * cumulative[..., -1:]).sum(-1, keepdim=True)
    return (index if ids is None else ids.gather(-1, index))[..., 0]


def beam_search(
    decoder: Decoder, tokens: Tensor, prompts: Sequence[Prompt], options: SearchConfig, eos_id: int
) -> list[list[Hypothesis]]:
    """Beam search, by Mesh TensorFlow's rules or by Transformers'. It continues from `tokens`, [inputs, 1]."""
    finished: list[list[Hypothesis]] = [[] for _ in prompts]
    live = list(range(len(prompts)))  # The inputs whose result may still change.
    totals = torch.zeros(len(prompts), 1, dtype=torch.float32)  # [live, beams]: summed log-probabilities
    sequences = torch.zeros(len(prompts), 1, 0, dtype=torch.int64)  # [live, beams, length]
    # In Transformers only a candidate within the beam may finish, and a search goes on until it has a beam of them.
    may_finish = options.beam_size if options.as_transformers else None
    wanted = options.beam_size if options.as_transformers else options.n_best

    for length in range(1, options.max_length + 1):
        # Twice the beam, so that a full beam remains even if every old beam ends here.
        totals, parents, tokens = _best_extensions(decoder.step(tokens), totals, 2 * options.beam_size)
        rows = torch.arange(len(live))[:, None]
        sequences = torch.cat([sequences[rows, parents], tokens[..., None]], -1)

        ends = (tokens == eos_id) | (length == options.max_length)
        for row, candidate in (ends & totals.isfinite())[:, :may_finish].nonzero().tolist():
            score = float(totals[row, candidate]) / _length_penalty(length, options)
            found = [*finished[live[row]], Hypothesis(sequences[row, candidate].tolist(), score)]
            finished[live[row]] = _best_first(found)[:wanted]

        totals, survivors = totals.masked_fill(ends, -math.inf).topk(min(options.beam_size, totals.shape[1]))
        still_open = [
            row
            for row, (index, best) in enumerate(zip(live, totals[:, 0].tolist()))
            if _can_improve(finished[index], best, length, prompts[index], options)
        ]
        if not still_open:
            break
        kept = torch.tensor(still_open)
        chosen = (kept[:, None], survivors[kept])
        decoder.select(kept, parents[chosen])
        live = [live[row] for row in still_open]
        totals = totals[kept]
        sequences, tokens = sequences[chosen], tokens[chosen]

    return [found[: options.n_best] for found in finished]


def _length_penalty(length: float, options: SearchConfig) -> float:
    return (length if options.as_transformers else (5 + length) / 6) ** options.alpha


def _best_extensions(logits: Tensor, totals: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The likeliest one-token extensions of each input's beams: totals, parent beams and tokens, [live, count] each."""
    log_probs, tokens = (tensor.cpu() for tensor in topk_log_probs(logits, count))  # [live, beams, count] each
    extended = (log_probs + totals[..., None]).flatten(1)
    best, flat_index = extended.topk(min(count, extended.shape[1]))
    return best, flat_index // tokens.shape[-1], tokens.flatten(1).gather(1, flat_index)


def _can_improve(
    finished: list[Hypothesis], best_total: float, length: int, prompt: Prompt, options: SearchConfig
) -> bool:
    """Whether an open beam, the best of which has `best_total`, may yet beat the `finished` outputs."""
    if options.as_transformers:
        if len(finished) < options.beam_size:
            return True
        # It hopes for no milder penalty than the present one.
        return best_total / _length_penalty(length, options) > finished[-1].score
    # A beam's total only falls, so its best hope is the mildest penalty that it can reach. Mesh allows an output
    # 1.5 times its input plus 10. Hoping for a far larger cap would keep every search running long after its end.
    horizon = min(options.max_length, max(1.5 * len(prompt.inputs) + 10, length + 1))
    to_beat = finished[-1].score if len(finished) == options.n_best else -math.inf
    return best_total / _length_penalty(horizon, options) > to_beat


def topk_log_probs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` likeliest tokens' log-probabilities and ids, [..., count] each, best first.

    `logits`, [..., vocab_size], is overwritten.
    """
    logits = logits.contiguous()
    vocab_size = logits.shape[-1]
    scores = torch.log_softmax(logits, -1, out=logits)
    if vocab_size <= 2 * count * _BLOCK:
        return _top(scores, min(count, vocab_size))
    # On a CPU, a maximum is ten times faster than its index. The best tokens lie in the blocks with the best maxima.
    if vocab_size % _BLOCK:
        scores = F.pad(scores, (0, -vocab_size % _BLOCK), value=-torch.inf)
    blocks = scores.unflatten(-1, (-1, _BLOCK))
    chosen = _top(blocks.amax(-1), count)[1]  # [..., count]
    firsts = torch.arange(0, blocks[..., 0].numel(), blocks.shape[-2], device=chosen.device).view(*chosen.shape[:-1], 1)
    best, within = _top(blocks.view(-1, _BLOCK)[firsts + chosen].flatten(-2), count)
    return best, (chosen.gather(-1, within // _BLOCK) * _BLOCK + within % _BLOCK).clamp_(max=vocab_size - 1)


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # `max` takes the first of equals, as Transformers' greedy search does. `topk` takes any.
    values, indices = scores.max(-1, keepdim=True) if count == 1 else scores.topk(count)
    return values, indices


def _best_first(hypotheses: Sequence[Hypothesis]) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)
