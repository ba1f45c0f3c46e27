"""The tokenizer files that llama.cpp's converter needs in an export, since it doesn't take pieces from tokenizer.json.

It reads a SentencePiece model, by preference `tokenizer.model`, and then `added_tokens.json`. Both are derived from the
export's other files, which still decide the ids in ipu_t5 and in Transformers.
"""

from __future__ import annotations

import base64
import math
from pathlib import Path
from typing import Iterable

import numpy as np
import sentencepiece

from ipu_t5.checkpoints.tokenizer_files import ADDED_TOKENS_FILE, SENTENCEPIECE_FILES
from ipu_t5.core.json_files import write_json
from ipu_t5.tokenizers.json_vocabulary import JsonVocabulary
from ipu_t5.tokenizers.tokenizer_json import steps_of
from ipu_t5.tokenizers.vocabulary import SPACE_RUNS, ModelProto, SentencePieceVocabulary, Vocabulary

_MODEL_FILE = "tokenizer.model"
_PROBED = [*map(chr, range(ord("!"), ord("~") + 1)), *"\t\néÉß²…ﬁ中"]
# The fields of a unit in a Darts double-array trie, which is how SentencePiece stores its normalization rules.
_IS_VALUE, _IS_FAR, _ENDS_KEY, _LABEL = 1 << 31, 1 << 9, 1 << 8, 0xFF


def write_llama_cpp_files(folder: Path, vocabulary: Vocabulary) -> None:
    """Adds them beside the vocabulary's own files. If no Unigram model can stand for it, the converter will refuse."""
    model = None
    if isinstance(vocabulary, SentencePieceVocabulary):
        model = _from_sentencepiece(vocabulary)
    elif isinstance(vocabulary, JsonVocabulary):
        if not vocabulary.files.keys() & set(SENTENCEPIECE_FILES):
            model = _from_json(vocabulary)
        if added := _added_tokens(vocabulary):
            write_json(folder / ADDED_TOKENS_FILE, added)
    if model is not None:
        (folder / _MODEL_FILE).write_bytes(model.SerializeToString())


def _added_tokens(vocabulary: JsonVocabulary) -> dict[str, int]:
    """The tokens that are found wherever they stand, with their ids."""
    pieces = {*vocabulary.control_ids, vocabulary.unk_id}
    if vocabulary.keeps_spaces:  # llama.cpp would make a token of the space before an added token.
        pieces.update(vocabulary.sentinel_ids)
    return {token["content"]: token["id"] for token in vocabulary.spec["added_tokens"] if token["id"] not in pieces}


def _from_sentencepiece(vocabulary: SentencePieceVocabulary) -> ModelProto | None:
    """Its model, with the sentinels that `spiece.model` leaves to the config."""
    model = ModelProto.FromString(vocabulary.serialized)
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        return None
    # The converter takes user-defined pieces for ordinary ones, so llama.cpp would normalize an added line break away.
    normalizer = model.normalizer_spec
    normalizer.precompiled_charsmap = _without_rules(normalizer.precompiled_charsmap, vocabulary.added_pieces)
    return model


def _from_json(vocabulary: JsonVocabulary) -> ModelProto | None:
    """A SentencePiece model with a tokenizer.json's pieces and character map. None if it gives other ids."""
    table, pieces = vocabulary.spec["model"], vocabulary.pieces
    is_unigram = isinstance(table["vocab"], list) and not table.get("byte_fallback")
    if not is_unigram or vocabulary.start_ids or vocabulary.unk_id is None:
        return None
    scores = dict(table["vocab"])
    # The tokenizer.json leaves a run's last space to the next word. So does SentencePiece, if a space costs about as
    # much in a run as alone, unless the word begins with a lone `▁`. Multiples of 1/64 keep ties between cuts exact.
    space = (math.floor(64 * scores.get("▁", 0)) + 1) / 64
    scores.update({run: len(run) * space for run in SPACE_RUNS if run in vocabulary.added_pieces})

    model, kinds = ModelProto(), ModelProto.SentencePiece
    for piece in pieces:
        model.pieces.add(piece=piece, score=scores.get(piece, 0.0))
    for index in vocabulary.sentinel_ids:
        model.pieces[index].piece, model.pieces[index].score = "▁" + pieces[index].lstrip("▁"), 0.0
    for index in vocabulary.control_ids:
        model.pieces[index].type = kinds.CONTROL
    model.pieces[vocabulary.unk_id].type = kinds.UNKNOWN
    maps = [step["precompiled_charsmap"] or "" for step in steps_of(vocabulary.spec, "normalizer", "Precompiled")]
    character_map = base64.b64decode(maps[0]) if maps else b""
    model.normalizer_spec.precompiled_charsmap = _without_rules(character_map, vocabulary.added_pieces)
    model.normalizer_spec.remove_extra_whitespaces = not vocabulary.keeps_spaces
    return model if _gives_same_ids(model, vocabulary) else None


def _gives_same_ids(model: ModelProto, vocabulary: JsonVocabulary) -> bool:
    """Tries the model on some characters, since a tokenizer.json may have any steps, such as lowercasing."""
    try:
        processor = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    except RuntimeError:  # It allows no empty or repeated piece.
        return False
    characters = [*_PROBED, *(piece for piece in vocabulary.added_pieces if piece not in SPACE_RUNS)]
    texts = [text for each in characters if vocabulary.without_added_tokens(text := f"the a{each}e") == text]
    return all(processor.encode(text) == vocabulary.encode(text) for text in texts)


def _without_rules(character_map: bytes, characters: Iterable[str]) -> bytes:
    """A `precompiled_charsmap` that leaves these characters as they are.

    It is the trie's size in bytes, the trie, and the replacements. SentencePiece 0.2.0 can't decompile one.
    """
    if not character_map:
        return character_map
    edited = bytearray(character_map)
    units = np.frombuffer(edited, "<u4", count=int.from_bytes(edited[:4], "little") // 4, offset=4)
    for character in characters:
        index = 0
        for byte in character.encode():
            unit = int(units[index])
            index ^= (unit >> 10 << (8 if unit & _IS_FAR else 0)) ^ byte
            if units[index] & (_IS_VALUE | _LABEL) != byte:
                break
        else:
            if units[index] & _ENDS_KEY:
                units[index] = _IS_VALUE  # No byte leads to a value.
    return bytes(edited)
