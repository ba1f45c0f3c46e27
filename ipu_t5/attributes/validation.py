"""Validation during training, for attribute Tasks."""

from __future__ import annotations

import functools
import hashlib
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np

from ipu_t5.attributes.corpus import Corpus, seeded_sample
from ipu_t5.attributes.evaluation import TransferEvaluator
from ipu_t5.attributes.recipe import Recipe, RecipeContext, Text
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.evaluation.evaluator import EvalSettings
from ipu_t5.inference.text_model import TextModel
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.validation import Scorer, Validation, measures, task_scorers

if TYPE_CHECKING:
    from ipu_t5.data.seqio.task_set import TaskSet


def transfer_scorers(
    recipe: Recipe,
    room: RecipeContext,
    process_group: ProcessGroup,
    tasks: TaskSet,
    settings: Validation,
    model: TextModel,
    start: InitialState,
    lengths: Mapping[str, int] | None,
) -> Mapping[str, Scorer]:
    """The recipe's loss, with the same noise every time, and `eval`'s scores by the quick classifier."""
    from ipu_t5.data.seqio.attribute_task import attribute_sources  # Loads seqio.

    scorers = {}
    for task, source in attribute_sources(tasks).items():
        whole = source.texts(tasks.split)
        limit = settings.max_examples and -(-settings.max_examples // max(1, len(whole)))
        held_out = {room.rewriter_config.index(name): seeded_sample(own, limit) for name, own in whole.items()}
        eval_settings = EvalSettings(settings.decoding, False, limit, process_group)
        evaluation = TransferEvaluator({task: source}, tasks.split, eval_settings, None)
        evaluation.open(room.rewriter_config, with_judges=not settings.loss_only)
        measure = functools.partial(_measure, recipe, room, held_out, None if settings.loss_only else evaluation)
        scorers[task] = Scorer(measure, hashlib.sha256(repr(held_out).encode()).hexdigest()[:16])
    return scorers or task_scorers(tasks, settings, model, start, lengths)


def _measure(
    recipe: Recipe,
    room: RecipeContext,
    held_out: Mapping[int, list[str]],
    evaluation: TransferEvaluator | None,
    model: TextModel,
) -> dict[str, Any]:
    random, encode, most = np.random.default_rng(0), room.vocabulary.encode, room.lengths.targets - 1
    texts = [Text(np.array(encode(text)[:most], np.int64), index) for index, own in held_out.items() for text in own]
    pools = [held_out.get(index, trained_on) for index, trained_on in enumerate(room.corpus.texts)]
    room = room._replace(corpus=Corpus(room.corpus.attributes, pools, None))
    terms = recipe.examples([texts[index] for index in random.permutation(len(texts))], room, model.predictor, random)
    examples = [example for term in terms for example in term]
    loss = -sum(model.score(examples)) / sum(example.loss_tokens for example in examples)
    (result,) = evaluation.results(model, room.rewriter_config, 0) if evaluation else ({},)
    return {"loss": loss, **measures(result)}
