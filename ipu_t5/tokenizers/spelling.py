"""`Spelling`: the bytes that each of a vocabulary's ids adds to an output, for constraints on its text."""

from __future__ import annotations

import re

from ipu_t5.tokenizers.vocabulary import SENTINEL, ByteVocabulary, PieceVocabulary, Vocabulary

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {**{chr(byte): byte for byte in _PRINTABLE}, **{chr(256 + n): byte for n, byte in enumerate(_OTHERS)}}


class Spelling:
    """A vocabulary as a table of bytes.

    Attributes:
        tokens: Each id's bytes. They are empty for a control id, a sentinel and the unknown token.
        ids: An id for each of those that isn't empty. A piece comes before a fallback byte.
        longest: The length of the longest.
        drops_space: Whether a space at the start of an output is lost in decoding, as SentencePiece's is.
    """

    def __init__(self, vocabulary: Vocabulary):
        self.tokens = _token_bytes(vocabulary)
        self.ids = {token: index for index, token in enumerate(self.tokens) if token}
        self.longest = max(map(len, self.ids))
        first = next((index for token, index in self.ids.items() if token.startswith(b" ")), None)
        self.drops_space = first is not None and not vocabulary.decode([first]).startswith(" ")
        for index, token in enumerate(self.tokens):
            if self.drops_space and token == b" " and vocabulary.decode([index]):  # A fallback byte, which is kept.
                self.tokens[index] = b""

    def spell(self, text: bytes) -> list[int] | None:
        """The fewest ids that write `text`, or None if none do."""
        best: dict[int, list[int]] = {0: []}  # By the bytes written so far.
        for start in range(len(text)):
            for end in range(start + 1, min(start + self.longest, len(text)) + 1) if start in best else ():
                index = self.ids.get(text[start:end])
                if index is not None and (end not in best or len(best[end]) > len(best[start]) + 1):
                    best[end] = [*best[start], index]
        return best.get(len(text))


def _token_bytes(vocabulary: Vocabulary) -> list[bytes]:
    if isinstance(vocabulary, ByteVocabulary):
        return [vocabulary.token_bytes(index) for index in range(vocabulary.size)]
    silent = {*vocabulary.control_ids, vocabulary.unk_id}
    # Decoders treat the first token apart, so each is decoded after a word.
    word = next(i for i in range(vocabulary.size) if i not in silent and vocabulary.decode([i]).strip().isalnum())
    start = len(vocabulary.decode([word]))
    tokens = []
    for index in range(vocabulary.size):
        text = "" if index in silent else vocabulary.decode([word, index])[start:]
        if "\ufffd" in text:  # It may be part of a character.
            tokens.append(_raw_bytes(vocabulary.pieces[index]) if isinstance(vocabulary, PieceVocabulary) else b"")
        else:
            tokens.append(b"" if SENTINEL.fullmatch(text.strip()) else text.encode())
    return tokens


def _raw_bytes(piece: str) -> bytes:
    if match := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(match[1])
    if all(character in _BYTE_OF for character in piece):
        return bytes(_BYTE_OF[character] for character in piece)
    return piece.replace("▁", " ").encode()
