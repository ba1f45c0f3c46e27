"""Deferred tensors, and copies of a module that have other weights.

A deferred tensor has a shape, but its values stay in a file or on other processes until they are asked for. It is on
torch's meta device, so computing with one by mistake can't yield numbers.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
from torch import Tensor, nn

Fetch = Callable[[], Tensor]
Module = TypeVar("Module", bound=nn.Module)


def deferred_tensor(shape: Sequence[int], dtype: torch.dtype, fetch: Fetch) -> Tensor:
    """A meta tensor whose values `fetch` returns."""
    tensor = torch.empty(tuple(shape), dtype=dtype, device="meta")
    set_fetch(tensor, fetch)
    return tensor


def set_fetch(tensor: Tensor, fetch: Fetch) -> None:
    """Says where a deferred tensor's values are from now on."""
    vars(tensor)["fetch"] = fetch


def value_of(tensor: Tensor) -> Tensor:
    """Any tensor's values. A deferred or `rounded` one's have their source's type and device, and aren't kept."""
    return vars(tensor)["fetch"]() if tensor.is_meta or "fetch" in vars(tensor) else tensor.detach()


def drop_sources(module: nn.Module) -> None:
    """Lets go of where the deferred parameters' values are, such as an open file. Only their shapes remain."""
    for parameter in module.parameters():
        vars(parameter).pop("fetch", None)


def has_sources(module: nn.Module) -> bool:
    """Whether each of its parameters has values, or can fetch them."""
    return all("fetch" in vars(parameter) for parameter in module.parameters() if parameter.is_meta)


def is_meta(module: nn.Module) -> bool:
    """Whether any of its parameters is deferred."""
    return any(parameter.is_meta for parameter in module.parameters())


def copy_module(module: Module, weights: Callable[[Tensor], Tensor] | None = None) -> Module:
    """A deep copy that never copies the parameters' values. Parameters that were tied stay tied.

    Args:
        module: The original, which is left as it is.
        weights: Gives the copy's values for each parameter. With None, the copy shares the very `Parameter`s.
    """
    memo: dict[int, Any] = {}
    for parameter in module.parameters():
        memo[id(parameter)] = (
            parameter if weights is None else nn.Parameter(weights(parameter), parameter.requires_grad)
        )
    for submodule in module.modules():
        for value in vars(submodule).values():
            # torch 2.0's weight norm keeps its last result, which refuses to be copied.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach()
    return copy.deepcopy(module, memo)


def meta_copy(module: Module) -> Module:
    """A copy whose parameters hold nothing. Those that were tied stay tied."""
    return copy_module(module, lambda parameter: torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))


def materialized_copy(
    module: Module, device: torch.device | str | None = "cpu", dtype: torch.dtype | None = None
) -> Module:
    """A copy whose parameters have their values, in memory of their own. With no `dtype`, each keeps its own."""
    return copy_module(module, lambda parameter: value_of(parameter).to(device, dtype or parameter.dtype, copy=True))


def materialize(module: nn.Module, device: torch.device | str = "cpu") -> None:
    """Gives each deferred parameter its values, in place."""
    for parameter, owners in _owners(module).items():
        if parameter.is_meta:
            values = value_of(parameter).to(device, parameter.dtype, copy=True)
            _assign(nn.Parameter(values, parameter.requires_grad), owners)


def defer(module: nn.Module) -> None:
    """The reverse of `materialize`. The values stay in memory until `set_fetch` gives them another source."""
    for parameter, owners in _owners(module).items():
        if not parameter.is_meta:
            deferred = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            set_fetch(deferred, parameter.detach)
            _assign(deferred, owners)


@contextlib.contextmanager
def rounded(owner: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Within it, a layer's frozen `weight` is on `device` in `dtype`, and `value_of` gives its exact values.

    Those wait on the CPU, or if they are deferred, where they are.
    """
    exact = owner.get_parameter("weight")
    if not exact.is_meta:
        exact.data = exact.data.cpu()
    owner.weight = nn.Parameter(value_of(exact).to(device, dtype), requires_grad=False)
    set_fetch(owner.weight, functools.partial(value_of, exact))
    try:
        yield
    finally:
        owner.weight = exact


def _owners(module: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """The module and attribute that hold each parameter. A tied parameter has several."""
    owners = collections.defaultdict(list)
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False):
            owners[parameter].append((owner, name))
    return owners


def _assign(parameter: nn.Parameter, owners: Sequence[tuple[nn.Module, str]]) -> None:
    for owner, name in owners:
        setattr(owner, name, parameter)
