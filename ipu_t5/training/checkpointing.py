"""Saving checkpoints during training: by steps, by the clock, at each new best, and when something fails."""

from __future__ import annotations

import collections
import math
import statistics
import time
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Sequence, TypeVar

import torch

from ipu_t5.checkpoints.attachments import write_attachments
from ipu_t5.checkpoints.manager import OPTIMIZER_FILE, PROVISIONAL, CheckpointManager
from ipu_t5.checkpoints.tokenizer_files import write_vocabulary
from ipu_t5.checkpoints.weight_sources import write_weights
from ipu_t5.checkpoints.weights import read_tensors, write_tensors
from ipu_t5.core.atomic_files import free_bytes
from ipu_t5.core.batch import Batch
from ipu_t5.core.errors import NoMemoryError, NotFiniteError, WriteError, first_line
from ipu_t5.core.logging import log
from ipu_t5.core.meta_tensors import value_of
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.data.streams import Stream
from ipu_t5.estimators.interface import Predictor, Trainer, TrainerState
from ipu_t5.training.callbacks import CallbackHandler
from ipu_t5.training.early_stopping import PENDING_VALIDATION, EarlyStopping
from ipu_t5.training.initial_state import InitialState
from ipu_t5.training.loop import LoopHook, StepRecord, is_due
from ipu_t5.training.run_settings import RunSettings
from ipu_t5.training.vocabulary_repair import optimizer_state_after_repair

T = TypeVar("T")

DEFAULT_SAVE_STEPS = 1000
SECONDS_BETWEEN_SAVES = 5 * 60
_MAX_SHARE_SAVING = 0.05  # A model that is slow to save is saved less often, to take at most this share of the time.
_SECONDS_BETWEEN_MILESTONES = 2 * 60 * 60  # As in Mesh, pruning spares one checkpoint in this long.

# In a checkpoint's state: how many batches after its place in the data have failed.
SKIPPED_BATCHES = "skipped_batches"

_RECENT_LOSSES = 200
_MAX_WEIGHT = 1e5  # Far beyond it, layer norms overflow to zeros, and the loss looks ordinary again.


class SaveClock:
    """Says when a run has gone so long without a checkpoint that a kill would cost too much."""

    def __init__(self) -> None:
        self._due = time.monotonic() + SECONDS_BETWEEN_SAVES

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def restart(self, seconds_saving: float) -> None:
        self._due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, seconds_saving / _MAX_SHARE_SAVING)


@dataclass
class CheckpointSaver(LoopHook):
    """The hook that saves at a new run's start, `every` so often, at each new best, and at the end.

    It saves by the clock too. Such a checkpoint is provisional, and is deleted once there is a later one.
    """

    checkpoints: CheckpointManager
    settings: RunSettings
    initial: InitialState
    trainer: Trainer
    stream: Stream
    process_group: ProcessGroup
    callback_handler: CallbackHandler
    early_stopping: EarlyStopping
    every: int | None  # Steps, or None for an epoch.

    def __post_init__(self) -> None:
        self.attempted_step = self.initial.step
        self.saved_step = self.initial.step if self.initial.resumed else -1

    def on_start(self, step: int, last_step: int) -> None:
        self._last_milestone = time.monotonic()
        self._clock = SaveClock()
        self._provisional = self.checkpoints.provisional_steps()
        if not self.initial.resumed:
            self.save(step)
            exists = self.checkpoints.latest() is not None
            self.process_group.check_same(
                "whether the first checkpoint exists", exists, "Give them one model_dir, on a shared disk."
            )
        elif self.early_stopping.finished_pending_validation:
            self.update_saved_state(self._with_validation_finished)
        if step < last_step:
            self.process_group.on_rank_zero(self._check_space)

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        step = records[-1]["step"]
        if is_due(records, self.every) or step == self.callback_handler.run.best_step:
            self.save(step)
        elif self.process_group.broadcast(self._clock.is_due()):
            self.save(step, is_provisional=True)

    def on_stop(self, step: int) -> None:
        if step != self.saved_step:
            self.save(step)
        elif self.process_group.broadcast(step in self._provisional):
            self.update_saved_state(lambda state: {**state, PROVISIONAL: False})

    def save(self, step: int, is_provisional: bool = False) -> None:
        self.attempted_step = step
        began = time.monotonic()
        trainer_state = self.trainer.state()
        self.process_group.on_rank_zero(lambda: self._write(step, trainer_state, is_provisional))
        self._clock.restart(time.monotonic() - began)
        self.saved_step = step
        self.callback_handler.on_save(self.checkpoints.at(step).folder)

    def update_saved_state(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Rewrites the JSON state of the last checkpoint, and leaves its weights as they are."""
        checkpoint = self.checkpoints.at(self.saved_step)
        self.process_group.on_rank_zero(lambda: checkpoint.replace_state(change(checkpoint.state())))

    def _with_validation_finished(self, state: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in state.items() if key != PENDING_VALIDATION}
        return {**kept, **self.early_stopping.state()}

    def _check_space(self) -> None:
        """Refuses to make steps that the disk has no room to save. The last checkpoint shows what the next needs."""
        folder = self.checkpoints.at(self.saved_step).folder
        needed = sum(path.stat().st_size for path in folder.iterdir() if path.name != OPTIMIZER_FILE)
        trained = sum(each.numel() for each in self.initial.network.parameters() if each.requires_grad)
        needed += 4 * trained * self.settings.optimizer.full_size_slots
        if (free := free_bytes(folder)) < needed:
            raise WriteError(
                f"A checkpoint needs {needed / 2**20:,.1f} MB, and the disk of {self.checkpoints.path} has "
                f"{free / 2**20:,.1f} MB free. Free some space, and run it again."
            )

    def _write(self, step: int, trainer_state: TrainerState, is_provisional: bool) -> None:
        network = self.initial.network
        check_finite(step, network.parameters(), trainer_state)
        milestone = not is_provisional and time.monotonic() - self._last_milestone >= _SECONDS_BETWEEN_MILESTONES
        state: dict[str, Any] = {
            "origin": self.initial.origin,
            "trainer": trainer_state.settings,
            "milestone": milestone,
            PROVISIONAL: is_provisional,
            "settings": self.settings.to_json(),
            **self.early_stopping.state(),
        }
        with self.checkpoints.writing(step, state) as folder:
            write_weights(folder, network, self.initial.inference.lengths.targets)
            self.initial.inference.write(folder)
            write_vocabulary(folder, self.initial.vocabulary)
            write_attachments(folder, self.initial.attachments)
            write_tensors(folder / OPTIMIZER_FILE, trainer_state.tensors)
            state["data"] = self.stream.save(self.checkpoints.new_buffers(step))
        if milestone:
            self._last_milestone = time.monotonic()
        self.checkpoints.prune(self.settings.keep_checkpoint_max, superseded=self._provisional)
        self.checkpoints.prune_buffers()
        self._provisional = [each for each in self._provisional if not self.checkpoints.at(each).is_gone()]
        if is_provisional:
            self._provisional.append(step)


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


@dataclass
class StreamCommitter(LoopHook):
    """The hook that tells the stream which batches have been trained on. It comes first, since another may raise."""

    stream: Stream

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        self.stream.commit()


class SaveOnFailure(LoopHook):
    """The hook that saves the steps made so far when anything raises.

    If a step isn't finite, either the batch is at fault, or the weights have already diverged. Those aren't saved,
    since every later attempt would resume from them. The loss on the batch before, which went well, tells which it is.
    """

    def __init__(self, saver: CheckpointSaver, predictor: Predictor):
        self._saver = saver
        self._predictor = predictor
        self._batches: collections.deque[Batch] = collections.deque(maxlen=2)
        self._losses: collections.deque[float] = collections.deque(maxlen=_RECENT_LOSSES)
        self._all_have_raised = saver.process_group.size == 1  # Processes can only save together.

    def track(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Passes the batches on, and remembers the last two."""
        for batch in batches:
            self._batches.append(batch)
            yield batch

    def together(self, job: Callable[[], T]) -> T:
        """Runs a part of the step that may raise, such as a user's schedule, so that all processes raise or none."""
        results: list[T] = []
        try:
            self._saver.process_group.on_every_rank(lambda: results.append(job()))
        except Exception:
            self._all_have_raised = True
            raise
        return results[0]

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        self._losses.extend(record["loss"] for record in records)

    def on_error(self, step: int, error: BaseException) -> None:
        is_saved = step == self._saver.saved_step
        if step == self._saver.attempted_step and not is_saved:  # It is the save that failed.
            return
        if isinstance(error, NotFiniteError):
            self._on_not_finite(step, error, is_saved)
        elif isinstance(error, NoMemoryError) and not is_saved:
            self._saver.save(step)
            raise NoMemoryError(f"{error} Step {step} is saved, with the data at the next batch.") from None
        elif self._all_have_raised and not is_saved:
            self._saver.stream.rollback()
            self._save_before(error, step)

    def _save_before(self, error: BaseException, step: int) -> None:
        """Saves, and leaves `error` as the one that the user sees."""
        try:
            self._saver.save(step)
        except Exception as failure:
            if self._saver.checkpoints.at(step).is_gone():  # A replica can save it even if another has died.
                log.warning(f"Step {step} couldn't be saved. {first_line(failure)}")
                return
        log.info(f"Stopped at step {step}, which is saved, because of {type(error).__name__}: {first_line(error)}")

    def _on_not_finite(self, step: int, error: NotFiniteError, is_saved: bool) -> None:
        if is_saved:  # Its checkpoint would lead back to this same batch.
            self._saver.update_saved_state(lambda state: {**state, SKIPPED_BATCHES: state.get(SKIPPED_BATCHES, 0) + 1})
        elif self._has_diverged():
            return
        else:
            self._saver.save(step)
        raise NotFiniteError(
            f"{error.finding}, so that step wasn't made. The weights are saved at step {step}. Run it again to go on "
            "from the next batch. If this recurs, use a lower learning rate, or if it ran in 16 bits, float32."
        ) from None

    def _has_diverged(self) -> bool:
        def loss_on_last_batch() -> float:
            batch = self._batches[0]
            return -sum(self._predictor.score(batch.examples)) / max(batch.loss_tokens, 1)

        return has_diverged(self._saver.initial.network.parameters(), loss_on_last_batch, self._losses)


def has_diverged(
    weights: Iterable[torch.Tensor], loss_on_last_batch: Callable[[], float], losses: Sequence[float]
) -> bool:
    """Whether the weights are at fault for a step that isn't finite. `losses` are those of the steps before it."""
    if not all(value_of(weight).abs().max() < _MAX_WEIGHT for weight in weights):
        return True
    loss = loss_on_last_batch()
    return math.isnan(loss) or loss >= 2 * statistics.median_low(list(losses)[-_RECENT_LOSSES:]) + 1
