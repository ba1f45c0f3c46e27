"""Ordinary scripts, each run through `Seq2SeqTrainer` and through ours: the same weights, predictions and files."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers.optimization import Adafactor, AdafactorSchedule

from ipu_t5 import UserError
from ipu_t5.decoding.transformers_options import SHARED_SETTINGS, from_transformers
from ipu_t5.trainer import IPUSeq2SeqTrainer, IPUSeq2SeqTrainingArguments
from tests.trainer import tiny_models
from tests.trainer.tiny_models import losses, weights

pytest.importorskip("accelerate")

ARGUMENTS = {
    **tiny_models.ARGUMENTS,
    "per_device_train_batch_size": 6,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 1,
    "predict_with_generate": True,
    "generation_max_length": 7,
    "use_cpu": True,
}
IDS = {"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
EACH_EPOCH = {"eval_strategy": "epoch", "num_train_epochs": 4}


class InOrder(transformers.Seq2SeqTrainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def rows(count):
    """Of several lengths, for the collator to pad."""
    generator = torch.Generator().manual_seed(count)
    texts = [torch.randint(3, 40, (2 + index % 5,), generator=generator).tolist() for index in range(count)]
    return [{"input_ids": [*text, 1], "labels": [*text[:3], 1], "id": "unused"} for text in texts]


class AtStep(transformers.TrainerCallback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if state.global_step == self.step:
            self.act(model, optimizer)


# Each set-up takes a new model and a tokenizer. It returns training arguments as "args", `predict`'s as "predict",
# a subclass's "methods", and the trainer's own.


def plain(model, tokenizer):
    return {"processing_class": tokenizer}


def beams_and_smoothing(model, tokenizer):
    return {"args": {"generation_num_beams": 3, "label_smoothing_factor": 0.1, "lr_scheduler_type": "cosine"}}


def a_generation_config(model, tokenizer):
    config = transformers.GenerationConfig(max_new_tokens=4, min_new_tokens=3, no_repeat_ngram_size=1, **IDS)
    return {"args": {"generation_config": config}}  # Its max_new_tokens beats generation_max_length.


def the_models_own_settings(model, tokenizer):
    model.generation_config.update(max_length=5, repetition_penalty=1.5, suppress_tokens=[1])
    return {"args": {"generation_max_length": None}}


def the_calls_length(model, tokenizer):
    return {"predict": {"max_new_tokens": 9, "min_length": 9, "length_penalty": 1.0}}


def constraints(model, tokenizer):
    processors = transformers.LogitsProcessorList([transformers.SequenceBiasLogitsProcessor([[[9], 2.0]])])
    allowed = {"prefix_allowed_tokens_fn": lambda row, ids: [9, 20 + len(ids)] if len(ids) > 1 else [10 + row]}
    return {"predict": {"logits_processor": processors, "num_beams": 2, **allowed}}


def several_outputs(model, tokenizer):
    return {"predict": {"num_beams": 2, "num_return_sequences": 2}}


def adafactor_by_name(model, tokenizer):
    return {"args": {"optim": "adafactor", "lr_scheduler_type": "constant"}}


def adafactor_with_its_own_schedule(model, tokenizer):
    optimizer = Adafactor(model.parameters())
    return {"optimizers": (optimizer, AdafactorSchedule(optimizer))}


def rates_by_layer_in_one_cycle(model, tokenizer):
    groups = [{"params": model.encoder.block.parameters()}, {"params": model.decoder.parameters(), "weight_decay": 0.5}]
    optimizer = torch.optim.AdamW(groups, eps=1e-4, amsgrad=True)  # The other weights still count in the clipped norm.
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.003, 0.03], 7))}


def sgd_with_momentum(model, tokenizer):
    return {"optimizers": (torch.optim.SGD(model.parameters(), 0.3, momentum=0.9, nesterov=True), None)}


def unfreezing(model, tokenizer):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    model.encoder.requires_grad_(False)
    return {"optimizers": (optimizer, None), "callbacks": [AtStep(2, lambda model, _: model.requires_grad_(True))]}


def unfreezing_what_the_default_optimizer_lacks(model, tokenizer):
    model.encoder.block.requires_grad_(False)
    return {"callbacks": [AtStep(2, lambda model, _: model.requires_grad_(True))]}


def freezing(model, tokenizer):
    return {"callbacks": [AtStep(3, lambda model, _: model.decoder.requires_grad_(False))]}


def adding_a_group(model, tokenizer):
    def add(model, optimizer):
        optimizer.add_param_group({"params": model.encoder.block.requires_grad_(True).parameters(), "lr": 0.005})

    model.encoder.block.requires_grad_(False)
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", **EACH_EPOCH}
    return {"callbacks": [AtStep(2, add)], "args": plateau}


def a_plateau_and_the_best_model(model, tokenizer):
    schedule = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}}
    return {"args": {**EACH_EPOCH, **schedule, "save_strategy": "epoch", "load_best_model_at_end": True}}


def early_stopping_by_a_metric(model, tokenizer):
    best = {"save_strategy": "epoch", "load_best_model_at_end": True, "metric_for_best_model": "rows"}
    return {
        "args": {**EACH_EPOCH, **best},
        "compute_metrics": lambda result: {"rows": len(result.predictions)},
        "callbacks": [transformers.EarlyStoppingCallback(1)],
    }


def lora(model, tokenizer):
    peft = pytest.importorskip("peft")
    return {"model": peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=2))}


def a_hook_and_checkpointing(model, tokenizer):
    model.encoder.final_layer_norm.register_forward_hook(lambda module, inputs, output: output * 2)
    return {"args": {"gradient_checkpointing": True}}


def a_hook_on_the_model_itself(model, tokenizer):
    def hide_first(module, arguments, keywords):
        return arguments, {**keywords, "labels": keywords["labels"][:, 1:].clone(), "decoder_input_ids": None}

    model.register_forward_pre_hook(lambda *call: hide_first(*call) if model.training else None, with_kwargs=True)
    return {}


def a_backward_hook(model, tokenizer):
    model.decoder.final_layer_norm.register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    return {}


def a_hook_on_a_gradient(model, tokenizer):
    model.shared.weight.register_hook(lambda gradient: gradient * (torch.arange(40) > 20)[:, None])
    return {}


def another_activation(model, tokenizer):
    model.encoder.block[0].layer[1].DenseReluDense.act = torch.nn.Tanh()
    return {}


def sgd_by_its_arguments(model, tokenizer):
    if transformers.__version__.startswith("4."):
        pytest.skip("It gives SGD no optim_args.")
    return {"args": {"optim": "sgd", "optim_args": "momentum=0.9, nesterov=true", "learning_rate": 0.03}}


def a_subclass_with_its_own_loss(model, tokenizer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super(type(self), self).compute_loss(model, inputs, return_outputs=True)
        loss = loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss

    return {"methods": {"compute_loss": compute_loss}, "args": {"label_smoothing_factor": 0.1, **EACH_EPOCH}}


def a_loss_function_with_accumulation(model, tokenizer):
    if transformers.__version__.startswith("4."):
        pytest.skip("Its Seq2SeqTrainer has no compute_loss_func.")

    def weighted(outputs, labels, num_items_in_batch):
        scores = outputs.logits.transpose(1, 2)
        total = torch.nn.functional.cross_entropy(scores, labels, torch.linspace(0.5, 2, 40), reduction="sum")
        return total / (num_items_in_batch or (labels != -100).sum())

    batches = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    return {"compute_loss_func": weighted, "args": batches}


def model_init(model, tokenizer):
    return {"model": None, "model_init": lambda trial: copy.deepcopy(model)}


SETUPS = [
    *(plain, beams_and_smoothing, a_generation_config, the_models_own_settings, the_calls_length, constraints),
    *(adafactor_with_its_own_schedule, rates_by_layer_in_one_cycle, unfreezing, freezing, lora),
    *(a_plateau_and_the_best_model, a_subclass_with_its_own_loss, a_hook_on_the_model_itself),
    *(
        pytest.param(each, marks=pytest.mark.slow)
        for each in (
            *(several_outputs, adafactor_by_name, sgd_with_momentum, adding_a_group, early_stopping_by_a_metric),
            *(a_hook_and_checkpointing, model_init, a_backward_hook, a_hook_on_a_gradient, another_activation),
            *(sgd_by_its_arguments, a_loss_function_with_accumulation, unfreezing_what_the_default_optimizer_lacks),
        )
    ),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory, pieces):
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "spiece.model").write_bytes(pieces.read_bytes())
    return transformers.T5Tokenizer.from_pretrained(folder)


def build(is_ours, setup, tokenizer, folder, **arguments):
    # Smooth, so that a difference in rounding doesn't grow into one in a gradient.
    model = tiny_models.model("t5", feed_forward_proj="gated-gelu")
    model.decoder.block[0].layer[1].EncDecAttention.o.weight.data *= 8  # So that outputs depend on inputs.
    given = {"model": model, **setup(model, tokenizer)}
    arguments = {**ARGUMENTS, **given.pop("args", {}), **arguments}
    options = given.pop("predict", {})
    if is_ours:
        args = IPUSeq2SeqTrainingArguments(str(folder), train_sampling_strategy="sequential", **arguments)
    else:
        args = transformers.Seq2SeqTrainingArguments(str(folder), **arguments)
    data = {"train_dataset": rows(14), "eval_dataset": rows(4)}
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    kind = type("Script", (IPUSeq2SeqTrainer if is_ours else InOrder,), given.pop("methods", {}))
    return kind(args=args, data_collator=collator, **data, **given), options


def texts(predictions):
    """Each row up to its EOS, whatever pads it."""
    ended = [row[: row.index(1) + 1] if 1 in row else row for row in predictions.tolist()]
    return [np.trim_zeros([max(token, 0) for token in row], "b") for row in ended]


def saved(folder):
    """The settings in each file. Evaluating makes Transformers write out the generation settings' defaults."""
    defaults = getattr(transformers.GenerationConfig, "_get_default_generation_params", dict)()
    files = {}
    for path in Path(folder).iterdir():
        values = json.loads(path.read_text()) if path.name.endswith("config.json") else {}
        values = {key: sorted(x, key=str) if isinstance(x, list) else x for key, x in values.items()}
        files[path.name] = {
            key: x
            for key, x in values.items()
            if not key.startswith("_") and x != defaults.get(key) and not str(x).startswith(str(folder.anchor))
        }
    return files


@pytest.mark.parametrize("setup", SETUPS)
def test_both_trainers_agree(setup, tokenizer, tmp_path):
    results = []
    for is_ours in (False, True):
        trainer, options = build(is_ours, setup, tokenizer, tmp_path / str(is_ours))
        trainer.train()
        trainer.save_model(str(folder := tmp_path / f"model-{is_ours}"))
        results.append((trainer, trainer.predict(rows(8), **options), saved(folder)))
    (theirs, their_output, their_files), (ours, our_output, our_files) = results

    assert losses(ours) == pytest.approx(losses(theirs), abs=2e-4)
    scores = [[x["eval_loss"] for x in each.state.log_history if "eval_loss" in x] for each in (ours, theirs)]
    assert scores[0] == pytest.approx(scores[1], abs=2e-4)
    assert our_output.metrics["test_loss"] == pytest.approx(their_output.metrics["test_loss"], abs=0.05)  # Of means.
    rates = [[x["learning_rate"] for x in each.state.log_history if "loss" in x] for each in (ours, theirs)]
    if not transformers.__version__.startswith("4."):  # 4.46 logs the next step's.
        assert rates[0] == pytest.approx(rates[1], rel=1e-3)
    torch.testing.assert_close(weights(ours.model), weights(theirs.model), atol=1e-4, rtol=0)
    assert texts(our_output.predictions) == texts(their_output.predictions)
    assert len(set(map(tuple, texts(our_output.predictions)))) > 1
    # Their training arguments are a pickle, and ours JSON.
    assert their_files.keys() - our_files.keys() == {"training_args.bin"}
    assert {name: our_files.get(name, {}) for name in their_files} == their_files


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup", [adafactor_with_its_own_schedule, rates_by_layer_in_one_cycle, unfreezing, a_plateau_and_the_best_model]
)
def test_a_resume_is_exact(setup, tokenizer, tmp_path):
    whole, resumed = (build(True, setup, tokenizer, tmp_path / name, save_strategy="epoch")[0] for name in "ab")
    whole.train()
    resumed.train(tmp_path / "a" / ("checkpoint-6" if whole.state.global_step > 6 else "checkpoint-3"))
    assert losses(resumed) == losses(whole)
    assert torch.equal(weights(resumed.model), weights(whole.model))


def test_a_second_call_keeps_the_optimizers_averages(tokenizer, tmp_path):
    trainers = [build(is_ours, plain, tokenizer, tmp_path / str(is_ours), max_steps=3)[0] for is_ours in (True, False)]
    for trainer in trainers:
        trainer.train(), trainer.train()
    torch.testing.assert_close(*(weights(trainer.model) for trainer in trainers), atol=1e-4, rtol=0)


def test_embeddings_may_be_resized_between_two_calls(make):
    trainer = make("t5", max_steps=2)
    trainer.train()
    before = trainer.model.resize_token_embeddings(48, mean_resizing=False).weight.detach().clone()
    trainer.train()
    assert not torch.equal(trainer.model.shared.weight, before)


def test_an_optimizers_class_is_built_with_its_arguments(make):
    trainer = make("t5", max_steps=2, optimizer_cls_and_kwargs=(torch.optim.RMSprop, {"lr": 0.1, "alpha": 0.5}))
    trainer.train()
    assert trainer.optimizer.defaults["alpha"] == 0.5 and "square_avg" in next(iter(trainer.optimizer.state.values()))


def test_unfreezing_what_the_optimizer_lacks_is_reported(make, said):
    trainer = make("t5", max_steps=3, callbacks=[AtStep(1, lambda model, _: model.requires_grad_(True))])
    frozen = weights(trainer.model.encoder.requires_grad_(False))
    trainer.train()
    assert torch.equal(weights(trainer.model.encoder), frozen) and "the optimizer doesn't hold" in said()


def test_what_would_be_dropped_is_refused(make):
    def hook(model, _):
        model.lm_head.register_forward_hook(lambda *_: None)

    hooked = tiny_models.model("t5")
    hooked.shared.weight.register_hook(torch.neg)
    calls = {
        "A callback has changed": make("t5", "late", callbacks=[AtStep(1, hook)]).train,
        "optim_args' momentun": make("t5", optim="sgd", optim_args="momentun=0.9").train,
        "hook on a weight's gradient": make("t5", model=hooked, ipu_target="rehearsal").train,
        "can't run a compute_loss": lambda: make("t5", compute_loss_func=print, ipu_target="rehearsal"),
    }
    for message, call in calls.items():
        with pytest.raises(UserError, match=message):
            call()


def test_a_collator_and_a_loss_that_are_assigned_later_are_used(make):
    trainer = make("t5")
    trainer.data_collator = lambda rows: {**transformers.default_data_collator(rows), "weight": torch.tensor(3.0)}
    trainer.compute_loss = lambda model, inputs, **_: (inputs.pop("weight"), model(**inputs))
    assert trainer.evaluate()["eval_loss"] == 3


@pytest.mark.parametrize("kind", ["t5", "bert"])
def test_a_compiled_model_trains_and_is_saved_under_its_own_names(make, tmp_path, kind):
    plain, model = make(kind, "plain", max_steps=2), tiny_models.model(kind)
    compiled = make(kind, model=torch.compile(model, backend="eager"), max_steps=2)
    plain.train(), compiled.train(), compiled.save_model()
    assert torch.equal(weights(type(model).from_pretrained(tmp_path / "run")), weights(plain.model))


@pytest.mark.parametrize(
    "prompts, options",
    [
        ([[0, 21, 22]] * 3 + [[0, 23]], {"max_length": 7, "min_length": 6}),
        ([[21], [22], [23], [24]], {"max_new_tokens": 4, "min_new_tokens": 2, "num_beams": 2}),
        ([[0, 21], [22, 23], [0, 24], [0, 25]], {"max_length": 6}),
        (None, {}),
    ],
)
def test_decoder_prompts_and_lengths(make, prompts, options):
    model = tiny_models.model("t5", initializer_factor=3.0).eval()
    data = [{"input_ids": [5 + index, 6, 1]} for index in range(4)]
    data = [{**row, "decoder_input_ids": prompt} for row, prompt in zip(data, prompts)] if prompts else data
    batches = map(transformers.default_data_collator, (data[:3], data[3:]))
    expected = [row for batch in batches for row in texts(model.generate(**batch, **options))]
    assert texts(make("t5", model=model, predict_with_generate=True).predict(data, **options).predictions) == expected


def test_a_generation_config_that_cannot_be_saved_is_refused_at_once(make):
    config = transformers.GenerationConfig()
    config.temperature = 0.5
    with pytest.raises(UserError, match="temperature"):
        make("t5", generation_config=config)


def test_each_of_transformers_generation_settings_is_followed_refused_or_harmless():
    """A release that adds one must have it listed, or our decoders would drop it in silence."""
    harmless = ("cache", "assistant", "output_", "compile", "_lookbehind", "_token_id", "transformers_version")
    harmless += ("prompt_lookup", "max_matching_ngram", "speculation", "use_mtp", "low_memory", "prefill", "batching")
    harmless += ("remove_invalid_values", "diversity_penalty", "generation_kwargs")  # Of no effect by themselves.
    checked_by_the_trainer = ("num_return_sequences", "return_dict_in_generate")
    for name in vars(transformers.GenerationConfig()).keys() - {*SHARED_SETTINGS, *checked_by_the_trainer}:
        if not name.startswith("_") and not any(part in name for part in harmless):
            assert name in from_transformers({"do_sample": True, name: 7})[1]
