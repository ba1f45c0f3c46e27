"""A run remembers its settings, and trains as it was asked to."""

import functools
import inspect
import shutil

import gin
import pytest
import torch
from safetensors.torch import load_file

import ipu_t5
from ipu_t5 import Model, UserError
from ipu_t5.config.arguments import NAMES
from ipu_t5.schedules import LinearDecay, LinearDecayRate, LinearWarmup, Noam, TruncatedRsqrt
from ipu_t5.tokenizers.vocabulary import ByteVocabulary
from tests import tiny

UNUSUAL = {
    "batch_size": 3,
    "sequence_length": {"inputs": 12, "targets": 6},
    "pack": True,
    "learning_rate_schedule": [0.01, LinearWarmup(5), LinearDecay(2)],
    "optimizer": ipu_t5.AdamW(betas=(0.8, 0.9), no_decay=("layer_norm.weight",), weight_decay=0.1),
    "dropout_rate": 0.3,
    "variable_filter": r"^decoder\.",
    "lora": ipu_t5.LoRA(rank=2, targets=["k"]),
    "estimator": ipu_t5.TorchEstimator("cpu", layout="rows", micro_batch_size=2),
    "save_checkpoints_steps": 1,
    "keep_checkpoint_max": 2,
    "seed": 7,
    "objective": ipu_t5.Objective(label_smoothing=0.1),
    "text_policy": ipu_t5.TextPolicy(repair_vocabulary=False),
    "validation": ipu_t5.Validation(every=2, loss_only=True, max_examples=2),
}


def files_at(folder, step):
    return {path.name: path.read_bytes() for path in (folder / f"model.ckpt-{step}").iterdir()}


def rates(history):
    return [record["learning_rate"] for record in history]


def test_every_argument_but_the_weights_and_callbacks_is_saved():
    others = {"model_dir", "model_spec", "revision", "vocabulary", "callbacks"}
    assert set(inspect.signature(Model).parameters) - others - {"self"} == set(NAMES)


def test_a_reopened_run_goes_on_exactly_as_if_given_its_settings(make_model, task, tmp_path, capsys):
    make_model(**UNUSUAL).train(task, 2)
    shutil.copytree(tmp_path / "run", tmp_path / "same")
    (tmp_path / "run" / "operative_config.gin").unlink()
    capsys.readouterr()
    reopened = Model(tmp_path / "run")
    assert (reopened.batch_size, reopened.optimizer, reopened.lora) == (3, UNUSUAL["optimizer"], UNUSUAL["lora"])
    assert reopened.estimator == ipu_t5.TorchEstimator()  # For inference.
    reopened.train(task, 4)
    assert "was" not in capsys.readouterr().err
    make_model("same", **UNUSUAL).train(task, 4)
    assert files_at(tmp_path / "run", 4) == files_at(tmp_path / "same", 4)


def test_weights_for_numbered_attributes_keep_their_keys(make_model, tmp_path):
    texts = {0: ["red cat", "red dog"], 1: ["blue cat", "blue dog"]}
    task = ipu_t5.add_attribute_task("numbered", {"train": texts}).name
    settings = {"group_by_attribute": {0: 1, 1: 2}, "objective": ipu_t5.Cycle(), "vocabulary": ByteVocabulary()}
    make_model(model_spec=tiny.BYTES, sequence_length=32, **settings).train(task, 1)
    reopened = Model(tmp_path / "run")
    assert (reopened.group_by_attribute, reopened.objective) == ({0: 1, 1: 2}, ipu_t5.Cycle())


def test_what_is_given_wins_and_none_turns_a_feature_off(make_model, task, tmp_path):
    validation = ipu_t5.Validation(every=1, loss_only=True)
    make_model(variable_filter="^decoder", validation=validation, learning_rate_schedule=0.5).train(task, 1)
    ipu_t5.parse_gin(bindings=["Adafactor.beta1 = 0.5", "Validation.patience = 4", "LoRA.rank = 2"])
    model = Model(tmp_path / "run", variable_filter=None, learning_rate_schedule=None, lora=None)
    assert (model.optimizer.beta1, model.validation.every, model.validation.patience) == (0.5, 1, 4)
    model.validation = None
    assert rates(model.train(task, 2)) == [0.001]
    before, after = (load_file(tmp_path / f"run/model.ckpt-{step}/model.safetensors") for step in (1, 2))
    assert not torch.equal(before["shared.weight"], after["shared.weight"])
    gin.clear_config()
    assert (Model(tmp_path / "run").validation, Model(tmp_path / "run").variable_filter) == (None, None)


def test_the_latest_word_on_the_command_line_decides_a_feature(command, make_model, task, tmp_path):
    (tmp_path / "on.gin").write_text("Model.lora = @LoRA()\nLoRA.rank = 4\nValidation.every = 1\n")
    common = ["train", "--task", task, "--steps", 1, "--model_spec", make_model("base").export(), "--gin_file=on.gin"]
    off = ["--gin_param=Model.lora = None", "--gin_param=Model.validation = None"]
    command(*common, *off, "--model_dir=off")
    command(*common, *off, "--model_dir=flag", "--lora_rank=2")
    gin.clear_config()
    assert (Model("off").lora, Model("off").validation, Model("flag").lora.rank) == (None, None, 2)


class OwnObjective(ipu_t5.Objective):
    pass


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("learning_rate_schedule", [0.1, lambda step: 0.5]),
        ("variable_filter", lambda name: "decoder" in name),
        ("objective", OwnObjective()),
    ],
)
def test_resuming_without_a_setting_that_was_code_is_refused(make_model, task, tmp_path, name, code):
    make_model(**{name: code}).train(task, 1)
    reopened = Model(tmp_path / "run")
    assert reopened.predict(["red"], max_length=1) and reopened.batch_size == 4
    with pytest.raises(UserError, match=f"Pass {name} again"):
        reopened.train(task, 2)
    assert len(Model(tmp_path / "run", **{name: code}).train(task, 2)) == 1


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ([0.4, LinearWarmup(2), LinearDecay(0.5)], [0, 0.2, 0.4, 0.2]),
        ([0.4, LinearWarmup(0.5)], [0, 0.2, 0.4, 0.4]),
        (LinearDecayRate(0.4), [0.4, 0.3, 0.2, 0.1]),
        (LinearDecayRate(0.4, offset=9_998), [0.4, 0.4, 0.4, 0.2]),
        ([0.4, LinearWarmup(19_992, global_step=True)], [0.2] * 4),
        ([Noam(100, 0), TruncatedRsqrt(100)], [1e-4] * 4),
    ],
)
def test_a_schedule_counts_from_where_the_run_began(make_model, task, tmp_path, schedule, expected):
    class StopHalfway(ipu_t5.Callback):
        def on_step(self, run, record):
            if run.step == 9_998:
                run.stop()

    first = make_model(learning_rate_schedule=schedule, callbacks=[StopHalfway()]).train(task, 10_000, first_step=9_996)
    assert rates([*first, *Model(tmp_path / "run").train(task, 10_000)]) == pytest.approx(expected, rel=1e-3)


@gin.configurable
def bound_peak(step, peak):
    return peak


@gin.configurable
def bound_total(step, total_train_steps):
    return 1 / total_train_steps


@gin.configurable
def total_comes_last(step, peak, total_train_steps=None):
    return peak / total_train_steps


@pytest.mark.parametrize(
    ("bindings", "rate"),
    [
        (["@bound_peak", "bound_peak.peak = 0.25"], 0.25),
        (["@own/bound_peak", "own/bound_peak.peak = 0.25"], 0.25),
        (["@bound_total", "bound_total.total_train_steps = 8"], 0.125),
        (["@bound_total"], 0.5),
        (["@total_comes_last", "total_comes_last.peak = 0.5"], 0.25),
    ],
)
def test_a_schedules_bound_argument_is_never_overwritten(make_model, task, bindings, rate):
    ipu_t5.parse_gin(bindings=[f"Model.learning_rate_schedule = {bindings[0]}", *bindings[1:]])
    assert rates(make_model().train(task, 2)) == [rate] * 2


def test_nor_is_one_that_a_partial_holds(make_model, task):
    schedule = functools.partial(bound_total, total_train_steps=8)
    assert rates(make_model(learning_rate_schedule=schedule).train(task, 1)) == [0.125]


def test_a_bad_attribute_changes_nothing(make_model):
    model = make_model(model_spec=tiny.T5_1_1)
    with pytest.raises(UserError, match="batch_size"):
        model.batch_size = 0
    assert model.batch_size == 4
