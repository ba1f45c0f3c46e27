"""Learning rate schedules."""

import pytest

from ipu_t5 import UserError
from ipu_t5.schedules import LinearDecay, LinearDecayRate, LinearWarmup, Noam, TruncatedRsqrt, as_schedule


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
