"""This library's seqio `DataSource`s, and the functions that register Tasks over them.

A source holds a `Dataset`, plain text for an unsupervised objective, or a public data set. Its Task takes its
vocabulary from the model that reads it.
"""

from __future__ import annotations

import abc
import functools
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence, Union

import numpy as np

from ipu_t5.core.errors import NotFoundError, UserError, first_line
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import shuffled_indices
from ipu_t5.core.tensorflow import building_dataset, no_autograph, seqio, tf
from ipu_t5.data.dataset import TableProvider
from ipu_t5.data.held_out import SplitRecord
from ipu_t5.data.passages import Passage, find_passages, find_text_files
from ipu_t5.data.postprocessors import string_label_to_class_id, with_token_count
from ipu_t5.data.prompts import Record, TextExample
from ipu_t5.data.public_datasets import PublicSplit, SplitFiles
from ipu_t5.data.seqio import internals
from ipu_t5.data.table_task import TableTask
from ipu_t5.data.tables import ColumnRequest, Options, RowCache
from ipu_t5.data.tables.row_cache import BLOCK_ROWS, RowsOnDisk, mapped, take
from ipu_t5.data.texts import TEXT_FEATURES, references_of
from ipu_t5.data.vocabularies import ModelsOwnVocabulary
from ipu_t5.metrics import Metric, token_loss
from ipu_t5.tokenizers.vocabulary import Vocabulary

Columns = Mapping[str, Union[tf.Tensor, tf.RaggedTensor]]
PromptFn = Callable[[Record], Union[TextExample, Sequence[TextExample]]]

ATTRIBUTE_FEATURE = "attribute"
_SAMPLED_PASSAGES = 64


class RowOrder(NamedTuple):
    """Which rows of a split seqio asks for, and in what order."""

    shuffle: bool
    seed: int | None
    shard_info: seqio.ShardInfo | None

    def shard(self, count: int) -> range:
        """The indices of the shard's rows, of `count` in all."""
        return range(self.shard_info.index, count, self.shard_info.num_shards) if self.shard_info else range(count)

    def indices(self, count: int) -> np.ndarray:
        """The shard's indices, in the order to read them.

        All are shuffled: seqio's buffer alone would leave a file that is sorted by label mostly sorted.
        """
        shard = self.shard(count)
        indices = np.arange(shard.start, shard.stop, shard.step)
        return np.random.default_rng(self.seed).permutation(indices) if self.shuffle else indices


class RandomAccessSource(seqio.DataSource):
    """A source whose rows can be fetched by index, so that it can shard and shuffle a whole split."""

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> Sequence[str]:
        return [split]

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **_: Any,
    ) -> tf.data.Dataset:
        return self._dataset(split, RowOrder(shuffle, seed, shard_info))

    @abc.abstractmethod
    def _dataset(self, split: str, order: RowOrder) -> tf.data.Dataset:
        """The split's rows, in that order."""


class DatasetSource(RandomAccessSource):
    """The source through which seqio reads a `Dataset`. `Model` reads the `Dataset` itself, wherever it can.

    Args:
        dataset: Whose rows it gives, as its files are at the time. A row with several references gives its first.
        opened: Gives these rows instead: those of one call of a `Model`, without what its run holds out.
        cut_to: A vocabulary and a length, to which templated inputs are then shortened field by field.
    """

    def __init__(
        self, dataset: TableProvider, opened: TableTask | None = None, cut_to: tuple[Vocabulary, int] | None = None
    ):
        super().__init__(dataset.splits)
        self.dataset = dataset
        self.task: seqio.Task | None = None  # The one that was made for it, as against one that a user has derived.
        self._opened = opened
        self._cut_to = cut_to

    def pairs(self, split: str) -> Sequence[Sequence[str]]:
        return mapped(self._open().pairs(split), lambda pair: (pair[0], references_of(pair[1])[0]))

    def num_input_examples(self, split: str) -> int:
        return self._open().known_size(split)

    def _open(self) -> TableTask:
        return self._opened or self.dataset.open(SplitRecord())

    def _dataset(self, split: str, order: RowOrder) -> tf.data.Dataset:
        table = self._open()
        pairs, attributes = table.pairs(split), table.attributes(split)

        def take_rows(positions: np.ndarray) -> list[list[str]]:
            rows = [[text, references_of(target)[0]] for text, target in take(pairs, positions)]
            for row, position in zip(rows, positions.tolist() if self._cut_to else ()):
                row[0] = (self._cut_to and table.shortened_inputs(split, position, *self._cut_to)) or row[0]
            for row, attribute in zip(rows, take(attributes, positions) if attributes else ()):
                row.append(str(attribute))
            return rows

        rows = RowsOnDisk(len(pairs), take_rows)
        names = (*TEXT_FEATURES, ATTRIBUTE_FEATURE) if attributes else TEXT_FEATURES
        dataset = _texts_dataset(rows if isinstance(pairs, RowsOnDisk) else list(rows), order, names)
        return dataset.map(_with_numeric_attribute) if attributes and not isinstance(attributes[0], str) else dataset


@no_autograph
def _with_numeric_attribute(row: Columns) -> Columns:
    return {**row, ATTRIBUTE_FEATURE: tf.strings.to_number(row[ATTRIBUTE_FEATURE], tf.int64)}


def _texts_dataset(rows: Sequence[Sequence[str]], order: RowOrder, names: Sequence[str]) -> tf.data.Dataset:
    """Rows of texts, as features with these names."""
    if isinstance(rows, RowsOnDisk):
        return _streamed_dataset(rows, order, names)
    ordered = np.array(rows, dtype=object).reshape(-1, len(names))[order.indices(len(rows))]
    return tf.data.Dataset.from_tensor_slices(
        {n: tf.constant(column, tf.string) for n, column in zip(names, ordered.T)}
    )


def _streamed_dataset(rows: RowsOnDisk, order: RowOrder, names: Sequence[str]) -> tf.data.Dataset:
    """Maps block numbers to rows. Unlike a generator's, such a pipeline's place can be saved and restored at once."""
    shard = order.shard(len(rows))
    seed = int(np.random.default_rng().integers(2**30)) if order.seed is None else int(order.seed)

    def read_block(start: int) -> np.ndarray:
        positions = np.arange(start, min(start + BLOCK_ROWS, len(shard)))
        if order.shuffle:
            positions = shuffled_indices(positions, len(shard), seed)
        block = rows.take(shard.start + shard.step * positions)
        return np.array([[text.encode() for text in row] for row in block], dtype=object)

    def features(start: tf.Tensor) -> dict[str, tf.Tensor]:
        block = tf.ensure_shape(tf.numpy_function(read_block, [start], tf.string, stateful=False), [None, len(names)])
        return {name: block[:, column] for column, name in enumerate(names)}

    return tf.data.Dataset.range(0, len(shard), BLOCK_ROWS).map(features).unbatch()


def text_task(
    name: str,
    source: seqio.DataSource,
    metrics: Sequence[Metric],
    postprocess: Callable[..., Any] | None = None,
    after_tokenizing: Sequence[internals.Preprocessor] = (),
) -> seqio.Task:
    """Makes a Task that tokenizes with the model's vocabulary."""
    feature = seqio.Feature(ModelsOwnVocabulary())
    try:
        return seqio.Task(
            name,
            source,
            output_features={"inputs": feature, "targets": feature},
            preprocessors=[seqio.preprocessors.tokenize, *after_tokenizing, seqio.preprocessors.append_eos_after_trim],
            postprocess_fn=postprocess,
            metric_fns=metrics,
        )
    except ValueError as error:
        raise UserError(first_line(error)) from None


def replace_registered(provider: seqio.Task | seqio.Mixture) -> seqio.Task | seqio.Mixture:
    """Registers a Task or a Mixture, in place of any of its name, and returns it."""
    seqio.MixtureRegistry.remove(provider.name)
    seqio.TaskRegistry.remove(provider.name)
    registry = seqio.TaskRegistry if isinstance(provider, seqio.Task) else seqio.MixtureRegistry
    registry.add_provider(provider.name, provider)
    return provider


def is_registered(name: str) -> bool:
    """Whether a Task or a Mixture has this name."""
    return name in seqio.TaskRegistry.names() or name in seqio.MixtureRegistry.names()


class CorpusSource(RandomAccessSource):
    """A source of passages of plain text, which are read from disk as they are needed.

    `paths(split)` gives files, globs or folders. A `validation_fraction` of the training passages, evenly spread,
    are held out as the validation split. How many examples a split makes depends on the vocabulary and the sequence
    length, so `num_input_examples` is None: `estimate_examples` takes those into account.
    """

    def __init__(self, splits: Iterable[str], paths: Callable[[str], Sequence[Path]], validation_fraction: float = 0):
        super().__init__([*splits, "validation"] if validation_fraction else splits)
        self._paths = paths
        self._fraction = validation_fraction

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

    def _dataset(self, split: str, order: RowOrder) -> tf.data.Dataset:
        passages = self.passages(split)
        return _passages_dataset([passages[index] for index in order.indices(len(passages))])

    def _files(self, split: str) -> list[Path]:
        return find_text_files(self._paths("train" if self._fraction and split == "validation" else split))


def register_corpus_task(name: str, source: CorpusSource, objective: internals.Preprocessor) -> seqio.Task:
    """Registers an unsupervised Task, in place of any Task or Mixture of that name."""
    return replace_registered(text_task(name, source, [token_loss], with_token_count, after_tokenizing=[objective]))


def estimate_examples(task: seqio.Task, split: str, lengths: Mapping[str, int] | None) -> int:
    """Estimates the examples in an unsupervised Task's split, from a sample of its passages, scaled by bytes."""
    passages = task.source.passages(split)
    if not passages:
        return 0
    sample = passages[:: max(1, len(passages) // _SAMPLED_PASSAGES)]
    with building_dataset():
        examples = task.preprocess_postcache(_passages_dataset(sample), lengths, seed=0)
    return round(sum(1 for _ in examples) * _total_bytes(passages) / _total_bytes(sample))


def _total_bytes(passages: Sequence[Passage]) -> int:
    return sum(passage.stop - passage.start for passage in passages)


def _passages_dataset(passages: Sequence[Passage]) -> tf.data.Dataset:
    """Reads the passages with TensorFlow's own operations, since an iterator over a Python generator can't be saved."""

    def read(file: tf.Tensor, span: tf.Tensor) -> tf.data.Dataset:
        start, stop, size = tf.unstack(span)
        return tf.data.FixedLengthRecordDataset(file, stop - start, start, size - stop, buffer_size=stop - start)

    files = tf.constant([passage.file for passage in passages], tf.string)
    spans = np.array([passage[1:] for passage in passages], np.int64).reshape(-1, 3)
    texts = tf.data.Dataset.from_tensor_slices((files, spans)).flat_map(read)
    return texts.map(no_autograph(lambda text: {"targets": tf.strings.regex_replace(text, "\r\n?", "\n")}))


class PublicSource(RandomAccessSource):
    """The source of a public data set. It reads a split when it is first needed, and keeps it until its files change.

    Args:
        locations: Where each split's files are.
        prompt: Makes a record into an example, or into a list of them.
        label_words: A classification Task's possible targets, in class order. Other Tasks have none.
        training_prompt: Stands in for `prompt` on the training split.
    """

    is_benchmark = True

    def __init__(
        self,
        locations: Mapping[str, PublicSplit],
        prompt: PromptFn,
        label_words: Sequence[str] = (),
        training_prompt: PromptFn | None = None,
    ):
        super().__init__(locations)
        self._locations = locations
        self.label_words = tuple(label_words)
        self._prompts = {**dict.fromkeys(locations, prompt), "train": training_prompt or prompt}
        self._loaded: dict[str, tuple[str, Any]] = {}

    def is_available_offline(self, split: str) -> bool:
        return self._locations[split].is_available_offline()

    def num_input_examples(self, split: str) -> int:
        return int(self._columns(split)["inputs"].shape[0])

    def _dataset(self, split: str, order: RowOrder) -> tf.data.Dataset:
        columns = self._columns(split)
        indices = tf.data.Dataset.from_tensor_slices(order.indices(int(columns["inputs"].shape[0])))
        return indices.map(functools.partial(_gather_row, columns))

    def _columns(self, split: str) -> Columns:
        files = self._locations[split].find()
        version = f"{files.version()} {tf.executing_eagerly()}"  # A graph's constants are of no use outside it.
        if split not in self._loaded or self._loaded[split][0] != version:
            self._loaded[split] = version, _to_columns(list(self._examples(split, files)))
        return self._loaded[split][1]

    def _examples(self, split: str, files: SplitFiles) -> Iterator[TextExample]:
        published_rows = self._locations[split].published_rows
        file = files.paths[0]
        rows = 0
        is_empty = True
        try:
            for record in files.read(*files.paths):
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
    """The source of a public data set that may not fit in memory, which is indexed on disk as a user's large file is.

    Examples have only inputs and targets. `name` keeps the index apart from others made of the same files.
    """

    def __init__(self, name: str, locations: Mapping[str, PublicSplit], prompt: PromptFn):
        super().__init__(locations, prompt)
        self._name = name

    def num_input_examples(self, split: str) -> int:
        return len(self.pairs(split))

    def pairs(self, split: str) -> Sequence[Sequence[str]]:
        files = self._locations[split].find()
        version = files.version()
        if split not in self._loaded or self._loaded[split][0] != version:
            rows = ((example["inputs"], example["targets"]) for example in self._examples(split, files))
            request = ColumnRequest({"inputs": None, "targets": None}, Options())
            cache = RowCache([self._name, *files.paths], request, f"The {split!r} split of {self._name!r}")
            self._loaded[split] = version, cache.keep(rows, version).rows
        return self._loaded[split][1]

    def _dataset(self, split: str, order: RowOrder) -> tf.data.Dataset:
        return _texts_dataset(self.pairs(split), order, TEXT_FEATURES)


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
            replace_registered(text_task(name, source, [_if_labelled(metric) for metric in metrics], postprocess))


def _if_labelled(metric: Metric) -> Metric:
    """Wraps a metric so that it gives nothing for unlabelled targets. Most test splits withhold their labels."""

    @functools.wraps(metric)
    def guarded(targets: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, Any]:
        values = (target["value"] if isinstance(target, dict) else target for target in targets)
        return {} if any(value in (-1, []) for value in values) else metric(targets, predictions)

    return guarded


def _to_columns(examples: Sequence[TextExample]) -> Columns:
    columns = {name: [example[name] for example in examples] for name in examples[0]}
    return {name: _ragged(rows) if isinstance(rows[0], list) else tf.constant(rows) for name, rows in columns.items()}


def _ragged(rows: Sequence[Sequence[str]]) -> tf.RaggedTensor:
    texts = tf.constant([text for row in rows for text in row], tf.string)
    return tf.RaggedTensor.from_row_lengths(texts, [len(row) for row in rows])


def _gather_row(columns: Columns, index: tf.Tensor) -> dict[str, tf.Tensor]:
    return {name: tf.gather(column, index) for name, column in columns.items()}
