import importlib
import shutil
from pathlib import Path

import pytest

import ipu_t5
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.metrics import accuracy
from tests import tiny

MESH = Path(__file__).parent / "mesh"


@pytest.fixture
def mesh(tmp_path):
    """Copies one of the folders that Mesh wrote."""
    return lambda name="t5_1_0": Path(shutil.copytree(MESH / name, tmp_path / name))


@pytest.fixture(scope="session")
def vocabulary(pieces):
    """Small enough for those models' 128 embeddings."""
    return seqio.SentencePieceVocabulary(str(pieces), extra_ids=20)


def add_words(name, vocabulary, pairs, metric=accuracy):
    """Registers a Task that has its own vocabulary, as the T5 library's do. TensorFlow's tokenizer is slow to start."""
    features = {}
    for side, texts in zip(("inputs", "targets"), zip(*pairs)):
        features[side] = tf.ragged.constant([[*vocabulary.encode(text), 1] for text in texts])
        features[f"{side}_pretokenized"] = list(texts)
    rows = tf.data.Dataset.from_tensor_slices(features).map(lambda row: {**row})
    source = seqio.FunctionDataSource(lambda split, shuffle_files: rows, ["train", "validation"])
    seqio.TaskRegistry.remove(name)
    outputs = dict.fromkeys(["inputs", "targets"], seqio.Feature(vocabulary))
    return seqio.TaskRegistry.add(name, source, outputs, metric_fns=[metric]).name


@pytest.fixture(scope="session")
def words(vocabulary):
    return add_words("own_words", vocabulary, tiny.pairs(24))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def t5():
    """The stand-in, under the T5 library's name."""
    ipu_t5.compat.install()
    return importlib.import_module("t5")


def scalars(folder):
    """By tag and step, from TensorBoard's files."""
    records = tf.data.TFRecordDataset(sorted(map(str, Path(folder).glob("events.*")))).as_numpy_iterator()
    events = map(tf.compat.v1.Event.FromString, records)
    return {(value.tag, event.step): value.simple_value for event in events for value in event.summary.value}
