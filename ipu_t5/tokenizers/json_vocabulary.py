"""`JsonVocabulary`: a `tokenizer.json`, run by Hugging Face's tokenizers library."""

from __future__ import annotations

import base64
import functools
import json
import re
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
from tokenizers import Tokenizer

from ipu_t5.tokenizers import tokenizer_json
from ipu_t5.tokenizers.tokenizer_json import Spec
from ipu_t5.tokenizers.vocabulary import (
    SENTINEL,
    SPACE_RUNS,
    ModelProto,
    PieceVocabulary,
    SentencePieceVocabulary,
    any_of,
)

_UNKNOWN_TEXT = " ⁇ "  # As SentencePiece writes it.
# Where SentencePiece and the tokenizers library may differ: at `<`, which begins the added tokens; beyond the Latin
# script, since they normalize combining marks differently; and in repeats, where the ways to cut a word tie.
_NOT_PLAIN = re.compile(r"[^\t\n -;=-~\xa0-\u024f\u2010-\u2027]")
_REPEAT = re.compile(r"(\S)(?:\1\1|(\S)\1\2)")


class JsonVocabulary(PieceVocabulary):
    """A `tokenizer.json`. It gives Transformers' ids, except that a typed `</s>`, `<s>` or `<pad>` stays text.

    Attributes:
        spec: The file's content.
        config: Transformers' settings for it, as in `tokenizer_config.json`.
        files: The slow tokenizer's files that it came with, by name, for an export to give back.
        sentencepiece: The SentencePiece model that it was converted from, if it is among the `files` and takes the
            same steps. It is five times as fast, so it is given plain text, and TensorFlow can run it.
    """

    def __init__(
        self, spec: Spec, config: Mapping[str, Any], files: Mapping[str, bytes], added_pieces: Sequence[str] = ()
    ):
        self.spec, self.config, self.files = spec, config, files
        self._added_pieces = list(added_pieces)
        self._pieces = tokenizer_json.pieces_of(spec)
        self._added_tokens = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self.start_ids, self.eos_id = tokenizer_json.start_and_end_ids(spec)
        self.pad_id = self._id_of(config.get("pad_token", "<pad>"))
        self.unk_id = spec["model"].get("unk_id", self._id_of(spec["model"].get("unk_token")))
        self.sentencepiece = self._same_sentencepiece()
        self._tokenizer = self._make_tokenizer()

    @property
    def size(self) -> int:
        return len(self._pieces)

    @property
    def pieces(self) -> list[str]:
        return self._pieces

    @property
    def added_pieces(self) -> list[str]:
        return self._added_pieces

    @property
    def additions(self) -> set[str]:
        return {*self._added_pieces, *self._own_tokens}

    @functools.cached_property
    def serialized(self) -> bytes:
        """The `tokenizer.json`."""
        return json.dumps(self.spec, ensure_ascii=False).encode()

    @property
    def splits_at_sentinels(self) -> bool:
        """Whether its sentinels are added tokens, and so are found wherever they stand. mT5's are only pieces."""
        return "<extra_id_0>" in self._added_tokens

    def encode(self, text: str) -> list[int]:
        if self.sentencepiece and _is_plain(text):
            return self.sentencepiece.encode(text)
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        if self.sentencepiece:
            return self.sentencepiece.decode(ids)
        # The embedding table is padded past the vocabulary, and a model may pick one of the spare ids.
        written, size = self._written, self.size
        return self._join([piece for index in ids if (piece := written[min(index, size)])])

    def normalize(self, text: str) -> str:
        if self.sentencepiece and not _NOT_PLAIN.search(text):
            return self.sentencepiece.normalize(text).lstrip(" ")
        normalizer, pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        if normalizer is not None:  # In tokenizers 0.20, a sequence of steps is false.
            text = normalizer.normalize_str(text)
        words = [text] if pre_tokenizer is None else [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]
        return self._join(words)

    def rewrites(self, character: str) -> bool:
        return character not in self._added_tokens and super().rewrites(character)

    def lacks(self, character: str) -> bool:
        ids = self.encode(character)  # A BPE model with no unknown token drops what it doesn't have.
        return self.unk_id in ids or (not ids and bool(self.normalize(character).strip()))

    @functools.cached_property
    def keeps_spaces(self) -> bool:
        return not self.rewrites("   ")

    def without_added_tokens(self, text: str) -> str:
        return self._any_added_token.sub("", super().without_added_tokens(text))

    def can_add(self, piece: str) -> bool:
        if not tokenizer_json.can_extend(self.spec) or piece in ("\0", "▁", *self._added_pieces):
            return False
        if piece in SPACE_RUNS:
            return not self.keeps_spaces and tokenizer_json.can_keep_spaces(self.spec)
        return self.rewrites(piece) or self._id_of(piece) is None

    def with_pieces(self, pieces: Iterable[str]) -> JsonVocabulary:
        pieces = list(pieces)
        verbatim = [piece for piece in pieces if piece not in SPACE_RUNS and self.rewrites(piece)]
        spec = tokenizer_json.with_pieces(self.spec, pieces, verbatim)
        return JsonVocabulary(spec, self.config, {}, [*self._added_pieces, *pieces])

    def with_seqio_ids(self) -> PieceVocabulary:
        """Its SentencePiece file as seqio runs it, if it came with one that has all its pieces. Otherwise itself."""
        if not (serialized := self.files.get(tokenizer_json.SENTENCEPIECE_FILE)):
            return self
        other = SentencePieceVocabulary(serialized, len(self.sentinel_ids))
        return other if other.size == self.size and other.agrees_with(self) else self

    def __str__(self) -> str:
        return f"tokenizer of {self.size:,} ids"

    def _make_tokenizer(self) -> Tokenizer:
        spec = tokenizer_json.for_encoding(self.spec, {self._pieces[index] for index in self.control_ids})
        tokenizer = Tokenizer.from_str(json.dumps(spec))
        tokenizer.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        return tokenizer

    @functools.cached_property
    def _own_tokens(self) -> set[str]:
        """The added tokens, apart from those that every T5 has."""
        usual = {*self.control_ids, self.unk_id}
        return {text for text, index in self._added_tokens.items() if not (index in usual or SENTINEL.fullmatch(text))}

    @functools.cached_property
    def _any_added_token(self) -> re.Pattern[str]:
        return any_of(text for text, index in self._added_tokens.items() if index not in self.control_ids)

    @functools.cached_property
    def _written(self) -> list[str]:
        """What the decoder is given for each id, and last, for a spare one."""
        written = [*self._pieces, _UNKNOWN_TEXT if self.unk_id is not None else ""]
        if self.encode("a <extra_id_0>") == self.encode("a<extra_id_0>"):  # The space is dropped, and is the likelier.
            for index in self.sentinel_ids:
                written[index] = "▁" + written[index].lstrip("▁")
        if self.unk_id is not None:
            written[self.unk_id] = _UNKNOWN_TEXT
        for index in self.control_ids:
            written[index] = ""
        return written

    def _join(self, pieces: list[str]) -> str:
        if not pieces:
            return ""
        decoder = self._tokenizer.decoder
        return " ".join(pieces) if decoder is None else decoder.decode(pieces)

    def _id_of(self, piece: str | None) -> int | None:
        if piece is None or piece in self._added_tokens:
            return self._added_tokens.get(piece)
        return self._pieces.index(piece) if piece in self._pieces else None

    def _same_sentencepiece(self) -> SentencePieceVocabulary | None:
        serialized = self.files.get(tokenizer_json.SENTENCEPIECE_FILE)
        if not serialized or self._own_tokens or self.start_ids or self.config.get("split_special_tokens"):
            return None
        model = ModelProto.FromString(serialized)
        trainer, normalizer, count = model.trainer_spec, model.normalizer_spec, len(model.pieces)
        takes_same_steps = (
            tokenizer_json.is_as_t5_tokenizer_makes_it(self.spec)
            and self.spec["normalizer"]
            and base64.b64decode(self.spec["normalizer"]["precompiled_charsmap"]) == normalizer.precompiled_charsmap
            and (trainer.model_type, trainer.byte_fallback) == (trainer.UNIGRAM, False)
            and (trainer.pad_id, trainer.eos_id, trainer.unk_id) == (self.pad_id, self.eos_id, self.unk_id)
            and all((normalizer.add_dummy_prefix, normalizer.remove_extra_whitespaces, trainer.split_by_whitespace))
            and not (trainer.user_defined_symbols or trainer.control_symbols)
        )
        if not takes_same_steps:
            return None
        other = SentencePieceVocabulary(serialized, self.size - count)
        scores = np.array([score for _, score in self.spec["model"]["vocab"][:count]], np.float32)
        is_same = (
            other.pieces[:count] == self._pieces[:count]
            and [piece[1:] for piece in other.pieces[count:]] == self._pieces[count:]
            and other.processor.get_score(list(range(count))) == scores.tolist()
            and other.rewrites("\n")
        )
        return other if is_same else None


def _is_plain(text: str) -> bool:
    return not (_NOT_PLAIN.search(text) or _REPEAT.search(text))
