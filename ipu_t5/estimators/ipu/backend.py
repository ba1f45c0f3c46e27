"""The interface between the IPU estimator and poptorch. The CPU emulation has it too, so both run the same code."""

from __future__ import annotations

from typing import Any, Mapping, Protocol, Sequence

from torch import Tensor, nn

from ipu_t5.estimators.planning.plan import Plan
from ipu_t5.optim.optimizers import Optimizer


class Program(Protocol):
    """A graph for one set of shapes. Every input is split by rows over the plan's micro-batches."""

    def compile(self, *inputs: Tensor) -> None:
        """Compiles the graph, and attaches to the IPUs unless the target is offline."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        """Returns every micro-batch's output, joined along the first axis."""

    def attach(self) -> None:
        """Takes the IPUs if it doesn't hold them, and then sends them the graph's weights."""

    def detach(self) -> None:
        """Frees the IPUs if it holds them. The executable is kept."""

    def close(self) -> None: ...


class InferenceProgram(Program, Protocol):
    """A `Program` that only runs forward."""

    def send_buffers(self) -> None:
        """Sends the buffers that were named as updatable."""


class TrainingProgram(Program, Protocol):
    """A `Program` whose calls make optimizer steps."""

    def prepare(self, learning_rate: float, seed: int) -> None:
        """Sets the rate and the random state for the next call."""

    def fetch_weights(self) -> None:
        """Brings the graph's own parameters up to date."""

    def optimizer_state(self) -> dict[str, Tensor]:
        """The optimizer's tensors, by name."""

    def restore(self, state: Mapping[str, Tensor]) -> bool:
        """Loads what `optimizer_state` gave. If that doesn't suit this program, changes nothing and returns False."""


class Backend(Protocol):
    """What annotates a graph and makes programs of it: poptorch, or its emulation on the CPU."""

    device_name: str  # Completes "AdamW on ...". Optimizer state carries over only within one place.

    def begin_stage(self, module: nn.Module, name: str, ipu: int) -> None:
        """Makes the call of `module` begin a pipeline stage on this IPU."""

    def checkpoint(self, x: Any) -> Any:
        """Keeps a layer's output for the backward pass, instead of recomputing it."""

    def matmul_in_pieces(self, x: Tensor, weight: Tensor, pieces: int) -> Tensor:
        """`x @ weight`, a share of the outputs at a time."""

    def final_loss(self, loss: Tensor) -> Tensor:
        """Marks the loss that the backward pass starts from."""

    def training_program(self, graph: nn.Module, plan: Plan, optimizer: Optimizer, rate: float) -> TrainingProgram:
        """A program, not yet compiled, that minimizes the graph's output. `rate` is its first learning rate."""

    def inference_program(self, graph: nn.Module, plan: Plan, updatable: Sequence[str] = ()) -> InferenceProgram:
        """A program, not yet compiled. `updatable` names the buffers that the host may send between calls."""
