"""The classification report: each class's precision, recall and F1, from a confusion matrix, and both as text."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from ipu_t5.core.escaping import printable
from ipu_t5.data.text_files import one_line

_MAX_MATRIX_LABELS = 12  # A wider matrix wouldn't fit in a terminal.
_MAX_CONFUSIONS = 10


class ClassScores(NamedTuple):
    """One class's scores, as percentages. Precision is None if it was never an output, and recall if no target."""

    label: str
    precision: float | None
    recall: float | None
    f1: float
    examples: int


def class_scores(analysis: Mapping[str, Any]) -> list[ClassScores]:
    """The scores of each class in a result of `analyze_errors` that has a confusion matrix."""
    confusion = analysis["confusion"]  # [targets, outputs + 1]
    scores = []
    for index, (label, row) in enumerate(zip(analysis["labels"], confusion)):
        right, examples, predicted = row[index], sum(row), sum(counts[index] for counts in confusion)
        precision = 100 * right / predicted if predicted else None
        recall = 100 * right / examples if examples else None
        scores.append(ClassScores(label, precision, recall, 200 * right / max(examples + predicted, 1), examples))
    return scores


def classification_report(analysis: Mapping[str, Any]) -> str:
    """The scores beside the confusion matrix, or with many classes, above the commonest confusions."""
    labels = [printable(one_line(label)) for label in analysis["labels"]]
    confusion = analysis["confusion"]
    head = ["class", "precision", "recall", "F1", "examples"]
    rows = [
        [label, *("-" if value is None else f"{value:.1f}" for value in scores[1:4]), str(scores.examples)]
        for label, scores in zip(labels, class_scores(analysis))
    ]
    if len(labels) > _MAX_MATRIX_LABELS:
        return f"{_aligned([head, *rows])}\n{_commonest_confusions(labels, confusion)}"
    width = len(labels) + any(counts[-1] for counts in confusion)
    outputs = [*labels, "(other)"][:width]
    matrix = [
        ["target \\ output", *outputs],
        *([label, *map(str, row[:width])] for label, row in zip(labels, confusion)),
    ]
    return f"{_aligned([head, *rows])}\n\n{_aligned(matrix)}"


def _commonest_confusions(labels: Sequence[str], confusion: Sequence[Sequence[int]]) -> str:
    outputs = [*map(repr, labels), "no label"]
    mistakes = [
        (count, f"{labels[row]!r} as {outputs[column]}")
        for row, counts in enumerate(confusion)
        for column, count in enumerate(counts)
        if count and row != column
    ]
    commonest = sorted(mistakes, key=lambda mistake: -mistake[0])[:_MAX_CONFUSIONS]
    listed = ", ".join(f"{pair} ({count})" for count, pair in commonest) or "none"
    return f"The commonest confusions: {listed}. The run's report has the whole matrix."


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
