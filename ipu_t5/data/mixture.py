"""`Mixture`: several Tasks as one, and the share of the examples that each gets, however they are nested."""

from __future__ import annotations

import collections
import itertools
import math
from typing import Callable, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.data.dataset import TableProvider, check_name
from ipu_t5.data.protocol import DefiningCall, MixtureProvider, Provider, TaskProvider

MAX_DEPTH = 100


class Mixture(MixtureProvider):
    """A Mixture whose rates are min(weight, maximum) ** (1 / temperature).

    Args:
        name: Its name.
        entries: (member, weight) pairs. A weight of None stands for the member's training examples, which are counted
            only when a rate is asked for, so that making one reads no data.
        temperature: Above 1, evens out the shares.
        maximum: Caps the weights.
        latest: Gives the Task that now has a member's name, since `add_task` may have replaced it.
    """

    def __init__(
        self,
        name: str,
        entries: Sequence[tuple[Provider, float | None]],
        temperature: float,
        maximum: float | None,
        latest: Callable[[Provider], Provider],
    ):
        self.name = check_name(name)
        self.weights = [weight for _, weight in entries]
        self._members = _with_distinct_names([member for member, _ in entries])
        self._temperature = temperature
        self._maximum = maximum
        self._latest = latest
        self._depth: int = 1 + max(getattr(member, "_depth", 0) for member in self._members)
        names = collections.Counter(member.name for member in self._members)
        if self._depth > MAX_DEPTH:
            raise UserError(f"The mixture {name!r} is nested beyond the limit of {MAX_DEPTH} levels. Flatten it.")
        if name in names or any(task.name == name for task in tasks_of(self)):
            raise UserError(f"The mixture {name!r} has a member of the same name. Give the mixture another.")
        if repeated := next((each for each, count in names.items() if count > 1), None):
            raise UserError(
                f"The mixture {name!r} lists {repeated!r} twice. List it once, with the rate that you want."
            )
        if all(weight == 0 for weight in self.weights):
            raise UserError(f"Every rate in the mixture {name!r} is 0. Make one positive.")

    @property
    def members(self) -> list[Provider]:
        return list(map(self._latest, self._members))

    def rates(self, size: Callable[[Provider], int]) -> list[float]:
        return [self.rate(index, size) for index in range(len(self._members))]

    def rate(self, index: int, size: Callable[[Provider], int]) -> float:
        """The rate of one member."""
        weight = self.weights[index]
        capped = min(size(self._latest(self._members[index])) if weight is None else weight, self._maximum or math.inf)
        return capped ** (1 / self._temperature) if capped else 0.0

    @property
    def defining_call(self) -> DefiningCall:
        tasks = [member if weight is None else (member, weight) for member, weight in zip(self.members, self.weights)]
        temperature = min(self._temperature, 1e30)  # gin can't write infinity, and this gives the same shares.
        return "add_mixture", {"name": self.name, "tasks": tasks, "temperature": temperature, "maximum": self._maximum}


def _with_distinct_names(members: Sequence[Provider]) -> list[Provider]:
    """The members, in which a `Dataset` whose name another Task has gets a number, as in "train_2"."""
    unnamed = dict.fromkeys(each for each in members if isinstance(each, TableProvider) and not each.is_named)
    taken = {task.name for member in members for task in tasks_of(member) if task not in unnamed}
    renamed: dict[Provider, Provider] = {}
    for member in unnamed:
        numbered = (f"{member.name}_{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([member.name], numbered) if name not in taken)
        renamed[member] = member if name == member.name else member.renamed(name, is_named=False)
        taken.add(name)
    return [renamed.get(member, member) for member in members]


def tasks_of(provider: Provider) -> list[TaskProvider]:
    """A Task itself, or all the Tasks that a Mixture reaches, by name."""
    seen = {provider}
    waiting = [provider]
    while waiting:
        if isinstance(each := waiting.pop(), MixtureProvider):
            new = set(each.members) - seen
            seen |= new
            waiting += new
    return sorted((each for each in seen if isinstance(each, TaskProvider)), key=lambda task: task.name)


class Shares:
    """Works out the Tasks' shares of a Mixture, visiting each nested one once. `count` gives a Task's training rows."""

    def __init__(self, count: Callable[[TaskProvider], int]):
        self._count = count
        self._shares: dict[Provider, dict[TaskProvider, float]] = {}
        self._sizes: dict[TaskProvider, int] = {}

    def of(self, provider: Provider) -> dict[TaskProvider, float]:
        """Each Task's share of the examples."""
        if isinstance(provider, TaskProvider):
            return {provider: 1.0}
        if provider not in self._shares:
            rates = provider.rates(self.size)
            if min(rates) < 0 or not (total := sum(rates)) < math.inf:
                raise UserError(
                    f"The Mixture {provider.name!r} has the rates {rates}. Make one positive, and none negative."
                )
            shares: dict[TaskProvider, float] = collections.defaultdict(float)
            for member, rate in zip(provider.members, rates):
                for task, share in self.of(member).items():
                    shares[task] += share * rate / (total or 1)
            self._shares[provider] = dict(shares)
        return self._shares[provider]

    def size(self, provider: Provider) -> int:
        """The training rows of a Task, or of those Tasks of a Mixture that it draws from."""
        drawn = [task for task, share in self.of(provider).items() if share and task.has_split("train")]
        self._sizes.update({task: self._count(task) for task in drawn if task not in self._sizes})
        return sum(self._sizes[task] for task in drawn)
