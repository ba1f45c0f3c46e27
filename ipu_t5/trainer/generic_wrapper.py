"""Any model but a T5, run by its own code on whichever device."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ipu_t5.core.errors import UserError
from ipu_t5.core.global_generators import seeded_globally
from ipu_t5.core.meta_tensors import copy_module
from ipu_t5.estimators.ipu.tracing import TraceableCalls, freeze_in_copy, traceable_copy
from ipu_t5.models.costs import ModelProfile
from ipu_t5.models.measured_costs import measure_profile
from ipu_t5.nn.features import Features
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.batches import count_rows, split_rows, take_rows
from ipu_t5.trainer.devices import Device, IPUDevice, TorchDevice, cast_floats
from ipu_t5.trainer.generation import Generation
from ipu_t5.trainer.losses import LossFormula, count_labels, matching_formula
from ipu_t5.trainer.model_wrapper import BatchScore
from ipu_t5.trainer.pipelining import registration_of

_PROBED_ROWS = 8  # Enough that a loss with class weights is unlikely to pass for a plain one.
_NEVER_PREDICTIONS = ("loss", "past_key_values")
ComputeLoss = Callable[..., Any]  # A script's own `Trainer.compute_loss`.


class CollatedBatch(NamedTuple):
    """A `StepBatch` that holds a collator's tensors as they are."""

    features: Features
    num_examples: int
    loss_tokens: int
    num_tokens: int = 0
    attribute: None = None

    def shares(self, count: int) -> list[CollatedBatch]:
        """Its rows, divided among `count` processes. `loss_tokens` stays the whole step's."""
        return [self._replace(features=x, num_examples=count_rows(x)) for x in split_rows(self.features, count)]


class _ModelLoss(nn.Module):
    """The model's mean loss, or the script's own, as a sum."""

    def __init__(self, model: nn.Module, own_loss: ComputeLoss | None):
        super().__init__()
        self.model, self._own_loss = model, own_loss

    def forward(self, loss_count: int, **features: Any) -> Tensor:
        if self._own_loss:
            loss = self._own_loss(self.model, features, num_items_in_batch=torch.tensor(max(loss_count, 1)))
        else:
            loss = loss_of(self.model(**features), features)
        return loss * loss_count if loss_count else loss.nan_to_num() * 0  # A mean over no labels is NaN.


class _Logits(nn.Module):
    """The model's logits, with its inputs cast to the weights' dtype."""

    def __init__(self, model: nn.Module, traced: bool):
        super().__init__()
        self.model = model
        self._traced = traced

    def forward(self, **inputs: Tensor) -> Tensor:
        with TraceableCalls() if self._traced else contextlib.nullcontext():
            return _logits_of(self.model(**cast_floats(inputs, next(self.model.parameters()).dtype)), after_loss=False)


class _FormulaLoss(_Logits):
    """The summed loss of the rows that are real."""

    def __init__(self, model: nn.Module, traced: bool, formula: LossFormula, smoothing: float):
        super().__init__(model, traced)
        self._rows = formula.rows
        self._smoothing = smoothing

    def forward(self, labels: Tensor, is_real: Tensor, **inputs: Tensor) -> Tensor:  # type: ignore[override]
        if (mask := inputs.get("attention_mask")) is not None:
            # A padding row must attend to something: in float16 it would be NaN, which no weight of 0 removes.
            inputs["attention_mask"] = mask + (1 - is_real).to(mask.dtype).reshape(-1, *[1] * (mask.dim() - 1))
        return (self._rows(super().forward(**inputs), labels, self._smoothing) * is_real).sum()


class GenericWrapper:
    """The `ModelWrapper` for a model that runs its own code."""

    def __init__(
        self, model: Any, device: Device, args: IPUTrainingArguments, labels: list[str], own_loss: ComputeLoss | None
    ):
        self._model, self._own_loss = model, own_loss
        self._device = device
        self._label_names = labels
        self._smoothing = args.label_smoothing_factor
        self._seed = args.seed
        self._on_ipu = isinstance(device, IPUDevice)
        self._input_type = torch.float16 if self._on_ipu and not args.fp32 else torch.float32
        self._formula: LossFormula | None = None
        self._registration = registration_of(model)
        layers = self._registration.cut_points(model) if self._registration and self._on_ipu else []
        self.cut_points = [f"model.{name}" for name in layers] or ["model"]
        if args.gradient_checkpointing and not self._on_ipu:
            name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
            getattr(model, f"{name}_checkpointing_enable")({"use_reentrant": False})

    def workload(self, batch: Features, rows: int) -> GenericWorkload:
        formula = None if self._own_loss else self._formula_for(batch)
        if formula is None:
            return GenericWorkload(self, _ModelLoss(self._model, self._own_loss), batch, rows)
        model = self._trainable_copy(batch) if self._on_ipu else self._model
        return GenericWorkload(self, _FormulaLoss(model, self._on_ipu, formula, self._smoothing), batch, rows)

    def step_batch(self, batch: Features) -> CollatedBatch:
        return CollatedBatch(batch, count_rows(batch), self._count(batch))

    def features(self, batch: Features) -> Features:
        """The keyword arguments of the workload's module."""
        if self._formula is None or self._own_loss:
            return {**cast_floats(batch, torch.float32), "loss_count": self._count(batch)}
        is_real = torch.ones(count_rows(batch), dtype=torch.float32)
        return {**self._inputs(batch), "labels": self._labels(batch), "is_real": is_real}

    def score(
        self, batch: Features, with_logits: bool, ignore_keys: Sequence[str] | None, generates: bool
    ) -> BatchScore:
        has_labels = any(name in batch for name in self._label_names)
        own_loss = self._own_loss if has_labels and not generates else None
        formula = self._formula_for(batch) if has_labels and not own_loss else None
        predictions: Any
        if isinstance(self._device, IPUDevice):
            logits = self._device.forward(self._logits, self._inputs(batch), lambda: self.profile(batch)).float()
            loss, predictions = None, logits
        else:
            count, features = self._count(batch), cast_floats(batch, torch.float32)
            options = {"return_outputs": True, "num_items_in_batch": torch.tensor(max(count, 1))}
            result = self._device.forward(
                self._model, features, own_loss and (lambda **inputs: own_loss(self._model, inputs, **options))
            )
            outputs = result[1] if own_loss else result
            loss = float(loss_of(result, batch)) * count if has_labels and count else None
            logits = _logits_of(outputs, after_loss=True).cpu() if formula else torch.empty(0, dtype=torch.float32)
            predictions = self._predictions(outputs, has_labels, ignore_keys) if with_logits else None
        if formula:
            loss = float(formula.rows(logits, self._labels(batch), self._smoothing).sum())
        return BatchScore(loss, self._count(batch), predictions if with_logits else None)

    def generate(self, batches: Mapping[int, Features], generation: Generation) -> list[Tensor]:
        assert isinstance(self._device, TorchDevice)
        return generation.by_transformers(self._device, batches, self._seed)

    def compile_evaluation(self, batch: Features, with_logits: bool, generation: Generation | None) -> None:
        assert isinstance(self._device, IPUDevice)
        self._device.compile_forward(self._logits, self._inputs(batch), lambda: self.profile(batch))

    def profile(self, batch: Features) -> ModelProfile:
        probe = _Logits(copy_module(self._traceable), traced=False)
        with seeded_globally(self._seed):
            return measure_profile(probe, self.cut_points, self._inputs(take_rows(batch, slice(1))))

    @functools.cached_property
    def _traceable(self) -> nn.Module:
        return traceable_copy(self._model, self._registration.adapt if self._registration else None)

    @functools.cached_property
    def _logits(self) -> _Logits:
        return _Logits(self._traceable, traced=True)

    def _trainable_copy(self, batch: Features) -> nn.Module:
        """A traceable copy, with the weights that the loss doesn't reach frozen: an IPU trains only what it traces."""
        if any(getattr(module, "track_running_stats", False) for module in self._model.modules()):
            raise UserError("Batch norm's running statistics aren't fetched from an IPU. Train it with use_cpu=True.")
        probe = _Logits(copy_module(self._traceable), traced=False).eval()
        trained = {name: p for name, p in probe.model.named_parameters() if p.requires_grad}
        with seeded_globally(self._seed):
            output = probe(**self._inputs(take_rows(batch, slice(1)))).sum()
        gradients = torch.autograd.grad(output, list(trained.values()), allow_unused=True)
        model = copy_module(self._traceable)
        freeze_in_copy(model, [name for name, gradient in zip(trained, gradients) if gradient is None])
        return model

    def _formula_for(self, batch: Features) -> LossFormula | None:
        """The formula for the loss of each row, or None where the model's own loss will do."""
        if self._formula or not (self._on_ipu or self._smoothing):
            return self._formula
        rows = cast_floats(take_rows(batch, slice(_PROBED_ROWS)), torch.float32)
        outputs = TorchDevice(str(next(self._model.parameters()).device), "float32").forward(self._model, rows)
        loss = loss_of(outputs, rows)
        logits = _logits_of(outputs, after_loss=True)
        formula = matching_formula(loss, logits.cpu(), rows["labels"]) if "labels" in rows else None
        name = type(self._model).__name__
        if self._smoothing and not (formula and formula.smooths):
            raise UserError(f"{name}'s loss isn't a plain cross-entropy. Leave out label_smoothing_factor.")
        if formula is None:
            raise UserError(
                f"An IPU needs the loss row by row, and {name}'s isn't the cross-entropy, binary cross-entropy or "
                "squared error of its logits and labels. Run it on a GPU, or with use_cpu=True."
            )
        self._formula = formula
        return formula

    def _count(self, batch: Features) -> int:
        if not torch.is_tensor(batch.get("labels")):
            return count_rows(batch)
        return (self._formula.count if self._formula else count_labels)(batch["labels"])

    def _inputs(self, batch: Features) -> Features:
        inputs = {name: x for name, x in batch.items() if name not in self._label_names}
        shift = getattr(self._model, "prepare_decoder_input_ids_from_labels", None)
        if shift and "labels" in batch and "decoder_input_ids" not in batch:  # It won't see the labels itself.
            inputs["decoder_input_ids"] = shift(batch["labels"])
        return cast_floats(inputs, self._input_type)

    def _labels(self, batch: Features) -> Tensor:
        return cast_floats(batch, torch.float32)["labels"]

    def _predictions(self, outputs: Any, has_loss: bool, ignore_keys: Sequence[str] | None) -> Any:
        if isinstance(outputs, Mapping):
            usual = getattr(getattr(self._model, "config", None), "keys_to_ignore_at_inference", ())
            left_out = [*_NEVER_PREDICTIONS, *(usual if ignore_keys is None else ignore_keys)]
            outputs = [value for name, value in outputs.items() if name not in left_out]
        else:
            outputs = [outputs] if torch.is_tensor(outputs) else outputs[1 if has_loss else 0 :]
        return _to_host(outputs[0] if len(outputs) == 1 else outputs)


class GenericWorkload:
    """The `Workload` for such a model."""

    def __init__(self, wrapper: GenericWrapper, module: _ModelLoss | _FormulaLoss, example: Features, rows: int):
        self.module: nn.Module = module
        self.cut_points: Sequence[str] = wrapper.cut_points
        self.batch_size = rows
        self._wrapper = wrapper
        self._model = module.model
        self._example = example

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self._model.named_parameters() if parameter.requires_grad}

    def fixed_rows(self, batch: CollatedBatch) -> Features:
        return self._wrapper.features(batch.features)

    def row_bytes(self) -> int:
        profile = self.profile()
        return sum(part.activations.bytes(4) for part in (profile.embedding, *profile.layers, profile.head))

    def profile(self) -> ModelProfile:
        return self._wrapper.profile(self._example)

    def flat_micro_batches(self, batch: CollatedBatch, max_bytes: int, max_rows: int | None) -> Iterator[Features]:
        size = max_rows or 1
        for start in range(0, batch.num_examples, size):
            yield self._wrapper.features(take_rows(batch.features, slice(start, start + size)))


def loss_of(outputs: Any, features: Features) -> Tensor:
    if isinstance(outputs, Mapping):
        loss = outputs.get("loss")
    elif torch.is_tensor(outputs):
        loss = outputs
    else:
        loss = outputs[0]
    if loss is None or loss.dim():
        raise UserError(f"The model returned no loss for a batch of {list(features)}. Give the examples 'labels'.")
    return loss


def _logits_of(outputs: Any, after_loss: bool) -> Tensor:
    if not isinstance(outputs, Mapping):
        return outputs if torch.is_tensor(outputs) else outputs[1 if after_loss else 0]
    if "logits" not in outputs:
        raise UserError(
            f"The model returns {list(outputs)}, but an IPU and label smoothing both need one tensor called logits. "
            "Run it on a CPU or GPU, without smoothing."
        )
    return outputs["logits"]


def _to_host(value: Any) -> Any:
    if torch.is_tensor(value):
        return value.float().cpu() if value.is_floating_point() else value.cpu()
    return tuple(_to_host(item) for item in value if torch.is_tensor(item) or isinstance(item, (tuple, list)))
