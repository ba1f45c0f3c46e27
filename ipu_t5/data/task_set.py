"""`TaskSet`: one split of a Task or Mixture, opened for one call of a `Model`."""

from __future__ import annotations

import functools
from typing import Mapping

from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.logging import log
from ipu_t5.data.attribute_splits import AttributeSplits
from ipu_t5.data.held_out import SplitRecord
from ipu_t5.data.mixture import Shares, tasks_of
from ipu_t5.data.protocol import MixtureProvider, OpenReader, Provider, Task, TaskProvider
from ipu_t5.tokenizers.vocabulary import IdVocabulary, Vocabulary


class TaskSet:
    """One split of a Task or Mixture: the member Tasks that have it, and their rates.

    Attributes:
        provider: The Task's or the Mixture's definition.
        record: What the run has held out and trained on.
        was_named: Whether it was given by its registered name.
    """

    def __init__(
        self,
        provider: Provider,
        split: str,
        record: SplitRecord | None = None,
        *,
        quiet: bool = False,
        was_named: bool = False,
        opened: Mapping[TaskProvider, Task] | None = None,
    ):
        self.provider = provider
        self.name = provider.name
        self.split = split
        self.record = record or SplitRecord()
        self.was_named = was_named
        self._opened = opened or {each: each.open(self.record) for each in tasks_of(provider)}
        self._members = {each: task for each, task in self._opened.items() if each.has_split(split)}
        self._shares = Shares(lambda each: self._opened[each].count("train"))
        names = [each.name for each in self._opened]
        if repeated := next((name for name, following in zip(names, names[1:]) if name == following), None):
            raise UserError(f"{self.name!r} has two different Tasks named {repeated!r}. Name one with add_task.")
        if not self._members:
            splits = splits_of(provider)
            raise UserError(f"{self.name!r} has no split {split!r}. Use one of {splits}.{did_you_mean(split, splits)}")
        if split in ("train", "validation"):
            for task in self.members:  # First, since no other Task may train on what one holds out.
                task.hold_out()
        for each in () if quiet else self._opened:
            if each not in self._members and (split != "train" or self._shares.of(provider)[each]):
                log.warning(f"Leaving out {each.name!r}, which has no split {split!r}.")

    def with_split(self, split: str, quiet: bool = False) -> TaskSet:
        """Another split of the same Tasks, with the rows that they have already read."""
        return TaskSet(self.provider, split, self.record, quiet=quiet, was_named=self.was_named, opened=self._opened)

    @property
    def members(self) -> list[Task]:
        return list(self._members.values())

    @property
    def can_validate(self) -> bool:
        """Whether there is a validation split, other than this one."""
        return self.split != "validation" and "validation" in splits_of(self.provider)

    @functools.cached_property
    def rates(self) -> list[float]:
        """Each member's share of the examples. They sum to 1."""
        shares = self._shares.of(self.provider)
        rates = [shares[each] for each in self._members]
        if not (total := sum(rates)):
            raise UserError(f"The Mixture {self.name!r} has the rates {rates}. Make one positive, and none negative.")
        return [rate / total for rate in rates]

    @property
    def drawn(self) -> list[tuple[Task, float]]:
        """The Tasks that training draws from, each with its share of the examples."""
        return [(task, rate) for task, rate in zip(self.members, self.rates) if rate]

    def check_files(self) -> None:
        """Reads all of a user's own splits, so that a broken validation file shows before training."""
        for task in self.members:
            task.check()

    def record_training(self) -> None:
        """Notes in the `record` that these rows are trained on."""
        for task, _ in self.drawn:
            task.record_training(self.split)

    def fingerprints(self) -> dict[str, str]:
        """For each Task that training draws from, a value that changes with its data."""
        return {task.name: task.fingerprint(self.split) for task, _ in self.drawn}

    def own_vocabulary(self) -> Vocabulary | None:
        """The vocabulary that the Tasks were written for, unless they take the model's."""
        found = list(filter(None, (task.own_vocabulary() for task in self.members)))
        if all(isinstance(own, IdVocabulary) for own in found):  # Ready-made ids suit any that is large enough.
            return max(found, key=lambda own: own.size) if len(found) == len(self.members) else None
        return next(own for own in found if not isinstance(own, IdVocabulary))

    def readers(self, vocabulary: Vocabulary, lengths: Mapping[str, int]) -> list[tuple[OpenReader, float]]:
        """What training draws from, each with its share of the examples."""
        arguments = self.split, vocabulary, lengths
        if isinstance(self.provider, MixtureProvider) and self.provider.has_own_reader:
            return [(self.provider.own_reader(self.members, self.rates, *arguments), 1.0)]
        return [(functools.partial(task.reader, *arguments), rate) for task, rate in self.drawn]

    def as_attribute_tasks(self, vocabulary: Vocabulary) -> TaskSet:
        """These Tasks, with each whose rows have an attribute read as an attribute Task. Its targets are the texts."""
        opened = dict(self._opened)
        for each, task in self._members.items():
            if not task.attribute_splits:
                opened[each] = each.as_attribute_task(task, self.split, vocabulary) or task
        return TaskSet(self.provider, self.split, self.record, quiet=True, was_named=self.was_named, opened=opened)

    def attribute_splits(self) -> dict[str, AttributeSplits]:
        """The texts of attribute Tasks, by their Tasks' names. Empty if these are ordinary ones."""
        found = {task.name: task.attribute_splits for task in self.members if task.attribute_splits}
        others = [task.name for task in self.members if task.name not in found]
        if found and others:
            raise UserError(
                f"The Mixture {self.name!r} has both attribute Tasks, such as {next(iter(found))!r}, and ordinary "
                f"ones, such as {others[0]!r}, whose rows have no attribute. A model learns one kind or the other, so "
                "give each a Mixture of its own."
            )
        return found


def splits_of(provider: Provider) -> list[str]:
    """The splits that a Task has, or that any Task of a Mixture has."""
    return sorted({split for task in tasks_of(provider) for split in task.splits})
