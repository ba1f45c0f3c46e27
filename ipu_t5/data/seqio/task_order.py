"""The order in which training reads a Task.

seqio shuffles whole files, and then 1,000 examples at a time, which leaves rows that are sorted by label mostly sorted.
So a Task's rows go through a `WindowShuffle`, unless it is known to mix them or has chosen its order.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from ipu_t5.core.logging import log
from ipu_t5.core.tensorflow import quiet_seqio, seqio, tf
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.corpus_task import CorpusSource
from ipu_t5.data.seqio.public_task import PublicSource
from ipu_t5.data.seqio.reader import REPLAY_LIMIT
from ipu_t5.data.seqio.task_set import TEXT_FEATURES, Unseeded, is_cached, read_task, reading_errors
from ipu_t5.data.seqio.text_task import PairSource
from ipu_t5.data.seqio.window_shuffle import WindowShuffle, WindowSize, row_digests

# A window is read before its first row is trained on, so the slower the rows come, the smaller it is.
WINDOW = WindowSize(2_000_000, 1_000_000_000)
PYTHON_WINDOW = WindowSize(100_000, 250_000_000)  # Also for a source that is known to be endless.
TOKENIZED_WINDOW = WindowSize(100_000, 16_000_000)

_SAMPLE_ROWS = 1000
_MIN_ROWS = 100  # In a source whose own shuffle can be judged.


class TaskOrder:
    """Opens the passes over one Task, one at a time. Call `start` first."""

    def __init__(self, task: Any, split: str, lengths: Mapping[str, int]):
        self.task, self._split, self._lengths = task, split, dict(lengths)
        self.uses_windows = False
        self._shuffle: WindowShuffle | None = None
        self._seed: int | None = None  # Of the open pass.
        self._saved: tuple[int, int, Path] | None = None  # A pass's seed, its window's first block, and its files.
        self._has_told_of_limit = False

    def start(self, saved: Mapping[str, Any] | None, prefix: Path | None) -> None:
        """`saved` is what `save` returned for this very data. Without a `prefix`, its place is passed over."""
        with reading_errors(self.task.name, self._split):
            self.uses_windows = saved["uses_windows"] if saved else not self._is_mixed_already()
        if saved and prefix and saved["block"]:
            self._saved = saved["seed"], saved["block"], prefix

    def open(self, seed: int, epochs: int | None) -> Any:
        """The examples of one pass. The pass before can't be read after this."""
        if self.uses_windows:
            return read_task(self.shuffled_task(seed, epochs), self._split, self._lengths, shuffle=False, seed=seed)
        return self._as_seqio_reads(seed, epochs)

    def shuffled_task(self, seed: int, epochs: int | None) -> Any:
        """A Task whose source is `epochs` epochs of shuffled rows."""
        self.close()
        rows, steps, size = self._rows(seed, epochs or 1)
        if epochs is None:  # A window then holds whole epochs, as nearly as it can.
            count = max(1, len(row_digests(rows, size)[0]))
            size = size._replace(rows=min(size.rows, count * max(1, REPLAY_LIMIT // count)))
            rows, steps, _ = self._rows(seed, None)
        size = size._replace(fewest_rows=self.task.shuffle_buffer_size)  # It stands in for that buffer.
        place = self._saved[1:] if self._saved and self._saved[0] == seed else ()
        shuffle = self._shuffle = WindowShuffle(rows, size, seed, *place)
        self._seed = seed
        if epochs and not shuffle.is_last and not self._has_told_of_limit:
            self._has_told_of_limit = True
            log.info(
                f"{self.task.name!r} is too long to shuffle whole, so it is shuffled {size.rows:,} rows or "
                f"{size.bytes // 10**6:,} MB at a time. If it is sorted by label, use add_task, which has no limit."
            )
        source = seqio.FunctionDataSource(lambda split, shuffle_files, seed=None: shuffle.dataset(), [self._split])
        return seqio.Task(self.task.name, source, self.task.output_features, steps)

    def save(self, prefix: Path) -> dict[str, Any]:
        """Returns JSON values. It may write files whose names begin with `prefix`."""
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
            is_endless = self._source_rows(False, 0).cardinality() == tf.data.INFINITE_CARDINALITY
            return not is_endless and not self._repeats(shuffle=False)

    def _as_seqio_reads(self, seed: int, epochs: int | None) -> Any:
        # seqio refuses to shuffle a Task that has turned its buffer off.
        shuffle = self.task.shuffle_buffer_size is not None or _shuffles_internally(self.task.source)
        return read_task(self.task, self._split, self._lengths, shuffle=shuffle, seed=seed, num_epochs=epochs)

    def _is_mixed_already(self) -> bool:
        source, buffer = self.task.source, self.task.shuffle_buffer_size
        if buffer is None:
            return True
        if is_cached(self.task) or internals.overrides_reading(self.task):
            return self._fits(buffer)
        if isinstance(source, (PairSource, PublicSource, CorpusSource)) or _shuffles_internally(source):
            return True
        if isinstance(source, seqio.TfdsDataSource):  # TFDS shuffles rows as it writes them.
            return not getattr(source.tfds_dataset.info, "disable_shuffling", False) or self._fits(buffer)
        if isinstance(source, seqio.FileDataSource):
            return self._fits(buffer)
        return (self._fits(buffer) or self._source_shuffles_all()) and self._repeats(shuffle=True)

    def _fits(self, buffer: int) -> bool:
        """Whether the Task's own buffer holds a whole epoch."""
        examples = read_task(self.task, self._split, self._lengths, shuffle=False, seed=0).take(buffer + 1)
        nothing = examples.map(tf.autograph.experimental.do_not_convert(lambda _: ""))
        return len(row_digests(nothing, WindowSize(buffer + 1, WINDOW.bytes))[0]) <= buffer

    def _repeats(self, shuffle: bool) -> bool:
        first, second = (row_digests(self._source_rows(shuffle, 0).take(_SAMPLE_ROWS), WINDOW)[0] for _ in range(2))
        return np.array_equal(first, second)

    def _source_shuffles_all(self) -> bool:
        """Whether the first rows of its shuffle come evenly from all over the source."""
        if isinstance(internals.dataset_fn(self.task.source), Unseeded):
            return False
        unshuffled = self._source_rows(False, 0)
        sample, _ = row_digests(self._source_rows(True, 1).take(_SAMPLE_ROWS), WINDOW)
        if np.array_equal(sample, row_digests(unshuffled.take(_SAMPLE_ROWS), WINDOW)[0]):
            return False  # Spares reading all of a source that doesn't shuffle.
        rows, is_whole = row_digests(unshuffled, _window_for(unshuffled))
        return is_whole and len(rows) >= _MIN_ROWS and _is_spread_evenly(sample[: len(rows) // 2], rows)

    def _source_rows(self, shuffle: bool, seed: int) -> Any:
        with quiet_seqio():
            source = internals.cached_source(self.task, self._split) if is_cached(self.task) else self.task.source
            return source.get_dataset(split=self._split, shuffle=shuffle, seed=seed)

    def _rows(self, seed: int, epochs: int | None) -> tuple[Any, Sequence[Any], WindowSize]:
        """The rows to shuffle, the preprocessors left to run, and the window that suits.

        Rows are shuffled as early as can be, to spare tokenizing a window. But a preprocessor that skips a header or
        joins neighbouring lines must see them in order, and one that makes many rows of one must be shuffled after.
        """
        task = self.task
        if internals.overrides_reading(task):
            return self._as_seqio_reads(seed, epochs), (), TOKENIZED_WINDOW
        steps = task.preprocessors[internals.cache_step_index(task) + 1 :] if is_cached(task) else task.preprocessors
        steps = [step for step in steps if not isinstance(step, seqio.CacheDatasetPlaceholder)]
        source = self._source_rows(True, seed)
        # seqio repeats after the steps that come before a cache.
        repeat_at = 0 if is_cached(task) else internals.cache_step_index(task)
        rows, done, dataset = source, 0, source
        # The steps that are left count their seeds up from `seed`.
        with quiet_seqio(), seqio.map_seed_manager(seed // 2 + 1):
            for index, step in enumerate(steps):
                given = dataset.repeat(epochs) if index == repeat_at and epochs != 1 else dataset
                dataset = internals.apply_preprocessor(task, step, given, self._lengths)
                if not internals.is_elementwise(given, dataset):
                    rows, done = dataset, index + 1
        size = TOKENIZED_WINDOW if _has_tokens(rows) and not _has_tokens(source) else _window_for(rows)
        return rows.repeat(epochs) if done <= repeat_at and epochs != 1 else rows, steps[done:], size


def _shuffles_internally(source: Any) -> bool:
    return getattr(source, "performs_internal_shuffling", False)


def _is_spread_evenly(sample: np.ndarray, rows: np.ndarray) -> bool:
    """A Kolmogorov-Smirnov test of the sample's places among the rows, which a true shuffle fails once in 10,000."""
    order = np.argsort(rows)
    first, stop = (np.searchsorted(rows[order], sample, side) for side in ("left", "right"))
    if not len(sample) or (first == stop).any():
        return False
    places = np.sort(order[np.random.default_rng(0).integers(first, stop)]) / len(rows)  # Any one of equal rows.
    return bool(np.abs(places - (np.arange(len(places)) + 0.5) / len(places)).max() < 2.2 / math.sqrt(len(places)))


def _has_tokens(dataset: Any) -> bool:
    spec = dataset.element_spec
    texts = [spec[name] for name in TEXT_FEATURES if isinstance(spec, Mapping) and name in spec]
    return any(text.dtype.is_integer and text.shape.rank != 0 for text in texts)


def _window_for(dataset: tf.data.Dataset) -> WindowSize:
    is_slow = internals.runs_python(dataset)
    return PYTHON_WINDOW if is_slow or dataset.cardinality() == tf.data.INFINITE_CARDINALITY else WINDOW
