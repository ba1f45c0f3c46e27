"""The hyperparameters of a model card, under optimum-graphcore's names and in its order."""

from __future__ import annotations

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Hyperparameters:
    """The hyperparameters of a model card, under optimum-graphcore's names and in its order.

    None means that one doesn't apply. A size is text where an estimator chooses it anew for each batch.
    """

    learning_rate: float | None
    train_batch_size: int | str
    eval_batch_size: int | str
    seed: int
    distributed_type: str | None
    gradient_accumulation_steps: int | str | None
    total_train_batch_size: int
    total_eval_batch_size: int | str
    optimizer: str
    lr_scheduler_type: str
    lr_scheduler_warmup_ratio: float | None = None
    lr_scheduler_warmup_steps: float | str | None = None
    training_steps: int | None = None
    num_epochs: float | None = None
    training_precision: str | None = None
    label_smoothing_factor: float | None = None

    def listed(self) -> dict[str, Any]:
        """Those that apply, by the names that a card shows."""
        spelling = {"training_precision": "training precision"}
        return {spelling.get(name, name): value for name, value in vars(self).items() if value is not None}
