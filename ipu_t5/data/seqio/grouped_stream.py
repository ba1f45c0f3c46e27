"""A training stream in which every batch holds one attribute: a plain stream for each, taking turns."""

from __future__ import annotations

import collections
import contextlib
from pathlib import Path
from typing import Any, Iterator, Mapping, Union

from ipu_t5.core.batch import Batch
from ipu_t5.core.lengths import BatchShape
from ipu_t5.core.seeds import derive_seed
from ipu_t5.data.grouping import Attribute, Grouping, next_turn, step_shares
from ipu_t5.data.seqio.attribute_rows import AttributeRows
from ipu_t5.data.seqio.stream import Share, TrainingStream, position_if_in
from ipu_t5.data.seqio.task_order import TaskOrder
from ipu_t5.data.seqio.task_set import TaskSet, reading_errors
from ipu_t5.tokenizers.vocabulary import Vocabulary


class _OneAttribute(TaskSet):
    """The Tasks that have an attribute, each at the rate at which it would supply that attribute's examples."""

    is_shuffled = True

    def __init__(self, whole: TaskSet, drawn: list[tuple[Any, float]], fingerprints: dict[str, str]):
        vars(self).update(vars(whole))
        self._tasks, self._fingerprints = [task for task, _ in drawn], fingerprints
        self.size = sum(rate for _, rate in drawn)  # As a share of all the examples that the Mixture would give.
        self.rates = [rate / self.size for _, rate in drawn]

    def tasks(self, vocabulary: Vocabulary) -> list[Any]:
        return self._tasks

    def fingerprints(self) -> dict[str, str]:
        return self._fingerprints


class GroupedStream:
    """Has `TrainingStream`'s methods."""

    def __init__(self, tasks: TaskSet, vocabulary: Vocabulary, rows: BatchShape, seed: int, grouping: Grouping):
        self._tasks, self._vocabulary, self._rows, self._seed, self._grouping = tasks, vocabulary, rows, seed, grouping
        self._identity = {"task": tasks.name, "split": tasks.split, "seed": seed, "grouped": True}
        self._streams: dict[Attribute, TrainingStream] = {}
        self._shares: dict[Attribute, float] = {}
        self._turns: collections.Counter[Attribute] = collections.Counter()
        self._resources = contextlib.ExitStack()

    def start(self, step: int, saved: Mapping[str, Any] | None, folder: Path | None) -> None:
        divided = self._divide()
        self._shares = step_shares(self._grouping, {name: tasks.size for name, tasks in divided.items()})
        saved = position_if_in(saved, self._identity)
        groups = {group["attribute"]: group for group in saved["groups"]} if saved else {}
        # With other shares, the old counts would give one attribute a long run of turns to catch up.
        if {name: group["share"] for name, group in groups.items()} == self._shares:
            self._turns.update({name: group["turns"] for name, group in groups.items()})
        for name in self._shares:
            seed = derive_seed(self._seed, "attribute", repr(name))
            stream = self._streams[name] = TrainingStream(divided[name], self._vocabulary, self._rows, seed)
            self._resources.callback(stream.close)
            stream.start(step, groups.get(name, {}).get("position"), folder)

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        name = next_turn(self._shares, self._turns)
        self._turns[name] += 1
        return Batch(next(self._streams[name]).rows, name)

    def save(self, folder: Path) -> dict[str, Any]:
        groups = [  # A list, since JSON would turn a key of 1 into "1".
            {
                **{"attribute": name, "share": self._shares[name], "turns": self._turns[name]},
                "position": stream.save(folder, f"data_iterator_{index}"),
            }
            for index, (name, stream) in enumerate(self._streams.items())
        ]
        return {"identity": self._identity, "groups": groups}

    def shares(self) -> list[Share]:
        """Each attribute's share of the steps, and the epochs of its most repeated Task."""
        steps = max(1, sum(self._turns.values()))
        epochs = {name: max(task.epochs or 0 for task in stream.shares()) for name, stream in self._streams.items()}
        return [
            Share(f"attribute {name!r}", share, self._turns[name] / steps, epochs[name])
            for name, share in self._shares.items()
        ]

    def close(self) -> None:
        self._resources.close()

    def _repeatable(self, task: Any, seed: int) -> Any:
        """An attribute's rows are shuffled by their numbers, which must be the same in every run."""
        order = TaskOrder(task, self._tasks.split, self._rows.feature_lengths)
        if task.shuffle_buffer_size is None or not order.shuffles_without_seed():
            return task
        self._resources.callback(order.close)
        with reading_errors(task.name, self._tasks.split):
            return order.shuffled_task(seed, 1)

    def _divide(self) -> dict[Attribute, _OneAttribute]:
        tasks, seed = self._tasks, derive_seed(self._seed, "attributes")
        stores = []
        for task, rate in tasks.drawn_tasks(self._vocabulary):  # Refuses any that has no attribute, before reading.
            store = AttributeRows(self._repeatable(task, seed), tasks.split, self._rows.feature_lengths, seed)
            self._resources.callback(store.close)
            stores.append((store, rate))
        drawn = collections.defaultdict(list)
        for store, rate in stores:
            counts = store.read()
            total = sum(counts.values())
            for name, count in counts.items():
                drawn[name].append((store.task_of(name), rate * count / total))
        fingerprints = tasks.fingerprints()
        return {name: _OneAttribute(tasks, own, fingerprints) for name, own in drawn.items()}


Stream = Union[TrainingStream, GroupedStream]
