"""What a run learns of its Tasks before it trains: their templates, labels and EOS, and the lengths that hold them."""

from __future__ import annotations

import collections
import contextlib
import re
from typing import Mapping, Sequence

from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.checkpoints.initial_weights import origin_name
from ipu_t5.core.errors import NotFoundError
from ipu_t5.core.lengths import MAX_LENGTH, Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.data.eval_set import MAX_FOUND_LABELS, MAX_LABELS
from ipu_t5.data.protocol import Task
from ipu_t5.data.task_set import TaskSet
from ipu_t5.tokenizers.vocabulary import Vocabulary
from ipu_t5.training.inherited_decoding import inherited_decoding
from ipu_t5.training.initial_state import InitialState

_MIN_INPUTS = 3  # That have a target, for it to count as a label.
_MAX_LABEL_LENGTH = 80  # In characters.
# The share of the targets that must be labels, if there are over MAX_LABELS. Answers or names have a long tail.
_MIN_SHARE_OF_MANY = 0.95


def with_inference_config(
    initial: InitialState, tasks: TaskSet, sequence_length: Mapping[str, int] | None, process_group: ProcessGroup
) -> InitialState:
    """Adds the Tasks' templates, labels and lengths to the initial state, and the decoding settings that suit them.

    It reads the Tasks through, unless the run has already done so for this data.
    """
    saved = InferenceConfig.of(initial.resumed)
    trained_tasks = [task for task, _ in tasks.drawn]
    measured_for = [
        tasks.split,
        process_group.on_rank_zero(tasks.fingerprints, no_timeout=True),
        initial.vocabulary.size,
        sequence_length is None,
    ]
    origin = initial.origin
    labels = saved.labels
    lengths = saved.lengths
    decoding = saved.decoding if initial.resumed else initial.inference.decoding
    if origin.get("measured_for") != measured_for:
        labels = process_group.on_rank_zero(
            lambda: _labels(trained_tasks, tasks.split, initial.vocabulary), no_timeout=True
        )
        decoding = process_group.on_rank_zero(
            lambda: inherited_decoding(decoding, trained_tasks, tasks.split, initial.vocabulary, bool(labels))
        )
        lengths, is_sample = process_group.on_rank_zero(
            lambda: _lengths([] if sequence_length else trained_tasks, tasks.split, initial.vocabulary), no_timeout=True
        )
        if not saved.sequence_length:  # The model can still write what an earlier Task taught it.
            lengths = Lengths(*map(max, lengths, saved.lengths))
        origin = {**origin, "measured_for": measured_for, "lengths_are_of_a_sample": is_sample}
    templates = list(dict.fromkeys(task.template for task in trained_tasks))
    earlier = [each for each in [*saved.earlier_templates, *saved.templates] if each not in templates]
    named = [each for each in earlier if each is not None]
    without_eos = process_group.on_rank_zero(
        lambda: _without_eos(trained_tasks, tasks.split, initial.vocabulary), no_timeout=True
    )
    config = InferenceConfig(templates, named, labels, lengths=lengths, decoding=decoding, without_eos=without_eos)
    return initial._replace(origin=origin, inference=config.with_sequence_length(sequence_length))


def suggest_prefix_lm(initial: InitialState, tasks: TaskSet) -> None:
    """Warns a new run that starts from Flan-T5, by its name, if a Task hides spans."""
    name = origin_name(initial.origin)
    is_flan = isinstance(name, str) and re.search(r"flan[-_]?t5", name, re.IGNORECASE)
    if is_flan and not initial.resumed and (hiding := [task.name for task, _ in tasks.drawn if task.hides_spans]):
        log.warning(
            f"{hiding[0]!r} hides spans behind sentinels. Flan-T5 was last trained without those, and starts on them "
            "at a very high loss. To go on with its pretraining, use the objective 'prefix_lm'."
        )


def lengths_to_check(task_sets: Sequence[TaskSet], vocabulary: Vocabulary) -> Lengths:
    """The lengths for `Model.check`: those that would hold every split's texts, up to the limit."""
    lengths = Lengths()
    for tasks in task_sets:
        for task in tasks.members:
            with contextlib.suppress(NotFoundError):  # `check` names a split that is missing.
                longest = task.longest_texts(tasks.split, vocabulary).lengths
                lengths = lengths.grown_to_fit(Lengths(*(min(length, MAX_LENGTH) for length in longest)), tasks.name)
    return lengths


def _without_eos(tasks: Sequence[Task], split: str, vocabulary: Vocabulary) -> list[str]:
    """The features that none of the Tasks ends with EOS, so that `predict` and `score` mustn't either."""
    found = [task.features_without_eos(split, vocabulary) for task in tasks]
    return [name for name in Lengths._fields if all(name in own for own in found)]


def _lengths(tasks: Sequence[Task], split: str, vocabulary: Vocabulary) -> tuple[Lengths, bool]:
    """The lengths that hold the Tasks' texts, and whether they come from a sample, and so may yet cut one."""
    lengths = Lengths()
    is_sample = False
    for task in tasks:
        longest = task.longest_texts(split, vocabulary)
        lengths = lengths.grown_to_fit(longest.lengths, f"the {split!r} split of {task.name!r}")
        is_sample |= longest.is_sample
    if lengths != Lengths():
        log.info(f"Making room for {lengths.inputs:,} input and {lengths.targets:,} target tokens, to cut no text.")
    return lengths, is_sample and not any(task.takes_lengths or task.is_benchmark for task in tasks)


def _labels(tasks: Sequence[Task], split: str, vocabulary: Vocabulary) -> list[str]:
    """The Tasks' labels. There are none unless every Task is a classification."""
    labels: list[str] = []
    for task in tasks:
        task_labels = task.label_words
        if task_labels is None:
            task_labels = _repeated_targets(task, split, vocabulary)
        if not task_labels:
            return []
        labels += task_labels
    return list(dict.fromkeys(labels))


def _repeated_targets(task: Task, split: str, vocabulary: Vocabulary) -> list[str]:
    """The targets, if they are few and short. One that few inputs have is left out, as it may be private."""
    inputs_of: dict[str, set[str]] = collections.defaultdict(set)
    for inputs, target in task.texts(split, vocabulary, Lengths()._asdict()).untokenized():
        distinct_inputs = inputs_of[target.strip()]
        if len(distinct_inputs) < _MIN_INPUTS:
            distinct_inputs.add(re.sub(r"\W", "", inputs.casefold()))  # Case and punctuation don't make it another.
        if len(inputs_of) > MAX_FOUND_LABELS or len(target) > _MAX_LABEL_LENGTH:
            return []
    shared = sorted(target for target, distinct_inputs in inputs_of.items() if len(distinct_inputs) == _MIN_INPUTS)
    if len(inputs_of) > MAX_LABELS and len(shared) < _MIN_SHARE_OF_MANY * len(inputs_of):
        return []
    return shared if 2 * len(shared) >= max(len(inputs_of), 4) else []
