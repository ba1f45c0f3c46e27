"""The fast paths that a GPU takes, as switches. `make gpu-check` turns each off, and tests take them on a CPU."""

from __future__ import annotations

import contextlib
from typing import Collection, Iterator

import torch

NAMES = ("packed attention", "joined products", "fused norm", "fused head", "stacked updates")

_device_types: tuple[str, ...] = ("cuda",)
_turned_off: tuple[str, ...] = ()


def is_gpu(device: torch.device) -> bool:
    """Whether work on this device is arranged for few launches, as on a GPU, and not for little arithmetic."""
    return device.type in _device_types


def is_on(name: str) -> bool:
    """Whether the path of this name may be taken."""
    return name not in _turned_off


def takes(name: str, device: torch.device) -> bool:
    """Whether this device takes the path of this name."""
    return is_gpu(device) and is_on(name)


@contextlib.contextmanager
def overridden(device_type: str, off: Collection[str] = ()) -> Iterator[None]:
    """Within it, the whole process treats devices of this type as GPUs, and takes none of the paths in `off`."""
    global _device_types, _turned_off
    if unknown := set(off) - set(NAMES):
        raise ValueError(f"There is no path {sorted(unknown)}. They are {NAMES}.")
    before = _device_types, _turned_off
    _device_types, _turned_off = ("cuda", device_type), tuple(off)
    try:
        yield
    finally:
        _device_types, _turned_off = before
