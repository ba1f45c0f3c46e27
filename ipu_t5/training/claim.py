"""Taking a run's folder for one call to `train`."""

from __future__ import annotations

import contextlib
import os
from typing import Iterator

from ipu_t5.checkpoints.lock import LOCK_FILE, locked
from ipu_t5.checkpoints.run import RunFolder
from ipu_t5.errors import UserError
from ipu_t5.processes import Team


class Claim:
    """The first process holds the lock for all. A call that is refused mustn't leave a new folder behind, so where
    there is no run yet, the lock is taken only just before the first write.
    """

    def __init__(self) -> None:
        self._until_released: contextlib.ExitStack | None = None
        self._is_locked = False

    @contextlib.contextmanager
    def held(self, run: RunFolder, team: Team) -> Iterator[None]:
        """Enter this before looking for the checkpoint to resume from."""
        try:
            with contextlib.ExitStack() as self._until_released:
                team.once(lambda: self._take_over(run), patient=True)  # Checksums of a large model take a while.
                yield
        finally:
            self._until_released, self._is_locked = None, False

    def before_writing(self, run: RunFolder) -> None:
        if not self._is_locked:
            self._lock(run)
            if run.checkpoints():
                raise UserError(f"Another trainer has just begun a run in {run.path}. Use another model_dir.")

    def _take_over(self, run: RunFolder) -> None:
        if (run.checkpoints() or (run.path / LOCK_FILE).exists()) and os.access(run.path, os.W_OK):
            self._lock(run)
            run.clear_unfinished()
            run.set_aside_damaged()

    def _lock(self, run: RunFolder) -> None:
        assert self._until_released is not None
        self._until_released.enter_context(locked(run.path))
        self._is_locked = True
