"""How long a Task's texts are, for a model that was given no `sequence_length` and so must cut none of them."""

from __future__ import annotations

import inspect
import itertools
from typing import Any, Iterable, NamedTuple, Sequence

from ipu_t5.core.lengths import DEFAULT_LENGTH, Lengths
from ipu_t5.core.logging import progress_bar
from ipu_t5.core.tensorflow import iterating, quiet_seqio, seqio, tf
from ipu_t5.data.seqio.attribute_task import AttributeSource
from ipu_t5.data.seqio.task_set import TEXT_FEATURES, UNCUT, is_benchmark, known_size, read_task, reading_errors
from ipu_t5.data.seqio.task_texts import ENDLESS_ROWS, TaskTexts
from ipu_t5.data.vocabularies import from_seqio
from ipu_t5.tokenizers.vocabulary import Vocabulary

_CHUNK = 2000
_ROOM_FOR_A_CODE = 32  # A recipe puts its attribute's control code beside the text, on either side.
_USUAL_STEPS = (seqio.preprocessors.append_eos_after_trim,)


class Longest(NamedTuple):
    lengths: Lengths  # In tokens, EOS included. Texts under the default length may go uncounted.
    is_sample: bool = False


def longest_texts(task: Any, split: str) -> Longest:
    """Takes a Task that tokenizes for the model. A benchmark's are cut at the published lengths, and don't count."""
    if is_benchmark(task):
        return Longest(Lengths(0, 0))
    limit = None if is_finite(task, split) else ENDLESS_ROWS
    if not hasattr(task.source, "pairs") and not takes_lengths(task):
        return _of_tokens(task, split, limit)
    texts = TaskTexts(task, split, Lengths()._asdict(), limit)
    found = _of_texts(texts.originals(), from_seqio(task.output_features["targets"].vocabulary))
    if isinstance(task.source, AttributeSource):
        found = Lengths(*[max(found) + _ROOM_FOR_A_CODE] * 2)
    return Longest(found, texts.is_sample)


def takes_lengths(task: Any) -> bool:
    """Whether a preprocessor, such as span corruption, makes its examples to fit the lengths that it is told."""
    steps = (step for step in task.preprocessors if step not in _USUAL_STEPS)
    return any("sequence_length" in inspect.signature(step).parameters for step in steps)


def is_finite(task: Any, split: str) -> bool:
    """Whether the Task's source is known to end."""
    source = task.source
    if not isinstance(source, seqio.FunctionDataSource):
        return True
    with reading_errors(task.name, split), quiet_seqio():
        size = int(source.get_dataset(split=split, shuffle=False, seed=0).cardinality())
    return size >= 0 or (size != tf.data.INFINITE_CARDINALITY and bool(known_size(task, split)))


def _of_texts(pairs: Iterable[Sequence[str]], vocabulary: Vocabulary) -> Lengths:
    longest, pairs = Lengths(0, 0), iter(pairs)
    while chunk := list(itertools.islice(pairs, _CHUNK)):
        found = (max(vocabulary.lengths(list(filter(_may_be_long, side))), default=0) for side in zip(*chunk))
        longest = Lengths(*map(max, longest, found))
    return longest


def _may_be_long(text: str) -> bool:
    """A token takes at least a character of ASCII. Others may be several bytes, or normalize to several characters."""
    return len(text) * (1 if text.isascii() else 18) + 2 > DEFAULT_LENGTH


def _of_tokens(task: Any, split: str, limit: int | None) -> Longest:
    @tf.autograph.experimental.do_not_convert
    def sizes(features: dict[str, Any]) -> Any:
        return tf.stack([tf.shape(features[name])[0] if name in features else 0 for name in TEXT_FEATURES])

    longest, rows = Lengths(0, 0), 0
    with reading_errors(task.name, split):
        dataset = read_task(task, split, UNCUT, shuffle=False, seed=0, num_epochs=1)
        with iterating(dataset.take(limit or -1).map(sizes).batch(_CHUNK)) as chunks:
            for chunk in progress_bar(iterable=chunks, desc=f"Measuring {task.name}", leave=False, delay=2):
                longest, rows = Lengths(*map(max, longest, chunk.numpy().max(0).tolist())), rows + len(chunk)
    return Longest(longest, rows == limit)
