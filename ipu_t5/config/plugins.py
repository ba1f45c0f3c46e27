"""Where attribute transfer plugs into `Model`. Its code is imported only for a model or a Task that needs it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipu_t5.checkpoints.attachments import ATTRIBUTES_FILE, Attachments
from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.data.task_set import TaskSet
from ipu_t5.evaluation.evaluator import EvalSettings, Evaluator, TaskEvaluator
from ipu_t5.inference.text_model import Rewriter, TextModel
from ipu_t5.models.t5 import T5
from ipu_t5.tokenizers.vocabulary import IdVocabulary, Vocabulary
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.job import TrainingJob
from ipu_t5.training.objective import Objective

if TYPE_CHECKING:
    from ipu_t5.attributes.judges import Judges


def rewriter_of(attachments: Attachments) -> Rewriter | None:
    """The rewriter that a checkpoint's files name, if any."""
    if ATTRIBUTES_FILE not in attachments:
        return None
    from ipu_t5.attributes.rewriter import AttributeRewriter

    return AttributeRewriter(attachments)


def attachments_for_export(attachments: Attachments) -> Attachments:
    """A checkpoint's attachments, less whatever could give its training text away."""
    if ATTRIBUTES_FILE not in attachments:
        return attachments
    from ipu_t5.attributes import rewriter_config

    return rewriter_config.attachments_for_export(attachments)


def tasks_for_objective(tasks: TaskSet, objective: Objective, vocabulary: Vocabulary) -> TaskSet:
    """The Tasks as training reads them. For a recipe, any whose rows have an attribute is an attribute Task."""
    if not objective.is_recipe and not _has_attribute_task(tasks):
        return tasks
    if isinstance(vocabulary, IdVocabulary):
        raise UserError(
            f"Attribute transfer works on text, and {tasks.name!r} has only ready-made ids. "
            f"Give the {setting('vocabulary')} that made them."
        )
    return tasks.as_attribute_tasks(vocabulary)


def with_recipe(job: TrainingJob, tasks: TaskSet, start: InitialState) -> tuple[TrainingJob, InitialState]:
    """Sets up the recipe of an attribute Task. Training on any other leaves a model that doesn't rewrite."""
    if not job.objective.is_recipe and not tasks.attribute_splits():
        return job, start._replace(attachments={})
    from ipu_t5.attributes import training

    return training.with_recipe(job, tasks, start)


def planned_network(objective: Objective, network: T5) -> T5:
    """The network that training would use, which a recipe may change."""
    if not objective.is_recipe:
        return network
    from ipu_t5.attributes.training import network_for_planning

    return network_for_planning(objective, network)


def evaluator_for(
    tasks: TaskSet, settings: EvalSettings, summary_dir: Path, judges: Judges | None, strength: float | None
) -> Evaluator:
    """The evaluator for these Tasks. Whether rows with an attribute are rewritten depends on the model."""
    if _has_attribute_task(tasks) and settings.rank_labels:
        raise _no_labels_error(tasks)
    return _EvaluatorByModel(tasks, settings, summary_dir, judges, strength)


@dataclass
class _EvaluatorByModel:
    """Makes the evaluator that suits each model and the Tasks. It refuses the settings of the other kind."""

    tasks: TaskSet
    settings: EvalSettings
    summary_dir: Path
    judges: Judges | None
    strength: float | None
    _made: dict[bool, Evaluator] = field(default_factory=dict)  # By whether the model rewrites.

    def run(self, text_model: TextModel, seed: int) -> list[dict[str, Any]]:
        rewrites = text_model.rewriter is not None
        if rewrites not in self._made:
            is_transfer = rewrites or _has_attribute_task(self.tasks)
            vocabulary = text_model.runner.vocabulary
            self._made[rewrites] = self._make(self.tasks.as_attribute_tasks(vocabulary) if is_transfer else self.tasks)
        return self._made[rewrites].run(text_model, seed)

    def _make(self, tasks: TaskSet) -> Evaluator:
        if not tasks.attribute_splits():
            if self.judges is not None or self.strength is not None:
                judge = advice(python="judges", command_line="a judge")
                given = judge if self.strength is None else setting("strength")
                raise UserError(
                    f"Only attribute Tasks take {given}, on a model that rewrites, and {tasks.name!r} isn't one. "
                    "Leave that out."
                )
            return TaskEvaluator(tasks, self.settings, self.summary_dir)
        if self.settings.rank_labels:
            raise _no_labels_error(tasks)
        from ipu_t5.attributes.evaluation import TransferEvaluator
        from ipu_t5.attributes.judges import Judges

        judges = self.judges or Judges()
        return TransferEvaluator(tasks.members, tasks.split, self.settings, self.summary_dir, judges, self.strength)


def _has_attribute_task(tasks: TaskSet) -> bool:
    return any(task.attribute_splits for task in tasks.members)


def _no_labels_error(tasks: TaskSet) -> UserError:
    return UserError(
        f"{tasks.name!r} is an attribute Task, and has no labels to rank. Leave out {setting('rank_labels')}."
    )
