"""A hand-written seqio Task means here what it means to seqio: its features, its cache and its Mixture's rates."""

import collections
import functools
import json

import numpy as np
import pytest
import seqio
import tensorflow as tf
from sentencepiece import sentencepiece_model_pb2

import ipu_t5
from ipu_t5 import UserError
from tests import seqio_tasks, tiny

PAIRS = tiny.pairs(4)
INPUTS, TARGETS = map(list, zip(*PAIRS))
STEPS = [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim]
IDS = seqio.Feature(seqio.PassThroughVocabulary(40, eos_id=1))


def source_of(splits=("train", "validation"), **columns):
    return seqio.FunctionDataSource(
        lambda split, shuffle_files, seed=None: tf.data.Dataset.from_tensor_slices(columns), splits
    )


def text_task(inputs, targets, steps=STEPS, texts=INPUTS, name="mine", **options):
    features = {"inputs": inputs, "targets": targets}
    return seqio.Task(name, source_of(inputs=texts, targets=TARGETS), features, steps, **options)


@pytest.fixture
def feature(pieces):
    return functools.partial(seqio.Feature, seqio_tasks.t5_style(pieces))


@pytest.mark.parametrize(
    ("inputs_eos", "targets_eos", "steps"),
    [(False, True, STEPS), pytest.param(True, True, STEPS[:1], marks=pytest.mark.slow)],
)
def test_text_is_scored_and_predicted_with_the_eos_that_the_task_gave_it(
    make_model, feature, inputs_eos, targets_eos, steps
):
    task = text_task(feature(add_eos=inputs_eos), feature(add_eos=targets_eos), steps)
    model = make_model()
    model.train(task, 1)
    loaded = ipu_t5.load(model.export())
    rows = list(task.get_dataset(None, "validation", shuffle=False).as_numpy_iterator())
    _, inputs, targets = loaded.runner.tokenize("the texts", INPUTS, TARGETS)
    assert [ids.tolist() for ids in inputs] == [row["inputs"].tolist() for row in rows]
    assert [ids.tolist() for ids in targets] == [row["targets"].tolist() for row in rows]
    assert loaded.score(INPUTS, TARGETS) == pytest.approx(model.score(mixture_or_task_name=task)[0], abs=1e-4)


def test_a_tasks_own_normalizer_becomes_the_models(make_model, pieces):
    overrides = sentencepiece_model_pb2.NormalizerSpec(remove_extra_whitespaces=False)
    own = seqio.SentencePieceVocabulary(str(pieces), 100, normalizer_spec_overrides=overrides)
    make_model().train(text_task(seqio.Feature(own), seqio.Feature(own)), 1)
    vocabulary = ipu_t5.load(make_model().model_dir).runner.vocabulary
    assert vocabulary.encode("red   cat") == own.encode("red   cat") != own.encode("red cat")


@pytest.mark.parametrize("has_text", [False, True])
def test_ready_made_ids_give_the_metrics_what_seqios_evaluator_does(tmp_path, pieces, has_text):
    seen = []

    def note(targets, predictions):
        seen.append(([list(ids) for ids in targets], [list(ids) for ids in predictions]))
        return {"count": len(predictions)}

    source = source_of(inputs=[[5, 6, 7]], targets=[[8, 9]])
    seqio.TaskRegistry.remove("ids")
    task = seqio.TaskRegistry.add("ids", source, {"inputs": IDS, "targets": IDS}, STEPS[1:], metric_fns=[note])
    model = tiny.model(tmp_path, pieces if has_text else None)
    model.train(task, 1)
    assert list(model.eval(task, max_length=3)) == [{"step": 1, "task": "ids", "count": 1}]
    written = seen[0][1][0]
    evaluator = seqio.Evaluator("ids", seqio.EncDecFeatureConverter(pack=False))
    evaluator.evaluate(compute_metrics=True, predict_fn=lambda rows: [(0, np.array(written))])[0].result()
    assert seen[0] == seen[1] and seen[0][0] == [[8, 9, 1]]

    loaded = ipu_t5.load(tmp_path)
    if not has_text:
        assert loaded.score("5 6 7", "8 9") == pytest.approx(model.score(mixture_or_task_name=task)[0], abs=1e-4)
        assert loaded.predict("5 6 7", max_length=3).split() == [str(index) for index in written if index > 1]
        with pytest.raises(UserError, match="ready-made ids"):
            loaded.predict("red")


def test_padding_and_the_type_of_ids_change_nothing(trained):
    def scores(inputs, targets, dtype):
        ids = seqio.Feature(IDS.vocabulary, add_eos=False, dtype=dtype)
        source = source_of(inputs=tf.constant([inputs], dtype), targets=tf.constant([targets], dtype))
        return trained.score(mixture_or_task_name=seqio.Task("ids", source, {"inputs": ids, "targets": ids}))[0]

    assert scores([5, 6, 1, 0, 0], [8, 1, 0], tf.uint16) == pytest.approx(scores([5, 6, 1], [8, 1], tf.int32))


def test_a_split_without_its_optional_targets_is_predicted(trained, feature, tmp_path):
    features = {"inputs": feature(), "targets": feature(required=False)}
    task = seqio.Task("open", source_of(inputs=INPUTS), features, STEPS, metric_fns=[ipu_t5.metrics.accuracy])
    assert list(trained.eval(task, summary_dir=tmp_path)) == [{"step": 60, "task": "open"}]
    assert (tmp_path / "open_60_outputs").read_text().split("\n") == trained.predict(INPUTS)


def test_what_a_t5_cannot_read_is_refused_before_anything_is_written(make_model, feature, tmp_path):
    def ids_task(inputs, own=IDS):
        return seqio.Task("ids", source_of(inputs=[inputs], targets=[[8]]), {"inputs": own, "targets": IDS})

    required = [STEPS[0], seqio.CacheDatasetPlaceholder(required=True), STEPS[1]]
    plain = text_task(feature(), feature())
    cases = {
        "rank 2": ids_task([[5]], seqio.Feature(IDS.vocabulary, rank=2)),
        "float32": ids_task([0.5], seqio.ContinuousFeature(dtype=tf.float32)),
        "beyond it.*5000": ids_task([5000]),
        "the model's EOS is 1": ids_task([5], seqio.Feature(seqio.PassThroughVocabulary(40, eos_id=2))),
        "one embedding table": text_task(seqio.Feature(seqio.ByteVocabulary()), feature()),
        r"must be \(targets, predictions\)": text_task(feature(), feature(), metric_fns=[lambda labels, guesses: {}]),
        "requires an offline cache.*add_global_cache_dirs": text_task(feature(), feature(), required),
        "size of 'mine'.*num_input_examples": seqio.Mixture("mix", [plain], seqio.mixing_rate_num_examples),
        "size of 'mine'.*offline cache": seqio.Mixture("mix", [plain], seqio.mixing_rate_num_characters),
    }
    for message, task in cases.items():
        with pytest.raises(UserError, match=message):
            make_model().train(task, 1)
    assert not (tmp_path / "run").exists()


def test_a_cached_task_needs_no_source(make_model, feature, tmp_path, monkeypatch):
    folder = tmp_path / "caches" / "cached"
    folder.mkdir(parents=True)
    encode = feature().vocabulary.encode
    with tf.io.TFRecordWriter(str(folder / "train.tfrecord-00000-of-00001")) as writer:
        for row in ({"inputs": encode(text), "targets": encode(target)} for text, target in PAIRS):
            writer.write(seqio.dict_to_tfexample(row).SerializeToString())
    shapes = {name: {"dtype": "int32", "shape": [None]} for name in ("inputs", "targets")}
    (folder / "info.train.json").write_text(
        json.dumps({"features": shapes, "num_shards": 1, "seqio_version": "0.0.20"})
    )
    (folder / "stats.train.json").write_text(json.dumps({"examples": len(PAIRS)}))
    (folder / "COMPLETED").touch()
    monkeypatch.setattr(seqio.utils, "_GLOBAL_CACHE_DIRECTORIES", [str(folder.parent)])
    steps = [seqio_tasks.split_at_tab, STEPS[0], seqio.CacheDatasetPlaceholder(), STEPS[1]]
    source = seqio.TextLineDataSource({"train": str(tmp_path / "gone.tsv")})
    task = seqio.Task("cached", source, {"inputs": feature(), "targets": feature()}, steps)
    (record,) = make_model().train(task, epochs=1)
    assert record["tokens"] == sum(len(encode(text)) + 1 for text in INPUTS + TARGETS)


def test_a_mixture_asks_no_rate_of_a_task_that_is_only_evaluated(open_stream, feature):
    features = {"inputs": feature(), "targets": feature()}
    only = seqio.Task("only", source_of(["validation"], inputs=INPUTS, targets=TARGETS), features, STEPS)
    members = [(text_task(feature(), feature()), 1), (only, seqio.mixing_rate_num_examples)]
    assert [(each.task, each.planned) for each in open_stream(seqio.Mixture("mix", members)).shares()] == [("mine", 1)]


def test_a_subclass_of_mixture_draws_in_its_own_way(open_stream, feature, vocabulary):
    class Curriculum(seqio.Mixture):
        def _get_all_mixing_rates(self, tasks):
            return [1.0, 0.0]

    tasks = [text_task(feature(), feature(), texts=[name] * 4, name=name) for name in ("cat", "dog")]
    batch = next(open_stream(Curriculum("mix", tasks, default_rate=1)))
    assert collections.Counter(vocabulary.decode(example.inputs) for example in batch.examples) == {"cat": 10}


@pytest.mark.slow
def test_span_corruption_of_flan_t5_suggests_prefix_lm(trained, tmp_path, said):
    (tmp_path / "text.txt").write_text(" ".join(tiny.WORDS * 20), encoding="utf-8")
    start = trained.export(tmp_path / "flan-t5-tiny")
    for objective, expected in (("prefix_lm", False), ("span_corruption", True)):
        task = ipu_t5.add_unsupervised_task("text", {"train": tmp_path / "text.txt"}, objective=objective)
        ipu_t5.Model(tmp_path / objective, start, batch_size=2, sequence_length=16).train(task, 1)
        assert ("use the objective 'prefix_lm'" in said()) == expected


@pytest.mark.slow
def test_tensorflow_1_mode_changes_nothing_and_autograph_says_nothing(run_python, pieces, tmp_path):
    program = f"""
import ipu_t5, seqio, tensorflow.compat.v1 as tf1, tensorflow_datasets as tfds
from ipu_t5.compat import t5
from ipu_t5.data.seqio import shuffling, task_reader
from ipu_t5.data.vocabularies import with_shared_tokenizer
from tests import attribute_tasks, seqio_tasks, tiny

shuffling.WINDOW = shuffling.WindowSize(256, 10**9)  # So that TensorFlow's own threads read the later windows.
task_reader.REPLAY_LIMIT = 3
open("text.txt", "w", encoding="utf-8").write(" ".join(tiny.WORDS * 40))

def run(name, totals):
    moods = attribute_tasks.register("moods", {{"calm": 150, "loud": 150}}, shuffle_buffer_size=10)
    ipu_t5.add_unsupervised_task("text", {{"train": "text.txt"}})
    mixture = seqio_tasks.mixture("mix", [("moods", t5.data.rate_num_examples), ("text", 10)])
    found = []
    for task, grouping, calls in [(mixture, False, totals), (moods, True, [1])]:
        model = tiny.model(name + task.name, {str(pieces)!r}, batch_size=160, group_by_attribute=grouping)
        found += [record["loss"] for steps in calls for record in model.train(task, steps)]
    return found, str(model.check(moods)), model.score(mixture_or_task_name=moods, mixture_or_task_split="train")

expected = run("eager", [2])
tf1.disable_v2_behavior()
assert run("graph", [1, 2]) == expected
assert not tf1.executing_eagerly()
own = with_shared_tokenizer(seqio_tasks.t5_style({str(pieces)!r}))
rows = seqio.get_mixture_or_task("moods").replace(output_features={{"targets": seqio.Feature(own)}})
(row,) = tfds.as_numpy(rows.get_dataset(shuffle=False).take(1))
assert own.decode(row["targets"].tolist()) == row["targets_pretokenized"].decode()
"""
    assert "AutoGraph" not in run_python("-c", program).stderr
