"""`group_by_attribute`: batches of one attribute each, which take turns."""

import collections
import functools
import itertools
import re

import pytest
import seqio
import tensorflow as tf
import torch

import ipu_t5
from ipu_t5.checkpoints.weights import read_weights
from ipu_t5.cli import main
from ipu_t5.data.seqio import attribute_rows, shuffling, task_reader
from tests import attribute_tasks, seqio_tasks
from tests.attribute_tasks import MARKS


@pytest.fixture
def open_stream(open_stream):
    return functools.partial(open_stream, size=4, grouping=True)


def take(stream, steps):
    return list(itertools.islice(stream, steps))


def contents(batches):
    return [(batch.attribute, [example.inputs.tolist() for example in batch.examples]) for batch in batches]


def test_a_rare_attribute_takes_equal_turns_and_the_source_is_read_once(open_stream, vocabulary):
    seen = tf.Variable(0)

    @seqio.map_over_dataset
    def count(features):
        with tf.control_dependencies([seen.assign_add(1)]):
            return {**features, "inputs": tf.identity(features["inputs"])}

    task = attribute_tasks.register("uneven", {"loud": 300, "rare": 2, "calm": 40}, before=[count])
    batches = take(open_stream(task, pack=True), 9)
    assert [batch.attribute for batch in batches] == ["calm", "loud", "rare"] * 3
    for attribute, inputs in contents(batches):
        assert len(inputs) > 4 and {vocabulary.decode(tokens).split()[0] for tokens in inputs} == {MARKS[attribute]}
    assert len({tuple(tokens) for _, inputs in contents(batches[2::3]) for tokens in inputs}) == 2
    assert int(seen) == 342


@pytest.mark.parametrize(("grouping", "expected"), [("proportional", {0: 18, 7: 6}), ({0: 1, 7: 5}, {0: 4, 7: 20})])
def test_turns_follow_sizes_or_weights(open_stream, grouping, expected):
    task = attribute_tasks.register("numbered", {0: 90, 7: 30})
    batches = take(open_stream(task, size=1, grouping=grouping), 24)
    assert collections.Counter(batch.attribute for batch in batches) == expected
    assert {batch.attribute for batch in batches[:2]} == {0, 7}


def test_a_mixture_pools_each_attribute_at_its_rates(open_stream):
    first = attribute_tasks.register("first", {"calm": 70, "loud": 70})
    second = attribute_tasks.register("second", {"loud": 70})
    mixture = seqio_tasks.mixture("both", [(first.name, 1), (second.name, 1)])
    batches = take(open_stream(mixture, size=1, grouping="proportional"), 20)
    assert collections.Counter(batch.attribute for batch in batches) == {"calm": 5, "loud": 15}


def test_a_grouped_mixture_shows_its_tasks_and_what_became_of_their_rates(make_model, said):
    sizes = {"big": ("calm", 99), "small": ("loud", 1)}
    rows = {name: [("red", "cat", attribute)] * size for name, (attribute, size) in sizes.items()}
    members = [ipu_t5.add_task(name, {"train": own}, inputs=0, targets=1, attribute=2) for name, own in rows.items()]
    mixture = ipu_t5.add_mixture("uneven", members)
    make_model("kept", group_by_attribute="proportional").train(mixture, 1)
    assert "Mixing big 99.0%, small 1.0%." in said() and "changes the Mixture's rates" not in said()
    make_model("equal", group_by_attribute=True).train(mixture, 2)
    assert "Mixing big 50.0%, small 50.0%." in said() and "Mixing attribute 'calm' 50.0%" in said()
    assert "rates: big from 99.0% to 50.0%, small from 1.0% to 50.0%. group_by_attribute='proportional'" in said()
    assert re.search(r"small +50.0% +50.0% +4.00", said())


def test_a_mixtures_own_way_to_draw_is_not_replaced(open_stream):
    task = attribute_tasks.register("moods", {"calm": 2, "loud": 2})
    with pytest.raises(ipu_t5.UserError, match="sample_fn"):
        open_stream(seqio.Mixture("own", [task], 1, sample_fn=lambda datasets, rates, seed: datasets[0]))


@pytest.mark.slow
def test_a_task_without_end_is_grouped_as_it_streams(open_stream, vocabulary, monkeypatch, tmp_path):
    monkeypatch.setattr(attribute_rows, "ENDLESS_ROWS", 256)
    monkeypatch.setattr(shuffling, "PYTHON_WINDOW", shuffling.WindowSize(256, 10**6))
    task = attribute_tasks.register("endless", {"calm": 30, "loud": 3}, before=[lambda rows: rows.repeat()])
    stream = open_stream(task)
    batches = take(stream, 4)
    assert [batch.attribute for batch in batches] == ["calm", "loud"] * 2
    for attribute, inputs in contents(batches):
        assert {vocabulary.decode(tokens).split()[0] for tokens in inputs} == {MARKS[attribute]}
    assert contents(take(open_stream(task, stream.save(tmp_path)), 2)) == contents(take(stream, 2))

    late = attribute_tasks.register("late", {"calm": 300, "loud": 3}, before=[lambda rows: rows.repeat()])
    with pytest.raises(ipu_t5.UserError, match=r"(?s)first 256 rows lack.*loud"):
        take(open_stream(late), 100)


def test_noise_is_fresh_each_time_that_a_row_is_repeated(open_stream):
    task = attribute_tasks.register("noisy", {"rare": 1}, after=[seqio_tasks.mask_some_inputs])
    batches = take(open_stream(task), 5)
    assert len({tuple(tokens) for _, inputs in contents(batches) for tokens in inputs}) > 3


def test_an_attribute_may_come_after_tokenizing(open_stream):
    @seqio.map_over_dataset
    def by_length(features):
        return {**features, "attribute": [tf.size(features["targets"]) > 1]}

    @seqio.map_over_dataset
    def forget(features):
        return {name: features[name] for name in ("inputs", "targets")}

    task = attribute_tasks.register("late", {"calm": 40}, before=[forget], after=[by_length])
    batches = take(open_stream(task), 4)
    assert [{len(e.targets) > 2 for e in batch.examples} for batch in batches] == [{False}, {True}] * 2


def test_a_saved_iterator_resumes_exactly(open_stream, tmp_path, monkeypatch):
    monkeypatch.setattr(task_reader, "REPLAY_LIMIT", 3)
    task = attribute_tasks.register("long", {0: 300, 7: 90}, after=[seqio_tasks.mask_some_inputs])
    stream = open_stream(task, pack=True)
    take(stream, 5)
    saved = stream.save(tmp_path)
    assert saved["groups"][0]["position"]["readers"]["long"]["has_iterator"]
    assert contents(take(open_stream(task, saved, pack=True), 5)) == contents(take(stream, 5))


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


def test_a_task_without_attributes_is_refused(make_model, task, pieces, tmp_path):
    with pytest.raises(ipu_t5.UserError, match=r"needs an attribute for each row.*'words'"):
        make_model(group_by_attribute=True).train(task, 1)
    plain = seqio_tasks.register("plain", seqio_tasks.from_generator([("red", "cat")]), seqio_tasks.t5_style(pieces))
    with pytest.raises(ipu_t5.UserError, match=r"needs a feature named 'attribute'.*'plain'"):
        make_model(group_by_attribute=True).train(plain, 1)
    assert not (tmp_path / "run").exists()
