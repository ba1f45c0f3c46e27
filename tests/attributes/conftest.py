import random

import pytest

import ipu_t5
from tests import tiny

# An attribute shows in one word of each sentence.
MARKS = {"warm": ["red", "orange"], "cold": ["blue", "grey"], "leafy": ["green"]}
ANIMALS, ACTS, PLACES = ["cat", "dog", "bird"], ["runs", "sleeps", "sings"], ["here", "there"]


def sentences(attribute, count, seed=0):
    pick = random.Random(f"{attribute}{seed}").choice
    return [f"the {pick(MARKS[attribute])} {pick(ANIMALS)} {pick(ACTS)} {pick(PLACES)} ." for _ in range(count)]


def splits(attributes=("warm", "cold")):
    return {
        split: {name: sentences(name, count, split) for name in attributes}
        for split, count in (("train", 150), ("validation", 6))
    }


def varied_splits():
    """A lexicon counts each distinct text once, and the few short sentences are too little to tell it what is odd."""
    found, pick = splits(MARKS), random.Random(0).choice
    for texts in found["train"].values():
        texts[50:] = [f"{text[:-1]}{pick(ACTS)} {pick(PLACES)} ." for text in texts[50:]]
    return found


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    words = [*MARKS, *(word for marks in MARKS.values() for word in marks), *ANIMALS, *ACTS, *PLACES]
    return tiny.write_pieces(tmp_path_factory.mktemp("pieces") / "tiny.model", [*words, "the", ".", ":", "WCL01"])


@pytest.fixture
def colours():
    return ipu_t5.add_attribute_task("colours", splits()).name


@pytest.fixture
def three_colours():
    return ipu_t5.add_attribute_task("three", varied_splits()).name


@pytest.fixture(scope="session")
def trained(tmp_path_factory, pieces):
    settings = {"batch_size": 24, "sequence_length": 32, "learning_rate_schedule": 0.05, "dropout_rate": 0.0}
    model = tiny.model(tmp_path_factory.mktemp("colours"), pieces, objective=ipu_t5.Infilling(), **settings)
    model.train(ipu_t5.add_attribute_task("three", varied_splits()), 150)
    return model
