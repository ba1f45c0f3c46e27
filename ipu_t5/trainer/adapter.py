"""What the trainer needs of a model, whether it runs on our network or as it is."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol, Sequence

from torch import Tensor

from ipu_t5.estimators.interface import StepBatch, Workload
from ipu_t5.nn.features import Features


class Scored(NamedTuple):
    loss: float | None  # Summed. None for a batch without labels.
    labels: int  # What the sum is to be divided by.
    logits: Any  # A tensor or a tuple of them, on the CPU, if they were asked for.


class Adapter(Protocol):
    """Every batch is as the collator made it."""

    def workload(self, batch: Features, rows: int) -> Workload:
        """For steps of up to `rows` rows, shaped like `batch`."""

    def step_batch(self, batch: Features) -> StepBatch: ...

    def score(self, batch: Features, with_logits: bool, ignore_keys: Sequence[str] | None) -> Scored: ...

    def generate(self, batches: Sequence[Features], config: Any) -> list[Tensor]:
        """[rows, length] for each batch, as Transformers' `generate` would give for this `GenerationConfig`."""

    def compile_evaluation(self, batch: Features, with_logits: bool, generation: Any) -> None:
        """Compiles what `score` needs on IPUs, and given a `GenerationConfig`, what `generate` does."""
