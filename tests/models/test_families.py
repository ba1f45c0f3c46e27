"""Each family's network against Transformers', on each estimator, and the configs and weights that are refused."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import ipu_t5
from ipu_t5.checkpoints.weights import read_architecture, read_network, write_network
from ipu_t5.core.batch import Example
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.models.lora_adapters import with_lora
from ipu_t5.models.losses import SummedLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import fixed_row_features, flat_features
from tests import tiny
from tests.estimators.ipu import runs
from tests.fast_paths import generate_as_on_a_gpu
from tests.models import families
from tests.models.reference import our_logits, their_outputs
from tests.trainer import tiny_models

# The first example has each family's special ids inside it too.
EXAMPLES = [Example(np.array([7, 0, 1, 2, 9, 2]), np.array([0, 1, 8, 2])), tiny.example(3, 3), tiny.example(5, 8)]
each_family = pytest.mark.parametrize(  # Between them, the everyday two have all that sets a family apart.
    "family",
    [x if x in ("Pile-T5", "MADLAD-400") else pytest.param(x, marks=pytest.mark.slow) for x in families.CONFIGS],
)


@each_family
def test_logits_and_gradients_and_those_of_its_export(family, tmp_path):
    theirs, network = families.save_model(family, tmp_path), read_network(tmp_path).eval()
    outputs = their_outputs(theirs, EXAMPLES)
    expected = torch.cat([output.logits[0] for output in outputs]).detach()
    torch.testing.assert_close(our_logits(network, EXAMPLES), expected, atol=1e-4, rtol=1e-4)
    sum(output.loss * len(example.targets) for output, example in zip(outputs, EXAMPLES)).backward()
    packed = fixed_row_features([EXAMPLES[:2], EXAMPLES[2:]], runs.LENGTHS, network.architecture)
    for features in (flat_features(EXAMPLES, network.architecture), packed):
        network.zero_grad()
        SummedLoss(network)(**features).backward()
        for name, parameter in network.named_parameters():
            torch.testing.assert_close(parameter.grad, theirs.get_parameter(name).grad, atol=1e-3, rtol=1e-3)

    (export := tmp_path / "export").mkdir()
    write_network(export, network, max_length=8)
    again = transformers.AutoModelForSeq2SeqLM.from_pretrained(export)
    torch.testing.assert_close(torch.cat([output.logits[0] for output in their_outputs(again, EXAMPLES)]), expected)
    for name, own in network.architecture.special_ids.items():
        assert own == getattr(again.generation_config, name) == families.CONFIGS[family][name]


@each_family
def test_greedy_tokens_and_scores_on_each_device(family, tmp_path, poptorch):
    theirs, network = families.save_model(family, tmp_path), read_network(tmp_path).eval()
    prompts, options = [Prompt(tiny.example(3 + seed, 1, seed).inputs) for seed in range(6)], SearchConfig(max_length=8)
    batches = [torch.tensor(prompt.inputs)[None] for prompt in prompts]
    expected = [theirs.generate(x, attention_mask=torch.ones_like(x), max_length=9)[0, 1:].tolist() for x in batches]
    scores = [-output.loss.item() * output.logits.shape[1] for output in their_outputs(theirs, EXAMPLES)]
    for estimator in (runs.cpu(), runs.ipu(layers_per_ipu=[1, 1, 1, 1])):
        predictor = estimator.predictor(network, runs.LENGTHS)
        assert [best.tokens for (best,) in predictor.generate(prompts, options)] == expected
        assert predictor.score(EXAMPLES) == pytest.approx(scores, rel=1e-4)
    assert [best.tokens for (best,) in generate_as_on_a_gpu(network, prompts, options)] == expected


@pytest.mark.parametrize("lora", [None, pytest.param(ipu_t5.LoRA(2), marks=pytest.mark.slow)], ids=["whole", "LoRA"])
def test_layers_with_their_own_bias_train_alike_recomputed_and_pipelined(lora, poptorch):
    architecture, found = dataclasses.replace(tiny.UMT5, decoder_start_token_id=4), []
    pipeline = runs.ipu(layers_per_ipu=[1, 1, 1, 1], recompute_checkpoint_every_layer=True)
    for estimator in (runs.cpu(), ipu_t5.TorchEstimator("cpu", "float32", recompute=True), pipeline):
        network = with_lora(runs.network(architecture), lora)
        found.append((runs.losses(runs.train(estimator, network, range(2))[0]), runs.weights(network)))
    torch.testing.assert_close(found[1:], [found[0]] * 2, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("on_ipu", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["cpu", "ipu"])
@each_family
def test_the_trainer_runs_it_on_our_network(family, on_ipu, tmp_path, request, monkeypatch):
    if on_ipu:
        request.getfixturevalue("poptorch")
    model, data = families.save_model(family, tmp_path / "model"), tiny_models.dataset("t5", 6)
    data[0]["labels"] = torch.tensor([5, -100, 7, 8, 2])
    batch = transformers.default_data_collator(data)
    loss = model(**batch).loss.item()
    tokens = model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_length=6)
    tiny_models.forbid_transformers_network(monkeypatch)
    settings = {"max_steps": 1, "predict_with_generate": True, "config": {"layers_per_ipu": [2, 2]}}
    settings.update(gradient_accumulation_steps=6, per_device_train_batch_size=1)
    trainer = tiny_models.trainer("t5", tmp_path / "run", model=model, train_dataset=data, **settings)
    np.testing.assert_array_equal(trainer.predict(data, max_length=6).predictions[:, : tokens.shape[1]], tokens)
    assert trainer.train().training_loss == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        {"feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu"},
        {"feed_forward_proj": "relu", "dense_act_fn": "gelu_new"},
        {"feed_forward_proj": "gelu", "is_gated_act": True},
        {"feed_forward_proj": "gated-swish"},
    ],
    ids=str,
)
def test_the_activation_is_the_one_that_transformers_runs(config, tmp_path):
    is_gated = config.get("is_gated_act") or "gated" in config["feed_forward_proj"]
    write_network(tmp_path, T5.random(tiny.T5_1_1 if is_gated else tiny.T5_1_0, seed=0), max_length=8)
    edit(tmp_path, **config)
    (export := tmp_path / "export").mkdir()
    write_network(export, network := read_network(tmp_path), max_length=8)
    for folder in (tmp_path, export):
        (output,) = their_outputs(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), EXAMPLES[:1])
        torch.testing.assert_close(our_logits(network, EXAMPLES[:1]), output.logits[0], atol=2e-5, rtol=0)


def edit(folder, **changes):
    (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **changes}))


def test_a_start_id_may_be_in_the_generation_config_alone(tmp_path):
    write_network(tmp_path, T5.random(dataclasses.replace(tiny.T5_1_0, decoder_start_token_id=7), 0), max_length=8)
    edit(tmp_path, decoder_start_token_id=None, eos_token_id=[2])
    assert read_architecture(tmp_path).special_ids == {
        "pad_token_id": 0,
        "eos_token_id": 2,
        "decoder_start_token_id": 7,
    }


def test_an_mt5_is_saved_as_it_was_made(tmp_path):
    write_network(tmp_path, network := T5.random(dataclasses.replace(tiny.T5_1_0, model_type="mt5"), 0), max_length=8)
    assert read_network(tmp_path).architecture == network.architecture


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 10**12}, "vocab_size must be at most"),
        ({"vocab_size": 4_000_000, "d_model": 20_000}, "another size than its weights: shared.weight"),
        ({"layer_norm_epsilon": "1e-6"}, "layer_norm_epsilon must be a number"),
        ({"eos_token_id": [1, 2]}, "eos_token_id must be a whole number"),
        ({"decoder_start_token_id": 192}, "decoder_start_token_id must be at most 191"),
        ({"model_type": ["t5"]}, "isn't a T5"),
        ({"feed_forward_proj": None}, "feed_forward_proj is None"),
        ({"tie_word_embeddings": "no", "scale_decoder_outputs": "no"}, "must be True or False"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized, by gptq"),
        ({"architectures": ["T5ForSequenceClassification"]}, "writes no text"),
    ],
    ids=str,
)
def test_a_bad_config_is_refused_by_its_file_and_cause(changes, message, tmp_path):
    write_network(tmp_path, T5.random(tiny.T5_1_0, seed=0), max_length=8)
    edit(tmp_path, **changes)
    with pytest.raises(ipu_t5.UserError, match=rf"config\.json.*{message}"):
        read_network(tmp_path)


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("encoder.block.0.layer.0.SelfAttention.k.weight", torch.int8, "has quantized weights"),
        ("decoder.embed_tokens.weight", torch.float32, "several embedding tables that differ"),
    ],
)
def test_weights_that_would_load_wrongly_are_refused(name, dtype, message, tmp_path):
    write_network(tmp_path, network := T5.random(tiny.T5_1_0, seed=0), max_length=8)
    tensors = {name: x.detach() for name, x in network.named_parameters()}
    changed = (tensors.get(name, tensors["shared.weight"]) * 9).to(dtype)
    safetensors.torch.save_file({**tensors, name: changed}, tmp_path / "model.safetensors")
    with pytest.raises(ipu_t5.UserError, match=message):
        read_network(tmp_path)


def test_longt5_is_refused_by_every_route_and_the_remedy_works(tmp_path, make_model, task):
    config = transformers.LongT5Config(**tiny_models.T5, decoder_start_token_id=0, local_radius=3)
    (model := transformers.LongT5ForConditionalGeneration(config)).save_pretrained(folder := tmp_path / "long")
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "base_model_name_or_path": str(folder)})
    )
    safetensors.torch.save_file({}, adapter / "adapter_model.safetensors")
    for call in (
        lambda: make_model(model_spec=config),
        lambda: make_model(model_spec=folder).predict(["red"]),
        lambda: make_model(model_spec=adapter).predict(["red"]),
        lambda: make_model().train(task, 1, init_checkpoint=folder),
        lambda: make_model(model_spec=None).finetune(task, 1, folder),
    ):
        with pytest.raises(ipu_t5.UserError, match=r"'longt5' model .*IPUTrainer"):
            call()
    trainer = tiny_models.trainer("t5", tmp_path / "trainer", model=model, max_steps=4, warmup_steps=0)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before

    model.config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(ipu_t5.UserError, match="can't train quantized weights"):
        tiny_models.trainer("t5", tmp_path / "quantized", model=model)
