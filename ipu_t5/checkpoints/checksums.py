"""Checksums of a checkpoint's files. They show accidents, such as a cut copy or a failing disk, and not tampering."""

from __future__ import annotations

import errno
import json
import zlib
from pathlib import Path
from typing import Any, Callable, Mapping

KEY = "checksums"
_CHUNK_BYTES = 2**20
_MAX_REMEMBERED = 4096
# Spares each call to `predict` from reading the weights again. By inode, since a folder is renamed once it is whole.
_remembered: dict[tuple[int, ...], str] = {}


def with_checksums(state: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Adds those of the files now in `folder`, and of the state itself."""
    files = {
        path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "crc32": _of_file(path, afresh=True)}
        for path in folder.rglob("*")
        if path.is_file()
    }
    return renewed({**state, KEY: {"files": files}})


def renewed(state: Mapping[str, Any]) -> dict[str, Any]:
    """Brings the state's own checksum up to date, if it has any."""
    as_read = json.loads(json.dumps(state))
    if KEY in as_read:
        as_read[KEY]["state"] = _of_state(as_read, as_read[KEY]["files"])
    return as_read


def find_damage(state: Mapping[str, Any], folder: Path, matters: Callable[[str], bool], afresh: bool) -> str | None:
    """What is wrong, if anything. Unless `afresh`, a file that seems untouched since it was read isn't read again."""
    if KEY not in state:  # Early checkpoints of format 1 have none.
        return None
    sums = state[KEY] if isinstance(state[KEY], dict) else {}
    if sums.get("state") != _of_state(state, sums.get("files")):
        return "its training state doesn't match its checksum"
    for name in filter(matters, sums["files"]):
        path, saved = folder / name, sums["files"][name]
        try:
            if (size := path.stat().st_size) != saved["bytes"]:
                return f"{name} has {size:,} bytes, and was saved with {saved['bytes']:,}"
            if _of_file(path, afresh) != saved["crc32"]:
                return f"{name} doesn't match its checksum"
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:
            return unreadable(name, error)
    return None


def unreadable(name: str, error: OSError) -> str:
    """A failing disk is damage. Other errors, such as a lack of permission, say nothing about the file."""
    if error.errno != errno.EIO:
        raise error
    return f"the disk can't read {name}"


def _of_state(state: Mapping[str, Any], files: Any) -> str:
    return f"{zlib.crc32(json.dumps({**state, KEY: files}, sort_keys=True).encode()):08x}"


def _of_file(path: Path, afresh: bool) -> str:
    """CRC-32 runs at gigabytes a second, several times as fast as a cryptographic hash."""
    stat = path.stat()
    key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if not afresh and (known := _remembered.get(key)):
        return known
    total = 0
    with path.open("rb") as file:
        for _ in range(0, stat.st_size, _CHUNK_BYTES):
            total = zlib.crc32(file.read(_CHUNK_BYTES), total)
    if len(_remembered) >= _MAX_REMEMBERED:
        _remembered.clear()
    _remembered[key] = found = f"{total:08x}"
    return found
