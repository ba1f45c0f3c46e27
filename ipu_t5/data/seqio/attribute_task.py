"""seqio Tasks over unpaired text. An example's inputs are its attribute's name, and its targets are the text."""

from __future__ import annotations

from typing import Any

from ipu_t5.core.errors import UserError
from ipu_t5.core.tensorflow import tf
from ipu_t5.data.attribute_texts import AttributeSplits, References, Texts
from ipu_t5.data.seqio.attribute_rows import FEATURE
from ipu_t5.data.seqio.task_set import TaskSet
from ipu_t5.data.seqio.text_task import CheckedSource, register_text_task


class AttributeSource(CheckedSource):
    label_words = ()  # Its targets are training texts, however few and short they are.

    def __init__(self, splits: AttributeSplits):
        super().__init__(splits.names, self._pairs)
        self._own = splits

    def texts(self, split: str) -> Texts:
        return self._own.texts(split)

    def references(self, split: str) -> References:
        return self._own.references(split)

    def check(self) -> None:
        known = list(self.texts("train")) if "train" in self.splits else None
        for split in self.splits:
            self.references(split)
            for name in self.texts(split):
                if known and str(name) not in map(str, known):
                    raise UserError(f"The {split!r} split has the attribute {name!r}. Use those of 'train': {known}.")

    def get_dataset(self, split: str = "train", *arguments: Any, **options: Any) -> Any:
        are_numbers = not any(isinstance(name, str) for name in self.texts(split))

        @tf.autograph.experimental.do_not_convert
        def with_attribute(features: dict[str, Any]) -> dict[str, Any]:
            name = features["inputs"]
            return {**features, FEATURE: tf.strings.to_number(name, tf.int64) if are_numbers else name}

        return super().get_dataset(split, *arguments, **options).map(with_attribute)

    def _pairs(self, split: str) -> list[tuple[str, str]]:
        return [(str(name), text) for name, texts in self.texts(split).items() for text in texts]


def register_attribute_task(name: str, splits: AttributeSplits, kind: type[AttributeSource] = AttributeSource) -> Any:
    return register_text_task(name, kind(splits), metrics=())


def attribute_sources(tasks: TaskSet) -> dict[str, AttributeSource]:
    """By their Tasks' names. Empty if `tasks` are ordinary ones."""
    found = {task.name: task.source for task in tasks.members if isinstance(task.source, AttributeSource)}
    others = [task.name for task in tasks.members if task.name not in found]
    if found and others:
        raise UserError(
            f"The Mixture {tasks.name!r} has both attribute Tasks, such as {next(iter(found))!r}, and ordinary ones, "
            f"such as {others[0]!r}. A model learns one kind or the other, so give each kind a Mixture of its own."
        )
    return found
