"""A Transformers T5, run on our network. Both hold the same `Parameter`s, so there is nothing to copy back."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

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
from ipu_t5.trainer.devices import Device, IPUDevice, TorchDevice
from ipu_t5.trainer.generation import Generation
from ipu_t5.trainer.losses import CROSS_ENTROPY, IGNORE_INDEX
from ipu_t5.trainer.model_wrapper import BatchScore
from ipu_t5.training.objective import Objective, T5Workload

_FEATURES = ("input_ids", "attention_mask", "labels", "decoder_input_ids", "decoder_attention_mask")


def is_plain_t5(model: Any) -> bool:
    """Whether it is a T5 of Transformers' in which a script has changed no layer, hook or rate of dropout."""
    forward_owner = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
    if forward_owner.__name__ not in CLASS_NAMES.values():
        return False
    layers = list(model.modules())
    kinds = {type(x) for x in layers[1:] if type(x).__module__ != forward_owner.__module__}
    hooks = (table for x in layers for table in (x._forward_pre_hooks, x._forward_hooks, x._backward_hooks))
    code = [model.generate, *(x.forward for x in layers), *(hook for table in hooks for hook in table.values())]
    return (
        kinds == {nn.Linear, nn.Embedding, nn.Dropout, nn.ModuleList, type(ACT2FN[model.config.dense_act_fn])}
        and all(str(getattr(each, "__module__", "")).startswith(("transformers.", "torch.")) for each in code)
        and {x.p for x in layers if isinstance(x, nn.Dropout)} == {model.config.dropout_rate}
        and not any("forward" in vars(x) or x._backward_pre_hooks for x in layers)
    )


def network_sharing_weights(model: PreTrainedModel) -> T5 | None:
    """Our network on `model`'s own parameters, or None if it wouldn't compute the same, as with adapters."""
    if not is_plain_t5(model):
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

    def __init__(self, network: T5, device: Device, args: IPUTrainingArguments):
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

    def score(
        self, batch: Features, with_logits: bool, ignore_keys: Sequence[str] | None, generates: bool
    ) -> BatchScore:
        if "labels" not in batch and not with_logits:
            return BatchScore(None, 0, None)
        module, features = self._scoring(batch, with_logits)
        if isinstance(self._device, IPUDevice):
            output = self._device.forward(module, features, self._profile(batch)).float()
        else:
            output = self._device.forward(module, features).float().cpu()
        losses = CROSS_ENTROPY.rows(output, batch["labels"], self._smoothing) if with_logits else output
        return BatchScore(float(losses.sum()), CROSS_ENTROPY.count(batch["labels"]), output if with_logits else None)

    def generate(self, batches: Mapping[int, Features], generation: Generation) -> list[Tensor]:
        try:
            starts = {row: generation.decoder_prompts(batch) for row, batch in batches.items()}
            searches = {width: generation.search(width) for width in {x.shape[1] for x in starts.values()}}
        except UserError:
            if isinstance(self._device, IPUDevice):
                raise
            return generation.by_transformers(self._device, batches, self._seed)
        predictor = self._device.predictor(self._network, _lengths(next(iter(batches.values()))))
        pad_id, outputs = self._network.architecture.pad_token_id, {}
        with progress_bar(total=sum(map(len, starts.values())), desc="Generating", leave=False) as bar:
            for width, search in searches.items():
                alike = {row: x for row, x in starts.items() if x.shape[1] == width}
                prompts = [
                    Prompt(inputs, start[1:], derive_seed(self._seed, "sample", row + index))
                    for row in alike
                    for index, (inputs, start) in enumerate(zip(_inputs(batches[row]), alike[row].tolist()))
                ]
                outputs.update(
                    {row: nn.functional.pad(x, (0, search.max_length), value=pad_id) for row, x in alike.items()}
                )
                lines = (line for row in alike for line in outputs[row])
                for line, (best, *_) in zip(lines, predictor.generate(prompts, search, bar.update)):
                    line[width : width + len(best.tokens)] = torch.tensor(best.tokens)
        return [outputs[row] for row in batches]

    def compile_evaluation(self, batch: Features, with_logits: bool, generation: Generation | None) -> None:
        assert isinstance(self._device, IPUDevice)
        if "labels" in batch:
            self._device.compile_forward(*self._scoring(batch, with_logits), self._profile(batch))
        if generation:
            search = generation.search(generation.decoder_prompts(batch).shape[1])
            self._device.compile_generation(self._network, _lengths(batch), search)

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
