"""Greedy, sampled and beam decoding, over any source of logits."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch

from ipu_t5.core.batch import PAD_ID
from ipu_t5.decoding.beam import beam_search
from ipu_t5.decoding.interface import Decoder, Hypothesis, Prompt
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.sampling import sample

__all__ = ["Decoder", "Hypothesis", "Prompt", "SearchConfig", "decode"]


def decode(decoder: Decoder, prompts: Sequence[Prompt], options: SearchConfig) -> list[list[Hypothesis]]:
    """Returns `options.n_best` outputs for each prompt, best first. The prompts' prefixes must be of one length."""
    forced = torch.as_tensor(np.array([[PAD_ID, *prompt.prefix] for prompt in prompts]), dtype=torch.int64)
    for position in range(forced.shape[1] - 1):
        decoder.step(forced[:, position, None])
    search = beam_search if options.beam_size > 1 else sample
    return search(decoder, forced[:, -1:], prompts, options)
