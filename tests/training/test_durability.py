"""Nothing that befalls a run loses its work: signals, kills, failed writes, damage, NaNs, or another trainer."""

import errno
import json
import math
import multiprocessing
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import filelock
import pytest
import torch

import ipu_t5
from ipu_t5 import Model, UserError
from ipu_t5.checkpoints import run_lock, weights
from ipu_t5.checkpoints.manager import CheckpointManager
from ipu_t5.models.losses import SummedLoss
from tests import tiny
from tests.conftest import ROOT
from tests.runs import At, steps_in, weights_at


def assert_same_weights(first, second, step):
    torch.testing.assert_close(weights_at(first, step), weights_at(second, step), atol=0, rtol=0)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sabotage(monkeypatch, fault):
    """Passes each training loss through `fault(loss, features, the number of the pass)`."""
    forward, passes = SummedLoss.forward, []

    def faulty(self, **features):
        passes.append(len(features.get("lengths", features["encoder_input_tokens"])))
        return fault(forward(self, **features), passes[-1], len(passes))

    monkeypatch.setattr(SummedLoss, "forward", faulty)
    return passes


def nan_loss(loss):
    return loss + math.nan  # Its gradient is finite.


def nan_gradient(loss):
    loss.register_hook(lambda gradient: gradient * math.nan)
    return loss


@pytest.mark.slow
def test_a_killed_run_ends_as_an_unbroken_one(run_python):
    printed = run_python(ROOT / "benchmarks" / "kills.py", "--kills", 5).stdout
    assert printed.startswith("5 kills") and "in a prune" in printed and "in a save" in printed


@pytest.mark.parametrize(
    ("signals", "raised", "saved"),
    [
        ([signal.SIGINT], KeyboardInterrupt, [0, 2]),  # A notebook's interrupt is this signal too.
        ([signal.SIGTERM] * 2, SystemExit, [0, 2]),
        ([signal.SIGINT] * 2, KeyboardInterrupt, [0]),
    ],
)
def test_a_signal_waits_for_the_step_to_be_saved(make_model, task, monkeypatch, usual_signals, signals, raised, saved):
    def send(loss, rows, count):
        for number in signals if count == 2 else ():
            signal.raise_signal(number)
        return loss

    sabotage(monkeypatch, send)
    model, whole = make_model(), make_model("whole")
    with pytest.raises(raised) as caught:
        model.train(task, 3)
    assert steps_in(model) == saved and getattr(caught.value, "code", 143) == 143
    model.train(task, 3)
    whole.train(task, 3)
    assert_same_weights(model, whole, 3)


def test_the_scripts_own_handler_runs_after_the_save(make_model, task):
    model, seen = make_model(callbacks=[At(1, lambda run: signal.raise_signal(signal.SIGTERM))]), []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(steps_in(model)))
    try:
        assert len(model.train(task, 5)) == 1 and seen == [[0, 1]]
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_write_that_the_system_refuses_keeps_every_checkpoint(make_model, task):
    model = make_model(keep_checkpoint_max=1)
    model.train(task, 1)
    before, names = contents(model.model_dir / "model.ckpt-1"), set(model.model_dir.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model.callbacks = [At(2, lambda run: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1])))]
    try:
        with pytest.raises(UserError, match=r"Can't save step 2 .*too large.*latest is at step 1.*GB free"):
            model.train(task, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(model.model_dir / "model.ckpt-1") == before and set(model.model_dir.iterdir()) == names
    assert len(make_model().train(task, 2)) == 1


def test_a_disk_that_is_found_full_only_on_flushing_keeps_them_too(make_model, task, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = make_model(keep_checkpoint_max=1, callbacks=[At(1, lambda run: monkeypatch.setattr(os, "fsync", full))])
    with pytest.raises(UserError, match=r"Can't save step 1 .*No space left on device"):
        model.train(task, 1)
    assert steps_in(model) == [0]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)


def test_a_damaged_newest_checkpoint_is_set_aside_and_made_again(make_model, task, capsys):
    model = make_model(save_checkpoints_steps=1)
    model.train(task, 2)
    newest, expected = model.model_dir / "model.ckpt-2", weights_at(model, 2)
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    damages = [
        ("model.safetensors", flip_a_bit),
        ("optimizer.safetensors", lambda path: os.truncate(path, 100)),
        ("spiece.model", Path.unlink),
        ("training_state.json", lambda path: path.write_text(path.read_text().replace('"offset": 8', '"offset": 9'))),
        ("training_state.json", lambda path: os.truncate(path, 100)),
        ("training_state.json", Path.unlink),
        ("training_state.json", lambda path: [each.unlink() for each in (path, newest / "optimizer.safetensors")]),
    ]
    for count, (name, damage) in enumerate(damages, start=1):
        damage(newest / name)
        damaged = contents(newest)
        assert [record["step"] for record in model.train(task, 2)] == [2]
        aside = "damaged-model.ckpt-2" + f".{count}" * (count > 1)
        assert f"set aside as {aside}," in capsys.readouterr().err and contents(model.model_dir / aside) == damaged
        torch.testing.assert_close(weights_at(model, 2), expected, atol=0, rtol=0)


def test_readers_refuse_damaged_weights_and_change_nothing(make_model, task, capsys):
    model = make_model(save_checkpoints_steps=1)
    model.train(task, 2)
    flip_a_bit(model.model_dir / "model.ckpt-2" / "model.safetensors")
    (model.model_dir / "model.ckpt-1" / "optimizer.safetensors").unlink()  # Inference doesn't need it.
    for wanted, found in [(1, [1]), ("all", [0, 1])]:
        assert [result["step"] for result in model.eval(task, wanted, max_length=1)] == found
    assert "model.safetensors doesn't match its checksum" in capsys.readouterr().err
    for latest in ({}, {"checkpoint_steps": -1}):
        with pytest.raises(UserError, match=r"ckpt-2 is damaged.* ask for step 1"):
            model.predict(["red"], **latest)
    with pytest.raises(UserError, match="ckpt-2 is damaged"):
        model.export(checkpoint_step=2)
    with pytest.raises(UserError, match="ckpt-2 is damaged"):
        make_model("other", model.model_dir / "model.ckpt-2").predict(["red"])

    shutil.rmtree(model.model_dir / "model.ckpt-0")
    with pytest.raises(UserError, match="ckpt-2 is damaged"):  # With none to resume from, it doesn't start afresh.
        model.train(task, 3)
    assert steps_in(model) == [1, 2]


def test_a_newer_format_is_refused_and_not_taken_for_damage(make_model, task):
    model = make_model()
    model.train(task, 1)
    path = model.model_dir / "model.ckpt-1" / "training_state.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 3}))
    before = contents(model.model_dir)
    for call in (lambda: model.train(task, 2), lambda: model.predict(["red"]), model.export):
        with pytest.raises(UserError, match=r"of format 3, and this release reads .* format 2\. Upgrade ipu_t5"):
            call()
    assert contents(model.model_dir) == before


@pytest.mark.parametrize(
    ("fault", "finding"), [(nan_loss, "loss at step 3 is nan"), (nan_gradient, "gradient at step 3")]
)
def test_a_bad_batch_never_reaches_the_weights_and_costs_no_steps(make_model, task, monkeypatch, fault, finding):
    model, clean = make_model(), make_model("clean")
    clean.train(task, 2)
    sabotage(monkeypatch, lambda loss, rows, count: fault(loss) if count == 3 else loss)
    with pytest.raises(UserError, match=f"{finding}.* saved at step 2.*lower learning rate"):
        model.train(task, 9)
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert len({(each.model_dir / "model.ckpt-2" / name).read_bytes() for each in (model, clean)}) == 1
    assert len(model.train(task, 4)) == 2


def test_a_bad_batch_right_after_a_checkpoint_is_skipped_too(make_model, task, monkeypatch):
    sizes = [record["tokens"] for record in make_model("clean").train(task, 5)]
    sabotage(monkeypatch, lambda loss, rows, count: nan_loss(loss) if count in (2, 3) else loss)
    model = make_model(save_checkpoints_steps=1)
    for _ in range(2):
        with pytest.raises(UserError, match=r"loss at step 2 is nan.*go on from the next batch"):
            model.train(task, 3)
    assert [record["tokens"] for record in model.train(task, 3)] == sizes[3:] != sizes[1:3]


def test_a_file_that_the_disk_cant_read_is_damage(make_model, task, monkeypatch, capsys):
    model, open_file = make_model(save_checkpoints_steps=1), Path.open
    model.train(task, 2)

    def failing(path, *arguments, **options):
        if path.parts[-2:] == ("model.ckpt-2", "optimizer.safetensors"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", failing)
    assert len(model.train(task, 2)) == 1 and "can't read optimizer.safetensors" in capsys.readouterr().err


def test_running_out_of_memory_retries_with_smaller_micro_batches(make_model, task, monkeypatch, capsys):
    def holding(most):
        def run_out(gradient):
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

        def fault(loss, rows, count):
            if rows > most or count == 3:  # The third comes when some gradients have been summed already.
                loss.register_hook(run_out)
            return loss

        return fault

    def on_cpu(**settings):
        return {"batch_size": 8, "dropout_rate": 0.1, "estimator": ipu_t5.TorchEstimator("cpu", "float32", **settings)}

    small = make_model("small", **on_cpu(micro_batch_size=2))
    small.train(task, 2)
    with monkeypatch.context() as patch:
        passes = sabotage(patch, holding(4))
        for steps in (1, 2):  # The second call remembers.
            model = make_model(**on_cpu(micro_batch_size=8))
            model.train(task, steps)
    assert passes == [8, 4, 4, *[2] * 8] and "in 4 micro-batches instead of 2" in capsys.readouterr().err
    assert_same_weights(model, small, 2)

    for layout in ("flat", "rows"):
        with monkeypatch.context() as patch:
            passes = sabotage(patch, holding(1))
            assert make_model(layout, **on_cpu(layout=layout)).train(task, 1)[0]["examples"] == 8
        assert passes[0] == 8 and passes[-8:] == [1] * 8
    model = make_model(**on_cpu(), callbacks=[At(3, lambda run: sabotage(monkeypatch, holding(0)))])
    with pytest.raises(UserError, match=r"at step 4, even with the smallest.*recompute=True.*Step 3 is saved"):
        model.train(task, 9)
    assert steps_in(model)[-1] == 3


@pytest.mark.parametrize("is_new", [True, False])
def test_a_second_trainer_is_refused_and_readers_are_not(make_model, task, is_new):
    def intrude(run):
        before = contents(run.model_dir)
        with pytest.raises(UserError, match="Another trainer is at work"):
            make_model().train(task, 9)
        assert contents(run.model_dir) == before and len(make_model().predict(["red"], max_length=1)) == 1

    make_model().train(task, 0 if is_new else 1)
    assert make_model(callbacks=[At(2, intrude)]).train(task, 2)
    assert make_model().train(task, 3)


def test_a_trainer_that_was_overtaken_as_it_started_is_refused(make_model, task):
    def schedule(step):  # It is first asked after the model is loaded, and before anything is written.
        make_model().train(task, 1)
        return 0.1

    with pytest.raises(UserError, match="has just begun a run"):
        make_model(learning_rate_schedule=schedule).train(task, 5)


def _hold(folder, pipe):
    with run_lock.locked(folder):
        pipe.send("held")
        signal.pause()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_trainer_leaves_no_lock(tmp_path):
    ours, theirs = multiprocessing.Pipe()
    holder = multiprocessing.get_context("fork").Process(target=_hold, args=(tmp_path, theirs), daemon=True)
    holder.start()
    try:
        assert ours.poll(60)
        with pytest.raises(UserError, match="Another trainer"), run_lock.locked(tmp_path):
            pass
    finally:
        holder.kill()
        holder.join()
    with run_lock.locked(tmp_path):
        pass


@pytest.mark.parametrize("error", [NotImplementedError("no flock"), OSError(errno.ENOLCK, "No locks available")])
def test_a_disk_without_locks_still_trains_and_so_does_a_thread(make_model, task, monkeypatch, capsys, error):
    def unsupported(self):
        raise error

    monkeypatch.setattr(filelock.FileLock, "acquire", unsupported)
    model = make_model()
    thread = threading.Thread(target=model.train, args=(task, 1))
    thread.start()
    thread.join()
    assert steps_in(model) == [0, 1] and "Can't lock" in capsys.readouterr().err


@pytest.mark.parametrize("wanted", [None, -1])
def test_an_evaluator_outlasts_the_pruning_of_what_it_is_reading(make_model, task, monkeypatch, capsys, wanted):
    trainer, read_tensors = make_model(save_checkpoints_steps=1), weights.read_tensors
    trainer.train(task, 2)
    to_come = (trainer.model_dir / "model.ckpt-2").rename(trainer.model_dir / "to come")

    def pruned_first(path):
        if path.parent.name == "model.ckpt-1":
            to_come.rename(trainer.model_dir / "model.ckpt-2")
            CheckpointManager(trainer.model_dir).prune(1)
        return read_tensors(path)

    monkeypatch.setattr(weights, "read_tensors", pruned_first)
    assert [result["step"] for result in Model(trainer.model_dir).eval(task, wanted, timeout=0, max_length=1)] == [2]
    assert "Passing over step 1" in capsys.readouterr().err


def test_an_exports_card_outlasts_the_pruning_of_its_checkpoint(make_model, task, monkeypatch):
    model, write_network = make_model(), weights.write_network
    model.train(task, 1)

    def pruned_meanwhile(*arguments):
        shutil.rmtree(model.model_dir / "model.ckpt-1")
        write_network(*arguments)

    monkeypatch.setattr(weights, "write_network", pruned_meanwhile)
    assert "at step 1 of a run trained on `words`" in Path(model.export(), "README.md").read_text()


def test_a_reader_always_finds_a_latest_checkpoint_while_a_run_prunes(tmp_path):
    run = CheckpointManager(tmp_path)

    def save(steps):
        for step in steps:
            with run.writing(step, {}) as folder:
                (folder / "config.json").write_text("{}")
            run.prune(1)

    save([0])
    writer = threading.Thread(target=save, args=(range(1, 40),))
    writer.start()
    seen = [run.latest().step]
    while writer.is_alive():
        seen.append(run.latest().step)
    assert seen == sorted(seen) and run.latest().step == 39


def test_resuming_says_what_changed_and_what_follows(make_model, task, capsys):
    make_model().train(task, 1)
    capsys.readouterr()
    make_model(save_checkpoints_steps=7).train(task, 2)
    assert "Warning" not in capsys.readouterr().err
    ipu_t5.add_task(task, {"train": tiny.pairs(90)})
    make_model(batch_size=6, optimizer=ipu_t5.Adafactor(beta1=0.9), learning_rate_schedule=0.01).train(task, 3)
    said = capsys.readouterr().err
    assert "batch_size was 4, and is now 6. The data goes on from the same place" in said
    assert "beta1=0.9" in said and "It goes on from its saved state" in said
    assert "learning_rate_schedule was the default, and is now 0.01" in said and "data of 'words' has changed" in said
