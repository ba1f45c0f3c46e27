"""The CUDA path against the CPU's, and against Transformers. It needs a GPU, and no seqio or pretrained model."""

import contextlib
import dataclasses
import gc

import pytest
import torch
import transformers

import ipu_t5
from ipu_t5 import TorchEstimator
from ipu_t5.core import gpu_paths, versions
from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import BatchShape, Lengths
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.estimators.pytorch.cuda_graphs import GraphRecorder
from ipu_t5.estimators.pytorch.inference_weights import clear_inference_weights, take_idle_decoder
from ipu_t5.models.lora_adapters import tunable_parameters, with_lora
from ipu_t5.models.resizing import with_new_token_embeddings
from ipu_t5.models.t5 import T5
from ipu_t5.training.objective import T5Workload
from tests import tiny
from tests.fast_paths import OVERFLOWS, overflowing, tokens_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
ARCHITECTURES = {
    "1.0": tiny.T5_1_0,
    "1.1": tiny.T5_1_1,
    "wide heads": dataclasses.replace(tiny.T5_1_0, d_kv=64, num_heads=2),
    "CAE": dataclasses.replace(tiny.T5_1_0, cut_cross_attention=True, attribute_embeddings=2),
}
OPTIMIZERS = {
    "Adafactor": ipu_t5.Adafactor(min_dim_size_to_factor=16),
    "Adafactor with all": ipu_t5.Adafactor(beta1=0.9, weight_decay=0.1, max_grad_norm=0.5, min_dim_size_to_factor=16),
    "AdamW": ipu_t5.AdamW(eps=1e-4, weight_decay=0.1, max_grad_norm=0.5),
    "LAMB": ipu_t5.LAMB(eps=1e-4),
    "SGD": ipu_t5.SGD(momentum=0.9),
}
LENGTHS = [[(5, 1), (30, 40), (2, 2), (9, 1), (17, 33), (4, 1)], [(30, 2), (31, 3), (60, 1), (64, 4), (61, 2), (9, 2)]]
PROMPTS = [Prompt(tiny.example(n, 1).inputs, seed=n, attribute=n % 2) for n in (60, 41, 41, 20, 9, 3)]


def network_of(architecture=tiny.T5_1_0, dropout=0.0, lora=False):
    network = T5.random(architecture.with_dropout(dropout), seed=0)
    if not lora:
        return network
    network = with_lora(network, ipu_t5.LoRA(rank=3, targets="all-linear"))
    generator = torch.Generator().manual_seed(1)
    for parameter in tunable_parameters(network).values():
        parameter.detach().normal_(std=0.03, generator=generator)
    return with_new_token_embeddings(network, range(140, 150), unknown_id=2, seed=0)


def batch(step, lengths=None):
    return Batch([[tiny.example(*pair, seed=step)] for pair in lengths or LENGTHS[step % 2]])


def trainer_of(network, estimator, optimizer=OPTIMIZERS["SGD"], saved=None):
    workload = T5Workload(network, ipu_t5.Objective(), BatchShape(6, {"inputs": 64, "targets": 40}, False))
    return contextlib.closing(estimator.trainer(workload, optimizer, 0, saved))


def train(network, *estimators, optimizer=OPTIMIZERS["SGD"]):
    """Makes two steps on each estimator, and returns the losses and the weights."""
    saved, losses = None, []
    for estimator in estimators:
        with trainer_of(network, estimator, optimizer, saved) as trainer:
            for _ in range(2):
                losses += [result.loss for result in trainer.run(len(losses), [batch(len(losses))], [0.01])]
            saved = trainer.state()
    return torch.tensor(losses), {name: value.cpu() for name, value in network.state_dict().items()}


def on(device, **settings):
    return TorchEstimator(device, **{"precision": "float32", **settings})


@pytest.mark.parametrize("settings", [{}, {"layout": "rows"}, {"recompute": True, "micro_batch_size": 4}], ids=str)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_training_follows_a_cpus(name, lora, settings):
    expected = train(network_of(ARCHITECTURES[name], lora=lora), on("cpu", **settings))
    found = train(network_of(ARCHITECTURES[name], lora=lora), on("cuda", **settings))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_moves_between_a_gpu_and_a_cpu_with_its_optimizers_state(name):
    expected = train(network_of(), on("cpu"), on("cpu"), on("cpu"), optimizer=OPTIMIZERS[name])
    found = train(network_of(), on("cuda"), on("cpu"), on("cuda"), optimizer=OPTIMIZERS[name])
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("off", gpu_paths.NAMES)
def test_each_fast_path_gives_what_its_plain_form_does(off, said):
    expected = train(network_of(tiny.T5_1_1), on("cuda"))
    with gpu_paths.overridden("cuda", [off]):
        torch.testing.assert_close(train(network_of(tiny.T5_1_1), on("cuda")), expected, atol=1e-4, rtol=1e-4)
    assert "Doing without" not in said()


def test_dropout_follows_the_seed_even_when_layers_are_recomputed():
    state = torch.cuda.get_rng_state()
    first, again = (train(network_of(dropout=0.3), on("cuda", recompute=recompute)) for recompute in (False, True))
    torch.testing.assert_close(again, first, atol=1e-5, rtol=1e-5)
    assert not torch.allclose(first[0], train(network_of(), on("cuda"))[0], atol=1e-2)
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1), ("float16", 0.05)])
@pytest.mark.parametrize("layout", ["flat", "rows"])
@pytest.mark.parametrize("kind", [{}, FLAN], ids=["1.0", "1.1"])
def test_gradients_at_t5_smalls_width_are_those_of_transformers(kind, layout, precision, tolerance):
    architecture = ipu_t5.Architecture(num_layers=2, dropout_rate=0.0, **kind)
    network, examples = T5.random(architecture, seed=0), batch(0).examples
    peer = transformers.T5ForConditionalGeneration(transformers.T5Config(**architecture.to_config()))
    peer.lm_head.weight = torch.nn.Parameter(peer.lm_head.weight.clone()) if kind else peer.shared.weight
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            peer.get_parameter(name).copy_(parameter)
    for example in examples:
        inputs, labels = torch.tensor(example.inputs)[None], torch.tensor(example.targets)[None]
        (peer(input_ids=inputs, labels=labels).loss * labels.numel() / batch(0).loss_tokens).backward()

    rate = 1024.0  # The gradient is read from the step, which must be large beside the weights' rounding.
    workload = T5Workload(network, ipu_t5.Objective(z_loss=0), BatchShape(6, {"inputs": 64, "targets": 40}, False))
    with contextlib.closing(
        on("cuda", precision=precision, layout=layout).trainer(workload, ipu_t5.SGD(), 0, None)
    ) as trainer:
        for _ in range(8):  # float16 skips steps until its loss scale has come down.
            trainer.run(0, [batch(0)], [rate])
            if not torch.equal(network.shared.weight.cpu(), peer.shared.weight):
                break
    for name, parameter in network.named_parameters():
        theirs = peer.get_parameter(name)
        assert ((theirs - parameter.cpu()) / rate - theirs.grad).norm() < tolerance * theirs.grad.norm(), name


@pytest.mark.parametrize("search", [{}, {"beam_size": 3, "n_best": 3}, {"temperature": 1.0, "top_p": 0.9}], ids=str)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_decoding_from_graphs_gives_a_cpus_outputs(name, lora, search, said):
    network, options = network_of(ARCHITECTURES[name], lora=lora), SearchConfig(max_length=40, **search)
    prompts = [*PROMPTS, PROMPTS[0]._replace(prefix=(7, 8))]
    expected, found = (
        [
            output
            for best in on(device).predictor(network, Lengths(64, 64)).generate(prompts, options)
            for output in best
        ]
        for device in ("cpu", "cuda")
    )
    assert [output.tokens for output in found] == [output.tokens for output in expected]
    assert [output.score for output in found] == pytest.approx([output.score for output in expected], abs=1e-3)
    assert "without CUDA graphs" not in said()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("lora", [False, True])
def test_between_steps_a_predictor_in_half_precision_has_the_newest_weights(precision, lora, said):
    network, estimator = network_of(lora=lora), on("cuda", precision=precision)
    predictor, scores = estimator.predictor(network, Lengths(64, 64)), []
    with trainer_of(network, estimator, ipu_t5.AdamW()) as trainer:
        for step in range(8):
            trainer.run(step, [batch(0)], [0.01])
            outputs = [best for best, *_ in predictor.generate(PROMPTS, SearchConfig(max_length=40))]
            pairs = [(prompt.inputs, torch.tensor(best.tokens).numpy()) for prompt, best in zip(PROMPTS, outputs)]
            rescored = predictor.score([Example(*pair) for pair in pairs])
            assert [best.score for best in outputs] == pytest.approx(rescored, rel=0.03, abs=0.1)
            scores.append(sum(predictor.score(batch(0).examples)))
    assert scores[-1] > scores[0] + 5
    assert "without CUDA graphs" not in said()


def test_a_step_that_really_runs_out_of_memory_is_cut_smaller(said):
    architecture, rows = ipu_t5.Architecture(vocab_size=192, dropout_rate=0.0), batch(0, [(256, 256)] * 128)
    with trainer_of(T5.random(architecture, 0), on("cuda")) as trainer:
        (expected,) = trainer.run(0, [rows], [0.0])
    with memory_limit(2**31), trainer_of(T5.random(architecture, 0), on("cuda")) as trainer:
        (found,) = trainer.run(0, [rows], [0.0])
    assert "ran out of memory" in said()
    assert found.loss == pytest.approx(expected.loss, rel=1e-4)


@contextlib.contextmanager
def memory_limit(spare_bytes):
    """Lets torch take only so much more of the GPU. The budget doesn't see this limit, so memory really runs out."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare_bytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_scoring_and_embedding_that_really_run_out_of_memory_go_on(said):
    network = T5.random(ipu_t5.Architecture(vocab_size=192, num_layers=1), 0)
    examples = [tiny.example(512, 8, seed) for seed in range(256)]
    predictor, prompts = on("cuda").predictor(network, Lengths(512, 8)), [Prompt(each.inputs) for each in examples]
    expected = predictor.score(examples), predictor.embed(prompts)
    with memory_limit(2**27):
        assert predictor.score(examples) == pytest.approx(expected[0], rel=1e-4)
        assert predictor.embed(prompts) == pytest.approx(expected[1], abs=1e-3)
    assert "ran out of memory" in said()


def test_decoding_that_really_runs_out_of_memory_goes_on(said):
    network, options = T5.random(ipu_t5.Architecture(vocab_size=192, num_layers=1), 0), SearchConfig(max_length=4)
    prompts = [Prompt(tiny.example(512, 1, seed).inputs) for seed in range(128)]
    predictor = on("cuda").predictor(network, Lengths(512, 4))
    expected = [best.score for (best,) in predictor.generate(prompts, options)]  # It keeps its cache.
    with memory_limit(2**27):
        assert [best.score for (best,) in predictor.generate(prompts, options)] == pytest.approx(expected, abs=1e-2)
    assert "ran out of memory" in said()


def test_graphs_are_recorded_once_and_serve_later_calls_and_streams(monkeypatch, said):
    predictor, options = on("cuda").predictor(network_of(lora=True), Lengths(64, 64)), SearchConfig(max_length=40)
    recorded, record = [], GraphRecorder._record
    monkeypatch.setattr(GraphRecorder, "_record", lambda self, step: (recorded.append(1), record(self, step))[1])
    first = [predictor.generate(PROMPTS, options), list(predictor.stream(PROMPTS[0], options))]
    predictor.generate(PROMPTS, options)  # A shape is recorded when it comes for the second time.
    count = len(recorded)
    torch.cuda.empty_cache()
    litter = torch.full((2**24,), torch.nan, device="cuda")  # In the place of anything that was wrongly freed.
    assert tokens_of(predictor.generate(PROMPTS, options)) == tokens_of(first[0])
    assert first[1][-1] == first[0][0][0].tokens and litter.isnan().all()
    assert 1 <= count == len(recorded) and "without CUDA graphs" not in said()

    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # Other code can record its own, outside inference mode.
        litter.zero_()


def test_a_models_graphs_outlive_another_models(said):
    networks = [T5.random(ipu_t5.Architecture(vocab_size=192, num_layers=1), 0) for _ in range(2)]
    predictors = [on("cuda", precision="float16").predictor(network, Lengths(64, 64)) for network in networks]
    options = SearchConfig(max_length=40)
    *_, expected = (tokens_of(predictor.generate(PROMPTS, options)) for predictor in predictors * 2)
    take_idle_decoder(networks[0])
    gc.collect()
    torch.cuda.empty_cache()
    litter = torch.zeros(2**26, dtype=torch.uint8, device="cuda")  # In the place of anything that was wrongly freed.
    assert tokens_of(predictors[1].generate(PROMPTS, options)) == expected
    assert not litter.any() and "without CUDA graphs" not in said()


@pytest.mark.parametrize("place", OVERFLOWS)
def test_float16_trains_decodes_and_scores_beyond_its_range(place):
    network, examples = overflowing(network_of(tiny.T5_1_1), place)[0], batch(0).examples
    exact, half = (each.predictor(network, Lengths(64, 64)) for each in (on("cpu"), on("cuda", precision="float16")))
    assert half.score(examples) == pytest.approx(exact.score(examples), rel=5e-3)
    outputs = [best for best, *_ in half.generate(PROMPTS, SearchConfig(max_length=8))]
    written = [Example(prompt.inputs, torch.tensor(best.tokens).numpy()) for prompt, best in zip(PROMPTS, outputs)]
    assert [best.score for best in outputs] == pytest.approx(exact.score(written), rel=5e-3, abs=0.02)
    losses = []
    for estimator in (on("cpu"), on("cuda", precision="float16")):
        with trainer_of(network, estimator) as trainer:
            losses += [result.loss for result in trainer.run(0, [batch(0)], [0.0])]
    assert losses[1] == pytest.approx(losses[0], rel=5e-3)


def test_inference_and_a_frozen_base_take_half_the_memory():
    network = network_of(ipu_t5.Architecture(vocab_size=192, **FLAN), lora=True)
    exact, estimator = {name: x.clone() for name, x in network.state_dict().items()}, on("cuda", precision="float16")
    float32_bytes = 4 * sum(map(torch.numel, network.parameters()))

    def allocated():
        gc.collect()
        return torch.cuda.memory_allocated()

    clear_inference_weights(network)
    before = allocated()
    with trainer_of(network, estimator):
        assert 0.45 < (allocated() - before) / float32_bytes < 0.6
    assert all(torch.equal(x, exact[name]) for name, x in network.state_dict().items())
    estimator.predictor(network, Lengths(64, 64)).score(batch(0).examples)  # cuBLAS takes its workspace.
    clear_inference_weights(network)
    before = allocated()
    estimator.weight_packer(network)
    assert 0.45 < (allocated() - before) / float32_bytes < 0.6


def test_many_predictions_leave_no_memory_behind():
    predictor, reserved = TorchEstimator("cuda").predictor(network_of(), Lengths(64, 64)), []
    for _ in range(20):
        predictor.generate(PROMPTS, SearchConfig(max_length=40))
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[3]


def test_a_model_predicts_scores_and_exports_as_on_a_cpu(make_model, tmp_path):
    inputs, targets = map(list, zip(*tiny.pairs(8)))
    expected, found = make_model("cpu"), make_model("gpu", estimator=on("cuda"))
    assert found.predict(inputs, beam_size=2) == expected.predict(inputs, beam_size=2)
    assert found.score(inputs, targets)[0] == pytest.approx(expected.score(inputs, targets)[0], abs=1e-3)
    found.export(tmp_path / "of_gpu")
    expected.export(tmp_path / "of_cpu")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("of_gpu", "of_cpu")}) == 1


@pytest.mark.slow
@pytest.mark.skipif(not versions.TORCH_COMPILES_BLOCKS, reason="needs torch 2.8")
def test_compiled_blocks_follow_plain_ones_over_batches_of_other_sizes(said):
    """It comes last, since `make gpu-check` may have to stop it."""

    def trained(compile_blocks):
        network = network_of(dataclasses.replace(tiny.T5_1_1, d_kv=64), dropout=0.1)
        with trainer_of(network, on("cuda", compile_blocks=compile_blocks)) as trainer:
            losses = [trainer.run(step, [batch(step, LENGTHS[0] * (3 + step))], [0.01])[0].loss for step in range(4)]
        return losses, network.state_dict()

    torch.testing.assert_close(trained(True), trained(False), atol=1e-3, rtol=1e-3)
    assert "Compiling" in said() and "without torch.compile" not in said()
