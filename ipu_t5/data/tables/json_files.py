"""Reading JSON and JSON Lines, each of which is often saved under the other's name."""

from __future__ import annotations

import collections
import itertools
import json
from typing import Any, Iterable, Iterator

from ipu_t5.core.errors import UserError
from ipu_t5.core.input_files import InputFile
from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables.columns import INPUT_NAMES, TARGET_NAMES, column_positions, normalize_name
from ipu_t5.data.tables.json_text import JsonLiteral
from ipu_t5.data.tables.records import BLANK, records_table
from ipu_t5.data.tables.table import (
    HEAD_ROWS,
    MAX_JSON_CHARACTERS,
    MAX_NESTING,
    ColumnRequest,
    Problem,
    Table,
    bad_rows_error,
)


class _Object(dict):
    """A JSON object whose booleans read as JSON spells them. A repeated key has a `Problem` for its value."""

    def __init__(self, pairs: list[tuple[str, Any]]):
        super().__init__((key, _as_typed(value)) for key, value in pairs)
        if len(self) < len(pairs):
            for key, count in collections.Counter(key for key, _ in pairs).items():
                if count > 1:
                    self[key] = Problem(f"an object has the key {key!r} twice", "Remove one.")


# Numbers stay as they were typed: 1.0, 1.10 and 1e3. NaN is how pandas writes "missing".
_DECODER = json.JSONDecoder(
    parse_float=JsonLiteral,
    parse_int=JsonLiteral,
    parse_constant={name: JsonLiteral(name) for name in ("Infinity", "-Infinity")}.get,
    object_pairs_hook=_Object,
    strict=False,
)


def json_table(file: InputFile, request: ColumnRequest, is_named_lines: bool) -> Table:
    """Opens a JSON or JSON Lines file, going by its content where that belies its name."""
    pieces = (piece.lstrip("\ufeff").strip() for _, piece in file.pieces(strict=False))
    head = list(itertools.islice(filter(None, pieces), 2))
    is_lines = len(head) == 2 and not isinstance(_parse(head[0])[1], Problem)
    if not head or is_lines or (is_named_lines and not _opens_document(head[0])):
        return records_table(file.name, "line", lambda: _lines(file), request)
    line, document = _parse(_whole_text(file))
    if isinstance(document, Problem):
        raise bad_rows_error(file.name, "line", [(line, document)])
    records = _records(document, file.name, request)
    return records_table(file.name, "record", lambda: records, request)


def _lines(file: InputFile) -> Iterator[Any]:
    return (_parse(line.rstrip())[1] if line.strip() else BLANK for line in file.lines(strict=False))


def _opens_document(line: str) -> bool:
    return line in ("[", "{") or (line.startswith("[") and line[1:].lstrip().startswith(("{", "[")))


def _whole_text(file: InputFile) -> str:
    pieces = []
    size = 0
    for _, piece in file.pieces(strict=False):
        pieces.append(piece)
        size += len(piece)
        if size > MAX_JSON_CHARACTERS:
            raise UserError(
                f"{file.name} is over the limit of {MAX_JSON_CHARACTERS:,} characters for one JSON document. "
                "Save it as JSON Lines, which can be of any size."
            )
    return "".join(pieces).lstrip("\ufeff")


def _parse(text: str) -> tuple[int, Any]:
    """Returns 1 and the text's value, or the line of a `Problem` and the problem."""
    try:
        value = _DECODER.decode(text)
        is_too_deep = text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20]
        return error.lineno, Problem(
            f"column {error.colno} isn't valid JSON: {error.msg}, near {near!r}",
            "Mend it. JSON has double quotes, no comments, and no comma after a last item.",
        )
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        return 1, Problem(f"nested beyond the limit of {MAX_NESTING} levels", "Flatten it.")
    return 1, _as_typed(value)


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, (dict, list)) else []
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in children for item in items if isinstance(item, (dict, list))]
    return bool(level)


def _as_typed(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    return JsonLiteral(json.dumps(value)) if isinstance(value, bool) else value


def _records(document: Any, name: str, request: ColumnRequest) -> list[Any]:
    """Finds the rows: in a list, under one key as in {"data": [...]}, or in any of pandas' orientations."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    for value in values:
        if isinstance(value, Problem):
            raise UserError(f"{name}: {value}. {value.remedy}")
    are_lists = bool(values) and all(isinstance(value, list) for value in values)
    if are_lists and document.keys() - {"index", "index_names", "column_names"} == {"columns", "data"}:
        # orient="split" or "tight"
        columns = [*map(str, document["columns"])]
        fits = (isinstance(row, list) and len(row) == len(columns) for row in document["data"])
        return [_Object([*zip(columns, row)]) if fit else row for row, fit in zip(document["data"], fits)]
    lists = [key for key, value in document.items() if value and isinstance(value, list) and isinstance(value[0], dict)]
    if len(lists) > 1:
        raise UserError(f"{name} has lists of records under {lists!r:.100}. Save each in a file of its own.")
    if lists and not any(name in document or name.split(".")[0] in document for name in request.names):
        return document[lists[0]]
    if are_lists and all(len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row)) for row in zip(*values)]
    if not values or not all(isinstance(value, dict) for value in values):
        return [document]
    outer, inner = (_likeness_to_columns(keys, request) for keys in (document, values[0]))
    if inner > outer:  # orient="index"
        return values
    if outer > inner and _names_whole_columns(values, request):  # orient="columns"
        rows = dict.fromkeys(row for value in values for row in value)
        return [{key: value.get(row) for key, value in document.items()} for row in rows]
    if outer == inner and not request.names:
        raise UserError(
            f"{name} may have a key for each row or for each column, as pandas' orient='index' and 'columns' do. "
            f"Set {' and '.join(map(setting, request.columns))} by name, or save it with orient='records'."
        )
    return [document]


def _names_whole_columns(values: list[dict[str, Any]], request: ColumnRequest) -> bool:
    """Whether these are columns, and not the nested values of a lone record, which a name such as "a.b" looks into."""
    return all(map(str.isdecimal, values[0])) or not any("." in name for name in request.names)


def _likeness_to_columns(keys: Iterable[str], request: ColumnRequest) -> tuple[bool, ...]:
    """How much these keys look like the names of columns, and not of rows. The strongest sign comes first."""
    head = list(itertools.islice(keys, HEAD_ROWS))
    are_asked_for = any(column_positions(each, head) for name in request.names for each in (name, name.split(".")[0]))
    are_usual = any(normalize_name(key) in INPUT_NAMES | TARGET_NAMES for key in head)
    return are_asked_for, not all(map(str.isdecimal, head)), are_usual
