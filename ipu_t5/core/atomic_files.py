"""Atomic writes: after a kill or a full disk, a file or folder is whole, or as it was."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Iterable, Iterator

from safetensors import SafetensorError

from ipu_t5.core.errors import UserError, WriteError, first_line

INCOMPLETE_PREFIX = ".incomplete-"  # Marks a folder that is being written or deleted.


def atomic_append(path: Path, data: bytes) -> None:
    """Takes back what a failed write left, so that a full disk costs no more than this data."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError:
        if path.exists():
            os.truncate(path, size)
        raise


def atomic_write(path: Path, records: Iterable[bytes]) -> None:
    partial = path.with_name(".incomplete-history")  # TensorBoard would read any name with "tfevents" in it.
    try:
        with partial.open("wb") as file:
            file.writelines(records)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_directory(destination: Path) -> Iterator[Path]:
    """Yields a new folder, and renames it to `destination` once everything in it is safely on disk."""
    folder = _incomplete(destination)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
        for path in [*folder.iterdir(), folder]:
            _fsync(path)
        folder.rename(destination)
        _fsync(destination.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def atomic_delete(folder: Path) -> None:
    """Renames it first, so that no reader, and no run after a kill, sees a part of it."""
    doomed = _incomplete(folder.with_name(f"{folder.name}-deleted"))
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


@contextlib.contextmanager
def write_errors(subject: str, folder: Path, kept: str = "") -> Iterator[None]:
    """Says what couldn't be saved, why, and what is `kept`."""
    try:
        yield
    except UserError:
        raise
    except (OSError, SafetensorError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        remedy = "Free some space or repair the disk, and run it again to resume."
        with contextlib.suppress(OSError):
            remedy = f"Its disk has {shutil.disk_usage(folder).free / 2**30:,.2f} GB free. {remedy}"
        raise WriteError(
            " ".join(filter(None, [f"Can't save {subject} in {folder}: {cause}.", kept, remedy]))
        ) from error


def _incomplete(folder: Path) -> Path:
    return folder.with_name(INCOMPLETE_PREFIX + folder.name)


def _fsync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
