"""Seeding the process-wide random generators, for other people's code that takes no generator of its own."""

from __future__ import annotations

import contextlib
import os
import random
import threading
from typing import Iterator

import numpy as np
import torch

_lock = threading.RLock()


@contextlib.contextmanager
def seeded_globally(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the generators of `random`, NumPy, torch's CPU and any GPU `device`, and puts their states back after.

    Threads take turns in it, so that one run never draws from another's seed. Keep the block short.
    """
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _lock, torch.random.fork_rng(devices=gpus):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _renew_lock() -> None:
    """A forked process, such as a data loader's worker, lacks whichever thread held the lock."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
