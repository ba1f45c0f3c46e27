"""The training stream: Tasks to mixed examples to batches, with an exact position to save."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np

from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import BatchShape
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import derive_seed
from ipu_t5.data.packing import pack_rows
from ipu_t5.data.seqio.reader import Reader
from ipu_t5.data.seqio.task_order import TaskOrder
from ipu_t5.data.seqio.task_set import TEXT_FEATURES, TaskSet, known_size, to_example
from ipu_t5.tokenizers.vocabulary import Vocabulary


class Share(NamedTuple):
    task: str
    planned: float
    observed: float
    epochs: float | None  # None if the Task's size isn't known.


class TrainingStream:
    """Endless batches, which depend only on the Tasks, `rows`, `seed` and the step at which the stream began."""

    def __init__(self, tasks: TaskSet, vocabulary: Vocabulary, rows: BatchShape, seed: int):
        self._tasks, self._rows, self._seed = tasks, rows, seed
        self._identity = {"task": tasks.name, "split": tasks.split, "seed": seed}
        self._form = {"lengths": rows.feature_lengths, "vocabulary_size": vocabulary.size}
        self._drawn = tasks.drawn_tasks(vocabulary)
        # A Mixture's own way of drawing is given all its Tasks, whatever their rates.
        read = tasks.tasks(vocabulary) if tasks.custom_sample_fn() else [task for task, _ in self._drawn]
        self._orders = {task.name: TaskOrder(task, tasks.split, rows.feature_lengths) for task in read}
        self._fingerprints = tasks.fingerprints()
        self._readers: list[Reader] = []
        self._rates: list[float] = []
        self._left_over: list[Example] = []  # Read already, but there was no room for it in the last batch.

    def start(self, step: int, saved: Mapping[str, Any] | None, folder: Path | None) -> None:
        """Goes on from a `saved` position if it is in the same data, and otherwise begins anew at `step`."""
        saved = position_if_in(saved, self._identity)
        self._first_step = saved["first_step"] if saved else step
        seed = derive_seed(self._seed, "data", self._first_step)
        self._readers, self._rates = self._open_readers(seed)
        self._thresholds = np.cumsum(self._rates)[:-1]
        self._chooser = np.random.default_rng(seed)
        positions = saved["readers"] if saved else {}
        if saved:
            self._chooser.bit_generator.state = saved["chooser"]
        is_same_data = saved is not None and saved["fingerprints"] == self._fingerprints
        if saved and is_same_data:
            self._left_over = [self._restored(ids) for ids in saved["left_over"]]
        elif saved:
            log.warning(f"The data of {self._tasks.name!r} has changed or moved. Going on with it as it is now.")
        # A saved iterator holds examples, already tokenized and cut.
        iterators = folder if saved and is_same_data and saved["form"] == self._form else None
        reordered = self._start_orders(saved.get("orders", {}) if saved else {}, is_same_data, iterators)
        for reader in self._readers:
            position = positions.get(reader.name)
            if position and (reader.name in reordered or (reordered and self._tasks.custom_sample_fn())):
                log.info(f"The rows of {reader.name!r} are now shuffled in another way, so a new epoch begins.")
                reader.restore(position, None)
                reader.start_next_pass()
                reader.check()
            elif position:
                reader.restore(position, iterators and iterators / position["file"])
            else:
                reader.check()

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        examples = self._examples()
        if not self._rows.pack:
            return Batch([[example] for example in itertools.islice(examples, self._rows.size)])
        rows, left_over = pack_rows(examples, self._rows.size, self._rows.lengths)
        self._left_over = [left_over]
        return Batch(rows)

    def save(self, folder: Path, prefix: str = "data_iterator") -> dict[str, Any]:
        """Returns the position as JSON values, and may write iterator files into `folder`."""
        files = {reader: f"{prefix}_{index}" for index, reader in enumerate(self._readers)}
        sources = {name: f"{prefix}_source_{index}" for index, name in enumerate(self._orders)}
        return {
            "identity": self._identity,
            "first_step": self._first_step,
            "fingerprints": self._fingerprints,
            "form": self._form,
            "chooser": self._chooser.bit_generator.state,
            "left_over": [{"inputs": e.inputs.tolist(), "targets": e.targets.tolist()} for e in self._left_over],
            # First, since reading ahead may move on to a later window than the one that a reader's iterator needs.
            "orders": {name: {**self._orders[name].save(folder / f), "file": f} for name, f in sources.items()},
            "readers": {reader.name: {**reader.save(folder / file), "file": file} for reader, file in files.items()},
        }

    def shares(self) -> list[Share]:
        """What has been drawn from each Task since the stream began."""
        total = max(1, sum(reader.examples_read for reader in self._readers))
        sizes = {task.name: known_size(task, self._tasks.split) for task, _ in self._drawn}
        shares = []
        for reader, rate in zip(self._readers, self._rates):
            size = reader.epoch_size or sizes.get(reader.name)
            shares.append(Share(reader.name, rate, reader.examples_read / total, size and reader.examples_read / size))
        return shares

    def close(self) -> None:
        for reader in self._readers:
            reader.close()
        for order in self._orders.values():
            order.close()

    def _start_orders(self, saved: Mapping[str, Any], is_same_data: bool, folder: Path | None) -> set[str]:
        """Returns the names of the Tasks whose order isn't the one in which any saved position was counted."""
        if self._tasks.is_shuffled:
            return set()
        for name, order in self._orders.items():
            place = saved.get(name) if is_same_data else None
            order.start(place, folder / place["file"] if folder and place else None)
        used_windows = {name for name, place in saved.items() if place["uses_windows"]}
        return {name for name, order in self._orders.items() if order.uses_windows != (name in used_windows)}

    def _examples(self) -> Iterator[Example]:
        while self._left_over:
            yield self._left_over.pop()
        while True:
            yield next(self._readers[np.searchsorted(self._thresholds, self._chooser.random(), side="right")])

    def _restored(self, ids: Mapping[str, list[int]]) -> Example:
        return to_example({name: np.array(ids[name][:length]) for name, length in self._rows.lengths._asdict().items()})

    def _open_readers(self, seed: int) -> tuple[list[Reader], list[float]]:
        split, rates = self._tasks.split, self._tasks.rates
        if sample_fn := self._tasks.custom_sample_fn():

            def open_mixture(seed: int, epochs: int) -> Any:
                datasets = [order.open(seed, None).map(_text_features) for order in self._orders.values()]
                return sample_fn(datasets, rates, seed)

            return [Reader(self._tasks.name, split, open_mixture, seed)], [1.0]
        readers = [Reader(name, split, order.open, seed) for name, order in self._orders.items()]
        return readers, [rate for _, rate in self._drawn]


def position_if_in(saved: Mapping[str, Any] | None, identity: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A saved position, unless it is in other data."""
    if saved and saved["identity"] != identity:
        log.info(f"The run has been reading {_describe(saved['identity'])}. Starting {_describe(identity)}.")
        return None
    return saved


def _text_features(features: Mapping[str, Any]) -> dict[str, Any]:
    """Datasets can only be mixed if they have the same features."""
    return {name: features[name] for name in TEXT_FEATURES if name in features}


def _describe(identity: Mapping[str, Any]) -> str:
    return "{task!r} ({split}, seed {seed})".format(**identity) + " by attribute" * ("grouped" in identity)
