"""Locks between processes. They are the operating system's, which frees them when a process dies."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Iterator

import filelock


@contextlib.contextmanager
def file_lock(path: Path, seconds: float) -> Iterator[Exception | None]:
    """Raises `TimeoutError` if another process keeps it. Some network file systems have no locks: it yields why."""
    # Colleagues who may write in the folder must be able to take the lock after us.
    options: dict[str, Any] = {"timeout": seconds, "mode": path.parent.stat().st_mode & 0o666}
    try:  # A "soft" lock is only a file, and would outlive a killed process.
        lock = filelock.FileLock(path, fallback_to_soft=False, **options)
    except TypeError:  # Older releases never fall back.
        lock = filelock.FileLock(path, **options)
    failure = None
    try:
        lock.acquire()
    except filelock.Timeout:
        raise
    except (NotImplementedError, OSError) as error:
        failure = error
    try:
        yield failure
    finally:
        lock.release()
