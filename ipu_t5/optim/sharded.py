"""Optimizers for a process that holds only some rows of each tensor.

AdamW and SGD treat each number alone, and need no change. Adafactor and LAMB need sums over whole tensors. Here each
tensor's update is a generator, which yields its partial sums and finds them completed when it goes on. All tensors
advance together, so a step takes one or two exchanges, however many tensors there are.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Dict, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ipu_t5.optim.optimizers import LAMB, Adafactor, Optimizer

State = Dict[str, Tensor]
Update = Iterator[Sequence[Tensor]]
Rule = Callable[[Tensor, Tensor, torch.Size, State, Mapping[str, Any]], Update]


def is_cut_by_rows(slot: str, tensor: Tensor) -> bool:
    """Every shard has all of a step count, and of Adafactor's statistic for each column."""
    return tensor.dim() > 0 and slot != "vc"


def build_for_shards(
    settings: Optimizer, groups: list[Any], shapes: Mapping[Tensor, torch.Size], shards: Any
) -> torch.optim.Optimizer:
    """`shapes` are those of the whole tensors, and `shards` is the process group."""
    if isinstance(settings, Adafactor):
        return _Together(groups, functools.partial(_adafactor, settings), shapes, shards)
    if isinstance(settings, LAMB):
        return _Together(groups, functools.partial(_lamb, settings), shapes, shards)
    return settings.build(groups)


class _Together(torch.optim.Optimizer):
    def __init__(self, groups: list[Any], rule: Rule, shapes: Mapping[Tensor, torch.Size], shards: Any):
        super().__init__(groups, {"lr": 0.0})
        self._rule, self._shapes, self._shards = rule, shapes, shards

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        updates = [
            self._rule(part, part.grad, self._shapes[part], self.state[part], group)
            for group in self.param_groups
            for part in group["params"]
            if part.grad is not None
        ]
        while sums := [tensor for update in updates for tensor in next(update, ())]:
            joined = torch.cat([tensor.flatten() for tensor in sums])
            dist.all_reduce(joined, group=self._shards)
            for tensor, total in zip(sums, joined.split([tensor.numel() for tensor in sums])):
                tensor.copy_(total.view_as(tensor))


def _adafactor(
    settings: Adafactor, part: Tensor, gradient: Tensor, shape: torch.Size, state: State, group: Mapping[str, Any]
) -> Update:
    """The gradient's storage becomes the update, since all tensors' updates are under way at once."""
    one_minus_beta, weights = _count_step(state) ** -settings.decay_exponent, _squares(part)
    if settings.factored and len(shape) == 2 and min(shape) >= settings.min_dim_size_to_factor:
        squares = gradient * gradient
        rows = _average(state, "vr", squares.mean(1) + settings.epsilon1, one_minus_beta)
        all_rows, all_columns = rows.sum(), squares.sum(0)
        del squares
        yield all_rows, all_columns
        columns = _average(state, "vc", all_columns / shape[0] + settings.epsilon1, one_minus_beta)
        gradient.mul_((rows / (all_rows / shape[0])).rsqrt()[:, None]).mul_(columns.rsqrt())
    else:
        gradient.mul_(_average(state, "v", gradient * gradient + settings.epsilon1, one_minus_beta).rsqrt())
    update = _squares(gradient)
    yield update, weights

    scale = group["lr"]
    if settings.clipping_threshold is not None:
        scale = scale / ((update / shape.numel()).sqrt() / settings.clipping_threshold).clamp(min=1)
    size = (weights / shape.numel()).sqrt().clamp(min=settings.epsilon2) if settings.multiply_by_parameter_scale else 1
    gradient.mul_(scale * size)
    if decay := group.get("weight_decay", settings.weight_decay):
        part.mul_(1 - decay * group["lr"] * size)
    part.sub_(_average(state, "m", gradient, 1 - settings.beta1) if settings.beta1 else gradient)


def _lamb(
    settings: LAMB, part: Tensor, gradient: Tensor, shape: torch.Size, state: State, group: Mapping[str, Any]
) -> Update:
    (beta1, beta2), step = settings.betas, _count_step(state)
    _average(state, "m", gradient, 1 - beta1)
    _average(state, "v", gradient * gradient, 1 - beta2)
    gradient.copy_(state["m"] / (1 - beta1**step)).div_((state["v"] / (1 - beta2**step)).sqrt() + settings.eps)
    gradient.add_(part, alpha=group.get("weight_decay", settings.weight_decay))
    update, weights = _squares(gradient), _squares(part)
    yield update, weights

    trust = weights.sqrt().clamp(max=settings.max_weight_norm) / update.sqrt()
    gradient.mul_(torch.where((weights > 0) & (update > 0), trust, torch.ones_like(trust)))
    part.sub_(gradient, alpha=group["lr"])


def _count_step(state: State) -> float:
    state["step"] = state.get("step", torch.zeros((), dtype=torch.float64)) + 1
    return float(state["step"])


def _average(state: State, name: str, value: Tensor, one_minus_beta: float) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(value)
    return state[name].mul_(1 - one_minus_beta).add_(value, alpha=one_minus_beta)


def _squares(x: Tensor) -> Tensor:
    # Row by row first: one float32 sum over a whole embedding table loses digits.
    return torch.linalg.vector_norm(x, dim=-1).square().sum()
