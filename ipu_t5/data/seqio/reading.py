"""The functions that prepare a seqio Task for a model, read it, and save an iterator over it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
import shutil
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np

from ipu_t5.core.batch import Example
from ipu_t5.core.errors import UserError
from ipu_t5.core.tensorflow import building_dataset, quiet_seqio, seqio, tf
from ipu_t5.data.seqio import internals
from ipu_t5.data.texts import TEXT_FEATURES
from ipu_t5.data.vocabularies import ModelsOwnVocabulary, from_seqio, to_seqio, with_shared_tokenizer
from ipu_t5.tokenizers.normalization import comparable_text
from ipu_t5.tokenizers.vocabulary import Vocabulary

# About a second's worth. Starting a pass costs as much as reading a thousand examples, so small Tasks put several
# epochs in one; and up to this far into a pass, replaying is simpler than keeping TensorFlow's iterator.
REPLAY_LIMIT = 5000


def is_cached(task: seqio.Task) -> bool:
    """Whether the Task is read from seqio's offline cache."""
    with quiet_seqio():
        return bool(task.requires_caching or (task.supports_caching and task.cache_dir))


def read_task(task: seqio.Task, split: str, lengths: Mapping[str, int], **options: Any) -> tf.data.Dataset:
    """`task.get_dataset`, from the offline cache if the Task has one."""
    with building_dataset():
        # seqio's in-memory cache would repeat one file order forever, and bloat a saved iterator.
        dataset = task.get_dataset(dict(lengths), split, use_cached=is_cached(task), try_in_mem_cache=False, **options)
    # Its maps already read ahead, and seqio's final prefetch logs "SEVERE STARVATION" whenever a step is slow.
    dataset = internals.without_final_prefetch(dataset)
    no_prefetch = tf.data.Options()
    no_prefetch.experimental_optimization.inject_prefetch = False
    return dataset.with_options(no_prefetch)


@contextlib.contextmanager
def reading_errors(name: str, split: str) -> Iterator[None]:
    """Turns a failure of a Task's files or preprocessors into a `UserError` that names the Task."""
    try:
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
    """The number of rows in a split of a Task's source, if the source states it."""
    with contextlib.suppress(KeyError):
        return task.num_input_examples(split) or None
    return None


def repeats_forever(dataset: tf.data.Dataset) -> bool:
    """Whether TensorFlow knows that it never ends. Of a generator it knows nothing."""
    return bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)


def has_tokens(dataset: tf.data.Dataset) -> bool:
    """Whether its inputs or targets have been tokenized."""
    spec = dataset.element_spec
    texts = [spec[name] for name in TEXT_FEATURES if isinstance(spec, Mapping) and name in spec]
    return any(text.dtype.is_integer and text.shape.rank != 0 for text in texts)


def to_example(features: Mapping[str, Any], vocabulary: Vocabulary) -> Example:
    """An `Example` from seqio's features. A Task without inputs, such as a language model's, gets a lone EOS."""
    inputs, targets = features.get("inputs", ()), features["targets"]
    inputs = inputs if len(inputs) else vocabulary.sequence(())
    padding = vocabulary.pad_id
    if not len(targets):
        return Example(inputs, np.array([padding or 0]), np.zeros(1, np.float32))
    # Some vocabularies pad with an id that has another job too, and there it must count.
    is_padded = (
        padding not in (None, vocabulary.eos_id, vocabulary.unk_id, *vocabulary.start_ids) and padding in targets
    )
    return Example(inputs, targets, (targets != padding).astype(np.float32) if is_padded else None)


def prepare_task(original: seqio.Task, vocabulary: Vocabulary) -> seqio.Task:
    """A copy of the Task that tokenizes with `vocabulary`, and whose source accepts a seed."""
    features = dict(original.output_features)
    for name, feature in original.output_features.items():
        own = getattr(feature, "vocabulary", None)
        if isinstance(own, ModelsOwnVocabulary):
            features[name] = dataclasses.replace(feature, vocabulary=to_seqio(vocabulary))
        elif name in TEXT_FEATURES and not vocabulary.agrees_with(from_seqio(own)):
            raise UserError(
                f"The Task {original.name!r} tokenizes its {name} with another vocabulary (a {from_seqio(own)}) than "
                f"the model's (a {vocabulary}), so their ids mean different things. "
                "Give the Task the model's vocabulary, or start from a model that has the Task's."
            )
        elif name in TEXT_FEATURES:
            features[name] = dataclasses.replace(feature, vocabulary=with_shared_tokenizer(own))
    task = internals.with_features(original, features)
    if internals.postprocessor(task) is comparable_text:
        task = internals.with_postprocessor(task, functools.partial(comparable_text, vocabulary=vocabulary))
    return accepting_seed(task)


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
        tf.train.Checkpoint(iterator=iterator).read(str(prefix)).assert_consumed()
    except (tf.errors.OpError, IndexError, AssertionError):
        return False
    return True
