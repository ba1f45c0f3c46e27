"""Records a decoder's step as a CUDA graph, so that one launch replaces hundreds."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ipu_t5.core import versions
from ipu_t5.core.errors import first_line
from ipu_t5.core.logging import log
from ipu_t5.decoding.torch_decoder import StepFn


class GraphRecorder:
    """Turns a decoder's step into a function that replays it. After one failure, it leaves steps as they are."""

    def __init__(self, device: torch.device):
        self._device = device
        self._has_failed = False

    def __call__(self, step: StepFn) -> StepFn:
        if self._has_failed:
            return step
        step()  # Makes autocast's copies of the weights, which must not belong to the graph.
        try:
            return self._record(step)
        except (RuntimeError, AssertionError) as error:
            log.warning(f"Decoding without CUDA graphs, which is slower: {first_line(error)}")
            self._has_failed = True
            return step

    def _record(self, step: StepFn) -> StepFn:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            stream = _recording_stream(torch.cuda.current_device())
            # When a recording fails, torch's own context leaves its stream as the current one. This one puts it back.
            with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, **versions.CUDA_GRAPH_OPTIONS):
                logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


@functools.lru_cache(maxsize=None)
def _recording_stream(index: int) -> torch.cuda.Stream:
    """The stream to record on. There is one for each GPU, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(index)
