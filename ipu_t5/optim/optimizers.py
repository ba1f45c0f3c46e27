"""Optimizers, as settings from which each estimator builds its own."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, Callable, ClassVar, Iterable, Mapping

import torch
from torch import Tensor

from ipu_t5.core.checks import check_choice, check_float, check_int
from ipu_t5.core.errors import UserError


class Optimizer(abc.ABC):
    default_learning_rate: ClassVar[float]

    @abc.abstractmethod
    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        """Takes tensors or `groups`. The estimator sets `lr` before each step. All state must be tensors."""

    def groups(self, parameters: Mapping[str, Tensor]) -> list[dict[str, Any]]:
        """The named parameters, as torch's parameter groups."""
        return [{"params": list(parameters.values())}]


class _Regularized(Optimizer):
    """Weight decay and clipping. Each dataclass declares these fields itself, so that its own come first."""

    weight_decay: float
    max_grad_norm: float | None  # A longer gradient, taken over all parameters, is shortened to this.
    no_decay: tuple[str, ...]  # The parameters that weight decay spares: names, or their last dotted parts.

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.no_decay, (tuple, list)) or not all(isinstance(end, str) for end in self.no_decay):
            raise UserError(f"{name}'s no_decay must be a list such as ['layer_norm.weight'], not {self.no_decay!r}.")
        object.__setattr__(self, "no_decay", tuple(self.no_decay))
        check_float(f"{name}'s weight_decay", self.weight_decay)
        if self.max_grad_norm is not None:
            check_float(f"{name}'s max_grad_norm", self.max_grad_norm, minimum=1e-12)

    def groups(self, parameters: Mapping[str, Tensor]) -> list[dict[str, Any]]:
        endings = tuple(f".{name}" for name in self.no_decay)
        decayed: dict[str, Any] = {"params": []}
        spared: dict[str, Any] = {"params": [], "weight_decay": 0.0}
        for name, parameter in parameters.items():
            (spared if f".{name}".endswith(endings) else decayed)["params"].append(parameter)
        return [group for group in (decayed, spared) if group["params"]]

    def _clipping(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        if (limit := self.max_grad_norm) is not None:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

            def clip(*_: Any) -> None:
                torch.nn.utils.clip_grad_norm_(parameters, limit)

            optimizer.register_step_pre_hook(clip)
        return optimizer


@dataclass(frozen=True)
class Adafactor(_Regularized):
    """Mesh TensorFlow's Adafactor, with its defaults: the optimizer that T5 was trained with."""

    multiply_by_parameter_scale: bool = True
    beta1: float = 0.0
    clipping_threshold: float | None = 1.0
    factored: bool = True
    epsilon1: float = 1e-30
    epsilon2: float = 1e-3
    min_dim_size_to_factor: int = 128
    decay_exponent: float = 0.8
    weight_decay: float = 0.0
    max_grad_norm: float | None = None
    no_decay: tuple[str, ...] = ()

    default_learning_rate: ClassVar[float] = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float("Adafactor's beta1", self.beta1, below=1)
        check_int("Adafactor's min_dim_size_to_factor", self.min_dim_size_to_factor)
        for name in ("epsilon1", "epsilon2", "decay_exponent"):
            check_float(f"Adafactor's {name}", getattr(self, name))
        if self.clipping_threshold is not None:
            check_float("Adafactor's clipping_threshold", self.clipping_threshold, minimum=1e-6)

    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        return self._clipping(_TorchAdafactor(parameters, self))


@dataclass(frozen=True)
class _TwoMoments(_Regularized):
    """What AdamW and LAMB share."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = None
    no_decay: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        name, betas = type(self).__name__, self.betas
        if not isinstance(betas, (tuple, list)) or len(betas) != 2:
            raise UserError(f"{name}'s betas must be two numbers, such as (0.9, 0.999), not {betas!r}.")
        object.__setattr__(self, "betas", tuple(check_float(f"{name}'s betas", beta, below=1) for beta in betas))
        check_float(f"{name}'s eps", self.eps)


@dataclass(frozen=True)
class AdamW(_TwoMoments):
    default_learning_rate: ClassVar[float] = 3e-4

    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        rate = self.default_learning_rate
        return self._clipping(torch.optim.AdamW(parameters, rate, self.betas, self.eps, self.weight_decay))


@dataclass(frozen=True)
class LAMB(_TwoMoments):
    """AdamW's update, rescaled for each tensor to the norm of its weights, or to `max_weight_norm` if that is less."""

    max_weight_norm: float = 65500.0

    default_learning_rate: ClassVar[float] = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float("LAMB's max_weight_norm", self.max_weight_norm, minimum=1e-6)

    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        return self._clipping(_Descent(parameters, self.default_learning_rate, self.weight_decay, self._direction))

    def _direction(self, parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], decay: float) -> Tensor:
        state["step"] = state.get("step", torch.zeros((), dtype=torch.float64)) + 1
        (beta1, beta2), step = self.betas, float(state["step"])
        mean = _average(state, "m", gradient, 1 - beta1) / (1 - beta1**step)
        square = _average(state, "v", gradient * gradient, 1 - beta2) / (1 - beta2**step)
        update = mean / (square.sqrt() + self.eps) + decay * parameter
        weight_norm, update_norm = (_rms(x) * x.numel() ** 0.5 for x in (parameter, update))
        trust = weight_norm.clamp(max=self.max_weight_norm) / update_norm
        return update * torch.where((weight_norm > 0) & (update_norm > 0), trust, torch.ones_like(trust))


@dataclass(frozen=True)
class SGD(_Regularized):
    momentum: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float | None = None
    no_decay: tuple[str, ...] = ()

    default_learning_rate: ClassVar[float] = 1e-2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float("SGD's momentum", self.momentum, below=1)

    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        # Not torch's own, which in 2.0 has None as state.
        return self._clipping(_Descent(parameters, self.default_learning_rate, self.weight_decay, self._direction))

    def _direction(self, parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], decay: float) -> Tensor:
        update = gradient + decay * parameter
        if self.momentum:
            update = state["velocity"] = update + self.momentum * state.get("velocity", 0)
        return update


OPTIMIZERS: dict[str, type[Optimizer]] = {"adafactor": Adafactor, "adamw": AdamW, "lamb": LAMB, "sgd": SGD}


def as_optimizer(optimizer: Optimizer | type[Optimizer] | str) -> Optimizer:
    if isinstance(optimizer, str):
        optimizer = OPTIMIZERS[check_choice("optimizer", optimizer.lower(), list(OPTIMIZERS))]
    if isinstance(optimizer, type) and issubclass(optimizer, Optimizer):
        return optimizer()
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"optimizer must be a name, ipu_t5.Adafactor(...) or ipu_t5.AdamW(...), not {optimizer!r}.")
    return optimizer


class _Descent(torch.optim.Optimizer):
    """Moves each parameter against `direction(parameter, gradient, state, weight_decay)`."""

    def __init__(self, parameters: Iterable[Any], rate: float, weight_decay: float, direction: Callable[..., Tensor]):
        super().__init__(parameters, {"lr": rate, "weight_decay": weight_decay})
        self._direction = direction

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update = self._direction(parameter, parameter.grad, self.state[parameter], group["weight_decay"])
                    parameter.sub_(update, alpha=group["lr"])


class _TorchAdafactor(torch.optim.Optimizer):
    """Memory traffic is this optimizer's whole cost, so it works in the gradient's storage, and destroys it."""

    def __init__(self, parameters: Iterable[Any], settings: Adafactor):
        super().__init__(parameters, {"lr": settings.default_learning_rate, "weight_decay": settings.weight_decay})
        self._settings = settings

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group["lr"], group["weight_decay"])

    def _update(self, parameter: Tensor, gradient: Tensor, learning_rate: float, decay: float) -> None:
        settings, state = self._settings, self.state[parameter]
        # Counted with the averages, not with the run: empty averages at a late step would take ages to fill.
        state["step"] = state.get("step", torch.zeros((), dtype=torch.float64)) + 1
        one_minus_beta = float(state["step"]) ** -settings.decay_exponent

        factor = settings.factored and parameter.dim() == 2 and min(parameter.shape) >= settings.min_dim_size_to_factor
        update, scale, update_rms = (self._factored if factor else self._unfactored)(gradient, state, one_minus_beta)
        scale = scale * learning_rate
        if settings.clipping_threshold is not None:
            scale = scale / (update_rms / settings.clipping_threshold).clamp(min=1)
        size = _rms(parameter).clamp(min=settings.epsilon2) if settings.multiply_by_parameter_scale else 1.0
        scale = scale * size

        if decay:
            parameter.mul_(1 - decay * learning_rate * size)
        if settings.beta1:
            parameter.sub_(_average(state, "m", update.mul_(scale), 1 - settings.beta1))
        else:
            parameter.addcmul_(update, scale, value=-1)

    def _factored(
        self, gradient: Tensor, state: dict[str, Tensor], one_minus_beta: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the update as a product, [rows, columns] times [rows, 1], and that product's RMS."""
        squares = gradient * gradient
        rows = _average(state, "vr", squares.mean(1) + self._settings.epsilon1, one_minus_beta)
        columns = _average(state, "vc", squares.mean(0) + self._settings.epsilon1, one_minus_beta)
        row_scale, column_scale = (rows / rows.mean()).rsqrt(), columns.rsqrt()
        row_norms = (squares @ columns.reciprocal()).sqrt() * row_scale
        return gradient.mul_(column_scale), row_scale[:, None], _rms(row_norms) / len(columns) ** 0.5

    def _unfactored(
        self, gradient: Tensor, state: dict[str, Tensor], one_minus_beta: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        update = gradient.mul_(
            _average(state, "v", gradient * gradient + self._settings.epsilon1, one_minus_beta).rsqrt()
        )
        return update, update.new_ones(()), _rms(update)


def _average(state: dict[str, Tensor], name: str, value: Tensor, one_minus_beta: float) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(value)
    return state[name].mul_(1 - one_minus_beta).add_(value, alpha=one_minus_beta)


def _rms(x: Tensor) -> Tensor:
    # Row by row first: one float32 sum over a whole embedding table loses digits.
    return torch.linalg.vector_norm(torch.linalg.vector_norm(x, dim=-1)) / x.numel() ** 0.5
