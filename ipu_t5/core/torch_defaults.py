"""Shields a call from the torch settings of the program around it."""

from __future__ import annotations

import contextlib
import threading
from typing import Iterator

import torch

from ipu_t5.core import versions

_lock = threading.Lock()
_calls, _users_dtype = 0, torch.float32


@contextlib.contextmanager
def torch_defaults() -> Iterator[None]:
    """New tensors are float32 and on the CPU, gradients are on, and inference mode and autocast are off."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_float32_by_default())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if not torch.empty(0).is_cpu:  # Only then, since this context slows every operation.
            stack.enter_context(torch.device("cpu"))
        for kind in ("cpu", "cuda"):
            if versions.autocast_type(torch.device(kind)):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextlib.contextmanager
def _float32_by_default() -> Iterator[None]:
    """All threads share the default type, so the last call to end puts the user's back."""
    global _calls, _users_dtype
    with _lock:
        if not _calls:
            _users_dtype = torch.get_default_dtype()
            torch.set_default_dtype(torch.float32)
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                torch.set_default_dtype(_users_dtype)
