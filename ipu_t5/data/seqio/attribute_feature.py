"""Finding and reading the `attribute` feature of a seqio Task's rows."""

from __future__ import annotations

import collections
from typing import Any, Mapping, NamedTuple

import numpy as np

from ipu_t5.core.tensorflow import building_dataset, iterating, no_autograph, seqio, tf
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.data_sources import ATTRIBUTE_FEATURE
from ipu_t5.data.seqio.reading import (
    cardinality,
    has_ready_made_ids,
    has_tokens,
    known_size,
    preprocessing_stages,
    reading_errors,
    repeats_forever,
)
from ipu_t5.data.seqio.task_texts import ENDLESS_ROWS, whole_lengths

_BLOCK_ROWS = 1000
_PAD_ID, _EOS_ID = 0, 1  # As in every vocabulary of seqio's.
_SEVERAL_IDS = (
    "a row's attribute is several ids, such as a tokenized name's, and its text is gone. Keep the text, with "
    "copy_pretokenized=True before the cache, or give each attribute one whole number. The ids are"
)


class Stage(NamedTuple):
    """A Task's rows after so many of its preprocessors."""

    done: int
    rows: tf.data.Dataset
    may_be_endless: bool  # Whether they repeat for ever, or come from a generator of no stated size.


def attribute_key(features: Any) -> str | None:
    """The feature that holds the attribute, among tensors or their specs, if it is a string or a whole number.

    A name that has been tokenized is taken as it was before.
    """
    if not isinstance(features, Mapping) or ATTRIBUTE_FEATURE not in features:
        return None
    before = f"{ATTRIBUTE_FEATURE}_pretokenized"
    if getattr(features.get(before), "dtype", None) == tf.string:
        return before
    kind = getattr(features[ATTRIBUTE_FEATURE], "dtype", tf.variant)
    return ATTRIBUTE_FEATURE if kind.is_integer or kind.is_bool or kind == tf.string else None


def attribute_tensor(features: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """A row's attribute, as a scalar. The feature may be a list that holds it once, or for each token, and then EOS."""
    values = tf.reshape(features[attribute_key(features) or ATTRIBUTE_FEATURE], [-1])
    if values.dtype == tf.string:
        return values[0]
    values = tf.cast(values, tf.int64)
    is_one = tf.reduce_all(tf.equal(values, values[0]) | tf.equal(values, _PAD_ID) | tf.equal(values, _EOS_ID))
    with tf.control_dependencies([tf.debugging.Assert(is_one, [_SEVERAL_IDS, values])]):
        return tf.identity(values[0])


def row_attribute(row: Mapping[str, Any]) -> Attribute | None:
    """As `attribute_tensor`, for a row of arrays. None if it has no single string or whole number."""
    names = np.ravel(row.get(f"{ATTRIBUTE_FEATURE}_pretokenized", ())).tolist()
    values = names if names and isinstance(names[0], bytes) else np.ravel(row.get(ATTRIBUTE_FEATURE, ())).tolist()
    if not values or not isinstance(values[0], (bytes, int)):
        return None
    is_one = isinstance(values[0], bytes) or set(values) <= {values[0], _PAD_ID, _EOS_ID}
    return as_attribute(values[0]) if is_one else None


def as_attribute(value: Any) -> Attribute:
    return value.decode(errors="replace") if isinstance(value, bytes) else int(value)


def stage_before_tokenizing(task: seqio.Task, split: str, lengths: Mapping[str, int], seed: int) -> Stage:
    """The rows while they are still text, or else once they have an attribute, or else at the end."""
    stages = _stages(task, split, lengths, seed)
    for stage, following in zip(stages, stages[1:]):
        if attribute_key(stage.rows.element_spec) and has_tokens(following.rows):
            return stage
    return stages[-1]


def last_stage_with_attribute(task: seqio.Task, split: str) -> Stage | None:
    """The last rows to have both an attribute and tokenized targets. A noise function may drop the attribute."""
    stages = _stages(task, split, whole_lengths(task), 0)
    found = [stage for stage in stages if attribute_key(stage.rows.element_spec) and has_tokens(stage.rows)]
    return found[-1] if found and "targets" in found[-1].rows.element_spec else None


def steps_that_restore_names(task: seqio.Task, split: str) -> list[internals.Preprocessor]:
    """What must follow the preprocessors of a Task that tokenizes its attribute's name, and may drop the text."""
    feature = task.output_features.get(ATTRIBUTE_FEATURE)
    if not hasattr(feature, "vocabulary") or has_ready_made_ids(feature):
        return []
    specs = (stage.rows.element_spec for stage in _stages(task, split, whole_lengths(task), 0))
    was_text = any(spec[key].dtype == tf.string for spec in specs if (key := attribute_key(spec)))
    return [_decode_names] if was_text else []


def _decode_names(dataset: tf.data.Dataset, output_features: Mapping[str, seqio.Feature]) -> tf.data.Dataset:
    spec = dataset.element_spec
    if attribute_key(spec) != ATTRIBUTE_FEATURE or spec[ATTRIBUTE_FEATURE].dtype == tf.string:
        return dataset
    decode = output_features[ATTRIBUTE_FEATURE].vocabulary.decode_tf

    @no_autograph
    def with_name(row: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        name = tf.reshape(decode(tf.cast(row[ATTRIBUTE_FEATURE], tf.int32)), [])
        return {**row, f"{ATTRIBUTE_FEATURE}_pretokenized": name}

    return dataset.map(with_name)


def count_attributes(task: seqio.Task, split: str, limit: int | None) -> dict[Attribute, int]:
    """The rows of each attribute, among the first `limit`. Empty if they have none."""
    stage = stage_before_tokenizing(task, split, whole_lengths(task), 0)
    counts: collections.Counter[Attribute] = collections.Counter()
    if attribute_key(stage.rows.element_spec):
        with reading_errors(task.name, split):
            rows = stage.rows.take(limit or (ENDLESS_ROWS if stage.may_be_endless else -1))
            with iterating(rows.map(no_autograph(attribute_tensor)).batch(_BLOCK_ROWS)) as blocks:
                for block in blocks:
                    counts.update(map(as_attribute, block.numpy().tolist()))
    return counts


def _stages(task: seqio.Task, split: str, lengths: Mapping[str, int], seed: int) -> list[Stage]:
    with reading_errors(task.name, split), building_dataset(), seqio.map_seed_manager(seed):
        datasets = list(preprocessing_stages(task, split, lengths, seed))
        source = datasets[0][1]
        may_be_endless = cardinality(source) < 0 and internals.runs_python(source) and not known_size(task, split)
        stages = []
        for done, rows in datasets:
            may_be_endless = repeats_forever(rows) or (may_be_endless and cardinality(rows) < 0)
            stages.append(Stage(done, rows, may_be_endless))
    return stages
