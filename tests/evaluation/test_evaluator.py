"""`eval` on tiny models. `max_examples` takes a fair sample, whose score never replaces a fuller one."""

import json
from pathlib import Path

import numpy as np
import pytest
import seqio
import tensorflow as tf

import ipu_t5
from ipu_t5.data.seqio import eval_set
from tests import seqio_tasks, tiny

BY_LABEL = [(f"cat {'dog ' * (index % 5)}", "red" if index < 100 else "blue") for index in range(200)]


def test_eval_writes_the_t5_librarys_files(trained):
    pairs = [("red cat", "red"), ("Łódź\ndog", "Łódź " * 20)]
    ipu_t5.add_task("two", {"validation": pairs})
    predictions = trained.predict([source for source, _ in pairs])
    accuracy = 50 * (predictions[0] == "red")
    assert trained.eval("two") == [{"step": 60, "task": "two", "accuracy": accuracy, "also_in_train": 1}]
    files = {path.name: path.read_bytes().decode() for path in (trained.model_dir / "validation_eval").glob("two_*")}
    assert files == {
        "two_inputs": "red cat\nŁódź dog",
        "two_inputs.jsonl": '"red cat"\n"Łódź\\ndog"\n',
        "two_targets": "red\n" + " ".join(["Łódź"] * 20),
        "two_60_outputs": "\n".join(predictions),
        "two_60_predictions": "\n".join(predictions),
    }


def test_a_plain_seqio_tasks_metrics_come_out_as_from_seqios_evaluator(trained, pieces):
    def overlap(targets, predictions):
        return {"overlap": np.mean([len(set(t) & set(p)) for t, p in zip(targets, predictions)])}

    def likelihood(targets, scores):
        return {"likelihood": seqio.metrics.Scalar(np.mean(scores))}

    def confidence(targets, predictions, aux_values):
        return {"confidence": np.mean(aux_values["scores"])}

    def count(targets, predictions):
        return {"words": sum(map(len, predictions))}

    def words(text, example=None, is_target=False):
        assert "inputs" in example
        return text.split()

    pairs, vocabulary = tiny.pairs(9, seed=2), seqio_tasks.t5_style(pieces)
    as_object = seqio.metrics.PassthroughLegacyMetric.from_metric_fn(count, words).empty()
    options = {"postprocess_fn": words, "metric_fns": [overlap, likelihood, confidence], "metric_objs": [as_object]}
    seqio_tasks.register("plain", seqio_tasks.from_generator(pairs), vocabulary, **options)
    (result,) = trained.eval("plain")

    sources, targets = zip(*pairs)
    predictions, scores = trained.predict(sources, return_scores=True), trained.score(sources, targets)[0]
    ids = [
        (index, np.array([*vocabulary.encode(text), 1, *[0] * 16][:17])) for index, (text, _) in enumerate(predictions)
    ]
    evaluator = seqio.Evaluator("plain", seqio.EncDecFeatureConverter(pack=False), seed=None)
    future, _ = evaluator.evaluate(
        compute_metrics=True,
        predict_fn=lambda *_, **__: ids,
        score_fn=lambda *_, **__: list(enumerate(scores)),
        predict_with_aux_fn=lambda *_, **__: (ids, {"scores": [score for _, score in predictions]}),
    )
    expected = {name: getattr(value, "value", value) for name, value in future.result()["plain"].items()}
    assert result == pytest.approx({"step": 60, "task": "plain", **expected}, abs=1e-4)
    assert {type(value) for value in result.values()} == {int, str, float}


def test_a_mixture_is_evaluated_task_by_task(trained, task, capsys):
    ipu_t5.add_task("other", {"validation": tiny.pairs(3)})
    ipu_t5.add_task("no_metrics", {"validation": tiny.pairs(3)}, metrics=[])
    ipu_t5.add_task("no_split", {"train": tiny.pairs(3)})
    seqio_tasks.mixture("four_tasks", [task, "other", "no_metrics", "no_split"], default_rate=1)
    assert trained.eval("four_tasks") == trained.eval("other") + trained.eval(task)
    said = capsys.readouterr().err
    assert "'no_metrics', which has no metrics" in said and "'no_split', which has no split" in said


@pytest.mark.parametrize("kind", ["file", "seqio", "large seqio"])
def test_a_sample_is_spread_over_a_sorted_split_and_stays_the_same(make_model, pieces, tmp_path, monkeypatch, kind):
    if kind == "file":
        task = ipu_t5.add_task("plain", {"validation": BY_LABEL})
    else:
        columns = {"inputs": [text for text, _ in BY_LABEL], "targets": [label for _, label in BY_LABEL]}
        rows = tf.data.Dataset.from_tensor_slices(columns)  # Unlike a generator, it knows that it ends.
        source = seqio.FunctionDataSource(lambda split, shuffle_files: rows, ["validation"])
        task = seqio_tasks.register("plain", source, seqio_tasks.t5_style(pieces))
    if kind == "large seqio":
        monkeypatch.setattr(eval_set, "ENDLESS_ROWS", 50)
    for name in ("first", "second"):
        make_model().eval(task, summary_dir=tmp_path / name, max_examples=40, max_length=1)
    first, second = ((tmp_path / name / "plain_targets").read_text().split() for name in ("first", "second"))
    assert first == second and len(first) == 40 and 12 <= first.count("red") <= 28


def test_a_sample_leaves_the_fuller_result_and_its_files(make_model):
    task = ipu_t5.add_task("t", {"train": [("cat", "red")], "validation": BY_LABEL})
    model = make_model(learning_rate_schedule=0.05)
    model.train(task, 10)
    full, quick = (model.eval(task, max_examples=count)[0]["accuracy"] for count in (None, 7))
    assert full == 50 != quick
    entries = map(json.loads, (model.model_dir / "metrics.jsonl").read_text().splitlines())
    assert [entry["examples"] for entry in entries if entry["kind"] == "eval"] == [200, 7]
    assert "| 200 (40 also trained on) | greedy | accuracy | 50" in Path(model.export(), "README.md").read_text()
    folder = model.model_dir / "validation_eval"
    assert [len((place / "t_10_outputs").read_text().split()) for place in (folder, folder / "sample_of_7")] == [200, 7]
