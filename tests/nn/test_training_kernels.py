"""The native kernels for training, in each instruction set that this processor has, against PyTorch's arithmetic."""

import contextlib
import ctypes
import dataclasses
import itertools
import os
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import ipu_t5
from ipu_t5.core.batch import Batch
from ipu_t5.core.lengths import BatchShape
from ipu_t5.models.losses import SummedLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import flat_features
from ipu_t5.nn.kernels import dense, native, training
from ipu_t5.training.objective import T5Workload
from tests import tiny
from tests.fast_paths import UNEVEN

KERNELS = native.available(Path(os.environ.get("TESTED_LIBRARY", native.LIBRARY)))
ODD = {"vocab_size": 263, "d_model": 261, "d_kv": 19, "d_ff": 275, "num_heads": 2, "num_layers": 1}
ARCHITECTURES = {  # A CPU updates a matrix alone, and so natively, only if it is this large.
    "1.0": dataclasses.replace(tiny.T5_1_0, **ODD),
    "UMT5": dataclasses.replace(tiny.UMT5, **ODD),
    "UL2": dataclasses.replace(tiny.T5_1_1, **ODD, feed_forward_proj="gated-silu"),
}
every_instruction_set = pytest.mark.parametrize("name", KERNELS)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@every_instruction_set
@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 3, 33), (103, 515, 131), (200, 20, 530)], ids=str)
def test_a_product_in_any_layout(name, sizes):
    rows, depth, columns = sizes
    torch.manual_seed(0)

    def layouts(*shape):
        return torch.randn(shape), torch.randn(shape[::-1]).t(), torch.randn(*shape, 2)[..., 0]

    for a, b in itertools.product(layouts(rows, depth), layouts(depth, columns)):
        expected, found = (a.double() @ b.double()).float(), training.product(KERNELS[name], a, b)
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
        torch.testing.assert_close(training.product(KERNELS[name], a, b, found), 2 * expected, atol=4e-4, rtol=0)


def one_step(name, architecture, monkeypatch):
    """Returns the loss, the gradients and the new weights, and the kernels that ran."""
    ran, run = set(), native.Kernels.run
    with monkeypatch.context() as patch:
        patch.setattr(native, "candidates", lambda: [KERNELS[name]] if name else [])
        patch.setattr(dense, "_product_kernels", training.kernels_for)
        training.kernels_for(torch.ones(1, 1))  # The probe runs them all.
        patch.setattr(native.Kernels, "run", lambda *given, **named: ran.add(given[1]) or run(*given, **named))
        network, gradients = T5.random(architecture, seed=0), {}
        for key, parameter in network.named_parameters():
            parameter.register_hook(lambda gradient, key=key: gradients.update({key: gradient.clone()}))
        objective = ipu_t5.Objective(z_loss=0.01, label_smoothing=0.1)
        workload = T5Workload(network, objective, BatchShape(8, {"inputs": 64, "targets": 64}, False))
        optimizer = ipu_t5.Adafactor(weight_decay=0.1, min_dim_size_to_factor=2)
        with contextlib.closing(
            ipu_t5.TorchEstimator("cpu", "float32").trainer(workload, optimizer, 0, None)
        ) as trainer:
            (result,) = trainer.run(0, [Batch([[example] for example in UNEVEN * 3])], [0.1])
    matrices = {key: value for key, value in network.state_dict().items() if value.dim() == 2}
    return (torch.tensor(result.loss), gradients, matrices), ran


@every_instruction_set
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_step_is_pytorchs_with_the_same_dropout(name, family, monkeypatch):
    expected, _ = one_step(None, ARCHITECTURES[family], monkeypatch)
    found, ran = one_step(name, ARCHITECTURES[family], monkeypatch)
    torch.testing.assert_close(found[:2], expected[:2], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(found[2], expected[2], atol=2e-4, rtol=1e-4)
    assert len(ran) == (10 if family == "1.0" else 12)


def test_threads_change_no_bit_of_a_kernels_result():
    kernels = next(iter(KERNELS.values()))
    torch.manual_seed(0)
    x, weight, bias = torch.randn(600, 256), torch.randn(256), torch.randn(4, 2 * 150 - 1)
    spans = training.AttentionSpans([150] * 4, [150] * 4)

    def results():
        leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
        normed = training.RMSNorm.apply(kernels, *leaves[:2], 1e-6).view(600, 4, 64)
        attended = training.UnpaddedAttention.apply(kernels, spans, normed, normed, normed, leaves[2]).flatten(1)
        return attended, torch.autograd.grad(attended, leaves, x), training.product(kernels, x.t(), x)

    expected = results()
    with threads(4):
        torch.testing.assert_close(results(), expected, atol=0, rtol=0)


def test_training_takes_the_kernels_only_on_torchs_own_threads(monkeypatch):
    kernels = training.kernels_for(torch.ones(1, 1))
    elsewhere = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: False)  # What another OpenMP would say.
    assert not kernels.library.t5_shares_threads(elsewhere, 2)
    with threads(2):
        assert training.kernels_for(torch.ones(1, 1)) is kernels
        monkeypatch.setattr(native, "shares_threads", lambda *_: False)
        assert training.kernels_for(torch.ones(1, 1)) is None


@every_instruction_set
@pytest.mark.parametrize("activation", training.GATED_ACTIVATIONS)
def test_the_gate_and_its_slope_hold_far_from_zero(name, activation):
    x = torch.tensor([[-2e4, -100, -41, -9, -3, -1e-3, 0, 0.7, 3, 9, 100, 2e4]], requires_grad=True)
    ones, example = torch.ones_like(x), torch.zeros(1, dtype=torch.int64)
    found = training.GatedActivation.apply(KERNELS[name], activation, x, ones, ones, example)
    expected = (F.silu(x.double()) if activation == "silu" else F.gelu(x.double(), approximate="tanh")).float()
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, ones) for y in (found, expected)), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["layer.0.SelfAttention.k", "layer.0.layer_norm", "layer.1.DenseReluDense.wi_0"])
def test_a_weight_that_isnt_finite_reaches_the_loss(where, broken):
    network = T5.random(tiny.T5_1_1, seed=0)
    network.get_parameter(f"encoder.block.1.{where}.weight").detach().view(-1)[3] = broken
    assert not SummedLoss(network)(**flat_features(UNEVEN, tiny.T5_1_1)).isfinite()


def test_a_target_outside_the_vocabulary_is_an_error():
    features = flat_features(UNEVEN, tiny.T5_1_1)
    features["decoder_target_tokens"][-1] = 10**9
    with pytest.raises(IndexError, match="outside the vocabulary"):
        SummedLoss(T5.random(tiny.T5_1_1, seed=0))(**features)


def test_an_update_advances_the_weights_version():
    weight = torch.nn.Parameter(torch.ones(300, 300))
    weight.grad, before = torch.ones(300, 300), weight._version
    ipu_t5.Adafactor().build([weight]).step()
    assert weight._version > before and (weight < 1).all()


def test_kernels_that_give_wrong_results_are_passed_over(monkeypatch, said):
    class Miscompiled(native.Kernels):
        def run(self, name, tasks, matrices, *others, **named):
            super().run(name, tasks, matrices, *others, **named)
            if name == "gate":
                matrices[-1].zero_()

    sound = KERNELS["portable"]
    monkeypatch.setattr(native, "candidates", lambda: [Miscompiled(*sound._replace(name="wrong")), sound])
    assert training.kernels_for(torch.ones(1, 1)) is sound
    assert "Doing without the native kernels for training" in said()
