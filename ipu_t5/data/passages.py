"""Plain text files as passages: byte ranges that can be shuffled and read one by one, however large the files."""

from __future__ import annotations

import codecs
import functools
import glob
import mmap
import re
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from ipu_t5.core.errors import NotFoundError, UserError

_LONGEST, _SHORTEST = 8192, 256  # A passage's size in bytes, before it runs on to the end of a paragraph.
_FEWEST = 200  # A small corpus gets shorter passages, so that a few percent of them can be held out.
_BLOCK = 1 << 20
_BREAKS = tuple(map(re.compile, (rb"\n\r?\n", rb"\n", rb"[ \t\r]", rb"(?=[^\x80-\xbf])")))  # Best first.
_BOOK_START = re.compile(rb"^\*\*\* ?START OF TH\w+ PROJECT GUTENBERG.*\n", re.MULTILINE)
_BOOK_END = re.compile(rb"^\*\*\* ?END OF TH\w+ PROJECT GUTENBERG", re.MULTILINE)
_LICENCE_BYTES = 1 << 16


class Passage(NamedTuple):
    file: str
    start: int
    stop: int
    file_size: int


def text_files(places: Sequence[Path]) -> list[Path]:
    """Each place is a file, a glob, or a folder, which stands for the .txt files in and below it."""
    files = []
    for place in places:
        if place.is_dir():
            matches = list(place.rglob("*.txt"))
        else:
            matches = [place] if place.exists() else list(map(Path, glob.glob(str(place), recursive=True)))  # noqa: PTH207
        if not any(match.is_file() for match in matches):
            raise NotFoundError(f"There is no {'.txt file in' if place.is_dir() else 'file'} {place}. Check the path.")
        files += sorted(match for match in matches if match.is_file())
    return list(dict.fromkeys(files))


def find_passages(files: Sequence[Path]) -> list[Passage]:
    stats = [file.stat() for file in files]
    size = min(max(sum(stat.st_size for stat in stats) // _FEWEST, _SHORTEST), _LONGEST)
    return _indexed(tuple((file, stat.st_size, stat.st_mtime_ns) for file, stat in zip(files, stats)), size)


@functools.lru_cache(maxsize=8)
def _indexed(versions: Sequence[tuple[Path, int, int]], size: int) -> list[Passage]:
    passages = []
    for path, file_size, _ in versions:
        if file_size:  # An empty file can't be mapped.
            _check_encoding(path)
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
    """Project Gutenberg wraps each book in the same licence, which would put training text among the held-out."""
    opening = _BOOK_START.search(text, 0, _LICENCE_BYTES)
    closing = opening and _BOOK_END.search(text, max(opening.end(), len(text) - _LICENCE_BYTES))
    if opening and closing:
        return opening.end(), closing.start()
    return len(codecs.BOM_UTF8) if text[:3] == codecs.BOM_UTF8 else 0, len(text)


def _check_encoding(path: Path) -> None:
    decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
    with path.open("rb") as file:
        while True:
            block = file.read(_BLOCK)
            try:
                decoder.decode(block, final=not block)
                before = block[: block.index(0)] if 0 in block else None
            except UnicodeDecodeError as error:
                before = error.object[: error.start]
            if before is not None:
                line += before.count(b"\n")
                raise UserError(f"{path}, line {line} isn't UTF-8 text. Save it as UTF-8, uncompressed.")
            if not block:
                return
            line += block.count(b"\n")
