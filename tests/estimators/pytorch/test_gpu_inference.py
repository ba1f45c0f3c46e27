"""A GPU's way of inference, taken on the CPU: kept graphs, 16-bit weights, its budget and running out of memory."""

import copy
import dataclasses
import functools
import itertools
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import ipu_t5
from ipu_t5 import TorchEstimator, UserError
from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import BatchShape, Lengths
from ipu_t5.core.meta_tensors import defer, value_of
from ipu_t5.decoding import search as search_module
from ipu_t5.decoding.kv_cache.paged import KVCache
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt, Scoring, start_search
from ipu_t5.decoding.torch_decoder import TorchDecoder
from ipu_t5.decoding.trie import Trie
from ipu_t5.estimators.pytorch import cuda_graphs, device_weights, inference_weights
from ipu_t5.estimators.pytorch.device_weights import DeviceCopy
from ipu_t5.estimators.pytorch.inference_weights import _COPIES
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.estimators.pytorch.recompute import activation_budget
from ipu_t5.models.costs import training_bytes
from ipu_t5.models.lora_adapters import attach_adapters, tunable_parameters, with_lora
from ipu_t5.models.losses import TokenLoss
from ipu_t5.models.resizing import with_new_token_embeddings
from ipu_t5.models.t5 import T5, Stack
from ipu_t5.nn.features import flat_features
from ipu_t5.training.objective import T5Workload
from tests import tiny
from tests.fast_paths import (
    OVERFLOWS,
    SEARCHES,
    UNEVEN,
    WIDE_HEADS,
    needs_float16,
    overflowing,
    predictor,
    talkative,
    tokens_of,
)
from tests.simulated_graphs import LimitedMemory, simulated_gpu

SHORT = SearchConfig(max_length=5)


@pytest.fixture
def gpu():
    with simulated_gpu() as simulated:
        yield simulated


def adapted(architecture=tiny.T5_1_1, targets=("q", "v", "wo")):
    """A network with adapters and new rows that are far from zero."""
    network = with_lora(T5.random(architecture.with_dropout(0), seed=0), ipu_t5.LoRA(rank=3, targets=targets))
    generator = torch.Generator().manual_seed(1)
    for parameter in tunable_parameters(network).values():
        parameter.detach().normal_(std=0.05, generator=generator)
    return with_new_token_embeddings(network, range(140, 150), unknown_id=2, seed=0)


@torch.no_grad()
def plain_scores(network, examples):
    """By training's forward pass, on the network itself."""
    return [-TokenLoss(network.eval())(**flat_features([each], network.architecture)).sum().item() for each in examples]


def check_scores(network, prompts, outputs, **tolerance):
    examples = [Example(prompt.inputs, np.array(best.tokens)) for prompt, (best,) in zip(prompts, outputs)]
    assert [best.score for (best,) in outputs] == pytest.approx(plain_scores(network, examples), **tolerance)


@pytest.mark.parametrize("search", [SEARCHES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in SEARCHES[1:])])
def test_each_shape_is_recorded_once_and_serves_later_calls(search, said):
    (network, prompts), options = talkative(WIDE_HEADS), SearchConfig(max_length=34, **search)
    prompts = [prompt._replace(prefix=[7, 8]) for prompt in prompts[2:]]
    expected, counts = tokens_of(predictor(network).generate(prompts, options)), []
    with simulated_gpu() as gpu:
        for _ in range(3):
            assert tokens_of(predictor(network).generate(prompts, options)) == expected
            counts.append(gpu.recordings)
        assert 1 <= counts[0] <= counts[1] == counts[2] == len(gpu.graphs) <= 8
        assert len({graph.pool() for graph in gpu.graphs}) == 1 and gpu.replays > 60
    assert "without CUDA graphs" not in said()


def test_streams_replay_graphs_and_two_at_once_share_no_cache(gpu):
    (network, prompts), options = talkative(WIDE_HEADS), SearchConfig(max_length=8)
    expected = tokens_of(predictor(network).generate(prompts[1:3], options))
    recordings, replays = gpu.recordings, gpu.replays
    assert [list(predictor(network).stream(prompts[1], options))[-1]] == expected[0]
    assert gpu.recordings == recordings and gpu.replays > replays

    in_turns = list(itertools.zip_longest(*(predictor(network).stream(prompt, options) for prompt in prompts[1:3])))
    assert [[[tokens for tokens in pieces if tokens][-1]] for pieces in zip(*in_turns)] == expected


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("change", [lambda weight: weight.mul_(3), lambda weight: weight.data.mul_(3)])
def test_graphs_outlive_a_change_of_weights_and_read_the_new_ones(gpu, precision, change):
    network, prompts = adapted(), talkative(tiny.T5_1_1)[1][4:]
    generate = functools.partial(predictor(network, precision=precision).generate, prompts, SHORT)
    before, recordings = generate(), gpu.recordings
    with torch.no_grad():
        for parameter in tunable_parameters(network).values():
            change(parameter)
    after = generate()
    check_scores(network, prompts, after, rel=1e-4 if precision == "float32" else 0.02)
    assert gpu.recordings == recordings == 1 and tokens_of(after) != tokens_of(before)
    assert not any("lora" in name or "new_rows" in name for name in _COPIES[network].network.state_dict())

    network.decoder.final_layer_norm.weight = torch.nn.Parameter(network.decoder.final_layer_norm.weight * 2)
    check_scores(network, prompts, generate(), rel=0.03)


@pytest.mark.parametrize("is_switched_off", [False, True])
def test_steps_that_cant_be_recorded_still_run(gpu, monkeypatch, said, is_switched_off):
    network, prompts = talkative(tiny.T5_1_1)
    forward = Stack.forward
    if is_switched_off:
        monkeypatch.setenv(cuda_graphs.SWITCH, "0")
    else:
        monkeypatch.setattr(Stack, "forward", lambda self, x, c: (x.sum().item(), forward(self, x, c))[1])
    for _ in range(2):
        check_scores(network, prompts[4:], predictor(network).generate(prompts[4:], SHORT), rel=1e-4)
    assert gpu.recordings == 0 and said().count("without CUDA graphs") == (not is_switched_off)


def test_a_shape_whose_graph_does_not_fit_runs_without_one(gpu, said):
    (network, prompts), attempts = talkative(tiny.T5_1_1), []

    def record(graph, **options):
        attempts.append(graph)
        if len(attempts) == 1:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return gpu.record(graph, **options)

    with mock.patch.object(torch.cuda, "graph", record):
        for prompt in (prompts[0], prompts[5]):
            check_scores(network, [prompt], predictor(network).generate([prompt], SHORT), rel=1e-4)
    assert (len(attempts), gpu.recordings) == (2, 1) and "without CUDA graphs" not in said()


def test_a_network_that_is_deleted_takes_its_copy_and_its_graphs_along(gpu):
    network = adapted()
    predictor(network).generate([Prompt(UNEVEN[0].inputs)], SHORT)
    cache = weakref.ref(_COPIES[network].idle_decoder.cache)
    assert gpu.graphs
    del network
    assert cache() is None and not gpu.graphs


def test_what_stays_between_calls_leaves_room_for_training_and_for_other_models(gpu):
    (trained, prompts), loaded = talkative(tiny.T5_1_1), [talkative(tiny.T5_1_1)[0] for _ in range(2)]
    generate = functools.partial(predictor(trained, precision="bfloat16").generate, prompts[5:], SHORT)
    generate()
    weights, cache = _COPIES[trained].on_device.own_bytes, _COPIES[trained].idle_decoder.cache.bytes
    gpu.total_bytes = 16 * (weights + cache // 2)
    generate()
    assert _COPIES[trained].idle_decoder is None and not gpu.graphs
    gpu.total_bytes = 16 * weights - 1
    generate()
    assert trained not in _COPIES

    gpu.total_bytes = 9 * cache  # A sixth holds one cache, and not two.
    for network in loaded:
        TorchEstimator("cpu", "bfloat16").weight_packer(network)
        predictor(network, precision="bfloat16").generate(prompts[5:], SHORT)
    assert [_COPIES[network].idle_decoder is None for network in loaded] == [True, False]
    inference_weights.clear_inference_weights(trained)
    assert not gpu.graphs and all(network in _COPIES for network in loaded)


@pytest.mark.parametrize("architecture", [tiny.T5_1_0, tiny.UMT5])
def test_a_loaded_model_holds_only_16_bit_matrices_and_scores_as_under_autocast(architecture):
    network = T5.random(architecture, seed=0).eval()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        expected = plain_scores(network, UNEVEN[:3])
    TorchEstimator("cpu", "bfloat16").weight_packer(network)
    assert [predictor(network, precision="bfloat16").score([each])[0] for each in UNEVEN[:3]] == expected
    assert all(parameter.is_meta and not vars(parameter) for parameter in network.parameters())
    assert not _COPIES[network].on_device._copied
    for name, weight in _COPIES[network].network.named_parameters():
        is_exact = any(part in name for part in ("shared", "layer_norm", "relative_attention_bias"))
        assert weight.dtype == (torch.float32 if is_exact else torch.bfloat16), name


@needs_float16
@pytest.mark.parametrize("place", OVERFLOWS)
def test_float16_weights_decode_and_score_beyond_its_range(gpu, place):
    network, prompts = talkative(tiny.T5_1_1)
    overflowing(network, place)
    half = predictor(network, precision="float16")
    check_scores(network, prompts[4:], half.generate(prompts[4:], SHORT), rel=3e-3)
    assert half.score(UNEVEN[:3]) == pytest.approx(plain_scores(network, UNEVEN[:3]), rel=3e-3)


@pytest.mark.parametrize("architecture", [tiny.T5_1_0, tiny.T5_1_1], ids=["tied", "untied"])
@pytest.mark.parametrize("is_roomy", [False, True])
def test_a_frozen_base_trains_in_16_bits_and_keeps_its_exact_values(gpu, architecture, is_roomy, monkeypatch):
    gpu.total_bytes = 2**33 if is_roomy else 2**17
    estimator, batch = TorchEstimator("cpu", "bfloat16"), Batch([[example] for example in UNEVEN[:4]])
    original, results = adapted(architecture), []
    for is_rounded in (True, False):
        network = copy.deepcopy(original)
        workload = T5Workload(network, ipu_t5.Objective(), BatchShape(4, {"inputs": 64, "targets": 64}, False))
        trainer = estimator.trainer(workload, ipu_t5.SGD(), 0, None)
        losses = [trainer.run(step, [batch], [0.02])[0].loss for step in range(2)]
        query = network.decoder.blocks[0].self_attention.q
        assert query.weight.dtype == (torch.bfloat16 if is_rounded else torch.float32)
        results.append((losses, estimator.predictor(network, Lengths(64, 64)).score(UNEVEN[:4])))
        if is_rounded:  # Inference shares the base, and merges the adapters only where there is room.
            ours = inference_weights.for_inference(network, estimator._placement()).decoder.blocks[0].self_attention
            assert ours.k.weight.data_ptr() == network.decoder.blocks[0].self_attention.k.weight.data_ptr()
            assert (ours.q.lora is None) == is_roomy
        trainer.close()
        assert network not in _COPIES
        for (name, weight), before in zip(network.named_parameters(), original.parameters()):
            assert weight.dtype == torch.float32 and torch.equal(weight, before) != weight.requires_grad, name
        monkeypatch.setattr(device_weights, "_frozen_projections", lambda module: [])
    torch.testing.assert_close(*results, rtol=0.01, atol=0)


def test_a_replicas_deferred_base_goes_straight_to_16_bits_and_is_deferred_again(gpu):
    network, exact = adapted(), adapted().state_dict()
    T5Workload(network, ipu_t5.Objective(), BatchShape(4, {"inputs": 64, "targets": 64}, False))
    defer(network)
    with device_weights.placed_for_training(network, Placement(torch.device("cpu"), "bfloat16", 0)):
        assert network.lm_head.weight.dtype == torch.bfloat16 and not any(p.is_meta for p in network.parameters())
        assert all(torch.equal(value_of(weight), exact[name]) for name, weight in network.named_parameters())
    assert network.lm_head.weight.is_meta and torch.equal(value_of(network.lm_head.weight), exact["lm_head.weight"])


def test_a_process_of_a_cluster_gathers_its_copy_in_16_bits():
    network, placement = adapted(), Placement(torch.device("cpu"), "bfloat16", 0)
    expected = predictor(adapted(), precision="bfloat16").score(UNEVEN[:3])
    defer(network)
    gathered = device_weights.gathered_copy(network, placement)
    assert predictor(gathered, precision="bfloat16").score(UNEVEN[:3]) == pytest.approx(expected, rel=2e-3)
    held, used = (each.decoder.blocks[0].self_attention.k.weight for each in (gathered, _COPIES[gathered].network))
    assert held.dtype == torch.bfloat16 and held.data_ptr() == used.data_ptr()


@pytest.mark.slow
def test_a_run_with_a_16_bit_base_saves_the_exact_one(make_model, task, tmp_path):
    settings = {"lora": ipu_t5.LoRA(rank=2), "estimator": TorchEstimator("cpu", "bfloat16"), "batch_size": 2}
    with simulated_gpu():
        make_model("gpu", **settings).train(task, 1)
    make_model("cpu", **settings).train(task, 1)
    assert len({path.read_bytes() for path in tmp_path.glob("?pu/base-*/model.safetensors")}) == 1
    assert len(ipu_t5.load(tmp_path / "gpu", device="cpu").predict(["red cat"], max_length=2)) == 1


def test_by_the_estimate_flan_t5_xl_fits_a_t4():
    total, context = 15 * 2**30, 2**29
    sizes = {"d_model": 2048, "d_ff": 5120, "num_heads": 32, "num_layers": 24}
    architecture = dataclasses.replace(tiny.T5_1_1, vocab_size=32128, d_kv=64, num_decoder_layers=24, **sizes)
    with torch.device("meta"):
        network = T5(architecture)
        assert sum(map(torch.numel, network.parameters())) == 2_849_757_184
        attach_adapters(network, ipu_t5.LoRA())
        for parameter in network.parameters():
            vars(parameter)["fetch"] = parameter.detach
        weights = DeviceCopy(network, Placement(torch.device("meta"), "float16", 0), total).own_bytes
    assert weights < 5.5 * 2**30 and context + weights + total // 3 < 0.8 * total

    T5Workload(network, ipu_t5.Objective(), BatchShape(1, {"inputs": 512, "targets": 128}, False))
    frozen = {projection.weight for projection in device_weights._frozen_projections(network)}
    # An adapter has a gradient and AdamW's two averages.
    held = sum(p.numel() * (2 if p in frozen else 16 if p.requires_grad else 4) for p in network.parameters())
    assert training_bytes(architecture, 512, 128, flat=True) < activation_budget(total // 3, ())
    assert context + held + total // 3 + total // 16 < 0.8 * total


def test_the_budget_is_no_more_than_what_is_free(gpu):
    network, prompts = talkative(tiny.T5_1_1)
    gpu.free_bytes = 200_000
    predictor(network).generate(prompts[4:] * 20, SearchConfig(max_length=2))
    decoder = _COPIES[network].idle_decoder
    assert 20_000 < decoder.cache.bytes <= 80_000 and decoder.max_bytes == 40_000


def test_scoring_and_embedding_go_on_with_half_when_memory_runs_out(gpu, said):
    network, done = T5.random(tiny.T5_1_1, seed=0), []
    examples = [tiny.example(100, 10, seed) for seed in range(12)]
    prompts, ours = [Prompt(example.inputs) for example in examples], predictor(network)
    expected = ours.score(examples), ours.embed(prompts)
    with LimitedMemory(600_000):
        assert ours.score(examples, done.append) == pytest.approx(expected[0], abs=1e-3)
        np.testing.assert_allclose(ours.embed(prompts, done.append), expected[1], atol=1e-5)
    assert sum(done) == 24 and max(done) <= 6 and said().count("on 12 inputs at once") == 2
    with LimitedMemory(600_000), pytest.raises(UserError, match="even for one input at a time"):
        ours.score([*examples, tiny.example(300, 2)])


@pytest.mark.parametrize("search", [SEARCHES[0], pytest.param(SEARCHES[1], marks=pytest.mark.slow)])
def test_decoding_goes_on_with_half_when_memory_runs_out(gpu, search, said):
    network, options, done = talkative(tiny.T5_1_1)[0], SearchConfig(max_length=3, **search), []
    prompts, ours = [Prompt(tiny.example(100, 1, seed).inputs) for seed in range(12)], predictor(network)
    expected = tokens_of(ours.generate(prompts, options))  # Its cache is kept, and so isn't under the limit.
    with LimitedMemory(600_000):
        assert tokens_of(ours.generate(prompts, options, done.append)) == expected
    assert sum(done) == 12 and "on 12 inputs at once" in said()
    ours.generate(prompts[:1], options)  # The next call begins afresh.
    assert _COPIES[network].idle_decoder._memory_share == 1


@pytest.mark.parametrize("place", [(TorchDecoder, "_encode"), (TorchDecoder, "_hidden"), (search_module, "draw")])
def test_a_step_that_runs_out_of_memory_anywhere_changes_no_result(place, monkeypatch, without_native_kernels):
    (network, prompts), labels = talkative(tiny.T5_1_1), Trie([each.targets for each in UNEVEN[2:4] + UNEVEN[6:]])
    options = SearchConfig(temperature=1.0, n_best=2, max_length=4)

    def results():
        searches = [start_search(prompt, options, network.architecture) for prompt in prompts[2:]]
        searches.append(Scoring(prompts[3], labels, network.architecture))
        with predictor(network).passes():
            list(predictor(network).open_scheduler(pages=10).run(searches))
        return tokens_of(search.finished for search in searches), searches[-1].scores().tolist()

    (tokens, scores), calls, original = results(), itertools.count(), getattr(*place)

    def failing(*arguments):
        result = original(*arguments)
        if next(calls) in (0, 2):
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return result

    monkeypatch.setattr(*place, failing)
    assert results() == (tokens, pytest.approx(scores, abs=1e-4)) and next(calls) > 2


def test_an_input_that_does_not_fit_alone_fails_alone_and_leaves_the_scheduler_its_rows(gpu, monkeypatch):
    network, rows, step = talkative(tiny.T5_1_1)[0], [], TorchDecoder.step
    monkeypatch.setattr(TorchDecoder, "step", lambda self, s, n: (rows.append(len(s.tokens)), step(self, s, n))[1])
    ours, options = predictor(network), SearchConfig(max_length=1)
    scheduler = ours.open_scheduler(pages=60)
    searches = [start_search(Prompt(tiny.example(n, 1).inputs), options, network.architecture) for n in (4, 400, 5, 6)]
    for search in searches:
        scheduler.add(search)
    with ours.passes(), LimitedMemory(300_000):
        with pytest.raises(UserError, match="even for one input at a time"):
            list(scheduler.run([]))
        assert [search.has_failed for search in searches] == [False, True, False, False]
        scheduler.remove(searches[1])
        assert list(scheduler.run([])) == searches[2:]
    assert searches[0].is_done and rows == [1, 2]


def test_a_cache_that_does_not_fit_is_halved_and_weights_that_do_not_are_refused(gpu, monkeypatch):
    (network, prompts), make = talkative(tiny.T5_1_1), KVCache.__init__

    def make_at_most(limit, self, architecture, pages, *others):
        if pages > limit:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        make(self, architecture, pages, *others)

    monkeypatch.setattr(KVCache, "__init__", lambda *arguments: make_at_most(10, *arguments))
    check_scores(network, prompts[1:], predictor(network).generate(prompts[1:], SHORT), rel=1e-4)
    with pytest.raises(UserError, match="even for one input at a time"):
        predictor(network).generate(prompts, SearchConfig(max_length=99))

    defer(network := T5.random(tiny.T5_1_1, seed=0))
    monkeypatch.setattr(device_weights, "_fetch_to", lambda *_: make_at_most(0, None, None, 1))
    with pytest.raises(UserError, match=r"weights don't fit in cpu.*precision='float16' halves them"):
        predictor(network).score(UNEVEN)
