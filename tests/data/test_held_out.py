"""The validation split: which rows are held out, and that none ever changes sides."""

import collections
import random
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu_t5
from ipu_t5 import Dataset, UserError
from ipu_t5.data.held_out import RECORD_FILE
from tests.data.conftest import pairs_of, write_csv

ROWS = [(f"red {number}", "cat" if number % 4 else "dog") for number in range(200)]
NEW = [(f"blue {number}", "cat" if number % 2 else "bird") for number in range(100)]


def table(file, **arguments):
    return Dataset(file, **{"inputs": "text", "targets": "label", "validation_size": 0.1, **arguments})


def evaluated(model, dataset, split="validation"):
    """The inputs that `eval` scores, in its order."""
    model.eval(dataset, split=split, max_length=1)
    return (model.model_dir / f"{split}_eval" / f"{dataset.name}_inputs").read_text().splitlines()


@pytest.mark.usefixtures("either_store")
def test_the_split_has_its_size_and_the_labels_shares_whatever_the_files_order(tmp_path):
    file = write_csv(tmp_path / "a.csv", ROWS)
    held = pairs_of(table(file), "validation")
    assert collections.Counter(label for _, label in held) == {"cat": 15, "dog": 5}
    assert pairs_of(table(file)) == [row for row in ROWS if row not in held]
    assert (
        held == pairs_of(table(file, validation_size=20), "validation") != pairs_of(table(file, seed=1), "validation")
    )
    write_csv(file, random.Random(0).sample(ROWS, len(ROWS)))
    assert sorted(pairs_of(table(file), "validation")) == sorted(held)


def test_each_label_is_in_both_parts_where_it_can_be():
    rare = [("blue one", "two rows"), ("blue two", "two rows"), ("green", "one row")]
    for seed in range(5):
        dataset = Dataset(ROWS + rare, validation_size=5, seed=seed)
        assert {label for _, label in pairs_of(dataset, "validation")} == {"cat", "dog", "two rows"}
        assert {label for _, label in pairs_of(dataset)} == {"cat", "dog", "two rows", "one row"}


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from("abc")), min_size=2), st.floats(0.01, 0.6), st.integers(0, 9)
)
def test_equal_inputs_stay_together(drawn, share, seed):
    rows = [(f"Row  {number}" if index % 2 else f"row {number} ", label) for index, (number, label) in enumerate(drawn)]
    dataset = Dataset(rows, validation_size=share, seed=seed)
    if len({number for number, _ in drawn}) == 1:
        with pytest.raises(UserError, match="equal inputs stay together"):
            pairs_of(dataset)
        return
    kept, held = pairs_of(dataset), pairs_of(dataset, "validation")
    assert kept and held and sorted(kept + held) == sorted(rows)
    assert {text.split()[1] for text, _ in kept}.isdisjoint(text.split()[1] for text, _ in held)


@pytest.mark.usefixtures("either_store")
def test_a_run_keeps_its_rows_on_their_sides(make_model, tmp_path, said):
    file = write_csv(tmp_path / "a.csv", ROWS)
    model = make_model(validation=ipu_t5.Validation(loss_only=True))
    model.train(table(file), 1)
    held, trained = evaluated(model, table(file)), evaluated(model, table(file), "train")
    assert len(held) == 20 and len(trained) == 180

    resorted = write_csv(tmp_path / "renamed.csv", sorted(ROWS, key=lambda row: row[1]))
    assert evaluated(model, table(resorted, seed=7)) == held
    assert evaluated(model, table(resorted, inputs="red {text}")) == [f"red {text}" for text in held]
    assert sorted(evaluated(model, table(resorted, validation_size=None), "train")) == sorted(trained)

    write_csv(file, ROWS[::-1])
    model.train(table(file), 2)
    assert "don't compare" not in said()

    write_csv(file, NEW[:50] + ROWS + NEW[50:])
    model.train(table(file), 3)
    grown = evaluated(model, table(file))
    assert grown[:20] == held and len(grown) == 30 and set(grown).isdisjoint(trained)
    assert set(grown).isdisjoint(evaluated(model, table(file), "train"))
    write_csv(file, ROWS[:100])  # Deleting rows leaves what there is.
    assert evaluated(model, table(file)) == [text for text in held if int(text.split()[1]) < 100]


@pytest.mark.parametrize("first_size", [None, 0.1])
def test_rows_that_were_trained_on_cannot_be_held_out(make_model, tmp_path, first_size):
    file = write_csv(tmp_path / "a.csv", ROWS)
    make_model().train(table(file, validation_size=first_size), 1)
    with pytest.raises(UserError, match=r"asks for 60 rows, and this run has trained on all but \d+"):
        make_model().eval(table(file, validation_size=0.3))
    for checkpoint in (tmp_path / "run").glob("model.ckpt-*"):  # Then it is a new run.
        shutil.rmtree(checkpoint)
    assert len(evaluated(make_model(), table(file, validation_size=0.3))) == 60


def test_no_task_of_a_mixture_trains_on_what_another_holds_out(make_model, tmp_path):
    file = write_csv(tmp_path / "a.csv", ROWS)
    members = [
        table(file, validation_size=None),
        table(file, inputs="red {text}"),
        table(file, inputs="here {text}", seed=1),
    ]
    mixture = ipu_t5.add_mixture("three", members)
    whole, parts = make_model("whole"), make_model("parts")
    parts.train(mixture, 2)
    assert [step["loss"] for step in parts.train(mixture, 4)] == [step["loss"] for step in whole.train(mixture, 4)[2:]]
    held = {text.partition(" ")[2] for member in members[1:] for text in evaluated(whole, member)}
    assert len(held) == 20 and held.isdisjoint(evaluated(whole, members[0], "train"))


def test_attribute_texts_keep_their_sides(make_model, tmp_path):
    texts = {name: [f"{word} {number}" for number in range(20)] for name, word in (("calm", "red"), ("loud", "dog"))}
    model = make_model(sequence_length=40)

    def held_out(size=4):
        model.eval(ipu_t5.add_attribute_task("moods", {"train": texts}, validation_size=size), max_length=1)
        return (model.model_dir / "validation_eval" / "moods_targets").read_text().splitlines()

    model.train(ipu_t5.add_attribute_task("moods", {"train": texts}, validation_size=4), 1)
    before = held_out()
    texts = {name: [f"cat {name}", *reversed(own)] for name, own in texts.items()}
    assert len(before) == 8 and held_out() == before
    assert set(held_out(5)) == {*before, "cat calm", "cat loud"}


def test_a_damaged_record_is_refused(make_model, tmp_path):
    dataset = table(write_csv(tmp_path / "a.csv", ROWS))
    make_model().train(dataset, 1)
    record = tmp_path / "run" / RECORD_FILE
    assert b"red " not in record.read_bytes()
    record.write_bytes(record.read_bytes()[:100])
    with pytest.raises(UserError, match="says what this run has held out"):
        make_model().eval(dataset)


def test_a_glob_leaves_out_the_other_splits_files(tmp_path):
    files = {
        name: write_csv(tmp_path / "data" / f"{name}.csv", [(name, "cat")]) for name in ("a", "b", "dev", "test_1")
    }
    columns = {"inputs": "text", "targets": "label"}
    (link := tmp_path / "link.csv").symlink_to(files["dev"])
    dataset = Dataset(
        {"train": tmp_path / "data/*.csv", "validation": link, "test": tmp_path / "data/test*"}, **columns
    )
    assert [pairs_of(dataset, split) for split in dataset.splits] == [
        [("a", "cat"), ("b", "cat")],
        [("dev", "cat")],
        [("test_1", "cat")],
    ]
    named = Dataset({"train": files["a"], "validation": tmp_path / "data/?.csv"}, **columns)
    assert pairs_of(named) == [("a", "cat")] and pairs_of(named, "validation") == [("b", "cat")]
    with pytest.raises(UserError, match="matches only files of other splits"):
        pairs_of(Dataset({"train": tmp_path / "data/d*", "validation": files["dev"]}, **columns))


def test_overlap_between_given_splits_is_counted_beside_the_score(make_model, said):
    leaky = [(text.upper(), label) for text, label in ROWS[:3]] + NEW[1:8:2]
    dataset = Dataset({"train": ROWS, "validation": leaky, "test": NEW[1:8:2]})
    model = make_model(validation=ipu_t5.Validation(max_length=1))
    assert model.eval(dataset, max_length=1)[0]["also_in_train"] == 3
    model.train(dataset, 1)
    assert "(3 of its inputs are also trained on)" in said()
    assert model.eval(Dataset({"validation": leaky}), max_length=1)[0]["also_in_train"] == 3
    assert "also_in_train" not in model.eval(dataset, split="test", max_length=1)[0]


def test_rows_keep_their_sides_when_their_texts_are_cleaned_or_read_from_other_columns(make_model, tmp_path):
    rows = [(text, label, f"title{number}") for number, (text, label) in enumerate(ROWS)]
    file = write_csv(tmp_path / "a.csv", rows, "text,label,title")
    model = make_model(validation=None)
    model.train(table(file), 1)

    def numbers(**arguments):
        return sorted(int(re.search(r"\d+", text)[0]) for text in evaluated(model, table(file, **arguments)))

    held = numbers()
    assert numbers(inputs="{title} {text}") == numbers(inputs="title") == held
    rows = [(f"{text}!", *others) for text, *others in rows]
    write_csv(file, rows, "text,label,title")
    model.train(table(file), 2)
    write_csv(file, sorted(rows), "text,label,title")
    assert numbers() == held


def test_a_row_keeps_its_side_when_a_new_row_changes_how_its_number_reads(make_model, tmp_path):
    rows = [(f"{number}.0", label) for number, (_, label) in enumerate(ROWS)]
    file = write_csv(tmp_path / "a.csv", rows)
    model = make_model(validation=None)
    model.train(table(file), 1)
    held = evaluated(model, table(file))
    write_csv(file, [*rows, ("0.5", "cat")])
    assert evaluated(model, table(file)) == [f"{text}.0" for text in held]


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"train": ROWS, "test": []}, "'test' split .* has no examples"),
        ({"train": ROWS, "test": [("a", "CAT"), ("b", "DOG")]}, "No target in the 'test' split"),
        ({"train": []}, "'train' split .* has no examples"),
    ],
)
def test_a_split_of_no_use_is_refused_before_the_first_step(make_model, splits, message):
    model = make_model()
    with pytest.raises(UserError, match=message):
        model.train(Dataset(splits, validation_size=0.1), 1)
    assert not list(model.model_dir.glob("model.ckpt-*"))
