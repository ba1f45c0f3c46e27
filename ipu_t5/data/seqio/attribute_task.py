"""seqio Tasks for attribute transfer. An example's inputs are its attribute's name, and its targets are the text."""

from __future__ import annotations

from ipu_t5.core.errors import UserError
from ipu_t5.core.tensorflow import no_autograph, seqio, tf
from ipu_t5.data.attribute_splits import AttributeSplits, References, Texts
from ipu_t5.data.seqio.data_sources import CheckedSource, RowOrder, register_text_task
from ipu_t5.data.seqio.task_set import ATTRIBUTE_FEATURE, TaskSet


class AttributeSource(CheckedSource):
    """A source of unpaired texts, each with an attribute."""

    label_words = ()  # Its targets are training texts, however few and short they are.

    def __init__(self, splits: AttributeSplits):
        super().__init__(splits.names, self._pairs)
        self._attribute_splits = splits

    def texts(self, split: str) -> Texts:
        return self._attribute_splits.texts(split)

    def references(self, split: str) -> References:
        return self._attribute_splits.references(split)

    def check(self) -> None:
        """Reads every split and its references, and checks that each attribute is in the training split."""
        known = list(self.texts("train")) if "train" in self.splits else None
        for split in self.splits:
            self.references(split)
            for name in self.texts(split):
                if known and str(name) not in map(str, known):
                    raise UserError(f"The {split!r} split has the attribute {name!r}. Use those of 'train': {known}.")

    def _dataset(self, split: str, order: RowOrder) -> tf.data.Dataset:
        are_numbers = not any(isinstance(name, str) for name in self.texts(split))

        @no_autograph
        def with_attribute(features: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            name = features["inputs"]
            return {**features, ATTRIBUTE_FEATURE: tf.strings.to_number(name, tf.int64) if are_numbers else name}

        return super()._dataset(split, order).map(with_attribute)

    def _pairs(self, split: str) -> list[tuple[str, str]]:
        return [(str(name), text) for name, texts in self.texts(split).items() for text in texts]


def register_attribute_task(
    name: str, splits: AttributeSplits, source_class: type[AttributeSource] = AttributeSource
) -> seqio.Task:
    """Registers an attribute Task, in place of any Task or Mixture of that name."""
    return register_text_task(name, source_class(splits), metrics=())


def attribute_sources(tasks: TaskSet) -> dict[str, AttributeSource]:
    """The sources of attribute Tasks, by their Tasks' names. Empty if `tasks` are ordinary ones."""
    found = {task.name: task.source for task in tasks.members if isinstance(task.source, AttributeSource)}
    others = [task.name for task in tasks.members if task.name not in found]
    if found and others:
        raise UserError(
            f"The Mixture {tasks.name!r} has both attribute Tasks, such as {next(iter(found))!r}, and ordinary ones, "
            f"such as {others[0]!r}. A model learns one kind or the other, so give each kind a Mixture of its own."
        )
    return found
