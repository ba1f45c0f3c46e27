"""The prune lock, by which a reader keeps a live run from deleting checkpoints until it has read them.

Readers share it, and need only to be able to read the run. A trainer never waits for it: it prunes at its next save.
"""

from __future__ import annotations

import contextlib
import os
import sys
from contextvars import ContextVar
from pathlib import Path
from typing import Iterator

if sys.platform != "win32":  # filelock has no shared locks on Python 3.8. Windows can't delete what is open.
    import fcntl

LOCK_FILE = ".pruning.lock"  # A trainer makes it before its first save.

_pauses: ContextVar[tuple[contextlib.ExitStack, ...]] = ContextVar("pauses", default=())


@contextlib.contextmanager
def pause_pruning(*sources: object) -> Iterator[None]:
    """Within it, nothing is pruned from those of `sources` that are a run or a checkpoint of one."""
    paths = [Path(os.path.expanduser(each)) for each in sources if isinstance(each, (str, os.PathLike))]  # noqa: PTH111
    with contextlib.ExitStack() as locks:
        for path in paths:
            for folder in (path, path.parent) if path.name.startswith("model.ckpt-") else (path,):
                locks.enter_context(_flock(folder / LOCK_FILE, is_shared=True))
        token = _pauses.set((*_pauses.get(), locks))
        try:
            yield
        finally:
            _pauses.reset(token)


def resume_pruning() -> None:
    """Ends this thread's pauses early. A call to `train` reads its checkpoints first, and then goes on for hours."""
    for locks in _pauses.get():
        locks.close()


def unless_paused(run: Path) -> contextlib.AbstractContextManager[bool]:
    """Yields whether the run may be pruned, and if so keeps readers waiting until the end of the block."""
    return _flock(run / LOCK_FILE, is_shared=False)


@contextlib.contextmanager
def _flock(path: Path, is_shared: bool) -> Iterator[bool]:
    """Yields False if others have the lock. Where there is no such file, or no locking, nobody does."""
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            if sys.platform != "win32":
                file = stack.enter_context(path.open("rb" if is_shared else "r+b"))
                fcntl.flock(file, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing isn't enough if the process has forked.
        except (OSError, ValueError) as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free
