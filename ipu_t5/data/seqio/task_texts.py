"""A Task's texts as they are before tokenizing and cutting, and the lengths of the longest."""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import re
from pathlib import Path
from typing import Generator, Iterable, Iterator, Mapping, NamedTuple, Sequence

from ipu_t5.core.lengths import DEFAULT_LENGTH, Lengths
from ipu_t5.core.logging import progress_bar
from ipu_t5.core.tensorflow import iterating, no_autograph, quiet_seqio, seqio, tf
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.attribute_task import AttributeSource
from ipu_t5.data.seqio.task_set import (
    TEXT_FEATURES,
    UNCUT,
    is_benchmark,
    known_size,
    read_task,
    reading_errors,
    repeats_forever,
)
from ipu_t5.data.vocabularies import from_seqio
from ipu_t5.tokenizers.vocabulary import Vocabulary

_ONLY_TOKENIZES = [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim]
_TOKENIZERS = (seqio.preprocessors.tokenize, seqio.preprocessors.tokenize_and_append_eos)
_SAMPLE_RUNS = 20  # A sample of a file is so many runs of rows, spread evenly, since files are often sorted.
_ROWS_IN_A_PASSAGE = 50  # Roughly, for sizing a sample.
ENDLESS_ROWS = 100_000  # A source of unknown size may never end, so no more than this is read ahead of using it.
_BATCH_ROWS = 1000

_CHUNK_ROWS = 2000
_CONTROL_CODE_TOKENS = 32  # A recipe puts its attribute's control code beside the text, on either side.
_USUAL_STEPS = (seqio.preprocessors.append_eos_after_trim,)


def is_finite(
    task: seqio.Task, split: str, stages: Sequence[tf.data.Dataset] = (), trust_stated_size: bool = True
) -> bool:
    """Whether a Task's rows are known to end. Files do, but a function may make rows for ever.

    Args:
        task: The Task.
        split: The split to be read.
        stages: The source's dataset, and what each of some preprocessors makes of it. By default, only the source's.
        trust_stated_size: Whether a function is taken to end if its source has `num_input_examples`.
    """
    is_function = isinstance(task.source, seqio.FunctionDataSource)
    if is_function and not stages:
        with reading_errors(task.name, split), quiet_seqio():
            stages = [task.source.get_dataset(split=split, shuffle=False, seed=0)]
    if any(map(repeats_forever, stages)):
        return False
    if not is_function or any(stage.cardinality() >= 0 for stage in stages):
        return True
    return trust_stated_size and known_size(task, split) is not None


class TaskTexts:
    """An iterable of a split's (input, target) texts: all of them, or with a `limit`, a sample."""

    def __init__(self, task: seqio.Task, split: str, lengths: Mapping[str, int], limit: int | None = None):
        self._task = task
        self._split = split
        self._lengths = lengths
        self._limit = limit
        self.vocabulary = from_seqio(task.output_features["targets"].vocabulary)
        self.rows = known_size(task, split)
        self.is_sample = False  # Known once it has been read.
        # Generated text, such as span corruption's, is made to fit and has no earlier form.
        self.is_original = True
        self.generated_lengths: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)

    @property
    def subject(self) -> str:
        """What was read, in words for a message."""
        return f"{'a sample of ' if self.is_sample else ''}the {self._split!r} split of {self._task.name!r}"

    def __iter__(self) -> Iterator[Sequence[str]]:
        return self._with_progress(self._from_source() if self._is_direct else self._through_seqio(self._limit))

    def untokenized(self) -> Iterator[Sequence[str]]:
        """As `originals`, but it stops short of seqio's tokenizing step, and ends even if the Task doesn't."""
        if hasattr(self._task.source, "passages"):
            return iter(())
        return self._with_progress(self._from_source() if self._is_direct else self._before_tokenizing())

    def originals(self) -> Iterator[Sequence[str]]:
        """The texts as they were before tokenizing. It stops at once if the Task keeps none."""
        return itertools.takewhile(lambda _: self.is_original, self)

    def passages(self) -> Iterator[str]:
        """The plain text that an unsupervised Task makes its examples from. Other Tasks have none."""
        passages = self._task.source.passages(self._split) if hasattr(self._task.source, "passages") else []
        stride = 1 if self._limit is None else max(1, len(passages) * _ROWS_IN_A_PASSAGE // self._limit)
        self.is_sample |= stride > 1
        for passage in passages[::stride]:
            with Path(passage.file).open("rb") as file:
                file.seek(passage.start)
                yield re.sub("\r\n?", "\n", file.read(passage.stop - passage.start).decode(errors="replace"))

    @property
    def _is_direct(self) -> bool:
        """Whether the source's pairs are the Task's texts, so that TensorFlow isn't needed to read them."""
        return hasattr(self._task.source, "pairs") and list(self._task.preprocessors) == _ONLY_TOKENIZES

    def _with_progress(self, pairs: Generator[Sequence[str], None, None]) -> Iterator[Sequence[str]]:
        total = min(self.rows, self._limit or self.rows) if self.rows else None
        with contextlib.closing(pairs):
            yield from progress_bar(iterable=pairs, total=total, desc=self._task.name, leave=False, delay=2)

    def _from_source(self) -> Generator[Sequence[str], None, None]:
        pairs = self._task.source.pairs(self._split)
        if self._limit is None or len(pairs) <= self._limit:
            yield from pairs
            return
        self.is_sample = True
        for run in range(_SAMPLE_RUNS):
            stretch = range(run * len(pairs) // _SAMPLE_RUNS, (run + 1) * len(pairs) // _SAMPLE_RUNS)
            yield from (pairs[index] for index in stretch[: (self._limit + run) // _SAMPLE_RUNS])

    def _before_tokenizing(self) -> Generator[Sequence[str], None, None]:
        task = self._task
        steps = list(task.preprocessors)
        early = list(itertools.takewhile(lambda step: getattr(step, "func", step) not in _TOKENIZERS, steps))
        max_rows = self._limit or max(ENDLESS_ROWS, self.rows or 0)
        if early == steps or task.requires_caching:  # Its text can be had only beside its tokens.
            pairs = self._through_seqio(max_rows if isinstance(task.source, seqio.FunctionDataSource) else self._limit)
            with contextlib.closing(pairs):
                yield from itertools.takewhile(lambda _: self.is_original, pairs)
            return
        with reading_errors(task.name, self._split), quiet_seqio(), seqio.map_seed_manager(0):
            stages = [task.source.get_dataset(split=self._split, shuffle=False, seed=0)]
            for step in early:
                stages.append(internals.apply_preprocessor(task, step, stages[-1], self._lengths))
            dataset = stages[-1]
            # `max_rows` already allows for a stated size, so nothing is lost by doubting it.
            ends = dataset.cardinality() >= 0 or is_finite(task, self._split, stages, trust_stated_size=False)
        if self._limit or not ends:
            dataset = dataset.take(max_rows)
        specs = dataset.element_spec
        names = [name for name in TEXT_FEATURES if name in specs and specs[name].dtype == tf.string]

        @no_autograph
        def join(row: Mapping[str, tf.Tensor]) -> list[tf.Tensor | str]:
            return [tf.strings.reduce_join(row[name], separator=" ") if name in names else "" for name in TEXT_FEATURES]

        with reading_errors(task.name, self._split), iterating(dataset.map(join).batch(_BATCH_ROWS)) as batches:
            for batch in batches:
                yield from zip(*([text.decode(errors="replace") for text in side.numpy()] for side in batch))

    def _through_seqio(self, limit: int | None) -> Generator[Sequence[str], None, None]:
        with reading_errors(self._task.name, self._split):
            dataset = read_task(self._task, self._split, self._lengths, shuffle=False, seed=0, num_epochs=1)
            if not limit:
                limit = ENDLESS_ROWS if repeats_forever(dataset) else None
            with iterating(dataset) as iterator:
                for features in itertools.islice(iterator, limit):
                    yield [self._text(features, name) for name in TEXT_FEATURES]
                self.is_sample = next(iterator, None) is not None

    def _text(self, features: Mapping[str, tf.Tensor], name: str) -> str:
        text = features[f"{name}_pretokenized"].numpy() if f"{name}_pretokenized" in features else None
        if isinstance(text, bytes):
            return text.decode(errors="replace")
        if name not in features:
            return ""
        self.is_original = False
        self.generated_lengths[name][len(features[name])] += 1
        return str(self.vocabulary.decode(features[name].numpy()))


class LongestTexts(NamedTuple):
    """The lengths of a split's longest input and longest target, and whether only a sample was read."""

    lengths: Lengths  # In tokens, EOS included. Texts under the default length may go uncounted.
    is_sample: bool = False


def longest_texts(task: seqio.Task, split: str) -> LongestTexts:
    """Measures a split's longest texts, for a model that was given no `sequence_length` and so must cut none.

    The Task must tokenize for the model. A benchmark's texts are cut at the published lengths, and don't count.
    """
    if is_benchmark(task):
        return LongestTexts(Lengths(0, 0))
    limit = None if is_finite(task, split) else ENDLESS_ROWS
    if not hasattr(task.source, "pairs") and not takes_lengths(task):
        return _measure_tokens(task, split, limit)
    texts = TaskTexts(task, split, Lengths()._asdict(), limit)
    found = _measure_texts(texts.originals(), from_seqio(task.output_features["targets"].vocabulary))
    if isinstance(task.source, AttributeSource):
        length = max(found) + _CONTROL_CODE_TOKENS
        found = Lengths(length, length)
    return LongestTexts(found, texts.is_sample)


def takes_lengths(task: seqio.Task) -> bool:
    """Whether a preprocessor, such as span corruption, makes its examples to fit the lengths that it is told."""
    steps = (step for step in task.preprocessors if step not in _USUAL_STEPS)
    return any("sequence_length" in inspect.signature(step).parameters for step in steps)


def _measure_texts(pairs: Iterable[Sequence[str]], vocabulary: Vocabulary) -> Lengths:
    longest = Lengths(0, 0)
    pairs = iter(pairs)
    while chunk := list(itertools.islice(pairs, _CHUNK_ROWS)):
        found = (max(vocabulary.lengths(list(filter(_may_be_long, side))), default=0) for side in zip(*chunk))
        longest = Lengths(*map(max, longest, found))
    return longest


def _may_be_long(text: str) -> bool:
    """Whether a text could exceed the default length.

    A token takes at least a character of ASCII. Others may be several bytes, or normalize to several characters.
    """
    return len(text) * (1 if text.isascii() else 18) + 2 > DEFAULT_LENGTH


def _measure_tokens(task: seqio.Task, split: str, limit: int | None) -> LongestTexts:
    @no_autograph
    def sizes(features: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return tf.stack([tf.shape(features[name])[0] if name in features else 0 for name in TEXT_FEATURES])

    longest = Lengths(0, 0)
    rows = 0
    with reading_errors(task.name, split):
        dataset = read_task(task, split, UNCUT, shuffle=False, seed=0, num_epochs=1)
        with iterating(dataset.take(limit or -1).map(sizes).batch(_CHUNK_ROWS)) as chunks:
            for chunk in progress_bar(iterable=chunks, desc=f"Measuring {task.name}", leave=False, delay=2):
                longest = Lengths(*map(max, longest, chunk.numpy().max(0).tolist()))
                rows += len(chunk)
    return LongestTexts(longest, rows == limit)
