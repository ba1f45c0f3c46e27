"""Templates such as "summarize: {article}", by which a user names the text wanted from each row."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Callable, Sequence, Union

from ipu_t5.core.checks import check_int
from ipu_t5.core.errors import UserError

Column = Union[int, str]

# Other braces are text, so that a template can spell JSON with no escapes: {"city": "{city}"}.
_FIELD = re.compile(r'\{([^{}"]+)\}')
_BETWEEN_CELLS = "\x1f\0\x1f"
_ESCAPE = re.compile(r"\\.")


class Template:
    """A template such as "summarize: {article}", or a lone column's name or position.

    Attributes:
        fields: The names or positions in braces.
        literals: The texts before, between and after them.
        is_column: Whether it is a lone name or position.
        json_fields: If it spells JSON, the fields that stand outside quotes, for a whole value.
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
        self._is_quoted = _quoted_fields(self.literals)
        halved = [literal.replace("{{", "{").replace("}}", "}") for literal in self.literals]
        if role == "targets" and not self._is_quoted and _quoted_fields(halved):
            raise UserError(f"targets has doubled braces, which stay so and aren't JSON. Make them single: {column!r}.")
        self.json_fields = [field for field, is_quoted in zip(self.fields, self._is_quoted) if not is_quoted]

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
        written = list(map(_as_json, cells, self._is_quoted)) or cells
        text = FilledText("".join(literal + cell for literal, cell in zip(self.literals, [*written, ""])))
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
                cells = template._match_from_the_end(candidate)
                return self.fill(list(map(_unescaped, cells, self._is_quoted)) or cells)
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

    def filler(self, slots: Sequence[int], escapes: bool = True) -> Callable[..., str]:
        """A quick `fill`, from a row's texts to a plain string. `slots` has each field's place among the texts."""
        if escapes and self._is_quoted:
            return lambda *texts: str(self.fill([texts[slot] for slot in slots]))
        # `format` makes one pass, so braces in a cell stay text.
        first, *others = (literal.replace("{", "{{").replace("}", "}}") for literal in self.literals)
        return (first + "".join(f"{{{slot}}}{literal}" for slot, literal in zip(slots, others))).format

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


def _quoted_fields(literals: Sequence[str]) -> list[bool]:
    """For a template that spells a JSON object or array, whether each field is inside a string. For any other, []."""
    text = "0".join(literals)
    if '"' not in text or not text.lstrip().startswith(("{", "[")) or not _is_json(text):
        return []
    return [_ESCAPE.sub("", "0".join(literals[:end])).count('"') % 2 == 1 for end in range(1, len(literals))]


def _as_json(cell: str, is_quoted: bool) -> str:
    """A cell as part of a string, or else as a value: the one that it spells, or null if it is empty, or a string."""
    if is_quoted:
        return json.dumps(cell, ensure_ascii=False)[1:-1]
    if cell.lower() in ("true", "false"):  # As Python and Excel write them too.
        return cell.lower()
    return cell if _is_json(cell) else json.dumps(cell if cell.strip() else None, ensure_ascii=False)


def _unescaped(cell: str, is_quoted: bool) -> str:
    with contextlib.suppress(ValueError):
        return json.loads(f'"{cell}"') if is_quoted else cell
    return cell


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # `int` refuses NaN, which isn't JSON.
    except (ValueError, RecursionError):
        return False
    return True


def is_column_index(field: Column) -> bool:
    """Whether a field is a column's position. Templates and the command line can only spell one as text."""
    return isinstance(field, int) or field.isdecimal()
