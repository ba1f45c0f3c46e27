"""`TaskSet`: one split of a Task or Mixture, made ready for a model, and the functions that read a seqio Task."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import re
from typing import Any, Iterator, Mapping, Sequence, Union

import numpy as np

from ipu_t5.core.batch import EOS_ID, PAD_ID, Example
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.logging import log
from ipu_t5.core.tensorflow import quiet_seqio, seqio, tf
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.data_sources import CheckedSource, UserSource, with_pairs
from ipu_t5.data.vocabularies import ModelsOwnVocabulary, from_seqio, to_seqio
from ipu_t5.tokenizers.normalization import comparable_text
from ipu_t5.tokenizers.vocabulary import Vocabulary

TEXT_FEATURES = ("inputs", "targets")
ATTRIBUTE_FEATURE = "attribute"
UNCUT = dict.fromkeys(TEXT_FEATURES, 2**31 - 1)  # Lengths that no text reaches.
TaskOrName = Union[str, seqio.Task, seqio.Mixture]


def registered_names() -> list[str]:
    """The names of all registered Tasks and Mixtures."""
    return sorted({*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()})


def find_provider(mixture_or_task: TaskOrName) -> seqio.Task | seqio.Mixture:
    """The seqio Task or Mixture of a registered name. One that is given itself is returned as it is."""
    if isinstance(mixture_or_task, (seqio.Task, seqio.Mixture)):
        return mixture_or_task
    names = registered_names()
    if not isinstance(mixture_or_task, str) or mixture_or_task not in names:
        hint = did_you_mean(str(mixture_or_task), names) or " `ipu-t5 tasks` lists the built-in ones."
        raise UserError(
            f"No Task or Mixture is named {mixture_or_task!r:.80}.{hint} "
            "Register your own first, with ipu_t5.add_task or by importing its module."
        )
    return seqio.get_mixture_or_task(mixture_or_task)


class TaskSet:
    """One split of a Task or Mixture: the member Tasks that have it, and their rates.

    Attributes:
        provider: The seqio Task or Mixture.
        was_named: Whether it was given by its registered name.
    """

    is_shuffled = False  # Whether every Task is known to shuffle all its rows by the seed.

    def __init__(self, mixture_or_task: TaskOrName, split: str, quiet: bool = False):
        self.provider = find_provider(mixture_or_task)
        self.split = split
        self.name: str = self.provider.name
        self.was_named = isinstance(mixture_or_task, str)
        members = seqio.get_subtasks(self.provider)
        current = {task: task if task is self.provider else current_task(task) for task in members}
        self._members = {task: now for task, now in current.items() if _has_split(now, split)}
        if not self._members:
            splits = sorted({name for task in current.values() for name in task.splits})
            raise UserError(f"{self.name!r} has no split {split!r}. Use one of {splits}.{did_you_mean(split, splits)}")
        for task in members:
            only_evaluated = split == "train" and task not in self._members and not self.provider.get_rate(task)
            if task not in self._members and not quiet and not only_evaluated:
                log.warning(f"Leaving out {task.name!r}, which has no split {split!r}.")
            if "targets" not in task.output_features:
                raise UserError(f"The Task {task.name!r} has no 'targets'. Add that to its output_features.")

    @property
    def members(self) -> list[seqio.Task]:
        """The Tasks as they were registered."""
        return list(self._members.values())

    def check_files(self) -> None:
        """Reads all of a user's own splits, so that a broken validation file shows before training."""
        for task in self.members:
            if _is_user_task(task):
                task.source.check()

    def fingerprints(self) -> dict[str, str]:
        """For each Task that training draws from, a value that changes with its data."""
        fingerprints = {}
        for task, rate in zip(self.members, self.rates):
            if rate:
                with reading_errors(task.name, self.split):
                    fingerprints[task.name] = _fingerprint(task, self.split)
        return fingerprints

    def own_vocabulary(self) -> Vocabulary | None:
        """The vocabulary that the Tasks were written for, unless they take the model's."""
        vocabularies = (task.output_features["targets"].vocabulary for task in self._members.values())
        return next((from_seqio(own) for own in vocabularies if not isinstance(own, ModelsOwnVocabulary)), None)

    def tasks(self, vocabulary: Vocabulary) -> list[seqio.Task]:
        """Copies of the Tasks that tokenize with `vocabulary`, and that accept a seed."""
        return [_prepare_task(task, vocabulary) for task in self._members.values()]

    def drawn_tasks(self, vocabulary: Vocabulary) -> list[tuple[seqio.Task, float]]:
        """The Tasks that training draws from, each with its share of the examples."""
        return [(task, rate) for task, rate in zip(self.tasks(vocabulary), self.rates) if rate]

    @functools.cached_property
    def rates(self) -> list[float]:
        """Each member's share of the examples. They sum to 1."""
        if isinstance(self.provider, seqio.Task):
            return [1.0]
        with quiet_seqio():
            rates = [self.provider.get_rate(task) for task in self._members]
        if min(rates) < 0 or not 0 < sum(rates) < np.inf:
            raise UserError(f"The Mixture {self.name!r} has the rates {rates}. Make one positive, and none negative.")
        return [rate / sum(rates) for rate in rates]

    def custom_sample_fn(self) -> internals.SampleFn | None:
        """The Mixture's way of drawing from its Tasks, if it isn't seqio's usual one."""
        return internals.custom_sample_fn(self.provider)


def is_cached(task: seqio.Task) -> bool:
    """Whether the Task is read from seqio's offline cache."""
    with quiet_seqio():
        return bool(task.requires_caching or (task.supports_caching and task.cache_dir))


def read_task(task: seqio.Task, split: str, lengths: Mapping[str, int], **options: Any) -> tf.data.Dataset:
    """`task.get_dataset`, from the offline cache if the Task has one."""
    if isinstance(task.source, UserSource):
        pairs = truncated_pairs(task, split, lengths)
        task = with_pairs(task, lambda _: pairs)
    with quiet_seqio():
        # seqio's in-memory cache would repeat one file order forever, and bloat a saved iterator.
        dataset = task.get_dataset(dict(lengths), split, use_cached=is_cached(task), try_in_mem_cache=False, **options)
    # Its maps already read ahead, and seqio's final prefetch logs "SEVERE STARVATION" whenever a step is slow.
    dataset = internals.without_final_prefetch(dataset)
    no_prefetch = tf.data.Options()
    no_prefetch.experimental_optimization.inject_prefetch = False
    return dataset.with_options(no_prefetch)


def truncated_pairs(task: seqio.Task, split: str, lengths: Mapping[str, int]) -> Sequence[Sequence[str]]:
    """The `pairs` of a Task's source, in which a templated input that is too long has been shortened by its fields."""
    if not isinstance(task.source, UserSource) or lengths["inputs"] == UNCUT["inputs"]:
        return task.source.pairs(split)
    vocabulary = from_seqio(task.output_features["inputs"].vocabulary)
    return task.source.user_splits.shortened_pairs(split, vocabulary, lengths["inputs"])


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


def _fingerprint(task: seqio.Task, split: str) -> str:
    """A hash of as much of a Task's data as can be had without reading much."""
    source = task.source
    facts: list[Any] = [known_size(task, split)]
    if hasattr(source, "pairs"):
        pairs = source.pairs(split)
        stride = 1 if isinstance(pairs, list) else max(1, len(pairs) // 200)  # Those on disk are sampled.
        facts += [tuple(pairs[index]) for index in range(0, len(pairs), stride)]
    elif hasattr(source, "passages"):
        facts += source.passages(split)
    elif isinstance(source, seqio.FileDataSource):
        facts += [(file, tf.io.gfile.stat(file).length) for file in map(str, source.list_shards(split))]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def to_example(features: Mapping[str, Any]) -> Example:
    """An `Example` from seqio's features. A Task without inputs, such as a language model's, gets a lone EOS."""
    inputs, targets = features.get("inputs", ()), features["targets"]
    if not len(targets):
        targets = np.array([PAD_ID])
    weights = None if targets.all() else (targets != PAD_ID).astype(np.float32)
    return Example(inputs if len(inputs) else np.array([EOS_ID]), targets, weights)


def empty_split_error(name: str, split: str) -> UserError:
    return UserError(f"The {split!r} split of {name!r} has no examples. Check its files and its preprocessors.")


def _has_split(task: seqio.Task, split: str) -> bool:
    if isinstance(task.source, seqio.TfdsDataSource):  # TFDS also takes slices, such as "train[:10%]".
        split = split.partition("[")[0]
    return split in task.splits


def current_task(task: seqio.Task) -> seqio.Task:
    """The Task that now has this one's name. A Mixture keeps its Tasks, even after `add_task` has replaced one."""
    replaceable = _is_user_task(task) and task.name in seqio.TaskRegistry.names()
    return seqio.TaskRegistry.get(task.name) if replaceable else task


def _is_user_task(task: seqio.Task) -> bool:
    return isinstance(task.source, CheckedSource)


def _prepare_task(original: seqio.Task, vocabulary: Vocabulary) -> seqio.Task:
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
    task = internals.with_features(original, features)
    if internals.postprocessor(task) is comparable_text:
        task = internals.with_postprocessor(task, functools.partial(comparable_text, vocabulary=vocabulary))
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
