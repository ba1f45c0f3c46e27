"""What the IPU estimator needs of poptorch. The CPU rehearsal offers the same, so both run the same code."""

from __future__ import annotations

from typing import Any, Mapping, Protocol, Sequence

from torch import Tensor, nn

from ipu_t5.estimators.planning.plan import Plan
from ipu_t5.optim.optimizers import Optimizer


class Program(Protocol):
    """A graph for one set of shapes. Every input is split by rows over the plan's micro-batches."""

    def compile(self, *inputs: Tensor) -> None:
        """Also takes the IPUs, unless the target is offline."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Returns every micro-batch's output, joined along the first axis."""

    def attach(self) -> None:
        """Takes the IPUs if it doesn't hold them, and then sends them the graph's weights."""

    def detach(self) -> None:
        """Frees the IPUs if it holds them. The executable is kept."""

    def close(self) -> None: ...


class InferenceProgram(Program, Protocol):
    def send_buffers(self) -> None:
        """Sends the buffers that were named as updatable."""


class TrainingProgram(Program, Protocol):
    def prepare(self, learning_rate: float, seed: int) -> None:
        """Sets the rate and the random state for the next call."""

    def fetch_weights(self) -> None:
        """Brings the graph's own parameters up to date."""

    def optimizer_state(self) -> dict[str, Tensor]: ...

    def restore(self, state: Mapping[str, Tensor]) -> bool:
        """Loads what `optimizer_state` gave. If that doesn't suit this program, changes nothing and returns False."""


class Backend(Protocol):
    place: str  # Completes "AdamW on ...". Optimizer state carries over only within one place.

    def begin_stage(self, module: nn.Module, name: str, ipu: int) -> None: ...

    def checkpoint(self, x: Any) -> Any:
        """Keeps `x` for the backward pass, instead of recomputing it."""

    def matmul_in_pieces(self, x: Tensor, weight: Tensor, pieces: int) -> Tensor:
        """`x @ weight`, a share of the outputs at a time."""

    def final_loss(self, loss: Tensor) -> Tensor: ...

    def training_program(self, graph: nn.Module, plan: Plan, optimizer: Optimizer, rate: float) -> TrainingProgram: ...

    def inference_program(self, graph: nn.Module, plan: Plan, updatable: Sequence[str] = ()) -> InferenceProgram: ...
