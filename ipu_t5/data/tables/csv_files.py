"""Reading CSV and TSV files, and lines of plain text. It detects the separator and the quoting."""

from __future__ import annotations

import collections
import contextlib
import csv
import itertools
import re
from typing import Any, Iterable, Iterator

from ipu_t5.core.errors import UserError
from ipu_t5.data.tables.encodings import File
from ipu_t5.data.tables.headers import grid_table, has_names
from ipu_t5.data.tables.table import HEAD_ROWS, MAX_CELL_CHARACTERS, ColumnRequest, NumberedCells, Table, pluralize
from ipu_t5.data.tables.templates import Template

_SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?\s*')  # Excel's own way to be told.


def delimited_table(file: File, request: ColumnRequest, default_separator: str) -> Table:
    """Opens a CSV or TSV file. `default_separator` is the one that the file's name suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    head = list(itertools.islice(file.lines(), HEAD_ROWS))
    declared = _SEPARATOR_LINE.fullmatch(head[0]) if head else None
    separator = request.options.separator or (
        declared[1] if declared else _detect_separator(file, head, request, default_separator)
    )
    quoting = request.options.quoting or (_detect_quoting(file, request) if separator == "\t" else "excel")
    lines: Iterable[str] = file.lines()
    if declared:
        lines = itertools.chain(["\n"], itertools.islice(lines, 1, None))
    rows: Iterator[NumberedCells]
    if quoting == "none":
        rows = enumerate((line.rstrip("\n").split(separator) for line in lines), start=1)
        remedy = "Keep separators and line breaks out of cells, or wrap such cells in quotes and set quoting='excel'."
    else:
        rows = _quoted_rows(file.name, lines, separator, _is_padded(head, separator), request)
        remedy = "Wrap a cell in quotes if it holds a separator or a line break."
    if not any(separator in line for line in head):
        remedy = "Set separator or pattern, or give line-aligned files as {'inputs': file, 'targets': file}."
    if len(request.columns) == 1:
        remedy += " If each line is one text, set format='lines'."
    fields = f"{_SEPARATORS.get(separator, repr(separator))}-separated fields"
    return grid_table(Table(file.name, "line", (), rows), request, fields, remedy)


def lines_table(file: File, request: ColumnRequest) -> Table:
    """Opens a file with a text on each line: as one column, or as those of the option `pattern`."""
    pattern = request.options.pattern or "{text}"
    template = Template(pattern, "pattern")
    if template.fields == [pattern] or not all(template.literals[1:-1]):
        raise UserError(
            f"pattern needs names in braces with text between, as in '{{label}}: {{text}}', not {pattern!r}."
        )

    def rows() -> Iterator[NumberedCells]:
        for number, line in enumerate(file.texts(), start=1):
            cells = template.match(line) if line else []
            if cells is None:
                raise UserError(
                    f"{file.name}, line {number}: {line!r:.80} doesn't fit {pattern!r}. Mend it, or pattern."
                )
            yield number, cells

    return Table(file.name, "line", [str(field) for field in template.fields], rows())


def _detect_separator(file: File, head: list[str], request: ColumnRequest, default_separator: str) -> str:
    samples = {separator: _sample(head, separator) for separator in (default_separator, *_SEPARATORS)}
    if request.names and request.options.header is not False:
        for separator, rows in samples.items():
            if any(has_names(cells, request.names) for cells in rows):
                return separator
    evenness = {separator: _evenness(rows) for separator, rows in samples.items()}
    best = max(evenness, key=evenness.__getitem__)
    # Commas are common in prose, so a file that should have tabs isn't split at them on a hunch.
    if (default_separator == "\t" and not request.names) or evenness[best] <= 0.5:
        return default_separator
    if best == "," and evenness[";"] == evenness[best]:
        raise UserError(f"{file.name} splits as evenly at ',' as at ';'. Say which, as in separator=';'.")
    return "\t" if evenness["\t"] == evenness[best] else best


def _sample(head: list[str], separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    is_bare = separator == "\t" and not (head and head[0].startswith('"'))  # One stray quote would swallow the rest.
    quoting: Any = csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL
    with contextlib.suppress(csv.Error):  # Reading it in earnest says what is wrong.
        rows.extend(csv.reader(head, delimiter=separator, quoting=quoting, skipinitialspace=separator != " "))
    return [cells for cells in rows if "".join(cells).strip()]


def _evenness(rows: list[list[str]]) -> float:
    """The share of rows that have the commonest number of cells, one cell not counting."""
    widths = collections.Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths.values()) / len(rows) if widths else 0


def _is_padded(head: list[str], separator: str) -> bool:
    """Whether it was typed as `a, b, c`, so that the spaces are no part of the cells."""
    first = next((line.rstrip() for line in head if separator in line), "").rstrip(separator)
    unquoted = re.sub('"[^"]*"', "", first)
    return not separator.isspace() and 0 < unquoted.count(separator) == unquoted.count(f"{separator} ")


def _quoted_rows(
    name: str, lines: Iterable[str], separator: str, is_padded: bool, request: ColumnRequest
) -> Iterator[NumberedCells]:
    seen: list[str] = []
    reader = csv.reader(_record_lines(lines, seen), delimiter=separator, skipinitialspace=is_padded, strict=True)
    number = 1
    is_in_doubt = request.options.quoting is None
    merges = 0
    first_merge = ""
    try:
        for cells in reader:
            if is_in_doubt and len(seen) > 1 and _looks_merged(seen, cells, separator):
                merges += 1
                first_merge = first_merge or f"lines {number} to {reader.line_num}"
            yield number, cells
            number += len(seen)
            seen.clear()
    except csv.Error as error:
        problem = "a quote opens a cell, but none closes it at the cell's end"
        if "field limit" in str(error):
            problem = f"a cell is over the limit of {MAX_CELL_CHARACTERS:,} characters, or its quote is never closed"
        raise UserError(
            f"{name}, line {number}: {problem}. Mend it, or if quotes are text, set quoting='none'."
        ) from None
    if merges:
        request.note(
            f"{name}, {first_merge}: quotes join these into one row, though they could be several. "
            f"The file has {pluralize(merges, 'such row')}. "
            "Set quoting='excel' if that is right, or quoting='none' if the quotes are text."
        )


def _detect_quoting(file: File, request: ColumnRequest) -> str:
    """The quoting: "excel" only if a program that wraps cells in quotes could have written the whole file."""
    if not file.has_quotes():
        return "none"
    first = 0  # The first line where the choice matters.
    held: set[str] = set()  # Which of the characters that call for quotes have been seen inside them.
    tabs_in_a_line: set[int] = set()
    stray = False
    every_row = True
    all_have_commas = True
    try:
        for number, lines, cells in _records(file.lines()):
            wrapped, bare = _wrapped_and_bare("".join(lines), cells)
            every_row = every_row and bool(wrapped) and bool(first or not bare)
            first = first or (number if wrapped else 0)
            if stray := '"' in "".join(bare):
                break
            tabs_in_a_line.update(line.count("\t") for line in lines if line.strip())
            for cell in wrapped:
                held.update(mark for mark in '"\n\t' if mark in cell)
                all_have_commas = all_have_commas and "," in cell
    except csv.Error:
        stray = True
    # Where each line is a whole row as it stands, quotes that span a tab have paired up by chance.
    if not stray and not ("\t" in held and len(tabs_in_a_line) == 1):
        if held or (every_row and first and first < number):
            return "excel"
        if first and all_have_commas:  # Excel wraps a cell that has a comma, even between tabs.
            request.note(f"{file.name}, line {first}: took the quotes off a cell. To keep them, set quoting='none'.")
            return "excel"
    if first:
        request.note(f"{file.name}, line {first}: kept the quotes as text. If they wrap cells, set quoting='excel'.")
    return "none"


def _looks_merged(lines: list[str], cells: list[str], separator: str) -> bool:
    """Whether several lines of a row have the separators to be rows, as when two stray quotes happen to pair up."""
    return sum(line.count(separator) >= len(cells) - 1 for line in lines if line.strip()) > 1


def _record_lines(lines: Iterable[str], seen: list[str]) -> Iterator[str]:
    """Yields the lines and appends each to `seen`, since `csv` doesn't show the text that a row came from."""
    for line in lines:
        seen.append(line)
        yield line


def _records(lines: Iterable[str]) -> Iterator[tuple[int, list[str], list[str]]]:
    seen: list[str] = []
    reader = csv.reader(_record_lines(lines, seen), delimiter="\t", strict=True)
    for cells in reader:
        if any(cells):
            yield reader.line_num - len(seen) + 1, seen, cells
        seen.clear()


def _wrapped_and_bare(text: str, cells: list[str]) -> tuple[list[str], list[str]]:
    if '"' not in text:
        return [], cells
    wrapped, bare = [], []
    start = 0
    for cell in cells:
        if text.startswith('"', start):
            wrapped.append(cell)
            start += cell.count('"') + 2
        elif cell:
            bare.append(cell)
        start += len(cell) + 1
    return wrapped, bare
