"""What a run's checkpoints record of its Tasks: their templates, their labels and the lengths that hold their texts."""

from __future__ import annotations

import collections
import contextlib
import re
from typing import TYPE_CHECKING, Mapping, Sequence

from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.core.errors import NotFoundError
from ipu_t5.core.lengths import MAX_LENGTH, Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.tokenizers.vocabulary import Vocabulary
from ipu_t5.training.initial_state import InitialState

if TYPE_CHECKING:
    import seqio

    from ipu_t5.data.seqio.task_set import TaskSet


_MAX_LABELS = 100
_MIN_INPUTS = 3  # That have a target, for it to count as a label.
_MAX_LABEL_LENGTH = 80  # In characters.


def with_inference_config(
    initial: InitialState, tasks: TaskSet, sequence_length: Mapping[str, int] | None, process_group: ProcessGroup
) -> InitialState:
    """Adds the Tasks' templates, labels and lengths to the initial state.

    It reads the Tasks through, unless the run has already done so for this data.
    """
    saved = InferenceConfig.of(initial.resumed)
    trained_tasks = [task for task, _ in tasks.drawn_tasks(initial.vocabulary)]
    measured_for = [
        tasks.split,
        process_group.on_rank_zero(tasks.fingerprints, no_timeout=True),
        initial.vocabulary.size,
        sequence_length is None,
    ]
    origin = initial.origin
    labels = saved.labels
    lengths = saved.lengths
    if origin.get("measured_for") != measured_for:
        labels = process_group.on_rank_zero(lambda: _labels(trained_tasks, tasks.split), no_timeout=True)
        lengths, is_sample = process_group.on_rank_zero(
            lambda: _lengths([] if sequence_length else trained_tasks, tasks.split), no_timeout=True
        )
        if not saved.sequence_length:  # The model can still write what an earlier Task taught it.
            lengths = Lengths(*map(max, lengths, saved.lengths))
        origin = {**origin, "measured_for": measured_for, "lengths_are_of_a_sample": is_sample}
    sources = (getattr(task.source, "user_splits", None) for task in trained_tasks)
    templates = list(dict.fromkeys(source.inputs if source else None for source in sources))
    earlier = [each for each in [*saved.earlier_templates, *saved.templates] if each not in templates]
    config = InferenceConfig(templates, [each for each in earlier if each is not None], labels, lengths=lengths)
    return initial._replace(origin=origin, inference=config.with_sequence_length(sequence_length))


def lengths_to_check(task_sets: Sequence[TaskSet], vocabulary: Vocabulary) -> Lengths:
    """The lengths for `Model.check`: those that would hold every split's texts, up to the limit."""
    from ipu_t5.data.seqio.task_texts import longest_texts  # Loads seqio.

    lengths = Lengths()
    for tasks in task_sets:
        for task in tasks.tasks(vocabulary):
            with contextlib.suppress(NotFoundError):  # `check` names a split that is missing.
                longest = longest_texts(task, tasks.split).lengths
                lengths = lengths.grown_to_fit(Lengths(*(min(length, MAX_LENGTH) for length in longest)), tasks.name)
    return lengths


def _lengths(tasks: Sequence[seqio.Task], split: str) -> tuple[Lengths, bool]:
    """The lengths that hold the Tasks' texts, and whether they come from a sample, and so may yet cut one."""
    from ipu_t5.data.seqio.task_set import is_benchmark
    from ipu_t5.data.seqio.task_texts import longest_texts, takes_lengths  # These load seqio.

    lengths = Lengths()
    is_sample = False
    for task in tasks:
        longest = longest_texts(task, split)
        lengths = lengths.grown_to_fit(longest.lengths, f"the {split!r} split of {task.name!r}")
        is_sample |= longest.is_sample
    if lengths != Lengths():
        log.info(f"Making room for {lengths.inputs:,} input and {lengths.targets:,} target tokens, to cut no text.")
    return lengths, is_sample and not any(takes_lengths(task) or is_benchmark(task) for task in tasks)


def _labels(tasks: Sequence[seqio.Task], split: str) -> list[str]:
    """The Tasks' labels. There are none unless every Task is a classification."""
    labels: list[str] = []
    for task in tasks:
        task_labels = getattr(task.source, "label_words", None)
        if task_labels is None:
            task_labels = _repeated_targets(task, split)
        if not task_labels:
            return []
        labels += task_labels
    return list(dict.fromkeys(labels))


def _repeated_targets(task: seqio.Task, split: str) -> list[str]:
    """The targets, if they are few and short. One that few inputs have is left out, as it may be private."""
    from ipu_t5.data.seqio.task_texts import TaskTexts  # Loads seqio.

    inputs_of: dict[str, set[str]] = collections.defaultdict(set)
    for inputs, target in TaskTexts(task, split, Lengths()._asdict()).untokenized():
        distinct_inputs = inputs_of[target.strip()]
        if len(distinct_inputs) < _MIN_INPUTS:
            distinct_inputs.add(re.sub(r"\W", "", inputs.casefold()))  # Case and punctuation don't make it another.
        if len(inputs_of) > _MAX_LABELS or len(target) > _MAX_LABEL_LENGTH:
            return []
    shared = sorted(target for target, distinct_inputs in inputs_of.items() if len(distinct_inputs) == _MIN_INPUTS)
    return shared if 2 * len(shared) >= max(len(inputs_of), 4) else []
