"""A source's texts, kept for reading in any order: in memory, or if they are many, in an index on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import marshal
import os
import threading
import weakref
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from ipu_t5.core.atomic_files import atomic_file, atomic_write, file_crc32
from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.logging import log, progress_bar
from ipu_t5.data.tables.records import is_dataset
from ipu_t5.data.tables.sources import files_of, is_on_disk, read_rows
from ipu_t5.data.tables.table import ColumnRequest, References, Row

if TYPE_CHECKING:
    import sqlite3

CACHE_VARIABLE = "IPU_T5_CACHE_DIR"
MEMORY_LIMIT = 64_000_000  # Bytes of rows, roughly, beyond which they go to disk.
BLOCK_ROWS = 512
_ROW_OVERHEAD = 160  # What Python spends on a tuple and its strings.
_INDEX_VERSION = 5  # Raise it whenever the same file and options would give other rows.
_MARSHAL_VERSION = 2  # It has no back-references, so equal rows give equal bytes.


class RowsOnDisk(Sequence[Any]):
    """A sequence of rows that are fetched when asked for. `take(positions)` fetches many at once."""

    def __init__(self, count: int, take: Callable[[np.ndarray], list[Any]]):
        self._count = count
        self.take = take

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._count)[index]
        if isinstance(chosen, range):
            return self.take(np.arange(chosen.start, chosen.stop, chosen.step))
        return self.take(np.array([chosen]))[0]

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, self._count, BLOCK_ROWS):
            yield from self[start : start + BLOCK_ROWS]


def take(rows: Sequence[Any], positions: np.ndarray) -> list[Any]:
    """The rows at `positions`, whether in memory or on disk."""
    return rows.take(positions) if isinstance(rows, RowsOnDisk) else [rows[position] for position in positions.tolist()]


def mapped(rows: Sequence[Any], function: Callable[[Any], Any]) -> Sequence[Any]:
    """The function of each row. Of rows on disk, it is computed as they are fetched."""
    if isinstance(rows, RowsOnDisk):
        return RowsOnDisk(len(rows), lambda positions: list(map(function, take(rows, positions))))
    return list(map(function, rows))


class CachedRows(NamedTuple):
    """A source's rows as they were when read. Nothing that happens to its files afterwards changes them."""

    rows: Sequence[Row]
    digests: Callable[[], bytes]  # Returns each row's digest, end to end.
    checksum: int | None = None  # Of all the rows, if they are on disk.


class RowCache:
    """The rows of a source from `resolve_source`, read when first asked for, and again whenever its files change.

    `digest` makes a few bytes of a row. An index keeps those too, so that a large file is read for them only once.
    """

    def __init__(self, source: Any, request: ColumnRequest, name: str, digest: Callable[[Row], bytes] = lambda _: b""):
        self.source = source
        self._request = request
        self._name = name
        self._digest = digest
        self._kept: tuple[str | None, CachedRows] | None = None

    def read(self) -> CachedRows:
        version = self._version()
        if self._kept is None or self._kept[0] != version:
            self._request.notes.clear()
            rows = map(_plain, read_rows(self.source, self._request, self._name))
            self._kept = version, self._in_memory(list(rows)) if version is None else self.keep(rows, version)
        return self._kept[1]

    def keep(self, rows: Iterator[Row], version: str) -> CachedRows:
        """Stores `rows`, in memory or if they are many on disk. If this `version` is on disk already, it reads none."""
        # Named without the files' version, so that an edited file's index replaces its old one.
        source = version if is_dataset(self.source) else self.source
        name = _short_hash(
            [_INDEX_VERSION, source, self._request.columns, self._request.options.given(), self._request.lenient]
        )
        index = _Index(_cache_folder() / f"{name}.sqlite", version, self._request)
        if indexed := index.open():
            return indexed
        head = []
        size = 0
        for row in rows:
            head.append(row)
            size += sum(len(cell) if isinstance(cell, str) else sum(map(len, cell)) for cell in row) + _ROW_OVERHEAD
            if size > MEMORY_LIMIT:
                return index.build(itertools.chain(head, rows), self._digest, self._name)
        return self._in_memory(head)

    def _in_memory(self, rows: list[Row]) -> CachedRows:
        return CachedRows(rows, functools.lru_cache(None)(lambda: b"".join(map(self._digest, rows))))

    def _version(self) -> str | None:
        """A value that changes with the source's content, or None for what is in memory already."""
        if is_dataset(self.source):
            return self.source._fingerprint
        if not is_on_disk(self.source):
            return None
        states = ((file, file.stat()) for file in files_of(self.source))
        return _short_hash([(str(file), state.st_size, state.st_mtime_ns) for file, state in states])


class _Index:
    """A copy of the texts in SQLite, which finds any row by its number, whatever the source's format.

    SQLite notices little damage, and that late, so a file beside it holds its checksum.
    """

    def __init__(self, path: Path, version: str, request: ColumnRequest):
        self._path = path
        self._checksum_path = path.with_suffix(".crc32")
        self._version = version
        self._request = request

    def open(self) -> CachedRows | None:
        """The indexed rows, or None if the index is absent, out of date or damaged."""
        if not os.path.isfile(self._path):  # noqa: PTH113
            return None
        import sqlite3

        lock = threading.Lock()  # TensorFlow calls from its own threads.
        try:
            database = sqlite3.connect(f"{self._path.as_uri()}?immutable=1", uri=True, check_same_thread=False)
            weakref.finalize(lock, database.close).atexit = False
            version, count, checksum, notes = database.execute("SELECT * FROM about").fetchone()
            if version != self._version or self._checksum_path.read_bytes() != file_crc32(self._path).encode():
                return None
        except (OSError, TypeError, ValueError, sqlite3.Error):
            return None
        for note in json.loads(notes)[len(self._request.notes) :]:
            self._request.note(note)

        def query(text: str, values: Sequence[int] = ()) -> list[Any]:
            try:
                with lock:
                    return database.execute(text, values).fetchall()
            except sqlite3.Error as error:
                raise UserError(
                    f"The index {self._path} was damaged in use ({first_line(error)}). Run it again to rebuild it."
                ) from None

        def fetch(positions: np.ndarray) -> list[Row]:
            rows = []
            for start in range(0, len(positions), BLOCK_ROWS):
                numbers = (positions[start : start + BLOCK_ROWS] + 1).tolist()
                marks = ", ".join("?" * len(numbers))
                found = dict(query(f"SELECT rowid, cells FROM texts WHERE rowid IN ({marks})", numbers))
                rows += [marshal.loads(found[number]) for number in numbers]
            return rows

        def digests() -> bytes:
            return b"".join(block for (block,) in query("SELECT block FROM digests ORDER BY rowid"))

        return CachedRows(RowsOnDisk(count, fetch), digests, checksum)

    def build(self, rows: Iterable[Row], digest: Callable[[Row], bytes], name: str) -> CachedRows:
        import sqlite3

        import filelock

        try:
            self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with filelock.FileLock(self._path.with_suffix(".lock")):  # Every process of a distributed run gets here.
                if indexed := self.open():
                    return indexed
                log.info(f"{name} is large. Indexing it once, into {self._path}")
                with atomic_file(self._path) as temporary, contextlib.closing(sqlite3.connect(temporary)) as database:
                    self._write(database, rows, digest)
                atomic_write(self._checksum_path, [file_crc32(self._path).encode()])
                indexed = self.open()
        except UserError:
            raise
        except (OSError, sqlite3.Error) as error:
            raise UserError(
                f"Can't write an index into {self._path.parent}: {first_line(error)}. "
                f"Set {CACHE_VARIABLE} to a folder with room for a copy of the text."
            ) from None
        assert indexed is not None
        return indexed

    def _write(self, database: sqlite3.Connection, rows: Iterable[Row], digest: Callable[[Row], bytes]) -> None:
        database.execute("PRAGMA journal_mode = OFF")  # The rename is what makes it atomic.
        for table in ("texts (cells)", "digests (block)", "about (version, count, checksum, notes)"):
            database.execute(f"CREATE TABLE {table}")
        count = checksum = 0
        with progress_bar(iterable=rows, desc="Indexing", unit=" rows", unit_scale=True) as bar:
            remaining = iter(bar)
            while block := list(itertools.islice(remaining, BLOCK_ROWS)):
                blobs = [marshal.dumps(row, _MARSHAL_VERSION) for row in block]
                database.executemany("INSERT INTO texts VALUES (?)", zip(blobs))
                database.execute("INSERT INTO digests VALUES (?)", [b"".join(map(digest, block))])
                checksum = zlib.crc32(b"".join(blobs), checksum)
                count += len(block)
        about = (self._version, count, checksum, json.dumps(self._request.notes))
        database.execute("INSERT INTO about VALUES (?, ?, ?, ?)", about)
        database.commit()


def _plain(row: Row) -> Row:
    """A row of built-in types, which can be stored. Several references become a tuple."""
    if all(type(cell) is str for cell in row):
        return row
    return tuple(cell.texts if isinstance(cell, References) else str(cell) for cell in row)  # type: ignore[misc]


def _cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ipu_t5"
    return Path(os.environ.get(CACHE_VARIABLE) or usual).expanduser().absolute() / "tables"


def _short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]
