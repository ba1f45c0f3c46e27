"""Finding the table in a grid of cells: its header if it has one, its width, and what lies around it."""

from __future__ import annotations

import collections
import itertools
import re
from typing import Iterator, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.data.tables.columns import column_positions, is_common_name
from ipu_t5.data.tables.table import HEAD_ROWS, ColumnRequest, NumberedCells, Table, peek, pluralize

_NAME = re.compile(r"[^\W\d]\w{0,24}([ .-]\w{1,24}){0,2}")
_SHORT_PHRASE = re.compile(r"(?=.*[^\W\d]).{0,39}[^.!]")  # Such as "Input (English)", but not a number or a sentence.
_LONG_NAME = re.compile(r"(?![a-z]\S* )(?=.*[^\W\d]).*[^.!?]", re.DOTALL)  # Capitalized or one word, and no sentence.
_ABBREVIATION = re.compile(r"(\w+\.? )?(no|nr|num|ref|id|cat|desc|qty)\.", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_ENOUGH_LABELS = 6  # In fewer rows, a label may well come up only once.
_TITLE_ROWS = 10  # How far down a header is looked for, when no name says what to look for.


def grid_table(grid: Table, request: ColumnRequest, fields: str, remedy: str, is_ragged: bool = False) -> Table:
    """The table in a grid of cells, with its header as the columns' names and every row at its width.

    `fields` and `remedy` word the error for a row of the wrong width. A ragged grid omits a row's last blanks.
    """
    given = request.options.header
    head, rows = peek(grid.rows, HEAD_ROWS + (given if isinstance(given, int) else 0))
    head = [(number, cells) for number, cells in head if _width(cells)]
    if not head:
        head, rows = peek(row for row in rows if _width(row[1]))
    header = _header(grid, head, request) if head else None
    if header:
        start = header[0]
        columns = [cell.strip() for cell in header[1][: _width(header[1])]]
        titles = [number for number, _ in head if number < start]
        if titles and type(given) is not int:
            request.note(
                f"{grid.name}: the header is at {grid.unit} {start}, so the {len(titles)} above it with text "
                f"{'is' if len(titles) == 1 else 'are'} left out. Set header={start} to confirm that."
            )
    else:
        start = 0
        columns = list(given) if isinstance(given, list) else [""] * _usual_width(head, request, is_ragged)

    # A separator inside a cell pushes the later cells along. If the last was empty, it looks like a trailing one.
    whole = [cells for number, cells in head if number > start and len(cells) >= len(columns)]
    shortest = min(map(len, whole), default=len(columns))
    ends = [_width(cells) < len(columns) for cells in whole if len(cells) == shortest]
    last_is_sparse = not is_ragged and sum(ends) * 2 >= max(len(ends), 1)
    if header:
        sure_length = min(shortest, len(header[1]))
    elif isinstance(given, list):
        sure_length = len(given)
    else:
        sure_length = shortest

    def body() -> Iterator[NumberedCells]:
        width = len(columns)
        blanks = []
        longer = first_longer = 0
        repeat = header[1] if header and width > 1 and not request.keep_blank_rows else None
        for number, cells in itertools.dropwhile(lambda row: row[0] <= start, rows):
            if not "".join(cells).strip():
                if request.keep_blank_rows:  # Held back, since those below the last row aren't in the table.
                    blanks.append((number, ()))
            elif cells == repeat:
                request.note(f"{grid.name}, {grid.unit} {number} repeats the header, and is left out.")
            else:
                yield from blanks
                blanks.clear()
                if len(cells) > sure_length:
                    longer += 1
                    first_longer = first_longer or number
                yield number, cells if len(cells) == width else fit_to_width(number, cells, width)
        if longer and not is_ragged and not request.options.quoting:
            request.note(
                f"{grid.name}: ignored a separator too many at the end of {pluralize(longer, 'row')}, the first at "
                f"{grid.unit} {first_longer}. If it comes of one inside a cell, wrap that cell in quotes. "
                "If not, set quoting to confirm that."
            )

    def fit_to_width(number: int, cells: Sequence[str], width: int) -> Sequence[str]:
        if last_is_sparse and len(cells) > shortest and _width(cells) == width:
            raise UserError(
                f"{grid.name}, {grid.unit} {number}: expected {shortest} {fields}, found {len(cells)}: "
                f"{cells!r:.80}. {remedy} If the last separator is the one too many, remove it."
            )
        if _width(cells) <= width and (len(cells) > width or is_ragged):
            return [*cells, *[""] * width][:width]
        found = _width(cells) if len(cells) > width else len(cells)
        title = " If this is a title, remove it, or set header to the header's number." if number == head[0][0] else ""
        place = f"{grid.name}, {grid.unit} {number}"
        raise UserError(f"{place}: expected {width} {fields}, found {found}: {cells!r:.80}. {remedy}{title}")

    return grid._replace(columns=columns, rows=body())


def has_names(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a row has all these names, and so could be the header."""
    return all(column_positions(name, cells) for name in names)


def _header(grid: Table, head: list[NumberedCells], request: ColumnRequest) -> NumberedCells | None:
    given = request.options.header
    if given is False or isinstance(given, list):
        return None
    if type(given) is int:
        for row in head:
            if row[0] == given:
                return row
        raise UserError(f"{grid.name} has nothing at {grid.unit} {given}. Set header to the header's number, from 1.")
    # A title fills one cell, however wide the table is.
    is_wide = sum(_width(cells) > 1 for _, cells in head) * 2 >= len(head)
    first = next(row for row in head if _width(row[1]) > 1 or not is_wide)
    if request.names:
        # If no row has them all, the nearest lets the error list the names that there are.
        return max([first, *head], key=lambda row: sum(bool(column_positions(name, row[1])) for name in request.names))
    return first if given else _guessed_header(grid, head, first, request)


def _guessed_header(
    grid: Table, head: list[NumberedCells], first: NumberedCells, request: ColumnRequest
) -> NumberedCells | None:
    number, cells = first
    names = [cell.strip() for cell in cells if cell.strip()]
    # A label comes up again in its column, and a name doesn't.
    recurs = any(a == b and a.strip() for _, other in head if other != cells for a, b in zip(cells, other))
    place = f"{grid.name}, {grid.unit} {number}: took {names!r:.100}"
    usual = len({name for name in names if is_common_name(name)})
    is_plain = not recurs and all(map(_NAME.fullmatch, names))
    if usual * 2 >= len(names) and (is_plain or usual == len(names) > 1 or (usual > 1 and not recurs)):
        request.note(f"{place} for a header. Set header=True to confirm that, or header=False if it is an example.")
        return first
    for lower, other in head[1:_TITLE_ROWS]:
        if _width(other) > 1 and all(map(is_common_name, other[: _width(other)])):
            raise UserError(
                f"{grid.name}, {grid.unit} {lower} looks like a header, but has rows above it. "
                f"Set header={lower} to leave those out, or header=False if all are examples."
            )
    below = [other for lower, other in head if lower > number and other != cells]
    columns = itertools.zip_longest(cells, *below, fillvalue="")
    if (not recurs and _could_be_names(names)) or any(map(_stands_out, columns)):
        request.note(f"{place} for an example. Set header=False to confirm that, or header=True if it is a header.")
    return None


def _could_be_names(names: list[str]) -> bool:
    """Whether cells could be a header. Long ones count only beside a plain name: two headlines may be an example."""
    others = [name for name in names if not (_SHORT_PHRASE.fullmatch(name) or _ABBREVIATION.fullmatch(name))]
    return not others or (all(map(_LONG_NAME.fullmatch, others)) and any(map(_NAME.fullmatch, names)))


def _stands_out(column: Sequence[str]) -> bool:
    """Whether its first cell is a usual name, or a word above numbers, or none of the labels below it."""
    top, *cells = map(str.strip, column)
    counts = collections.Counter(filter(None, cells))
    if top in counts or not any(map(str.isalpha, top)):
        return False
    are_labels = sum(counts.values()) >= _ENOUGH_LABELS and min(counts.values()) > 1
    return is_common_name(top) or are_labels or (bool(counts) and all(map(_NUMBER.fullmatch, counts)))


def _usual_width(head: list[NumberedCells], request: ColumnRequest, is_ragged: bool) -> int:
    """The width of most rows, less any last columns that are empty throughout."""
    usual = collections.Counter(len(cells) for _, cells in head).most_common(1)
    widths = [_width(cells) for _, cells in head if is_ragged or len(cells) == usual[0][0]]
    return max([*widths, min(len(request.columns), 2)])


def _width(cells: Sequence[str]) -> int:
    """The number of cells up to the last that isn't blank."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)
