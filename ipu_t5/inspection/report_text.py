"""`check`'s reports as text. Users' text is always quoted, so that it can't pass for the report's own."""

from __future__ import annotations

from typing import Iterator, List

from ipu_t5.inspection.needed_pieces import describe
from ipu_t5.inspection.report import Finding, SideReport, SplitReport
from ipu_t5.settings import MAX_LENGTH

_WIDTH = 100
_SHOWN = 10


class DataReport(List[SplitReport]):
    """A list of `SplitReport`, which reads well when printed or shown in a notebook."""

    def __repr__(self) -> str:
        return "\n\n".join("\n".join(_split_lines(report)) for report in self)


def _split_lines(report: SplitReport) -> Iterator[str]:
    size = "an unknown number of" if report.rows is None else f"{report.rows:,}"
    sample = "" if report.rows == report.rows_read else f", of which {report.rows_read:,} were read"
    yield f"{report.task}, {report.split}: {size} rows{sample}"
    if not report.rows_read:
        yield "  ! The split is empty."
        return
    if report.added_pieces and report.split == "train":
        yield f"  training will add to the vocabulary: {describe(report.added_pieces)}"
    yield from _side_lines("inputs", report.inputs)
    yield from _side_lines("targets", report.targets)
    yield from _finding("repeat an earlier row", report.duplicates)
    yield from _finding("give an earlier input another target", report.conflicts)
    yield from _finding("have an input that is also in the rows read of train", report.also_in_train)
    if report.labels:
        shares = [f"{_quoted(label)} {count / report.rows_read:.1%}" for label, count in report.labels.items()]
        rest = f", ... {shares[-1]} ({len(shares)} in all)" if len(shares) > _SHOWN else ""
        yield f"  labels: {', '.join(shares[:_SHOWN])}{rest}"
    yield f"  fixed rows would be {report.packing[0]:.0%} full, or {report.packing[1]:.0%} with pack=True"
    yield "  as the model sees it:"
    yield from (f"    {_quoted(source)} -> {_quoted(target)}" for source, target in report.examples)


def _side_lines(side: str, report: SideReport) -> Iterator[str]:
    median, most, nearly_all, longest = report.percentiles.values()
    yield f"  {side}, in tokens with EOS: median {median}, 90% {most}, 99% {nearly_all}, longest {longest}"
    if report.cut and report.limit == MAX_LENGTH:
        yield f"  ! {report.cut:,} {side} have over {MAX_LENGTH:,} tokens. That takes a sequence_length."
    elif report.cut:
        yield f"  ! {report.cut:,} {side} would be cut at {report.limit}. A length of {longest} would hold them all."
    if report.empty:
        yield f"  ! {report.empty:,} {side} are empty."
    for character, (rows, text) in list(report.lost_characters.items())[:_SHOWN]:
        start = max(0, text.index(character) - 20)
        yield f"  ! {rows:,} {side} lose {character!r}, as in {text[start : start + 41]!r}"
    if len(report.lost_characters) > _SHOWN:
        yield f"  ! The {side} lose {len(report.lost_characters) - _SHOWN} more characters."
    if spaces := report.lost_spaces:  # No fault: indentation that is lost is among the characters.
        yield f"  {spaces.rows:,} {side} lose repeated or outer spaces, such as {_quoted(spaces.example)}"


def _finding(what: str, finding: Finding | None) -> Iterator[str]:
    if finding:
        yield f"  ! {finding.rows:,} rows {what}, such as {_quoted(finding.example)}"


def _quoted(text: str) -> str:
    return repr(text if len(text) <= _WIDTH else f"{text[: _WIDTH - 30]} [...] {text[-23:]}")
