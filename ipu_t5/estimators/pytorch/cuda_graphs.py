"""Records a decoder's steps as CUDA graphs, so that one launch replaces hundreds."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from typing import Iterator

import torch
from torch import Tensor

from ipu_t5.core import versions
from ipu_t5.core.errors import first_line
from ipu_t5.core.logging import log
from ipu_t5.decoding.torch_decoder import StepFn

SWITCH = "IPU_T5_CUDA_GRAPHS"  # An environment variable. "0" turns them off.


class GraphRecorder:
    """The `Recorder` of one decoder on a GPU. After a failure that isn't for lack of memory, it records no more.

    Its graphs share one pool of memory, so together they take little more than the largest.
    """

    def __init__(self, device: torch.device):
        self._device = device
        self._first_graph: torch.cuda.CUDAGraph | None = None  # torch lets a pool be shared only while a graph has it.
        self._is_off = os.environ.get(SWITCH) == "0"

    def record(self, step: StepFn) -> StepFn | None:
        if self._is_off:
            return None
        try:
            with torch.cuda.device(self._device):
                return self._record(step)
        except torch.cuda.OutOfMemoryError:  # The step may fit without a graph's own memory, and a smaller one with it.
            return None
        except (RuntimeError, AssertionError) as error:
            log.warning(f"Decoding without CUDA graphs, which is slower: {first_line(error)}")
            self._is_off = True
            return None

    def clear(self) -> None:
        self._first_graph = None

    def _record(self, step: StepFn) -> StepFn:
        graph, pool = torch.cuda.CUDAGraph(), self._first_graph.pool() if self._first_graph else None
        caller, stream = torch.cuda.current_stream(), _recording_stream(torch.cuda.current_device())
        stream.wait_stream(caller)
        try:
            # When a recording fails, torch's own context leaves its stream as the current one. This one puts it back.
            with torch.cuda.stream(stream), _without_garbage_collection():
                step()  # cuBLAS sets itself up at its first use, which must not be part of a graph.
                # The workspace must come from this graph's pool. When any graph is destroyed, a recent torch frees its
                # stream's workspace, though other graphs still write to it (pytorch/pytorch#193402).
                versions.clear_cublas_workspaces()
                recording = torch.cuda.graph(graph, pool=pool, stream=stream, **versions.CUDA_GRAPH_OPTIONS)
                # As it begins, torch makes tensors that all graphs in the process update, in inference mode or not.
                with torch.inference_mode(False), recording, torch.inference_mode():
                    output = step()
        finally:
            caller.wait_stream(stream)
        self._first_graph = self._first_graph or graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """CUDA refuses to destroy a graph, such as a discarded model's, while this thread is recording another."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.lru_cache(maxsize=None)
def _recording_stream(index: int) -> torch.cuda.Stream:
    """The stream to record on. There is one for each GPU, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(index)
