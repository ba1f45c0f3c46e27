"""The order and mixing of training examples, and returning to a position."""

import collections
import itertools
import shutil

import pytest
import seqio
import tensorflow as tf

import ipu_t5
from ipu_t5.data.seqio import shuffling, task_reader
from tests import seqio_tasks, tiny


def take(stream, steps):
    batches = itertools.islice(stream, steps)
    return [(tuple(e.inputs), tuple(e.targets)) for batch in batches for e in batch.examples]


@pytest.fixture
def task():
    """A Task that a user has derived from `add_task`'s, which is therefore read through seqio."""
    return seqio_tasks.derived(ipu_t5.add_task("words", {"train": tiny.pairs(200)}))


@pytest.fixture
def noised_file(pieces, tmp_path):
    path = tmp_path / "pairs.tsv"
    path.write_text("".join(f"{source}\t{target}\n" for source, target in tiny.pairs(300)), encoding="utf-8")
    steps = {"before": [seqio_tasks.split_at_tab], "after": [seqio_tasks.mask_some_inputs]}
    return seqio_tasks.register("noised", seqio_tasks.from_file(path), seqio_tasks.t5_style(pieces), **steps).name


@pytest.fixture
def generated(pieces):
    source = seqio_tasks.from_generator(tiny.pairs(1500))  # Too long to sit whole in the buffers.
    return seqio_tasks.register("generated", source, seqio_tasks.t5_style(pieces), shuffle_buffer_size=None).name


def test_the_first_epoch_has_every_example_once_in_an_order_set_by_the_seed(open_stream, task, vocabulary):
    epoch = take(open_stream(task), 20)
    assert sorted(tuple(map(vocabulary.decode, pair)) for pair in epoch) == sorted(tiny.pairs(200))
    assert epoch == take(open_stream(task, size=50), 4) != take(open_stream(task, seed=1), 20)


@pytest.mark.parametrize("steps", [3, 20, 47])
@pytest.mark.parametrize("kind", ["task", "noised_file", "generated"])
@pytest.mark.slow
@pytest.mark.host
def test_a_saved_position_continues_exactly(open_stream, tmp_path, request, monkeypatch, capsys, kind, steps):
    monkeypatch.setattr(task_reader, "REPLAY_LIMIT", 50)
    name = request.getfixturevalue(kind)
    stream = open_stream(name)
    take(stream, steps)
    saved = stream.save(tmp_path)
    assert take(open_stream(name, saved), 35) == take(stream, 35)
    # Only a generator has to be read again from the start of its pass.
    replayed = "Replaying" in capsys.readouterr().err
    assert replayed == (kind == "generated" and steps > 3)
    assert bool(list(tmp_path.glob("data_iterator*"))) == (kind != "generated" and steps > 3)


@pytest.mark.parametrize("has_buffers", [True, False])
def test_a_packed_run_keeps_its_rows_beside_its_checkpoints(
    make_model, noised_file, monkeypatch, tmp_path, has_buffers
):
    monkeypatch.setattr(task_reader, "REPLAY_LIMIT", 5)
    settings = {"pack": True, "keep_checkpoint_max": 1, "save_checkpoints_steps": 1}
    expected = make_model("whole", **settings).train(noised_file, 5)
    foreign = tmp_path / "run" / "data_buffers" / "1" / "notes.txt"
    foreign.parent.mkdir(parents=True)
    foreign.write_text("mine")
    make_model(**settings).train(noised_file, 3)
    foreign.unlink()  # It is all that is left there.
    foreign.parent.rmdir()
    assert not list((tmp_path / "run" / "model.ckpt-3").glob("*data*"))
    assert [folder.name for folder in (tmp_path / "run" / "data_buffers").iterdir()] == ["3"]
    if not has_buffers:
        shutil.rmtree(tmp_path / "run" / "data_buffers")
    assert [step["loss"] for step in make_model().train(noised_file, 5)] == [step["loss"] for step in expected[3:]]


@pytest.mark.host
def test_setting_tensorflows_seed_in_the_middle_changes_nothing(open_stream, noised_file):
    expected = take(open_stream(noised_file), 2)
    stream = open_stream(noised_file)
    first = take(stream, 1)
    tf.random.set_seed(7)
    try:
        assert first + take(stream, 1) == expected == take(open_stream(noised_file), 2)
    finally:
        tf.random.set_seed(None)


def test_a_rollback_returns_to_the_last_commit_across_passes(open_stream, task, tmp_path):
    stream = open_stream(task, pack=True)
    take(stream, 2)
    stream.commit()
    expected = take(stream, 12)
    stream.rollback()
    assert len(expected) > 200 and take(open_stream(task, stream.save(tmp_path), pack=True), 12) == expected


def test_resuming_late_reads_no_more_than_one_pass_again(open_stream, pieces, tmp_path, monkeypatch):
    monkeypatch.setattr(task_reader, "REPLAY_LIMIT", 10)
    reads = []

    def counted(dataset):
        def count(features):
            with tf.control_dependencies([tf.py_function(lambda: reads.append(1) or 0, [], tf.int32)]):
                return {name: tf.identity(value) for name, value in features.items()}

        return dataset.map(count)

    source = seqio_tasks.from_generator(tiny.pairs(40))
    seqio_tasks.register("counted", source, seqio_tasks.t5_style(pieces), before=[counted])
    stream = open_stream("counted")
    take(stream, 25)
    saved = stream.save(tmp_path)
    reads.clear()
    take(open_stream("counted", saved), 1)
    assert len(reads) == 40


@pytest.mark.host
def test_a_damaged_iterator_file_falls_back_to_replaying(open_stream, task, tmp_path, monkeypatch):
    monkeypatch.setattr(task_reader, "REPLAY_LIMIT", 50)
    stream = open_stream(task)
    take(stream, 9)
    saved = stream.save(tmp_path)
    next(tmp_path.glob("data_iterator*.data*")).write_bytes(b"")
    assert take(open_stream(task, saved), 5) == take(stream, 5)


def test_resuming_on_changed_data_reads_none_of_the_old(open_stream, vocabulary, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(task_reader, "REPLAY_LIMIT", 50)
    seqio_tasks.derived(ipu_t5.add_task("edited", {"train": [("red", "red")] * 400}))
    stream = open_stream("edited", pack=True)
    take(stream, 1)
    saved = stream.save(tmp_path)
    seqio_tasks.derived(ipu_t5.add_task("edited", {"train": [("cat", "cat")] * 400}))
    assert {vocabulary.decode(inputs) for inputs, _ in take(open_stream("edited", saved), 3)} == {"cat"}
    assert "The data of 'edited' has changed" in capsys.readouterr().err


def test_resuming_with_shorter_lengths_cuts_what_was_left_over(open_stream, task, tmp_path):
    stream = open_stream(task, pack=True)
    take(stream, 1)
    shorter = take(open_stream(task, stream.save(tmp_path), pack=True, length=2), 2)
    assert {len(inputs) for inputs, _ in shorter} == {2}


def test_nested_mixtures_are_drawn_at_their_rates(open_stream, vocabulary):
    for word in ("red", "green", "blue", "cat"):
        ipu_t5.add_task(word, {"train": [(word, word)] * 50})
    seqio_tasks.mixture("inner", [("red", 3), ("green", 1), ("cat", 0)])
    seqio_tasks.mixture("outer", [("inner", 4), ("blue", 1)])
    ipu_t5.add_task("blue", {"train": [("dog", "dog")]})  # Replaced after the Mixture was made.
    counts = collections.Counter(vocabulary.decode(inputs) for inputs, _ in take(open_stream("outer"), 200))
    assert {word: n / 2000 for word, n in counts.items()} == pytest.approx(
        {"red": 0.6, "green": 0.2, "dog": 0.2}, abs=0.03
    )


def test_a_mixtures_own_sample_fn_is_used(open_stream, vocabulary, tmp_path):
    def in_turn(datasets, rates, seed):
        return tf.data.Dataset.choose_from_datasets(datasets, tf.data.Dataset.range(2).repeat())

    for word in ("blue", "red"):
        ipu_t5.add_task(word, {"train": [(word, word)] * 50})
    seqio_tasks.mixture("turns", ["blue", "red"], default_rate=1, sample_fn=in_turn)
    stream = open_stream("turns", size=3)
    examples = take(stream, 1) + take(open_stream("turns", stream.save(tmp_path), size=3), 1)
    assert [vocabulary.decode(inputs) for inputs, _ in examples] == ["blue", "red"] * 3


def test_a_task_without_inputs_trains(make_model):
    def dataset_fn(split, shuffle_files, seed=None):
        return tf.data.Dataset.from_tensor_slices({"targets": [[5, 6, 0, 1]] * 8})

    features = {"targets": seqio.Feature(seqio.PassThroughVocabulary(100, eos_id=1))}
    language_model = seqio.Task("targets_only", seqio.FunctionDataSource(dataset_fn, ["train"]), features)
    (record,) = make_model(vocabulary=None).train(language_model, 1)
    assert record["tokens"] == 4 * 5


@pytest.mark.host
def test_closing_a_half_read_stream_stops_its_python_generator(open_stream, pieces, monkeypatch):
    monkeypatch.setattr(shuffling, "PYTHON_WINDOW", shuffling.PYTHON_WINDOW._replace(rows=500))
    events = []

    def dataset_fn(split, shuffle_files):
        def endless():
            events.append("started")
            try:
                yield from itertools.repeat({"inputs": "red", "targets": "cat"})
            finally:
                events.append("stopped")

        return tf.data.Dataset.from_generator(
            endless, {"inputs": tf.string, "targets": tf.string}, {"inputs": (), "targets": ()}
        )

    source = seqio.FunctionDataSource(dataset_fn, ["train"])
    stream = open_stream(seqio_tasks.register("endless", source, seqio_tasks.t5_style(pieces), shuffle_buffer_size=2))
    take(stream, 1)
    assert events[-1] == "started"
    stream.close()
    assert events[-1] == "stopped"
