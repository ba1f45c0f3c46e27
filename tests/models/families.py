"""Tiny random models of each published family, made by Transformers from the family's own config values."""

import json

import safetensors.torch
import torch
import transformers

SIZES = {"vocab_size": 512, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_heads": 3, "num_layers": 2, "dropout_rate": 0.0}
_UNTIED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
CONFIGS = {
    "UMT5": {"model_type": "umt5", **_UNTIED, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0},
    "Pile-T5": {"model_type": "umt5", **_UNTIED, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0},
    "CodeT5": {
        "model_type": "t5",
        "bos_token_id": 1,
        "pad_token_id": 0,
        "eos_token_id": 2,
        "decoder_start_token_id": 0,
    },
    "MADLAD-400": {"model_type": "t5", **_UNTIED, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0},
    "another start": {"model_type": "t5", "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 3},
}


def save_model(family, folder):
    """Writes its config and weights as Transformers 4 did, and returns the model that Transformers loads from them."""
    config = {**SIZES, **CONFIGS[family]}
    torch.manual_seed(0)
    made = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(**config))
    tensors = {name: x.detach() * 2 for name, x in made.named_parameters()}
    if not config.get("tie_word_embeddings", True):
        tensors["lm_head.weight"] = torch.randn(SIZES["vocab_size"], SIZES["d_model"]) / 4
    tensors.get("lm_head.weight", tensors["shared.weight"])[config["eos_token_id"]] *= 3  # So that some outputs end.
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    if family == "MADLAD-400":  # Its files have the table under the decoder's name alone.
        tensors = {name.replace("shared", "decoder.embed_tokens"): x for name, x in tensors.items()}
        safetensors.torch.save_file(tensors, folder / "renamed", {"format": "pt"})
        (folder / "renamed").replace(folder / "model.safetensors")
    return model
