"""For `extractive`: following an output through JSON's strings, and through the spans of its input."""

from __future__ import annotations

import functools
import json
from typing import Callable, NamedTuple, Sequence

from ipu_t5.tokenizers.spelling import Spelling

_QUOTE, _BACKSLASH = b'"\\'


class Spans:
    """An input's texts as they would be written inside a JSON string. A place is an offset into those bytes."""

    def __init__(self, texts: Sequence[str], spelling: Spelling):
        characters = [each for text in texts for each in (*map(_escaped, text), b"\0")]  # No string may hold NUL.
        self._data, self._spelling = b"".join(characters), spelling
        self.starts = [0]
        for character in characters[:-1]:
            self.starts.append(self.starts[-1] + len(character))

    def after(self, places: Sequence[int], byte: int) -> list[int]:
        """The places that follow those at which `byte` stands."""
        data = self._data
        return [place + 1 for place in places if data[place] == byte]

    def tokens_at(self, places: Sequence[int]) -> list[int]:
        """The ids that the text has at any of these places."""
        return self._first_tokens if places is self.starts else self._tokens_at(places)

    @functools.cached_property
    def _first_tokens(self) -> list[int]:
        return self._tokens_at(self.starts)

    def _tokens_at(self, places: Sequence[int]) -> list[int]:
        ids, longest = self._spelling.ids, self._spelling.longest
        texts = {self._data[place : place + length] for place in places for length in range(1, longest + 1)}
        return [ids[text] for text in texts if text in ids]


@functools.lru_cache(maxsize=4096)
def _escaped(character: str) -> bytes:
    return json.dumps(character, ensure_ascii=False)[1:-1].encode(errors="surrogatepass")


class JsonPlace(NamedTuple):
    """Where a valid start of JSON has got to.

    Attributes:
        brackets: The open ones.
        places: Inside a free string of an extractive output, where in the input it may go on. Otherwise None.
    """

    brackets: bytes = b""
    is_key: bool = False
    in_string: bool = False
    is_escaped: bool = False
    places: Sequence[int] | None = None

    def after(self, text: bytes, spans: Spans | None, opens_free_string: Callable[[bytes], bool]) -> JsonPlace | None:
        """The place after `text`, or None if that puts in a free string what isn't one of `spans`.

        `opens_free_string` is asked about each start of `text` that ends in a value's opening quote.
        """
        brackets, is_key, in_string, is_escaped, places = self
        for end, byte in enumerate(text, start=1):
            if in_string and (is_escaped or byte != _QUOTE):
                is_escaped = byte == _BACKSLASH and not is_escaped
                if spans and places is not None and not (places := spans.after(places, byte)):
                    return None
            elif byte == _QUOTE:
                in_string = not in_string
                places = spans.starts if spans and in_string and not is_key and opens_free_string(text[:end]) else None
            elif byte in b"{[":
                brackets, is_key = brackets + bytes([byte]), byte in b"{"
            elif byte in b"}]":
                brackets, is_key = brackets[:-1], False
            elif byte in b",:":
                is_key = byte in b"," and brackets.endswith(b"{")
        return JsonPlace(brackets, is_key, in_string, is_escaped, places)
