"""Reading one Task's examples without end, from a position that can be saved and restored."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from ipu_t5.core.batch import Example
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import derive_seed
from ipu_t5.core.tensorflow import iterating, tf
from ipu_t5.data.seqio.task_set import TEXT_FEATURES, empty_split_error, reading_errors, to_example

# About a second's worth. Starting a pass costs as much as reading a thousand examples, so small Tasks put several
# epochs in one; and up to this far into a pass, replaying is simpler than keeping TensorFlow's iterator.
REPLAY_LIMIT = 5000

OpenDataset = Callable[[int, int], tf.data.Dataset]  # Takes a seed and a number of epochs.


class TaskReader:
    """An endless, resumable iterator over one Task's examples.

    It reads in passes, each with its own seed, so that a position is just a pass and an offset. Returning to one
    replays at most a pass, however long the run has been. Deep in a long pass even that is avoided, by saving
    TensorFlow's iterator, unless the source is a Python generator.
    """

    def __init__(self, name: str, split: str, open_dataset: OpenDataset, seed: int):
        self.name = name
        self._split = split
        self._open_dataset = open_dataset
        self._seed = seed
        self._pass = 0
        self._epochs = 1  # In this pass.
        self._offset = 0  # The examples read of this pass.
        self.examples_read = 0
        self.epoch_size: int | None = None  # Known once a pass has ended.
        self._iterator: tf.data.Iterator | None = None
        self._open_iterators = contextlib.ExitStack()
        self._ahead: list[Example] = []
        self._can_save_iterator = True

    def check(self) -> None:
        """Fails now, if the first example can't be read. That example is kept for the first call to `next`."""
        self._ahead = [self._read()]

    def __iter__(self) -> Iterator[Example]:
        return self

    def __next__(self) -> Example:
        example = self._ahead.pop() if self._ahead else self._read()
        self._offset += 1
        self.examples_read += 1
        return example

    def save(self, prefix: Path) -> dict[str, Any]:
        """Returns the position. It may write files whose names begin with `prefix`."""
        has_iterator = self._offset > REPLAY_LIMIT and self._can_save_iterator and self._write_iterator(prefix)
        position = {"pass": self._pass, "epochs": self._epochs, "offset": self._offset, "has_iterator": has_iterator}
        return {**position, "examples_read": self.examples_read, "epoch_size": self.epoch_size}

    def restore(self, position: Mapping[str, Any], prefix: Path | None) -> None:
        """Returns to a position that `save` gave. Without a `prefix`, any saved iterator is passed over."""
        self._pass = position["pass"]
        self._epochs = position["epochs"]
        self._offset = position["offset"]
        self.examples_read = position["examples_read"]
        self.epoch_size = position["epoch_size"]
        if prefix and position["has_iterator"]:
            with reading_errors(self.name, self._split):
                iterator = self._open_iterators.enter_context(iterating(self._dataset()))
            if read_iterator(iterator, prefix):
                self._iterator = iterator

    def start_next_pass(self) -> None:
        self._pass += 1
        self._offset = 0
        self.close()

    def close(self) -> None:
        self._iterator = None
        self._open_iterators.close()

    def _read(self) -> Example:
        with reading_errors(self.name, self._split):
            while (features := next(self._open_iterator(), None)) is None:
                if self._offset == 0:
                    raise empty_split_error(self.name, self._split)
                self.epoch_size = max(1, self._offset // self._epochs)
                self._epochs = max(1, REPLAY_LIMIT // self.epoch_size)
                self.start_next_pass()
        return to_example({name: features[name].numpy() for name in TEXT_FEATURES if name in features})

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
        self._can_save_iterator = write_iterator(self._open_iterator(), prefix)
        return self._can_save_iterator


def with_checkpoint_options(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The dataset, with the options that let its iterator be saved, and go on in the same order."""
    options = tf.data.Options()
    options.deterministic = True
    # The SentencePiece op counts as stateful, though it only holds the vocabulary.
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    return dataset.with_options(options)


def write_iterator(iterator: tf.data.Iterator, prefix: Path) -> bool:
    """Saves an iterator's state. Returns False, and leaves no file, if TensorFlow can't."""
    try:
        tf.train.Checkpoint(iterator=iterator).write(str(prefix))
    except tf.errors.OpError:
        for partial in prefix.parent.glob(f"{prefix.name}[._]*"):
            if partial.is_dir():
                shutil.rmtree(partial)
            else:
                partial.unlink()
        return False
    return True


def read_iterator(iterator: tf.data.Iterator, prefix: Path) -> bool:
    """Restores an iterator's state. Returns False, with the iterator spoilt, if the files are missing or don't fit."""
    try:
        tf.train.Checkpoint(iterator=iterator).read(str(prefix)).assert_consumed()
    except (tf.errors.OpError, IndexError, AssertionError):
        return False
    return True
