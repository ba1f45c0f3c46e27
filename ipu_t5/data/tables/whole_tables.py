"""Copying a user's table with new columns at its right, in its own format or another, without holding it in memory.

The readers give only the cells that a template uses, as text. A `WholeTable` has every cell, as it is stored.
"""

from __future__ import annotations

import codecs
import itertools
import json
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

from ipu_t5.core.errors import UserError
from ipu_t5.core.input_files import UNDECODED, InputFile
from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables import writers
from ipu_t5.data.tables.grids import Grid
from ipu_t5.data.tables.headers import filled_width
from ipu_t5.data.tables.sources import open_table
from ipu_t5.data.tables.table import ColumnRequest, Problem, Table
from ipu_t5.data.text_files import json_line, one_line

TEXT_FORMATS = ("csv", "tsv", "jsonl")
WRITTEN_FORMATS = (*TEXT_FORMATS, "xlsx", "parquet")

NumberedRow = Tuple[int, Sequence[Any]]


class NewColumns(NamedTuple):
    """The columns to add."""

    names: Sequence[str]
    numeric: Sequence[str]  # Those of `names` that hold floats. The others hold text.
    rows: Iterable[NumberedRow]  # In order, by the numbers that `Table.read` gives. A row that it skips gets no values.

    def beside(self, rows: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any, Sequence[Any]]]:
        """Each of a table's numbered rows, with its new values."""
        remaining, blank = iter(self.rows), [None] * len(self.names)
        wanted, values = next(remaining, (None, blank))
        for number, row in rows:
            if number == wanted:
                yield number, row, values
                wanted, values = next(remaining, (None, blank))
            else:
                yield number, row, blank
        if wanted is not None:
            raise UserError("The table changed while it was being read. Run the command again.")


class WholeTable:
    """A table's columns and rows. A subclass knows one format, and copies to that format with nothing lost.

    Attributes:
        format: The format to copy it to, if the caller names none.
        columns: Every column's name, or "" for one that has none.
        encoding: That of a copy in a text format.
        line_end: Likewise.
    """

    format = "csv"
    encoding = "utf-8"
    line_end = "\n"

    def __init__(self, file: InputFile, table: Table):
        self._file, self._table = file, table
        self.columns = list(table.columns)

    def row_numbers(self) -> Iterator[int | None]:
        """The number of each row that the readers give, or None for a blank one."""
        return (None if cells is None else number for number, cells in self._table.read([0] if self.columns else []))

    def rows(self) -> Iterator[NumberedRow]:
        """The rows below the header, with a value for each column."""
        numbered = self._table.read(range(len(self.columns)))
        return ((number, cells or [None] * len(self.columns)) for number, cells in numbered)

    def check_fits(self, kind: str) -> None:
        """Refuses a format that can't hold the table."""
        if kind == "xlsx" and self.format != "xlsx":
            from ipu_t5.data.tables.excel_files import MAX_SHEET_ROWS  # Loads openpyxl.

            for count, (_, cells) in enumerate(self.rows(), start=2):
                if count > MAX_SHEET_ROWS:
                    raise UserError(f"{self._file.name} is over Excel's {MAX_SHEET_ROWS:,} rows. Write CSV or Parquet.")
                for cell in cells:
                    writers.check_fits_a_sheet(cell)

    def lines(self, kind: str, new: NewColumns) -> Iterator[str]:
        """The copy's rows in one of the `TEXT_FORMATS`, without their line ends."""
        if kind == "jsonl":
            return writers.json_lines([*self._keys(), *new.names], self._joined(new))
        cells = (list(map(writers.delimited_cell, row)) for row in self._with_header(new))
        return writers.delimited_lines(cells, "," if kind == "csv" else "\t")

    def write(self, path: Path, kind: str, new: NewColumns) -> None:
        """Writes the copy in one of the `WRITTEN_FORMATS`. A text format is compressed if the name says so."""
        if kind == "xlsx":
            writers.write_workbook(path, "Sheet1", self._with_header(new))
        elif kind == "parquet":
            writers.write_parquet(path, [*self._keys(), *new.names], self._joined(new), new.numeric)
        else:
            from xopen import xopen

            encoding, line_end = ("utf-8", "\n") if kind == "jsonl" else (self.encoding, self.line_end)
            with xopen(path, "wt", threads=0, encoding=encoding, errors="surrogateescape", newline="") as file:
                file.writelines(line + line_end for line in self.lines(kind, new))

    def _joined(self, new: NewColumns) -> Iterator[Sequence[Any]]:
        return ([*cells, *values] for _, cells, values in new.beside(self.rows()))

    def _with_header(self, new: NewColumns) -> Iterator[Sequence[Any]]:
        return itertools.chain([[*self.columns, *new.names]] if any(self.columns) else [], self._joined(new))

    def _keys(self) -> list[str]:
        """The columns' names, for a format that needs a distinct one for each."""
        keys: list[str] = []
        for position, name in enumerate(self.columns):
            key = name
            while not key or key in keys or (key != name and key in self.columns):
                key = f"{key or 'column'}_{position}"
            keys.append(key)
        return keys


class _GridTable(WholeTable):
    """A CSV file, a TSV file or a sheet. It keeps titles above the header, and notes beyond the named columns."""

    def __init__(self, file: InputFile, table: Table):
        super().__init__(file, table)
        self._grid: Grid = table.grid
        self._header = table.header_number
        width = len(self.columns)
        for number, cells in self._grid.rows(None):
            for cell in [cells] if isinstance(cells, Problem) else cells:
                if isinstance(cell, Problem):
                    raise UserError(f"{file.name}, {table.unit} {number}: {cell}. {cell.remedy}")
                if not cell.isascii() and UNDECODED.search(cell):
                    remedy = f"Save the file as UTF-8, or set {setting('encoding')}."
                    raise UserError(f"{file.name}, {table.unit} {number} doesn't fit the encoding. {remedy}")
            width = max(width, len(cells) if self._grid.separator else filled_width(cells))
        self.columns += [""] * (width - len(self.columns))
        if self._grid.sheet is not None:
            self.format, self.encoding = "xlsx", "utf-8-sig"
        else:
            self.format = "tsv" if self._grid.separator == "\t" else "csv"
            self.line_end = "\r\n" if b"\r" in file.start else "\n"
            if file.start.startswith(codecs.BOM_UTF8) or file.encoding != "utf-8":
                self.encoding = "utf-8-sig"  # Without the mark, Excel would misread it.

    def rows(self) -> Iterator[NumberedRow]:
        last = max(filter(None, self.row_numbers()), default=0)
        body = ((number, cells) for number, cells in self._grid.rows(None) if self._header < number <= last)
        return ((number, self._padded(cells, "")) for number, cells in body)

    def lines(self, kind: str, new: NewColumns) -> Iterator[str]:
        if kind == "jsonl" or self.format == "xlsx":
            return super().lines(kind, new)
        rows = self._widened(self._grid.rows(None), new, "")
        width = len(self.columns)
        cells = ([*row[:width], *map(writers.delimited_cell, row[width:])] for row in rows)
        # Quoting them would change what its readers see. A CSV file must be quoted, since predictions have commas.
        if kind == self.format == "tsv" and self._grid.has_bare_quotes():
            return ("\t".join(one_line(cell).replace("\t", " ") for cell in row) for row in cells)
        separator = self._grid.separator if kind == self.format else "," if kind == "csv" else "\t"
        return writers.delimited_lines(cells, separator)

    def write(self, path: Path, kind: str, new: NewColumns) -> None:
        sheet = self._grid.sheet
        if kind != "xlsx":
            super().write(path, kind, new)
        elif sheet is None:
            writers.write_workbook(path, "Sheet1", self._widened(self._grid.rows(None), new, None))
        else:
            writers.write_workbook(path, sheet.title, self._widened(enumerate(sheet.iter_rows(), start=1), new, None))

    def _widened(self, rows: Iterable[tuple[int, Any]], new: NewColumns, blank: Any) -> Iterator[Sequence[Any]]:
        for number, cells, values in new.beside(rows):
            if cells and (cells != [""] or len(self.columns) == 1):
                yield [*self._padded(cells, blank), *(new.names if number == self._header else values)]
            elif number > self._header or self._grid.sheet is not None:
                yield []

    def _padded(self, cells: Sequence[Any], blank: Any) -> list[Any]:
        return [*cells[: len(self.columns)], *[blank] * (len(self.columns) - len(cells))]


class _JsonTable(WholeTable):
    """JSON Lines, or a JSON list. Each record is an object, and keeps its own keys."""

    format = "jsonl"

    def __init__(self, file: InputFile, table: Table):
        super().__init__(file, table)
        self.columns = list({key: None for _, record in self._records() for key in record})

    def rows(self) -> Iterator[NumberedRow]:
        return ((number, [record.get(key) for key in self.columns]) for number, record in self._records())

    def lines(self, kind: str, new: NewColumns) -> Iterator[str]:
        if kind != "jsonl":
            yield from super().lines(kind, new)
            return
        for _, line, values in new.beside(self._lines()):  # Its text is kept, so 1.10 stays 1.10.
            start = line[:-1].rstrip()
            added = json_line(dict(zip(new.names, values)))[1:]
            yield line and f"{start}{'' if start == '{' else ', '}{added}"

    def _lines(self) -> Iterator[tuple[int, str]]:
        if self._table.unit == "line":
            return enumerate(map(str.strip, self._file.lines()), start=1)
        document = json.loads("".join(piece for _, piece in self._file.pieces()).lstrip("\ufeff"), strict=False)
        is_one_record = isinstance(document, dict) and list(document) == list(self._table.columns)
        if is_one_record and not all(isinstance(value, (list, dict)) for value in document.values()):
            document = [document]
        if not isinstance(document, list):
            raise UserError(f"{self._file.name} isn't a list of records. Save it as JSON Lines, to add columns to it.")
        return enumerate(map(json_line, document), start=1)

    def _records(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        for number, line in self._lines():
            if line and not line.startswith("{"):
                place = f"{self._file.name}, {self._table.unit} {number}"
                raise UserError(f'{place} isn\'t an object, so it takes no new key. Write it as {{"text": ...}}.')
            if line:
                yield number, json.loads(line, strict=False)


class _ArrowTable(WholeTable):
    """A Parquet or Feather file."""

    format = "parquet"

    def rows(self) -> Iterator[NumberedRow]:
        values = (zip(*(column.to_pylist() for column in batch.columns)) for batch in self._batches())
        return enumerate(itertools.chain.from_iterable(values), start=1)

    def write(self, path: Path, kind: str, new: NewColumns) -> None:
        if kind != "parquet":
            super().write(path, kind, new)
            return
        import pyarrow
        import pyarrow.parquet

        schema = self._table.schema
        for name in new.names:
            schema = schema.append(pyarrow.field(name, pyarrow.float64() if name in new.numeric else pyarrow.string()))
        remaining = (values for _, values in new.rows)  # The reader skips no row of such a file.
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            batches = self._batches()
            while group := list(_take_rows(batches, writers.BATCH_ROWS)):
                table = pyarrow.Table.from_batches(group)
                added = map(list, zip(*itertools.islice(remaining, len(table))))
                writer.write_table(pyarrow.table([*table.columns, *added], schema=schema))

    def _batches(self) -> Iterator[Any]:
        assert self._table.batches
        return (batch for batch in self._table.batches(range(len(self.columns))) if batch.num_rows)


def _take_rows(batches: Iterator[Any], rows: int) -> Iterator[Any]:
    """The next batches, until they hold so many rows."""
    for batch in batches:
        yield batch
        rows -= batch.num_rows
        if rows <= 0:
            return


def open_whole_table(path: Path, request: ColumnRequest) -> WholeTable:
    """Opens a file, and finds its header and its rows just as a reader with this `request` does."""
    file, kind, table = open_table(path, request)
    if table.grid is not None:
        return _GridTable(file, table)
    if table.batches is not None:
        return _ArrowTable(file, table)
    return _JsonTable(file, table) if kind in ("json", "jsonl") else WholeTable(file, table)
