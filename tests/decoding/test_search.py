"""The searches on tables of logits, and the cache against the network's plain forward pass."""

import collections
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ipu_t5 import TorchEstimator
from ipu_t5.core.batch import Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.decoding import search
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt, decode, topk_log_probs
from ipu_t5.models.t5 import T5
from tests import tiny
from tests.fast_paths import predictor, talkative
from tests.tiny import EOS_ID


class TableDecoder:
    """Its logits are `table(input's number, tokens so far)`."""

    def __init__(self, table, count):
        self.table, self.rows = table, [(number, [()]) for number in range(count)]

    def step(self, tokens):
        self.rows = [
            (number, [(*beam, token) for beam, token in zip(beams, row)])
            for (number, beams), row in zip(self.rows, tokens.tolist())
        ]
        logits = [[np.asarray(self.table(number, beam[1:])) for beam in beams] for number, beams in self.rows]
        return torch.tensor(np.array(logits), dtype=torch.float32)

    def select(self, inputs, beams):
        kept = [self.rows[index] for index in inputs.tolist()]
        self.rows = [(number, [old[beam] for beam in new]) for (number, old), new in zip(kept, beams.tolist())]


def run(table, count=1, **options):
    prompts = [Prompt(np.ones(3), seed=number) for number in range(count)]
    return decode(TableDecoder(table, count), prompts, SearchConfig(**options), tiny.T5_1_0)


@given(seed=st.integers(0, 1000), alpha=st.sampled_from([0.0, 0.6, 2.0]))
def test_a_wide_beam_finds_what_trying_every_output_finds(seed, alpha):
    def table(number, tokens):
        return torch.tensor(np.random.default_rng([seed, number, len(tokens), *tokens]).normal(size=3)).log_softmax(0)

    every = [
        list(tokens)
        for length in range(1, 5)
        for tokens in itertools.product(range(3), repeat=length)
        if EOS_ID not in tokens[:-1] and (tokens[-1] == EOS_ID or length == 4)
    ]
    for number, found in enumerate(run(table, count=3, beam_size=16, n_best=3, alpha=alpha, max_length=4)):
        totals = [sum(table(number, tokens[:at])[token].item() for at, token in enumerate(tokens)) for tokens in every]
        scores = [total / ((5 + len(tokens)) / 6) ** alpha for total, tokens in zip(totals, every)]
        best = sorted(zip(scores, every), reverse=True)[:3]
        assert [hypothesis.tokens for hypothesis in found] == [tokens for _, tokens in best]
        assert [hypothesis.score for hypothesis in found] == pytest.approx([score for score, _ in best], abs=1e-5)


def test_beam_search_escapes_a_greedy_trap():
    def table(_, tokens):
        return np.log({(): [1e-9, 1e-9, 0.6, 0.4], (2,): [0.2, 0.4, 0.2, 0.2]}.get(tokens, [1e-9, 1, 1e-9, 1e-9]))

    assert run(table)[0][0].tokens == [2, EOS_ID]
    assert run(table, beam_size=2)[0][0].tokens == [3, EOS_ID]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1.0}, [0.1, 0.2, 0.4, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 4 / 30, 16 / 30, 9 / 30]),
        ({"temperature": 1.0, "keep_top_k": 2}, [0, 0, 4 / 7, 3 / 7]),
        ({"temperature": 1.0, "top_p": 0.75}, [0, 2 / 9, 4 / 9, 3 / 9]),
        ({"temperature": 1.0, "top_p": 0.01, "keep_top_k": 99}, [0, 0, 1, 0]),
    ],
)
def test_samples_follow_the_distribution(options, expected):
    outputs = run(lambda *_: np.log([0.1, 0.2, 0.4, 0.3]), count=4, n_best=1000, max_length=1, **options)
    counts = collections.Counter(sample.tokens[0] for samples in outputs for sample in samples)
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert set(counts) == {token for token in range(4) if expected[token]}


@pytest.mark.parametrize("options", [{}, {"beam_size": 3, "n_best": 3, "alpha": 0}, {"temperature": 1.0, "n_best": 3}])
def test_cached_decoding_agrees_with_scoring_and_ignores_batching(options):
    network = T5.random(tiny.T5_1_1, seed=0)
    with torch.no_grad():
        network.lm_head.weight[EOS_ID] *= 2.5  # So that outputs end at different steps.
    batched, alone = (
        TorchEstimator("cpu", "float32", memory_gb=memory).predictor(network, Lengths(64, 64)) for memory in (1, 0)
    )
    prompts = [Prompt(tiny.example(n, 1).inputs, [7, 8][: n % 3], seed=n) for n in (3, 20, 9, 1, 60, 12, 6, 15)]
    decoding = SearchConfig(max_length=40, **options)
    results = batched.generate(prompts, decoding)

    assert len({len(hypothesis.tokens) for best in results for hypothesis in best}) > 1
    for prompt, best, best_alone in zip(prompts, results, alone.generate(prompts, decoding)):
        assert [hypothesis.tokens for hypothesis in best] == [hypothesis.tokens for hypothesis in best_alone]
        examples = [Example(prompt.inputs, np.array(tokens), prefix=np.array(prompt.prefix)) for tokens, _ in best]
        assert [score for _, score in best] == pytest.approx(batched.score(examples), abs=1e-3)


@pytest.mark.parametrize(("vocab_size", "count"), [(5, 8), (32128, 1), (32128, 8), (3001, 4)])
def test_the_likeliest_tokens_are_those_of_a_full_sort(vocab_size, count):
    logits = torch.randn(3, 2, vocab_size, generator=torch.Generator().manual_seed(0))
    logits[0, 0, -3:] += 10  # All in the last block.
    expected = tuple(tensor[..., :count] for tensor in logits.log_softmax(-1).sort(descending=True))
    torch.testing.assert_close(topk_log_probs(logits, count), expected)


def test_of_equally_likely_tokens_greedy_decoding_takes_the_first():
    assert topk_log_probs(torch.zeros(1, 1000).index_fill(1, torch.tensor([900, 301, 300]), 1), 1)[1].item() == 300


def test_samples_dont_depend_on_how_many_are_drawn_at_once(monkeypatch):
    network, prompts = talkative(tiny.T5_1_0)
    options = SearchConfig(temperature=1.0, top_p=0.9, max_length=5, n_best=2)
    expected = predictor(network).generate(prompts, options)
    monkeypatch.setattr(search, "_MAX_CPU_LOGITS", 4 * 2 * tiny.T5_1_0.vocab_size)
    assert predictor(network).generate(prompts, options) == expected
