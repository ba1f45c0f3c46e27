"""The optimizers that an IPU runs: which settings PopART can follow, their form for poptorch, and their memory."""

from __future__ import annotations

import dataclasses
from typing import Any, Union, cast

import torch

from ipu_t5.core.errors import DeviceError, Remedy, UserError
from ipu_t5.optim.optimizers import LAMB, SGD, AdamW, Optimizer

IPUOptimizer = Union[AdamW, LAMB, SGD]


def check_optimizer(optimizer: Optimizer) -> IPUOptimizer:
    """Returns the optimizer, unless an IPU would make other updates with it than a CPU does."""
    name = type(optimizer).__name__
    if type(optimizer) not in (AdamW, LAMB, SGD):
        raise UserError(
            f"An IPU runs only its own optimizers, and {name} isn't one. Use optimizer='adamw' "
            f"with a rate near {AdamW.default_learning_rate}, or 'lamb' or 'sgd'. Rates don't carry over."
        )
    settings = cast(IPUOptimizer, optimizer)
    if settings.max_grad_norm is not None and not isinstance(settings, AdamW):
        # poptorch's LAMB has no such argument. With SGD, PopART clips the last tensor before the weights: the velocity,
        # or without momentum, a gradient that is still multiplied by the loss scale and the accumulation.
        raise DeviceError.of(
            f"An IPU can't clip gradients for {name}, and max_grad_norm is {settings.max_grad_norm:g}.",
            [Remedy.NO_CLIPPING, "AdamW"],
        )
    return settings


def poptorch_arguments(settings: IPUOptimizer, dtype: torch.dtype, loss_scaling: float) -> dict[str, Any]:
    """The keywords for poptorch's optimizer of the same name, for weights of `dtype`."""
    # Our settings have poptorch's names. All are passed, since its own defaults differ: weight decay is 0.01.
    arguments = {**dataclasses.asdict(settings), "loss_scaling": loss_scaling, "accum_type": dtype}
    del arguments["no_decay"]  # The groups carry it.
    if settings.max_grad_norm is None:
        del arguments["max_grad_norm"]
    if isinstance(settings, SGD):
        # A momentum that is given stays changeable, and so would cost a velocity even at 0.
        return {**arguments, "momentum": settings.momentum or None, "use_combined_accum": False}
    return {
        **arguments,
        "first_order_momentum_accum_type": _first_moment_dtype(settings, dtype),
        "second_order_momentum_accum_type": torch.float32,
    }


def state_bytes(settings: IPUOptimizer, dtype: torch.dtype) -> int:
    """The bytes of the optimizer's state, for each trained parameter."""
    if isinstance(settings, SGD):
        return 4 if settings.momentum else 0
    return torch.finfo(_first_moment_dtype(settings, dtype)).bits // 8 + 4


def clipping_bytes(settings: IPUOptimizer, dtype: torch.dtype) -> int:
    """The bytes of a float32 copy of each trained parameter's gradient, if one must wait for the norm of them all."""
    return 4 if _first_moment_dtype(settings, dtype) != dtype else 0


def _first_moment_dtype(settings: IPUOptimizer, dtype: torch.dtype) -> torch.dtype:
    """The weights' type, or float32 where gradients are clipped.

    PopART sums the gradients' squares in their own type. In float16, a norm of 256 would overflow, and every gradient
    be clipped to zero. It first casts them to float32 only if both moments are float32.
    """
    return dtype if settings.max_grad_norm is None else torch.float32
