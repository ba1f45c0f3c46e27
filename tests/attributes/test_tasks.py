import collections

import pytest

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.data.backend import seqio
from tests.attributes.conftest import sentences, splits

TEXTS = {"cold": ["blue, with a\ttab", 'a "grey" one'], "warm": ["red", "ünïcode"]}


def texts_of(split, **options):
    return ipu_t5.add_attribute_task("mine", {"train": split}, **options).source.texts("train")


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
    assert texts_of(tmp_path / "all.csv", text="body", attribute="mood") == TEXTS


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
        ({1: ["red"], "1": ["blue"]}, "written alike"),
        ({None: ["red"], "cold": ["blue"]}, "can't name an attribute"),
        ({"\u6696": ["red"], "\u51b7": ["blue"]}, "can't tell"),
        ([("red", "warm"), ("blue", "")], "has no attribute"),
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
    from ipu_t5 import tasks

    tasks.register()
    source = seqio.get_mixture_or_task("yelp").source
    train, test, references = source.texts("train"), source.texts("test"), source.references("test")
    held_out = {text for split in ("validation", "test") for texts in source.texts(split).values() for text in texts}
    assert held_out.isdisjoint(train["negative"] + train["positive"])
    assert len(train["negative"]) > 45_000
    assert [len(texts) for texts in (*test.values(), *references.values())] == [500] * 4
    assert references["negative", "positive"][4] == "This pharmacy is really considerate."
