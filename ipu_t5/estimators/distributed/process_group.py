"""Joining the other processes, the groups that they form, and what is said when one is lost."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import os
import re
import time
import uuid
from typing import Any, ContextManager, Iterator, Sequence, TypeVar

import torch
import torch.distributed as dist

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.processes import ProcessGroup, torchrun_processes
from ipu_t5.estimators.distributed.parallel_dims import ParallelDims

T = TypeVar("T")

AXES = ("stages", "replicas", "shards")  # Shards talk the most, so they are neighbours, on one machine if possible.
_NO_LIMIT = datetime.timedelta(days=20)  # Under 2**31 milliseconds.
_LOST = re.compile(r"Connection (closed|reset)|Broken pipe|Socket closed|Timed out|timeout|remote process", re.I)


class ProcessLostError(UserError):
    """Another process has died, or has been silent for too long."""


def world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return torchrun_processes()


def join(timeout: float) -> TorchProcessGroup:
    """Uses the script's own process group, if it has made one."""
    limit = datetime.timedelta(seconds=timeout)
    if not dist.is_initialized():
        with _watching(int(os.environ["RANK"]), limit):
            store, rank, size = next(dist.rendezvous("env://", timeout=limit))
            store = dist.PrefixStore(_fresh_prefix(store, rank, size, timeout), store)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
        atexit.register(_leave)
    return _process_group(limit, dist.group.WORLD)


@functools.lru_cache(None)
def _process_group(limit: datetime.timedelta, world: Any) -> TorchProcessGroup:
    """A script may end its process group and start another, and ours end with it."""
    return TorchProcessGroup(limit)


def _fresh_prefix(store: Any, rank: int, size: int, timeout: float) -> str:
    """A name for this attempt. After a restart, torchrun's store still holds the addresses of the dead processes.

    Its count of restarts won't do, since that differs between machines. Rank 0 offers a name, and confirms it when
    all have signed. A confirmed name that has too many signatures is an earlier attempt's.
    """
    if rank == 0:
        store.set("ipu_t5/offer", f"ipu_t5/{uuid.uuid4().hex}")
    places: dict[str, int] = {}
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        name = store.get("ipu_t5/offer").decode()
        if name not in places:
            places[name] = store.add(f"{name}/signed", 1)
        if rank == 0 and store.add(f"{name}/signed", 0) == size:
            store.add(f"{name}/confirmed", 1)
        if places[name] <= size and store.add(f"{name}/confirmed", 0):
            return name
        time.sleep(0.05)
    raise RuntimeError("Timed out waiting for every process to start")


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class TorchProcessGroup(ProcessGroup):
    """Python objects travel over gloo, whatever the tensors use."""

    def __init__(self, limit: datetime.timedelta):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._limit = limit
        self._groups: dict[Any, Any] = {}
        with self.watching():
            self._prompt, self._patient = (dist.new_group(backend="gloo", timeout=t) for t in (limit, _NO_LIMIT))

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self.watching():
            dist.all_gather_object(values, value, self._prompt)
        return values

    def broadcast(self, value: T, no_timeout: bool = False) -> T:
        box = [value]
        with self.watching():
            dist.broadcast_object_list(box, 0, self._patient if no_timeout else self._prompt)
        return box[0]

    def group(self, partition: Sequence[Sequence[int]], device: torch.device) -> Any:
        """This process's group, if it is in one of these lists of ranks. Every process must ask."""
        backend = "nccl" if device.type == "cuda" else "gloo"
        keys = [(backend, *ranks) for ranks in partition]
        for key, ranks in zip(keys, partition):
            if key not in self._groups:
                self._groups[key] = dist.new_group(list(ranks), self._limit, backend)
        return next((self._groups[key] for key, ranks in zip(keys, partition) if self.rank in ranks), None)

    def watching(self) -> ContextManager[None]:
        return _watching(self.rank, self._limit)


class ProcessMesh:
    """This process's place in a grid, and its group along each axis."""

    def __init__(self, process_group: TorchProcessGroup, grid: ParallelDims, device: torch.device):
        self.process_group, self.grid, self.device = process_group, grid, device
        self.ranks = torch.arange(process_group.size).reshape(grid.stages, grid.replicas, grid.shards)
        self.stage, self.replica, self.shard = (self.ranks == process_group.rank).nonzero()[0].tolist()
        self.ways = grid.replicas * grid.shards  # That a step's rows are divided.
        self.share = self.replica * grid.shards + self.shard
        with process_group.watching():
            self.world = process_group.group([range(process_group.size)], device)
            self.groups = {axis: self._group(self.ranks, index) for index, axis in enumerate(AXES)}

    def across(self, stages: Sequence[int]) -> Any:
        """The group of the processes that are at this one's place in these stages. Every process must ask."""
        return self._group(self.ranks[list(stages)], 0)

    @functools.cached_property
    def devices(self) -> Any:
        """Made from our groups, since those that a `DeviceMesh` makes for itself would wait half an hour."""
        from torch.distributed.device_mesh import DeviceMesh

        return DeviceMesh.from_group(list(self.groups.values()), self.device.type, self.ranks, mesh_dim_names=AXES)

    def _group(self, ranks: torch.Tensor, axis: int) -> Any:
        return self.process_group.group(ranks.movedim(axis, -1).flatten(0, 1).tolist(), self.device)


@contextlib.contextmanager
def _watching(rank: int, limit: datetime.timedelta) -> Iterator[None]:
    """gloo reports a lost peer as a plain RuntimeError, which a pipeline wraps in another."""
    try:
        yield
    except RuntimeError as error:
        cause = error.__cause__ or error
        if not _LOST.search(str(cause)):
            raise
        detail = re.sub(r"^\[.*?\] ", "", first_line(cause)).partition(". ")[0]
        raise ProcessLostError(
            f"Rank {rank} is stopping, because another process has died or has been silent for "
            f"{limit.total_seconds():g} seconds ({detail}). Look for the cause in the others' output. Run "
            "it again to resume from the last checkpoint, as `torchrun --max-restarts` does. If a process was "
            "only slow, raise DistributedEstimator's timeout."
        ) from None
