"""Checksums of a checkpoint's files. They show accidents, such as a cut copy or a failing disk, and not tampering."""

from __future__ import annotations

import errno
import json
import zlib
from pathlib import Path
from typing import Any, Callable, Mapping

from ipu_t5.core.atomic_files import file_crc32

KEY = "checksums"
_MAX_CACHED = 4096
_BROWSERS_FILES = ("Thumbs.db", "desktop.ini")
# Spares each call to `predict` from reading the weights again. By inode, since a folder is renamed once it is whole.
_cache: dict[tuple[int, ...], str] = {}


def with_checksums(state: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The training state, with checksums of the files now in `folder` and of the state itself."""
    files = {
        path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "crc32": _file_checksum(path, reread=True)}
        for path in folder.rglob("*")
        if path.is_file()
    }
    return with_state_checksum({**state, KEY: {"files": files}})


def with_state_checksum(state: Mapping[str, Any]) -> dict[str, Any]:
    """The training state with its own checksum brought up to date, if it has any."""
    as_read = json.loads(json.dumps(state))
    if KEY in as_read:
        as_read[KEY]["state"] = _state_checksum(as_read, as_read[KEY]["files"])
    return as_read


def find_damage(state: Mapping[str, Any], folder: Path, is_needed: Callable[[str], bool], reread: bool) -> str | None:
    """Describes the first mismatch in the state or the needed files, or returns None.

    Unless `reread`, a file that seems untouched since it was last read isn't read again.
    """
    if KEY not in state:  # Early checkpoints have none, and a user who edits one may delete them.
        return None
    sums = state[KEY] if isinstance(state[KEY], dict) else {}
    if sums.get("state") != _state_checksum(state, sums.get("files")):
        return "its training state doesn't match its checksum"
    for name in filter(is_needed, sums["files"]):
        path, saved = folder / name, sums["files"][name]
        try:
            if (size := path.stat().st_size) != saved["bytes"]:
                return f"{name} has {size:,} bytes, and was saved with {saved['bytes']:,}"
            if _file_checksum(path, reread) != saved["crc32"]:
                return f"{name} doesn't match its checksum"
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:
            return describe_read_error(name, error)
    return None


def added_files(state: Mapping[str, Any], folder: Path) -> set[str]:
    """The names in `folder` that the state has no checksum of, apart from those that a file browser leaves."""
    if KEY not in state:
        return set()
    saved = {name.partition("/")[0] for name in state[KEY]["files"]}
    return {path.name for path in folder.iterdir() if not path.name.startswith(".")} - saved - set(_BROWSERS_FILES)


def describe_read_error(name: str, error: OSError) -> str:
    """Describes a failing disk as damage. Other errors, such as a lack of permission, are raised."""
    if error.errno != errno.EIO:
        raise error
    return f"the disk can't read {name}"


def file_checksum(path: Path) -> str:
    """A file's size and CRC-32, as one string."""
    return f"{path.stat().st_size}:{_file_checksum(path, reread=True)}"


def _state_checksum(state: Mapping[str, Any], files: Any) -> str:
    return f"{zlib.crc32(json.dumps({**state, KEY: files}, sort_keys=True).encode()):08x}"


def _file_checksum(path: Path, reread: bool) -> str:
    """A file's CRC-32. Unless `reread`, it is remembered for as long as the file seems unchanged."""
    stat = path.stat()
    key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if not reread and (known := _cache.get(key)):
        return known
    checksum = file_crc32(path)
    if len(_cache) >= _MAX_CACHED:
        _cache.clear()
    _cache[key] = checksum
    return checksum
