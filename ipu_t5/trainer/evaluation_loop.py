"""The loop behind `IPUTrainer.evaluate` and `predict`."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from ipu_t5.core.errors import UserError
from ipu_t5.nn.features import Features
from ipu_t5.trainer.batches import BatchLoader, count_rows
from ipu_t5.trainer.devices import Device, IPUDevice
from ipu_t5.trainer.losses import IGNORE_INDEX
from ipu_t5.trainer.model_wrapper import ModelWrapper


@dataclass
class EvaluationLoop:
    """One pass over a data set, which gathers its loss, predictions and labels."""

    wrapper: ModelWrapper
    device: Device
    label_names: Sequence[str]
    input_name: str | None  # Of the input to keep for the metrics.
    loss_only: bool
    generation: GenerationConfig | None  # None predicts logits.
    ignore_keys: Sequence[str] | None
    preprocess: Callable[[Any, Any], Any] | None

    examples: int = 0
    _losses: list[tuple[float, int]] = field(default_factory=list)
    _parts: dict[str, list[Any]] = field(default_factory=lambda: {"predictions": [], "labels": [], "inputs": []})

    def run(self, batches: BatchLoader, on_batch: Callable[[], None]) -> None:
        waiting: list[
            Features
        ] = []  # Generation takes all inputs at once, to sort them by length and to swap programs less.
        if isinstance(self.device, IPUDevice):
            batches.first()
        with self.device.keeping_attached() if isinstance(self.device, IPUDevice) else contextlib.nullcontext():
            for batch in batches:
                self._score(batch)
                if self._generates:
                    waiting.append(batch)
                on_batch()
        if not self.examples:
            raise UserError("The data set gave no batch. Add examples, or leave out dataloader_drop_last.")
        if waiting:
            for batch, tokens in zip(waiting, self.wrapper.generate(waiting, self.generation)):
                self._keep(batch, tokens)

    def compile(self, batches: BatchLoader) -> None:
        self.wrapper.compile_evaluation(
            batches.first(), self._with_logits, self.generation if self._generates else None
        )

    @property
    def loss(self) -> float | None:
        """The mean over every label, however they fell into batches."""
        if not self._losses:
            return None
        return sum(loss for loss, _ in self._losses) / max(1, sum(count for _, count in self._losses))

    def concatenated(self, name: str) -> Any:
        """The "predictions", "labels" or "inputs" as an array, a tuple of arrays, or None."""
        return _concatenate(self._parts[name]) if self._parts[name] else None

    @property
    def _generates(self) -> bool:
        return self.generation is not None and not self.loss_only

    @property
    def _with_logits(self) -> bool:
        return self.generation is None and not self.loss_only

    def _score(self, batch: Features) -> None:
        self.examples += count_rows(batch)
        if not self._with_logits and self._labels(batch) is None:
            return
        loss, count, logits = self.wrapper.score(batch, self._with_logits, self.ignore_keys)
        if loss is not None:
            self._losses.append((loss, count))
        if self._with_logits:
            self._keep(batch, logits)

    def _keep(self, batch: Features, predictions: Any) -> None:
        labels = self._labels(batch)
        predictions = self.preprocess(predictions, labels) if self.preprocess else predictions
        for parts, value in zip(self._parts.values(), (predictions, labels, batch.get(self.input_name or ""))):
            if value is not None:
                parts.append(value)

    def _labels(self, batch: Features) -> Any:
        labels = tuple(batch[name] for name in self.label_names if name in batch)
        return labels[0] if len(labels) == 1 else labels or None


def _concatenate(parts: Sequence[Any]) -> Any:
    """Joins batches along their rows. Shorter sequences are padded with -100, as in Transformers."""
    if not torch.is_tensor(parts[0]):
        return tuple(_concatenate(column) for column in zip(*parts))
    tensors: list[Tensor] = [torch.atleast_1d(part) for part in parts]
    widest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors))]
    concatenated = tensors[0].new_empty(sum(map(len, tensors)), *widest)
    if any(list(tensor.shape[1:]) != widest for tensor in tensors):
        concatenated.fill_(IGNORE_INDEX)
    start = 0
    for tensor in tensors:
        concatenated[(slice(start, start + len(tensor)), *map(slice, tensor.shape[1:]))] = tensor
        start += len(tensor)
    return concatenated.numpy()
