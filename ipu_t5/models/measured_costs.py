"""The planner's profile of any model, measured by running it. `costs` works out a T5's from its sizes."""

from __future__ import annotations

import functools
from typing import Sequence

import torch
from torch import nn

from ipu_t5.core.errors import UserError
from ipu_t5.models.costs import ActivationSizes, LayerCost, ModelProfile
from ipu_t5.nn.features import Features


class _LayerMeter:
    """Adds up the weights, activations and multiplications of what has run since the last cut point."""

    def __init__(self, module: str, group: str, received: int):
        self.module = module
        self.group = group
        self.received = received  # The number of values in its inputs.
        self.parameters: set[nn.Parameter] = set()
        self.multiplications = self.activations = 0

    def add(self, module: nn.Module, output: object) -> None:
        self.parameters.update(module.parameters(recurse=False))
        if torch.is_tensor(output) and not any(module.children()):
            self.activations += output.numel()
            if isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d)):
                self.multiplications += output.numel() * module.weight[0].numel()

    def cost(self, counted: set[nn.Parameter]) -> LayerCost:
        own = self.parameters - counted
        count = sum(p.numel() for p in own)
        trained = sum(p.numel() for p in own if p.requires_grad)
        costs = self.multiplications, ActivationSizes(self.received), ActivationSizes(self.activations)
        return LayerCost(self.module, self.group, count, trained, *costs, output=self.received)


def measure_profile(module: nn.Module, cut_points: Sequence[str], row: Features) -> ModelProfile:
    """Measures the planner's profile of a model, by running one row through it on the host.

    It leaves hooks on `module`, so give it a copy. Attention's scores aren't counted.
    """
    meters = [_LayerMeter("", "embedding", 0)]
    finished: list[str] = []

    def before(name: str, part: nn.Module, inputs: tuple[object, ...]) -> None:
        received = sum(x.numel() for x in inputs if torch.is_tensor(x))
        if name in cut_points:
            meters.append(_LayerMeter(name, "layers", received))
        elif cut_points[-1] in finished and meters[-1].group != "head" and list(part.parameters(recurse=False)):
            meters.append(_LayerMeter(name, "head", received))

    def after(name: str, part: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        finished.append(name)
        # A container's own weights, such as ViT's class token, belong to where it ends.
        meters[-1].add(part, output)

    for name, part in module.named_modules():
        part.register_forward_pre_hook(functools.partial(before, name))
        part.register_forward_hook(functools.partial(after, name))
    with torch.no_grad():
        module.eval()(**row)

    if [meter.module for meter in meters if meter.group == "layers"] != list(cut_points):
        raise UserError(
            f"The layers {cut_points[0]} to {cut_points[-1]} don't each run once, in order, so they can't be a "
            "pipeline. Register another list, or use force_to_pipelined=True with no registration."
        )
    if meters[-1].group != "head":
        meters.append(_LayerMeter("", "head", 0))
    embedding, *layers, head = meters
    tied = bool(embedding.parameters & head.parameters)
    return ModelProfile(
        embedding.cost(set()), [x.cost(set()) for x in layers], head.cost(embedding.parameters), tied, 1
    )
