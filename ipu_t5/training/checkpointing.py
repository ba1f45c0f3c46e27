"""Saving checkpoints during training: on a schedule, at each new best, and when a step fails."""

from __future__ import annotations

import collections
import math
import statistics
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Sequence

import torch

from ipu_t5.checkpoints.attachments import write_attachments
from ipu_t5.checkpoints.manager import OPTIMIZER_FILE, CheckpointManager
from ipu_t5.checkpoints.tokenizer_files import write_vocabulary
from ipu_t5.checkpoints.weight_sources import write_weights
from ipu_t5.checkpoints.weights import read_tensors, write_tensors
from ipu_t5.core.batch import Batch
from ipu_t5.core.errors import NoMemoryError, NotFiniteError
from ipu_t5.core.meta_tensors import value_of
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.estimators.interface import Predictor, Trainer, TrainerState
from ipu_t5.training.callbacks import CallbackHandler
from ipu_t5.training.early_stopping import PENDING_VALIDATION, EarlyStopping
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.loop import LoopHook, StepRecord
from ipu_t5.training.run_settings import RunSettings
from ipu_t5.training.vocabulary_repair import optimizer_state_after_repair

if TYPE_CHECKING:
    from ipu_t5.data.seqio.grouped_stream import Stream


_SECONDS_BETWEEN_MILESTONES = 2 * 60 * 60  # As in Mesh, pruning spares one checkpoint in this long.

# In a checkpoint's state: how many batches after its place in the data have failed.
SKIPPED_BATCHES = "skipped_batches"

_RECENT_LOSSES = 200
_MAX_WEIGHT = 1e5  # Far beyond it, layer norms overflow to zeros, and the loss looks ordinary again.


@dataclass
class CheckpointSaver(LoopHook):
    """The hook that saves at a new run's start, every `save_checkpoints_steps`, at each new best, and at the end."""

    checkpoints: CheckpointManager
    settings: RunSettings
    initial: InitialState
    trainer: Trainer
    stream: Stream
    process_group: ProcessGroup
    callback_handler: CallbackHandler
    early_stopping: EarlyStopping

    def on_start(self, step: int, last_step: int) -> None:
        self._last_milestone = time.monotonic()
        self.saved_step = step
        if not self.initial.resumed:
            self.save(step)
            exists = self.checkpoints.latest() is not None
            self.process_group.check_same(
                "whether the first checkpoint exists", exists, "Give them one model_dir, on a shared disk."
            )
        elif self.early_stopping.finished_pending_validation:
            self.update_saved_state(self._with_validation_finished)

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        step = records[-1]["step"]
        is_due = any(record["step"] % self.settings.save_checkpoints_steps == 0 for record in records)
        if is_due or step == self.callback_handler.run.best_step:
            self.save(step)

    def on_stop(self, step: int) -> None:
        if step != self.saved_step:
            self.save(step)

    def save(self, step: int) -> None:
        trainer_state = self.trainer.state()
        self.process_group.on_rank_zero(lambda: self._write(step, trainer_state))
        self.saved_step = step
        self.callback_handler.on_save(self.checkpoints.at(step).folder)

    def update_saved_state(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Rewrites the JSON state of the last checkpoint, and leaves its weights as they are."""
        checkpoint = self.checkpoints.at(self.saved_step)
        self.process_group.on_rank_zero(lambda: checkpoint.replace_state(change(checkpoint.state())))

    def _with_validation_finished(self, state: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in state.items() if key != PENDING_VALIDATION}
        return {**kept, **self.early_stopping.state()}

    def _write(self, step: int, trainer_state: TrainerState) -> None:
        network = self.initial.network
        check_finite(step, network.parameters(), trainer_state)
        milestone = time.monotonic() - self._last_milestone >= _SECONDS_BETWEEN_MILESTONES
        state: dict[str, Any] = {
            "origin": self.initial.origin,
            "trainer": trainer_state.settings,
            "milestone": milestone,
            "settings": self.settings.to_json(),
            **self.early_stopping.state(),
        }
        with self.checkpoints.writing(step, state) as folder:
            write_weights(folder, network, self.initial.inference.lengths.targets)
            self.initial.inference.write(folder)
            write_vocabulary(folder, self.initial.vocabulary)
            write_attachments(folder, self.initial.attachments)
            write_tensors(folder / OPTIMIZER_FILE, trainer_state.tensors)
            state["data"] = self.stream.save(folder)
        if milestone:
            self._last_milestone = time.monotonic()
        if keep := self.settings.keep_checkpoint_max:
            self.checkpoints.prune(keep)


def check_finite(step: int, weights: Iterable[torch.Tensor], optimizer: TrainerState) -> None:
    """Checks that the weights and the optimizer's state are finite, before they are saved.

    Nothing else would show it: a step's loss is computed before its update, and an IPU's gradients are never seen.
    """
    for subject, tensors in (("weights", weights), ("optimizer's averages", optimizer.tensors.values())):
        if not all(value_of(tensor).sum(dtype=torch.float32).isfinite() for tensor in tensors):
            raise NotFiniteError.without_saving(f"The {subject} at step {step} aren't finite")


def initial_trainer_state(initial: InitialState) -> TrainerState | None:
    """The optimizer's state to begin with: that of the checkpoint that is resumed, or Mesh's, or none."""
    if not initial.resumed:
        return initial.mesh_optimizer_state
    if not (settings := initial.resumed.state().get("trainer")):
        return None
    saved = TrainerState(settings, read_tensors(initial.resumed.folder / OPTIMIZER_FILE))
    return optimizer_state_after_repair(saved, initial)


class SaveOnFailure(LoopHook):
    """The hook that saves the steps made so far when a step runs out of memory or isn't finite.

    In the second case either the batch is at fault, or the weights have already diverged. Those aren't saved, since
    every later attempt would resume from them. The loss on the batch before, which went well, tells which it is.
    """

    def __init__(self, saver: CheckpointSaver, predictor: Predictor):
        self._saver = saver
        self._predictor = predictor
        self._batches: collections.deque[Batch] = collections.deque(maxlen=2)
        self._losses: collections.deque[float] = collections.deque(maxlen=_RECENT_LOSSES)

    def track(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Passes the batches on, and remembers the last two."""
        for batch in batches:
            self._batches.append(batch)
            yield batch

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        self._losses.extend(record["loss"] for record in records)

    def on_failed_step(self, step: int, error: NotFiniteError | NoMemoryError) -> None:
        is_saved = step == self._saver.saved_step
        if isinstance(error, NoMemoryError):
            if not is_saved:
                self._saver.save(step)
                raise NoMemoryError(f"{error} Step {step} is saved, with the data at the next batch.") from None
            return
        if is_saved:  # Its checkpoint would lead back to this same batch.
            self._saver.update_saved_state(lambda state: {**state, SKIPPED_BATCHES: state.get(SKIPPED_BATCHES, 0) + 1})
        elif self._has_diverged():
            return
        else:
            self._saver.save(step)
        raise NotFiniteError(
            f"{error.finding}, so that step wasn't made. The weights are saved at step {step}. Run it again to go on "
            "from the next batch. If this recurs, use a lower learning rate, or precision='float32'."
        ) from None

    def _has_diverged(self) -> bool:
        weights = self._saver.initial.network.parameters()
        if not all(value_of(weight).abs().max() < _MAX_WEIGHT for weight in weights):
            return True
        batch = self._batches[0]
        loss = -sum(self._predictor.score(batch.examples)) / max(batch.loss_tokens, 1)
        return math.isnan(loss) or loss >= 2 * statistics.median_low(self._losses) + 1
