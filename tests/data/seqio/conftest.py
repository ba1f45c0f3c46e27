import contextlib
import json

import pytest

from ipu_t5.checkpoints.tokenizer_files import read_sentencepiece
from ipu_t5.core.lengths import BatchShape
from ipu_t5.data.seqio.grouped_stream import GroupedStream
from ipu_t5.data.seqio.task_set import TaskSet
from ipu_t5.data.seqio.training_stream import TrainingStream


@pytest.fixture
def vocabulary(pieces):
    return read_sentencepiece(pieces)


@pytest.fixture
def open_stream(vocabulary, tmp_path):
    """Starts a Task's training stream, from any position that was `saved` in `tmp_path`, and closes it afterwards."""

    def open_at(task, saved=None, *, size=10, length=16, pack=False, seed=0, grouping=None):
        shape = BatchShape(size, {"inputs": length, "targets": length}, pack)
        arguments = TaskSet(task, "train"), vocabulary, shape, seed
        stream = GroupedStream(*arguments, grouping) if grouping else TrainingStream(*arguments)
        streams.callback(stream.close)
        stream.start(0, json.loads(json.dumps(saved)), tmp_path)
        return stream

    with contextlib.ExitStack() as streams:
        yield open_at
