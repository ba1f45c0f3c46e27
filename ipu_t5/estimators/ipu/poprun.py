"""`poprun`, which starts several instances of a script, each with some of a pod's replicas.

The IPUs sum the gradients among themselves. The instances exchange only batches and losses, over poprun's MPI.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import os
from types import ModuleType
from typing import Any, TypeVar

from ipu_t5.core.errors import UserError
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.estimators.ipu.config import IPUConfig
from ipu_t5.estimators.planning.plan import reserved_ipus

T = TypeVar("T")


def poprun_process_group() -> Pod | None:
    """This process's `Pod`, or None outside poprun."""
    try:
        popdist = importlib.import_module("popdist")
    except ImportError:
        popdist = None
    if popdist and popdist.isPopdistEnvSet():
        return _pod(popdist)
    if os.environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1":
        raise UserError(
            "This is one of several MPI processes, but popdist is missing or has no settings for it. "
            "Enable the Poplar SDK, and start it with poprun instead of mpirun."
        )
    return None


@functools.lru_cache(None)
def _pod(popdist: ModuleType) -> Pod:
    return Pod(popdist)


class Pod(ProcessGroup):
    """poprun's instances, as a process group."""

    def __init__(self, popdist: ModuleType):
        popdist.init()
        self.rank, self.size = popdist.getInstanceIndex(), popdist.getNumInstances()
        self.replicas, self.local_replicas = popdist.getNumTotalReplicas(), popdist.getNumLocalReplicas()
        self.ipus_per_replica = popdist.getNumIpusPerReplica()
        try:
            self._world: Any = importlib.import_module("mpi4py.MPI").COMM_WORLD if self.size > 1 else None
        except ImportError:
            raise UserError("Several poprun instances need mpi4py. Run `pip install mpi4py` on each host.") from None

    def gather(self, value: T) -> list[T]:
        return self._world.allgather(value) if self._world else [value]

    def broadcast(self, value: T, no_timeout: bool = False) -> T:
        return self._world.bcast(value, root=0) if self._world else value

    def options(self) -> Any:
        """A `poptorch.Options`, with the replicas and the device already set."""
        return importlib.import_module("popdist.poptorch").Options()

    def local_config(self, config: IPUConfig) -> IPUConfig:
        """The settings for one instance. poprun's sizes fill in those that are open, and must match the others."""
        is_open = config.ipus_per_replica == 1 and list(config.layers_per_ipu) == [-1]
        width = self.ipus_per_replica if is_open else config.mode(for_inference=False).ipus_per_replica
        if reserved_ipus(width) != self.ipus_per_replica or config.replication_factor not in (1, self.replicas):
            raise UserError(
                f"poprun gives {self.replicas} replicas of {self.ipus_per_replica} IPUs, but the IPUConfig has "
                f"ipus_per_replica={config.ipus_per_replica} and replication_factor={config.replication_factor}. "
                "Match them with --num-replicas and --ipus-per-replica, or leave them out of the config."
            )
        if config.replicated_tensor_sharding and self.size > 1:
            raise UserError(
                "One poprun instance writes the checkpoints, so it needs the optimizer's whole state. "
                "Use replicated_tensor_sharding=False, with optimizer_state_offchip=True if memory is short."
            )
        sizes = {"ipus_per_replica": width, "replication_factor": self.local_replicas}
        return dataclasses.replace(config, **{**config.as_given(), **sizes})
