"""Making a copy of a Transformers model that poptorch can trace."""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ipu_t5.core.meta_tensors import copy_module

Adapt = Callable[[Any], None]

_ATTENTION = "ipu_t5_eager"


def traceable_copy(model: nn.Module, adapt: Adapt | None) -> nn.Module:
    """A copy that poptorch can trace, sharing the model's `Parameter`s. The user's own model is never changed."""
    traceable = copy_module(model)
    # Transformers 4.46 has only plain attention beside torch 2.0.1. Later releases can be told to use it.
    if isinstance(traceable, transformers.PreTrainedModel) and hasattr(transformers, "AttentionMaskInterface"):
        transformers.AttentionInterface.register(_ATTENTION, _eager_attention)
        transformers.AttentionMaskInterface.register(_ATTENTION, _traceable_mask)
        traceable.config._attn_implementation = _ATTENTION
    if adapt:
        adapt(traceable)
    return traceable


def freeze_in_copy(traceable: nn.Module, names: list[str]) -> None:
    """Freezes parameters in a copy, without freezing those of the model that it shares them with."""
    for name in names:
        parent, _, own = name.rpartition(".")
        setattr(traceable.get_submodule(parent), own, nn.Parameter(traceable.get_parameter(name).detach(), False))


class TraceableCalls(TorchFunctionMode):
    """Replaces two calls that an IPU lacks with their equals."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__setitem__" and getattr(args[1], "dtype", None) == torch.bool and not torch.is_tensor(args[2]):
            target, mask, value = args
            target.masked_fill_(mask.reshape(*mask.shape, *[1] * (target.dim() - mask.dim())), value)
            return None
        return (_weight_norm if name == "_weight_norm" else func)(*args, **(kwargs or {}))


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    wide = direction.float()
    others = [axis for axis in range(direction.dim()) if axis != dim]
    return (wide * length.float() * (wide * wide).sum(others, keepdim=True).rsqrt()).to(direction.dtype)


def _eager_attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls the `eager_attention_forward` of the model's own source file."""
    files = (sys.modules[kind.__module__] for kind in type(module).__mro__)
    file = next(file for file in files if hasattr(file, "eager_attention_forward"))
    return file.eager_attention_forward(module, *args, **kwargs)


def _traceable_mask(**arguments: Any) -> Tensor | None:
    """The usual mask, except that the host never reads it to see whether it could be left out."""
    if arguments.get("attention_mask") is not None:
        arguments["allow_is_bidirectional_skip"] = False
    return transformers.masking_utils.eager_mask(**arguments)
