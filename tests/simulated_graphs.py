"""A stand-in for a GPU's memory and its CUDA graphs, with which inference takes a GPU's branches on the CPU.

It runs no CUDA. A graph here keeps the operations that were recorded, on the very same tensors, as a real one keeps
kernels and addresses. So a replay sees no new Python value, and no tensor that has taken another's place.
"""

import contextlib
import dataclasses
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from ipu_t5.core import gpu_paths
from ipu_t5.estimators.pytorch import cuda_graphs
from ipu_t5.estimators.pytorch.placement import Placement

# They wait for the device, or copy from the host, which CUDA doesn't allow during a recording.
_NOT_RECORDABLE = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "lift_fresh"}


def _tensors(tree):
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


class _Pool:
    def __init__(self):
        self.graphs = weakref.WeakSet()


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.replays = [], 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__
        if name in _NOT_RECORDABLE or (name == "index" and any(x.dtype == torch.bool for x in _tensors(arguments[1]))):
            raise RuntimeError(f"{name}: operation not permitted when stream is capturing")
        if name == "detach":  # torch 2.0 detaches a new tensor that a mode has seen, which inference mode refuses.
            with torch.inference_mode(False):
                return torch.empty(0, dtype=arguments[0].dtype).set_(arguments[0])
        result = function(*arguments, **(keywords or {}))
        self.operations.append((function, arguments, keywords or {}, result))
        return result

    def pool(self):
        return self.own_pool

    @torch.inference_mode()
    def spoil_output(self):
        _tensors(self.operations[-1][-1])[0].fill_(torch.nan)

    def replay(self):
        self.replays += 1
        for graph in self.own_pool.graphs:  # Graphs that share a pool may overwrite each other's outputs.
            graph.spoil_output()
        with torch.autocast("cpu", enabled=False):
            for function, arguments, keywords, result in self.operations:
                for kept, new in zip(_tensors(result), _tensors(function(*arguments, **keywords))):
                    if kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)


@dataclasses.dataclass
class SimulatedGPU:
    """Its memory, and what has been recorded on it."""

    total_bytes: int = 2**33
    free_bytes: int = 2**33
    recordings: int = 0
    has_workspace: bool = False  # Whether cuBLAS has one for the recording stream.
    graphs: weakref.WeakSet = dataclasses.field(default_factory=weakref.WeakSet)  # Those that are still alive.

    @property
    def replays(self):
        return sum(graph.replays for graph in self.graphs)

    @contextlib.contextmanager
    def on_stream(self, stream):
        self.has_workspace = True
        yield

    def clear_workspaces(self):
        self.has_workspace = False

    @contextlib.contextmanager
    def record(self, graph, pool=None, stream=None, capture_error_mode="global"):
        assert pool is None or pool.graphs, "torch refuses a pool whose graphs have all been destroyed."
        assert not self.has_workspace, "torch would free this graph's workspace along with any other graph."
        with graph:
            yield
        graph.own_pool = pool or _Pool()
        graph.own_pool.graphs.add(graph)
        assert not torch.is_inference_mode_enabled(), "torch's state for all graphs would be an inference tensor."
        graph.spoil_output()  # A recording computes nothing.
        self.graphs.add(graph)
        self.recordings += 1


@contextlib.contextmanager
def simulated_gpu(**memory):
    """Within it, a `TorchEstimator` on the CPU holds its weights and decodes as one on a GPU does."""
    gpu, stream = SimulatedGPU(**memory), mock.Mock(["wait_stream"])
    cuda = {
        "CUDAGraph": _Graph,
        "graph": gpu.record,
        "stream": gpu.on_stream,
        "device": contextlib.nullcontext,
        "current_stream": lambda: stream,
        "current_device": lambda: 0,
        "get_device_properties": lambda device: mock.Mock(total_memory=gpu.total_bytes),
        "mem_get_info": lambda device: (gpu.free_bytes, gpu.total_bytes),
        "memory_reserved": lambda device: 0,
        "memory_allocated": lambda device: 0,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(gpu_paths.overridden("cpu"))
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.object(Placement, "is_gpu", True))
        stack.enter_context(mock.patch.object(cuda_graphs, "_recording_stream", lambda index: stream))
        stack.enter_context(
            mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", gpu.clear_workspaces, create=True)
        )
        yield gpu


class LimitedMemory(TorchDispatchMode):
    """Within it, making a tensor of more than `max_bytes` raises CUDA's error."""

    def __init__(self, max_bytes):
        super().__init__()
        self.max_bytes, self.refusals = max_bytes, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((arguments, keywords))}
        for storage in (tensor.untyped_storage() for tensor in _tensors(result)):
            if storage.data_ptr() not in given and storage.data_ptr() and storage.nbytes() > self.max_bytes:
                self.refusals += 1
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return result
