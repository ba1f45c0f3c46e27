"""Shuffling a dataset a window at a time, through a temporary file.

A `Dataset.shuffle` of the same reach would hold the window in memory, and write it into every checkpoint.
"""

from __future__ import annotations

import array
import contextlib
import hashlib
import itertools
import marshal
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any, Iterator, NamedTuple

import numpy as np

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.seeds import derive_seed
from ipu_t5.core.tensorflow import iterating, tf
from ipu_t5.data.seqio.reader import read_iterator, repeatable, write_iterator

BLOCK_ROWS = 256  # Rows that cross between TensorFlow and Python at a time. A window is a whole number of blocks.
_plain = tf.autograph.experimental.do_not_convert  # These functions have no branch for AutoGraph to rewrite.


class WindowSize(NamedTuple):
    """A window ends with the block that reaches either limit, once it has `fewest_rows`."""

    rows: int
    bytes: int
    fewest_rows: int = 0

    def is_reached(self, rows: int, size: int) -> bool:
        return rows >= self.fewest_rows and (rows >= self.rows or size >= self.bytes)


class WindowShuffle:
    """A seeded permutation of each window of `dataset`, which depends on the rows in it and not on their order.

    One window is on disk at a time, with 16 bytes of memory for each row, and 24 while it is read.
    `start` is a window's first block, as `save` returned it, and `prefix` is where that wrote.
    """

    def __init__(self, dataset: Any, size: WindowSize, seed: int, start: int = 0, prefix: Path | None = None):
        self._spec, self._blocks, self._size, self._seed = dataset.element_spec, _blocks(dataset), size, seed
        self._columns = len(tf.nest.flatten(self._spec, expand_composites=True))
        self._lock = threading.Lock()  # TensorFlow calls from its own threads.
        self._folder = tempfile.TemporaryDirectory()  # For the source's iterator, as it was when the window began.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._open_iterators = contextlib.ExitStack()
        self._can_save_iterator = True
        try:
            self._seek(start, prefix)
            self._load()  # Now, so that an error isn't wrapped in TensorFlow's.
        except BaseException:
            self.close()
            raise

    def dataset(self) -> Any:
        """Maps block numbers to rows, so that its place can be saved and restored at once."""

        def block(index: Any) -> Any:
            return tf.ensure_shape(tf.numpy_function(self._block, [index], tf.string), [None, self._columns])

        blocks = tf.data.Dataset.range(2**62).map(_plain(block)).take_while(_plain(lambda rows: tf.size(rows) > 0))
        return blocks.unbatch().map(_plain(lambda row: _decoded(row, self._spec)))

    def save(self, prefix: Path) -> int:
        """Returns the window's first block. It may write files whose names begin with `prefix`."""
        with self._lock:
            for file in Path(self._folder.name).iterdir():
                shutil.copyfile(file, f"{prefix}{file.suffix}")
            return self._start

    def close(self) -> None:
        self._open_iterators.close()
        self._file.close()
        self._folder.cleanup()

    def _block(self, index: int) -> np.ndarray:
        with self._lock:
            if index < self._start:
                self._seek(0, None)
            while index >= self._stop and not self.is_last:
                self._load()
            rows = self._order[(index - self._start) * BLOCK_ROWS :][:BLOCK_ROWS]
            if not len(rows):
                return np.empty((0, self._columns), dtype=object)
            places = zip(self._offsets[rows].tolist(), self._offsets[rows + 1].tolist())
            return np.array([marshal.loads(self._read(start, stop)) for start, stop in places], dtype=object)

    def _read(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)

    def _seek(self, block: int, prefix: Path | None) -> None:
        self._open_iterators.close()
        self._iterator = self._open_iterators.enter_context(iterating(self._blocks))
        if block and not (prefix and read_iterator(self._iterator, prefix)):
            self._iterator = self._open_iterators.enter_context(iterating(self._blocks))
            for _ in zip(range(block), self._iterator):
                pass
        self._start = self._stop = block
        self.is_last = False

    def _load(self) -> None:
        """Reads the next window."""
        self._start = self._stop
        for file in Path(self._folder.name).iterdir():
            file.unlink()
        if self._start and self._can_save_iterator:
            self._can_save_iterator = write_iterator(self._iterator, Path(self._folder.name) / "source")
        offsets, digests, self.is_last = array.array("q", [0]), bytearray(), True
        with _disk_errors():
            self._file.seek(0)
            for rows in _records(self._iterator):
                offsets.extend(itertools.accumulate(map(len, rows), initial=offsets.pop()))
                digests += b"".join(map(_digest, rows))
                self._file.write(b"".join(rows))
                self._stop += 1
                if self._size.is_reached(len(offsets) - 1, offsets[-1]):
                    self.is_last = False
                    break
            self._file.flush()
        self._offsets = np.asarray(offsets)
        # Sorting first undoes any shuffle of the source's own, which may have had no seed.
        self._order = np.argsort(np.frombuffer(digests, np.uint64))
        np.random.default_rng(derive_seed(self._seed, "window", self._start)).shuffle(self._order)


def row_digests(dataset: Any, size: WindowSize) -> tuple[np.ndarray, bool]:
    """A hash of each row in the first window, and whether the dataset ended within that."""
    digests, used = bytearray(), 0
    with iterating(_blocks(dataset)) as iterator:
        for rows in _records(iterator):
            digests += b"".join(map(_digest, rows))
            used += sum(map(len, rows))
            if size.is_reached(len(digests) // 8, used):
                return np.frombuffer(digests, np.uint64), False
    return np.frombuffer(digests, np.uint64), True


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Can't write rows to {tempfile.gettempdir()} to shuffle them ({first_line(error)}). "
            "Free some space there, or set TMPDIR to another folder."
        ) from error


def _digest(row: bytes) -> bytes:
    return hashlib.blake2b(row, digest_size=8).digest()


def _records(blocks: Any) -> Iterator[list[bytes]]:
    """Version 2 of `marshal` has no back-references, so equal rows give equal bytes."""
    for columns in blocks:
        yield [marshal.dumps(row, 2) for row in zip(*(column.numpy().tolist() for column in columns))]


def _blocks(dataset: Any) -> Any:
    """Each block is a tuple of string columns, [rows]."""

    def columns(*parts: Any) -> tuple[Any, ...]:
        return tuple(tf.nest.flatten(parts, expand_composites=True))

    def encoded(*parts: Any) -> tuple[Any, ...]:
        return tuple(part if _is_text(part) else tf.io.serialize_tensor(part) for part in columns(*parts))

    if all(isinstance(spec, tf.TensorSpec) and _is_text(spec) for spec in tf.nest.flatten(dataset.element_spec)):
        blocks = dataset.batch(BLOCK_ROWS).map(_plain(columns))  # A function call for each row is most of the cost.
    else:
        blocks = dataset.map(_plain(encoded)).batch(BLOCK_ROWS)
    options = tf.data.Options()
    options.threading.private_threadpool_size = 0  # One for each core. The shared ones may all be waiting for these.
    options.experimental_optimization.inject_prefetch = False
    return repeatable(blocks.with_options(options))


def _is_text(part: Any) -> bool:
    return bool(part.dtype == tf.string and part.shape.rank == 0)


def _decoded(row: Any, spec: Any) -> Any:
    parts = [
        row[index] if _is_text(form) else tf.ensure_shape(tf.io.parse_tensor(row[index], form.dtype), form.shape)
        for index, form in enumerate(tf.nest.flatten(spec, expand_composites=True))
    ]
    return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)
