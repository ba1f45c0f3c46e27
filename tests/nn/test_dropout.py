"""A run's own generator gives the masks that torch's global one would, given the same seed."""

import pytest
import torch
from torch.nn import functional as F

from ipu_t5.nn.dropout import drawing_from, dropout
from tests.fast_paths import needs_gpu


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_and_its_gradient_are_torchs(device, dtype):
    x = torch.arange(7 * 33.0).view(7, 33).to(device, dtype).requires_grad_()

    def twice(function):
        result = function(x, 0.1) + function(x, 0.3)
        return result, torch.autograd.grad(result.sum(), x)

    torch.manual_seed(5)
    expected, state = twice(F.dropout), torch.get_rng_state()
    with drawing_from(torch.Generator(device).manual_seed(5)):
        torch.testing.assert_close(twice(dropout), expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
