"""The training objective, and `T5Workload`, the network with that loss as an estimator trains it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Callable, ClassVar, Iterator, Sequence, Union

from torch import nn

from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.checks import check_float, check_int
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchShape
from ipu_t5.estimators.interface import Predictor
from ipu_t5.models.costs import ModelProfile, profile_of, slices_within, training_bytes
from ipu_t5.models.lora_adapters import tunable_parameters
from ipu_t5.models.losses import SummedLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import Features, fixed_row_features, flat_features

VariableFilter = Union[str, Callable[[str], bool], None]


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


class T5Workload:
    """The estimators' `Workload` for a T5. Making one freezes the parameters that aren't to be trained."""

    def __init__(self, network: T5, objective: Objective, rows: BatchShape, variable_filter: VariableFilter = None):
        self.module: nn.Module = SummedLoss(network, objective.z_loss, objective.label_smoothing)
        self.cut_points: Sequence[str] = [f"network.{name}" for name in network.cut_points]
        self.batch_size = rows.size
        self._network = network
        self._lengths = rows.lengths
        self._rows_per_row = check_int("An objective's rows_per_row", getattr(objective, "rows_per_row", 1))

        is_trained = as_predicate(variable_filter)
        candidates = tunable_parameters(network)
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(name in candidates and bool(is_trained(name)))
        if not self.trained_parameters() and network.lora:
            raise UserError(
                f"variable_filter {variable_filter!r} matches no parameter of the adapters, and LoRA trains no others. "
                f"Their names are like {next(name for name in candidates if '.lora.' in name)!r}."
            )
        if not self.trained_parameters():
            raise UserError(
                f"variable_filter {variable_filter!r} matches no parameter. Names are those of Transformers, such as "
                "'shared.weight' and 'decoder.block.0.layer.0.SelfAttention.q.weight'."
            )
        for new_rows in network.new_rows.values():
            new_rows.requires_grad_()

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self._network.named_parameters() if parameter.requires_grad}

    def fixed_rows(self, batch: Batch) -> Features:
        return fixed_row_features(batch.rows, self._lengths, self._network.architecture)

    def row_bytes(self) -> int:
        return training_bytes(self._network.architecture, *self._lengths)

    def profile(self) -> ModelProfile:
        return profile_of(self._network, self._lengths, prefix="network.")._replace(rows_per_row=self._rows_per_row)

    def flat_micro_batches(self, batch: Batch, max_bytes: int, max_rows: int | None) -> Iterator[Features]:
        if max_rows:
            for start in range(0, len(batch.rows), max_rows):
                part = Batch(batch.rows[start : start + max_rows])
                yield flat_features(sorted(part.examples, key=_example_lengths), self._network.architecture)
            return
        examples = sorted(batch.examples, key=_example_lengths)
        costs = [
            training_bytes(self._network.architecture, *_example_lengths(example), flat=True) for example in examples
        ]
        for run in slices_within(costs, max_bytes):
            yield flat_features(examples[run], self._network.architecture)


def as_predicate(variable_filter: VariableFilter) -> Callable[[str], object]:
    """Returns a function that says, from a parameter's name, whether it is trained."""
    if callable(variable_filter):
        return variable_filter
    try:
        return re.compile("" if variable_filter is None else variable_filter).search
    except (re.error, TypeError) as error:
        raise UserError(f"variable_filter must be a regular expression or a function of a name ({error}).") from None


def _example_lengths(example: Example) -> tuple[int, int]:
    return len(example.inputs), example.decoder_length
