"""Sharded parameters: loading this process's rows of each and gathering them, without ever holding them all."""

from __future__ import annotations

import functools
import math
from typing import Callable, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ipu_t5.core.meta_tensors import deferred_tensor, materialize, set_fetch, value_of
from ipu_t5.estimators.distributed.process_group import ProcessGrid
from ipu_t5.estimators.interface import Workload
from ipu_t5.estimators.optimizer_step import Slots, slots_on_cpu
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.nn.attention import PositionBias
from ipu_t5.optim.multi_tensor import ShardingInfo
from ipu_t5.optim.optimizers import is_sharded_slot


def to_local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this process holds, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def local_rows(full: Tensor, grid: ProcessGrid) -> Tensor:
    """This process's rows of a full tensor, as FSDP cuts it: the last shards may be short, or empty."""
    rows = math.ceil(len(full) / grid.dims.shards)
    return full[grid.shard * rows : (grid.shard + 1) * rows]


def shard_and_load(
    root: nn.Module, copy: nn.Module, workload: Workload, grid: ProcessGrid, placement: Placement
) -> None:
    """Gives `copy` this process's rows of the workload's weights, under FSDP if a stage has several processes.

    `copy` is a meta copy of the workload's module, less what other stages hold. `root` is the module that gets called.
    """
    for parameter in copy.parameters():
        set_fetch(parameter, functools.partial(torch.empty, parameter.shape, dtype=parameter.dtype, device=grid.device))
    if grid.dp_size > 1:
        _shard(root, [copy.get_submodule(name) for name in workload.cut_points], grid, placement)
    else:
        materialize(root, grid.device)
    with torch.no_grad():
        for name, parameter in copy.named_parameters():
            to_local(parameter).copy_(local_rows(value_of(workload.module.get_parameter(name)), grid))
    root.to(grid.device)  # Any buffers.


def _shard(root: nn.Module, layers: list[nn.Module], grid: ProcessGrid, placement: Placement) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def shard(unit: nn.Module, weight_dtype: torch.dtype | None = None) -> None:
        if any(parameter.is_meta for parameter in unit.parameters()) or unit is root:
            materialize(unit, grid.device)
            fully_shard(
                unit,
                mesh=grid.device_mesh[("replicas", "shards") if grid.dims.replicas > 1 else "shards"],
                mp_policy=MixedPrecisionPolicy(weight_dtype, torch.float32, cast_forward_inputs=False),
                # A stage runs many micro-batches, and gathers once for them all.
                reshard_after_forward=grid.dims.stages == 1 and unit is not root,
            )

    for module in list(root.modules()):
        if isinstance(module, PositionBias):  # A shared one lives in the first layer, but runs before that.
            module.register_forward_hook(lambda _, __, bias: bias.clone())  # FSDP warns of an output that is a view.
            shard(module)
    for layer in layers:
        # Left to autocast, each layer's rounded copy would be kept whole until the backward pass.
        shard(layer, torch.bfloat16 if placement.precision == "bfloat16" else None)
    shard(root)  # The embedding and the head, together since they may be tied.


class _TensorSpec(NamedTuple):
    """A full tensor, as described to the processes that hold only a part of it, or none."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_sharded: bool


class ShardedParameters:
    """The parts of the workload's parameters that this process holds, and the way back to full tensors.

    Trained parameters go by their names in checkpoints. A tied one has one name, whichever stage holds it.
    """

    def __init__(self, workload: Workload, module: nn.Module, grid: ProcessGrid):
        self._grid = grid
        self._is_a_copy = module is not workload.module
        names = {parameter: name for name, parameter in workload.module.named_parameters()}
        names.update({parameter: name for name, parameter in workload.trained_parameters().items()})
        self._originals = {name: parameter for parameter, name in names.items()}
        self._held = {names[workload.module.get_parameter(name)]: held for name, held in module.named_parameters()}
        self.trained = {name: to_local(held) for name, held in self._held.items() if held.requires_grad}

        by_stage = grid.process_group.gather(set(self._held))[:: grid.dp_size]
        self._stages = {
            name: [stage for stage, held in enumerate(by_stage) if name in held] for name in self._originals
        }
        # A tied head, and a stack's position bias, have a copy in each stage that uses them.
        self._copy_groups = {
            name: grid.group_across(stages) for name, stages in self._stages.items() if len(stages) > 1
        }
        self.full_state({})

    def shards(self) -> ShardingInfo | None:
        """What the optimizer must know of the sharding, if there is any."""
        if self._grid.dims.shards == 1:
            return None
        full_shapes = {part: self._originals[name].shape for name, part in self.trained.items()}
        all_reduce = functools.partial(dist.all_reduce, group=self._grid.groups["shards"])
        return ShardingInfo(self._grid.dims.shards, full_shapes, all_reduce)

    def collect_gradients(self) -> None:
        """Gives each of `trained` its complete gradient."""
        for name, part in self.trained.items():
            if (held := self._held[name]) is not part:
                part.grad = None if held.grad is None else to_local(held.grad)
                held.grad = None
        for name, group in self._copy_groups.items():
            if name in self.trained:
                dist.all_reduce(self.trained[name].grad, group=group)

    def counted_here(self) -> list[Tensor]:
        """The parameters that this process adds to the gradient's norm, so that no copy counts twice."""
        if self._grid.replica != 0:
            return []
        return [part for name, part in self.trained.items() if self._grid.stage == self._stages[name][0]]

    def full_state(self, slots: Slots) -> dict[str, Tensor]:
        """Brings the workload's own module up to date, and returns the optimizer's full state.

        What is spread over processes is deferred, and is then gathered one tensor at a time.
        """
        if not self._is_a_copy:
            return slots_on_cpu(slots)
        specs = self._slot_specs(slots)
        gathers: list[Callable[[], Tensor]] = []
        for name, original in self._originals.items():
            part = to_local(self._held[name]) if name in self._held else None
            spec = _TensorSpec(tuple(original.shape), original.dtype, is_sharded=self._grid.dims.shards > 1)
            gathers.append(functools.partial(self._gather, name, part, spec))
        for (name, slot), spec in specs.items():
            gathers.append(functools.partial(self._gather, name, slots.get(name, {}).get(slot), spec))
        fetches = iter(self._grid.process_group.callable_from_rank_zero(gathers))
        for original, fetch in zip(self._originals.values(), fetches):
            if original.is_meta:
                set_fetch(original, fetch)
            else:
                original.detach().copy_(fetch())
        return {
            f"{name}/{slot}": deferred_tensor(spec.shape, spec.dtype, fetch)
            for ((name, slot), spec), fetch in zip(specs.items(), fetches)
        }

    def release(self) -> None:
        """Lets go of the tensors that the deferred ones would be gathered from."""
        self._grid.process_group.callable_from_rank_zero([])

    def _slot_specs(self, slots: Slots) -> dict[tuple[str, str], _TensorSpec]:
        """The optimizer slots' specifications from all stages, by (parameter, slot)."""
        own = {}
        for name in slots:
            for slot, part in slots[name].items():
                is_sharded = self._grid.dims.shards > 1 and is_sharded_slot(slot, part)
                shape = (len(self._originals[name]), *part.shape[1:]) if is_sharded else tuple(part.shape)
                own[name, slot] = _TensorSpec(shape, part.dtype, is_sharded)
        return {key: spec for specs in self._grid.process_group.gather(own) for key, spec in specs.items()}

    def _gather(self, name: str, part: Tensor | None, spec: _TensorSpec) -> Tensor:
        """The full tensor, on every process, from the first stage that holds the parameter of that name."""
        grid = self._grid
        stage = self._stages[name][0]
        with grid.process_group.reporting_lost_peers():
            if part is None or stage != grid.stage:
                full = torch.empty(spec.shape, dtype=spec.dtype, device=grid.device)
            elif spec.is_sharded:
                rows = math.ceil(spec.shape[0] / grid.dims.shards)
                padded = part.new_empty(grid.dims.shards, rows, *spec.shape[1:])
                padded[grid.shard, : len(part)] = part.detach()
                dist.all_gather(list(padded), padded[grid.shard].clone(), group=grid.groups["shards"])
                full = padded.flatten(0, 1)[: spec.shape[0]]
            else:
                full = part.detach().to(grid.device)
            if grid.dims.stages > 1:
                dist.broadcast(full, int(grid.ranks[stage, grid.replica, grid.shard]), grid.groups["stages"])
        return full
