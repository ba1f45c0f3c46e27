"""Which curves a run, or a comparison of runs, is shown by."""

from __future__ import annotations

import collections
import itertools
from typing import Any, NamedTuple, Sequence

import numpy as np

from ipu_t5.history.lines import Entry
from ipu_t5.reports.runs import Run

_FIRST_COLOUR = {"validation": 1, "eval": 2}  # So that a colour means the same in each panel.


class Curve(NamedTuple):
    label: str
    steps: np.ndarray
    values: np.ndarray  # NaN where undefined.
    colour: int
    kind: str  # "noisy" and "exact" have a value for each step. "validation" and "eval" have a few.


class Panel(NamedTuple):
    title: str
    curves: Sequence[Curve]


def panels_of(runs: Sequence[Run]) -> list[Panel]:
    """In a comparison each run has a colour. Otherwise each curve has."""
    compared = len(runs) > 1
    validated = {entry["task"] for run in runs for entry in run.results if "loss" in entry["metrics"]}
    panels: dict[str, list[Curve]] = collections.defaultdict(list)

    def add(title: str, index: int, detail: str, points: Sequence[tuple[int, Any]], kind: str) -> None:
        label = ", ".join(filter(None, [runs[index].name * compared, detail]))
        if points:
            taken = {curve.colour for curve in panels[title]}
            own = next(colour for colour in itertools.count(_FIRST_COLOUR.get(kind, 0)) if colour not in taken)
            panels[title].append(_curve(label, points, index if compared else own, kind))

    for index, run in enumerate(runs):
        add("Loss", index, "training", [(entry["step"], entry["loss"]) for entry in run.steps], "noisy")
    for run in runs:
        for attribute, entries in _by_attribute(run.steps).items():
            curves = panels[f"{run.name}: loss by attribute" if compared else "Loss by attribute"]
            curves.append(
                _curve(attribute, [(entry["step"], entry["loss"]) for entry in entries], len(curves), "noisy")
            )
    for index, run in enumerate(runs):
        for (task, metric, kind, detail), points in _measurements(run.results).items():
            title = "Loss" if metric == "loss" and len(validated) == 1 else f"{task}: {metric}"
            add(title, index, detail, points, kind)
    for index, run in enumerate(runs):
        add("Learning rate", index, "", [(entry["step"], entry["learning_rate"]) for entry in run.steps], "exact")
        timed = [entry for entry in run.steps if entry["seconds"] and entry["tokens"]]
        add("Tokens a second", index, "", [(each["step"], each["tokens"] / each["seconds"]) for each in timed], "noisy")
    last = ("Learning rate", "Tokens a second")
    return sorted((Panel(*item) for item in panels.items()), key=lambda panel: panel.title in last)


def _curve(label: str, points: Sequence[tuple[int, Any]], colour: int, kind: str) -> Curve:
    steps, values = np.array(points, dtype=float).T
    return Curve(label, steps, values, colour, kind)


def _by_attribute(steps: Sequence[Entry]) -> dict[str, list[Entry]]:
    groups = collections.defaultdict(list)
    for entry in steps:
        if "attribute" in entry:
            groups[str(entry["attribute"])].append(entry)
    return dict(sorted(groups.items()))


def _measurements(results: Sequence[Entry]) -> dict[tuple[str, str, str, str], list[tuple[int, Any]]]:
    points = collections.defaultdict(list)
    for entry in sorted(results, key=lambda entry: entry["kind"] == "eval"):
        split = entry.get("split", "validation")
        detail = entry["kind"] if split == "validation" else f"{entry['kind']} on {split}"
        if entry["kind"] == "eval" and entry.get("max_examples"):
            detail += f", sample of {entry['max_examples']}"
        for metric, value in entry["metrics"].items():
            points[entry["task"], metric, entry["kind"], detail].append((entry["step"], value))
    return points
