"""Any Task or Mixture whose rows have an attribute: recipes train on it, and results are given for each attribute."""

import functools

import gin
import pytest
import seqio
import tensorflow as tf

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.checkpoints.history import History
from ipu_t5.checkpoints.tokenizer_files import read_sentencepiece
from ipu_t5.data import attribute_sample
from ipu_t5.training.open_tasks import open_tasks
from tests import runs, seqio_tasks
from tests.attributes.conftest import sentences

NAMES = ("cold", "warm")


def rows(split, names=NAMES):
    return [(text, name) for name in names for text in sentences(name, 12 if split == "train" else 2, split)]


def by_hand(pieces, name="by_hand", names=NAMES, **options):
    def dataset_fn(split, shuffle_files):
        texts, attributes = map(list, zip(*rows(split, names)))
        return tf.data.Dataset.from_tensor_slices({"inputs": texts, "targets": texts, "attribute": attributes})

    source = seqio.FunctionDataSource(dataset_fn, ["train", "validation"])
    return seqio_tasks.register(name, source, seqio_tasks.t5_style(pieces), **options)


def table(names=NAMES):
    splits = {split: rows(split, names) for split in ("train", "validation")}
    return ipu_t5.Dataset(splits, inputs=0, targets=0, attribute=1, metrics=["chrf"])


def examples_of(task, vocabulary):
    """One epoch, as a recipe gets it."""
    (opened,) = open_tasks(task, "train").as_attribute_tasks(vocabulary).members
    reader = opened.reader("train", vocabulary, {"inputs": 16, "targets": 6}, seed=0)
    reader.start(None, None, True)
    found = [(each.inputs.tolist(), each.targets.tolist()) for each in (next(reader) for _ in rows("train"))]
    reader.close()
    return sorted(found)


def test_a_recipe_gets_the_same_examples_from_every_kind_of_task(pieces):
    @seqio.map_over_dataset
    def noise_that_drops_the_attribute(features):
        return {"inputs": features["inputs"], "targets": features["targets"][:1]}

    vocabulary = read_sentencepiece(pieces)
    native = ipu_t5.add_attribute_task("native", {"train": rows("train")}, text=0, attribute=1)
    expected = examples_of(native, vocabulary)
    assert examples_of(table(), vocabulary) == expected
    assert examples_of(by_hand(pieces), vocabulary) == expected
    assert examples_of(by_hand(pieces, after=[noise_that_drops_the_attribute]), vocabulary) == expected


def test_a_task_by_hand_trains_a_rewriter_with_results_for_each_attribute(make_model, pieces):
    def kept(targets, predictions):
        return {"accuracy": sum(map(str.__eq__, targets, predictions))}

    task = by_hand(pieces, metric_fns=[kept])
    listener = runs.Listener()
    settings = {"validation": ipu_t5.Validation(loss_only=True), "callbacks": [listener]}
    model = make_model(objective=ipu_t5.Infilling(), group_by_attribute=True, **settings)
    assert [record["attribute"] for record in model.train(task, 2)] == ["cold", "warm"]
    (result,) = listener.results
    assert result["cold/examples"] == result["warm/examples"] == 2
    low, high = sorted([result["cold/loss"], result["warm/loss"]])
    assert low < result["loss"] < high
    assert model.predict(["the red cat runs ."], attribute="cold", strength=0) == ["the red cat runs ."]
    (result,) = model.eval(task, strength=0)
    assert (result["cold_to_warm/examples"], result["self_bleu"], result["own_accuracy"]) == (2, pytest.approx(100), 4)


@pytest.mark.slow
def test_a_tokenized_name_is_read_whole_without_its_text(make_model, pieces):
    def dataset_fn(split, shuffle_files):
        columns = {"inputs": ["cat", "dog"], "targets": ["cat", "dog"], "attribute": ["red cat", "red dog"]}
        return tf.data.Dataset.from_tensor_slices(columns)

    features = dict.fromkeys(("inputs", "targets", "attribute"), seqio.Feature(seqio_tasks.t5_style(pieces)))
    steps = [functools.partial(seqio.preprocessors.tokenize_and_append_eos, copy_pretokenized=False)]
    task = seqio.Task("names", seqio.FunctionDataSource(dataset_fn, ["train", "validation"]), features, steps)
    plain, rewriter = make_model("plain"), make_model("rewriter", objective=ipu_t5.Cycle(), group_by_attribute=True)
    plain.train(task, 1)
    (result,) = plain.eval(task, max_length=2)
    assert result["red cat/examples"] == result["red dog/examples"] == 1
    assert [record["attribute"] for record in rewriter.train(task, 2)] == ["red cat", "red dog"]


@pytest.mark.slow
def test_names_that_are_only_ids_never_merge(make_model, pieces):
    vocabulary = seqio_tasks.t5_style(pieces)

    def dataset_fn(split, shuffle_files):
        columns = {"inputs": ["cat", "dog"], "targets": ["cat", "dog"], "attribute": ["red cat", "red dog"]}
        ids = {name: [vocabulary.encode(text) for text in texts] for name, texts in columns.items()}
        return tf.data.Dataset.from_tensor_slices(ids)

    features = dict.fromkeys(("inputs", "targets", "attribute"), seqio.Feature(vocabulary))
    source = seqio.FunctionDataSource(dataset_fn, ["train", "validation"])
    task = seqio.Task("ids", source, features, [seqio.preprocessors.append_eos])
    for settings in ({"group_by_attribute": True}, {"objective": ipu_t5.Cycle()}):
        with pytest.raises(ipu_t5.UserError, match=r"several ids.*copy_pretokenized=True"):
            make_model("refused", **settings).train(task, 1)
    plain = make_model()
    plain.train(task, 1)
    assert not [name for name in plain.eval(task, max_length=2)[0] if "/" in name]


@pytest.mark.slow
def test_a_mixture_may_have_a_task_of_any_kind_for_each_attribute(make_model, pieces):
    mixture = ipu_t5.add_mixture("both", [by_hand(pieces, names=["cold"]), table(["warm"])])
    settings = {"objective": ipu_t5.Cycle(), "validation": ipu_t5.Validation(max_length=3)}
    whole, parts = make_model("whole", **settings), make_model("parts", **settings)
    expected = [record["loss"] for record in whole.train(mixture, 2)]
    assert [record["loss"] for steps in (1, 2) for record in parts.train(mixture, steps)] == expected
    first, second = whole.eval(mixture, max_length=3)
    assert first["cold_to_warm/examples"] == second["warm_to_cold/examples"] == 2


@pytest.mark.parametrize("kind", ["seqio", "table"])
def test_an_ordinary_model_gives_each_attribute_what_its_rows_give_alone(make_model, pieces, kind, said):
    make = table if kind == "table" else functools.partial(by_hand, pieces, metric_fns=[ipu_t5.metrics.chrf])
    listener = runs.Listener()
    model = make_model(validation=ipu_t5.Validation(metric="warm/loss", max_length=4), callbacks=[listener])
    report = model.check(make(names=NAMES))
    assert [each.attributes for each in report] == [{"cold": 12, "warm": 12}, {"cold": 2, "warm": 2}]
    assert "attributes: 'cold' 12 (50.0%), 'warm' 12 (50.0%)" in str(report)

    model.train(make(names=NAMES), 1)
    (both,) = model.eval(make(names=NAMES), max_length=4)
    (alone,) = model.eval(make(names=["warm"]), max_length=4)
    texts = [text for text, _ in rows("validation", ["warm"])]
    loaded = ipu_t5.load(model.model_dir)
    loss = -sum(loaded.score(texts, texts)) / sum(loaded.runner.vocabulary.lengths(texts))
    for result in (both, listener.results[0]):
        assert (result["warm/examples"], result["warm/chrf"]) == (2, alone["chrf"])
        assert result["warm/loss"] == pytest.approx(loss, rel=1e-4)
    assert "\n  warm:  examples 2  loss " in said()


def test_a_long_task_is_counted_whole_and_sampled_by_content(monkeypatch):
    monkeypatch.setattr(attribute_sample, "MAX_TEXTS", 5)
    given = [("common", f"text {number}") for number in range(40)] + [("rare", "one")]
    forward, backward = (
        attribute_sample.SampledSplits("long", ["train"], lambda split, order=order: given[::order])
        for order in (1, -1)
    )
    assert forward.counts("train") == {"common": 40, "rare": 1}
    assert forward.texts("train") == backward.texts("train") and len(forward.texts("train")["common"]) == 5


def test_a_recipe_refuses_rows_without_an_attribute(make_model, pieces, tmp_path):
    plain = ipu_t5.Dataset([("red", "cat"), ("blue", "dog")])
    for task, message in (
        (plain, "'attribute' feature"),
        (ipu_t5.add_mixture("mix", [plain, table()]), "no attribute"),
    ):
        with pytest.raises(UserError, match=message):
            make_model(objective=ipu_t5.Cycle()).train(task, 1)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_task_in_cae_t5s_style_trains_its_recipe_through_mtf_model(trained, pieces, tmp_path):
    from ipu_t5.compat import t5

    noise = t5.data.preprocessors
    vocabulary = seqio_tasks.t5_style(pieces)

    def dataset_fn(split, shuffle_files):
        texts, names = map(list, zip(*rows(split)))
        numbers = [[NAMES.index(name) + 1] for name in names]
        return tf.data.Dataset.from_tensor_slices({"inputs": texts, "targets": texts, "attribute": numbers})

    @seqio.map_over_dataset
    def denoise(features):  # With no seeds, as for the T5 library's early releases.
        mask = noise.iid_noise_mask(tf.size(features["targets"]), 0.15)
        return {
            **features,
            "inputs": noise.noise_token_to_random_token_or_sentinel(features["targets"], mask, vocabulary),
        }

    task = t5.data.Task("cae", dataset_fn, ["train"], None, None, None, denoise, seqio.Feature(vocabulary))
    gin.parse_config(["Model.objective = @ipu_t5.Cycle()", "Cycle.control_codes = {1: 'cold:', 2: 'warm:'}"])
    model = t5.models.MtfModel(tmp_path / "run", None, batch_size=2, sequence_length=16, group_by_attribute=True)
    model.finetune(task, 2, trained.model_dir)
    assert [entry["attribute"] for entry in History(tmp_path / "run").metrics() if entry["kind"] == "train"] == [1, 2]

    loaded = ipu_t5.load(tmp_path / "run")
    marked = loaded.predict([f"the red cat .|dst_attribute:{place}" for place in (0, 1)], return_scores=True)
    assert marked == loaded.predict(["the red cat ."] * 2, attribute=[1, 2], return_scores=True)
    assert marked[0].score != marked[1].score
