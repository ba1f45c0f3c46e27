"""Validating during training, early stopping, and the best checkpoint."""

import json
import shutil
import signal

import gin
import pytest
import torch
import transformers

import ipu_t5
from ipu_t5 import UserError, Validation
from ipu_t5.cli import main
from tests import tiny
from tests.runs import Listener, Scripted, scripted_model, steps_in, weights_at


def best_step(model, task):
    return model.eval(task, "best", max_length=1)[0]["step"]


def test_it_gives_evals_metrics_and_transformers_loss_and_leaves_training_alone(make_model, task):
    listener, settings = Listener(), {"dropout_rate": 0.1, "pack": True, "learning_rate_schedule": 0.03}
    watched = make_model(validation=Validation(every=3), callbacks=[listener], **settings)
    plain = make_model("plain", **settings)
    before = torch.get_rng_state()
    assert [r["loss"] for r in watched.train(task, 7)] == [r["loss"] for r in plain.train(task, 7)]
    torch.testing.assert_close(weights_at(watched, 7), weights_at(plain, 7), atol=0, rtol=0)
    assert torch.equal(before, torch.get_rng_state())
    assert [result["step"] for result in listener.results] == [3, 6, 7]
    assert listener.heard[-4:] == ["step 7", "validation 7", "save 7", "end 7"]

    folder, (sources, targets) = watched.model_dir / "model.ckpt-7", map(list, zip(*tiny.pairs(12, seed=1)))
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        sources, text_target=targets, padding=True, return_tensors="pt"
    )
    tokens["labels"][tokens["labels"] == 0] = -100
    loss = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)(**tokens).loss.item()
    assert listener.results[-1] == {**plain.eval(task)[0], "split": "validation", "loss": pytest.approx(loss, rel=1e-5)}


def test_the_best_and_the_patience_survive_pruning_and_restarts(make_model, capsys):
    script = Scripted({1: 5, 2: 7, 3: 6, 4: 7, 5: float("nan"), 6: 9, 7: 0})
    for steps in (3, 4, 9):
        model = scripted_model(make_model, script, patience=3)
        history = model.train(script.task, steps)
    assert [record["step"] for record in history] == [5] and steps_in(model) == [2, 5]
    assert "mark hasn't improved in 3 validations (the best is 7, at step 2)" in capsys.readouterr().err
    assert model.train(script.task, 9) == [] and "stopped early at step 5" in capsys.readouterr().err

    scripted_model(make_model, script, patience=4).train(script.task, 7)
    assert steps_in(model) == [6, 7] and script.run.best_step == 6
    make_model(keep_checkpoint_max=1).train(script.task, 8)  # Without validation.
    assert steps_in(model) == [6, 8] and best_step(model, script.task) == 6


def test_small_gains_make_a_new_best_but_use_up_the_patience(make_model):
    script = Scripted({1: 5.0, 2: 4.9, 3: 4.8})
    model = scripted_model(make_model, script, patience=2, min_delta=0.5, higher_is_better=False)
    assert len(model.train(script.task, 9)) == 3 and steps_in(model) == [3]


def test_ending_a_call_between_validations_costs_no_patience(make_model):
    script = Scripted({2: 5, 3: 4, 4: 6, 6: 1})
    model = scripted_model(make_model, script, every=2, patience=1)
    assert len(model.train(script.task, 3) + model.train(script.task, 9)) == 6


def test_best_works_wherever_a_step_does(make_model, tmp_path, capsys):
    script = Scripted({1: 1, 2: 3, 3: 2, 4: 9})
    model = scripted_model(make_model, script, keep=None)
    model.train(script.task, 3)
    assert [result["step"] for result in model.eval(script.task, [-1, "best"], max_length=1)] == [2, 3]
    assert model.score(["red"], ["cat"], checkpoint_steps="best") == model.score(["red"], ["cat"], checkpoint_steps=2)
    model.predict(["red"], tmp_path / "out", "best", max_length=1)
    assert (tmp_path / "out-2").exists() and model.export(checkpoint_step="best").endswith("export-2")
    assert main(["export", f"--model_dir={model.model_dir}", "--checkpoint_step=best"]) == 0
    assert capsys.readouterr().out.endswith("export-2\n")
    gin.clear_config()

    tuned = make_model("tuned", None)
    assert tuned.finetune(script.task, 1, model.model_dir, "best")[0]["step"] == 3
    model.train(script.task, 4)  # Its best moves on, and the other run still counts from where it began.
    assert [record["step"] for record in tuned.finetune(script.task, 2, model.model_dir, "best")] == [4]
    with pytest.raises(UserError, match="has no best checkpoint"):
        tuned.predict(["red"], checkpoint_steps="best")

    shutil.rmtree(model.model_dir / "model.ckpt-4")
    shutil.rmtree(model.model_dir / "model.ckpt-2")
    with pytest.raises(UserError, match=r"at step 2, is gone\. .* 3 for the best of the rest"):
        best_step(model, script.task)


def test_another_metric_starts_the_choice_afresh(make_model, capsys):
    script = Scripted({1: 9, 2: 0})
    scripted_model(make_model, script).train(script.task, 1)
    model = scripted_model(make_model, script, metric="loss")
    model.train(script.task, 2)
    assert best_step(model, script.task) == 2
    assert "Validation's direction and metric changed" in capsys.readouterr().err


def test_a_capped_sample_is_spread_over_the_split_and_stays_the_same(make_model):
    seen = []

    def spy(targets, predictions):
        seen.append(targets)
        return {}

    rows = [("cat", "red")] * 30 + [("dog", "blue")] * 30
    task = ipu_t5.add_task("sorted", {"train": rows, "validation": rows}, metrics=[spy])
    for steps in (1, 2):
        make_model(validation=Validation(max_examples=10, rank_labels=True)).train(task, steps)
    assert seen[0] == seen[1] and len(seen[0]) == 10 and set(seen[0]) == {"red", "blue"}
    make_model(validation=Validation(loss_only=True)).train(task, 3)
    assert len(seen) == 2


def test_a_mixture_is_judged_by_its_mean_or_by_one_task():
    results = [{"task": "a", "loss": 1.0, "f1": 40}, {"task": "b", "loss": 3.0, "note": "text"}]
    assert [Validation(metric=name).score(results) for name in ("loss", "f1", "b/loss")] == [2, 40, 3]
    names = ("b/loss", "perplexity", "word_error_rate", "wer", "answer_f1", "loss/bleu", "gloss_accuracy")
    assert [Validation(metric=name).sign for name in names] == [-1, -1, -1, -1, 1, 1, 1]


def test_a_failing_validation_costs_no_steps(make_model):
    script = Scripted({2: 1})
    model = scripted_model(make_model, script, keep=None, every=2, metric="marc")
    with pytest.raises(UserError, match=r"results have \['loss', 'mark'\].*Did you mean 'mark'"):
        model.train(script.task, 9)
    with pytest.raises(KeyError):
        scripted_model(make_model, script, keep=None, every=2).train(script.task, 9)
    assert steps_in(model) == [0, 2, 4]


def test_a_mistyped_metric_leaves_the_best_as_it_was(make_model):
    script = Scripted({2: 3, 4: 1, 6: 2, 8: 1})
    scripted_model(make_model, script, every=2).train(script.task, 4)
    with pytest.raises(UserError, match="Did you mean 'mark'"):
        scripted_model(make_model, script, every=2, metric="marc").train(script.task, 8)
    model = scripted_model(make_model, script, every=2)
    model.train(script.task, 8)
    assert best_step(model, script.task) == 2


def test_a_last_validation_that_failed_is_made_by_the_next_call(make_model):
    script = Scripted({2: 1})
    with pytest.raises(UserError, match="run it again"):
        scripted_model(make_model, script, every=9, metric="marc").train(script.task, 2)
    model = scripted_model(make_model, script, every=9)
    assert model.train(script.task, 2) == [] and best_step(model, script.task) == 2
    script.results.clear()
    assert model.train(script.task, 2) == script.results == []


def test_a_signal_does_not_wait_for_a_validation(make_model, usual_signals):
    finished = []

    def slow(targets, predictions):
        if not finished:
            finished.append(False)
            signal.raise_signal(signal.SIGTERM)
        finished.append(True)
        return {"mark": -len(finished)}

    task = ipu_t5.add_task("slow", {"train": tiny.pairs(40), "validation": tiny.pairs(2)}, metrics=[slow])
    model = make_model(validation=Validation(every=2, metric="mark", max_length=1), keep_checkpoint_max=1)
    with pytest.raises(SystemExit):
        model.train(task, 4)
    assert finished == [False] and steps_in(model) == [2]
    model.train(task, 4)
    assert finished == [False, True, True] and steps_in(model) == [2, 4]


def test_a_missing_split_is_refused_before_anything_is_written(make_model):
    model = make_model(validation=Validation())
    with pytest.raises(UserError, match=r"Can't validate.*no split 'validation'"):
        model.train(ipu_t5.add_task("bare", {"train": tiny.pairs(9)}), 1)
    assert not model.model_dir.exists()


@pytest.mark.parametrize(
    "settings",
    [{"every": 0}, {"patience": 1.5}, {"metric": None}, {"min_delta": -1}, {"loss_only": True, "metric": "f1"}],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        Validation(**settings)


def test_flags_turn_it_on_and_the_record_keeps_it(make_model, task):
    model = make_model()
    model.train(task, 1)
    for flags in (["--steps=2", "--validate_every=1", "--gin_param=Validation.loss_only=True"], ["--steps=3"]):
        gin.clear_config()
        assert main(["train", f"--model_dir={model.model_dir}", *flags]) == 0
    assert json.loads((model.model_dir / "model.ckpt-3/training_state.json").read_text())["validation"]["step"] == 3
