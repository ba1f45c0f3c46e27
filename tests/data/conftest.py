import contextlib
import json

import pytest

from ipu_t5.checkpoints.tokenizer_files import read_sentencepiece
from ipu_t5.core.lengths import BatchShape
from ipu_t5.data import registry
from ipu_t5.data.held_out import SplitRecord
from ipu_t5.data.streams import GroupedStream, TrainingStream
from ipu_t5.data.tables import row_cache
from ipu_t5.data.task_set import TaskSet


@pytest.fixture
def vocabulary(pieces):
    return read_sentencepiece(pieces)


@pytest.fixture
def open_stream(vocabulary, tmp_path):
    """Starts a Task's training stream, from any position that was `saved` in `tmp_path`, and closes it afterwards."""

    def open_at(task, saved=None, *, size=10, length=16, pack=False, seed=0, grouping=None, epochs=None):
        shape = BatchShape(size, {"inputs": length, "targets": length}, pack)
        arguments = TaskSet(registry.find(task), "train"), vocabulary, shape, seed, epochs
        stream = GroupedStream(*arguments, grouping) if grouping else TrainingStream(*arguments)
        streams.callback(stream.close)
        stream.start(0, json.loads(json.dumps(saved)), tmp_path)
        return stream

    with contextlib.ExitStack() as streams:
        yield open_at


@pytest.fixture(params=["in memory", "on disk"])
def either_store(request, monkeypatch, tmp_path):
    """Runs a test twice: with a file's rows in memory, and in an index."""
    monkeypatch.setenv(row_cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    if request.param == "on disk":
        monkeypatch.setattr(row_cache, "MEMORY_LIMIT", 0)


def pairs_of(dataset, split="train"):
    """A split's texts, as a new run would have them."""
    return list(dataset.open(SplitRecord()).pairs(split))


def write_csv(path, rows, header="text,label"):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in [header, *map(",".join, rows)]), encoding="utf-8")
    return path
