"""The interface between the trainer and a script's model. `t5_wrapper` and `generic_wrapper` implement it."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Protocol, Sequence

from torch import Tensor

from ipu_t5.estimators.interface import StepBatch, Workload
from ipu_t5.nn.features import Features
from ipu_t5.trainer.generation import Generation


class BatchScore(NamedTuple):
    """What evaluating one batch gives."""

    loss: float | None  # Summed. None for a batch without labels.
    labels: int  # What the sum is to be divided by.
    logits: Any  # A tensor or a tuple of them, on the CPU, if they were asked for.


class ModelWrapper(Protocol):
    """A script's model on a device. Every batch is as the collator made it."""

    def workload(self, batch: Features, rows: int) -> Workload:
        """What an estimator trains, for steps of up to `rows` rows, shaped like `batch`."""

    def step_batch(self, batch: Features) -> StepBatch:
        """The batch as the workload takes it."""

    def score(
        self, batch: Features, with_logits: bool, ignore_keys: Sequence[str] | None, generates: bool
    ) -> BatchScore:
        """The batch's loss, and perhaps its logits. As in `Seq2SeqTrainer`, what `generates` skips `compute_loss`."""

    def generate(self, batches: Mapping[int, Features], generation: Generation) -> list[Tensor]:
        """Tokens, [rows, length] for each batch, as Transformers' `generate` would give them. A key is a first row."""

    def compile_evaluation(self, batch: Features, with_logits: bool, generation: Generation | None) -> None:
        """Compiles what `score` needs on IPUs, and given a `Generation`, what `generate` does."""
