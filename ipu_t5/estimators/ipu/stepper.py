"""Lets a search, whose batch shrinks and whose beams grow, drive a decoder step whose shapes are fixed."""

from __future__ import annotations

import torch
from torch import Tensor

from ipu_t5.estimators.ipu.backend import InferenceProgram
from ipu_t5.estimators.ipu.graphs import DecoderGraph, pad_rows
from ipu_t5.estimators.ipu.plan import Plan


class Stepper:
    """A `decoding.Decoder` for one batch. An input keeps its row on the device, which idles once it has ended."""

    def __init__(
        self,
        program: InferenceProgram,
        graph: DecoderGraph,
        plan: Plan,
        beams: int,
        is_input: Tensor,
        memory: Tensor,
        attributes: Tensor | None = None,
    ):
        self._program, self._rows = program, plan.rows_per_call
        self._live = torch.arange(len(memory))  # The row of each input that the search still has.
        self._position = 0
        self._unmoved = torch.arange(beams).repeat(self._rows, 1)  # [rows, beams]
        self._parents = self._unmoved.clone()  # The reordering that the next step applies to the cache.
        self._constants = [pad_rows(is_input, self._rows)]
        if hasattr(graph, "memory"):
            graph.memory.copy_(pad_rows(memory, self._rows))
            program.send_buffers()
        else:
            self._constants.append(pad_rows(memory, self._rows))
        if attributes is not None:
            self._constants.append(pad_rows(attributes, self._rows))

    def step(self, tokens: Tensor) -> Tensor:
        beams, padded = tokens.shape[1], torch.zeros_like(self._parents)
        padded[self._live, :beams] = tokens
        position = torch.full((self._rows,), self._position, dtype=torch.int64)
        logits = self._program(padded, self._parents, position, *self._constants)
        self._position, self._parents = self._position + 1, self._unmoved.clone()
        return logits[self._live, :beams]

    def select(self, inputs: Tensor, beams: Tensor) -> None:
        self._live = self._live[inputs]
        self._parents[self._live, : beams.shape[1]] = self._parents[self._live].gather(1, beams)
