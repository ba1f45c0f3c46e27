"""Texts as words, and gaps in them. Whatever lies outside a gap comes back exactly as it was written."""

from __future__ import annotations

import re
import zlib
from typing import Iterable, Sequence, Tuple

import numpy as np

Gaps = Tuple[Tuple[int, int], ...]  # The start and the end of each, as places among the words, in order.

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # In Thai, Lao, Japanese and Chinese, each character is a unit.
_LETTERS = rf"(?:(?![{_UNSPACED}])[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff])+"  # `\w` leaves out combining marks.
_WORD = re.compile(rf"\s*(?:(?<=\s)['\u2019])?(?:{_LETTERS}(?:['\u2019-]{_LETTERS})*|\S)")
_SENTINEL = re.compile(r" ?<extra_id_(\d+)>")


def split_words(text: str) -> list[str]:
    """Words and punctuation marks, each with the space before it. Joined, they are `text.rstrip()`."""
    return _WORD.findall(text.rstrip())


def plain(words: Sequence[str]) -> list[str]:
    return [word.strip().casefold() for word in words]


def hashed(phrases: Iterable[str]) -> np.ndarray:
    """Phrases are stored as 32 bits each, so that a shared model doesn't spell out its training text."""
    return np.array([zlib.crc32(phrase.encode(errors="replace")) for phrase in phrases], np.uint32)


def gaps_over(places: Iterable[int]) -> Gaps:
    """Neighbours share a gap."""
    gaps: list[tuple[int, int]] = []
    for place in sorted(set(places)):
        start = gaps.pop()[0] if gaps and gaps[-1][1] == place else place
        gaps.append((start, place + 1))
    return tuple(gaps)


def filled(words: Sequence[str], gaps: Gaps, fills: Sequence[str]) -> str:
    parts, done = [], 0
    for (start, end), fill in zip(gaps, fills):
        parts += [*words[done:start], fill if start else leading_space(words[0]) + fill.lstrip()]
        done = end
    return "".join([*parts, *words[done:]])


def with_sentinels(words: Sequence[str], gaps: Gaps) -> str:
    """T5's input for infilling, such as "the food was <extra_id_0> ."."""
    return filled(words, gaps, [f" <extra_id_{index}>" for index in range(len(gaps))])


def contents(words: Sequence[str], gaps: Gaps) -> str:
    """T5's target for infilling, such as "<extra_id_0> very good"."""
    spaced = [" " + words[0].lstrip(), *words[1:]]  # As a word is tokenized anywhere else.
    return " ".join(f"<extra_id_{index}>{''.join(spaced[start:end])}" for index, (start, end) in enumerate(gaps))


def read_fills(written: str, count: int) -> list[str] | None:
    """Undoes `contents`. None if the model didn't fill exactly these gaps, in order."""
    before, *parts = _SENTINEL.split(written)
    if before.strip() or parts[::2] != [str(index) for index in range(count)]:
        return None
    return [fill.rstrip() for fill in parts[1::2]]


def leading_space(word: str) -> str:
    return word[: len(word) - len(word.lstrip())]
