"""The planner's outline of a model that we didn't write, measured by running one row through it on the host."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import nn

from ipu_t5.core.errors import UserError
from ipu_t5.models.costs import ActivationSizes, LayerCost, ModelProfile
from ipu_t5.nn.features import Features


class _Stretch:
    """What has run since the last cut point."""

    def __init__(self, module: str, group: str, received: int):
        self.module, self.group, self.received = module, group, received
        self.parameters: set[nn.Parameter] = set()
        self.multiplications = self.activations = 0

    def add(self, module: nn.Module, output: Any) -> None:
        self.parameters.update(module.parameters(recurse=False))
        if torch.is_tensor(output) and not any(module.children()):
            self.activations += output.numel()
            if isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d)):
                self.multiplications += output.numel() * module.weight[0].numel()

    def part(self, counted: set[nn.Parameter]) -> LayerCost:
        own = self.parameters - counted
        count, trained = sum(p.numel() for p in own), sum(p.numel() for p in own if p.requires_grad)
        costs = self.multiplications, ActivationSizes(self.received), ActivationSizes(self.activations)
        return LayerCost(self.module, self.group, count, trained, *costs, output=self.received)


def measure_profile(module: nn.Module, cut_points: Sequence[str], row: Features) -> ModelProfile:
    """Leaves hooks on `module`, so give it a copy. Attention's scores aren't counted."""
    stretches, finished = [_Stretch("", "embedding", 0)], []

    def before(name: str, part: nn.Module, inputs: Any) -> None:
        received = sum(x.numel() for x in inputs if torch.is_tensor(x))
        if name in cut_points:
            stretches.append(_Stretch(name, "layers", received))
        elif cut_points[-1] in finished and stretches[-1].group != "head" and list(part.parameters(recurse=False)):
            stretches.append(_Stretch(name, "head", received))

    def after(name: str, part: nn.Module, inputs: Any, output: Any) -> None:
        finished.append(name)
        # A container's own weights, such as ViT's class token, belong to where it ends.
        stretches[-1].add(part, output)

    for name, part in module.named_modules():
        part.register_forward_pre_hook(functools.partial(before, name))
        part.register_forward_hook(functools.partial(after, name))
    with torch.no_grad():
        module.eval()(**row)

    if [stretch.module for stretch in stretches if stretch.group == "layers"] != list(cut_points):
        raise UserError(
            f"The layers {cut_points[0]} to {cut_points[-1]} don't each run once, in order, so they can't be a "
            "pipeline. Register another list, or use force_to_pipelined=True with no registration."
        )
    if stretches[-1].group != "head":
        stretches.append(_Stretch("", "head", 0))
    embedding, *layers, head = stretches
    tied = bool(embedding.parameters & head.parameters)
    return ModelProfile(
        embedding.part(set()), [x.part(set()) for x in layers], head.part(embedding.parameters), tied, 1
    )
