"""Tuning of glibc's allocator and oneDNN's caches, which keeps freed memory in the process and the total flat.

By default glibc hands each large block back to the system, which must then fault in and zero every page anew for the
next tensor. Other allocators are left alone. An estimator's `tune_allocator=False` turns all of this off.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import threading
from typing import Iterator

import numpy as np

# mallopt's options, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4

_TUNED_OPTIONS = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Any call to mallopt stops glibc from raising its thresholds by itself. These are the values that it would reach.
_DEFAULT_OPTIONS = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}

# oneDNN, and torch's wrapper of it, each keep the kernels of 1,024 shapes. Every flat step has new ones, so a run would
# gain 2 GB that it never reads again. Both look at their variable once, when first used.
_KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}

_lock = threading.Lock()
_jobs = 0


@contextlib.contextmanager
def keeping_freed_memory(expected_bytes: int) -> Iterator[None]:
    """Tunes the allocator until the last job that asked has ended. `expected_bytes` go on huge pages."""
    for name, value in _KERNEL_CACHES.items():
        os.environ.setdefault(name, value)
    _count_job(+1)
    try:
        if _glibc():
            # NumPy asks for huge pages under a large array. Freed untouched, it leaves that request on the heap.
            with contextlib.suppress(MemoryError):
                np.empty(expected_bytes, np.uint8)
        yield
    finally:
        _count_job(-1)


def _count_job(change: int) -> None:
    global _jobs
    if not (libc := _glibc()):
        return
    with _lock:
        _jobs += change
        for option, value in (_TUNED_OPTIONS if _jobs else _DEFAULT_OPTIONS).items():
            libc.mallopt(option, value)
        if not _jobs:
            libc.malloc_trim(0)


@functools.lru_cache(maxsize=None)
def _glibc() -> ctypes.CDLL | None:
    """The C library, or None if it isn't glibc or the user has tuned its allocator."""
    tuned = {"MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & set(os.environ)
    if tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return None
    return ctypes.CDLL(None)
