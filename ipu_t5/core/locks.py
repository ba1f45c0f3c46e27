"""Locks between processes. They are the operating system's, which frees them when a process dies."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Iterator

import filelock


@contextlib.contextmanager
def file_lock(path: Path, seconds: float) -> Iterator[Exception | None]:
    """Holds a lock on `path`, or raises `TimeoutError` if another process keeps it for `seconds`.

    It yields None once locked. Some network file systems have no locks, and there it yields the error that says so.
    """
    mode = path.parent.stat().st_mode & 0o666  # Colleagues who may write in the folder can take the lock after us.
    # A "soft" lock is only a file, and would outlive a killed process. filelock 3.16, the last for Python 3.8, ignores
    # the option, and never falls back.
    lock = filelock.FileLock(path, timeout=seconds, mode=mode, fallback_to_soft=False)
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
