"""`TaskReader`: reading a seqio Task's examples without end, from a position that can be saved and restored."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from ipu_t5.core.batch import Example
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import derive_seed
from ipu_t5.core.tensorflow import iterating, tf
from ipu_t5.data.eval_set import empty_split_error
from ipu_t5.data.protocol import Reader
from ipu_t5.data.seqio.reading import (
    REPLAY_LIMIT,
    read_iterator,
    reading_errors,
    to_example,
    with_checkpoint_options,
    write_iterator,
)
from ipu_t5.data.seqio.shuffling import TaskShuffler
from ipu_t5.data.texts import TEXT_FEATURES
from ipu_t5.tokenizers.vocabulary import Vocabulary

OpenDataset = Callable[[int, int], tf.data.Dataset]  # Takes a seed and a number of epochs.


class TaskReader(Reader):
    """The `Reader` of a `tf.data` pipeline. `shufflers` are those that `open_dataset` reads through.

    It reads in passes, each with its own seed, so that a position is just a pass and an offset. Returning to one
    replays at most a pass, however long the run has been. Deep in a long pass even that is avoided, by saving
    TensorFlow's iterator, unless the source is a Python generator.
    """

    def __init__(
        self,
        name: str,
        split: str,
        open_dataset: OpenDataset,
        shufflers: Sequence[TaskShuffler],
        epoch_size: int | None,
        seed: int,
        vocabulary: Vocabulary,
    ):
        self.name = name
        self.epoch_size = epoch_size
        self._split = split
        self._open_dataset = open_dataset
        self._shufflers = {shuffler.task.name: shuffler for shuffler in shufflers}
        self._seed = seed
        self._vocabulary = vocabulary
        self._pass = 0
        self._epochs = 1  # In this pass.
        self._offset = 0  # The examples read of this pass.
        self._iterator: tf.data.Iterator | None = None
        self._open_iterators = contextlib.ExitStack()
        self._first: Example | None = None  # Read at the start, so that a Task that can't be read fails then.
        self._last: Example | None = None
        self._can_save_iterator = True

    def start(self, saved: Mapping[str, Any] | None, buffers: Path | None, is_same_data: bool) -> None:
        orders = saved.get("orders", {}) if saved else {}
        for name, shuffler in self._shufflers.items():
            order = orders.get(name) if is_same_data else None
            shuffler.start(order, buffers / order["file"] if buffers and order else None)
        if saved:
            self.seek((saved["pass"], saved["epochs"], saved["offset"], saved["examples_read"]))
            self.epoch_size = saved["epoch_size"] or self.epoch_size
            used_windows = {name for name, order in orders.items() if order["uses_windows"]}
            if all(shuffler.uses_windows == (name in used_windows) for name, shuffler in self._shufflers.items()):
                if buffers and saved["has_iterator"]:
                    self._read_iterator(buffers / saved["file"])
                return
            log.info(f"The rows of {self.name!r} are now shuffled in another way, so a new epoch begins.")
            self._start_next_pass()
        self._first = self._read()

    def __next__(self) -> Example:
        self._last = self._first or self._read()
        self._first = None
        self._offset += 1
        self.examples_read += 1
        return self._last

    def read_last_again(self) -> Example:
        if self._last:
            return self._last
        self.seek((self._pass, self._epochs, max(self._offset - 1, 0), self.examples_read - 1))
        return next(self)

    def tell(self) -> tuple[int, int, int, int]:
        return self._pass, self._epochs, self._offset, self.examples_read

    def seek(self, position: tuple[int, int, int, int]) -> None:
        self._pass, self._epochs, self._offset, self.examples_read = position
        self._first = self._last = None
        self._close_iterator()

    def save(self, prefix: Path) -> dict[str, Any]:
        files = {name: f"source_{index}_{prefix.name}" for index, name in enumerate(self._shufflers)}
        # First, since reading ahead may move on to a later window than the one that the iterator needs.
        orders = {name: {**self._shufflers[name].save(prefix.with_name(f)), "file": f} for name, f in files.items()}
        return {
            **dict(zip(("pass", "epochs", "offset", "examples_read"), self.tell())),
            "epoch_size": self.epoch_size,
            "orders": orders,
            "file": prefix.name,
            "has_iterator": self._offset > REPLAY_LIMIT and self._write_iterator(prefix),
        }

    def close(self) -> None:
        self._close_iterator()
        for shuffler in self._shufflers.values():
            shuffler.close()

    def _start_next_pass(self) -> None:
        self._pass += 1
        self._offset = 0
        self._close_iterator()

    def _close_iterator(self) -> None:
        self._iterator = None
        self._open_iterators.close()

    def _read(self) -> Example:
        with reading_errors(self.name, self._split):
            while (features := next(self._open_iterator(), None)) is None:
                if self._offset == 0:
                    raise empty_split_error(self.name, self._split)
                self.epoch_size = max(1, self._offset // self._epochs)
                self._epochs = max(1, REPLAY_LIMIT // self.epoch_size)
                self._start_next_pass()
            if "targets" not in features:
                raise ValueError("its examples have no targets to train on.")
            return to_example(
                {name: features[name].numpy() for name in TEXT_FEATURES if name in features}, self._vocabulary
            )

    def _open_iterator(self) -> tf.data.Iterator:
        if self._iterator is None:
            if self._offset > REPLAY_LIMIT:
                log.info(f"Replaying {self._offset:,} examples of {self.name!r} to find the place.")
            # Not `Dataset.skip`: a saved iterator only restores into the very pipeline that it came from.
            iterator = self._open_iterators.enter_context(iterating(self._dataset()))
            for _ in zip(range(self._offset), iterator):
                pass
            self._iterator = iterator
        return self._iterator

    def _dataset(self) -> tf.data.Dataset:
        return with_checkpoint_options(self._open_dataset(derive_seed(self._seed, self.name, self._pass), self._epochs))

    def _write_iterator(self, prefix: Path) -> bool:
        """Saves the iterator, with the last example, which a packed run may yet need. Returns whether it could."""
        if self._iterator is None or self._last is None or not self._can_save_iterator:
            return False
        self._can_save_iterator = write_iterator(self._iterator, prefix)
        if self._can_save_iterator:
            tokens = {name: getattr(self._last, name).tolist() for name in TEXT_FEATURES}
            prefix.with_suffix(".json").write_text(json.dumps(tokens))
        return self._can_save_iterator

    def _read_iterator(self, prefix: Path) -> None:
        """Takes up what `_write_iterator` saved. Whatever is missing or damaged is had by replaying instead."""
        with reading_errors(self.name, self._split):
            iterator = self._open_iterators.enter_context(iterating(self._dataset()))
        if read_iterator(iterator, prefix):
            self._iterator = iterator
            with contextlib.suppress(OSError, ValueError):
                tokens = json.loads(prefix.with_suffix(".json").read_text())
                self._last = to_example({name: np.array(ids) for name, ids in tokens.items()}, self._vocabulary)
