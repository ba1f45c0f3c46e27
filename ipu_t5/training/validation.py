"""Validation during training: its settings, the scorers that measure each Task, and the hook that runs them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import numbers
import re
import statistics
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Mapping, NamedTuple, Optional, Sequence

from ipu_t5.checkpoints.history import History
from ipu_t5.core.checks import UNSET, check_float, check_int, check_type
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.data.eval_set import EvalSet
from ipu_t5.data.task_set import TaskSet
from ipu_t5.decoding.options import Decoding, changed_options, options_of, with_options
from ipu_t5.evaluation.classification_report import classification_report
from ipu_t5.evaluation.evaluator import (
    MAX_TASKS_REPORTED,
    audit_eval_set,
    check_rank_labels,
    model_outputs,
    read_eval_sets,
)
from ipu_t5.inference.constraints import constraint_of
from ipu_t5.inference.runner import ModelRunner
from ipu_t5.training import loop
from ipu_t5.training.callbacks import CallbackHandler
from ipu_t5.training.early_stopping import EarlyStopping
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.interrupts import Interrupts
from ipu_t5.training.loop import LoopHook, StepRecord
from ipu_t5.training.open_tasks import TaskOrName

_LOWER_IS_BETTER = re.compile(r"(?<![a-z])((log)?loss|perplexity|errors?|ppl|nll|[wct]er|r?mse|mae|distance)(?![a-z])")
_NOT_METRICS = ("step", "task", "split", "also_in_train")
_MAX_PARTS_LOGGED = 20
_ERROR_ANALYSIS = "error analysis"  # What a scorer may return beside its metrics.


@dataclass(frozen=True, init=False)
class Validation:
    """Measures the model as it trains, keeps its best checkpoint, and can stop it early.

    Args:
        every: Steps between validations. None means as between checkpoints. The last step is validated too.
        task: The `Dataset`, Task or Mixture to validate on. None means the one being trained.
        split: The split of it to validate on.
        max_examples: Uses a random sample of so many from each Task, the same one every time.
        metric: What makes a checkpoint the best: "loss" or one of the Task's metrics. For a Mixture it is the mean
            over the Tasks that have it, or with "<task>/<metric>" one Task's.
        higher_is_better: None means True, unless the metric is named like a loss, an error or a perplexity.
        patience: Stops after so many validations in a row without an improvement. None never stops.
        min_delta: The least gain that counts as an improvement for `patience`. Any gain makes a new best checkpoint.
        loss_only: Leaves out the Task's metrics, and so the time that decoding takes.
        beam_size: As in `Decoding`.
        max_length: As in `Decoding`.
        rank_labels: As for `eval`.
        decoding: How outputs are chosen. None means greedily.
        **options: Any other field of `Decoding`.
    """

    every: int | None
    task: TaskOrName | None
    split: str
    max_examples: int | None
    metric: str
    higher_is_better: bool | None
    patience: int | None
    min_delta: float
    loss_only: bool
    rank_labels: bool | Sequence[str]
    decoding: Decoding

    def __init__(
        self,
        every: int | None = None,
        task: TaskOrName | None = None,
        split: str = "validation",
        max_examples: int | None = None,
        metric: str = "loss",
        higher_is_better: bool | None = None,
        patience: int | None = None,
        min_delta: float = 0.0,
        loss_only: bool = False,
        beam_size: int = UNSET,
        max_length: int | None = UNSET,
        rank_labels: bool | Sequence[str] = False,
        decoding: Decoding | None = None,
        **options: Any,
    ):
        vars(self).update(  # Assigning is closed to a frozen dataclass.
            every=every,
            task=task,
            split=split,
            max_examples=max_examples,
            metric=metric,
            higher_is_better=higher_is_better,
            patience=patience,
            min_delta=min_delta,
            loss_only=loss_only,
            rank_labels=rank_labels,
            decoding=with_options(decoding, {"beam_size": beam_size, "max_length": max_length, **options}),
        )
        for name in ("every", "max_examples", "patience"):
            if getattr(self, name) is not None:
                check_int(f"Validation's {name}", getattr(self, name))
        for name, example in (("split", "validation"), ("metric", "accuracy")):
            if not isinstance(value := getattr(self, name), str) or not value:
                raise UserError(f"Validation's {name} must be a name, such as {example!r}, not {value!r}.")
        if self.higher_is_better is not None:
            check_type("Validation's higher_is_better", self.higher_is_better, bool)
        check_float("Validation's min_delta", self.min_delta)
        check_type("Validation's loss_only", self.loss_only, bool)
        if self.loss_only and _without_task(self.metric) != "loss":
            raise UserError(f"With loss_only, there is no {self.metric!r} to choose by. Leave out one of the two.")
        check_rank_labels(self.rank_labels)

    @property
    def sign(self) -> int:
        """1 if a higher score is better, and -1 if a lower one is."""
        if self.higher_is_better is None:
            return -1 if is_lower_better(self.metric) else 1
        return 1 if self.higher_is_better else -1

    def as_given(self) -> dict[str, Any]:
        """The arguments that make it. Its decoding is among them as keywords, out of reach of `Decoding`'s bindings."""
        arguments = {name: value for name, value in vars(self).items() if name != "decoding"}
        return {**arguments, **changed_options(self.decoding)}

    def score(self, results: Sequence[Mapping[str, Any]]) -> float | None:
        """The value of `metric`, or None where it is undefined, as a correlation is for constant predictions.

        Args:
            results: A dict for each Task, as `Callback.on_validation` is given.
        """
        values_by_metric: dict[str, list[float]] = {}
        for result in results:
            for name, value in numeric_metrics(result).items():
                values_by_metric.setdefault(name, []).append(value)
                values_by_metric.setdefault(f"{result['task']}/{name}", []).append(value)
        if self.metric not in values_by_metric:
            names = sorted({name for result in results for name in numeric_metrics(result)})
            hint = did_you_mean(self.metric, values_by_metric)
            metric, metrics = (
                setting("Validation's metric"),
                advice(python="add_task's metrics", command_line="--metrics"),
            )
            raise UserError(
                f"{metric} is {self.metric!r}, but the results have {names}. Choose one of those, or add "
                f"it to {metrics}, and run it again to go on.{hint}"
            )
        values = values_by_metric[self.metric]
        return statistics.fmean(values) if all(map(math.isfinite, values)) else None


def numeric_metrics(result: Mapping[str, Any]) -> dict[str, float]:
    """The loss and those metrics of a result that are numbers. seqio's may also be text or images."""
    return {
        name: float(value)
        for name, value in result.items()
        if name not in _NOT_METRICS and isinstance(value, numbers.Real)
    }


def is_lower_better(metric: str) -> bool:
    """Whether a metric is named like a loss, an error, a distance or a perplexity."""
    return bool(_LOWER_IS_BETTER.search(_without_task(metric).lower()))


def _without_task(metric: str) -> str:
    return metric.rpartition("/")[2]


class Scorer(NamedTuple):
    """What measures a model on one Task's validation examples."""

    measure: Callable[[ModelRunner], Mapping[str, Any]]  # Returns "loss" and any metrics. Every process calls it.
    fingerprint: str = ""  # Changes with the examples, since a score on other examples doesn't compare.


# Returns a scorer for each Task, by name. It runs in every process, once for each call to `train`, before anything is
# written: this is the place to read the data, and to refuse it.
ScorerFactory = Callable[
    ["TaskSet", Validation, ModelRunner, InitialState, Optional[Mapping[str, int]]], Mapping[str, Scorer]
]


def task_scorers(
    tasks: TaskSet, settings: Validation, model: ModelRunner, initial: InitialState, lengths: Mapping[str, int] | None
) -> Mapping[str, Scorer]:
    """The default `ScorerFactory`: the loss, and each Task's own metrics as `eval` computes them."""
    constraint_of(settings.decoding, model.vocabulary)  # To refuse a bad one before the first step.
    scorers = {}
    for data in read_eval_sets(tasks, model.vocabulary, lengths, settings.max_examples):
        data.check_labels(model.config.labels, needs_labels=True)
        audit_eval_set(model, data, settings.decoding.max_length)
        is_ranked = settings.rank_labels and _wants_metrics(settings, data)
        labels = data.label_words(settings.rank_labels, model.config.labels) if is_ranked else ()
        model.with_lengths(data.lengths).label_ids(labels, "rank_labels")
        scorers[data.name] = Scorer(functools.partial(_score, data, settings, labels), _fingerprint(data))
    return scorers


def _fingerprint(data: EvalSet) -> str:
    tokens = [(example.inputs.tolist(), example.targets.tolist()) for example in data.examples]
    return hashlib.sha256(repr(tokens).encode()).hexdigest()[:16]


def _wants_metrics(settings: Validation, data: EvalSet) -> bool:
    return data.has_metrics and not settings.loss_only


def _score(data: EvalSet, settings: Validation, labels: Sequence[str], model: ModelRunner) -> dict[str, Any]:
    with_metrics = _wants_metrics(settings, data)
    options = model.search_config(options_of(settings.decoding)) if with_metrics else None
    outputs = model_outputs(model, data, options, 0, labels, with_scores=True)
    if not with_metrics:
        return {"loss": outputs.loss(data), **data.overlap, **outputs.by_attribute(data, with_metrics=False)}
    return {
        "loss": outputs.loss(data),
        **outputs.metrics(data),
        **data.overlap,
        **outputs.by_attribute(data),
        _ERROR_ANALYSIS: outputs.error_analysis(data, model.config.labels),
    }


def _describe(result: Mapping[str, Any]) -> str:
    """A line of a result's scores, and one for each part that counts its own examples, as an attribute does."""
    lines: dict[str, list[str]] = {"": []}
    for name, value in numeric_metrics(result).items():
        part, _, metric = name.rpartition("/")
        part, metric = (part, metric) if f"{part}/examples" in result else ("", name)
        lines.setdefault(part, []).append(f"{metric} {value:.5g}")
    if overlap := result.get("also_in_train"):
        lines[""].append(f"({overlap:,} of its inputs are also trained on)")
    whole, *parts = ("  ".join([f"  {part}:", *scores] if part else scores) for part, scores in lines.items())
    rest = [f"  and {len(parts) - _MAX_PARTS_LOGGED:,} more"] if len(parts) > _MAX_PARTS_LOGGED else []
    return "\n".join([whole, *parts[:_MAX_PARTS_LOGGED], *rest])


def validation_goal(settings: Validation, scorers: Mapping[str, Scorer]) -> dict[str, Any]:
    """All that decides what a validation's score measures, for `EarlyStopping.set_goal`."""
    goal = {
        "sign": settings.sign,
        "examples": {task: scorer.fingerprint for task, scorer in scorers.items()},
        "metric": settings.metric,
        "split": settings.split,
    }
    if _without_task(settings.metric) != "loss":
        # Saved goals hold these three, and any other decoding option only if it was changed.
        decoding = settings.decoding
        goal.update(beam_size=decoding.beam_size, max_length=decoding.max_length, rank_labels=settings.rank_labels)
        goal.update(changed_options(decoding))
    return goal


@dataclass
class Validator(LoopHook):
    """The hook that validates `every` so many steps and at the last, and stops the run when its patience is spent."""

    settings: Validation
    every: int | None  # Steps, or None for an epoch.
    scorers: Mapping[str, Scorer]
    model: ModelRunner
    early_stopping: EarlyStopping
    process_group: ProcessGroup
    callback_handler: CallbackHandler
    interrupts: Interrupts
    _error_analyses: dict[str, Mapping[str, Any]] = field(default_factory=dict)  # The last validation's, by Task.

    def on_start(self, step: int, last_step: int) -> None:
        if pending := self.early_stopping.pending_validation:
            self._validate(step, pending["is_due"])
            self.early_stopping.finished_pending_validation = not self.early_stopping.pending_validation

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        step = records[-1]["step"]
        is_due = loop.is_due(records, self.every)
        if is_due or step == self.callback_handler.run.last_step:
            self._validate(step, is_due)

    def on_stop(self, step: int) -> None:
        """Logs how the best checkpoint did on each class."""
        if len(self.scorers) > MAX_TASKS_REPORTED or self.process_group.rank:
            return
        for review in History(self.callback_handler.run.model_dir).reviews():
            if review.get("kind") == "validation" and "confusion" in review:
                log.info(f"Validation at step {review['step']} on {review['task']}:\n{classification_report(review)}")

    def _validate(self, step: int, is_due: bool) -> None:
        """Validates. If that fails or is cut short, it stays pending: the run saves, and the next call validates."""
        self.early_stopping.pending_validation = {"is_due": is_due}
        try:
            if results := self.interrupts.run_interruptibly(functools.partial(self._measure, step)):
                try:
                    self._update_best(step, self.settings.score(results), is_due)
                    self.early_stopping.pending_validation = None
                finally:
                    self.callback_handler.on_validation(results)
        except (Exception, SystemExit) as error:  # Such as from the user's own metric. It mustn't cost the steps.
            self.callback_handler.stop_with_error(error, "validation")

    def _measure(self, step: int) -> list[StepRecord]:
        model = replace(self.model, step=step)
        results = []
        for task, scorer in self.scorers.items():
            # All go by the first process's, so that they stop together even if a metric is random.
            metrics = dict(self.process_group.on_every_rank(functools.partial(scorer.measure, model))[0])
            if analysis := metrics.pop(_ERROR_ANALYSIS, None):
                self._error_analyses[task] = analysis
            results.append({"step": step, "task": task, "split": self.settings.split, **metrics})
            log.info(f"Validation at step {step} on {task}:  {_describe(results[-1])}")
        return results

    def _update_best(self, step: int, score: float | None, is_due: bool) -> None:
        run = self.callback_handler.run
        self.early_stopping.update(step, score, self.settings.min_delta, is_due)
        run.best_step = self.early_stopping.best_step
        if run.best_step in (step, None) and self.process_group.rank == 0:
            with contextlib.suppress(OSError):  # The recorder warns of a history that can't be written.
                History(run.model_dir).set_validation_reviews(step, self.settings.split, self._error_analyses)
        if reason := self.early_stopping.reason_to_stop():
            run.stop(reason)
        elif run.best_step is not None:
            log.info(f"The best {self.settings.metric} so far is {self.early_stopping.describe_best()}.")
