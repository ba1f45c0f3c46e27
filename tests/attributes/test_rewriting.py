"""The default recipe: its pairs, and what a model that it has trained can do."""

import json
import types

import numpy as np
import pytest
import torch

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.attributes.copy_bias import CopyBias
from ipu_t5.attributes.corpus import Corpus
from ipu_t5.attributes.guided_rewrites import Request, guided_rewrites
from ipu_t5.attributes.markers import Markers
from ipu_t5.attributes.phrase_table import PhraseTable
from ipu_t5.attributes.recipe import RecipeContext
from ipu_t5.attributes.source_spelling import spelt_as_source
from ipu_t5.attributes.words import split_words
from ipu_t5.checkpoints.tokenizer_files import read_sentencepiece, read_vocabulary
from ipu_t5.core import hub
from ipu_t5.decoding.search import Hypothesis
from ipu_t5.inference.runner import settled_text
from ipu_t5.schedules import LinearDecay
from tests import tiny
from tests.attributes.conftest import MARKS, sentences, splits
from tests.attributes.test_tasks import opened

SOURCE = "the red cat sleeps here ."
IN_BLUE = {"the blue cat sleeps here .", "the grey cat sleeps here ."}
RATE = [0.05, LinearDecay(0.5)]  # At a constant rate, what the last steps leave depends on the processor's rounding.
SETTINGS = {"batch_size": 16, "sequence_length": 32, "learning_rate_schedule": RATE, "dropout_rate": 0.0}
STEPS = 80


@pytest.fixture(scope="module")
def run(tmp_path_factory, pieces):
    model = tiny.model(tmp_path_factory.mktemp("rewriting"), pieces, **SETTINGS)
    model.train(ipu_t5.add_attribute_task("two", splits()), STEPS)
    return model


@pytest.fixture(scope="module", params=["spiece.model", "tokenizer.json"])
def t5_vocabulary(request):
    path = hub.fetch(hub.T5_SMALL, [request.param])
    return read_sentencepiece(path) if request.param == "spiece.model" else read_vocabulary(path.parent)


@pytest.fixture(scope="module")
def model(run):
    return ipu_t5.load(run.model_dir)


def test_the_table_turns_every_clause_and_nothing_else():
    def texts(name):
        return [f"{a[:-1].capitalize()}and {b}" for a, b in zip(sentences(name, 300), sentences(name, 300, 1))]

    table, random = PhraseTable([texts("warm"), texts("cold")]), np.random.default_rng(0)
    words = split_words("The red cat runs here and the orange dog sings there .")
    turned = [table.turned(words, 0, 1, random) for _ in range(40)]
    assert all(each and not {" red", " orange"} & set(each) for each in turned)
    assert (
        sum(
            [w for w in each if w.strip() not in MARKS["cold"]] == words[:1] + words[2:7] + words[8:] for each in turned
        )
        > 20
    )
    assert not table.markers.is_clear(
        split_words("The red cat runs here and the red dog sings there and the blue dog"), 0
    )


def test_an_attribute_without_marks_is_turned_by_putting_one_in():
    marked = [f"{a[:-1]}{b[-7:]}" for a, b in zip(sentences("warm", 400), sentences("warm", 400, 1))]
    plain = [text.replace("red ", "").replace("orange ", "") for text in marked]
    table, random = PhraseTable([plain, marked]), np.random.default_rng(0)
    turned = [table.turned(split_words(text), 0, 1, random) for text in plain[:20]]
    assert all({" red", " orange"} & set(each) for each in turned if each)
    assert sum(map(bool, turned)) > 15


def test_it_rewrites_and_strength_decides_how_readily(model):
    assert model.predict(SOURCE, attribute="cold") in IN_BLUE
    assert model.predict(f" {SOURCE}\n", attribute="cold", strength=0) == f" {SOURCE}\n"
    assert model.predict(SOURCE, attribute="cold", strength=1e-6) == SOURCE
    assert model.predict(SOURCE, attribute="cold", strength=1e6) not in {SOURCE, *IN_BLUE}


def test_an_idiom_is_marked_though_its_words_are_not():
    def texts(*endings):
        return [f"{text[:-1]}{ending}" for text in sorted(set(sentences("leafy", 99))) for ending in endings]

    markers = Markers.fit([texts("at best", "now on"), texts("best now", "on at")])
    words = split_words("the green cat runs here at best")
    assert (markers.marks(words, 0) > 1).tolist() == [False] * 4 + [True] * 3
    assert not markers.marks(words, 1).any()


def test_the_models_own_rewrites_are_guided_and_judged(model):
    texts = splits()["train"]
    markers, runner = Markers.fit(list(texts.values())), model.runner
    context = RecipeContext(model.rewriter.config, Corpus.of([texts], None), runner.vocabulary, runner.lengths)
    warm, cold = map(model.rewriter.config.index, texts)
    assert (warm, cold) == (0, 1)
    (rewrite,) = guided_rewrites([Request(SOURCE, warm, cold)], markers, context, runner.predictor)
    assert rewrite.text in IN_BLUE and rewrite.is_good

    def judged(source, written):
        beams = [[Hypothesis(runner.vocabulary.sequence(runner.vocabulary.encode(written)).tolist(), 0.0)]]
        predictor = types.SimpleNamespace(generate=lambda *_: beams)
        return guided_rewrites([Request(source, warm, cold)], markers, context, predictor)[0]

    assert judged("the red cat and the red dog", "the blue cat and the red dog") is None  # Half turned.
    assert not judged(SOURCE, "blue blue blue").is_good
    assert not judged("the cat sleeps here .", "the blue cat sleeps here .").is_good  # It only drops in a marker.
    assert judged(SOURCE, "the blue cat sleeps here . . .").text == "the blue cat sleeps here ."


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("source", "written", "expected"),
    [
        ("Bad soup \U0001f620, bad tea", "Good soup \U0001f620, good tea", "Good soup \U0001f620, good tea"),
        ("Bad soup \U0001f620 and tea \u2615", "Good soup and tea", "Good soup \U0001f620 and tea \u2615"),
        ("\u2615So bad\u2026 na\u00efve", "So good... na\u00efve", "\u2615So good... na\u00efve"),
        ("bad soup\u2026\nrude  staff", "good soup... kind staff", "good soup\u2026\nkind  staff"),
        ("it was not\tat all good", "it was good", "it was\tgood"),
        ("a na\u00efve and rude cook", "a kind and calm cook", "a kind and calm cook"),
        ("Mu\u00f1oz is rude", "Muoz is kind", "Mu\u00f1oz is kind"),
        ("bad\u2615tea", "very good coffee", "very good coffee\u2615"),
        ("bad \U0001f926\u200d\u2640\ufe0f tea", "good tea", "good \U0001f926\u200d\u2640\ufe0f tea"),
        ("bad soup", "good \u2615 soup", "good soup"),
        ("\u96be\u5403", "", "\u96be\u5403"),
    ],
)
def test_what_t5s_vocabulary_loses_is_put_back(t5_vocabulary, source, written, expected):
    ids = t5_vocabulary.encode(written)
    texts = [settled_text(t5_vocabulary, ids[:end]) for end in range(len(ids))] + [t5_vocabulary.decode(ids)]
    for pieces in (texts[-1:], [new[len(old) :] for old, new in zip(["", *texts], texts)]):
        assert "".join(spelt_as_source(pieces, source, t5_vocabulary)) == expected


def test_the_bias_follows_the_source_past_a_change():
    bias = CopyBias.of_strength([5, 6, 7, 5, 8, 1], 0.5)
    for output, expected in (([], [5]), ([5], [6]), ([5, 9], []), ([5, 9, 7], [5]), ([5, 9, 7, 5], [8]), ([8], [1])):
        (scores,) = bias(torch.tensor([[0, *output]]), torch.zeros(1, 10))
        assert scores.nonzero().flatten().tolist() == expected
        assert scores.sum().exp().item() == pytest.approx(4 if expected else 1)


@pytest.mark.parametrize("options", [{}, {"strength": 2.0}, {"temperature": 1.5, "seed": 3}])
def test_a_stream_joins_to_the_prediction(model, options):
    text = f" {SOURCE}\n" * 4
    pieces = list(model.stream(text, attribute="cold", **options))
    assert "".join(pieces) == model.predict(text, attribute="cold", **options) != text
    assert len(pieces) > 8
    with pytest.raises(UserError, match="no attribute 'hot'"):
        model.stream(text, attribute="hot")


@pytest.mark.slow
def test_an_export_is_only_weights_and_gives_the_same_text_in_transformers(run, model, tmp_path):
    import transformers

    run.export(tmp_path)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    assert set(json.loads((tmp_path / "attributes.json").read_text())["codes"]) == {"warm: ", "cold: "}
    assert "'warm: Your text'" in (tmp_path / "README.md").read_text()
    texts = sentences("warm", 4, "new")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer([f"cold: {text}" for text in texts], return_tensors="pt", padding=True)
    outputs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path).generate(
        inputs["input_ids"], attention_mask=inputs["attention_mask"]
    )
    found = tokenizer.batch_decode(outputs, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert found == model.predict(texts, attribute="cold") != texts


def test_pairs_teach_what_unpaired_text_cannot(run, make_model, monkeypatch):
    monkeypatch.setattr("ipu_t5.attributes.rewriting._HALF_SHARE_PAIRS", 5)
    sources = sorted(set(sentences("warm", 200)))
    pairs = [(text, "the grey bird " + text.split(" ", 3)[3]) for text in sources if text != SOURCE]
    task = ipu_t5.add_attribute_task("paired", splits(), pairs={("warm", "cold"): pairs})
    start = run.model_dir / f"model.ckpt-{STEPS}"
    paired = ipu_t5.Model(make_model().model_dir, start, objective=ipu_t5.Rewriting(), **SETTINGS)
    paired.train(task, 20)
    assert paired.predict([SOURCE], attribute="cold") == ["the grey bird sleeps here ."]
    with pytest.raises(UserError, match="has pairs, which Cycle can't learn from"):
        make_model("other", objective=ipu_t5.Cycle()).train(task, 1)


def test_pairs_are_training_texts_unless_they_have_a_held_out_one(capsys):
    texts = {"warm": [f"red {n}" for n in range(10)], "cold": ["grey", "green", "teal"]}
    pairs = {("warm", "cold"): [(f"red {n}", f"blue {n}") for n in range(14)]}
    tested = {"references": {"test": {"warm": ["Blue  13"]}}, "pairs": pairs, "validation_size": 2}
    source = opened(ipu_t5.add_attribute_task("mine", {"train": texts, "test": {"warm": ["RED 12"]}}, **tested))
    kept = [n for n in range(12) if f"red {n}" not in source.texts("validation")["warm"]]
    assert source.pairs() == {("warm", "cold"): [(f"red {n}", f"blue {n}") for n in kept]}
    assert source.texts("train")["warm"] == [f"red {n}" for n in kept]
    assert source.texts("train")["cold"][1:] == [f"blue {n}" for n in kept]
    assert len(kept) == 10 and "Leaving out 4 of 'mine'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pairs.csv", "cold,id,warm\nblue cat,1,red cat\ngrey cat,2,red cat\n"),
        ("pairs.csv", "targets,inputs\nblue cat,red cat\ngrey cat,red cat\n"),
        ("pairs.tsv", "red cat\tblue cat\nred cat\tgrey cat\n"),
        ("pairs.jsonl", '{"cold": ["blue cat", "grey cat"], "warm": "red cat"}\n'),
    ],
)
def test_a_file_of_pairs_is_read_the_right_way_round(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    source = opened(ipu_t5.add_attribute_task("mine", splits(), pairs={("warm", "cold"): tmp_path / name}))
    assert source.pairs() == {("warm", "cold"): [("red cat", "blue cat"), ("red cat", "grey cat")]}


def test_a_blank_cell_in_named_pairs_is_the_fault_that_is_named(tmp_path):
    (tmp_path / "pairs.csv").write_text("cold,warm\nblue cat,red cat\n,orange cat\n")
    with pytest.raises(UserError, match=r"line 3: .*'cold'"):
        opened(ipu_t5.add_attribute_task("mine", splits(), pairs={("warm", "cold"): tmp_path / "pairs.csv"})).pairs()


def test_a_pair_that_would_be_cut_is_left_out(model, capsys):
    pairs = {("warm", "cold"): [("red cat", "blue cat"), ("the red cat runs " * 4, "the blue cat")]}
    corpus = Corpus.of([splits()["train"]], None, [pairs]).with_pairs_within(model.runner.vocabulary, 12)
    assert corpus.pairs == {1: [("red cat", "blue cat", 1)], 0: [("blue cat", "red cat", 0)]}
    assert "Leaving out 1 of 2 pairs" in capsys.readouterr().err


def test_each_line_of_a_list_is_rewritten_apart(model):
    line = SOURCE[:-2]
    assert model.predict(f"{line}\n{line}\n\n{line}", attribute="cold") == "{0}\n{0}\n\n{0}".format(
        model.predict(line, attribute="cold")
    )


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([("red", "blue")], r"pairs must be \{\(from, to\): source\}"),
        ({("warm", "warm"): [("red", "blue")]}, "two different attributes"),
        ({("warm", "colt"): [("red", "blue")]}, r"must both be from \['warm', 'cold'\]"),
        ({("warm", "cold"): []}, "pairs"),
        ({("warm", "cold"): [("red", " ")]}, "pairs"),
    ],
)
def test_bad_pairs_are_refused_before_anything_is_saved(make_model, pairs, message):
    model = make_model(objective=ipu_t5.Rewriting())
    with pytest.raises(UserError, match=message):
        model.train(ipu_t5.add_attribute_task("mine", splits(), pairs=pairs), 1)
    assert not list(model.model_dir.glob("*"))


def test_texts_that_nothing_sets_apart_are_refused(make_model):
    task = ipu_t5.add_attribute_task("mine", {"train": {"warm": ["cat", "dog"], "cold": ["dog", "cat"]}})
    with pytest.raises(UserError, match=r"No words set the texts of .* clearly apart"):
        make_model().train(task, 1)


def test_an_infilling_run_goes_on_as_one_without_being_named(make_model, colours):
    make_model(objective=ipu_t5.Infilling()).train(colours, 1)
    model = make_model(objective=None)
    model.train(colours, 2)
    assert json.loads((model.model_dir / "model.ckpt-2" / "attributes.json").read_text())["recipe"] == "infilling"
