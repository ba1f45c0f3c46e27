"""The training streams. They mix the Tasks' examples into batches, count epochs, and have an exact position to save."""

from __future__ import annotations

import abc
import collections
import contextlib
import dataclasses
import itertools
import math
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchShape
from ipu_t5.core.logging import log, progress_bar
from ipu_t5.core.seeds import derive_seed
from ipu_t5.data.group_by_attribute import Attribute, Grouping, check_attribute_count, next_attribute, step_shares
from ipu_t5.data.packing import pack_rows
from ipu_t5.data.protocol import OpenReader, Reader
from ipu_t5.data.task_set import TaskSet
from ipu_t5.tokenizers.vocabulary import Vocabulary


class TaskMixingStats(NamedTuple):
    """A Task's planned and observed shares of the examples, and how many epochs of it have been read."""

    task: str
    planned: float
    observed: float
    epochs: float | None  # None if the Task's size isn't known.


class Stream(abc.ABC):
    """Endless batches, which depend only on the Tasks, `shape`, `seed` and the step at which the stream began.

    An epoch is as many examples as the Tasks have rows. Given a total of `epochs`, no batch crosses the end of one.
    Call `start` first.
    """

    def __init__(self, tasks: TaskSet, vocabulary: Vocabulary, shape: BatchShape, seed: int, epochs: float | None):
        self._tasks = tasks
        self._vocabulary = vocabulary
        self._shape = shape
        self._seed = seed
        self._epochs = epochs
        self._identity: dict[str, Any] = {"task": tasks.name, "split": tasks.split, "seed": seed}
        self._resources = contextlib.ExitStack()
        self._epoch_size: int | None = None
        self._mixers: dict[Any, _Mixer] = {}  # One, or one for each attribute.

    def start(self, step: int, saved: Mapping[str, Any] | None, buffers: Path | None) -> None:
        """Goes on from a `saved` position if it is in the same data, and otherwise begins anew at `step`."""
        if saved and saved["identity"] != self._identity:
            log.info(f"The run has been reading {_describe(saved['identity'])}. Starting {_describe(self._identity)}.")
            saved = None
        split, lengths = self._tasks.split, self._shape.feature_lengths
        if saved and self._epochs and all(task.is_mostly_new(split) for task, _ in self._tasks.drawn):
            log.info(f"Most rows of {self._tasks.name!r} are new to this run, so its epochs count from 0.")
            saved = None
        sizes = [
            task.count(split, lengths, must_end=True) if self._epochs else task.known_size(split)
            for task, _ in self._tasks.drawn
        ]
        self._epoch_size = None if None in sizes else sum(filter(None, sizes))
        if not self._start(step, saved, buffers):
            log.warning(f"The data of {self._tasks.name!r} has changed or moved. Going on with it as it is now.")
        self.commit()

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        batch = self._batch(self._room(self.examples_read))
        return dataclasses.replace(batch, epoch=self.examples_read / self._epoch_size) if self._epoch_size else batch

    def read_ahead(self) -> None:
        """Makes the examples of the next batch ready, as far as they can be foreseen. The position doesn't move."""
        for mixer in self._mixers.values():
            mixer.read_ahead()

    def count_batches(self) -> int:
        """How many batches it takes to reach the total of `epochs`. Packed ones must be made to be counted."""
        position, last = self.examples_read, self._last_example
        count = 0
        if self._shape.pack:
            with progress_bar(total=last, initial=position, desc="Counting steps", leave=False, delay=2) as bar:
                while self.examples_read < last:
                    bar.update(next(self).num_examples)
                    count += 1
            self.rollback()
            return count
        while position < last and (room := self._room(position)):
            position += room
            count += math.ceil(room / self._shape.size)
        return count

    def close(self) -> None:
        self._resources.close()

    @property
    def examples_read(self) -> int:
        """How many examples its batches have held, since it began."""
        return sum(mixer.examples_read for mixer in self._mixers.values())

    @property
    def first_step(self) -> int:
        """The step at which the run began to read this data."""
        return min(mixer.first_step for mixer in self._mixers.values())

    def commit(self) -> None:
        """Notes that the batches so far have been trained on."""
        for mixer in self._mixers.values():
            mixer.commit()

    def rollback(self) -> None:
        """Returns to the last commit, so that a step that failed, even in reading its batch, costs no example."""
        for mixer in self._mixers.values():
            mixer.rollback()

    @abc.abstractmethod
    def save(self, buffers: Path) -> dict[str, Any]:
        """Returns the position as JSON values, which hold no text. A seqio Task may make the folder `buffers`."""

    @abc.abstractmethod
    def shares(self) -> list[TaskMixingStats]:
        """What has been drawn from each Task since the stream began."""

    def attribute_shares(self) -> list[TaskMixingStats]:
        """Each attribute's share of the steps, and the epochs of its most repeated Task, if steps are grouped."""
        return []

    @property
    def rates(self) -> dict[str, float]:
        """Each Task's share by the Mixture's rates, which grouping may change."""
        return {task.name: rate for task, rate in self._tasks.drawn}

    @abc.abstractmethod
    def _start(self, step: int, saved: Mapping[str, Any] | None, buffers: Path | None) -> bool:
        """Returns False if the position was saved in other data."""

    @abc.abstractmethod
    def _batch(self, limit: int | None) -> Batch:
        """The next batch, of at most `limit` examples."""

    @property
    def _last_example(self) -> int:
        assert self._epochs and self._epoch_size
        return max(1, round(self._epochs * self._epoch_size))

    def _room(self, position: int) -> int | None:
        """How many examples are left of this epoch, or of the last one's fraction. None means no limit."""
        if not self._epochs or not self._epoch_size:
            return None
        room = self._epoch_size - position % self._epoch_size
        return min(room, self._last_example - position) if position < self._last_example else room

    def _mixer(self, readers: Sequence[tuple[OpenReader, float]], seed: int, fingerprints: Mapping[str, str]) -> _Mixer:
        form = {"lengths": self._shape.feature_lengths, "vocabulary_size": self._vocabulary.size}
        mixer = _Mixer(readers, self._shape, seed, fingerprints, form)
        self._resources.callback(mixer.close)
        return mixer


class TrainingStream(Stream):
    """The stream that draws each example from a Task that is chosen at random, by the Mixture's rates."""

    def save(self, buffers: Path) -> dict[str, Any]:
        return {"identity": self._identity, **self._mixers[None].save(buffers, "data_iterator")}

    def shares(self) -> list[TaskMixingStats]:
        return [task for mixer in self._mixers.values() for task in mixer.shares()]

    def _start(self, step: int, saved: Mapping[str, Any] | None, buffers: Path | None) -> bool:
        readers = self._tasks.readers(self._vocabulary, self._shape.feature_lengths)
        self._mixers[None] = self._mixer(readers, self._seed, self._tasks.fingerprints())
        return self._mixers[None].start(step, saved, buffers)

    def _batch(self, limit: int | None) -> Batch:
        return Batch(self._mixers[None].rows(limit))


class GroupedStream(Stream):
    """`group_by_attribute`'s stream, in which every batch holds one attribute, and the attributes take turns."""

    def __init__(
        self,
        tasks: TaskSet,
        vocabulary: Vocabulary,
        shape: BatchShape,
        seed: int,
        epochs: float | None,
        grouping: Grouping,
    ):
        super().__init__(tasks, vocabulary, shape, seed, epochs)
        self._identity["grouped"] = True
        self._grouping = grouping
        self._shares: dict[Attribute, float] = {}
        self._turns: collections.Counter[Attribute] = collections.Counter()
        self._committed_turns = self._turns.copy()

    def commit(self) -> None:
        super().commit()
        self._committed_turns = self._turns.copy()

    def rollback(self) -> None:
        super().rollback()
        self._turns = self._committed_turns.copy()

    def save(self, buffers: Path) -> dict[str, Any]:
        groups = [  # A list, since JSON would turn a key of 1 into "1".
            {
                "attribute": name,
                "share": self._shares[name],
                "turns": self._turns[name],
                "position": mixer.save(buffers, f"data_iterator_{index}"),
            }
            for index, (name, mixer) in enumerate(self._mixers.items())
        ]
        return {"identity": self._identity, "groups": groups}

    def shares(self) -> list[TaskMixingStats]:
        planned = dict.fromkeys(self.rates, 0.0)
        read = dict.fromkeys(planned, 0)
        for name, mixer in self._mixers.items():
            for part, reader in zip(mixer.shares(), mixer.readers):
                planned[part.task] += self._shares[name] * part.planned
                read[part.task] += reader.examples_read
        total = max(1, sum(read.values()))
        sizes: dict[str, list[int | None]] = {task: [] for task in planned}
        for reader in (reader for mixer in self._mixers.values() for reader in mixer.readers):
            sizes[reader.name].append(reader.epoch_size)
        epochs = {task: read[task] / sum(filter(None, own)) for task, own in sizes.items() if own and all(own)}
        return [TaskMixingStats(task, planned[task], read[task] / total, epochs.get(task)) for task in planned]

    def attribute_shares(self) -> list[TaskMixingStats]:
        steps = max(1, sum(self._turns.values()))
        epochs = {
            name: max((task.epochs for task in mixer.shares() if task.epochs is not None), default=None)
            for name, mixer in self._mixers.items()
        }
        return [
            TaskMixingStats(f"attribute {name!r}", share, self._turns[name] / steps, epochs[name])
            for name, share in self._shares.items()
        ]

    def _start(self, step: int, saved: Mapping[str, Any] | None, buffers: Path | None) -> bool:
        divided = self._divide_by_attribute()
        sizes = {name: sum(rate for _, rate in readers) for name, readers in divided.items()}
        self._shares = step_shares(self._grouping, sizes)
        groups = {group["attribute"]: group for group in saved["groups"]} if saved else {}
        # With other shares, the old counts would give one attribute a long run of turns to catch up.
        if {name: group["share"] for name, group in groups.items()} == self._shares:
            self._turns.update({name: group["turns"] for name, group in groups.items()})
        fingerprints = self._tasks.fingerprints()
        is_same_data = True
        for name in self._shares:
            readers = [(reader, rate / sizes[name]) for reader, rate in divided[name]]
            self._mixers[name] = self._mixer(readers, derive_seed(self._seed, "attribute", repr(name)), fingerprints)
            is_same_data &= self._mixers[name].start(step, groups.get(name, {}).get("position"), buffers)
        return is_same_data

    def _batch(self, limit: int | None) -> Batch:
        name = next_attribute(self._shares, self._turns)
        self._turns[name] += 1
        return Batch(self._mixers[name].rows(limit), name)

    def _divide_by_attribute(self) -> dict[Attribute, list[tuple[OpenReader, float]]]:
        """For each attribute, its part of each Task, with that part's share of all the Mixture's examples."""
        if getattr(self._tasks.provider, "has_own_reader", False):
            raise UserError(
                f"The Mixture {self._tasks.name!r} draws from its Tasks in its own way, which group_by_attribute would "
                "replace. Make it a plain Mixture with rates and no sample_fn, or leave out group_by_attribute."
            )
        arguments = self._tasks.split, self._vocabulary, self._shape.feature_lengths
        divided = collections.defaultdict(list)
        for task, rate in self._tasks.drawn:
            parts = task.by_attribute(*arguments, derive_seed(self._seed, "attributes"), self._resources)
            total = sum(part.rows for part in parts.values())
            for name, part in parts.items():
                divided[name].append((part.open_reader, rate * part.rows / total))
            check_attribute_count(len(divided), self._tasks.name)
        return divided


class _Mixer:
    """Draws examples from some readers at their rates, and puts them in rows.

    `form` is what else than the data decides the examples, without which a reader's saved buffers are of no use.
    """

    def __init__(
        self,
        readers: Sequence[tuple[OpenReader, float]],
        shape: BatchShape,
        seed: int,
        fingerprints: Mapping[str, str],
        form: Mapping[str, Any],
    ):
        self._open_readers = [open_reader for open_reader, _ in readers]
        self._rates = [rate for _, rate in readers]
        self._thresholds = np.cumsum(self._rates)[:-1]
        self._shape = shape
        self._seed = seed
        self._fingerprints = fingerprints
        self._form = form
        self.readers: list[Reader] = []
        self._left_over: Example | None = None  # The last one read, if there was no room for it in its batch.
        self._batch_examples = shape.size  # With packing, those of the last batch.
        # As of the last commit, if anything has been read since: the chooser and the left-over, and each reader read.
        self._committed: tuple[Any, Example | None] | None = None
        self._committed_positions: dict[Reader, Any] = {}

    def start(self, step: int, saved: Mapping[str, Any] | None, buffers: Path | None) -> bool:
        """Opens the readers, at any `saved` position. Returns False if that is in other data."""
        self.first_step = saved["first_step"] if saved else step
        seed = derive_seed(self._seed, "data", self.first_step)
        self._chooser = np.random.Generator(np.random.PCG64(seed))
        is_same_data = not saved or saved["fingerprints"] == self._fingerprints
        if not (saved and is_same_data and saved["form"] == self._form):
            buffers = None
        for open_reader in self._open_readers:
            self.readers.append(reader := open_reader(seed))
            reader.start(saved["readers"].get(reader.name) if saved else None, buffers, is_same_data)
        if saved:
            self._chooser.bit_generator.state = saved["chooser"]
            if saved["left_over"]:  # The last choice, made again, says whose it is.
                self._chooser.bit_generator.advance(-1)  # type: ignore[attr-defined]
                reader = self._choose()
                self._left_over = reader.read_last_again() if reader.examples_read else None
        return is_same_data

    @property
    def examples_read(self) -> int:
        return sum(reader.examples_read for reader in self.readers) - (self._left_over is not None)

    def rows(self, limit: int | None) -> list[list[Example]]:
        """A batch's rows, with at most `limit` examples."""
        self._committed = self._committed or (self._chooser.bit_generator.state, self._left_over)
        examples = itertools.islice(self._examples(), limit)
        if not self._shape.pack:
            return [[example] for example in itertools.islice(examples, self._shape.size)]
        rows, self._left_over = pack_rows(examples, self._shape.size, self._shape.lengths)
        self._batch_examples = sum(map(len, rows))
        return rows

    def read_ahead(self) -> None:
        for reader, rate in zip(self.readers, self._rates):
            reader.read_ahead(math.ceil(rate * self._batch_examples))

    def commit(self) -> None:
        self._committed = None
        self._committed_positions.clear()

    def rollback(self) -> None:
        if self._committed:
            self._chooser.bit_generator.state, self._left_over = self._committed
        for reader, position in self._committed_positions.items():
            reader.seek(position)

    def save(self, buffers: Path, prefix: str) -> dict[str, Any]:
        return {
            "first_step": self.first_step,
            "fingerprints": self._fingerprints,
            "form": self._form,
            "chooser": self._chooser.bit_generator.state,
            "left_over": self._left_over is not None,
            "readers": {each.name: each.save(buffers / f"{prefix}_{i}") for i, each in enumerate(self.readers)},
        }

    def shares(self) -> list[TaskMixingStats]:
        total = max(1, sum(reader.examples_read for reader in self.readers))
        shares = []
        for reader, rate in zip(self.readers, self._rates):
            epochs = reader.examples_read / reader.epoch_size if reader.epoch_size else None
            shares.append(TaskMixingStats(reader.name, rate, reader.examples_read / total, epochs))
        return shares

    def close(self) -> None:
        for reader in self.readers:
            reader.close()

    def _choose(self) -> Reader:
        return self.readers[np.searchsorted(self._thresholds, self._chooser.random(), side="right")]

    def _examples(self) -> Iterator[Example]:
        if left_over := self._left_over:
            self._left_over = None
            yield left_over
        while True:
            reader = self._choose()
            if reader not in self._committed_positions:
                self._committed_positions[reader] = reader.tell()
            yield next(reader)


def _describe(identity: Mapping[str, Any]) -> str:
    description = "{task!r} ({split}, seed {seed})".format(**identity)
    return f"{description} by attribute" if "grouped" in identity else description
