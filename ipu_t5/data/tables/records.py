"""Reading rows that are already values: lists, pandas frames, Hugging Face datasets and Parquet files."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Iterator, Mapping, Sequence

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.data.tables.encodings import File
from ipu_t5.data.tables.table import ColumnRequest, NumberedCells, Table, peek

BLANK = object()  # In place of a record, for a blank line.
_BATCH_ROWS = 1024


def records_table(name: str, unit: str, records: Iterable[tuple[int, Any]], request: ColumnRequest) -> Table:
    """A table of numbered dicts, tuples or lone texts. The first few say what the columns are."""
    head, records = peek(records)
    sample = [record for _, record in head if record is not BLANK]
    keys = list(dict.fromkeys(key for record in sample if isinstance(record, Mapping) for key in record))
    are_dicts = bool(sample) and isinstance(sample[0], Mapping)
    if are_dicts or (sample and hasattr(sample[0], "_fields")):
        columns = [str(key) for key in (keys if are_dicts else sample[0]._fields)]
    elif isinstance(request.options.header, list):
        columns = request.options.header
    else:
        columns = [""] * max(len(_cells(sample[0])) if sample else 0, min(len(request.columns), 2))

    def rows() -> Iterator[NumberedCells]:
        for number, record in records:
            if record is BLANK:
                yield number, ()
            elif are_dicts and isinstance(record, Mapping):
                yield number, [record.get(key) for key in keys]
            elif not are_dicts and len(cells := _cells(record)) == len(columns):
                yield number, cells
            else:
                shape = "be a dict, as the first is" if are_dicts else f"have {len(columns)} fields"
                raise UserError(f"{name}, {unit} {number} should {shape}, but is {record!r:.80}. Mend it or remove it.")

    return Table(name, unit, columns, rows())


def is_frame(source: object) -> bool:
    """Whether it looks like a pandas frame. pandas needn't be installed."""
    return hasattr(source, "itertuples") and hasattr(source, "columns")


def is_dataset(source: object) -> bool:
    """Whether it looks like a Hugging Face dataset, which may be larger than memory."""
    return hasattr(source, "_fingerprint") and hasattr(source, "column_names")


def frame_table(name: str, frame: Any) -> Table:
    """A pandas frame as a table."""
    # By column, since `itertuples` would widen a float32's 0.1 to 0.10000000149011612.
    columns = [[None if gap else cell for cell, gap in zip(each.array, each.isna())] for _, each in frame.items()]
    values = zip(*columns)
    return Table(name, "row", [str(column) for column in frame.columns], enumerate(values, start=1))


def dataset_table(name: str, dataset: Any) -> Table:
    """A Hugging Face dataset as a table, read in batches."""
    batches = dataset.with_format(None).iter(_BATCH_ROWS)
    rows = (zip(*(batch[column] for column in dataset.column_names)) for batch in batches)
    return Table(name, "row", dataset.column_names, enumerate(itertools.chain.from_iterable(rows), start=1))


def parquet_table(file: File) -> Table:
    """Opens a Parquet file, which is read in batches."""
    import pyarrow.parquet

    def names_then_rows() -> Iterator[Any]:
        with file.open() as stream:
            try:
                parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                yield parquet.schema_arrow.names
                for batch in parquet.iter_batches(_BATCH_ROWS, use_threads=False):
                    yield from zip(*map(values, batch.columns))
            except (pyarrow.ArrowException, ValueError) as error:
                raise UserError(f"Can't read {file.name} as Parquet: {first_line(error)} Save it again.") from None

    def values(column: Any) -> Any:
        if pyarrow.types.is_float32(column.type):  # As a Python float, its 0.1 would be 0.10000000149011612.
            return column.to_numpy(zero_copy_only=False)
        return column.to_pylist()

    rows = names_then_rows()
    return Table(file.name, "row", next(rows), enumerate(rows, start=1))


def _cells(record: Any) -> Sequence[Any]:
    is_one_value = isinstance(record, (str, bytes, Mapping)) or not hasattr(record, "__len__")
    return [record] if is_one_value else list(record)
