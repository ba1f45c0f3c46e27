"""Training on an attribute Task: setting up its recipe as the job's objective, and its validation scorers."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from typing import Any, Mapping, Sequence

import numpy as np

from ipu_t5.attributes.corpus import Corpus, check_rare_attributes, oversampling_rates, seeded_sample
from ipu_t5.attributes.evaluation import TransferEvaluator
from ipu_t5.attributes.infilling import Infilling
from ipu_t5.attributes.recipe import Recipe, RecipeContext, RecipeObjective, labelled
from ipu_t5.attributes.rewriter_config import INFILLING, RewriterConfig
from ipu_t5.attributes.rewriting import Rewriting
from ipu_t5.core.batch import Example
from ipu_t5.core.errors import UserError
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.seeds import derive_seed
from ipu_t5.core.setting_names import setting
from ipu_t5.data.attribute_sample import SampledSplits
from ipu_t5.data.task_set import TaskSet
from ipu_t5.decoding.options import options_of
from ipu_t5.evaluation.evaluator import EvalSettings
from ipu_t5.inference.runner import ModelRunner
from ipu_t5.models.t5 import T5
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.job import TrainingJob
from ipu_t5.training.objective import Objective
from ipu_t5.training.validation import Scorer, Validation, numeric_metrics, task_scorers


def with_recipe(job: TrainingJob, tasks: TaskSet, initial: InitialState) -> tuple[TrainingJob, InitialState]:
    """Gives the job an attribute Task's objective and scorers, and the initial state its `RewriterConfig`.

    An ordinary Task, or an objective of the user's own, needs none, and leaves a model that doesn't rewrite.
    """
    recipe = _recipe_for(job.objective, tasks, initial)
    if recipe is None:
        return job, initial._replace(attachments={})
    corpus, rewriter_config, rates = job.process_group.on_rank_zero(lambda: _fit(recipe, job, tasks, initial))
    phrases = job.process_group.on_rank_zero(lambda: recipe.phrase_table(corpus))
    context = RecipeContext(rewriter_config, corpus, initial.vocabulary, job.rows.lengths, phrases)
    scorers = functools.partial(transfer_scorers, recipe, context, job.process_group)
    job = dataclasses.replace(
        job,
        objective=RecipeObjective.of(recipe, context, job.settings.seed, rates),
        make_scorers=scorers,
        scorer_details={"classifier": "quick"},
    )
    network = recipe.network(initial.network, len(rewriter_config.attributes), derive_seed(job.settings.seed, "recipe"))
    if network is not initial.network:
        if initial.resumed:
            raise UserError(
                f"{job.checkpoints.path} began without these changes to the network, so it can't resume with them. "
                f"Use a new {setting('model_dir')}, with this one as {setting('init_checkpoint')}."
            )
        initial = initial._replace(network=network, mesh_optimizer_state=None)
    return job, initial._replace(attachments=rewriter_config.attachments())


def network_for_planning(objective: Objective, network: T5) -> T5:
    """The network that training would use. A plan reads no Task, so a new run is taken to have two attributes."""
    if not isinstance(objective, Recipe):
        return network
    return objective.network(network, network.architecture.attribute_embeddings or 2, seed=0)


def _recipe_for(objective: Objective, tasks: TaskSet, initial: InitialState) -> Recipe | None:
    """The recipe to train with, if any. On an attribute Task, a plain `Objective` means the run's, or `Rewriting`."""
    if tasks.attribute_splits():
        if type(objective) is Objective:
            saved = RewriterConfig.read(initial.attachments)
            # Passing the defaults too would overwrite those of the recipe's that are bound in gin.
            given = {name: value for name, value in vars(objective).items() if value != getattr(Objective, name)}
            return (Infilling if saved and saved.recipe == INFILLING else Rewriting)(**given)
        return objective if isinstance(objective, Recipe) else None
    if isinstance(objective, Recipe):
        raise UserError(
            f"{type(objective).__name__} learns from texts with attributes, and {tasks.name!r} isn't such a Task. "
            "Give its examples an 'attribute' feature or column, a string or a whole number, or register it with "
            "ipu_t5.add_attribute_task, or pass objective=None."
        )
    return None


def _fit(
    recipe: Recipe, job: TrainingJob, tasks: TaskSet, initial: InitialState
) -> tuple[Corpus, RewriterConfig, list[float]]:
    """Reads the texts, and returns their corpus, the model's config, and the rare attributes' oversampling rates."""
    tasks.check_files()
    splits = tasks.attribute_splits()
    drawn = [splits[task.name] for task, _ in tasks.drawn]
    pairs = [each.pairs() for each in drawn] if tasks.split == "train" else []
    corpus = Corpus.of((each.texts(tasks.split) for each in drawn), tasks.fingerprints(), pairs)
    if corpus.pairs and not recipe.takes_pairs:
        raise UserError(
            f"{tasks.name!r} has pairs, which {type(recipe).__name__} can't learn from. "
            "Train a new run with attributes/rewriting.gin or objective=ipu_t5.Rewriting(), or leave the pairs out."
        )
    corpus = corpus.with_pairs_within(initial.vocabulary, min(job.rows.lengths))
    corpus.attributes_by_tokens(initial.vocabulary, job.rows.lengths.inputs)  # Refuses before the classifier's fit.
    if not initial.resumed:
        check_rare_attributes(corpus)
    grouping = job.settings.group_by_attribute
    if isinstance(grouping, Mapping) and (unused := [name for name, weight in grouping.items() if not weight]):
        raise UserError(
            f"group_by_attribute gives {unused[0]!r} no turns, so the model couldn't learn to rewrite toward it. "
            "Give it a weight, or leave it out of the Task."
        )
    saved = RewriterConfig.read(initial.attachments)
    rewriter_config = recipe.rewriter_config(corpus, initial.vocabulary, saved)
    if saved and (saved.recipe, list(saved.attributes)) != (rewriter_config.recipe, list(rewriter_config.attributes)):
        raise UserError(
            f"{job.checkpoints.path} is learning the {saved.recipe} recipe for {list(saved.attributes)}, and this "
            f"call asks for the {rewriter_config.recipe} recipe for {list(rewriter_config.attributes)}. "
            f"Give the same objective and attributes as before, or use a new {setting('model_dir')}."
        )
    if list(corpus.attributes) == [1, 2] and all(isinstance(each, SampledSplits) for each in splits.values()):
        rewriter_config = dataclasses.replace(rewriter_config, counts_from_one=True)
    if grouping:
        return corpus, rewriter_config, []
    counts = [(task.attribute_counts(tasks.split, initial.vocabulary), rate) for task, rate in tasks.drawn]
    return corpus, rewriter_config, oversampling_rates(corpus, counts)


def transfer_scorers(
    recipe: Recipe,
    context: RecipeContext,
    process_group: ProcessGroup,
    tasks: TaskSet,
    settings: Validation,
    model: ModelRunner,
    initial: InitialState,
    lengths: Mapping[str, int] | None,
) -> Mapping[str, Scorer]:
    """Validation's scorers: the recipe's loss, with the same noise every time, and `eval`'s metrics.

    The quick classifier is their judge.
    """
    scorers = {}
    tasks = tasks.as_attribute_tasks(initial.vocabulary)
    splits = tasks.attribute_splits()
    for task in tasks.members if splits else ():
        texts = splits[task.name].texts(tasks.split)
        limit = math.ceil(settings.max_examples / max(1, len(texts))) if settings.max_examples else None
        held_out = {context.rewriter_config.index(name): seeded_sample(group, limit) for name, group in texts.items()}
        eval_settings = EvalSettings(options_of(settings.decoding), False, limit, process_group)
        evaluator = TransferEvaluator([task], tasks.split, eval_settings, None, mixture=tasks.members)
        evaluator.prepare(context.rewriter_config, with_judges=not settings.loss_only)
        measure = functools.partial(
            _measure, recipe.for_validation(), context, held_out, None if settings.loss_only else evaluator
        )
        scorers[task.name] = Scorer(measure, hashlib.sha256(repr(held_out).encode()).hexdigest()[:16])
    return scorers or task_scorers(tasks, settings, model, initial, lengths)


def _measure(
    recipe: Recipe,
    context: RecipeContext,
    held_out: Mapping[int, list[str]],
    evaluator: TransferEvaluator | None,
    model: ModelRunner,
) -> dict[str, Any]:
    random = np.random.default_rng(0)
    texts = [labelled(text, index, context) for index, group in held_out.items() for text in group]
    pools = [held_out.get(index, trained_on) for index, trained_on in enumerate(context.corpus.texts)]
    context = context._replace(corpus=Corpus(context.corpus.attributes, pools, None))
    terms = recipe.examples(
        [texts[index] for index in random.permutation(len(texts))], context, model.predictor, random
    )
    examples = [example for term in terms for example in term]
    scored = list(zip(examples, model.score(examples)))
    by_attribute: dict[str, float] = {}
    for index, group in held_out.items():
        name = context.rewriter_config.attributes[index]
        by_attribute[f"{name}/examples"] = len(group)
        if own := [(example, score) for example, score in scored if example.attribute == index]:
            by_attribute[f"{name}/loss"] = _loss(own)
    metrics = numeric_metrics(evaluator.evaluate(model, context.rewriter_config, 0)[0]) if evaluator else {}
    return {"loss": _loss(scored), **metrics, **by_attribute}


def _loss(scored: Sequence[tuple[Example, float]]) -> float:
    return -sum(score for _, score in scored) / sum(example.loss_tokens for example, _ in scored)
