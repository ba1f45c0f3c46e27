"""The best validation score of a run, and the patience counter of early stopping."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Mapping, Sequence

_STORED_KEYS = {
    "goal": "goal",
    "step": "step",
    "score": "score",
    "best_step": "best_step",
    "best_score": "best_score",
    "score_to_beat": "mark",
    "patience_counter": "misses",
    "former_best_steps": "former_best_steps",
}


@dataclasses.dataclass(frozen=True)
class BestMetric:
    """A run's validation state. Each checkpoint holds a copy, so it changes on disk only with a save.

    Scores are the metric's own values.

    Attributes:
        goal: What is measured: the `metric`, its `sign` (1 if higher is better, else -1), and every setting that
            affects it. Scores are comparable only under one goal.
        step: The last step that was validated.
        score: That step's score, or None if it was undefined.
        best_step: The step with the best score.
        best_score: That score.
        score_to_beat: The last that counted as an improvement. With a `min_delta` it can lag behind the best.
        patience_counter: Validations since that improvement.
        former_best_steps: Those that were the best under earlier goals. Pruning spares them.
    """

    goal: Mapping[str, Any]
    step: int | None = None
    score: float | None = None
    best_step: int | None = None
    best_score: float | None = None
    score_to_beat: float | None = None
    patience_counter: int = 0
    former_best_steps: Sequence[int] = ()

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> BestMetric | None:
        """Reads it from a checkpoint's training state. None means that the run has no validation."""
        saved = state.get("validation")
        if not saved:
            return None
        return cls(**{name: saved[key] for name, key in _STORED_KEYS.items() if key in saved})

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items()}

    def after(self, step: int, score: float | None, min_delta: float, counts: bool) -> BestMetric:
        """The state after one more validation. Unless that `counts`, the patience counter stays as it is."""
        higher_is_better = self.goal["sign"] > 0
        now = dataclasses.replace(self, step=step, score=score)
        if is_improvement(score, self.best_score, higher_is_better):
            now = dataclasses.replace(now, best_step=step, best_score=score)
        if not counts:
            return now
        if is_improvement(score, self.score_to_beat, higher_is_better, min_delta):
            return dataclasses.replace(now, score_to_beat=score, patience_counter=0)
        return dataclasses.replace(now, patience_counter=self.patience_counter + 1)


def is_improvement(score: float | None, best: float | None, higher_is_better: bool, min_delta: float = 0.0) -> bool:
    """Whether `score` beats `best` by more than `min_delta`. An undefined score never does, and nor does a tie."""
    if score is None or math.isnan(score):
        return False
    if best is None:
        return True
    return (score - best if higher_is_better else best - score) > min_delta
