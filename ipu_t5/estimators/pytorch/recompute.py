"""Activation recomputation: layers keep only their inputs, and run again in the backward pass."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Sequence

from torch import nn
from torch.utils.checkpoint import checkpoint

from ipu_t5.nn.dropout import has_own_generator, with_same_masks


def activation_budget(max_bytes: int, recomputed: Sequence[str]) -> int:
    """The activations that a micro-batch may have, kept or not, for those that are kept to fit in `max_bytes`."""
    # Recomputing holds one layer's activations and every layer's input: about as much as four layers'.
    return max_bytes * max(1, len(recomputed) // 4)


@contextlib.contextmanager
def recomputing(module: nn.Module, names: Sequence[str]) -> Iterator[None]:
    """Recomputes the submodules with these names, for forward passes made within it. Dropout draws the same masks."""
    layers = [module.get_submodule(name) for name in names]
    own_forwards = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = functools.partial(_checkpointed, layer.forward)
    try:
        yield
    finally:
        for layer, forward in zip(layers, own_forwards):
            del layer.forward
            if forward:
                layer.forward = forward


def _checkpointed(forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    # torch repeats the masks by winding its global generators back and forth, under the feet of other threads.
    is_global = not has_own_generator()
    repeatable = forward if is_global else with_same_masks(forward)
    return checkpoint(repeatable, *arguments, use_reentrant=False, preserve_rng_state=is_global, **keywords)
