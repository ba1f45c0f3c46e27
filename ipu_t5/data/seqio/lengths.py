"""How long a Task's texts are, for a model that was given no `sequence_length` and so must cut none of them."""

from __future__ import annotations

import inspect
import itertools
from typing import Iterable, Mapping, NamedTuple, Sequence

from ipu_t5.core.lengths import DEFAULT_LENGTH, Lengths
from ipu_t5.core.logging import progress_bar
from ipu_t5.core.tensorflow import iterating, no_autograph, seqio, tf
from ipu_t5.data.seqio.attribute_task import AttributeSource
from ipu_t5.data.seqio.task_set import TEXT_FEATURES, UNCUT, is_benchmark, read_task, reading_errors
from ipu_t5.data.seqio.task_texts import ENDLESS_ROWS, TaskTexts, is_finite
from ipu_t5.data.vocabularies import from_seqio
from ipu_t5.tokenizers.vocabulary import Vocabulary

_CHUNK_ROWS = 2000
_CONTROL_CODE_TOKENS = 32  # A recipe puts its attribute's control code beside the text, on either side.
_USUAL_STEPS = (seqio.preprocessors.append_eos_after_trim,)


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
