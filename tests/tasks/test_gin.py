import math

import gin
import pytest

import ipu_t5
from ipu_t5 import tasks
from ipu_t5.config.gin_files import HEADER
from ipu_t5.config.operative_config import describe_task, gin_bindings, parse_operative_config
from ipu_t5.core.tensorflow import seqio
from tests.tasks.reading import shares


def bound_task():
    return gin.get_bindings("Model.train")["mixture_or_task_name"]


def test_the_examples_register_their_tasks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ipu_t5.parse_gin("examples/mixture.gin")
    assert [task.name for task in bound_task().tasks] == ["glue_mrpc", "glue_rte", "super_glue_cb"]
    ipu_t5.parse_gin("examples/pretrain.gin")
    assert bound_task() is seqio.TaskRegistry.get("own_text") and bound_task().splits == ("train", "validation")


def test_a_runs_record_makes_its_mixture_again(tmp_path):
    for name, rows in (("first", 4), ("second", 9)):
        (tmp_path / f"{name}.tsv").write_text("red\tcat\n" * rows)
        ipu_t5.add_task(name, {"train": tmp_path / f"{name}.tsv"})
    ipu_t5.add_unsupervised_task("book", {"train": tmp_path}, objective="prefix_lm", noise_density=0.25)
    ipu_t5.add_mixture("inner", ["first", "second"], temperature=2)
    mixture = ipu_t5.add_mixture("outer", ["inner", ("book", 5), "normalize_dates"], temperature=math.inf)
    bindings = gin_bindings("train", {}, {"mixture_or_task_name": describe_task(mixture.definition)})
    (tmp_path / "operative_config.gin").write_text(f"{HEADER}\n{bindings}")

    seqio.TaskRegistry.reset()
    seqio.MixtureRegistry.reset()
    tasks.register()
    parse_operative_config(tmp_path, for_training=False)
    again = bound_task()
    assert shares(again) == pytest.approx({"book": 1 / 3, "first": 2 / 15, "second": 3 / 15, "normalize_dates": 1 / 3})
    assert again.tasks[0].defining_call == mixture.tasks[0].defining_call
