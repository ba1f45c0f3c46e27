"""The `checkpoint-<step>` folders in `output_dir`: choosing one to resume, writing and pruning.

They are laid out as by Transformers' `Trainer`, without its pickles and with a `run_state.json` of ours.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import secrets
import shutil
from pathlib import Path
from typing import Any, Iterator

import transformers

from ipu_t5.checkpoints import checksums
from ipu_t5.checkpoints.manager import DAMAGED_PREFIX, OPTIMIZER_FILE, CheckpointFolders
from ipu_t5.checkpoints.run_lock import locked
from ipu_t5.checkpoints.weights import read_tensors, write_tensors
from ipu_t5.core.atomic_files import atomic_delete, write_errors
from ipu_t5.core.checks import PathLike, check_writable_folder, local_path
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.logging import log
from ipu_t5.estimators.interface import TrainerState
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.saving import ARGUMENTS_FILE, TRAINER_STATE_FILE

RUN_STATE_FILE = "run_state.json"
_OPTIMIZER_SETTINGS_FILE = "optimizer.json"
_PREFIX = "checkpoint-"
_EARLIER_PREFIX = "earlier-"
_REPLACED_PREFIX = ".replaced-checkpoint-"


@dataclasses.dataclass
class RunState:
    """What an exact resume needs, and Transformers' `TrainerState` has no field for.

    Attributes:
        run_id: Tells this run's checkpoints from another's.
        origin: The starting weights, by name and by content.
        goal: What decides the best checkpoint. Scores are comparable only under one goal.
        former_best_steps: Those that were the best under an earlier goal. They are never pruned.
        data_order: What decides the batches. The place in them holds only while that is the same.
        first_examples: A hash of the start of the train_dataset, by which other data of the same length shows.
        epoch: The epoch that was last begun, from 0.
        steps_in_epoch: The steps made of it.
        updates_in_step: The updates made of the next step. A CPU or GPU makes `device_iterations` one by one.
        restarted_epochs: How often `ignore_data_skip` has begun one again. The steps may reach into as many more.
        pending: What is still owed to the last step, of "on_step_end", "evaluate", "save" and "on_epoch_end".
        unlogged_loss: The sum of the losses since the last log.
        unlogged_updates: Their number.
        learning_rate: That of the last update.
        requires_grad: For each parameter that has been frozen or unfrozen since the run began, what it is now.
        is_provisional: Whether only the clock asked for the checkpoint, so that the next one replaces it.
    """

    run_id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    origin: dict[str, Any] | None = None
    goal: dict[str, Any] | None = None
    former_best_steps: list[int] = dataclasses.field(default_factory=list)
    data_order: dict[str, Any] | None = None
    first_examples: str | None = None
    epoch: int = 0
    steps_in_epoch: int = 0
    updates_in_step: int = 0
    restarted_epochs: int = 0
    pending: list[str] = dataclasses.field(default_factory=list)
    unlogged_loss: float = 0.0
    unlogged_updates: int = 0
    learning_rate: float = 0.0
    requires_grad: dict[str, bool] = dataclasses.field(default_factory=dict)
    is_provisional: bool = False


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint of this trainer's or of Transformers', or a folder of weights alone, which is at step 0."""

    folder: Path

    def damage(self, weights_only: bool = False) -> str | None:
        """Describes any damage to the files that a resume reads. Callbacks may change the others."""
        if (self.folder / RUN_STATE_FILE).exists():
            if checksums.KEY not in (record := self._json(RUN_STATE_FILE)):
                return f"{RUN_STATE_FILE} is unreadable"
            is_needed = _holds_weights if weights_only else _is_needed_to_resume
            return checksums.find_damage(record, self.folder, is_needed, reread=True)
        if weights_only:
            return None
        optimizer_files = {path.name for path in self.folder.glob("optimizer.*")}
        has_steps = optimizer_files or self.folder.name.startswith(_PREFIX)
        if (has_steps or (self.folder / TRAINER_STATE_FILE).exists()) and not isinstance(self.step(), int):
            return f"{TRAINER_STATE_FILE} is missing or has no global_step"
        if len(missing := {OPTIMIZER_FILE, _OPTIMIZER_SETTINGS_FILE} - optimizer_files) == 1:
            return f"{missing.pop()} is missing"
        return None

    def verified(self, weights_only: bool = False) -> Checkpoint:
        """Returns itself, or raises if it is damaged."""
        if damage := self.damage(weights_only):
            has_checksums = (self.folder / RUN_STATE_FILE).exists()
            advice = f" If you changed it on purpose, delete its {RUN_STATE_FILE}." if has_checksums else ""
            raise UserError(f"{self.folder} is damaged: {damage}. Restore it, or use another checkpoint.{advice}")
        return self

    def step(self) -> int | None:
        return self._json(TRAINER_STATE_FILE).get("global_step")

    def run_state(self) -> RunState | None:
        record = self._json(RUN_STATE_FILE)
        names = record.keys() & {field.name for field in dataclasses.fields(RunState)}
        return RunState(**{name: record[name] for name in names}) if "run_id" in record else None

    def run_id(self) -> str | None:
        return self._json(RUN_STATE_FILE).get("run_id")

    def trainer_state(self) -> transformers.TrainerState:
        """Its `TrainerState`, less other releases' fields."""
        state = transformers.TrainerState()
        vars(state).update({name: x for name, x in self._json(TRAINER_STATE_FILE).items() if name in vars(state)})
        return state

    def optimizer_state(self) -> TrainerState | None:
        """The optimizer's state, or None, with a warning, if it has none of ours."""
        path = self.folder / _OPTIMIZER_SETTINGS_FILE
        if not path.exists():
            log.warning(
                f"{self.folder} has no optimizer state of IPUTrainer's. "
                "Training goes on from its weights with fresh state."
            )
            return None
        if "optimizer" not in (settings := self._json(path.name)):
            raise UserError(f"{path} names no optimizer. Restore it, or use another checkpoint.")
        return TrainerState(settings, read_tensors(self.folder / OPTIMIZER_FILE))

    def supersedes(self, other: Checkpoint) -> bool:
        """Whether a call with other arguments wrote it after `other`. It is all there is to go by without run ids."""
        if self.run_id() or other.run_id() or not (self.step() and other.step()):
            return False
        own, others = ((each.folder / TRAINER_STATE_FILE).stat().st_mtime_ns for each in (self, other))
        return own > others and self._json(ARGUMENTS_FILE) != other._json(ARGUMENTS_FILE)

    def _json(self, name: str) -> dict[str, Any]:
        """One of its files, which is taken to be empty if it is missing or invalid."""
        with contextlib.suppress(UserError):
            if isinstance(values := read_json(self.folder / name), dict):
                return values
        return {}


def write_optimizer(folder: Path, state: TrainerState) -> None:
    write_json(folder / _OPTIMIZER_SETTINGS_FILE, dict(state.settings))
    write_tensors(folder / OPTIMIZER_FILE, state.tensors)


def _holds_weights(name: str) -> bool:
    return ".safetensors" in name and name != OPTIMIZER_FILE


def _is_needed_to_resume(name: str) -> bool:
    return ".safetensors" in name or name in (TRAINER_STATE_FILE, _OPTIMIZER_SETTINGS_FILE)


class OutputFolder:
    """The checkpoints in `output_dir`, for one call to `train`. Only the process that has opened it may change them."""

    def __init__(self, args: IPUTrainingArguments):
        self.path = local_path(args.output_dir)
        self._args = args
        self._folders = CheckpointFolders(self.path, _PREFIX)
        self._replaced = CheckpointFolders(self.path, _REPLACED_PREFIX)
        self._damaged: dict[int, str] = {}
        self._overwritten: list[Path] = []

    def open(
        self, until: contextlib.ExitStack, wanted: PathLike | bool | None, run_id: str | None
    ) -> Checkpoint | None:
        """Locks it for the life of `until`, clears what a killed trainer left, and returns the checkpoint to resume."""
        until.enter_context(locked(check_writable_folder(self.path), "output_dir"))
        self._folders.clear_unfinished()
        CheckpointFolders(self.path, _EARLIER_PREFIX + _PREFIX).clear_unfinished()
        self._finish_replacing()
        self._check_free(checkpoint := self._find(wanted), run_id)
        return checkpoint

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self._folders.path(step))

    def _find(self, wanted: PathLike | bool | None) -> Checkpoint | None:
        """The checkpoint to resume from, verified. `wanted` is a folder, True for the latest, or false for none."""
        if not wanted:
            return None
        if wanted is True and self._folders.steps():
            return self._latest_intact()
        if wanted is not True and (folder := local_path(wanted)).is_dir():
            return Checkpoint(folder).verified()
        place = f"in {self.path}" if wanted is True else f"at {wanted}"
        raise NotFoundError(f"There is no checkpoint {place}. Check the path, or leave out resume_from_checkpoint.")

    def _check_free(self, resumed: Checkpoint | None, own_run_id: str | None) -> None:
        """Refuses to train among another run's checkpoints. Those of the trainer's own last run aren't in the way."""
        if self._args.overwrite_output_dir or self.holds(resumed):
            return
        allowed = {own_run_id, resumed and resumed.run_id()} - {None}
        if others := [step for step in self._folders.steps() if self.at(step).run_id() not in allowed]:
            raise UserError(
                f"{self.path} has the checkpoints of an earlier run. To go on with that run, give "
                f"resume_from_checkpoint='{self.at(others[-1]).folder}'. For a new one, use another output_dir, or "
                "overwrite_output_dir=True to delete them."
            )

    def make_room(self, run_id: str, step: int, resumed: Checkpoint | None) -> None:
        """Leaves only the checkpoints that lead up to `step` of this run, so that no resume can take another."""
        for each in self._folders.steps():
            found = self.at(each)
            is_own = found.run_id() == run_id or (self.holds(resumed) and not found.run_id())
            if each in self._damaged:
                aside = self._folders.set_aside(each, DAMAGED_PREFIX)
                log.warning(
                    f"{found.folder} is damaged: {self._damaged[each]}. It is set aside as {aside.name}, for you to "
                    f"inspect or delete. Training goes on from step {step}."
                )
            elif (is_own and each <= step) or (resumed and found.folder.samefile(resumed.folder)):
                continue
            elif self._args.overwrite_output_dir and not resumed:
                self._overwritten.append(self._folders.set_aside(each, _EARLIER_PREFIX))
            else:
                log.info(f"{found.folder} is set aside as {self._folders.set_aside(each, _EARLIER_PREFIX).name}.")

    def delete_overwritten(self) -> None:
        """Deletes the run that a new one replaces, once a step has shown that the new one can train."""
        while self._overwritten:
            with write_errors("a new run", self.path):
                atomic_delete(self._overwritten.pop())

    def holds(self, checkpoint: Checkpoint | None) -> bool:
        folder = checkpoint and checkpoint.folder.resolve()
        return any(self._folders.path(step).resolve() == folder for step in self._folders.steps())

    @contextlib.contextmanager
    def writing(self, step: int, run: RunState) -> Iterator[Path]:
        """Yields a folder to fill, which then becomes the checkpoint all at once, in place of any of that step."""
        try:
            with self._folders.writing(step) as folder:
                yield folder
                write_json(folder / RUN_STATE_FILE, checksums.with_checksums(dataclasses.asdict(run), folder))
                if self._folders.path(step).exists():  # As it was before its evaluation.
                    self._folders.path(step).rename(self._replaced.path(step))
        finally:
            self._finish_replacing()

    def prune(self, latest: int, best: str | None, former_best_steps: list[int]) -> None:
        """Deletes what the clock had saved, and applies `save_total_limit`, towards which the best counts too."""

        def is_kept(step: int) -> bool:
            return step == latest or (best is not None and self._folders.path(step).resolve() == Path(best).resolve())

        def is_protected(step: int) -> bool:
            is_foreign = not (self._folders.path(step) / TRAINER_STATE_FILE).exists()
            return is_kept(step) or step in former_best_steps or is_foreign

        earlier = [step for step in self._folders.steps() if step < latest][-1:]
        provisional = [step for step in earlier if (run := self.at(step).run_state()) and run.is_provisional]
        self._folders.delete(provisional, is_protected)
        if limit := self._args.save_total_limit:
            self._folders.prune(limit, is_protected, order=lambda step: math.inf if is_kept(step) else step)

    def _latest_intact(self) -> Checkpoint:
        steps = self._folders.steps()
        *earlier, latest = map(self.at, steps)
        run_ids = {each.run_id() for each in (*earlier, latest) if each.run_id()}
        if len(run_ids) > 1 or any(each.supersedes(latest) for each in earlier):
            raise UserError(
                f"{self.path} has the checkpoints of more than one run. "
                "Give resume_from_checkpoint the folder of the one to go on from."
            )
        for step in reversed(steps):
            if not (damage := self.at(step).damage()):
                return self.at(step)
            self._damaged[step] = damage
        return latest.verified()  # It raises. Starting afresh would hide the loss of a whole run.

    def _finish_replacing(self) -> None:
        """Deletes each checkpoint that was being replaced, or if its successor never came, puts it back."""
        for step in self._replaced.steps():
            replaced, path = self._replaced.path(step), self._folders.path(step)
            if path.exists():
                shutil.rmtree(replaced, ignore_errors=True)
            else:
                replaced.rename(path)
