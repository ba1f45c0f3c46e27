"""Reading and writing a vocabulary as Transformers' tokenizer files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.tokenizers.tokenizer_json import to_sentencepiece, to_tokenizer_json
from ipu_t5.tokenizers.vocabulary import (
    SENTINEL,
    T5_SENTINELS,
    ByteVocabulary,
    ModelProto,
    SentencePieceVocabulary,
    Vocabulary,
)

PIECE_FILES = ("spiece.model", "tokenizer.json")
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
# Every file that may have a say in a folder's ids.
FILES = (
    TOKENIZER_CONFIG_FILE,
    "tokenizer.json",
    "spiece.model",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
_PATH_FIELDS = ("input", "model_prefix", "seed_sentencepieces_file", "normalization_rule_tsv")
_CUSTOM_KEY = "ipu_t5_custom_vocabulary"


def read_vocabulary(folder: Path) -> Vocabulary | None:
    """The vocabulary in a folder's tokenizer files, or None if it has none."""
    if is_byte_tokenizer(folder):
        return ByteVocabulary()
    config = _read_config(folder)
    pieces, tokenizer = (folder / name for name in PIECE_FILES)
    # Only tokenizer.json lists tokens that were added after the pieces, so it is the fuller record if it has any.
    added = [token["content"] for token in config.get("added_tokens_decoder", {}).values()]
    has_additions = any(not SENTINEL.fullmatch(token) and token not in ("<pad>", "</s>", "<unk>") for token in added)
    if tokenizer.is_file() and (has_additions or not pieces.is_file()):
        return SentencePieceVocabulary(to_sentencepiece(read_json(tokenizer), tokenizer), extra_ids=0)
    if pieces.is_file():
        return read_sentencepiece(pieces, config.get("extra_ids", T5_SENTINELS))
    return None


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (*PIECE_FILES, TOKENIZER_CONFIG_FILE))


def has_added_pieces(folder: Path) -> bool:
    """Whether a run has added pieces to the folder's vocabulary."""
    vocabulary = read_vocabulary(folder)
    return isinstance(vocabulary, SentencePieceVocabulary) and bool(vocabulary.added_pieces)


def is_byte_tokenizer(folder: Path) -> bool:
    return _read_config(folder).get("tokenizer_class") == "ByT5Tokenizer"


def custom_vocabulary_name(folder: Path) -> str | None:
    """Describes the vocabulary of a model that was trained with one that can't be stored."""
    return _read_config(folder).get(_CUSTOM_KEY)


def read_sentencepiece(path: Path, extra_ids: int = T5_SENTINELS) -> Vocabulary:
    """The vocabulary in a SentencePiece file, with `extra_ids` sentinels after its pieces."""
    try:
        return SentencePieceVocabulary(path.read_bytes(), extra_ids)
    except (DecodeError, RuntimeError) as error:
        raise UserError(
            f"{path} isn't a SentencePiece model ({first_line(error)}). Give a file such as T5's spiece.model."
        ) from None


def write_vocabulary(folder: Path, vocabulary: Vocabulary) -> None:
    """Writes tokenizer files from which Transformers gives the same ids. Of a custom class, only the name is kept."""
    config: dict[str, Any]
    if isinstance(vocabulary, SentencePieceVocabulary) and vocabulary.added_pieces:
        # Transformers' T5Tokenizer would put a space after each added piece, and turn a newline into another.
        (folder / PIECE_FILES[0]).write_bytes(vocabulary.serialized)
        write_json(folder / PIECE_FILES[1], to_tokenizer_json(vocabulary))
        special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
        options = {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **special, **options}
    elif isinstance(vocabulary, SentencePieceVocabulary):
        # Transformers adds trailing sentinels itself, under its own spelling.
        pieces, extra_ids = _without_trailing_sentinels(vocabulary)
        (folder / PIECE_FILES[0]).write_bytes(pieces)
        config = {"tokenizer_class": "T5Tokenizer", "extra_ids": extra_ids, "clean_up_tokenization_spaces": False}
        config["legacy"] = True  # Transformers 4's default, about which it lectures unless told.
    elif isinstance(vocabulary, ByteVocabulary):
        config = {"tokenizer_class": "ByT5Tokenizer"}
    else:
        config = {_CUSTOM_KEY: str(vocabulary)}
    write_json(folder / TOKENIZER_CONFIG_FILE, config)


def remove_training_details(folder: Path) -> None:
    """Removes from a SentencePiece file the paths that it was trained from, and any self-test sentences."""
    if (path := folder / PIECE_FILES[0]).is_file():
        # By a list of what stays, since the library's own description of the file may not name the sentences' field.
        kept = ("pieces", "trainer_spec", "normalizer_spec", "denormalizer_spec")
        given = ModelProto.FromString(path.read_bytes()).ListFields()
        model = ModelProto(**{field.name: value for field, value in given if field.name in kept})
        for spec in (model.trainer_spec, model.normalizer_spec, model.denormalizer_spec):
            for field, _ in spec.ListFields():
                if field.name in _PATH_FIELDS:
                    spec.ClearField(field.name)
        path.write_bytes(model.SerializeToString())


def add_fast_tokenizer(folder: Path) -> None:
    """Adds the tokenizer.json that tools other than Transformers look for."""
    if (folder / PIECE_FILES[0]).is_file() and not (folder / PIECE_FILES[1]).is_file():
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True).backend_tokenizer
        # Its own `save` reports a full disk as a bare Exception.
        (folder / PIECE_FILES[1]).write_bytes(tokenizer.to_str(pretty=True).encode())


def set_max_length(folder: Path, length: int) -> None:
    """Sets the length at which Transformers' `truncation=True` cuts."""
    write_json(folder / TOKENIZER_CONFIG_FILE, {**_read_config(folder), "model_max_length": length})


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / TOKENIZER_CONFIG_FILE
    return read_json(path) if path.is_file() else {}


def _without_trailing_sentinels(vocabulary: SentencePieceVocabulary) -> tuple[bytes, int]:
    model = ModelProto.FromString(vocabulary.serialized)
    count = len(vocabulary.sentinel_ids)
    if vocabulary.sentinel_ids != [vocabulary.size - 1 - number for number in range(count)]:
        return vocabulary.serialized, 0
    del model.pieces[vocabulary.size - count :]
    return model.SerializeToString(), count
