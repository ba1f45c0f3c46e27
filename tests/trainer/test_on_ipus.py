"""What an IPU needs, on the stand-in."""

import numpy as np
import pytest
import torch
import transformers

from ipu_t5 import UserError
from ipu_t5.trainer import pipelining, register_model
from tests.trainer import tiny_models
from tests.trainer.tiny_models import losses, weights

pytestmark = pytest.mark.usefixtures("poptorch")
TWO_IPUS = {"layers_per_ipu": [1, 1]}


def both(make, kind, model=None, **settings):
    """Trains on the CPU and on the stand-in."""
    settings = {"max_steps": 3, "config": TWO_IPUS, **settings}
    trainers = [
        make(kind, use_cpu=on_cpu, model=model() if model else tiny_models.model(kind), **settings)
        for on_cpu in (True, False)
    ]
    for trainer in trainers:
        trainer.train()
    return trainers


@pytest.mark.parametrize("kind", ["t5", "vit", "masked_wav2vec2", "bert"])
def test_float16(make, poptorch, kind):
    cpu, ipu = both(
        make, kind, fp32=False, config={"layers_per_ipu": [1, 1]} if kind != "t5" else {}, learning_rate=1e-3
    )
    assert losses(ipu) == pytest.approx(losses(cpu), abs=0.02)  # The third batch is mostly padding.
    assert ipu.evaluate()["eval_loss"] == pytest.approx(cpu.evaluate()["eval_loss"], abs=0.02)
    assert weights(ipu.model).dtype == torch.float32
    if kind in ("vit", "masked_wav2vec2"):
        assert all(torch.float16 in [x.dtype for x in each.micro_batch] for each in poptorch.machine.compiled)


@pytest.mark.parametrize("kind", ["roberta", "xlm_roberta", "distilbert"])
def test_other_text_classifiers(make, kind):
    cpu, ipu = both(make, kind)
    assert losses(ipu) == pytest.approx(losses(cpu), abs=1e-5)


@pytest.mark.parametrize("labels", [torch.tensor(0.5), torch.tensor([1.0, 0.0, 1.0])])
def test_regression_and_several_labels(make, labels):
    data = [{**example, "labels": labels * (index % 2)} for index, example in enumerate(tiny_models.dataset("bert"))]
    cpu, ipu = both(make, "bert", lambda: tiny_models.model("bert", num_labels=labels.numel()), train_dataset=data)
    assert losses(ipu) == pytest.approx(losses(cpu), abs=1e-5)


def test_a_step_is_one_call_of_the_total_batch_on_every_device(make, poptorch):
    settings = {"n_ipu": 4, "ipu_config_overrides": "device_iterations=2", "per_device_train_batch_size": 1}
    cpu, ipu = both(
        make, "vit", train_dataset=tiny_models.dataset("vit", 29), max_steps=-1, num_train_epochs=1, **settings
    )
    assert ipu.ipu_config.batch_size_factor() == 2 * 2 * 3
    (executor,) = poptorch.machine.compiled
    assert (ipu.state.global_step, executor.calls, executor.ipus) == (3, 3, 4)
    torch.testing.assert_close(weights(ipu.model), weights(cpu.model), atol=1e-4, rtol=0)


def test_evaluating_and_resuming_change_nothing_and_share_the_ipus(make, poptorch):
    poptorch.machine.reset(2)
    plain = make("vit", "plain", config=TWO_IPUS)
    busy = make("vit", config=TWO_IPUS, eval_strategy="steps", eval_steps=2, save_strategy="steps", save_steps=2)
    plain.train(), busy.train()
    assert len(poptorch.machine.compiled) == 3
    resumed = make("vit", "resumed", config=TWO_IPUS)
    resumed.train(f"{busy.args.output_dir}/checkpoint-4")
    assert losses(plain) == losses(busy) == losses(resumed)
    evaluated = [entry["eval_loss"] for entry in busy.state.log_history if "eval_loss" in entry]
    assert len(set(evaluated)) == 3
    assert evaluated[-1] == pytest.approx(make("vit", model=plain.model, use_cpu=True).evaluate()["eval_loss"])


def test_an_error_in_the_metrics_saves_the_weights_on_the_ipus(make):
    settings = {"config": {**TWO_IPUS, "device_iterations": 2}, "eval_strategy": "epoch"}
    whole, resumed = make("vit", "whole", **settings), make("vit", **settings)
    with pytest.raises(ZeroDivisionError):
        make("vit", compute_metrics=lambda _: 1 / 0, **settings).train()
    whole.train(), resumed.train(True)
    assert losses(resumed) == losses(whole) and len(resumed.state.log_history) == len(whole.state.log_history)


def test_recomputing_gives_poptorch_one_tensor_at_a_time(make, poptorch, monkeypatch):
    given = []
    monkeypatch.setattr(poptorch, "recomputationCheckpoint", lambda x: given.append(x) or x)
    cpu, ipu = both(make, "bert", config={"layers_per_ipu": [2, 0]}, gradient_checkpointing=True)
    assert given and all(map(torch.is_tensor, given))
    assert losses(ipu) == pytest.approx(losses(cpu), abs=1e-5)


def test_padding_never_reaches_the_metrics(make):
    seen = []
    trainer = make("bert", compute_metrics=lambda result: seen.append(result) or {}, include_inputs_for_metrics=True)
    trainer.evaluate()
    assert seen[0].predictions.shape == (7, 3)
    np.testing.assert_array_equal(seen[0].label_ids, np.arange(7) % 3)
    np.testing.assert_array_equal(seen[0].inputs, [example["input_ids"].tolist() for example in trainer.eval_dataset])


@pytest.mark.parametrize("kind", ["t5", "bert"])
def test_dynamic_padding_is_explained_before_compiling(make, poptorch, kind):
    def pad_to_longest(examples):
        batch = transformers.default_data_collator(examples)
        width = batch["attention_mask"].sum(1).max()
        return {**batch, **{name: batch[name][:, :width] for name in ("input_ids", "attention_mask")}}

    trainer = make(kind, data_collator=pad_to_longest)
    for call in (trainer.train, trainer.evaluate):
        with pytest.raises(UserError, match=r"fixed shapes.*padding='max_length'"):
            call()
    assert not poptorch.machine.compiled
    assert make(kind, data_collator=pad_to_longest, use_cpu=True, max_steps=1).train().global_step == 1


def test_wav2vec2_trains_without_masking_or_layer_drop_and_keeps_its_config(make, said):
    random = tiny_models.model("wav2vec2", apply_spec_augment=True, layerdrop=0.5, mask_time_length=2)
    trainers = [make("wav2vec2", max_steps=2, **settings) for settings in ({"model": random}, {"use_cpu": True})]
    for trainer in trainers:
        trainer.train()
    assert losses(trainers[0]) == pytest.approx(losses(trainers[1]), abs=1e-5)
    assert "can't be traced" in said()
    assert random.config.apply_spec_augment and random.config.layerdrop == 0.5


def test_a_transform_that_workers_cannot_get(make):
    with pytest.raises(UserError, match=r"can't be pickled.*dataloader_num_workers=0"):
        make("vit", data_collator=lambda examples: examples, dataloader_num_workers=1).train()


def test_an_unregistered_model(make, poptorch, monkeypatch):
    monkeypatch.setattr(pipelining, "_REGISTERED", dict(pipelining._REGISTERED))
    with pytest.raises(UserError, match=r"register_model\(BertForTokenClassification.*force_to_pipelined"):
        make("tagger")
    cpu, forced = both(make, "tagger", force_to_pipelined=True)
    register_model(transformers.BertForTokenClassification, "bert.layers")
    with pytest.raises(UserError, match=r"bert\.encoder\.layer"):
        make("tagger")
    register_model(transformers.BertForTokenClassification, "bert.encoder.layer")
    registered = make("tagger", config=TWO_IPUS, max_steps=3)
    registered.train()
    assert [executor.route for executor in poptorch.machine.compiled] == [[0], [0, 1]]
    for trainer in (forced, registered):
        assert losses(trainer) == pytest.approx(losses(cpu), abs=1e-5)


def test_a_loss_of_the_users_own_is_never_swapped_for_another(make):
    class Doubled(transformers.ViTForImageClassification):
        def forward(self, pixel_values, labels=None):
            outputs = super().forward(pixel_values=pixel_values, labels=labels)
            return {"loss": 2 * outputs.loss, "logits": outputs.logits}

    model = tiny_models.model("vit")
    plain = make("vit", model=model, use_cpu=True).evaluate()["eval_loss"]
    model.__class__ = Doubled
    assert make("vit", model=model, use_cpu=True).evaluate()["eval_loss"] == pytest.approx(2 * plain)
    with pytest.raises(UserError, match="row by row"):
        make("vit", model=model).train()


def test_errors_name_the_trainers_arguments(make):
    with pytest.raises(UserError, match=r"optim='adamw_torch'.*lamb=True"):
        make("t5", optim="adafactor").train()
    with pytest.raises(UserError, match=r"can't clip gradients for LAMB.*Use max_grad_norm=0 or AdamW"):
        make("t5", lamb=True).train()
    assert np.isfinite(make("t5", lamb=True, max_grad_norm=0, max_steps=1).train().training_loss)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda p: (torch.optim.RMSprop(p), None), "can't run RMSprop"),
        (lambda p: (torch.optim.Adam(p, weight_decay=0.1), None), "this weight decay"),
        (lambda p: (torch.optim.AdamW(p, amsgrad=True), None), "amsgrad"),
        (lambda p: (torch.optim.AdamW([{"params": p[:1], "lr": 1.0}, {"params": p[1:]}]), None), "differ in .*lr"),
        (lambda p: (None, torch.optim.lr_scheduler.OneCycleLR(torch.optim.AdamW(p), 0.1, 6)), "cycle_momentum=False"),
    ],
)
def test_optimizers_that_an_ipu_lacks(make, poptorch, build, message):
    model = tiny_models.model("vit")
    with pytest.raises(UserError, match=message):
        make("vit", model=model, optimizers=build(list(model.parameters()))).train()
    assert not poptorch.machine.compiled


def test_weights_can_be_frozen_only_before_the_first_step(make):
    def freezing(event):
        callback = transformers.TrainerCallback()
        setattr(callback, event, lambda *_, model, **__: model.vit.requires_grad_(False) and None)
        return {"callbacks": [callback]}

    cpu, ipu = both(make, "vit", **freezing("on_train_begin"))
    assert torch.equal(weights(ipu.model.vit), weights(tiny_models.model("vit").vit))
    assert losses(ipu) == pytest.approx(losses(cpu), abs=1e-5)
    late = make("vit", "late", **freezing("on_step_end"))
    with pytest.raises(UserError, match="which weights are frozen"):
        late.train()
    assert tiny_models.saved_steps(late) == [1]


def test_generation_options_that_an_ipu_lacks_are_refused_before_any_work(make, poptorch):
    trainer = make("t5", predict_with_generate=True, compute_metrics=lambda _: {})
    for option in ({"bad_words_ids": [[5]]}, {"prefix_allowed_tokens_fn": max}, {"logits_processor": [max]}):
        with pytest.raises(UserError, match=min(option)):
            trainer.predict(trainer.eval_dataset, **option)
    trainer.model.generation_config.suppress_tokens = [5]
    with pytest.raises(UserError, match="suppress_tokens"):
        trainer.train()
    assert not poptorch.machine.compiled


def test_a_decoder_prompt_is_continued(make):
    model = tiny_models.model("t5", initializer_factor=3.0).eval()
    rows = [{"input_ids": [5 + index, 6, 1], "decoder_input_ids": [21 + index, 22]} for index in range(4)]
    expected = model.generate(**transformers.default_data_collator(rows), max_length=7, min_length=7)
    trainer = make("t5", model=model, predict_with_generate=True)
    np.testing.assert_array_equal(trainer.predict(rows, max_length=7, min_length=7).predictions, expected)


@pytest.mark.parametrize("kind, programs", [("t5", 4), ("vit", 2)])
def test_compile_only_fills_the_cache_without_an_ipu(make, poptorch, tmp_path, kind, programs):
    settings = {"config": {"executable_cache_dir": str(tmp_path / "cache")}, "compute_metrics": lambda _: {}}
    settings.update(predict_with_generate=kind == "t5", generation_max_length=4, max_steps=1)
    poptorch.machine.reset(0)
    with pytest.raises(SystemExit) as exited:
        make(kind, compile_only=True, **settings)
    assert exited.value.code == 0
    poptorch.machine.reset()
    trainer = make(kind, **settings)
    trainer.train(), trainer.evaluate()
    assert [executor.cache_hit for executor in poptorch.machine.compiled] == [True] * programs


@pytest.mark.parametrize("where", [{}, {"use_cpu": True}, {"ipu_target": "rehearsal"}, {"ipu_target": "ipu_model"}])
def test_the_model_card_says_ipu_only_after_an_ipu_worked(make, tmp_path, where):
    trainer = make("vit", config={**TWO_IPUS, "replication_factor": 2}, max_steps=1, **where)
    trainer.create_model_card()
    assert "IPU" not in (tmp_path / "run" / "README.md").read_text()
    trainer.train()
    trainer.create_model_card(tags="vision", dataset="noise")
    card = (tmp_path / "run" / "README.md").read_text()
    assert ("- distributed_type: IPU" in card) == (not where)
    for line in ("total_train_batch_size: 12", "learning_rate: 0.01", "training_steps: 1", "vision"):
        assert f"- {line}\n" in card
