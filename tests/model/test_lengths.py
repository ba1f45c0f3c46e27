"""Nothing is cut unless the user gave a length, and then a template keeps its own words."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu_t5
from ipu_t5 import Model, UserError
from ipu_t5.checkpoints.tokenizer_files import read_sentencepiece
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.data.checks import text_policy
from ipu_t5.data.seqio import task_texts
from ipu_t5.data.tables import row_cache
from ipu_t5.data.tables.templates import Template
from ipu_t5.data.truncation import truncate_fields
from ipu_t5.data.vocabularies import ModelsOwnVocabulary
from tests import tiny

ONE_LAYER = ipu_t5.Architecture(vocab_size=192, d_model=8, d_kv=4, d_ff=8, num_heads=2, num_layers=1)
LONG = "red cat " * 300 + "sings"  # 601 tokens.


@pytest.fixture
def uncut(make_model):
    return lambda name="run", **settings: make_model(name, ONE_LAYER, **{"sequence_length": None, **settings})


def plain_task(pairs, endless=False):
    def rows(split, shuffle_files, seed=None):
        dataset = tf.data.Dataset.from_tensor_slices(dict(zip(["inputs", "targets"], map(list, zip(*pairs)))))
        return dataset.repeat() if endless else dataset

    features = dict.fromkeys(["inputs", "targets"], seqio.Feature(ModelsOwnVocabulary()))
    steps = [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim]
    source = seqio.FunctionDataSource(rows, ["train", "validation"])
    return seqio.Task("plain", source, features, steps, shuffle_buffer_size=None)


def test_inference_reads_all_of_a_long_text(uncut, capsys):
    model, roomy = uncut(), uncut(sequence_length=700)
    task = ipu_t5.add_task("long", {"validation": [(LONG, LONG)]})
    assert model.score([LONG], [LONG]) == roomy.score([LONG], [LONG]) == model.score(mixture_or_task_name=task)
    assert model.score(mixture_or_task_name=plain_task([(LONG, LONG)])) == roomy.score([LONG], [LONG])
    assert "Warning" not in capsys.readouterr().err
    options = {"max_length": 1, "return_scores": True}
    assert model.predict([LONG], **options) == roomy.predict([LONG], **options)
    assert model.score([LONG], [LONG]) != uncut(sequence_length=512).score([LONG], [LONG])
    assert "1 of 1 inputs are cut to 512 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["file", "seqio", "packed", "rehearsal"])
def test_training_makes_room_for_its_texts(uncut, kind, tmp_path):
    pairs = [(LONG, "red"), ("cat", LONG)]
    task = plain_task(pairs) if kind == "seqio" else ipu_t5.add_task("long", {"train": pairs})
    settings = {"packed": {"pack": True}, "rehearsal": {"estimator": ipu_t5.IPUEstimator(target="rehearsal")}}
    (record,) = uncut(batch_size=2, **settings.get(kind, {})).train(task, 1)
    assert record["tokens"] == 604 * record["examples"]
    reopened = Model(tmp_path / "run")
    assert reopened.sequence_length == {"inputs": 1024, "targets": 1024}
    if kind == "file":
        assert json.loads(Path(reopened.export(), "generation_config.json").read_text())["max_length"] == 1025
        assert "would be cut" not in repr(uncut("new").check(task))


def test_a_later_task_keeps_the_room_and_the_budget_of_tokens(uncut, task, tmp_path):
    assert uncut(batch_size=("tokens_per_batch", 1024)).train(task, 1)[0]["examples"] == 2
    reopened = Model(tmp_path / "run")
    assert reopened.train(ipu_t5.add_task("long", {"train": [("red", LONG)]}), 2)[0]["examples"] == 1
    reopened.train(task, 3)
    assert reopened.sequence_length == {"inputs": 512, "targets": 1024}


@pytest.mark.parametrize("space", [" ", " " * 50])
def test_a_typed_text_keeps_its_question_and_all_the_context_that_fits(pieces, space):
    vocabulary, template = read_sentencepiece(pieces), Template("here {context} there {question}", "inputs")
    text = template.fitted(f"here {space}red there{space}{'cat ' * 20}there dog sings")
    assert truncate_fields(text, vocabulary, 9).split() == [
        "here",
        "red",
        "there",
        "cat",
        "cat",
        "there",
        "dog",
        "sings",
    ]


def test_validation_is_not_cut_and_leaves_the_training_rows_as_they_are(uncut, capsys):
    task = ipu_t5.add_task("long", {"train": tiny.pairs(4), "validation": [(LONG, "red")]})
    model = uncut(batch_size=1, validation=ipu_t5.Validation(loss_only=True))
    model.train(task, 1)
    loss = -model.score([LONG], ["red"])[0][0] / 2
    said = capsys.readouterr().err
    assert f"loss {loss:.5g}" in said and "Warning" not in said and model.sequence_length["inputs"] == 512


def test_a_text_past_the_limit_is_refused_before_any_work(uncut, tmp_path):
    huge = "red " * 4096
    task = ipu_t5.add_task("huge", {"train": [("red", "cat"), (huge, "cat")], "validation": [("red", huge)]})
    model = uncut()
    for call in (lambda: model.train(task, 1), lambda: model.eval(task), lambda: model.predict([huge])):
        with pytest.raises(UserError, match=r"over 4,096 tokens.* no sequence_length. Give a larger one"):
            call()
    assert not (tmp_path / "run").exists()


def test_an_endless_task_that_outgrows_its_first_rows_saves_and_stops(uncut, monkeypatch):
    monkeypatch.setattr(task_texts, "ENDLESS_ROWS", 2)
    monkeypatch.setattr(text_policy, "_SAMPLE", 2)
    model = uncut(batch_size=1)
    with pytest.raises(UserError, match="Give a sequence_length"):
        model.train(plain_task([("red", "cat"), ("red", "dog"), (LONG, "cat")], endless=True), 9)
    assert (model.model_dir / "model.ckpt-3").is_dir()


def test_a_given_length_is_remembered_until_none_is_given(uncut, task, tmp_path):
    model = uncut(sequence_length=4)
    model.train(task, 1)
    cut, whole = model.score(["red cat dog"], ["red"]), uncut().score(["red cat dog bird"], ["red"])
    for reader in (Model(model.model_dir), Model(tmp_path / "new", model.export())):
        assert reader.score(["red cat dog bird"], ["red"]) == cut != whole


def test_training_counts_every_text_that_a_given_length_cuts(uncut, capsys):
    pairs = [("red", "cat")] * 30_000
    pairs[1234] = LONG, "cat"
    uncut(sequence_length=16).train(ipu_t5.add_task("one_long", {"train": pairs}), 1)
    assert "1 of 30,000 inputs are cut to 16 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_cut_shortens_the_longest_field_wherever_the_template_is_used(uncut, tmp_path, monkeypatch, capsys, on_disk):
    monkeypatch.setenv(row_cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(row_cache, "MEMORY_LIMIT", 0 if on_disk else row_cache.MEMORY_LIMIT)
    file = tmp_path / "rows.csv"
    file.write_text(f"context,question,answer\n{'red cat ' * 20},dog sleeps,blue\n")
    task = ipu_t5.add_task(
        "qa", {"train": file, "validation": file}, inputs="here {context} {question} there", targets="answer"
    )
    by_hand = "here red cat red dog sleeps there"
    model, reference = uncut(sequence_length=8, dropout_rate=0), uncut("reference", dropout_rate=0)
    expected = reference.train(ipu_t5.add_task("by_hand", {"train": [(by_hand, "blue")]}), 1)
    assert model.train(task, 1)[0]["loss"] == expected[0]["loss"]
    capsys.readouterr()
    expected = reference.score([by_hand], ["blue"])
    assert model.score(mixture_or_task_name=task) == expected == model.score(file, ["blue"])
    assert capsys.readouterr().err.count("1 of 1 inputs are cut to 8 tokens") == 2
    with pytest.raises(UserError, match="takes 3 tokens without its fields"):
        uncut(sequence_length=2).predict(file)


@given(cells=st.lists(st.lists(st.sampled_from([*tiny.WORDS, "do", "?", " "]), max_size=30), min_size=2, max_size=2))
def test_a_shortened_text_fits_and_keeps_the_start_of_each_field(pieces, cells):
    vocabulary, template = read_sentencepiece(pieces), Template("here {a} there {b} sings", "inputs")
    whole = template.fill([" ".join(words) for words in cells])
    result = truncate_fields(whole, vocabulary, 16)
    assert vocabulary.lengths([result])[0] <= 16 and (result == whole) == (vocabulary.lengths([whole])[0] <= 16)
    assert all(cell.startswith(kept) for cell, kept in zip(whole.cells, result.cells))
    short = [index for index, cell in enumerate(whole.cells) if len(vocabulary.encode(cell)) <= 4]
    assert all(result.cells[index] == whole.cells[index] for index in short)
