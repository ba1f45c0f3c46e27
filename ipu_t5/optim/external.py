"""A torch optimizer that someone else built, as an estimator runs it and as a checkpoint keeps its state."""

from __future__ import annotations

import collections
from typing import Any, Callable, Iterable, Mapping

import torch
from torch import Tensor

from ipu_t5.core.logging import log
from ipu_t5.optim.optimizers import Optimizer

# Checkpoints name a kind and its slots as our own optimizers do, wherever those make the same update.
_OUR_KINDS = {"Adam": "AdamW"}
_OUR_SLOTS = {
    "SGD": {"momentum_buffer": "velocity"},
    "Adafactor": {"exp_avg_sq_row": "vr", "exp_avg_sq_col": "vc", "exp_avg_sq": "v", "exp_avg": "m"},
}
_PLAIN_SLOTS = "plain_slots"  # Those that aren't tensors, such as a step count in an int.


class ExternalOptimizer(Optimizer):
    """Has an estimator call `step` in place of an update of its own, once the gradients are checked and clipped.

    The torch optimizer behind `step` keeps its state and its learning rates to itself.
    """

    default_learning_rate = 0.0

    def __init__(self, step: Callable[[], object], max_grad_norm: float | None):
        self._step = step
        self._max_grad_norm = max_grad_norm

    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        return _Delegate(parameters, self._step)

    def split_clipping(self) -> tuple[Optimizer, float | None]:
        return self, self._max_grad_norm


class _Delegate(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Any], step: Callable[[], object]):
        super().__init__(parameters, {"lr": 0.0})
        self._step = step

    def step(self, closure: Any = None) -> Any:
        self._step()


def dump_state(
    optimizer: torch.optim.Optimizer, parameters: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The state for these named `parameters`: its part for JSON, and its tensors, as "parameter/slot" on the CPU."""
    kind = _kind(optimizer)
    ours = _OUR_SLOTS.get(kind, {})
    slots = {
        f"{name}/{ours.get(slot, slot)}": value
        for name, parameter in parameters.items()
        for slot, value in optimizer.state.get(parameter, {}).items()
    }
    tensors = {key: value.cpu() for key, value in slots.items() if torch.is_tensor(value)}
    return {"optimizer": kind, _PLAIN_SLOTS: {key: x for key, x in slots.items() if key not in tensors}}, tensors


def load_state(
    optimizer: torch.optim.Optimizer,
    parameters: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
) -> None:
    """Gives `optimizer` a state from `dump_state`, or from one of our own optimizers of its kind."""
    kind = _kind(optimizer)
    if settings["optimizer"] != kind:
        log.warning(
            f"The checkpoint's optimizer was {settings['optimizer']}. {kind} starts from its weights with fresh state."
        )
        return
    theirs = {ours: slot for slot, ours in _OUR_SLOTS.get(kind, {}).items()}
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    indices = {id(parameter): index for index, parameter in enumerate(held)}
    state: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    # A tensor that was read may be a view of its file, which pruning will delete.
    for key, value in {**settings.get(_PLAIN_SLOTS, {}), **{key: x.clone() for key, x in tensors.items()}}.items():
        name, slot = key.split("/")
        if (index := indices.get(id(parameters.get(name)))) is not None:
            state[index][theirs.get(slot, slot)] = value
    for slots in state.values() if kind == "Adafactor" else ():
        if "exp_avg_sq" in slots and slots["exp_avg_sq"].dim() > 1:  # Ours doesn't factor a convolution's kernel.
            squares = slots.pop("exp_avg_sq")
            slots.update(exp_avg_sq_row=squares.mean(-1), exp_avg_sq_col=squares.mean(-2))
    optimizer.load_state_dict({**optimizer.state_dict(), "state": dict(state)})


def _kind(optimizer: torch.optim.Optimizer) -> str:
    name = type(optimizer).__name__
    if name == "Adafactor" and type(optimizer).__module__.startswith("torch."):  # It has other slots than Mesh's.
        return "torch.optim.Adafactor"
    return _OUR_KINDS.get(name, name)
