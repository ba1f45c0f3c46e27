"""Choosing the next token."""

import pytest
import torch

from ipu_t5.decoding import SearchConfig, sampling
from ipu_t5.decoding.sampling import topk_log_probs
from tests import tiny
from tests.fast_paths import (
    predictor,
    talkative,
)


@pytest.mark.parametrize(("vocab_size", "count"), [(5, 8), (32128, 1), (32128, 8), (3001, 4)])
def test_the_likeliest_tokens_are_those_of_a_full_sort(vocab_size, count):
    logits = torch.randn(3, 2, vocab_size, generator=torch.Generator().manual_seed(0))
    logits[0, 0, -3:] += 10  # All in the last block.
    expected = tuple(tensor[..., :count] for tensor in logits.log_softmax(-1).sort(descending=True))
    torch.testing.assert_close(topk_log_probs(logits, count), expected)


def test_of_equally_likely_tokens_greedy_decoding_takes_the_first():
    assert topk_log_probs(torch.zeros(1, 1000).index_fill(1, torch.tensor([900, 301, 300]), 1), 1)[1].item() == 300


def test_samples_dont_depend_on_how_many_are_drawn_at_once(monkeypatch):
    (network, prompts), options = (
        talkative(tiny.T5_1_0),
        SearchConfig(temperature=1.0, top_p=0.9, max_length=5, n_best=2),
    )
    expected = predictor(network).generate(prompts, options)
    monkeypatch.setattr(sampling, "_MAX_LOGITS", {False: 4 * 2 * tiny.T5_1_0.vocab_size})
    assert predictor(network).generate(prompts, options) == expected
