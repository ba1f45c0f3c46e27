"""Greedy decoding and sampling: each output is extended on its own."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ipu_t5.core.batch import EOS_ID
from ipu_t5.decoding.interface import Decoder, Hypothesis, Prompt, best_first
from ipu_t5.decoding.options import SearchConfig

_BLOCK = 128

_MAX_LOGITS = {False: 2**20, True: 2**24}  # In one draw, on a CPU and on a GPU. Each takes about 50 bytes there.


def topk_log_probs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[..., vocab_size], which is overwritten -> log-probabilities and tokens, [..., count] each, best first."""
    logits, vocab_size = logits.contiguous(), logits.shape[-1]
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


def sample(
    decoder: Decoder, tokens: Tensor, prompts: Sequence[Prompt], options: SearchConfig
) -> list[list[Hypothesis]]:
    """Continues from `tokens` [inputs, 1], with `n_best` independent samples for each input."""
    shape = (len(prompts), options.n_best)
    outputs = torch.zeros(*shape, options.max_length, dtype=torch.int64)
    lengths, scores = torch.zeros(shape, dtype=torch.int64), torch.zeros(shape)
    generators = [np.random.default_rng(prompt.seed) for prompt in prompts]
    live = torch.arange(len(prompts))  # The inputs that still have an open sample.
    is_open = torch.ones(shape, dtype=torch.bool)  # [live, samples]

    for position in range(options.max_length):
        beams = tokens.shape[1]
        logits = decoder.step(tokens).expand(-1, options.n_best, -1)
        if options.temperature:
            uniform = np.array([generators[index].random(options.n_best) for index in live.tolist()])
            of_token, chosen = _draw_in_parts(logits, torch.as_tensor(uniform, device=logits.device), options)
        else:
            of_token, chosen = (tensor[..., 0] for tensor in topk_log_probs(logits, 1))
        tokens = chosen.cpu()
        outputs[live, :, position] = tokens
        lengths[live] += is_open
        scores[live] += of_token.cpu().masked_fill(~is_open, 0)

        is_open = is_open & (tokens != EOS_ID)
        kept = is_open.any(1).nonzero()[:, 0]
        if not len(kept):
            break
        if len(kept) < len(live) or beams < options.n_best:
            decoder.select(kept, (torch.arange(options.n_best) % beams).expand(len(kept), -1))
            live, is_open, tokens = live[kept], is_open[kept], tokens[kept]

    return [
        best_first([Hypothesis(ids[:length].tolist(), float(score)) for ids, length, score in zip(*of_input)])
        for of_input in zip(outputs, lengths, scores)
    ]


def _draw_in_parts(logits: Tensor, uniform: Tensor, options: SearchConfig) -> tuple[Tensor, Tensor]:
    """Returns log-probabilities and tokens, [inputs, samples] each."""
    rows = max(1, _MAX_LOGITS[logits.is_cuda] // logits[0].numel())
    of_token, chosen = logits.new_empty(uniform.shape), torch.empty_like(uniform, dtype=torch.int64)
    for start in range(0, len(logits), rows):
        part = slice(start, start + rows)
        chosen[part] = _draw(logits[part], uniform[part], options)
        of_token[part] = logits[part].log_softmax(-1).gather(-1, chosen[part, :, None])[..., 0]
    return of_token, chosen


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
