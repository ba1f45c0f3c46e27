"""Splitting a text into words, and masking and filling gaps in it. What lies outside a gap comes back as written."""

from __future__ import annotations

import re
from typing import Iterable, Sequence, Tuple

Gaps = Tuple[Tuple[int, int], ...]  # The start and the end of each, as places among the words, in order.

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # In Thai, Lao, Japanese and Chinese, each character is a unit.
_LETTERS = rf"(?:(?![{_UNSPACED}])[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff])+"  # `\w` leaves out combining marks.
_WORD = re.compile(rf"\s*(?:(?<=\s)['\u2019])?(?:<extra_id_\d+>|{_LETTERS}(?:['\u2019-]{_LETTERS})*|\S)")
# A full stop after an initial, or a short word with a capital such as "Dr", is taken for an abbreviation's.
_SENTENCE_END = re.compile(
    r"(?:(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)\.|[!?\u2026\u3002\uff01\uff1f\u0964])[\"')\u201d\u2019]?\Z"
)
_CLAUSE_BREAK = re.compile(
    r"(?<=[,;:.!?\u2026])\s+|(?<=[\u2014\u3002\uff01\uff0c\uff1b\uff1f])|\s+(?=(?:and|but|yet|(?:al)?though)\s)", re.I
)
_MIN_CLAUSE = 3  # In words.
_SENTINEL = re.compile(r" ?<extra_id_(\d+)>")


def split_words(text: str) -> list[str]:
    """Words and punctuation marks, each with the space before it. Joined, they are `text.rstrip()`."""
    return _WORD.findall(text.rstrip())


def split_clauses(text: str) -> list[str]:
    """A text's clauses, roughly: it is cut after punctuation, and before an English conjunction.

    A piece that is too short to judge, such as the start of "fish and chips were fine", stays with its neighbour.
    """
    clauses, rest = [], ""
    for piece in _CLAUSE_BREAK.split(text):
        rest = f"{rest} {piece}".strip()
        if sum(map(is_word, split_words(rest))) >= _MIN_CLAUSE:
            clauses.append(rest)
            rest = ""
    return [*clauses[:-1], " ".join([*clauses[-1:], rest]).strip()]


def spans_from_indices(places: Iterable[int]) -> Gaps:
    """The gaps that cover the words at these places. Neighbours share a gap."""
    gaps: list[tuple[int, int]] = []
    for place in sorted(set(places)):
        start = gaps.pop()[0] if gaps and gaps[-1][1] == place else place
        gaps.append((start, place + 1))
    return tuple(gaps)


def fill_gaps(words: Sequence[str], gaps: Gaps, fills: Sequence[str]) -> str:
    """The text, with each gap's words replaced by its fill."""
    parts = []
    done = 0
    for (start, end), fill in zip(gaps, fills):
        space = leading_space(words[start])  # Whether a plain space comes first is the fill's own business.
        parts += [*words[done:start], fill if start and space in ("", " ") else space + fill.lstrip()]
        done = end
    return "".join([*parts, *words[done:]])


def match_case(words: Sequence[str], gaps: Gaps, fills: Sequence[str]) -> list[str]:
    """The fills, in upper case where the gap was, and with a capital where it began a sentence with one."""
    cased = []
    for (start, end), fill in zip(gaps, fills):
        old = "".join(words[start:end]).strip()
        space = leading_space(fill)
        if old.isupper() and len(old) > 2:
            fill = fill.upper()
        elif old[0].isupper() and (not start or ends_sentence(words[:start])):
            fill = space + fill[len(space) :][:1].upper() + fill[len(space) + 1 :]
        cased.append(fill)
    return cased


def ends_sentence(words: Sequence[str]) -> bool:
    """Whether the last of these words ends a sentence."""
    return bool(_SENTENCE_END.search("".join(words[-3:])))


def infilling_input(words: Sequence[str], gaps: Gaps) -> str:
    """T5's input for infilling, such as "the food was <extra_id_0> ."."""
    return fill_gaps(words, gaps, [f" <extra_id_{index}>" for index in range(len(gaps))])


def infilling_target(words: Sequence[str], gaps: Gaps) -> str:
    """T5's target for infilling, such as "<extra_id_0> very good"."""
    spaced = [" " + words[0].lstrip(), *words[1:]]  # As a word is tokenized anywhere else.
    return " ".join(f"<extra_id_{index}>{''.join(spaced[start:end])}" for index, (start, end) in enumerate(gaps))


def parse_fills(written: str, count: int) -> list[str] | None:
    """Undoes `infilling_target`. None if the model didn't fill exactly these gaps, in order."""
    before, *parts = _SENTINEL.split(written)
    if before.strip() or parts[::2] != [str(index) for index in range(count)]:
        return None
    return [fill.rstrip() for fill in parts[1::2]]


def leading_space(word: str) -> str:
    return word[: len(word) - len(word.lstrip())]


def is_word(text: str) -> bool:
    """Whether it has a letter or a digit, as punctuation doesn't."""
    return any(map(str.isalnum, text))
