"""What a run's checkpoints record of its Tasks: their templates, their labels and the lengths that hold their texts."""

from __future__ import annotations

import collections
import contextlib
import re
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.core.errors import NotFoundError
from ipu_t5.core.lengths import MAX_LENGTH, Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.tokenizers.vocabulary import Vocabulary
from ipu_t5.training.initial_state import (
    InitialState,
)

if TYPE_CHECKING:
    from ipu_t5.data.seqio.task_set import TaskSet


_MAX_LABELS = 100
_MIN_INPUTS = 3
_LONGEST_LABEL = 80  # In characters.


def with_inference_config(
    start: InitialState, tasks: TaskSet, sequence_length: Mapping[str, int] | None, process_group: ProcessGroup
) -> InitialState:
    """Reads the Tasks through, unless the run has already done so for this data."""
    saved, drawn = InferenceConfig.of(start.resumed), [task for task, _ in tasks.drawn_tasks(start.vocabulary)]
    subject = [
        tasks.split,
        process_group.on_rank_zero(tasks.fingerprints, no_timeout=True),
        start.vocabulary.size,
        sequence_length is None,
    ]
    origin, labels, lengths = start.origin, saved.labels, saved.lengths
    if origin.get("measured_for") != subject:
        labels = process_group.on_rank_zero(lambda: _labels(drawn, tasks.split), no_timeout=True)
        lengths, is_sample = process_group.on_rank_zero(
            lambda: _lengths([] if sequence_length else drawn, tasks.split), no_timeout=True
        )
        if not saved.sequence_length:  # The model can still write what an earlier Task taught it.
            lengths = Lengths(*map(max, lengths, saved.lengths))
        origin = {**origin, "measured_for": subject, "lengths_are_of_a_sample": is_sample}
    sources = (getattr(task.source, "user_splits", None) for task in drawn)
    templates = list(dict.fromkeys(source and source.inputs for source in sources))
    earlier = [each for each in [*saved.earlier_templates, *saved.templates] if each not in templates]
    config = InferenceConfig(templates, [each for each in earlier if each is not None], labels, lengths=lengths)
    return start._replace(origin=origin, inference=config.with_sequence_length(sequence_length))


def lengths_to_check(task_sets: Sequence[TaskSet], vocabulary: Vocabulary) -> Lengths:
    """Those that would hold every split's texts, as far as they are within the limit."""
    from ipu_t5.data.seqio.lengths import longest_texts  # Loads seqio.

    lengths = Lengths()
    for tasks in task_sets:
        for task in tasks.tasks(vocabulary):
            with contextlib.suppress(NotFoundError):  # `check` names a split that is missing.
                longest = longest_texts(task, tasks.split).lengths
                lengths = lengths.holding(Lengths(*(min(length, MAX_LENGTH) for length in longest)), tasks.name)
    return lengths


def _lengths(tasks: Sequence[Any], split: str) -> tuple[Lengths, bool]:
    """Also returns whether an example that reaches them is one that they have cut."""
    from ipu_t5.data.seqio.lengths import longest_texts, takes_lengths  # These load seqio.
    from ipu_t5.data.seqio.task_set import is_benchmark

    lengths, is_sample = Lengths(), False
    for task in tasks:
        longest = longest_texts(task, split)
        lengths = lengths.holding(longest.lengths, f"the {split!r} split of {task.name!r}")
        is_sample |= longest.is_sample
    if lengths != Lengths():
        log.info(f"Making room for {lengths.inputs:,} input and {lengths.targets:,} target tokens, to cut no text.")
    return lengths, is_sample and not any(takes_lengths(task) or is_benchmark(task) for task in tasks)


def _labels(tasks: Sequence[Any], split: str) -> list[str]:
    """Empty unless every Task is a classification."""
    found: dict[str, None] = {}
    for task in tasks:
        own = getattr(task.source, "label_words", None)
        if not (own := _repeated_targets(task, split) if own is None else own):
            return []
        found.update(dict.fromkeys(own))
    return list(found)


def _repeated_targets(task: Any, split: str) -> list[str]:
    """The targets, if they are few and short. One that few inputs have is left out, as it may be private."""
    from ipu_t5.data.seqio.task_texts import TaskTexts  # Loads seqio.

    inputs_of: dict[str, set[str]] = collections.defaultdict(set)
    for inputs, target in TaskTexts(task, split, Lengths()._asdict()).untokenized():
        if len(own := inputs_of[target.strip()]) < _MIN_INPUTS:
            own.add(re.sub(r"\W", "", inputs.casefold()))  # Case and punctuation don't make it another.
        if len(inputs_of) > _MAX_LABELS or len(target) > _LONGEST_LABEL:
            return []
    shared = sorted(target for target, own in inputs_of.items() if len(own) == _MIN_INPUTS)
    return shared if 2 * len(shared) >= max(len(inputs_of), 4) else []
