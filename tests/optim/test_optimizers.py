import numpy as np
import pytest
import torch

from ipu_t5 import LAMB, Adafactor, AdamW, UserError
from ipu_t5.schedules import LinearDecay, LinearDecayRate, LinearWarmup, Noam, TruncatedRsqrt, as_schedule

# Factored both ways round, too thin to factor, a vector, and weights below epsilon2.
SHAPES = {"wide": (130, 200), "tall": (300, 128), "thin": (32, 200), "vector": (50,), "small": (140, 140)}


@pytest.mark.parametrize(
    ("ours", "name", "theirs"),
    [
        (Adafactor(), "adafactor", {}),
        (Adafactor(beta1=0.9), "adafactor", {"momentum": 0.9}),
        (
            Adafactor(factored=False, clipping_threshold=None),
            "adafactor",
            {"factored": False, "clipping_threshold": None},
        ),
        (Adafactor(multiply_by_parameter_scale=False), "adafactor", {"multiply_by_parameter_scale": False}),
        (AdamW(weight_decay=0.1), "adamw", {"weight_decay": 0.1}),
    ],
)
def test_updates_match_optax(ours, name, theirs):
    import optax

    generator = np.random.default_rng(0)
    start = {key: generator.normal(size=shape).astype(np.float32) for key, shape in SHAPES.items()}
    start["small"] *= 1e-5
    parameters = {key: torch.tensor(value) for key, value in start.items()}
    optimizer, reference = ours.build(parameters.values()), getattr(optax, name)(0.01, **theirs)
    optimizer.param_groups[0]["lr"] = 0.01
    expected, state = start, reference.init(start)

    for size in (1, 1e-3, 30, 1, 0, 1e-2):  # The jump to 30 makes the clipping act.
        gradients = {key: (size * generator.normal(size=shape)).astype(np.float32) for key, shape in SHAPES.items()}
        gradients["tall"][::2] = 0  # As in an embedding table.
        for key, parameter in parameters.items():
            parameter.grad = torch.tensor(gradients[key])
        optimizer.step()
        updates, state = reference.update(gradients, state, expected)
        expected = optax.apply_updates(expected, updates)

    for key, parameter in parameters.items():
        moved = np.asarray(expected[key]) - start[key]
        np.testing.assert_allclose(parameter.numpy() - start[key], moved, atol=2e-4 * np.abs(moved).max())


@pytest.mark.parametrize(("ours", "name"), [(AdamW, "adamw"), (LAMB, "lamb")])
def test_clipping_and_spared_parameters_match_optax(ours, name):
    import optax

    generator = np.random.default_rng(0)
    start = {key: generator.normal(size=5).astype(np.float32) for key in ("a.norm.weight", "a.my_norm.weight")}
    parameters = {key: torch.tensor(value) for key, value in start.items()}
    settings = ours(weight_decay=0.5, max_grad_norm=1.0, no_decay=["norm.weight"])
    optimizer = settings.build(settings.groups(parameters))
    decayed = {"a.norm.weight": False, "a.my_norm.weight": True}
    update = getattr(optax, name)(settings.default_learning_rate, eps=1e-8, weight_decay=0.5, mask=decayed)
    reference = optax.chain(optax.clip_by_global_norm(1.0), update)
    expected, state = start, reference.init(start)

    for size in (0.1, 30, 1):
        gradients = {key: (size * generator.normal(size=5)).astype(np.float32) for key in start}
        for key, parameter in parameters.items():
            parameter.grad = torch.tensor(gradients[key])
        optimizer.step()
        updates, state = reference.update(gradients, state, expected)
        expected = optax.apply_updates(expected, updates)

    for key, parameter in parameters.items():
        np.testing.assert_allclose(parameter.numpy(), expected[key], atol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "step", "rate"),
    [
        (Noam(), 0, 0.01),
        (Noam(), 40_000, 0.005),
        (Noam(), 95_000, 0.5 / 95_000**0.5),
        (Noam(linear_decay_fraction=0, multiplier=3), 90_000, 0.01),
        (Noam(offset=50_000), 97_500, 0.5 / 47_500**0.5),
        (TruncatedRsqrt(100), 25, 0.1),
        (TruncatedRsqrt(100), 400, 0.05),
        (LinearWarmup(), 2_500, 0.25),
        (LinearWarmup(0.5), 10_000, 0.2),
        (LinearDecay(), 10, 1),
        (LinearDecay(), 98_000, 0.2),
        (LinearDecayRate(offset=50_000), 75_000, 0.05),
        (0.003, 7, 0.003),
        ([0.1, LinearWarmup(10), LinearDecay], 5, 0.05),
        (lambda step: step / 10, 5, 0.5),
        (lambda step, total: step / total, 25_000, 0.25),
    ],
)
def test_schedules_follow_meshs_formulas(schedule, step, rate):
    assert as_schedule(schedule)(step, 100_000) == pytest.approx(rate)


@pytest.mark.parametrize("schedule", [-0.1, float("nan"), "0.1", [], lambda step: -1])
def test_impossible_rates_are_refused(schedule):
    with pytest.raises(UserError, match="rate"):
        as_schedule(schedule)(0, 10)
