"""How a run stands in validation. Each checkpoint holds a copy, so it changes on disk only with a save."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping


@dataclasses.dataclass(frozen=True)
class BestMetric:
    """Scores are the metric's own values.

    Attributes:
        goal: The `metric`, its `sign` (1 if higher is better, else -1), and all that decides what it measures. Scores
            compare only under one goal.
        step: The last step that was validated.
        score: That step's, or None if it was undefined.
        mark: The last score that counted as an improvement. With a `min_delta` it can lag behind the best.
        misses: Validations since that one.
    """

    goal: Mapping[str, Any]
    step: int | None = None
    score: float | None = None
    best_step: int | None = None
    best_score: float | None = None
    mark: float | None = None
    misses: int = 0

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> BestMetric | None:
        """From a checkpoint's state."""
        saved, names = state.get("validation"), {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in saved.items() if name in names}) if saved else None

    def after(self, step: int, score: float | None, min_delta: float, counts: bool) -> BestMetric:
        """Unless the validation `counts`, it leaves the patience as it is. Of equal scores, the first stays best."""
        now = dataclasses.replace(self, step=step, score=score)
        if self._gains(score, self.best_score, 0.0):
            now = dataclasses.replace(now, best_step=step, best_score=score)
        if not counts:
            return now
        if self._gains(score, self.mark, min_delta):
            return dataclasses.replace(now, mark=score, misses=0)
        return dataclasses.replace(now, misses=self.misses + 1)

    def _gains(self, score: float | None, over: float | None, least: float) -> bool:
        return score is not None and (over is None or self.goal["sign"] * (score - over) > least)
