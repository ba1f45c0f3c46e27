"""What a `Model` takes from gin, and the bundled files."""

import importlib.machinery
import importlib.util
import re
import sys

import gin
import pytest

import ipu_t5
from ipu_t5 import Model, UserError
from ipu_t5.config.gin_files import BUNDLED


def test_each_model_keeps_its_own_task_of_a_shared_name(make_model):
    models = []
    for text in ("red", "red cat dog"):
        ipu_t5.parse_gin("examples/own_tsv.gin", f"add_task.splits = {{'train': [['{text}', 'red']]}}")
        models.append(make_model(text))
    assert [model.train(steps=1)[0]["tokens"] for model in models] == [16, 24]


def test_binding_an_ipus_settings_asks_for_an_ipu(make_model, tmp_path, monkeypatch):
    (tmp_path / "poptorch").mkdir()  # A clone of its repository, not the package.
    spec = importlib.machinery.PathFinder.find_spec("poptorch", [str(tmp_path)])
    monkeypatch.setitem(sys.modules, "poptorch", importlib.util.module_from_spec(spec))
    assert isinstance(make_model(estimator=None).estimator, ipu_t5.TorchEstimator)
    ipu_t5.parse_gin(bindings="IPUConfig.layers_per_ipu = [2, 2]")
    with pytest.raises(UserError, match="An IPU needs poptorch"):
        make_model(estimator=None).predict(["red"])


def test_two_models_dont_share_settings(make_model, task, tmp_path):
    ipu_t5.parse_gin("decoding/sample.gin", ["Model.pack = True", "Adafactor.beta1 = 0.5", "Model.train.steps = 1"])
    first = make_model("first")
    gin.clear_config()
    second = make_model("second")
    ipu_t5.parse_gin(bindings=["Model.train.steps = 5", "Objective.z_loss = 0.5"])

    assert (first.pack, first.optimizer.beta1, second.pack, second.optimizer.beta1) == (True, 0.5, False, 0)
    assert first.predict(["red"]) != second.predict(["red"]) == first.predict(["red"], temperature=0)
    assert len(first.train(task)) == 1
    with pytest.raises(UserError, match="train needs steps"):
        second.train(task)
    assert "Objective.z_loss = 0.0001" in (tmp_path / "first" / "operative_config.gin").read_text()
    assert Model(tmp_path / "first").pack and not Model(tmp_path / "second").pack


@pytest.mark.parametrize("path", sorted(BUNDLED.glob("*/*.gin")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_bundled_files_make_a_model_beside_a_users_own_models_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / path.parent.name).mkdir()
    gin.parse_config_file(f"{path.parent.name}/{path.name}")
    assert gin.config_str().strip()
    assert Model("run").batch_size > 0


@pytest.mark.parametrize("path", sorted(BUNDLED.glob("*/*.gin")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_no_bundled_binding_is_unused_whatever_overrides_it(path, make_model):
    ipu_t5.parse_gin(path)
    model = make_model(optimizer="sgd", learning_rate_schedule=0.1, objective=None)
    assert model._arguments.unused_bindings("train") == []


def test_training_names_each_unused_binding_of_a_file_once(make_model, task, tmp_path, said):
    unused = ["AdamW.eps", "LinearWarmup.steps_or_fraction", "Architecture.d_model", "add_task.seed", "RATE"]
    used = ["Adafactor.beta1", "LinearDecay.steps_or_fraction", "Objective.z_loss", "Decoding.alpha"]
    (tmp_path / "mine.gin").write_text("".join(f"{key} = 0.5\n" for key in unused + used))
    ipu_t5.parse_gin(tmp_path / "mine.gin")
    model = make_model(learning_rate_schedule=[0.1, ipu_t5.schedules.LinearDecay()])
    model.score(["red"], ["cat"])
    assert "mine.gin" not in said()
    model.train(task, 1)
    model.train(task, 2)
    assert re.findall(r"(\S+)(?: is set)? in \S+mine.gin", said()) == unused


def test_a_scope_is_unused_unless_the_model_is_made_in_it(make_model, said):
    ipu_t5.parse_gin(bindings="big/Model.seed = 3")
    with gin.config_scope("big"):
        model = make_model()
    model.score(["red"], ["cat"])
    assert "Nothing runs" not in said()
    ipu_t5.parse_gin(bindings="bgi/Model.seed = 3")
    make_model().score(["red"], ["cat"])
    assert "Nothing runs in the scope 'bgi'" in said()


def test_a_bad_binding_is_not_blamed_on_the_run(make_model, task):
    make_model(optimizer=ipu_t5.AdamW()).train(task, 1)
    ipu_t5.parse_gin(bindings="AdamW.eps = -1")
    with pytest.raises(UserError, match=r"^AdamW's eps must be [^\n]*-1\.$"):
        make_model().train(task, 3)
