"""Turning a table's cells into the rows of text that were asked for."""

from __future__ import annotations

import datetime
import functools
import numbers
import re
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.input_files import MAX_BAD_LINES, UNDECODED
from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables.columns import choose_templates, find_column, normalize_name
from ipu_t5.data.tables.json_text import LISTS, holds_objects, json_text
from ipu_t5.data.tables.table import (
    MAX_CELL_CHARACTERS,
    ColumnRequest,
    ErrorCell,
    Problem,
    References,
    Row,
    Table,
    bad_rows_error,
    check_columns,
    pluralize,
)
from ipu_t5.data.tables.templates import Column, Template

_PRINTABLE = (str, numbers.Number, np.bool_, datetime.date, datetime.time)
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")
_LARGEST_EXACT = 2**53
_ENOUGH_FLOATS = 10  # Fewer may all be whole by chance.


def select_rows(tables: Iterable[Table], request: ColumnRequest) -> Iterator[Row]:
    """Yields the texts that `request` asks for, from each row of each table."""
    firsts: dict[frozenset[str], tuple[str, list[str]]] = {}  # By its columns, a table's name and those that are used.
    for table in tables:
        check_columns(table.name, len(table.columns))
        maker = _RowMaker(table, request)
        names = [*map(normalize_name, table.columns)]
        used = [names[field.position] for field in maker.fields]
        first, first_used = firsts.setdefault(frozenset(names), (table.name, used))
        if used != first_used:
            request.doubt(
                f"{table.name} has the columns of {first} in another order, so {used} would be read in place of "
                f"{first_used}. Set {' and '.join(map(setting, request.columns))} by name."
            )
        yield from _rows(table, maker, request)


def _rows(table: Table, maker: _RowMaker, request: ColumnRequest) -> Iterator[Row]:
    """A table's rows. At a bad one it stops yielding, and reads on to name the next few as well."""
    problems: list[tuple[int, Problem]] = []
    for number, cells in table.read([field.position for field in maker.fields]):
        row = cells if isinstance(cells, Problem) else maker.row(number, cells)
        if isinstance(row, Problem):
            problems.append((number, row))
            if len(problems) > MAX_BAD_LINES:
                break
        elif row is not None and not problems:
            yield row
    for field in maker.fields:
        field.check_path(table)
    if problems:
        raise bad_rows_error(table.name, table.unit, problems)
    if maker.gaps:
        rows = f"{pluralize(maker.gaps, 'row')} with an empty cell, the first at {table.unit} {maker.first_gap}"
        if request.options.missing == "skip":
            request.note(f"{table.name}: left out {rows}.")
        else:
            request.doubt(f"{table.name} has {rows}. {_fill_or_skip()}")


class _RowMaker:
    """Fills each role's template from a row's cells, and counts the rows that have a gap."""

    def __init__(self, table: Table, request: ColumnRequest):
        self._request = request
        templates = choose_templates(table, request) if table.columns else {}
        labels = list(dict.fromkeys(label for template in templates.values() for label in template.fields))
        lists = _fields_for_references(templates)
        values = [] if request.lenient else [label for each in templates.values() for label in each.json_fields]
        self.fields = [_Field(label, table, request, label in lists, label in values) for label in labels]
        self._slots = [[*map(labels.index, template.fields)] for template in templates.values()]
        self._fillers = [
            each.filler(slots, not request.lenient) for each, slots in zip(templates.values(), self._slots)
        ]
        self._list_slots = [*map(labels.index, lists)]
        self._targets = list(templates).index("targets") if lists else 0
        self._blank = ("",) * len(request.columns) if request.keep_blank_rows else None
        self.gaps = self.first_gap = 0

    def row(self, number: int, cells: Sequence[Any] | None) -> Row | Problem | None:
        """The row's texts, or what is wrong with it, or None to leave it out."""
        if cells is None:
            return self._blank
        values = [field.value(cell, number) if field.path else cell for field, cell in zip(self.fields, cells)]
        if self._blank and all(map(_is_blank, values)):
            return self._blank
        texts = [field.text(value) for field, value in zip(self.fields, values)]
        for text in texts:
            if isinstance(text, Problem):
                return text
        missing = self._request.options.missing
        if missing != "empty" and not all(map(str.strip, texts)):
            # One of a template's several cells may well be empty, as an instruction's optional input is.
            empty = [slots[0] for slots in self._slots if not any(texts[slot].strip() for slot in slots)]
            if missing == "skip" or (empty and self._request.lenient):
                self.gaps += 1
                self.first_gap = self.first_gap or number
                if missing == "skip":
                    return None
            elif len(empty) == len(self._slots):  # Whatever the row has is in columns that aren't used.
                return None
            elif empty:
                return Problem(f"column {self.fields[empty[0]].name!r} is empty", _fill_or_skip())
        row = [fill(*texts) for fill in self._fillers]
        lists = [slot for slot in self._list_slots if isinstance(texts[slot], References)]
        if len(lists) > 1:
            return Problem("the targets join several lists", "Name a part of each but one, as in '{answers.0}'.")
        if lists:
            slot, fill = lists[0], self._fillers[self._targets]
            references: Any = texts[slot]
            row[self._targets] = References([fill(*texts[:slot], x, *texts[slot + 1 :]) for x in references.texts])
        return tuple(row)


def _fields_for_references(templates: Mapping[str, Template]) -> list[Column]:
    """The fields that only the targets use."""
    others = {label for role, template in templates.items() if role != "targets" for label in template.fields}
    own = templates["targets"].fields if "targets" in templates else ()
    return [label for label in dict.fromkeys(own) if label not in others]


class _Field:
    """A template's field: where it is in each row, and how its values read as text.

    Only a field that `is_target` may hold references or objects. One that `is_json_value` may hold any JSON.
    """

    def __init__(self, label: Column, table: Table, request: ColumnRequest, is_target: bool, is_json_value: bool):
        self.position, self.path = find_column(label, table)
        self.name = table.columns[self.position] or label if isinstance(label, int) else label
        self._request = request
        self._table = table
        self._is_target, self._is_json_value = is_target, is_json_value
        self._is_found = False  # Whether some row has the nested part.
        self._dead_end: tuple[int, Any, str] | None = None  # A row, its value, and the step that the value lacks.
        self._is_whole = not request.lenient and self._holds_whole_floats(table)

    def value(self, cell: Any, number: int) -> Any:
        """The part of a nested value that the path leads to, or None."""
        for step in self.path:
            if isinstance(cell, Problem):
                break
            if isinstance(cell, Mapping) and step in cell:
                cell = cell[step]
            elif isinstance(cell, LISTS) and step.isdecimal() and int(step) < len(cell):
                cell = cell[int(step)]
            elif isinstance(cell, LISTS) and len(cell) and all(isinstance(x, Mapping) and step in x for x in cell):
                cell = [item[step] for item in cell]
            else:
                if not self._dead_end and not _is_null(cell):
                    self._dead_end = number, cell, step
                return None
        self._is_found = True
        return cell

    def check_path(self, table: Table) -> None:
        """Refuses a nested part that no row had: `missing` is for gaps, and mustn't hide a mistyped name."""
        if self._dead_end and not self._is_found:
            number, parent, step = self._dead_end
            hint = did_you_mean(step, map(str, parent)) if isinstance(parent, Mapping) else ""
            raise UserError(
                f"{table.name}: no row has {self.name!r}. At {table.unit} {number}, {parent!r:.80} has no part "
                f"{step!r}. Name a part that it has, or the column alone if it is text.{hint}"
            )

    def text(self, value: Any) -> str:
        """A value as text, as `References`, or as the `Problem` with it."""
        if type(value) is not str or self._is_whole:
            value = self._convert(value)
            if type(value) is not str:
                return value
        if len(value) > MAX_CELL_CHARACTERS:
            return self._problem(f"is over the limit of {MAX_CELL_CHARACTERS:,} characters", "Split it up.")
        if not value.isascii():
            try:
                value.encode()
            except UnicodeError:
                if byte := UNDECODED.search(value):
                    cause = f"has the byte 0x{ord(byte[0]) - 0xDC00:02X}, which doesn't fit the encoding"
                    return self._problem(cause, f"Save the file as UTF-8, or set {setting('encoding')}.")
                return self._problem(f"holds {value!r:.80}, which isn't valid Unicode", "Mend it, or remove the row.")
        return value

    def _convert(self, value: Any) -> str:
        if isinstance(value, Problem):
            return value
        if self._is_written_as_json(value):
            try:
                return json_text(value)
            except ValueError as error:
                return self._problem(str(error), "Mend it, or remove the row.")
        if _is_null(value) and not (self._request.lenient and isinstance(value, ErrorCell)):
            cause = f"has Excel's error {value}" if isinstance(value, ErrorCell) else "has no value"
            return "" if self._request.options.missing else self._problem(cause, _fill_or_skip())
        if self._is_whole and _is_whole_float(value):
            return value[:-2] if isinstance(value, str) else str(int(value))
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        if isinstance(value, _PRINTABLE):
            return str(value)
        if self._is_target and isinstance(value, LISTS) and all(x is None or isinstance(x, str) for x in value):
            texts = [self.text(item) for item in value if not _is_blank(item)] or [self.text(None)]
            return next((text for text in texts if isinstance(text, Problem)), References(texts))
        if isinstance(value, (Mapping, *LISTS)):
            step = next(iter(value), "key") if isinstance(value, Mapping) else 0
            remedy = f"Name a part of it, as in '{self.name}.{step}'."
            return self._problem(f"holds {value!r:.80}, which isn't text", remedy)
        return self._problem(f"holds {value!r:.80}, which isn't text", "Make it a string.")

    def _is_written_as_json(self, value: Any) -> bool:
        if not isinstance(value, (Mapping, *LISTS)):
            return self._is_json_value and value is None
        return self._is_json_value or (self._is_target and (holds_objects(value) or self._holds_lists_of_objects))

    @functools.cached_property
    def _holds_lists_of_objects(self) -> bool:
        """Whether the column's first list that isn't empty has objects. An empty one is then an answer, and no gap."""
        rows = (row for row in self._table.read([self.position]) if row[1] and not isinstance(row[1], Problem))
        values = (self.value(cells[0], number) for number, cells in rows if cells)
        return holds_objects(next((value for value in values if isinstance(value, LISTS) and len(value)), None))

    def _problem(self, cause: str, remedy: str) -> Problem:
        return Problem(f"column {self.name!r} {cause}", remedy)

    def _holds_whole_floats(self, table: Table) -> bool:
        """Whether the column is one of whole numbers that pandas made floats, as it does if one is missing.

        In a text file, "1.0" may be what was typed, so there the column must show the gap too, or be long.
        """
        typed, has_gap = 0, False
        for number, cells in table.read([self.position]):
            if cells is None or isinstance(cells, Problem):
                continue
            value = self.value(cells[0], number)
            if _is_blank(value):
                has_gap = True
            elif _is_whole_float(value):
                typed += isinstance(value, str)
            else:
                return False
        return has_gap or not 0 < typed < _ENOUGH_FLOATS


def _fill_or_skip() -> str:
    skip, keep = setting("missing", "skip"), setting("missing", "empty")
    return f"Fill in what is missing, or set {skip} to leave such rows out, or {keep} to keep them."


def _is_whole_float(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_WHOLE_FLOAT.fullmatch(value))
    return isinstance(value, (float, np.floating)) and float(value).is_integer() and abs(float(value)) < _LARGEST_EXACT


def _is_blank(value: Any) -> bool:
    return _is_null(value) or (isinstance(value, str) and not value.strip())


def _is_null(value: Any) -> bool:
    if isinstance(value, LISTS):
        return not len(value)
    return value is None or isinstance(value, ErrorCell) or (isinstance(value, _PRINTABLE) and value != value)  # NaN
