"""A run's history, read for a report, a plot or a model card. Those are shared, so it has no absolute path."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, Mapping, Sequence

from ipu_t5.checkpoints.history import METRICS_FILE, History, HistoryEntry
from ipu_t5.core.checks import PathLike, local_path
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean

# Settings that leave the weights as they are, or whose effect the hyperparameters show.
_BOOKKEEPING = ("model_dir", "save_checkpoints_steps", "keep_checkpoint_max", "validation", "estimator")

# "/a", "~/a", "C:\a", "\\server\a", or an address such as "file:///a" or "gs://a". A web address is public.
_ROOT = r"(?:/+|~[\w.-]*[/\\]+|[A-Za-z]:[/\\]+|\\{2,}|(?!https?:)[a-z][a-z0-9+]+://+)(?=[^\s/\\])"
_ABSOLUTE_PATH = re.compile(_ROOT)
_PATH_IN_TEXT = re.compile(
    rf"""(?<=(['"`])){_ROOT}.*?(?=\1(?:[\s,.:;)\]}}'"\\]|\Z))"""
    # Without quotes, a space may be part of a folder's name, so it goes on to the last separator of the clause.
    rf"""|(?<![^\s'"`(\[{{=,:;])(?!(?<=:)//){_ROOT}(?:(?:(?![,:;]\s|\s{_ROOT})[^\n"])*[/\\])?[^\s'"`,:;)\]}}]*"""
)
_NOT_PATHS = ("template", "variable_filter")  # A prompt or a pattern may look like one.


@dataclasses.dataclass(frozen=True)
class RunHistory:
    """What a run has recorded: its steps, results, calls to `train` and error analyses."""

    name: str
    steps: Sequence[HistoryEntry]
    results: Sequence[HistoryEntry]  # Of validation and of `eval`, in order of step.
    calls: Sequence[HistoryEntry]  # A description of each call to `train`.
    error_analyses: Sequence[HistoryEntry]

    @classmethod
    def read(cls, folder: Path, name: str, paths: PathShortener | None = None) -> RunHistory:
        """Reads a run's folder. Runs that are shown together share their `paths`."""
        history = History(folder)
        shorten = (paths or PathShortener()).shorten
        metrics = history.metrics()
        steps = [entry for entry in metrics if entry["kind"] == "train"]
        results = [shorten(_overall(entry)) for entry in metrics if entry["kind"] != "train"]
        error_analyses = [  # The examples are quoted as they are.
            {**analysis, **{key: shorten(analysis[key]) for key in ("task", "split", "folder")}}
            for analysis in history.reviews()
        ]
        return cls(name, steps, results, shorten(history.settings()), error_analyses)

    @property
    def best_step(self) -> int | None:
        steps = [entry.get("best_step") for entry in self.results if entry["kind"] == "validation"]
        return steps[-1] if steps and isinstance(steps[-1], int) else None

    def until(self, step: int) -> RunHistory:
        """The part of the history that led to the checkpoint of `step`."""
        steps, results, error_analyses = (
            [entry for entry in entries if entry["step"] <= step]
            for entries in (self.steps, self.results, self.error_analyses)
        )
        return RunHistory(
            self.name, steps, results, [call for call in self.calls if call["step"] < step], error_analyses
        )

    def phases(self) -> list[Phase]:
        """The stretches of steps that were made, with calls that only went on as before joined together."""
        phases: list[Phase] = []
        for call, next_call in zip(self.calls, [*self.calls[1:], None]):
            end = next_call["step"] if next_call else float("inf")
            steps = [entry for entry in self.steps if call["step"] < entry["step"] <= end]
            if steps and phases and _phase_key(phases[-1].call) == _phase_key(call):
                phases[-1] = Phase(call, [*phases[-1].steps, *steps])
            elif steps:
                phases.append(Phase(call, steps))
        return phases


@dataclasses.dataclass(frozen=True)
class Phase:
    """Consecutive steps that were made with the same settings and data."""

    call: HistoryEntry
    steps: Sequence[HistoryEntry]

    @property
    def span(self) -> str:
        first, last = self.steps[0]["step"], self.steps[-1]["step"]
        return f"Step {first}" if first == last else f"Steps {first} to {last}"

    def hyperparameters(self) -> dict[str, Any]:
        """The hyperparameters that the call recorded, with its number of steps and its highest learning rate."""
        rate = max(entry["learning_rate"] or 0.0 for entry in self.steps)
        return {"learning_rate": rate, **self.call["hyperparameters"], "training_steps": len(self.steps)}


def read_runs(model_dirs: PathLike | Sequence[PathLike]) -> list[RunHistory]:
    """The histories of one run or several, each given as a folder or a `Model`."""
    given = model_dirs if isinstance(model_dirs, (list, tuple)) else [model_dirs]
    paths = [local_path(getattr(each, "model_dir", each)) for each in given]
    if not paths:
        raise UserError("There are no runs to show. Give one run's folder, or several.")
    folders = list(dict.fromkeys(Path(os.path.normpath(path.absolute())) for path in paths))
    short_paths = PathShortener()
    runs = [RunHistory.read(folder, name, short_paths) for folder, name in zip(folders, _names(folders, short_paths))]
    for folder, run in zip(folders, runs):
        if not run.steps and not run.results:
            raise NotFoundError(_no_history_message(folder))
    return runs


def describe_decoding(result: HistoryEntry) -> str:
    """How an evaluation's outputs were made, and split for its metrics, in a few words."""
    tokenizers = (f"{name} {value}" for name, value in result.get("tokenizers", {}).items())
    return ", ".join(filter(None, [_describe_search(result), *tokenizers]))


def _describe_search(result: HistoryEntry) -> str:
    options = result.get("decoding")
    if not isinstance(options, dict):
        return ""
    if options.get("rank_labels"):
        return "ranked labels"
    return ", ".join(f"{name} {value}" for name, value in options.items() if name != "max_length") or "greedy"


def describe_examples(result: HistoryEntry) -> str:
    """How many examples an evaluation had, and how many of those were trained on, in words."""
    limit, overlap = result.get("max_examples"), result.get("also_in_train")
    count = str(result.get("examples") or (f"up to {limit}" if limit else "all"))
    return f"{count} ({overlap} also trained on)" if overlap else count


def _names(folders: Sequence[Path], paths: PathShortener) -> list[str]:
    """As much of each path as tells it from the others, unless that would be the whole of one."""
    depth = next(n for n in range(1, 4096) if len({folder.parts[-n:] for folder in folders}) == len(folders))
    if any(depth >= len(folder.parts) - 1 for folder in folders):  # The first part is the root.
        return [paths.name(str(folder)) for folder in folders]
    return [str(Path(*folder.parts[-depth:])) for folder in folders]


def _overall(result: HistoryEntry) -> HistoryEntry:
    """Leaves out a breakdown, such as "formal_to_casual/accuracy", where there is a total, such as "accuracy".

    A part that counts its own examples, as an attribute does, is left out whole.
    """
    metrics = result["metrics"]
    names = (name.rpartition("/") for name in metrics if "/" in name)
    is_part = {f"{part}/{metric}" for part, _, metric in names if metric in metrics or f"{part}/examples" in metrics}
    return {**result, "metrics": {name: value for name, value in metrics.items() if name not in is_part}}


def _phase_key(call: HistoryEntry) -> list[Any]:
    """What a call must share with the one before to be in its phase."""
    shaping = {name: value for name, value in call["settings"].items() if name not in _BOOKKEEPING}
    return [shaping, call["data"], call["hyperparameters"], call.get("device")]


def _no_history_message(folder: Path) -> str:
    if not folder.exists():
        hint = did_you_mean(folder.name, (entry.name for entry in folder.parent.glob("*")))
        return f"There is no run at {folder}.{hint or ' Check the path, or train first.'}"
    if inner := sorted(path.parent.name for path in folder.glob(f"*/{METRICS_FILE}")):
        return f"{folder} holds runs, but isn't one. Name them, as in {folder / inner[0]} or {folder / '*'}."
    return f"{folder} has nothing in {METRICS_FILE}. Give a run's folder, in which a model was trained or evaluated."


class PathShortener:
    """Replaces each absolute path by its last part. Different paths that end alike are numbered: "base", "base (2)"."""

    def __init__(self) -> None:
        self._paths_by_name: dict[str, list[list[str]]] = {}

    def shorten(self, value: Any) -> Any:
        """A copy of a JSON value, whose strings may be paths or have some in them, as "Config(cache='/a/b')" does."""
        if isinstance(value, Mapping):
            return {self.shorten(key): item if key in _NOT_PATHS else self.shorten(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.shorten(item) for item in value]
        if not isinstance(value, str):
            return value
        return (
            self.name(value)
            if _ABSOLUTE_PATH.match(value)
            else _PATH_IN_TEXT.sub(lambda found: self.name(found[0]), value)
        )

    def name(self, path: str) -> str:
        """The short name of one path."""
        parts = re.findall(r"[^/\\]+", path) or ["root"]
        # A checkpoint's own name doesn't say which run it is of.
        name = "/".join(parts[-2:]) if parts[-1].startswith("model.ckpt-") else parts[-1]
        paths = self._paths_by_name.setdefault(name, [])
        if parts not in paths:
            paths.append(parts)
        number = paths.index(parts) + 1
        return name if number == 1 else f"{name} ({number})"
