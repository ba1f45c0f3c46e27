"""Scoring and decoding through the stand-in and the rehearsal, against the CPU estimator."""

import numpy as np
import pytest

import ipu_t5
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.decoding.trie import Trie
from ipu_t5.estimators.ipu import predictor as predictor_module
from tests import tiny
from tests.estimators.ipu.runs import LENGTHS, cpu, ipu, network
from tests.tiny import EOS_ID

pytestmark = pytest.mark.usefixtures("poptorch")

EXAMPLES = [tiny.example(2 + index * 7 % 11, 1 + index * 3 % 8, index) for index in range(5)]
PROMPTS = [Prompt(example.inputs, seed=index) for index, example in enumerate(EXAMPLES)]
SEARCHES = {
    "greedy": SearchConfig(max_length=8),
    "beam": SearchConfig(3, max_length=8, n_best=2),
    "sampling": SearchConfig(temperature=0.7, keep_top_k=20, max_length=6, n_best=3),
}


@pytest.fixture(scope="module")
def model():
    """Random, but likely enough to write EOS that its outputs end at different lengths."""
    made = network(tiny.T5_1_1, dropout_rate=0.1, seed=3)
    made.lm_head.weight.data[EOS_ID] *= 3
    return made


def assert_decodes_as_the_cpu(estimator, model, options, prompts=PROMPTS):
    ours, theirs = (
        [found for best in each.predictor(model, LENGTHS).generate(prompts, options) for found in best]
        for each in (estimator, cpu())
    )
    assert [found.tokens for found in ours] == [found.tokens for found in theirs]
    assert [found.score for found in ours] == pytest.approx([found.score for found in theirs], rel=1e-4)
    return ours


@pytest.mark.parametrize("search", SEARCHES)
def test_each_search_matches_the_cpu(poptorch, model, search):
    poptorch.machine.reset(4)
    found = assert_decodes_as_the_cpu(ipu(layers_per_ipu=[1, 1, 1, 1]), model, SEARCHES[search])
    assert len({len(hypothesis.tokens) for hypothesis in found}) > 1  # So some rows idled while others went on.
    decoder, encoder = poptorch.machine.compiled
    assert (encoder.route, decoder.route) == ([0, 1], [0, 1, 3, 0])
    assert len(decoder.trace.written) == 4 and decoder.options.updatable == ["memory"]
    assert not poptorch.machine.held


@pytest.mark.parametrize("target", ["hardware", "rehearsal"])
def test_replicas_and_device_iterations(model, target):
    estimator = ipu(target=target, layers_per_ipu=[3, 1], inference_replication_factor=2, inference_device_iterations=3)
    assert_decodes_as_the_cpu(estimator, model, SEARCHES["beam"])
    ours, theirs = (each.predictor(model, LENGTHS).score(EXAMPLES) for each in (estimator, cpu()))
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_prefixes_and_several_turns_on_one_ipu(poptorch, model, monkeypatch):
    poptorch.machine.reset(1)
    monkeypatch.setattr(predictor_module, "_BYTES_PER_TURN", 1)
    prompts = [prompt._replace(prefix=[7, 8][: index % 3]) for index, prompt in enumerate(PROMPTS)]
    assert_decodes_as_the_cpu(ipu(), model, SEARCHES["beam"], prompts)


def test_labels_and_embeddings_match_the_cpu_and_need_only_the_programs_for_greedy_decoding(poptorch, model):
    labels = Trie([[7, 8, 9, EOS_ID], [5, EOS_ID], [7, 8, EOS_ID], [7, 6, 9, 9, EOS_ID]])
    prompts = [prompt._replace(prefix=[7, 8][: index % 3]) for index, prompt in enumerate(PROMPTS)]
    ours, theirs = (each.predictor(model, LENGTHS) for each in (ipu(layers_per_ipu=[2, 2]), cpu()))
    ours.generate(PROMPTS[:1], SEARCHES["greedy"])
    np.testing.assert_allclose(ours.score_labels(prompts, labels), theirs.score_labels(prompts, labels), rtol=1e-4)
    np.testing.assert_allclose(ours.embed(PROMPTS), theirs.embed(PROMPTS), atol=1e-4)
    assert ours.embed([]).shape == (0, 32) and len(poptorch.machine.compiled) == 2


def test_other_inputs_caps_and_weights_compile_nothing(poptorch):
    estimator = ipu(layers_per_ipu=[2, 2])
    for seed, count, cap in [(0, 1, 3), (1, 3, 2), (2, 0, 2)]:
        model, done = network(seed=seed), []
        assert_decodes_as_the_cpu(estimator, model, SearchConfig(max_length=cap), PROMPTS[:count])
        scores = estimator.predictor(model, LENGTHS).score(EXAMPLES[:count], done.append)
        assert scores == pytest.approx(cpu().predictor(model, LENGTHS).score(EXAMPLES[:count]), rel=1e-5)
        assert sum(done) == count
    assert len(poptorch.machine.compiled) == 3


@pytest.mark.pretrained
@pytest.mark.slow
@pytest.mark.host
def test_t5_small_decodes_to_the_same_text(tmp_path):
    texts = [
        "translate English to German: The house is wonderful.",
        "cola sentence: He go home.",
        "summarize: It rained.",
    ]
    ours, theirs = (
        ipu_t5.Model(tmp_path, "google-t5/t5-small", sequence_length=16, estimator=estimator)
        for estimator in (ipu(layers_per_ipu=[3, 3, 3, 3], inference_batch_size=3), cpu())
    )
    greedy = ours.predict(texts)
    assert greedy == theirs.predict(texts) and greedy[0] == "Das Haus ist wunderbar."
    assert ours.predict(texts, beam_size=2) == theirs.predict(texts, beam_size=2)
