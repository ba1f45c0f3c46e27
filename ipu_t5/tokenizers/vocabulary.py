"""Vocabularies: text to token ids and back, exactly as seqio does it, but without loading seqio or TensorFlow."""

from __future__ import annotations

import abc
import functools
import re
from typing import TYPE_CHECKING, Any, Iterable, Sequence

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from ipu_t5.core.batch import EOS_ID, PAD_ID
from ipu_t5.core.errors import UserError

if TYPE_CHECKING:
    from ipu_t5.core.tensorflow import seqio

ModelProto: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]

T5_SENTINELS = 100
SENTINEL = re.compile(r"▁?<extra_id_(\d+)>")
SPACE_RUNS = tuple("▁" * length for length in (2, 3, 4, 8))  # The pieces for indentation.


class Vocabulary(abc.ABC):
    """A tokenizer, which seqio and T5 call a vocabulary."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of ids."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """The text's ids, without EOS."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The ids' text, leaving out padding and EOS."""

    @abc.abstractmethod
    def agrees_with(self, other: Vocabulary) -> bool:
        """Whether ids mean the same in both."""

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

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """Each text's length in tokens, EOS included."""
        return [len(self.encode(text)) + 1 for text in texts]

    def __str__(self) -> str:
        return f"{type(self).__name__} of {self.size:,} ids"


class SentencePieceVocabulary(Vocabulary):
    """A SentencePiece model. Unless it has sentinels already, `extra_ids` are added, the last being <extra_id_0>."""

    def __init__(self, serialized: bytes, extra_ids: int = T5_SENTINELS):
        model = ModelProto.FromString(serialized)
        has_sentinels = any(piece.piece.endswith("<extra_id_0>") for piece in model.pieces)
        for number in reversed(range(0 if has_sentinels else extra_ids)):
            model.pieces.add(piece=f"▁<extra_id_{number}>", score=0.0, type=ModelProto.SentencePiece.USER_DEFINED)
        self.serialized: bytes = model.SerializeToString()
        self.keeps_spaces = not model.normalizer_spec.remove_extra_whitespaces
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=self.serialized)
        if self.processor.eos_id() != EOS_ID or self.processor.pad_id() != PAD_ID:
            raise UserError(
                "T5 needs padding at id 0 and EOS at id 1, and this SentencePiece model has them elsewhere. "
                "Train it with --pad_id=0 --eos_id=1 --unk_id=2 --bos_id=-1."
            )

    @property
    def size(self) -> int:
        return self.processor.get_piece_size()

    @functools.cached_property
    def sentinel_ids(self) -> list[int]:
        """The ids of <extra_id_0>, <extra_id_1> and so on, wherever the piece table has them."""
        matches = ((SENTINEL.fullmatch(piece), index) for index, piece in enumerate(self._pieces) if "<" in piece)
        return [index for _, index in sorted((int(match[1]), index) for match, index in matches if match)]

    def encode(self, text: str) -> list[int]:
        return self.processor.encode(text)

    def lacks(self, character: str) -> bool:
        return self.processor.unk_id() in self.encode(character)

    def keeps(self, character: str) -> bool:
        return not (self.lacks(character) or self.rewrites(character))

    def normalize(self, text: str) -> str:
        """The text as it is just before it is cut into pieces."""
        return self.processor.normalize(text).replace("▁", " ")

    def rewrites(self, character: str) -> bool:
        """Whether normalization changes a character, as T5's does `²` and the newline."""
        return f"0{character}0" not in self.normalize(f"0{character}0")  # No accent composes with a digit.

    def can_add(self, piece: str) -> bool:
        """Whether a piece is new and allowed. SentencePiece keeps NUL and `▁` for itself."""
        return piece not in ("\0", "▁") and self.processor.piece_to_id(piece) == self.processor.unk_id()

    def lengths(self, texts: Sequence[str]) -> list[int]:
        return [len(ids) + 1 for ids in self.processor.encode(list(texts))]

    def decode(self, ids: Iterable[int]) -> str:
        # The embedding table is padded past the vocabulary, and a model may pick one of the spare ids.
        size = self.size
        unknown = self.processor.unk_id()
        return self.processor.decode([int(index) if index < size else unknown for index in ids])

    def agrees_with(self, other: Vocabulary) -> bool:
        if not isinstance(other, SentencePieceVocabulary):
            return False
        shorter, longer = sorted([self, other], key=lambda vocabulary: vocabulary.size)
        extra = set(longer._pieces[shorter.size :]) - set(longer.added_pieces)
        return longer._pieces[: shorter.size] == shorter._pieces and all(map(SENTINEL.fullmatch, extra))

    @property
    def added_pieces(self) -> list[str]:
        """The pieces that `with_pieces` added, which come after the sentinels."""
        return self._pieces[max(self.sentinel_ids, default=self.size) + 1 :]

    def with_pieces(self, pieces: Iterable[str]) -> SentencePieceVocabulary:
        """A copy with `pieces` after the sentinels, so that no id moves. Each is a character or one of `SPACE_RUNS`.

        It gets sentinels if it has none, since they mark where the added pieces begin.
        """
        model = ModelProto.FromString(SentencePieceVocabulary(self.serialized).serialized)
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

    @functools.cached_property
    def _pieces(self) -> list[str]:
        return self.processor.id_to_piece(list(range(self.size)))


class ByteVocabulary(Vocabulary):
    """ByT5's vocabulary: padding, EOS, an unknown token, and then UTF-8's 256 bytes."""

    _FIRST_BYTE = 3

    @property
    def size(self) -> int:
        return self._FIRST_BYTE + 256

    def encode(self, text: str) -> list[int]:
        return [byte + self._FIRST_BYTE for byte in text.encode()]

    def decode(self, ids: Iterable[int]) -> str:
        values = [index - self._FIRST_BYTE for index in ids if self._FIRST_BYTE <= index < self.size]
        return bytes(values).decode(errors="ignore")

    def agrees_with(self, other: Vocabulary) -> bool:
        return isinstance(other, ByteVocabulary)


class CustomVocabulary(Vocabulary):
    """A wrapper of any other `seqio.Vocabulary`. That is code, so a checkpoint can't hold it."""

    def __init__(self, original: seqio.Vocabulary):
        if original.eos_id not in (EOS_ID, None):
            raise UserError(f"T5 needs EOS at id 1, not {original.eos_id}. Give {type(original).__name__} eos_id=1.")
        self.original = original

    @property
    def size(self) -> int:
        return self.original.vocab_size

    def encode(self, text: str) -> list[int]:
        return list(self.original.encode(text))

    def decode(self, ids: Iterable[int]) -> str:
        return self.original.decode([int(index) for index in ids if index not in (PAD_ID, EOS_ID)])

    def keeps(self, character: str) -> bool:
        return True  # Its units needn't be characters, so there is no telling.

    def agrees_with(self, other: Vocabulary) -> bool:
        # Most vocabularies define no equality, so kind and size are all there is to go by.
        same_kind = isinstance(other, CustomVocabulary) and type(other.original) is type(self.original)
        return same_kind and other.size == self.size

    def __str__(self) -> str:
        return f"{type(self.original).__name__} of {self.size:,} ids"
