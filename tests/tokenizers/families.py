"""Tiny tokenizers of each family, in the layouts that Transformers has saved, and lines to try them on."""

import io
import json
import random

import sentencepiece
import tokenizers
import transformers

from tests import tiny

_CORPUS = [
    *(text for text, _ in tiny.pairs(100)),
    *[
        "The quick brown fox, 1000 or 23 of them: (jumps) over a lazy dog's back.",
        "def f(x): return x = y / 2 - Z!",
    ]
    * 9,
]
_PARTS = [
    *tiny.WORDS,
    *_CORPUS[-2].split(),
    *("1000000", "-----", "...", "lll", "{", "}", "<", "age <= 3", "<hl>", "<b>", "<unk>", "<mask>", "▁", "RED"),
    *("<extra_id_0>", "<extra_id_1>", "(<extra_id_7>)", "<extra_id_999>"),
    *("中文", "привет", "é", "e\u0301", "\u1112\u1161\u11ab", "ﬁ", "²", "…", "👩\u200d💻", "\uff52ed"),
]
_SPACES = [" "] * 12 + ["", "", "  ", "\n", "\n    ", "\t", "\r\n", "\xa0"]
SENTINELS = [f"<extra_id_{number}>" for number in range(100)]


def lines(count=300):
    generator = random.Random(0)

    def line():
        words = generator.choices(generator.choice([_PARTS, tiny.WORDS]), k=generator.randint(1, 9))
        return "".join(generator.choice(_SPACES) + word for word in words)[generator.random() < 0.8 :]

    return ["", " ", "red ", "  red", *(line() for _ in range(count))]


def write_json(path, value):
    path.write_text(json.dumps(value))


def train_pieces(path, **options):
    model = io.BytesIO()
    options = {"vocab_size": 120, "hard_vocab_limit": False, "character_coverage": 1.0, "num_threads": 1, **options}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS), model_writer=model, minloglevel=2, **options
    )
    path.write_bytes(model.getvalue())


def t5(folder):
    train_pieces(folder / "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    return {"tokenizer_class": "T5Tokenizer"}, {}


def t5_with_added_tokens(folder):
    config, _ = t5(folder)
    size = len(sentencepiece.SentencePieceProcessor(str(folder / "spiece.model"))) + len(SENTINELS)
    write_json(folder / "added_tokens.json", {"<hl>": size, "{": size + 1, "}": size + 2})
    write_json(folder / "special_tokens_map.json", {"eos_token": "</s>", "additional_special_tokens": SENTINELS})
    return config, {}


def madlad(folder):
    train_pieces(folder / "spiece.model", unk_id=0, bos_id=1, eos_id=2, pad_id=-1, normalization_rule_name="identity")
    config = {"tokenizer_class": "T5Tokenizer", "pad_token": "<s>", "extra_ids": 0}
    return config, {"pad_token_id": 1, "eos_token_id": 2}


def umt5(folder):
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    train_pieces(folder / "spiece.model", **ids, vocab_size=380, byte_fallback=True)
    return {"tokenizer_class": "T5Tokenizer"}, {"model_type": "umt5"}


def _save_umt5(folder):
    """Transformers 5 can't convert UMT5's spiece.model, so this gives its T5 tokenizer the byte fallback back."""
    transformers.T5TokenizerFast.from_pretrained(folder).save_pretrained(folder)
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"].update(unk_id=3, byte_fallback=True)
    write_json(folder / "tokenizer.json", spec)


def pile_t5(folder):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    train_pieces(folder / "tokenizer.model", vocab_size=380, remove_extra_whitespaces=False, **options)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False, "add_eos_token": True, "legacy": False}
    return {**config, "additional_special_tokens": SENTINELS}, {"model_type": "umt5", "eos_token_id": 2}


def codet5(folder):
    model = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
    model.train_from_iterator(_CORPUS, vocab_size=340, special_tokens=special, show_progress=False)
    model.save_model(str(folder))
    flags = {"lstrip": True, "normalized": True, "rstrip": False, "single_word": False}
    mask = {"content": "<mask>", **flags}
    write_json(folder / "special_tokens_map.json", {"mask_token": mask, "additional_special_tokens": SENTINELS})
    return {"tokenizer_class": "RobertaTokenizer", "mask_token": {**mask, "__type": "AddedToken"}}, {"eos_token_id": 2}


def byt5(folder):
    return {"tokenizer_class": "ByT5Tokenizer", "extra_ids": 125}, {}


FAMILIES = {each.__name__: each for each in (t5, t5_with_added_tokens, madlad, umt5, pile_t5, codet5, byt5)}
LAYOUTS = ("slow", "fast", "both")


def write_folder(folder, family, layout="slow"):
    """A model's folder, without its weights. "fast" is only what the installed Transformers saves."""
    folder.mkdir(parents=True)
    config, model_config = FAMILIES[family](folder)
    write_json(folder / "tokenizer_config.json", config)
    sizes = {**tiny.SIZES, "vocab_size": 512, "num_layers": 1, "decoder_start_token_id": 0}
    transformers.AutoConfig.for_model(**{"model_type": "t5", **sizes, **model_config}).save_pretrained(folder)
    if layout != "slow" and family == "umt5":
        _save_umt5(folder)
    elif layout != "slow":
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    if layout == "fast":
        for name in ("spiece.model", "tokenizer.model", "vocab.json", "merges.txt"):
            (folder / name).unlink(missing_ok=True)
    return folder


def write_model(folder, family, layout="both"):
    """A model's folder, with random weights."""
    config = transformers.AutoConfig.from_pretrained(write_folder(folder, family, layout))
    transformers.set_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    return folder
