"""Reading and writing a vocabulary as Transformers' tokenizer files, and checking that it fits its model."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from pathlib import Path
from typing import Any, Iterator, Mapping

from google.protobuf.message import DecodeError

from ipu_t5.core.errors import NotFoundError, UserError, first_line
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.models.architecture import Architecture
from ipu_t5.tokenizers import tokenizer_json
from ipu_t5.tokenizers.json_vocabulary import JsonVocabulary
from ipu_t5.tokenizers.tokenizer_json import SENTENCEPIECE_FILE, Spec
from ipu_t5.tokenizers.vocabulary import (
    T5_SENTINELS,
    AddedToken,
    ByteVocabulary,
    IdVocabulary,
    ModelProto,
    PieceVocabulary,
    SentencePieceVocabulary,
    Vocabulary,
)

TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TOKENIZER_FILE = "tokenizer.json"
ADDED_TOKENS_FILE = "added_tokens.json"
_SPECIAL_TOKENS_FILE = "special_tokens_map.json"
SENTENCEPIECE_FILES = (SENTENCEPIECE_FILE, "tokenizer.model", "sentencepiece.bpe.model")
_PIECE_FILES = (*SENTENCEPIECE_FILES, "vocab.json", "merges.txt", "vocab.txt")
# Every file that may have a say in a folder's ids.
FILES = (TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, *_PIECE_FILES, ADDED_TOKENS_FILE, _SPECIAL_TOKENS_FILE)

_MODEL_CONFIG_FILE = "config.json"
_T5_CLASSES = ("T5Tokenizer", "T5TokenizerFast", "MT5Tokenizer", "MT5TokenizerFast")
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # They run a tokenizer.json as it is.
_BYTE_CLASS = "ByT5Tokenizer"
_BYT5_EXTRA_IDS = 125
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_PLAIN_OPTIONS = {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
_PATH_FIELDS = ("input", "model_prefix", "seed_sentencepieces_file", "normalization_rule_tsv")
# The arguments of `from_pretrained` that some release of Transformers has saved in the config.
_LOADING_KEY = re.compile(r".*(_file|_dir|_path)|(use_auth_)?token|proxies|is_local|local_files_only|auto_map")
_CUSTOM_KEY = "ipu_t5_custom_vocabulary"
_IDS_KEY = "ipu_t5_ready_made_ids"
_ADDED_PIECES_KEY = "ipu_t5_added_pieces"  # It also says that the tokenizer.json is the one that was run.
_REMEDY = "Restore the model's own tokenizer files, or pass another as vocabulary."


def read_vocabulary(folder: Path) -> Vocabulary | None:
    """The vocabulary in a folder's tokenizer files. None if it has none, or was trained with one that is code."""
    paths = [folder / name for name in (*FILES, _MODEL_CONFIG_FILE)]
    stats = [(path.name, path.stat()) for path in paths if path.is_file()]
    return _read_vocabulary(folder, tuple((name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats))


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in FILES)


def has_added_pieces(folder: Path) -> bool:
    """Whether a run, or Transformers' `add_tokens`, has added to the folder's vocabulary."""
    vocabulary = read_vocabulary(folder)
    return isinstance(vocabulary, PieceVocabulary) and bool(vocabulary.additions)


def custom_vocabulary_name(folder: Path) -> str | None:
    """Describes the vocabulary of a model that was trained with one that can't be stored."""
    return _read_object(folder / TOKENIZER_CONFIG_FILE).get(_CUSTOM_KEY)


def read_sentencepiece(path: Path, extra_ids: int = T5_SENTINELS) -> SentencePieceVocabulary:
    """The vocabulary in a SentencePiece file, with `extra_ids` sentinels after its pieces."""
    try:
        return SentencePieceVocabulary(path.read_bytes(), extra_ids)
    except (DecodeError, RuntimeError) as error:
        raise UserError(
            f"{path} isn't a SentencePiece model ({first_line(error)}). Give a file such as T5's spiece.model."
        ) from None


def check_fits(vocabulary: Vocabulary, architecture: Architecture, folder: Path | None = None) -> None:
    """Checks that the model has an embedding for each id, and the same special ids. `folder` holds the vocabulary."""
    subject = f"The tokenizer in {_main_file(folder)}" if folder else f"The vocabulary (a {vocabulary})"
    if vocabulary.size > architecture.vocab_size:
        raise UserError(
            f"{subject} doesn't fit the model's {architecture.vocab_size:,} embeddings. "
            f"Pass the model's own as vocabulary, or use a vocab_size of at least {vocabulary.size}."
        )
    for name, key, own in (("EOS", "eos_token_id", vocabulary.eos_id), ("padding", "pad_token_id", vocabulary.pad_id)):
        if own not in (None, getattr(architecture, key)):
            raise UserError(
                f"{subject} has {name} at id {own}, and the model's {key} is {getattr(architecture, key)}. "
                f"Pass the model's own as vocabulary, or set {key} to {own} in its config."
            )


def write_vocabulary(folder: Path, vocabulary: Vocabulary) -> None:
    """Writes tokenizer files from which Transformers gives the same ids. Of a custom class, only the name is kept."""
    config: dict[str, Any]
    if isinstance(vocabulary, JsonVocabulary):
        for name, content in {**vocabulary.files, TOKENIZER_FILE: vocabulary.serialized}.items():
            (folder / name).write_bytes(content)
        given = _as_plain_class(vocabulary.config) if vocabulary.added_pieces else vocabulary.config
        # Transformers 5 can't read a token's flags in these lists, and finds them in the tokenizer.json.
        lists = {key: [*map(_text, given[key])] for key in _TOKEN_LISTS if isinstance(given.get(key), list)}
        config = {**given, **lists, "clean_up_tokenization_spaces": False, _ADDED_PIECES_KEY: vocabulary.added_pieces}
    elif isinstance(vocabulary, SentencePieceVocabulary):
        config = _write_sentencepiece(folder, vocabulary)
    elif isinstance(vocabulary, ByteVocabulary):
        config = {"tokenizer_class": _BYTE_CLASS, "extra_ids": 0}
        if vocabulary.added_tokens:
            config["added_tokens_decoder"] = vocabulary.added_tokens
    elif isinstance(vocabulary, IdVocabulary):
        config = {_IDS_KEY: {"size": vocabulary.size, "eos_id": vocabulary.eos_id}}
    else:
        config = {_CUSTOM_KEY: str(vocabulary)}
    write_json(folder / TOKENIZER_CONFIG_FILE, config)


def remove_training_details(folder: Path) -> None:
    """Removes from a SentencePiece file the paths that it was trained from, and any self-test sentences."""
    for path in filter(Path.is_file, (folder / name for name in SENTENCEPIECE_FILES)):
        # By a list of what stays, since the library's own description of the file may not name the sentences' field.
        kept = ("pieces", "trainer_spec", "normalizer_spec", "denormalizer_spec")
        given = ModelProto.FromString(path.read_bytes()).ListFields()
        model = ModelProto(**{field.name: value for field, value in given if field.name in kept})
        for spec in (model.trainer_spec, model.normalizer_spec, model.denormalizer_spec):
            for field, _ in spec.ListFields():
                if field.name in _PATH_FIELDS:
                    spec.ClearField(field.name)
        path.write_bytes(model.SerializeToString())


def set_max_length(folder: Path, length: int) -> None:
    """Sets the length at which Transformers' `truncation=True` cuts."""
    path = folder / TOKENIZER_CONFIG_FILE
    write_json(path, {**_read_object(path), "model_max_length": length})


@functools.lru_cache(maxsize=2)
def _read_vocabulary(folder: Path, versions: object) -> Vocabulary | None:
    """`versions` only keys the cache, which spares the checks before a load from reading the files again."""
    config = _read_object(folder / TOKENIZER_CONFIG_FILE)
    model_config = _read_object(folder / _MODEL_CONFIG_FILE)
    name = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if _CUSTOM_KEY in config or not (has_vocabulary(folder) or name == _BYTE_CLASS):
        return None
    with _naming_errors(folder):
        if _IDS_KEY in config:
            return IdVocabulary(**config[_IDS_KEY])
        if name == _BYTE_CLASS:
            return _read_bytes(folder, config, model_config)
        is_bare = not (config or model_config or (folder / TOKENIZER_FILE).is_file())
        if (is_bare or _is_written_for_sentencepiece(config)) and (folder / SENTENCEPIECE_FILE).is_file():
            return read_sentencepiece(folder / SENTENCEPIECE_FILE, config.get("extra_ids", T5_SENTINELS))
        return _read_json_vocabulary(folder, {**config, "tokenizer_class": name or _T5_CLASSES[0]}, model_config)


@contextlib.contextmanager
def _naming_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, PermissionError, MemoryError):
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        path = _main_file(folder)
        place = f"{path} and merges.txt" if path.name == "vocab.json" else path
        raise UserError(f"Can't use the tokenizer in {place}: {cause}. {_REMEDY}") from error


def _main_file(folder: Path) -> Path:
    paths = (folder / name for name in (TOKENIZER_FILE, *_PIECE_FILES, TOKENIZER_CONFIG_FILE))
    return next(filter(Path.is_file, paths), folder)


def _read_object(path: Path) -> dict[str, Any]:
    """A JSON file's object, or an empty one if there is no file."""
    content = read_json(path) if path.is_file() else {}
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object, not {content!r:.40}. Restore it.")
    return content


def _read_json_vocabulary(folder: Path, config: dict[str, Any], model_config: Mapping[str, Any]) -> JsonVocabulary:
    """The tokenizer that Transformers would make of a folder. Importing it takes seconds, so that is a last resort."""
    files = {name: (folder / name).read_bytes() for name in _PIECE_FILES if (folder / name).is_file()}
    for name in set(files) & set(SENTENCEPIECE_FILES):
        with contextlib.suppress(DecodeError):
            if ModelProto.FromString(files[name]).pieces:
                continue
        raise UserError(f"{folder / name} isn't a SentencePiece model. {_REMEDY}")
    if files.get("merges.txt") == b"" and not (folder / TOKENIZER_FILE).is_file():  # Every word would be spelt out.
        raise UserError(f"{folder / 'merges.txt'} is empty. {_REMEDY}")
    config = _with_special_tokens(folder, config)
    is_t5 = config["tokenizer_class"] in _T5_CLASSES
    is_umt5 = model_config.get("model_type") == "umt5"  # Transformers runs its tokenizer.json as it is, in any class.
    is_known = is_t5 or is_umt5 or config["tokenizer_class"] in _PLAIN_CLASSES or _ADDED_PIECES_KEY in config
    if is_t5:
        config = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>", **config}
    added_pieces = []
    if is_known and (folder / TOKENIZER_FILE).is_file():
        spec, added_pieces = _read_spec(folder, config), config.get(_ADDED_PIECES_KEY, [])
    else:
        spec, config = _convert_with_transformers(folder, config)
        if is_t5 and isinstance(spec["model"]["vocab"], list):
            # In Transformers 5 that class takes any model for a Unigram like T5's: UMT5's, and even a BPE.
            model = ModelProto.FromString(files[SENTENCEPIECE_FILE])
            if is_umt5 or model.trainer_spec.model_type == model.trainer_spec.BPE:
                spec = tokenizer_json.with_model_of(spec, model)
    if is_umt5:
        config = _as_plain_class(config)
    elif is_t5:
        spec, config = _as_t5_tokenizer(spec, config, model_config.get("vocab_size"))
    return JsonVocabulary(spec, config, files, added_pieces)


def _read_spec(folder: Path, config: Mapping[str, Any]) -> Spec:
    """A folder's tokenizer.json, with the tokens that its other files add."""
    spec = {"added_tokens": [], "normalizer": None, **_read_object(folder / TOKENIZER_FILE)}
    numbered = _numbered_tokens(folder, config)
    if "added_tokens_decoder" in config and _ADDED_PIECES_KEY not in config:  # Then its flags count, not the file's.
        spec = tokenizer_json.with_added_tokens(spec, numbered)
    return _with_missing(_with_missing(spec, numbered), _special_tokens(config))


def _as_t5_tokenizer(spec: Spec, config: dict[str, Any], vocab_size: int | None) -> tuple[Spec, dict[str, Any]]:
    """What Transformers 5's `T5Tokenizer` makes of a tokenizer.json, and the config to save with it."""
    with_sentinels = _with_missing(spec, _sentinels(config, T5_SENTINELS))
    if with_sentinels is spec or not vocab_size or len(tokenizer_json.pieces_of(with_sentinels)) <= vocab_size:
        spec = with_sentinels
    else:  # Transformers adds them all the same, though the model has no embeddings for them.
        config = {**config, "extra_ids": 0}
    spec = tokenizer_json.ending_in(spec, config["eos_token"])
    if tokenizer_json.is_converted_from_t5(spec):
        # Given `add_prefix_space`, Transformers 4 would pass over the tokenizer.json.
        config = {key: value for key, value in config.items() if key != "add_prefix_space"}
        return tokenizer_json.as_t5_tokenizer_makes_it(spec), config
    # That class would drop the normalizers or the byte fallback that the model was trained with. Transformers 4's
    # runs them, and so does this.
    return spec, _as_plain_class(config)


def _convert_with_transformers(folder: Path, config: Mapping[str, Any]) -> tuple[Spec, dict[str, Any]]:
    """The tokenizer.json that Transformers runs for a folder, and the config with the special tokens that it chose."""
    name = config["tokenizer_class"]
    if not any((folder / file).is_file() for file in (TOKENIZER_FILE, *_PIECE_FILES)):
        raise NotFoundError(
            f"{folder} has a tokenizer's settings, but no tokenizer.json, spiece.model or vocab.json. {_REMEDY}"
        )
    _numbered_tokens(folder, config)  # Transformers' own error wouldn't name a damaged file.
    import transformers

    plain_name = name[: -len("Fast")] if name.endswith("Fast") else name
    plain_name = _T5_CLASSES[0] if name in _T5_CLASSES else plain_name
    kind: Any = getattr(transformers, f"{plain_name}Fast", None) or getattr(transformers, plain_name, None)
    if transformers.PreTrainedTokenizerFast not in getattr(kind, "__mro__", ()):
        raise UserError(
            f"{folder / TOKENIZER_CONFIG_FILE} names a {name}, which the tokenizers library can't run. "
            f"Save it as a PreTrainedTokenizerFast, or pass a SentencePiece file or a seqio.Vocabulary as vocabulary."
        )
    if not (folder / TOKENIZER_FILE).is_file():  # Transformers 5 would make do with an empty vocabulary.
        for file in kind.vocab_files_names.values():
            if file != TOKENIZER_FILE and not (folder / file).is_file():
                raise NotFoundError(f"{folder / file} is missing, and a {name} needs it. {_REMEDY}")
    tokenizer = kind.from_pretrained(str(folder), local_files_only=True)
    special = {key: str(token) for key in _NAMED_TOKENS if (token := tokenizer.special_tokens_map.get(key))}
    taken = tokenizer.get_added_vocab()  # It passes over one file's list for another's, and a saved config must too.
    lists = [key for key in _TOKEN_LISTS if isinstance(config.get(key), list)]
    listed = {key: [token for token in config[key] if _text(token) in taken] for key in lists}
    return json.loads(tokenizer.backend_tokenizer.to_str()), {**config, "pad_token": None, **special, **listed}


def _read_bytes(folder: Path, config: Mapping[str, Any], model_config: Mapping[str, Any]) -> ByteVocabulary:
    # A run on seqio's bytes, which spell out every token, names the class and no tokens.
    keys = set(config) - {"model_max_length"}
    is_a_runs = keys == {"tokenizer_class"} and "transformers_version" not in model_config
    if is_a_runs or (keys == {"tokenizer_class", "extra_ids"} and not config["extra_ids"]):
        return ByteVocabulary()
    config = _with_special_tokens(folder, config)
    unknown = {"content": "<unk>", "lstrip": True, "rstrip": True, "special": True}
    sentinels = _sentinels(config, _BYT5_EXTRA_IDS)
    tokens: dict[str, AddedToken] = {}
    for token in (*_numbered_tokens(folder, config), unknown, *_special_tokens(config), *sentinels):
        if token["content"] not in ("<pad>", "</s>"):
            tokens.setdefault(token["content"], token)
    return ByteVocabulary(tokens.values())


def _with_special_tokens(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with the older file's special tokens, each as its text, and without its author's paths or login."""
    older = {} if "added_tokens_decoder" in config else _read_object(folder / _SPECIAL_TOKENS_FILE)
    merged = {key: value for key, value in {**config, **older}.items() if not _LOADING_KEY.fullmatch(key)}
    return {**merged, **{key: _text(merged[key]) for key in _NAMED_TOKENS if merged.get(key)}}


def _text(token: str | AddedToken) -> str:
    return token if isinstance(token, str) else token["content"]


def _special_tokens(config: Mapping[str, Any]) -> list[AddedToken]:
    keys = dict.fromkeys((*_NAMED_TOKENS, *(key for key in config if key.endswith("_token"))))
    tokens = [config[key] for key in keys if config.get(key) and isinstance(config[key], (str, dict))]
    for listed in (config.get(key) or [] for key in _TOKEN_LISTS):
        tokens += listed.values() if isinstance(listed, dict) else listed
    return [{**(token if isinstance(token, dict) else {"content": token}), "special": True} for token in tokens]


def _numbered_tokens(folder: Path, config: Mapping[str, Any]) -> list[AddedToken]:
    """The added tokens that the config lists, or else the older file, in the order of their ids."""
    if "added_tokens_decoder" in config:
        return [token for _, token in sorted(config["added_tokens_decoder"].items(), key=lambda item: int(item[0]))]
    special = {token["content"] for token in _special_tokens(config)}
    ids = _read_object(folder / ADDED_TOKENS_FILE)
    for text, index in ids.items():
        if not isinstance(index, int):
            raise UserError(f"{folder / ADDED_TOKENS_FILE} must give {text!r} an id, not {index!r:.40}. {_REMEDY}")
    return [{"content": text, "special": text in special} for text in sorted(ids, key=ids.__getitem__)]


def _sentinels(config: Mapping[str, Any], default: int) -> list[AddedToken]:
    """The sentinels that Transformers' classes add, unless the config lists some."""
    count = config.get("extra_ids", default)
    if not isinstance(count, int) or not 0 <= count <= 100_000:
        raise ValueError(f"extra_ids in {TOKENIZER_CONFIG_FILE} must be a number of sentinels, not {count!r:.40}")
    is_listed = any("<extra_id_" in token["content"] for token in _special_tokens(config))
    return [{"content": f"<extra_id_{number}>", "special": True} for number in range(0 if is_listed else count)]


def _with_missing(spec: Spec, tokens: list[AddedToken]) -> Spec:
    known = {token["content"] for token in spec["added_tokens"]}
    missing = [token for token in tokens if token["content"] not in known]
    return tokenizer_json.with_added_tokens(spec, missing) if missing else spec


def _as_plain_class(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config under which Transformers runs the tokenizer.json as it is. Any other class would rebuild it."""
    kept = {key: config[key] for key in (*_NAMED_TOKENS, "split_special_tokens") if key in config}
    return {"tokenizer_class": _PLAIN_CLASSES[0], **kept, **_PLAIN_OPTIONS}


def _write_sentencepiece(folder: Path, vocabulary: SentencePieceVocabulary) -> dict[str, Any]:
    """Writes its files, and returns its config. Under `T5Tokenizer`, Transformers wouldn't give seqio's ids."""
    serialized, extra_ids = vocabulary.without_extra_ids()
    (folder / SENTENCEPIECE_FILE).write_bytes(serialized)
    (folder / TOKENIZER_FILE).write_bytes(_sentencepiece_as_json(vocabulary))
    ids = {"pad_token": vocabulary.pad_id, "eos_token": vocabulary.eos_id, "unk_token": vocabulary.unk_id}
    tokens = {key: vocabulary.pieces[index] for key, index in ids.items() if index is not None}
    return {**_as_plain_class(tokens), "extra_ids": extra_ids}


@functools.lru_cache(maxsize=1)  # A run writes it with each checkpoint.
def _sentencepiece_as_json(vocabulary: SentencePieceVocabulary) -> bytes:
    return json.dumps(tokenizer_json.from_sentencepiece(vocabulary), ensure_ascii=False).encode()


def _is_written_for_sentencepiece(config: Mapping[str, Any]) -> bool:
    """Whether `_write_sentencepiece` or release 0.1.0 wrote it, for seqio's ids. Transformers saves more keys."""
    keys = set(config) - {"model_max_length", "extra_ids", "pad_token", "tokenizer_class"}
    return keys in ({"clean_up_tokenization_spaces", "legacy"}, {"eos_token", "unk_token", *_PLAIN_OPTIONS})
