"""Giving a rewrite back what tokenizing took from its source: emoji and other unknown characters, and line breaks."""

from __future__ import annotations

import itertools
import re
import unicodedata
from typing import Iterable, Iterator, NamedTuple

from ipu_t5.tokenizers.vocabulary import Vocabulary

_LOOK_AHEAD = 5  # In words. A match further on is more likely another use of the same word.
_UNKNOWN = "\uffff"  # Not a character, so no text has it.
_WHOLE_WORD = re.compile(rf"([\s{_UNKNOWN}]*)([^\s{_UNKNOWN}]+)(?=[\s{_UNKNOWN}])")


class _Word(NamedTuple):
    before: str  # The spaces and unknown characters before it.
    written: str
    decoded: str  # As it comes back from its ids.


def spelt_as_source(pieces: Iterable[str], source: str, vocabulary: Vocabulary) -> Iterator[str]:
    """Yields a rewrite's words, as `pieces` completes each. One that was copied is spelt as in `source`.

    The model can't read what its vocabulary lacks, so that is put back beside the words that it stood by. An unknown
    letter in a known word comes back only with that word.
    """
    words, tail = _source_words(unicodedata.normalize("NFC", source), vocabulary)
    lost = [word.before if _is_lost(word.before, vocabulary) else "" for word in words]
    spellings = {
        first.decoded + second.decoded: first.written + second.before + second.written
        for first, second in zip(words, words[1:])
        if second.before.isalpha()  # A model may skip the unknown token, and join the two halves.
    }
    copied = restored = 0  # How many of the source's words have been passed, and how many have had `lost` put back.
    changed = 0  # The output's words since the last that was copied.
    for number, (space, decoded) in enumerate(_output_words(pieces, vocabulary)):
        ahead = range(copied, min(len(words), copied + changed + _LOOK_AHEAD))
        place = next((place for place in ahead if words[place].decoded == decoded), None)
        end = (copied if place is None else place) + 1
        before = "".join(lost[restored:end])
        if not (place == copied and not changed):
            before = "".join(map(_without_word_parts, lost[restored:end]))
            before += " " if before and number and not any(map(str.isspace, before)) else ""
        own = (" " if _UNKNOWN in space else space) if number else ""
        yield (before or own) + (spellings.get(decoded, decoded) if place is None else words[place].written)
        restored = end
        copied, changed = (copied, changed + 1) if place is None else (end, 0)
    rest = [_without_word_parts(each).rstrip() for each in lost[restored:]]
    yield "".join(rest) + (tail if copied == len(words) else _without_word_parts(f"{tail} ").rstrip())


def _source_words(source: str, vocabulary: Vocabulary) -> tuple[list[_Word], str]:
    """The words, and what follows the last."""

    def decoded(text: str) -> str:
        return vocabulary.decode(vocabulary.encode(text)).strip()

    unread = "".join(each for each in set(source) if vocabulary.lacks(each) or not decoded(each))
    *parts, tail = re.split(rf"([^\s{re.escape(unread)}]+)", source)
    return [_Word(before, written, decoded(written)) for before, written in zip(parts[::2], parts[1::2])], tail


def _is_lost(between: str, vocabulary: Vocabulary) -> bool:
    return between not in ("", " ") and vocabulary.decode(vocabulary.encode(f"a{between}a")) != f"a{between}a"


def _without_word_parts(between: str) -> str:
    """What lies between two words, less any letters that belong to either."""
    return re.sub(r"\A\w+|\w+\Z", "", between)


def _output_words(pieces: Iterable[str], vocabulary: Vocabulary) -> Iterator[tuple[str, str]]:
    """Each word with the space before it, once it is whole. Unknown tokens count as space."""
    unknown = "" if vocabulary.unk_id is None else vocabulary.decode([vocabulary.unk_id]).strip()
    rest = ""
    for piece in itertools.chain(pieces, [" "]):
        rest += piece.replace(unknown, _UNKNOWN) if unknown else piece
        while found := _WHOLE_WORD.match(rest):
            yield found[1], found[2]
            rest = rest[found.end() :]
