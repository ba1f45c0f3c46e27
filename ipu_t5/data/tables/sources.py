"""Sources of rows, such as files, globs, lists and frames: finding their files, and choosing each one's reader."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Sequence, Union

from ipu_t5.core.checks import PathLike, local_path
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean
from ipu_t5.core.input_files import InputFile, uncompressed_suffix
from ipu_t5.data.tables import records
from ipu_t5.data.tables.csv_files import delimited_table, lines_table, stripped_lines
from ipu_t5.data.tables.json_files import json_table
from ipu_t5.data.tables.rows import select_rows
from ipu_t5.data.tables.table import FORMATS, MAX_ROWS, ColumnRequest, NumberedCells, Options, Row, Table, check_rows

Source = Union[PathLike, Iterable[Any]]

_SUFFIXES = {**{f".{name}": name for name in FORMATS}, ".tab": "tsv", ".ndjson": "jsonl", ".arrow": "feather"}
_SIGNATURES = {b"PAR1\x15": "parquet", b"ARROW1\0": "feather", b"PK\x03\x04": "xlsx"}
_UNREADABLE = {
    rb"\xd0\xcf\x11\xe0": "an old or locked Excel file",
    rb"PK\x03\x04.{26}mimetype": "an OpenDocument file",
    rb".{257}ustar[\0 ]+(00|\0)": "a tar archive",
    rb"FEA1\0": "in the first Feather format",
}
_JSON_START = re.compile(rb'(\[\s*)?\{\s*"')
_WILDCARD = re.compile(r"[*?[]")
_ENDED = object()


def resolve_source(source: Any, lists_name_files: bool = True) -> Any:
    """A source with its paths made absolute and its iterators read, so that a later `chdir` can't change it."""
    if isinstance(source, (str, os.PathLike)):
        return local_path(source).absolute()
    if records.is_dataset(source) or records.is_arrow_table(source):
        return source
    if records.is_frame(source):
        return source.copy()
    if hasattr(source, "with_format") and getattr(source, "features", None):  # A streamed Hugging Face dataset.
        from ipu_t5.data.tables.arrow_files import read_streamed_dataset  # Loads pyarrow.

        return read_streamed_dataset(source)
    if hasattr(source, "to_pylist"):  # One of Arrow's columns.
        return source.to_pylist()
    if isinstance(source, bytes) or not isinstance(source, Iterable) or (isinstance(source, Mapping) and not source):
        raise UserError(f"A source must be a file, a list of rows, a frame or a dataset, not {source!r:.80}.")
    if isinstance(source, Mapping):
        return {str(name): resolve_source(column, lists_name_files=False) for name, column in source.items()}
    items = list(source)
    kinds = (str, os.PathLike) if lists_name_files else os.PathLike
    return [resolve_source(item) for item in items] if all(isinstance(item, kinds) for item in items) else items


def is_on_disk(source: Any) -> bool:
    """Whether a resolved source is only files."""
    if isinstance(source, (dict, list)):
        return bool(source) and all(map(is_on_disk, source.values() if isinstance(source, dict) else source))
    return isinstance(source, Path)


def files_of(source: Any) -> list[Path]:
    """The files of a resolved source that is on disk, with its globs expanded."""
    if not isinstance(source, Path):
        return [file for part in (source.values() if isinstance(source, dict) else source) for file in files_of(part)]
    # Unlike pathlib, os.path doesn't fail on a name that is too long, or in a forbidden folder.
    if os.path.isdir(source):  # noqa: PTH112
        raise NotFoundError(f"There is no file {source}, only a folder. Name its files, as in {source / '*.csv'}.")
    if os.path.exists(source):  # noqa: PTH110
        return [source]
    folder = next(parent for parent in source.parents if os.path.isdir(parent))  # noqa: PTH112
    pattern = str(source.relative_to(folder))
    if not _WILDCARD.search(pattern):
        hint = did_you_mean(source.name, (entry.name for entry in folder.glob("*")))
        raise NotFoundError(f"There is no file {source}.{hint or ' Check the path.'}")
    # macOS and Excel leave hidden and lock files beside the real ones.
    found = folder.glob(re.sub(r"\*\*(?!/)|(?<=[^/])\*\*", "*", pattern))
    files = sorted(file for file in found if file.is_file() and not file.name.startswith((".", "~$")))
    if not files:
        raise NotFoundError(f"No file matches {source}. Check the pattern.")
    return files


def read_rows(source: Any, request: ColumnRequest, name: str) -> Iterator[Row]:
    """Streams the texts of a resolved source. Errors use `name` for one that isn't a file."""
    return select_rows(_tables(source, request, name), request)


def open_table(path: Path, request: ColumnRequest) -> tuple[InputFile, str, Table]:
    """Opens one file. Returns it, its format and its table."""
    file = _open(path, request)
    return file, _detect_format(file, request), _file_table(file, request)


def format_of_name(path: Path) -> str | None:
    """The format that a file's name stands for, compressed or not, if any."""
    return _SUFFIXES.get(uncompressed_suffix(path.name))


def holds_plain_texts(source: Any, options: Options) -> bool:
    """Whether a resolved source is a list of texts, or files with one to a line, and so has no columns to name."""
    if not is_on_disk(source):
        return isinstance(source, list) and all(isinstance(item, str) for item in source)
    request = ColumnRequest({"inputs": None}, options, quiet=True)
    are_lines = (_detect_format(_open(path, request), request) == "lines" for path in files_of(source))
    return not isinstance(source, dict) and not options.pattern and all(are_lines)


def _tables(source: Any, request: ColumnRequest, name: str) -> Iterator[Table]:
    if isinstance(source, dict):
        yield _side_by_side(source, request, name)
    elif is_on_disk(source):
        for path in files_of(source):
            yield _file_table(_open(path, request), request)
    elif records.is_frame(source):
        yield records.frame_table(name, source)
    elif isinstance(source, list):
        table = records.records_table(name, "row", lambda: source, request)
        yield table._replace(is_ordered=not any(table.columns))
    else:
        from ipu_t5.data.tables.arrow_files import arrow_table, dataset_table  # Loads pyarrow.

        yield (dataset_table if records.is_dataset(source) else arrow_table)(name, source, request)


def _open(path: Path, request: ColumnRequest) -> InputFile:
    return InputFile(path, request.options.encoding, request.quiet)


def _file_table(file: InputFile, request: ColumnRequest) -> Table:
    kind = _detect_format(file, request)
    if kind in ("parquet", "feather"):
        from ipu_t5.data.tables.arrow_files import feather_table, parquet_table  # Loads pyarrow.

        return (parquet_table if kind == "parquet" else feather_table)(file, request)
    if kind == "xlsx":
        from ipu_t5.data.tables.excel_files import workbook_table  # Loads openpyxl.

        return workbook_table(file, request)
    if file.size > MAX_ROWS:
        check_rows(file.name, sum(chunk.count(b"\n") for chunk in file.chunks()))
    if kind in ("json", "jsonl"):
        return json_table(file, request, is_named_lines=kind == "jsonl")
    if kind == "lines":
        return lines_table(file, request)
    return delimited_table(file, request, default_separator="," if kind == "csv" else "\t")


def _detect_format(file: InputFile, request: ColumnRequest) -> str:
    options = request.options
    for signature, kind in _UNREADABLE.items():
        if re.match(signature, file.start, re.DOTALL):
            raise UserError(f"{file.name} is {kind}, which can't be read. Save the table in it as CSV or xlsx.")
    signed = next((kind for signature, kind in _SIGNATURES.items() if file.start.startswith(signature)), None)
    if known := options.format or ("lines" if options.pattern else signed or _SUFFIXES.get(file.suffix)):
        return known
    wants_whole_lines = len(request.columns) == 1 and {*map(str, request.fields)} <= {"0"}
    if wants_whole_lines and not options.separator and options.header is None:
        return "lines"
    return "json" if _JSON_START.match(file.start) and b"\t" not in file.start else "tsv"


def _side_by_side(columns: Mapping[str, Any], request: ColumnRequest, name: str) -> Table:
    """Joins line-aligned columns into rows. Each is a list, or a file with a line for each row."""
    files = {
        key: [_open(path, request) for path in files_of(each)] for key, each in columns.items() if is_on_disk(each)
    }

    def values(key: str) -> Iterable[Any]:
        return (text for file in files[key] for text in stripped_lines(file, request)) if key in files else columns[key]

    def read(positions: Sequence[int]) -> Iterator[NumberedCells]:
        for number, cells in enumerate(itertools.zip_longest(*map(values, columns), fillvalue=_ENDED), start=1):
            filled = [cell is not _ENDED and (not isinstance(cell, str) or cell != "") for cell in cells]
            if any(filled) and any(cell is _ENDED for cell in cells):
                labels = [str(column) if isinstance(column, Path) else repr(key) for key, column in columns.items()]
                short = next(label for label, cell in zip(labels, cells) if cell is _ENDED)
                raise UserError(
                    f"{name}: {labels[filled.index(True)]} has a line {number}, but {short} ends before it. "
                    "Give each the same number of lines."
                )
            yield number, [cells[position] for position in positions] if any(filled) else None

    return Table(name, "line", list(columns), read)
