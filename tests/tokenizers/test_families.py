"""Each family's tokenizer, in each layout, against Transformers."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import normalizers, pre_tokenizers

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.checkpoints import weights
from ipu_t5.checkpoints.tokenizer_files import check_fits, read_sentencepiece, read_vocabulary, write_vocabulary
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.data.seqio.reading import to_example
from ipu_t5.data.vocabularies import ModelsOwnVocabulary, from_seqio, to_seqio
from ipu_t5.tokenizers.vocabulary import SPACE_RUNS
from ipu_t5.training.open_tasks import open_tasks
from tests import seqio_tasks, tiny
from tests.tokenizers import families
from tests.tokenizers.families import FAMILIES, LAYOUTS, write_json

needs_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="Transformers 4 keeps stray spaces as tokens")

LINES = families.lines()
CODE = [("red {cat}", "if a < b:\n    Red²"), ("Ж dog", "}")]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def folder(family, layout="both"):
        path = root / f"{family}_{layout}"
        return path if path.exists() else families.write_folder(path, family, layout)

    return folder


def our_ids(vocabulary, lines=LINES):
    return [vocabulary.sequence(vocabulary.encode(line)).tolist() for line in lines]


def their_ids(folder, lines=LINES):
    return transformers.AutoTokenizer.from_pretrained(folder)(lines).input_ids


def saved(vocabulary, original, folder):
    folder.mkdir()
    shutil.copy(original / "config.json", folder)
    write_vocabulary(folder, vocabulary)
    return folder


def edit_json(path, **changes):
    write_json(path, {**json.loads(path.read_text()), **changes})


@needs_5
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_transformers_own_and_stay_so_when_saved(folders, tmp_path, family, layout):
    folder = folders(family, layout)
    check_fits(read_vocabulary(folder), weights.read_architecture(folder), folder)
    vocabulary = read_vocabulary(folder)
    expected = their_ids(folders(family) if family == "umt5" else folder)  # Of UMT5, it reads only the JSON.
    copy = saved(vocabulary, folder, tmp_path / "copy")
    assert our_ids(vocabulary) == our_ids(read_vocabulary(copy)) == their_ids(copy) == expected
    assert vocabulary.lengths(LINES) == list(map(len, expected))
    assert vocabulary.agrees_with(read_vocabulary(copy))
    assert str(folder) not in (copy / "tokenizer_config.json").read_text()
    text = "The quick fox, (jumps) over Łódź."
    assert vocabulary.decode(our_ids(vocabulary, [text])[0]) == text


@pytest.mark.parametrize("family", FAMILIES)
def test_a_typed_control_token_stays_text(folders, family):
    vocabulary = read_vocabulary(folders(family))
    if not vocabulary.keeps("<"):
        vocabulary = vocabulary.with_pieces("<>")
    text = "red </s> cat<pad>" + " <s>" * (family in ("codet5", "madlad"))
    assert vocabulary.control_ids.isdisjoint(ids := vocabulary.encode(text)) and vocabulary.decode(ids) == text


@pytest.mark.parametrize("family", FAMILIES)
def test_seqio_tokenizes_alike(folders, family):
    vocabulary = read_vocabulary(folders(family))
    theirs = to_seqio(vocabulary)
    lines = ["", "red cat", "(<extra_id_0>) {dog}<extra_id_1>", "The <extra_id_0> 中\n    runs"]
    expected = [ids[:-1] for ids in our_ids(vocabulary, lines)]
    mapped = tf.data.Dataset.from_tensor_slices(lines).map(theirs.encode_tf)
    assert [ids.tolist() for ids in mapped.as_numpy_iterator()] == expected
    assert theirs.encode_tf(tf.constant([lines, lines])).to_list() == [expected, expected]
    assert theirs.decode_tf(tf.constant([[*expected[1], theirs.eos_id, 9]])).numpy().tolist() == [b"red cat"]
    assert theirs.eos_id == vocabulary.eos_id


@pytest.mark.parametrize("family", ["t5", "t5_with_added_tokens", "madlad"])
def test_a_repair_gives_text_back_and_moves_no_id(folders, tmp_path, family):
    original = read_vocabulary(folders(family))
    once = original.with_pieces(filter(original.can_add, "\n{²"))
    vocabulary = once.with_pieces(filter(once.can_add, ["\t", "中", "<", *SPACE_RUNS]))
    copy = saved(vocabulary, folders(family), tmp_path / "copy")
    assert our_ids(vocabulary) == our_ids(read_vocabulary(copy)) == their_ids(copy)
    assert read_vocabulary(copy).added_pieces == vocabulary.added_pieces and vocabulary.agrees_with(original)
    texts = ["a < b:\n    red²\n\tcat  中 ", " red", "   red", " ", "red\n\n" + " " * 21 + "dog"]
    texts += ["red <extra_id_0> cat"] * bool(original.sentinel_ids)
    assert [vocabulary.decode(ids) for ids in our_ids(vocabulary, texts)] == texts
    ordinary = ["The quick red fox.", texts[-1] if original.sentinel_ids else "red"]
    assert our_ids(vocabulary, ordinary) == our_ids(original, ordinary)


def as_transformers_4_saved(folder, pieces, **model):
    """A T5Tokenizer's tokenizer.json, in which spaces at the ends and before a sentinel are tokens."""
    table = [(piece, pieces.processor.get_score(index)) for index, piece in enumerate(pieces.pieces)]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram(table, **model))
    core.normalizer = normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    core.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", pieces.eos_id)])
    core.enable_truncation(4)
    core.save(str(folder / "tokenizer.json"))
    core.no_truncation()
    return core


@needs_5
def test_transformers_4s_stray_spaces_are_dropped_as_in_5(tmp_path):
    folder = families.write_folder(tmp_path / "model", "t5")
    as_transformers_4_saved(folder, read_sentencepiece(folder / "spiece.model", 0), unk_id=2)
    assert our_ids(read_vocabulary(folder)) == their_ids(folder)


@pytest.mark.parametrize(("family", "unk_id"), [("madlad", 0), ("umt5", 3)])
def test_what_transformers_5_would_drop_from_a_tokenizer_json_is_kept(tmp_path, family, unk_id):
    folder = families.write_folder(tmp_path / "model", family)
    pieces = read_sentencepiece(folder / "spiece.model", 0)
    core = as_transformers_4_saved(folder, pieces, unk_id=unk_id, byte_fallback=family == "umt5")
    lines = [line for line in LINES if "<" not in line]
    vocabulary = read_vocabulary(folder)
    copy = saved(vocabulary, folder, tmp_path / "copy")
    assert our_ids(vocabulary, lines) == their_ids(copy, lines) == [core.encode(line).ids for line in lines]


def test_an_unknown_token_at_id_0_is_trained_on(tmp_path):
    folder = families.write_folder(tmp_path / "model", "madlad")
    as_transformers_4_saved(folder, read_sentencepiece(folder / "spiece.model", 0), unk_id=0)
    vocabulary = read_vocabulary(folder)
    seqio_tasks.register("unknown", seqio_tasks.from_generator([("red", "ж")]), ModelsOwnVocabulary())
    (example,) = open_tasks("unknown", "train").members[0].eval_set("train", vocabulary, None).examples
    assert example.targets.tolist()[-2:] == [0, 2] and example.weights is None
    assert to_example({"targets": np.array([0, 2, 1])}, vocabulary).weights.tolist() == [1, 1, 0]


def test_an_uncased_tokenizer_keeps_its_normalizers_and_is_repaired_only_for_targets(make_model, tmp_path):
    folder = families.write_model(tmp_path / "model", "t5", "fast")
    lowercase = {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}]}
    edit_json(folder / "tokenizer.json", normalizer=lowercase)
    assert read_vocabulary(folder).encode("RED \uff43at") == read_vocabulary(folder).encode("red cat")
    model = make_model(model_spec=folder, vocabulary=None)
    model.train(ipu_t5.Dataset([("RED Cat", "Dog")]), 1)
    trained = read_vocabulary(model.model_dir / "model.ckpt-1")
    assert trained.added_pieces == ["D"] and trained.decode(trained.encode("RED Dog")) == "reD Dog"


@needs_5
@pytest.mark.parametrize("family", ["t5", "pile_t5", "codet5", "byt5"])
def test_tokens_added_in_transformers_get_its_ids(folders, tmp_path, family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := shutil.copytree(folders(family), tmp_path / "new"))
    tokenizer.add_tokens(["}", " <=", tokenizers.AddedToken("<b>", rstrip=True)])
    tokenizer.add_tokens(["<hl>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    vocabulary = read_vocabulary(folder)
    copy = saved(vocabulary, folder, tmp_path / "copy")
    assert our_ids(vocabulary) == our_ids(read_vocabulary(copy)) == their_ids(copy) == tokenizer(LINES).input_ids


def test_a_sentencepiece_file_may_have_other_special_ids(folders, tmp_path):
    vocabulary = read_sentencepiece(folders("madlad") / "spiece.model")
    copy = saved(vocabulary, folders("madlad"), tmp_path / "copy")
    lines = ["red ж cat", "The <extra_id_0> dog"]
    assert our_ids(vocabulary, lines) == our_ids(read_vocabulary(copy), lines) == their_ids(copy, lines)
    assert read_vocabulary(copy).serialized == vocabulary.serialized and vocabulary.eos_id == 2


T5_IDS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
SENTENCEPIECE_OPTIONS = [
    {},
    {"model_type": "bpe"},
    {"model_type": "bpe", "user_defined_symbols": ["<hl>"]},
    {"byte_fallback": True, "vocab_size": 380},
    {"user_defined_symbols": ["<hl>", "\n", *families.SENTINELS[:8]], "vocab_size": 130},
    {"add_dummy_prefix": False},
]


@pytest.mark.parametrize("options", SENTENCEPIECE_OPTIONS, ids=lambda options: ",".join(options))
def test_transformers_gives_a_saved_sentencepiece_file_its_own_ids(folders, tmp_path, options):
    families.train_pieces(tmp_path / "pieces", **T5_IDS, **options)
    vocabulary = read_sentencepiece(tmp_path / "pieces")
    copy = saved(vocabulary, folders("t5"), tmp_path / "copy")
    lines = ["The <extra_id_0>. <extra_id_1> runs", "red<hl>cat\nruns", *(line for line in LINES if "<" not in line)]
    lines = [line for line in lines if not re.search(r"▁|(\S)\1\1", line)]  # The ways to cut a repeat tie.
    assert our_ids(vocabulary, lines) == our_ids(read_vocabulary(copy), lines) == their_ids(copy, lines)
    assert (copy / "spiece.model").read_bytes() == (tmp_path / "pieces").read_bytes()
    repaired = vocabulary.with_pieces(filter(vocabulary.can_add, ["\n", "{", *SPACE_RUNS]))
    lines = ["{red\n     cat}", "   dog"]
    assert our_ids(repaired, lines) == their_ids(saved(repaired, folders("t5"), tmp_path / "repaired"), lines)


def test_a_t5_tokenizer_with_a_bpe_file_merges_as_it_was_trained_to(tmp_path):
    folder = families.write_folder(tmp_path / "model", "t5")
    families.train_pieces(folder / "spiece.model", **T5_IDS, model_type="bpe", user_defined_symbols=["<hl>"])
    vocabulary, pieces = read_vocabulary(folder), sentencepiece.SentencePieceProcessor(str(folder / "spiece.model"))
    generator = random.Random(0)
    words = ["".join(generator.choices("redcatslipngh", k=12)) for _ in range(200)]
    assert [vocabulary.encode(word) for word in words] == pieces.encode(words)
    assert pieces.piece_to_id("<hl>") in vocabulary.encode("red<hl>")
    assert our_ids(vocabulary) == their_ids(saved(vocabulary, folder, tmp_path / "copy"))


def test_a_tokenizer_json_gives_way_to_its_sentencepiece_file_for_mesh(tmp_path):
    folder = families.write_folder(tmp_path / "model", "t5")
    families.train_pieces(folder / "spiece.model", **T5_IDS, byte_fallback=True, vocab_size=380)  # As mT5's has.
    theirs, text = seqio_tasks.t5_style(folder / "spiece.model"), "中 red(<extra_id_0>"
    assert read_vocabulary(folder).with_seqio_ids().encode(text) == theirs.encode(text)


@needs_5
def test_a_tokenizer_without_its_models_config_has_its_sentinels(tmp_path):
    folder = families.write_folder(tmp_path / "model", "t5")
    as_transformers_4_saved(folder, read_sentencepiece(folder / "spiece.model", 0), unk_id=2)
    expected = their_ids(folder)
    (folder / "config.json").unlink()
    assert our_ids(read_vocabulary(folder)) == expected


@needs_5
@pytest.mark.parametrize(
    ("family", "layout", "change"),
    [("t5", "fast", {"highlight_token": "<hl>"}), ("codet5", "slow", {"additional_special_tokens": ["<hl>"]})],
)
def test_a_token_that_only_the_config_names(folders, tmp_path, family, layout, change):
    folder = shutil.copytree(folders(family, layout), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", **change)
    copy = saved(read_vocabulary(folder), folder, tmp_path / "copy")
    assert our_ids(read_vocabulary(folder)) == our_ids(read_vocabulary(copy)) == their_ids(copy) == their_ids(folder)


def test_a_saved_tokenizer_has_none_of_its_authors_paths_or_logins(folders, tmp_path):
    folder = shutil.copytree(folders("t5"), tmp_path / "model")
    private = dict.fromkeys(("use_auth_token", "token", "_name_or_path", "cache_dir", "tokenizer_file"), "secret")
    edit_json(folder / "tokenizer_config.json", **private)
    copy = saved(read_vocabulary(folder), folder, tmp_path / "copy")
    assert not [path.name for path in copy.iterdir() if b"secret" in path.read_bytes()]


def test_a_run_keeps_seqios_ids_though_the_same_pieces_are_given_as_a_tokenizer_json(folders, make_model, task):
    (first := make_model(model_spec=tiny.BYTES, vocabulary=folders("t5") / "spiece.model")).train(task, 1)
    pair = ["red(<extra_id_0>"], ["cat"]
    assert make_model(model_spec=None, vocabulary=folders("t5")).score(*pair) == first.score(*pair)


def test_a_run_keeps_its_ids_though_the_given_vocabulary_has_more_tokens(folders, make_model, task, said):
    (first := make_model(model_spec=tiny.BYTES, vocabulary=seqio.ByteVocabulary())).train(task, 1)
    pair = ["red <extra_id_0>"], ["cat"]
    assert make_model(model_spec=None, vocabulary=folders("byt5")).score(*pair) == first.score(*pair)
    assert "Using the run's own vocabulary" in said()


@pytest.mark.slow
def test_bytes_hide_spans_behind_the_last_byte_ids(folders, tmp_path):
    (tmp_path / "text.txt").write_text("The ferry leaves at dawn. " * 40)
    ipu_t5.add_unsupervised_task("bytes", {"train": tmp_path / "text.txt"})
    task = open_tasks("bytes", "train").members[0]
    for vocabulary in (read_vocabulary(folders("byt5")), from_seqio(seqio.ByteVocabulary())):
        example = task.eval_set("train", vocabulary, {"inputs": 64, "targets": 64}, 1).examples[0]
        assert [index for index in example.targets if index > 130] == [258, 257, 256]


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def overwrite(name, content):
    return lambda folder: (folder / name).write_text(content)


def edit(name, **changes):
    return lambda folder: edit_json(folder / name, **changes)


@pytest.mark.parametrize(
    ("family", "layout", "spoil", "message"),
    [
        ("t5", "fast", edit("config.json", vocab_size=99), r"tokenizer\.json doesn't fit the model's 99 embeddings"),
        ("codet5", "slow", edit("config.json", eos_token_id=1), r"vocab\.json has EOS at id 2"),
        ("madlad", "fast", edit("config.json", pad_token_id=0), r"tokenizer\.json has padding at id 1"),
        ("codet5", "slow", remove("merges.txt"), r"merges\.txt is missing"),
        ("codet5", "slow", overwrite("vocab.json", "[1"), r"vocab\.json"),
        ("codet5", "slow", overwrite("merges.txt", "a b c"), r"merges\.txt: .*invalid"),
        ("codet5", "slow", overwrite("merges.txt", ""), r"merges\.txt is empty"),
        ("t5", "slow", overwrite("added_tokens.json", ""), r"added_tokens\.json isn't valid JSON"),
        ("t5", "slow", overwrite("added_tokens.json", '{"<hl>": null}'), r"added_tokens\.json must give '<hl>' an id"),
        ("t5", "slow", remove("spiece.model"), r"no tokenizer\.json, spiece\.model or vocab\.json"),
        ("t5", "slow", overwrite("spiece.model", "version https://git-lfs"), r"spiece\.model isn't a SentencePiece"),
        ("t5", "slow", overwrite("spiece.model", ""), r"spiece\.model isn't a SentencePiece"),
        ("t5", "slow", edit("tokenizer_config.json", tokenizer_class="Mine"), r"tokenizer_config\.json names a Mine"),
        ("t5", "fast", overwrite("tokenizer_config.json", "[]"), r"tokenizer_config\.json must hold a JSON object"),
        ("t5", "fast", overwrite("tokenizer.json", "{}"), r"tokenizer\.json: it has no 'model'"),
        ("t5", "both", overwrite("tokenizer.json", '{"model":'), r"tokenizer\.json isn't valid JSON"),
        ("t5", "fast", edit("tokenizer.json", normalizer={"type": "Mine"}), r"Can't use the tokenizer in .*\.json"),
        ("byt5", "slow", edit("tokenizer_config.json", extra_ids=10**12), r"extra_ids in tokenizer_config\.json"),
        ("pile_t5", "slow", edit("tokenizer_config.json", add_eos_token=False), "doesn't end a text with one EOS"),
    ],
)
def test_a_tokenizer_that_cant_serve_is_refused_by_its_file(folders, tmp_path, family, layout, spoil, message):
    spoil(folder := shutil.copytree(folders(family, layout), tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        check_fits(read_vocabulary(folder), weights.read_architecture(folder), folder)


def test_t5s_vocabulary_doesnt_stand_in_under_other_special_ids(make_model, tmp_path):
    config = transformers.T5Config(**{**tiny.SIZES, "vocab_size": 32100}, eos_token_id=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match=r"no tokenizer files, and its special ids .*eos_token_id 2"):
        make_model(model_spec=tmp_path / "model", vocabulary=None).predict(["red"])


def test_a_given_vocabulary_replaces_one_that_cant_be_read(make_model, tmp_path):
    folder = families.write_model(tmp_path / "model", "t5", "slow")
    pieces = (folder / "spiece.model").rename(tmp_path / "pieces.model")
    assert len(make_model(model_spec=folder, vocabulary=pieces).score(["red"], ["cat"])[0]) == 1


def their_scores(folder, pairs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    ids = [[tokenizer(text, return_tensors="pt").input_ids for text in pair] for pair in pairs]
    with torch.no_grad():
        return [-float(model(input_ids=inputs, labels=targets).loss) * targets.shape[1] for inputs, targets in ids]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "madlad", "pile_t5", "codet5", "byt5"])
def test_it_is_checked_repaired_trained_and_exported(make_model, tmp_path, family):
    folder = families.write_model(tmp_path / "model", family)
    model = make_model(model_spec=folder, vocabulary=None, sequence_length=48, text_policy=ipu_t5.TextPolicy(True))
    assert model.score(*zip(*tiny.pairs(2)))[0] == pytest.approx(their_scores(folder, tiny.pairs(2)), abs=1e-3)
    seqio_tasks.register("code", seqio_tasks.from_generator(CODE), ModelsOwnVocabulary())
    assert not model.check("code")[0].targets.lost_characters
    model.train("code", 2)
    exported = Path(model.export())
    assert model.score(*zip(*CODE))[0] == pytest.approx(their_scores(exported, CODE), abs=1e-3)
    vocabulary = read_vocabulary(exported)
    assert vocabulary.decode(vocabulary.encode(CODE[0][1])) == CODE[0][1]
    lengths = {"inputs": 6, "targets": 6}
    cut = transformers.AutoTokenizer.from_pretrained(exported)(CODE[0][1], truncation=True, max_length=6).input_ids
    for task in ("code", ipu_t5.Dataset(CODE)):
        data = open_tasks(task, "train").members[0].eval_set("train", vocabulary, lengths)
        assert data.examples[0].targets.tolist() == cut
    if vocabulary.sentinel_ids:
        (tmp_path / "text.txt").write_text("red cat runs here. " * 200)
        ipu_t5.add_unsupervised_task("text", {"train": tmp_path / "text.txt"})
        assert np.isfinite(make_model("spans", folder, vocabulary=None).train("text", 1)[0]["loss"])
