"""Mixing rates: the seqio Mixture that `add_mixture` makes, and counting a Task's examples for it."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, Mapping, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.tensorflow import quiet_seqio, seqio, tf
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.data_sources import CorpusSource, estimate_examples
from ipu_t5.data.seqio.task_set import TaskOrName, current_task, find_provider, is_cached, reading_errors


class WeightedMixture(internals.LazyRateMixture):
    """A Mixture whose rates are min(weight, maximum) ** (1 / temperature).

    Members are (Task or Mixture, weight) pairs. A weight of None stands for the member's training examples, which are
    counted only when a rate is asked for, so that registering reads no data.
    """

    def __init__(
        self,
        name: str,
        members: Sequence[tuple[seqio.Task | seqio.Mixture, float | None]],
        temperature: float,
        maximum: float | None,
    ):
        self._members = members
        self._temperature = temperature
        self._maximum = maximum
        super().__init__(name, [(member, functools.partial(self._rate, weight)) for member, weight in members])

    @property
    def defining_call(self) -> tuple[str, dict[str, Any]]:
        """The call that makes this Mixture again, for the run's record."""
        members = [(_latest(member), weight) for member, weight in self._members]
        tasks = [member if weight is None else (member, weight) for member, weight in members]
        temperature = min(self._temperature, 1e30)  # gin can't write infinity, and this gives the same shares.
        return "add_mixture", {"name": self.name, "tasks": tasks, "temperature": temperature, "maximum": self._maximum}

    def _rate(self, weight: float | None, member: seqio.Task | seqio.Mixture) -> float:
        capped = min(_training_size(member) if weight is None else weight, self._maximum or math.inf)
        return capped ** (1 / self._temperature) if capped else 0.0


def register_mixture(
    name: str, entries: Sequence[tuple[TaskOrName, float | None]], temperature: float, maximum: float | None
) -> seqio.Mixture:
    """Registers a Mixture, in place of any Task or Mixture of that name."""
    members = [(find_provider(member), weight) for member, weight in entries]
    names = [member.name for member, _ in members]
    if name in names or any(task.name == name for member, _ in members for task in seqio.get_subtasks(member)):
        raise UserError(f"The mixture {name!r} has a member of the same name. Give the mixture another.")
    if repeated := next((each for each in names if names.count(each) > 1), None):
        raise UserError(f"The mixture {name!r} lists {repeated!r} twice. List it once, with the rate that you want.")
    if all(weight == 0 for _, weight in members):
        raise UserError(f"Every rate in the mixture {name!r} is 0. Make one positive.")
    try:
        mixture = WeightedMixture(name, members, temperature, maximum)
    except ValueError as error:
        raise UserError(f"{' '.join(str(error).split())}. Give them the same ones, in the same order.") from None
    seqio.TaskRegistry.remove(name)
    seqio.MixtureRegistry.remove(name)
    seqio.MixtureRegistry.add_provider(name, mixture)
    return mixture


def _training_size(member: seqio.Task | seqio.Mixture) -> int:
    if isinstance(member, seqio.Mixture):
        return sum(_training_size(task) for task in member.tasks if member.get_rate(task))
    return count_examples(_latest(member), "train")


def _latest(member: seqio.Task | seqio.Mixture) -> seqio.Task | seqio.Mixture:
    return member if isinstance(member, seqio.Mixture) else current_task(member)


def count_examples(task: seqio.Task, split: str, lengths: Mapping[str, int] | None = None) -> int:
    """The rows in one epoch, or 0 without that split. For plain text it is an estimate, by default at length 512."""
    if split not in task.splits:
        return 0
    with reading_errors(task.name, split), quiet_seqio():
        if isinstance(task.source, CorpusSource):
            return estimate_examples(task, split, lengths)
        if is_cached(task):
            return int(task.get_cached_stats(split)["examples"])
        with contextlib.suppress(KeyError):  # It was given the sizes of other splits only.
            if (stated := task.num_input_examples(split)) is not None:
                return int(stated)
        return _count_by_reading(task, split)


@functools.lru_cache(maxsize=1024)
def _count_by_reading(task: seqio.Task, split: str) -> int:
    dataset = task.source.get_dataset(split=split, shuffle=False)
    count = int(dataset.cardinality())
    if count == tf.data.INFINITE_CARDINALITY:
        raise UserError(f"{task.name!r} never ends, so it has no size. Give it a rate, as in ({task.name!r}, 1000).")
    if count == tf.data.UNKNOWN_CARDINALITY:
        log.info(f"Counting the rows of {task.name!r}. To skip this, give its source num_input_examples.")
        count = int(dataset.reduce(tf.constant(0, tf.int64), lambda total, _: total + 1))
    return count
