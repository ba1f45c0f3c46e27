"""The types that every format's reader shares: the user's `Options`, a `ColumnRequest` for columns, and a `Table`."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple, TypeVar

from ipu_t5.core.checks import check_choice, check_int
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.logging import log
from ipu_t5.data.tables.templates import Column, Template, is_column_index

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "xlsx", "lines")
_CHOICES = {"format": FORMATS, "quoting": ("excel", "none"), "missing": ("skip", "empty")}

T = TypeVar("T")
Row = Tuple[str, ...]
NumberedCells = Tuple[int, Sequence[Any]]

MAX_CELL_CHARACTERS = 10_000_000
MAX_LINE_CHARACTERS = 50_000_000
MAX_JSON_CHARACTERS = 500_000_000  # For one JSON document, which unlike every other format is parsed whole.
MAX_NESTING = 100
HEAD_ROWS = 100  # A table's shape is judged from so many rows.
_MAX_NOTES = 10


@dataclasses.dataclass
class Options:
    """How to read a file. Each option that is None is detected from the file.

    Args:
        format: "csv", "tsv", "jsonl", "json", "parquet", "xlsx", or "lines" for a text on each line.
        encoding: Any text encoding that Python knows, such as "shift_jis".
        separator: The character between cells, or "tab".
        quoting: "excel" if quotes wrap cells, or "none" if they are ordinary text.
        header: True, False, the header's line number, or a list of names for a file without one.
        pattern: The shape of each line, such as "{label}: {text}", which also names its columns.
        sheet: A workbook's sheet, by name.
        missing: What to do about a null, absent or empty cell: "skip" its row, or read it as "empty".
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
        names = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in names:
                raise UserError(f"There is no option {name!r}. Those for files are {names}.{did_you_mean(name, names)}")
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
    return check_int("header, unless it is True, False or a list of names, is a line number from 1. It", value)


class Table(NamedTuple):
    """A source's columns and numbered rows. Each row has a cell for each column, or none at all if it is blank."""

    name: str
    unit: str  # What the rows' numbers count, such as "line".
    columns: Sequence[str]  # A column without a name has "".
    rows: Iterable[NumberedCells]


class ColumnRequest:
    """The texts wanted from each row, by role, such as {"inputs": "summarize: {article}", "targets": None}.

    None asks for the obvious column: the only one for one role, and the usual pair for two.
    """

    def __init__(
        self, columns: Mapping[str, Column | None], options: Options, keep_blank_rows: bool = False, quiet: bool = False
    ):
        self.columns = columns
        self.options = options
        self.keep_blank_rows = keep_blank_rows
        self._quiet = quiet
        self.templates = {role: Template(column, role) for role, column in columns.items() if column is not None}
        self.fields = [field for template in self.templates.values() for field in template.fields]
        self.names = [str(field) for field in self.fields if not is_column_index(field)]
        self.notes: list[str] = []

    def note(self, message: str) -> None:
        """Warns of what was assumed or left out, up to a limit: a glob may have the same to say of a thousand files."""
        self.notes.append(message)
        if len(self.notes) <= _MAX_NOTES and not self._quiet:
            is_last = len(self.notes) == _MAX_NOTES
            log.warning(f"{message} Further notes on this source aren't shown." if is_last else message)


def pluralize(count: int, noun: str) -> str:
    """A count with its noun, as in "1 row" and "2 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def peek(items: Iterable[T], count: int = HEAD_ROWS) -> tuple[list[T], Iterator[T]]:
    """Returns the first few items, and then all of them."""
    iterator = iter(items)
    head = list(itertools.islice(iterator, count))
    return head, itertools.chain(head, iterator)
