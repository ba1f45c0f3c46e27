"""`AttributeRows`: a seqio Task's rows divided by attribute, for `group_by_attribute`."""

from __future__ import annotations

import array
import collections
import tempfile
import threading
from typing import Mapping

import numpy as np

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import progress_bar
from ipu_t5.core.seeds import shuffled_indices
from ipu_t5.core.tensorflow import building_dataset, iterating, no_autograph, seqio, tf
from ipu_t5.data.eval_set import empty_split_error
from ipu_t5.data.group_by_attribute import Attribute, check_attribute_count
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.data_sources import ATTRIBUTE_FEATURE
from ipu_t5.data.seqio.reading import has_tokens, is_cached, known_size, read_task, reading_errors, repeats_forever

_BLOCK_ROWS = 256  # Rows that cross between TensorFlow and Python at a time.


class AttributeRows:
    """One Task's rows on disk, divided by attribute, with 16 bytes of memory for each. Call `read` first.

    Filtering would read a thousand rows for each one of a rare attribute. Instead the Task is read once, as far as its
    tokenizer, into a temporary file, and each attribute becomes a Task that fetches just its own rows from there. The
    remaining preprocessors, such as noise, still run afresh in each epoch.
    """

    def __init__(self, task: seqio.Task, split: str, lengths: Mapping[str, int], seed: int):
        self._task = task
        self._split = split
        with reading_errors(task.name, split):
            self._dataset, self._remaining = _preprocess_until_tokenizing(task, split, lengths, seed)
        self._check(self._dataset.element_spec)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()  # TensorFlow calls from its own threads.
        # For each attribute, the start and the size of each of its rows in the file.
        self._spans: dict[Attribute, array.array[int]] = collections.defaultdict(lambda: array.array("q"))

    def read(self) -> dict[Attribute, int]:
        """Reads the Task into the file, and returns the number of rows that each attribute has."""
        name = self._task.name
        with building_dataset():
            blocks = self._dataset.map(no_autograph(_serialize_row)).batch(_BLOCK_ROWS)
        bar = progress_bar(total=known_size(self._task, self._split), desc=f"Grouping {name}", leave=False, delay=2)
        with reading_errors(name, self._split), iterating(blocks) as iterator, bar:
            for attributes, rows in iterator:
                for value, row in zip(attributes.numpy().tolist(), rows.numpy()):
                    attribute = value.decode() if isinstance(value, bytes) else int(value)
                    self._spans[attribute].extend((self._file.tell(), self._file.write(row)))
                check_attribute_count(len(self._spans), name)
                bar.update(len(rows))
        if not self._spans:
            raise empty_split_error(name, self._split)
        return {attribute: len(spans) // 2 for attribute, spans in self._spans.items()}

    def task_of(self, attribute: Attribute) -> seqio.Task:
        """A copy of the Task that has only this attribute's rows."""
        spans = np.asarray(self._spans[attribute]).reshape(-1, 2)

        def rows(split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
            return self._rows(spans, shuffle_files, seed or 0)

        source = seqio.FunctionDataSource(rows, [self._split], {self._split: len(spans)})
        return internals.with_preprocessors(internals.with_source(self._task, source), self._remaining)

    def close(self) -> None:
        self._file.close()

    def _rows(self, spans: np.ndarray, shuffle: bool, seed: int) -> tf.data.Dataset:
        def read_block(start: int) -> np.ndarray:
            positions = np.arange(start, min(start + _BLOCK_ROWS, len(spans)))
            chosen = spans[shuffled_indices(positions, len(spans), seed) if shuffle else positions]
            return np.array([self._row(*span) for span in chosen.tolist()], dtype=object)

        def block(start: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tf.numpy_function(read_block, [start], tf.string, stateful=False), [None])

        if len(spans) <= _BLOCK_ROWS:  # So few are repeated too often to go through Python each time.
            rows = tf.data.Dataset.from_tensor_slices(tf.constant(read_block(0), tf.string))
        else:
            rows = tf.data.Dataset.range(0, len(spans), _BLOCK_ROWS).map(no_autograph(block)).unbatch()
        return rows.map(no_autograph(lambda row: _parse_row(row, self._dataset.element_spec)))

    def _row(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)

    def _check(self, spec: Mapping[str, tf.TypeSpec]) -> None:
        name = self._task.name
        if not _has_attribute(spec):
            raise UserError(
                f"group_by_attribute needs a feature named {ATTRIBUTE_FEATURE!r}, and the examples of {name!r} have "
                f"only {sorted(spec)}. Have its source or a preprocessor add one, or leave out group_by_attribute."
            )
        kind = spec[ATTRIBUTE_FEATURE].dtype
        if not (kind.is_integer or kind.is_bool or kind == tf.string):
            raise UserError(
                f"The {ATTRIBUTE_FEATURE!r} of {name!r} is a {kind.name}. Make it a string or a whole number."
            )
        if repeats_forever(self._dataset):
            raise UserError(f"{name!r} repeats for ever, so its attributes can't be counted. Take out its repeat().")


def _preprocess_until_tokenizing(
    task: seqio.Task, split: str, lengths: Mapping[str, int], seed: int
) -> tuple[tf.data.Dataset, tuple[internals.Preprocessor, ...]]:
    """The rows while they are still text, or else once they have an attribute, and the preprocessors left to run."""
    if is_cached(task):
        return read_task(task, split, lengths, shuffle=False, seed=seed), ()
    with building_dataset(), seqio.map_seed_manager(seed):
        dataset = task.source.get_dataset(split=split, shuffle=False, seed=seed)
        for index, step in enumerate(task.preprocessors):
            following = internals.apply_preprocessor(task, step, dataset, lengths)
            if _has_attribute(dataset.element_spec) and has_tokens(following):
                return dataset, tuple(task.preprocessors[index:])
            dataset = following
    return dataset, ()


def _has_attribute(spec: object) -> bool:
    return isinstance(spec, Mapping) and ATTRIBUTE_FEATURE in spec


def _serialize_row(features: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    """A row's attribute and its bytes. The feature may be a list that holds it once, or for each token."""
    parts = [tf.io.serialize_tensor(part) for part in tf.nest.flatten(features, expand_composites=True)]
    return tf.reshape(features[ATTRIBUTE_FEATURE], [-1])[0], tf.io.serialize_tensor(tf.stack(parts))


def _parse_row(row: tf.Tensor, spec: Mapping[str, tf.TypeSpec]) -> dict[str, tf.Tensor]:
    parts = tf.io.parse_tensor(row, tf.string)
    forms = tf.nest.flatten(spec, expand_composites=True)
    tensors = [tf.ensure_shape(tf.io.parse_tensor(parts[i], form.dtype), form.shape) for i, form in enumerate(forms)]
    return tf.nest.pack_sequence_as(spec, tensors, expand_composites=True)
