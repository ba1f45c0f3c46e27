"""Templates such as "summarize: {article}", by which a user names the text wanted from each row."""

from __future__ import annotations

import re
from typing import Sequence, Union

from ipu_t5.core.checks import check_int
from ipu_t5.core.errors import UserError

Column = Union[int, str]

# Other braces are text, so that a template can spell JSON with no escapes: {"city": "{city}"}.
_FIELD = re.compile(r'\{([^{}"]+)\}')
_BETWEEN_CELLS = "\x1f\0\x1f"


class Template:
    """A template such as "summarize: {article}", or a lone column's name or position.

    Attributes:
        fields: The names or positions in braces.
        literals: The texts before, between and after them.
        is_column: Whether it is a lone name or position.
    """

    def __init__(self, column: Column, role: str):
        if not isinstance(column, str):
            column = check_int(f"{role}, unless it is a column's name or a template, is a position. It", column, 0)
        elif not column.strip():
            raise UserError(f"{role} is empty. Give a column's name, or a template such as 'summarize: {{article}}'.")
        parts = _FIELD.split(column) if isinstance(column, str) else []
        self.literals: list[str] = parts[::2] if len(parts) > 1 else ["", ""]
        self.fields: list[Column] = [*parts[1::2]] or [column]
        self.is_column = len(parts) < 2
        self._column = column

    def __repr__(self) -> str:
        return repr(self._column)

    @property
    def has_one_field(self) -> bool:
        """Whether it has only one field, perhaps in several places."""
        return len(set(self.fields)) == 1

    @property
    def names_one_column(self) -> bool:
        """Whether it has only one field, and that is a name and not a position."""
        return self.has_one_field and not is_column_index(self.fields[0])

    @property
    def ends_in_its_field(self) -> bool:
        """Whether cutting the end off a text shortens its only field."""
        return len(self.fields) == 1 and not self.literals[-1].strip()

    def fill(self, cells: Sequence[str]) -> FilledText:
        """The text, given a cell for each of `fields`."""
        text = FilledText("".join(literal + cell for literal, cell in zip(self.literals, [*cells, ""])))
        text.template = self
        text.cells = cells
        return text

    def cells_only(self) -> Column:
        """A template with the same fields and none of the words, whose texts `split_cells` can take apart for sure."""
        return self._column if self.is_column else _BETWEEN_CELLS.join(f"{{{field}}}" for field in self.fields)

    def split_cells(self, text: str) -> list[str]:
        """The cells of a text that was made from `cells_only`."""
        return text.split(_BETWEEN_CELLS, len(self.fields) - 1)

    def fitted(self, text: str) -> FilledText | None:
        """The text with its cells, if it has this template's form. Outer spaces don't count."""
        bare = self if self.is_column else Template(str(self._column).strip(), "inputs")
        for template, candidate in ((self, text), (bare, text.strip())):
            if template.match(candidate) is not None:
                return self.fill(template._match_from_the_end(candidate))
        return None

    def _match_from_the_end(self, text: str) -> list[str]:
        """As `match`, for a text that matches, but each field begins where the literal before it last occurs.

        Cutting keeps the start of each field, so a last field survives even if an earlier one has the template's words.
        """
        first, *between, last = self.literals
        cells = []
        rest = text[len(first) : len(text) - len(last)]
        for literal in reversed(between):
            rest, _, cell = rest.rpartition(literal) if literal else (rest, "", "")
            cells.append(cell)
        return [rest, *reversed(cells)]

    def format_string(self, slots: list[int]) -> str:
        """The template in `str.format`'s syntax. That makes one pass, so braces in a cell stay text."""
        first, *others = (literal.replace("{", "{{").replace("}", "}}") for literal in self.literals)
        return first + "".join(f"{{{slot}}}{literal}" for slot, literal in zip(slots, others))

    def match(self, line: str) -> list[str] | None:
        """The cells that would fill it to make `line`, or None. Each ends where the next literal first occurs."""
        first, *between, last = self.literals
        if len(line) < len(first) + len(last) or not line.startswith(first) or not line.endswith(last):
            return None
        cells = []
        rest = line[len(first) : len(line) - len(last)]
        for literal in between:
            cell, found, rest = rest.partition(literal) if literal else ("", "adjacent", rest)
            if not found:
                return None
            cells.append(cell)
        return [*cells, rest]


class FilledText(str):
    """A text that was made from a template, and so needs no other."""

    template: Template
    cells: Sequence[str]


def is_column_index(field: Column) -> bool:
    """Whether a field is a column's position. Templates and the command line can only spell one as text."""
    return isinstance(field, int) or field.isdecimal()
