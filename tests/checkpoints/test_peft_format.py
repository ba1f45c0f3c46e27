"""Adapters that PEFT itself has trained and saved, against PEFT's logits."""

import json
import shutil

import pytest
import torch
import transformers

import ipu_t5
from ipu_t5.checkpoints import tokenizer_files, weights
from ipu_t5.checkpoints.locate import locate_checkpoint
from ipu_t5.checkpoints.weight_sources import architecture_of, network_from_source
from ipu_t5.core import versions
from ipu_t5.models.t5 import T5
from tests import tiny
from tests.models.reference import our_logits, their_outputs

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, of tied weights and resized tables.

EXAMPLES = [tiny.example(7, 5)]


@pytest.fixture
def save_adapter(tmp_path, pieces):
    """Saves a base and an adapter that has made one large step, and returns the adapter's logits."""

    def save(architecture=tiny.T5_1_0, rows=None, safe=True, **settings):
        (base := tmp_path / "base").mkdir()
        weights.write_network(base, T5.random(architecture, seed=0), max_length=9)
        tokenizer_files.write_vocabulary(base, tokenizer_files.read_sentencepiece(pieces))
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
        if rows:
            model.resize_token_embeddings(rows)
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q", "v"], init_lora_weights=False, **settings)
        )
        their_outputs(model.base_model.model, EXAMPLES)[0].loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.3).step()
        model.save_pretrained(tmp_path / "adapter", safe_serialization=safe)
        return their_outputs(model.base_model.model, EXAMPLES)[0].logits[0].detach()

    return save


def assert_logits(source, expected):
    checkpoint = locate_checkpoint(source)
    assert architecture_of(checkpoint).vocab_size == expected.shape[1]
    found = our_logits(network_from_source(checkpoint, None, seed=0), EXAMPLES)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", [tiny.T5_1_0, tiny.UMT5], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "settings",
    [
        {"rows": 200},
        {"rows": 170, "modules_to_save": ["lm_head"]},
        {"modules_to_save": ["lm_head", "final_layer_norm"]},
        {"modules_to_save": ["shared", "wo"]},
        {"rows": 200, "modules_to_save": ["shared", "lm_head"]},
    ],
    ids=str,
)
def test_resized_tables_and_whole_modules(save_adapter, tmp_path, architecture, settings):
    assert_logits(tmp_path / "adapter", save_adapter(architecture, **settings))


def test_such_an_adapter_trains_on_and_exports(save_adapter, make_model, task, tmp_path):
    expected = save_adapter(rows=200, modules_to_save=["lm_head"])
    model = make_model(model_spec=tmp_path / "adapter", vocabulary=None, lora=ipu_t5.LoRA(alpha=8))
    with pytest.raises(ipu_t5.UserError, match="replaces some of its base's weights"):
        model.export(adapter=True)
    assert_logits(model.export(tmp_path / "merged"), expected)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(their_outputs(theirs, EXAMPLES)[0].logits[0], expected, atol=1e-4, rtol=1e-4)
    model.train(task, 1)
    shutil.rmtree(tmp_path / "base")
    assert_logits(model.model_dir / "model.ckpt-0", expected)


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_an_adapter_on_the_hub_takes_its_bases_revision(save_adapter, model_hub, make_model, tmp_path, safe):
    if not (safe or versions.TORCH_LOADS_PICKLES_SAFELY):
        pytest.skip("This torch can't open a pickle safely.")
    expected, config = save_adapter(safe=safe), tmp_path / "adapter" / "adapter_config.json"
    base = {"base_model_name_or_path": "someone/base", "revision": model_hub.publish("someone/base", tmp_path / "base")}
    config.write_text(json.dumps({**json.loads(config.read_text()), **base}))
    shutil.copy(tmp_path / "base" / "config.json", tmp_path / "adapter")  # As many have.
    model_hub.publish("someone/adapter", tmp_path / "adapter")
    weights.write_network(tmp_path / "base", T5.random(tiny.T5_1_0, seed=1), max_length=9)
    model_hub.publish("someone/base", tmp_path / "base")
    assert_logits("someone/adapter", expected)

    model = make_model(model_spec="someone/adapter", vocabulary=None)
    first = model.predict(["red cat"], max_length=3)
    model_hub.requests.clear()
    assert model.predict(["red cat"], max_length=3) == first and not model_hub.requests


@pytest.mark.skipif(transformers.__version__ < "5", reason="There the stacks share one module, and PEFT copies none")
def test_what_is_refused_before_the_bases_weights_come(save_adapter, model_hub, make_model, tmp_path):
    save_adapter(modules_to_save=["embed_tokens"])
    config = tmp_path / "adapter" / "adapter_config.json"
    model_hub.publish("someone/base", tmp_path / "base")
    for changes, message in [({}, "one embed_tokens for the encoder and another"), ({"use_dora": True}, "use_dora")]:
        changes = {**json.loads(config.read_text()), "base_model_name_or_path": "someone/base", **changes}
        config.write_text(json.dumps(changes))
        model_hub.publish("someone/adapter", tmp_path / "adapter")
        with pytest.raises(ipu_t5.UserError, match=message):
            make_model(model_spec="someone/adapter").predict(["red"])
    assert not [path for path in model_hub.weights_requested() if "someone/base" in path]
    shutil.copytree(tmp_path / "base", tmp_path / "adapter", dirs_exist_ok=True)
    with pytest.raises(ipu_t5.UserError, match="both whole weights and a PEFT adapter"):
        make_model(model_spec=tmp_path / "adapter").predict(["red"])


@pytest.mark.parametrize(
    "change",
    [{"r": "8"}, {"lora_alpha": None}, {"use_rslora": "false"}, {"modules_to_save": 3}, {"revision": 1}],
    ids=str,
)
def test_a_wrong_type_in_its_config_is_named_before_the_base_is_looked_for(tmp_path, change):
    config = {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path / "missing"), **change}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(ipu_t5.UserError, match=r"Can't use .*adapter_config\.json\. .* must be"):
        ipu_t5.load(tmp_path)
