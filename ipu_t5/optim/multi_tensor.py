"""A torch optimizer that updates parameters of one shape together, whole or sharded.

On a GPU a small kernel costs its launch, so an update rule is written once for a stack of tensors, [n, *shape], and
launches as many kernels for seventy as for one. It never reads a value back from the device. `foreach` is used only on
lists whose shapes match, with Python scalars, since any other form falls back on one kernel for each tensor.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ipu_t5.core import gpu_paths
from ipu_t5.optim import foreach

ParameterGroup = Dict[str, Any]  # torch's: "params", and settings such as "lr".

# The most elements in a stack, which is a copy. A larger tensor goes alone, and isn't copied.
_GPU_CHUNK_ELEMENTS = 2**25
_CPU_CHUNK_ELEMENTS = 2**16  # Memory traffic is a CPU's whole cost, so it stacks only what fits in its cache.
_SHARDED_CHUNK_ELEMENTS = 2**22  # At least, since each chunk costs one or two exchanges.


class ShardingInfo(NamedTuple):
    """What an optimizer must know when each process holds only some rows of every parameter."""

    size: int  # The number of processes.
    full_shapes: Mapping[Tensor, torch.Size]  # For each local parameter, the shape of the tensor that it is a part of.
    all_reduce: Callable[[Tensor], object]  # Sums a tensor over the processes, in place.


@dataclass
class Chunk:
    """Parameters that are updated as one stack. They have the same shape, type, device, settings and step count."""

    parameters: list[Tensor]
    states: list[dict[str, Tensor]]  # Each parameter's slots.
    full_shape: torch.Size  # Of one parameter, before any sharding.
    step: float  # 1 at the first update.
    learning_rate: float
    weight_decay: float
    shards: ShardingInfo | None

    @property
    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def slots(self, name: str, like: Tensor) -> list[Tensor]:
        """Each parameter's slot of that name. A new one starts as zeros in the shape of `like`."""
        for state in self.states:
            if name not in state:
                state[name] = torch.zeros_like(like)
        return [state[name] for state in self.states]

    def moving_average(self, name: str, values: Tensor, one_minus_beta: float) -> Tensor:
        """Moves a slot towards the stack `values`. Returns the slot as a stack, which must not be written to."""
        unstacked = values.unbind()
        slots = self.slots(name, like=unstacked[0])
        foreach.multiply_(slots, 1 - one_minus_beta)
        foreach.add_(slots, unstacked, alpha=one_minus_beta)
        return stack(slots)

    def sum_over_shards(self, *partial_sums: Tensor) -> Sequence[Tensor]:
        """Completes sums that were taken over this process's rows, in one exchange."""
        if self.shards is None:
            return partial_sums
        joined = torch.cat([tensor.flatten() for tensor in partial_sums])
        self.shards.all_reduce(joined)
        totals = joined.split([tensor.numel() for tensor in partial_sums])
        return [total.view_as(tensor) for total, tensor in zip(totals, partial_sums)]

    def norms(self, *stacks: Tensor) -> Sequence[Tensor]:
        """For each stack, the L2 norms of its full tensors, as [n, 1, ...]."""
        local_norms = [_norms(tensors) for tensors in stacks]
        if self.shards is None:
            return local_norms
        return [total.sqrt() for total in self.sum_over_shards(*(norm.square() for norm in local_norms))]

    def subtract(self, updates: Tensor, scale: Tensor | None = None) -> None:
        """Takes the stack `updates`, times a `scale` that broadcasts to it, from the parameters."""
        if scale is None:
            foreach.add_(self.parameters, updates.unbind(), alpha=-1.0)
        elif len(self.parameters) == 1:  # Saves a pass over memory.
            self.parameters[0].addcmul_(updates[0], scale[0], value=-1)
        else:
            foreach.add_(self.parameters, (updates * scale).unbind(), alpha=-1.0)


def stack(tensors: list[Tensor]) -> Tensor:
    """[n, *shape]. For a single tensor it is a view, and otherwise a copy."""
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)


def _norms(tensors: Tensor) -> Tensor:
    if tensors.dim() == 1:  # A stack of scalars.
        return tensors.abs()
    # Row by row first: one float32 sum over a whole embedding table loses digits.
    row_norms = torch.linalg.vector_norm(tensors, dim=-1, keepdim=True)
    if tensors.dim() == 2:
        return row_norms
    return torch.linalg.vector_norm(row_norms, dim=tuple(range(1, tensors.dim())), keepdim=True)


class MultiTensorOptimizer(torch.optim.Optimizer):
    """Applies an update rule to the parameters that have gradients, a `Chunk` at a time.

    To save memory and passes over it, a rule may overwrite the gradients.

    Args:
        parameters: Tensors, or parameter groups.
        update: The rule, which changes a chunk's parameters and slots in place.
        learning_rate: The groups' "lr", until it is set.
        weight_decay: For the groups that have none of their own.
        shards: None if this process holds whole parameters.
        counts_steps: Whether each parameter has a `step` slot. It stays on the CPU.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor] | Iterable[ParameterGroup],
        update: Callable[[Chunk], None],
        learning_rate: float,
        weight_decay: float,
        shards: ShardingInfo | None = None,
        counts_steps: bool = True,
    ):
        super().__init__(parameters, {"lr": learning_rate, "weight_decay": weight_decay})
        self._update = update
        self._shards = shards
        self._counts_steps = counts_steps

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for chunk in self._chunks(group):
                self._update(chunk)

    def _chunks(self, group: ParameterGroup) -> Iterator[Chunk]:
        """Divides a group into chunks, by full shapes alone, so that all shards make the same exchanges in order."""
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        alike = collections.defaultdict(list)
        for parameter, step in zip(parameters, self._count_step(parameters)):
            full_shape = self._shards.full_shapes[parameter] if self._shards else parameter.shape
            alike[full_shape, parameter.device, parameter.dtype, step].append(parameter)
        for (full_shape, device, _, step), members in alike.items():
            size = self._chunk_size(full_shape, device)
            for start in range(0, len(members), size):
                chosen = members[start : start + size]
                states = [self.state[parameter] for parameter in chosen]
                yield Chunk(chosen, states, full_shape, step, group["lr"], group["weight_decay"], self._shards)

    def _chunk_size(self, full_shape: torch.Size, device: torch.device) -> int:
        elements = _GPU_CHUNK_ELEMENTS if gpu_paths.takes("stacked updates", device) else _CPU_CHUNK_ELEMENTS
        if self._shards:
            elements = max(elements, _SHARDED_CHUNK_ELEMENTS) * self._shards.size
        return max(1, elements // max(1, full_shape.numel()))

    def _count_step(self, parameters: list[Tensor]) -> list[float]:
        """Adds 1 to each parameter's step count, and returns the counts.

        They are kept with the averages, not taken from the run: empty averages at a late step would take ages to fill.
        """
        if not self._counts_steps or not parameters:
            return [0.0] * len(parameters)
        for parameter in parameters:
            if "step" not in self.state[parameter]:
                self.state[parameter]["step"] = torch.zeros((), dtype=torch.float64, device="cpu")
        steps = [self.state[parameter]["step"] for parameter in parameters]
        foreach.increment_(steps)
        return torch.stack(steps).tolist()
