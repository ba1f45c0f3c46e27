"""Readies a call to `train` for an attribute Task."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Mapping

from ipu_t5.attributes.corpus import Corpus, check_rare_attributes, extra_draws
from ipu_t5.attributes.infilling import Infilling
from ipu_t5.attributes.recipe import Recipe, RecipeContext, RecipeObjective
from ipu_t5.attributes.rewriter_config import RewriterConfig
from ipu_t5.attributes.validation import transfer_scorers
from ipu_t5.core.errors import UserError
from ipu_t5.core.seeds import derive_seed
from ipu_t5.models.t5 import T5
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.job import TrainingJob
from ipu_t5.training.objective import Objective

if TYPE_CHECKING:
    from ipu_t5.data.seqio.task_set import TaskSet


def with_recipe(job: TrainingJob, tasks: TaskSet, start: InitialState) -> tuple[TrainingJob, InitialState]:
    """An ordinary Task, or an objective of the user's own, needs nothing, and leaves a model that doesn't rewrite."""
    recipe = _recipe(job.objective, tasks)
    if recipe is None:
        return job, start._replace(attachments={})
    corpus, rewriter_config, extra = job.estimator.process_group().on_rank_zero(lambda: _fit(recipe, job, tasks, start))
    room = RecipeContext(rewriter_config, corpus, start.vocabulary, job.rows.lengths)
    scorers = functools.partial(transfer_scorers, recipe, room, job.estimator.process_group())
    job = dataclasses.replace(
        job,
        objective=RecipeObjective.of(recipe, room, job.settings.seed, extra),
        open_scorers=scorers,
        validation_method={"classifier": "quick"},
    )
    network = recipe.network(start.network, len(rewriter_config.attributes), derive_seed(job.settings.seed, "recipe"))
    if network is not start.network:
        if start.resumed:
            raise UserError(
                f"{job.run.path} began without these changes to the network, so it can't resume with them. "
                "Use a new model_dir, with this one as init_checkpoint."
            )
        start = start._replace(network=network, inherited=None)
    return job, start._replace(attachments=rewriter_config.attachments())


def as_planned(objective: Objective, network: T5) -> T5:
    """The network that training would use. A plan reads no Task, so a new run is taken to have two attributes."""
    if not isinstance(objective, Recipe):
        return network
    return objective.network(network, network.architecture.attribute_embeddings or 2, seed=0)


def _recipe(objective: Objective, tasks: TaskSet) -> Recipe | None:
    from ipu_t5.data.seqio.attribute_task import attribute_sources  # Loads seqio.

    if attribute_sources(tasks):
        if type(objective) is Objective:
            # Passing the defaults too would overwrite those of Infilling's that are bound in gin.
            return Infilling(
                **{name: value for name, value in vars(objective).items() if value != getattr(Objective, name)}
            )
        return objective if isinstance(objective, Recipe) else None
    if isinstance(objective, Recipe):
        raise UserError(
            f"{type(objective).__name__} learns from texts with attributes, and {tasks.name!r} isn't such a Task. "
            "Register it with ipu_t5.add_attribute_task, or pass objective=None."
        )
    return None


def _fit(
    recipe: Recipe, job: TrainingJob, tasks: TaskSet, start: InitialState
) -> tuple[Corpus, RewriterConfig, list[float]]:
    tasks.check_files()
    parts = [(task.source.texts(tasks.split), rate) for task, rate in zip(tasks.members, tasks.rates) if rate]
    corpus = Corpus.of((texts for texts, _ in parts), tasks.fingerprints())
    corpus.attributes_by_tokens(start.vocabulary, job.rows.lengths.inputs)  # Refuses before the classifier's fit.
    if not start.resumed:
        check_rare_attributes(corpus)
    grouping = job.settings.group_by_attribute
    if isinstance(grouping, Mapping) and (unused := [name for name, weight in grouping.items() if not weight]):
        raise UserError(
            f"group_by_attribute gives {unused[0]!r} no turns, so the model couldn't learn to rewrite toward it. "
            "Give it a weight, or leave it out of the Task."
        )
    saved = RewriterConfig.read(start.attachments)
    rewriter_config = recipe.rewriter_config(corpus, start.vocabulary, saved)
    if saved and (saved.recipe, list(saved.attributes)) != (rewriter_config.recipe, list(rewriter_config.attributes)):
        raise UserError(
            f"{job.run.path} is learning the {saved.recipe} recipe for {list(saved.attributes)}, and this call asks "
            f"for the {rewriter_config.recipe} recipe for {list(rewriter_config.attributes)}. "
            "Give the same objective and attributes as before, or use a new model_dir."
        )
    return corpus, rewriter_config, [] if grouping else extra_draws(corpus, parts)
