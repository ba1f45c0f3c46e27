"""Emulating IPUs on the CPU, for `target="rehearsal"`.

It keeps to a plan's shapes, stage cuts and batch arithmetic, in float32, with no IPU and no poptorch.
"""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from ipu_t5.core.meta_tensors import copy_module
from ipu_t5.estimators.planning.plan import Plan
from ipu_t5.estimators.pytorch.placement import seeded
from ipu_t5.optim.optimizers import Optimizer


class CPUEmulation:
    """The `Backend` for `target="rehearsal"`."""

    device_name = "an IPU rehearsal"

    def __init__(self) -> None:
        self._visited: list[int] = []  # The IPUs that the current forward pass has been on.

    def begin_stage(self, module: nn.Module, name: str, ipu: int) -> None:
        module.register_forward_pre_hook(lambda *_: self._visited.append(ipu))

    def checkpoint(self, x: Any) -> Any:
        return x

    def matmul_in_pieces(self, x: Tensor, weight: Tensor, pieces: int) -> Tensor:
        return torch.cat([x @ piece for piece in weight.chunk(pieces, -1)], -1)

    def final_loss(self, loss: Tensor) -> Tensor:
        return loss

    def training_program(self, graph: nn.Module, plan: Plan, optimizer: Optimizer, rate: float) -> _TrainingProgram:
        return _TrainingProgram(graph, plan, self._visited, optimizer)

    def inference_program(self, graph: nn.Module, plan: Plan, updatable: Sequence[str] = ()) -> _InferenceProgram:
        return _InferenceProgram(graph, plan, self._visited)


class _Program:
    """An emulated `Program`. The graph's own weights are the device's, so there is nothing to send, fetch or free."""

    def __init__(self, graph: nn.Module, plan: Plan, visited: list[int]):
        self._graph = graph
        self._plan = plan
        self._visited = visited
        self._shapes: list[torch.Size] = []

    def compile(self, *inputs: Tensor) -> None:
        self._shapes = [tensor.shape for tensor in inputs]

    def _do_nothing(self) -> None:
        pass

    attach = detach = close = send_buffers = fetch_weights = _do_nothing

    def _micro_batches(self, inputs: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        shapes = [tensor.shape for tensor in inputs]
        if shapes != self._shapes or any(shape[0] != self._plan.rows_per_call for shape in shapes):
            raise RuntimeError(f"An IPU would refuse inputs of {shapes}, after compiling for {self._shapes}.")
        return list(zip(*(tensor.split(self._plan.micro_batch_size) for tensor in inputs)))

    def _forward(self, graph: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
        self._visited.clear()
        output = graph(*inputs)
        if self._visited != [self._plan.ipu_ids[stage.ipu] for stage in self._plan.stages]:
            raise RuntimeError(f"The forward pass went over IPUs {self._visited}, against the plan:\n{self._plan}")
        return output


class _InferenceProgram(_Program):
    def __init__(self, graph: nn.Module, plan: Plan, visited: list[int]):
        super().__init__(graph, plan, visited)
        # Replicas share the weights, and each has buffers of its own.
        self._replicas = [graph, *(copy_module(graph) for _ in range(plan.replicas - 1))]

    def __call__(self, *inputs: Tensor) -> Tensor:
        with torch.no_grad():
            parts = enumerate(self._micro_batches(inputs))
            return torch.cat(
                [self._forward(self._replicas[index % len(self._replicas)], part) for index, part in parts]
            )


class _TrainingProgram(_Program):
    def __init__(self, graph: nn.Module, plan: Plan, visited: list[int], optimizer: Optimizer):
        super().__init__(graph, plan, visited)
        self._parameters = {name: parameter for name, parameter in graph.named_parameters() if parameter.requires_grad}
        self._optimizer = optimizer.build(optimizer.groups(self._parameters))
        self._seed = 0

    def prepare(self, learning_rate: float, seed: int) -> None:
        self._seed = seed
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate

    def __call__(self, *inputs: Tensor) -> Tensor:
        per_step = self._plan.accumulation * self._plan.replicas
        losses = []
        with seeded(self._graph, torch.device("cpu"), self._seed):
            for part in self._micro_batches(inputs):
                loss = self._forward(self._graph, part)
                (loss / per_step).backward()
                losses.append(loss.detach())
                if len(losses) % per_step == 0:
                    self._optimizer.step()
                    self._optimizer.zero_grad()
        return torch.stack(losses)

    def optimizer_state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{slot}": tensor
            for name, parameter in self._parameters.items()
            for slot, tensor in self._optimizer.state.get(parameter, {}).items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> bool:
        if {key.partition("/")[0] for key in state} != set(self._parameters):
            return False
        for key, tensor in state.items():
            name, slot = key.split("/")
            self._optimizer.state[self._parameters[name]][slot] = tensor.clone()
        return True
