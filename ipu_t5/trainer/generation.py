"""A script's call to `generate`, as Transformers' own code settles it, and the same in our decoders' terms."""

from __future__ import annotations

import copy
import inspect
from typing import Any, Mapping

import torch
import transformers
from torch import Tensor, nn

from ipu_t5.core.checks import check_int, check_type
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.lengths import MAX_GIVEN_LENGTH
from ipu_t5.core.seeds import derive_seed
from ipu_t5.decoding.options import MAX_BEAMS, SearchConfig
from ipu_t5.decoding.transformers_options import from_transformers
from ipu_t5.nn.features import Features
from ipu_t5.trainer.devices import TorchDevice, cast_floats

_LIMITS = {"max_length": MAX_GIVEN_LENGTH, "max_new_tokens": MAX_GIVEN_LENGTH, "num_beams": MAX_BEAMS}
_SPECIAL_IDS = ("decoder_start_token_id", "eos_token_id", "pad_token_id")


def set_generation_config(model: nn.Module, given: Any) -> None:
    """Makes a config, or the one in a file, folder or repository, the model's own, with which it is saved."""
    try:
        config = transformers.Seq2SeqTrainer.load_generation_config(given)
    except (OSError, ValueError) as error:
        raise UserError(f"generation_config can't be used. {error}") from None
    generator = _generator(model)
    if config.decoder_start_token_id is None and config.bos_token_id is None:  # Nothing could generate with it.
        own = vars(generator.generation_config)
        config.update(**{name: own[name] for name in _SPECIAL_IDS if getattr(config, name) is None})
    generator.generation_config = config


class Generation:
    """A call to the model's `generate` with these `keywords`. Making one refuses any that are wrong."""

    def __init__(self, model: Any, keywords: Mapping[str, Any]):
        self._model, self._generator, self._keywords = model, _generator(model), dict(keywords)
        for name in _LIMITS.keys() & {name for name, value in keywords.items() if value is not None}:
            check_int(name, keywords[name], maximum=_LIMITS[name])
        try:
            self.config, others = self._generator._prepare_generation_config(**{"generation_config": None, **keywords})
        except ValueError as error:
            raise UserError(f"Transformers refuses these settings for generation. {error}") from None
        check_type("do_sample", self.config.do_sample or False, bool)
        functions = (self._generator.generate, self._generator.forward)
        known = ["tokenizer", *(name for each in functions for name in inspect.signature(each).parameters)]
        for name in others.keys() - known:
            raise UserError(f"{name!r} is no option of generate.{did_you_mean(name, [*vars(self.config), *known])}")
        if self.config.return_dict_in_generate:
            raise UserError("Predictions are tokens alone. Leave out return_dict_in_generate, or call model.generate.")
        self._options, self._unsupported = from_transformers(vars(self.config))
        self._unsupported.update({name: type(value).__name__ for name, value in others.items() if value})
        for name in (*_SPECIAL_IDS, "num_return_sequences"):
            usual = getattr(self._generator.config, name, None) if name in _SPECIAL_IDS else 1
            if getattr(self.config, name) not in (usual, [usual]):
                self._unsupported[name] = getattr(self.config, name)

    def described(self) -> dict[str, str]:
        """The settings that decide the outputs, as text."""
        return {name: str(value) for name, value in {**self._options, **self._unsupported}.items()}

    def decoder_prompts(self, batch: Features) -> Tensor:
        """What each output begins with, [rows, 1 or more]. A batch that only Transformers can continue is refused."""
        rows, start, given = len(batch["input_ids"]), self._generator.config.decoder_start_token_id, _inputs(batch)
        prompts, given = self._generator._prepare_decoder_input_ids_for_generation(
            rows, "input_ids", given, torch.tensor(start), torch.device("cpu")
        )
        if (prompts[:, 0] != start).any() or not given.get("decoder_attention_mask", torch.ones(1)).all():
            raise UserError(
                "An IPU can't continue padded decoder_input_ids. Give them one length, or set use_cpu=True."
            )
        return prompts

    def search(self, prompt_length: int = 1) -> SearchConfig:
        """The same search for our decoders. Settings that they lack are refused."""
        if self._unsupported:
            names = ", ".join(self._unsupported)
            raise UserError(f"Generation on an IPU can't honour {names}. Leave that out, or set use_cpu=True.")
        config = self._with_lengths(prompt_length)
        # Transformers' lengths count the prompt and the start token, and our least counts EOS.
        most = check_int("max_length", config.max_length, minimum=prompt_length + 1) - prompt_length
        least = max(0, (config.min_length or 0) - prompt_length + 1)
        return SearchConfig(**{**self._options, "max_length": most, "min_length": least})

    def by_transformers(self, device: TorchDevice, batches: Mapping[int, Features], seed: int) -> list[Tensor]:
        """Calls the model's own `generate`, and pads each batch's tokens to the longest output allowed."""
        outputs, length = [], self._with_lengths(1).max_length
        for first_row, batch in batches.items():
            inputs = {**cast_floats(_inputs(batch), torch.float32), **self._keywords}
            tokens = device.forward(self._model, inputs, self._model.generate, derive_seed(seed, "sample", first_row))
            padding = (0, max(0, length - tokens.shape[1]))
            outputs.append(nn.functional.pad(tokens.cpu(), padding, value=self.config.pad_token_id or 0))
        return outputs

    def _with_lengths(self, prompt_length: int) -> transformers.GenerationConfig:
        given = vars(self._keywords.get("generation_config") or self._generator.generation_config)
        unset = [self._keywords.get(name, given[name]) is None for name in ("max_length", "min_length")]
        config = copy.copy(self.config)
        return self._generator._prepare_generated_length(config, *unset, "input_ids", prompt_length, None)


def _generator(model: nn.Module) -> Any:
    """The model that generates, within any wrapper such as PEFT's."""
    for module in model.modules():
        if isinstance(module, transformers.GenerationMixin):
            return module
    raise UserError(f"{type(model).__name__} can't generate. Leave out predict_with_generate and generation_config.")


def _inputs(batch: Features) -> Features:
    """As in `Seq2SeqTrainer`, `decoder_input_ids` are a prompt unless they have the labels' shape."""
    shapes = [batch[name].shape for name in ("labels", "decoder_input_ids") if name in batch]
    are_shifted = "labels" in batch and shapes[0] == shapes[-1]
    return {name: x for name, x in batch.items() if name != "labels" and not (are_shifted and "decoder_" in name)}
