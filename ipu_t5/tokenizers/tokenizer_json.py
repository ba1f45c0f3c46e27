"""Converting between a SentencePiece model and the `tokenizer.json` of Hugging Face's tokenizers library."""

from __future__ import annotations

import base64
import json
from pathlib import Path
from typing import Any, Mapping

from ipu_t5.core.batch import EOS_ID
from ipu_t5.core.errors import UserError
from ipu_t5.tokenizers.vocabulary import SENTINEL, ModelProto, SentencePieceVocabulary

_PRIVATE_USE = 0x100000  # The start of a plane of characters that no normalizer touches.
_KEEPS_SPACES = {"type": "Prepend", "prepend": "▁"}
_COLLAPSES_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
_SENTINEL_SCORE = -1000.0  # A score that no way of spelling a sentinel out would lose to.


def to_sentencepiece(tokenizer: Mapping[str, Any], path: Path) -> bytes:
    """Rebuilds the SentencePiece model that a tokenizer.json was converted from. seqio can use no other form."""
    if tokenizer.get("model", {}).get("type") != "Unigram":
        raise UserError(f"{path} isn't a T5 tokenizer. Pass a SentencePiece file as vocabulary.")
    kinds = ModelProto.SentencePiece
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    entries = {**{index: (text, 0.0) for index, text in added.items()}, **dict(enumerate(tokenizer["model"]["vocab"]))}
    byte_fallback = tokenizer["model"].get("byte_fallback", False)
    normalizer = tokenizer.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    protected = {step["pattern"].get("String") for step in steps if _is_placeholder(step.get("content", ""))}
    model = ModelProto()
    for index, (piece, score) in sorted(entries.items()):
        kind = kinds.USER_DEFINED if index in added or piece in protected else kinds.NORMAL
        if index == tokenizer["model"]["unk_id"]:
            kind = kinds.UNKNOWN
        elif piece in ("<pad>", "</s>"):
            kind = kinds.CONTROL
        elif SENTINEL.fullmatch(piece):
            piece, score, kind = "▁" + piece.lstrip("▁"), 0.0, kinds.USER_DEFINED
        elif byte_fallback and len(piece) == 6 and piece.startswith("<0x"):
            kind = kinds.BYTE
        model.pieces.add(piece=piece, score=score, type=kind)
    model.trainer_spec.byte_fallback = byte_fallback
    model.trainer_spec.unk_id = tokenizer["model"]["unk_id"]
    if _KEEPS_SPACES in steps and _COLLAPSES_SPACES not in steps:
        model.normalizer_spec.remove_extra_whitespaces = False
    for step in steps:
        if step.get("precompiled_charsmap"):
            model.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
    return model.SerializeToString()


def to_tokenizer_json(vocabulary: SentencePieceVocabulary) -> dict[str, Any]:
    """A tokenizer.json that takes SentencePiece's own steps, and so gives its ids even with added pieces."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors

    model = ModelProto.FromString(vocabulary.serialized)
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    for index in vocabulary.sentinel_ids:  # They are found as added tokens, and as in seqio only where a word starts.
        pieces[index] = (pieces[index][0].lstrip("▁"), _SENTINEL_SCORE)
    added = model.pieces[vocabulary.size - len(vocabulary.added_pieces) :]
    protected = [piece.piece for piece in added if piece.type == ModelProto.SentencePiece.USER_DEFINED]
    placeholders = {piece: chr(_PRIVATE_USE + index) for index, piece in enumerate(protected)}
    character_map = model.normalizer_spec.precompiled_charsmap
    collapsing = [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]

    tokenizer = Tokenizer(models.Unigram(pieces, vocabulary.processor.unk_id(), model.trainer_spec.byte_fallback))
    tokenizer.normalizer = normalizers.Sequence(
        [
            *(normalizers.Replace(piece, placeholder) for piece, placeholder in placeholders.items()),
            # `Precompiled` alone composes no Hangul or kana, and drops the second of two accents.
            *([normalizers.NFC()] if "é" in vocabulary.normalize("e\u0301") else []),
            *([normalizers.Precompiled(character_map)] if character_map else []),
            *([] if vocabulary.keeps_spaces else collapsing),
            *(normalizers.Replace(placeholder, piece) for piece, placeholder in placeholders.items()),
            normalizers.Prepend("▁"),  # `Metaspace` would put none before a space, and so lose one of an indentation.
            normalizers.Replace(" ", "▁"),
        ]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace(Regex(r"\A(?=<extra_id_)"), " "),
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Replace(Regex(r"\A " if vocabulary.keeps_spaces else r"\A +"), ""),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", EOS_ID)])
    sentinels = [AddedToken(pieces[index][0], normalized=True, special=True) for index in vocabulary.sentinel_ids]
    tokenizer.add_special_tokens(["<pad>", "</s>", "<unk>", *sentinels])
    return json.loads(tokenizer.to_str())


def _is_placeholder(text: str) -> bool:
    return len(text) == 1 and ord(text) >= _PRIVATE_USE
