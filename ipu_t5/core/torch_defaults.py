"""The torch settings of the thread that makes a call: reading them, and shielding the call from them."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch

_AUTOCAST_TAKES_A_DEVICE = hasattr(torch, "get_autocast_dtype")  # From torch 2.4 on.


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast uses on this device, or None when it is off."""
    if device.type not in ("cpu", "cuda"):
        return None
    if _AUTOCAST_TAKES_A_DEVICE:
        return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    if device.type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


@contextlib.contextmanager
def torch_defaults() -> Iterator[None]:
    """Within it, new tensors are on the CPU, gradients are on, and inference mode and autocast are off.

    The default dtype is left alone, since all threads share it. Whatever makes a floating tensor names its dtype.
    """
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if not torch.empty(0).is_cpu:  # Only then, since this context slows every operation.
            stack.enter_context(torch.device("cpu"))
        for kind in ("cpu", "cuda"):
            if autocast_dtype(torch.device(kind)):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
