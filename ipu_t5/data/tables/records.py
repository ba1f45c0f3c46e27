"""Reading rows that are already Python's values: lists, JSON's records and pandas frames."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables.headers import are_usual_names, has_names
from ipu_t5.data.tables.table import HEAD_ROWS, ColumnRequest, NumberedCells, Problem, Table

BLANK = object()  # In place of a record, for a blank line.


def records_table(name: str, unit: str, records: Callable[[], Iterable[Any]], request: ColumnRequest) -> Table:
    """A table of dicts, tuples or lone texts. The first few say what the columns are."""
    good = (each for each in enumerate(records(), start=1) if each[1] is not BLANK and not isinstance(each[1], Problem))
    head = dict(itertools.islice(good, HEAD_ROWS))
    sample = list(head.values())
    header = 0
    are_dicts = bool(sample) and isinstance(sample[0], Mapping)
    keys = _keys(sample, (record for _, record in good), request.names) if are_dicts else []
    if not sample:
        columns = []
    elif are_dicts or hasattr(sample[0], "_fields"):
        columns = [str(key) for key in (keys if are_dicts else sample[0]._fields)] or [""]
    elif isinstance(request.options.header, list):
        columns = request.options.header
    elif header := _header_number(head, request):
        columns = [str(cell).strip() for cell in _cells(head[header])]
    else:
        columns = [""] * max(len(_cells(sample[0])), min(len(request.columns), 2))

    def read(positions: Sequence[int]) -> Iterator[NumberedCells]:
        for number, record in itertools.islice(enumerate(records(), start=1), header, None):
            if record is BLANK:
                yield number, None
            elif isinstance(record, Problem):
                yield number, record
            elif are_dicts and isinstance(record, Mapping):
                yield number, [record.get(keys[position]) if keys else None for position in positions]
            elif not are_dicts and len(cells := _cells(record)) == len(columns):
                yield number, [cells[position] for position in positions]
            else:
                shape = "be a dict, as the first is" if are_dicts else f"have {len(columns)} fields"
                yield number, Problem(f"it should {shape}, but is {record!r:.80}", "Mend it or remove it.")

    return Table(name, unit, columns, read)


def _keys(first: list[Any], later: Iterator[Any], names: Sequence[str]) -> list[Any]:
    """The keys of the first records, and of a later one for each of `names` that those lack."""
    keys = dict.fromkeys(key for record in first if isinstance(record, Mapping) for key in record)

    def lacking(wanted: Sequence[str], own: Iterable[Any]) -> list[str]:
        columns = [*map(str, own)]
        return [name for name in wanted if not any(has_names(columns, [x]) for x in (name, name.split(".")[0]))]

    names = lacking(names, keys)
    for record in later if names else ():
        if isinstance(record, Mapping) and not record.keys() <= keys.keys() and lacking(names, record) != names:
            keys.update(dict.fromkeys(record))
            if not (names := lacking(names, record)):
                break
    return list(keys)


def _header_number(head: Mapping[int, Any], request: ColumnRequest) -> int:
    """The number of the row that names the columns, as the first from `csv.reader` does, or 0 if none does."""
    given = request.options.header
    number, first = next(iter(head.items()))
    if request.lenient or given is False or isinstance(first, (str, bytes)):
        return 0
    if isinstance(given, int):
        if given is not True and given not in head:
            raise UserError(f"There is no row {given}. Set {setting('header')} to the header's number, from 1.")
        return number if given is True else given
    cells = [*map(str, _cells(first))]
    if request.names:
        return number if has_names(cells, request.names) else 0
    is_named = [are_usual_names([*map(str, _cells(row))]) for row in head.values()]
    return number if is_named[0] and len(head) > 2 and not any(is_named[1:]) else 0


def frame_table(name: str, frame: Any) -> Table:
    """A pandas frame as a table."""

    def read(positions: Sequence[int]) -> Iterator[NumberedCells]:
        # By column, since `itertuples` would widen a float32's 0.1 to 0.10000000149011612.
        return enumerate(zip(*(_values(frame.iloc[:, position]) for position in positions)), start=1)

    return Table(name, "row", [str(column) for column in frame.columns], read)


def is_frame(source: object) -> bool:
    """Whether it looks like a pandas frame. pandas needn't be installed."""
    return hasattr(source, "itertuples") and hasattr(source, "columns")


def is_dataset(source: object) -> bool:
    """Whether it looks like a Hugging Face dataset, which may be larger than memory."""
    return hasattr(source, "_fingerprint") and hasattr(source, "column_names")


def is_arrow_table(source: object) -> bool:
    """Whether it looks like an Arrow table or record batch."""
    return hasattr(source, "to_pylist") and hasattr(source, "schema")


def _values(series: Any) -> Iterator[Any]:
    return (None if gap else cell for cell, gap in zip(series.array, series.isna()))


def _cells(record: Any) -> Sequence[Any]:
    is_one_value = isinstance(record, (str, bytes, Mapping)) or not hasattr(record, "__len__")
    return [record] if is_one_value else list(record)
