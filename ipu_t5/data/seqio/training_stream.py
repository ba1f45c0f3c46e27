"""The training stream: it mixes the Tasks' examples into batches, and has an exact position to save."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np

from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import BatchShape
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import derive_seed
from ipu_t5.core.tensorflow import tf
from ipu_t5.data.packing import pack_rows
from ipu_t5.data.seqio.shuffling import TaskShuffler
from ipu_t5.data.seqio.task_reader import TaskReader
from ipu_t5.data.seqio.task_set import TEXT_FEATURES, TaskSet, known_size, to_example
from ipu_t5.tokenizers.vocabulary import Vocabulary


class TaskMixingStats(NamedTuple):
    """A Task's planned and observed shares of the examples, and how many epochs of it have been read."""

    task: str
    planned: float
    observed: float
    epochs: float | None  # None if the Task's size isn't known.


class TrainingStream:
    """Endless batches, which depend only on the Tasks, `shape`, `seed` and the step at which the stream began."""

    def __init__(self, tasks: TaskSet, vocabulary: Vocabulary, shape: BatchShape, seed: int):
        self._tasks = tasks
        self._shape = shape
        self._seed = seed
        self._identity = {"task": tasks.name, "split": tasks.split, "seed": seed}
        self._tokenization = {"lengths": shape.feature_lengths, "vocabulary_size": vocabulary.size}
        self._drawn = tasks.drawn_tasks(vocabulary)
        # A Mixture's own way of drawing is given all its Tasks, whatever their rates.
        read = tasks.tasks(vocabulary) if tasks.custom_sample_fn() else [task for task, _ in self._drawn]
        self._shufflers = {task.name: TaskShuffler(task, tasks.split, shape.feature_lengths) for task in read}
        self._fingerprints = tasks.fingerprints()
        self._readers: list[TaskReader] = []
        self._rates: list[float] = []
        self._left_over: list[Example] = []  # Read already, but there was no room for it in the last batch.

    def start(self, step: int, saved: Mapping[str, Any] | None, folder: Path | None) -> None:
        """Goes on from a `saved` position if it is in the same data, and otherwise begins anew at `step`."""
        saved = matching_position(saved, self._identity)
        self._first_step = saved["first_step"] if saved else step
        seed = derive_seed(self._seed, "data", self._first_step)
        self._readers, self._rates = self._open_readers(seed)
        self._thresholds = np.cumsum(self._rates)[:-1]
        self._task_rng = np.random.default_rng(seed)
        positions = saved["readers"] if saved else {}
        if saved:
            self._task_rng.bit_generator.state = saved["chooser"]
        is_same_data = saved is not None and saved["fingerprints"] == self._fingerprints
        if saved and is_same_data:
            self._left_over = [self._restore_example(ids) for ids in saved["left_over"]]
        elif saved:
            log.warning(f"The data of {self._tasks.name!r} has changed or moved. Going on with it as it is now.")
        # A saved iterator holds examples, already tokenized and cut.
        iterators = folder if saved and is_same_data and saved["form"] == self._tokenization else None
        reordered = self._start_shufflers(saved.get("orders", {}) if saved else {}, is_same_data, iterators)
        for reader in self._readers:
            position = positions.get(reader.name)
            # With a Mixture's own way of drawing, one reader reads all of its Tasks.
            is_reordered = bool(reordered) if self._tasks.custom_sample_fn() else reader.name in reordered
            if position and is_reordered:
                log.info(f"The rows of {reader.name!r} are now shuffled in another way, so a new epoch begins.")
                reader.restore(position, None)
                reader.start_next_pass()
                reader.check()
            elif position:
                reader.restore(position, iterators / position["file"] if iterators else None)
            else:
                reader.check()

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        examples = self._examples()
        if not self._shape.pack:
            return Batch([[example] for example in itertools.islice(examples, self._shape.size)])
        rows, left_over = pack_rows(examples, self._shape.size, self._shape.lengths)
        self._left_over = [left_over]
        return Batch(rows)

    def save(self, folder: Path, prefix: str = "data_iterator") -> dict[str, Any]:
        """Returns the position as JSON values, and may write iterator files into `folder`."""
        files = {reader: f"{prefix}_{index}" for index, reader in enumerate(self._readers)}
        sources = {name: f"{prefix}_source_{index}" for index, name in enumerate(self._shufflers)}
        return {
            "identity": self._identity,
            "first_step": self._first_step,
            "fingerprints": self._fingerprints,
            "form": self._tokenization,
            "chooser": self._task_rng.bit_generator.state,
            "left_over": [{"inputs": e.inputs.tolist(), "targets": e.targets.tolist()} for e in self._left_over],
            # First, since reading ahead may move on to a later window than the one that a reader's iterator needs.
            "orders": {name: {**self._shufflers[name].save(folder / f), "file": f} for name, f in sources.items()},
            "readers": {reader.name: {**reader.save(folder / file), "file": file} for reader, file in files.items()},
        }

    def shares(self) -> list[TaskMixingStats]:
        """What has been drawn from each Task since the stream began."""
        total = max(1, sum(reader.examples_read for reader in self._readers))
        sizes = {task.name: known_size(task, self._tasks.split) for task, _ in self._drawn}
        shares = []
        for reader, rate in zip(self._readers, self._rates):
            size = reader.epoch_size or sizes.get(reader.name)
            epochs = reader.examples_read / size if size else None
            shares.append(TaskMixingStats(reader.name, rate, reader.examples_read / total, epochs))
        return shares

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
        for shuffler in self._shufflers.values():
            shuffler.close()

    def _start_shufflers(self, saved: Mapping[str, Any], is_same_data: bool, folder: Path | None) -> set[str]:
        """Returns the names of the Tasks whose order isn't the one in which any saved position was counted."""
        if self._tasks.is_shuffled:
            return set()
        for name, shuffler in self._shufflers.items():
            position = saved.get(name) if is_same_data else None
            shuffler.start(position, folder / position["file"] if folder and position else None)
        used_windows = {name for name, position in saved.items() if position["uses_windows"]}
        return {name for name, shuffler in self._shufflers.items() if shuffler.uses_windows != (name in used_windows)}

    def _examples(self) -> Iterator[Example]:
        while self._left_over:
            yield self._left_over.pop()
        while True:
            yield next(self._readers[np.searchsorted(self._thresholds, self._task_rng.random(), side="right")])

    def _restore_example(self, ids: Mapping[str, list[int]]) -> Example:
        return to_example(
            {name: np.array(ids[name][:length]) for name, length in self._shape.lengths._asdict().items()}
        )

    def _open_readers(self, seed: int) -> tuple[list[TaskReader], list[float]]:
        split = self._tasks.split
        rates = self._tasks.rates
        if sample_fn := self._tasks.custom_sample_fn():

            def open_mixture(seed: int, epochs: int) -> tf.data.Dataset:
                datasets = [shuffler.open(seed, None).map(_text_features) for shuffler in self._shufflers.values()]
                return sample_fn(datasets, rates, seed)

            return [TaskReader(self._tasks.name, split, open_mixture, seed)], [1.0]
        readers = [TaskReader(name, split, shuffler.open, seed) for name, shuffler in self._shufflers.items()]
        return readers, [rate for _, rate in self._drawn]


def matching_position(saved: Mapping[str, Any] | None, identity: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The saved position, or None if it is in another Task, split or seed than `identity` names."""
    if saved and saved["identity"] != identity:
        log.info(f"The run has been reading {_describe(saved['identity'])}. Starting {_describe(identity)}.")
        return None
    return saved


def _text_features(features: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Only the inputs and targets, since datasets can be mixed only if they have the same features."""
    return {name: features[name] for name in TEXT_FEATURES if name in features}


def _describe(identity: Mapping[str, Any]) -> str:
    description = "{task!r} ({split}, seed {seed})".format(**identity)
    return f"{description} by attribute" if "grouped" in identity else description
