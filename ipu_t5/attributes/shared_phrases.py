"""The rule that keeps training text out of a lexicon: it may know a phrase only if several distinct texts have it."""

from __future__ import annotations

import collections
import unicodedata
from typing import Iterable, Sequence

MIN_TEXTS = 3


def distinct_texts(texts: Sequence[str]) -> dict[str, str]:
    """The first spelling of each text, by its letters and digits alone."""
    found: dict[str, str] = {}
    for text in texts:
        found.setdefault(letters_and_digits(text), text)
    return found


def letters_and_digits(text: str) -> str:
    """What is left without case, accents, width, spacing, punctuation and invisible characters."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def shared_phrases(phrases_by_text: Iterable[Iterable[str]]) -> set[str]:
    """Those that `MIN_TEXTS` of the texts have. It counts the phrases themselves, since rare ones can share a hash."""
    counts = collections.Counter(phrase for phrases in phrases_by_text for phrase in set(phrases))
    return {phrase for phrase, count in counts.items() if count >= MIN_TEXTS}
