"""`write_report`: one web page about a run, or several, that needs no other file and runs no script."""

from __future__ import annotations

import ast
import base64
import collections
import datetime
import difflib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import regex

from ipu_t5.checkpoints.history import HistoryEntry, examples_covered
from ipu_t5.checkpoints.initial_weights import origin_name
from ipu_t5.core import atomic_files
from ipu_t5.core.checks import PathLike, check_writable_file, checks_arguments, local_path
from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import setting
from ipu_t5.evaluation.classification_report import class_scores
from ipu_t5.reports.notebook_tables import format_value
from ipu_t5.reports.run_history import RunHistory, describe_decoding, describe_examples, read_runs
from ipu_t5.training.validation import is_lower_better

FILE_NAME = "report.html"
_GENERATOR = b'<meta name="generator" content="ipu_t5">'
_LAST_STEPS = 20  # As in the progress bar.
_MAX_RESULTS = 8  # Rows for one run on one Task. The curves have the rest.
# A word, or one character of anything else, scripts without spaces included.
_DIFF_UNIT = regex.compile(r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+|\X", regex.VERSION1)


class Setting(NamedTuple):
    """A row of the table of settings, with a value for each run or phase."""

    name: str
    values: Sequence[str]

    @property
    def differs(self) -> bool:
        return len(set(self.values)) > 1


@checks_arguments()
def write_report(model_dirs: PathLike | Sequence[PathLike], output_file: PathLike | None = None) -> str:
    """Writes one self-contained HTML page about a run, or comparing several, and returns its path.

    Args:
        model_dirs: A run's folder, or a list of them. They may still be training.
        output_file: The page to write. None means `report.html`, in the run's folder, or for a comparison in the
            working folder. A file that isn't a report is never replaced.
    """
    runs = read_runs(model_dirs)
    first = model_dirs[0] if isinstance(model_dirs, (list, tuple)) else model_dirs
    default = local_path(getattr(first, "model_dir", first)) / FILE_NAME if len(runs) == 1 else FILE_NAME
    path = check_writable_file(default if output_file is None else output_file)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file for the report, such as {path / FILE_NAME}.")
    if path.is_file() and path.stat().st_size and not _is_report(path):
        raise UserError(
            f"{path} exists and isn't a report, so it won't be replaced. Name another {setting('output_file')}."
        )
    page = _page(runs).encode(errors="replace")
    with atomic_files.output_file(path) as temporary:
        temporary.write_bytes(page)
    return os.fspath(path)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _GENERATOR in file.read(1000)


def _page(runs: Sequence[RunHistory]) -> str:
    import jinja2

    from ipu_t5.reports import plots  # Loads matplotlib.

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(format_value=format_value, decoding=describe_decoding, examples=describe_examples)
    environment.globals.update(class_scores=class_scores, diff=_diff)
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    # A lone point says no more than the table above it.
    charts = [chart for chart in plots.charts_of(runs) if sum(len(curve.steps) for curve in chart.curves) > 1]
    return template.render(
        runs=[_overview(run, plots.COLOURS[index % len(plots.COLOURS)]) for index, run in enumerate(runs)],
        results=_results(runs),
        charts=[(chart.title, base64.b64encode(plots.as_svg(chart)).decode()) for chart in charts],
        error_analyses=[(run.name, analysis) for run in runs for analysis in _latest_error_analyses(run)],
        is_evaluated=any(run.error_analyses for run in runs),
        **_settings(runs),
    )


def _overview(run: RunHistory, colour: str) -> dict[str, Any]:
    facts = {}
    if run.calls:
        names = (str(call["data"].get("name")) for call in run.calls)
        start = origin_name(run.calls[-1]["origin"])
        facts["Started from"] = start if isinstance(start, str) else "random weights"
        facts["Trained on"] = ", then ".join(dict.fromkeys(names))
        facts["Ran on"] = run.calls[-1].get("device", "")
    if run.steps:
        last = run.steps[-1]["step"]
        planned = run.calls[-1].get("last_step") if run.calls else None
        seconds, examples = (sum(entry[key] or 0 for entry in run.steps) for key in ("seconds", "examples"))
        facts["Step"] = f"{last:,}" + (f" of {planned:,}" if isinstance(planned, int) and planned > last else "")
        facts["Examples seen"] = f"{examples:,}"
        facts["Time in steps"] = str(datetime.timedelta(seconds=round(seconds)))
        if losses := [entry["loss"] for entry in run.steps[-_LAST_STEPS:] if entry["loss"] is not None]:
            facts[f"Loss, last {len(losses)} steps"] = format_value(sum(losses) / len(losses))
    if run.best_step is not None:
        facts["Best in validation"] = f"step {run.best_step:,}"
    return {"name": run.name, "colour": colour, "facts": facts}


def _results(runs: Sequence[RunHistory]) -> list[dict[str, Any]]:
    """A table for each Task, of each run's evaluations and its best and last validations."""
    tables = []
    for task in dict.fromkeys(entry["task"] for run in runs for entry in run.results):
        rows = []
        for run in runs:
            validations, evaluations = (
                [entry for entry in run.results if (entry["task"], entry["kind"]) == (task, kind)]
                for kind in ("validation", "eval")
            )
            best = [entry for entry in validations[:-1] if entry["step"] == run.best_step]
            chosen = sorted([*evaluations[-_MAX_RESULTS:], *best, *validations[-1:]], key=lambda entry: entry["step"])
            rows += [(run.name, entry, entry["step"] == run.best_step) for entry in chosen]
        metrics = list(dict.fromkeys(name for _, entry, _ in rows for name in entry["metrics"]))
        tables.append({"task": task, "rows": rows, "metrics": metrics, "winners": _winners(rows)})
    return tables


def _winners(rows: Sequence[tuple[str, HistoryEntry, bool]]) -> set[tuple[int, str]]:
    """The (row, metric) of each best score, among those that several runs have on one split and sample size."""
    comparable = collections.defaultdict(list)
    for index, (run, entry, _) in enumerate(rows):
        for metric, value in entry["metrics"].items():
            if value is not None:
                score = -value if is_lower_better(metric) else value
                comparable[metric, entry.get("split"), examples_covered(entry)].append((score, index, run))
    winners: set[tuple[int, str]] = set()
    for (metric, _, _), scores in comparable.items():
        best = [(index, run) for score, index, run in scores if score == max(scores)[0]]
        if {run for _, run in best} != {run for _, _, run in scores}:  # Where all tie, none has won.
            winners.update((index, metric) for index, _ in best)
    return winners


def _diff(target: str, output: str) -> list[list[tuple[bool, str]]]:
    """Each of the two texts in parts, as (whether the other lacks it, its text)."""
    first, second = _DIFF_UNIT.findall(target), _DIFF_UNIT.findall(output)
    parts = difflib.SequenceMatcher(str.isspace, first, second, autojunk=False).get_opcodes()
    return [
        [(kind != "equal", "".join(first[start:end])) for kind, start, end, _, _ in parts if end > start],
        [(kind != "equal", "".join(second[start:end])) for kind, _, _, start, end in parts if end > start],
    ]


def _latest_error_analyses(run: RunHistory) -> list[HistoryEntry]:
    """For each Task and split, the error analysis made last, since the best checkpoint may not be the newest.

    Of one step's, it is the one with most examples.
    """
    chosen: dict[tuple[str, str], HistoryEntry] = {}
    for analysis in filter(lambda analysis: analysis["examples"], run.error_analyses):
        key = (analysis["task"], analysis["split"])
        earlier = chosen.get(key)
        if not (earlier and earlier["step"] == analysis["step"] and earlier["examples"] > analysis["examples"]):
            chosen[key] = analysis
    return list(chosen.values())


def _settings(runs: Sequence[RunHistory]) -> dict[str, Any]:
    """A column for each run, or for each of its phases if it was resumed with other settings."""
    columns: list[tuple[str, dict[str, str]]] = []
    for run in runs:
        phases = run.phases()
        for phase in phases:
            name = f"{run.name}, {phase.span.lower()}" if len(phases) > 1 else run.name
            columns.append((name, _flat_settings(phase.call)))
    names = dict.fromkeys(name for _, values in columns for name in values)
    settings = [Setting(name, [values.get(name, "") for _, values in columns]) for name in names]
    settings = [part for setting in settings for part in _split_by_argument(setting)]
    return {"columns": [name for name, _ in columns], "settings": sorted(settings, key=lambda row: not row.differs)}


def _split_by_argument(setting: Setting) -> list[Setting]:
    """Of objects of one class, such as "AdamW(eps=1e-08, ...)", the arguments that differ get rows of their own."""
    try:
        calls: list[Any] = [ast.parse(value, mode="eval").body for value in setting.values]
        (kind,) = {call.func.id for call in calls}
    except (SyntaxError, ValueError, AttributeError):
        return [setting]
    arguments = [
        {keyword.arg: ast.get_source_segment(value, keyword.value) or "" for keyword in call.keywords}
        for value, call in zip(setting.values, calls)
    ]
    names = dict.fromkeys(name for each in arguments for name in each)
    parts = {name: Setting(f"{setting.name}.{name}", [each.get(name, "") for each in arguments]) for name in names}
    common = ", ".join(f"{name}={part.values[0]}" for name, part in parts.items() if not part.differs)
    differing = [part for part in parts.values() if part.differs]
    return [*differing, Setting(setting.name, [f"{kind}({common})"] * len(calls))] if differing else [setting]


def _flat_settings(call: HistoryEntry) -> dict[str, str]:
    data = call["data"]
    values = {"task": data.get("name"), "split": data.get("split"), **call["settings"], "device": call.get("device")}
    values.pop("model_dir", None)
    if data.get("template"):
        values["template"] = data["template"]
    if values.get("learning_rate_schedule", "") is None:
        values["learning_rate_schedule"] = "the optimizer's own"
    values.update({f"{library} version": version for library, version in call["versions"].items()})
    return {name: _as_text(value) for name, value in values.items()}


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, (dict, list)) else str(value)
