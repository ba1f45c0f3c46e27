"""A source's texts, kept for reading in any order: in memory, or if they are many, in an index on disk."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import threading
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Sequence

import numpy as np

from ipu_t5.core.atomic_files import atomic_file
from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.logging import log, progress_bar
from ipu_t5.data.tables.records import is_dataset
from ipu_t5.data.tables.sources import files_of, is_on_disk, read_rows
from ipu_t5.data.tables.table import ColumnRequest, Row

if TYPE_CHECKING:
    import sqlite3

CACHE_VARIABLE = "IPU_T5_CACHE_DIR"
MEMORY_LIMIT = 64_000_000  # Bytes of rows, roughly, beyond which they go to disk.
BLOCK_ROWS = 512
_ROW_OVERHEAD = 160  # What Python spends on a tuple and its strings.
_INDEX_VERSION = 2  # Raise it whenever the same file and options would give other rows.


class RowsOnDisk(Sequence[Row]):
    """A sequence of rows that are fetched when asked for. `take(positions)` fetches many at once."""

    def __init__(self, count: int, take: Callable[[np.ndarray], list[Row]]):
        self._count = count
        self.take = take

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._count)[index]
        if isinstance(chosen, range):
            return self.take(np.arange(chosen.start, chosen.stop, chosen.step))
        return self.take(np.array([chosen]))[0]

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, self._count, BLOCK_ROWS):
            yield from self[start : start + BLOCK_ROWS]


def take(rows: Sequence[Row], positions: np.ndarray) -> list[Row]:
    """The rows at `positions`, whether in memory or on disk."""
    return rows.take(positions) if isinstance(rows, RowsOnDisk) else [rows[position] for position in positions]


class RowCache:
    """The rows of a source from `resolve_source`, read when first asked for, and again whenever its files change."""

    def __init__(self, source: Any, request: ColumnRequest, name: str):
        self._source = source
        self._request = request
        self._name = name
        self._kept: tuple[str | None, Sequence[Row]] | None = None

    def rows(self) -> Sequence[Row]:
        version = self._version()
        if self._kept is None or self._kept[0] != version:
            self._request.notes.clear()
            rows = read_rows(self._source, self._request, self._name)
            self._kept = version, list(rows) if version is None else self.keep(rows, version)
        return self._kept[1]

    def _version(self) -> str | None:
        """A value that changes with the source's content, or None for what is in memory already."""
        if is_dataset(self._source):
            return self._source._fingerprint
        if not is_on_disk(self._source):
            return None
        states = ((file, file.stat()) for file in files_of(self._source))
        return _digest([(str(file), state.st_size, state.st_mtime_ns) for file, state in states])

    def keep(self, rows: Iterator[Row], version: str) -> Sequence[Row]:
        """Stores `rows`, in memory or if they are many on disk. If this `version` is on disk already, it reads none."""
        # Named without the files' version, so that an edited file's index replaces its old one.
        source = version if is_dataset(self._source) else self._source
        name = _digest([_INDEX_VERSION, source, self._request.columns, self._request.options.given()])
        index = _Index(_cache_folder() / f"{name}.sqlite", version, self._request)
        if indexed := index.open():
            return indexed
        head = []
        size = 0
        for row in rows:
            head.append(row)
            size += sum(map(len, row)) + _ROW_OVERHEAD
            if size > MEMORY_LIMIT:
                return index.build(itertools.chain(head, rows), self._name)
        return head


class _Index:
    """A copy of the texts in SQLite, which finds any row by its number, whatever the source's format."""

    def __init__(self, path: Path, version: str, request: ColumnRequest):
        self._path = path
        self._version = version
        self._request = request

    def open(self) -> RowsOnDisk | None:
        """The indexed rows, or None if the index is absent, out of date or damaged."""
        if not os.path.isfile(self._path):  # noqa: PTH113
            return None
        import sqlite3

        try:
            database = sqlite3.connect(f"{self._path.as_uri()}?immutable=1", uri=True, check_same_thread=False)
            lock = threading.Lock()
            weakref.finalize(lock, database.close).atexit = False
            version, count, notes = database.execute("SELECT * FROM about").fetchone()
        except sqlite3.Error:
            return None
        if version != self._version:
            return None
        for note in json.loads(notes)[len(self._request.notes) :]:
            self._request.note(note)

        def fetch(positions: np.ndarray) -> list[Row]:
            with lock:  # TensorFlow calls from its own threads.
                query = "SELECT * FROM texts WHERE rowid = ?"
                return [database.execute(query, (position + 1,)).fetchone() for position in positions.tolist()]

        return RowsOnDisk(count, fetch)

    def build(self, rows: Iterable[Row], name: str) -> RowsOnDisk:
        import sqlite3

        import filelock

        try:
            self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with filelock.FileLock(self._path.with_suffix(".lock")):  # Every process of a distributed run gets here.
                if indexed := self.open():
                    return indexed
                log.info(f"{name} is large. Indexing it once, into {self._path}")
                with atomic_file(self._path) as temporary, contextlib.closing(sqlite3.connect(temporary)) as database:
                    self._write(database, rows)
                indexed = self.open()
        except (OSError, sqlite3.Error) as error:
            raise UserError(
                f"Can't write an index into {self._path.parent}: {first_line(error)}. "
                f"Set {CACHE_VARIABLE} to a folder with room for a copy of the text."
            ) from None
        assert indexed is not None
        return indexed

    def _write(self, database: sqlite3.Connection, rows: Iterable[Row]) -> None:
        columns = [f"text{number}" for number in range(len(self._request.columns))]
        database.execute("PRAGMA journal_mode = OFF")  # The rename is what makes it atomic.
        database.execute(f"CREATE TABLE texts ({', '.join(columns)})")
        database.execute("CREATE TABLE about (version, count, notes)")
        with progress_bar(iterable=rows, desc="Indexing", unit=" rows", unit_scale=True) as bar:
            count = database.executemany(f"INSERT INTO texts VALUES ({', '.join('?' * len(columns))})", bar).rowcount
        database.execute("INSERT INTO about VALUES (?, ?, ?)", (self._version, count, json.dumps(self._request.notes)))
        database.commit()


def _cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ipu_t5"
    return Path(os.environ.get(CACHE_VARIABLE) or usual).expanduser().absolute() / "tables"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]
