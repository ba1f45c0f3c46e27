"""Transformers' `GenerationConfig`, in our decoders' terms."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from ipu_t5.core.checks import check_int, check_type
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.lengths import MAX_GIVEN_LENGTH
from ipu_t5.core.seeds import derive_seed
from ipu_t5.decoding.options import MAX_BEAMS, SearchConfig
from ipu_t5.decoding.transformers_options import SHARED_SETTINGS, from_transformers
from ipu_t5.models.architecture import Architecture
from ipu_t5.nn.features import Features
from ipu_t5.trainer.devices import TorchDevice, cast_floats

_DEFAULT_LENGTH = 20
_LIMITS = {"max_length": MAX_GIVEN_LENGTH, "max_new_tokens": MAX_GIVEN_LENGTH, "num_beams": MAX_BEAMS}
_HANDLED = (
    *SHARED_SETTINGS,
    "use_cache",
    "bos_token_id",  # An encoder-decoder starts from decoder_start_token_id.
    "transformers_version",
)
# Values at which an option does what our decoders do. Any other has no effect when it is None, 0, False or empty.
_NEUTRAL_VALUES = {
    **dict.fromkeys(("encoder_repetition_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("num_return_sequences", "num_beam_groups"), (1,)),
}


def generation_config(
    model: PreTrainedModel, given: GenerationConfig | str | Path | None, overrides: Mapping[str, Any]
) -> GenerationConfig:
    """`given`, or else the model's own config, with the `overrides` that aren't None."""
    if isinstance(given, (str, Path)):
        file = Path(given)
        if file.is_file():
            given = GenerationConfig.from_pretrained(file.parent, file.name)
        else:
            given = GenerationConfig.from_pretrained(given)
    config: GenerationConfig = copy.deepcopy(given or model.generation_config)
    for name, value in overrides.items():
        if not hasattr(config, name):
            raise UserError(f"{name!r} is no option of a GenerationConfig.{did_you_mean(name, vars(config))}")
        if value is not None:
            setattr(config, name, value)
    if overrides.get("max_length") and not overrides.get("max_new_tokens"):
        config.max_new_tokens = None
    for name, limit in _LIMITS.items():
        if (value := getattr(config, name)) is not None:
            check_int(name, value, maximum=limit)
    if config.do_sample is not None:
        check_type("do_sample", config.do_sample, bool)
    if (config.num_return_sequences or 1) > 1:
        raise UserError("Metrics need one output for each input. Leave out num_return_sequences.")
    return config


def chosen_options(config: GenerationConfig) -> dict[str, str]:
    """The options that aren't at their defaults, as text."""
    incidental = ("transformers_version", "use_cache")
    return {name: str(x) for name, x in _changed(config).items() if not name.startswith(("_", *incidental))}


def _changed(config: GenerationConfig) -> dict[str, Any]:
    defaults = vars(GenerationConfig())
    return {name: x for name, x in vars(config).items() if x is not None and x != defaults.get(name)}


def unsupported_options(config: GenerationConfig, architecture: Architecture) -> list[str]:
    """The options in `config` that our decoders can't honour."""
    neutral = {**_NEUTRAL_VALUES, **{name: (own, [own]) for name, own in architecture.special_ids.items()}}
    unsupported = [name for name, value in _changed(config).items() if not _is_supported(name, value, neutral)]
    if (config.length_penalty or 0) < 0:
        unsupported.append("a negative length_penalty")
    if config.early_stopping == "never":
        unsupported.append("early_stopping='never'")
    if config.do_sample and (config.num_beams or 1) > 1:
        unsupported.append("do_sample with num_beams")
    return unsupported


def _is_supported(name: str, value: object, neutral: Mapping[str, Sequence[object]]) -> bool:
    if name.startswith("_") or name in _HANDLED:
        return True
    return value in neutral[name] if name in neutral else not value


def search_config(config: GenerationConfig, architecture: Architecture) -> SearchConfig:
    """The same search for our decoders. Options that they lack are refused."""
    if unsupported := unsupported_options(config, architecture):
        raise UserError(
            f"Generation on an IPU can't honour {', '.join(unsupported)}. Leave that out, or set use_cpu=True."
        )
    options, _ = from_transformers(vars(config))
    return SearchConfig(**{**options, "max_length": _new_tokens(config)})


def generate_with_transformers(
    model: PreTrainedModel, device: TorchDevice, batches: Sequence[Features], config: GenerationConfig, seed: int
) -> list[Tensor]:
    """Calls the model's own `generate`, and pads each batch's tokens to the longest output allowed."""
    outputs = []
    for index, batch in enumerate(batches):
        inputs = {name: x for name, x in batch.items() if name != "labels" and not name.startswith("decoder_")}
        inputs = {**cast_floats(inputs, torch.float32), "generation_config": config}
        tokens = device.forward(model, inputs, model.generate, derive_seed(seed, "sample", index)).cpu()
        missing = max(0, 1 + _new_tokens(config) - tokens.shape[1])
        outputs.append(torch.nn.functional.pad(tokens, (0, missing), value=config.pad_token_id or 0))
    return outputs


def _new_tokens(config: GenerationConfig) -> int:
    """The most tokens to generate. Transformers' `max_length` counts the start token."""
    return config.max_new_tokens or check_int("max_length", config.max_length or _DEFAULT_LENGTH, minimum=2) - 1
