"""However `train` ends, its steps are saved, and a resume is the same run."""

import errno
import io
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from ipu_t5 import UserError
from ipu_t5.core.errors import NoMemoryError
from ipu_t5.core.logging import log
from ipu_t5.estimators.optimizer_step import OptimizerStep
from ipu_t5.estimators.pytorch.trainer import TorchTrainer
from ipu_t5.trainer import checkpoints, training_loop
from ipu_t5.training import checkpointing
from tests.trainer import tiny_models
from tests.trainer.tiny_models import saved_steps, weights

SAVING = {"save_strategy": "steps", "save_steps": 2}
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "score", "eval_strategy": "steps", **SAVING}


class Slip(Exception):
    pass


def slip():
    raise Slip


def sigterm():
    signal.raise_signal(signal.SIGTERM)


class At(transformers.TrainerCallback):
    """Acts at one event of one step."""

    def __init__(self, event, step, act=slip):
        setattr(self, event, lambda args, state, control, **_: (state.global_step == step and act()) or None)


def failing(function, call, act=slip):
    """The function, which acts before its call of that number."""
    calls = iter(range(1, 10**6))

    def wrapped(*given):
        if next(calls) == call:
            act()
        return function(*given)

    return wrapped


def score(result):
    return {"score": float(np.sin(1e3 * result.predictions.sum()))}


def history(trainer):
    """The log, less its timings."""
    entries = trainer.state.log_history[:-1]
    return [{name: x for name, x in each.items() if not name.endswith(("runtime", "second"))} for each in entries]


@pytest.fixture
def run(make):
    """Three epochs of three steps, with dropout, and logs that span steps."""

    def trainer(name="run", **settings):
        model = tiny_models.model("vit", hidden_dropout_prob=0.1)
        defaults = {"model": model, "num_train_epochs": 3, "logging_steps": 2, "compute_metrics": score}
        return make("vit", name, **{**defaults, **settings})

    return trainer


def check_resumes_exactly(run, error, faults, step, **settings):
    whole = run("whole", **settings)
    whole.train()
    with pytest.raises(error):
        run(**{**settings, **faults}).train()
    resumed = run(**settings)
    assert saved_steps(resumed)[-1] == step
    resumed.train(True)
    assert history(resumed) == history(whole)
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert resumed.state.best_metric == whole.state.best_metric


BY_EPOCH = {**BEST, "eval_strategy": "epoch", "save_strategy": "epoch"}


@pytest.mark.parametrize("settings", [BY_EPOCH, {**BEST, "eval_steps": 3, "save_steps": 6}], ids=["epoch", "steps"])
@pytest.mark.parametrize(
    "event, at, saved",
    [
        ("on_optimizer_step", 2, 3),
        ("on_step_end", 3, 3),
        ("on_log", 6, 6),
        ("on_prediction_step", 3, 3),
        ("on_evaluate", 9, 9),
        ("on_epoch_end", 6, 6),
        ("on_epoch_begin", 6, 6),
        ("on_step_begin", 4, 4),
        ("on_save", 3, 3),
    ],
)
def test_a_callbacks_error(run, settings, event, at, saved):
    check_resumes_exactly(run, Slip, {"callbacks": [At(event, at)]}, saved, **settings)


@pytest.mark.parametrize("event, step", [("on_step_end", 3), ("on_prediction_step", 6), ("on_evaluate", 9)])
def test_a_signal_leaves_evaluation_to_the_resume(run, event, step):
    check_resumes_exactly(run, SystemExit, {"callbacks": [At(event, step, sigterm)]}, step, **BY_EPOCH)


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGUSR1"])
def test_a_signal_saves_without_a_save_strategy(run, name):
    number = getattr(signal, name)
    previous = signal.signal(number, signal.SIG_DFL)
    try:
        faults = {"callbacks": [At("on_step_begin", 3, lambda: signal.raise_signal(number))]}
        check_resumes_exactly(run, (KeyboardInterrupt, SystemExit), faults, 4)
    finally:
        signal.signal(number, previous)


def test_loader_workers_outlive_a_signal_to_all_processes(run):
    def signal_self(rows):
        if torch.utils.data.get_worker_info():
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                os.kill(os.getpid(), number)
        return transformers.default_data_collator(rows)

    assert run(data_collator=signal_self, dataloader_num_workers=1, max_steps=3).train().global_step == 3


def test_an_error_in_the_metrics(run):
    check_resumes_exactly(run, Slip, {"compute_metrics": failing(score, 2)}, 6, **BY_EPOCH)


def test_an_error_in_the_collator(run):
    collator = failing(transformers.default_data_collator, 6)  # The first call makes a batch to plan with.
    check_resumes_exactly(run, Slip, {"data_collator": collator}, 4)


def test_an_error_in_a_pass_between_the_updates_of_one_step(run):
    model = tiny_models.model("vit", hidden_dropout_prob=0.1)
    model.register_forward_pre_hook(failing(lambda *_: None, 12))  # Of 6 passes in step 1, and 2 in step 2.
    settings = {"config": {"device_iterations": 2}}
    check_resumes_exactly(run, Slip, {"model": model}, 2, **settings)
    assert json.loads(Path(run().args.output_dir, "checkpoint-2/run_state.json").read_text())["updates_in_step"] == 1


def test_an_error_in_the_schedule_and_a_resume_by_the_same_trainer(run):
    def trainer(name, rate):
        model = tiny_models.model("vit")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        return run(name, model=model, optimizers=(optimizer, scheduler))

    whole, broken = trainer("whole", lambda step: 0.9**step), trainer("run", failing(lambda step: 0.9**step, 5))
    whole.train()
    with pytest.raises(Slip):
        broken.train()
    assert saved_steps(broken) == [4]
    broken.train(True)
    assert history(broken) == history(whole)


def test_an_error_at_the_very_end(run):
    trainer = run(callbacks=[At("on_train_end", 9)])
    with pytest.raises(Slip):
        trainer.train()
    assert saved_steps(trainer) == [9]


def test_an_epoch_that_a_callback_ends(run):
    class Shortens(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    faults = {"callbacks": [Shortens(), At("on_epoch_end", 2)]}
    check_resumes_exactly(run, Slip, faults, 2, callbacks=[Shortens()], eval_strategy="epoch")


def test_running_out_of_memory(run, monkeypatch):
    def no_memory():
        raise NoMemoryError("Use TorchEstimator(recompute=True).")

    monkeypatch.setattr(TorchTrainer, "_try_passes", failing(TorchTrainer._try_passes, 5, no_memory))
    trainer = run()
    with pytest.raises(UserError, match="gradient_checkpointing=True"):
        trainer.train()
    assert saved_steps(trainer) == [4]


def test_weights_that_are_half_updated_are_not_saved(run, monkeypatch):
    monkeypatch.setattr(OptimizerStep, "_unscale_and_clip", failing(OptimizerStep._unscale_and_clip, 4))
    trainer = run(**SAVING)
    with pytest.raises(Slip):
        trainer.train()
    assert saved_steps(trainer) == [2]


def test_a_bad_batch_is_told_from_diverged_weights(run):
    data = tiny_models.dataset("vit")
    data[-1]["pixel_values"] *= torch.nan
    bad = run(train_dataset=data, train_sampling_strategy="sequential")
    with pytest.raises(UserError, match=r"saved in .*checkpoint-2"):
        bad.train()
    diverged = run("diverged")
    diverged.add_callback(At("on_step_end", 2, lambda: diverged.model.classifier.weight.data.fill_(3e38) is None))
    with pytest.raises(UserError, match="without saving"):
        diverged.train()
    assert saved_steps(diverged) == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # The abandoned bar writes as it ends.
@pytest.mark.parametrize("disable_tqdm", [True, False])
def test_closed_streams_stop_nothing(run, monkeypatch, disable_tqdm):
    class Pipe(io.StringIO):
        is_broken = False

        def write(self, text):
            if self.is_broken:
                raise BrokenPipeError(errno.EPIPE, "Broken pipe")
            return len(text)

    pipe = Pipe()
    trainer = run(disable_tqdm=disable_tqdm, callbacks=[At("on_step_end", 1, lambda: setattr(pipe, "is_broken", True))])
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe), patch.setattr(sys, "stderr", pipe)
        assert trainer.train().global_step == 9
        trainer.log_metrics("eval", trainer.evaluate())
        trainer.save_model()
    pipe.is_broken = False
    (other := threading.Thread(target=log.info, args=["Another thread can still log."], daemon=True)).start()
    other.join(60)
    assert not other.is_alive()


@pytest.mark.parametrize("strategy, expected", [("epoch", [[1], [2], [3], [3, 4], [3, 5]]), ("no", [[]] * 5)])
def test_the_clock_keeps_one_checkpoint(run, monkeypatch, strategy, expected):
    monkeypatch.setattr(checkpointing.SaveClock, "is_due", lambda self: True)
    seen = []

    class Watches(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            seen.append(saved_steps(trainer))

    trainer = run(save_strategy=strategy, callbacks=[Watches()], max_steps=6)
    trainer.train()
    assert seen[1:] == expected
    assert saved_steps(trainer) == ([3, 6] if strategy == "epoch" else [])


def test_early_stopping_goes_on_counting_and_stays_stopped(run):
    def trainer(patience=3, *others):
        callbacks = [transformers.EarlyStoppingCallback(patience), *others]
        return run(compute_metrics=lambda _: {"score": 1}, callbacks=callbacks, eval_steps=2, **BEST)

    with pytest.raises(Slip):
        trainer(3, At("on_evaluate", 6)).train()
    assert [trainer(patience).train(True).global_step for patience in (3, 3, 9)] == [8, 8, 9]


def test_metrics_that_json_lacks_are_saved(run):
    trainer = run(compute_metrics=lambda _: {"f1": np.ones(2), "by": {np.int64(1): 2}}, max_steps=2, **SAVING)
    trainer.args.eval_on_start = True
    trainer.train()
    state = transformers.TrainerState.load_from_json(f"{trainer.args.output_dir}/checkpoint-2/trainer_state.json")
    assert (state.log_history[0]["eval_f1"], state.log_history[0]["eval_by"]) == ([1, 1], {"1": 2})


def test_what_cannot_be_saved_is_refused_before_the_first_step(make, tmp_path):
    class Processor:
        def save_pretrained(self, folder):
            raise TypeError("not serializable")

    class Stateful(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
        def state(self):
            return {"attributes": {"seen": {1}}}

    model = tiny_models.model("t5")
    model.generation_config.temperature = 0.7
    cases = {"temperature": {"model": model}, "serializable": {"processing_class": Processor()}}
    for message, settings in {**cases, "Stateful's state": {"callbacks": [Stateful()]}}.items():
        trainer = make("t5", **settings)
        with pytest.raises(UserError, match=message):
            trainer.train()
        assert trainer.state.global_step == 0
    assert [path.name for path in (tmp_path / "run").iterdir()] == [".training.lock"]


def test_a_full_disk_is_named_and_leaves_the_earlier_checkpoints(run, monkeypatch, tmp_path):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(training_loop, "write_optimizer", failing(checkpoints.write_optimizer, 2, full))
    with pytest.raises(UserError, match=f"step 4 in {tmp_path}.*No space left"):
        run(save_total_limit=1, **SAVING).train()
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [".training.lock", "checkpoint-2"]


def test_what_a_killed_trainer_left_is_cleared_or_put_back(run, tmp_path):
    run(max_steps=2, **SAVING).train()
    (tmp_path / "run/checkpoint-2").rename(tmp_path / "run/.replaced-checkpoint-2")
    (tmp_path / "run/.incomplete-checkpoint-2").mkdir()
    assert run(max_steps=3).train(True).global_step == 3
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == [".training.lock", "checkpoint-2"]


def test_a_second_trainer_is_refused(run):
    def second():
        with pytest.raises(UserError, match=r"Another trainer.*output_dir"):
            run(overwrite_output_dir=True).train()

    trainer = run(callbacks=[At("on_step_end", 3, second)], max_steps=4, **SAVING)
    trainer.train()
    assert saved_steps(trainer) == [2, 4]


def test_an_earlier_run_is_deleted_only_on_request(run):
    first = run(max_steps=4, **SAVING)
    first.train()
    other = run("other", max_steps=2, **SAVING)
    other.train()
    for checkpoint in (None, f"{other.args.output_dir}/checkpoint-2"):
        with pytest.raises(UserError, match=r"earlier run.*checkpoint-4.*overwrite_output_dir"):
            run(**SAVING).train(checkpoint)
    assert saved_steps(first) == [2, 4]
    run(max_steps=1, overwrite_output_dir=True, save_strategy="epoch").train()
    assert saved_steps(first) == [1]


def test_going_back_or_training_again_sets_checkpoints_aside(run, tmp_path):
    run(max_steps=6, **SAVING).train()
    before = (tmp_path / "run/checkpoint-6/model.safetensors").read_bytes()
    trainer = run(max_steps=3, save_strategy="epoch", resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
    trainer.train()
    assert saved_steps(trainer) == [2, 3]
    assert (tmp_path / "run/earlier-checkpoint-6/model.safetensors").read_bytes() == before
    trainer.train(False)
    assert saved_steps(trainer) == [3]
    assert sorted(path.name[-1] for path in (tmp_path / "run").glob("earlier-*")) == ["2", "3", "4", "6"]


@pytest.mark.parametrize("has_run_ids", [True, False])
def test_the_latest_of_two_runs_is_not_guessed(run, tmp_path, has_run_ids):
    run(max_steps=4, save_strategy="steps").train()
    run("other", max_steps=2, save_strategy="steps").train()
    (tmp_path / "other/checkpoint-2").rename(tmp_path / "run/checkpoint-2")
    for path in () if has_run_ids else tmp_path.glob("run/*/run_state.json"):
        path.unlink()
    with pytest.raises(UserError, match="more than one run"):
        run().train(True)


def zero_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize(
    "name, damage",
    [
        ("model.safetensors", zero_half),
        ("optimizer.safetensors", zero_half),
        ("run_state.json", zero_half),
        ("optimizer.json", Path.unlink),
        ("trainer_state.json", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_is_refused_or_passed_over(run, tmp_path, name, damage):
    whole = run(max_steps=4, **SAVING)
    whole.train()
    damage(tmp_path / "run/checkpoint-4" / name)
    resumed = run(max_steps=4, **SAVING)
    with pytest.raises(UserError, match=f"damaged: {name}"):
        resumed.train(tmp_path / "run/checkpoint-4")
    resumed.train(True)
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert (tmp_path / "run/damaged-checkpoint-4").is_dir()


@pytest.mark.parametrize("name", ["trainer_state.json", "optimizer.json"])
def test_an_incomplete_checkpoint_without_checksums(run, tmp_path, name):
    run(max_steps=2, **SAVING).train()
    for each in ("run_state.json", name):
        (tmp_path / "run/checkpoint-2" / each).unlink()
    with pytest.raises(UserError, match=f"damaged: {name}"):
        run().train(True)


def test_a_damaged_best_is_not_loaded(run, tmp_path):
    damages = At("on_step_end", 3, lambda: zero_half(tmp_path / "run/checkpoint-2/model.safetensors"))
    trainer = run(compute_metrics=lambda _: {"score": 1}, callbacks=[damages], max_steps=4, eval_steps=2, **BEST)
    with pytest.raises(UserError, match="checkpoint-2 is damaged"):
        trainer.train()


def test_other_starting_weights_are_refused(run, tmp_path):
    def loaded(folder):
        return transformers.ViTForImageClassification.from_pretrained(tmp_path / folder)

    base = tiny_models.model("vit")
    base.save_pretrained(tmp_path / "base")
    type(base)(base.config).save_pretrained(tmp_path / "other")
    first = run(model=loaded("base"), max_steps=2, **SAVING)
    first.train()
    with pytest.raises(UserError, match=r"began from base.*other"):
        run(model=loaded("other")).train(True)
    (tmp_path / "base").rename(tmp_path / "moved")
    new_head = loaded("moved")
    torch.nn.init.normal_(new_head.classifier.weight)
    for model in (new_head, loaded("run/checkpoint-2"), first.model):
        assert run(model=model, max_steps=3).train(True).global_step == 3


@pytest.mark.parametrize(
    "change, has_run_state",
    [
        ({"metric_for_best_model": "other"}, True),
        ({"greater_is_better": False}, True),
        ({"eval_dataset": tiny_models.dataset("vit", 8)[:7]}, True),
        ({"metric_for_best_model": "other"}, False),
        ({"greater_is_better": False}, False),
    ],
)
def test_a_best_score_that_does_not_compare(run, tmp_path, said, change, has_run_state):
    def trainer(scores, **settings):
        def metrics(_):
            value = next(scores)
            return {"score": value, "other": value + 1}

        return run(compute_metrics=metrics, eval_steps=2, save_total_limit=1, **{**BEST, **settings})

    trainer(iter([5, 4]), max_steps=4).train()
    for path in () if has_run_state else tmp_path.glob("run/*/run_state.json"):
        path.unlink()
    resumed = trainer(iter([9, 9] if "greater_is_better" in change else [1, 1]), max_steps=8, **change)
    resumed.train(True)
    assert resumed.state.best_model_checkpoint.endswith("checkpoint-6")
    assert saved_steps(resumed) == [2, 6, 8]
    assert next(iter(change)) in said()


def test_another_batch_size_for_evaluation_keeps_the_best(run, said):
    settings = {"compute_metrics": lambda _: {"score": 1}, "eval_steps": 2, "max_steps": 4, **BEST}
    with pytest.raises(Slip):
        run(callbacks=[At("on_step_end", 3)], **settings).train()
    resumed = run(per_device_eval_batch_size=5, **settings)
    resumed.train(True)
    assert resumed.state.best_model_checkpoint.endswith("checkpoint-2")
    assert "WARNING" not in said()


def draws(rows):
    batch = transformers.default_data_collator(rows)
    if "pixel_values" in batch:
        batch["pixel_values"] += random.random() + np.random.rand() + torch.rand(())
    return batch


def test_the_users_generators_are_left_alone(make):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2], torch.get_rng_state()

    for kind, changes in (("vit", {"hidden_dropout_prob": 0.1}), ("wav2vec2", {"layerdrop": 0.3}), ("t5", {})):
        settings = {"data_collator": draws, "max_steps": 2, "eval_strategy": "epoch", "save_strategy": "best"}
        template = make(kind, kind, predict_with_generate=kind == "t5", **settings)
        data = {"train_dataset": template.train_dataset, "eval_dataset": template.eval_dataset}
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        *before, tensor = states()
        trainer = type(template)(
            model_init=lambda: tiny_models.model(kind, **changes),  # noqa: B023
            args=template.args,
            data_collator=draws,
            **data,
        )
        trainer.train()
        trainer.predict(
            trainer.eval_dataset, **({"do_sample": True, "typical_p": 0.5, "max_new_tokens": 3} if kind == "t5" else {})
        )
        assert list(states()[:3]) == before and torch.equal(states()[3], tensor)


def test_trainers_on_threads_reach_the_weights_that_each_would_alone(make):
    def trainers(place):
        kinds = {"vit": {"hidden_dropout_prob": 0.1}, "t5": {"dropout_rate": 0.1}, "wav2vec2": {"layerdrop": 0.3}}
        return [
            make(kind, f"{place}/{kind}", model=tiny_models.model(kind, **changes), data_collator=draws)
            for kind, changes in kinds.items()
        ]

    alone, together = trainers("alone"), trainers("together")
    threads = [threading.Thread(target=trainer.train) for trainer in together]
    [trainer.train() for trainer in alone], [thread.start() for thread in threads], [each.join() for each in threads]
    for one, other in zip(alone, together):
        assert torch.equal(weights(one.model), weights(other.model))


def test_overwriting_waits_for_a_step_and_a_resume_deletes_nothing(run, tmp_path):
    run(max_steps=4, **SAVING).train()
    run(max_steps=3, overwrite_output_dir=True, **SAVING).train(tmp_path / "run/checkpoint-2")
    with pytest.raises(Slip):
        run(overwrite_output_dir=True, callbacks=[At("on_step_begin", 0)]).train()
    kept = sorted(path.name for path in (tmp_path / "run").glob("*checkpoint*"))
    assert kept == [f"earlier-checkpoint-{step}" for step in (2, 3, 4)]


def test_a_resume_with_fewer_layers_is_refused_and_other_examples_are_named(run, said):
    run(max_steps=2, **SAVING).train()
    with pytest.raises(UserError, match=r"checkpoint-2 has .*layers?\.1\..*, and the model doesn't"):
        run(model=tiny_models.model("vit", num_hidden_layers=1)).train(True)
    run(max_steps=3).train(True)
    assert "first examples" not in said()
    run(max_steps=3, train_dataset=tiny_models.dataset("vit")[::-1]).train(True)
    assert "first examples aren't those" in said()


@pytest.mark.parametrize("is_wrapped", [True, False], ids=["get_peft_model", "add_adapter"])
def test_a_model_with_an_adapter_resumes(run, tmp_path, is_wrapped):
    peft = pytest.importorskip("peft")

    def adapted(base="base"):
        model = transformers.ViTForImageClassification.from_pretrained(tmp_path / base)
        config = peft.LoraConfig(r=2, target_modules="all-linear")
        torch.manual_seed(0)
        if is_wrapped:
            return peft.get_peft_model(model, config)
        model.add_adapter(config)
        return model

    base = tiny_models.model("vit")
    base.save_pretrained(tmp_path / "base")
    type(base)(base.config).save_pretrained(tmp_path / "other")
    settings = {"max_steps": 4, "eval_steps": 2, **BEST, "metric_for_best_model": "loss"}
    whole = run("whole", model=adapted(), **settings)
    whole.train()
    with pytest.raises(Slip):
        run(model=adapted(), callbacks=[At("on_step_end", 3)], **settings).train()
    with pytest.raises(UserError, match="began from base"):
        run(model=adapted("other"), **settings).train(True)
    resumed = run(model=adapted(), **settings)
    resumed.train(True)
    assert torch.equal(weights(resumed.model), weights(whole.model))

    best = Path(whole.state.best_model_checkpoint)
    pixels = torch.ones(1, 3, 8, 8)
    assert torch.allclose(type(base).from_pretrained(best)(pixels).logits, whole.model.eval()(pixels).logits, atol=1e-6)
    for name in ("model.safetensors", "run_state.json"):  # As Transformers' `Trainer` leaves it.
        (best / name).unlink()
    from_adapter = run("from_adapter", model=adapted(), max_steps=1)
    from_adapter.train(best)
    assert torch.equal(weights(from_adapter.model), weights(whole.model))
