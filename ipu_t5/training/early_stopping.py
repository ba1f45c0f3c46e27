"""Early stopping: the best validation score so far, and whether the patience has run out."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

from ipu_t5.checkpoints.best_metric import BestMetric
from ipu_t5.core.logging import log

PENDING_VALIDATION = "owed_validation"  # In the state of a checkpoint whose validation failed or was cut short.


@dataclasses.dataclass
class EarlyStopping:
    """The validation state that each checkpoint saves.

    A call without validation has one too, so that its checkpoints pass on the run's best.

    Attributes:
        best_metric: The best score and the patience counter, or None if the run has never been validated.
        patience: Validations in a row without an improvement, after which training stops. None never stops.
        pending_validation: The validation that has begun and not ended, as {"is_due": whether it was scheduled}.
        finished_pending_validation: Whether this call has completed one that an earlier call left pending.
        superseded: The best under the goal before. Checkpoints keep it until the new goal has given a score, so that a
            mistyped metric costs nothing.
    """

    best_metric: BestMetric | None
    patience: int | None = None
    pending_validation: Mapping[str, bool] | None = None
    finished_pending_validation: bool = False
    superseded: BestMetric | None = None

    @property
    def best_step(self) -> int | None:
        return self.best_metric.best_step if self.best_metric else None

    def state(self) -> dict[str, Any]:
        """Returns the entries that a checkpoint's state keeps of it."""
        state: dict[str, Any] = {}
        if best_metric := self.superseded or self.best_metric:
            state["validation"] = best_metric.to_json()
        if self.pending_validation:
            state[PENDING_VALIDATION] = self.pending_validation
        return state

    def set_goal(self, goal: Mapping[str, Any]) -> None:
        """Sets what is measured. Under another goal scores don't compare, so the best and the patience are reset."""
        if self.best_metric and self.best_metric.goal == goal:
            return
        former = list(self.best_metric.former_best_steps) if self.best_metric else []
        if self.best_metric and self.best_step is not None:
            self.superseded = self.best_metric
            former.append(self.best_step)
            old = self.best_metric.goal
            changed = [name for name in goal if name in old and old[name] != goal[name]] or ["decoding"]
            log.warning(
                f"Validation's {' and '.join(changed).replace('sign', 'direction')} changed, so earlier scores don't "
                f"compare. The best checkpoint will be chosen from those to come, and the patience starts afresh. "
                f"The best so far, at step {self.best_step}, is kept."
            )
        self.best_metric = BestMetric(goal, former_best_steps=former)

    def update(self, step: int, score: float | None, min_delta: float, is_due: bool) -> None:
        """Takes account of a validation's score.

        Only one that `is_due` uses up patience. One that is made because a call ends mustn't stop a run in several
        calls sooner than a run in one.
        """
        assert self.best_metric
        self.superseded = None
        self.best_metric = self.best_metric.after(step, score, min_delta, is_due)

    def reason_to_stop(self) -> str | None:
        """Why training should stop, or None if it should go on."""
        best_metric = self.best_metric
        if not best_metric or self.patience is None or best_metric.patience_counter < self.patience:
            return None
        times = "1 validation" if best_metric.patience_counter == 1 else f"{best_metric.patience_counter} validations"
        best = "" if self.best_step is None else f" (the best is {self.describe_best()})"
        return f"{best_metric.goal['metric']} hasn't improved in {times}{best}"

    def describe_best(self) -> str:
        assert self.best_metric
        return f"{self.best_metric.best_score:.5g}, at step {self.best_step}"
