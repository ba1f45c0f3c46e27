"""Atomic writes: after a kill, a power cut or a full disk, a file or folder is whole, or as it was.

Each is written under a temporary name, flushed to the disk, and then renamed. What a killed writer left is cleared by a
later one. `output_file` and `staged_files` are for any folder. The others are for a run's own files: they use the same
temporary name each time, so processes that write to one path must hold a lock.
"""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import shutil
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from safetensors import SafetensorError

from ipu_t5.core.errors import UserError, WriteError, first_line
from ipu_t5.core.locks import file_lock

INCOMPLETE_PREFIX = ".incomplete-"  # Marks a file or folder that is being written or deleted.
_CHUNK_BYTES = 2**20
_STAGING_PREFIX = f"{INCOMPLETE_PREFIX}output-"
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
def output_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which then replaces a file that the user named. It raises `WriteError`."""
    with write_errors(path.name, path.parent):
        if path.exists() and not path.is_file():  # Such as a pipe or a terminal.
            yield path
        elif (descriptor := _descriptor_named_by(path)) is not None:
            # Such as /dev/stdout, redirected to a file. Opening that by name would empty it.
            with tempfile.TemporaryDirectory() as folder:
                yield (temporary := Path(folder, path.name))
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
                with temporary.open("rb") as source, open(descriptor, "wb", closefd=False) as destination:
                    shutil.copyfileobj(source, destination)
        else:
            target = path.resolve()  # A link stays a link.
            with staged_files(target.parent) as staging:
                yield staging / target.name


def is_stream(path: Path) -> bool:
    """Whether `output_file` writes into what is there, and so makes no file in its folder."""
    return (path.exists() and not (path.is_file() or path.is_dir())) or _descriptor_named_by(path) is not None


def _descriptor_named_by(path: Path) -> int | None:
    """The open file descriptor that a path such as /dev/stdout or /dev/fd/3 stands for."""
    if not path.exists():  # Then its links may form a loop.
        return None
    if path.name.isdigit() and path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return _descriptor_named_by(path.parent / os.readlink(path)) if path.is_symlink() else None


@contextlib.contextmanager
def staged_files(folder: Path, obsolete: Iterable[str] = (), last: Sequence[str] = ()) -> Iterator[Path]:
    """Yields a staging folder, whose files then replace their namesakes in `folder`, each atomically.

    Nothing in `folder` changes until all are written. Its other files stay, except those named in `obsolete`. Those
    named in `last` are moved last, in that order.
    """
    with _staging_folder(folder) as staging:
        yield staging
        names = file_names(staging)
        for name in names:
            _fsync(staging / name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if (folder / name).is_file():  # A private file stays private.
                with contextlib.suppress(OSError):
                    shutil.copymode(folder / name, staging / name)
        for name in set(obsolete) - names:
            (folder / name).unlink(missing_ok=True)
        for name in [*(names - set(last)), *(name for name in last if name in names)]:
            (staging / name).replace(folder / name)
        _fsync(folder)


def file_names(folder: Path) -> set[str]:
    """The files in a folder and its subfolders, by their paths from it."""
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def _staging_folder(folder: Path) -> Iterator[Path]:
    """A temporary folder in `folder`. The lock beside it tells other writers that it isn't a killed one's."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    for lock in folder.glob(f"{_STAGING_PREFIX}*.lock"):
        with contextlib.suppress(OSError), file_lock(lock, seconds=0) as failure:  # A timeout is an OSError.
            if not failure:
                _delete_staging(lock)
    lock = folder / f"{_STAGING_PREFIX}{secrets.token_hex(6)}.lock"
    try:
        with file_lock(lock, seconds=-1):
            lock.with_suffix("").mkdir()
            yield lock.with_suffix("")
    finally:
        _delete_staging(lock)
        if is_new:
            with contextlib.suppress(OSError):  # It goes only if nothing was written.
                folder.rmdir()


def _delete_staging(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    with contextlib.suppress(OSError):
        lock.unlink()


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
        remedy = "Check that it can be written there, and run it again."
        if getattr(error, "errno", None) in (None, *_NO_SPACE):  # safetensors gives no number.
            remedy = "Free some space, and run it again."
            with contextlib.suppress(OSError):
                remedy = f"Its disk has {free_bytes(folder) / 2**30:,.2f} GB free. {remedy}"
        sentences = [f"Can't save {subject} in {folder}: {cause}.", kept, remedy]
        raise WriteError(" ".join(filter(None, sentences))) from error


def free_bytes(folder: Path) -> int:
    """The space left on the disk that holds `folder`, or would."""
    return shutil.disk_usage(next(each for each in [folder, *folder.absolute().parents] if each.exists())).free


def file_crc32(path: Path) -> str:
    """A file's CRC-32, which runs at gigabytes a second, several times as fast as a cryptographic hash."""
    total = 0
    with path.open("rb") as file:
        for _ in range(0, path.stat().st_size, _CHUNK_BYTES):
            total = zlib.crc32(file.read(_CHUNK_BYTES), total)
    return f"{total:08x}"


def _fsync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
