"""Tasks over a file, whose rows are kept in memory or indexed on disk."""

import collections
import itertools

import numpy as np
import pytest

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.seqio import task_reader
from ipu_t5.data.seqio.task_set import TaskSet, read_task
from ipu_t5.data.tables import row_cache
from ipu_t5.tokenizers.vocabulary import ByteVocabulary

COUNT = 4000
SORTED = [(f"é{number}", "no" if number < COUNT / 2 else "yes") for number in range(COUNT)]


@pytest.fixture
def file(save):
    return save("sorted.csv", "A title\ntext,label\n" + "".join(f"{text},{label}\n" for text, label in SORTED))


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(row_cache, "MEMORY_LIMIT", 1000)


@pytest.fixture(params=["in memory", "on disk"])
def either_store(request):
    if request.param == "on disk":
        request.getfixturevalue("small_memory")


def source_of(file, **options):
    return ipu_t5.add_task("file", {"train": file}, inputs="text", targets="label", **options).source


def read(source, **options):
    (batch,) = source.get_dataset("train", **options).batch(COUNT + 1).as_numpy_iterator()
    return [(inputs.decode(), targets.decode()) for inputs, targets in zip(batch["inputs"], batch["targets"])]


@pytest.mark.usefixtures("either_store")
def test_a_sorted_file_is_shuffled_globally(file):
    source = source_of(file)
    assert read(source, shuffle=False) == SORTED
    order = read(source, seed=1)
    assert sorted(order) == sorted(SORTED) and order == read(source, seed=1) != read(source, seed=2)
    assert 70 < collections.Counter(label for _, label in order[:200])["yes"] < 130
    shards = [read(source, seed=index, shard_info=seqio.ShardInfo(index, 3)) for index in range(3)]
    assert sorted(itertools.chain(*shards)) == sorted(SORTED)


@pytest.mark.usefixtures("either_store")
def test_a_validation_split_is_held_out_by_seed(file):
    source = source_of(file, validation_size=0.1)
    kept, held = list(source.pairs("train")), list(source.pairs("validation"))
    assert len(held) == 400 and sorted(kept + held) == sorted(SORTED)
    assert 160 < sum(label == "yes" for _, label in held) < 240
    assert held == list(source_of(file, validation_size=400).pairs("validation"))
    assert held != list(source_of(file, validation_size=400, seed=1).pairs("validation"))
    with pytest.raises(UserError, match="leaves none"):
        source_of(file, validation_size=COUNT).check()


def test_a_small_file_writes_nothing(file, cache):
    source_of(file).check()
    assert not cache.exists()


@pytest.mark.usefixtures("small_memory")
def test_an_index_is_made_once_and_follows_its_file(file, cache, capsys):
    def said_while_reading(count):
        assert source_of(file).num_input_examples("train") == count
        return capsys.readouterr().err

    assert "Indexing" in said_while_reading(COUNT)
    again = said_while_reading(COUNT)
    assert "Indexing" not in again and "the header is at line 2" in again
    file.write_bytes(file.read_bytes() + b"one,more\n")
    assert "Indexing" in said_while_reading(COUNT + 1)
    (index,) = cache.glob("*/*.sqlite")
    index.write_bytes(index.read_bytes()[:20000])
    assert "Indexing" in said_while_reading(COUNT + 1)
    index.unlink()
    file.write_bytes(file.read_bytes() + b"broken\n")
    with pytest.raises(UserError, match=f"line {COUNT + 4}"):
        source_of(file).check()
    assert [path for path in cache.glob("*/*") if path.suffix != ".lock"] == []


@pytest.mark.usefixtures("small_memory")
def test_a_cache_that_cannot_be_written(file, cache):
    cache.write_text("a file")
    with pytest.raises(UserError, match="Set IPU_T5_CACHE_DIR"):
        source_of(file).check()


@pytest.mark.usefixtures("small_memory")
def test_resuming_deep_in_a_streamed_file_replays_nothing(file, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(task_reader, "REPLAY_LIMIT", 100)

    def new_reader():
        source_of(file)
        (task,) = TaskSet("file", "train").tasks(ByteVocabulary())
        task._shuffle_buffer_size = 20
        lengths = {"inputs": 9, "targets": 9}
        return task_reader.TaskReader(
            "file", "train", lambda seed, epochs: read_task(task, "train", lengths, seed=seed, num_epochs=epochs), 0
        )

    first, second = new_reader(), new_reader()
    collections.deque(itertools.islice(first, 150), maxlen=0)
    second.restore(first.save(tmp_path / "place"), tmp_path / "place")
    # Past the block and the buffer that were saved.
    assert all(np.array_equal(a.inputs, b.inputs) for a, b in itertools.islice(zip(first, second), 600))
    first.close()
    second.close()
    assert "Replaying" not in capsys.readouterr().err


def test_arguments_register_the_same_task_again(file, monkeypatch):
    monkeypatch.chdir(file.parent)
    source = source_of("sort*.csv", validation_size=5, seed=3, header="2")
    monkeypatch.chdir("/")
    assert ipu_t5.add_task("again", **source.arguments()).source.pairs("validation") == source.pairs("validation")
    assert source_of([{"text": "a", "label": "b"}]).arguments() is None


def test_a_table_trains_and_evaluates(save, make_model):
    file = save("a.csv", "Text;Label\n" + "red cat;red\nblue dog;blue\n" * 6)
    source_of(file, validation_size=2)
    model = make_model()
    assert [record["examples"] for record in model.train("file", 2)] == [4, 4]
    model.eval("file")
    assert len((model.model_dir / "validation_eval" / "file_targets").read_text().splitlines()) == 2
