"""A seqio Task's texts as they are before tokenizing and cutting, and the lengths of the longest."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
from pathlib import Path
from typing import Generator, Iterator, Mapping, Sequence

from ipu_t5.core.lengths import DEFAULT_LENGTH, Lengths
from ipu_t5.core.logging import progress_bar
from ipu_t5.core.tensorflow import building_dataset, iterating, no_autograph, seqio, tf
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.reading import (
    cardinality,
    is_benchmark,
    is_cached,
    known_size,
    only_tokenizes,
    read_task,
    reading_errors,
    repeats_forever,
)
from ipu_t5.data.texts import TEXT_FEATURES, UNCUT, LongestTexts, TaskTexts
from ipu_t5.data.vocabularies import from_seqio

_TOKENIZERS = (seqio.preprocessors.tokenize, seqio.preprocessors.tokenize_and_append_eos)
_APPENDING_EOS = (
    seqio.preprocessors.append_eos,
    seqio.preprocessors.append_eos_after_trim,
    seqio.preprocessors.tokenize_and_append_eos,
)
_EOS_SAMPLE = 20
_ROWS_IN_A_PASSAGE = 50  # Roughly, for sizing a sample.
ENDLESS_ROWS = 100_000  # A source of unknown size may never end, so no more than this is read ahead of using it.
_BATCH_ROWS = 1000
_CHUNK_ROWS = 2000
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
    is_function = isinstance(task.source, seqio.FunctionDataSource) and not is_cached(task)
    if is_function and not stages:
        with reading_errors(task.name, split), building_dataset():
            stages = [task.source.get_dataset(split=split, shuffle=False, seed=0)]
    if any(map(repeats_forever, stages)):
        return False
    if not is_function or any(cardinality(stage) >= 0 for stage in stages):
        return True
    return trust_stated_size and known_size(task, split) is not None


class SeqioTexts(TaskTexts):
    """The `TaskTexts` of a seqio Task. TensorFlow reads them, unless they are simply its source's pairs."""

    def __init__(self, task: seqio.Task, split: str, lengths: Mapping[str, int], limit: int | None = None):
        self._is_direct = hasattr(task.source, "pairs") and only_tokenizes(task)
        pairs = task.source.pairs(split) if self._is_direct else ()
        super().__init__(task.name, split, pairs, from_seqio(task.output_features["targets"].vocabulary), limit)
        self._task = task
        self._lengths = lengths
        self.rows = known_size(task, split)

    def __iter__(self) -> Iterator[Sequence[str]]:
        return super().__iter__() if self._is_direct else self._with_progress(self._through_seqio(self._limit))

    def originals(self) -> Iterator[Sequence[str]]:
        return itertools.takewhile(lambda _: self.is_original, self)

    def untokenized(self) -> Iterator[Sequence[str]]:
        if hasattr(self._task.source, "passages"):
            return iter(())
        return iter(self) if self._is_direct else self._with_progress(self._before_tokenizing())

    def passages(self) -> Iterator[str]:
        passages = self._task.source.passages(self._split) if hasattr(self._task.source, "passages") else []
        stride = 1 if self._limit is None else max(1, len(passages) * _ROWS_IN_A_PASSAGE // self._limit)
        self.is_sample |= stride > 1
        for passage in passages[::stride]:
            with Path(passage.file).open("rb") as file:
                file.seek(passage.start)
                yield re.sub("\r\n?", "\n", file.read(passage.stop - passage.start).decode(errors="replace"))

    def _before_tokenizing(self) -> Generator[Sequence[str], None, None]:
        task = self._task
        steps = list(task.preprocessors)
        early = list(itertools.takewhile(lambda step: getattr(step, "func", step) not in _TOKENIZERS, steps))
        max_rows = self._limit or max(ENDLESS_ROWS, self.rows or 0)
        if early == steps or is_cached(task):  # Its text can be had only beside its tokens.
            pairs = self._through_seqio(max_rows if isinstance(task.source, seqio.FunctionDataSource) else self._limit)
            with contextlib.closing(pairs):
                yield from itertools.takewhile(lambda _: self.is_original, pairs)
            return
        with reading_errors(task.name, self._split), building_dataset(), seqio.map_seed_manager(0):
            stages = [task.source.get_dataset(split=self._split, shuffle=False, seed=0)]
            for step in early:
                stages.append(internals.apply_preprocessor(task, step, stages[-1], self._lengths))
            dataset = stages[-1]
            # `max_rows` already allows for a stated size, so nothing is lost by doubting it.
            ends = cardinality(dataset) >= 0 or is_finite(task, self._split, stages, trust_stated_size=False)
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
        return str(self.vocabulary.decode(features[name].numpy().tolist()))


def longest_texts(task: seqio.Task, split: str, for_attributes: bool = False) -> LongestTexts:
    """As `Task.longest_texts`, for a seqio Task that tokenizes for the model."""
    if is_benchmark(task):
        return LongestTexts(Lengths(0, 0))
    limit = None if is_finite(task, split) else ENDLESS_ROWS
    if not hasattr(task.source, "pairs") and not takes_lengths(task):
        longest = _measure_tokens(task, split, limit)
        return longest.with_control_codes() if for_attributes else longest
    return LongestTexts.of(SeqioTexts(task, split, Lengths()._asdict(), limit), for_attributes)


def whole_lengths(task: seqio.Task) -> dict[str, int]:
    """Lengths for reading a Task apart from any run's: none that cuts, unless it makes its examples to fit them."""
    if not takes_lengths(task):
        return UNCUT
    sequences = [name for name, feature in task.output_features.items() if feature.rank == 1]
    return dict.fromkeys([*TEXT_FEATURES, *sequences], DEFAULT_LENGTH)


def features_without_eos(task: seqio.Task, split: str, eos_id: int) -> list[str]:
    """Those of "inputs" and "targets" that don't end in EOS.

    A Feature's `add_eos` takes a preprocessor to act on it, and ready-made ids may bring their own. So unless both the
    setting and the preprocessor are there, the first examples decide.
    """
    features = task.output_features
    appends = any(getattr(step, "func", step) in _APPENDING_EOS for step in task.preprocessors)
    in_doubt = [name for name in TEXT_FEATURES if name in features and not (appends and features[name].add_eos)]
    if not in_doubt:
        return []
    with reading_errors(task.name, split):
        dataset = read_task(task, split, whole_lengths(task), shuffle=False, seed=0)
        with iterating(dataset) as iterator:
            rows = list(itertools.islice(iterator, _EOS_SAMPLE))
        given = {name: [row[name].numpy() for row in rows if name in row] for name in in_doubt}
    return [name for name, own in given.items() if own and not any(eos_id in ids for ids in own)]


def takes_lengths(task: seqio.Task) -> bool:
    """Whether a preprocessor, such as span corruption, makes its examples to fit the lengths that it is told."""
    steps = (step for step in task.preprocessors if step not in _USUAL_STEPS)
    return any("sequence_length" in inspect.signature(step).parameters for step in steps)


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
