"""The types that every format's reader shares: the user's `Options`, a `ColumnRequest` for columns, and a `Table`."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence, Tuple, Union

from ipu_t5.core.checks import check_choice, check_int, check_keywords
from ipu_t5.core.errors import UserError
from ipu_t5.core.input_files import MAX_BAD_LINES
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables.templates import Column, Template, is_column_index

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "feather", "xlsx", "lines")
_CHOICES = {"format": FORMATS, "quoting": ("excel", "backslash", "none"), "missing": ("skip", "empty")}

Row = Tuple[str, ...]

MAX_ROWS = 100_000_000
MAX_COLUMNS = 20_000
MAX_CELL_CHARACTERS = 10_000_000
MAX_JSON_CHARACTERS = 500_000_000  # For one JSON document, which unlike every other format is parsed whole.
MAX_NESTING = 100
HEAD_ROWS = 100  # A table's shape is judged from so many rows.
_MAX_NOTES = 10


@dataclasses.dataclass
class Options:
    """How to read a file. Each option that is None is detected from the file.

    Args:
        format: "csv", "tsv", "jsonl", "json", "parquet", "feather", "xlsx", or "lines" for a text on each line.
        encoding: Any text encoding that Python knows, such as "shift_jis".
        separator: The character between cells, or "tab".
        quoting: "excel" if quotes wrap cells and are doubled inside them, "backslash" if they are escaped so instead,
            or "none" if they are ordinary text.
        header: True, False, the header's line number, or a list of names for a file without one.
        pattern: The shape of each line, such as "{label}: {text}", which also names its columns.
        sheet: A workbook's sheet, by name.
        missing: What to do about a null, absent or empty cell, or an Excel error: "skip" its row, or read "empty".
    """

    format: str | None = None
    encoding: str | None = None
    separator: str | None = None
    quoting: str | None = None
    header: bool | int | Sequence[str] | None = None
    pattern: str | None = None
    sheet: str | None = None
    missing: str | None = None

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Options:
        """Options from a call's keywords. An unknown one is refused with a suggestion."""
        check_keywords("The reader of files", keywords, [field.name for field in dataclasses.fields(cls)])
        return cls(**keywords)

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name in _CHOICES:
                check_choice(name, value, _CHOICES[name])
            elif name != "header" and not (isinstance(value, str) and value):
                raise UserError(f"{name} must be text, not {value!r}.")
        if self.separator in ("\\t", "tab"):  # A real tab is hard to type in a shell.
            self.separator = "\t"
        if self.separator and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise UserError(f"separator must be one character, such as ';', not {self.separator!r}. Or use pattern.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"There is no encoding {self.encoding!r}. Use a name such as 'cp1252'.") from None
        self.header = _parse_header(self.header)

    def given(self) -> dict[str, Any]:
        """The options that aren't None."""
        return {name: value for name, value in vars(self).items() if value is not None}


def _parse_header(value: Any) -> bool | int | list[str] | None:
    if isinstance(value, str):  # As the command line gives it.
        words = {"true": True, "yes": True, "false": False, "no": False, "none": False}
        if value.isdecimal():
            value = int(value)
        elif "," in value:
            value = value.split(",")
        else:
            value = words.get(value.lower(), value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, (list, tuple)) and value and all(isinstance(name, str) for name in value):
        return list(value)
    return check_int(f"{setting('header')}, unless it is True, False or names, is a line number from 1. It", value)


class Problem(str):
    """What is wrong with a row or a cell. A reader gives it in their place, so that one error can name several."""

    remedy: str

    def __new__(cls, cause: str, remedy: str) -> Problem:
        problem = super().__new__(cls, cause)
        problem.remedy = remedy
        return problem


class ErrorCell(str):
    """One of Excel's error values, such as #N/A. It is a missing value."""


class References(str):
    """A target with several right answers. As text it is the first, and `texts` has them all."""

    texts: tuple[str, ...]

    def __new__(cls, texts: Sequence[str]) -> References:
        references = super().__new__(cls, texts[0])
        references.texts = tuple(texts)
        return references

    def __getnewargs__(self) -> tuple[Any]:
        return (self.texts,)


NumberedCells = Tuple[int, Union[Sequence[Any], Problem, None]]  # None is a blank row.


class Table(NamedTuple):
    """A source's columns, and the way to its numbered rows."""

    name: str
    unit: str  # What the rows' numbers count, such as "line".
    columns: Sequence[str]  # A column without a name has "". An empty source has none.
    read: Callable[[Sequence[int]], Iterable[NumberedCells]]  # Each row's cells at these positions, from the start.
    is_ordered: bool = False  # Whether a program put its columns in order, as with a list of pairs.
    # How it is stored, for copying it whole.
    grid: Any = None  # The `Grid` that a CSV file's or a sheet's table lies in.
    header_number: int = 0  # Of the header's row there, or 0 without one.
    schema: Any = None  # Arrow's.
    batches: Callable[[Sequence[int]], Iterable[Any]] | None = None  # Arrow's, with at least the columns asked for.


class ColumnRequest:
    """The texts wanted from each row, and how to read them.

    Args:
        columns: By role, such as {"inputs": "summarize: {article}", "targets": None}. None asks for the obvious
            column: the only one for one role, and the usual pair for two.
        options: The user's options.
        keep_blank_rows: Gives empty texts for a blank row, so that outputs stay in line with the rows.
        quiet: Logs nothing.
        lenient: For a run that began on guesses, and must keep its rows. Doubt is a warning and no refusal, and
            cells read as they are stored: a merged one as blank, an error as text, and a ClassLabel as its number.
    """

    def __init__(
        self,
        columns: Mapping[str, Column | None],
        options: Options,
        keep_blank_rows: bool = False,
        quiet: bool = False,
        lenient: bool = False,
    ):
        self.columns = columns
        self.options = options
        self.keep_blank_rows = keep_blank_rows
        self.quiet = quiet
        self.lenient = lenient
        self.templates = {role: Template(column, role) for role, column in columns.items() if column is not None}
        self.fields = [field for template in self.templates.values() for field in template.fields]
        self.names = [str(field) for field in self.fields if not is_column_index(field)]
        self.notes: list[str] = []

    def note(self, message: str, level: int = logging.INFO) -> None:
        """Logs what was left out, up to a limit: a glob may have the same to say of a thousand files."""
        if len(self.notes) < _MAX_NOTES and message not in self.notes:
            self.notes.append(message)
            if not self.quiet:
                is_last = len(self.notes) == _MAX_NOTES
                log.log(level, f"{message} Further notes on this source aren't shown." if is_last else message)

    def doubt(self, message: str) -> None:
        """Refuses a source that can be read in two ways. `message` names the option that settles it."""
        if not self.lenient:
            raise UserError(message)
        self.note(f"{message} It is read as it was when the run began.", logging.WARNING)


def bad_rows_error(name: str, unit: str, problems: Sequence[tuple[int, Problem]]) -> UserError:
    """One error for the first few numbered problems, with each remedy said once."""
    named = problems[:MAX_BAD_LINES]
    causes = ". Also ".join(f"{unit} {number}: {problem}" for number, problem in named)
    more = " There are more." if len(problems) > len(named) else ""
    return UserError(f"{name}, {causes}.{more} {' '.join(dict.fromkeys(problem.remedy for _, problem in named))}")


def check_rows(name: str, count: int) -> None:
    """Refuses a source with too many rows."""
    if count > MAX_ROWS:
        raise UserError(f"{name} is over the limit of {MAX_ROWS:,} rows. Split it into several files.")


def check_columns(name: str, count: int) -> None:
    """Refuses a source with too many columns."""
    if count > MAX_COLUMNS:
        raise UserError(
            f"{name} has {count:,} columns, over the limit of {MAX_COLUMNS:,}. Save only those that are needed, with "
            "each example in a row of its own."
        )


def pluralize(count: int, noun: str) -> str:
    """A count with its noun, as in "1 row" and "2 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
