"""A Transformers T5, run on our network. Both hold the same `Parameter`s, so there is nothing to copy back."""

from __future__ import annotations

import dataclasses
import functools
from typing import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchShape, Lengths
from ipu_t5.core.logging import progress_bar
from ipu_t5.core.seeds import derive_seed
from ipu_t5.decoding.search import Prompt
from ipu_t5.models.architecture import CLASS_NAMES, Architecture
from ipu_t5.models.costs import ModelProfile, profile_of
from ipu_t5.models.losses import TokenLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import Features, fixed_row_features, flat_features
from ipu_t5.nn.layouts import FixedShapeLayout
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.batches import count_rows
from ipu_t5.trainer.devices import Device, IPUDevice, TorchDevice
from ipu_t5.trainer.generation import generate_with_transformers, search_config, unsupported_options
from ipu_t5.trainer.losses import CROSS_ENTROPY, IGNORE_INDEX
from ipu_t5.trainer.model_wrapper import BatchScore
from ipu_t5.training.objective import Objective, T5Workload

_FEATURES = ("input_ids", "attention_mask", "labels", "decoder_input_ids", "decoder_attention_mask")


def network_sharing_weights(model: PreTrainedModel) -> T5 | None:
    """Our network on `model`'s own parameters, or None if `model` has adapters or another `forward`."""
    forward_owner = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
    if forward_owner.__name__ not in CLASS_NAMES.values() or not forward_owner.__module__.startswith("transformers."):
        return None
    try:
        architecture = Architecture.from_config(model.config.to_dict())
    except UserError:  # Such as another activation. Transformers' own code runs it.
        return None
    with torch.device("meta"):
        network = T5(dataclasses.replace(architecture, tie_word_embeddings=model.lm_head.weight is model.shared.weight))
    if dict(network.named_parameters()).keys() != dict(model.named_parameters()).keys():
        return None
    for name, _ in list(network.named_parameters(remove_duplicate=False)):
        parent, _, own = name.rpartition(".")
        setattr(network.get_submodule(parent), own, model.get_parameter(name))
    return network


class _Logits(nn.Module):
    def __init__(self, network: T5):
        super().__init__()
        self.network = network

    def forward(self, **features: Tensor) -> Tensor:
        tokens = features["encoder_input_tokens"], features["decoder_input_tokens"]
        layouts = FixedShapeLayout(features["encoder_segment_ids"]), FixedShapeLayout(features["decoder_segment_ids"])
        return self.network(*tokens, *layouts)


class T5Wrapper:
    """The `ModelWrapper` for a T5 that has a `network_sharing_weights`."""

    def __init__(self, model: PreTrainedModel, network: T5, device: Device, args: IPUTrainingArguments):
        self._model = model
        self._network = network
        self._device = device
        self._smoothing = args.label_smoothing_factor
        self._seed = args.seed
        self._logits = _Logits(network)
        self._losses = TokenLoss(network, label_smoothing=self._smoothing)

    def workload(self, batch: Features, rows: int) -> T5Workload:
        trained = {name for name, parameter in self._network.named_parameters() if parameter.requires_grad}
        objective = Objective(z_loss=0.0, label_smoothing=self._smoothing)
        return T5Workload(
            self._network, objective, BatchShape(rows, _lengths(batch)._asdict(), False), trained.__contains__
        )

    def step_batch(self, batch: Features) -> Batch:
        return Batch([[example] for example in _examples(batch, self._network.architecture)])

    def score(self, batch: Features, with_logits: bool, ignore_keys: Sequence[str] | None) -> BatchScore:
        if "labels" not in batch and not with_logits:
            return BatchScore(None, 0, None)
        module, features = self._scoring(batch, with_logits)
        if isinstance(self._device, IPUDevice):
            output = self._device.forward(module, features, self._profile(batch)).float()
        else:
            output = self._device.forward(module, features).float().cpu()
        losses = CROSS_ENTROPY.rows(output, batch["labels"], self._smoothing) if with_logits else output
        return BatchScore(float(losses.sum()), CROSS_ENTROPY.count(batch["labels"]), output if with_logits else None)

    def generate(self, batches: Sequence[Features], config: GenerationConfig) -> list[Tensor]:
        if isinstance(self._device, TorchDevice) and unsupported_options(config, self._network.architecture):
            return generate_with_transformers(self._model, self._device, batches, config, self._seed)
        inputs = [tokens for batch in batches for tokens in _inputs(batch)]
        prompts = [Prompt(tokens, seed=derive_seed(self._seed, "sample", index)) for index, tokens in enumerate(inputs)]
        options = search_config(config, self._network.architecture)
        predictor = self._device.predictor(self._network, _lengths(batches[0]))
        with progress_bar(total=len(prompts), desc="Generating", leave=False) as bar:
            outputs = predictor.generate(prompts, options, bar.update)
        architecture = self._network.architecture
        tokens = torch.full((len(prompts), 1 + options.max_length), architecture.pad_token_id)
        tokens[:, 0] = architecture.decoder_start_token_id
        for row, (best, *_) in zip(tokens, outputs):
            row[1 : 1 + len(best.tokens)] = torch.tensor(best.tokens)
        return list(tokens.split([count_rows(batch) for batch in batches]))

    def compile_evaluation(self, batch: Features, with_logits: bool, generation: GenerationConfig | None) -> None:
        assert isinstance(self._device, IPUDevice)
        if "labels" in batch:
            self._device.compile_forward(*self._scoring(batch, with_logits), self._profile(batch))
        if generation:
            self._device.compile_generation(
                self._network, _lengths(batch), search_config(generation, self._network.architecture)
            )

    def _scoring(self, batch: Features, with_logits: bool) -> tuple[nn.Module, Features]:
        examples = _examples(batch, self._network.architecture)
        if isinstance(self._device, TorchDevice) and not with_logits:
            return self._losses, flat_features(examples, self._network.architecture)
        features = fixed_row_features([[example] for example in examples], _lengths(batch), self._network.architecture)
        if not with_logits:
            return self._losses, features
        # As in Transformers, the positions after a target's end have logits too.
        features["decoder_input_tokens"] = _shifted(batch["labels"], self._network.architecture)
        features["decoder_segment_ids"] = torch.ones_like(features["decoder_segment_ids"])
        return self._logits, {name: x for name, x in features.items() if name.endswith(("input_tokens", "ids"))}

    def _profile(self, batch: Features) -> Callable[[], ModelProfile]:
        return functools.partial(profile_of, self._network, _lengths(batch), prefix="network.")


def _lengths(batch: Features) -> Lengths:
    _check_names(batch)
    return Lengths(batch["input_ids"].shape[1], batch["labels"].shape[1] if "labels" in batch else 1)


def _check_names(batch: Features) -> None:
    if "input_ids" not in batch or batch.keys() - _FEATURES:
        raise UserError(
            f"A T5's batch needs input_ids, and may hold only {', '.join(_FEATURES)}, but this one has {list(batch)}. "
            "Tokenize the examples, and drop the other columns."
        )


def _inputs(batch: Features) -> list[np.ndarray]:
    """Each row's tokens, without padding."""
    _check_names(batch)
    tokens = batch["input_ids"].numpy()
    is_real = batch["attention_mask"].numpy() != 0 if "attention_mask" in batch else np.ones_like(tokens, bool)
    runs_of_ones = (np.diff(is_real.astype(int), prepend=0) == 1).sum(1)  # [rows]
    if (runs_of_ones != 1).any():
        raise UserError("Each row's attention_mask must be one unbroken run of ones. Mask only padding.")
    return [row[real] for row, real in zip(tokens, is_real)]


def _examples(batch: Features, architecture: Architecture) -> list[Example]:
    if "labels" not in batch:
        raise UserError(
            f"A T5 needs labels for a loss or logits, and this batch has only {list(batch)}. "
            "Add them, or predict with IPUSeq2SeqTrainer and predict_with_generate=True."
        )
    labels = batch["labels"]
    has_label = labels != IGNORE_INDEX
    needed = has_label.flip(1).cumsum(1).flip(1) > 0  # Up to each row's last label.
    given = batch.get("decoder_input_ids")
    mask = batch.get("decoder_attention_mask")
    if given is not None and (given.shape != labels.shape or (given != _shifted(labels, architecture))[needed].any()):
        raise UserError("A T5's decoder_input_ids must be its labels, shifted right. Leave them out.")
    if mask is not None and not mask[has_label].all():
        raise UserError("decoder_attention_mask hides positions that have labels. Set those labels to -100.")
    padded = labels.masked_fill(~has_label, architecture.pad_token_id)
    rows = zip(_inputs(batch), padded.numpy(), has_label.float().numpy(), needed.sum(1).clamp(min=1))
    return [Example(inputs, targets[:end], weights[:end]) for inputs, targets, weights, end in rows]


def _shifted(labels: Tensor, architecture: Architecture) -> Tensor:
    padded = labels.masked_fill(labels == IGNORE_INDEX, architecture.pad_token_id)
    return nn.functional.pad(padded[:, :-1], (1, 0), value=architecture.decoder_start_token_id)
