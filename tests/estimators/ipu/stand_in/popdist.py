"""popdist, mpi4py and the links between instances' IPUs, over the gloo processes that a test has started."""

import sys
from types import SimpleNamespace

import torch.distributed as dist

from tests.estimators.ipu import stand_in
from tests.estimators.ipu.stand_in import machine


def install(replicas, ipus_per_replica):
    """Makes this process an instance, as `poprun --num-replicas ... --ipus-per-replica ...` would."""
    dist.init_process_group("gloo")
    local_replicas = replicas // dist.get_world_size()
    machine.reset(local_replicas * ipus_per_replica)
    machine.instances = dist.get_world_size()
    started = []

    class Options(stand_in.Options):
        def __init__(self):
            if not started:
                raise machine.Error("Call popdist.init first")
            super().__init__()
            self.replicationFactor(local_replicas)
            self.replicationFactor = _refuse_replication
            self.values.pod_ipus = machine.ipus

    class Popdist:
        isPopdistEnvSet = staticmethod(lambda: True)
        init = staticmethod(lambda: started.append(True))
        getInstanceIndex, getNumInstances = dist.get_rank, dist.get_world_size
        getNumTotalReplicas = staticmethod(lambda: replicas)
        getNumLocalReplicas = staticmethod(lambda: local_replicas)
        getNumIpusPerReplica = staticmethod(lambda: ipus_per_replica)

    mpi = SimpleNamespace(COMM_WORLD=SimpleNamespace(allgather=_allgather, bcast=_bcast))
    modules = {"poptorch": stand_in, "popdist": Popdist, "popdist.poptorch": SimpleNamespace(Options=Options)}
    sys.modules.update({**modules, "mpi4py": SimpleNamespace(MPI=mpi), "mpi4py.MPI": mpi})


def _refuse_replication(_):
    raise machine.Error("poprun has set the replication factor")


def _allgather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _bcast(value, root):
    box = [value]
    dist.broadcast_object_list(box, root)
    return box[0]
