"""One trainer at a time in a run's folder."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Iterator

import filelock

from ipu_t5.errors import UserError, first_line
from ipu_t5.messages import log

LOCK_FILE = ".training.lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock is the operating system's, which frees it when the process dies. The file's presence means nothing."""
    folder.mkdir(parents=True, exist_ok=True)
    # Colleagues who may write in the folder must be able to take the lock after us.
    options: dict[str, Any] = {"timeout": 0, "mode": folder.stat().st_mode & 0o666}
    try:  # A "soft" lock is only a file, and would outlive a killed trainer.
        lock = filelock.FileLock(folder / LOCK_FILE, fallback_to_soft=False, **options)
    except TypeError:  # Older releases never fall back.
        lock = filelock.FileLock(folder / LOCK_FILE, **options)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another trainer is at work in {folder}. Wait for it or stop it, or use another model_dir. "
            "Evaluating and predicting from it are fine meanwhile."
        ) from None
    except (NotImplementedError, OSError) as error:  # Some network file systems have no locks.
        log.warning(f"Can't lock {folder} ({first_line(error)}). See to it that no other trainer uses it.")
    try:
        yield
    finally:
        lock.release()
