"""Finding columns by name, and turning a table's cells into the texts that were asked for."""

from __future__ import annotations

import datetime
import numbers
import re
import unicodedata
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.data.tables.table import MAX_CELL_CHARACTERS, ColumnRequest, Row, Table, peek, pluralize
from ipu_t5.data.tables.templates import Column, Template, is_column_index

INPUT_NAMES = {
    "inputs", "input", "source", "src", "text", "sentence", "question", "prompt", "instruction", "query",
    "article", "document", "review", "tweet", "body", "content", "comment", "message",
}  # fmt: skip
TARGET_NAMES = {
    "targets", "target", "tgt", "output", "outputs", "label", "labels", "class", "category", "sentiment",
    "answer", "completion", "response", "summary", "highlights", "translation",
}  # fmt: skip

_PRINTABLE = (str, numbers.Number, np.bool_, datetime.date, datetime.time)


def normalize_name(name: str) -> str:
    """A column's name without case or the way that words are set apart: " Review Text" equals "review_text"."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def column_positions(name: str, columns: Sequence[str]) -> list[int]:
    """The positions of the columns named `name` exactly, or failing that, once normalized."""
    exact = [index for index, column in enumerate(columns) if column == name]
    return exact or [index for index, column in enumerate(columns) if normalize_name(column) == normalize_name(name)]


def is_common_name(cell: str) -> bool:
    """Whether a cell is a common name for a column, such as "text" or "label"."""
    words = normalize_name(cell).split()
    return 0 < len(words) <= 2 and all(word in INPUT_NAMES or word in TARGET_NAMES or word == "id" for word in words)


def default_columns(columns: Sequence[str]) -> tuple[int, int] | None:
    """The inputs and targets columns of a table whose user named neither."""
    for names in (("inputs", "targets"), ("input", "target"), ("text", "attribute")):
        inputs, targets = (column_positions(name, columns) for name in names)
        if len(inputs) == len(targets) == 1:
            return inputs[0], targets[0]
    if len(columns) != 2:
        return None
    first, second = map(normalize_name, columns)
    is_reversed = first not in INPUT_NAMES and second not in TARGET_NAMES
    return (1, 0) if is_reversed and (first in TARGET_NAMES or second in INPUT_NAMES) else (0, 1)


class _Field(NamedTuple):
    """Where a template's field is in each row."""

    label: Column
    position: int
    path: tuple[str, ...] = ()  # Into a nested value, as in "answers.text.0".


class _DeadEnd(NamedTuple):
    """The point at which a path into a nested value leads no further."""

    parent: Any
    step: str


def select_rows(table: Table, request: ColumnRequest) -> Iterator[Row]:
    """Yields the texts that `request` asks for, from each row of the table."""
    head, rows = peek(row for row in table.rows if row[1] or request.keep_blank_rows)
    blank = ("",) * len(request.columns)
    if not head:
        return
    templates = _templates(table, request, f"{table.name}, {table.unit} {head[0][0]}")
    labels = list(dict.fromkeys(label for template in templates for label in template.fields))
    fields = [_find(label, table) for label in labels]
    fillers = [template.format_string([*map(labels.index, template.fields)]).format for template in templates]
    missing = request.options.missing
    gaps = first_gap = 0
    found: set[Column] = set()  # The nested fields that some row has.
    dead_ends: dict[Column, tuple[int, _DeadEnd]] = {}
    for number, cells in rows:
        if not cells or (request.keep_blank_rows and all(_is_blank(cells[field.position]) for field in fields)):
            yield blank
            continue
        texts = []
        for label, position, path in fields:
            value = cells[position]
            if path:
                value = _follow(value, path)
                if isinstance(value, _DeadEnd):
                    if value.parent is not None:
                        dead_ends.setdefault(label, (number, value))
                    value = None
                else:
                    found.add(label)
            if type(value) is not str or not value.isascii() or len(value) > MAX_CELL_CHARACTERS:
                try:
                    value = _text(value, label, missing)
                except UserError as error:
                    raise UserError(f"{table.name}, {table.unit} {number}: column {label!r} {error}") from None
            texts.append(value)
        if not all(map(str.strip, texts)):
            gaps += 1
            first_gap = first_gap or number
            if missing == "skip":
                continue
        yield tuple([fill(*texts) for fill in fillers])
    for label, (number, (parent, step)) in dead_ends.items():
        if label not in found:  # `missing` is for gaps, and mustn't hide a mistyped name.
            hint = did_you_mean(step, map(str, parent)) if isinstance(parent, Mapping) else ""
            raise UserError(
                f"{table.name}: no row has {label!r}. At {table.unit} {number}, {parent!r:.80} has no part {step!r}. "
                f"Name a part that it has, or the column alone if it is text.{hint}"
            )
    place = f"{pluralize(gaps, 'row')} with an empty cell, the first at {table.unit} {first_gap}"
    if gaps and missing == "skip":
        request.note(f"{table.name}: left out {place}.")
    elif gaps and not missing and not request.keep_blank_rows:  # It may well be a title, a total or a row of units.
        request.note(f"{table.name}: kept {place}. Set missing='empty' to confirm that, or missing='skip'.")


def _templates(table: Table, request: ColumnRequest, place: str) -> list[Template]:
    """A template for each role, with the default column for any that the user left open."""
    open_roles = [role for role in request.columns if role not in request.templates]
    if not open_roles:
        return list(request.templates.values())
    if len(request.columns) == 1:
        usual: Sequence[int] = [0] if len(table.columns) == 1 else column_positions(open_roles[0], table.columns)
    else:
        usual = default_columns(table.columns) or ()
    chosen = {role: position for role, position in zip(request.columns, usual) if role in open_roles}
    taken = {_find(label, table).position for label in request.fields}
    if len(usual) != len(request.columns) or taken & set(chosen.values()):
        roles = " and ".join(open_roles)
        if any(table.columns):
            raise UserError(f"{table.name} has the columns {list(table.columns)!r:.300}. Set {roles} to choose.")
        hint = " If each line is one text, set format='lines'." if len(request.columns) == 1 else ""
        raise UserError(
            f"{place} has {len(table.columns)} fields. Set {roles} to choose among them, by position from 0 or by "
            f"a header's names.{hint}"
        )
    names = {role: table.columns[position] for role, position in chosen.items()}
    if len(names) > 1 and any(
        name and normalize_name(name) not in INPUT_NAMES | TARGET_NAMES for name in names.values()
    ):
        request.note(f"{table.name}: took the columns to be {names}. Set {' and '.join(names)} to choose.")
    return [request.templates.get(role) or Template(chosen[role], role) for role in request.columns]


def _find(label: Column, table: Table) -> _Field:
    columns = table.columns
    parts = label.split(".") if isinstance(label, str) else []
    for length in range(len(parts), 0, -1):  # A name may have dots of its own.
        found = column_positions(".".join(parts[:length]), columns)
        if len(found) > 1:
            raise UserError(f"{table.name} has {label!r} at the positions {found}. Rename one, or give its position.")
        if found:
            return _Field(label, found[0], tuple(parts[length:]))
    if is_column_index(label):
        if int(label) < len(columns):
            return _Field(label, int(label))
        raise UserError(f"{table.name} has no column {label}: it has {len(columns)}, and positions count from 0.")
    if not any(columns):
        raise UserError(f"{table.name} has no column names. Give {label!r} as a position, or set header to a list.")
    hint = did_you_mean(str(label), columns)
    if table.unit == "line":
        hint += " If those aren't names, set header to a list of some, or to the header's number."
    raise UserError(f"{table.name} has no column {label!r}. Use one of {list(columns)!r:.300}.{hint}")


def _follow(value: Any, path: tuple[str, ...]) -> Any:
    for step in path:
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(value, (list, tuple, np.ndarray)) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            is_empty_list = isinstance(value, (list, tuple, np.ndarray)) and not len(value)
            return _DeadEnd(None if is_empty_list else value, step)  # Like a null, it says nothing against the path.
    return value


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else _is_null(value)


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, _PRINTABLE) and value != value)  # NaN is how pandas says "missing".


def _text(value: Any, label: Column, missing: str | None) -> str:
    """A cell as text. Its errors finish a sentence that the caller begins."""
    if _is_null(value):
        if missing in ("skip", "empty"):
            return ""
        raise UserError("has no value. Fill it in, or set missing='skip' or missing='empty'.")
    if isinstance(value, (Mapping, list, tuple, np.ndarray)):
        step = next(iter(value), "key") if isinstance(value, Mapping) else 0
        raise UserError(f"holds {value!r:.80}, which isn't text. Name a part of it, as in '{label}.{step}'.")
    if not isinstance(value, (bytes, *_PRINTABLE)):
        raise UserError(f"holds {value!r:.80}, which isn't text. Make it a string.")
    try:
        text = value.decode() if isinstance(value, bytes) else str(value)
        text.encode()
    except UnicodeError:
        raise UserError(f"holds {value!r:.80}, which isn't valid Unicode. Mend it, or remove the row.") from None
    if len(text) > MAX_CELL_CHARACTERS:
        raise UserError(f"is over the limit of {MAX_CELL_CHARACTERS:,} characters. Split it into several examples.")
    return text
