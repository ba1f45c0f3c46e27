"""`AttributeRows`: a seqio Task's rows divided by attribute, for `group_by_attribute`."""

from __future__ import annotations

import array
import collections
import tempfile
import threading
from typing import Mapping, Sequence

import numpy as np

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import progress_bar
from ipu_t5.core.seeds import shuffled_indices
from ipu_t5.core.tensorflow import building_dataset, iterating, no_autograph, seqio, tf
from ipu_t5.data.eval_set import empty_split_error
from ipu_t5.data.group_by_attribute import Attribute, check_attribute_count
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.attribute_feature import as_attribute, attribute_key, attribute_tensor, stage_before_tokenizing
from ipu_t5.data.seqio.data_sources import ATTRIBUTE_FEATURE
from ipu_t5.data.seqio.reading import known_size, reading_errors, repeats_forever
from ipu_t5.data.seqio.task_texts import ENDLESS_ROWS

_MIXED = 10  # Rows count as mixed, and not sorted, once their attribute has changed so many times for each.
_BLOCK_ROWS = 256  # Rows that cross between TensorFlow and Python at a time.


class AttributeRows:
    """One Task's rows on disk, divided by attribute, with 16 bytes of memory for each. Call `read` first.

    Filtering would read a thousand rows for each one of a rare attribute. Instead the Task is read once, as far as its
    tokenizer, into a temporary file, and each attribute becomes a Task that fetches just its own rows from there. The
    remaining preprocessors, such as noise, still run afresh in each epoch.

    If it `may_be_endless`, reading stops after `ENDLESS_ROWS`, unless the rows seem to be sorted by attribute and so
    to end. Then `is_whole` is False, and the counts are all that is of use.
    """

    def __init__(self, task: seqio.Task, split: str, lengths: Mapping[str, int], seed: int, may_be_endless: bool):
        self._task = task
        self._split = split
        self._may_be_endless = may_be_endless
        self.is_whole = True
        done, self._dataset, _ = stage_before_tokenizing(task, split, lengths, seed)
        self._remaining = task.preprocessors[done:]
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
        count = changes = 0
        last = None
        with reading_errors(name, self._split), iterating(blocks) as iterator, bar:
            for attributes, rows in iterator:
                for value, row in zip(attributes.numpy().tolist(), rows.numpy()):
                    attribute = as_attribute(value)
                    changes, last = changes + (attribute != last), attribute
                    self._spans[attribute].extend((self._file.tell(), self._file.write(row)))
                check_attribute_count(len(self._spans), name)
                bar.update(len(rows))
                count += len(rows)
                is_enough = self._may_be_endless and count >= ENDLESS_ROWS
                if is_enough and (changes > _MIXED * len(self._spans) or repeats_forever(blocks)):
                    self.is_whole = False
                    break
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
        if ATTRIBUTE_FEATURE not in spec:
            raise UserError(
                f"group_by_attribute needs a feature named {ATTRIBUTE_FEATURE!r}, and the examples of {name!r} have "
                f"only {sorted(spec)}. Have its source or a preprocessor add one, or leave out group_by_attribute."
            )
        if not attribute_key(spec):
            kind = spec[ATTRIBUTE_FEATURE].dtype.name
            raise UserError(f"The {ATTRIBUTE_FEATURE!r} of {name!r} is a {kind}. Make it a string or a whole number.")


def filtered_task(
    task: seqio.Task, split: str, lengths: Mapping[str, int], attribute: Attribute, known: Sequence[Attribute]
) -> seqio.Task:
    """A copy of an endless Task, which skips the other attributes' rows, and fails at one that isn't `known`."""
    message = (
        f"a row has an attribute that its first {ENDLESS_ROWS:,} rows lack. If the Task ends, give its source "
        "num_input_examples. The attribute is"
    )

    @no_autograph
    def has_it(row: Mapping[str, tf.Tensor]) -> tf.Tensor:
        value = attribute_tensor(row)
        is_known = tf.reduce_any(tf.equal(value, tf.constant(list(known), value.dtype)))
        with tf.control_dependencies([tf.debugging.Assert(is_known, [message, value])]):
            return tf.equal(value, tf.constant(attribute, value.dtype))

    def keep(dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.filter(has_it)

    done = stage_before_tokenizing(task, split, lengths, 0).done
    return internals.with_preprocessors(task, [keep, *task.preprocessors[done:]], after=done)


def _serialize_row(features: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    """A row's attribute and its bytes."""
    parts = [tf.io.serialize_tensor(part) for part in tf.nest.flatten(features, expand_composites=True)]
    return attribute_tensor(features), tf.io.serialize_tensor(tf.stack(parts))


def _parse_row(row: tf.Tensor, spec: Mapping[str, tf.TypeSpec]) -> dict[str, tf.Tensor]:
    parts = tf.io.parse_tensor(row, tf.string)
    forms = tf.nest.flatten(spec, expand_composites=True)
    tensors = [tf.ensure_shape(tf.io.parse_tensor(parts[i], form.dtype), form.shape) for i, form in enumerate(forms)]
    return tf.nest.pack_sequence_as(spec, tensors, expand_composites=True)
