"""Reading CSV and TSV files, and lines of plain text. It detects the separator and the quoting."""

from __future__ import annotations

import collections
import contextlib
import csv
import itertools
import re
from typing import Any, Iterable, Iterator, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.input_files import MAX_LINE_CHARACTERS, InputFile
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.data.tables.grids import Grid, GridRows, grid_table
from ipu_t5.data.tables.headers import has_names
from ipu_t5.data.tables.table import HEAD_ROWS, ColumnRequest, ErrorCell, NumberedCells, Problem, Table, pluralize
from ipu_t5.data.tables.templates import Template

_SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?\s*')  # Excel's own way to be told.
_EXCEL_ERRORS = {
    "#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!",
    # Excel writes a CSV file in its own language.
    "#NV", "#WERT!", "#BEZUG!", "#ZAHL!",  # German
    "#NOM?", "#VALEUR!", "#NOMBRE!",  # French
    "#N/D", "#¿NOMBRE?", "#¡VALOR!", "#¡REF!", "#¡DIV/0!", "#¡NUM!",  # Spanish
    "#NOME?", "#VALOR!", "#NÚM!", "#VALORE!", "#RIF!",  # Portuguese and Italian
    "#N/B", "#NAAM?", "#WAARDE!", "#VERW!", "#DEEL/0!", "#GETAL!",  # Dutch
}  # fmt: skip


def delimited_table(file: InputFile, request: ColumnRequest, default_separator: str) -> Table:
    """Opens a CSV or TSV file. `default_separator` is the one that the file's name suggests."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    head = list(itertools.islice(file.lines(strict=False), HEAD_ROWS))
    declared = _SEPARATOR_LINE.fullmatch(head[0]) if head else None
    separator = request.options.separator or (
        declared[1] if declared else _detect_separator(file, head, request, default_separator)
    )
    quoting = request.options.quoting or _detect_quoting(file, head, separator, request)

    def rows(width: int | None) -> GridRows:
        lines: Iterable[str] = file.lines(strict=False)
        if declared:
            lines = itertools.chain(["\n"], itertools.islice(lines, 1, None))
        found: GridRows
        if quoting == "none":
            found = enumerate((line.rstrip("\n").split(separator) for line in lines), start=1)
        else:
            found = _quoted_rows(lines, head, separator, quoting, request)
        for number, cells in found:
            has_errors = not _EXCEL_ERRORS.isdisjoint(cells)
            yield (
                number,
                [ErrorCell(cell) if cell in _EXCEL_ERRORS else cell for cell in cells] if has_errors else cells,
            )

    if not any(separator in line for line in head):
        remedy = f"Set {setting('separator')} or {setting('pattern')}" + advice(
            python=", or give line-aligned files as {'inputs': file, 'targets': file}.", command_line="."
        )
    elif quoting == "none":
        excel = setting("quoting", "excel")
        remedy = f"Keep separators and line breaks out of cells, or wrap such cells in quotes and set {excel}."
    else:
        remedy = "Wrap a cell in quotes if it holds a separator or a line break."
    if len(request.columns) == 1:
        remedy += f" If each line is one text, set {setting('format', 'lines')}."
    fields = f"{_SEPARATORS.get(separator, repr(separator))}-separated fields"

    def has_bare_quotes() -> bool:
        return quoting == "none" and any(b'"' in chunk for chunk in file.chunks())

    return grid_table(Grid(file.name, "line", rows, fields, remedy, separator, has_bare_quotes), request)


def lines_table(file: InputFile, request: ColumnRequest) -> Table:
    """Opens a file with a text on each line: as one column, or as those of the option `pattern`."""
    pattern = request.options.pattern or "{text}"
    template = Template(pattern, "pattern")
    if template.fields == [pattern] or not all(template.literals[1:-1]):
        raise UserError(
            f"pattern needs names in braces with text between, as in '{{label}}: {{text}}', not {pattern!r}."
        )

    def read(positions: Sequence[int]) -> Iterator[NumberedCells]:
        for number, line in enumerate(stripped_lines(file, request), start=1):
            if not line:
                yield number, None
            elif cells := template.match(line):
                yield number, [cells[position] for position in positions]
            else:
                yield number, Problem(f"{line!r:.80} doesn't fit {pattern!r}", "Mend it, or pattern.")

    return Table(file.name, "line", [str(field) for field in template.fields], read)


def stripped_lines(file: InputFile, request: ColumnRequest) -> Iterator[str]:
    """Each line, stripped. Among LFs a lone CR ends no line, since that would shift every later text."""
    has_lf = any(line.endswith("\n") for line in file.lines("", strict=False))
    count, first = 0, 0
    for number, text in enumerate(map(str.strip, file.lines("\n" if has_lf else None)), start=1):
        if "\r" in text:
            count += 1
            first = first or number
        yield text
    if count:
        request.note(f"{file.name} has a carriage return (CR) inside {pluralize(count, 'line')}, from line {first}.")


def _detect_separator(file: InputFile, head: list[str], request: ColumnRequest, default_separator: str) -> str:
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
        raise UserError(f"{file.name} splits as evenly at ',' as at ';'. Say which, as in {setting('separator', ';')}.")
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
    lines: Iterable[str], head: list[str], separator: str, quoting: str, request: ColumnRequest
) -> GridRows:
    is_padded = _is_padded(head, separator)
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": is_padded, "strict": True}
    if quoting == "backslash":  # `csv` would drop the backslash of a "\n" or a Windows path too.
        dialect["escapechar"] = "\\"
        escape = re.compile(rf'(\\["\\\n{re.escape(separator)}])|\\')
        lines = (escape.sub(lambda match: match[1] or "\\\\", line) for line in lines)
    stray_quotes = None if request.options.quoting or request.lenient else _StrayQuotes(head, separator, is_padded)
    seen: list[str] = []
    reader = csv.reader(_record_lines(lines, seen), **dialect)
    number = 1
    while True:
        try:
            for cells in reader:
                if len(seen) > 1 and stray_quotes and stray_quotes.have_joined(seen, cells):
                    cause = f"quotes make one row of lines {number} to {reader.line_num}, which could be several"
                    excel, none = setting("quoting", "excel"), setting("quoting", "none")
                    yield number, Problem(cause, f"Set {excel} if that is right, or {none} if the quotes are text.")
                else:
                    yield number, cells
                number += len(seen)
                seen.clear()
            return
        except csv.Error as error:
            yield number, _quoting_problem(error, seen)
            number += len(seen)
            seen.clear()


def _quoting_problem(error: csv.Error, lines: list[str]) -> Problem:
    cause = "a quote opens a cell, but none closes it at the cell's end"
    if "field limit" in str(error):
        cause = f"a quoted cell runs on beyond the limit of {MAX_LINE_CHARACTERS:,} characters"
    if any('\\"' in line for line in lines):
        return Problem(cause, f"If a backslash escapes the quotes inside cells, set {setting('quoting', 'backslash')}.")
    return Problem(cause, f"Mend it, or if quotes are text, set {setting('quoting', 'none')}.")


class _StrayQuotes:
    """Tells rows that two stray quotes have joined from a cell that has line breaks."""

    def __init__(self, head: list[str], separator: str, is_padded: bool):
        rows = [cells for cells in _sample(head, separator) if not any("\n" in cell for cell in cells)]
        self._separator = separator
        self._is_written = any(separator in cell for cells in rows for cell in cells)  # By a program that quotes.
        self._firsts, self._lasts = ({cells[end].strip() for cells in rows} - {""} for end in (0, -1))
        # In prose, a space follows a comma or a semicolon, unless it is inside a number.
        self._between_cells = re.compile(re.escape(separator))
        if separator in ",;" and not is_padded:
            self._between_cells = re.compile(rf"{separator}(?!\s)(?!(?<=\d,)\d{{3}}\b)")

    def have_joined(self, lines: list[str], cells: list[str]) -> bool:
        """Whether the lines of one row look like rows themselves."""
        parts = [line.strip().split(self._separator) for line in lines if line.strip()]
        if len(cells) < 2 or min(len(parts[0]), len(parts[-1])) < len(cells):
            return False
        if parts[0][-1].strip() in self._lasts or parts[-1][0].strip() in self._firsts:  # A label was swallowed.
            return True
        rows = (len(self._between_cells.findall(line)) >= len(cells) - 1 for line in lines if line.strip())
        return not self._is_written and not any('""' in line for line in lines) and all(rows)


def _detect_quoting(file: InputFile, head: list[str], separator: str, request: ColumnRequest) -> str:
    if not request.lenient and _has_escaped_quotes(head, separator):
        return "backslash"
    if separator != "\t":
        return "excel"
    return _tsv_quoting(file, request) if any(b'"' in chunk for chunk in file.chunks()) else "none"


def _has_escaped_quotes(head: list[str], separator: str) -> bool:
    """Whether it has a backslash and a quote where Excel would have doubled the quote, and no quote is astray."""
    text = "".join(head)
    if not re.search(rf'\\"[^"\n{re.escape(separator)}]', text):
        return False
    inside_cells = re.compile(rf'[^\n{re.escape(separator)}] ?(?<!{re.escape(separator)} )"[^\n{re.escape(separator)}]')
    return not inside_cells.search(re.sub(r"\\.", "_", text)) and (separator != "\t" or text.startswith('"'))


def _tsv_quoting(file: InputFile, request: ColumnRequest) -> str:
    """The quoting: "excel" only if a program that wraps cells in quotes could have written the whole file."""
    first = number = 0  # The first line where the choice matters, and the last line read.
    held: set[str] = set()  # Which of the characters that call for quotes have been seen inside them.
    tabs_in_a_line: set[int] = set()
    stray = has_bare_comma = False
    every_row = all_have_commas = True
    try:
        for number, lines, cells in _records(file.lines(strict=False)):
            wrapped, bare = _wrapped_and_bare("".join(lines), cells)
            every_row = every_row and bool(wrapped) and bool(first or not bare)
            first = first or (number if wrapped else 0)
            if stray := '"' in "".join(bare):
                break
            has_bare_comma = has_bare_comma or "," in "".join(bare)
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
        if first and all_have_commas and (request.lenient or not has_bare_comma):
            return "excel"  # Excel wraps each cell that has a comma, even between tabs.
    if first and ((stray and '"' in held) or (every_row and not stray and not held)):
        request.doubt(
            f"{file.name}, line {first}: the quotes may wrap a cell, or be part of its text. "
            f"Set {setting('quoting', 'excel')} if they wrap it, or {setting('quoting', 'none')} if they are text."
        )
    return "none"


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
