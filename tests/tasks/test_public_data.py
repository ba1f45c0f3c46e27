"""The real files."""

import csv
import math

import pytest

import ipu_t5
from ipu_t5.core.tensorflow import seqio
from tests.tasks.reading import pairs, scores, without_tokenizers

pytestmark = pytest.mark.usefixtures("data_dir")

ACCURACY = {"accuracy"}
# The examples in the training and validation splits, and the metrics. None: it may be partial. 0: it may be absent.
TASKS = {
    "glue_cola": (8551, 1043, {"matthews_corrcoef"}),
    "glue_sst2": (67349, 872, ACCURACY),
    "glue_mrpc": (3668, 408, {"accuracy", "f1"}),
    "glue_qqp": (None, None, {"accuracy", "f1"}),
    "glue_stsb": (5749, 1500, {"pearson_corrcoef", "spearman_corrcoef"}),
    "glue_mnli": (None, None, ACCURACY),
    "glue_mnli_mismatched": (0, None, ACCURACY),
    "glue_qnli": (None, 5463, ACCURACY),
    "glue_rte": (2490, 277, ACCURACY),
    "glue_wnli": (635, 71, ACCURACY),
    "glue_wnli_simple_eval": (0, 71, ACCURACY),
    "super_glue_boolq": (None, 3270, ACCURACY),
    "super_glue_cb": (250, 56, {"accuracy", "mean_3class_f1"}),
    "super_glue_copa": (400, 100, ACCURACY),
    "super_glue_multirc": (27243, 4848, {"f1", "exact_match"}),
    "super_glue_record": (None, None, {"em", "f1"}),
    "super_glue_rte": (2490, 277, ACCURACY),
    "super_glue_wic": (5428, 638, ACCURACY),
    "super_glue_wsc": (259, 104, ACCURACY),
    "squad": (0, None, {"em", "f1"}),
    "cnn_dailymail": (None, None, {"rouge1", "rouge2", "rougeLsum"}),
    "wmt_t2t_ende": (0, 3000, {"bleu"}),
}
EVERYDAY = ("glue_stsb", "super_glue_record", "wmt_t2t_ende")
# Splits that may be cut down, and so are checked against the lines of their files.
PARTIAL = [
    ("glue_qqp", "train", "glue/QQP/train.tsv"),
    ("glue_qqp", "validation", "glue/QQP/dev.tsv"),
    ("glue_qnli", "train", "glue/QNLI/train.tsv"),
    ("glue_mnli", "train", "glue/MNLI/train.tsv"),
    ("glue_mnli", "validation_matched", "glue/MNLI/dev_matched.tsv"),
    ("glue_mnli", "validation_mismatched", "glue/MNLI/dev_mismatched.tsv"),
    ("glue_mrpc", "test", "glue/MRPC/test.tsv"),
    ("super_glue_boolq", "train", "super_glue/BoolQ/train.jsonl"),
]


def count(name, split):
    return seqio.TaskRegistry.get(name).num_input_examples(split)


def test_row_counts(data_dir):
    for name, (train, validation, _) in TASKS.items():
        for split, expected in (("train", train), ("validation", validation)):
            assert not expected or count(name, split) == expected, (name, split)
    for name, split, file in PARTIAL:
        assert count(name, split) == len((data_dir / file).read_bytes().splitlines()) - file.endswith(".tsv"), file
    assert count("squad", "validation") == (data_dir / "squad/dev-v1.1.json").read_bytes().count(b'"question":')


def test_known_labels():
    assert [target for _, target in pairs("glue_mrpc")].count("equivalent") == 279
    assert [target for _, target in pairs("super_glue_cb")].count("neutral") == 5
    assert sum("might want to use *it* , but" in inputs for inputs, _ in pairs("super_glue_wsc")) == 1


@pytest.mark.parametrize("name", [name for name in TASKS if "wsc" not in name and "simple" not in name])
def test_the_targets_themselves_score_full_marks(name):
    found = scores(name, [target for _, target in pairs(name, limit=40)])
    assert found == pytest.approx(dict.fromkeys(TASKS[name][2], 100))


def trains_and_evaluates(model, name, split="train"):
    history = model.train(name, 2, split=split)
    assert [record["examples"] for record in history] == [4, 4] and math.isfinite(history[-1]["loss"])
    [result] = model.eval(name, max_examples=4, max_length=2)
    result = without_tokenizers(result)
    assert (result.pop("step"), result.pop("task")) == (2, name) and all(map(math.isfinite, result.values()))
    return set(result)


# Together they take half a minute, so the everyday tests have one of each kind of source.
@pytest.mark.parametrize(
    "name", [name if name in EVERYDAY else pytest.param(name, marks=pytest.mark.slow) for name in TASKS]
)
def test_each_trains_and_evaluates(name, make_model):
    train, _, keys = TASKS[name]
    assert trains_and_evaluates(make_model(), name, "validation" if train == 0 else "train") == keys


@pytest.mark.slow
def test_the_sets_with_no_built_in_task_train_as_a_users_own(data_dir, make_model):
    def lines(name):
        return (data_dir / name).read_text(encoding="latin-1").split("\n")[:-1]

    with (data_dir / "cnn_dailymail/train_200_respaced.csv").open(encoding="utf-8", newline="") as file:
        articles = [(row["text"], row["y"]) for row in csv.DictReader(file)]
    sets = {
        "trec": [(line.split(" ", 1)[1], line.split(":")[0]) for line in lines("trec/train_5500.label")],
        "yelp": [(line, label) for label in "01" for line in lines(f"yelp/sentiment.dev.{label}")],
        "respaced": articles,
    }
    assert [len(rows) for rows in sets.values()] == [5452, 4000, 200]
    for name, rows in sets.items():
        ipu_t5.add_task(name, {"train": rows[4:], "validation": rows[:4]})
        assert trains_and_evaluates(make_model(name), name) == ACCURACY


@pytest.mark.slow
@pytest.mark.parametrize(("name", "scored"), [("glue_proportional", 9), ("super_glue_v102_proportional", 8)])
def test_the_proportional_mixtures(name, scored, make_model, hub):
    model = make_model()
    assert len(model.train(name, 2)) == 2
    assert len(model.eval(name, max_examples=2, max_length=2)) == scored


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize(("name", "correct"), [("glue_sst2", 782), ("glue_cola", 721)])
def test_untuned_t5_small_scores_as_in_transformers(name, correct, tmp_path):
    model = ipu_t5.Model(tmp_path, "google-t5/t5-small", estimator=ipu_t5.TorchEstimator("cpu", "float32"))
    model.eval(name, max_length=8)
    files = [(tmp_path / f"validation_eval/{name}_{end}").read_text().split() for end in ("targets", "0_predictions")]
    assert sum(target == found for target, found in zip(*files)) == correct
