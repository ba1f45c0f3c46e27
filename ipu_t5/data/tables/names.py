"""Finding columns by name."""

from __future__ import annotations

import re
import unicodedata
from typing import Sequence

INPUT_NAMES = {
    *("inputs", "input", "source", "src", "text", "sentence", "question", "prompt", "instruction", "query"),
    *("article", "document", "review", "tweet", "body", "content", "comment", "message"),
}
TARGET_NAMES = {
    *("targets", "target", "tgt", "output", "outputs", "label", "labels", "class", "category", "sentiment"),
    *("answer", "completion", "response", "summary", "highlights", "translation"),
}


def loosely(name: str) -> str:
    """Forgets case, and how words are set apart: " Review Text" is "review_text"."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def positions(name: str, columns: Sequence[str]) -> list[int]:
    """Where `name` is exactly, or failing that, loosely."""
    exact = [index for index, column in enumerate(columns) if column == name]
    return exact or [index for index, column in enumerate(columns) if loosely(column) == loosely(name)]


def is_usual_name(cell: str) -> bool:
    words = loosely(cell).split()
    return 0 < len(words) <= 2 and all(word in INPUT_NAMES or word in TARGET_NAMES or word == "id" for word in words)


def usual_pair(columns: Sequence[str]) -> tuple[int, int] | None:
    """The inputs and targets columns of a table whose user named neither."""
    for names in (("inputs", "targets"), ("input", "target"), ("text", "attribute")):
        inputs, targets = (positions(name, columns) for name in names)
        if len(inputs) == len(targets) == 1:
            return inputs[0], targets[0]
    if len(columns) != 2:
        return None
    first, second = map(loosely, columns)
    is_reversed = first not in INPUT_NAMES and second not in TARGET_NAMES
    return (1, 0) if is_reversed and (first in TARGET_NAMES or second in INPUT_NAMES) else (0, 1)
