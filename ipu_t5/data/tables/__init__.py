"""The reader of users' data: CSV, TSV, JSON, Parquet, Excel, lists and frames. It loads neither seqio nor TensorFlow.

`sources.py` has the format's module open a source as a `Table`, from which `rows.py` makes the texts that a
`ColumnRequest` asks for. `row_cache.py` keeps them, in memory or on disk, for reading in any order.
"""

from ipu_t5.data.tables.row_cache import RowCache
from ipu_t5.data.tables.sources import Source, is_on_disk, read_rows, resolve_source
from ipu_t5.data.tables.table import ColumnRequest, Options, References, Row
from ipu_t5.data.tables.templates import Column

__all__ = [
    "Column",
    "ColumnRequest",
    "Options",
    "References",
    "Row",
    "RowCache",
    "Source",
    "is_on_disk",
    "read_rows",
    "resolve_source",
]
