"""The KV caches, against Transformers and against each other."""

import dataclasses

import pytest
import torch
import transformers

from ipu_t5 import TorchEstimator
from ipu_t5.checkpoints.weights import write_network
from ipu_t5.core.lengths import Lengths
from ipu_t5.decoding.kv_cache import cpu
from ipu_t5.decoding.kv_cache.gpu import PaddedDecoder
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt, decode
from ipu_t5.models.t5 import T5
from tests import tiny
from tests.fast_paths import (
    SEARCHES,
    WIDE_HEADS,
    predictor,
    talkative,
    tokens_of,
)
from tests.tiny import EOS_ID

UMT5 = dataclasses.replace(WIDE_HEADS, model_type="umt5", decoder_start_token_id=5)


@pytest.mark.parametrize("architecture", [WIDE_HEADS, UMT5], ids=["T5", "UMT5"])
def test_greedy_outputs_are_those_of_transformers(architecture, always_sparse, tmp_path):
    network, prompts = talkative(architecture)
    write_network(tmp_path, network, max_length=70)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected = [[theirs.generate(torch.tensor(prompt.inputs)[None])[0, 1:].tolist()] for prompt in prompts]
    assert tokens_of(predictor(network).generate(prompts, SearchConfig(max_length=70))) == expected
    assert max(len(tokens) for (tokens,) in expected) > 32


@pytest.mark.parametrize("search", SEARCHES)
def test_the_decoder_for_gpus_agrees_with_that_for_cpus(search):
    (network, prompts), options = talkative(UMT5), SearchConfig(max_length=70, **search)
    prompts, recorded = [prompt._replace(prefix=[7, 8]) for prompt in prompts], []

    def record(step):
        recorded.append(step())
        return step

    with torch.no_grad():
        found = decode(
            PaddedDecoder(network, [p.inputs for p in prompts], options.beams, record),
            prompts,
            options,
            network.architecture,
        )
    assert tokens_of(found) == tokens_of(predictor(network).generate(prompts, options))
    assert 2 <= len(recorded) <= 3


def test_outputs_that_all_reach_the_cap_stay_near_the_memory_limit(monkeypatch):
    network, options = T5.random(dataclasses.replace(tiny.T5_1_1, num_layers=1), seed=0), SearchConfig(max_length=130)
    with torch.no_grad():
        network.lm_head.weight[EOS_ID] = 0
    prompts, limit = [Prompt(tiny.example(3, 1, seed).inputs) for seed in range(4)], 60_000
    expected, sizes, done, grow = predictor(network).generate(prompts, options), [], [], cpu._SelfAttentionCache._grow

    def measured(self):
        grow(self)
        sizes.append(sum(4 * tensor.numel() for pair in self._caches.values() for tensor in pair))

    monkeypatch.setattr(cpu._SelfAttentionCache, "_grow", measured)
    frugal = TorchEstimator("cpu", "float32", memory_gb=limit / 2**30).predictor(network, Lengths(64, 64))
    assert tokens_of(frugal.generate(prompts, options, done.append)) == tokens_of(expected)
    assert limit / 2 < max(sizes) <= 1.5 * limit and sum(done) == len(prompts)
