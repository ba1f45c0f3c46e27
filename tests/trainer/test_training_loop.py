"""Callbacks, checkpoints, data and optimizers, on the CPU."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from transformers import trainer_utils

from ipu_t5 import UserError
from ipu_t5.trainer import IPUTrainer, IPUTrainingArguments
from tests.trainer import tiny_models
from tests.trainer.tiny_models import losses, saved_steps, weights

SAVING = {"save_strategy": "steps", "save_steps": 2}


class Noisy:
    """A random transform, which also notes what is read."""

    def __init__(self):
        self.examples, self.read = tiny_models.dataset("vit"), []

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        self.read.append(index)
        example = self.examples[index]
        return {**example, "pixel_values": example["pixel_values"] + random.random() + torch.rand(()), "id": "x"}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({**x, "pixel_values": x["pixel_values"] + random.random()} for x in tiny_models.dataset("vit"))


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []
        for name in (
            "train_begin",
            "epoch_begin",
            "step_begin",
            "step_end",
            "log",
            "evaluate",
            "save",
            "epoch_end",
            "train_end",
        ):
            setattr(
                self, f"on_{name}", lambda args, state, *_, name=name, **__: self.seen.append((name, state.global_step))
            )


def test_callbacks_get_the_events_that_transformers_sends(make, tmp_path):
    pytest.importorskip("accelerate")
    settings = {"eval_strategy": "epoch", "logging_steps": 2, "per_device_train_batch_size": 6, **SAVING}
    settings = {**tiny_models.ARGUMENTS, **settings, "gradient_accumulation_steps": 1}
    ours, theirs, data = Events(), Events(), tiny_models.dataset("vit")
    result = make("vit", callbacks=[ours], **settings).train()
    args = transformers.TrainingArguments(str(tmp_path / "theirs"), use_cpu=True, **settings)
    transformers.Trainer(
        tiny_models.model("vit"), args, train_dataset=data, eval_dataset=data, callbacks=[theirs]
    ).train()
    assert ours.seen == theirs.seen
    assert isinstance(result, trainer_utils.TrainOutput)


@pytest.mark.parametrize(
    "kind, changes, data",
    [
        ("t5", {"dropout_rate": 0.1}, lambda: tiny_models.dataset("t5")),
        ("vit", {"hidden_dropout_prob": 0.1}, Noisy),
        ("vit", {}, Stream),
        (
            "wav2vec2",
            {"apply_spec_augment": True, "mask_time_length": 2, "layerdrop": 0.3},
            lambda: tiny_models.dataset("wav2vec2"),
        ),
    ],
)
def test_resuming_is_exact(make, kind, changes, data):
    def run(name, checkpoint=None):
        trainer = make(
            kind, name, model=tiny_models.model(kind, **changes), train_dataset=data(), max_steps=6, **SAVING
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer

    whole = run("whole")
    resumed = run("resumed", f"{whole.args.output_dir}/checkpoint-4")
    assert losses(resumed) == losses(whole)
    assert torch.equal(weights(resumed.model), weights(whole.model))
    latest = trainer_utils.get_last_checkpoint(whole.args.output_dir)
    assert torch.equal(weights(type(whole.model).from_pretrained(latest)), weights(whole.model))
    assert torch.equal(weights(run("whole", True).model), weights(whole.model))
    assert not [path for path in Path(latest).iterdir() if path.suffix not in (".json", ".safetensors")]


def test_each_epoch_reads_every_example_in_a_new_order_and_workers_change_nothing(make):
    alone, helped = (make("vit", train_dataset=Noisy(), dataloader_num_workers=count) for count in (0, 1))
    alone.train(), helped.train()
    first, second = alone.train_dataset.read[-28:-14], alone.train_dataset.read[-14:]
    assert sorted(first) == sorted(second) == list(range(14)) and first != second
    assert losses(alone) == losses(helped)


def test_early_stopping_keeps_and_loads_the_best(make):
    scores, snapshots = iter([1, 3, 2, 2, 9]), []

    def score(_):
        snapshots.append(weights(trainer.model))
        return {"score": next(scores)}

    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 2}
    intervals = {"evaluation_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    trainer = make("vit", compute_metrics=score, callbacks=[transformers.EarlyStoppingCallback(2)], **best, **intervals)
    assert trainer.train().global_step == 4
    assert saved_steps(trainer) == [2, 4] and trainer.state.best_metric == 3
    assert torch.equal(weights(trainer.model), snapshots[1])
    trainer.create_model_card()
    assert "- Score: 3\n" in Path(trainer.args.output_dir, "README.md").read_text(encoding="utf-8")


def test_resuming_a_run_that_was_moved_or_has_lost_its_best(make, tmp_path, said):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, **SAVING}
    best.update(metric_for_best_model="score", compute_metrics=lambda _: {"score": 1})
    first = make("vit", max_steps=4, **best)
    first.train()
    (tmp_path / "run").rename(tmp_path / "moved")
    moved = make("vit", "moved", max_steps=5, **best)
    moved.train(True)
    assert torch.equal(weights(moved.model), weights(first.model))
    shutil.rmtree(tmp_path / "moved" / "checkpoint-2")
    bereft = make("vit", "moved", max_steps=6, **best)
    bereft.train(True)
    assert bereft.state.best_model_checkpoint.endswith("checkpoint-6")
    assert "is gone" in said() and "from a run of 4 steps" in said()


def test_model_init_starts_each_run_afresh(make):
    trainer = make("t5", model=None, model_init=lambda: tiny_models.model("t5"), max_steps=3)
    assert trainer.train().training_loss == trainer.train().training_loss


def test_a_mistyped_metric_loses_no_training(make):
    trainer = make("vit", eval_strategy="epoch", metric_for_best_model="acuracy")
    with pytest.raises(UserError, match="eval_loss"):
        trainer.train()
    assert saved_steps(trainer) == [3]


def test_bad_checkpoints_leave_the_model_alone(make, tmp_path):
    make("bert", "other").save_model()
    make("vit", "wider", model=tiny_models.model("vit", hidden_size=32)).save_model()
    trainer = make("vit")
    before = weights(trainer.model)
    for checkpoint, message in [(True, "no checkpoint in"), (tmp_path / "nowhere", "no checkpoint at")]:
        with pytest.raises(UserError, match=message):
            trainer.train(checkpoint)
    for name in ("other", "wider"):
        with pytest.raises(UserError, match="same model"):
            trainer.train(tmp_path / name)
    for name, text in [
        ("optimizer.json", "[]"),
        ("optimizer.safetensors", ""),
        ("trainer_state.json", '{"global_step": 1}'),
    ]:
        (tmp_path / "wider" / name).write_text(text)
    with pytest.raises(UserError, match="names no optimizer"):
        trainer.train(tmp_path / "wider")
    assert torch.equal(weights(trainer.model), before)


def test_the_users_optimizer_and_scheduler(make):
    def recipe(model):
        optimizer = torch.optim.AdamW(model.classifier.parameters(), 0.05, (0.8, 0.9), 1e-4, weight_decay=0.5)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    ours, theirs, data = tiny_models.model("vit"), tiny_models.model("vit"), tiny_models.dataset("vit", 6)
    make("vit", model=ours, train_dataset=data, optimizers=recipe(ours), max_grad_norm=0, max_steps=3).train()
    optimizer, scheduler = recipe(theirs)
    for _ in range(3):
        theirs(**transformers.default_data_collator(data)).loss.backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    torch.testing.assert_close(weights(ours), weights(theirs))
    assert all(parameter.requires_grad for parameter in ours.parameters())


def test_frozen_t5_weights_stay_and_a_second_call_starts_a_new_schedule(make):
    trainer = make("t5", max_steps=3, lamb=True)
    frozen = weights(trainer.model.encoder.requires_grad_(False))
    rates = []
    for _ in range(2):
        trainer.train()
        rates.append([entry["learning_rate"] for entry in trainer.state.log_history[:-1]])
    assert rates == [[0, 0.01, 0.005]] * 2
    assert torch.equal(weights(trainer.model.encoder), frozen)


def test_a_datasets_table_with_text_columns_and_float16_inputs(make, tmp_path):
    datasets = pytest.importorskip("datasets")
    examples = tiny_models.dataset("wav2vec2")
    columns = {
        "input_values": [x["input_values"].half().numpy() for x in examples],
        "label": [i % 3 for i in range(14)],
    }
    table = datasets.Dataset.from_dict({**columns, "path": ["a.wav"] * 14})

    def halves(rows):
        batch = transformers.default_data_collator(rows)
        return {**batch, "input_values": batch["input_values"].half()}

    trainer, plain = make("wav2vec2", train_dataset=table, data_collator=halves, fp32=False), make("wav2vec2")
    trainer.train(), plain.train()
    assert losses(trainer) == losses(plain)
    metrics = trainer.evaluate({"a": table, "b": examples})
    assert metrics["eval_a_loss"] == metrics["eval_b_loss"]
    trainer.save_metrics("eval", metrics), trainer.save_metrics("train", {"x": 1}), trainer.save_state()
    assert json.loads((tmp_path / "run" / "all_results.json").read_text()) == {**metrics, "x": 1}
    assert transformers.TrainerState.load_from_json(tmp_path / "run" / "trainer_state.json").global_step == 6


def test_a_plain_module(tmp_path):
    class Line(torch.nn.Linear):
        def forward(self, x, labels=None):
            y = super().forward(x)[:, 0]
            return (y,) if labels is None else ((y - labels).square().mean(), y)

    data = [{"x": torch.tensor([x / 4]), "labels": x / 2} for x in range(-4, 4)]
    args = IPUTrainingArguments(tmp_path, per_device_train_batch_size=8, learning_rate=0.3, max_steps=60)
    IPUTrainer(Line(1, 1), args=args, train_dataset=data).train()
    loaded = IPUTrainer(Line(1, 1), args=args, train_dataset=data)
    loaded.train(resume_from_checkpoint=True)
    assert loaded.predict([{"x": torch.tensor([1.0])}]).predictions == pytest.approx([2], abs=0.1)


def test_misuse_is_refused(make):
    class OwnStep(IPUTrainer):
        def training_step(self, model, inputs): ...

    t5 = tiny_models.dataset("t5")
    calls = {
        "never calls": lambda: OwnStep(tiny_models.model("vit")),
        "second argument": lambda: IPUTrainer(tiny_models.model("vit"), IPUTrainingArguments()),
        "train_dataset": make("vit", train_dataset=None).train,
        "eval_dataset": make("vit", eval_dataset=None, eval_strategy="epoch").train,
        "without fp16": make(
            "vit", train_dataset=[{"pixel_values": torch.full((3, 8, 8), torch.nan), "labels": 0}]
        ).train,
        "0 examples": make("vit", train_dataset=[]).train,
        "smaller batch": make("vit", per_device_train_batch_size=5, dataloader_drop_last=True).train,
        "max_steps": make("vit", train_dataset=Stream()).train,
        "no loss": make("vit", train_dataset=[{"pixel_values": torch.zeros(3, 8, 8)}]).train,
        "shifted right": make("t5", train_dataset=[{**x, "decoder_input_ids": x["labels"]} for x in t5]).train,
        "unbroken": make("t5", train_dataset=[{**x, "attention_mask": torch.arange(8) % 2} for x in t5]).train,
        "at most 1,024": lambda: make("t5", predict_with_generate=True).evaluate(num_beams=10**6),
        "no eval_dataset called": lambda: make("t5").evaluate("test"),
        "'compute_metrics'": lambda: IPUTrainer(compute_metric=len),
        "num_beams": lambda: make("t5", predict_with_generate=True).evaluate(num_beam=2),
    }
    for message, call in calls.items():
        with pytest.raises(UserError, match=message):
            call()


def test_a_model_that_is_changed_after_the_trainer_is_made(make):
    trainer = make("t5", max_steps=2)
    trainer.model = tiny_models.model("t5", d_ff=8).half()
    before = weights(trainer.model).float()
    trainer.train()
    assert not torch.equal(weights(trainer.model), before)


def test_a_loss_that_is_not_finite_names_the_trainers_arguments(make):
    model = tiny_models.model("bert")
    model.classifier.bias.data.fill_(float("nan"))
    with pytest.raises(UserError, match=r"loss at step 1 is nan.*fp32 on an IPU"):
        make("bert", model=model).train()


def test_arguments_without_effect_are_named(make, said):
    make("t5", max_steps=1).train()
    assert "no effect" not in said() and "Starting from the weights of the model as the script built it" in said()
    trainer = make("t5", max_steps=1, eval_steps=5, generation_num_beams=2)
    trainer.train(), trainer.evaluate(max_length=3)
    assert all(f"{name} has no effect" in said() for name in ("eval_steps", "generation_num_beams", "max_length"))


def test_gradient_checkpointing_runs_a_t5s_layers_again(make):
    calls, trainers = [], [make("t5", max_steps=2, gradient_checkpointing=flag) for flag in (False, True)]
    for trainer in trainers:
        calls.append([])
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: calls[-1].append(None)):
            trainer.train()
    assert len(calls[1]) > len(calls[0])
    torch.testing.assert_close(*(weights(trainer.model) for trainer in trainers))
