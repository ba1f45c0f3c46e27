"""The loop behind `IPUTrainer.evaluate` and `predict`."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

from transformers.trainer_pt_utils import nested_concat, nested_numpify

from ipu_t5.core.errors import UserError
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.nn.features import Features
from ipu_t5.trainer.batches import BatchLoader, count_rows
from ipu_t5.trainer.devices import Device, IPUDevice
from ipu_t5.trainer.generation import Generation
from ipu_t5.trainer.model_wrapper import ModelWrapper


@dataclass
class EvaluationLoop:
    """One pass over a data set, which gathers its loss, predictions and labels."""

    wrapper: ModelWrapper
    device: Device
    label_names: Sequence[str]
    input_name: str | None  # Of the input to keep for the metrics.
    loss_only: bool
    generation: Generation | None  # None predicts logits, if anything.
    ignore_keys: Sequence[str] | None
    preprocess: Callable[[Any, Any], Any] | None

    examples: int = 0
    _results: dict[int, dict[str, Any]] = field(default_factory=dict)  # For each batch, by its first row.

    def run(self, batches: BatchLoader, on_batch: Callable[[], None], processes: ProcessGroup) -> None:
        """Deals the batches out to the processes, each of which ends up with all the results."""
        for share in processes.on_every_rank(lambda: self._run_share(batches, on_batch, processes)):
            self._results.update(share)
        if not self.examples:
            raise UserError("The data set gave no batch. Add examples, or leave out dataloader_drop_last.")

    def compile(self, batches: BatchLoader) -> None:
        self.wrapper.compile_evaluation(batches.first(), self._with_logits, self.generation)

    @property
    def loss(self) -> float | None:
        """The mean over every label, however they fell into batches."""
        losses = self._parts("loss")
        return sum(losses) / max(1, sum(self._parts("count"))) if losses else None

    def concatenated(self, name: str) -> Any:
        """The "predictions", "labels" or "inputs" as an array, a tuple of arrays, or None."""
        return nested_numpify(_concatenate(parts)) if (parts := self._parts(name)) else None

    @property
    def _with_logits(self) -> bool:
        return self.generation is None and not self.loss_only

    def _parts(self, name: str) -> list[Any]:
        return [result[name] for _, result in sorted(self._results.items()) if result.get(name) is not None]

    def _run_share(self, batches: BatchLoader, on_batch: Callable[[], None], processes: ProcessGroup) -> dict[int, Any]:
        own: dict[int, Features] = {}  # Generation takes all at once, to sort them by length and to swap programs less.
        if isinstance(self.device, IPUDevice):
            batches.first()
        with self.device.keeping_attached() if isinstance(self.device, IPUDevice) else contextlib.nullcontext():
            for index, batch in enumerate(batches):
                if index % processes.size == processes.rank:
                    self._results[self.examples] = self._score(batch)
                    own.update({self.examples: batch} if self.generation else {})
                self.examples += count_rows(batch)
                on_batch()
        if own and self.generation:
            for (row, batch), tokens in zip(own.items(), self.wrapper.generate(own, self.generation)):
                self._results[row].update(self._for_metrics(batch, tokens))
        return self._results

    def _score(self, batch: Features) -> dict[str, Any]:
        if not self._with_logits and self._labels(batch) is None:
            return {}
        loss, count, logits = self.wrapper.score(batch, self._with_logits, self.ignore_keys, bool(self.generation))
        kept = self._for_metrics(batch, logits) if self._with_logits else {}
        return kept if loss is None else {**kept, "loss": loss, "count": count}

    def _for_metrics(self, batch: Features, predictions: Any) -> dict[str, Any]:
        labels = self._labels(batch)
        predictions = self.preprocess(predictions, labels) if self.preprocess else predictions
        return {"predictions": predictions, "labels": labels, "inputs": batch.get(self.input_name or "")}

    def _labels(self, batch: Features) -> Any:
        labels = tuple(batch[name] for name in self.label_names if name in batch)
        return labels[0] if len(labels) == 1 else labels or None


def _concatenate(parts: Sequence[Any]) -> Any:
    """Joins batches as Transformers does, padding with -100, but by halves, so that few rows are copied often."""
    half = len(parts) // 2
    return nested_concat(_concatenate(parts[:half]), _concatenate(parts[half:])) if half else parts[0]
