"""Where attribute transfer plugs into `Model`. Its code is imported only for a model or a Task that needs it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ipu_t5.checkpoints.attachments import ATTRIBUTES_FILE, Attachments
from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.data.task_set import TaskSet
from ipu_t5.evaluation.evaluator import EvalSettings, Evaluator, TaskEvaluator
from ipu_t5.inference.text_model import Rewriter
from ipu_t5.models.t5 import T5
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.job import TrainingJob
from ipu_t5.training.objective import Objective

if TYPE_CHECKING:
    from ipu_t5.attributes.judges import Judges


def rewriter_of(attachments: Attachments) -> Rewriter | None:
    """The rewriter that a checkpoint's files name, if any."""
    if ATTRIBUTES_FILE not in attachments:
        return None
    from ipu_t5.attributes.rewriting import AttributeRewriter

    return AttributeRewriter(attachments)


def attachments_for_export(attachments: Attachments) -> Attachments:
    """A checkpoint's attachments, less whatever could give its training text away."""
    if ATTRIBUTES_FILE not in attachments:
        return attachments
    from ipu_t5.attributes import rewriter_config

    return rewriter_config.attachments_for_export(attachments)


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
    """The evaluator for this kind of Task. It refuses the settings of the other kind."""
    sources = tasks.attribute_splits()
    if not sources:
        if judges is not None or strength is not None:
            judge = advice(python="judges", command_line="a judge")
            given = judge if strength is None else setting("strength")
            raise UserError(f"Only attribute Tasks take {given}, and {tasks.name!r} isn't one. Leave that out.")
        return TaskEvaluator(tasks, settings, summary_dir)
    if settings.rank_labels:
        raise UserError(
            f"{tasks.name!r} is an attribute Task, and has no labels to rank. Leave out {setting('rank_labels')}."
        )
    from ipu_t5.attributes.evaluation import TransferEvaluator
    from ipu_t5.attributes.judges import Judges

    return TransferEvaluator(sources, tasks.split, settings, summary_dir, judges or Judges(), strength)
