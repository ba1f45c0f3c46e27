"""Writing rows as CSV, TSV, JSON Lines, xlsx or Parquet, a row or a batch at a time. No text becomes a formula."""

from __future__ import annotations

import csv
import datetime
import io
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.escaping import spreadsheet_cell
from ipu_t5.data.text_files import json_line

Rows = Iterable[Sequence[Any]]

BATCH_ROWS = 8192  # In a Parquet file's row group.
MAX_SHEET_CHARACTERS = 32_767  # Excel's own, for a cell.

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
# What XML can't hold, and text that would be read as the escape for it.
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def as_text(value: Any) -> str:
    """A cell of any type as text. A list or an object is JSON."""
    if value is None:
        return ""
    if isinstance(value, (list, dict, bool)):
        return json.dumps(_as_json(value), ensure_ascii=False)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def delimited_cell(value: Any) -> str:
    """A cell for a CSV or TSV file. Such a file has no types, so text that looks like a formula gets an apostrophe."""
    text = as_text(value)
    return spreadsheet_cell(text) if isinstance(value, str) and not _NUMBER.fullmatch(text) else text


def delimited_lines(rows: Iterable[Sequence[str]], separator: str) -> Iterator[str]:
    """Each row, quoted as Excel would, without its line end."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator="\r\n")  # So that a CR or LF is quoted.
    for row in rows:
        buffer.seek(0)
        buffer.truncate()
        writer.writerow(row)
        yield buffer.getvalue()[:-2]


def json_lines(columns: Sequence[str], rows: Rows) -> Iterator[str]:
    """Each row as a JSON object."""
    return (json_line(dict(zip(columns, map(_as_json, row)))) for row in rows)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_as_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    return value if value is None or isinstance(value, int) else as_text(value)


def check_fits_a_sheet(value: Any) -> None:
    """Refuses a cell that Excel would cut short."""
    if len(text := as_text(value)) > MAX_SHEET_CHARACTERS:
        raise UserError(
            f"The cell {text!r:.40} is over Excel's limit of {MAX_SHEET_CHARACTERS:,} characters. Write CSV or Parquet."
        )


def write_workbook(path: Path, title: str, rows: Rows) -> None:
    """Writes one sheet. A value may be a cell of another workbook, which keeps its type and its number format."""
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.read_only import EmptyCell, ReadOnlyCell

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet(title)

    def cell(value: Any) -> Any:
        if isinstance(value, (EmptyCell, ReadOnlyCell)):
            if value.value is None:
                return None
            made = WriteOnlyCell(sheet, value.value)
            made.number_format = value.number_format
            if isinstance(value.value, str):
                made.data_type = "e" if value.data_type == "e" else "s"
            return made
        if value is None or _is_sheet_value(value):
            return value
        check_fits_a_sheet(value)
        made = WriteOnlyCell(sheet, _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value)))
        made.data_type = "s"  # openpyxl takes "=1+1" for a formula, and "#N/A" for an error.
        return made

    try:
        for row in rows:
            sheet.append(list(map(cell, row)))
    finally:  # Saving also removes openpyxl's temporary file.
        workbook.save(path)


def _is_sheet_value(value: Any) -> bool:
    """Whether Excel has a type that holds it. Its numbers have 15 digits, and its times no zone."""
    if isinstance(value, (int, float)):
        return abs(value) < 10**15
    return isinstance(value, (datetime.date, datetime.time)) and getattr(value, "tzinfo", None) is None


def write_parquet(path: Path, columns: Sequence[str], rows: Rows, numeric: Sequence[str]) -> None:
    """Writes the `numeric` columns as floats, and the others as text, since their types may differ from row to row."""
    import pyarrow
    import pyarrow.parquet

    schema = pyarrow.schema((name, pyarrow.float64() if name in numeric else pyarrow.string()) for name in columns)
    remaining = iter(rows)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := list(itertools.islice(remaining, BATCH_ROWS)):
            arrays = [
                [value if value is None or name in numeric else as_text(value) for value in values]
                for name, values in zip(columns, zip(*batch))
            ]
            writer.write_table(pyarrow.table(arrays, schema=schema))
