"""torch.distributed's process groups: joining the other processes, their grid, and the error when one is lost."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import os
import re
import time
import uuid
from typing import TYPE_CHECKING, Any, ContextManager, Iterator, Sequence, TypeVar, cast

import torch
import torch.distributed as dist

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.processes import ProcessGroup, torchrun_processes
from ipu_t5.estimators.distributed.parallel_dims import ParallelDims

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")

AXES = ("stages", "replicas", "shards")  # Shards talk the most, so they are neighbours, on one machine if possible.
_NO_LIMIT = datetime.timedelta(days=20)  # Under 2**31 milliseconds.
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|Socket closed|Timed out|timeout|remote process", re.I)


class ProcessLostError(UserError):
    """Another process has died, or has been silent for too long."""


def world_size() -> int:
    """The number of processes, which is known before they meet."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return torchrun_processes()


def join(timeout: float) -> TorchProcessGroup:
    """Meets the other processes. It uses the script's own process group, if there is one."""
    time_limit = datetime.timedelta(seconds=timeout)
    if not dist.is_initialized():
        with _reporting_lost_peers(int(os.environ["RANK"]), time_limit):
            store, rank, size = next(dist.rendezvous("env://", timeout=time_limit))
            store = dist.PrefixStore(_fresh_prefix(store, rank, size, timeout), store)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=time_limit)
        atexit.register(_leave)
    return _process_group(time_limit, dist.group.WORLD)


@functools.lru_cache(None)
def _process_group(time_limit: datetime.timedelta, world: dist.ProcessGroup) -> TorchProcessGroup:
    """One for each `world`: a script may end its process group and start another, and ours end with it."""
    return TorchProcessGroup(time_limit)


def _fresh_prefix(store: dist.Store, rank: int, size: int, timeout: float) -> str:
    """A prefix for this attempt's keys. After a restart, torchrun's store still holds the dead processes' addresses.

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
    """The processes that torchrun started. Python objects travel over gloo, whatever the tensors use."""

    def __init__(self, time_limit: datetime.timedelta):
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._time_limit = time_limit
        self._groups: dict[tuple[object, ...], dist.ProcessGroup] = {}
        with self.reporting_lost_peers():
            self._with_timeout = dist.new_group(backend="gloo", timeout=time_limit)
            self._without_timeout = dist.new_group(backend="gloo", timeout=_NO_LIMIT)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self.reporting_lost_peers():
            dist.all_gather_object(values, value, self._with_timeout)
        return values

    def broadcast(self, value: T, no_timeout: bool = False) -> T:
        box = [value]
        with self.reporting_lost_peers():
            dist.broadcast_object_list(box, 0, self._without_timeout if no_timeout else self._with_timeout)
        return box[0]

    def group(self, partition: Sequence[Sequence[int]], device: torch.device) -> dist.ProcessGroup | None:
        """This process's group, if it is in one of these lists of ranks. Every process must ask."""
        backend = "nccl" if device.type == "cuda" else "gloo"
        keys = [(backend, *ranks) for ranks in partition]
        for key, ranks in zip(keys, partition):
            if key not in self._groups:
                self._groups[key] = dist.new_group(list(ranks), self._time_limit, backend)
        return next((self._groups[key] for key, ranks in zip(keys, partition) if self.rank in ranks), None)

    def reporting_lost_peers(self) -> ContextManager[None]:
        """The context for exchanges, in which a dead or silent peer raises `ProcessLostError`."""
        return _reporting_lost_peers(self.rank, self._time_limit)


class ProcessGrid:
    """This process's place among stages x replicas x shards, and its group along each axis."""

    def __init__(self, process_group: TorchProcessGroup, dims: ParallelDims, device: torch.device):
        self.process_group = process_group
        self.dims = dims
        self.device = device
        self.ranks = torch.arange(process_group.size).reshape(dims.stages, dims.replicas, dims.shards)
        self.stage, self.replica, self.shard = (self.ranks == process_group.rank).nonzero()[0].tolist()
        # Data parallelism: the number of shares that a step's rows are divided into, and which is this process's.
        self.dp_size = dims.replicas * dims.shards
        self.dp_rank = self.replica * dims.shards + self.shard
        with process_group.reporting_lost_peers():
            self.world = process_group.group([range(process_group.size)], device)
            self.groups = {axis: self._group(self.ranks, index) for index, axis in enumerate(AXES)}

    def group_across(self, stages: Sequence[int]) -> dist.ProcessGroup | None:
        """The group of the processes that are at this one's place in these stages. Every process must ask."""
        return self._group(self.ranks[list(stages)], 0)

    @functools.cached_property
    def device_mesh(self) -> DeviceMesh:
        """The grid for FSDP. It has our groups, since those that a `DeviceMesh` makes would wait half an hour."""
        from torch.distributed.device_mesh import DeviceMesh

        groups = cast("list[dist.ProcessGroup]", list(self.groups.values()))  # Every process is in one on each axis.
        return DeviceMesh.from_group(groups, self.device.type, self.ranks, mesh_dim_names=AXES)

    def _group(self, ranks: torch.Tensor, axis: int) -> dist.ProcessGroup | None:
        return self.process_group.group(ranks.movedim(axis, -1).flatten(0, 1).tolist(), self.device)


@contextlib.contextmanager
def _reporting_lost_peers(rank: int, time_limit: datetime.timedelta) -> Iterator[None]:
    """Raises `ProcessLostError` for gloo's plain RuntimeError, which a pipeline wraps in another."""
    try:
        yield
    except RuntimeError as error:
        cause = error.__cause__ or error
        if not _LOST_PEER.search(str(cause)):
            raise
        detail = re.sub(r"^\[.*?\] ", "", first_line(cause)).partition(". ")[0]
        raise ProcessLostError(
            f"Rank {rank} is stopping, because another process has died or has been silent for "
            f"{time_limit.total_seconds():g} seconds ({detail}). Look for the cause in the others' output. Run "
            "it again to resume from the last checkpoint, as `torchrun --max-restarts` does. If a process was "
            "only slow, raise DistributedEstimator's timeout."
        ) from None
