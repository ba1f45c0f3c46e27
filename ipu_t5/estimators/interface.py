"""`Estimator`, the trainer and predictor that it makes, and the `Workload` that it is given to train."""

from __future__ import annotations

import abc
from typing import Any, Callable, Container, Iterator, Mapping, NamedTuple, Protocol, Sequence, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from ipu_t5.core.batch import Example
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Hypothesis, Prompt
from ipu_t5.decoding.trie import Trie
from ipu_t5.models.costs import ModelProfile
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import Features
from ipu_t5.optim.optimizers import Adafactor, Optimizer

OnProgress = Callable[[int], object]  # Called with the number of items just finished.

MAX_ROWS = 2**20  # The most that a setting may put in one pass.


class StepBatch(Protocol):
    """All that the loop and the estimators know about a batch. Only its `Workload` looks inside."""

    @property
    def num_examples(self) -> int: ...

    @property
    def num_tokens(self) -> int: ...

    @property
    def loss_tokens(self) -> int: ...

    @property
    def attribute(self) -> str | int | None: ...


class Workload(Protocol):
    """A model to train, in terms that don't depend on its kind."""

    module: nn.Module  # `module(**features)` is a summed loss. Parameters with `requires_grad` are trained.
    cut_points: Sequence[str]  # The submodules at which a pipeline stage may begin, in running order.
    batch_size: int  # Rows in a step.

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters to train, under the names that checkpoints use."""

    def fixed_rows(self, batch: Any) -> Features:
        """The whole batch as tensors of [rows, ...], with the same shapes for every batch."""

    def row_bytes(self) -> int:
        """An estimate of the activations of one fixed row."""

    def profile(self) -> ModelProfile:
        """What each stretch between the cut points costs, for planning a pipeline."""

    def flat_micro_batches(self, batch: Any, max_bytes: int, max_rows: int | None) -> Iterator[Features]:
        """Micro-batches without padding, of `max_rows` each, or if that is None, of about `max_bytes` at most."""


class PlanRequest(NamedTuple):
    """A run that `Model.plan` asks about."""

    network: T5  # It has shapes, and no weights.
    lengths: Lengths
    optimizer: Optimizer
    workload: Callable[[T5, Lengths], Workload]  # The run's workload, for that network and those lengths or for others.


class StepResult(NamedTuple):
    """What one optimizer step reports."""

    loss: float  # The mean over the step's loss tokens.
    learning_rate: float  # The rate that was really used.


class TrainerState(NamedTuple):
    """What a checkpoint keeps of a trainer, besides the weights."""

    settings: Mapping[str, Any]  # For JSON: the optimizer's kind, and automatic choices that affect rounding.
    tensors: Mapping[str, Tensor]  # The optimizer's, as "parameter/slot". They are on the CPU, or deferred.

    def slots_for(self, optimizer: str, parameters: Container[str]) -> Iterator[tuple[str, str, Tensor]]:
        """(parameter, slot, tensor) for those of `parameters`, unless the state is another kind of optimizer's."""
        if self.settings["optimizer"] != optimizer:
            log.warning(
                f"The checkpoint's optimizer was {self.settings['optimizer']}. "
                f"{optimizer} starts from its weights with fresh state."
            )
            return
        for key, tensor in self.tensors.items():
            name, slot = key.split("/")
            if name in parameters:
                yield name, slot, tensor


class Trainer(Protocol):
    """Owns the backward pass, the update and the optimizer's state for one call to `train`."""

    steps_per_call: int
    is_mid_update: bool  # After `run` has raised: whether the weights may be between two steps, and unfit to save.

    def run(self, steps_made: int, batches: Sequence[StepBatch], learning_rates: Sequence[float]) -> list[StepResult]:
        """Makes one step for each batch. There are at most `steps_per_call`, and fewer at the end of a run.

        A `NotFiniteError` promises that the weights and the optimizer's state are as they were before the call.
        """

    def state(self) -> TrainerState:
        """The state to save. It also brings the module's weights up to date."""

    def close(self) -> None:
        """Frees the device and the optimizer."""


@runtime_checkable
class LookingAhead(Protocol):
    """A `Trainer` that gains from knowing what is to come."""

    def look_ahead(self, last_step: int, read_ahead: Callable[[], None] | None = None) -> None:
        """Tells it where the run will end, and how to prepare the next batch while it waits for its device."""


class Predictor(Protocol):
    """Runs a network with its current weights, without dropout. Results are in the order given."""

    @property
    def device(self) -> torch.device:
        """Where this process runs PyTorch's work for it. For IPUs, that is the host's CPU."""

    def generate(
        self, prompts: Sequence[Prompt], options: SearchConfig, on_progress: OnProgress | None = None
    ) -> list[list[Hypothesis]]:
        """Each prompt's best outputs, best first."""

    def stream(self, prompt: Prompt, options: SearchConfig) -> Iterator[list[int]]:
        """Yields a greedy or sampled output's tokens so far, as often as it can. The last is the whole output."""

    def score(self, examples: Sequence[Example], on_progress: OnProgress | None = None) -> list[float]:
        """Each target's summed log-probability."""

    def score_labels(
        self, prompts: Sequence[Prompt], labels: Trie, on_progress: OnProgress | None = None
    ) -> list[np.ndarray]:
        """For each prompt, what `score` would give each of `labels`, [labels]. The encoder runs once for a prompt."""

    def embed(self, prompts: Sequence[Prompt], on_progress: OnProgress | None = None) -> np.ndarray:
        """The mean of the encoder's output over each prompt's tokens, float32 [prompts, d_model]."""


class Estimator(abc.ABC):
    """Settings for a kind of device, which make its trainer and its predictor.

    It holds no weights, so models can share one.
    """

    @property
    def data_parallelism(self) -> int:
        """How many ways a step's rows are divided, for batch sizes given per replica."""
        return 1

    @property
    def defers_weights(self) -> bool:
        """Whether to give it networks on torch's meta device, since it may need only a part of each parameter."""
        return False

    @property
    def weight_packer(self) -> Callable[[T5], None] | None:
        """Reads a deferred network's weights into the form that its predictors use, which is then the only copy.

        The network then serves only this estimator's predictors. None means that they take networks as they are.
        """
        return None

    def process_group(self) -> ProcessGroup:
        """The processes that run this script together. The first call waits for them all."""
        return ProcessGroup()

    def for_checkpoint(self) -> Estimator:
        """The settings that a run keeps, and resumes with."""
        return self

    def for_inference(self) -> Estimator:
        """The settings that it predicts and scores with."""
        return self

    def default_optimizer(self) -> Optimizer:
        """The optimizer of a model that was given none."""
        return Adafactor()

    @abc.abstractmethod
    def describe(self) -> str:
        """The device and the precision, in words that complete "Running on ..."."""

    @abc.abstractmethod
    def trainer(self, workload: Workload, optimizer: Optimizer, seed: int, saved: TrainerState | None) -> Trainer:
        """Makes the trainer for one call to `train`, which closes it.

        Args:
            workload: The model to train, and how a batch becomes its features.
            optimizer: The optimizer's settings.
            seed: The run's, from which each step's dropout is seeded.
            saved: The state to resume from. None starts afresh.
        """

    @abc.abstractmethod
    def predictor(self, network: T5, lengths: Lengths) -> Predictor:
        """Makes a predictor, which generates and scores.

        It must be cheap until first used: every call to `train` asks for one, in case its objective decodes.

        Args:
            network: The network to run, with whatever weights it has at each call.
            lengths: The longest inputs and targets, for a device that needs fixed shapes.
        """

    def plan(self, workload: Workload, optimizer: Optimizer) -> object:
        """Says how training would be spread over devices, as something to print.

        Args:
            workload: The model to train.
            optimizer: The optimizer's settings, since its state takes memory too.
        """
        raise UserError(f"{type(self).__name__} has no pipeline to plan. Use an IPUEstimator, as in ipu/small_4.gin.")

    def plan_report(self, request: PlanRequest) -> str:
        """What `Model.plan` returns. By default that is `plan`, as text.

        Args:
            request: The network without its weights, the lengths and the optimizer, and a maker of workloads.
        """
        return str(self.plan(request.workload(request.network, request.lengths), request.optimizer))

    def compile(
        self, workload: Workload, optimizer: Optimizer, network: T5, lengths: Lengths, options: SearchConfig
    ) -> None:
        """Compiles ahead of time for training, scoring and decoding, without taking a device.

        Args:
            workload: The model to train.
            optimizer: The optimizer's settings.
            network: The network to score and decode with.
            lengths: The longest inputs and targets.
            options: The search to compile the decoder for.
        """
        raise UserError(f"{type(self).__name__} has nothing to compile. Use an IPUEstimator, as in ipu/small_4.gin.")
