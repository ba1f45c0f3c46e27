"""The run lock: one trainer at a time in a run's folder."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Iterator

from ipu_t5.checkpoints import prune_lock
from ipu_t5.checkpoints.manager import CheckpointManager
from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.locks import file_lock
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.setting_names import setting

LOCK_FILE = ".training.lock"  # Its presence means nothing.


@contextlib.contextmanager
def locked(folder: Path, argument: str = "model_dir") -> Iterator[None]:
    """Holds a run folder's lock file, or raises if another trainer does. `setting` names the folder's argument."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            failure = stack.enter_context(file_lock(folder / LOCK_FILE, seconds=0))
        except TimeoutError:
            raise UserError(
                f"Another trainer is at work in {folder}. Wait for it or stop it, or use another {setting(argument)}. "
                "Evaluating and predicting from it are fine meanwhile."
            ) from None
        if failure:
            log.warning(f"Can't lock {folder} ({first_line(failure)}). See to it that no other trainer uses it.")
        yield


class RunLock:
    """A training call's lock on its run, which the first process holds for all.

    A call that is refused mustn't leave a new folder behind. So where there is no run yet, the lock is taken only just
    before the first write.
    """

    def __init__(self) -> None:
        self._exit_stack: contextlib.ExitStack | None = None
        self._is_locked = False

    @contextlib.contextmanager
    def held(self, run: CheckpointManager, process_group: ProcessGroup) -> Iterator[None]:
        """Locks an existing run, and sets its damaged checkpoints aside. Enter it before choosing one to resume."""
        try:
            with contextlib.ExitStack() as self._exit_stack:
                # Checksums of a large model take a while.
                process_group.on_rank_zero(lambda: self._lock_existing_run(run), no_timeout=True)
                yield
        finally:
            self._exit_stack = None
            self._is_locked = False

    def before_writing(self, run: CheckpointManager) -> None:
        """Locks a new run, unless `held` has locked it already."""
        if not self._is_locked:
            self._lock(run)
            if run.checkpoints():
                raise UserError(
                    f"Another trainer has just begun a run in {run.path}. Use another {setting('model_dir')}."
                )

    def _lock_existing_run(self, run: CheckpointManager) -> None:
        if (run.checkpoints() or (run.path / LOCK_FILE).exists()) and os.access(run.path, os.W_OK):
            self._lock(run)
            run.clear_unfinished()
            run.set_aside_damaged()

    def _lock(self, run: CheckpointManager) -> None:
        assert self._exit_stack is not None
        self._exit_stack.enter_context(locked(run.path))
        self._is_locked = True
        with contextlib.suppress(OSError):  # It is a colleague's, and there already.
            (run.path / prune_lock.LOCK_FILE).open("ab").close()
