"""Beam search, by Mesh TensorFlow's rules or by Transformers'."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor

from ipu_t5.core.batch import EOS_ID
from ipu_t5.decoding.interface import Decoder, Hypothesis, Prompt, best_first
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.sampling import topk_log_probs


def length_penalty(length: float, options: SearchConfig) -> float:
    return (length if options.as_transformers else (5 + length) / 6) ** options.alpha


def beam_search(
    decoder: Decoder, tokens: Tensor, prompts: Sequence[Prompt], options: SearchConfig
) -> list[list[Hypothesis]]:
    """Continues from `tokens` [inputs, 1]."""
    finished: list[list[Hypothesis]] = [[] for _ in prompts]
    live = list(range(len(prompts)))  # The inputs whose result may still change.
    totals = torch.zeros(len(prompts), 1)  # [live, beams]: summed log-probabilities
    sequences = torch.zeros(len(prompts), 1, 0, dtype=torch.int64)  # [live, beams, length]
    # In Transformers only a candidate within the beam may finish, and a search goes on until it has a beam of them.
    finishers, wanted = (options.beam_size, options.beam_size) if options.as_transformers else (None, options.n_best)

    for length in range(1, options.max_length + 1):
        # Twice the beam, so that a full beam remains even if every old beam ends here.
        totals, parents, tokens = _best_extensions(decoder.step(tokens), totals, 2 * options.beam_size)
        rows = torch.arange(len(live))[:, None]
        sequences = torch.cat([sequences[rows, parents], tokens[..., None]], -1)

        ends = (tokens == EOS_ID) | (length == options.max_length)
        for row, candidate in (ends & totals.isfinite())[:, :finishers].nonzero().tolist():
            score = float(totals[row, candidate]) / length_penalty(length, options)
            found = [*finished[live[row]], Hypothesis(sequences[row, candidate].tolist(), score)]
            finished[live[row]] = best_first(found)[:wanted]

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
        live, totals, sequences, tokens = (
            [live[row] for row in still_open],
            totals[kept],
            sequences[chosen],
            tokens[chosen],
        )

    return [found[: options.n_best] for found in finished]


def _best_extensions(logits: Tensor, totals: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The likeliest one-token extensions of each input's beams: totals, parent beams and tokens, [live, count] each."""
    of_token, tokens = (tensor.cpu() for tensor in topk_log_probs(logits, count))  # [live, beams, count] each
    extended = (of_token + totals[..., None]).flatten(1)
    best, flat_index = extended.topk(min(count, extended.shape[1]))
    return best, flat_index // tokens.shape[-1], tokens.flatten(1).gather(1, flat_index)


def _can_improve(
    finished: list[Hypothesis], best_total: float, length: int, prompt: Prompt, options: SearchConfig
) -> bool:
    if options.as_transformers:  # It hopes for no milder penalty than the present one.
        return len(finished) < options.beam_size or best_total / length_penalty(length, options) > finished[-1].score
    # A beam's total only falls, so its best hope is the mildest penalty that it can reach. Mesh allows an output
    # 1.5 times its input plus 10. Hoping for a far larger cap would keep every search running long after its end.
    horizon = min(options.max_length, max(1.5 * len(prompt.inputs) + 10, length + 1))
    to_beat = finished[-1].score if len(finished) == options.n_best else -math.inf
    return best_total / length_penalty(horizon, options) > to_beat
