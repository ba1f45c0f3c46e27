"""Reading JSON and JSON Lines, each of which is often saved under the other's name."""

from __future__ import annotations

import json
from typing import Any, Iterator

from ipu_t5.core.errors import UserError
from ipu_t5.data.tables.encodings import File
from ipu_t5.data.tables.records import BLANK, records_table
from ipu_t5.data.tables.table import MAX_JSON_CHARACTERS, MAX_NESTING, ColumnRequest, Table, peek


class _Object(dict):
    """A JSON object that refuses a repeated key, and whose booleans read as JSON spells them."""

    def __init__(self, pairs: list[tuple[str, Any]]):
        super().__init__((key, _as_typed(value)) for key, value in pairs)
        if len(self) < len(pairs):
            keys = [key for key, _ in pairs]
            raise KeyError(next(key for key, other in zip(keys, [*self, None]) if key != other))


# Numbers stay as they were typed: 1.0, 1.10 and 1e3. NaN is how pandas writes "missing".
_DECODER = json.JSONDecoder(
    parse_float=str,
    parse_int=str,
    parse_constant={"Infinity": "Infinity", "-Infinity": "-Infinity"}.get,
    object_pairs_hook=_Object,
    strict=False,
)


def json_table(file: File, request: ColumnRequest, is_named_lines: bool) -> Table:
    """Opens a JSON or JSON Lines file, going by its content where that belies its name."""
    head, _ = peek((line.strip() for line in file.lines() if line.strip()), 2)
    if not head or (len(head) == 2 and _is_whole(head[0])) or (is_named_lines and not _opens_document(head[0])):
        return records_table(file.name, "line", _lines(file), request)
    records = _records(_parse(_whole_text(file), file.name, 1), file.name, request)
    return records_table(file.name, "record", enumerate(records, start=1), request)


def _lines(file: File) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), start=1):
        yield number, _parse(line.rstrip(), file.name, number) if line.strip() else BLANK


def _opens_document(line: str) -> bool:
    return line in ("[", "{") or (line.startswith("[") and line[1:].lstrip().startswith(("{", "[")))


def _is_whole(line: str) -> bool:
    try:
        _DECODER.decode(line)
    except (ValueError, KeyError, RecursionError):
        return False
    return True


def _whole_text(file: File) -> str:
    lines = []
    size = 0
    for line in file.lines():
        lines.append(line)
        size += len(line)
        if size > MAX_JSON_CHARACTERS:
            raise UserError(
                f"{file.name} is over the limit of {MAX_JSON_CHARACTERS:,} characters for one JSON document. "
                "Save it as JSON Lines, which can be of any size."
            )
    return "".join(lines)


def _parse(text: str, name: str, line: int) -> Any:
    try:
        value = _DECODER.decode(text)
        is_too_deep = text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise UserError(
            f"{name}, line {line + error.lineno - 1}, column {error.colno} isn't valid JSON: {error.msg}, "
            f"near {near!r}. Mend it. JSON has double quotes, no comments, and no comma after a last item."
        ) from None
    except KeyError as error:
        raise UserError(f"{name}, from line {line}: an object has the key {error} twice. Remove one.") from None
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise UserError(f"{name}, from line {line}: nested beyond the limit of {MAX_NESTING} levels. Flatten it.")
    return _as_typed(value)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in children for item in items if isinstance(item, (dict, list))]
    return bool(level)


def _as_typed(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    return json.dumps(value) if isinstance(value, bool) else value


def _records(document: Any, name: str, request: ColumnRequest) -> list[Any]:
    """Finds the rows in a list, under one key as in {"data": [...]}, or spread over columns as pandas saves them."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    lists = [key for key, value in document.items() if value and isinstance(value, list) and isinstance(value[0], dict)]
    if len(lists) > 1:
        raise UserError(f"{name} has lists of records under {lists!r:.100}. Save each in a file of its own.")
    if lists and not any(field in document for field in request.names):
        return document[lists[0]]
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row)) for row in zip(*values)]
    if values and all(isinstance(value, dict) and all(map(str.isdecimal, value)) for value in values):
        numbers = dict.fromkeys(number for value in values for number in value)
        return [{key: value.get(number) for key, value in document.items()} for number in numbers]
    return [document]
