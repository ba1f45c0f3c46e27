"""Checkpoint folders that are numbered by step: finding, writing and pruning them.

`CheckpointManager` and `IPUTrainer` both keep theirs this way, each with its own prefix and files.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator

from ipu_t5.core.atomic_files import INCOMPLETE_PREFIX, atomic_delete, atomic_directory, write_errors
from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.logging import log


@dataclass(frozen=True)
class CheckpointFolders:
    """The folders in `parent` that are named `<prefix><step>`."""

    parent: Path
    prefix: str

    def path(self, step: int) -> Path:
        return self.parent / f"{self.prefix}{step}"

    def steps(self) -> list[int]:
        """The saved steps, in ascending order. Another process may be writing and pruning meanwhile."""
        suffixes = (entry.name[len(self.prefix) :] for entry in self.parent.glob(f"{self.prefix}*"))
        listed = sorted(int(suffix) for suffix in suffixes if re.fullmatch(r"0|[1-9][0-9]*", suffix))
        found = [step for step in listed if self.path(step).is_dir()]
        if found != listed and not all(os.path.lexists(self.path(step)) for step in listed):
            return self.steps()  # One was pruned meanwhile, so the list may lack the one that replaced it.
        return found

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yields a temporary folder to fill, which then becomes the checkpoint of `step` all at once."""
        self.clear_unfinished()
        steps = self.steps()
        kept = f"The earlier checkpoints are untouched, and the latest is at step {steps[-1]}." if steps else ""
        with write_errors(f"step {step}", self.parent, kept), atomic_directory(self.path(step)) as folder:
            yield folder

    def prune(self, keep: int, is_protected: Callable[[int], bool], order: Callable[[int], float] = int) -> None:
        """Deletes all but the last `keep` by `order`, and the steps that are protected. A failure only warns."""
        for step in sorted(self.steps(), key=order)[:-keep]:
            try:
                if not is_protected(step):
                    atomic_delete(self.path(step))
            except (UserError, OSError) as error:  # No reason to stop training.
                _warn_once(f"Not pruning {self.path(step)}: {first_line(error)}")

    def clear_unfinished(self) -> None:
        """Deletes what a killed trainer was writing or deleting."""
        for abandoned in self.parent.glob(f"{INCOMPLETE_PREFIX}{self.prefix}*"):
            shutil.rmtree(abandoned, ignore_errors=True)


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    log.warning(message)
