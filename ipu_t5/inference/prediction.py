"""The results of prediction and scoring, and their forms as lines of a file."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple, Sequence

from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import setting
from ipu_t5.data.text_files import json_line, one_line, write_lines


class Prediction(NamedTuple):
    """An output with its score, as `predict` returns it with `return_scores`.

    Args:
        text: The output.
        score: Its summed log-probability. In beam search, that is divided by the length penalty.
    """

    text: str
    score: float


class Scores(NamedTuple):
    """Targets, each with its summed log-probability and its length in tokens."""

    scores: list[float]
    targets: list[str]
    lengths: list[int]


def as_results(predictions: Sequence[Sequence[Prediction]], as_lists: bool, with_scores: bool) -> list[Any]:
    """What `predict` returns: for each input a text or a `Prediction`, or a list of either."""
    items = [[prediction if with_scores else prediction.text for prediction in best] for best in predictions]
    return items if as_lists else [best[0] for best in items]


def as_lines(items: Sequence[Any], json_lines: bool | None) -> list[str]:
    """A line for each of `predict`'s results. With None, they are JSON if plain lines couldn't hold their texts."""
    if json_lines is None:
        json_lines = needs_json_lines(items)
    return [json_line(_as_json(item)) if json_lines else as_line(item) for item in items]


def needs_json_lines(items: Sequence[Any]) -> bool:
    """Whether plain lines couldn't hold these results. If so, it logs that they will be JSON."""
    if all(map(_fits_a_line, items)):
        return False
    flag = setting("json_lines")
    log.info(f"Some outputs have line breaks or tabs, so each line is JSON. {flag} decides that beforehand.")
    return True


def as_line(item: object) -> str:
    """One of `predict`'s results as a line, with tabs between its texts and scores."""
    if isinstance(item, (list, tuple)):
        return "\t".join(map(as_line, item))
    return f"{item:g}" if isinstance(item, float) else one_line(str(item)).replace("\t", " ")


def _fits_a_line(item: object) -> bool:
    if isinstance(item, (list, tuple)):
        return all(map(_fits_a_line, item))
    return not isinstance(item, str) or as_line(item) == item


def _as_json(item: object) -> object:
    if isinstance(item, list):
        return list(map(_as_json, item))
    return item._asdict() if isinstance(item, Prediction) else item


def score_files(prefix: Path) -> list[Path]:
    """`<prefix>.scores`, `.targets` and `.lengths`, as Mesh names them."""
    return [Path(f"{prefix}.{field}") for field in Scores._fields]


def write_scores(prefix: Path, scored: Scores) -> None:
    columns: list[Sequence[object]] = [list(map(as_line, scored.scores)), scored.targets, scored.lengths]
    for path, values in zip(score_files(prefix), columns):
        write_lines(path, values)
