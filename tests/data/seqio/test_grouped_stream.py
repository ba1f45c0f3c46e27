"""group_by_attribute."""

import collections
import contextlib
import itertools
import json

import pytest
import seqio
import tensorflow as tf
import torch

import ipu_t5
from ipu_t5.checkpoints.locate import locate_vocabulary
from ipu_t5.checkpoints.weights import read_weights
from ipu_t5.cli import main
from ipu_t5.core.lengths import BatchShape
from ipu_t5.data.seqio import reader
from ipu_t5.data.seqio.grouped_stream import GroupedStream
from ipu_t5.data.seqio.task_set import TaskSet
from tests import attribute_tasks, seqio_tasks
from tests.attribute_tasks import MARKS


@pytest.fixture
def vocabulary(pieces):
    return locate_vocabulary(pieces)


@pytest.fixture
def draw(vocabulary):
    def batches(task, count, grouping=True, pack=False, saved=None, folder=None):
        rows = BatchShape(4, {"inputs": 16, "targets": 16}, pack)
        with contextlib.closing(GroupedStream(TaskSet(task, "train"), vocabulary, rows, 0, grouping)) as stream:
            stream.start(0, saved, folder)
            return list(itertools.islice(stream, count)), folder and json.loads(json.dumps(stream.save(folder)))

    return batches


def contents(batches):
    return [(batch.attribute, [example.inputs.tolist() for example in batch.examples]) for batch in batches]


def test_a_rare_attribute_takes_equal_turns_and_the_source_is_read_once(draw, vocabulary):
    seen = tf.Variable(0)

    @seqio.map_over_dataset
    def count(features):
        with tf.control_dependencies([seen.assign_add(1)]):
            return {**features, "inputs": tf.identity(features["inputs"])}

    task = attribute_tasks.register("uneven", {"loud": 2000, "rare": 2, "calm": 300}, before=[count])
    batches, _ = draw(task, 30, pack=True)
    assert [batch.attribute for batch in batches] == ["calm", "loud", "rare"] * 10
    for attribute, inputs in contents(batches):
        assert len(inputs) > 4 and {vocabulary.decode(tokens).split()[0] for tokens in inputs} == {MARKS[attribute]}
    assert len({tuple(tokens) for _, inputs in contents(batches[2::3]) for tokens in inputs}) == 2
    assert int(seen) == 2302


@pytest.mark.parametrize(("grouping", "expected"), [("proportional", {0: 18, 7: 6}), ({0: 1, 7: 5}, {0: 4, 7: 20})])
def test_turns_follow_sizes_or_weights(draw, grouping, expected):
    batches, _ = draw(attribute_tasks.register("numbered", {0: 270, 7: 90}), 24, grouping)
    assert collections.Counter(batch.attribute for batch in batches) == expected
    assert {batch.attribute for batch in batches[:2]} == {0, 7}


def test_a_mixture_pools_each_attribute_at_its_rates(draw):
    first = attribute_tasks.register("first", {"calm": 70, "loud": 70})
    second = attribute_tasks.register("second", {"loud": 70})
    mixture = seqio_tasks.mixture("both", [(first.name, 1), (second.name, 1)])
    batches, _ = draw(mixture, 20, "proportional")
    assert collections.Counter(batch.attribute for batch in batches) == {"calm": 5, "loud": 15}


def test_noise_is_fresh_each_time_that_a_row_is_repeated(draw):
    task = attribute_tasks.register("noisy", {"rare": 1}, after=[seqio_tasks.mask_some_inputs])
    batches, _ = draw(task, 5)
    assert len({tuple(tokens) for _, inputs in contents(batches) for tokens in inputs}) > 3


def test_an_attribute_may_come_after_tokenizing(draw):
    @seqio.map_over_dataset
    def by_length(features):
        return {**features, "attribute": [tf.size(features["targets"]) > 1]}

    @seqio.map_over_dataset
    def forget(features):
        return {name: features[name] for name in ("inputs", "targets")}

    batches, _ = draw(attribute_tasks.register("late", {"calm": 40}, before=[forget], after=[by_length]), 4)
    assert [{len(e.targets) > 2 for e in batch.examples} for batch in batches] == [{False}, {True}] * 2


def test_a_saved_iterator_resumes_exactly(draw, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "REPLAY_LIMIT", 3)
    task = attribute_tasks.register("long", {0: 300, 7: 90}, after=[seqio_tasks.mask_some_inputs])
    _, saved = draw(task, 5, pack=True, folder=tmp_path)
    assert saved["groups"][0]["position"]["readers"]["long"]["has_iterator"]
    resumed, _ = draw(task, 5, pack=True, saved=saved, folder=tmp_path)
    assert contents(resumed) == contents(draw(task, 10, pack=True)[0][5:])


def test_a_run_reports_attributes_and_resumes_from_the_command_line(make_model, tmp_path, capsys):
    task = attribute_tasks.register("moods", {"calm": 60, "loud": 90}).name
    settings = {"group_by_attribute": {"calm": 1, "loud": 2}, "pack": True}
    history = make_model("whole", **settings).train(task, 6)
    assert [record["attribute"] for record in history] == ["calm", "loud", "loud"] * 2
    calm = sum(record["loss"] for record in history[::3]) / 2
    assert f"'calm' {calm:.4f}" in capsys.readouterr().err

    make_model("parts", **settings).train(task, 2)
    assert main(["train", "--model_dir", str(tmp_path / "parts"), "--steps", "6"]) == 0
    whole, parts = (read_weights(tmp_path / name / "model.ckpt-6")[1] for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)


def test_an_ipu_plan_trains_on_the_same_groups(make_model):
    task = attribute_tasks.register("moods", {"calm": 60, "loud": 90}).name
    settings = {"group_by_attribute": True, "optimizer": "sgd", "dropout_rate": 0.0}
    estimator = ipu_t5.IPUEstimator(ipu_t5.IPUConfig(device_iterations=2), target="rehearsal")
    found, expected = make_model("ipu", estimator=estimator, **settings), make_model("cpu", **settings)
    for ours, theirs in zip(found.train(task, 4), expected.train(task, 4)):
        assert (ours["attribute"], ours["loss"]) == (theirs["attribute"], pytest.approx(theirs["loss"], rel=1e-4))


@pytest.mark.parametrize(
    ("grouping", "message"),
    [
        ({"calm": 1, "lodu": 1}, r"'lodu'.*\['calm', 'loud'\].*Did you mean 'loud'"),
        ({"calm": 1}, r"no weight for \['loud'\]"),
        ({"calm": 0, "loud": 0}, "Every weight"),
        ({"calm": -1}, "at least 0"),
        ("yes", "must be True, False"),
    ],
)
def test_bad_turns_are_refused_before_anything_is_written(make_model, tmp_path, grouping, message):
    task = attribute_tasks.register("moods", {"calm": 2, "loud": 2}).name
    with pytest.raises(ipu_t5.UserError, match=message):
        make_model(group_by_attribute=grouping).train(task, 1)
    assert not (tmp_path / "run").exists()


def test_a_task_without_attributes_is_refused(make_model, task, tmp_path):
    with pytest.raises(ipu_t5.UserError, match=r"needs a feature named 'attribute'.*'words'"):
        make_model(group_by_attribute=True).train(task, 1)
    assert not (tmp_path / "run").exists()
