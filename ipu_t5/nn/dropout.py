"""Dropout that draws from a run's own generator, so that no other thread can change its masks or feel its draws."""

from __future__ import annotations

import contextlib
import contextvars
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ipu_t5.core.probes import Results, probe, trial_inputs

_GENERATOR: contextvars.ContextVar[torch.Generator | None] = contextvars.ContextVar("dropout_generator", default=None)


@contextlib.contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Within it, this thread's dropout draws from `generator`. Elsewhere it is torch's own, which an IPU can trace."""
    token = _GENERATOR.set(generator)
    try:
        yield
    finally:
        _GENERATOR.reset(token)


def has_own_generator() -> bool:
    """Whether this thread is within `drawing_from`."""
    return _GENERATOR.get() is not None


def dropout(x: Tensor, rate: float) -> Tensor:
    """`F.dropout`, with the mask that it would draw from a global generator in the same state."""
    generator = _GENERATOR.get()
    if generator is None:
        return F.dropout(x, rate)
    if x.is_cuda and _fused_dropout_works(x.device, x.dtype):
        return torch._fused_dropout(x, 1 - rate, generator)[0]  # `F.dropout`'s kernel, which here takes a generator.
    return x * _draw_into(torch.empty_like(x), rate, generator)


def dropout_mask(like: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    """Dropout's factors, 0 or 1 / (1 - rate), with the dtype and device of `like`."""
    generator = _GENERATOR.get()
    if generator is None or like.is_cuda:
        return dropout(like.new_ones(shape), rate)
    return _draw_into(like.new_empty(shape), rate, generator)


def _draw_into(mask: Tensor, rate: float, generator: torch.Generator) -> Tensor:
    return mask.bernoulli_(1 - rate, generator=generator).div_(1 - rate)


def with_same_masks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function`, within `drawing_from`, so that later calls on any thread draw the masks of its first call."""
    generator = _GENERATOR.get()
    assert generator is not None
    state = generator.get_state()
    unused = [generator]

    def call(*arguments: Any, **keywords: Any) -> Any:
        with drawing_from(unused.pop() if unused else torch.Generator(generator.device).set_state(state)):
            return function(*arguments, **keywords)

    return call


@probe("fused dropout")
def _fused_dropout_works(device: torch.device, dtype: torch.dtype) -> Results:
    (x,) = trial_inputs((128, 128), device=device)
    x = x.to(dtype).requires_grad_()
    dropped, is_kept = torch._fused_dropout(x, 0.75, torch.Generator(device).manual_seed(0))
    (gradient,) = torch.autograd.grad(dropped.sum(), x)
    share_kept = is_kept.float().mean().mul(4).round()  # In quarters.
    return [dropped, gradient, share_kept], [x * is_kept / 0.75, is_kept / 0.75, torch.tensor(3, device=device)]
