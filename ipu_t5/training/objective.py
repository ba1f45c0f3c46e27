"""The training objective: the loss's settings, and the seam for changing a batch before its step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ipu_t5.core.batch import Batch
from ipu_t5.core.checks import check_float
from ipu_t5.estimators.interface import Predictor


@dataclass(frozen=True)
class Objective:
    """What training minimizes: the mean cross-entropy over a step's target tokens. The defaults are Mesh's.

    Args:
        z_loss: Adds this times (log Z)^2 for each token, Z being the softmax's normalizer. It keeps the logits small.
        label_smoothing: The share of each target's probability that is spread over the vocabulary.
    """

    z_loss: float = 1e-4
    label_smoothing: float = 0.0

    is_recipe: ClassVar[bool] = False  # Whether it makes its own examples, and so needs setting up for each run.

    def __post_init__(self) -> None:
        check_float("z_loss", self.z_loss)
        check_float("label_smoothing", self.label_smoothing, below=1)

    @property
    def rows_per_row(self) -> int:
        """The most rows that `prepare` returns for each that it is given. Fixed shapes are planned for them."""
        return 1

    def prepare(self, batch: Batch, predictor: Predictor) -> Batch:
        """Returns the batch to train on. A subclass may decode with the current weights, add rows, and weigh tokens.

        Args:
            batch: The step's batch, as the Task gave it.
            predictor: Decodes and scores with the weights as they are before the step.
        """
        return batch
