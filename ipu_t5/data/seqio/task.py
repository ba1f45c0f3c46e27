"""`SeqioTask`: a seqio Task behind the data set protocol."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Mapping, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.tensorflow import no_autograph, quiet_seqio, seqio, tf
from ipu_t5.data.eval_set import EvalSet, metric_parameters
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.data.protocol import AttributePart, Reader, Task
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.attribute_feature import count_attributes, stage_before_tokenizing
from ipu_t5.data.seqio.attribute_rows import AttributeRows, filtered_task
from ipu_t5.data.seqio.data_sources import CorpusSource, DatasetSource, estimate_examples
from ipu_t5.data.seqio.eval_set import SeqioEvalSet
from ipu_t5.data.seqio.reading import (
    accepting_seed,
    cardinality,
    check_features,
    has_ready_made_ids,
    is_benchmark,
    is_cached,
    known_size,
    prepare_task,
    read_task,
    reading_errors,
)
from ipu_t5.data.seqio.shuffling import TaskShuffler
from ipu_t5.data.seqio.task_reader import TaskReader
from ipu_t5.data.seqio.task_texts import SeqioTexts, features_without_eos, is_finite, longest_texts, takes_lengths
from ipu_t5.data.table_task import TableTask, fingerprint_of
from ipu_t5.data.texts import TEXT_FEATURES, LongestTexts, Pair, TaskTexts
from ipu_t5.data.vocabularies import ModelsOwnVocabulary, from_seqio
from ipu_t5.tokenizers.vocabulary import Vocabulary


class SeqioTask(Task):
    """A seqio Task, read through `tf.data`. If its source is a `Dataset`, `table` is that as this call reads it."""

    def __init__(self, task: seqio.Task, table: TableTask | None = None):
        check_features(task)
        for metric in internals.metric_functions(task):
            metric_parameters(metric)
        self._task = internals.with_source(task, DatasetSource(task.source.dataset, table)) if table else task
        self._table = table
        self.name = task.name
        self.splits = task.splits
        self.has_metrics = bool(task.metric_objs)
        self.is_benchmark = table.is_benchmark if table else is_benchmark(task)
        self.takes_lengths = takes_lengths(task)
        self.hides_spans = any(_name_of(step) in ("span_corruption", "iid_denoising") for step in task.preprocessors)
        self.label_words = getattr(table or task.source, "label_words", None)
        if table:
            self.template = table.template
            self.attribute_splits = table.attribute_splits

    def for_model(self, vocabulary: Vocabulary, lengths: Mapping[str, int] | None = None) -> seqio.Task:
        """A copy of the Task that tokenizes with `vocabulary`, and accepts a seed. It will be cut to any `lengths`."""
        task = prepare_task(self._task, vocabulary)
        if self._table and lengths:
            source = DatasetSource(task.source.dataset, self._table, (vocabulary, lengths["inputs"]))
            return internals.with_source(task, source)
        return task

    def own_vocabulary(self) -> Vocabulary | None:
        features = [
            self._task.output_features[name] for name in TEXT_FEATURES[::-1] if name in self._task.output_features
        ]
        if all(map(has_ready_made_ids, features)):
            return max((from_seqio(feature.vocabulary) for feature in features), key=lambda own: own.size)
        own = (feature.vocabulary for feature in features if not has_ready_made_ids(feature))
        return next((from_seqio(each) for each in own if not isinstance(each, ModelsOwnVocabulary)), None)

    def features_without_eos(self, split: str, vocabulary: Vocabulary) -> list[str]:
        return features_without_eos(self.for_model(vocabulary), split, vocabulary.eos_id)

    def hold_out(self) -> None:
        if self._table:
            self._table.hold_out()

    def record_training(self, split: str) -> None:
        if self._table:
            self._table.record_training(split)

    def check(self) -> None:
        if self._table:
            self._table.check()

    def known_size(self, split: str) -> int | None:
        with reading_errors(self.name, split):
            return known_size(self._task, split)

    def count(self, split: str, lengths: Mapping[str, int] | None = None, must_end: bool = False) -> int:
        is_corpus = isinstance(self._task.source, CorpusSource)
        if must_end and not is_corpus and (self.takes_lengths or not is_finite(accepting_seed(self._task), split)):
            cause = "makes its examples to fit the lengths" if self.takes_lengths else "doesn't state its size"
            remedy = "" if self.takes_lengths else ", or give its source num_input_examples"
            raise UserError(f"{self.name!r} {cause}, so there is no telling how long an epoch is. Give steps{remedy}.")
        return count_examples(self._task, split, lengths)

    def fingerprint(self, split: str) -> str:
        """A hash of as much of the data as can be had without reading much."""
        if self._table:
            return self._table.fingerprint(split)
        source = self._task.source
        facts: list[Any] = [self.known_size(split)]
        with reading_errors(self.name, split):
            if is_cached(self._task):  # Its source may not be on this machine.
                facts += sorted(self._task.get_cached_stats(split).items())
            elif (pairs := self.pairs(split)) is not None:
                stride = 1 if isinstance(pairs, list) else max(1, len(pairs) // 200)  # Those on disk are sampled.
                facts += [tuple(pairs[index]) for index in range(0, len(pairs), stride)]
            elif hasattr(source, "passages"):
                facts += source.passages(split)
            elif isinstance(source, seqio.FileDataSource):
                facts += [(file, tf.io.gfile.stat(file).length) for file in map(str, source.list_shards(split))]
        return fingerprint_of(facts)

    def pairs(self, split: str) -> Sequence[Pair] | None:
        return self._task.source.pairs(split) if hasattr(self._task.source, "pairs") else None

    def texts(
        self, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int], limit: int | None = None
    ) -> TaskTexts:
        return SeqioTexts(self.for_model(vocabulary), split, lengths, limit)

    def longest_texts(self, split: str, vocabulary: Vocabulary) -> LongestTexts:
        return longest_texts(self.for_model(vocabulary), split, self.attribute_splits is not None)

    def longest_examples(self, split: str, vocabulary: Vocabulary) -> Lengths:
        task = self.for_model(vocabulary)
        longest = Lengths(0, 0)
        with reading_errors(self.name, split):
            for features in read_task(task, split, None, shuffle=False, seed=0).as_numpy_iterator():
                longest = Lengths(*map(max, longest, (len(features.get(name, ())) for name in Lengths._fields)))
        return longest

    def reader(self, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int], seed: int) -> Reader:
        shuffler = TaskShuffler(self.for_model(vocabulary, lengths), split, lengths)
        return TaskReader(self.name, split, shuffler.open, [shuffler], self.known_size(split), seed, vocabulary)

    def attribute_counts(self, split: str, vocabulary: Vocabulary, limit: int | None = None) -> Mapping[Attribute, int]:
        return count_attributes(self.for_model(vocabulary), split, limit)

    def by_attribute(
        self, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int], seed: int, resources: contextlib.ExitStack
    ) -> dict[Attribute, AttributePart]:
        task = whole = self.for_model(vocabulary, lengths)
        shuffler = TaskShuffler(task, split, lengths)
        resources.callback(shuffler.close)
        may_be_endless = stage_before_tokenizing(task, split, lengths, seed).may_be_endless
        if task.shuffle_buffer_size is not None and shuffler.shuffles_without_seed():
            with reading_errors(self.name, split):  # An attribute's rows are shuffled by their numbers.
                task = shuffler.shuffled_task(seed, 1)
        rows = AttributeRows(task, split, lengths, seed, may_be_endless)
        resources.callback(rows.close)
        counts = rows.read()
        parts = {}
        for attribute, count in counts.items():
            own = (
                rows.task_of(attribute) if rows.is_whole else filtered_task(whole, split, lengths, attribute, [*counts])
            )
            shuffler = TaskShuffler(own, split, lengths)
            shufflers, size = ([], count) if rows.is_whole else ([shuffler], None)  # The file's are shuffled already.
            open_reader = functools.partial(
                TaskReader, self.name, split, shuffler.open, shufflers, size, vocabulary=vocabulary
            )
            parts[attribute] = AttributePart(open_reader, count)
        return parts

    def eval_set(
        self, split: str, vocabulary: Vocabulary, sequence_length: Mapping[str, int] | None, limit: int | None = None
    ) -> EvalSet:
        return SeqioEvalSet(self.for_model(vocabulary, sequence_length), split, vocabulary, sequence_length, limit)


def _name_of(step: internals.Preprocessor) -> str:
    return getattr(getattr(step, "func", step), "__name__", "")


def count_examples(task: seqio.Task, split: str, lengths: Mapping[str, int] | None = None) -> int:
    """The rows in one epoch, or 0 without that split. For plain text it is an estimate, by default at length 512."""
    if split not in task.splits:
        return 0
    with reading_errors(task.name, split), quiet_seqio():
        if isinstance(task.source, CorpusSource):
            return estimate_examples(task, split, lengths)
        if is_cached(task):
            return known_size(task, split) or 0
        with contextlib.suppress(KeyError):  # It was given the sizes of other splits only.
            if (stated := task.num_input_examples(split)) is not None:
                return int(stated)
        return _count_by_reading(task, split)


@functools.lru_cache(maxsize=1024)
def _count_by_reading(task: seqio.Task, split: str) -> int:
    dataset = task.source.get_dataset(split=split, shuffle=False)
    count = cardinality(dataset)
    if count == tf.data.INFINITE_CARDINALITY:
        raise UserError(f"{task.name!r} never ends, so it has no size. Give it a rate, as in ({task.name!r}, 1000).")
    if count == tf.data.UNKNOWN_CARDINALITY:
        log.info(f"Counting the rows of {task.name!r}. To skip this, give its source num_input_examples.")
        count = int(dataset.reduce(tf.constant(0, tf.int64), no_autograph(lambda total, _: total + 1)))
    return count
