import collections
import contextlib
import math

import pytest

import ipu_t5
from ipu_t5.core.lengths import BatchShape
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.data.streams import TrainingStream
from ipu_t5.tokenizers.vocabulary import SentencePieceVocabulary
from ipu_t5.training.add_mixture import add_mixture
from ipu_t5.training.open_tasks import open_tasks
from tests.tasks.reading import shares


@pytest.fixture(autouse=True)
def members(only_built_in_tasks):
    for name, word, size in (("big", "red", 900), ("small", "cat", 100)):
        ipu_t5.add_task(name, {"train": [(word, word)] * size})
    ipu_t5.add_task("unseen", {"validation": [("dog", "dog")]})


def plain_task(name, source):
    return seqio.TaskRegistry.add(name, source, seqio.TaskRegistry.get("big").output_features)


@pytest.mark.parametrize(
    ("tasks", "settings", "big"),
    [
        (["big", "small", "unseen"], {}, 0.9),
        (["big", "small"], {"temperature": 2}, 0.75),
        (["big", "small", "unseen"], {"temperature": math.inf}, 0.5),
        (["big", "small"], {"maximum": 400}, 0.8),
        ({"big": 1, "small": 4}, {}, 0.2),
        ([("big", 300), "small"], {}, 0.75),
    ],
)
def test_shares(tasks, settings, big):
    assert shares(add_mixture("mix", tasks, **settings)) == pytest.approx({"big": big, "small": 1 - big})


def test_a_mixture_of_mixtures_keeps_the_inner_shares():
    add_mixture("inner", {"big": 1, "small": 1})
    found = shares(add_mixture("outer", ["inner", "normalize_dates"]))
    assert found == pytest.approx({"big": 1 / 18, "small": 1 / 18, "normalize_dates": 8 / 9})


def test_rows_are_counted_late_and_follow_a_replaced_task():
    mixture = add_mixture("mix", ["big", "small"])
    ipu_t5.add_task("small", {"train": [("cat", "cat")] * 900})
    assert shares(mixture) == {"big": 0.5, "small": 0.5}


def test_plain_seqio_tasks_are_counted_unaided(tmp_path):
    plain_task("lines", seqio.TextLineDataSource({"train": str(tmp_path / "a.tsv")}, skip_header_lines=1))
    mixture = add_mixture("mix", ["lines", "small"])
    (tmp_path / "a.tsv").write_text("header\n" + "a\tb\n" * 25)
    assert shares(mixture) == pytest.approx({"lines": 0.2, "small": 0.8})
    endless = seqio.FunctionDataSource(lambda split, shuffle_files: tf.data.Dataset.range(1).repeat(), ["train"])
    with pytest.raises(ipu_t5.UserError, match="'endless' never ends"):
        shares(add_mixture("mix", [plain_task("endless", endless), "small"]))


def test_training_draws_the_planned_shares(pieces):
    vocabulary = SentencePieceVocabulary(pieces.read_bytes())
    tasks = open_tasks(add_mixture("mix", ["big", "small"], temperature=2), "train")
    stream = TrainingStream(tasks, vocabulary, BatchShape(800, {"inputs": 4, "targets": 4}, False), seed=0, epochs=None)
    stream.start(0, None, None)
    with contextlib.closing(stream):
        drawn = collections.Counter(vocabulary.decode(example.inputs) for [example] in next(stream).rows)
    assert drawn["red"] == pytest.approx(600, abs=37) and drawn["cat"] == 800 - drawn["red"]  # Three sigmas.


def test_the_built_in_rates_need_no_data(hub, put, said):
    glue = shares(seqio.MixtureRegistry.get("glue_v002_proportional"))
    assert len(glue) == 8 and glue["glue_mnli_v002"] == pytest.approx(392702 / 949101)
    assert not hub.requests
    assert shares(seqio.MixtureRegistry.get("super_glue_proportional"))["dpr_v001_simple"] == 0
    assert said().count("Leaving 'dpr_v001_simple' out") == 1
    put("dpr/train.c.txt", "")
    assert shares(seqio.MixtureRegistry.get("super_glue_proportional"))["dpr_v001_simple"] == pytest.approx(
        1322 / 185673
    )


@pytest.mark.parametrize(
    ("name", "tasks", "settings", "message"),
    [
        ("mix", "big", {}, "takes a name and some Tasks"),
        ("mix", ["bigg"], {}, "Did you mean 'big'"),
        ("mix", ["big", "big"], {}, "lists 'big' twice"),
        ("big", ["big", "small"], {}, "a member of the same name"),
        ("mix", {"big": -1}, {}, "The rate of 'big' must be"),
        ("mix", {"big": 0}, {}, "Every rate"),
        ("mix", ["big"], {"temperature": 0}, "temperature must be"),
        ("mix", ["big"], {"maximum": 0}, "maximum of 0"),
    ],
)
def test_bad_settings(name, tasks, settings, message):
    with pytest.raises(ipu_t5.UserError, match=message):
        add_mixture(name, tasks, **settings)
