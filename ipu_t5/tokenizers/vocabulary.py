"""`Vocabulary`, and the kinds that give seqio's ids, without loading seqio or TensorFlow."""

from __future__ import annotations

import abc
import functools
import re
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

import numpy as np
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from ipu_t5.core.errors import UserError

if TYPE_CHECKING:
    from ipu_t5.core.tensorflow import seqio

ModelProto: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
AddedToken = Mapping[str, Any]  # As Transformers saves one: its `content`, and flags such as `lstrip`.

T5_SENTINELS = 100
SENTINEL = re.compile(r"▁?<extra_id_(\d+)>")
SPACE_RUNS = tuple("▁" * length for length in (2, 3, 4, 8))  # The pieces for indentation.

_SENTINEL_WORD = re.compile(r"(?<!\S)<extra_id_\d+>")


class Vocabulary(abc.ABC):
    """A tokenizer, which seqio and T5 call a vocabulary.

    Attributes:
        eos_id: The id that ends every sequence.
        pad_id: The id of padding, if it has one.
        unk_id: The id of unknown text, if it has one.
        start_ids: The ids that begin every sequence, such as that of CodeT5's `<s>`. T5 has none.
    """

    eos_id: int
    pad_id: int | None = None
    unk_id: int | None = None
    start_ids: tuple[int, ...] = ()

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of ids."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """The text's ids, without the start ids and EOS."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The ids' text, leaving out the `control_ids`."""

    @abc.abstractmethod
    def agrees_with(self, other: Vocabulary) -> bool:
        """Whether ids mean the same in both."""

    @functools.cached_property
    def sentinel_ids(self) -> list[int]:
        """The ids that mark the first hidden span, the second and so on."""
        return []

    @functools.cached_property
    def control_ids(self) -> frozenset[int]:
        """The ids that stand for no text: padding, the start ids and EOS."""
        return frozenset(index for index in (self.pad_id, *self.start_ids, self.eos_id) if index is not None)

    @property
    def special_length(self) -> int:
        """How many ids `sequence` adds to a text's own."""
        return len(self.start_ids) + 1

    def sequence(self, ids: Sequence[int] | np.ndarray, length: int | None = None) -> np.ndarray:
        """What the model reads or writes for a text's `ids`: the start ids, as many as fit `length`, and EOS."""
        return np.array([*[*self.start_ids, *ids][: None if length is None else length - 1], self.eos_id], np.int64)

    def text_ids(self, sequence: np.ndarray) -> np.ndarray:
        """Undoes `sequence`."""
        return sequence[len(self.start_ids) : -1]

    def keeps(self, character: str) -> bool:
        """Whether the character, inside a word, comes back from its ids as it was."""
        return character in self.decode(self.encode(f"a{character}a"))

    @functools.cached_property
    def keeps_spaces(self) -> bool:
        """Whether a run of spaces comes back whole."""
        return self.keeps("   ")

    def lacks(self, character: str) -> bool:
        """Whether a character has no id at all, as against being rewritten."""
        return False

    def lowercases(self, character: str) -> bool:
        """Whether it reads a capital as its small letter, as an uncased model does."""
        return character.isupper() and self.encode(character) == self.encode(character.lower())

    def without_added_tokens(self, text: str) -> str:
        """The text without its sentinels and other added tokens, whose characters need no ids of their own."""
        if "<" not in text:
            return text
        return _SENTINEL_WORD.sub(lambda found: "" if len(self.encode(found[0])) == 1 else found[0], text)

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """The length of each text's `sequence`."""
        return [len(self.encode(text)) + self.special_length for text in texts]

    def __str__(self) -> str:
        return f"{type(self).__name__} of {self.size:,} ids"


class PieceVocabulary(Vocabulary):
    """A vocabulary with a table of pieces, to which a run can add."""

    @property
    @abc.abstractmethod
    def pieces(self) -> list[str]:
        """Each id's piece."""

    @property
    @abc.abstractmethod
    def added_pieces(self) -> list[str]:
        """The pieces that `with_pieces` added."""

    @abc.abstractmethod
    def normalize(self, text: str) -> str:
        """The text as it is just before it is cut into pieces."""

    @abc.abstractmethod
    def can_add(self, piece: str) -> bool:
        """Whether a piece is new and allowed."""

    @abc.abstractmethod
    def with_pieces(self, pieces: Iterable[str]) -> PieceVocabulary:
        """A copy with `pieces` at its end, so that no id moves. Each is a character or one of `SPACE_RUNS`."""

    @property
    def additions(self) -> set[str]:
        """The pieces that it has beyond those of the vocabulary that it was made from."""
        return set(self.added_pieces)

    @functools.cached_property
    def sentinel_ids(self) -> list[int]:
        """The ids of <extra_id_0>, <extra_id_1> and so on, wherever the table has them. Of two, the later counts."""
        matches = ((SENTINEL.fullmatch(piece), index) for index, piece in enumerate(self.pieces) if "<" in piece)
        return [index for _, index in sorted({int(match[1]): index for match, index in matches if match}.items())]

    def lacks(self, character: str) -> bool:
        return self.unk_id in self.encode(character)

    def keeps(self, character: str) -> bool:
        return not (self.lacks(character) or self.rewrites(character))

    def rewrites(self, character: str) -> bool:
        """Whether normalization changes a character, as T5's does `²` and the newline."""
        return f"0{character}0" not in self.normalize(f"0{character}0")  # No accent composes with a digit.

    def agrees_with(self, other: Vocabulary) -> bool:
        if not isinstance(other, PieceVocabulary):
            return False
        if other is self:
            return True
        shorter, longer = sorted([self, other], key=lambda vocabulary: vocabulary.size)
        extra = set(longer.pieces[shorter.size :]) - longer.additions
        return longer._table[: shorter.size] == shorter._table and all(map(SENTINEL.fullmatch, extra))

    @functools.cached_property
    def _table(self) -> list[str]:
        """The pieces, with the sentinels spelt one way: seqio's begin with `▁`, and Transformers' don't."""
        pieces = list(self.pieces)
        for index in self.sentinel_ids:
            pieces[index] = pieces[index].lstrip("▁")
        return pieces


class SentencePieceVocabulary(PieceVocabulary):
    """A SentencePiece model, as seqio runs it: a sentinel is one token only at the start of a word.

    Unless it has sentinels already, `extra_ids` are added, the last being <extra_id_0>.
    """

    unk_id: int

    def __init__(self, serialized: bytes, extra_ids: int = T5_SENTINELS):
        model = _with_sentinels(serialized, extra_ids)
        self.serialized: bytes = model.SerializeToString()
        self.keeps_spaces = not model.normalizer_spec.remove_extra_whitespaces
        self._is_unigram = model.trainer_spec.model_type == model.trainer_spec.UNIGRAM
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=self.serialized)
        self.eos_id, self.unk_id = self.processor.eos_id(), self.processor.unk_id()
        self.pad_id = self.processor.pad_id() if self.processor.pad_id() >= 0 else None
        if self.eos_id < 0:
            raise UserError(
                "This SentencePiece model has no EOS. Train it with --pad_id=0 --eos_id=1 --unk_id=2 --bos_id=-1."
            )

    @property
    def size(self) -> int:
        return self.processor.get_piece_size()

    @functools.cached_property
    def pieces(self) -> list[str]:
        return self.processor.id_to_piece(list(range(self.size)))

    def without_extra_ids(self) -> tuple[bytes, int]:
        """The arguments that make it again, with as many of its sentinels as can be left to `extra_ids`."""
        model, count = ModelProto.FromString(self.serialized), len(self.sentinel_ids)
        del model.pieces[self.size - count :]
        shorter = model.SerializeToString()
        is_same = not self.added_pieces and _with_sentinels(shorter, count).SerializeToString() == self.serialized
        return (shorter, count) if is_same else (self.serialized, 0)

    def encode(self, text: str) -> list[int]:
        return self.processor.encode(text)

    def normalize(self, text: str) -> str:
        return self.processor.normalize(text).replace("▁", " ")

    def can_add(self, piece: str) -> bool:
        if piece in SPACE_RUNS and not self._is_unigram:  # Transformers would merge the spaces in another order.
            return False
        # SentencePiece keeps NUL and `▁` for itself.
        return piece not in ("\0", "▁") and self.processor.piece_to_id(piece) == self.unk_id

    def lengths(self, texts: Sequence[str]) -> list[int]:
        return [len(ids) + 1 for ids in self.processor.encode(list(texts))]

    def decode(self, ids: Iterable[int]) -> str:
        # The embedding table is padded past the vocabulary, and a model may pick one of the spare ids.
        size = self.size
        return self.processor.decode([int(index) if index < size else self.unk_id for index in ids])

    @property
    def added_pieces(self) -> list[str]:
        return self.pieces[max(self.sentinel_ids, default=self.size) + 1 :]

    def with_pieces(self, pieces: Iterable[str]) -> SentencePieceVocabulary:
        # It gets sentinels if it has none, since they mark where the added pieces begin.
        model = _with_sentinels(self.serialized, T5_SENTINELS)
        kinds = ModelProto.SentencePiece
        rarest = min(piece.score for piece in model.pieces)
        for piece in pieces:
            if piece in SPACE_RUNS:
                # With a score of 0, the ways to cut a long run tie exactly, and every tokenizer picks the same one.
                model.pieces.add(piece=piece, score=0.0, type=kinds.NORMAL)
                model.normalizer_spec.remove_extra_whitespaces = False
            elif self.rewrites(piece):  # SentencePiece matches this kind before it normalizes.
                model.pieces.add(piece=piece, score=0.0, type=kinds.USER_DEFINED)
            else:
                model.pieces.add(piece=piece, score=rarest, type=kinds.NORMAL)
        return SentencePieceVocabulary(model.SerializeToString())


def _with_sentinels(serialized: bytes, count: int) -> ModelProto:
    """A SentencePiece model with seqio's sentinels at its end, unless it has some."""
    model = ModelProto.FromString(serialized)
    for number in reversed(range(0 if b"<extra_id_0>" in serialized else count)):
        model.pieces.add(piece=f"▁<extra_id_{number}>", score=0.0, type=ModelProto.SentencePiece.USER_DEFINED)
    return model


class ByteVocabulary(Vocabulary):
    """ByT5's vocabulary: padding, EOS, an unknown token, UTF-8's 256 bytes, and then any `added_tokens`.

    seqio's has none of those. Transformers' has <extra_id_0> and so on, though span corruption doesn't use them.
    """

    pad_id, eos_id, unk_id = 0, 1, 2
    _FIRST_BYTE = 3
    _FIRST_ADDED = _FIRST_BYTE + 256

    def __init__(self, added_tokens: Iterable[AddedToken] = ()):
        self._bytes = [b""] * self._FIRST_BYTE + [bytes([byte]) for byte in range(256)]
        self.added_tokens: dict[int, AddedToken] = {}
        taken = {"<unk>": self.unk_id, **{chr(byte): self._FIRST_BYTE + byte for byte in range(256)}}
        for token in added_tokens:
            self.added_tokens[taken.get(token["content"], self.size)] = token
            if token["content"] not in taken:
                self._bytes.append(token["content"].encode())
        self._ids = {token["content"]: index for index, token in self.added_tokens.items()}
        self._added = any_of(self._ids)

    @property
    def size(self) -> int:
        return len(self._bytes)

    @functools.cached_property
    def sentinel_ids(self) -> list[int]:
        """As in ByT5's pretraining, the last hundred bytes, counting down."""
        return list(range(self._FIRST_ADDED - 1, self._FIRST_ADDED - 1 - T5_SENTINELS, -1))

    def encode(self, text: str) -> list[int]:
        parts = self._added.split(text)  # Text and added tokens take turns.
        for place in range(1, len(parts), 2):
            token = self.added_tokens[self._ids[parts[place]]]
            if token.get("lstrip"):
                parts[place - 1] = parts[place - 1].rstrip()
            if token.get("rstrip"):
                parts[place + 1] = parts[place + 1].lstrip()
        ids: list[int] = []
        for place, part in enumerate(parts):
            ids += [self._ids[part]] if place % 2 else [byte + self._FIRST_BYTE for byte in part.encode()]
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self._bytes[index] for index in ids if 0 <= index < self.size).decode(errors="ignore")

    def token_bytes(self, index: int) -> bytes:
        """What an id adds to a text. It is nothing for a control id or a sentinel."""
        is_sentinel = index >= self._FIRST_ADDED and SENTINEL.fullmatch(self._bytes[index].decode())
        return b"" if is_sentinel else self._bytes[index]

    def agrees_with(self, other: Vocabulary) -> bool:
        return isinstance(other, ByteVocabulary) and all(a == b for a, b in zip(self._bytes, other._bytes))


class IdVocabulary(Vocabulary):
    """seqio's `PassThroughVocabulary`, for ids that come ready-made. Its text is the ids, as in "5 6 7"."""

    pad_id = 0

    def __init__(self, size: int, eos_id: int | None = None):
        self._size = int(size)
        self.eos_id = 1 if eos_id is None else int(eos_id)  # Without one, Mesh takes T5's.

    @property
    def size(self) -> int:
        return self._size

    def encode(self, text: str) -> list[int]:
        words = text.split()
        if not all(word.isdecimal() and int(word) < self.size for word in words):
            raise UserError(
                f"This model was trained on ready-made ids, and can't read {text!r:.80}. "
                f"Give it ids below {self.size:,} with spaces between them, as in '5 6 7'."
            )
        return list(map(int, words))

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(str(index) for index in ids if index not in self.control_ids)

    def keeps(self, character: str) -> bool:
        return True

    def lowercases(self, character: str) -> bool:
        return False

    def agrees_with(self, other: Vocabulary) -> bool:
        return isinstance(other, IdVocabulary) and other.eos_id == self.eos_id


class CustomVocabulary(Vocabulary):
    """A wrapper of any other `seqio.Vocabulary`. That is code, so a checkpoint can't hold it."""

    def __init__(self, original: seqio.Vocabulary):
        self.original = original
        self.pad_id = original.pad_id
        self.eos_id = 1 if original.eos_id is None else original.eos_id  # Without one, Mesh takes T5's.

    @property
    def size(self) -> int:
        return self.original.vocab_size

    def encode(self, text: str) -> list[int]:
        return list(self.original.encode(text))

    def decode(self, ids: Iterable[int]) -> str:
        return self.original.decode([int(index) for index in ids if index not in self.control_ids])

    # Its units needn't be characters, so there is no telling what it loses.
    def keeps(self, character: str) -> bool:
        return True

    def lowercases(self, character: str) -> bool:
        return False

    def agrees_with(self, other: Vocabulary) -> bool:
        # Most vocabularies define no equality, so kind and size are all there is to go by.
        same_kind = isinstance(other, CustomVocabulary) and type(other.original) is type(self.original)
        return same_kind and other.size == self.size

    def __str__(self) -> str:
        return f"{type(self.original).__name__} of {self.size:,} ids"


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, which matches the longest of `tokens` that it can."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")
