"""Shields a call from the torch settings of the thread that makes it."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch

from ipu_t5.core import versions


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
            if versions.autocast_dtype(torch.device(kind)):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
