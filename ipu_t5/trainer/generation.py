"""Transformers' `GenerationConfig`, in our decoders' terms."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from ipu_t5.core.batch import EOS_ID, PAD_ID
from ipu_t5.core.checks import check_int
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.decoding import SearchConfig
from ipu_t5.nn.features import Features
from ipu_t5.trainer.devices import Host, cast

_DEFAULT_LENGTH = 20
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
_BEAMS = ("num_beams", "length_penalty")
_HANDLED = ("max_length", "max_new_tokens", *_BEAMS, "do_sample", *_SAMPLING, "use_cache", "transformers_version")
# Values at which an option does what our decoders do. Any other is idle when it is None, 0, False or empty.
_IDLE = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("num_return_sequences", "num_beam_groups"), (1,)),
    "eos_token_id": (EOS_ID, [EOS_ID]),
}


def generation_config(model: Any, given: Any, overrides: Mapping[str, Any]) -> Any:
    """`given`, or else the model's own config, with the `overrides` that aren't None."""
    if isinstance(given, (str, Path)):
        file = Path(given)
        given = GenerationConfig.from_pretrained(*((file.parent, file.name) if file.is_file() else (given,)))
    config = copy.deepcopy(given or model.generation_config)
    for name, value in overrides.items():
        if not hasattr(config, name):
            raise UserError(f"{name!r} is no option of a GenerationConfig.{did_you_mean(name, vars(config))}")
        if value is not None:
            setattr(config, name, value)
    if overrides.get("max_length") and not overrides.get("max_new_tokens"):
        config.max_new_tokens = None
    if (config.num_return_sequences or 1) > 1:
        raise UserError("Metrics need one output for each input. Leave out num_return_sequences.")
    return config


def options_we_lack(config: Any) -> list[str]:
    defaults = vars(GenerationConfig())
    changed = {name: x for name, x in vars(config).items() if x is not None and x != defaults.get(name)}
    lacking = [
        name
        for name, value in changed.items()
        if not (name.startswith("_") or name in _HANDLED or (value in _IDLE[name] if name in _IDLE else not value))
    ]
    lacking += ["a negative length_penalty"] * ((config.length_penalty or 0) < 0)
    return lacking + ["do_sample with num_beams"] * bool(config.do_sample and (config.num_beams or 1) > 1)


def as_decoding(config: Any) -> SearchConfig:
    if lacking := options_we_lack(config):
        raise UserError(f"Generation on an IPU can't honour {', '.join(lacking)}. Leave that out, or set use_cpu=True.")
    if not config.do_sample:
        alpha = 1.0 if config.length_penalty is None else config.length_penalty
        return SearchConfig(config.num_beams or 1, alpha=alpha, max_length=_new_tokens(config), as_transformers=True)
    temperature, top_k, top_p = (
        x if getattr(config, name) is None else getattr(config, name) for name, x in _SAMPLING.items()
    )
    return SearchConfig(1, temperature, int(top_k) or -1, top_p, max_length=_new_tokens(config))


def generate_with_transformers(model: Any, host: Host, batches: Sequence[Features], config: Any) -> list[Tensor]:
    outputs = []
    for batch in batches:
        inputs = {name: x for name, x in batch.items() if name != "labels" and not name.startswith("decoder_")}
        tokens = host.forward(model, {**cast(inputs, torch.float32), "generation_config": config}, model.generate).cpu()
        missing = max(0, 1 + _new_tokens(config) - tokens.shape[1])
        outputs.append(torch.nn.functional.pad(tokens, (0, missing), value=config.pad_token_id or PAD_ID))
    return outputs


def _new_tokens(config: Any) -> int:
    """`max_length` counts the start token."""
    return config.max_new_tokens or check_int("max_length", config.max_length or _DEFAULT_LENGTH, minimum=2) - 1
