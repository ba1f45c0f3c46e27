"""A run's history, read for showing. Reports and cards are shared, so it has no absolute path."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, Mapping, Sequence

from ipu_t5.checkpoints.history import METRICS_FILE, Entry, History
from ipu_t5.core.checks import PathLike, local_path
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean

# Settings that leave the weights as they are, or whose effect the hyperparameters show.
_BOOKKEEPING = ("model_dir", "save_checkpoints_steps", "keep_checkpoint_max", "validation", "estimator")

# "/a", "~/a", "C:\a", "\\server\a", or an address such as "file:///a" or "gs://a". A web address is public.
_ROOT = r"(?:/+|~[\w.-]*[/\\]+|[A-Za-z]:[/\\]+|\\{2,}|(?!https?:)[a-z][a-z0-9+]+://+)(?=[^\s/\\])"
_WHOLE = re.compile(_ROOT)
_WITHIN = re.compile(
    rf"""(?<=(['"`])){_ROOT}.*?(?=\1(?:[\s,.:;)\]}}'"\\]|\Z))"""
    # Without quotes, a space may be part of a folder's name, so it goes on to the last separator of the clause.
    rf"""|(?<![^\s'"`(\[{{=,:;])(?!(?<=:)//){_ROOT}(?:(?:(?![,:;]\s|\s{_ROOT})[^\n"])*[/\\])?[^\s'"`,:;)\]}}]*"""
)
_NOT_PATHS = ("template", "variable_filter")  # A prompt or a pattern may look like one.


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    steps: Sequence[Entry]
    results: Sequence[Entry]  # Of validation and of `eval`, in order of step.
    calls: Sequence[Entry]  # A description of each call to `train`.
    reviews: Sequence[Entry]

    @classmethod
    def read(cls, folder: Path, name: str, paths: ShortPaths | None = None) -> Run:
        """Runs that are shown together share their `paths`."""
        history, shortened = History(folder), (paths or ShortPaths()).within
        metrics = history.metrics()
        steps = [entry for entry in metrics if entry["kind"] == "train"]
        results = [shortened(_overall(entry)) for entry in metrics if entry["kind"] != "train"]
        reviews = [  # The examples are quoted as they are.
            {**review, **{key: shortened(review[key]) for key in ("task", "split", "folder")}}
            for review in history.reviews()
        ]
        return cls(name, steps, results, shortened(history.settings()), reviews)

    @property
    def best_step(self) -> int | None:
        steps = [entry.get("best_step") for entry in self.results if entry["kind"] == "validation"]
        return steps[-1] if steps and isinstance(steps[-1], int) else None

    def until(self, step: int) -> Run:
        """What led to the checkpoint of `step`."""
        steps, results, reviews = (
            [entry for entry in entries if entry["step"] <= step]
            for entries in (self.steps, self.results, self.reviews)
        )
        return Run(self.name, steps, results, [call for call in self.calls if call["step"] < step], reviews)

    def phases(self) -> list[Phase]:
        """The stretches of steps that were made, with calls that only went on as before joined together."""
        phases: list[Phase] = []
        for call, following in zip(self.calls, [*self.calls[1:], None]):
            end = following["step"] if following else float("inf")
            steps = [entry for entry in self.steps if call["step"] < entry["step"] <= end]
            if steps and phases and _essence(phases[-1].call) == _essence(call):
                phases[-1] = Phase(call, [*phases[-1].steps, *steps])
            elif steps:
                phases.append(Phase(call, steps))
        return phases


@dataclasses.dataclass(frozen=True)
class Phase:
    call: Entry
    steps: Sequence[Entry]

    @property
    def span(self) -> str:
        first, last = self.steps[0]["step"], self.steps[-1]["step"]
        return f"Step {first}" if first == last else f"Steps {first} to {last}"

    def hyperparameters(self) -> dict[str, Any]:
        """The learning rate is the highest that was used."""
        rate = max(entry["learning_rate"] or 0.0 for entry in self.steps)
        return {"learning_rate": rate, **self.call["hyperparameters"], "training_steps": len(self.steps)}


def read_runs(model_dirs: PathLike | Sequence[PathLike]) -> list[Run]:
    given = model_dirs if isinstance(model_dirs, (list, tuple)) else [model_dirs]
    paths = [local_path(getattr(each, "model_dir", each)) for each in given]
    if not paths:
        raise UserError("There are no runs to show. Give one run's folder, or several.")
    folders = list(dict.fromkeys(Path(os.path.normpath(path.absolute())) for path in paths))
    short_paths = ShortPaths()
    runs = [Run.read(folder, name, short_paths) for folder, name in zip(folders, _names(folders, short_paths))]
    for folder, run in zip(folders, runs):
        if not run.steps and not run.results:
            raise NotFoundError(_nothing_recorded(folder))
    return runs


def decoding_of(result: Entry) -> str:
    """How an evaluation's outputs were made, and split for its metrics, in a few words."""
    tokenizers = (f"{name} {value}" for name, value in result.get("tokenizers", {}).items())
    return ", ".join(filter(None, [_search_of(result), *tokenizers]))


def _search_of(result: Entry) -> str:
    options = result.get("decoding")
    if not isinstance(options, dict):
        return ""
    if options.get("rank_labels"):
        return "ranked labels"
    return ", ".join(f"{name} {value}" for name, value in options.items() if name != "max_length") or "greedy"


def examples_of(result: Entry) -> str:
    limit = result.get("max_examples")
    return str(result.get("examples") or (f"up to {limit}" if limit else "all"))


def _names(folders: Sequence[Path], paths: ShortPaths) -> list[str]:
    """As much of each path as tells it from the others, unless that would be the whole of one."""
    depth = next(n for n in range(1, 4096) if len({folder.parts[-n:] for folder in folders}) == len(folders))
    if any(depth >= len(folder.parts) - 1 for folder in folders):  # The first part is the root.
        return [paths.name(str(folder)) for folder in folders]
    return [str(Path(*folder.parts[-depth:])) for folder in folders]


def _overall(result: Entry) -> Entry:
    """Leaves out a breakdown, such as "formal_to_casual/accuracy", where there is a total, such as "accuracy"."""
    metrics = result["metrics"]
    is_part = {name for name in metrics if "/" in name and name.rpartition("/")[2] in metrics}
    return {**result, "metrics": {name: value for name, value in metrics.items() if name not in is_part}}


def _essence(call: Entry) -> list[Any]:
    shaping = {name: value for name, value in call["settings"].items() if name not in _BOOKKEEPING}
    return [shaping, call["data"], call["hyperparameters"], call.get("device")]


def _nothing_recorded(folder: Path) -> str:
    if not folder.exists():
        hint = did_you_mean(folder.name, (entry.name for entry in folder.parent.glob("*")))
        return f"There is no run at {folder}.{hint or ' Check the path, or train first.'}"
    if inner := sorted(path.parent.name for path in folder.glob(f"*/{METRICS_FILE}")):
        return f"{folder} holds runs, but isn't one. Name them, as in {folder / inner[0]} or {folder / '*'}."
    return f"{folder} has nothing in {METRICS_FILE}. Give a run's folder, in which a model was trained or evaluated."


class ShortPaths:
    """Replaces each absolute path by its last part. Different paths that end alike are numbered: "base", "base (2)"."""

    def __init__(self) -> None:
        self._paths_by_name: dict[str, list[list[str]]] = {}

    def within(self, value: Any) -> Any:
        """A copy of a JSON value, whose strings may be paths or have some in them, as "Config(cache='/a/b')" does."""
        if isinstance(value, Mapping):
            return {self.within(key): item if key in _NOT_PATHS else self.within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.within(item) for item in value]
        if not isinstance(value, str):
            return value
        return self.name(value) if _WHOLE.match(value) else _WITHIN.sub(lambda found: self.name(found[0]), value)

    def name(self, path: str) -> str:
        parts = re.findall(r"[^/\\]+", path) or ["root"]
        # A checkpoint's own name doesn't say which run it is of.
        name = "/".join(parts[-2:]) if parts[-1].startswith("model.ckpt-") else parts[-1]
        paths = self._paths_by_name.setdefault(name, [])
        if parts not in paths:
            paths.append(parts)
        number = paths.index(parts) + 1
        return name if number == 1 else f"{name} ({number})"
