"""Tiny Transformers models without dropout, and data sets for them."""

import dataclasses
from pathlib import Path

import pytest
import torch
import transformers

from ipu_t5.trainer import IPUConfig, IPUSeq2SeqTrainer, IPUSeq2SeqTrainingArguments

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24, "num_labels": 3}
TEXT = {**SIZES, "vocab_size": 40, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_layers": 1, "dropout_rate": 0.0}
AUDIO = {
    **SIZES,
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 3),
    "classifier_proj_size": 8,
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "layerdrop": 0.0,
    "apply_spec_augment": False,
    **dict.fromkeys(["hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout"], 0.0),
}
MODELS = {
    "t5": ("T5ForConditionalGeneration", {**T5, "decoder_start_token_id": 0}),
    "vit": ("ViTForImageClassification", {**SIZES, "image_size": 8, "patch_size": 4}),
    "wav2vec2": ("Wav2Vec2ForSequenceClassification", AUDIO),
    "masked_wav2vec2": ("Wav2Vec2ForSequenceClassification", {**AUDIO, "do_stable_layer_norm": True}),
    "bert": ("BertForSequenceClassification", TEXT),
    "roberta": ("RobertaForSequenceClassification", TEXT),
    "xlm_roberta": ("XLMRobertaForSequenceClassification", TEXT),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {
            **SIZES,
            "vocab_size": 40,
            "hidden_dim": 24,
            "dropout": 0.0,
            "attention_dropout": 0.0,
            "seq_classif_dropout": 0.0,
        },
    ),
    "tagger": ("BertForTokenClassification", TEXT),
}
# A tiny epsilon would blow rounding errors up to whole steps. The norm is low enough for clipping to act.
ARGUMENTS = {
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,
    "weight_decay": 0.3,
    "max_grad_norm": 0.1,
    "warmup_steps": 1,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 3,
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": [],
}


def model(kind, **changes):
    name, config = MODELS[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    return model_class(model_class.config_class(**{**config, **changes}))


def dataset(kind, count=14):
    generator = torch.Generator().manual_seed(count)
    return [_example(kind, index, generator) for index in range(count)]


def _example(kind, index, generator):
    label = {"labels": torch.tensor(index % 3)}
    if kind == "vit":
        return {"pixel_values": torch.randn(3, 8, 8, generator=generator).half().float(), **label}
    if kind.endswith("wav2vec2"):
        mask = {"attention_mask": (torch.arange(96) < 50 + 3 * index).long()} if kind != "wav2vec2" else {}
        return {"input_values": torch.randn(96, generator=generator).half().float(), **mask, **label}
    tokens, mask = torch.randint(3, 40, (8,), generator=generator), (torch.arange(8) < 3 + index % 5).long()
    if kind == "t5":
        label = {"labels": torch.cat([tokens[:2], torch.tensor([1, -100, -100])])}
    if kind == "tagger":
        label = {"labels": (tokens % 3).masked_fill(mask == 0, -100)}
    return {"input_ids": tokens * mask, "attention_mask": mask, **label}


def trainer(kind, folder, config=None, **settings):
    """`settings` are training arguments or the trainer's own. `config` holds an `IPUConfig`'s fields."""
    names = {field.name for field in dataclasses.fields(IPUSeq2SeqTrainingArguments)}
    arguments = {name: settings.pop(name) for name in names & set(settings)}
    args = IPUSeq2SeqTrainingArguments(str(folder), **{**ARGUMENTS, "fp32": True, **arguments})
    defaults = {"model": model(kind), "train_dataset": dataset(kind), "eval_dataset": dataset(kind, 7)}
    return IPUSeq2SeqTrainer(ipu_config=IPUConfig(**config or {}), args=args, **{**defaults, **settings})


def forbid_transformers_network(monkeypatch):
    """A hook wouldn't do: the trainer runs Transformers' own code for a T5 that has one."""
    for name in ("T5", "MT5", "UMT5"):
        kind = getattr(transformers, f"{name}ForConditionalGeneration")
        monkeypatch.setattr(kind, "__call__", lambda *_, **__: pytest.fail("Transformers' own network ran"))


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def saved_steps(trainer):
    return sorted(int(path.name.split("-")[1]) for path in Path(trainer.args.output_dir).glob("checkpoint-*"))


def weights(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])
