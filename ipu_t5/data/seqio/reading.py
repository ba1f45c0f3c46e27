"""The functions that prepare a seqio Task for a model, read it, and save an iterator over it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
import shutil
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from ipu_t5.core.batch import Example
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.tensorflow import building_dataset, eagerly, no_autograph, quiet_seqio, seqio, tf
from ipu_t5.data.seqio import internals
from ipu_t5.data.texts import TEXT_FEATURES
from ipu_t5.data.vocabularies import ModelsOwnVocabulary, from_seqio, to_seqio, with_meaning, with_shared_tokenizer
from ipu_t5.tokenizers.normalization import comparable_text
from ipu_t5.tokenizers.vocabulary import Vocabulary

# About a second's worth. Starting a pass costs as much as reading a thousand examples, so small Tasks put several
# epochs in one; and up to this far into a pass, replaying is simpler than keeping TensorFlow's iterator.
REPLAY_LIMIT = 5000


def is_cached(task: seqio.Task) -> bool:
    """Whether the Task is read from seqio's offline cache. One that requires a cache and has none is refused."""
    with quiet_seqio():
        if task.requires_caching and not task.cache_dir:
            raise missing_cache_error(f"The Task {task.name!r} requires an offline cache")
        return bool(task.supports_caching and task.cache_dir)


def missing_cache_error(need: str) -> NotFoundError:
    folders = seqio.utils.get_global_cache_dirs()
    where = f"there is none in {', '.join(map(str, folders))}" if folders else "no folder of caches has been named"
    return NotFoundError(
        f"{need}, and {where}. Make it with seqio_cache_tasks, and name its folder with seqio.add_global_cache_dirs."
    )


def preprocessing_stages(
    task: seqio.Task, split: str, lengths: Mapping[str, int], seed: int
) -> Iterator[tuple[int, tf.data.Dataset]]:
    """The rows of its source or its cache, and then after each preprocessor, with the number of those that have run.

    Use it within `building_dataset` and `seqio.map_seed_manager`.
    """
    done = internals.cache_step_index(task) + 1 if is_cached(task) else 0
    source = internals.cached_source(task, split) if done else task.source
    dataset = source.get_dataset(split=split, shuffle=False, seed=seed)
    yield done, dataset
    for count, step in enumerate(task.preprocessors[done:], done + 1):
        dataset = internals.apply_preprocessor(task, step, dataset, lengths)
        yield count, dataset


def read_task(task: seqio.Task, split: str, lengths: Mapping[str, int] | None, **options: Any) -> tf.data.Dataset:
    """`task.get_dataset`, from the offline cache if the Task has one."""
    with building_dataset():
        # seqio's in-memory cache would repeat one file order forever, and bloat a saved iterator.
        given = lengths and dict(lengths)
        dataset = task.get_dataset(given, split, use_cached=is_cached(task), try_in_mem_cache=False, **options)
    # Its maps already read ahead, and seqio's final prefetch logs "SEVERE STARVATION" whenever a step is slow.
    dataset = internals.without_final_prefetch(dataset)
    no_prefetch = tf.data.Options()
    no_prefetch.experimental_optimization.inject_prefetch = False
    return dataset.with_options(no_prefetch)


@contextlib.contextmanager
def reading_errors(name: str, split: str) -> Iterator[None]:
    """The context for reading a Task. A failure of its files or preprocessors becomes a `UserError` that names it."""
    try:
        with eagerly():
            yield
    except UserError:
        raise
    except (ValueError, tf.errors.OpError) as error:
        # TensorFlow wraps the cause in the names of its graph's nodes.
        nodes = r"\{\{.*?\}\}|\[\[.*?\]\]|\[Op:.*|Error in user-defined.*?(?:: |$)|Iterator::\S+: "
        cause = re.sub(nodes, "", str(error)).strip()
        raise UserError(
            f"Can't read the {split!r} split of {name!r}. Check its files and preprocessors: {cause}"
        ) from error


def is_benchmark(task: seqio.Task) -> bool:
    """Whether it is a built-in benchmark, whose figures depend on the published vocabulary and lengths."""
    return getattr(task.source, "is_benchmark", False)


def only_tokenizes(task: seqio.Task) -> bool:
    """Whether its preprocessors leave its source's texts as they are."""
    return list(task.preprocessors) == [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim]


def known_size(task: seqio.Task, split: str) -> int | None:
    """The number of rows in a split of a Task's cache, or of its source if that states it."""
    if is_cached(task):
        with reading_errors(task.name, split), quiet_seqio():
            return int(task.get_cached_stats(split)["examples"]) or None
    with contextlib.suppress(KeyError):
        return task.num_input_examples(split) or None
    return None


def repeats_forever(dataset: tf.data.Dataset) -> bool:
    """Whether TensorFlow knows that it never ends. Of a generator it knows nothing."""
    return cardinality(dataset) == tf.data.INFINITE_CARDINALITY


def cardinality(dataset: tf.data.Dataset) -> int:
    """Its number of rows, or one of TensorFlow's negative codes for endless and unknown."""
    with eagerly():
        return int(dataset.cardinality())


def has_tokens(dataset: tf.data.Dataset) -> bool:
    """Whether its inputs or targets have been tokenized."""
    spec = dataset.element_spec
    texts = [spec[name] for name in TEXT_FEATURES if isinstance(spec, Mapping) and name in spec]
    return any(text.dtype.is_integer and text.shape.rank != 0 for text in texts)


def has_ready_made_ids(feature: seqio.Feature) -> bool:
    return isinstance(feature.vocabulary, seqio.PassThroughVocabulary)


def to_example(features: Mapping[str, Any], vocabulary: Vocabulary) -> Example:
    """An `Example` from seqio's features. A Task without inputs, such as a language model's, gets a lone EOS.

    As in seqio's models, the encoder doesn't see padding, and the loss doesn't count it.
    """
    inputs, targets = (np.asarray(features.get(name, ()), np.int64) for name in TEXT_FEATURES)
    padding = vocabulary.pad_id
    # Some vocabularies pad with an id that has another job too, and there it must count.
    only_pads = padding not in (None, vocabulary.eos_id, vocabulary.unk_id, *vocabulary.start_ids)
    inputs = inputs[inputs != padding] if only_pads else inputs
    inputs = inputs if len(inputs) else vocabulary.sequence(())
    if not len(targets):
        return Example(inputs, np.array([padding or 0]), np.zeros(1, np.float32))
    is_padded = only_pads and padding in targets
    return Example(inputs, targets, (targets != padding).astype(np.float32) if is_padded else None)


def check_features(task: seqio.Task) -> None:
    """Refuses a Task whose inputs or targets aren't one sequence of ids, which is all that a T5 reads or writes."""
    if "targets" not in task.output_features:
        raise UserError(f"The Task {task.name!r} has no 'targets'. Add that to its output_features.")
    for name, feature in task.output_features.items():
        if name in TEXT_FEATURES and not (feature.rank == 1 and tf.as_dtype(feature.dtype).is_integer):
            raise UserError(
                f"The {name} of the Task {task.name!r} have rank {feature.rank} and the type "
                f"{tf.as_dtype(feature.dtype).name}, and a T5 takes one sequence of ids. "
                "Flatten or tokenize them, and give their Feature rank=1 and a whole-number dtype."
            )


def prepare_task(original: seqio.Task, vocabulary: Vocabulary) -> seqio.Task:
    """A copy of the Task that tokenizes with `vocabulary`, and whose source accepts a seed."""
    features = dict(original.output_features)
    for name, feature in original.output_features.items():
        if isinstance(getattr(feature, "vocabulary", None), ModelsOwnVocabulary):
            features[name] = dataclasses.replace(feature, vocabulary=to_seqio(vocabulary))
        elif name in TEXT_FEATURES:
            features[name] = dataclasses.replace(feature, vocabulary=_own_for_model(original, name, vocabulary))
    task = internals.with_features(original, features)
    if ready_made := [name for name in TEXT_FEATURES if name in features and has_ready_made_ids(features[name])]:
        check = functools.partial(_checking_ids, names=ready_made, size=vocabulary.size)
        task = internals.with_preprocessors(task, [check], after=len(task.preprocessors))
    if internals.postprocessor(task) is comparable_text:
        task = internals.with_postprocessor(task, functools.partial(comparable_text, vocabulary=vocabulary))
    return accepting_seed(task)


def _checking_ids(dataset: tf.data.Dataset, names: Sequence[str], size: int) -> tf.data.Dataset:
    """Fails at a row with an id that the model has no embedding for, which no tokenizer has ruled out."""

    @no_autograph
    def check(row: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        ids = tf.concat(
            [
                tf.zeros([0], tf.int64),
                *(tf.reshape(tf.cast(row[name], tf.int64), [-1]) for name in names if name in row),
            ],
            0,
        )
        wrong = tf.boolean_mask(ids, tf.logical_or(ids < 0, ids >= size))
        message = f"the model's vocabulary has {size:,} ids, and a row has these beyond it:"
        with tf.control_dependencies([tf.debugging.Assert(tf.equal(tf.size(wrong), 0), [message, wrong])]):
            return {name: tf.identity(value) if name in names else value for name, value in row.items()}

    return dataset.map(check)


def _own_for_model(task: seqio.Task, name: str, vocabulary: Vocabulary) -> seqio.Vocabulary:
    """A feature's own vocabulary, provided that its ids can be the model's."""
    own = task.output_features[name].vocabulary
    if has_ready_made_ids(task.output_features[name]):
        if own.eos_id not in (None, vocabulary.eos_id):
            raise UserError(
                f"The Task {task.name!r} ends its {name} with the id {own.eos_id}, and the model's EOS is "
                f"{vocabulary.eos_id}. Give its PassThroughVocabulary that eos_id."
            )
        return with_meaning(own, vocabulary)
    if vocabulary.agrees_with(from_seqio(own)):
        return with_shared_tokenizer(own)
    sides = [task.output_features[side] for side in TEXT_FEATURES if side in task.output_features]
    if any(not has_ready_made_ids(side) and vocabulary.agrees_with(from_seqio(side.vocabulary)) for side in sides):
        remedy = "A T5 has one embedding table for its inputs and its targets, so give both features one vocabulary."
    else:
        remedy = "Give the Task the model's vocabulary, or start from a model that has the Task's."
    raise UserError(
        f"The Task {task.name!r} tokenizes its {name} with another vocabulary (a {from_seqio(own)}) than "
        f"the model's (a {vocabulary}), so their ids mean different things. {remedy}"
    )


def accepting_seed(task: seqio.Task) -> seqio.Task:
    """The Task, or if its source's function takes no seed, a copy whose does."""
    dataset_fn = internals.dataset_fn(task.source)
    if dataset_fn is not None and "seed" not in inspect.signature(dataset_fn).parameters:
        task = internals.with_source(task, internals.with_dataset_fn(task.source, UnseededDatasetFn(dataset_fn)))
    return task


@dataclasses.dataclass(frozen=True)
class UnseededDatasetFn:
    """Wraps a `dataset_fn` that takes no seed. It can't shuffle repeatably, so that is left to `TaskShuffler`."""

    dataset_fn: internals.DatasetFn

    def __call__(self, split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
        return self.dataset_fn(split=split, shuffle_files=False)


def with_checkpoint_options(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The dataset, with the options that let its iterator be saved, and go on in the same order."""
    options = tf.data.Options()
    options.deterministic = True
    # The SentencePiece op counts as stateful, though it only holds the vocabulary.
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    return dataset.with_options(options)


def write_iterator(iterator: tf.data.Iterator, prefix: Path) -> bool:
    """Saves an iterator's state. Returns False, and leaves no file, if TensorFlow can't."""
    try:
        with eagerly():
            tf.train.Checkpoint(iterator=iterator).write(str(prefix))
    except tf.errors.OpError:
        for partial in prefix.parent.glob(f"{prefix.name}[._]*"):
            if partial.is_dir():
                shutil.rmtree(partial)
            else:
                partial.unlink()
        return False
    return True


def read_iterator(iterator: tf.data.Iterator, prefix: Path) -> bool:
    """Restores an iterator's state. Returns False, with the iterator spoilt, if the files are missing or don't fit."""
    try:
        with eagerly():
            tf.train.Checkpoint(iterator=iterator).read(str(prefix)).assert_consumed()
    except (tf.errors.OpError, IndexError, AssertionError):
        return False
    return True
