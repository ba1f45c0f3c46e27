"""One trainer at a time in a run's folder."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Iterator

from ipu_t5.errors import UserError, first_line
from ipu_t5.locks import file_lock
from ipu_t5.messages import log

LOCK_FILE = ".training.lock"  # Its presence means nothing.


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            failure = stack.enter_context(file_lock(folder / LOCK_FILE, seconds=0))
        except TimeoutError:
            raise UserError(
                f"Another trainer is at work in {folder}. Wait for it or stop it, or use another model_dir. "
                "Evaluating and predicting from it are fine meanwhile."
            ) from None
        if failure:
            log.warning(f"Can't lock {folder} ({first_line(failure)}). See to it that no other trainer uses it.")
        yield
