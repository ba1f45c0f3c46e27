"""The content of a `tokenizer.json`: reading it, changing it, and making one from a SentencePiece model."""

from __future__ import annotations

import json
import unicodedata
from typing import Any, Collection, Dict, Iterable, Sequence

import tokenizers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ipu_t5.tokenizers.vocabulary import SPACE_RUNS, AddedToken, ModelProto, SentencePieceVocabulary, any_of

Spec = Dict[str, Any]  # A whole file, or one of its steps. No function here changes the one that it is given.

SENTENCEPIECE_FILE = "spiece.model"

_PRIVATE_USE = 0x100000  # The start of a plane of characters that no normalizer touches.
_UNTYPED = "\U0010ffff"  # A noncharacter, which no text holds.
_SPELT_OUT_SCORE = -1000.0  # A piece with this score loses to any known pieces that spell it.
_SEQUENCE_KEYS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers"}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_T5_PRE_TOKENIZER = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, _METASPACE]}


def pieces_of(spec: Spec) -> list[str]:
    """Each id's piece or added token. An id that has neither gets an empty one."""
    vocab = spec["model"]["vocab"]
    entries = {index: piece for piece, index in vocab.items()} if isinstance(vocab, dict) else {}
    pieces = [] if entries else [piece for piece, _ in vocab]
    entries.update({token["id"]: token["content"] for token in spec["added_tokens"]})
    if entries and not 0 <= min(entries) <= max(entries) < 2 * (len(vocab) + len(entries)):
        raise ValueError(f"its ids run from {min(entries):,} to {max(entries):,}, and most have no token")
    pieces += [""] * (max(entries, default=-1) + 1 - len(pieces))
    for index, piece in entries.items():
        pieces[index] = piece
    return pieces


def steps_of(spec: Spec, stage: str, kind: str | None = None) -> list[Spec]:
    """The steps of its "normalizer" or "pre_tokenizer", or only those of one `kind`."""
    step = spec.get(stage)
    if step and step["type"] == "Sequence":
        return [inner for each in step[_SEQUENCE_KEYS[stage]] for inner in steps_of({stage: each}, stage, kind)]
    return [step] if step and kind in (None, step["type"]) else []


def start_and_end_ids(spec: Spec) -> tuple[tuple[int, ...], int]:
    """The ids that its post-processor puts before a text, and the one that it puts after."""
    marker = 2**31
    model = {"type": "WordLevel", "vocab": {"x": marker}, "unk_token": "x"}
    ids = Tokenizer.from_str(json.dumps({"model": model, "post_processor": spec.get("post_processor")})).encode("x").ids
    if ids[-2:-1] != [marker]:
        raise ValueError("its post_processor doesn't end a text with one EOS token, as a T5's must")
    return tuple(ids[:-2]), ids[-1]


def ending_in(spec: Spec, eos: str) -> Spec:
    """A copy that puts `eos` after each text, as T5 does."""
    end = {"SpecialToken": {"id": eos, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    tokens = {eos: {"id": eos, "ids": [pieces_of(spec).index(eos)], "tokens": [eos]}}
    template = {"single": [first, end], "pair": [first, end, second, end], "special_tokens": tokens}
    return {**spec, "post_processor": {"type": "TemplateProcessing", **template}}


def is_converted_from_t5(spec: Spec) -> bool:
    """Whether it is what some release of Transformers makes of a SentencePiece model like T5's."""
    model = spec["model"]
    before = [step for step in steps_of(spec, "normalizer") if not _collapses_spaces(step)]
    kinds = [step["type"] for step in (*before, *steps_of(spec, "pre_tokenizer")) if step["type"] != "WhitespaceSplit"]
    is_usual_model = isinstance(model["vocab"], list) and model.get("unk_id") == 2 and not model.get("byte_fallback")
    return is_usual_model and kinds in (["Precompiled", "Metaspace"], ["Metaspace"])


def as_t5_tokenizer_makes_it(spec: Spec) -> Spec:
    """A copy with the steps of Transformers 5's `T5Tokenizer`. Some of Transformers 4's kept stray spaces as tokens."""
    normalizer = next(iter(steps_of(spec, "normalizer", "Precompiled")), None)
    decoder = {**_METASPACE}
    return {**spec, "normalizer": normalizer, "pre_tokenizer": _T5_PRE_TOKENIZER, "decoder": decoder}


def is_as_t5_tokenizer_makes_it(spec: Spec) -> bool:
    return is_converted_from_t5(spec) and spec == as_t5_tokenizer_makes_it(spec)


def with_added_tokens(spec: Spec, tokens: Iterable[AddedToken]) -> Spec:
    """A copy with these added tokens, or with their flags if it has them. A new one gets the next id."""
    added = {token["content"]: token for token in spec["added_tokens"]}
    ids: dict[str, int] = {}
    for token in tokens:
        if token["content"] not in added and not ids:
            pieces = pieces_of(spec)
            ids, size = {piece: index for index, piece in enumerate(pieces)}, len(pieces)
        if token["content"] in added:
            index = added[token["content"]]["id"]
        elif (index := ids.get(token["content"])) is None:
            index, size = size, size + 1
        flags = {name: bool(token.get(name)) for name in ("single_word", "lstrip", "rstrip", "special")}
        normalized = bool(token.get("normalized", not flags["special"]))
        added[token["content"]] = {"id": index, "content": token["content"], **flags, "normalized": normalized}
    return {**spec, "added_tokens": sorted(added.values(), key=lambda token: token["id"])}


def for_encoding(spec: Spec, untyped: Collection[str]) -> Spec:
    """A copy that neither cuts, pads nor samples, decodes to plain text, and never finds the `untyped` tokens."""

    def renamed(piece: str) -> str:
        return _UNTYPED + piece if piece in untyped else piece

    model = {**spec["model"]}
    if isinstance(model["vocab"], list):
        model["vocab"] = [(renamed(piece), score) for piece, score in model["vocab"]]
    else:
        model["vocab"] = {renamed(piece): index for piece, index in model["vocab"].items()}
    if model.get("unk_token"):
        model["unk_token"] = renamed(model["unk_token"])
    if "merges" in model:
        pairs = ((merge, merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"])
        model["merges"] = [merge for merge, (a, b) in pairs if not (a in untyped or b in untyped or a + b in untyped)]
        model["dropout"] = None
    added = [
        {**token, "content": renamed(token["content"]), "normalized": False} if token["content"] in untyped else token
        for token in spec["added_tokens"]
    ]
    decoder = spec.get("decoder") or next(iter(steps_of(spec, "pre_tokenizer", "Metaspace")), None)
    if (
        model.get("byte_fallback") and decoder and decoder["type"] == "Metaspace"
    ):  # It would write <0x0A> for a newline.
        decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, decoder]}
    unused = dict.fromkeys(("truncation", "padding", "post_processor"))
    return {**spec, **unused, "model": model, "added_tokens": added, "decoder": decoder}


def can_extend(spec: Spec) -> bool:
    """Whether `with_pieces` can add a character: the pieces must be characters, with no mark of a word's end."""
    model = spec["model"]
    is_marked = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    is_bpe = "merges" in model and not is_marked and not steps_of(spec, "pre_tokenizer", "ByteLevel")
    return isinstance(model["vocab"], list) or is_bpe


def can_keep_spaces(spec: Spec) -> bool:
    """Whether `with_pieces` can add `SPACE_RUNS`. An added token with a space would no longer be found."""
    is_like_t5 = isinstance(spec["model"]["vocab"], list) and bool(steps_of(spec, "pre_tokenizer", "Metaspace"))
    return is_like_t5 and not any(" " in token["content"] for token in spec["added_tokens"])


def with_pieces(spec: Spec, pieces: Sequence[str], verbatim: Sequence[str]) -> Spec:
    """A copy whose model has `pieces` after every other id, and which no longer rewrites those in `verbatim`."""
    model = {**spec["model"]}
    table = pieces_of(spec)
    known = set(table)
    # The added tokens join the model's table too, since the library numbers any others from that table's end.
    table += [piece for piece in pieces if piece not in known]
    if isinstance(model["vocab"], list):
        rarest = min(score for _, score in model["vocab"])
        new = [[piece, 0.0 if piece in SPACE_RUNS else rarest] for piece in table[len(model["vocab"]) :]]
        model["vocab"] = [*model["vocab"], *new]
    else:
        model["vocab"] = {piece: index for index, piece in enumerate(table) if piece}
    spec = _keeping_characters({**spec, "model": model}, verbatim)
    return _keeping_spaces(spec) if set(pieces) & set(SPACE_RUNS) else spec


def _keeping_characters(spec: Spec, characters: Sequence[str]) -> Spec:
    """A copy that hides these characters from its normalizers, and doesn't split at them."""
    if not characters:
        return spec
    steps = steps_of(spec, "normalizer")
    placeholders = {each: chr(_PRIVATE_USE + len(steps) + index) for index, each in enumerate(characters)}
    hiding = [_replace({"String": each}, placeholder) for each, placeholder in placeholders.items()]
    showing = [_replace({"String": placeholder}, each) for each, placeholder in placeholders.items()]
    spec = _with_steps(spec, "normalizer", [*hiding, *steps, *showing])
    kept = "".join(each for each in characters if each.isspace())

    def sparing(step: Spec) -> Spec:
        pattern = r"[^\S]+" if step["type"] == "WhitespaceSplit" else step.get("pattern", {}).get("Regex", "")
        if not (kept and pattern.startswith(r"[^\S")):
            return step
        spaces = {"Regex": pattern.replace(r"[^\S", rf"[^\S{kept}")}
        return {"type": "Split", "pattern": spaces, "behavior": "Removed", "invert": False}

    return _with_steps(spec, "pre_tokenizer", [*map(sparing, steps_of(spec, "pre_tokenizer"))])


def _keeping_spaces(spec: Spec) -> Spec:
    """A copy that writes `▁` for each space that doesn't just part two words, so that other text keeps its ids."""
    steps = [step for step in steps_of(spec, "normalizer") if not _collapses_spaces(step)]
    # The first keeps an indentation's first space apart from the `▁` that begins every text.
    marking = [_replace({"Regex": r"\A "}, "▁ "), _replace({"Regex": r" (?= |\z)"}, "▁")]
    spec = _with_steps(spec, "normalizer", [*steps, *marking])
    cutting = [
        {**_METASPACE, "split": False} if s["type"] == "Metaspace" else s for s in steps_of(spec, "pre_tokenizer")
    ]
    decoding = [
        _replace({"String": "▁"}, " "),
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        _replace({"Regex": r"\A "}, ""),
    ]
    return {
        **_with_steps(spec, "pre_tokenizer", cutting),
        # Otherwise the text on each side is normalized alone, and the space beside one is taken for indentation.
        "added_tokens": [{**token, "normalized": True} for token in spec["added_tokens"]],
        "decoder": {"type": "Sequence", "decoders": decoding},
    }


def _with_steps(spec: Spec, stage: str, steps: list[Spec]) -> Spec:
    return {**spec, stage: {"type": "Sequence", _SEQUENCE_KEYS[stage]: steps} if steps else None}


def _replace(pattern: Spec, content: str) -> Spec:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _collapses_spaces(step: Spec) -> bool:
    return step["type"] == "Strip" or step.get("pattern") == {"Regex": " {2,}"}


def with_model_of(spec: Spec, model: ModelProto) -> Spec:
    """A copy with a SentencePiece model's own algorithm, unknown token and byte fallback."""
    pieces = spec["model"]["vocab"]
    spec = {**spec, "model": json.loads(Tokenizer(_model(model, pieces)).to_str())["model"]}
    return with_added_tokens(spec, [{"content": piece, "normalized": False} for piece in _unmergeable(model)])


def from_sentencepiece(vocabulary: SentencePieceVocabulary) -> Spec:
    """A tokenizer.json that takes SentencePiece's own steps, and so gives its ids even with added pieces."""
    model = ModelProto.FromString(vocabulary.serialized)
    kinds = ModelProto.SentencePiece
    pieces = [(piece.piece, _SPELT_OUT_SCORE if piece.type == kinds.CONTROL else piece.score) for piece in model.pieces]
    # seqio's sentinels hold the space before them. As added tokens they do too, if a text's start counts as a space.
    has_prefix = model.normalizer_spec.add_dummy_prefix
    sentinels = [index for index in vocabulary.sentinel_ids if has_prefix and pieces[index][0].startswith("▁")]
    for index in sentinels:
        pieces[index] = (pieces[index][0][1:], _SPELT_OUT_SCORE)

    tokenizer = Tokenizer(_model(model, pieces))
    tokenizer.normalizer = _sentencepiece_normalizer(vocabulary, model)
    if whole := _unmergeable(model):
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(any_of(whole).pattern), "isolated")
        tokenizer.model.ignore_merges = True
    tokenizer.decoder = decoders.Sequence(
        [
            *([decoders.Replace(Regex(r"\A(?=<extra_id_)"), " ")] if sentinels else []),
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            *([decoders.Replace(Regex(r"\A " if vocabulary.keeps_spaces else r"\A +"), "")] if has_prefix else []),
        ]
    )
    special = [pieces[index][0] for index in sorted({*vocabulary.control_ids, vocabulary.unk_id})]
    added = [tokenizers.AddedToken(pieces[index][0], normalized=True, special=True) for index in sentinels]
    tokenizer.add_special_tokens([*special, *added])
    return ending_in(json.loads(tokenizer.to_str()), pieces[vocabulary.eos_id][0])


def _model(model: ModelProto, pieces: Sequence[Sequence[Any]]) -> models.Model:
    """A SentencePiece model's algorithm, over these pieces and scores, which begin with its own."""
    trainer = model.trainer_spec
    if trainer.model_type != trainer.BPE:
        return models.Unigram([(piece, score) for piece, score in pieces], trainer.unk_id, trainer.byte_fallback)
    ids = {piece: index for index, (piece, _) in enumerate(pieces)}
    normal = (piece for piece in model.pieces if piece.type == piece.NORMAL)
    best_first = [piece.piece for piece in sorted(normal, key=lambda piece: -piece.score)]
    halves = ((piece[:cut], piece[cut:]) for piece in best_first if piece in ids for cut in range(1, len(piece)))
    merges = [(first, second) for first, second in halves if first in ids and second in ids]
    unknown = pieces[trainer.unk_id][0]
    return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)


def _unmergeable(model: ModelProto) -> list[str]:
    """A BPE model's user-defined pieces, apart from seqio's sentinels. SentencePiece finds them before it merges."""
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        return []
    return [piece for piece in _user_defined(model) if not piece.startswith("▁<extra_id_")]


def _user_defined(model: ModelProto) -> list[str]:
    return [piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED]


def _sentencepiece_normalizer(vocabulary: SentencePieceVocabulary, model: ModelProto) -> normalizers.Normalizer:
    """SentencePiece's normalization, from which it hides the user-defined pieces."""
    added = set(vocabulary.added_pieces)
    hidden = [
        piece
        for piece in _user_defined(model)
        if piece in added or not (piece.isprintable() and unicodedata.is_normalized("NFKC", piece))
    ]
    placeholders = {piece: chr(_PRIVATE_USE + index) for index, piece in enumerate(hidden)}
    character_map = model.normalizer_spec.precompiled_charsmap
    collapsing = [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    return normalizers.Sequence(
        [
            *(normalizers.Replace(piece, placeholder) for piece, placeholder in placeholders.items()),
            # `Precompiled` alone composes no Hangul or kana, and drops the second of two accents.
            *([normalizers.NFC()] if "é" in vocabulary.normalize("e\u0301") else []),
            *([normalizers.Precompiled(character_map)] if character_map else []),
            *([] if vocabulary.keeps_spaces else collapsing),
            *(normalizers.Replace(placeholder, piece) for piece, placeholder in placeholders.items()),
            # `Metaspace` would put none before a space, and so lose one of an indentation.
            *([normalizers.Prepend("▁")] if model.normalizer_spec.add_dummy_prefix else []),
            normalizers.Replace(" ", "▁"),
        ]
    )
