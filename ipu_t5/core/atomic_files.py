"""Atomic writes: after a kill, a power cut or a full disk, a file or folder is whole, or as it was.

Each is written under a temporary name, flushed to the disk, and then renamed. The temporary name is the same each time,
so the next write clears what a killed one left. Processes that write to one path must therefore hold a lock.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Iterable, Iterator

from safetensors import SafetensorError

from ipu_t5.core.errors import UserError, WriteError, first_line

INCOMPLETE_PREFIX = ".incomplete-"  # Marks a file or folder that is being written or deleted.


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which then replaces `path`."""
    # It doesn't contain the file's own name, since TensorBoard reads any file with "tfevents" in its name.
    temporary = path.with_name(f"{INCOMPLETE_PREFIX}{zlib.crc32(os.fsencode(path.name)):08x}")
    temporary.unlink(missing_ok=True)
    try:
        yield temporary
        _fsync(temporary)
        temporary.replace(path)
        _fsync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def atomic_write(path: Path, records: Iterable[bytes]) -> None:
    """Replaces `path` with the joined `records`, which may be read lazily from `path` itself."""
    with atomic_file(path) as temporary, temporary.open("wb") as file:
        file.writelines(records)


def atomic_append(path: Path, data: bytes) -> None:
    """Appends to a log, and takes back what a failed write left. It runs at every step, so it doesn't fsync."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError:
        if path.exists():
            os.truncate(path, size)
        raise


@contextlib.contextmanager
def atomic_directory(destination: Path) -> Iterator[Path]:
    """Yields a new folder to fill, which then becomes `destination`."""
    folder = destination.with_name(INCOMPLETE_PREFIX + destination.name)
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


@contextlib.contextmanager
def staged_files(folder: Path, obsolete: Iterable[str] = ()) -> Iterator[Path]:
    """Yields a staging folder, whose files then replace their namesakes in `folder`, each atomically.

    Nothing in `folder` changes until all are written. Its other files stay, except those named in `obsolete`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=INCOMPLETE_PREFIX) as temporary:
        staging = Path(temporary)
        staging.chmod(folder.stat().st_mode)
        yield staging
        names = {path.name for path in staging.iterdir()}
        for name in names:
            _fsync(staging / name)
        for name in set(obsolete) - names:
            (folder / name).unlink(missing_ok=True)
        for name in names:
            (staging / name).replace(folder / name)
        _fsync(folder)


def atomic_delete(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that no reader, and no run after a kill, sees a part of it."""
    renamed = folder.with_name(f"{INCOMPLETE_PREFIX}{folder.name}-deleted")
    shutil.rmtree(renamed, ignore_errors=True)
    shutil.rmtree(folder.rename(renamed))


@contextlib.contextmanager
def write_errors(subject: str, folder: Path, kept: str = "") -> Iterator[None]:
    """Turns a failed write into a `WriteError`, which says what couldn't be saved, why, and what is `kept`."""
    try:
        yield
    except UserError:
        raise
    except (OSError, SafetensorError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        remedy = "Free some space or repair the disk, and run it again to resume."
        with contextlib.suppress(OSError):
            remedy = f"Its disk has {shutil.disk_usage(folder).free / 2**30:,.2f} GB free. {remedy}"
        sentences = [f"Can't save {subject} in {folder}: {cause}.", kept, remedy]
        raise WriteError(" ".join(filter(None, sentences))) from error


def _fsync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
