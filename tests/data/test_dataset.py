"""`Dataset`: its sources, its order, its references and labels, and what it costs."""

import collections
import functools
import itertools
import json
import math

import pandas
import pytest
import sacrebleu
import torch

import ipu_t5
from ipu_t5 import Dataset, UserError, metrics
from ipu_t5.data import group_by_attribute, registry
from ipu_t5.data.held_out import SplitRecord
from ipu_t5.data.task_set import TaskSet
from tests import tiny
from tests.data.conftest import pairs_of, write_csv
from tests.runs import At, weights_at

ROWS = [
    (f"{first} {second}", "cat" if index < 90 else "dog")
    for index, (first, second) in enumerate(itertools.product(tiny.WORDS[:10], repeat=2))
]
COLUMNS = {"inputs": "text", "targets": "label"}


def take(stream, steps, vocabulary):
    examples = (example for batch in itertools.islice(stream, steps) for example in batch.examples)
    return [(vocabulary.decode(example.inputs), vocabulary.decode(example.targets)) for example in examples]


def test_a_lone_source_is_the_training_split_and_names_it(tmp_path):
    file = write_csv(tmp_path / "my tickets.csv", ROWS)
    by_column = {"text": [text for text, _ in ROWS], "label": [label for _, label in ROWS]}
    for source, name in [
        (file, "my_tickets"),
        (ROWS, "dataset"),
        (by_column, "dataset"),
        (pandas.DataFrame(by_column), "dataset"),
    ]:
        dataset = Dataset(source, **({} if source is ROWS else COLUMNS))
        assert (dataset.name, dataset.splits, pairs_of(dataset)) == (name, ("train",), ROWS)
    assert Dataset({"inputs": ["red"], "targets": ["cat"]}).splits == ("train",)
    assert Dataset({"dev": ROWS}).splits == ("dev",)


def test_train_takes_a_path_a_frame_and_a_hugging_face_dataset(make_model, tmp_path):
    datasets = pytest.importorskip("datasets")
    file = write_csv(tmp_path / "a.csv", ROWS, "inputs,targets")
    frame = pandas.read_csv(file)
    hugging_face = datasets.Dataset.from_pandas(frame)
    sources = [file, str(file), frame, hugging_face, datasets.DatasetDict(train=hugging_face)]
    for number, source in enumerate(sources):
        assert sum(step["examples"] for step in make_model(str(number), batch_size=60).train(source, epochs=1)) == 100
    with pytest.raises(UserError, match=r"There is no file .*b.csv"):
        make_model().train(str(tmp_path / "b.csv"), 1)


def test_eval_takes_a_file_in_the_runs_template(make_model, tmp_path):
    file = write_csv(tmp_path / "a.csv", ROWS)
    model = make_model()
    model.train(Dataset(file, inputs="here {text}", targets="label"), 1)
    model.eval(write_csv(tmp_path / "b.csv", [("red bird runs", "cat")]), max_length=1)
    assert (tmp_path / "run/validation_eval/b_inputs").read_text() == "here red bird runs"


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("block", [4096, 16])
def test_each_epoch_has_each_row_once_in_a_new_order(open_stream, vocabulary, tmp_path, monkeypatch, block):
    monkeypatch.setattr("ipu_t5.data.table_task._ORDER_BLOCK", block)
    dataset = Dataset(write_csv(tmp_path / "a.csv", ROWS), **COLUMNS)
    stream = open_stream(dataset)
    first, second = take(stream, 10, vocabulary), take(stream, 10, vocabulary)
    assert sorted(first) == sorted(second) == sorted(ROWS) and ROWS != first != second
    assert (
        first
        == take(open_stream(dataset, size=25), 4, vocabulary)
        != take(open_stream(dataset, seed=1), 10, vocabulary)
    )


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("kind", ["plain", "balanced", "mixed", "grouped"])
def test_a_position_holds_no_row_and_resumes_exactly(open_stream, vocabulary, tmp_path, kind, pack):
    rows = [{"text": text, "label": label, "colour": text.split()[0]} for text, label in ROWS]
    data = Dataset(rows, **COLUMNS, balance=kind == "balanced", attribute="colour")
    data = ipu_t5.add_mixture("two", [data, Dataset(tiny.pairs(7))]) if kind == "mixed" else data
    open_at = functools.partial(open_stream, data, size=3, pack=pack, grouping=kind == "grouped")
    stream = open_at()
    for _ in range(12):
        take(stream, 3, vocabulary)
        stream.commit()
        saved = stream.save(tmp_path / "buffers")
        expected = take(stream, 4, vocabulary)
        assert take(open_at(saved), 4, vocabulary) == expected
        stream.rollback()
        assert stream.save(tmp_path / "buffers") == saved
    assert not (tmp_path / "buffers").exists()
    assert "[" not in json.dumps(saved["groups"][0] if kind == "grouped" else saved)


@pytest.mark.usefixtures("either_store")
@pytest.mark.parametrize("change", ["delete", "rewrite"])
def test_one_call_keeps_the_rows_that_it_began_with(make_model, tmp_path, change):
    file = write_csv(tmp_path / "a.csv", ROWS[80:])
    settings = {"validation": ipu_t5.Validation(every=4, loss_only=True)}
    expected = make_model("whole", **settings)
    expected.train(Dataset(file, **COLUMNS, validation_size=4), 12)

    def spoil(run):
        file.unlink() if change == "delete" else pairs_of(Dataset(write_csv(file, ROWS[:9]), **COLUMNS))

    model = make_model(callbacks=[At(1, spoil)], **settings)
    model.train(Dataset(file, **COLUMNS, validation_size=4), 12)
    torch.testing.assert_close(weights_at(model, 12), weights_at(expected, 12), rtol=0, atol=0)


def test_a_row_is_tokenized_once_for_each_use_and_a_long_one_only_once(open_stream, vocabulary, monkeypatch):
    long = "red cat " * 2000
    calls = collections.Counter()
    encode = vocabulary.encode
    monkeypatch.setattr(vocabulary, "encode", lambda text: calls.update([text]) or encode(text))
    next(open_stream(Dataset([(long, "here"), ("dog", "there")]), size=10))
    assert calls == {long: 1, "here": 1, "dog": 5, "there": 5}


def test_balance_draws_each_label_equally_and_each_of_its_rows_in_turn(open_stream, vocabulary):
    drawn = take(open_stream(Dataset(ROWS, balance=True)), 18, vocabulary)
    assert collections.Counter(drawn) == {row: 1 if row[1] == "cat" else 9 for row in ROWS}
    assert len(pairs_of(Dataset(ROWS, balance=True, validation_size=10), "validation")) == 10
    with pytest.raises(UserError, match="100 different targets"):
        open_stream(Dataset([(label, text) for text, label in ROWS], balance=True))


def test_a_column_groups_the_steps(open_stream, vocabulary, monkeypatch):
    rows = [{"text": text, "label": label, "colour": text.split()[0]} for text, label in ROWS[:25]]
    dataset = Dataset(rows, **COLUMNS, attribute="colour")
    batches = list(itertools.islice(open_stream(dataset, size=5, grouping=True), 6))
    assert [batch.attribute for batch in batches] == ["blue", "green", "red"] * 2
    for batch in batches:
        assert {vocabulary.decode(example.inputs).split()[0] for example in batch.examples} == {batch.attribute}
    monkeypatch.setattr(group_by_attribute, "MAX_ATTRIBUTES", 2)
    with pytest.raises(UserError, match="over 2 attributes"):
        open_stream(dataset, grouping=True)


def test_too_many_attributes_to_transfer_between_are_refused(make_model):
    rows = [{"text": f"red {number}", "attribute": f"user{number % 300}"} for number in range(900)]
    with pytest.raises(UserError, match=r"300 attributes .* the limit is 256"):
        make_model().train(ipu_t5.add_attribute_task("users", {"train": rows}), 1)


REFERENCES = [["red cat runs here", "blue dog sings there"], ["green bird sleeps here there"], ["cat", "dog", "bird"]]


@pytest.fixture
def referenced(tmp_path, either_store):
    lines = [json.dumps({"text": text, "answers": answers}) for text, answers in zip(tiny.WORDS, REFERENCES)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    return functools.partial(Dataset, tmp_path / "a.jsonl", inputs="text", targets="answers")


def test_a_rows_references_take_turns_in_training(referenced, open_stream, vocabulary):
    drawn = collections.Counter(take(open_stream(referenced(), size=3), 6, vocabulary))
    assert drawn == {(text, answer): 6 // len(own) for text, own in zip(tiny.WORDS, REFERENCES) for answer in own}


def test_metrics_take_all_the_references(referenced, vocabulary):
    def own(targets, predictions):
        return {"given": targets}

    dataset = referenced(
        metrics=["accuracy", "squad", "rouge", "chrf", functools.partial(metrics.bleu, tokenizer="13a"), own]
    )
    predictions = ["blue dog sings there", "green bird sleeps here there", "runs"]
    found = dataset.open(SplitRecord()).eval_set("train", vocabulary, None).metrics([], predictions, [])
    sets = list(itertools.zip_longest(*REFERENCES))
    assert [found[name] for name in ("accuracy", "em", "rouge1")] == pytest.approx([200 / 3] * 3)
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(predictions, sets).score)
    assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(predictions, sets).score)
    assert found["given"] == REFERENCES


def test_a_split_whose_targets_are_no_labels_gets_no_score(make_model, tmp_path):
    def with_targets(*targets):
        return Dataset(
            {"train": ROWS, "validation": [(f"sings {number}", each) for number, each in enumerate(targets)]}
        )

    model = make_model(validation=ipu_t5.Validation())
    assert model.eval(with_targets("-1", "-1"), max_length=1) == [{"step": 0, "task": "dataset"}]
    assert (tmp_path / "run/validation_eval/dataset_0_predictions").exists()
    for targets in (["Cat", "Dog"], ["0", "1"], ["CAT"]):
        with pytest.raises(UserError, match=r"the labels are \['cat', 'dog'\]"):
            model.eval(with_targets(*targets))
    with pytest.raises(UserError, match="No target in the 'validation' split"):
        model.train(with_targets("-1", "-1"), 1)
    assert "accuracy" in model.eval(with_targets("cat", "bird"), max_length=1)[0]


def test_check_flags_labels_that_differ_only_by_case_or_spaces(make_model):
    train = [*ROWS, ("sings", "Cat"), ("runs", "big dog"), ("here", "big  dog ")]
    report = make_model().check(Dataset({"train": train, "validation": [("there", "DOG"), ("sleeps", "bird")]}))
    assert [split.similar_labels for split in report] == [[["cat", "Cat"], ["big dog", "big  dog "]], [["dog", "DOG"]]]
    assert "! The labels 'cat' and 'Cat' differ only by case or spaces." in str(report)


def test_nested_mixtures_count_each_task_once(monkeypatch):
    counted = []
    mixture = ipu_t5.add_task("level_0", {"train": ROWS[:1]})
    for level in range(1, 40):
        mixture = ipu_t5.add_mixture(
            f"mixture_{level}", [ipu_t5.add_task(f"level_{level}", {"train": ROWS[:1]}), mixture]
        )
    tasks = TaskSet(registry.find(mixture), "train")
    monkeypatch.setattr(type(tasks.members[0]), "count", lambda task, split: counted.append(task.name) or 1)
    assert tasks.rates == pytest.approx([1 / 40] * 40) and len(counted) == 40


def test_datasets_of_one_name_are_numbered_in_a_mixture():
    mixture = ipu_t5.add_mixture("lists", [Dataset(ROWS), Dataset(ROWS[:5])], temperature=math.inf)
    assert [(task.name, rate) for task, rate in TaskSet(registry.find(mixture), "train").drawn] == [
        ("dataset", 0.5),
        ("dataset_2", 0.5),
    ]


def test_an_encoding_may_be_stated_for_one_split(tmp_path):
    (tmp_path / "a.tsv").write_text("Łódź\tcat\n", encoding="cp1250")
    (tmp_path / "b.tsv").write_text("Łódź\tcat\n", encoding="utf-8")
    dataset = Dataset(
        {"train": tmp_path / "a.tsv", "test": tmp_path / "b.tsv"}, header=False, encoding={"train": "cp1250"}
    )
    assert pairs_of(dataset) == pairs_of(dataset, "test") == [("Łódź", "cat")]
