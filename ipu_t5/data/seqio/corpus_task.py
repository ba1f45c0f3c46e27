"""seqio Tasks that make their own examples from plain text."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np

from ipu_t5.core.errors import NotFoundError
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.data.passages import Passage, find_passages, text_files
from ipu_t5.data.postprocessors import with_token_count
from ipu_t5.data.seqio.text_task import register_text_task
from ipu_t5.metrics import token_loss

_SAMPLED_PASSAGES = 64


class CorpusSource(seqio.DataSource):
    """Passages of text, read from disk as they are needed.

    `places(split)` gives files, globs or folders. A `validation_fraction` of the training passages, evenly spread,
    are held out as the validation split. How many examples a split makes depends on the vocabulary and the sequence
    length, so `num_input_examples` is None: `estimate_examples` takes those into account.
    """

    def __init__(self, splits: Iterable[str], places: Callable[[str], Sequence[Path]], validation_fraction: float = 0):
        super().__init__([*splits, *(["validation"] if validation_fraction else [])])
        self._places, self._fraction = places, validation_fraction

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> Sequence[str]:
        return [split]

    def is_available_offline(self, split: str) -> bool:
        try:
            return bool(self._files(split))
        except NotFoundError:
            return False

    def passages(self, split: str) -> list[Passage]:
        passages = find_passages(self._files(split))
        if not self._fraction or split not in ("train", "validation"):
            return passages
        count = max(1, round(len(passages) * self._fraction))
        held_out = {(2 * index + 1) * len(passages) // (2 * count) for index in range(count)}
        return [passage for index, passage in enumerate(passages) if (index in held_out) == (split == "validation")]

    def get_dataset(
        self, split: str = "train", shuffle: bool = True, seed: int | None = None, shard_info: Any = None, **_: Any
    ) -> Any:
        passages = self.passages(split)
        if shard_info:
            passages = passages[shard_info.index :: shard_info.num_shards]
        if shuffle:
            passages = [passages[index] for index in np.random.default_rng(seed).permutation(len(passages))]
        return _dataset(passages)

    def _files(self, split: str) -> list[Path]:
        return text_files(self._places("train" if self._fraction and split == "validation" else split))


def register_corpus_task(name: str, source: CorpusSource, objective: Callable[..., Any]) -> Any:
    """Registers a Task, in place of any Task or Mixture of that name."""
    return register_text_task(name, source, [token_loss], with_token_count, after_tokenizing=[objective])


def estimate_examples(task: Any, split: str, lengths: Mapping[str, int] | None) -> int:
    """Runs the Task on a sample of the passages, and scales by bytes."""
    passages = task.source.passages(split)
    if not passages:
        return 0
    sample = passages[:: max(1, len(passages) // _SAMPLED_PASSAGES)]
    made = sum(1 for _ in task.preprocess_postcache(_dataset(sample), lengths, seed=0))
    return round(made * _bytes(passages) / _bytes(sample))


def _bytes(passages: Sequence[Passage]) -> int:
    return sum(passage.stop - passage.start for passage in passages)


def _dataset(passages: Sequence[Passage]) -> Any:
    """All in TensorFlow's own operations, since an iterator over a Python generator can't be saved."""

    def read(file: Any, place: Any) -> Any:
        start, stop, size = tf.unstack(place)
        return tf.data.FixedLengthRecordDataset(file, stop - start, start, size - stop, buffer_size=stop - start)

    files = tf.constant([passage.file for passage in passages], tf.string)
    places = np.array([passage[1:] for passage in passages], np.int64).reshape(-1, 3)
    texts = tf.data.Dataset.from_tensor_slices((files, places)).flat_map(read)
    return texts.map(lambda text: {"targets": tf.strings.regex_replace(text, "\r\n?", "\n")})
