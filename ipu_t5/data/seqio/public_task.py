"""seqio Tasks over public data sets."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Mapping, Sequence, Union

import numpy as np

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.logging import log
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.data.postprocessors import string_label_to_class_id
from ipu_t5.data.prompts import Record, TextExample
from ipu_t5.data.public_files import Found, PublicSplit
from ipu_t5.data.seqio.text_task import PairSource, is_registered, register_text_task
from ipu_t5.data.tables import Options, Request, RowCache
from ipu_t5.metrics import Metric

PromptFn = Callable[[Record], Union[TextExample, Sequence[TextExample]]]


class PublicSource(seqio.DataSource):
    """Reads a split when it is first needed, and keeps it until its files change.

    Args:
        places: Where each split is.
        prompt: Makes a record into an example, or into a list of them.
        label_words: A classification Task's possible targets, in class order. Other Tasks have none.
        training_prompt: Stands in for `prompt` on the training split.
    """

    is_benchmark = True

    def __init__(
        self,
        places: Mapping[str, PublicSplit],
        prompt: PromptFn,
        label_words: Sequence[str] = (),
        training_prompt: PromptFn | None = None,
    ):
        super().__init__(places)
        self.places, self.label_words = places, tuple(label_words)
        self._prompts = {**dict.fromkeys(places, prompt), "train": training_prompt or prompt}
        self._loaded: dict[str, tuple[str, Any]] = {}

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> Sequence[str]:
        return [split]

    def is_available_offline(self, split: str) -> bool:
        return self.places[split].is_available_offline()

    def num_input_examples(self, split: str) -> int:
        return len(self._columns(split)["inputs"])

    def get_dataset(
        self, split: str = "train", shuffle: bool = True, seed: int | None = None, shard_info: Any = None, **_: Any
    ) -> Any:
        columns = self._columns(split)
        order = np.arange(len(columns["inputs"]))
        if shard_info:
            order = order[shard_info.index :: shard_info.num_shards]
        if shuffle:
            order = np.random.default_rng(seed).permutation(order)
        indices = tf.data.Dataset.from_tensor_slices(order)
        return indices.map(functools.partial(_row, columns))

    def _columns(self, split: str) -> dict[str, Any]:
        found = self.places[split].find()
        version = found.version()
        if split not in self._loaded or self._loaded[split][0] != version:
            self._loaded[split] = version, _tensors(list(self._examples(split, found)))
        return self._loaded[split][1]

    def _examples(self, split: str, found: Found) -> Iterator[TextExample]:
        published_rows = self.places[split].published_rows
        file, rows, is_empty = found.paths[0], 0, True
        try:
            for record in found.read(*found.paths):
                made = self._prompts[split](record)
                for example in [made] if isinstance(made, dict) else made:
                    is_empty = False
                    yield example
                rows += 1
        except UserError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
            raise UserError(
                f"{file}, row {rows + 1} isn't in this data set's layout: {cause}. Use the file as it was published."
            ) from error
        if is_empty:
            raise UserError(f"{file} has no examples. Use the file as it was published.")
        if published_rows not in (None, rows):
            log.warning(
                f"{file} has {rows:,} rows where the published split has {published_rows:,}, "
                "so results can't be compared with published ones."
            )


class LargePublicSource(PublicSource):
    """For sets that may not fit in memory, which are indexed on disk as a user's large file is.

    Examples have only inputs and targets. `name` keeps the index apart from others made of the same files.
    """

    def __init__(self, name: str, places: Mapping[str, PublicSplit], prompt: PromptFn):
        super().__init__(places, prompt)
        self._name, self._pair_source = name, PairSource(places, self.pairs)

    def num_input_examples(self, split: str) -> int:
        return len(self.pairs(split))

    def get_dataset(self, *arguments: Any, **options: Any) -> Any:
        return self._pair_source.get_dataset(*arguments, **options)

    def pairs(self, split: str) -> Sequence[Sequence[str]]:
        found = self.places[split].find()
        version = found.version()
        if split not in self._loaded or self._loaded[split][0] != version:
            rows = ((example["inputs"], example["targets"]) for example in self._examples(split, found))
            request = Request({"inputs": None, "targets": None}, Options())
            store = RowCache([self._name, *found.paths], request, f"The {split!r} split of {self._name!r}")
            self._loaded[split] = version, store.keep(rows, version)
        return self._loaded[split][1]


def register_public_task(
    names: Sequence[str],
    source: PublicSource,
    metrics: Sequence[Metric],
    postprocess: Callable[..., Any] | None = None,
) -> None:
    """Registers the Task under each of the names that is free. Label words become class indices by default."""
    if postprocess is None and source.label_words:
        postprocess = functools.partial(string_label_to_class_id, label_classes=source.label_words)
    for name in names:
        if not is_registered(name):
            register_text_task(name, source, [_if_labelled(metric) for metric in metrics], postprocess)


def _if_labelled(metric: Metric) -> Metric:
    """Most test splits withhold their labels. Their predictions are worth writing, but can't be scored."""

    @functools.wraps(metric)
    def guarded(targets: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, Any]:
        values = (target["value"] if isinstance(target, dict) else target for target in targets)
        return {} if any(value in (-1, []) for value in values) else metric(targets, predictions)

    return guarded


def _tensors(examples: Sequence[TextExample]) -> dict[str, Any]:
    columns = {name: [example[name] for example in examples] for name in examples[0]}
    return {name: _ragged(rows) if isinstance(rows[0], list) else tf.constant(rows) for name, rows in columns.items()}


def _ragged(rows: Sequence[Sequence[str]]) -> Any:
    texts = tf.constant([text for row in rows for text in row], tf.string)
    return tf.RaggedTensor.from_row_lengths(texts, [len(row) for row in rows])


def _row(columns: Mapping[str, Any], index: Any) -> dict[str, Any]:
    return {name: tf.gather(column, index) for name, column in columns.items()}
