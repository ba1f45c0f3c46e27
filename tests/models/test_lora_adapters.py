"""LoRA's sums, against PEFT's and on each estimator. Runs and their files are in tests/checkpoints/."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
import transformers

import ipu_t5
from ipu_t5.checkpoints import weights
from ipu_t5.core import meta_tensors, versions
from ipu_t5.core.lengths import Lengths
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.models import lora_adapters
from ipu_t5.models.losses import SummedLoss
from ipu_t5.models.resizing import with_cae_changes, with_new_token_embeddings
from ipu_t5.nn import attention
from ipu_t5.nn.features import fixed_row_features, flat_features
from ipu_t5.nn.kernels import dense, sparse
from ipu_t5.nn.lora import LoRA
from tests import tiny
from tests.estimators.ipu import runs
from tests.fast_paths import generate_as_on_a_gpu

EVERYWHERE = LoRA(rank=3, alpha=5, targets="all-linear")
LABELLED = [tiny.example(length, 2) for length in (40, 45, 50)]  # Long inputs and short targets take the fast paths.
SHORT = [tiny.example(*lengths) for lengths in [(5, 3), (1, 1), (9, 8), (12, 5)]]


def trained(lora=EVERYWHERE, architecture=tiny.T5_1_0):
    """As if: the adapters change every result."""
    network, generator = lora_adapters.with_lora(runs.network(architecture), lora), torch.Generator().manual_seed(1)
    for name, parameter in lora_adapters.tunable_parameters(network).items():
        if name.endswith(".B"):
            parameter.detach().normal_(std=0.1, generator=generator)
    return network


def in_peft(network, folder):
    """PEFT's model, with its own choice of matrices and our values. Returns it, and its adapters under our names."""
    peft, lora = pytest.importorskip("peft"), network.lora
    weights.write_network(folder, lora_adapters.base_of(network), max_length=8)
    targets = lora.targets if isinstance(lora.targets, str) else list(lora.targets)
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets)
    theirs = peft.get_peft_model(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), config)
    added = {
        name.replace(".lora_", ".lora.").replace(".default.weight", ""): parameter
        for name, parameter in theirs.base_model.model.named_parameters()
        if parameter.requires_grad
    }
    assert added.keys() == lora_adapters.tunable_parameters(network).keys()
    for name, parameter in added.items():
        parameter.detach().copy_(network.get_parameter(name))
    return theirs, added


def their_loss(model, example):
    inputs, labels = torch.tensor(example.inputs)[None], torch.tensor(example.targets)[None]
    return model(input_ids=inputs, labels=labels).loss * labels.numel()


@pytest.fixture
def fast_paths(monkeypatch):
    """Switches on those that a tiny random network wouldn't take, and lists those that are taken."""
    taken = set()

    def spy(owner, name):
        def noting(*arguments):
            taken.add(owner.__name__)
            return original(*arguments)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, noting)

    spy(attention.AbsorbedCrossAttention, "attend")
    spy(sparse.SparseFeedForward, "apply")
    monkeypatch.setattr(sparse, "_MAX_ACTIVE_SHARE", 1.0)
    if versions._x86_features():
        monkeypatch.setattr(dense, "_MIN_MULTIPLICATIONS", 0)
        monkeypatch.setattr(versions, "onednn_is_faster", lambda: True)
    return taken


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        (tiny.T5_1_0, EVERYWHERE),
        (tiny.T5_1_0, LoRA()),
        (tiny.T5_1_1, LoRA(2, 7, targets=["wi_1", "wo", "EncDecAttention.k"])),
        (tiny.T5_1_0, LoRA(targets=r"decoder\..*\.(wi|o)")),
    ],
)
def test_loss_and_gradients_match_peft_on_every_path(architecture, lora, fast_paths, tmp_path):
    network = trained(lora, architecture)
    theirs, added = in_peft(network, tmp_path)
    expected = sum(their_loss(theirs, example) for example in LABELLED)
    expected.backward()
    runs.workload(network)  # Freezes the base.
    for features in (
        flat_features(LABELLED, tiny.T5_1_0),
        fixed_row_features([LABELLED[:2], LABELLED[2:]], Lengths(90, 5), tiny.T5_1_0),
    ):
        network.zero_grad()
        loss = SummedLoss(network)(**features)
        loss.backward()
        torch.testing.assert_close(loss, expected)
        gradients = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
        torch.testing.assert_close(gradients, {name: p.grad for name, p in added.items()}, atol=2e-4, rtol=1e-4)
    only_for_relu = {"SparseFeedForward"} if architecture is tiny.T5_1_0 else set()
    assert fast_paths == {"AbsorbedCrossAttention", *only_for_relu}


def test_dropout_falls_where_pefts_does(fast_paths, monkeypatch, tmp_path):
    def drop_odd_features(x, p=0.5, training=True, inplace=False):
        return x * (torch.arange(x.shape[-1]) % 2 == 0) / (1 - p) if training and p else x

    monkeypatch.setattr(torch.nn.functional, "dropout", drop_odd_features)
    network, losses = trained(dataclasses.replace(EVERYWHERE, dropout=0.3)), []
    theirs, _ = in_peft(network, tmp_path)
    for training in (True, False):
        assert not fast_paths
        losses.append(SummedLoss(network).train(training)(**flat_features(LABELLED, tiny.T5_1_0)))
        torch.testing.assert_close(losses[-1], sum(their_loss(theirs.train(training), each) for each in LABELLED))
    assert abs(losses[0] - losses[1]) > 0.01


@pytest.mark.usefixtures("poptorch", "fast_paths")
def test_every_decoder_scores_as_peft_does(monkeypatch, tmp_path):
    network, options = trained().eval(), SearchConfig(2, alpha=0.0, max_length=4, n_best=2)
    theirs, _ = in_peft(network, tmp_path)
    prompts = [Prompt(example.inputs) for example in SHORT]
    found = [each.predictor(network, runs.LENGTHS).generate(prompts, options) for each in (runs.cpu(), runs.ipu())]
    monkeypatch.setenv("IPU_T5_KERNELS", "none")  # So the adapters stay apart.
    found.append(runs.cpu().predictor(network, runs.LENGTHS).generate(prompts, options))
    with torch.no_grad():
        for results in [*found, generate_as_on_a_gpu(network, prompts, options)]:
            for example, best in zip(SHORT, results):
                written = [dataclasses.replace(example, targets=np.array(tokens)) for tokens, _ in best]
                expected = [-float(their_loss(theirs, each)) for each in written]
                assert [score for _, score in best] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_low_precision_keeps_the_adapters(precision):
    network, rounding = trained(), ipu_t5.TorchEstimator("cpu", precision)
    exact, rounded, base = (
        np.array(estimator.predictor(each, runs.LENGTHS).score(SHORT))
        for estimator, each in [
            (runs.cpu(), network),
            (rounding, network),
            (runs.cpu(), lora_adapters.base_of(network)),
        ]
    )
    assert abs(rounded - exact).sum() < 0.2 * abs(base - exact).sum()


@pytest.mark.parametrize(
    ("estimator", "tolerance"),
    [
        (runs.ipu(layers_per_ipu=[1, 1, 1, 1], replication_factor=2, recompute_checkpoint_every_layer=True), 2e-5),
        (runs.ipu("float16", layers_per_ipu=[2, 2]), 2e-2),
        (ipu_t5.TorchEstimator("cpu", "float32", layout="rows", recompute=True), 2e-5),
        (ipu_t5.TorchEstimator("cpu", "bfloat16"), 2e-2),
    ],
)
@pytest.mark.usefixtures("poptorch")
def test_estimators_train_alike_and_leave_the_base_alone(estimator, tolerance):
    ours, theirs = trained(), trained()
    sgd = {"optimizer": ipu_t5.SGD(), "schedule": lambda *_: 0.03}  # Steps well above the weights' rounding in float16.
    records, _ = runs.train(estimator, ours, range(3), **sgd)
    expected, _ = runs.train(runs.cpu(), theirs, range(3), **sgd)
    assert runs.losses(records) == pytest.approx(runs.losses(expected), rel=tolerance)
    start = runs.weights(trained())
    moved, should = runs.weights(ours) - start, runs.weights(theirs) - start
    assert (moved - should).norm() < 10 * tolerance * should.norm()
    assert torch.equal(runs.weights(lora_adapters.base_of(ours)), runs.weights(runs.network()))


@pytest.mark.parametrize("architecture", [tiny.T5_1_0, tiny.T5_1_1], ids=["tied", "untied"])
@pytest.mark.parametrize("ids", [range(100, 150), range(120, 199)], ids=["within the table", "past its end"])
@pytest.mark.usefixtures("poptorch")
def test_new_rows_train_as_the_merged_tables_rows_would(architecture, ids):
    def network():
        return with_new_token_embeddings(trained(architecture=architecture), ids, unknown_id=2, seed=0)

    sgd = {"optimizer": ipu_t5.SGD(), "schedule": lambda *_: 0.03}
    whole = copy.deepcopy(lora_adapters.merged(network()))
    expected, _ = runs.train(runs.cpu(), whole, range(1), **sgd)
    in_pieces = runs.ipu(layers_per_ipu=[2, 2], projection_serialization_factor=2)
    for estimator in (runs.cpu(), ipu_t5.TorchEstimator("cpu", "float32", layout="rows"), in_pieces):
        records, _ = runs.train(estimator, ours := network(), range(1), **sgd)
        assert runs.losses(records) == pytest.approx(runs.losses(expected), rel=1e-5)
        for name, table in whole.tables.items():
            torch.testing.assert_close(ours.new_rows[name].values(), table.weight[ids.start : ids.stop])
        assert torch.equal(runs.weights(lora_adapters.base_of(ours)), runs.weights(runs.network(architecture)))
    on_ipus, on_cpu = (each.predictor(ours, runs.LENGTHS).score(SHORT) for each in (runs.ipu(), runs.cpu()))
    assert on_ipus == pytest.approx(on_cpu, rel=1e-4)


@pytest.mark.usefixtures("poptorch")
def test_inference_follows_training():
    for estimator in (runs.cpu(), runs.ipu()):
        network = trained()
        predictor = estimator.predictor(network, runs.LENGTHS)
        before = predictor.score(SHORT)
        runs.train(estimator, network, range(1))
        fresh = runs.cpu().predictor(copy.deepcopy(network), runs.LENGTHS).score(SHORT)
        assert predictor.score(SHORT) == pytest.approx(fresh, rel=1e-5) and fresh != pytest.approx(before, rel=1e-3)


def test_frozen_weights_cost_no_gradient_products():
    flop_counter = pytest.importorskip("torch.utils.flop_counter")

    def backward_over_forward(network):
        module, counts = runs.workload(network).module, []
        with flop_counter.FlopCounterMode(display=False) as counter:
            loss = module(**fixed_row_features([SHORT[:2]], runs.LENGTHS, tiny.T5_1_0))
            counts.append(counter.get_total_flops())
            loss.backward()
            return counter.get_total_flops() / counts[0] - 1

    assert backward_over_forward(runs.network()) == pytest.approx(2)
    assert backward_over_forward(trained(LoRA(rank=1))) < 1.15


def test_new_adapters_change_nothing_and_share_the_base():
    plain, random_state = runs.network(), torch.get_rng_state()
    network = lora_adapters.with_lora(plain, EVERYWHERE)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert plain.lora is None and set(plain.parameters()) < set(network.parameters())
    assert torch.equal(runs.weights(lora_adapters.merged(network)), runs.weights(plain))
    assert lora_adapters.with_lora(network, EVERYWHERE, seed=1) is network


def test_deferred_weights_are_adapted_and_merged_like_whole_ones():
    deferred = trained()
    meta_tensors.defer(deferred)
    ours, theirs = (lora_adapters.with_lora(network, LoRA(), seed=2) for network in (deferred, trained()))
    assert all(parameter.is_meta for parameter in ours.parameters())
    meta_tensors.materialize(ours)
    assert torch.equal(runs.weights(ours), runs.weights(theirs))


def test_what_is_trained():
    network = lora_adapters.with_lora(with_cae_changes(runs.network(), cut_cross_attention=True), LoRA(targets=["q"]))
    names = set(runs.workload(network, variable_filter=r"^decoder\.(block\.1|bottleneck)").trained_parameters())
    adapter = "decoder.block.1.layer.0.SelfAttention.q.lora"
    assert names == {f"{adapter}.A", f"{adapter}.B", "decoder.bottleneck.weight", "decoder.bottleneck.bias"}
    with pytest.raises(ipu_t5.UserError, match="LoRA trains no others"):
        runs.workload(network, variable_filter="shared")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 0}, "rank"),
        ({"alpha": 0}, "alpha"),
        ({"dropout": 1}, "dropout"),
        ({"targets": []}, "must be a list"),
        ({"targets": "("}, "isn't a regular expression"),
        ({"targets": "q"}, "Give a list"),
        ({"targets": ["q", "wi_0"]}, r"'wi_0' matches no matrix.*'wi', 'wo'\]"),
        ({"targets": ["lm_head"]}, "matches no matrix"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ipu_t5.UserError, match=message):
        lora_adapters.with_lora(runs.network(), LoRA(**settings))
