"""Training on an attribute Task: resuming, fixed rows, and going on with another Task."""

import pytest

import ipu_t5
from ipu_t5.cli import main
from tests.attributes.conftest import sentences
from tests.estimators.ipu.runs import ADAMW, ipu, losses

RECIPES = [
    ipu_t5.Infilling(),
    ipu_t5.Cycle(temperature=1.0, cut_cross_attention=True, attribute_embedding=True),
    ipu_t5.Rewriting(),
]
NAMES = ["infilling", "cycle", "rewriting"]


@pytest.mark.parametrize("recipe", RECIPES, ids=NAMES)
@pytest.mark.slow
@pytest.mark.host
def test_a_packed_and_validated_run_resumes_exactly(make_model, colours, recipe):
    settings = {"objective": recipe, "pack": True, "sequence_length": 64, "group_by_attribute": True}
    whole = make_model("whole", **settings).train(colours, 4)
    parts = make_model(**settings, validation=ipu_t5.Validation(metric="geometric_mean", max_examples=2))
    assert losses(parts.train(colours, 2) + make_model(**settings).train(colours, 4)) == losses(whole)
    assert [record["attribute"] for record in whole] == ["cold", "warm"] * 2
    assert all(record["examples"] > 4 * recipe.rows_per_row for record in whole)


@pytest.mark.parametrize("recipe", RECIPES, ids=NAMES)
@pytest.mark.parametrize(("pack", "length"), [(True, 40), (False, 10)])
def test_examples_fit_fixed_rows(make_model, colours, recipe, pack, length):
    settings = {"objective": recipe, "pack": pack, "sequence_length": length, "dropout_rate": 0.0}
    in_rows = make_model("rows", estimator=ipu_t5.TorchEstimator("cpu", "float32", layout="rows"), **settings)
    assert losses(in_rows.train(colours, 2)) == pytest.approx(losses(make_model(**settings).train(colours, 2)), 1e-4)


@pytest.mark.parametrize("recipe", RECIPES, ids=NAMES)
def test_the_ipus_stand_in_trains_and_rewrites_as_the_cpu_does(poptorch, make_model, colours, recipe):
    settings = {"objective": recipe, "optimizer": ADAMW, "dropout_rate": 0.0, "group_by_attribute": True}
    ours, theirs = make_model("ipu", estimator=ipu(layers_per_ipu=[2, 2]), **settings), make_model(**settings)
    assert losses(ours.train(colours, 2)) == pytest.approx(losses(theirs.train(colours, 2)), rel=1e-4)
    asked = {"input_file": ["the red cat"], "attribute": "cold", "max_length": 4, "return_scores": True}
    ((text, score),), (expected,) = ours.predict(**asked), theirs.predict(**asked)
    assert (text, score) == (expected.text, pytest.approx(expected.score, rel=1e-3))


def test_numbers_name_attributes_too(make_model):
    task = ipu_t5.add_attribute_task("digits", {"train": {1: sentences("warm", 9), 0: sentences("cold", 9)}})
    model = make_model(group_by_attribute=True)
    assert [record["attribute"] for record in model.train(task, 2)] == [0, 1]
    zero, one = model.predict(["the cat"] * 2, attribute=[0, 1], return_scores=True)
    assert model.predict(["the cat|dst_attribute:0"] * 2, return_scores=True)[0].score == pytest.approx(zero.score)
    assert zero.score != pytest.approx(one.score)


def test_going_on_with_an_ordinary_task_leaves_an_ordinary_model(make_model, colours):
    model = make_model()
    model.train(colours, 1)
    model.train(ipu_t5.add_task("plain", {"train": [("red", "blue")]}), 2)
    assert len(model.predict(["red"])) == 1


def test_the_record_brings_back_the_task_and_the_recipe(make_model, tmp_path, capsys):
    import gin

    files = {name: tmp_path / f"{name}.txt" for name in ("warm", "cold")}
    for name, file in files.items():
        file.write_text("\n".join(sentences(name, 20)))
    references = {"validation": {("warm", "cold"): files["cold"]}}
    task = ipu_t5.add_attribute_task("files", {"train": files, "validation": files}, references=references)
    whole, model = (make_model(name, objective=ipu_t5.Cycle(cycle_weight=0.5)) for name in ("whole", "run"))
    whole.train(task, 2)
    model.train(task, 1)
    ipu_t5.add_task("files", {"train": [("another", "Task")]})

    assert main(["train", "--model_dir", str(model.model_dir), "--steps", "2"]) == 0
    first, second = (each.model_dir / "model.ckpt-2" / "model.safetensors" for each in (whole, model))
    assert first.read_bytes() == second.read_bytes()
    gin.clear_config()
    assert main(["eval", "--model_dir", str(model.model_dir), "--max_examples", "2"]) == 0
    assert '"warm_to_cold/reference_bleu"' in capsys.readouterr().out
