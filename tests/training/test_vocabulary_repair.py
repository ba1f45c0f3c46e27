"""Vocabulary repair: what a run adds by default, and that every tokenizer and every way of training then agree."""

import dataclasses
import itertools
import json
import random
import unicodedata

import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

import ipu_t5
from ipu_t5 import TextPolicy, UserError
from ipu_t5.checkpoints import weights
from ipu_t5.checkpoints.tokenizer_files import read_sentencepiece, read_vocabulary, write_vocabulary
from ipu_t5.core.lengths import BatchShape
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.data.checks.vocabulary_coverage import needed_pieces
from ipu_t5.data.vocabularies import ModelsOwnVocabulary, to_seqio
from ipu_t5.tokenizers.vocabulary import SPACE_RUNS, SentencePieceVocabulary
from ipu_t5.training import vocabulary_repair
from ipu_t5.training.open_tasks import open_tasks
from tests import seqio_tasks, tiny

CHINESE = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))
ODD = [*"\n\t{}<²½，", "👩\u200d💻", "❤\ufe0f", "x\u0301", "कि", "한", "が", "ệ"]  # noqa: RUF001
SYMBOLS = [("red", "{cat}"), ("dog", "red < blue\n    cat")]
ROWS = BatchShape(4, {"inputs": 16, "targets": 16}, False)


@pytest.fixture(scope="module")
def original(pieces):
    return read_sentencepiece(pieces)


def needed(task, vocabulary, repair_vocabulary=None):
    task = ipu_t5.add_task("rows", {"train": task}) if isinstance(task, list) else task
    return needed_pieces(open_tasks(task, "train"), vocabulary, ROWS, TextPolicy(repair_vocabulary=repair_vocabulary))


def tensors_at(model, step, file="model.safetensors"):
    return weights.read_tensors(model.model_dir / f"model.ckpt-{step}" / file)


def added_at(model, step):
    return read_vocabulary(model.model_dir / f"model.ckpt-{step}").added_pieces


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(" red  cat\xa0runs… ", "red…\r\n"), ("\ufeffred，", "Ło\u0301dz\u0301  cat ")], ""),  # noqa: RUF001
        ([("red\r\ncat", "red")], "\n"),
        ([("red²", "red"), ("red\tcat", "½")], "\t²½"),
        ([("red", "red，cat")], "，"),  # noqa: RUF001
        ([("red", "red…"), ("cat", "red...")], "…"),
        ([("red", "red cat"), ("cat", "red\xa0 cat ")], ""),
        ([("\ufb01", "red")], "f"),
        ([("red", "\u1112\u1161\u11ab")], "한"),
        ([("<extra_id_0> <extra_id_1> red", "<unk>")], ""),
        ([("red", "\0▁")], ""),
        ([("red", "  cat")], SPACE_RUNS),
        ([("red    cat", "cat")], SPACE_RUNS),
        ([("red", "red\n  cat")], ["\n", *SPACE_RUNS]),
    ],
)
def test_only_what_would_be_lost_is_needed(original, rows, expected):
    assert needed(rows, original.with_pieces(".,")) == sorted(expected)


@pytest.fixture(scope="module", params=["indented", "not indented"])
def tokenizers(request, original, tmp_path_factory):
    folder, spaces = tmp_path_factory.mktemp("repaired"), " " * (3 if request.param == "indented" else 1)
    vocabulary = original.with_pieces(needed([("red", f"{' '.join(ODD)}{spaces}{CHINESE}")], original))
    write_vocabulary(folder, vocabulary)
    (folder / "config.json").write_text(json.dumps(tiny.T5_1_0.to_config()))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    theirs.save_pretrained(folder / "saved again")
    return vocabulary, to_seqio(vocabulary), theirs, read_vocabulary(folder / "saved again")


PARTS = st.sampled_from([*tiny.WORDS[:4], *ODD, " ", " <extra_id_1>"]) | st.integers(0, 21).map(" ".__mul__)


@given(text=st.lists(PARTS | st.sampled_from(CHINESE), max_size=40).map("".join))
@example(text="    red\n\n\tcat\n       {dog} \n")
@example(text=" red")
@example(text="<extra_id_0> red <extra_id_1>cat")
@example(text=CHINESE)
def test_every_tokenizer_agrees_and_gives_the_text_back(tokenizers, text):
    ours, of_seqio, theirs, read_back = tokenizers
    ids = ours.encode(text)
    assert of_seqio.encode_tf(tf.constant(text)).numpy().tolist() == read_back.encode(text) == ids
    assert theirs(text).input_ids == [*ids, 1]
    expected = text if ours.keeps_spaces else " ".join(filter(None, text.split(" ")))
    assert ours.decode(ids) == theirs.decode(ids) == expected


@given(text=st.lists(st.sampled_from(["red", "Łódź", *"한がệ \xa0\r\n?ﬁ"])).map("".join))
def test_they_agree_on_text_that_is_decomposed_rewritten_or_unknown(tokenizers, text):
    ours, of_seqio, theirs, _ = tokenizers
    decomposed = unicodedata.normalize("NFD", text)
    assert of_seqio.encode_tf(tf.constant(decomposed)).numpy().tolist() == ours.encode(decomposed) == ours.encode(text)
    assert theirs(decomposed).input_ids[:-1] == ours.encode(text)


def test_ordinary_text_keeps_its_ids(tokenizers, original):
    generator = random.Random(0)
    words = [*tiny.WORDS, "reds", "dogcat", "?", "Ło\u0301dz\u0301", "<extra_id_7>"]
    for _ in range(200):
        text = " ".join(generator.choices(words, k=12))
        assert tokenizers[0].encode(text) == original.encode(text)


def test_a_vocabulary_without_sentinels_is_repaired_too(make_model, pieces):
    bare = SentencePieceVocabulary(pieces.read_bytes(), extra_ids=0)
    for steps in (1, 2):
        (model := make_model(vocabulary=bare)).train(ipu_t5.add_task("braces", {"train": [("red", "{}")]}), steps)
    assert added_at(model, 2) == ["{", "}"]


def test_data_that_needs_nothing_leaves_the_model_as_it_was(make_model, said):
    task = ipu_t5.add_task("prose", {"train": [("red  cat\xa0runs ", "Ło\u0301dz\u0301\r\n")]})
    models = [make_model(str(repairs), text_policy=TextPolicy(True, repairs)) for repairs in (None, False)]
    for model in models:
        model.train(task, 1)
    torch.testing.assert_close(*(tensors_at(model, 1) for model in models), rtol=0, atol=0)
    assert not added_at(models[0], 1) and "vocabulary" not in said()


def benchmark_of(pairs):
    source = seqio_tasks.from_generator(pairs)
    source.is_benchmark = True
    return seqio_tasks.register("benchmark", source, ModelsOwnVocabulary())


def test_what_was_chosen_elsewhere_is_left_alone(make_model, original, pieces):
    own = seqio_tasks.register("own", seqio_tasks.from_generator([("red", "[")]), seqio_tasks.t5_style(pieces))
    benchmark = benchmark_of([("red", "<")])
    ipu_t5.add_task("mine", {"train": [("red", "{")]})
    ipu_t5.add_task("never_drawn", {"train": [("red", "}")]})
    seqio_tasks.mixture("kinds", [("own", 1), ("benchmark", 1), ("mine", 1), ("never_drawn", 0)])
    assert (needed(own, original), needed(benchmark, original), needed(benchmark, original, True)) == ([], [], ["<"])
    with pytest.raises(UserError, match="vocabulary of its own"):
        needed(own, original, True)
    (model := make_model()).train("kinds", 1)
    assert added_at(model, 1) == ["{"]
    with pytest.raises(UserError, match="loses: '<'"):
        make_model("strict", text_policy=TextPolicy(strict=True)).train(benchmark, 1)


def test_a_benchmarks_losses_are_no_warning(make_model, monkeypatch):
    warnings = []
    monkeypatch.setattr(vocabulary_repair.log, "warning", warnings.append)
    benchmark = benchmark_of([("red " * 20, "<")])
    make_model().train(benchmark, 1)
    (model := make_model("own")).train(ipu_t5.add_task("symbols", {"train": SYMBOLS}), 1)
    assert not warnings
    model.score(["red ж"], ["red\n      {"])
    assert len(warnings) == 1 and "loses: 'ж' (training on text that has them adds them" in warnings[0]


@pytest.mark.parametrize("source", ["generator", "repeated and filtered", "finite"])
def test_a_seqio_task_is_read_untokenized_and_not_for_ever(original, monkeypatch, source):
    monkeypatch.setattr("ipu_t5.data.seqio.task_texts.ENDLESS_ROWS", 50)
    rows = {"inputs": ["red"] * 99 + ["{"], "targets": ["<"] * 100}

    def dataset(split, shuffle_files, seed=None):
        if source == "generator":
            endless = lambda: itertools.repeat({"inputs": "red", "targets": "<"})  # noqa: E731
            return tf.data.Dataset.from_generator(endless, dict.fromkeys(rows, tf.string), dict.fromkeys(rows, ()))
        return tf.data.Dataset.from_tensor_slices(rows).repeat(1 if source == "finite" else None)

    features = dict.fromkeys(rows, seqio.Feature(ModelsOwnVocabulary()))
    steps = [lambda data: data.filter(lambda _: True), seqio.preprocessors.tokenize]
    task = seqio.Task("raw", seqio.FunctionDataSource(dataset, ["train"]), features, steps)
    monkeypatch.setattr(seqio.SentencePieceVocabulary, "_encode_tf", None)
    assert needed(task, original) == (["<", "{"] if source == "finite" else ["<"])


@pytest.mark.parametrize("lora", [None, ipu_t5.LoRA(2)], ids=["full", "LoRA"])
def test_resuming_reads_only_new_data_and_keeps_the_other_averages(make_model, monkeypatch, lora):
    passes = []
    monkeypatch.setattr(vocabulary_repair, "needed_pieces", lambda *given: passes.append(1) or needed_pieces(*given))
    for steps, target in enumerate(["{", "{", "{}"], start=1):
        model = make_model(optimizer="AdamW", lora=lora)
        model.train(ipu_t5.add_task("growing", {"train": [("red", target)]}), steps)
    assert (len(passes), added_at(model, 2), added_at(model, 3)) == (2, ["{"], ["{", "}"])
    steps = {key: int(x) for key, x in tensors_at(model, 3, "optimizer.safetensors").items() if key.endswith("/step")}
    assert steps.pop("shared.new_rows.weight/step" if lora else "shared.weight/step") == 1
    assert set(steps.values()) == {3}


@pytest.mark.parametrize("architecture", [tiny.T5_1_0, tiny.T5_1_1], ids=["tied", "untied"])
def test_a_filter_that_freezes_the_embeddings_spares_the_new_rows(make_model, original, architecture):
    task = ipu_t5.add_task("symbols", {"train": SYMBOLS})
    settings = {"model_spec": dataclasses.replace(architecture, vocab_size=original.size + 1), "variable_filter": "^de"}
    whole, parts = make_model("whole", **settings), make_model("parts", **settings)
    whole.train(task, 2), parts.train(task, 1), make_model("parts", **settings).train(task, 2)
    before, after = tensors_at(whole, 0), tensors_at(whole, 2)
    torch.testing.assert_close(after, tensors_at(parts, 2), rtol=0, atol=0)
    for name in {"shared.weight", "lm_head.weight"} & set(after):
        moved = (before[name] != after[name]).any(1).nonzero()[:, 0].tolist()
        assert {original.size + 1} <= set(moved) <= set(range(original.size, original.size + len(added_at(whole, 2))))
    assert whole.score(*zip(*SYMBOLS))[0] == pytest.approx(make_model("whole", None).score(*zip(*SYMBOLS))[0])
    with pytest.raises(UserError, match="matches no parameter"):
        make_model("mistyped", variable_filter="decodr").train(task, 1)


def test_a_grown_model_can_be_started_from_and_repaired_again(make_model, original):
    spec = dataclasses.replace(tiny.T5_1_1, vocab_size=original.size)
    (first := make_model("first", spec)).train(ipu_t5.add_task("brace", {"train": [("red", "{")]}), 1)
    task = ipu_t5.add_task("braces", {"train": [("red", "{}")]})
    (tuned := make_model("tuned", spec)).finetune(task, 1, first.model_dir)
    deeper = make_model("deeper", dataclasses.replace(spec, num_decoder_layers=3))
    deeper.train(task, 2, init_checkpoint=first.model_dir, first_step=1)
    for model, name in itertools.product((tuned, deeper), ("shared.weight", "lm_head.weight")):
        assert added_at(model, 2) == ["{", "}"]
        assert torch.equal(*(tensors_at(each, 1)[name][: original.size + 1] for each in (model, first)))


def test_check_says_what_training_will_add(make_model):
    ipu_t5.add_task("symbols", {"train": SYMBOLS, "validation": [("red {", "ж")]})
    train, validation = report = make_model().check("symbols")
    assert "training will add to the vocabulary: '\\n' '<' '{' '}', and indentation" in str(report)
    assert (train.targets.lost_characters, train.targets.lost_spaces, train.examples) == ({}, None, SYMBOLS)
    assert (validation.inputs.lost_characters, list(validation.targets.lost_characters)) == ({}, ["ж"])
    as_it_is = make_model(text_policy=TextPolicy(repair_vocabulary=False)).check("symbols")[0]
    assert set(as_it_is.targets.lost_characters) == {*"\n<{}", "  "} and not as_it_is.added_pieces


def test_accuracy_minds_what_the_vocabulary_can_write(original):
    task = ipu_t5.add_task("code", {"train": SYMBOLS})

    def are_same(vocabulary, one, other):
        data = open_tasks(task, "train").members[0].eval_set("train", vocabulary, None)
        return data.postprocess([one]) == data.postprocess([other])

    indenting = original.with_pieces(["\n", *SPACE_RUNS])
    for texts in [("a:\n    b", "a:\n  b"), ("    a", "a"), ("a    b", "a b")]:
        assert are_same(original, *texts) and not are_same(indenting, *texts)
    for vocabulary in (original, indenting):
        assert are_same(vocabulary, " a…  ﬁ\xa0e\u0301\r\nb \n", "a... fi é\nb")
        assert not are_same(vocabulary, "x²", "x2") and not are_same(vocabulary, "a\nb", "a b")
    assert not are_same(original.with_pieces("…"), "a…", "a...")
