"""Finding the columns that were asked for, and choosing the obvious ones where none were."""

from __future__ import annotations

import itertools
import re
import unicodedata
from typing import Sequence

from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables.table import ColumnRequest, Problem, Table
from ipu_t5.data.tables.templates import Column, Template, is_column_index

INPUT_NAMES = {
    "inputs", "input", "source", "src", "text", "sentence", "question", "prompt", "instruction", "query",
    "article", "document", "review", "tweet", "body", "content", "comment", "message",
}  # fmt: skip
TARGET_NAMES = {
    "targets", "target", "tgt", "output", "outputs", "label", "labels", "class", "category", "sentiment",
    "answer", "completion", "response", "summary", "highlights", "translation",
}  # fmt: skip

_PANDAS_INDEX = {"", "unnamed: 0", "index level 0"}
_ROW_NUMBERS = {*_PANDAS_INDEX, "id", "idx", "index"}
_ORDER_ROWS = 1000  # Enough for each of a few hundred labels to come up again.
_FEW_ROWS = 10
_LABEL_CHARACTERS = 40  # At most, on average.
_SENTENCE_CHARACTERS = 20  # At least, on average.


class NoSuchColumnError(UserError):
    """A name that none of a table's columns has."""


def normalize_name(name: str) -> str:
    """A column's name without case or the way that words are set apart: " Review Text" equals "review_text"."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def column_positions(name: str, columns: Sequence[str]) -> list[int]:
    """The positions of the columns named `name` exactly, or failing that, once normalized."""
    exact = [index for index, column in enumerate(columns) if column == name]
    normal = normalize_name(name)
    return exact or [index for index, column in enumerate(columns) if normalize_name(column) == normal]


def find_column(label: Column, table: Table) -> tuple[int, tuple[str, ...]]:
    """The position of a template's field, and any path into its nested value, as in "answers.text.0"."""
    columns = table.columns
    parts = label.split(".") if isinstance(label, str) else []
    for length in range(len(parts), 0, -1):  # A name may have dots of its own.
        found = column_positions(".".join(parts[:length]), columns)
        if len(found) > 1:
            raise UserError(f"{table.name} has {label!r} at the positions {found}. Rename one, or give its position.")
        if found:
            return found[0], tuple(parts[length:])
    if is_column_index(label):
        if int(label) < len(columns):
            return int(label), ()
        raise UserError(f"{table.name} has no column {label}: it has {len(columns)}, and positions count from 0.")
    if not any(columns):
        raise NoSuchColumnError(
            f"{table.name} has no column names. Give {label!r} as a position, or set {setting('header')} to a list."
        )
    hint = did_you_mean(str(label), columns)
    if table.unit == "line":
        hint += f" If those aren't names, set {setting('header')} to a list of some, or to the header's number."
    raise NoSuchColumnError(f"{table.name} has no column {label!r}. Use one of {list(columns)!r:.300}.{hint}")


def choose_templates(table: Table, request: ColumnRequest) -> dict[str, Template]:
    """A template for each role, with the obvious column for the inputs or targets if the user left them open."""
    open_roles = [role for role in request.columns if role not in request.templates]
    if not open_roles:
        return request.templates
    taken = {find_column(label, table)[0] for label in request.fields}
    usual = _usual_column(table.columns, open_roles[0]) if len(request.columns) == 1 else _usual_pair(table.columns)
    chosen = {role: position for role, position in zip(request.columns, usual) if role in open_roles}
    roles = " and ".join(map(setting, open_roles))
    if len(chosen) < len(open_roles) or taken & set(chosen.values()):
        if any(table.columns):
            raise UserError(f"{table.name} has the columns {list(table.columns)!r:.300}. Set {roles} to choose.")
        hint = f" If each line is one text, set {setting('format', 'lines')}." if len(request.columns) == 1 else ""
        raise UserError(
            f"{table.name} has {len(table.columns)} fields in each {table.unit}. Set {roles} to choose among them, "
            f"by position from 0 or by a header's names.{hint}"
        )
    if len(chosen) == 2:
        inputs, targets = (normalize_name(table.columns[position]) for position in usual)
        if inputs in INPUT_NAMES and targets in _ROW_NUMBERS:
            request.doubt(
                f"{table.name} has the columns {list(table.columns)!r:.300}: texts and their numbers, but no targets. "
                f"Add a column of those, or if it has one, set {roles}."
            )
    if len(chosen) == 2 and not table.is_ordered and _may_be_swapped(table, *usual):
        first, second = (table.columns[position] or position for position in sorted(usual))
        request.doubt(
            f"{table.name}: either column may be the {open_roles[1]}. Set {setting(open_roles[0], second)} and "
            f"{setting(open_roles[1], first)}, or the other way round."
        )
    return {role: request.templates.get(role) or Template(chosen[role], role) for role in request.columns}


def _positions_without(spare: set[str], columns: Sequence[str], wanted: int) -> list[int]:
    """The columns' positions, less those with `spare` names if there are more than are wanted."""
    if len(columns) <= wanted or not any(columns):
        return list(range(len(columns)))
    return [position for position, name in enumerate(columns) if normalize_name(name) not in spare]


def _usual_column(columns: Sequence[str], role: str) -> Sequence[int]:
    candidates = column_positions(role, columns) or _positions_without(_PANDAS_INDEX, columns, 1)
    return candidates if len(candidates) == 1 else ()


def _usual_pair(columns: Sequence[str]) -> Sequence[int]:
    """The positions of the inputs and the targets, by their names or else their order, or none."""
    for names in (("inputs", "targets"), ("input", "target"), ("text", "attribute")):
        inputs, targets = (column_positions(name, columns) for name in names)
        if len(inputs) == len(targets) == 1:
            return inputs[0], targets[0]
    pair = _positions_without(_ROW_NUMBERS, columns, 2)
    if len(pair) != 2:
        return ()
    first, second = (normalize_name(columns[position]) for position in pair)
    is_reversed = first not in INPUT_NAMES and second not in TARGET_NAMES
    return pair[::-1] if is_reversed and (first in TARGET_NAMES or second in INPUT_NAMES) else pair


def _may_be_swapped(table: Table, inputs: int, targets: int) -> bool:
    """Whether the cells speak against this order, or fail to back one that rests on a single name."""
    input_name, target_name = normalize_name(table.columns[inputs]), normalize_name(table.columns[targets])
    if input_name in INPUT_NAMES and (target_name in TARGET_NAMES or target_name == "attribute"):
        return False
    head = itertools.islice(table.read([inputs, targets]), _ORDER_ROWS)
    rows = [cells for _, cells in head if cells and not isinstance(cells, Problem)]
    first, second = ([str(cells[side]) for cells in rows] for side in (0, 1))
    return _are_labels(first, of=second) if inputs < targets else not _are_labels(second, of=first)


def _are_labels(cells: list[str], of: list[str]) -> bool:
    """Whether one column's cells are short and recur, beside longer ones that mostly don't."""
    size, other_size = sum(map(len, cells)), sum(map(len, of))
    if size > _LABEL_CHARACTERS * len(cells) or size * 3 >= other_size * 2:
        return False
    if len(set(cells)) * 3 <= len(set(of)) * 2:
        return True
    # Lone words beside sentences need less: one repeat, or too few rows to expect one.
    are_words = not any(" " in cell.strip() for cell in cells) and other_size > _SENTENCE_CHARACTERS * len(of)
    return are_words and size * 2 < other_size and len(set(cells)) < max(len(set(of)), _FEW_ROWS)
