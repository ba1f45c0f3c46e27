"""Reading Excel workbooks (xlsx)."""

from __future__ import annotations

import datetime
import decimal
import re
import warnings
import zipfile
import zlib
from typing import IO, TYPE_CHECKING, Any, Iterator

from ipu_t5.core.errors import UserError, did_you_mean, first_line
from ipu_t5.data.tables.encodings import File
from ipu_t5.data.tables.headers import grid_table, has_names
from ipu_t5.data.tables.table import HEAD_ROWS, ColumnRequest, NumberedCells, Table

if TYPE_CHECKING:
    import openpyxl

_PLAIN_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")
# openpyxl has no error of its own. SyntaxError is the XML parsers'.
_DAMAGED_FILE_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, LookupError, SyntaxError, TypeError, ValueError)


def workbook_table(file: File, request: ColumnRequest) -> Table:
    """Opens one sheet of a workbook."""
    grid = Table(file.name, "row", (), _rows(file, request))
    return grid_table(grid, request, "cells", "Name that column in the header, or clear the cell.", is_ragged=True)


def _rows(file: File, request: ColumnRequest) -> Iterator[NumberedCells]:
    with file.open() as stream:
        try:
            # A workbook shows either results or formulas, and only both tell a blank from a formula never worked out.
            results, formulas = _load(stream, data_only=True), _load(stream, data_only=False)
            title = _sheet_title(results, file.name, request)
            for number, (row, written) in enumerate(zip(_cells(results[title]), _cells(formulas[title])), start=1):
                for cell, formula in zip(row, written):
                    if formula.data_type == "f" and cell.value is None and cell.data_type != "str":
                        raise UserError(
                            f"{file.name}, row {number}: the formula in {formula.coordinate} has no saved result. "
                            "Open the workbook in a spreadsheet program, and save it again."
                        )
                yield number, [_as_shown(cell.value, cell.number_format) for cell in row]
        except UserError:
            raise
        except _DAMAGED_FILE_ERRORS as error:
            raise UserError(f"Can't read {file.name} as xlsx: {first_line(error)}. Save it as xlsx or CSV.") from None


def _load(stream: IO[bytes], data_only: bool) -> openpyxl.Workbook:
    import openpyxl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About styles and drawings.
        return openpyxl.load_workbook(stream, read_only=True, data_only=data_only)


def _cells(sheet: Any) -> Any:
    sheet.reset_dimensions()  # Some programs state too small a size, which would cut rows off.
    return sheet.iter_rows()


def _sheet_title(workbook: openpyxl.Workbook, name: str, request: ColumnRequest) -> str:
    wanted = request.options.sheet
    titles = workbook.sheetnames
    if wanted and wanted not in titles:
        raise UserError(f"{name} has no sheet {wanted!r}. Use one of {titles}.{did_you_mean(wanted, titles)}")
    if wanted:
        return wanted
    visible = (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible")
    filled = [sheet.title for sheet in visible if any(cell.value is not None for row in _cells(sheet) for cell in row)]
    if len(filled) < 2:
        return (filled or titles)[0]
    chosen = next((title for title in filled if _has_names(workbook[title], request.names)), filled[0])
    request.note(f"{name} has the sheets {filled}, and only {chosen!r} is read. Set sheet to choose.")
    return chosen


def _has_names(sheet: Any, names: list[str]) -> bool:
    rows = sheet.iter_rows(max_row=HEAD_ROWS, values_only=True)
    return any(has_names([str(value) for value in row], names) for row in rows)


def _as_shown(value: object, number_format: str | None) -> str:
    """A cell as Excel shows it. It keeps 007 and 1.0 as numbers, and what was typed only in their format."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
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
