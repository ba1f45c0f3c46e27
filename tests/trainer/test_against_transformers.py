"""Transformers' own `Trainer` and `generate` are the reference, for the CPU and for the stand-in."""

import copy
import functools
import tempfile

import numpy as np
import pytest
import torch
import transformers

from tests.trainer import tiny_models
from tests.trainer.tiny_models import losses, weights

PIPELINE = {"layers_per_ipu": [0, 2], "inference_device_iterations": 2}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def their_data(kind, count):
    """To smooth, Transformers takes the labels away from the model, so a T5 needs its decoder's inputs."""
    data = tiny_models.dataset(kind, count)
    if kind != "t5":
        return data
    shift = tiny_models.model(kind).prepare_decoder_input_ids_from_labels
    return [{**example, "decoder_input_ids": shift(example["labels"])} for example in data]


@functools.lru_cache(None)
def reference(kind, **changes):
    """In batches of 6, 6 and 2, without accumulation, whose weighting differs between releases."""
    pytest.importorskip("accelerate")
    settings = {**tiny_models.ARGUMENTS, "per_device_train_batch_size": 6, "gradient_accumulation_steps": 1, **changes}
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(folder, use_cpu=True, **settings)
        trainer = InOrder(tiny_models.model(kind), args, train_dataset=their_data(kind, 14))
        trainer.train()
        return losses(trainer), weights(trainer.model), trainer.predict(their_data(kind, 7))


def check(trainer, expected):
    their_losses, their_weights, theirs = expected
    model = trainer.model
    result = trainer.train()
    assert result.global_step == 6
    assert losses(trainer) == pytest.approx(their_losses, abs=1e-4)  # Transformers 4 logs four decimals.
    assert result.training_loss == pytest.approx(np.mean(their_losses), abs=1e-4)
    torch.testing.assert_close(weights(model), their_weights, atol=1e-4, rtol=0)

    ours = trainer.predict(trainer.eval_dataset)
    logits = theirs.predictions[0] if isinstance(theirs.predictions, tuple) else theirs.predictions
    np.testing.assert_allclose(ours.predictions, logits, atol=1e-3)
    np.testing.assert_array_equal(ours.label_ids, theirs.label_ids)
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], abs=1e-4)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(theirs.metrics["test_loss"], abs=1e-4)


@pytest.mark.parametrize("kind", ["t5", "vit", "wav2vec2", "bert"])
def test_each_step_on_the_cpu(make, kind):
    check(make(kind, train_sampling_strategy="sequential"), reference(kind))


@pytest.mark.parametrize("kind", ["t5", "vit", "wav2vec2", "masked_wav2vec2", "bert"])
def test_each_step_in_a_pipeline(make, poptorch, kind):
    # T5's head is back on the first IPU, so its pipeline is deeper.
    batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6} if kind == "t5" else {}
    check(make(kind, config=PIPELINE, train_sampling_strategy="sequential", **batch), reference(kind))
    assert poptorch.machine.compiled[0].route == ([0, 1, 0] if kind == "t5" else [0, 1])
    assert not poptorch.machine.held


@pytest.mark.parametrize(
    "kind, changes",
    [
        ("t5", {"label_smoothing_factor": 0.2, "lr_scheduler_type": "cosine"}),
        ("vit", {"label_smoothing_factor": 0.2, "lr_scheduler_type": "constant_with_warmup"}),
        ("t5", {"optim": "adafactor"}),
        ("vit", {"optim": "sgd", "learning_rate": 0.3}),
    ],
)
def test_other_recipes(make, kind, changes):
    trainer = make(kind, train_sampling_strategy="sequential", **changes)
    trainer.train()
    assert losses(trainer) == pytest.approx(reference(kind, **changes)[0], abs=1e-4)
    torch.testing.assert_close(weights(trainer.model), reference(kind, **changes)[1], atol=1e-4, rtol=0)


def test_sgd_spares_biases_in_a_pipeline(make, poptorch):
    changes = {"optim": "sgd", "learning_rate": 0.03, "max_grad_norm": 0}
    check(make("vit", config=PIPELINE, train_sampling_strategy="sequential", **changes), reference("vit", **changes))


@pytest.mark.parametrize("changes", [{}, {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}])
def test_t5_runs_on_our_network_with_ragged_labels(make, monkeypatch, changes):
    model, data = tiny_models.model("t5", **changes), tiny_models.dataset("t5", 6)
    data[0]["labels"], data[1]["labels"] = torch.tensor([5, -100, 7, 8, 1]), torch.full((5,), -100)
    data[2] = {**data[2], **{name: data[2][name].flip(0) for name in ("input_ids", "attention_mask")}}
    expected = model(**transformers.default_data_collator(data)).loss.item()
    before = weights(model)
    tiny_models.forbid_transformers_network(monkeypatch)
    assert make(
        "t5", model=model, train_dataset=data, max_steps=1, warmup_steps=0
    ).train().training_loss == pytest.approx(expected)
    assert not torch.equal(weights(model), before)


def test_a_t5_with_weights_of_the_users_runs_as_it_is(make):
    model, recipe = tiny_models.model("t5"), {"label_smoothing_factor": 0.2, "lr_scheduler_type": "cosine"}
    model.adapter, calls = torch.nn.Linear(1, 1), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    trainer = make("t5", model=model, train_sampling_strategy="sequential", **recipe)
    trainer.train()
    assert calls and losses(trainer) == pytest.approx(reference("t5", **recipe)[0], abs=1e-4)


def test_generation_sees_the_trained_weights(make):
    model = tiny_models.model("t5", initializer_factor=3.0)
    trainer = make("t5", model=model, predict_with_generate=True, generation_max_length=4, learning_rate=0.1)
    before = trainer.predict(trainer.eval_dataset).predictions
    trainer.train()
    after = trainer.predict(trainer.eval_dataset).predictions
    batch = transformers.default_data_collator(trainer.eval_dataset)
    expected = model.cpu().eval().generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_length=4)
    np.testing.assert_array_equal(after[:, : expected.shape[1]], expected)
    assert (after != before).any()


@pytest.mark.parametrize(
    "on_ipu, options", [(False, {}), (True, {}), (True, {"no_repeat_ngram_size": 1}), (False, {"bad_words_ids": [[5]]})]
)
def test_generation(make, request, on_ipu, options):
    if on_ipu:
        request.getfixturevalue("poptorch")
    model = tiny_models.model("t5", initializer_factor=3.0).eval()
    trainer = make("t5", model=model, predict_with_generate=True, generation_max_length=9)
    inputs = [{name: x[name] for name in ("input_ids", "attention_mask")} for x in trainer.eval_dataset]
    expected = model.generate(**transformers.default_data_collator(inputs), max_length=6, **options)
    for data in (trainer.eval_dataset, inputs):
        output = trainer.predict(data, max_length=6, **options)
        np.testing.assert_array_equal(output.predictions, expected)
        assert ("test_loss" in output.metrics) == (data is not inputs)
    assert len({tuple(row) for row in expected.tolist()}) > 1
    assert trainer.predict(inputs, num_beams=2).predictions.shape == (7, 9)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"num_beams": 2, "length_penalty": 2.0}])
def test_beam_search(make, monkeypatch, options):
    if "length_penalty" in options and transformers.__version__.startswith("4."):
        pytest.skip("We stop as Transformers 5 does. 4.46 also counts a beam that has just ended as able to improve.")
    trainer = make("t5", predict_with_generate=True, learning_rate=0.03)
    trainer.train()  # A little, so that outputs end at several lengths.
    data = tiny_models.dataset("t5", 24)
    batch = transformers.default_data_collator(data)
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    expected = copy.deepcopy(trainer.model).cpu().eval().generate(**inputs, max_length=9, **options)
    expected = expected.masked_fill((expected == 1).cumsum(1).cumsum(1) > 1, 0)  # Some releases pad with EOS.
    tiny_models.forbid_transformers_network(monkeypatch)
    np.testing.assert_array_equal(
        trainer.predict(data, max_length=9, **options).predictions[:, : expected.shape[1]], expected
    )
    assert len(set((expected != 0).sum(1).tolist())) > 1
