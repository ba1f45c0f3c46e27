"""Activation recomputation: layers keep only their inputs, and run again in the backward pass."""

from __future__ import annotations

import contextlib
import functools
from typing import Iterator, Sequence

from torch import nn
from torch.utils.checkpoint import checkpoint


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
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer, forward in zip(layers, own_forwards):
            del layer.forward
            if forward:
                layer.forward = forward
