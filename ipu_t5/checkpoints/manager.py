"""`CheckpointManager`: finding, writing and pruning a run's checkpoints, one `model.ckpt-<step>` folder for each.

`CheckpointManager` and `IPUTrainer` both keep theirs this way, each with its own prefix and files.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Collection, Iterator, Sequence, Union

from ipu_t5.checkpoints import checksums, prune_lock
from ipu_t5.checkpoints.best_metric import BestMetric
from ipu_t5.checkpoints.migration import from_format_1
from ipu_t5.checkpoints.weights import weight_file
from ipu_t5.core.atomic_files import (
    INCOMPLETE_PREFIX,
    atomic_delete,
    atomic_directory,
    atomic_file,
    write_errors,
)
from ipu_t5.core.checks import UNSET, check_int
from ipu_t5.core.errors import NotFoundError, UserError, first_line
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import advice

Step = Union[int, str]  # A number, -1 for the latest, "best", or UNSET for the default.
CheckpointSteps = Union[Step, Sequence[Step], None]

BEST = "best"
FORMAT_VERSION = 2
KIND = "t5"
STATE_FILE = "training_state.json"
OPTIMIZER_FILE = "optimizer.safetensors"
PROVISIONAL = "provisional"  # In the state of a checkpoint that was saved by the clock.
BUFFERS_FOLDER = "data_buffers"
DAMAGED_PREFIX = "damaged-"
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Checkpoint:
    """A folder of weights: one of our checkpoints, or any Transformers folder, which counts as step 0."""

    folder: Path
    step: int = 0

    @classmethod
    def at(cls, folder: Path) -> Checkpoint:
        """The checkpoint in `folder`, verified, at the step that its training state gives."""
        return cls(folder, cls(folder).verified().state().get("step", 0))

    def state(self) -> dict[str, Any]:
        """The training state, migrated to today's format. It is empty for a folder of weights alone."""
        try:
            state = read_json(self.folder / STATE_FILE)
        except (NotFoundError, NotADirectoryError):
            return {}
        if not isinstance(state, dict):
            raise UserError(
                f"{self.folder / STATE_FILE} isn't a training state. Restore it, or use another checkpoint."
            )
        if state.get("format_version") == 1:
            state = from_format_1(state, self.folder)
        if state.get("format_version") != FORMAT_VERSION or state.get("kind") != KIND:
            raise UserError(
                f"{self.folder} is a {state.get('kind')!r} checkpoint of format {state.get('format_version')}, and "
                f"this release reads {KIND!r} checkpoints up to format {FORMAT_VERSION}. Upgrade ipu_t5."
            )
        return state

    def damage(self, to_resume: bool = False) -> str | None:
        """Describes any damage to the files that inference needs, or `to_resume`, to any. A later format raises."""
        try:
            state = json.loads((self.folder / STATE_FILE).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return f"{STATE_FILE} is missing" if to_resume and (self.folder / OPTIMIZER_FILE).exists() else None
        except OSError as error:
            return checksums.describe_read_error(STATE_FILE, error)
        except ValueError:
            state = None
        if not isinstance(state, dict):
            return f"{STATE_FILE} is unreadable"
        if isinstance(version := state.get("format_version"), int) and version > FORMAT_VERSION:
            self.state()  # Its checksums may be of a kind that we don't know, so it mustn't be taken for damaged.
        return checksums.find_damage(
            state, self.folder, lambda name: to_resume or _is_needed_for_inference(name), reread=to_resume
        )

    def verified(self, to_resume: bool = False) -> Checkpoint:
        """Returns itself, or raises if it is damaged. One that is pruned meanwhile isn't: its reader finds it gone."""
        if (damage := self.damage(to_resume)) and not self.is_gone():
            raise UserError(
                f"{self.folder} is damaged: {damage}. Restore it, or use another checkpoint. If you changed it on "
                f'purpose, delete "{checksums.KEY}" from its {STATE_FILE}.'
            )
        return self

    def replace_state(self, state: dict[str, Any]) -> None:
        """Rewrites the training state atomically, for what is learnt about a step after it has been saved."""
        with write_errors(f"the state of step {self.step}", self.folder), atomic_file(self.folder / STATE_FILE) as path:
            write_json(path, checksums.with_state_checksum(state))

    def is_untrained_start(self) -> bool:
        """Whether it is the one that a run saves before its first step, other than of Mesh's training in its folder."""
        origin = self.state().get("origin", {})
        goes_on_in_place = Path(origin.get("init_checkpoint") or "").parent == self.folder.parent
        return origin.get("first_step") == self.step and not goes_on_in_place

    def buffers(self) -> Path:
        """The folder of a seqio Task's saved iterators. They hold training rows, so it lies beside the checkpoint."""
        inside = self.state().get("buffers")
        return self.folder / inside if inside else self.folder.parent / BUFFERS_FOLDER / str(self.step)

    def with_weights(self) -> Checkpoint:
        """Itself, once its folder has the weights. Only a hub model's may be yet to come."""
        return self

    def is_gone(self) -> bool:
        return not os.path.lexists(self.folder)

    def fingerprint(self) -> tuple[Path, int, int]:
        """A cache key, which changes with the weights, even if a run is deleted and trained to the same step again."""
        stat = weight_file(self.folder).stat()
        return self.folder.resolve(), stat.st_ino, stat.st_mtime_ns


class CheckpointManager:
    """The checkpoints in a run's folder. Other processes may read it while one trains."""

    def __init__(self, path: Path):
        self.path = path
        self._folders = CheckpointFolders(path, "model.ckpt-")

    def checkpoints(self) -> list[Checkpoint]:
        """All checkpoints, oldest first, whether damaged or not."""
        return [self.at(step) for step in self._folders.steps()]

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that isn't damaged. Only a trainer sets the others aside: a reader changes nothing."""
        return self._newest_intact(to_resume=False)[0]

    def saved_settings(self) -> dict[str, Any]:
        """The run's settings, from the newest checkpoint whose state is readable. It reads no weights."""
        with prune_lock.pause_pruning(self.path):
            for checkpoint in reversed(self.checkpoints()):
                with contextlib.suppress(UserError):
                    if state := checkpoint.state():
                        return state.get("settings", {})
        return {}

    def provisional_steps(self) -> list[int]:
        """The steps that were saved by the clock."""
        steps = []
        for checkpoint in self.checkpoints():
            with contextlib.suppress(UserError, OSError):
                if checkpoint.state().get(PROVISIONAL):
                    steps.append(checkpoint.step)
        return steps

    def set_aside_damaged(self) -> None:
        """Renames the damaged checkpoints after the newest intact one, so that training can save their steps again."""
        intact, damaged = self._newest_intact(to_resume=True)
        for checkpoint, damage in damaged.items():
            aside = self._folders.set_aside(checkpoint.step, DAMAGED_PREFIX)
            log.warning(
                f"{checkpoint.folder} is damaged: {damage}. It is set aside as {aside.name}, for you to inspect or "
                f"delete. Training goes on from step {intact and intact.step}."
            )

    def clear_unfinished(self) -> None:
        """Deletes what a killed trainer was writing or deleting."""
        self._folders.clear_unfinished()

    def best(self) -> Checkpoint:
        """The best checkpoint, by the validation that the run last had."""
        self._latest_or_raise()
        best_metric, found = self._best()
        if not best_metric or best_metric.best_step is None:
            validating = advice(python="validation=ipu_t5.Validation(...)", command_line="--validate_every")
            raise NotFoundError(
                f"{self.path} has no best checkpoint, because none of those in it has a validation score. "
                f"Train with {validating}, or give a step."
            )
        if found and found.step == best_metric.best_step:
            return found.verified()
        if self._best()[0] != best_metric:  # A trainer has just found a better one, and pruned this.
            return self.best()
        rest = f"{found.step} for the best of the rest, or " if found else ""
        raise NotFoundError(
            f"The best checkpoint of {self.path}, at step {best_metric.best_step}, is gone. "
            f"Restore it, or give a step: {rest}-1 for the latest."
        )

    def find(self, step: Step) -> Checkpoint:
        """The checkpoint at `step`, or for -1 the latest, or the "best".

        The default is the best, if validation chose one and has seen the latest. Otherwise it is the latest.
        """
        if check_step(step) == BEST:
            return self.best()
        if step in (-1, UNSET) and (latest := self._latest_or_raise()):
            best_metric = BestMetric.of(latest.state()) if step is UNSET else None
            has_chosen = best_metric and best_metric.best_step is not None and best_metric.step == latest.step
            return self.best() if has_chosen else latest
        checkpoints = self.checkpoints()
        for checkpoint in checkpoints:
            if step == checkpoint.step:
                return checkpoint.verified()
        steps = [checkpoint.step for checkpoint in checkpoints]
        raise NotFoundError(f"{self.path} has no checkpoint at step {step}. Use one of {steps}, or -1 for the latest.")

    def select(self, steps: Step | Sequence[Step]) -> list[Checkpoint]:
        """The checkpoint of a step, of each step in a list, or "all". They are in order, without repeats."""
        if isinstance(steps, str) and steps != BEST:
            if steps != "all":
                raise UserError(
                    f"checkpoint_steps can't be {steps!r}. Give a step, a list, -1 (the latest), 'best' or 'all'."
                )
            usable = list(filter(_is_usable, self.checkpoints()))
            if len(usable) == 1:
                self._check_trained(usable[0])
            return usable
        wanted: Any = steps if isinstance(steps, Sequence) and steps and steps != BEST else [steps]
        return sorted(set(map(self.find, wanted)), key=lambda checkpoint: checkpoint.step)

    def follow(self, timeout: float | None) -> Iterator[Checkpoint]:
        """Yields the latest checkpoint and then each new one, until none has come for `timeout` seconds."""
        latest = self.latest()
        next_step = latest.step if latest else 0
        waiting_since = time.monotonic()
        while True:
            checkpoint = next((c for c in self.checkpoints() if c.step >= next_step), None)
            if checkpoint:
                if _is_usable(checkpoint):
                    yield checkpoint
                next_step = checkpoint.step + 1
                waiting_since = time.monotonic()
            elif timeout is not None and time.monotonic() - waiting_since >= timeout:
                return
            else:
                time.sleep(_POLL_SECONDS)

    @contextlib.contextmanager
    def writing(self, step: int, state: dict[str, Any]) -> Iterator[Path]:
        """Yields a folder to fill, which then becomes the checkpoint all at once. `state` is written last."""
        with self._folders.writing(step) as folder:
            yield folder
            whole = {**state, "format_version": FORMAT_VERSION, "kind": KIND, "step": step}
            write_json(folder / STATE_FILE, checksums.with_checksums(whole, folder))

    def prune(self, keep: int | None, superseded: Collection[int] = ()) -> None:
        """Deletes the `superseded` steps, and then all of our own but the newest `keep`.

        It spares the best, those that were the best under an earlier goal, and milestones. While a reader has paused
        pruning, it leaves all that to the next call.
        """
        if keep is None and not superseded:
            return
        best_metric, best = self._best()
        former_best_steps = best_metric.former_best_steps if best_metric else ()

        def is_protected(step: int) -> bool:
            state = self.at(step).state()
            if not state or state.get("milestone") or self.at(step) == best or step in former_best_steps:
                return True
            if added := checksums.added_files(state, self.at(step).folder) - {STATE_FILE}:
                raise UserError(f"it holds {min(added)}, which ipu_t5 didn't write.")
            return False

        with prune_lock.unless_paused(self.path) as may_prune:
            if may_prune:
                self._folders.delete(superseded, is_protected)
                if keep:
                    self._folders.prune(keep, is_protected)

    def new_buffers(self, step: int) -> Path:
        """Where the checkpoint that is being saved may keep its buffers. The folder isn't made until it has any."""
        folder = self.path / BUFFERS_FOLDER / str(step)
        _delete_buffers(folder)
        return folder

    def prune_buffers(self) -> None:
        """Deletes the buffers of the checkpoints that are gone."""
        for folder in (self.path / BUFFERS_FOLDER).glob("*"):
            if folder.name.isdecimal() and self.at(int(folder.name)).is_gone():
                _delete_buffers(folder)

    def at(self, step: int) -> Checkpoint:
        """The checkpoint of `step`, whether or not it has been saved."""
        return Checkpoint(self._folders.path(step), step)

    def _latest_or_raise(self) -> Checkpoint | None:
        """The newest checkpoint, for a reader who asked for that one and no other. If it is damaged, it raises."""
        intact, damaged = self._newest_intact(to_resume=False)
        if damaged:
            checkpoint, damage = next(iter(damaged.items()))
            raise UserError(
                f"{checkpoint.folder} is damaged: {damage}. Restore it, train again to replace it, or ask for step "
                f"{intact and intact.step}, the newest sound one."
            )
        if intact:
            self._check_trained(intact)
        return intact

    def _check_trained(self, latest: Checkpoint) -> None:
        if latest.is_untrained_start():
            raise NotFoundError(
                f"{self.path} has saved only its starting weights, since its training has ended early or has just "
                f"begun. Train it on, or for those very weights, ask for step {latest.step}."
            )

    def _newest_intact(self, to_resume: bool) -> tuple[Checkpoint | None, dict[Checkpoint, str]]:
        """The newest intact checkpoint, and the damage to each newer one. If all are damaged, it raises."""
        damaged: dict[Checkpoint, str] = {}
        checkpoints = self.checkpoints()
        with_state = [each.step for each in checkpoints if to_resume and (each.folder / STATE_FILE).exists()]
        for checkpoint in reversed(checkpoints):
            # Weights alone can begin a run. After one of its checkpoints, they are a copy that was cut short.
            is_partial = with_state and with_state[-1] < checkpoint.step
            damage = f"{STATE_FILE} is missing" if is_partial else checkpoint.damage(to_resume)
            if checkpoint.is_gone():  # Pruned meanwhile, so there is a newer one.
                return self._newest_intact(to_resume)
            if not damage:
                return checkpoint, damaged
            damaged[checkpoint] = damage
        for checkpoint in damaged:
            checkpoint.verified(to_resume)  # Starting afresh would hide the loss of a whole run.
        return None, {}

    def _best(self) -> tuple[BestMetric | None, Checkpoint | None]:
        """The latest `BestMetric`, and its best checkpoint or, if that has gone, the best of those that are left."""
        state: dict[str, Any] = {}
        while latest := self.latest():
            state = latest.state()
            if state or not latest.is_gone():  # Otherwise it was pruned meanwhile, and there is a newer one.
                break
        best_metric = BestMetric.of(state)
        if not best_metric:
            return None, None
        checkpoints = self.checkpoints()
        if named := next((each for each in checkpoints if each.step == best_metric.best_step), None):
            return best_metric, named
        scores = {}
        for checkpoint in (each for each in checkpoints if not each.damage()):
            own = BestMetric.of(checkpoint.state())
            if own and (own.goal, own.step) == (best_metric.goal, checkpoint.step) and own.score is not None:
                scores[checkpoint] = own.goal["sign"] * own.score
        return best_metric, max(scores, key=scores.__getitem__, default=None)


def check_step(step: object) -> Step:
    """Returns `step` if it is a `Step`, and otherwise raises."""
    if isinstance(step, str) and step != BEST:
        raise UserError(f"A checkpoint step must be a whole number, -1 (the latest) or 'best', not {step!r}.")
    return step if isinstance(step, str) or step is UNSET else check_int("A checkpoint step", step, minimum=-1)


def _unused_path(path: Path) -> Path:
    """`path`, or if that exists, the first of `path.2`, `path.3` and so on that doesn't."""
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


def _is_needed_for_inference(name: str) -> bool:
    return name != OPTIMIZER_FILE and not name.startswith("data_")


def _is_usable(checkpoint: Checkpoint) -> bool:
    if (damage := checkpoint.damage()) and not checkpoint.is_gone():
        log.warning(f"Passing over {checkpoint.folder}, which is damaged: {damage}.")
        return False
    return True


@dataclass(frozen=True)
class CheckpointFolders:
    """The folders in `parent` that are named `<prefix><step>`."""

    parent: Path
    prefix: str

    def path(self, step: int) -> Path:
        return self.parent / f"{self.prefix}{step}"

    def steps(self) -> list[int]:
        """The saved steps, in ascending order. Another process may be writing and pruning meanwhile."""
        suffixes = (entry.name[len(self.prefix) :] for entry in self.parent.glob(f"{self.prefix}*"))
        listed = sorted(int(suffix) for suffix in suffixes if re.fullmatch(r"0|[1-9][0-9]*", suffix))
        found = [step for step in listed if self.path(step).is_dir()]
        if found != listed and not all(os.path.lexists(self.path(step)) for step in listed):
            return self.steps()  # One was pruned meanwhile, so the list may lack the one that replaced it.
        return found

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yields a temporary folder to fill, which then becomes the checkpoint of `step` all at once."""
        self.clear_unfinished()
        steps = self.steps()
        kept = f"The earlier checkpoints are untouched, and the latest is at step {steps[-1]}." if steps else ""
        with write_errors(f"step {step}", self.parent, kept), atomic_directory(self.path(step)) as folder:
            yield folder

    def prune(self, keep: int, is_protected: Callable[[int], bool], order: Callable[[int], float] = int) -> None:
        """Deletes all but the last `keep` by `order`, and the steps that are protected."""
        self.delete(sorted(self.steps(), key=order)[:-keep], is_protected)

    def set_aside(self, step: int, prefix: str) -> Path:
        """Renames a checkpoint with a prefix, so that it no longer counts as one, and returns its new path."""
        return self.path(step).rename(_unused_path(self.parent / f"{prefix}{self.path(step).name}"))

    def delete(self, steps: Collection[int], is_protected: Callable[[int], bool]) -> None:
        """Deletes those of `steps` that aren't protected. A failure only warns."""
        for step in steps:
            try:
                if not is_protected(step):
                    atomic_delete(self.path(step))
            except (UserError, OSError) as error:  # No reason to stop training.
                _warn_once(f"Not pruning {self.path(step)}: {first_line(error)}")

    def clear_unfinished(self) -> None:
        """Deletes what a killed trainer was writing or deleting."""
        for abandoned in self.parent.glob(f"{INCOMPLETE_PREFIX}{self.prefix}*"):
            shutil.rmtree(abandoned, ignore_errors=True)


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    log.warning(message)


def _delete_buffers(folder: Path) -> None:
    """Deletes a step's buffers, and their folder unless something else is in it."""
    with contextlib.suppress(OSError):
        for path in folder.glob("data_iterator*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        folder.rmdir()
