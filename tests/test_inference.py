"""`predict`, `score` and `eval`, on tiny models."""

import numpy as np
import pytest
import seqio

import ipu_t5
from tests import seqio_tasks, tiny


@pytest.fixture(scope="module")
def trained(tmp_path_factory, pieces):
    ipu_t5.add_task("first_words", {"train": tiny.pairs(200)})
    model = tiny.model(tmp_path_factory.mktemp("trained"), pieces, learning_rate_schedule=0.03, batch_size=16)
    model.train("first_words", 60)
    return model


def test_blank_lines_keep_their_place(trained, tmp_path):
    (tmp_path / "in.txt").write_bytes("\ufeffŁódź cat\r\n\r\n  \r\n red\u2028dog \r\n".encode())
    outputs = trained.predict(tmp_path / "in.txt", tmp_path / "new" / "out")
    assert outputs == [*trained.predict(["Łódź cat"]), "", "", *trained.predict(["red\u2028dog"])]
    assert outputs[0] and outputs[3]
    assert (tmp_path / "new" / "out-60").read_bytes().decode() == "".join(f"{output}\n" for output in outputs)
    assert trained.predict([]) == []


def test_several_checkpoints_write_a_file_each(trained, tmp_path):
    assert trained.predict(["red cat"], tmp_path / "out", "all") == trained.predict(["red cat"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out-0", "out-60"]


def test_n_best_and_scores(trained):
    best, blank = trained.predict(["red cat dog", ""], beam_size=4, n_best=3, return_scores=True)
    assert [len(best), len(blank)] == [3, 3]
    assert best[0].score > best[1].score > best[2].score
    assert trained.predict(["red cat dog"], beam_size=4, n_best=3) == [[prediction.text for prediction in best]]
    (greedy,) = trained.predict(["red cat dog"], return_scores=True)
    assert trained.score(["red cat dog"], [greedy.text])[0] == pytest.approx([greedy.score], abs=1e-4)


def test_sampling_is_seeded_and_doesnt_linger(trained):
    texts = ["red cat dog bird"] * 20
    greedy = trained.predict(texts)
    samples = trained.predict(texts, temperature=1.5, seed=1)
    assert len(set(samples)) > 1
    assert samples == trained.predict(texts, temperature=1.5, seed=1) != trained.predict(texts, temperature=1.5, seed=2)
    assert trained.predict(texts) == greedy


def test_outputs_that_hit_the_cap_and_inputs_that_are_cut_are_counted(make_model, capsys):
    model = make_model(sequence_length={"inputs": 4, "targets": 3})
    model.predict(["red", "red cat dog bird blue"])
    said = capsys.readouterr().err
    assert "2 of 2 outputs hit the length cap of 3" in said
    assert "1 of 2 inputs are cut to 4 tokens" in said
    assert model.score(["red cat dog bird blue"], ["red"]) == model.score(["red cat dog"], ["red"])


def test_score_pairs_inputs_with_targets(trained, tmp_path):
    def one(source, target):
        return trained.score([source], [target])[0][0]

    scores, targets = trained.score(["red cat", "dog"], ["red", "cat", "dog", "red cat"], scores_file=tmp_path / "s")
    expected = [one("red cat", "red"), one("red cat", "cat"), one("dog", "dog"), one("dog", "red cat")]
    assert scores == pytest.approx(expected, abs=1e-4)
    assert (tmp_path / "s.targets").read_text().splitlines() == targets == ["red", "cat", "dog", "red cat"]
    assert (tmp_path / "s.lengths").read_text().split() == ["2", "2", "2", "3"]
    assert np.loadtxt(tmp_path / "s.scores") == pytest.approx(scores, rel=1e-5)
    assert trained.score(["red cat", "dog"], ["dog"])[1] == ["dog", "dog"]


def test_score_of_a_task_is_the_score_of_its_texts(trained, task):
    scores, targets = trained.score(mixture_or_task_name=task)
    sources, expected_targets = zip(*tiny.pairs(12, seed=1))
    assert targets == list(expected_targets)
    assert scores == pytest.approx(trained.score(sources, expected_targets)[0], abs=1e-4)


def test_eval_writes_the_t5_librarys_files(trained):
    pairs = [("red cat", "red"), ("Łódź\ndog", "Łódź " * 20)]
    ipu_t5.add_task("two", {"validation": pairs})
    predictions = trained.predict([source for source, _ in pairs])
    assert trained.eval("two") == [{"step": 60, "task": "two", "accuracy": 50 * (predictions[0] == "red")}]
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
