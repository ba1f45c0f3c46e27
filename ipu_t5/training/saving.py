"""Saving checkpoints as training goes on."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Iterable, Sequence

import torch

from ipu_t5.checkpoints.attachments import write_attachments
from ipu_t5.checkpoints.run import OPTIMIZER_FILE, Checkpoint, RunFolder
from ipu_t5.checkpoints.sources import write_weights
from ipu_t5.checkpoints.tokenizers import write_vocabulary
from ipu_t5.checkpoints.weights import read_tensors, write_tensors
from ipu_t5.deferred import value_of
from ipu_t5.errors import NotFiniteError
from ipu_t5.estimators.interface import Trainer, TrainerState
from ipu_t5.loading import Start
from ipu_t5.processes import Team
from ipu_t5.training.callbacks import Audience, TrainingRun
from ipu_t5.training.loop import Hook, Record
from ipu_t5.training.repair import after_any_repair
from ipu_t5.training.run_settings import RunSettings
from ipu_t5.training.validator import OWED, Referee

if TYPE_CHECKING:
    from ipu_t5.training.job import Stream

_SECONDS_BETWEEN_MILESTONES = 2 * 60 * 60  # As in Mesh, pruning spares one checkpoint in this long.


@dataclass
class Saver(Hook):
    """Saves at the start of a new run, every `save_checkpoints_steps`, at each new best, and where the run ends."""

    folder: RunFolder
    settings: RunSettings
    start: Start
    trainer: Trainer
    stream: Stream
    team: Team
    run: TrainingRun
    audience: Audience
    referee: Referee

    def on_start(self, step: int, last_step: int) -> None:
        self._last_milestone, self.saved_step = time.monotonic(), step
        if not self.start.resumed:
            self.save(step)
            is_there = self.folder.latest() is not None
            self.team.agree(
                "whether the first checkpoint exists", is_there, "Give them one model_dir, on a shared disk."
            )
        elif self.referee.has_made_up:
            self.amend(lambda state: {**{key: state[key] for key in state if key != OWED}, **self.referee.state()})

    def on_steps(self, records: Sequence[Record]) -> None:
        step, every = records[-1]["step"], self.settings.save_checkpoints_steps
        if step == self.run.best_step or any(record["step"] % every == 0 for record in records):
            self.save(step)

    def on_stop(self, step: int) -> None:
        if step != self.saved_step:
            self.save(step)

    def save(self, step: int) -> None:
        trainer_state = self.trainer.state()
        self.team.once(lambda: self._write(step, trainer_state))
        self.saved_step = step
        self.audience.saved(self.folder.at(step).folder)

    def amend(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Changes the state of the last checkpoint."""
        checkpoint = self.folder.at(self.saved_step)
        self.team.once(lambda: checkpoint.replace_state(change(checkpoint.state())))

    def _write(self, step: int, trainer_state: TrainerState) -> None:
        network = self.start.network
        check_finite(step, network.parameters(), trainer_state)
        milestone = time.monotonic() - self._last_milestone >= _SECONDS_BETWEEN_MILESTONES
        state: dict[str, Any] = {"origin": self.start.origin, "trainer": trainer_state.settings, "milestone": milestone}
        state["settings"] = self.settings.to_json()
        state.update(self.referee.state())
        with self.folder.writing(step, state) as folder:
            write_weights(folder, network, self.start.inference.lengths.targets)
            self.start.inference.write(folder)
            write_vocabulary(folder, self.start.vocabulary)
            write_attachments(folder, self.start.attachments)
            write_tensors(folder / OPTIMIZER_FILE, trainer_state.tensors)
            state["data"] = self.stream.save(folder)
        if milestone:
            self._last_milestone = time.monotonic()
        if keep := self.settings.keep_checkpoint_max:
            self.folder.prune(keep)


def check_finite(step: int, weights: Iterable[torch.Tensor], optimizer: TrainerState) -> None:
    """A step's loss is computed before its update, and an IPU's gradients are never seen, so nothing else vouches."""
    for subject, tensors in (("weights", weights), ("optimizer's averages", optimizer.tensors.values())):
        if not all(value_of(tensor).sum(dtype=torch.float32).isfinite() for tensor in tensors):
            raise NotFiniteError.unsaved(f"The {subject} at step {step} aren't finite")


def saved_trainer_state(checkpoint: Checkpoint, start: Start) -> TrainerState | None:
    if not (settings := checkpoint.state().get("trainer")):
        return None
    return after_any_repair(TrainerState(settings, read_tensors(checkpoint.folder / OPTIMIZER_FILE)), start)
