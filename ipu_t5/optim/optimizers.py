"""Adafactor, AdamW, LAMB and SGD, as settings from which each estimator builds its own optimizer."""

from __future__ import annotations

import abc
import copy
import functools
from dataclasses import dataclass
from typing import Any, ClassVar, Collection, Iterable, Mapping

import torch
from torch import Tensor

from ipu_t5.core import versions
from ipu_t5.core.checks import check_choice, check_float, check_int, check_type
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.probes import Results, probe, trial_inputs
from ipu_t5.optim import foreach
from ipu_t5.optim.adafactor import adafactor_update
from ipu_t5.optim.multi_tensor import Chunk, MultiTensorOptimizer, ParameterGroup, ShardingInfo, stack


class Optimizer(abc.ABC):
    """An optimizer's settings. They hold no state, so models can share them."""

    default_learning_rate: ClassVar[float]

    @property
    def full_size_slots(self) -> int:
        """How many tensors of a parameter's size its state holds for each."""
        return 2

    @abc.abstractmethod
    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        """Makes the torch optimizer, whose state must all be tensors. The estimator sets `lr` before each step.

        Args:
            parameters: Tensors, or the result of `groups`.
        """

    def build_for_shards(self, groups: list[ParameterGroup], shards: ShardingInfo) -> torch.optim.Optimizer:
        """Makes the torch optimizer of a process that holds only some rows of each parameter. It doesn't clip.

        Args:
            groups: The result of `groups`, for this process's rows.
            shards: The parameters' full shapes, and the way to sum over the processes.
        """
        raise NotImplementedError

    def groups(self, parameters: Mapping[str, Tensor]) -> list[ParameterGroup]:
        """Arranges parameters as torch's parameter groups.

        Args:
            parameters: Those to train, by name.
        """
        return [{"params": list(parameters.values())}]

    def check_names(self, names: Collection[str]) -> None:
        """Refuses a setting that names a parameter which the model lacks.

        Args:
            names: Those of all the model's parameters, trained or not.
        """
        return None

    def split_clipping(self) -> tuple[Optimizer, float | None]:
        """These settings without gradient clipping, and its limit, for a caller that knows the norm and clips."""
        return self, None


class _Regularized(Optimizer):
    """An optimizer with weight decay and gradient clipping.

    Each dataclass declares these fields itself, so that its own come first.
    """

    weight_decay: float
    max_grad_norm: float | None
    no_decay: tuple[str, ...]

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.no_decay, (tuple, list)) or not all(isinstance(end, str) for end in self.no_decay):
            raise UserError(f"{name}'s no_decay must be a list such as ['layer_norm.weight'], not {self.no_decay!r}.")
        object.__setattr__(self, "no_decay", tuple(self.no_decay))
        check_float(f"{name}'s weight_decay", self.weight_decay, below=1000)
        if self.max_grad_norm is not None:
            check_float(f"{name}'s max_grad_norm", self.max_grad_norm, minimum=1e-12)

    def build(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        optimizer = self._build(list(parameters), shards=None)
        if (limit := self.max_grad_norm) is not None:
            tensors = [parameter for group in optimizer.param_groups for parameter in group["params"]]

            def clip(*_: object) -> None:
                torch.nn.utils.clip_grad_norm_(tensors, limit)

            optimizer.register_step_pre_hook(clip)
        return optimizer

    def build_for_shards(self, groups: list[ParameterGroup], shards: ShardingInfo) -> torch.optim.Optimizer:
        return self._build(groups, shards)

    def groups(self, parameters: Mapping[str, Tensor]) -> list[ParameterGroup]:
        endings = tuple(f".{name}" for name in self.no_decay)
        decayed: ParameterGroup = {"params": []}
        spared: ParameterGroup = {"params": [], "weight_decay": 0.0}
        for name, parameter in parameters.items():
            group = spared if f".{name}".endswith(endings) else decayed
            group["params"].append(parameter)
        return [group for group in (decayed, spared) if group["params"]]

    def check_names(self, names: Collection[str]) -> None:
        endings = {name.split(".", index)[-1] for name in names for index in range(name.count(".") + 1)}
        for ending in self.no_decay if self.weight_decay else ():
            if ending not in endings and ending != "bias":  # A model that has no biases decays none.
                raise UserError(
                    f"{type(self).__name__}'s no_decay has {ending!r}, which ends no parameter's name."
                    f"{did_you_mean(ending, sorted(endings)) or ' Remove it.'}"
                )

    def split_clipping(self) -> tuple[Optimizer, float | None]:
        if self.max_grad_norm is None:
            return self, None
        unclipped = copy.copy(self)  # A subclass's `__init__` may not take the fields.
        object.__setattr__(unclipped, "max_grad_norm", None)
        return unclipped, self.max_grad_norm

    @abc.abstractmethod
    def _build(self, parameters: list[Any], shards: ShardingInfo | None) -> torch.optim.Optimizer: ...


@dataclass(frozen=True)
class Adafactor(_Regularized):
    """Mesh TensorFlow's Adafactor, with its defaults: the optimizer that T5 was trained with.

    Args:
        multiply_by_parameter_scale: Whether each tensor's learning rate is multiplied by its root mean square.
        beta1: The momentum. Above 0, it needs as much memory again as the weights.
        clipping_threshold: The most that the root mean square of a tensor's update may be. None means no limit.
        factored: Whether a matrix keeps second moments only for its rows and columns, and not for each element.
        epsilon1: Added to the squared gradients.
        epsilon2: The least root mean square that `multiply_by_parameter_scale` uses.
        min_dim_size_to_factor: A matrix with fewer rows or columns than this isn't factored.
        decay_exponent: At a tensor's update number t, its second moments decay by `1 - t ** -decay_exponent`.
        weight_decay: Decoupled weight decay, which is multiplied by the tensor's learning rate.
        max_grad_norm: A longer gradient, taken over all parameters, is shortened to this. None means no clipping.
        no_decay: The parameters that weight decay spares: names, or their last dotted parts.
    """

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
        for name in ("multiply_by_parameter_scale", "factored"):
            check_type(f"Adafactor's {name}", getattr(self, name), bool)
        for name in ("epsilon1", "epsilon2", "decay_exponent"):
            check_float(f"Adafactor's {name}", getattr(self, name), below=10)
        if self.clipping_threshold is not None:
            check_float("Adafactor's clipping_threshold", self.clipping_threshold, minimum=1e-6)

    @property
    def full_size_slots(self) -> int:
        return bool(self.beta1) + (not self.factored)

    def _build(self, parameters: list[Any], shards: ShardingInfo | None) -> torch.optim.Optimizer:
        update = functools.partial(
            adafactor_update,
            multiply_by_parameter_scale=self.multiply_by_parameter_scale,
            beta1=self.beta1,
            clipping_threshold=self.clipping_threshold,
            factored=self.factored,
            epsilon1=self.epsilon1,
            epsilon2=self.epsilon2,
            min_dim_size_to_factor=self.min_dim_size_to_factor,
            decay_exponent=self.decay_exponent,
        )
        return MultiTensorOptimizer(parameters, update, self.default_learning_rate, self.weight_decay, shards)


@dataclass(frozen=True)
class _TwoMoments(_Regularized):
    """The settings that AdamW and LAMB share."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = None
    no_decay: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        if not isinstance(self.betas, (tuple, list)) or len(self.betas) != 2:
            raise UserError(f"{name}'s betas must be two numbers, such as (0.9, 0.999), not {self.betas!r}.")
        object.__setattr__(self, "betas", tuple(check_float(f"{name}'s betas", beta, below=1) for beta in self.betas))
        check_float(f"{name}'s eps", self.eps, below=10)


@dataclass(frozen=True)
class AdamW(_TwoMoments):
    """Adam with decoupled weight decay: torch's own, which is fused on a GPU.

    Args:
        betas: The decay of the gradient's moving average, and of its square's.
        eps: Added to the root of the second moment.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.
        max_grad_norm: A longer gradient, taken over all parameters, is shortened to this. None means no clipping.
        no_decay: The parameters that weight decay spares: names, or their last dotted parts.
    """

    default_learning_rate: ClassVar[float] = 3e-4

    def _build(self, parameters: list[Any], shards: ShardingInfo | None) -> torch.optim.Optimizer:
        """Makes torch's own AdamW. It treats each element alone, so shards need nothing of each other."""
        groups = [each if isinstance(each, dict) else {"params": [each]} for each in parameters]
        is_fused = all(_suits_fused_adamw(parameter) for group in groups for parameter in group["params"])
        # False would also turn off torch's multi-tensor form.
        fused = True if is_fused else None
        optimizer = torch.optim.AdamW(
            parameters, self.default_learning_rate, self.betas, self.eps, self.weight_decay, fused=fused
        )
        optimizer.register_step_post_hook(_keep_steps_in_float32)
        return optimizer


def _keep_steps_in_float32(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """torch may make AdamW's `step` in the process's default type. In bfloat16 it would stop counting at 256."""
    for slots in optimizer.state.values():
        if "step" in slots and slots["step"].dtype != torch.float32:
            slots["step"] = slots["step"].float()


def _suits_fused_adamw(parameter: Tensor) -> bool:
    # The kernel needs each slot laid out like its parameter, and a restored slot is contiguous.
    is_suitable = parameter.is_cuda and parameter.is_floating_point() and parameter.is_contiguous()
    return versions.TORCH_FUSES_ADAMW and is_suitable and _fused_adamw_works(parameter.device)


@probe("fused AdamW")
def _fused_adamw_works(device: torch.device) -> Results:
    def trained(**form: Any) -> list[Tensor]:
        weight, *gradients = trial_inputs((4, 8), (4, 8), (4, 8), device=device)
        optimizer = torch.optim.AdamW([weight], lr=0.5, weight_decay=0.5, **form)
        for gradient in gradients:
            weight.grad = gradient
            optimizer.step()
        return [weight]

    return trained(fused=True), trained(foreach=False)


@dataclass(frozen=True)
class LAMB(_TwoMoments):
    """AdamW's update, rescaled for each tensor to the norm of its weights.

    Args:
        betas: The decay of the gradient's moving average, and of its square's.
        eps: Added to the root of the second moment.
        weight_decay: So much of the weights is added to the update, before it is rescaled.
        max_grad_norm: A longer gradient, taken over all parameters, is shortened to this. None means no clipping.
        no_decay: The parameters that weight decay spares: names, or their last dotted parts.
        max_weight_norm: A tensor with a greater norm counts as having this one.
    """

    max_weight_norm: float = 65500.0

    default_learning_rate: ClassVar[float] = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float("LAMB's max_weight_norm", self.max_weight_norm, minimum=1e-6)

    def _build(self, parameters: list[Any], shards: ShardingInfo | None) -> torch.optim.Optimizer:
        return MultiTensorOptimizer(parameters, self._update, self.default_learning_rate, self.weight_decay, shards)

    def _update(self, chunk: Chunk) -> None:
        beta1, beta2 = self.betas
        gradients = stack(chunk.gradients)  # [n, *shape]
        updates = chunk.moving_average("m", gradients, 1 - beta1) / (1 - beta1**chunk.step)
        squares = chunk.moving_average("v", gradients.square_(), 1 - beta2)
        updates.div_(torch.div(squares, 1 - beta2**chunk.step, out=gradients).sqrt_().add_(self.eps))
        del gradients, squares  # They may be copies.

        weights = stack(chunk.parameters)
        if chunk.weight_decay:
            updates.add_(weights, alpha=chunk.weight_decay)
        weight_norms, update_norms = chunk.norms(weights, updates)  # [n, 1, ...]
        trust_ratios = weight_norms.clamp(max=self.max_weight_norm) / update_norms
        trust_ratios.masked_fill_((weight_norms == 0) | (update_norms == 0), 1.0)
        chunk.subtract(updates, trust_ratios.mul_(chunk.learning_rate))


@dataclass(frozen=True)
class SGD(_Regularized):
    """Stochastic gradient descent, with momentum if asked.

    Args:
        momentum: The share of the last update that is added to the next.
        weight_decay: So much of the weights is added to the gradient.
        max_grad_norm: A longer gradient, taken over all parameters, is shortened to this. None means no clipping.
        no_decay: The parameters that weight decay spares: names, or their last dotted parts.
    """

    momentum: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float | None = None
    no_decay: tuple[str, ...] = ()

    default_learning_rate: ClassVar[float] = 1e-2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float("SGD's momentum", self.momentum, below=1)

    @property
    def full_size_slots(self) -> int:
        return 1 if self.momentum else 0

    def _build(self, parameters: list[Any], shards: ShardingInfo | None) -> torch.optim.Optimizer:
        """Makes our SGD, since that of torch 2.0 has None as state. It needs nothing of other shards."""
        rate = self.default_learning_rate
        return MultiTensorOptimizer(parameters, self._update, rate, self.weight_decay, counts_steps=False)

    def _update(self, chunk: Chunk) -> None:
        updates = chunk.gradients
        if chunk.weight_decay:
            foreach.add_(updates, chunk.parameters, alpha=chunk.weight_decay)
        if self.momentum:
            velocities = chunk.slots("velocity", like=updates[0])
            foreach.multiply_(velocities, self.momentum)
            foreach.add_(velocities, updates)
            updates = velocities
        foreach.add_(chunk.parameters, updates, alpha=-chunk.learning_rate)


OPTIMIZERS: dict[str, type[Optimizer]] = {"adafactor": Adafactor, "adamw": AdamW, "lamb": LAMB, "sgd": SGD}


def as_optimizer(optimizer: Optimizer | type[Optimizer] | str) -> Optimizer:
    """The settings that a user's `optimizer` argument stands for. A name or a class means its defaults."""
    if isinstance(optimizer, str):
        optimizer = OPTIMIZERS[check_choice("optimizer", optimizer.lower(), list(OPTIMIZERS))]
    if isinstance(optimizer, type) and issubclass(optimizer, Optimizer):
        return optimizer()
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"optimizer must be a name, ipu_t5.Adafactor(...) or ipu_t5.AdamW(...), not {optimizer!r}.")
    return optimizer


def is_sharded_slot(slot: str, tensor: Tensor) -> bool:
    """Whether a slot is divided by rows, like its parameter. Every shard has all of `step`, and of Adafactor's `vc`."""
    return tensor.dim() > 0 and slot != "vc"
