"""Shuffling: the order in which training reads a Task.

seqio shuffles whole files, and then 1,000 examples at a time, which leaves rows that are sorted by label mostly sorted.
So a Task's rows go through a `WindowShuffle`, unless it is known to mix them or has chosen its order.
"""

from __future__ import annotations

import array
import contextlib
import hashlib
import itertools
import marshal
import math
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import derive_seed
from ipu_t5.core.tensorflow import building_dataset, eagerly, iterating, no_autograph, seqio, tf
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.data_sources import RandomAccessSource
from ipu_t5.data.seqio.reading import (
    REPLAY_LIMIT,
    UnseededDatasetFn,
    has_tokens,
    is_cached,
    read_iterator,
    read_task,
    reading_errors,
    repeats_forever,
    with_checkpoint_options,
    write_iterator,
)


class WindowSize(NamedTuple):
    """The limits of a shuffle window. It ends with the block that reaches either, once it has `min_rows`."""

    rows: int
    bytes: int
    min_rows: int = 0

    def is_reached(self, rows: int, size: int) -> bool:
        return rows >= self.min_rows and (rows >= self.rows or size >= self.bytes)


# A window is read before its first row is trained on, so the slower the rows come, the smaller it is.
WINDOW = WindowSize(2_000_000, 1_000_000_000)
PYTHON_WINDOW = WindowSize(100_000, 250_000_000)  # Also for a source that is known to be endless.
TOKENIZED_WINDOW = WindowSize(100_000, 16_000_000)

_SAMPLE_ROWS = 1000
_MIN_ROWS = 100  # In a source whose own shuffle can be judged.

_BLOCK_ROWS = 256  # Rows that cross between TensorFlow and Python at a time. A window is a whole number of blocks.


class TaskShuffler:
    """Opens shuffled passes over one Task, one at a time. Call `start` first."""

    def __init__(self, task: seqio.Task, split: str, lengths: Mapping[str, int]):
        self.task = task
        self._split = split
        self._lengths = dict(lengths)
        self.uses_windows = False
        self._shuffle: WindowShuffle | None = None
        self._seed: int | None = None  # Of the open pass.
        self._saved: tuple[int, int, Path] | None = None  # A pass's seed, its window's first block, and its files.
        self._has_logged_limit = False

    def start(self, saved: Mapping[str, Any] | None, prefix: Path | None) -> None:
        """Chooses how to shuffle, or takes the choice from `saved`, which `save` returned for this very data.

        Without a `prefix`, the saved window is passed over.
        """
        with reading_errors(self.task.name, self._split):
            self.uses_windows = saved["uses_windows"] if saved else not self._is_shuffled_already()
        if saved and prefix and saved["block"]:
            self._saved = saved["seed"], saved["block"], prefix

    def open(self, seed: int, epochs: int | None) -> tf.data.Dataset:
        """The examples of one pass. The pass before can't be read after this."""
        if self.uses_windows:
            return read_task(self.shuffled_task(seed, epochs), self._split, self._lengths, shuffle=False, seed=seed)
        return self._read_in_seqio_order(seed, epochs)

    def shuffled_task(self, seed: int, epochs: int | None) -> seqio.Task:
        """A Task whose source is `epochs` epochs of shuffled rows."""
        self.close()
        rows, steps, size = self._rows_to_shuffle(seed, epochs or 1)
        if epochs is None:  # A window then holds whole epochs, as nearly as it can.
            count = max(1, len(_row_digests(rows, size)[0]))
            size = size._replace(rows=min(size.rows, count * max(1, REPLAY_LIMIT // count)))
            rows, steps, _ = self._rows_to_shuffle(seed, None)
        size = size._replace(min_rows=self.task.shuffle_buffer_size)  # It stands in for that buffer.
        place = self._saved[1:] if self._saved and self._saved[0] == seed else ()
        shuffle = self._shuffle = WindowShuffle(rows, size, seed, *place)
        self._seed = seed
        if epochs and not shuffle.is_last and not self._has_logged_limit:
            self._has_logged_limit = True
            log.info(
                f"{self.task.name!r} is too long to shuffle whole, so it is shuffled {size.rows:,} rows or "
                f"{size.bytes // 10**6:,} MB at a time. If it is sorted by label, use add_task, which has no limit."
            )
        source = seqio.FunctionDataSource(lambda split, shuffle_files, seed=None: shuffle.dataset(), [self._split])
        return seqio.Task(self.task.name, source, self.task.output_features, steps)

    def save(self, prefix: Path) -> dict[str, Any]:
        """Returns its state as JSON values. It may write files whose names begin with `prefix`."""
        block = self._shuffle.save(prefix) if self._shuffle else 0
        return {"uses_windows": self.uses_windows, "seed": self._seed, "block": block}

    def close(self) -> None:
        if self._shuffle:
            self._shuffle.close()
        self._shuffle = None

    def shuffles_without_seed(self) -> bool:
        """Whether its source is a finite function whose rows come in another order each time, even unshuffled."""
        if not isinstance(self.task.source, seqio.FunctionDataSource) or is_cached(self.task):
            return False
        with reading_errors(self.task.name, self._split):
            is_endless = repeats_forever(self._source_rows(shuffle=False, seed=0))
            return not is_endless and not self._is_repeatable(shuffle=False)

    def _read_in_seqio_order(self, seed: int, epochs: int | None) -> tf.data.Dataset:
        # seqio refuses to shuffle a Task that has turned its buffer off.
        shuffle = self.task.shuffle_buffer_size is not None or _shuffles_internally(self.task.source)
        return read_task(self.task, self._split, self._lengths, shuffle=shuffle, seed=seed, num_epochs=epochs)

    def _is_shuffled_already(self) -> bool:
        """Whether seqio's own order will do: it is thorough and seeded, or the Task has turned shuffling off."""
        source = self.task.source
        buffer = self.task.shuffle_buffer_size
        if buffer is None:
            return True
        if is_cached(self.task) or internals.overrides_reading(self.task):
            return self._fits_in_buffer(buffer)
        if isinstance(source, RandomAccessSource) or _shuffles_internally(source):
            return True
        if isinstance(source, seqio.TfdsDataSource):  # TFDS shuffles rows as it writes them.
            return not getattr(source.tfds_dataset.info, "disable_shuffling", False) or self._fits_in_buffer(buffer)
        if isinstance(source, seqio.FileDataSource):
            return self._fits_in_buffer(buffer)
        return (self._fits_in_buffer(buffer) or self._source_shuffles_all()) and self._is_repeatable(shuffle=True)

    def _fits_in_buffer(self, buffer: int) -> bool:
        """Whether the Task's own buffer holds a whole epoch."""
        examples = read_task(self.task, self._split, self._lengths, shuffle=False, seed=0).take(buffer + 1)
        nothing = examples.map(no_autograph(lambda _: ""))
        return len(_row_digests(nothing, WindowSize(buffer + 1, WINDOW.bytes))[0]) <= buffer

    def _is_repeatable(self, shuffle: bool) -> bool:
        """Whether two readings with one seed begin with the same rows."""
        first, second = (_row_digests(self._source_rows(shuffle, 0).take(_SAMPLE_ROWS), WINDOW)[0] for _ in range(2))
        return np.array_equal(first, second)

    def _source_shuffles_all(self) -> bool:
        """Whether the first rows of its shuffle come evenly from all over the source."""
        if isinstance(internals.dataset_fn(self.task.source), UnseededDatasetFn):
            return False
        unshuffled = self._source_rows(shuffle=False, seed=0)
        sample, _ = _row_digests(self._source_rows(shuffle=True, seed=1).take(_SAMPLE_ROWS), WINDOW)
        if np.array_equal(sample, _row_digests(unshuffled.take(_SAMPLE_ROWS), WINDOW)[0]):
            return False  # Spares reading all of a source that doesn't shuffle.
        rows, is_whole = _row_digests(unshuffled, _window_for(unshuffled))
        return is_whole and len(rows) >= _MIN_ROWS and _is_spread_evenly(sample[: len(rows) // 2], rows)

    def _source_rows(self, shuffle: bool, seed: int) -> tf.data.Dataset:
        with building_dataset():
            source = internals.cached_source(self.task, self._split) if is_cached(self.task) else self.task.source
            return source.get_dataset(split=self._split, shuffle=shuffle, seed=seed)

    def _rows_to_shuffle(
        self, seed: int, epochs: int | None
    ) -> tuple[tf.data.Dataset, Sequence[internals.Preprocessor], WindowSize]:
        """The rows to shuffle, the preprocessors left to run, and the window that suits.

        Rows are shuffled as early as can be, to spare tokenizing a window. But a preprocessor that skips a header or
        joins neighbouring lines must see them in order, and one that makes many rows of one must be shuffled after.
        """
        task = self.task
        if internals.overrides_reading(task):
            return self._read_in_seqio_order(seed, epochs), (), TOKENIZED_WINDOW
        steps = task.preprocessors[internals.cache_step_index(task) + 1 :] if is_cached(task) else task.preprocessors
        steps = [step for step in steps if not isinstance(step, seqio.CacheDatasetPlaceholder)]
        source = self._source_rows(shuffle=True, seed=seed)
        # seqio repeats after the steps that come before a cache.
        repeat_at = 0 if is_cached(task) else internals.cache_step_index(task)
        rows = dataset = source
        done = 0  # The steps that `rows` have been through.
        # The steps that are left count their seeds up from `seed`.
        with building_dataset(), seqio.map_seed_manager(seed // 2 + 1):
            for index, step in enumerate(steps):
                given = dataset.repeat(epochs) if index == repeat_at and epochs != 1 else dataset
                dataset = internals.apply_preprocessor(task, step, given, self._lengths)
                if not internals.is_elementwise(given, dataset):
                    rows = dataset
                    done = index + 1
        size = TOKENIZED_WINDOW if has_tokens(rows) and not has_tokens(source) else _window_for(rows)
        if done <= repeat_at and epochs != 1:
            rows = rows.repeat(epochs)
        return rows, steps[done:], size


def _shuffles_internally(source: seqio.DataSource) -> bool:
    return getattr(source, "performs_internal_shuffling", False)


def _is_spread_evenly(sample: np.ndarray, rows: np.ndarray) -> bool:
    """A Kolmogorov-Smirnov test of the sample's places among the rows, which a true shuffle fails once in 10,000."""
    order = np.argsort(rows)
    first, stop = (np.searchsorted(rows[order], sample, side) for side in ("left", "right"))
    if not len(sample) or (first == stop).any():
        return False
    places = np.sort(order[np.random.default_rng(0).integers(first, stop)]) / len(rows)  # Any one of equal rows.
    return bool(np.abs(places - (np.arange(len(places)) + 0.5) / len(places)).max() < 2.2 / math.sqrt(len(places)))


def _window_for(dataset: tf.data.Dataset) -> WindowSize:
    return PYTHON_WINDOW if internals.runs_python(dataset) or repeats_forever(dataset) else WINDOW


class WindowShuffle:
    """A seeded permutation of each window of `dataset`, which depends on the rows in it and not on their order.

    One window is in a temporary file at a time, with 16 bytes of memory for each row, and 24 while it is read. A
    `Dataset.shuffle` of the same reach would hold the window in memory, and write it into every checkpoint.

    `start` is a window's first block, as `save` returned it, and `prefix` is where that wrote.
    """

    def __init__(
        self, dataset: tf.data.Dataset, size: WindowSize, seed: int, start: int = 0, prefix: Path | None = None
    ):
        self._spec = dataset.element_spec
        self._blocks = _blocks(dataset)
        self._size = size
        self._seed = seed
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

    def dataset(self) -> tf.data.Dataset:
        """The shuffled rows. It maps block numbers to rows, so that its place can be saved and restored at once."""

        def block(index: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tf.numpy_function(self._block, [index], tf.string), [None, self._columns])

        blocks = (
            tf.data.Dataset.range(2**62)
            .map(no_autograph(block))
            .take_while(no_autograph(lambda rows: tf.size(rows) > 0))
        )
        return blocks.unbatch().map(no_autograph(lambda row: _decode_row(row, self._spec)))

    def save(self, prefix: Path) -> int:
        """Returns the window's first block. It may write files whose names begin with `prefix`."""
        with self._lock:
            for file in Path(self._folder.name).iterdir():
                prefix.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, f"{prefix}{file.suffix}")
            return self._start

    def close(self) -> None:
        self._open_iterators.close()
        self._file.close()
        self._folder.cleanup()

    def _block(self, index: int) -> np.ndarray:
        with self._lock, eagerly():  # This is one of TensorFlow's threads.
            if index < self._start:
                self._seek(0, None)
            while index >= self._stop and not self.is_last:
                self._load()
            rows = self._order[(index - self._start) * _BLOCK_ROWS :][:_BLOCK_ROWS]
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
        offsets = array.array("q", [0])
        digests = bytearray()
        self.is_last = True
        with _disk_errors():
            self._file.seek(0)
            for rows in _marshal_rows(self._iterator):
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


def _row_digests(dataset: tf.data.Dataset, size: WindowSize) -> tuple[np.ndarray, bool]:
    """A hash of each row in the first window, and whether the dataset ended within that."""
    digests = bytearray()
    used = 0
    with iterating(_blocks(dataset)) as iterator:
        for rows in _marshal_rows(iterator):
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


def _marshal_rows(blocks: tf.data.Iterator) -> Iterator[list[bytes]]:
    """Each block's rows as bytes. Version 2 of `marshal` has no back-references, so equal rows give equal bytes."""
    for columns in blocks:
        yield [marshal.dumps(row, 2) for row in zip(*(column.numpy().tolist() for column in columns))]


def _blocks(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The dataset in blocks, each a tuple of string columns, [rows]."""

    def columns(*parts: Any) -> tuple[tf.Tensor, ...]:
        return tuple(tf.nest.flatten(parts, expand_composites=True))

    def encoded(*parts: Any) -> tuple[tf.Tensor, ...]:
        return tuple(part if _is_text(part) else tf.io.serialize_tensor(part) for part in columns(*parts))

    if all(isinstance(spec, tf.TensorSpec) and _is_text(spec) for spec in tf.nest.flatten(dataset.element_spec)):
        blocks = dataset.batch(_BLOCK_ROWS).map(
            no_autograph(columns)
        )  # A function call for each row is most of the cost.
    else:
        blocks = dataset.map(no_autograph(encoded)).batch(_BLOCK_ROWS)
    options = tf.data.Options()
    options.threading.private_threadpool_size = 0  # One for each core. The shared ones may all be waiting for these.
    options.experimental_optimization.inject_prefetch = False
    return with_checkpoint_options(blocks.with_options(options))


def _is_text(part: tf.Tensor | tf.TensorSpec) -> bool:
    return bool(part.dtype == tf.string and part.shape.rank == 0)


def _decode_row(row: tf.Tensor, spec: Any) -> Any:
    parts = [
        row[index] if _is_text(form) else tf.ensure_shape(tf.io.parse_tensor(row[index], form.dtype), form.shape)
        for index, form in enumerate(tf.nest.flatten(spec, expand_composites=True))
    ]
    return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)
