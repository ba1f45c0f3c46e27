"""Two ways of changing a file, after either of which it holds only whole records."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable


def append_whole(path: Path, data: bytes) -> None:
    """Takes back what a failed write left, so that a full disk costs no more than this data."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError:
        if path.exists():
            os.truncate(path, size)
        raise


def replace_whole(path: Path, records: Iterable[bytes]) -> None:
    partial = path.with_name(".incomplete-history")  # TensorBoard would read any name with "tfevents" in it.
    try:
        with partial.open("wb") as file:
            file.writelines(records)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
