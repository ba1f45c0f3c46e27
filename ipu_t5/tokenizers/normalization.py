"""Unicode normalization: which of a vocabulary's changes to text are harmless, and comparing text without those."""

from __future__ import annotations

import re
import unicodedata
from typing import Any

from ipu_t5.tokenizers.vocabulary import Vocabulary

# Other spaces and line ends, and marks that nobody sees: T5 reads each as a space.
_BLANK = re.compile(r"[^\S\n\t]|[\u200b\u200e\u200f\ufeff\ufffd]")
_INDENTATION = re.compile(r"(?:^|[\t ])  [^ \r\n]", re.MULTILINE)
# Unicode's tags for another spelling of the same thing, as `ﬁ` is of `fi`. Superscripts and fractions have others.
_SAME_MEANING = ("<compat>", "<noBreak>", "<initial>", "<medial>", "<final>", "<isolated>")
_SAME_TO_READ = ("<wide>", "<narrow>", "<small>", "<vertical>")  # But Chinese with ASCII's commas is badly written.


def is_blank(character: str) -> bool:
    """Whether T5 reads a character as a space. The newline and the tab don't count."""
    return bool(_BLANK.match(character))


def is_safe_to_normalize(character: str, in_targets: bool) -> bool:
    """Whether text means the same once normalization has rewritten the character: true of `…`, and not of `²`."""
    if is_blank(character) or unicodedata.normalize("NFC", character) != character:
        return True
    if " " in unicodedata.normalize("NFKC", character):  # An accent that stands for an apostrophe would split its word.
        return False
    tag = unicodedata.decomposition(character).partition(" ")[0]
    return tag in _SAME_MEANING or (not in_targets and (tag in _SAME_TO_READ or character == "™"))


def is_harmless(character: str, in_targets: bool, vocabulary: Vocabulary) -> bool:
    """As `is_safe_to_normalize`. An uncased model is also meant to read capitals as small letters."""
    return is_safe_to_normalize(character, in_targets) or (not in_targets and vocabulary.lowercases(character))


def is_indented(text: str) -> bool:
    """Whether a text's runs of spaces are layout: two or more that begin a line, or three or more within one."""
    return "  " in text and bool(_INDENTATION.search(text))


def comparable_text(text: str, vocabulary: Vocabulary | None = None, **_: Any) -> str:
    """A postprocessor, after which stray spaces and harmless rewriting can't count as mistakes.

    Indentation counts, unless the model's `vocabulary` can't write it.
    """
    text = _BLANK.sub(" ", unicodedata.normalize("NFC", text))
    if not text.isascii():
        for character in set(text):
            if is_safe_to_normalize(character, in_targets=True) and not (vocabulary and vocabulary.keeps(character)):
                text = text.replace(character, unicodedata.normalize("NFKC", character))
    text = "\n".join(line.rstrip(" ") for line in text.split("\n")).rstrip()
    if vocabulary and not vocabulary.keeps_spaces:
        return re.sub(" +", " ", text).lstrip("\n " if vocabulary.keeps("\t") else "\n\t ")
    return re.sub(r"(?<=\S)  (?=\S)", " ", re.sub(r"\A (?! )", "", text.lstrip("\n")))
