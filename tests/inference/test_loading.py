"""A call uses the weights that the user means, and never others."""

import json
import shutil
from pathlib import Path

import pytest

import ipu_t5
from ipu_t5 import Model, UserError
from ipu_t5.core import versions
from tests import tiny
from tests.runs import Scripted, scripted_model


def score(model, **options):
    return model.score(["red cat"], ["red"], **options)[0]


def test_the_default_is_the_best_once_validation_has_seen_the_latest(make_model, tmp_path, command):
    script = Scripted({1: 1, 2: 5, 3: 2})
    model = scripted_model(make_model, script)
    model.train(script.task, 3)
    best = score(model, checkpoint_steps=2)
    assert score(model) == best != score(model, checkpoint_steps=-1)
    assert model.eval(script.task, max_length=1)[0]["step"] == 2
    model.predict(["red"], tmp_path / "out", max_length=1)
    assert (tmp_path / "out-2").exists() and command("export", "--model_dir=run").endswith("export-2\n")
    assert score(make_model("reader", model.model_dir)) == best
    assert score(make_model("reader", model.model_dir), checkpoint_steps=-1) == score(model, checkpoint_steps=-1)
    assert make_model("tuned", None).finetune(script.task, 1, model.model_dir)[0]["step"] == 3
    with pytest.raises(UserError, match="began from other weights"):
        make_model("tuned", None).finetune(script.task, 2, model.model_dir, -1)
    started = make_model("started", None)
    started.train(script.task, 1, init_checkpoint=model.model_dir)
    assert score(started, checkpoint_steps=0) == best

    make_model(validation=None).train(script.task, 4)
    assert model.export().endswith("export-4") and score(model, checkpoint_steps="best") == best


def test_a_step_that_wasnt_saved_is_refused(make_model, task):
    model = make_model()
    model.train(task, 3)
    for call in (lambda: score(model, checkpoint_steps=1), lambda: model.eval(task, [3, 4])):
        with pytest.raises(UserError, match=r"no checkpoint at step .\. Use one of \[0, 3\]"):
            call()


def test_other_starting_weights_are_refused_by_their_content(make_model, task, tmp_path):
    first, second = (make_model(f"seed{seed}", seed=seed).export(tmp_path / f"base{seed}") for seed in (1, 2))
    make_model("run", first).train(task, 1)
    make_model("tuned", None).finetune(task, 1, first)
    make_model("random").train(task, 1)
    for call in (
        lambda: make_model("run", second).train(task, 2),
        lambda: make_model("run", second).predict(["red"]),
        lambda: make_model("run", tiny.T5_1_0).train(task, 2),
        lambda: make_model("run", None).train(task, 2, init_checkpoint=second),
        lambda: make_model("tuned", second).predict(["red"]),
        lambda: make_model("random", second).train(task, 2),
        lambda: make_model("tuned", None).finetune(task, 1, second),  # It would have nothing to do.
    ):
        with pytest.raises(UserError, match="began from other weights"):
            call()

    moved = Path(first).rename(tmp_path / "moved")
    assert len(make_model("run", moved).train(task, 2)) == len(make_model("tuned", None).finetune(task, 2, moved)) == 1
    assert len(make_model("run", first).train(task, 3)) == 1  # The same name, though the folder has gone.
    shutil.copytree(second, first)
    with pytest.raises(UserError, match="began from other weights"):
        make_model("run", first).train(task, 4)
    assert len(Model(tmp_path / "run").train(task, 4)) == 1


def test_a_source_run_may_train_on_and_prune_but_not_be_made_again(make_model, task):
    source = make_model("source", keep_checkpoint_max=1)
    source.train(task, 1)
    tuned = make_model("tuned", None)
    tuned.finetune(task, 1, source.model_dir)
    source.train(task, 2)
    assert [record["step"] for record in tuned.finetune(task, 2, source.model_dir)] == [3]
    shutil.rmtree(source.model_dir)
    make_model("source", seed=1).train(task, 2)
    with pytest.raises(UserError, match="began from other weights"):
        tuned.finetune(task, 3, source.model_dir)


def test_ids_never_take_another_meaning(make_model, task, tmp_path):
    model = make_model()
    model.train(task, 1)
    other = tiny.write_pieces(tmp_path / "other.model", ["one", "two", "three", "four"])
    with pytest.raises(UserError, match="trained with another vocabulary"):
        make_model(vocabulary=other).predict(["red"])
    folder = Path(model.export())
    for name in ("spiece.model", "tokenizer.model", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    with pytest.raises(UserError, match="has no tokenizer files"):
        Model(tmp_path / "new", folder).predict(["red"])


def test_a_cpu_trains_in_bfloat16_where_it_can_and_predicts_in_float32(make_model, task, monkeypatch, capsys):
    monkeypatch.setattr(versions, "cpu_has_bfloat16", lambda: True)
    model = make_model(estimator=ipu_t5.TorchEstimator("cpu"))
    model.train(task, 1)
    state = json.loads((model.model_dir / "model.ckpt-1" / "training_state.json").read_text())
    assert state["trainer"]["precision"] == "bfloat16"
    capsys.readouterr()
    assert score(model) == score(make_model()) and "bfloat16" not in capsys.readouterr().err
    assert score(model) != score(make_model(estimator=ipu_t5.TorchEstimator("cpu", "bfloat16")))
