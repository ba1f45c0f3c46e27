"""Models on the hub, through huggingface_hub's own client and a mock hub on this machine."""

import dataclasses
import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.checkpoints import tokenizer_files, weights
from ipu_t5.checkpoints.attachments import INFERENCE_FILE
from ipu_t5.checkpoints.locate import locate_vocabulary
from ipu_t5.models.t5 import T5
from tests import tiny
from tests.mock_hub import TOKEN

NAME = "someone/model"
SMALL = dataclasses.replace(tiny.T5_1_0, num_layers=1)


@pytest.fixture
def publish(model_hub, tmp_path, pieces):
    """Commits a random model, and returns the commit. A copy stays in `tmp_path`, under the seed's number."""

    def commit(seed, config=(), without=(), architecture=SMALL, **settings):
        (folder := tmp_path / str(seed)).mkdir()
        weights.write_network(folder, T5.random(architecture, seed), max_length=9)
        tokenizer_files.write_vocabulary(folder, tokenizer_files.read_sentencepiece(pieces))
        edit(folder / "config.json", **dict(config))
        for name in without:
            (folder / name).unlink()
        return model_hub.publish(NAME, folder, **settings)

    return commit


@pytest.fixture
def load(make_model):
    return lambda spec=NAME, name="reader", **settings: make_model(name, spec, vocabulary=None, **settings)


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def score(model):
    return model.score(["red cat runs"], ["dog"])[0][0]


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_a_name_means_the_newest_commit_and_a_model_keeps_its_own(publish, load, model_hub, tmp_path, monkeypatch):
    first = publish(0)
    model_hub.repositories[NAME].refs["v1.0"] = first
    old, early = score(load(tmp_path / "0")), load()
    assert score(early) == old
    publish(1)
    new = score(load(tmp_path / "1"))
    assert score(load()) == new != old
    model_hub.requests.clear()
    assert score(early) == score(load(revision=first)) == old and early.predict(["red"], max_length=2)
    assert model_hub.requests == []
    assert score(load(revision="v1.0")) == score(load(f"{NAME}@v1.0")) == old

    publish(2)
    load().check(ipu_t5.Dataset(tiny.pairs(4)))  # It takes the newest tokenizer, which mustn't hide the cached weights.
    go_offline(monkeypatch)
    assert [score(load()), score(load(revision="v1.0"))] == [new, old]


def test_a_commit_between_two_downloads_changes_nothing(publish, load, model_hub, tmp_path):
    publish(0)
    model = load()
    model.check(ipu_t5.Dataset(tiny.pairs(4)))
    assert not model_hub.weights_requested()
    publish(1)
    assert score(model) == score(load(tmp_path / "0"))


@pytest.mark.slow
def test_the_t5_librarys_model_keeps_its_commit_too(publish, model_hub, tmp_path):
    from ipu_t5.compat.t5.models import HfPyTorchModel

    publish(0)
    model, first = HfPyTorchModel(NAME, tmp_path / "run", "cpu"), T5.random(SMALL, seed=0).shared.weight
    assert torch.equal(model.model.shared.weight, first)
    publish(1)
    model_hub.requests.clear()
    model.save_checkpoint(0)
    assert torch.equal(weights.read_network(tmp_path / "run" / "model.ckpt-0").shared.weight, first)
    assert not model_hub.requests


def test_the_cache_serves_when_the_hub_fails(publish, load, model_hub, said):
    commit = publish(0)
    expected = score(load())
    model_hub.repositories[NAME].private = True
    assert score(load()) == expected and f"Using the cache's commit {commit}" in said()


def test_a_run_records_its_commit_and_a_lora_keeps_it(publish, load, task, model_hub, tmp_path, command):
    first = publish(0)
    model = load(name="run", lora=ipu_t5.LoRA())
    model.train(task, 1)
    expected = score(model)
    assert f"Model.revision = '{first}'" in (model.model_dir / "operative_config.gin").read_text()
    second = publish(1, architecture=dataclasses.replace(SMALL, d_ff=8))
    shutil.rmtree(tmp_path / "hub_cache")
    score(load())
    assert score(load(name="run")) == score(load(None, "run")) == score(load(name="run", revision=first)) == expected
    with pytest.raises(UserError, match=r"another size|other weights"):
        score(load(name="run", revision=second))

    adapter = tmp_path / "adapter"
    model.export(adapter, adapter=True)
    assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == first
    assert (
        first in (adapter / "README.md").read_text() and f"base_model: {NAME}\n" in (adapter / "README.md").read_text()
    )
    assert score(load(adapter)) == pytest.approx(expected)
    command("train", "--model_dir=run", "--steps=2")
    command("train", "--model_dir=run", "--steps=3", "--model_spec", tmp_path / "0")
    assert json.loads((model.model_dir / "model.ckpt-3" / "config.json").read_text())["base"]["commit"] == first


@pytest.mark.parametrize("is_cached", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_released_lora_finds_its_base_among_the_commits(publish, load, task, tmp_path, model_hub, is_cached):
    """Release 0.1.0 recorded a name and a fingerprint, and no commit."""
    publish(0)
    model = load(name="run", lora=ipu_t5.LoRA())
    model.train(task, 1)
    expected, checkpoint, adapter = score(model), model.model_dir / "model.ckpt-1", tmp_path / "adapter"
    model.export(adapter, adapter=True)
    edit(adapter / "adapter_config.json", revision=None)
    base = json.loads((checkpoint / "config.json").read_text())["base"]
    edit(checkpoint / "config.json", base={"name": NAME, "fingerprint": base["fingerprint"]})
    (checkpoint / "training_state.json").unlink()
    publish(1)
    if not is_cached:
        shutil.rmtree(tmp_path / "hub_cache")
    model_hub.requests.clear()
    assert [score(load(checkpoint)), score(load(adapter))] == pytest.approx([expected] * 2)
    assert bool(model_hub.weights_requested()) != is_cached


@pytest.mark.slow
def test_finetune_takes_and_records_a_revision(publish, load, task, tmp_path):
    first = publish(0)
    publish(1)
    model = load(None, "run")
    model.finetune(task, 1, f"{NAME}@{first}")
    assert score(load(model.model_dir / "model.ckpt-0")) == score(load(tmp_path / "0"))
    assert f"{NAME}@{first}" in (model.model_dir / "operative_config.gin").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"config": {"model_type": "longt5"}}, "config.json. A 'longt5' model .*IPUTrainer"),
        ({"config": {"quantization_config": {"quant_method": "bitsandbytes"}}}, "quantized, by bitsandbytes"),
        ({"config": {"architectures": ["T5EncoderModel"]}}, "T5EncoderModel, which writes no text"),
        ({"config": {"dense_act_fn": "mish"}}, "dense_act_fn is 'mish'"),
        ({"config": {"vocab_size": 20}}, "20"),
        ({"config": {"eos_token_id": 2}}, "tokenizer.json has EOS at id 1"),
        ({"without": ["spiece.model", "tokenizer.json", "tokenizer_config.json"]}, "no tokenizer files"),
        ({"without": ["model.safetensors"]}, "has no model.safetensors"),
        ({"private": True}, "is private: .* `hf auth login`"),
        ({"gated": True}, "it is gated: .* `hf auth login`"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_downloaded(publish, load, model_hub, task, settings, message):
    publish(0, **settings)
    for call in (lambda: score(load()), lambda: load().train(task, 1), lambda: load(None).finetune(task, 1, NAME)):
        with pytest.raises(UserError, match=message):
            call()
    assert not model_hub.weights_requested()


def test_a_vocabulary_by_name_is_that_of_the_class_in_its_models_config(publish):
    publish(
        0, {"tokenizer_class": "ByT5Tokenizer"}, without=["spiece.model", "tokenizer.json", "tokenizer_config.json"]
    )
    assert locate_vocabulary(NAME).encode("a") == [ord("a") + 3]


def test_a_login_opens_a_private_and_gated_model(publish, load, tmp_path, monkeypatch):
    publish(0, private=True, gated=True)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert score(load()) == score(load(tmp_path / "0"))


def test_a_failed_download_is_never_taken_for_a_missing_file(publish, load, model_hub, tmp_path):
    publish(0, {"ipu_t5_files": [INFERENCE_FILE]})  # As after Transformers has saved an export again.
    model_hub.forbidden_files = {"spiece.model"}
    with pytest.raises(UserError, match=r"spiece\.model \(access was denied"):
        score(load())
    assert not model_hub.weights_requested()
    model_hub.forbidden_files = set()
    assert score(load()) == score(load(tmp_path / "0"))

    shutil.rmtree(tmp_path / "hub_cache")
    for name in ("config.json", "model.safetensors"):  # Another program's cache.
        huggingface_hub.hf_hub_download(NAME, name, endpoint=model_hub.address)
    model_hub.repositories[NAME].private = True  # So it answers nothing.
    with pytest.raises(UserError, match=f"{INFERENCE_FILE}.*Check the connection"):
        score(load())
    edit(next((tmp_path / "hub_cache").glob("*/snapshots/*/config.json")), ipu_t5_files=[])
    with pytest.raises(UserError, match=r"tokenizer_config\.json.*Check the connection"):
        score(load())


@pytest.mark.slow
def test_weights_in_shards_or_in_another_format(publish, load, model_hub, tmp_path):
    publish(0)
    expected, folder = score(load()), tmp_path / "0"
    transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).save_pretrained(tmp_path / "s", max_shard_size="20KB")
    shutil.copytree(tmp_path / "s", folder, dirs_exist_ok=True)
    (folder / "model.safetensors").rename(tmp_path / "model-q4.gguf")
    model_hub.publish(NAME, folder)
    assert score(load()) == expected
    shutil.rmtree(folder)
    folder.mkdir()
    (tmp_path / "model-q4.gguf").rename(folder / "model-q4.gguf")
    model_hub.publish(NAME, folder)
    for spec in (NAME, folder):
        with pytest.raises(UserError, match="doesn't read its GGUF weights"):
            score(load(spec))


def test_revisions_that_are_refused(publish, load, tmp_path):
    publish(0)
    with pytest.raises(UserError, match="no such revision"):
        score(load(revision="v9"))
    for spec, revision in [(tmp_path / "0", "main"), (str(tmp_path / "0"), "main"), (None, "main"), (SMALL, "main")]:
        with pytest.raises(UserError, match="revision is for a model_spec that is a hub name"):
            load(spec, revision=revision)
    for revision in (3, "", "../x"):
        with pytest.raises(UserError, match="must be a branch, a tag or a commit"):
            load(revision=revision)


def test_an_export_is_pushed_privately_and_alone(publish, load, model_hub, tmp_path, command, monkeypatch):
    first = publish(0)
    model, folder = load(name="run", lora=ipu_t5.LoRA()), tmp_path / "export"
    model.train(ipu_t5.Dataset([{"x": "red", "y": "cat"}], inputs="bird sings {x}", targets="y"), 1)
    with pytest.raises(UserError, match=r"saved in .*export, but .* `hf auth login`"):
        model.export(folder, push_to_hub="mine")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    (folder / "notes.txt").write_text("Not for others.")
    model.export(folder, push_to_hub="mine")
    pushed = model_hub.repositories["me/mine"]
    assert pushed.private and set(pushed.files) - {".gitattributes"} == {p.name for p in folder.iterdir()} - {
        "notes.txt"
    }
    assert score(load("me/mine")) == pytest.approx(score(model), rel=1e-5)  # Both apply the template.

    command("export", "--model_dir=run", "--adapter", "--push_to_hub=me/mine", "--no_private")
    assert pushed.private and not {"config.json", "model.safetensors"} & set(pushed.files)
    assert score(load("me/mine")) == pytest.approx(score(model), rel=1e-5)
    command(
        "export", "--model_dir=new", "--model_spec", NAME, "--revision", first, "--push_to_hub=open", "--no_private"
    )
    assert not model_hub.repositories["me/open"].private


@pytest.mark.slow
def test_pushes_that_are_refused_before_any_work(publish, load, task, model_hub, tmp_path):
    publish(0)
    model = load(tmp_path / "0", "run", lora=ipu_t5.LoRA())
    model.train(task, 1)
    for name in (True, "", "a/b/c"):
        with pytest.raises(UserError, match="push_to_hub must be a repository's name"):
            model.export(tmp_path / "export", push_to_hub=name)
    with pytest.raises(UserError, match="base is a local folder"):
        model.export(tmp_path / "export", adapter=True, push_to_hub="mine")
    assert not model_hub.requests and not (tmp_path / "export").exists()


@pytest.mark.slow
def test_the_trainer_pushes_its_model_and_no_checkpoint(publish, load, model_hub, tmp_path):
    from ipu_t5.trainer import IPUTrainer, IPUTrainingArguments

    publish(0)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "0")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "0")
    settings = {"max_steps": 1, "save_steps": 1, "use_cpu": True, "report_to": "none", "hub_token": TOKEN}
    args = IPUTrainingArguments(str(tmp_path / "tuned"), push_to_hub=True, **settings)
    rows = [{"input_ids": torch.tensor([5, 1]), "labels": torch.tensor([6, 1])}] * 8
    trainer = IPUTrainer(model, args=args, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    assert list(model_hub.repositories) == [NAME]
    trainer.save_model()
    pushed = model_hub.repositories["me/tuned"]
    assert pushed.private and (tmp_path / "tuned" / "checkpoint-1").is_dir()
    assert not [name for name, content in pushed.files.items() if "/" in name or TOKEN.encode() in content]
    assert (
        trainer.push_to_hub(license="mit").endswith(pushed.refs["main"])
        and b"license: mit" in pushed.files["README.md"]
    )
    pushed.private = False
    assert score(load("me/tuned")) == score(load(tmp_path / "tuned")) != score(load())


@pytest.mark.slow
def test_a_trainer_without_a_tokenizer_keeps_the_hubs_or_pushes_the_scripts(publish, model_hub, tmp_path):
    from ipu_t5.trainer import IPUTrainer, IPUTrainingArguments

    publish(0)
    settings = {"use_cpu": True, "report_to": "none", "hub_token": TOKEN, "hub_model_id": NAME}
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "0")
    trainer = IPUTrainer(model, args=IPUTrainingArguments(str(tmp_path / "tuned"), **settings))
    trainer.push_to_hub()
    pushed = model_hub.repositories[NAME]
    assert pushed.files["tokenizer.json"] == (tmp_path / "0" / "tokenizer.json").read_bytes()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "0")
    tokenizer.add_tokens(["<hl>"])
    tokenizer.save_pretrained(tmp_path / "tuned")
    trainer.push_to_hub()
    assert b"<hl>" in pushed.files["tokenizer.json"] and "spiece.model" not in pushed.files
