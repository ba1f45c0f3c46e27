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
from ipu_t5.decoding import logits as logits_module
from ipu_t5.decoding.logits import Logits
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt, advance_searches, start_search
from ipu_t5.models.t5 import T5
from tests import tiny
from tests.fast_paths import predictor, talkative
from tests.tiny import EOS_ID


def run(table, count=1, processors=(), **options):
    """Searches in which the logits are `table(input's number, tokens so far)`."""
    prompts = [Prompt(np.ones(3), seed=number, processors=processors) for number in range(count)]
    searches = [start_search(prompt, SearchConfig(**options), tiny.T5_1_0) for prompt in prompts]
    while live := [each for each in searches if not each.is_done]:
        rows = [np.asarray(table(each.prompt.seed, tuple(beam[1:]))) for each in live for beam in each.beams]
        advance_searches(live, Logits.of(torch.tensor(np.array(rows), dtype=torch.float32), live[0].candidates))
    return [each.finished for each in searches]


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
    logits = torch.randn(6, vocab_size, generator=torch.Generator().manual_seed(0))
    logits[0, -3:] += 10  # All in the last block.
    log_probs, ids = (tensor[:, :count] for tensor in logits.log_softmax(1).sort(descending=True))
    found = Logits.of(logits, count)
    torch.testing.assert_close((torch.tensor(found.best_log_probs), torch.tensor(found.best_ids)), (log_probs, ids))
    torch.testing.assert_close(found.normalizers, logits.logsumexp(1))


def test_of_equally_likely_tokens_greedy_decoding_takes_the_first():
    assert Logits.of(torch.zeros(1, 1000).index_fill(1, torch.tensor([900, 301, 300]), 1), 1).best_ids.item() == 300


@pytest.mark.parametrize("options", [{}, {"beam_size": 2, "n_best": 2, "alpha": 0}, {"temperature": 1.0, "n_best": 9}])
def test_a_processor_rules_tokens_out_and_scores_stay_the_models(options):
    def only_3_and_then_the_end(beams, scores):
        allowed = 3 if beams.shape[1] == 1 else EOS_ID
        return scores.masked_fill(torch.arange(4) != allowed, -torch.inf)

    (found,) = run(lambda *_: 7 + np.log([0.1, 0.2, 0.4, 0.3]), processors=[only_3_and_then_the_end], **options)
    assert found == [([3, EOS_ID], pytest.approx(np.log(0.06)))] * (9 if "temperature" in options else 1)


def test_samples_dont_depend_on_how_many_are_drawn_at_once(monkeypatch):
    network, prompts = talkative(tiny.T5_1_0)
    options = SearchConfig(temperature=1.0, top_p=0.9, max_length=5, n_best=2)
    expected = predictor(network).generate(prompts, options)
    monkeypatch.setattr(logits_module, "_MAX_CPU_LOGITS", 4 * 2 * tiny.T5_1_0.vocab_size)
    assert predictor(network).generate(prompts, options) == expected
