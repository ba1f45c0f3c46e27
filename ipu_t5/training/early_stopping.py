"""Validating as training goes on, and stopping when it no longer improves."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Mapping, Sequence

from ipu_t5.checkpoints.best_metric import BestMetric
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.decoding.options import changed_options
from ipu_t5.inference.text_model import TextModel
from ipu_t5.training.callbacks import CallbackHandler, TrainingRun
from ipu_t5.training.interrupts import Interrupts
from ipu_t5.training.loop import Hook, StepRecord
from ipu_t5.training.run_settings import plain
from ipu_t5.training.validation import Scorer, Validation, measures

PENDING_VALIDATION = "owed_validation"  # In the state of a checkpoint whose validation failed or was cut short.


@dataclasses.dataclass
class EarlyStopping:
    """Keeps the standing. A call without validation has one too, so that it passes on the run's best."""

    best_metric: BestMetric | None
    owed: Mapping[str, bool] | None = None  # The validation that has begun and not ended: whether it `is_due`.
    has_made_up: bool = False  # For the one that an earlier call owed.

    def state(self) -> dict[str, Any]:
        """For a checkpoint."""
        state = {"validation": self.best_metric and dataclasses.asdict(self.best_metric), PENDING_VALIDATION: self.owed}
        return {key: value for key, value in state.items() if value}

    def aim(self, settings: Validation, scorers: Mapping[str, Scorer]) -> None:
        """Starts afresh if the scores to come won't compare with those so far."""
        goal: dict[str, Any] = {
            "sign": settings.sign,
            "examples": {task: scorer.fingerprint for task, scorer in scorers.items()},
        }
        goal.update(metric=settings.metric, split=settings.split)
        if settings.metric.rpartition("/")[2] != "loss":
            goal.update(plain(_decoding_goal(settings)))
        if self.best_metric and self.best_metric.goal == goal:
            return
        if self.best_metric and self.best_metric.best_step is not None:
            old = self.best_metric.goal
            changed = [name for name in goal if old.get(name, goal[name]) != goal[name]] or ["decoding"]
            log.warning(
                f"Validation's {' and '.join(changed).replace('sign', 'direction')} changed, so earlier scores don't "
                f"compare. The best checkpoint will be chosen from those to come, and the best so far, at step "
                f"{self.best_metric.best_step}, may be pruned. The patience starts afresh."
            )
        self.best_metric = BestMetric(goal)

    def verdict(self, patience: int | None) -> str | None:
        """Why training should stop, if it should."""
        best_metric = self.best_metric
        if not best_metric or patience is None or best_metric.misses < patience:
            return None
        times = "1 validation" if best_metric.misses == 1 else f"{best_metric.misses} validations"
        best = "" if best_metric.best_step is None else f" (the best is {_best(best_metric)})"
        return f"{best_metric.goal['metric']} hasn't improved in {times}{best}"


@dataclasses.dataclass
class Validator(Hook):
    settings: Validation
    every: int
    scorers: Mapping[str, Scorer]
    model: TextModel
    early_stopping: EarlyStopping
    process_group: ProcessGroup
    run: TrainingRun
    callback_handler: CallbackHandler
    interrupts: Interrupts

    def on_start(self, step: int, last_step: int) -> None:
        if self.early_stopping.owed:
            self._attempt(step, self.early_stopping.owed["is_due"])
            self.early_stopping.has_made_up = not self.early_stopping.owed

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        step = records[-1]["step"]
        is_due = any(record["step"] % self.every == 0 for record in records)
        if is_due or step == self.run.last_step:
            self._attempt(step, is_due)

    def _attempt(self, step: int, is_due: bool) -> None:
        """If this fails, or a signal cuts it short, the run saves and stops, and the next call makes it up."""
        self.early_stopping.owed = {"is_due": is_due}
        try:
            if results := self.interrupts.unless_signalled(functools.partial(self._measure, step)):
                try:
                    self._judge(step, self.settings.score(results), is_due)
                    self.early_stopping.owed = None
                finally:
                    self.callback_handler.validated(results)
        except Exception as error:  # Such as from the user's own metric. It mustn't cost the steps made.
            self.callback_handler.fail(error, "validation")

    def _measure(self, step: int) -> list[StepRecord]:
        model, results = dataclasses.replace(self.model, step=step), []
        for task, scorer in self.scorers.items():
            # All go by the first process's, so that they stop together even if a metric is random.
            found = self.process_group.on_every_rank(functools.partial(scorer.measure, model))[0]
            results.append({"step": step, "task": task, "split": self.settings.split, **found})
            log.info(f"Validation at step {step} on {task}:  {_listed(results[-1])}")
        return results

    def _judge(self, step: int, score: float | None, is_due: bool) -> None:
        assert self.early_stopping.best_metric
        # One that is made only because a call ends mustn't stop a run in several calls sooner than a run in one.
        best_metric = self.early_stopping.best_metric = self.early_stopping.best_metric.after(
            step, score, self.settings.min_delta, is_due
        )
        self.run.best_step = best_metric.best_step
        if verdict := self.early_stopping.verdict(self.settings.patience):
            self.run.stop(verdict)
        elif best_metric.best_step is not None:
            log.info(f"The best {self.settings.metric} so far is {_best(best_metric)}.")


def _decoding_goal(settings: Validation) -> dict[str, Any]:
    """What decides the outputs. Saved goals hold these three, and any other option only if it was changed."""
    always = {"beam_size": settings.decoding.beam_size, "max_length": settings.decoding.max_length}
    return {**always, "rank_labels": settings.rank_labels, **changed_options(settings.decoding)}


def _listed(result: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {value:.5g}" for name, value in measures(result).items())


def _best(best_metric: BestMetric) -> str:
    return f"{best_metric.best_score:.5g}, at step {best_metric.best_step}"
