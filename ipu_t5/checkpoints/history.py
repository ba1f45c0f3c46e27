"""A run's history: its metrics and settings as JSON Lines, which stay true when it is killed and resumed."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import math
import numbers
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, ContextManager, Dict, Iterator, Mapping, NamedTuple, Sequence

from ipu_t5.checkpoints.gin_parser import OPERATIVE_CONFIG_FILE
from ipu_t5.checkpoints.tensorboard import EventFile, Scalars
from ipu_t5.core.atomic_files import atomic_append, atomic_directory, atomic_write
from ipu_t5.core.errors import UserError
from ipu_t5.core.locks import file_lock
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import setting

HistoryEntry = Dict[str, Any]

METRICS_FILE = "metrics.jsonl"
SETTINGS_FILE = "settings.jsonl"
REVIEWS_FILE = "reviews.jsonl"
_SETTINGS_KEYS = ("settings", "origin", "data", "hyperparameters", "versions")
_IDENTITY_KEYS = ("kind", "step", "task", "split", "folder")
_LOCK_FILE = ".history.lock"
_LOCK_SECONDS = 60


@dataclass(frozen=True)
class _JsonLines:
    """A JSON Lines file whose entries each have a step."""

    path: Path

    def read(self, is_valid: Callable[[HistoryEntry], bool] = bool) -> list[HistoryEntry]:
        """The valid entries. It skips a last line that is still being written, and warns of any other bad line."""
        entries = []
        damaged = []
        for number, (line, entry) in enumerate(self._lines(), start=1):
            if entry is not None and is_valid(entry):
                entries.append(entry)
            elif line.strip():
                damaged.append(number)
        if damaged:
            log.warning(f"Skipping {len(damaged)} damaged lines of {self.path}, of which line {damaged[0]} is first.")
        return entries

    def append(self, entries: Sequence[HistoryEntry]) -> None:
        if self._has_partial_line():
            self.drop(lambda entry: False)
        atomic_append(self.path, "".join(f"{json.dumps(entry, allow_nan=False)}\n" for entry in entries).encode())

    def drop(self, is_stale: Callable[[HistoryEntry], bool]) -> None:
        """Removes the stale entries, and a partial last line. Lines that someone else has put there are kept."""
        if self._has_partial_line() or any(entry and is_stale(entry) for _, entry in self._lines()):
            atomic_write(self.path, (line for line, entry in self._lines() if not (entry and is_stale(entry))))

    def is_foreign(self) -> bool:
        """Whether it is someone else's file of this name: it has JSON objects, and none is an entry of a history."""
        has_objects = False
        with self.path.open("rb") if self.path.is_file() else io.BytesIO() as file:
            for line in file:
                if (entry := _parsed(line)) and entry.keys() & {"kind", "settings"}:
                    return False
                with contextlib.suppress(ValueError, RecursionError):
                    has_objects = has_objects or isinstance(json.loads(line), dict)
        return has_objects

    def _has_partial_line(self) -> bool:
        if not self.path.exists() or not self.path.stat().st_size:
            return False
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"

    def _lines(self) -> Iterator[tuple[bytes, HistoryEntry | None]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                entry = _parsed(line)
                if line.endswith(b"\n"):
                    yield line, entry
                elif entry:
                    yield line + b"\n", entry


def _parsed(line: bytes) -> HistoryEntry | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) and isinstance(entry.get("step"), int) else None


class Evaluation(NamedTuple):
    """What a history keeps of one Task's evaluation."""

    entry: HistoryEntry
    review: Mapping[str, Any]
    folder: Path  # Where its files are.


class History:
    """The metrics, settings and evaluation reviews in a run's folder, and TensorBoard's copy of the metrics."""

    def __init__(self, folder: Path):
        self.folder = folder
        self._metrics = _JsonLines(folder / METRICS_FILE)
        self._settings = _JsonLines(folder / SETTINGS_FILE)
        self._reviews = _JsonLines(folder / REVIEWS_FILE)

    def check_own(self) -> None:
        """Refuses a folder in which recording would change a user's file, such as a data set named reviews.jsonl."""
        for file in (self._metrics, self._settings, self._reviews):
            if file.is_foreign():
                raise UserError(
                    f"A run keeps records in {file.path}, and ipu_t5 didn't write the file that is there. Move it, or "
                    f"use another {setting('model_dir')}."
                )

    def metrics(self) -> list[HistoryEntry]:
        """Entries of the kinds "train", "validation" and "eval", in order of step."""
        return sorted(self._metrics.read(_is_valid), key=lambda entry: entry["step"])

    def settings(self) -> list[HistoryEntry]:
        """An entry for each call to `train`. It describes the steps after its own, up to the next entry's."""
        return self._settings.read(lambda entry: all(isinstance(entry.get(part), dict) for part in _SETTINGS_KEYS))

    def reviews(self) -> list[HistoryEntry]:
        """An entry for each evaluation, and for the best validation, with its worst examples."""
        return self._reviews.read(lambda entry: {"task", "split", "folder", "examples", "worst"} <= entry.keys())

    def rewind(self, step: int, is_new_run: bool) -> None:
        """Forgets what came after `step`, which is about to be done again, and for a new run, any run before it."""

        def is_stale(at: int, is_eval: bool) -> bool:
            return at > step or (is_new_run and not (is_eval and at == step))  # An eval before training is a baseline.

        with self._locked():
            reviews = self.reviews()
            for name in {review["folder"] for review in reviews if is_stale(review["step"], is_eval=True)}:
                if not Path(name).is_absolute() and ".." not in Path(name).parts:  # Outside, it may serve other runs.
                    EventFile(self.folder / name).amend(lambda at, _: is_stale(at, is_eval=True))
            EventFile(self.folder).amend(lambda at, tag: is_stale(at, tag.startswith("eval/")))
            self._metrics.drop(lambda entry: _is_valid(entry) and is_stale(entry["step"], entry["kind"] == "eval"))
            self._settings.drop(lambda entry: is_new_run or entry["step"] >= step)
            self._reviews.drop(lambda entry: is_stale(entry["step"], is_eval=True))

    def set_settings(self, step: int, description: Mapping[str, Any]) -> None:
        """Records the settings with which training goes on from `step`."""
        with self._locked():
            self._settings.drop(lambda entry: entry["step"] == step)
            self._settings.append([{"step": step, "time": _now(), **description}])

    def add(self, entries: Sequence[HistoryEntry], may_repeat: bool = False) -> None:
        """Records training and validation entries. Those that `may_repeat` earlier ones replace them."""
        with self._locked():
            if may_repeat:
                identities = set(map(_identity, entries))
                self._metrics.drop(lambda entry: _identity(entry) in identities)
            self._metrics.append(entries)
            add_events(self.folder, entries, may_repeat)

    def set_validation_reviews(self, step: int, split: str, reviews: Mapping[str, Mapping[str, Any]]) -> None:
        """Records one validation's review of each Task, in place of any other validation's."""
        identity = {"kind": "validation", "step": step, "split": split, "folder": "."}
        with self._locked():
            self._reviews.drop(lambda entry: entry.get("kind") == "validation")
            if reviews:
                self._reviews.append([{**identity, "task": task, **review} for task, review in reviews.items()])

    def add_evals(self, evaluations: Sequence[Evaluation]) -> None:
        """Records evaluations. Each replaces earlier results of the same one, except those on more examples."""
        entries = [{**each.entry, "folder": self._relative(each.folder)} for each in evaluations]
        covered = {_identity(entry): examples_covered(entry) for entry in entries}
        with self._locked():
            earlier = [entry for entry in self.metrics() if entry["kind"] == "eval" and _identity(entry) in covered]
            fuller = {_identity(entry) for entry in earlier if examples_covered(entry) > covered[_identity(entry)]}
            # TensorBoard and the reviews have room for one of each, and keep the fuller.
            shown = [(entry, each) for entry, each in zip(entries, evaluations) if _identity(entry) not in fuller]
            # The reviews come first, since `rewind` finds the folders by them.
            self._reviews.drop(lambda review: _identity(review) in covered and _identity(review) not in fuller)
            self._reviews.append(
                [{**{key: entry[key] for key in _IDENTITY_KEYS}, **each.review} for entry, each in shown]
            )
            if earlier:
                self._metrics.drop(
                    lambda entry: (
                        entry.get("kind") == "eval" and examples_covered(entry) <= covered.get(_identity(entry), -1)
                    )
                )
            self._metrics.append(entries)
            for folder in {each.folder for _, each in shown}:
                add_events(folder, [entry for entry, each in shown if each.folder == folder])

    def _relative(self, folder: Path) -> str:
        """A folder's name within the run's, or its absolute path if it lies elsewhere."""
        run, folder = self.folder.resolve(), folder.resolve()
        return os.path.relpath(folder, run) if run in (folder, *folder.parents) else str(folder)

    def _locked(self) -> ContextManager[object]:
        return file_lock(self.folder / _LOCK_FILE, _LOCK_SECONDS)


def keep_earlier_records(folder: Path) -> None:
    """Copies the records of a run whose checkpoints have gone, since a new run in its folder will replace them."""
    has_steps = any(entry.get("kind") == "train" for entry in _JsonLines(folder / METRICS_FILE).read())
    if not has_steps and not _JsonLines(folder / SETTINGS_FILE).read():
        return
    copy = next(path for number in itertools.count(1) if not (path := folder / f"earlier-run-{number}").exists())
    with atomic_directory(copy) as staging:
        for name in (METRICS_FILE, SETTINGS_FILE, REVIEWS_FILE, OPERATIVE_CONFIG_FILE):
            if (folder / name).is_file():
                shutil.copyfile(folder / name, staging / name)
    log.info(f"{folder} has the records of an earlier run, but not its checkpoints. They are kept in {copy.name}.")


def training_entry(record: Mapping[str, Any]) -> HistoryEntry:
    """The entry for one step's record."""
    plain = {name: value if isinstance(value, str) else _number(value) for name, value in record.items()}
    return {"kind": "train", **plain, "time": _now()}


def result_entry(kind: str, result: Mapping[str, Any], **details: Any) -> HistoryEntry:
    """The entry for a result of `eval`. Metrics that aren't numbers are left out, and undefined ones become None."""
    values = {name: value for name, value in result.items() if name != "step"}
    if overlap := values.pop("also_in_train", None):  # A count of examples, and no score.
        details["also_in_train"] = overlap
    metrics = {str(name): _number(value) for name, value in values.items() if isinstance(value, numbers.Real)}
    if names := {name: str(value) for name, value in values.items() if str(name).endswith("_tokenizer")}:
        details["tokenizers"] = names
    return {"kind": kind, "step": result["step"], "task": result["task"], "metrics": metrics, **details, "time": _now()}


def add_events(folder: Path, entries: Sequence[HistoryEntry], may_repeat: bool = True) -> None:
    """Writes entries for TensorBoard. Those that `may_repeat` earlier ones replace them."""
    events = EventFile(folder)
    rows = list(map(_scalars, entries))
    if may_repeat:
        groups = {(entry["step"], _group_of_entry(entry)) for entry in entries}
        events.amend(lambda step, tag: (step, _group_of_tag(tag)) in groups, rows)
    else:
        events.append(rows)


def _identity(entry: HistoryEntry) -> str:
    return repr([entry.get(key) for key in _IDENTITY_KEYS])


def examples_covered(entry: HistoryEntry) -> float:
    """The number of examples that a result is on, or infinity for a whole split."""
    return (entry.get("examples") or entry["max_examples"]) if entry.get("max_examples") else math.inf


def _group_of_entry(entry: HistoryEntry) -> str:
    """The prefix of an entry's TensorBoard tags. The tags of one group and step are replaced together."""
    return "" if entry["kind"] == "train" else f"{entry['kind']}/{entry['task']}"


def _group_of_tag(tag: str) -> str:
    return "/".join(tag.split("/")[:2]) if tag.startswith(("validation/", "eval/")) else ""


def _scalars(entry: HistoryEntry) -> Scalars:
    """An entry's values by TensorBoard tag. Where the T5 library has a tag, it is used."""
    if entry["kind"] == "train":
        values = {name: entry[name] for name in ("loss", "learning_rate")}
        values["tokens_per_second"] = entry["tokens"] / entry["seconds"] if entry["seconds"] else None
        if "attribute" in entry:
            values[f"loss/{entry['attribute']}"] = entry["loss"]
    else:
        values = {f"{_group_of_entry(entry)}/{name}": value for name, value in entry["metrics"].items()}
    return entry["step"], {tag: value for tag, value in values.items() if value is not None}


def _is_valid(entry: HistoryEntry) -> bool:
    if entry.get("kind") == "train":
        values = [entry.get(name, "") for name in ("loss", "learning_rate", "examples", "tokens", "seconds")]
    elif entry.get("kind") in ("validation", "eval") and isinstance(entry.get("metrics"), dict):
        if not isinstance(entry.get("task"), str):
            return False
        values = list(entry["metrics"].values())
    else:
        return False
    return all(value is None or isinstance(value, (int, float)) for value in values)


def _number(value: object) -> int | float | None:
    """A number as strict JSON can hold it, or None."""
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


def _now() -> float:
    return round(time.time(), 3)
