"""`add_attribute_task`: its sources, its splits and what it refuses."""

import collections

import pytest

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.core.tensorflow import seqio
from ipu_t5.training.open_tasks import open_tasks
from tests.attributes.conftest import sentences, splits

TEXTS = {"cold": ["blue, with a\ttab", 'a "grey" one'], "warm": ["red", "ünïcode"]}


def opened(task, split="train"):
    return open_tasks(task, split).members[0].attribute_splits


def texts_of(split, **options):
    return opened(ipu_t5.add_attribute_task("mine", {"train": split}, **options)).texts("train")


def test_every_kind_of_source_gives_the_same_texts(tmp_path):
    import pandas

    for name, texts in TEXTS.items():
        (tmp_path / f"{name}.txt").write_text("\r\n\r\n".join(texts), encoding="utf-8-sig")
    rows = [{"text": text, "attribute": name} for name, texts in TEXTS.items() for text in texts]
    pandas.DataFrame(rows).rename(columns={"text": "body", "attribute": "mood"}).to_csv(tmp_path / "all.csv")

    assert texts_of(TEXTS) == TEXTS
    assert texts_of({name: tmp_path / f"{name}.txt" for name in TEXTS}) == TEXTS
    assert texts_of({name: [str(tmp_path / f"{name}.txt")] for name in TEXTS}) == TEXTS
    assert texts_of(rows) == texts_of(pandas.DataFrame(rows)) == TEXTS
    assert texts_of([(row["text"], row["attribute"]) for row in rows]) == TEXTS
    assert texts_of(pandas.DataFrame(rows).to_dict("list")) == TEXTS
    assert texts_of({name: [str(tmp_path / f"{name[0]}*.txt")] for name in TEXTS}) == TEXTS
    assert texts_of(tmp_path / "all.csv", text="body", attribute="mood") == TEXTS


def test_validation_size_holds_out_some_of_each_attribute_with_all_their_copies():
    texts = {"warm": [f"red {n}" for n in range(10)] * 3, "cold": [f"blue {n}" for n in range(20)]}
    source = opened(ipu_t5.add_attribute_task("mine", {"train": texts}, validation_size=0.2))
    held_out = source.texts("validation")
    assert {name: len(own) for name, own in held_out.items()} == {"warm": 2, "cold": 4}
    assert source.texts("train") == {name: [t for t in own if t not in held_out[name]] for name, own in texts.items()}
    with pytest.raises(UserError, match="'warm', validation_size=10 leaves none"):
        texts_of(texts, validation_size=10)
    with pytest.raises(UserError, match="Give 'train' and not the other"):
        ipu_t5.add_attribute_task("mine", splits(), validation_size=2)


def test_references_have_a_column_of_their_own(tmp_path):
    (tmp_path / "all.csv").write_text("text,mood,rewrite\nblue,cold,pink\nred,warm,grey\n")
    (tmp_path / "cold.csv").write_text("text,mood,rewrite\nblue,cold,pink\n")
    (tmp_path / "cold.txt").write_text("pink\n")

    def references(file, **options):
        given = {"text": "text", "attribute": "mood", "references": {"test": {"cold": tmp_path / file}}, **options}
        return opened(ipu_t5.add_attribute_task("mine", {"test": tmp_path / "all.csv"}, **given), "test").references(
            "test"
        )

    assert references("cold.txt") == references("cold.csv", reference="rewrite") == {("cold", "warm"): [("pink",)]}
    with pytest.raises(UserError, match="reference"):
        references("cold.csv")
    with pytest.raises(UserError, match="leave it out"):
        texts_of(TEXTS, attribute="mood")


def test_blank_lines_dont_shift_the_references():
    def references(rewrites):
        given = {"test": {"cold": ["a", "", "c", "d"], "warm": ["e"]}}
        task = ipu_t5.add_attribute_task("mine", given, references={"test": {"cold": rewrites}})
        return opened(task, "test").references("test")["cold", "warm"]

    assert references(["A", "B", "", "D"]) == references(["A", "", "D"]) == [("A",), (), ("D",)]
    with pytest.raises(UserError, match=r"3 texts.* 2 references"):
        references(["A", "D"])


def test_a_stray_label_is_pointed_out(make_model, capsys):
    rows = [(text, name) for name in ("warm", "cold") for text in sentences(name, 12)]
    make_model().train(ipu_t5.add_attribute_task("mine", {"train": [*rows, ("red", "cold.")]}), 1)
    assert "['cold.'] have under 5 texts" in capsys.readouterr().err


def test_an_attribute_with_no_turns_is_refused(make_model, colours):
    with pytest.raises(UserError, match="gives 'cold' no turns"):
        make_model(group_by_attribute={"warm": 1, "cold": 0}).train(colours, 1)


def test_a_table_without_a_header_is_read_as_cae_t5_wrote_it(tmp_path):
    (tmp_path / "all.tsv").write_text("bad food\t0\ngood food\t1\n")
    assert texts_of(tmp_path / "all.tsv") == {"0": ["bad food"], "1": ["good food"]}


@pytest.mark.pretrained
def test_seqio_alone_reads_the_text_and_its_attribute():
    ipu_t5.add_attribute_task("mine", {"train": {0: ["bad"], 1: ["good"]}})
    dataset = seqio.get_mixture_or_task("mine").get_dataset({"inputs": 8, "targets": 8}, shuffle=False)
    rows = [(row["attribute"], row["targets_pretokenized"]) for row in dataset.as_numpy_iterator()]
    assert rows == [(0, b"bad"), (1, b"good")]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"warm": ["red"]}, "only the attribute 'warm'"),
        ([("red", "warm"), ("orange", "warm")], "only the attribute 'warm'"),
        ({"warm": ["red"], "cold": []}, "'cold' has no texts"),
        ({"warm": ["red"], "cold": ["", " "]}, "'cold' has no texts"),
        ({"warm": ["red"], "cold": "missing.txt"}, "no file"),
        ({"warm": ["red"], "cold": [__file__, "mistyped"]}, "no file"),
        ([("warm", f"text {number}") for number in range(9)], "attribute of their own"),
        ({1: ["red"], "1": ["blue"]}, "written alike"),
        ({None: ["red"], "cold": ["blue"]}, "can't name an attribute"),
        ({"red\u2026": ["red"], "red...": ["blue"]}, "can't tell"),
        ([("red", "warm"), ("blue", "")], "is empty.*missing='skip'"),
    ],
)
def test_bad_data_is_refused_before_anything_is_saved(make_model, train, message):
    model = make_model()
    with pytest.raises(UserError, match=message):
        model.train(ipu_t5.add_attribute_task("mine", {"train": train}), 1)
    assert not list(model.model_dir.glob("*"))


def test_held_out_splits_are_checked_before_training(make_model):
    unknown = {**splits(), "validation": {"leafy": ["green"]}}
    with pytest.raises(UserError, match=r"'leafy'.*\['warm', 'cold'\]"):
        make_model().train(ipu_t5.add_attribute_task("mine", unknown), 1)
    with pytest.raises(UserError, match=r"6 texts.*1 references"):
        make_model().train(ipu_t5.add_attribute_task("mine", splits(), references={"validation": {"warm": ["a"]}}), 1)


def test_recipes_and_ordinary_tasks_dont_mix(make_model, colours):
    plain = ipu_t5.add_task("plain", {"train": [("red", "blue")]})
    with pytest.raises(UserError, match="add_attribute_task"):
        make_model(objective=ipu_t5.Cycle()).train(plain, 1)
    with pytest.raises(UserError, match="both attribute Tasks"):
        make_model().train(ipu_t5.add_mixture("both", [colours, "plain"]), 1)


def test_a_mixture_has_the_attributes_of_all_its_tasks(make_model, colours):
    ipu_t5.add_attribute_task("more", {"train": {"leafy": sentences("leafy", 9), "warm": sentences("warm", 9)}})
    history = make_model(group_by_attribute=True).train(ipu_t5.add_mixture("all", [colours, "more"]), 6)
    assert collections.Counter(record["attribute"] for record in history) == {"warm": 2, "cold": 2, "leafy": 2}


def test_yelp_trains_on_no_sentence_that_it_is_tested_on(data_dir):
    source = opened("yelp")
    train, test, references = source.texts("train"), source.texts("test"), source.references("test")
    held_out = {text for split in ("validation", "test") for texts in source.texts(split).values() for text in texts}
    assert held_out.isdisjoint(train["negative"] + train["positive"])
    assert len(train["negative"]) > 45_000
    assert [len(texts) for texts in (*test.values(), *references.values())] == [500] * 4
    assert references["negative", "positive"][4][0] == "This pharmacy is really considerate."
    assert {len(rewrites) for group in references.values() for rewrites in group} == {4}
