"""Finding a grid's header: the row with the names that were asked for, or a first row that isn't like the rest."""

from __future__ import annotations

import collections
import itertools
import re
from typing import Callable, Sequence, Tuple

from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables.columns import INPUT_NAMES, TARGET_NAMES, column_positions, normalize_name
from ipu_t5.data.tables.table import MAX_COLUMNS, ColumnRequest

GridRow = Tuple[int, Sequence[str]]

_USUAL_WORDS = {*INPUT_NAMES, *TARGET_NAMES, "id"}
_NAME_WORDS = _USUAL_WORDS | {
    "abstract", "after", "attribute", "before", "col", "column", "context", "corrected", "correction", "customer",
    "definition", "description", "feedback", "headline", "hypothesis", "idx", "index", "intent", "lang", "language",
    "meaning", "name", "original", "paraphrase", "phrase", "premise", "rating", "reference", "reply", "request",
    "result", "score", "stars", "subject", "tag", "term", "ticket", "title", "topic", "type", "user", "utterance",
    "value", "verdict", "word", "x", "y",
}  # fmt: skip
_NAME = re.compile(r"[^\W\d]\w{0,24}([ .-]\w{1,24}){0,2}")
_SHORT_PHRASE = re.compile(r"(?=.*[^\W\d]).{0,39}[^.!]")  # Such as "Input (English)", but not a number or a sentence.
_LONG_NAME = re.compile(r"(?![a-z]\S* )(?=.*[^\W\d]).*[^.!?]", re.DOTALL)  # Capitalized or one word, and no sentence.
_ABBREVIATION = re.compile(r"(\w+\.? )?(no|nr|num|ref|id|cat|desc|qty)\.", re.IGNORECASE)
_UNSPACED = "[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"  # Thai, Lao, kana and Han, which put no spaces between words.
_PROSE = re.compile(rf"(\S+\s+){{3}}\S|.{{41}}|.*[.!?\u3002\uff01\uff1f]$|.*{_UNSPACED}.{{7}}", re.DOTALL)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_ENOUGH_LABELS = 4  # In fewer rows, a label may well come up only once.
_ENOUGH_TEXTS = 10  # Among fewer, a text of three words may well be the only short one.
_TITLE_ROWS = 10  # How far down a header is looked for, when no name says what to look for.


def find_header(name: str, unit: str, head: list[GridRow], request: ColumnRequest) -> GridRow | None:
    """The header among a grid's first rows that aren't blank, or None if it has none."""
    given = request.options.header
    if given is False or isinstance(given, list):
        return None
    if type(given) is int:
        for row in head:
            if row[0] == given:
                return row
        raise UserError(
            f"{name} has nothing at {unit} {given}. Set {setting('header')} to the header's number, from 1."
        )
    # A title fills one cell, however wide the table is.
    is_wide = sum(filled_width(cells) > 1 for _, cells in head) * 2 >= len(head)
    first = next(row for row in head if filled_width(row[1]) > 1 or not is_wide)
    if request.names:
        header = next((row for row in (first, *head) if has_names(row[1], request.names)), None)
        if not header:  # The nearest lets the error list the names that there are.
            return max([first, *head], key=lambda row: sum(has_names(row[1], [each]) for each in request.names))
        if sum(row[0] < header[0] and filled_width(row[1]) >= filled_width(header[1]) for row in head) >= _TITLE_ROWS:
            request.doubt(_rows_above(f"{name}, {unit} {header[0]}", header[0]))
        return header
    if given:
        return first
    distinct = dict.fromkeys(tuple(cells) for number, cells in head if number > first[0] and cells != first[1])
    evidence = _Evidence(first[1], list(distinct))
    if evidence.has_usual_names if request.lenient else evidence.is_header():
        return first
    for number, cells in head[1:_TITLE_ROWS]:
        if are_usual_names(cells[: filled_width(cells)]):
            raise UserError(_rows_above(f"{name}, {unit} {number}", number))
    # Where there are too few cells, that is the fault to name.
    if evidence.may_be_header() and (len(first[1]) > 1 or len(request.columns) == 1):
        request.doubt(
            f"{name}, {unit} {first[0]}: {evidence.names!r:.100} may be a header or an example. "
            f"Set {setting('header', True)} if it is a header, or {setting('header', False)} if it is an example."
        )
    return None


def has_names(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a row has all these names, and so could be the header."""
    return all(column_positions(name, cells[:MAX_COLUMNS]) for name in names)


def are_usual_names(cells: Sequence[str]) -> bool:
    """Whether a row is several usual names for inputs and targets, such as "text" and "label", and nothing else."""
    return len(cells) > 1 and all(map(_is_usual_name, cells))


def filled_width(cells: Sequence[str]) -> int:
    """The number of cells up to the last that isn't blank."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _rows_above(place: str, number: int) -> str:
    return (
        f"{place} looks like a header, but has rows above it. "
        f"Set {setting('header', number)} to leave those out, or {setting('header', False)} if all are examples."
    )


class _Column:
    """How a column's top cell differs from the cells below it."""

    def __init__(self, top: str, below: list[str]):
        def share(test: Callable[[str], object]) -> float:
            return sum(map(bool, map(test, below))) / max(len(below), 1)

        def is_longer(cell: str) -> bool:
            return bool(_PROSE.match(cell)) or (" " in cell and " " not in top)

        counts = collections.Counter(below)
        is_name = any(map(str.isalpha, top)) and top not in counts
        is_short = is_name and not _PROSE.match(top) and (top.count(" ") < 2 or len(below) >= _ENOUGH_TEXTS)
        is_above_prose = is_short and len(below) > 1 and share(is_longer) >= 0.9
        self.recurs = top in counts  # A label comes up again in its column, and a name doesn't.
        self.is_among_prose = bool(_PROSE.match(top)) and share(_PROSE.match) >= 0.5
        self.has_numbers = share(_NUMBER.fullmatch) > 0
        self.is_usual_name = _is_usual_name(top) and share(_is_usual_name) < 0.5
        self.is_known_name = _is_known_name(top) and share(_is_known_name) < 0.5
        self.is_above_numbers = is_name and share(_NUMBER.fullmatch) == 1
        self.is_above_many_numbers = self.is_above_numbers and len(below) >= _ENOUGH_LABELS
        # The share of labels that come up once is about the chance that the top cell is one more.
        self.is_above_labels = is_name and len(below) >= _ENOUGH_LABELS and share(lambda x: counts[x] == 1) <= 0.05
        self.differs_in_case = len(below) > 1 and top[0].isupper() and share(lambda cell: cell[0].islower()) == 1
        is_no_sentence = is_above_prose and top.islower() and share(lambda cell: cell[0].isupper()) >= 0.9
        self.is_telling = self.is_known_name or self.is_above_numbers or self.is_above_labels or is_no_sentence
        self.stands_out = self.is_telling or is_above_prose or self.differs_in_case


class _Evidence:
    """What speaks for a first row being a header."""

    def __init__(self, cells: Sequence[str], below: list[Sequence[str]]):
        columns = [[*map(str.strip, column)] for column in itertools.zip_longest(cells, *below, fillvalue="")]
        self.names = [top for top, *_ in columns if top]
        self._columns = [_Column(top, [*filter(None, rest)]) for top, *rest in columns if top]
        self._recurs = any(column.recurs for column in self._columns)
        top, *rest = columns[0]
        self._has_index = not top and len(rest) > 1 and all(map(str.isdecimal, rest))  # As pandas saves it.
        self._is_plain = not self._recurs and all(map(_NAME.fullmatch, self.names))
        usual = len({name for name in self.names if _is_usual_name(name)})
        self._has_several_usual = usual == len(self.names) > 1 or (usual > 1 and not self._recurs)
        self.has_usual_names = usual * 2 >= len(self.names) and (self._is_plain or self._has_several_usual)

    def is_header(self) -> bool:
        """Whether it is a header beyond fair doubt: by its names, or by standing out in more ways than one."""
        columns = self._columns
        if self.has_usual_names and self._has_several_usual:
            return True
        if self._has_index and (self._could_be_names() or all(map(str.isdecimal, self.names))):
            return True
        if self._recurs or not self._could_be_names():
            return False
        return (
            all(column.is_known_name for column in columns)
            or (sum(column.stands_out for column in columns) > 1 and any(column.is_telling for column in columns))
            or (self._is_plain and len(columns) > 1 and any(column.is_above_many_numbers for column in columns))
            or self._are_languages()
        )

    def may_be_header(self) -> bool:
        """Whether anything sets it apart from the rows below."""
        if not self._recurs and self.names[:2] == ["0", "1"]:  # pandas' names for columns that have none.
            return not all(column.has_numbers for column in self._columns)
        if not self._recurs and self._could_be_names() and not any(column.is_among_prose for column in self._columns):
            return any(column.stands_out for column in self._columns)
        return any(
            column.is_above_numbers
            or (column.is_usual_name and not self._recurs)
            or (column.is_above_labels and (column.is_known_name or column.differs_in_case))
            for column in self._columns
        )

    def _could_be_names(self) -> bool:
        """Long cells count only beside a plain name: two headlines may be an example."""
        others = [name for name in self.names if not (_SHORT_PHRASE.fullmatch(name) or _ABBREVIATION.fullmatch(name))]
        return not others or (all(map(_LONG_NAME.fullmatch, others)) and any(map(_NAME.fullmatch, self.names)))

    def _are_languages(self) -> bool:
        if len(set(self.names)) < 2 or not all(map(str.isalpha, self.names)):
            return False
        import babel

        languages = {code: name.lower() for code, name in babel.Locale("en").languages.items() if len(code) == 2}
        names = {name.lower() for name in self.names}
        return names <= set(languages) or names <= set(languages.values())


def _is_usual_name(cell: str) -> bool:
    """Whether a cell is a usual name for inputs or targets, such as "text" or "target label"."""
    words = normalize_name(cell).split()
    return 0 < len(words) <= 2 and _USUAL_WORDS.issuperset(words)


def _is_known_name(cell: str) -> bool:
    """Whether a cell reads as a column's name, such as "Ticket title", "sentence1" or "is_spam"."""
    if not _NAME.fullmatch(cell):
        return False
    words = [word.rstrip("0123456789") for word in normalize_name(cell).split()]
    return _NAME_WORDS.issuperset(words) or ("_" in cell and cell.isidentifier())
