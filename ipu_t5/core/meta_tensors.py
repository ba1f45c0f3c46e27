"""Tensors that have a shape, but whose values stay in a file or on other processes until they are asked for.

A deferred tensor is on torch's meta device, so computing with one by mistake can't yield numbers.
"""

from __future__ import annotations

import collections
import copy
from typing import Any, Callable, Sequence, TypeVar

import torch
from torch import Tensor, nn

Fetch = Callable[[], Tensor]
Module = TypeVar("Module", bound=nn.Module)


def deferred_tensor(shape: Sequence[int], dtype: torch.dtype, fetch: Fetch) -> Tensor:
    tensor = torch.empty(tuple(shape), dtype=dtype, device="meta")
    set_fetch(tensor, fetch)
    return tensor


def set_fetch(tensor: Tensor, fetch: Fetch) -> None:
    """Says where a deferred tensor's values are from now on."""
    vars(tensor)["fetch"] = fetch


def value_of(tensor: Tensor) -> Tensor:
    """Any tensor's values. A deferred one's have their source's type and device, and aren't kept."""
    return vars(tensor)["fetch"]() if tensor.is_meta else tensor.detach()


def is_meta(module: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in module.parameters())


def meta_copy(module: Module) -> Module:
    """A copy whose parameters hold nothing. Those that were tied stay tied."""
    return _copy_with(module, lambda parameter: torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))


def materialized_copy(module: Module, device: Any = "cpu") -> Module:
    """A copy whose parameters have their values, in memory of their own."""
    return _copy_with(module, lambda parameter: value_of(parameter).to(device, parameter.dtype, copy=True))


def materialize(module: nn.Module, device: Any = "cpu") -> None:
    """Gives each deferred parameter its values, in place."""
    for parameter, places in _places(module).items():
        if parameter.is_meta:
            values = value_of(parameter).to(device, parameter.dtype, copy=True)
            _put(nn.Parameter(values, parameter.requires_grad), places)


def defer(module: nn.Module) -> None:
    """The reverse of `materialize`. The values stay in memory until their parameters are redirected."""
    for parameter, places in _places(module).items():
        if not parameter.is_meta:
            hollow = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            set_fetch(hollow, parameter.detach)
            _put(hollow, places)


def _places(module: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """A tied parameter has several."""
    places = collections.defaultdict(list)
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False):
            places[parameter].append((owner, name))
    return places


def _put(parameter: nn.Parameter, places: Sequence[tuple[nn.Module, str]]) -> None:
    for owner, name in places:
        setattr(owner, name, parameter)


def _copy_with(module: Module, make: Callable[[Tensor], Tensor]) -> Module:
    return copy.deepcopy(module, {id(p): nn.Parameter(make(p), p.requires_grad) for p in module.parameters()})
