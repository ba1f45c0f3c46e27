"""Plain text files as passages: byte ranges that can be shuffled and read one by one, however large the files."""

from __future__ import annotations

import codecs
import collections
import functools
import glob
import mmap
import re
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.input_files import InputFile, NotTextError

# A passage's size in bytes, before it runs on to the end of a paragraph.
_MIN_PASSAGE_BYTES = 256
_MAX_PASSAGE_BYTES = 8192
_MIN_PASSAGES = 200  # A small corpus gets shorter passages, so that a few percent of them can be held out.
_BREAKS = tuple(map(re.compile, (rb"\n\r?\n", rb"\n", rb"[ \t\r]", rb"(?=[^\x80-\xbf])")))  # Best first.
_BOOK_START = re.compile(rb"^\*\*\* ?START OF TH\w+ PROJECT GUTENBERG.*\n", re.MULTILINE)
_BOOK_END = re.compile(rb"^\*\*\* ?END OF TH\w+ PROJECT GUTENBERG", re.MULTILINE)
_LICENCE_BYTES = 1 << 16


class Passage(NamedTuple):
    """A range of bytes in a text file, which ends at a paragraph's end if it can."""

    file: str
    start: int
    stop: int
    file_size: int


def find_text_files(paths: Sequence[Path]) -> list[Path]:
    """The files that `paths` name. Each is a file, a glob, or a folder, for the .txt files in and below it."""
    files = []
    for path in paths:
        if path.is_dir():
            matches = list(path.rglob("*.txt"))
        else:
            matches = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not any(match.is_file() for match in matches):
            raise NotFoundError(f"There is no {'.txt file in' if path.is_dir() else 'file'} {path}. Check the path.")
        files += sorted(match for match in matches if match.is_file())
    return list(dict.fromkeys(files))


def find_passages(files: Sequence[Path]) -> list[Passage]:
    """Divides UTF-8 files into passages. The result is cached until a file changes."""
    stats = [file.stat() for file in files]
    size = min(max(sum(stat.st_size for stat in stats) // _MIN_PASSAGES, _MIN_PASSAGE_BYTES), _MAX_PASSAGE_BYTES)
    return _index_passages(tuple((file, stat.st_size, stat.st_mtime_ns) for file, stat in zip(files, stats)), size)


@functools.lru_cache(maxsize=8)
def _index_passages(versions: Sequence[tuple[Path, int, int]], size: int) -> list[Passage]:
    passages = []
    for path, file_size, _ in versions:
        if file_size:  # An empty file can't be mapped.
            _check_plain_utf8(path)
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                name = str(path)
                passages += [Passage(name, start, stop, file_size) for start, stop in _ranges(text, size)]
    return passages


def _ranges(text: mmap.mmap, size: int) -> Iterator[tuple[int, int]]:
    start, end = _body(text)
    while start < end:
        least, most = start + size, start + 2 * size
        breaks = (pattern.search(text, least, most) for pattern in _BREAKS)
        stop = end if most >= end else next(found.end() for found in breaks if found)
        yield start, stop
        start = stop


def _body(text: mmap.mmap) -> tuple[int, int]:
    """The range of a file's own text, without a byte order mark or Project Gutenberg's licence.

    Every such book has the same licence, which would put training text among the held-out.
    """
    opening = _BOOK_START.search(text, 0, _LICENCE_BYTES)
    closing = opening and _BOOK_END.search(text, max(opening.end(), len(text) - _LICENCE_BYTES))
    if opening and closing:
        return opening.end(), closing.start()
    return len(codecs.BOM_UTF8) if text[:3] == codecs.BOM_UTF8 else 0, len(text)


def _check_plain_utf8(path: Path) -> None:
    """Refuses a file whose bytes aren't its text, since passages are read from it by their place."""
    file = InputFile(path, "utf-8")
    if file.is_compressed:
        raise UserError(f"{path} is compressed. Unpack it: running text is read from anywhere in a file.")
    try:
        collections.deque(file.pieces(), maxlen=0)
    except NotTextError as error:
        raise UserError(f"{error.cause} Save it as UTF-8 text.") from None
