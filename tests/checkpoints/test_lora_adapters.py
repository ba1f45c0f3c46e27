"""Runs with LoRA: their checkpoints, their base, and what they export."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import gin
import pytest
import torch
import transformers

import ipu_t5
from ipu_t5.checkpoints import tokenizer_files, weights
from ipu_t5.cli import main
from ipu_t5.models.t5 import T5
from tests import tiny

LORA = ipu_t5.LoRA(rank=2, dropout=0.1, targets=["q", "v", "wo"])
TEXTS = ["red cat sleeps here", "blue dog"]


def scores(model):
    return model.score(TEXTS, TEXTS[::-1])[0]


def their_scores(model, tokenizer):
    batches = [tokenizer(*pair[:1], text_target=pair[1], return_tensors="pt") for pair in zip(TEXTS, TEXTS[::-1])]
    return [-model(**batch).loss.item() * batch["labels"].numel() for batch in batches]


def saved(model, step):
    return weights.read_tensors(model.model_dir / f"model.ckpt-{step}" / "lora_t5.safetensors")


def config_of(model, step):
    return json.loads((model.model_dir / f"model.ckpt-{step}" / "config.json").read_text())


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.fixture
def base(tmp_path, pieces):
    """A Transformers folder."""
    folder = tmp_path / "base"
    folder.mkdir()
    weights.write_network(folder, T5.random(tiny.T5_1_0, seed=5), max_length=19)
    tokenizer_files.write_vocabulary(folder, tokenizer_files.read_sentencepiece(pieces))
    return folder


@pytest.fixture
def adapt(make_model, base):
    def make(name="run", model_spec=base, **settings):
        return make_model(name, model_spec, **{"lora": LORA, "learning_rate_schedule": 0.02, **settings})

    return make


@pytest.fixture
def run(adapt, task):
    model = adapt()
    model.train(task, 3)
    return model


def test_a_checkpoint_is_small_and_never_loads_as_a_plain_t5(run, base, make_model):
    folder, config = run.model_dir / "model.ckpt-3", config_of(run, 3)
    assert all(".lora." in name for name in saved(run, 3)) and not list(run.model_dir.glob("base-*"))
    assert (config["model_type"], config["base"]["name"]) == ("lora_t5", str(base))
    assert isinstance(run.optimizer, ipu_t5.AdamW)
    assert scores(make_model("run", None)) == scores(run) != pytest.approx(scores(make_model("other", base)), rel=0.01)
    with pytest.raises(ValueError, match="lora_t5"):
        transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.T5ForConditionalGeneration.from_pretrained(folder)


@pytest.mark.parametrize("estimator", [ipu_t5.TorchEstimator("cpu", "float32"), ipu_t5.IPUEstimator()])
@pytest.mark.usefixtures("poptorch")
def test_resuming_is_exact(adapt, task, estimator):
    whole, settings = adapt("whole", estimator=estimator), {"estimator": estimator, "keep_checkpoint_max": 1}
    expected = [record["loss"] for record in whole.train(task, 4)]
    records = [*adapt(**settings).train(task, 2), *adapt(model_spec=None, **settings).train(task, 4)]
    assert [record["loss"] for record in records] == expected
    torch.testing.assert_close(saved(adapt(), 4), saved(whole, 4), rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_keeps_its_adapters_shape(run, adapt, task):
    for lora in (None, dataclasses.replace(LORA, rank=3), dataclasses.replace(LORA, alpha=1), ipu_t5.LoRA(2)):
        with pytest.raises(ipu_t5.UserError, match=re.escape(f"trained with lora={LORA}")):
            adapt(lora=lora).train(task, 4)
    adapt(lora=dataclasses.replace(LORA, dropout=0.0), learning_rate_schedule=1e-12).train(task, 4)
    torch.testing.assert_close(saved(run, 4), saved(run, 3))
    assert config_of(run, 4)["lora"]["dropout"] == 0

    adapt("full", lora=None).train(task, 1)
    with pytest.raises(ipu_t5.UserError, match="trained with lora=None"):
        adapt("full").train(task, 2)


@pytest.mark.parametrize(
    ("settings", "kind", "copies"),
    [
        ({}, "lora_t5", 0),
        ({"model_spec": None}, "lora_t5", 0),
        ({"lora": ipu_t5.LoRA(rank=1)}, "lora_t5", 1),
        ({"lora": None}, "t5", 0),
    ],
)
@pytest.mark.slow
def test_finetuning_starts_from_the_adapted_model(run, adapt, task, settings, kind, copies):
    tuned = adapt("tuned", **settings)
    tuned.finetune(task, 1, run.model_dir)
    assert (config_of(tuned, 4)["model_type"], len(list(tuned.model_dir.glob("base-*")))) == (kind, copies)
    assert scores(adapt("reader", tuned.model_dir / "model.ckpt-3")) == pytest.approx(scores(run), rel=1e-5)


@pytest.mark.slow
def test_a_larger_model_and_a_repair_start_from_the_merged_weights(run, adapt, task):
    merged = weights.read_weights(Path(run.export()))[1]
    ipu_t5.add_task("odd", {"train": [*tiny.pairs(9), ("ж", "red")]})
    for name, data, settings in [
        ("deeper", task, {"model_spec": dataclasses.replace(tiny.T5_1_0, num_decoder_layers=3)}),
        ("repaired", "odd", {"text_policy": ipu_t5.TextPolicy(repair_vocabulary=True)}),
    ]:
        model = adapt(name, lora=None, **settings)
        model.train(data, 1, init_checkpoint=run.model_dir)
        key = "encoder.block.1.layer.0.SelfAttention.v.weight"
        assert torch.equal(weights.read_weights(model.model_dir / "model.ckpt-0")[1][key], merged[key])


@pytest.mark.slow
def test_a_base_that_has_moved_or_changed_is_noticed(run, base, adapt, task):
    expected, moved = scores(run), base.rename(base.with_name("moved"))
    with pytest.raises(ipu_t5.UserError, match=r"base can't be found.*model_spec"):
        scores(adapt(model_spec=None))
    shutil.copytree(moved, base)
    tensors = {name: tensor.clone() for name, tensor in weights.read_weights(base)[1].items()}
    tensors["decoder.final_layer_norm.weight"][-1] += 1e-3
    weights.write_tensors(base / "model.safetensors", tensors)
    with pytest.raises(ipu_t5.UserError, match="base has other weights"):
        scores(adapt())
    assert scores(adapt(model_spec=moved)) == expected
    adapt(model_spec=moved).train(task, 4)
    assert config_of(run, 4)["base"] == {**config_of(run, 3)["base"], "name": str(moved)}


@pytest.mark.parametrize("source", ["random", "untied", "changed", "a run"])
@pytest.mark.slow
def test_a_run_keeps_a_base_that_nothing_else_will(source, adapt, make_model, task, tmp_path):
    specs = {"untied": tiny.T5_1_1, "changed": dataclasses.replace(tiny.T5_1_0, cut_cross_attention=True)}
    model = adapt(model_spec=specs.get(source, tiny.T5_1_0), keep_checkpoint_max=1, save_checkpoints_steps=1)
    if source == "a run":
        make_model("first").train(task, 1)
        model.finetune(task, 2, tmp_path / "first")
        shutil.rmtree(tmp_path / "first")
    else:
        model.train(task, 2)
    expected = scores(model)
    (copy,) = model.model_dir.glob("base-*")
    with pytest.raises(ipu_t5.UserError, match="holds this adapter's base"):
        model.export(copy)
    model.model_dir.rename(tmp_path / "moved")
    assert scores(make_model("moved", None, seed=1)) == expected


@pytest.mark.parametrize(
    "changes", [{"lora": {}}, {"base": None}, {"lora": {**dataclasses.asdict(LORA), "targets": ["q"]}}]
)
@pytest.mark.slow
def test_a_config_that_belies_the_adapter_is_refused(run, adapt, changes):
    folder = shutil.copytree(run.model_dir / "model.ckpt-3", run.model_dir.with_name("edited"))
    (folder / "training_state.json").unlink()
    edit(folder / "config.json", **changes)
    with pytest.raises(ipu_t5.UserError, match="Restore it"):
        scores(adapt("reader", folder))


def test_both_exports_give_the_runs_results_in_their_own_libraries(run, base, adapt, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    expected, folder = pytest.approx(scores(run), rel=1e-5), tmp_path / "export"
    for adapter in (False, True, False):  # Each must clear away the other's files.
        run.export(folder, adapter=adapter, max_length=31)
        assert [(folder / name).exists() for name in ("adapter_config.json", "config.json")] == [adapter, not adapter]
        card, theirs = (folder / "README.md").read_text(), {}
        assert f"library_name: {'peft' if adapter else 'transformers'}" in card
        monkeypatch.chdir(tmp_path)
        exec(re.search("```python(.*?)```", card, re.DOTALL)[1], theirs)
        assert their_scores(theirs["model"], theirs["tokenizer"]) == expected
        inputs = theirs["tokenizer"]("red cat " * 99, truncation=True, return_tensors="pt")
        assert inputs["input_ids"].shape[1] == run.sequence_length["inputs"]
        assert theirs["model"].generate(**inputs, suppress_tokens=[1]).shape[1] == 32
        monkeypatch.chdir(folder)  # Transformers looks for an adapter's base from the working folder.
        assert their_scores(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), theirs["tokenizer"]) == expected
        assert scores(adapt("reader", folder, vocabulary=None)) == expected


@pytest.mark.slow
def test_exports_that_are_refused(run, base, adapt, task, tmp_path):
    for adapter in (False, True):
        with pytest.raises(ipu_t5.UserError, match="holds this adapter's base"):
            run.export(base, adapter=adapter)
    changed = adapt("changed", dataclasses.replace(tiny.T5_1_0, attribute_embeddings=2))
    changed.train(task, 1)
    for model, message in [(adapt("untrained"), "no adapter"), (changed, "PEFT can't run")]:
        with pytest.raises(ipu_t5.UserError, match=message):
            model.export(tmp_path / "export", adapter=True)
    assert not (tmp_path / "export").exists()

    folder = run.export(adapter=True)
    weights.write_network(base, T5.random(tiny.T5_1_0, seed=6), max_length=19)
    with pytest.raises(ipu_t5.UserError, match="trained on other weights"):
        scores(adapt("reader", folder))


@pytest.mark.slow
def test_pefts_own_adapters_load_and_train_on(base, adapt, task, tmp_path):
    peft = pytest.importorskip("peft")
    folder = tmp_path / "theirs"
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)

    def save(**settings):
        config = peft.LoraConfig(r=4, target_modules=["EncDecAttention.q", "wi"], init_lora_weights=False, **settings)
        model = peft.get_peft_model(transformers.AutoModelForSeq2SeqLM.from_pretrained(base), config)
        model.save_pretrained(folder)
        return pytest.approx(their_scores(model.eval(), tokenizer), rel=1e-5)

    for settings in ({"use_rslora": True}, {}):
        expected = save(**settings)
        assert scores(adapt("reader", folder, vocabulary=None)) == expected
    tuned = adapt(model_spec=folder, lora=ipu_t5.LoRA(4, 8, targets=["EncDecAttention.q", "wi"]))
    tuned.train(task, 1)
    assert config_of(tuned, 1)["base"]["name"] == str(base)
    assert scores(adapt("reader", tuned.model_dir / "model.ckpt-0")) == expected

    for changes, message in [
        ({"base_model_name_or_path": str(tmp_path / "gone")}, "can't be found"),
        ({"base_model_name_or_path": str(folder)}, "isn't a whole"),
        ({"alpha_pattern": {"wi": 3}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"use_dora": True}, "use_dora"),
    ]:
        save()
        edit(folder / "adapter_config.json", **changes)
        with pytest.raises(ipu_t5.UserError, match=message):
            scores(adapt("reader", folder))


@pytest.mark.parametrize(
    ("architecture", "spare", "new"),
    [(tiny.T5_1_0, 9, "{<}"), (tiny.T5_1_0, 1, "{<}"), (tiny.T5_1_1, 9, "{"), (tiny.T5_1_1, 1, "{<}")],
    ids=["tied", "tied and grown", "untied", "untied and grown"],
)
def test_new_rows_are_trained_saved_and_exported(adapt, base, pieces, tmp_path, monkeypatch, architecture, spare, new):
    peft = pytest.importorskip("peft")
    size = tokenizer_files.read_sentencepiece(pieces).size
    frozen = T5.random(dataclasses.replace(architecture, vocab_size=size + spare), seed=5)
    frozen.shared.weight.detach().mul_(4)  # As in a pretrained T5, the embeddings are large.
    weights.write_network(base, frozen, max_length=19)
    task, text = ipu_t5.add_task("symbols", {"train": [(f"red {new}", f"{new} cat")]}), f"{new} red {new}"
    whole, model = adapt("whole"), adapt()
    whole.train(task, 2), model.train(task, 1), adapt(model_spec=None).train(task, 2)
    torch.testing.assert_close(saved(model, 2), saved(whole, 2), rtol=0, atol=0)
    rows = {name: tensor for name, tensor in saved(model, 2).items() if ".lora." not in name}
    assert {name: len(x) for name, x in rows.items()} == {
        f"{table}.new_rows.weight": len(new) for table in frozen.tables
    }
    assert all((x != saved(model, 0)[name]).all() for name, x in rows.items())
    assert config_of(model, 2)["base"]["name"] == str(base) and not list(model.model_dir.glob("base-*"))

    def logits(theirs):
        return theirs(**transformers.AutoTokenizer.from_pretrained(folder)(text, text_target=text, return_tensors="pt"))

    folder, expected = model.export(tmp_path / "merged"), whole.score([text], [text])[0]
    merged = logits(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder))
    assert [-merged.loss.item() * merged.logits.shape[1]] == pytest.approx(expected, rel=1e-5)
    folder = model.export(tmp_path / "adapter", adapter=True)
    assert adapt("reader", folder, vocabulary=None).score([text], [text])[0] == pytest.approx(expected, rel=1e-5)
    monkeypatch.chdir(folder)
    theirs = peft.AutoPeftModelForSeq2SeqLM.from_pretrained(folder)
    torch.testing.assert_close(logits(theirs).logits, merged.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits(theirs.merge_and_unload()).logits, merged.logits, atol=1e-4, rtol=1e-4)

    frozen.shared.weight.detach()[-1, 0] += 1
    weights.write_network(base, frozen, max_length=19)
    for reader in (adapt(), adapt("reader", folder, vocabulary=None)):
        with pytest.raises(ipu_t5.UserError, match="other weights"):
            scores(reader)


def test_an_adapter_and_its_base_move_together(run, base, adapt, tmp_path, monkeypatch):
    expected, folder = pytest.approx(scores(run), rel=1e-5), Path(run.export(tmp_path / "adapter", adapter=True))
    assert not [file.name for file in folder.iterdir() if str(tmp_path).encode() in file.read_bytes()]
    (moved := tmp_path / "moved").mkdir()
    base, folder = (each.rename(moved / each.name) for each in (base, folder))
    assert scores(adapt("reader", folder)) == expected

    edit(folder / "adapter_config.json", base_model_name_or_path=str(base))  # As earlier exports have it.
    assert scores(adapt("reader", folder)) == expected
    (folder / "base_fingerprint.json").unlink()  # And as PEFT's own do.
    monkeypatch.chdir(tmp_path)
    for name in ("moved/base", "./moved/base"):
        edit(folder / "adapter_config.json", base_model_name_or_path=name)
        assert scores(adapt("reader", folder)) == expected


def test_settings_that_would_waste_a_run(adapt, task, said):
    with pytest.raises(ipu_t5.UserError, match=r"ipu_t5\.LoRA object"):
        adapt(lora=8)
    mistyped = adapt(model_spec=tiny.T5_1_0, lora=ipu_t5.LoRA(targets=["query"]))
    with pytest.raises(ipu_t5.UserError, match="matches no matrix"):
        mistyped.train(task, 1)
    assert not list(mistyped.model_dir.glob("*"))
    adapt(optimizer="adafactor").train(task, 1)
    assert "learn very slowly" in said()


@pytest.mark.slow
def test_the_command_line_and_a_new_process(base, task, tmp_path, run_python, make_model):
    folder = ["--model_dir", str(tmp_path / "run")]
    settings = ["--model_spec", str(base), "--task", task, "--sequence_length", "16", "--batch_size", "4"]
    assert main(["train", *folder, *settings, "--steps", "1", "--lora_rank", "3", "--lora_targets", "k,wi"]) == 0
    gin.clear_config()
    assert main(["train", *folder, "--steps", "2"]) == 0  # The run's record has the settings.
    gin.clear_config()
    model = make_model("run", None)
    assert config_of(model, 2)["lora"] == {"rank": 3, "alpha": 32, "dropout": 0, "targets": ["k", "wi"]}
    assert main(["export", *folder, "--adapter"]) == 0 and (tmp_path / "run/export-2/adapter_config.json").exists()
    gin.clear_config()
    assert model.eval(task)[0]["step"] == 2
    script = (
        f"import ipu_t5, sys; model = ipu_t5.Model('run', estimator=ipu_t5.TorchEstimator('cpu', 'float32'))\n"
        f"print([model.predict({TEXTS}, max_length=4), model.score({TEXTS}, {TEXTS[::-1]})[0], 'peft' in sys.modules])"
    )
    assert run_python("-c", script).stdout.strip() == str([model.predict(TEXTS, max_length=4), scores(model), False])
