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
from ipu_t5.training.interrupts import Interrupts
from ipu_t5.training.loop import Hook, Record
from ipu_t5.training.run_settings import plain
from ipu_t5.training.scorers import Scorer
from ipu_t5.training.validation import Validation, measures

OWED = "owed_validation"  # In the state of a checkpoint whose validation failed or was cut short.


@dataclasses.dataclass
class Referee:
    """Keeps the standing. A call without validation has one too, so that it passes on the run's best."""

    standing: Standing | None
    owed: Mapping[str, bool] | None = None  # The validation that has begun and not ended: whether it `is_due`.
    has_made_up: bool = False  # For the one that an earlier call owed.

    def state(self) -> dict[str, Any]:
        """For a checkpoint."""
        state = {"validation": self.standing and dataclasses.asdict(self.standing), OWED: self.owed}
        return {key: value for key, value in state.items() if value}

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
    interrupts: Interrupts

    def on_start(self, step: int, last_step: int) -> None:
        if self.referee.owed:
            self._attempt(step, self.referee.owed["is_due"])
            self.referee.has_made_up = not self.referee.owed

    def on_steps(self, records: Sequence[Record]) -> None:
        step = records[-1]["step"]
        is_due = any(record["step"] % self.every == 0 for record in records)
        if is_due or step == self.run.last_step:
            self._attempt(step, is_due)

    def _attempt(self, step: int, is_due: bool) -> None:
        """If this fails, or a signal cuts it short, the run saves and stops, and the next call makes it up."""
        self.referee.owed = {"is_due": is_due}
        try:
            if results := self.interrupts.unless_signalled(functools.partial(self._measure, step)):
                try:
                    self._judge(step, self.settings.score(results), is_due)
                    self.referee.owed = None
                finally:
                    self.audience.validated(results)
        except Exception as error:  # Such as from the user's own metric. It mustn't cost the steps made.
            self.audience.fail(error, "validation")

    def _measure(self, step: int) -> list[Record]:
        model, results = dataclasses.replace(self.model, step=step), []
        for task, scorer in self.scorers.items():
            # All go by the first process's, so that they stop together even if a metric is random.
            found = self.team.each(functools.partial(scorer.measure, model))[0]
            results.append({"step": step, "task": task, "split": self.settings.split, **found})
            log.info(f"Validation at step {step} on {task}:  {_listed(results[-1])}")
        return results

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
