"""A run's folder: one `model.ckpt-<step>` folder for each checkpoint."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence, Union

from ipu_t5.checkpoints.json_files import read_json, write_json
from ipu_t5.checkpoints.standing import Standing
from ipu_t5.checkpoints.weights import weight_file
from ipu_t5.errors import NotFoundError, UserError
from ipu_t5.messages import log
from ipu_t5.settings import whole_number

Step = Union[int, str]  # A number, -1 for the latest, or "best".
CheckpointSteps = Union[Step, Sequence[Step], None]

BEST = "best"
FORMAT_VERSION = 1
KIND = "t5"
STATE_FILE = "training_state.json"
OPTIMIZER_FILE = "optimizer.safetensors"
_NAME = re.compile(r"model\.ckpt-(0|[1-9][0-9]*)")
_HIDDEN = ".incomplete-"  # Marks a folder that is being written or deleted.
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Checkpoint:
    """A folder of weights: one of our checkpoints, or any Transformers folder, which counts as step 0."""

    folder: Path
    step: int = 0

    @classmethod
    def at(cls, folder: Path) -> Checkpoint:
        return cls(folder, cls(folder).state().get("step", 0))

    def state(self) -> dict[str, Any]:
        """What training needs to go on from here. It is empty for a folder of weights alone."""
        if not (self.folder / STATE_FILE).exists():
            return {}
        state = read_json(self.folder / STATE_FILE)
        if state.get("format_version") != FORMAT_VERSION or state.get("kind") != KIND:
            raise UserError(
                f"{self.folder} is a {state.get('kind')!r} checkpoint of format {state.get('format_version')}, and "
                f"this release reads {KIND!r} checkpoints of format {FORMAT_VERSION}. Upgrade ipu_t5."
            )
        return state

    def fingerprint(self) -> tuple[Any, ...]:
        """Changes when the weights do, even if a run is deleted and trained to the same step again."""
        stat = weight_file(self.folder).stat()
        return self.folder.resolve(), stat.st_ino, stat.st_mtime_ns


class RunFolder:
    def __init__(self, path: Path):
        self.path = path

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        matches = (_NAME.fullmatch(entry.name) for entry in self.path.glob("model.ckpt-*") if entry.is_dir())
        return [self.at(step) for step in sorted(int(match[1]) for match in matches if match)]

    def latest(self) -> Checkpoint | None:
        return next(reversed(self.checkpoints()), None)

    def best(self) -> Checkpoint:
        """By the validation that the run last had."""
        standing, found = self._best()
        if not standing or standing.best_step is None or not found:
            raise NotFoundError(
                f"{self.path} has no best checkpoint, because none of those in it has a validation score. "
                "Train with validation=ipu_t5.Validation(...), or give a step."
            )
        if found.step != standing.best_step:
            log.warning(
                f"The best checkpoint of {self.path}, at step {standing.best_step}, is gone. "
                f"Using the best of the rest, at step {found.step}."
            )
        return found

    def exactly(self, step: Step) -> Checkpoint:
        """The checkpoint at `step`, or for -1 the latest, or the "best"."""
        if checked_step(step) == BEST:
            return self.best()
        checkpoints = self.checkpoints()
        for checkpoint in reversed(checkpoints):
            if step in (-1, checkpoint.step):
                return checkpoint
        steps = [checkpoint.step for checkpoint in checkpoints]
        raise NotFoundError(f"{self.path} has no checkpoint at step {step}. Use one of {steps}, or -1 for the latest.")

    def select(self, steps: Step | Sequence[Step]) -> list[Checkpoint]:
        """The nearest for a step or for each of a list, or "all". In order, without repeats."""
        if isinstance(steps, str) and steps != BEST:
            if steps != "all":
                raise UserError(
                    f"checkpoint_steps can't be {steps!r}. Give a step, a list, -1 (the latest), 'best' or 'all'."
                )
            return self.checkpoints()
        wanted = steps if isinstance(steps, Sequence) and steps and steps != BEST else [steps]
        return sorted({self._nearest(checked_step(step)) for step in wanted}, key=lambda checkpoint: checkpoint.step)

    def follow(self, timeout: float | None) -> Iterator[Checkpoint]:
        """Yields the latest checkpoint and then each new one, until none has come for `timeout` seconds."""
        latest = self.latest()
        next_step = latest.step if latest else 0
        waiting_since = time.monotonic()
        while True:
            checkpoint = next((c for c in self.checkpoints() if c.step >= next_step), None)
            if checkpoint:
                yield checkpoint
                next_step, waiting_since = checkpoint.step + 1, time.monotonic()
            elif timeout is not None and time.monotonic() - waiting_since >= timeout:
                return
            else:
                time.sleep(_POLL_SECONDS)

    @contextlib.contextmanager
    def writing(self, step: int, state: dict[str, Any]) -> Iterator[Path]:
        """Yields a folder to fill, which then becomes the checkpoint all at once. `state` is written last."""
        for abandoned in self.path.glob(f"{_HIDDEN}model.ckpt-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with appearing_whole(self.at(step).folder) as folder:
            yield folder
            write_json(folder / STATE_FILE, {**state, "format_version": FORMAT_VERSION, "kind": KIND, "step": step})

    def prune(self, keep: int) -> None:
        """Deletes our own checkpoints but the newest `keep`, the best, and those saved as milestones."""
        _, best = self._best()
        for checkpoint in self.checkpoints()[:-keep]:
            state = checkpoint.state()
            if state and not state.get("milestone") and checkpoint != best:
                shutil.rmtree(checkpoint.folder.rename(_hidden(checkpoint.folder)))

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f"model.ckpt-{step}", step)

    def _nearest(self, step: Step) -> Checkpoint:
        if isinstance(step, str) or step == -1:
            return self.exactly(step)
        nearest = min((checkpoint.step for checkpoint in self.checkpoints()), key=lambda other: abs(other - step))
        if nearest != step:
            log.warning(f"{self.path} has no checkpoint at step {step}. Using the nearest, {nearest}.")
        return self.exactly(nearest)

    def _best(self) -> tuple[Standing | None, Checkpoint | None]:
        """The latest standing, and its best checkpoint or, if that has gone, the best of those that are left."""
        latest = self.latest()
        standing = Standing.of(latest.state()) if latest else None
        if not standing:
            return None, None
        checkpoints, scores = self.checkpoints(), {}
        if named := next((each for each in checkpoints if each.step == standing.best_step), None):
            return standing, named
        for checkpoint in checkpoints:
            own = Standing.of(checkpoint.state())
            if own and (own.goal, own.step) == (standing.goal, checkpoint.step) and own.score is not None:
                scores[checkpoint] = own.goal["sign"] * own.score
        return standing, max(scores, key=scores.__getitem__, default=None)


def checked_step(step: Any) -> Step:
    if isinstance(step, str) and step != BEST:
        raise UserError(f"A checkpoint step must be a whole number, -1 (the latest) or 'best', not {step!r}.")
    return step if isinstance(step, str) else whole_number("A checkpoint step", step, minimum=-1)


@contextlib.contextmanager
def appearing_whole(destination: Path) -> Iterator[Path]:
    """Yields a new folder, and renames it to `destination` once everything in it is safely on disk."""
    folder = _hidden(destination)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
        for path in [*folder.iterdir(), folder]:
            _flush(path)
        folder.rename(destination)
        _flush(destination.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _hidden(folder: Path) -> Path:
    return folder.with_name(_HIDDEN + folder.name)


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
