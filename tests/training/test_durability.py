"""Nothing that befalls a run loses its work: signals, kills, failed writes, damage, NaNs, or another trainer."""

import errno
import io
import json
import math
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
import types
from pathlib import Path

import filelock
import pytest
import torch

import ipu_t5
from ipu_t5 import Model, UserError
from ipu_t5.checkpoints import prune_lock, run_lock, tokenizer_files, weights
from ipu_t5.checkpoints.manager import CheckpointManager
from ipu_t5.inference.loading import CheckpointReader
from ipu_t5.models.losses import SummedLoss
from ipu_t5.optim.multi_tensor import MultiTensorOptimizer
from ipu_t5.training import checkpointing, interrupts
from tests import seqio_tasks, tiny
from tests.conftest import ROOT
from tests.runs import At, Scripted, scripted_model, steps_in, weights_at

OTHER_SIGNALS = [signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU]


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
        ([signal.SIGINT] * 2, KeyboardInterrupt, [0, 2]),  # As from `timeout`, which passes on what the group got.
        ([signal.SIGINT, "later", signal.SIGINT], KeyboardInterrupt, [0]),
        *(([number], SystemExit, [0, 2]) for number in OTHER_SIGNALS),
    ],
)
def test_a_signal_waits_for_the_step_to_be_saved(make_model, task, monkeypatch, usual_signals, signals, raised, saved):
    def send(loss, rows, count):
        for number in signals if count == 2 else ():
            if number == "later":
                monkeypatch.setattr(interrupts, "_ECHO_SECONDS", -1)
            else:
                signal.raise_signal(number)
        return loss

    monkeypatch.setattr(interrupts, "_ECHO_SECONDS", 60)
    sabotage(monkeypatch, send)
    model, whole = make_model(), make_model("whole")
    with pytest.raises(raised) as caught:
        model.train(task, 3)
    assert steps_in(model) == saved and (raised is KeyboardInterrupt or caught.value.code == 128 + signals[0])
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


def test_a_scripts_handler_decides_what_its_own_signal_means(make_model, task, monkeypatch, usual_signals):
    heard = []

    def handler(number, frame):
        heard.append(number)
        if len(heard) == 2:
            sys.exit(7)

    sabotage(monkeypatch, lambda loss, rows, count: (count % 2 or signal.raise_signal(signal.SIGUSR1), loss)[1])
    model = make_model()
    signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(SystemExit, match="7"):
        model.train(task, 9)
    assert steps_in(model) == [0, 4] and signal.signal(signal.SIGUSR1, signal.SIG_DFL) is handler


@pytest.mark.parametrize("stream", ["broken pipe", "closed", "none"])
def test_a_run_whose_output_has_gone_still_saves(make_model, task, monkeypatch, usual_signals, stream):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as gone:
        if stream == "closed":
            gone.close()
        monkeypatch.setattr(sys, "stderr", None if stream == "none" else gone)
        model = make_model(callbacks=[At(2, lambda run: signal.raise_signal(signal.SIGINT))])
        with pytest.raises(KeyboardInterrupt):
            model.train(task, 9)
        monkeypatch.undo()
    assert steps_in(model) == [0, 2]


@pytest.mark.parametrize("error", [KeyError("slip"), MemoryError(), SystemExit(3)], ids=repr)
@pytest.mark.parametrize("source", ["schedule", "objective", "pass", "callback"])
def test_an_error_between_steps_costs_none(make_model, task, monkeypatch, source, error):
    failing = {source}

    def fail(place, is_due):
        if place in failing and is_due:
            failing.clear()
            raise error

    class Preparing(ipu_t5.Objective):
        def prepare(self, batch, predictor):
            fail("objective", len(passes) == 2)
            return batch

    passes = sabotage(monkeypatch, lambda loss, rows, count: fail("pass", count == 3) or loss)
    settings = {
        "learning_rate_schedule": lambda step: fail("schedule", step == 2) or 0.01,
        "objective": Preparing(),
        "callbacks": [At(2, lambda run: fail("callback", True))],
    }
    model, whole = make_model(**settings), make_model("whole", **settings)
    with pytest.raises(type(error)) as caught:
        model.train(task, 4)
    assert caught.value is error and steps_in(model) == [0, 2]
    assert len(model.train(task, 4)) == 2
    whole.train(task, 4)
    assert_same_weights(model, whole, 4)


def test_an_error_in_the_data_costs_no_steps(make_model, pieces):
    def rows():
        yield from tiny.pairs(40)
        if model.model_dir.exists():
            raise OSError("The share has gone.")

    source = seqio_tasks.from_generator(type("Rows", (), {"__iter__": lambda self: rows()})())
    seqio_tasks.register("failing", source, seqio_tasks.t5_style(pieces), shuffle_buffer_size=None)
    model = make_model()
    with pytest.raises(OSError, match="The share has gone"):
        model.train("failing", 10**4)
    made = len((model.model_dir / "metrics.jsonl").read_text().splitlines())
    assert steps_in(model) == [0, made] and made >= 10


def test_weights_that_an_error_left_half_updated_are_not_saved(make_model, task, monkeypatch):
    def half_a_step(self):
        raise MemoryError

    model = make_model(callbacks=[At(2, lambda run: monkeypatch.setattr(MultiTensorOptimizer, "step", half_a_step))])
    with pytest.raises(MemoryError):
        model.train(task, 9)
    assert steps_in(model) == [0]


def test_a_long_run_saves_by_the_clock_and_keeps_only_the_last_such(make_model, task, monkeypatch):
    monkeypatch.setattr(checkpointing.SaveClock, "is_due", lambda self: True)
    seen = []
    stop = At(5, lambda run: run.stop())
    model = make_model(save_checkpoints_steps=3, callbacks=[At(3, lambda run: seen.append(steps_in(model))), stop])
    model.train(task, 9)
    assert seen == [[0, 2]] and steps_in(model) == [0, 3, 5]
    model.callbacks = [At(8, lambda run: seen.append(steps_in(model)))]
    model.train(task, 8)
    assert seen[1] == [0, 3, 5, 6, 7] and steps_in(model) == [0, 3, 5, 6, 8]


def test_the_clock_is_due_after_five_minutes_or_later_for_a_slow_save(monkeypatch):
    now = [0]
    monkeypatch.setattr(checkpointing, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    clock, due = checkpointing.SaveClock(), []
    for now[0] in (299, 300):
        due.append(clock.is_due())
    clock.restart(seconds_saving=60)
    for now[0] in (1499, 1500):
        due.append(clock.is_due())
    assert due == [False, True, False, True]


def test_a_disk_with_no_room_for_the_next_checkpoint_is_refused_before_the_first_step(make_model, task, monkeypatch):
    model = make_model(optimizer="adamw")
    model.train(task, 1)
    size = sum(map(len, contents(model.model_dir / "model.ckpt-1").values()))
    passes = sabotage(monkeypatch, lambda loss, rows, count: loss)
    monkeypatch.setattr(checkpointing, "free_bytes", lambda folder: 0.9 * size)
    for each in (model, make_model("new", optimizer="adamw")):
        with pytest.raises(UserError, match=f"A checkpoint needs .* {each.model_dir} has .* MB free"):
            each.train(task, 2)
    assert not passes
    monkeypatch.setattr(checkpointing, "free_bytes", lambda folder: 1.1 * size)
    assert model.train(task, 2)


def test_a_run_that_died_at_its_start_is_not_taken_for_trained(make_model, task):
    model = make_model()
    model.train(task, 1)
    shutil.rmtree(model.model_dir / "model.ckpt-1")
    calls = [
        lambda: model.predict(["red"]),
        lambda: model.eval(task, -1),
        lambda: model.eval(task, "all"),
        lambda: model.score(["red"], ["cat"]),
        model.export,
        lambda: make_model("child", None).finetune(task, 1, model.model_dir),
        lambda: make_model("child", model.model_dir).predict(["red"]),
    ]
    for call in calls:
        with pytest.raises(UserError, match=r"only its starting weights.*ask for step 0"):
            call()
    assert model.predict(["red"], checkpoint_steps=0, max_length=1) and len(model.train(task, 2)) == 2


def test_a_new_run_keeps_the_records_of_the_one_before(make_model, task):
    model = make_model()
    model.train(task, 3)
    assert not list(model.model_dir.glob("earlier-run*"))
    before = {name: (model.model_dir / name).read_bytes() for name in ("metrics.jsonl", "operative_config.gin")}
    for step in steps_in(model):
        shutil.rmtree(model.model_dir / f"model.ckpt-{step}")
    make_model(seed=1).train(task, 1)
    assert before == {name: (model.model_dir / "earlier-run-1" / name).read_bytes() for name in before}


def test_pruning_spares_a_former_best_and_a_checkpoint_with_a_users_file(make_model):
    script = Scripted({1: 9, 2: 0, 3: 1, 4: 2, 5: 3, 6: 4})
    model = scripted_model(make_model, script)
    model.train(script.task, 2)
    (model.model_dir / "model.ckpt-2" / "notes.txt").write_text("mine")
    scripted_model(make_model, script, beam_size=2).train(script.task, 4)
    (model.model_dir / "model.ckpt-4" / ".DS_Store").touch()
    scripted_model(make_model, script, beam_size=2).train(script.task, 6)
    assert steps_in(model) == [1, 2, 6]


@pytest.mark.parametrize("reader", ["check", "finetune", "init_checkpoint", "model_spec", "vocabulary", "plan"])
def test_a_live_run_prunes_nothing_under_a_reader(make_model, task, monkeypatch, reader):
    live = make_model(save_checkpoints_steps=1)
    live.train(task, 2)
    folder, manager, read_json = live.model_dir, CheckpointManager(live.model_dir), weights.read_json
    (folder / "model.ckpt-2").rename(folder / "to come")

    def pruned_first(path):
        if path.parent == folder / "model.ckpt-1" and (folder / "to come").exists():
            (folder / "to come").rename(folder / "model.ckpt-2")
            manager.prune(1)
        return read_json(path)

    monkeypatch.setattr(weights, "read_json", pruned_first)
    monkeypatch.setattr(tokenizer_files, "read_json", pruned_first)
    in_training = [At(step, lambda run: manager.prune(1)) for step in (1, 2)]
    {
        "check": lambda: make_model().check(task),
        "finetune": lambda: make_model("child", callbacks=in_training).finetune(task, 1, folder),
        "init_checkpoint": lambda: make_model("child", callbacks=in_training).train(task, 1, folder / "model.ckpt-1"),
        "model_spec": lambda: make_model("child", folder).predict(["red"], max_length=1),
        "vocabulary": lambda: make_model("child", vocabulary=folder).predict(["red"], max_length=1),
        "plan": lambda: make_model(optimizer="adamw", estimator=ipu_t5.IPUEstimator(ipus=2)).plan(),
    }[reader]()
    assert steps_in(live) == ([2] if reader in ("finetune", "init_checkpoint") else [0, 1, 2])
    with prune_lock.unless_paused(folder) as may_prune:
        assert may_prune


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
        ("training_state.json", lambda path: path.write_text(path.read_text().replace('_read": 8', '_read": 9'))),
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
        assert contents(run.model_dir) == before and len(make_model().predict(["red"], None, 0, max_length=1)) == 1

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
def test_an_evaluator_outlasts_the_pruning_of_what_it_has_chosen(make_model, task, monkeypatch, capsys, wanted):
    trainer, read_into = make_model(save_checkpoints_steps=1), CheckpointReader._read_into
    trainer.train(task, 2)
    to_come = (trainer.model_dir / "model.ckpt-2").rename(trainer.model_dir / "to come")

    def pruned_first(reader, loaded, source):
        if source.step == 1:
            to_come.rename(trainer.model_dir / "model.ckpt-2")
            CheckpointManager(trainer.model_dir).prune(1)
        return read_into(reader, loaded, source)

    monkeypatch.setattr(CheckpointReader, "_read_into", pruned_first)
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
