"""float16 under autocast, as on a T4, with weights that are scaled so that plain float16 overflows."""

import pytest
import torch

from ipu_t5.models.losses import SummedLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import flat_features
from tests import tiny
from tests.fast_paths import FLOAT16_MAX, OVERFLOWS, UNEVEN, needs_float16, overflowing


@needs_float16
@pytest.mark.parametrize("place", OVERFLOWS)
def test_the_loss_and_the_gradients_are_float32s(place):
    network, watched = overflowing(T5.random(tiny.T5_1_1.with_dropout(0), seed=0), place)
    features, peaks, results = flat_features(UNEVEN, network.architecture), [], []
    watched.register_forward_hook(lambda _, inputs, output: peaks.append(max(inputs[0].max(), output.max()).item()))
    for is_half in (False, True):
        with torch.autocast("cpu", torch.float16, enabled=is_half):
            loss = SummedLoss(network)(**features)
        results.append((loss.item(), *torch.autograd.grad(loss, [watched.weight, network.shared.weight])))
    (expected, *expected_gradients), (found, *found_gradients) = results
    assert peaks[0] > 4 * FLOAT16_MAX
    assert found == pytest.approx(expected, rel=2e-3)
    for ours, theirs in zip(found_gradients, expected_gradients):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()
