"""Plots of a run's losses and metrics, drawn with matplotlib, without pyplot's global state."""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import math
import re
import textwrap
import warnings
from typing import Any, Iterator, NamedTuple, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from ipu_t5.checkpoints.history import HistoryEntry
from ipu_t5.core import atomic_files
from ipu_t5.core.checks import PathLike, check_writable_file
from ipu_t5.core.errors import UserError
from ipu_t5.reports.run_history import RunHistory, read_runs

_FIRST_COLOUR = {"validation": 1, "eval": 2}  # So that a colour means the same in each chart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255", "#999933", "#332288")
_INCHES = (4.4, 3.0)
_COLUMNS = 3
_MAX_POINTS = 400
_SMOOTHING = 0.04  # The moving average's width, as a share of the curve.
_MAX_LEGEND_ENTRIES = 12
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "text.usetex": False,
    "text.parse_math": False,  # Names are users' text, dollar signs and all.
    "svg.fonttype": "none",  # The browser has fonts for more scripts than matplotlib has.
}


class Curve(NamedTuple):
    """One line of a chart."""

    label: str
    steps: np.ndarray
    values: np.ndarray  # NaN where undefined.
    colour: int
    kind: str  # "noisy" and "exact" have a value for each step. "validation" and "eval" have a few.


class Chart(NamedTuple):
    """The curves that share a pair of axes."""

    title: str
    curves: Sequence[Curve]


def charts_of(runs: Sequence[RunHistory]) -> list[Chart]:
    """The charts that show these runs. In a comparison each run has a colour. Otherwise each curve has."""
    compared = len(runs) > 1
    validated = {entry["task"] for run in runs for entry in run.results if "loss" in entry["metrics"]}
    charts: dict[str, list[Curve]] = collections.defaultdict(list)

    def add(title: str, index: int, detail: str, points: Sequence[tuple[int, float | None]], kind: str) -> None:
        label = ", ".join(filter(None, [runs[index].name if compared else "", detail]))
        if points:
            taken = {curve.colour for curve in charts[title]}
            free = next(colour for colour in itertools.count(_FIRST_COLOUR.get(kind, 0)) if colour not in taken)
            charts[title].append(_curve(label, points, index if compared else free, kind))

    for index, run in enumerate(runs):
        add("Loss", index, "training", [(entry["step"], entry["loss"]) for entry in run.steps], "noisy")
    for run in runs:
        for attribute, entries in _by_attribute(run.steps).items():
            curves = charts[f"{run.name}: loss by attribute" if compared else "Loss by attribute"]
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
    return sorted((Chart(*item) for item in charts.items()), key=lambda chart: chart.title in last)


def _curve(label: str, points: Sequence[tuple[int, float | None]], colour: int, kind: str) -> Curve:
    steps, values = np.array(points, dtype=float).T
    return Curve(label, steps, values, colour, kind)


def _by_attribute(steps: Sequence[HistoryEntry]) -> dict[str, list[HistoryEntry]]:
    groups = collections.defaultdict(list)
    for entry in steps:
        if "attribute" in entry:
            groups[str(entry["attribute"])].append(entry)
    return dict(sorted(groups.items()))


def _measurements(results: Sequence[HistoryEntry]) -> dict[tuple[str, str, str, str], list[tuple[int, float | None]]]:
    points = collections.defaultdict(list)
    for entry in sorted(results, key=lambda entry: entry["kind"] == "eval"):
        split = entry.get("split", "validation")
        detail = entry["kind"] if split == "validation" else f"{entry['kind']} on {split}"
        if entry["kind"] == "eval" and entry.get("max_examples"):
            detail += f", sample of {entry['max_examples']}"
        for metric, value in entry["metrics"].items():
            points[entry["task"], metric, entry["kind"], detail].append((entry["step"], value))
    return points


class Plot(Figure):
    """A figure that a notebook shows. It shows a plain `Figure` only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return _render(self, "png")


def plot(model_dirs: PathLike | Sequence[PathLike], output_file: PathLike | None = None) -> Figure:
    """Draws the charts of one run or several, and writes them to a .png, .svg or .pdf file if one is named."""
    path = None if output_file is None else check_writable_file(output_file)
    figure = _figure(charts_of(read_runs(model_dirs)))
    if path:
        kind = path.suffix[1:].lower()
        if kind not in ("png", "svg", "pdf") or path.is_dir():
            raise UserError(f"Can't draw into {path}. Name a file that ends in .png, .svg or .pdf.")
        with atomic_files.output_file(path) as temporary:
            temporary.write_bytes(_render(figure, kind))
    return figure


def as_svg(chart: Chart) -> bytes:
    """One chart as an SVG image."""
    return _render(_figure([chart]), "svg")


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with _styled():
        figure.savefig(buffer, format=kind, dpi=100)
    return buffer.getvalue()


def _figure(charts: Sequence[Chart]) -> Figure:
    columns = 2 if len(charts) == 4 else max(1, min(len(charts), _COLUMNS))
    rows = max(1, math.ceil(len(charts) / columns))
    with _styled():
        figure = Plot(figsize=(_INCHES[0] * columns, _INCHES[1] * rows), layout="constrained")
        for index, chart in enumerate(charts, start=1):
            _draw(figure.add_subplot(rows, columns, index), chart)
    return figure


def _draw(axes: Axes, chart: Chart) -> None:
    lines = [_draw_curve(axes, curve) for curve in chart.curves]
    axes.set_title(textwrap.fill(_label(chart.title, 90), 45))
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    if max(curve.steps.max() for curve in chart.curves) >= 100_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if all(curve.kind == "exact" for curve in chart.curves):
        axes.update_datalim([(chart.curves[0].steps[0], 0)])  # Or a constant rate would sit among meaningless digits.
        axes.autoscale_view()
    axes.ticklabel_format(axis="y", useOffset=False)
    if any(curve.label for curve in chart.curves):
        # The space, because matplotlib hides a label that begins with an underscore.
        labels = [f" {_label(curve.label, 40)}" for curve in chart.curves[:_MAX_LEGEND_ENTRIES]]
        title = f"{len(labels)} of {len(lines)}" if len(labels) < len(lines) else None
        axes.legend(lines[: len(labels)], labels, title=title, fontsize=8, framealpha=0.7, edgecolor="none")


def _draw_curve(axes: Axes, curve: Curve) -> Line2D:
    colour = COLOURS[curve.colour % len(COLOURS)]
    if curve.kind == "eval":  # Not joined up, since each may have had other options.
        return axes.plot(curve.steps, curve.values, "D", color=colour, markersize=6.5, markeredgecolor="white")[0]
    if curve.kind == "validation":
        marker = "o" if len(curve.steps) <= 40 else ""
        return axes.plot(curve.steps, curve.values, f"{marker}--", color=colour, markersize=3.5, linewidth=1.3)[0]
    steps, values = _downsampled(curve.steps), _downsampled(curve.values)
    radius = int(len(values) * _SMOOTHING / 2 + 0.5) if curve.kind == "noisy" else 0
    if radius:
        axes.plot(steps, values, color=colour, alpha=0.25, linewidth=0.8)
        window = np.ones(2 * radius + 1)
        values = np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")
    return axes.plot(steps, values, "-" if len(steps) > 1 else "o", color=colour, linewidth=1.5)[0]


def _downsampled(values: np.ndarray) -> np.ndarray:
    """The means of equal stretches, so that a week's run makes a small picture."""
    if len(values) <= _MAX_POINTS:
        return values
    return np.array([stretch.mean() for stretch in np.array_split(values, _MAX_POINTS)])


def _label(text: str, length: int) -> str:
    """The text, shortened in its middle, and less what XML can't hold: control characters and lone surrogates."""
    text = re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", text)
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-length // 2 + 1 :]}"
