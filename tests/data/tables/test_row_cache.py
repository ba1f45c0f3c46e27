"""Tasks over a file, whose rows are kept in memory or indexed on disk."""

import collections
import itertools

import numpy as np
import pytest

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.tables import row_cache

COUNT = 4000
SORTED = [(f"é{number}", "no" if number < COUNT / 2 else "yes") for number in range(COUNT)]


@pytest.fixture
def file(save):
    return save("sorted.csv", "A title\ntext,label\n" + "".join(f"{text},{label}\n" for text, label in SORTED))


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(row_cache, "MEMORY_LIMIT", 1000)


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


def test_a_small_file_writes_nothing(file, cache):
    source_of(file).num_input_examples("train")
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
    index.write_bytes(index.read_bytes().replace("é1234".encode(), "é4321".encode()))  # SQLite wouldn't notice.
    assert "Indexing" in said_while_reading(COUNT + 1)
    assert source_of(file).pairs("train")[1234] == SORTED[1234]
    for path in cache.glob("*/*"):
        path.unlink()
    file.write_bytes(file.read_bytes() + b"broken\n")
    with pytest.raises(UserError, match=f"line {COUNT + 4}"):
        source_of(file).num_input_examples("train")
    assert [path for path in cache.glob("*/*") if path.suffix != ".lock"] == []


@pytest.mark.usefixtures("small_memory")
def test_a_cache_that_cannot_be_written(file, cache):
    cache.write_text("a file")
    with pytest.raises(UserError, match="Set IPU_T5_CACHE_DIR"):
        source_of(file).num_input_examples("train")


@pytest.mark.usefixtures("small_memory")
def test_resuming_deep_in_an_indexed_file_reads_only_the_next_rows(file, open_stream, tmp_path, monkeypatch):
    dataset = ipu_t5.Dataset(file, inputs="text", targets="label", header=2, validation_size=7)
    stream = open_stream(dataset, size=500)
    next(stream)
    saved = stream.save(tmp_path)
    fetched = []
    loads = row_cache.marshal.loads
    monkeypatch.setattr(row_cache.marshal, "loads", lambda row: fetched.append(row) or loads(row))
    resumed = next(open_stream(dataset, saved, size=500))
    assert len(fetched) == 500
    assert all(np.array_equal(a.inputs, b.inputs) for a, b in zip(resumed.examples, next(stream).examples))


def test_the_defining_call_registers_the_same_task_again(file, monkeypatch):
    monkeypatch.chdir(file.parent)
    source = source_of("sort*.csv", validation_size=5, seed=3, header="2")
    monkeypatch.chdir("/")
    again = ipu_t5.add_task(**source.dataset.defining_call[1])
    assert again.source.pairs("validation") == source.pairs("validation")
    assert source_of([{"text": "a", "label": "b"}]).dataset.defining_call is None


def test_a_table_trains_and_evaluates(save, make_model):
    file = save("a.csv", "Text;Label\n" + "".join(f"red {n};red\nblue {n};blue\n" for n in range(6)))
    source_of(file, validation_size=2)
    model = make_model()
    assert [record["examples"] for record in model.train("file", 2)] == [4, 4]
    model.eval("file")
    assert len((model.model_dir / "validation_eval" / "file_targets").read_text().splitlines()) == 2
