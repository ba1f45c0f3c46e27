"""A script's torch optimizer goes on from the state that one of ours has saved, as 0.1.0's `IPUTrainer` did."""

import pytest
import torch
import transformers

from ipu_t5.estimators.optimizer_step import slots_on_cpu
from ipu_t5.optim import external, optimizers

ADAFACTOR = optimizers.Adafactor(multiply_by_parameter_scale=False, min_dim_size_to_factor=1, beta1=0.5)


@pytest.mark.parametrize(
    "ours, build",
    [
        (optimizers.AdamW(), lambda x: torch.optim.Adam(x, 0.1)),
        (optimizers.SGD(0.9), lambda x: torch.optim.SGD(x, 0.1, 0.9)),
        (ADAFACTOR, lambda x: transformers.Adafactor(x, 0.1, beta1=0.5, scale_parameter=False, relative_step=False)),
    ],
)
def test_it_goes_on_from_our_state(ours, build):
    torch.manual_seed(0)
    shapes = {"vector": (3,), "matrix": (3, 4), "kernel": (2, 3, 4)}
    # The kernel's gradients have one magnitude, so that it makes no difference whether their squares are factored.
    steps = [{name: torch.randn(shape) for name, shape in shapes.items()} for _ in range(4)]
    steps = [{**step, "kernel": step["kernel"].sign() * (index + 1)} for index, step in enumerate(steps)]

    def train(optimizer, parameters, gradients):
        optimizer.param_groups[0]["lr"] = 0.1
        for step in gradients:
            for name, parameter in parameters.items():
                parameter.grad = step[name].clone()
            optimizer.step()

    whole, resumed = ({name: torch.nn.Parameter(torch.ones(x)) for name, x in shapes.items()} for _ in range(2))
    train(build(whole.values()), whole, steps)
    train(first := ours.build(resumed.values()), resumed, steps[:2])
    saved = slots_on_cpu({name: first.state[parameter] for name, parameter in resumed.items()})
    external.load_state(second := build(resumed.values()), resumed, {"optimizer": type(ours).__name__}, saved)
    train(second, resumed, steps[2:])
    torch.testing.assert_close(resumed, whole)
