"""Scoring a trie of labels on each decoder, against training's forward pass on one label at a time."""

import dataclasses
import random

import numpy as np
import pytest
import torch

from ipu_t5.core.batch import Example
from ipu_t5.decoding import search
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.scheduler import Scheduler
from ipu_t5.decoding.search import Prompt, Scoring, start_search
from ipu_t5.decoding.trie import Trie
from ipu_t5.models.losses import TokenLoss
from ipu_t5.nn.features import flat_features
from tests import tiny
from tests.decoding.test_scheduler import DECODERS, cache_for
from tests.fast_paths import predictor, talkative
from tests.tiny import EOS_ID


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def random_labels(count, tokens=4, longest=6):
    """Of so few tokens that many share a prefix, and some are equal. Half have no EOS, and so may begin another."""
    generator = random.Random(count)
    return [
        [*generator.choices(range(5, 5 + tokens), k=generator.randint(1, longest)), *[EOS_ID][: index % 2]]
        for index in range(count)
    ]


def forward_pass(network, prompt, labels):
    examples = [
        Example(prompt.inputs, np.array(label), prefix=np.array(prompt.prefix, int), attribute=prompt.attribute)
        for label in labels
    ]
    losses = TokenLoss(network)(**flat_features(examples, network.architecture))
    return [-each.sum().item() for each in losses.split([example.decoder_length for example in examples])]


@pytest.mark.parametrize("decoder", DECODERS)
def test_labels_are_scored_beside_other_searches_and_after_being_put_off(decoder, monkeypatch):
    monkeypatch.setattr(search, "_SCORED_PER_STEP", 7)
    network, labels = talkative(tiny.T5_1_1)[0], random_labels(12, tokens=2, longest=22)
    prompts = [Prompt(tiny.example(3 + index, 1).inputs, [7, 8][: index % 3]) for index in range(5)]
    running, encoded = DECODERS[decoder](network, cache_for(network, pages=11)), []
    encode, running.encode = running.encode, lambda prompts, tables: (encoded.extend(prompts), encode(prompts, tables))
    options = SearchConfig(beam_size=2, max_length=30)
    beams = start_search(prompts[0], options, network.architecture)
    searches = [Scoring(prompt, Trie(labels), network.architecture) for prompt in prompts]
    list(Scheduler(running, max_rows=40).run([beams, *searches]))

    assert len(encoded) > 1 + len(searches) and running.cache.free_pages == 11
    assert beams.finished[0].tokens == predictor(network).generate(prompts[:1], options)[0][0].tokens
    for each in searches:
        assert each.scores().tolist() == pytest.approx(forward_pass(network, each.prompt, labels), rel=1e-4)


def test_thousands_of_labels_take_one_pass_of_the_encoder_a_row_for_each_prefix_and_small_steps():
    (network, prompts), labels = talkative(tiny.T5_1_0), random_labels(3000, tokens=60, longest=2)
    running, encoded, steps = DECODERS["native"](network, cache_for(network, pages=20)), [], []
    encode, running.encode = running.encode, lambda prompts, tables: (encoded.extend(prompts), encode(prompts, tables))
    step, running.step = running.step, lambda given, count: (steps.append(len(given.tokens)), step(given, count))[1]
    (found,) = Scheduler(running, max_rows=24).run([Scoring(prompts[-1], Trie(labels), network.architecture)])

    prefixes = {tuple(label[:length]) for label in labels for length in range(len(label))}
    assert len(encoded) == 1 and sum(steps) == len(prefixes) > 600 and max(steps) <= 64
    assert found.scores()[::30].tolist() == pytest.approx(forward_pass(network, prompts[-1], labels[::30]), rel=1e-4)


@pytest.mark.parametrize("kernels", ["native", "none"])
def test_a_conditioned_network_scores_labels_and_embeds(kernels, request):
    if kernels == "none":
        request.getfixturevalue("without_native_kernels")
    network, prompts = talkative(dataclasses.replace(tiny.UMT5, cut_cross_attention=True, attribute_embeddings=2))
    prompts, labels = [prompt._replace(attribute=index % 2) for index, prompt in enumerate(prompts)], random_labels(9)
    expected = [forward_pass(network, prompt, labels) for prompt in prompts]
    np.testing.assert_allclose(predictor(network).score_labels(prompts, Trie(labels)), expected, rtol=1e-4)
    alone = np.concatenate([predictor(network).embed([prompt]) for prompt in prompts])
    np.testing.assert_allclose(predictor(network).embed(prompts), alone, atol=1e-4)
