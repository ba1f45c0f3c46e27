"""What both of the T5 library's model classes need to know about a Task."""

from __future__ import annotations

from typing import Any, Mapping

from ipu_t5 import tasks as built_in
from ipu_t5.core.tensorflow import quiet_seqio
from ipu_t5.data.seqio.task_set import TEXT_FEATURES, TaskSet, find_provider, reading_errors, registered_names
from ipu_t5.data.vocabularies import ModelsOwnVocabulary
from ipu_t5.tokenizers.vocabulary import Vocabulary


def open_tasks(mixture_or_task: Any, split: str) -> TaskSet:
    built_in.register()
    return TaskSet(mixture_or_task, split, quiet=True)


def vocabulary_of(name: Any) -> Any:
    """None unless a Task or Mixture of that name is registered, with a vocabulary of its own."""
    if name not in registered_names():
        return None
    vocabulary = find_provider(name).output_features["targets"].vocabulary
    return None if isinstance(vocabulary, ModelsOwnVocabulary) else vocabulary


def lengths_that_fit(tasks: TaskSet, vocabulary: Vocabulary, lengths: Mapping[str, int]) -> dict[str, int]:
    """Raises `lengths` until no example is cut. Padding costs nothing here, so they are never lowered."""
    longest = dict(lengths)
    for task in tasks.tasks(vocabulary):
        with reading_errors(task.name, tasks.split), quiet_seqio():
            dataset = task.get_dataset(None, tasks.split, task.requires_caching, shuffle=False, seed=0)
            for features in dataset.as_numpy_iterator():
                longest.update({name: max(longest[name], len(features.get(name, ()))) for name in TEXT_FEATURES})
    return longest
