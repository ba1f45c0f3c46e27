"""How validation measures one Task. A kind of Task that is evaluated in its own way supplies its own `OpenScorers`."""

from __future__ import annotations

import functools
import hashlib
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Optional, Sequence

from ipu_t5.evaluation.evaluate import audit, decoded_texts, read_eval_sets
from ipu_t5.evaluation.loaded_model import LoadedModel
from ipu_t5.loading import Start
from ipu_t5.training.validation import Validation

if TYPE_CHECKING:
    from ipu_t5.data.eval_set import EvalSet
    from ipu_t5.data.task_set import TaskSet


class Scorer(NamedTuple):
    measure: Callable[[LoadedModel], Mapping[str, Any]]  # Returns "loss" and any metrics. Every process calls it.
    fingerprint: str = ""  # Changes with the examples, since a score on other examples doesn't compare.


# Returns a scorer for each Task, by name. It runs in every process, once for each call to `train`, before anything is
# written: this is the place to read the data, and to refuse it.
OpenScorers = Callable[["TaskSet", Validation, LoadedModel, Start, Optional[Mapping[str, int]]], Mapping[str, Scorer]]


def task_scorers(
    tasks: TaskSet, settings: Validation, model: LoadedModel, start: Start, lengths: Mapping[str, int] | None
) -> Mapping[str, Scorer]:
    """The loss, and each Task's own metrics as `eval` computes them."""
    scorers = {}
    for data in read_eval_sets(tasks, model.vocabulary, lengths, settings.max_examples):
        audit(model, data, settings.max_length)
        ranks = settings.rank_labels and _wants(settings, data)
        words = data.label_words(settings.rank_labels, model.config.labels) if ranks else ()
        scorers[data.name] = Scorer(functools.partial(_score, data, settings, words), _fingerprint(data))
    return scorers


def _fingerprint(data: EvalSet) -> str:
    tokens = [(example.inputs.tolist(), example.targets.tolist()) for example in data.examples]
    return hashlib.sha256(repr(tokens).encode()).hexdigest()[:16]


def _wants(settings: Validation, data: EvalSet) -> bool:
    return data.has_metrics and not settings.loss_only


def _score(data: EvalSet, settings: Validation, words: Sequence[str], model: LoadedModel) -> dict[str, Any]:
    options, model = settings.decoding(model.lengths.targets), model.with_lengths(data.lengths)
    scores = model.score(data.examples)
    result = {"loss": -sum(scores) / max(1, sum(example.loss_tokens for example in data.examples))}
    if not _wants(settings, data):
        return result
    texts, outputs = decoded_texts(model, data, options, 0, words) if data.needs_predictions else ([], [])
    return {**result, **data.metrics(outputs, data.postprocess(texts), scores)}
