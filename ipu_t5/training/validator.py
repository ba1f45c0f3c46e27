"""Validating as training goes on, and stopping when it no longer improves."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Mapping, Sequence

from ipu_t5.checkpoints.standing import Standing
from ipu_t5.evaluation.loaded_model import LoadedModel
from ipu_t5.messages import log
from ipu_t5.processes import Team
from ipu_t5.training.callbacks import Audience, TrainingRun
from ipu_t5.training.changes import plain
from ipu_t5.training.loop import Hook, Record
from ipu_t5.training.scorers import Scorer
from ipu_t5.training.validation import Validation, measures


@dataclasses.dataclass
class Referee:
    """Keeps the standing. A call without validation has one too, so that it passes on the run's best."""

    standing: Standing | None

    def aim(self, settings: Validation, scorers: Mapping[str, Scorer]) -> None:
        """Starts afresh if the scores to come won't compare with those so far."""
        goal = {"sign": settings.sign, "examples": {task: scorer.fingerprint for task, scorer in scorers.items()}}
        decoding = () if settings.metric.rpartition("/")[2] == "loss" else ("beam_size", "max_length", "rank_labels")
        goal.update({name: plain(getattr(settings, name)) for name in ("metric", "split", *decoding)})
        if self.standing and self.standing.goal == goal:
            return
        if self.standing and self.standing.best_step is not None:
            old = self.standing.goal
            changed = [name for name in goal if old.get(name, goal[name]) != goal[name]]
            log.warning(
                f"Validation's {' and '.join(changed).replace('sign', 'direction')} changed, so earlier scores don't "
                f"compare. The best checkpoint will be chosen from those to come, and the best so far, at step "
                f"{self.standing.best_step}, may be pruned. The patience starts afresh."
            )
        self.standing = Standing(goal)

    def verdict(self, patience: int | None) -> str | None:
        """Why training should stop, if it should."""
        standing = self.standing
        if not standing or patience is None or standing.misses < patience:
            return None
        times = "1 validation" if standing.misses == 1 else f"{standing.misses} validations"
        best = "" if standing.best_step is None else f" (the best is {_best(standing)})"
        return f"{standing.goal['metric']} hasn't improved in {times}{best}"


@dataclasses.dataclass
class Validator(Hook):
    settings: Validation
    every: int
    scorers: Mapping[str, Scorer]
    model: LoadedModel
    referee: Referee
    team: Team
    run: TrainingRun
    audience: Audience

    def on_steps(self, records: Sequence[Record]) -> None:
        step = records[-1]["step"]
        is_due = any(record["step"] % self.every == 0 for record in records)
        if is_due or step == self.run.last_step:
            try:
                self._validate(step, is_due)
            except Exception as error:  # Such as from the user's own metric. It mustn't cost the steps made.
                self.audience.fail(error, "validation")

    def _validate(self, step: int, is_due: bool) -> None:
        model, results = dataclasses.replace(self.model, step=step), []
        for task, scorer in self.scorers.items():
            # All go by the first process's, so that they stop together even if a metric is random.
            found = self.team.each(functools.partial(scorer.measure, model))[0]
            results.append({"step": step, "task": task, "split": self.settings.split, **found})
            log.info(f"Validation at step {step} on {task}:  {_listed(results[-1])}")
        try:
            self._judge(step, self.settings.score(results), is_due)
        finally:
            self.audience.validated(results)

    def _judge(self, step: int, score: float | None, is_due: bool) -> None:
        assert self.referee.standing
        # One that is made only because a call ends mustn't stop a run in several calls sooner than a run in one.
        standing = self.referee.standing = self.referee.standing.after(step, score, self.settings.min_delta, is_due)
        self.run.best_step = standing.best_step
        if verdict := self.referee.verdict(self.settings.patience):
            self.run.stop(verdict)
        elif standing.best_step is not None:
            log.info(f"The best {self.settings.metric} so far is {_best(standing)}.")


def _listed(result: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {value:.5g}" for name, value in measures(result).items())


def _best(standing: Standing) -> str:
    return f"{standing.best_score:.5g}, at step {standing.best_step}"
