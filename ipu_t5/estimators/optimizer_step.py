"""The optimizer step: loss scaling, the check for NaNs, gradient clipping, the update, and the optimizer's state.

It is all that follows the backward passes, and is the same on one PyTorch device as in several processes.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Mapping

import torch
from torch import Tensor

from ipu_t5.core.errors import NotFiniteError
from ipu_t5.core.meta_tensors import value_of
from ipu_t5.estimators.interface import TrainerState
from ipu_t5.optim import foreach
from ipu_t5.optim.multi_tensor import ShardingInfo
from ipu_t5.optim.optimizers import Optimizer

Slots = Mapping[str, Mapping[str, Tensor]]  # An optimizer's state, by parameter and then by slot.

_MIN_LOSS_SCALE = 2.0**-10


class LossScaler:
    """Dynamic loss scaling for float16, with the rule and the saved form of torch's `GradScaler`.

    That class can't be told of an overflow in another process, and waits for the device to find one by itself.
    """

    def __init__(self, enabled: bool):
        self.state: dict[str, float] = {}
        if enabled:
            self.state = {
                "scale": 2.0**16,
                "growth_factor": 2.0,
                "backoff_factor": 0.5,
                "growth_interval": 2000,
                "_growth_tracker": 0,
            }

    @property
    def scale(self) -> float:
        return self.state.get("scale", 1.0)

    @property
    def can_back_off(self) -> bool:
        """Whether a lower scale might cure an overflow."""
        return bool(self.state) and self.scale >= _MIN_LOSS_SCALE

    def update(self, has_overflowed: bool) -> None:
        """Lowers the scale after an overflow, and raises it after many steps without one."""
        state = self.state
        if not state:
            return
        state["_growth_tracker"] += 1
        if has_overflowed or state["_growth_tracker"] >= state["growth_interval"]:
            state["scale"] *= state["backoff_factor" if has_overflowed else "growth_factor"]
            state["_growth_tracker"] = 0

    def restore(self, saved: Mapping[str, float]) -> None:
        if self.state:
            self.state.update(saved)


class OptimizerStep:
    """A trainer's optimizer and loss scale, and the step that uses them.

    Args:
        optimizer: The settings to build it from.
        parameters: The tensors that this process updates, under the names that checkpoints use.
        precision: That of the passes. "float16" turns loss scaling on.
        shards: None if the tensors are whole parameters.
    """

    def __init__(
        self, optimizer: Optimizer, parameters: Mapping[str, Tensor], precision: str, shards: ShardingInfo | None = None
    ):
        self._name = type(optimizer).__name__
        self._parameters = parameters
        self._scaler = LossScaler(enabled=precision == "float16")
        # The optimizer would find the norm a second time, and only of this process's gradients.
        unclipped, self._max_norm = optimizer.split_clipping()
        self._optimizer: torch.optim.Optimizer
        if not parameters:  # A pipeline stage may be frozen.
            self._optimizer = torch.optim.SGD([{"params": []}], lr=0.0)
        elif shards:
            self._optimizer = unclipped.build_for_shards(unclipped.groups(parameters), shards)
        else:
            self._optimizer = unclipped.build(unclipped.groups(parameters))

    @property
    def loss_scale(self) -> float:
        """What the loss must be multiplied by before its backward pass."""
        return self._scaler.scale

    def run(self, step: int, learning_rate: float, totals: Tensor) -> float:
        """Checks the gradients, unscales and clips them, and updates the weights. Returns the loss.

        In float16 an overflow is routine: the update is skipped and the loss scale lowered, as long as that can help.

        Args:
            step: The step's number, for errors.
            learning_rate: For this step.
            totals: The result of `loss_and_squared_norm`, summed over any other processes.

        Raises:
            NotFiniteError: The loss or the gradient isn't finite. Nothing has been changed.
        """
        loss, squared_norm = totals.tolist()  # The step's only wait for the device.
        if not math.isfinite(loss):
            raise NotFiniteError.without_saving(f"The loss at step {step} is {loss}")
        has_overflowed = not math.isfinite(squared_norm)
        if has_overflowed and not self._scaler.can_back_off:
            raise NotFiniteError.without_saving(f"The gradient at step {step} isn't finite")
        if not has_overflowed:
            self._unscale_and_clip(math.sqrt(squared_norm) / self.loss_scale)
            for group in self._optimizer.param_groups:
                group["lr"] = learning_rate
            self._optimizer.step()
        self._scaler.update(has_overflowed)
        return loss

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def settings(self) -> dict[str, Any]:
        """The optimizer's kind and the loss scale, for `TrainerState.settings`."""
        return {"optimizer": self._name, "loss_scale": dict(self._scaler.state)}

    def slots(self) -> Slots:
        """The optimizer's state, where it lies."""
        return {name: self._optimizer.state.get(parameter, {}) for name, parameter in self._parameters.items()}

    def restore(self, saved: TrainerState, local_part: Callable[[str, Tensor], Tensor] | None = None) -> None:
        """Takes up a saved state, from any device. `local_part(slot, tensor)` cuts a shard's rows out of a slot."""
        self._scaler.restore(saved.settings.get("loss_scale") or {})
        is_fused = self._optimizer.defaults.get("fused")
        for name, slot, tensor in saved.slots_for(self._name, self._parameters):
            parameter = self._parameters[name]
            values = local_part(slot, value_of(tensor)) if local_part else value_of(tensor)
            if is_fused:  # The kernel itself reads the step count, and converts no types.
                values = values.to(parameter.device, torch.float32 if slot == "step" else parameter.dtype, copy=True)
            else:
                values = values.to("cpu" if slot == "step" else parameter.device, copy=True)
            self._optimizer.state[parameter][slot] = values

    def close(self) -> None:
        """Frees the gradients and the optimizer's state."""
        self._optimizer.zero_grad()
        self._optimizer.state.clear()

    def _unscale_and_clip(self, norm: float) -> None:
        factor = 1 / self.loss_scale
        if self._max_norm is not None:
            factor *= min(1.0, self._max_norm / (norm + 1e-6))  # As in torch's `clip_grad_norm_`.
        if factor != 1 and (gradients := _gradients(self._parameters.values())):
            foreach.multiply_(gradients, factor)


def loss_and_squared_norm(loss: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """The loss and the gradient's squared norm as one float32 tensor, [2], so that one transfer fetches both.

    The norm overflows where an optimizer's squares would, even if each element is finite.
    """
    gradients = [gradient.float() for gradient in _gradients(parameters)]
    loss = loss.float()
    squared_norm = foreach.norms(gradients).square().sum() if gradients else torch.zeros_like(loss)
    return torch.stack([loss, squared_norm])


def slots_on_cpu(slots: Slots) -> dict[str, Tensor]:
    """An optimizer's state in the form of `TrainerState.tensors`."""
    return {f"{name}/{slot}": tensor.cpu() for name in slots for slot, tensor in slots[name].items()}


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
