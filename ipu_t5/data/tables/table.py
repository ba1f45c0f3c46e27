"""What every format is asked, and what it answers."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple, TypeVar

from ipu_t5.data.tables.options import Options
from ipu_t5.data.tables.templates import Column, Template, is_position
from ipu_t5.messages import log

T = TypeVar("T")
Row = Tuple[str, ...]
NumberedCells = Tuple[int, Sequence[Any]]

MAX_CELL_CHARACTERS = 10_000_000
MAX_LINE_CHARACTERS = 50_000_000
MAX_JSON_CHARACTERS = 500_000_000  # For one JSON document, which unlike every other format is parsed whole.
MAX_NESTING = 100
HEAD_ROWS = 100  # A table's shape is judged from so many rows.
_MOST_NOTES = 10


class Table(NamedTuple):
    """Each row has a cell for each column, or none at all if it is blank."""

    name: str
    unit: str  # What the rows' numbers count, such as "line".
    columns: Sequence[str]  # A column without a name has "".
    rows: Iterable[NumberedCells]


class Request:
    """The texts wanted from each row, by role, such as {"inputs": "summarize: {article}", "targets": None}.

    None asks for the obvious column: the only one for one role, and the usual pair for two.
    """

    def __init__(
        self, columns: Mapping[str, Column | None], options: Options, keep_blank_rows: bool = False, quiet: bool = False
    ):
        self.columns, self.options, self.keep_blank_rows, self._quiet = columns, options, keep_blank_rows, quiet
        self.templates = {role: Template(column, role) for role, column in columns.items() if column is not None}
        self.fields = [field for template in self.templates.values() for field in template.fields]
        self.names = [str(field) for field in self.fields if not is_position(field)]
        self.notes: list[str] = []

    def note(self, message: str) -> None:
        """Says what was assumed or left out. A glob may have the same to say of a thousand files."""
        self.notes.append(message)
        if len(self.notes) <= _MOST_NOTES and not self._quiet:
            log.warning(message + (" Further notes on this source aren't shown." * (len(self.notes) == _MOST_NOTES)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def peek(items: Iterable[T], count: int = HEAD_ROWS) -> tuple[list[T], Iterator[T]]:
    """Returns the first few items, and then all of them."""
    iterator = iter(items)
    head = list(itertools.islice(iterator, count))
    return head, itertools.chain(head, iterator)
