"""Reading Excel workbooks (xlsx)."""

from __future__ import annotations

import collections
import contextlib
import datetime
import decimal
import io
import itertools
import re
import warnings
import zipfile
import zlib
from typing import Any, Iterator
from xml.parsers import expat

import openpyxl
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape

from ipu_t5.core.errors import UserError, did_you_mean, first_line
from ipu_t5.core.input_files import InputFile
from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables.grids import Grid, GridRows, grid_table
from ipu_t5.data.tables.headers import has_names
from ipu_t5.data.tables.table import HEAD_ROWS, ColumnRequest, ErrorCell, Problem, Table

MAX_SHEET_ROWS = 1_048_576  # Excel's own.

_PLAIN_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")
# openpyxl has no error of its own. SyntaxError is the XML parsers'.
_DAMAGED_FILE_ERRORS = (
    zipfile.BadZipFile, zlib.error, expat.ExpatError, OSError, LookupError, SyntaxError, TypeError, ValueError,
)  # fmt: skip


def workbook_table(file: InputFile, request: ColumnRequest) -> Table:
    """Opens one sheet of a workbook."""
    content = b"".join(file.chunks())
    with _damage_refused(file.name):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            file.check_expanded_size(sum(member.file_size for member in archive.infolist()))
        workbook = _load(content)
        sheet = workbook[_sheet_title(workbook, file.name, request)]
        layout = _Layout(sheet)

    def rows(width: int | None) -> GridRows:
        merged: dict[int, tuple[int, str]] = {}  # By position: the last row that a merged cell covers, and its text.
        with _damage_refused(file.name):
            for number, row in enumerate(_cells(sheet, file.name, width), start=1):
                cells = [_text(cell, layout) for cell in row]
                for position, last in () if request.lenient else layout.merges.get(number, ()):
                    if position < len(cells):
                        merged[position] = last, cells[position]
                for position, (last, text) in merged.items():
                    if number <= last:
                        cells += [""] * (position + 1 - len(cells))
                        cells[position] = text
                yield number, cells

    return grid_table(Grid(file.name, "row", rows, sheet=sheet), request)


@contextlib.contextmanager
def _damage_refused(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except _DAMAGED_FILE_ERRORS as error:
        raise UserError(f"Can't read {name} as xlsx: {first_line(error)}. Save it as xlsx or CSV.") from None


def _load(content: bytes) -> openpyxl.Workbook:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About styles and drawings.
        return openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)


class _Layout:
    """What openpyxl doesn't tell of a sheet that it streams.

    Attributes:
        merges: By their top row, the position and last row of the cells that are merged downwards.
        unsaved: The coordinates of the formulas that were never worked out, and so look blank.
    """

    def __init__(self, sheet: Any):
        self.merges: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        self.unsaved: set[str] = set()
        self._cell: dict[str, str] = {}
        self._tag = ""
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._start
        parser.CharacterDataHandler = self._characters
        with sheet._get_source() as source:
            parser.ParseFile(source)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._tag = tag.rpartition(":")[2]
        if self._tag == "c":
            self._cell = attributes
        elif self._tag == "f" and self._cell.get("t") != "str":  # A formula's text may be empty.
            self.unsaved.add(self._cell.get("r", ""))
        elif self._tag == "mergeCell":
            column, first, _, last = range_boundaries(attributes["ref"])
            if last > first:
                self.merges[first].append((column - 1, last))

    def _characters(self, text: str) -> None:
        if self._tag == "v" and text.strip():
            self.unsaved.discard(self._cell.get("r", ""))


def _cells(sheet: Any, name: str, width: int | None = None) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs state too small a size, which would cut rows off.
    rows = iter(sheet.iter_rows(max_col=width))
    yield from itertools.islice(rows, MAX_SHEET_ROWS)
    if next(rows, None) is not None:
        raise UserError(f"{name} is over Excel's limit of {MAX_SHEET_ROWS:,} rows in a sheet. Save it as CSV.")


def _sheet_title(workbook: openpyxl.Workbook, name: str, request: ColumnRequest) -> str:
    wanted = request.options.sheet
    titles = [sheet.title for sheet in workbook.worksheets]
    if wanted and wanted not in titles:
        raise UserError(f"{name} has no sheet {wanted!r}. Use one of {titles}.{did_you_mean(wanted, titles)}")
    if wanted:
        return wanted
    visible = (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible")
    filled = [each.title for each in visible if any(c.value is not None for row in _cells(each, name) for c in row)]
    fitting = [title for title in filled if _could_hold(workbook[title], request)]
    if len(fitting) > 1:
        request.doubt(f"{name} has data in the sheets {fitting}. Set {setting('sheet')} to choose one.")
    return (fitting or filled or titles)[0]


def _could_hold(sheet: Any, request: ColumnRequest) -> bool:
    """Whether a sheet has the names that were asked for, and is wide enough. One of remarks seldom is."""
    least = 1 if request.names or request.lenient else len(request.columns)
    rows = sheet.iter_rows(max_row=HEAD_ROWS, values_only=True)
    filled = ([str(value) for value in row if value is not None] for row in rows)
    return any(len(cells) >= least and has_names(cells, request.names) for cells in filled)


def _text(cell: Any, layout: _Layout) -> str:
    if cell.value is not None:
        return ErrorCell(cell.value) if cell.data_type == "e" else _as_shown(cell.value, cell.number_format)
    if layout.unsaved and getattr(cell, "coordinate", None) in layout.unsaved:
        remedy = "Open the workbook in a spreadsheet program, and save it again."
        return Problem(f"the formula in {cell.coordinate} has no saved result", remedy)
    return ""


def _as_shown(value: object, number_format: str | None) -> str:
    """A cell as Excel shows it. It keeps 007 and 1.0 as numbers, and what was typed only in their format."""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if not isinstance(value, (int, float)):
        return str(value)
    digits = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel's own precision.
    if not (plain := _PLAIN_FORMAT.fullmatch(number_format or "")):
        return f"{decimal.Decimal(digits):f}"
    whole, places = len(plain[1]), len(plain[2] or "")
    percent = plain[3]
    with decimal.localcontext(decimal.Context(rounding=decimal.ROUND_HALF_UP)):
        shown = f"{decimal.Decimal(digits) * (100 if percent else 1):.{places}f}"
    return shown.zfill(whole + bool(places) + places + (value < 0)) + percent
