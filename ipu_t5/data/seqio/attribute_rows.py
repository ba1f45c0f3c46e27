"""Dividing a Task by attribute.

Filtering would read a thousand rows for each one of a rare attribute. Instead the Task is read once, as far as its
tokenizer, into a temporary file, and each attribute becomes a Task that fetches just its own rows from there. The
remaining preprocessors, such as noise, still run afresh in each epoch.
"""

from __future__ import annotations

import array
import collections
import tempfile
import threading
from typing import Any, Mapping

import numpy as np

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import progress_bar
from ipu_t5.core.tensorflow import iterating, quiet_seqio, seqio, tf
from ipu_t5.data.grouping import Attribute
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.task_set import empty_split_error, known_size, read_task, reading_errors
from ipu_t5.data.tables.splitting import shuffled

FEATURE = "attribute"
_BLOCK = 256  # Rows that cross between TensorFlow and Python at a time.
_plain = tf.autograph.experimental.do_not_convert  # These functions have no branch for AutoGraph to rewrite.


class AttributeRows:
    """One Task's rows on disk, with 16 bytes of memory for each. Call `read` first."""

    def __init__(self, task: Any, split: str, lengths: Mapping[str, int], seed: int):
        self._task, self._split = task, split
        with reading_errors(task.name, split):
            self._dataset, self._remaining = _until_tokenizing(task, split, lengths, seed)
        self._check(self._dataset.element_spec)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()  # TensorFlow calls from its own threads.
        self._places: dict[Attribute, Any] = collections.defaultdict(lambda: array.array("q"))  # Start, size, ...

    def read(self) -> dict[Attribute, int]:
        """Returns the number of rows that each attribute has."""
        name, blocks = self._task.name, self._dataset.map(_plain(_serialized)).batch(_BLOCK)
        bar = progress_bar(total=known_size(self._task, self._split), desc=f"Grouping {name}", leave=False, delay=2)
        with reading_errors(name, self._split), iterating(blocks) as iterator, bar:
            for attributes, rows in iterator:
                for value, row in zip(attributes.numpy().tolist(), rows.numpy()):
                    attribute = value.decode() if isinstance(value, bytes) else int(value)
                    self._places[attribute].extend((self._file.tell(), self._file.write(row)))
                bar.update(len(rows))
        if not self._places:
            raise empty_split_error(name, self._split)
        return {attribute: len(places) // 2 for attribute, places in self._places.items()}

    def task_of(self, attribute: Attribute) -> Any:
        places = np.asarray(self._places[attribute]).reshape(-1, 2)

        def rows(split: str, shuffle_files: bool, seed: int | None = None) -> Any:
            return self._rows(places, shuffle_files, seed or 0)

        source = seqio.FunctionDataSource(rows, [self._split], {self._split: len(places)})
        return internals.with_preprocessors(internals.with_source(self._task, source), self._remaining)

    def close(self) -> None:
        self._file.close()

    def _rows(self, places: np.ndarray, shuffle: bool, seed: int) -> Any:
        def read_block(start: int) -> np.ndarray:
            positions = np.arange(start, min(start + _BLOCK, len(places)))
            chosen = places[shuffled(positions, len(places), seed) if shuffle else positions]
            return np.array([self._row(*place) for place in chosen.tolist()], dtype=object)

        def block(start: Any) -> Any:
            return tf.ensure_shape(tf.numpy_function(read_block, [start], tf.string, stateful=False), [None])

        if len(places) <= _BLOCK:  # So few are repeated too often to go through Python each time.
            rows = tf.data.Dataset.from_tensor_slices(tf.constant(read_block(0), tf.string))
        else:
            rows = tf.data.Dataset.range(0, len(places), _BLOCK).map(_plain(block)).unbatch()
        return rows.map(_plain(lambda row: _parsed(row, self._dataset.element_spec)))

    def _row(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)

    def _check(self, spec: Any) -> None:
        name = self._task.name
        if not _has_attribute(spec):
            raise UserError(
                f"group_by_attribute needs a feature named {FEATURE!r}, and the examples of {name!r} have only "
                f"{sorted(spec)}. Have its source or a preprocessor add one, or leave out group_by_attribute."
            )
        kind = spec[FEATURE].dtype
        if not (kind.is_integer or kind.is_bool or kind == tf.string):
            raise UserError(f"The {FEATURE!r} of {name!r} is a {kind.name}. Make it a string or a whole number.")
        if self._dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise UserError(f"{name!r} repeats for ever, so its attributes can't be counted. Take out its repeat().")


def _until_tokenizing(task: Any, split: str, lengths: Mapping[str, int], seed: int) -> tuple[Any, tuple[Any, ...]]:
    """The rows while they are still text, or else once they have an attribute, and the preprocessors left to run."""
    if task.requires_caching or (task.supports_caching and task.cache_dir):
        return read_task(task, split, lengths, shuffle=False, seed=seed), ()
    with quiet_seqio(), seqio.map_seed_manager(seed):
        dataset = task.source.get_dataset(split=split, shuffle=False, seed=seed)
        for index, step in enumerate(task.preprocessors):
            following = internals.apply_preprocessor(task, step, dataset, lengths)
            if _has_attribute(dataset.element_spec) and _has_tokens(following.element_spec):
                return dataset, tuple(task.preprocessors[index:])
            dataset = following
    return dataset, ()


def _has_attribute(spec: Any) -> bool:
    return isinstance(spec, Mapping) and FEATURE in spec


def _has_tokens(spec: Any) -> bool:
    texts = [spec[name] for name in ("inputs", "targets") if isinstance(spec, Mapping) and name in spec]
    return any(text.dtype.is_integer and text.shape.rank != 0 for text in texts)


def _serialized(features: Mapping[str, Any]) -> tuple[Any, Any]:
    """An attribute may be a list that holds it once, or once for each token."""
    parts = [tf.io.serialize_tensor(part) for part in tf.nest.flatten(features, expand_composites=True)]
    return tf.reshape(features[FEATURE], [-1])[0], tf.io.serialize_tensor(tf.stack(parts))


def _parsed(row: Any, spec: Any) -> Any:
    parts, forms = tf.io.parse_tensor(row, tf.string), tf.nest.flatten(spec, expand_composites=True)
    tensors = [tf.ensure_shape(tf.io.parse_tensor(parts[i], form.dtype), form.shape) for i, form in enumerate(forms)]
    return tf.nest.pack_sequence_as(spec, tensors, expand_composites=True)
