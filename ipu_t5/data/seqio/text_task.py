"""seqio Tasks over pairs of text, whose vocabulary is that of the model that reads them."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import numpy as np

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.data.pairs import UserSplits
from ipu_t5.data.seqio import internals
from ipu_t5.data.tables.row_cache import BLOCK_ROWS, RowsOnDisk
from ipu_t5.data.tables.splitting import shuffled
from ipu_t5.data.vocabularies import ModelsOwnVocabulary
from ipu_t5.metrics import Metric

ReadSplit = Callable[[str], Sequence[Sequence[str]]]


class PairSource(seqio.DataSource):
    """`read(split)` returns (input, target) pairs. It is called only when they are needed."""

    def __init__(self, splits: Iterable[str], read: ReadSplit):
        super().__init__(splits)
        self._read = read

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def pairs(self, split: str) -> Sequence[Sequence[str]]:
        return self._read(split)

    def list_shards(self, split: str) -> Sequence[str]:
        return [split]

    def num_input_examples(self, split: str) -> int:
        return len(self._read(split))

    def get_dataset(
        self, split: str = "train", shuffle: bool = True, seed: int | None = None, shard_info: Any = None, **_: Any
    ) -> Any:
        rows = self._read(split)
        if isinstance(rows, RowsOnDisk):
            share = range(shard_info.index, len(rows), shard_info.num_shards) if shard_info else range(len(rows))
            return _streamed(rows, share, shuffle, seed)
        pairs = np.array(rows, dtype=object).reshape(-1, 2)
        if shard_info:
            pairs = pairs[shard_info.index :: shard_info.num_shards]
        if shuffle:  # All of it: seqio's buffer alone would leave a file that is sorted by label mostly sorted.
            pairs = pairs[np.random.default_rng(seed).permutation(len(pairs))]
        inputs, targets = (tf.constant(column, tf.string) for column in pairs.T)
        return tf.data.Dataset.from_tensor_slices({"inputs": inputs, "targets": targets})


def _streamed(pairs: RowsOnDisk, share: range, shuffle: bool, seed: int | None) -> Any:
    """Maps block numbers to rows. Unlike a generator's, such a pipeline's place can be saved and restored at once."""
    order_seed = int(np.random.default_rng().integers(2**30)) if seed is None else int(seed)

    def read_block(start: int) -> np.ndarray:
        positions = np.arange(start, min(start + BLOCK_ROWS, len(share)))
        if shuffle:
            positions = shuffled(positions, len(share), order_seed)
        rows = pairs.take(share.start + share.step * positions)
        return np.array([[text.encode() for text in row] for row in rows], dtype=object)

    def features(start: Any) -> dict[str, Any]:
        block = tf.ensure_shape(tf.numpy_function(read_block, [start], tf.string, stateful=False), [None, 2])
        return {"inputs": block[:, 0], "targets": block[:, 1]}

    return tf.data.Dataset.range(0, len(share), BLOCK_ROWS).map(features).unbatch()


class CheckedSource(PairSource):
    """One that a user may register again, and whose splits are all read before training."""

    def check(self) -> None:
        for split in self.splits:
            self._read(split)


class UserSource(CheckedSource):
    """The files and lists that were given to `add_task`."""

    def __init__(self, splits: UserSplits):
        super().__init__(splits.names, splits.pairs)
        self.user_splits = splits

    def arguments(self) -> dict[str, Any] | None:
        """`add_task`'s arguments other than `name` and `metrics`, or None if a source is in memory."""
        return self.user_splits.arguments()


def with_pairs(task: Any, read: ReadSplit) -> Any:
    """A copy of a Task whose source has `pairs`, which reads these instead."""
    return internals.with_source(task, PairSource(task.splits, read))


def register_text_task(
    name: str,
    source: Any,
    metrics: Sequence[Metric],
    postprocess: Callable[..., Any] | None = None,
    after_tokenizing: Sequence[Callable[..., Any]] = (),
) -> Any:
    """Registers a Task, in place of any Task or Mixture of that name."""
    feature = seqio.Feature(ModelsOwnVocabulary())
    try:
        task = seqio.Task(
            name,
            source,
            output_features={"inputs": feature, "targets": feature},
            preprocessors=[seqio.preprocessors.tokenize, *after_tokenizing, seqio.preprocessors.append_eos_after_trim],
            postprocess_fn=postprocess,
            metric_fns=metrics,
        )
        _ = task.metric_fns  # Makes seqio check their signatures now.
    except ValueError as error:
        raise UserError(first_line(error)) from None
    seqio.MixtureRegistry.remove(name)
    seqio.TaskRegistry.remove(name)
    seqio.TaskRegistry.add_provider(name, task)
    return task


def is_registered(name: str) -> bool:
    return name in seqio.TaskRegistry.names() or name in seqio.MixtureRegistry.names()
