"""Saving, resuming, starting from other models, and exporting."""

import dataclasses
import json
import shutil
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ipu_t5 import Model, UserError
from ipu_t5.checkpoints import manager, weights
from ipu_t5.checkpoints.manager import STATE_FILE, CheckpointManager
from ipu_t5.core import versions
from ipu_t5.training import checkpointing
from tests import tiny
from tests.runs import steps_in, weights_at

RESUMING_SCRIPT = """
import json, sys
import ipu_t5
from tests import seqio_tasks, tiny

pieces, *calls = sys.argv[1:]
ipu_t5.add_task("ours", {"train": tiny.pairs(70)})
source = seqio_tasks.from_generator(tiny.pairs(45, seed=1))
seqio_tasks.register("theirs", source, seqio_tasks.t5_style(pieces), after=[seqio_tasks.mask_some_inputs])
seqio_tasks.mixture("both", [("ours", 2), ("theirs", 1)])

class Logged(ipu_t5.Objective):
    def prepare(self, batch, predictor):
        print(folder, [[(e.inputs.tolist(), e.targets.tolist()) for e in row] for row in batch.rows])
        return batch

spec = ipu_t5.Architecture(**{**tiny.SIZES, "d_model": 128})  # Wide enough for Adafactor to factor.
for folder, steps in (call.split(":") for call in calls):
    tiny.model(folder, pieces, spec, pack=True, dropout_rate=0.1, objective=Logged(), seed=3).train("both", int(steps))
"""


@pytest.mark.slow
def test_three_calls_of_ten_steps_in_two_processes_equal_one_of_thirty(run_python, pieces, tmp_path):
    calls = [["whole:30", "parts:10"], ["parts:20", "parts:30"]]
    threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}  # Spinning threads crawl on a busy machine.
    printed = [run_python("-c", RESUMING_SCRIPT, pieces, *call, **threads).stdout for call in calls]
    lines = [line.split(" ", 1) for line in "".join(printed).splitlines()]
    whole, parts = ([rows for folder, rows in lines if folder == name] for name in ("whole", "parts"))
    assert len(set(whole)) == 30 and parts == whole
    for file in ("model.safetensors", "optimizer.safetensors"):
        first, second = (load_file(tmp_path / name / "model.ckpt-30" / file) for name in ("whole", "parts"))
        torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_adamw_resumes_exactly(make_model, task):
    whole = make_model("whole", optimizer="adamw")
    whole.train(task, 4)
    make_model(optimizer="adamw").train(task, 2)
    parts = make_model(optimizer="adamw")
    assert [record["step"] for record in parts.train(task, 4)] == [3, 4]
    torch.testing.assert_close(weights_at(parts, 4), weights_at(whole, 4), atol=0, rtol=0)


def test_settings_may_change_between_calls(make_model, task, capsys):
    model = make_model(variable_filter="encoder")
    model.train(task, 1)
    model.batch_size, model.variable_filter = 6, None
    assert model.train(task, 2)[0]["examples"] == 6
    assert not torch.equal(weights_at(model, 1)["shared.weight"], weights_at(model, 2)["shared.weight"])
    make_model(optimizer="adamw").train(task, 3, split="validation")
    said = capsys.readouterr().err
    assert "optimizer was Adafactor" in said and "Starting 'words' (validation" in said


def test_saves_at_the_start_at_intervals_and_at_the_end_and_prunes(make_model, task, monkeypatch):
    model = make_model(save_checkpoints_steps=2)
    model.train(task, 5)
    assert steps_in(model) == [0, 2, 4, 5]
    model.keep_checkpoint_max = 2
    model.train(task, 7)
    assert steps_in(model) == [6, 7]
    with monkeypatch.context() as patch:
        patch.setattr(checkpointing, "_SECONDS_BETWEEN_MILESTONES", 0)
        model.train(task, 8)
    model.train(task, 13)
    assert steps_in(model) == [8, 12, 13]


def test_a_failed_save_leaves_no_trace(make_model, task, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    model = make_model()
    model.train(task, 1)
    before = sorted(model.model_dir.iterdir())
    monkeypatch.setattr(checkpointing, "write_vocabulary", fail)
    with pytest.raises(OSError, match="No space"):
        model.train(task, 2)
    assert sorted(model.model_dir.iterdir()) == before


def test_a_checkpoint_is_a_transformers_folder_without_pickles(make_model, task):
    model = make_model()
    model.train(task, 1)
    folder = model.model_dir / "model.ckpt-1"
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors", ".model"}
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    tokens = transformers.AutoTokenizer.from_pretrained(folder)("red cat", text_target="Łódź", return_tensors="pt")
    loss = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)(tokens.input_ids, labels=tokens.labels).loss
    assert model.score(["red cat"], ["Łódź"])[0] == pytest.approx([-2 * loss.item()], abs=1e-4)


def test_finetune_continues_the_numbering_and_never_adds_steps_twice(make_model, task):
    pretrained = make_model("pretrained", save_checkpoints_steps=2)
    pretrained.train(task, 3)
    model = make_model(model_spec=None, vocabulary=None)
    assert [record["step"] for record in model.finetune(task, 2, pretrained.model_dir, 2)] == [3, 4]
    torch.testing.assert_close(weights_at(model, 2), weights_at(pretrained, 2), atol=0, rtol=0)
    assert model.finetune(task, 2, pretrained.model_dir, 2) == []
    assert [record["step"] for record in model.finetune(task, 3, pretrained.model_dir, 2)] == [5]
    assert make_model("from_export", None).finetune(task, 1, pretrained.export())[0]["step"] == 1


def test_init_checkpoint_loads_what_both_have_and_starts_at_zero(make_model, task, capsys):
    pretrained = make_model("pretrained")
    pretrained.train(task, 2)
    model = make_model(model_spec=dataclasses.replace(tiny.T5_1_0, num_layers=3, num_decoder_layers=1), seed=1)
    assert model.train(task, 1, init_checkpoint=pretrained.model_dir / "model.ckpt-2")[0]["step"] == 1
    source, start = weights_at(pretrained, 2), weights_at(model, 0)
    assert all(torch.equal(source[name], start[name]) for name in source.keys() & start.keys())
    said = capsys.readouterr().err
    assert all(name in said for name in source.keys() ^ start.keys())


def test_weights_load_once_and_follow_the_disk(make_model, task, monkeypatch):
    make_model().train(task, 1)
    loads, read_network = [], weights.read_network
    monkeypatch.setattr(weights, "read_network", lambda *arguments: loads.append(1) or read_network(*arguments))
    model = make_model(model_spec=None, vocabulary=None)

    def best():
        return model.predict(["red cat"], return_scores=True, max_length=2)[0]

    first = best()
    assert best() == first and len(loads) == 1
    model.train(task, 2)  # It reads them again, since predicting kept only their packed form.
    second = best()
    assert second != first and len(loads) == 2
    shutil.rmtree(model.model_dir)
    make_model(seed=1).train(task, 2)
    assert best() != second


@pytest.mark.parametrize(("wanted", "found"), [(-1, [5]), (2, [2]), ([5, 0, -1], [0, 5]), ("all", [0, 2, 4, 5])])
def test_checkpoint_steps(make_model, task, wanted, found):
    model = make_model(save_checkpoints_steps=2)
    model.train(task, 5)
    assert [result["step"] for result in model.eval(task, wanted, max_length=1)] == found


def test_following_a_run_sees_the_latest_and_then_new_checkpoints(make_model, task, monkeypatch, tmp_path):
    monkeypatch.setattr(manager, "_POLL_SECONDS", 0.01)
    model = make_model(save_checkpoints_steps=1)
    model.train(task, 2)
    hidden = (model.model_dir / "model.ckpt-2").rename(tmp_path / "hidden")
    following = CheckpointManager(model.model_dir).follow(timeout=60)
    assert next(following).step == 1
    threading.Timer(0.05, hidden.rename, [model.model_dir / "model.ckpt-2"]).start()
    assert next(following).step == 2
    assert [result["step"] for result in model.eval(task, None, timeout=0, max_length=1)] == [2]


def test_transformers_gives_our_text_from_an_export(make_model, task, tmp_path):
    model = make_model(model_spec=tiny.T5_1_1, learning_rate_schedule=0.03)
    model.train(task, 80)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    model.export(tmp_path / "out", checkpoint_step=0)
    folder = model.export(tmp_path / "out")
    assert {"notes.txt", "tokenizer.json"} < {path.name for path in (tmp_path / "out").iterdir()}
    texts = [source for source, _ in tiny.pairs(6)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    outputs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).generate(**inputs)
    assert tokenizer.batch_decode(outputs, skip_special_tokens=True) == model.predict(texts)
    assert all(model.predict(texts))


def test_a_bare_config_keeps_its_head_untied(make_model):
    config = transformers.T5Config(**tiny.SIZES, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    tensors = load_file(f"{make_model(model_spec=config).export()}/model.safetensors")
    assert not torch.equal(tensors["lm_head.weight"], tensors["shared.weight"])


def test_pickled_weights_load_only_where_that_is_safe(make_model, tmp_path):
    original = make_model("original")
    folder = tmp_path / "pickled"
    original.export(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    if versions.TORCH_LOADS_PICKLES_SAFELY:
        assert make_model(model_spec=folder).score(["red"], ["cat"]) == original.score(["red"], ["cat"])
    else:
        with pytest.raises(UserError, match="is a pickle"):
            make_model(model_spec=folder).predict(["red"])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:500], "Can't read .*model.safetensors"),
        ("config.json", lambda data: data[:20], "config.json isn't valid JSON"),
        ("config.json", lambda data: json.dumps({**json.loads(data), "num_layers": 3}).encode(), "lacks 8 weights"),
        ("config.json", lambda data: json.dumps({**json.loads(data), "d_ff": 9}).encode(), "another size"),
        ("config.json", lambda data: data.replace(b'"t5"', b'"bart"'), "isn't a T5"),
        ("training_state.json", lambda data: data.replace(b'version": 2', b'version": 3'), "Upgrade ipu_t5"),
    ],
)
def test_a_damaged_checkpoint_without_checksums_is_refused(make_model, task, file, change, message):
    model = make_model()
    model.train(task, 1)
    state = json.loads((model.model_dir / "model.ckpt-1" / STATE_FILE).read_text())
    del state["checksums"]
    (model.model_dir / "model.ckpt-1" / STATE_FILE).write_text(json.dumps(state))
    path = model.model_dir / "model.ckpt-1" / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        Model(model.model_dir).predict(["red"])
