"""Translating between seqio's Tasks and Mixtures and this library's providers, in both directions."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Callable, Mapping, Sequence

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.tensorflow import building_dataset, eagerly, quiet_seqio, seqio, tf
from ipu_t5.data.dataset import TableProvider
from ipu_t5.data.held_out import SplitRecord
from ipu_t5.data.mixture import Mixture, Shares
from ipu_t5.data.protocol import DefiningCall, MixtureProvider, OpenReader, Provider, Task, TaskProvider
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.attribute_feature import last_stage_with_attribute, steps_that_restore_names
from ipu_t5.data.seqio.attribute_task import SeqioAttributeTask
from ipu_t5.data.seqio.data_sources import DatasetSource, is_registered, replace_registered, text_task
from ipu_t5.data.seqio.reading import is_cached, known_size, missing_cache_error, only_tokenizes
from ipu_t5.data.seqio.shuffling import TaskShuffler
from ipu_t5.data.seqio.task import SeqioTask
from ipu_t5.data.seqio.task_reader import TaskReader
from ipu_t5.data.table_task import TableTask
from ipu_t5.data.texts import TEXT_FEATURES
from ipu_t5.tokenizers.normalization import comparable_text
from ipu_t5.tokenizers.vocabulary import Vocabulary


def registered_names() -> list[str]:
    return sorted({*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()})


def register(provider: Provider) -> seqio.Task | seqio.Mixture:
    """Registers seqio's form of a provider, in place of any Task or Mixture of its name, and returns that."""
    return replace_registered(wrap(provider))


def find(mixture_or_task: str | seqio.Task | seqio.Mixture) -> Provider:
    """The provider for a registered name, or for a seqio Task or Mixture. Our own are unwrapped."""
    found = seqio.get_mixture_or_task(mixture_or_task) if isinstance(mixture_or_task, str) else mixture_or_task
    if isinstance(found, seqio.Mixture):
        return found.definition if isinstance(found, WeightedMixture) else SeqioMixture(found)
    is_ours = isinstance(found.source, DatasetSource) and found.source.task is found
    return found.source.dataset if is_ours and only_tokenizes(found) else SeqioProvider(found)


def wrap(provider: Provider) -> seqio.Task | seqio.Mixture:
    """The inverse of `find`."""
    if isinstance(provider, (SeqioProvider, SeqioMixture)):
        return provider.original
    if is_registered(provider.name) and find(provider.name) is provider:
        return seqio.get_mixture_or_task(provider.name)
    if isinstance(provider, Mixture):
        return WeightedMixture(provider)
    assert isinstance(provider, TableProvider)
    source = DatasetSource(provider)
    source.task = text_task(provider.name, source, provider.metric_functions, comparable_text)
    return source.task


@dataclass(frozen=True)
class SeqioProvider(TaskProvider):
    """A seqio Task."""

    original: seqio.Task

    def __post_init__(self) -> None:
        vars(self).update(name=self.original.name, splits=self.original.splits)

    def open(self, record: SplitRecord) -> Task:
        source = self.original.source
        return SeqioTask(self.original, source.dataset.open(record) if isinstance(source, DatasetSource) else None)

    def as_attribute_task(self, opened: Task, split: str, vocabulary: Vocabulary) -> Task | None:
        assert isinstance(opened, SeqioTask)
        task = opened.for_model(vocabulary)
        stage = last_stage_with_attribute(task, split)
        return stage and SeqioAttributeTask(opened, stage.done, steps_that_restore_names(task, split), vocabulary)

    @property
    def defining_call(self) -> DefiningCall | None:
        return getattr(self.original, "defining_call", None)

    def has_split(self, split: str) -> bool:
        if isinstance(self.original.source, seqio.TfdsDataSource):  # TFDS also takes slices, such as "train[:10%]".
            split = split.partition("[")[0]
        return split in self.splits

    def is_available_offline(self, split: str) -> bool | None:
        source = self.original.source
        return source.is_available_offline(split) if hasattr(source, "is_available_offline") else None


@dataclass(frozen=True)
class SeqioMixture(MixtureProvider):
    """A seqio Mixture. seqio itself works out the rates of those that are nested in it."""

    original: seqio.Mixture

    def __post_init__(self) -> None:
        mixes = internals.custom_sample_fn(self.original) or internals.overrides_mixing(self.original)
        vars(self).update(name=self.original.name, has_own_reader=bool(mixes))

    @property
    def members(self) -> list[Provider]:
        return [find(_latest(task)) for task in self.original.tasks]

    def rates(self, size: Callable[[Provider], int]) -> list[float]:
        with quiet_seqio(), eagerly():
            return [self._rate(task) for task in self.original.tasks]

    def _rate(self, task: seqio.Task) -> float:
        try:
            return self.original.get_rate(task)
        except UserError:
            raise
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            if "train" not in task.splits:  # seqio never asks for the rate of a Task that is only evaluated.
                return 0.0
            need = f"The Mixture {self.name!r} needs the size of {task.name!r} for its rate"
            if "cache" in str(error):
                raise missing_cache_error(f"{need}, from an offline cache") from error
            remedy = "Give that Task's source num_input_examples, or the Task a number as its rate."
            if known_size(task, "train") is None:
                raise UserError(f"{need}, and it doesn't state one. {remedy}") from error
            raise UserError(
                f"The Mixture {self.name!r} can't work out the rate of {task.name!r} ({first_line(error)}). "
                "Check that the sources of its Tasks have num_input_examples, or give numbers as rates."
            ) from error

    @property
    def defining_call(self) -> None:
        return None

    def own_reader(
        self,
        tasks: Sequence[Task],
        rates: Sequence[float],
        split: str,
        vocabulary: Vocabulary,
        lengths: Mapping[str, int],
    ) -> OpenReader:
        """Its `sample_fn` gets `tf.data` pipelines of all its Tasks, whatever their rates. A subclass reads them."""
        originals = {task.name: _latest(task) for task in self.original.tasks}
        shufflers = []
        for task in tasks:
            through_seqio = SeqioTask(originals[task.name], task) if isinstance(task, TableTask) else task
            assert isinstance(through_seqio, SeqioTask)
            shufflers.append(TaskShuffler(through_seqio.for_model(vocabulary, lengths), split, lengths))

        sample_fn = internals.custom_sample_fn(self.original)
        if internals.overrides_mixing(self.original):
            mixture = internals.with_tasks(self.original, {shuffler.task.name: shuffler.task for shuffler in shufflers})
            use_cached = all(is_cached(each.task) for each in shufflers if each.task.supports_caching)
            shufflers = []

        def open_mixture(seed: int, epochs: int) -> tf.data.Dataset:
            if not (shufflers and sample_fn):
                with building_dataset():
                    return mixture.get_dataset(dict(lengths), split, use_cached=use_cached, shuffle=True, seed=seed)
            datasets = [shuffler.open(seed, None).map(_text_features) for shuffler in shufflers]
            with building_dataset():
                return sample_fn(datasets, rates, seed)

        return functools.partial(TaskReader, self.name, split, open_mixture, shufflers, None, vocabulary=vocabulary)


class WeightedMixture(internals.LazyRateMixture):
    """seqio's form of a `Mixture`, which is its `definition`."""

    def __init__(self, definition: Mixture):
        self.definition = definition
        members = enumerate(map(wrap, definition.members))
        try:
            super().__init__(definition.name, [(each, functools.partial(self._rate, i)) for i, each in members])
        except ValueError as error:
            raise UserError(f"{' '.join(str(error).split())}. Give them the same ones, in the same order.") from None

    def _rate(self, index: int, member: seqio.Task | seqio.Mixture) -> float:
        return self.definition.rate(index, Shares(lambda task: task.open(SplitRecord()).count("train")).size)


def _latest(task: seqio.Task) -> seqio.Task:
    """The Task that now has this one's name. A Mixture keeps its Tasks, even after `add_task` has replaced one."""
    source = task.source
    is_replaceable = isinstance(source, DatasetSource) and source.task is task and source.dataset.is_named
    return seqio.TaskRegistry.get(task.name) if is_replaceable and task.name in seqio.TaskRegistry.names() else task


def _text_features(features: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Only the inputs and targets, since datasets can be mixed only if they have the same features."""
    return {name: features[name] for name in TEXT_FEATURES if name in features}
