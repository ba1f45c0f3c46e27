"""Error analysis for a Task: a confusion matrix if the targets are labels, and the worst predictions."""

from __future__ import annotations

import collections
import math
from typing import Any, Mapping, NamedTuple, Sequence

_MAX_LABELS = 200
_MAX_LABEL_LENGTH = 80
_MAX_WORST_CASES = 20
_MAX_TEXT_LENGTH = 1500


class EvalCase(NamedTuple):
    """One evaluated example. The two values are its target and output after the Task's postprocessor."""

    input: object
    target: object
    output: str
    score: float
    target_value: Any
    output_value: Any


def analyze_errors(cases: Sequence[EvalCase], known_labels: Sequence[str] = ()) -> dict[str, Any]:
    """Counts the wrong outputs, and picks the worst, as JSON values for a run's history.

    `ranked_by` names the `measure` by which the `worst` were chosen. `known_labels` are the model's own, which
    a small split may not show to be labels, or may lack some of.
    """
    wrong = [(index, case) for index, case in enumerate(cases) if not _is_right(case)]
    analysis: dict[str, Any] = {"examples": len(cases), "wrong": len(wrong)}
    if labels := _labels(cases, known_labels):
        analysis.update(labels=labels, confusion=_confusion(cases, labels), ranked_by="score")
        measured = [(case.score, index, case) for index, case in wrong]
    elif cases and all(_as_number(case.target_value) is not None for case in cases):
        analysis.update(ranked_by="error")
        measured = [(_error(case), index, case) for index, case in wrong]
    else:
        analysis.update(ranked_by="overlap")
        measured = [(_best_overlap(case), index, case) for index, case in wrong]
    sign = 1 if analysis["ranked_by"] == "overlap" else -1
    measured.sort(key=lambda item: (sign * item[0], item[1]))
    return {**analysis, "worst": [_case_as_json(*item) for item in measured[:_MAX_WORST_CASES]]}


def _case_as_json(measure: float, index: int, case: EvalCase) -> dict[str, Any]:
    texts = {"input": case.input, "target": case.target, "output": case.output}
    shortened = {name: _shortened(str(text)) for name, text in texts.items()}
    return {"index": index, **shortened, "measure": float(measure) if math.isfinite(measure) else None}


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[: _MAX_TEXT_LENGTH - 300]} [...] {text[-293:]}"


def _unwrapped(value: Any) -> Any:
    """The value itself. Metrics over groups of examples wrap each in a dict."""
    return value["value"] if isinstance(value, Mapping) and "value" in value else value


def _references(case: EvalCase) -> Sequence[Any]:
    target = _unwrapped(case.target_value)
    has_several = isinstance(target, (list, tuple)) and not isinstance(_unwrapped(case.output_value), (list, tuple))
    return target if has_several else [target]


def _is_right(case: EvalCase) -> bool:
    # As text, since a postprocessor may return anything, and an array's `==` is no truth value.
    return str(_unwrapped(case.output_value)) in map(str, _references(case))


def _labels(cases: Sequence[EvalCase], known: Sequence[str]) -> list[str]:
    """The distinct targets and known outputs, in order, if they are known, or few and short enough to be labels."""
    targets = {str(case.target).strip() for case in cases}
    are_plain = not any(isinstance(_unwrapped(case.target_value), (float, list, tuple)) for case in cases)
    are_few = 1 < len(targets) <= min(_MAX_LABELS, 2 * len(cases) // 3) or targets <= set(known)
    if not (are_plain and are_few and all(len(target) <= _MAX_LABEL_LENGTH for target in targets)):
        return []
    outputs = {case.output.strip() for case in cases} & set(known)
    return sorted(targets | outputs, key=lambda target: (_as_number(target) or 0, target))


def _confusion(cases: Sequence[EvalCase], labels: Sequence[str]) -> list[list[int]]:
    """A row for each target, and a column for each prediction. The last column is for any other output."""
    position = {label: index for index, label in enumerate(labels)}
    by_value = {str(_unwrapped(case.target_value)): position[str(case.target).strip()] for case in cases}
    counts = [[0] * (len(labels) + 1) for _ in labels]
    for case in cases:
        row = position[str(case.target).strip()]
        guess = by_value.get(str(_unwrapped(case.output_value)), position.get(case.output.strip(), -1))
        counts[row][row if _is_right(case) else guess] += 1
    return counts


def _as_number(value: Any) -> float | None:
    try:
        number = float(_unwrapped(value))
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def _error(case: EvalCase) -> float:
    target, output = _as_number(case.target_value), _as_number(case.output_value)
    return math.inf if target is None or output is None else abs(target - output)


def _best_overlap(case: EvalCase) -> float:
    references = [text for text in _references(case) if isinstance(text, str)]
    return max(_overlap(text, case.output) for text in [str(case.target), *references])


def _overlap(first: str, second: str) -> float:
    """The F1 of their character trigrams, which needs no spaces between words."""
    padded = (f" {text.casefold()} " for text in (first, second))
    first_trigrams, second_trigrams = (collections.Counter(zip(text, text[1:], text[2:])) for text in padded)
    return (
        2
        * sum((first_trigrams & second_trigrams).values())
        / max(sum(first_trigrams.values()) + sum(second_trigrams.values()), 1)
    )
