"""An export's tokenizer as llama.cpp's converter reads it, against Transformers."""

import json
import re
from pathlib import Path

import pytest
import sentencepiece
import transformers

import ipu_t5
from ipu_t5.checkpoints.llama_cpp_files import write_llama_cpp_files
from ipu_t5.checkpoints.tokenizer_files import read_sentencepiece, read_vocabulary, write_vocabulary
from ipu_t5.tokenizers.vocabulary import SPACE_RUNS, ModelProto
from tests.tokenizers import families

REPAIRS = {"none": [], "characters": [*"{}\n²"], "indentation": [*"{}\n²", *SPACE_RUNS]}
TEXTS = ["red <extra_id_0> cat <extra_id_99>", "{red²}\n\tcat³ …", "red:\n    cat  runs \n", "  \uff52ed <hl>dog 中"]


def llama_cpp_ids(folder, text):
    """The converter reads one SentencePiece file, without its user-defined flags, and added_tokens.json."""
    path = next(filter(Path.exists, [folder / "tokenizer.model", folder / "spiece.model"]))
    model = ModelProto.FromString(path.read_bytes())
    for piece in model.pieces:
        piece.type = piece.NORMAL if piece.type == piece.USER_DEFINED else piece.type
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    added = json.loads(path.read_bytes()) if (path := folder / "added_tokens.json").exists() else {}
    parts = re.split(f"({'|'.join(map(re.escape, added))})", text) if added else [text]
    return [index for part in parts for index in ([added[part]] if part in added else processor.encode(part))]


def transformers_ids(folder, texts):
    return transformers.AutoTokenizer.from_pretrained(folder)(texts, add_special_tokens=False).input_ids


def write(folder, vocabulary):
    folder.mkdir()
    write_vocabulary(folder, vocabulary)
    write_llama_cpp_files(folder, vocabulary)
    return folder


@pytest.mark.parametrize(
    ("source", "repair"),
    [
        *((source, repair) for source in ("both", "sentencepiece") for repair in REPAIRS),
        ("fast", "none"),
        ("added", "none"),
        ("added", "characters"),
    ],
)
def test_llama_cpp_gets_the_ids_that_transformers_gives(tmp_path, source, repair):
    family = "t5_with_added_tokens" if source == "added" else "t5"
    start = families.write_folder(tmp_path / "start", family, "fast" if source == "fast" else "both")
    vocabulary = read_sentencepiece(start / "spiece.model") if source == "sentencepiece" else read_vocabulary(start)
    if pieces := list(filter(vocabulary.can_add, REPAIRS[repair])):
        vocabulary = vocabulary.with_pieces(pieces)
    folder = write(tmp_path / "export", vocabulary)
    expected = list(map(vocabulary.encode, TEXTS))
    assert [llama_cpp_ids(folder, text) for text in TEXTS] == transformers_ids(folder, TEXTS) == expected
    again = read_vocabulary(folder)
    assert list(map(again.encode, TEXTS)) == expected and again.additions == vocabulary.additions


@pytest.mark.parametrize("family", ["t5", "umt5", "codet5"])
def test_no_model_is_written_that_would_give_other_ids(tmp_path, family):
    start = families.write_folder(tmp_path / "start", family, "fast")
    spec = json.loads((start / "tokenizer.json").read_bytes())
    if family == "t5":
        spec["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, spec["normalizer"]]}
        families.write_json(start / "tokenizer.json", spec)
    assert not list(write(tmp_path / "export", read_vocabulary(start)).glob("*.model"))


def test_the_export_of_a_repaired_run_has_the_new_characters(make_model, tmp_path):
    start = families.write_model(tmp_path / "start", "t5")
    model = make_model(model_spec=start, vocabulary=None)
    model.train(ipu_t5.Dataset({"train": [("red cat", "{red\ncat}"), ("blue dog", "{blue\ndog}")]}), 1)
    folder = Path(model.export())
    (expected,) = transformers_ids(folder, ["{red\ndog}"])
    assert llama_cpp_ids(folder, "{red\ndog}") == expected and read_vocabulary(folder).unk_id not in expected
    make_model("other", start, vocabulary=None).export(folder)
    assert not (folder / "tokenizer.model").exists()  # The converter would prefer it to the new spiece.model.
