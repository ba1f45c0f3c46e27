"""Finding the table in a grid of cells, as a CSV file or a sheet has: its columns, and what lies around it."""

from __future__ import annotations

import collections
import itertools
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence, Tuple, Union

from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables.headers import GridRow, filled_width, find_header
from ipu_t5.data.tables.table import (
    HEAD_ROWS,
    ColumnRequest,
    NumberedCells,
    Problem,
    Table,
    bad_rows_error,
    check_columns,
    pluralize,
)
from ipu_t5.data.tables.templates import is_column_index

GridRows = Iterable[Tuple[int, Union[Sequence[str], Problem]]]


class Grid(NamedTuple):
    """Numbered rows of text cells, of any widths."""

    name: str
    unit: str
    rows: Callable[[int | None], GridRows]  # From the start. Given a width, a sheet gives each row just so many cells.
    fields: str = ""  # Such as "comma-separated fields". A sheet has none: each of its cells says where it is.
    remedy: str = ""  # For a row with the wrong number of those.
    separator: str = ""  # A text file's.
    has_bare_quotes: Callable[[], bool] = lambda: False  # Whether a text file has quotes that are ordinary text.
    sheet: Any = None  # A workbook's, as openpyxl has it.


def grid_table(grid: Grid, request: ColumnRequest) -> Table:
    """The table in a grid, with its header as the columns' names and every row at its width."""
    given = request.options.header
    head = _head(grid, given if type(given) is int else 0)
    if not head and not _head(grid, 0):
        return Table(grid.name, grid.unit, (), lambda positions: ())
    check_columns(grid.name, max((len(cells) for _, cells in head), default=0))
    header = find_header(grid.name, grid.unit, head, request)
    if header:
        columns = [cell.strip() for cell in header[1][: filled_width(header[1])]]
        if (titles := head.index(header)) and type(given) is not int:
            above = pluralize(titles, grid.unit)
            request.note(f"{grid.name}: the header is at {grid.unit} {header[0]}. Left out {above} above it.")
    else:
        columns = list(given) if isinstance(given, list) else [""] * _usual_width(grid, head, request)
    read = _Body(grid, head, header, len(columns), request).read
    return Table(grid.name, grid.unit, columns, read, grid=grid, header_number=header[0] if header else 0)


def _head(grid: Grid, header_number: int) -> list[GridRow]:
    """The first rows that aren't blank. If those at the top are broken, no header can be looked for."""
    filled = (row for row in grid.rows(None) if "".join(row[1]).strip() and row[0] >= header_number)
    head = list(itertools.islice(filled, HEAD_ROWS))
    if head and isinstance(head[0][1], Problem):
        raise bad_rows_error(grid.name, grid.unit, [(n, cells) for n, cells in head if isinstance(cells, Problem)])
    return [row for row in head if not isinstance(row[1], Problem)]


def _usual_width(grid: Grid, head: list[GridRow], request: ColumnRequest) -> int:
    """The width of most rows, less any last columns that are empty throughout, and a sheet's notes at the side."""
    widths = [filled_width(cells) for _, cells in head]
    least = min(len(request.columns), 2)
    if not grid.fields:
        wanted = max((int(field) + 1 for field in request.fields if is_column_index(field)), default=0)
        return max(sorted(widths)[len(widths) // 2], min(wanted, max(widths)), least)
    usual = collections.Counter(len(cells) for _, cells in head).most_common(1)[0][0]
    return max(*(width for width, (_, cells) in zip(widths, head) if len(cells) == usual), least)


def _folded(cell: str) -> str:
    return cell.strip().lower()


class _Body:
    """The rows of a grid that lie below its header."""

    def __init__(self, grid: Grid, head: list[GridRow], header: GridRow | None, width: int, request: ColumnRequest):
        self._grid = grid
        self._request = request
        self._width = width
        self._top = head[0][0]
        self._start, self._header = header or (0, ())
        self._names = [*map(_folded, self._header[:width])]
        whole = [cells for number, cells in head if number > self._start and len(cells) >= width]
        self._usual_length = min(map(len, whole), default=width)  # With any separators that end every row.
        ends = [cells[width - 1] for cells in whole if len(cells) == self._usual_length]
        self._last_is_sparse = sum(not cell.strip() for cell in ends) * 2 >= max(len(ends), 1)
        self._last_cells = {cell for cell in ends if cell.strip()}

    def read(self, positions: Sequence[int]) -> Iterator[NumberedCells]:
        width = self._width
        keeps_blanks = self._request.keep_blank_rows
        repeat = [*self._header[:width]] if width > 1 and not keeps_blanks else None
        names = set(self._names) - {""} if repeat and not self._request.lenient else set()
        telling = positions[0] if positions else 0  # One cell is enough to rule out a header.
        blanks = 0
        for number, cells in itertools.dropwhile(lambda row: row[0] <= self._start, self._grid.rows(width)):
            if not "".join(cells).strip():
                blanks += keeps_blanks  # Held back, since those below the last row aren't in the table.
                continue
            if blanks:
                yield from itertools.repeat((number, None), blanks)
                blanks = 0
            has_name = len(cells) >= width and _folded(cells[telling]) in names
            if isinstance(cells, Problem):
                yield number, cells
            elif cells[:width] == repeat or (has_name and self._repeats_names(cells, positions)):
                self._request.note(f"{self._grid.name}: left out {self._grid.unit} {number}, a repeat of the header.")
            elif has_name and sorted(map(_folded, cells[:width])) == sorted(self._names):
                remedy = "Put the rows from there on in a file of their own."
                yield number, Problem("the header comes again, with its columns in another order", remedy)
            elif len(cells) != width and (problem := self._wrong_length(number, cells)):
                yield number, problem
            else:
                yield number, [cells[position] for position in positions]

    def _repeats_names(self, cells: Sequence[str], positions: Sequence[int]) -> bool:
        """Whether the cells that are used hold their columns' names, as below a header that is merged downwards."""
        same = {position for position, name in enumerate(self._names) if name and _folded(cells[position]) == name}
        return len(same) > 1 and same.issuperset(positions)

    def _wrong_length(self, number: int, cells: Sequence[str]) -> Problem | None:
        """The problem with a row that is shorter or longer than the table is wide, unless its cells are in place."""
        filled = filled_width(cells)
        expected, found, remedy = self._width, len(cells), self._grid.remedy
        if found == len(self._header):  # A spreadsheet pads every row to the last column that has a note.
            return None
        if found < expected or filled > expected:
            found = min(found, max(filled, expected))
            if number == self._top:
                remedy += f" If this is a title, remove it, or set {setting('header')} to the header's number."
        elif found <= self._usual_length:
            return None
        else:
            # A separator inside a cell pushes the later cells along. If the last was empty, it looks like a spare one.
            is_settled = self._request.options.quoting or self._request.lenient
            if self._last_is_sparse and filled == expected:
                remedy += " If the last separator is the one too many, remove it."
            elif is_settled or cells[expected - 1] in self._last_cells:
                return None
            else:
                stated = f"{setting('quoting', 'excel')} or {setting('quoting', 'none')}"
                remedy += f" If the separators at the end are spare, set {stated} to say so."
            expected = self._usual_length
        return Problem(f"expected {expected} {self._grid.fields}, found {found}: {cells!r:.80}", remedy)
