"""The loop, and what training reports."""

import io
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ipu_t5
from ipu_t5 import TorchEstimator, UserError
from ipu_t5.core import versions
from ipu_t5.core.batch import Batch, Example
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.estimators.interface import StepResult
from ipu_t5.training.loop import run_loop
from tests.fast_paths import UNEVEN


def weights(model, step):
    return load_file(model.model_dir / f"model.ckpt-{step}" / "model.safetensors")


def test_the_loop_ends_exactly_when_a_call_makes_several_steps():
    class FourAtATime:
        steps_per_call = 4

        def run(self, steps_made, batches, learning_rates):
            return [StepResult(float(len(batches)), rate) for rate in learning_rates]

    batches = iter([Batch([UNEVEN[:2]], attribute="a")] * 20)
    history = run_loop(FourAtATime(), batches, lambda step, total: step / total, 3, 10)
    assert [(r["step"], r["loss"], r["learning_rate"]) for r in history] == [
        (step, 4 if step <= 7 else 3, (step - 1) / 10) for step in range(4, 11)
    ]
    assert {(r["examples"], r["tokens"], r["attribute"]) for r in history} == {(2, 76, "a")}
    assert len(list(batches)) == 13


@pytest.mark.parametrize(("optimizer", "rate"), [("adafactor", 0.03), ("adamw", 0.003)])
def test_a_model_learns_a_task(make_model, optimizer, rate):
    pairs = [("red cat", "runs"), ("blue dog", "sleeps here"), ("green bird", "sings"), ("Łódź", "there Łódź")]
    ipu_t5.add_task("four", {"train": pairs, "validation": pairs})
    model = make_model(optimizer=optimizer, learning_rate_schedule=rate, dropout_rate=0.0, batch_size=8)
    assert model.eval("four") == [{"step": 0, "task": "four", "accuracy": 0, "also_in_train": 4}]
    model.train("four", 80)
    assert model.eval("four") == [{"step": 80, "task": "four", "accuracy": 100, "also_in_train": 4}]
    assert model.predict([source for source, _ in pairs]) == [target for _, target in pairs]


def test_records_count_real_tokens_and_examples(make_model):
    ipu_t5.add_task("same", {"train": [("red cat runs", "red")]})  # 4 + 2 tokens
    (plain,) = make_model("plain").train("same", 1)
    (packed,) = make_model("packed", pack=True, batch_size=("tokens_per_batch", 48)).train("same", 1)
    assert list(plain) == ["step", "loss", "learning_rate", "examples", "tokens", "seconds", "epoch"]
    assert (plain["step"], plain["learning_rate"], plain["examples"], plain["tokens"]) == (1, 0.001, 4, 24)
    assert (packed["examples"], packed["tokens"]) == (12, 72)


@pytest.mark.parametrize(
    "variable_filter", [r"decoder\..*layer_norm", lambda name: "decoder" in name and "norm" in name]
)
def test_variable_filter_trains_only_what_matches(make_model, task, variable_filter):
    model = make_model(variable_filter=variable_filter)
    model.train(task, 2)
    before, after = weights(model, 0), weights(model, 2)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith("decoder") and "layer_norm" in name}


def test_dropout_follows_the_seed_and_leaves_the_users_generator_alone(make_model):
    ipu_t5.add_task("same", {"train": [("red cat runs", "red")]})
    start = make_model("start").export()
    state = torch.get_rng_state()

    def losses(name, **settings):
        return [r["loss"] for r in make_model(name, start, learning_rate_schedule=0, **settings).train("same", 2)]

    first = losses("a")
    assert first[0] != first[1]
    assert first == losses("b") != losses("c", seed=1)
    assert len(set(losses("d", dropout_rate=0))) == 1
    assert torch.equal(state, torch.get_rng_state())


def test_an_objective_can_decode_with_the_current_weights_and_add_rows(make_model, task):
    scores = []

    class WithEchoes(ipu_t5.Objective):
        def prepare(self, batch, predictor):
            ((echo,),) = predictor.generate([Prompt(UNEVEN[0].inputs, prefix=[5])], SearchConfig(max_length=3))
            scores.append(echo.score)
            return Batch([*batch.rows, [Example(np.array(echo.tokens), UNEVEN[2].targets, prefix=np.array([5]))]])

    history = make_model(objective=WithEchoes()).train(task, 3)
    assert [record["examples"] for record in history] == [5, 5, 5]
    assert len(set(scores)) == 3


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_stays_near_float32_and_keeps_float32_weights(make_model, task, precision):
    if precision == "float16" and torch.__version__ < "2.3":
        pytest.skip("this torch has no float16 on a CPU")
    half = make_model("half", estimator=TorchEstimator("cpu", precision), dropout_rate=0)
    expected = [record["loss"] for record in make_model(dropout_rate=0).train(task, 3)]
    found = [record["loss"] for record in half.train(task, 3)]
    assert found != expected and found == pytest.approx(expected, rel=0.02)
    assert {tensor.dtype for tensor in weights(half, 3).values()} == {torch.float32}
    assert len(half.predict(["red cat"], beam_size=2, max_length=3)) == 1


def test_automatic_precision_is_kept_on_resume(make_model, task, monkeypatch, capsys):
    for steps, native in enumerate([False, True], start=1):
        monkeypatch.setattr(versions, "cpu_has_bfloat16", lambda native=native: native)
        make_model(estimator=TorchEstimator("cpu")).train(task, steps)
    assert "Continuing in float32" in capsys.readouterr().err
    assert TorchEstimator("cpu").describe().endswith("in bfloat16")


def test_a_diverged_run_stops_without_saving_and_forgets_its_weights(make_model, task):
    model = make_model()
    model.train(task, 1)
    before = model.score(["red"], ["cat"])
    model.learning_rate_schedule = 1e30
    with pytest.raises(UserError, match="stopped without saving"):
        model.train(task, 9)
    assert sorted(path.name for path in model.model_dir.glob("model.*")) == ["model.ckpt-0", "model.ckpt-1"]
    assert model.score(["red"], ["cat"]) == before


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_in_a_terminal_and_lines_in_a_pipe(make_model, task, monkeypatch, terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    make_model().train(task, 3)
    assert ("\r" in stderr.getvalue()) == terminal
    last = stderr.getvalue().splitlines()[-1]
    assert all(part in last for part in ("step 3/3", "loss ", "rate 0.001", "tokens/s", "00:00 left"))
