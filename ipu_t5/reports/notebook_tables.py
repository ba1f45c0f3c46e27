"""Lists of results that a notebook shows as tables."""

from __future__ import annotations

import html
import numbers
from typing import Any, Dict, List, Mapping

_MAX_COLUMNS = 12  # A wider table is turned on its side.
_MAX_ROWS = 30
_ROWS_AT_EACH_END = 5


class Results(List[Dict[str, Any]]):
    """A plain list of dicts, which a notebook shows as a table: of a long one, the first and last rows."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Results(found) if isinstance(index, slice) else found

    def _repr_html_(self) -> str | None:
        if not self or not all(isinstance(row, Mapping) for row in self):
            return None
        columns = list(dict.fromkeys(name for row in self for name in row))
        is_long = len(self) > _MAX_ROWS
        gap = dict.fromkeys(columns, "…")
        rows = [*self[:_ROWS_AT_EACH_END], gap, *self[-_ROWS_AT_EACH_END:]] if is_long else self
        cells = [columns, *([row.get(name, "") for name in columns] for row in rows)]
        if len(columns) > max(_MAX_COLUMNS, len(rows)):
            cells = list(map(list, zip(*cells)))
        head, body = _row("th", cells[0]), "".join(_row("td", values) for values in cells[1:])
        count = f"<p>{len(self):,} rows</p>" if is_long else ""
        # The classes keep MathJax from typesetting what stands between two dollar signs.
        table = f'<table class="dataframe tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody>'
        return f"{table}</table>{count}"


def format_value(value: Any) -> str:
    """A value as people read it: numbers to four significant digits or two decimals, whichever says more."""
    if value is None:
        return "undefined"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return str(value)
    if isinstance(value, numbers.Integral):
        return str(value)
    return f"{float(value):.2f}" if 10 <= abs(float(value)) < 1e9 else f"{float(value):.4g}"


def _row(tag: str, values: list[Any]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(format_value(value))}</{tag}>' for value in values)}</tr>"
