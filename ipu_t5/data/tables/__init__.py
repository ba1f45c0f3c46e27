"""The one reader of users' data. It loads neither seqio nor TensorFlow.

A source (`sources`) is opened by its format's module as a `Table`, from which `selection` makes the texts that a
`Request` asks for. `store` keeps them, in memory or on disk, for reading in any order.
"""

from ipu_t5.data.tables.row_cache import RowCache
from ipu_t5.data.tables.sources import Source, is_on_disk, read_rows, resolve_source
from ipu_t5.data.tables.table import Options, Request, Row
from ipu_t5.data.tables.templates import Column

__all__ = ["Column", "Options", "Request", "Row", "RowCache", "Source", "is_on_disk", "read_rows", "resolve_source"]
