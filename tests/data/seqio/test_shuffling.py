"""Rows that are sorted by label are shuffled, whatever the source, and by the seed alone."""

import collections
import contextlib
import functools
import itertools
import json
import random

import numpy as np
import pytest
import seqio
import tensorflow as tf

from ipu_t5.core.seeds import derive_seed
from ipu_t5.data.seqio import shuffling, task_reader
from ipu_t5.data.seqio.shuffling import WindowShuffle, WindowSize
from ipu_t5.tokenizers.vocabulary import ByteVocabulary
from tests import seqio_tasks

# A buffer of 5 stands to these rows as seqio's 1,000 does to 60,000.
PAIRS = [(str(number), "abc"[number // 100]) for number in range(300)]
BUFFER = 5
MORE_PAIRS = [(str(number), "abc"[number // 400]) for number in range(1200)]  # Several blocks of a window.
MORE_LINES = ["\t".join(pair) for pair in MORE_PAIRS]
LINES = ["\t".join(pair) for pair in PAIRS]
LENGTHS = {"inputs": 8, "targets": 8}
VOCABULARY = ByteVocabulary()


def register(source, name="sorted", **options):
    return seqio_tasks.register(name, source, seqio.ByteVocabulary(), **{"shuffle_buffer_size": BUFFER, **options})


def slices(pairs=PAIRS):
    return tf.data.Dataset.from_tensor_slices(dict(zip(("inputs", "targets"), map(list, zip(*pairs)))))


def generated(rows):
    signature = dict.fromkeys(("inputs", "targets"), tf.TensorSpec((), tf.string))
    return tf.data.Dataset.from_generator(
        lambda: ({"inputs": x, "targets": y} for x, y in rows()), output_signature=signature
    )


def function_task(dataset_fn, **options):
    return register(seqio.FunctionDataSource(dataset_fn, ["train"]), **options)


def lines_task(folder, lines=LINES, before=(), **options):
    (folder / "rows.tsv").write_text("\n".join(lines))
    return register(seqio_tasks.from_file(folder / "rows.tsv"), before=[*before, seqio_tasks.split_at_tab], **options)


def write_records(path, rows):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in rows:
            writer.write(seqio.dict_to_tfexample(row).SerializeToString())


def records_for_each_label(folder):
    for label, pairs in itertools.groupby(PAIRS, lambda pair: pair[1]):
        write_records(folder / f"{label}.tfrecord", ({"inputs": x, "targets": y} for x, y in pairs))
    features = dict.fromkeys(("inputs", "targets"), tf.io.FixedLenFeature((), tf.string))
    # One file at a time, as happens when there are more labels than the 16 files that seqio reads at once.
    return register(seqio.TFExampleDataSource({"train": str(folder / "*.tfrecord")}, features, cycle_length=1))


def cached(folder):
    task = function_task(
        lambda split, shuffle_files: slices([("not", "cached")]), after=[seqio.CacheDatasetPlaceholder()]
    )
    encode = seqio.ByteVocabulary().encode
    write_records(
        folder / "train.tfrecord-00000-of-00001", ({"inputs": encode(x), "targets": encode(y)} for x, y in PAIRS)
    )
    features = {name: {"shape": [None], "dtype": "int32"} for name in ("inputs", "targets")}
    (folder / "info.train.json").write_text(
        json.dumps({"features": features, "num_shards": 1, "seqio_version": "0.0.1"})
    )
    (folder / "stats.train.json").write_text(json.dumps({"examples": len(PAIRS)}))
    task._cache_dir = str(folder)
    return task


def read_by_a_preprocessor(folder):
    for label in "abc":
        (folder / label).write_text("\n".join(line for line in LINES if line.endswith(label)))
    files = [str(folder / label) for label in "abc"]
    return function_task(
        lambda split, shuffle_files, seed=None: tf.data.Dataset.from_tensor_slices(files).shuffle(3, seed),
        before=[lambda dataset: dataset.flat_map(tf.data.TextLineDataset), seqio_tasks.split_at_tab],
    )


def subclass(folder):
    class Filtered(seqio.Task):
        def get_dataset(self, *arguments, **options):
            return super().get_dataset(*arguments, **options).filter(lambda row: row["inputs_pretokenized"] != "x")

    task = function_task(lambda split, shuffle_files: slices([("x", "x"), *PAIRS]))
    return Filtered(task.name, task.source, task.output_features, task.preprocessors, shuffle_buffer_size=BUFFER)


SORTED = {
    "no seed": lambda _: function_task(lambda split, shuffle_files: slices()),
    "always shuffles, with no seed": lambda _: function_task(lambda split, shuffle_files: slices().shuffle(300)),
    "ignores shuffle_files": lambda _: function_task(lambda split, shuffle_files, seed=None: slices()),
    "ignores its seed": lambda _: function_task(lambda split, shuffle_files, seed=None: slices().shuffle(300)),
    "small shuffle": lambda _: function_task(lambda split, shuffle_files, seed=None: slices().shuffle(25, seed)),
    "generator": lambda _: function_task(lambda split, shuffle_files: generated(lambda: PAIRS)),
    "header skipped by a preprocessor": lambda folder: lines_task(
        folder, ["x\ty", *LINES], [lambda rows: rows.skip(1)]
    ),
    "records for each label": records_for_each_label,
    "cached": cached,
    "read by a preprocessor": read_by_a_preprocessor,
    "subclass": subclass,
}


@pytest.fixture
def vocabulary():
    return VOCABULARY


@pytest.fixture
def open_stream(open_stream):
    """An epoch of PAIRS is 12 steps."""
    return functools.partial(open_stream, size=25, length=8)


def take(stream, steps):
    examples = (example for batch in itertools.islice(stream, steps) for example in batch.examples)
    return [(VOCABULARY.decode(example.inputs), VOCABULARY.decode(example.targets)) for example in examples]


def assert_mixed(pairs, span=75, slack=13):
    for start in range(0, len(pairs), span):
        counts = collections.Counter(label for _, label in pairs[start : start + span])
        assert all(abs(counts[label] - span / 3) < slack for label in "abc"), counts


@pytest.fixture
def small_windows(monkeypatch):
    for name in ("WINDOW", "PYTHON_WINDOW"):
        monkeypatch.setattr(shuffling, name, WindowSize(512, 10**9))
    monkeypatch.setattr(task_reader, "REPLAY_LIMIT", 50)


@pytest.mark.parametrize("kind", SORTED)
def test_sorted_rows_are_shuffled_by_the_seed_alone(open_stream, tmp_path, kind):
    task = SORTED[kind](tmp_path)
    stream = open_stream(task)
    saved = stream.save(tmp_path)
    first = take(stream, 3)
    assert_mixed(first)
    assert len(set(first) & set(PAIRS)) == 75
    assert take(open_stream(task, saved), 1) == first[:25]


@pytest.mark.slow
@pytest.mark.host
def test_each_seed_and_each_epoch_has_its_own_order(open_stream, tmp_path):
    task = lines_task(tmp_path)
    two_epochs = take(open_stream(task), 15)
    assert_mixed(two_epochs)
    assert sorted(two_epochs[:300]) == sorted(PAIRS)
    assert two_epochs[:25] != two_epochs[300:325]
    assert two_epochs[:25] != take(open_stream(task, seed=1), 1)


@pytest.mark.slow
@pytest.mark.parametrize("own_sample_fn", [False, True])
def test_a_mixtures_tasks_are_shuffled(open_stream, tmp_path, monkeypatch, own_sample_fn):
    def in_turn(datasets, rates, seed):
        return tf.data.Dataset.choose_from_datasets(datasets, tf.data.Dataset.range(2).repeat())

    monkeypatch.setattr(task_reader, "REPLAY_LIMIT", 50)
    monkeypatch.setattr(shuffling, "REPLAY_LIMIT", 50)
    other = function_task(lambda split, shuffle_files: slices(MORE_PAIRS), name="other")
    members = [lines_task(tmp_path, MORE_LINES).name, other.name]
    mixture = seqio_tasks.mixture("both", members, default_rate=1, **({"sample_fn": in_turn} if own_sample_fn else {}))
    stream = open_stream(mixture, size=100)
    steps = 27 if own_sample_fn else 3  # Into a second epoch, and so a second window.
    assert_mixed(take(stream, steps), span=300, slack=35)
    assert take(open_stream(mixture, stream.save(tmp_path), size=100), 3) == take(stream, 3)


def test_a_grouped_stream_depends_on_the_seed_alone(open_stream):
    def dataset_fn(split, shuffle_files):
        rows = generated(lambda: random.sample(PAIRS, len(PAIRS)))
        return rows.map(lambda row: {**row, "attribute": tf.strings.to_number(row["inputs"], tf.int32) % 2})

    task = function_task(dataset_fn)
    first, second = (take(open_stream(task, grouping=True), 3) for _ in range(2))
    assert first == second
    assert_mixed(first)


@pytest.mark.parametrize("kind", ["shuffles all", "fits its buffer", "no buffer"])
def test_a_task_that_needs_no_help_keeps_seqios_order(open_stream, kind):
    def dataset_fn(split, shuffle_files, seed=None):
        return slices().shuffle(300, seed) if shuffle_files and kind == "shuffles all" else slices()

    buffer = {"shuffles all": BUFFER, "fits its buffer": 300, "no buffer": None}[kind]
    task = function_task(dataset_fn, shuffle_buffer_size=buffer)
    seed = derive_seed(derive_seed(0, "data", 0), task.name, 0)
    in_seqio = task.get_dataset(LENGTHS, "train", shuffle=buffer is not None, seed=seed).take(50).as_numpy_iterator()
    assert [x for x, _ in take(open_stream(task), 2)] == [row["inputs_pretokenized"].decode() for row in in_seqio]


@pytest.mark.slow
@pytest.mark.host
@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("kind", ["file", "generator", "damaged"])
def test_a_long_source_resumes_in_a_later_window(open_stream, tmp_path, monkeypatch, kind):
    if kind == "generator":
        task = function_task(lambda split, shuffle_files: generated(lambda: MORE_PAIRS))
    else:
        task = lines_task(tmp_path, MORE_LINES)
    stream = open_stream(task, size=100)
    first = take(stream, 6)
    saved = stream.save(tmp_path)
    rest = take(stream, 8)
    assert sorted(first[:512]) == sorted(MORE_PAIRS[:512]) and sorted(first + rest[:600]) == sorted(MORE_PAIRS)
    assert bool(list(tmp_path.glob("source_*"))) == (kind != "generator")
    if kind == "damaged":
        next(tmp_path.glob("source_*.data*")).write_bytes(b"")
    loaded, load = [], WindowShuffle._load
    monkeypatch.setattr(WindowShuffle, "_load", lambda self: loaded.append(self._stop) or load(self))
    assert take(open_stream(task, saved, size=100), 8) == rest
    assert loaded[0] == 2  # Blocks of 256 rows: the first window wasn't shuffled again.


@pytest.mark.usefixtures("small_windows")
def test_an_endless_source_is_read_a_window_at_a_time(open_stream):
    numbers = []

    def endless():
        for number in itertools.count():
            numbers.append(number)
            yield str(number), "a"

    rows = take(open_stream(function_task(lambda split, shuffle_files: generated(endless)), size=100), 1)
    assert 400 < max(int(x) for x, _ in rows) < 512 and max(numbers) < 1600


def test_a_checkpoint_does_not_hold_the_window(open_stream, tmp_path, monkeypatch):
    monkeypatch.setattr(task_reader, "REPLAY_LIMIT", 50)
    lines = [f"{number:0100}\ta" for number in range(6000)]
    stream = open_stream(lines_task(tmp_path, lines, shuffle_buffer_size=1000), size=100)
    take(stream, 1)
    stream.save(tmp_path)
    # Less than seqio's own buffer would take.
    assert 0 < sum(file.stat().st_size for file in tmp_path.glob("*data_iterator*")) < 1000 * 100


def test_a_position_counted_in_seqios_order_begins_a_shuffled_epoch(open_stream, tmp_path):
    stream = open_stream(lines_task(tmp_path, shuffle_buffer_size=None))
    take(stream, 2)
    saved = stream.save(tmp_path)
    (reader,) = saved["readers"].values()
    del reader["orders"]  # As the first release wrote it.
    epoch = take(open_stream(lines_task(tmp_path), saved), 12)
    assert sorted(epoch) == sorted(PAIRS)
    assert_mixed(epoch)


def test_rows_of_any_structure_come_back_whole():
    ragged = tf.ragged.constant([[[1, 2], [3]], [[4]], []])
    rows = tf.data.Dataset.from_tensor_slices(([b"a\0", b"", b"\xff"], {"ragged": ragged, "real": [0.5, 1.5, 2.5]}))

    def listed(dataset):
        return sorted((text.numpy(), x["ragged"].to_list(), np.float32(x["real"])) for text, x in dataset)

    with contextlib.closing(WindowShuffle(rows, shuffling.WINDOW, 0)) as shuffle:
        assert listed(shuffle.dataset()) == listed(rows)
