"""The optimizer step that the trainers share: loss scaling, clipping, and state that moves between devices."""

import math

import pytest
import torch

from ipu_t5 import LAMB, SGD, Adafactor, AdamW
from ipu_t5.core.errors import NotFiniteError
from ipu_t5.estimators.interface import TrainerState
from ipu_t5.estimators.optimizer_step import OptimizerStep, loss_and_squared_norm, slots_on_cpu
from ipu_t5.optim import optimizers
from tests.fast_paths import needs_gpu

needs_cpu_amp = pytest.mark.skipif(torch.__version__ < "2.4", reason="needs GradScaler and fused AdamW on a CPU")


def random_weights(seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"a": (4, 3), "b": (4, 3), "c": (5,)}
    return {name: torch.randn(shape, generator=generator).to(device) for name, shape in shapes.items()}


def set_gradients(weights, seed, scale):
    for name, gradient in random_weights(seed).items():
        weights[name].grad = (gradient * scale).to(weights[name].device)


def make_step(step, weights, seed, size=1.0, loss=1.0):
    set_gradients(weights, seed, size * step.loss_scale)
    totals = loss_and_squared_norm(torch.tensor(loss, device=weights["a"].device), weights.values())
    return step.run(seed, 0.1, totals)


@needs_cpu_amp
def test_loss_scaling_and_clipping_match_torchs():
    found, expected = random_weights(), random_weights()
    scaler, reference = torch.amp.GradScaler("cpu", growth_interval=2), torch.optim.SGD(expected.values(), lr=0.1)
    step = OptimizerStep(SGD(max_grad_norm=1.0), found, "float16")
    assert step.settings()["loss_scale"] == torch.amp.GradScaler("cpu").state_dict()
    step.restore(TrainerState({"optimizer": "SGD", "loss_scale": scaler.state_dict()}, {}))
    for seed, size in enumerate([1, math.inf, 0.01, 1, 1, math.nan, 0.01]):
        make_step(step, found, seed, size)
        set_gradients(expected, seed, scaler.scale(torch.tensor(float(size))))
        scaler.unscale_(reference)
        torch.nn.utils.clip_grad_norm_(expected.values(), 1.0)
        scaler.step(reference)
        scaler.update()
        assert step.settings()["loss_scale"] == scaler.state_dict()
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("precision", "fault", "message"),
    [
        ("float32", {"loss": math.nan}, "loss at step 1 is nan"),
        ("float32", {"size": 1e30}, "gradient at step 1 isn't finite"),  # Each element is finite.
        ("float16", {"size": math.inf}, "gradient at step 28 isn't finite"),  # Once the scale can go no lower.
    ],
)
def test_a_step_that_isnt_finite_changes_nothing(precision, fault, message):
    weights = random_weights()
    step = OptimizerStep(Adafactor(), weights, precision)
    with pytest.raises(NotFiniteError, match=message):
        for number in range(1, 100):
            make_step(step, weights, number, **fault)
    torch.testing.assert_close(weights, random_weights(), atol=0, rtol=0)
    assert not slots_on_cpu(step.slots())


def train_in_turns(optimizer, turns):
    """Makes two steps on each device that `turns` yields, from the state that the one before saved."""
    weights, saved = random_weights(), None
    for turn, device in enumerate(turns):
        weights = {name: weight.to(device) for name, weight in weights.items()}
        step = OptimizerStep(optimizer, weights, "float32")
        if saved:
            step.restore(saved)
        for seed in (2 * turn + 1, 2 * turn + 2):
            make_step(step, weights, seed)
        saved = TrainerState(step.settings(), slots_on_cpu(step.slots()))
    return {name: weight.cpu() for name, weight in weights.items()}, saved.tensors


@needs_cpu_amp
def test_fused_and_plain_adamw_resume_each_other(monkeypatch):
    def turns():
        for is_fused in (False, True, False, True):
            monkeypatch.setattr(optimizers, "_suits_fused_adamw", lambda _, is_fused=is_fused: is_fused)
            assert bool(AdamW().build([torch.zeros(1)]).defaults["fused"]) == is_fused
            yield "cpu"

    expected = train_in_turns(AdamW(weight_decay=0.1), ["cpu"] * 4)
    torch.testing.assert_close(train_in_turns(AdamW(weight_decay=0.1), turns()), expected)


@needs_gpu
@pytest.mark.parametrize("optimizer", [Adafactor(min_dim_size_to_factor=3), AdamW(), LAMB(), SGD(momentum=0.9)])
def test_a_gpu_and_a_cpu_resume_each_other(optimizer):
    found = train_in_turns(optimizer, ["cuda", "cpu", "cuda"])
    torch.testing.assert_close(found, train_in_turns(optimizer, ["cpu"] * 3), atol=1e-5, rtol=1e-4)
