"""Reading what is stored as Arrow's columns: Parquet and Feather files, Arrow tables and Hugging Face datasets."""

from __future__ import annotations

import contextlib
import json
from typing import IO, Any, Callable, Iterable, Iterator, Sequence

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.input_files import InputFile
from ipu_t5.data.tables.table import ColumnRequest, NumberedCells, Table, check_rows

_BATCH_ROWS = 1024
_PARQUET_BATCH_ROWS = 64  # A value that is stored once is copied for each row of a batch, before it can be measured.

Batches = Callable[[Sequence[int]], Iterable[Any]]  # Given positions, batches that have at least those columns.


def parquet_table(file: InputFile, request: ColumnRequest) -> Table:
    """Opens a Parquet file, of which only the columns that are used are read."""
    with _opened(file, "Parquet") as stream:
        parquet = pyarrow.parquet.ParquetFile(stream)
        schema, metadata = parquet.schema_arrow, parquet.metadata
    check_rows(file.name, metadata.num_rows)
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]

    def batches(positions: Sequence[int]) -> Iterator[Any]:
        names = list(dict.fromkeys(schema.names[position] for position in positions))
        stored = [n for n in range(metadata.num_columns) if metadata.schema.column(n).path.split(".")[0] in names]
        file.check_expanded_size(sum(group.column(n).total_uncompressed_size for group in groups for n in stored))
        with _opened(file, "Parquet") as stream:
            parquet = pyarrow.parquet.ParquetFile(stream, metadata=metadata, buffer_size=1 << 20, pre_buffer=False)
            yield from _within_limits(file, parquet.iter_batches(_PARQUET_BATCH_ROWS, columns=names, use_threads=False))

    return _table(file.name, schema, batches, request)


def feather_table(file: InputFile, request: ColumnRequest) -> Table:
    """Opens a Feather file, or the Arrow stream that `datasets` saves. Only the columns that are used are read."""
    is_stream = not file.start.startswith(b"ARROW1")
    open_reader = pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file
    with _opened(file, "Feather") as stream:
        schema = open_reader(stream).schema

    def batches(positions: Sequence[int]) -> Iterator[Any]:
        options = pyarrow.ipc.IpcReadOptions(included_fields=sorted(set(positions)), use_threads=False)
        with _opened(file, "Feather") as stream:
            reader = open_reader(stream, options=options)
            stored = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            yield from _within_limits(file, stored)

    return _table(file.name, schema, batches, request)


def arrow_table(name: str, table: Any, request: ColumnRequest) -> Table:
    """An Arrow table or record batch as a table."""
    return _table(name, table.schema, lambda positions: [table], request)


def dataset_table(name: str, dataset: Any, request: ColumnRequest) -> Table:
    """A Hugging Face dataset as a table. As Arrow, none of its images or sounds is decoded."""
    if dataset.format["type"] == "custom":
        request.doubt(
            f"{name} has a transform, which wouldn't be applied. Apply it with the dataset's map, or drop it with "
            "with_format(None)."
        )
    stored = dataset.with_format("arrow")
    return _table(name, dataset.features.arrow_schema, lambda positions: stored.iter(_BATCH_ROWS), request)


def read_streamed_dataset(dataset: Any) -> pyarrow.Table:
    """Reads a Hugging Face `IterableDataset` into memory, with the names of its ClassLabels."""
    schema = dataset.features.arrow_schema
    parts = list(dataset.with_format("arrow").iter(_BATCH_ROWS)) or [schema.empty_table()]
    return pyarrow.concat_tables(parts).replace_schema_metadata(schema.metadata)


@contextlib.contextmanager
def _opened(file: InputFile, kind: str) -> Iterator[IO[bytes]]:
    with file.open() as stream:
        try:
            yield stream
        except UserError:
            raise
        except (pyarrow.ArrowException, ValueError) as error:
            raise UserError(f"Can't read {file.name} as {kind}: {first_line(error)} Save it again.") from None


def _within_limits(file: InputFile, batches: Iterable[Any]) -> Iterator[Any]:
    size = rows = 0
    for batch in batches:
        size += batch.nbytes
        rows += batch.num_rows
        file.check_expanded_size(size)
        check_rows(file.name, rows)
        yield batch


def _table(name: str, schema: pyarrow.Schema, batches: Batches, request: ColumnRequest) -> Table:
    class_names = {} if request.lenient else _class_names(schema)

    def cells(positions: Sequence[int]) -> Iterator[Sequence[Any]]:
        columns = [schema.names[position] for position in positions]
        for column in columns:
            if schema.names.count(column) > 1:
                raise UserError(f"{name} has several columns named {column!r}. Rename one.")
        for batch in batches(positions):
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                part = batch.slice(start, _BATCH_ROWS)
                yield from zip(*(_values(part.column(column), class_names.get(column)) for column in columns))

    def read(positions: Sequence[int]) -> Iterator[NumberedCells]:
        return enumerate(cells(positions), start=1)

    return Table(name, "row", schema.names, read, schema=schema, batches=batches)


def _class_names(schema: pyarrow.Schema) -> dict[str, dict[int, str]]:
    """The names of each ClassLabel's numbers, by column. `datasets` keeps them in the schema's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (TypeError, KeyError, ValueError):
        return {}
    labels = {column: each for column, each in features.items() if isinstance(each, dict)}
    return {
        column: dict(enumerate(each["names"])) for column, each in labels.items() if each.get("_type") == "ClassLabel"
    }


def _values(column: Any, class_names: dict[int, str] | None) -> Iterable[Any]:
    if class_names and pyarrow.types.is_integer(column.type):
        return map(class_names.get, column.to_pylist())  # -1 is a row without a label.
    if pyarrow.types.is_float32(column.type):  # As a Python float, its 0.1 would be 0.10000000149011612.
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()
