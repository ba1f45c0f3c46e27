"""Giving a hollow module this process's rows of each weight, without ever holding all the weights."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ipu_t5.core.meta_tensors import deferred_tensor, materialize, set_fetch, value_of
from ipu_t5.estimators.distributed.process_group import ProcessMesh
from ipu_t5.estimators.interface import Workload
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.nn.attention import PositionBias
from ipu_t5.optim.sharded import is_cut_by_rows

Slots = Mapping[str, Mapping[str, Tensor]]  # The optimizer's state, by parameter and then by slot.


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this process holds, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def own_rows(whole: Tensor, mesh: ProcessMesh) -> Tensor:
    """As FSDP cuts a tensor: the last shards may be short, or empty."""
    rows = -(-len(whole) // mesh.grid.shards)
    return whole[mesh.shard * rows : (mesh.shard + 1) * rows]


def lay_out(root: nn.Module, copy: nn.Module, workload: Workload, mesh: ProcessMesh, placement: Placement) -> None:
    """`copy` is a hollow copy of the workload's module, less what other stages hold. `root` is what gets called."""
    for parameter in copy.parameters():
        set_fetch(parameter, functools.partial(torch.empty, parameter.shape, device=mesh.device))
    if mesh.ways > 1:
        _shard(root, [copy.get_submodule(name) for name in workload.cut_points], mesh, placement)
    else:
        materialize(root, mesh.device)
    with torch.no_grad():
        for name, parameter in copy.named_parameters():
            local(parameter).copy_(own_rows(value_of(workload.module.get_parameter(name)), mesh))
    root.to(mesh.device)  # Any buffers.


def _shard(root: nn.Module, layers: list[nn.Module], mesh: ProcessMesh, placement: Placement) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def shard(unit: nn.Module, weights: torch.dtype | None = None) -> None:
        if any(parameter.is_meta for parameter in unit.parameters()) or unit is root:
            materialize(unit, mesh.device)
            fully_shard(
                unit,
                mesh=mesh.devices[("replicas", "shards") if mesh.grid.replicas > 1 else "shards"],
                mp_policy=MixedPrecisionPolicy(weights, torch.float32, cast_forward_inputs=False),
                # A stage runs many micro-batches, and gathers once for them all.
                reshard_after_forward=mesh.grid.stages == 1 and unit is not root,
            )

    for module in list(root.modules()):
        if isinstance(module, PositionBias):  # It lives in a stack's first layer, but runs before that.
            module.register_forward_hook(lambda _, __, bias: bias.clone())  # FSDP warns of an output that is a view.
            shard(module)
    for layer in layers:
        # Left to autocast, each layer's rounded copy would be kept whole until the backward pass.
        shard(layer, torch.bfloat16 if placement.precision == "bfloat16" else None)
    shard(root)  # The embedding and the head, together since they may be tied.


class ShardedParameters:
    """Trained parameters go by their names in checkpoints. A tied one has one name, whichever stage holds it."""

    def __init__(self, workload: Workload, module: nn.Module, mesh: ProcessMesh):
        self._mesh, self._is_a_copy = mesh, module is not workload.module
        names = {parameter: name for name, parameter in workload.module.named_parameters()}
        names.update({parameter: name for name, parameter in workload.trained_parameters().items()})
        self.originals = {name: parameter for parameter, name in names.items()}
        self._held = {names[workload.module.get_parameter(name)]: held for name, held in module.named_parameters()}
        self.trained = {name: local(held) for name, held in self._held.items() if held.requires_grad}

        by_stage = mesh.process_group.gather(set(self._held))[:: mesh.ways]
        self._stages = {name: [s for s, held in enumerate(by_stage) if name in held] for name in self.originals}
        # A tied head, and a stack's position bias, have a copy in each stage that uses them.
        self._copies = {name: mesh.across(stages) for name, stages in self._stages.items() if len(stages) > 1}
        self.publish({})

    def collect_gradients(self) -> None:
        """Gives each of `trained` its complete gradient."""
        for name, part in self.trained.items():
            if (held := self._held[name]) is not part:
                part.grad, held.grad = None if held.grad is None else local(held.grad), None
        for name, group in self._copies.items():
            if name in self.trained:
                dist.all_reduce(self.trained[name].grad, group=group)

    def gradient_norm(self) -> Tensor:
        total = torch.zeros((), device=self._mesh.device)
        for name, part in self.trained.items():
            if part.grad is not None and self._mesh.replica == 0 and self._mesh.stage == self._stages[name][0]:
                total += part.grad.square().sum()
        dist.all_reduce(total, group=self._mesh.world)
        return total.sqrt()

    def publish(self, slots: Slots) -> dict[str, Tensor]:
        """Brings the workload's own module up to date, and returns the optimizer's whole state.

        What is spread over processes is deferred, and is then gathered one tensor at a time.
        """
        if not self._is_a_copy:
            return {f"{name}/{slot}": tensor.cpu() for name in slots for slot, tensor in slots[name].items()}
        forms = self._forms(slots)
        jobs = [
            self._job(name, local(self._held.get(name)), p.shape, p.dtype, True) for name, p in self.originals.items()
        ]
        for (name, slot), (shape, dtype, is_cut) in forms.items():
            jobs.append(self._job(name, slots.get(name, {}).get(slot), shape, dtype, is_cut))
        fetches = iter(self._mesh.process_group.callable_from_rank_zero(jobs))
        for original, fetch in zip(self.originals.values(), fetches):
            if original.is_meta:
                set_fetch(original, fetch)
            else:
                original.detach().copy_(fetch())
        return {f"{name}/{slot}": deferred_tensor(*form[:2], next(fetches)) for (name, slot), form in forms.items()}

    def release(self) -> None:
        self._mesh.process_group.callable_from_rank_zero([])

    def _forms(self, slots: Slots) -> dict[tuple[str, str], tuple[Any, torch.dtype, bool]]:
        """Each slot's whole shape and type, and whether it is cut like its parameter, from all stages."""
        own = {}
        for name in slots:
            for slot, part in slots[name].items():
                is_cut = self._mesh.grid.shards > 1 and is_cut_by_rows(slot, part)
                shape = (len(self.originals[name]), *part.shape[1:]) if is_cut else tuple(part.shape)
                own[name, slot] = (shape, part.dtype, is_cut)
        return {key: form for forms in self._mesh.process_group.gather(own) for key, form in forms.items()}

    def _job(self, name: str, part: Any, shape: Any, dtype: torch.dtype, is_cut: bool) -> Callable[[], Tensor]:
        return functools.partial(self._whole, self._stages[name][0], part, tuple(shape), dtype, is_cut)

    def _whole(self, stage: int, part: Any, shape: tuple[int, ...], dtype: torch.dtype, is_cut: bool) -> Tensor:
        mesh = self._mesh
        with mesh.process_group.watching():
            if stage != mesh.stage:
                whole = torch.empty(shape, dtype=dtype, device=mesh.device)
            elif is_cut and mesh.grid.shards > 1:
                rows = -(-shape[0] // mesh.grid.shards)
                padded = part.new_empty(mesh.grid.shards, rows, *shape[1:])
                padded[mesh.shard, : len(part)] = part.detach()
                dist.all_gather(list(padded), padded[mesh.shard].clone(), group=mesh.groups["shards"])
                whole = padded.flatten(0, 1)[: shape[0]]
            else:
                whole = part.detach().to(mesh.device)
            if mesh.grid.stages > 1:
                dist.broadcast(whole, int(mesh.ranks[stage, mesh.replica, mesh.shard]), mesh.groups["stages"])
        return whole
