"""Saving checkpoints as training goes on."""

from __future__ import annotations

import collections
import statistics
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Sequence

import torch

from ipu_t5.checkpoints.attachments import write_attachments
from ipu_t5.checkpoints.manager import OPTIMIZER_FILE, Checkpoint, CheckpointManager
from ipu_t5.checkpoints.sources import write_weights
from ipu_t5.checkpoints.tokenizer_files import write_vocabulary
from ipu_t5.checkpoints.weights import read_tensors, write_tensors
from ipu_t5.core.batch import Batch
from ipu_t5.core.errors import NoMemoryError, NotFiniteError
from ipu_t5.core.meta_tensors import value_of
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.estimators.interface import Predictor, Trainer, TrainerState
from ipu_t5.training.callbacks import CallbackHandler, TrainingRun
from ipu_t5.training.early_stopping import PENDING_VALIDATION, EarlyStopping
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.loop import Hook, StepRecord
from ipu_t5.training.run_settings import RunSettings
from ipu_t5.training.vocabulary_repair import after_any_repair

if TYPE_CHECKING:
    from ipu_t5.data.seqio.grouped_stream import Stream


_SECONDS_BETWEEN_MILESTONES = 2 * 60 * 60  # As in Mesh, pruning spares one checkpoint in this long.

SKIPPED = "skipped_batches"  # In a checkpoint's state: how many after its place in the data have failed.

_WINDOW = 200
_LARGEST_SOUND_WEIGHT = 1e5  # Far beyond it, layer norms overflow to zeros, and the loss looks ordinary again.


@dataclass
class Saver(Hook):
    """Saves at the start of a new run, every `save_checkpoints_steps`, at each new best, and where the run ends."""

    folder: CheckpointManager
    settings: RunSettings
    start: InitialState
    trainer: Trainer
    stream: Stream
    process_group: ProcessGroup
    run: TrainingRun
    callback_handler: CallbackHandler
    early_stopping: EarlyStopping

    def on_start(self, step: int, last_step: int) -> None:
        self._last_milestone, self.saved_step = time.monotonic(), step
        if not self.start.resumed:
            self.save(step)
            is_there = self.folder.latest() is not None
            self.process_group.check_same(
                "whether the first checkpoint exists", is_there, "Give them one model_dir, on a shared disk."
            )
        elif self.early_stopping.has_made_up:
            self.amend(
                lambda state: {
                    **{key: state[key] for key in state if key != PENDING_VALIDATION},
                    **self.early_stopping.state(),
                }
            )

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        step, every = records[-1]["step"], self.settings.save_checkpoints_steps
        if step == self.run.best_step or any(record["step"] % every == 0 for record in records):
            self.save(step)

    def on_stop(self, step: int) -> None:
        if step != self.saved_step:
            self.save(step)

    def save(self, step: int) -> None:
        trainer_state = self.trainer.state()
        self.process_group.on_rank_zero(lambda: self._write(step, trainer_state))
        self.saved_step = step
        self.callback_handler.saved(self.folder.at(step).folder)

    def amend(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Changes the state of the last checkpoint."""
        checkpoint = self.folder.at(self.saved_step)
        self.process_group.on_rank_zero(lambda: checkpoint.replace_state(change(checkpoint.state())))

    def _write(self, step: int, trainer_state: TrainerState) -> None:
        network = self.start.network
        check_finite(step, network.parameters(), trainer_state)
        milestone = time.monotonic() - self._last_milestone >= _SECONDS_BETWEEN_MILESTONES
        state: dict[str, Any] = {"origin": self.start.origin, "trainer": trainer_state.settings, "milestone": milestone}
        state["settings"] = self.settings.to_json()
        state.update(self.early_stopping.state())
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


def saved_trainer_state(checkpoint: Checkpoint, start: InitialState) -> TrainerState | None:
    if not (settings := checkpoint.state().get("trainer")):
        return None
    return after_any_repair(TrainerState(settings, read_tensors(checkpoint.folder / OPTIMIZER_FILE)), start)


class SaveOnFailure(Hook):
    """Either the batch is at fault, and the steps before it are worth saving, or the weights have already diverged.

    Saving those would have every later attempt resume from them. The batch before, which went well, tells which it is.
    """

    def __init__(self, saver: Saver, predictor: Predictor):
        self._saver, self._predictor = saver, predictor
        self._batches: collections.deque[Batch] = collections.deque(maxlen=2)
        self._losses: collections.deque[float] = collections.deque(maxlen=_WINDOW)

    def watching(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._batches.append(batch)
            yield batch

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        self._losses.extend(record["loss"] for record in records)

    def on_refused_step(self, step: int, error: NotFiniteError | NoMemoryError) -> None:
        is_saved = step == self._saver.saved_step
        if isinstance(error, NoMemoryError):
            if not is_saved:
                self._saver.save(step)
                raise NoMemoryError(f"{error} Step {step} is saved, with the data at the next batch.") from None
            return
        if is_saved:  # Its checkpoint would lead back to this same batch.
            self._saver.amend(lambda state: {**state, SKIPPED: state.get(SKIPPED, 0) + 1})
        elif self._weights_are_sound():
            self._saver.save(step)
        else:
            return
        raise NotFiniteError(
            f"{error.finding}, so that step wasn't made. The weights are saved at step {step}. Run it again to go on "
            "from the next batch. If this recurs, use a lower learning rate, or precision='float32'."
        ) from None

    def _weights_are_sound(self) -> bool:
        weights = self._saver.start.network.parameters()
        if not all(value_of(weight).abs().max() < _LARGEST_SOUND_WEIGHT for weight in weights):
            return False
        batch = self._batches[0]
        loss = -sum(self._predictor.score(batch.examples)) / max(batch.loss_tokens, 1)
        return loss < 2 * statistics.median_low(self._losses) + 1
