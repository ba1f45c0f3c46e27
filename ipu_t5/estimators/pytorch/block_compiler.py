"""`torch.compile` for T5's blocks on a GPU: when it is worth starting, which shapes it takes, and when it gives up.

All blocks of a stack share one graph for each row length of the packed layout. The counts of tokens, rows and examples
are dynamic, so a batch needs no more padding than it does uncompiled.
"""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import types
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from ipu_t5.core import versions
from ipu_t5.core.logging import log
from ipu_t5.models.t5 import Block, BlockContext
from ipu_t5.nn.attention import FusedAttention
from ipu_t5.nn.layouts import DrawnDropout
from ipu_t5.nn.lora import LoRALayer

MAX_SHAPES = 8  # Blocks of any further shape run uncompiled.
_TIMED_STEPS = 20
_MIN_SECONDS_LEFT = 600  # Enough to repay two minutes of compiling, if that saves a fifth of each step.
_TOLERANCE = 0.05  # Of the loss and the gradient's norm. Fused kernels skip some roundings to 16 bits.


class BlockCompiler:
    """Runs the blocks of `module` compiled, for the passes that are made within `compiling`.

    Args:
        module: A workload's. Any other model than our T5 has no such blocks.
        setting: `TorchEstimator`'s `compile_blocks`.
    """

    def __init__(self, module: nn.Module, setting: bool | None):
        self._blocks = [block for block in module.modules() if isinstance(block, Block)]
        # An adapter's dropout draws from the run's generator within the block, which a graph can't.
        draws = any(isinstance(layer, LoRALayer) and layer.dropout for layer in module.modules())
        is_possible = bool(self._blocks) and not draws and versions.TORCH_COMPILES_BLOCKS
        if setting and not is_possible:
            log.warning("Training uncompiled. compile_blocks needs a T5, torch 2.8 or later, and no dropout in LoRA.")
        self.is_on = is_possible and bool(setting)
        self.needs_check = False  # Whether a graph has run that hasn't been compared with the plain blocks.
        self._is_undecided = is_possible and setting is None
        self._step_seconds: list[float] = []
        self._functions: dict[tuple[Any, ...], Callable[..., Tensor]] = {}

    def note_step(self, seconds: float, steps_left: int) -> None:
        """Turns compiling on, if the setting leaves that open and the first steps show that the run will be long."""
        if not self._is_undecided:
            return
        self._step_seconds.append(seconds)
        if len(self._step_seconds) == _TIMED_STEPS:
            self._is_undecided = False
            self.is_on = statistics.median(self._step_seconds) * steps_left >= _MIN_SECONDS_LEFT

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """The context for forward and backward passes alike, since a recomputed block must run as it first did."""
        for block in self._blocks:
            vars(block)["run_layers"] = functools.partial(self._run, block)
        try:
            yield
        finally:
            for block in self._blocks:
                del vars(block)["run_layers"]

    def check(self, compiled: Sequence[float], plain: Sequence[float]) -> None:
        """Gives up unless the two agree. Each is a step's loss and its gradient's squared norm."""
        if not all(map(math.isfinite, plain)):  # In float16 that is routine, and the next step is checked instead.
            return
        self.needs_check = False
        pairs = (compiled[0], plain[0]), (compiled[1] ** 0.5, plain[1] ** 0.5)
        if not all(math.isclose(*pair, rel_tol=_TOLERANCE, abs_tol=1e-3) for pair in pairs):
            self.give_up("Its loss or gradient differs from the uncompiled blocks'.")

    def give_up(self, reason: str) -> None:
        """Leaves the rest of the run uncompiled."""
        log.warning(f"Training goes on without torch.compile, which may be slower. {reason}")
        self.is_on = self.needs_check = False
        self._functions.clear()

    def _run(self, block: Block, x: Tensor, context: BlockContext) -> Tensor:
        backends = [each for each in (context.self_attention, context.cross_attention) if each is not None]
        fused = [backend for backend in backends if isinstance(backend, FusedAttention)]
        tensors = [x, *(tensor for backend in fused for tensor in backend.tensors())]
        if isinstance(context.dropout, DrawnDropout):
            tensors += context.dropout.tensors()
        shape = (*block.layer, *(backend.bias.shape[2:] for backend in fused))
        has_room = shape in self._functions or len(self._functions) < MAX_SHAPES
        # torch would compile a size of 1 as a case of its own.
        if not fused or not has_room or any(len(tensor) == 1 for tensor in tensors):
            return _run_layers(block, x, context)
        if shape not in self._functions:
            if not self._functions:
                log.info("Compiling the model's blocks, which holds up a few steps. compile_blocks=False skips it.")
            self._functions[shape] = _compiled_copy(_run_layers)
            self.needs_check = True
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with versions.without_cudnn_attention(x.device):  # The kernel is chosen as the graph is traced.
            return self._functions[shape](block, x, context)


def _run_layers(block: Block, x: Tensor, context: BlockContext) -> Tensor:
    return Block.run_layers(block, x, context)


def _compiled_copy(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiles a copy, since torch keeps only 8 graphs for a function's code, over all the runs of a process."""
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(copy, fullgraph=True, dynamic=False)
