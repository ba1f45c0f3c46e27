"""The modules that get traced for an IPU, and their stage annotations, which go on a copy of the user's network."""

from __future__ import annotations

from typing import Sequence, TypeVar

import torch
from torch import Tensor, nn

from ipu_t5.core.meta_tensors import copy_module, value_of
from ipu_t5.decoding.kv_cache.ipu import DecoderStep
from ipu_t5.estimators.ipu.backend import Backend
from ipu_t5.estimators.planning.plan import Plan
from ipu_t5.models.losses import TokenLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.layouts import FixedShapeLayout

Module = TypeVar("Module", bound=nn.Module)


def device_copy(module: Module, dtype: torch.dtype) -> Module:
    """A copy with weights of its own. Those that were tied stay one `Parameter`, which is how poptorch knows.

    They are contiguous, since poptorch copies a weight's raw bytes whatever its strides are.
    """
    return copy_module(module, lambda x: value_of(x).to("cpu", dtype, copy=True, memory_format=torch.contiguous_format))


def annotate_pipeline_stages(
    graph: nn.Module, root: nn.Module, plan: Plan, backend: Backend, checkpoint_layers: bool = False
) -> None:
    """Cuts `graph` into the plan's stages. The plan's names are relative to `root`, a module within it."""
    head = plan.stages[-1].parts[-1]
    if head.group == "head" and plan.head_pieces > 1:
        parent, _, name = head.module.rpartition(".")
        serialized = _SerializedHead(root.get_submodule(head.module), plan.head_pieces, backend)
        root.get_submodule(parent).add_module(name, serialized)
    for index, (ipu, parts) in enumerate(plan.stages):
        # The first stage begins with the graph itself, so that no operation comes before it.
        backend.begin_stage(root.get_submodule(parts[0].module) if index else graph, f"stage{index}", plan.ipu_ids[ipu])
        if checkpoint_layers and index < len(plan.stages) - 1:  # The last stage goes straight into its backward pass.
            for part in parts[:-1]:
                if part.group != "embedding":
                    root.get_submodule(part.module).register_forward_hook(lambda _, __, out: backend.checkpoint(out))


class _SerializedHead(nn.Module):
    """The head, computed a share of the vocabulary at a time, to save memory."""

    def __init__(self, head: nn.Module, pieces: int, backend: Backend):
        super().__init__()
        self.weight = head.get_parameter("weight")
        self.new_rows = getattr(head, "new_rows", None)
        self._multiply = lambda x, matrix: backend.matmul_in_pieces(x, matrix, pieces)

    def forward(self, x: Tensor) -> Tensor:
        logits = self._multiply(x, self.weight.t())
        return logits if self.new_rows is None else self.new_rows.into_logits(logits, x)


class TrainingGraph(nn.Module):
    """The graph for training: each row's scale, and features in the order of `names` -> the scaled, summed loss."""

    def __init__(self, module: nn.Module, names: Sequence[str], backend: Backend):
        super().__init__()
        self.module = module
        self._names = tuple(names)
        self._final_loss = backend.final_loss

    def forward(self, scale: Tensor, *features: Tensor) -> Tensor:
        return self._final_loss(self.module(**dict(zip(self._names, features))) * scale[0])


class ForwardGraph(nn.Module):
    """The graph for any module's forward pass: features, in the order of `names` -> its output."""

    def __init__(self, module: nn.Module, names: Sequence[str]):
        super().__init__()
        self.module = module
        self._names = tuple(names)

    def forward(self, *features: Tensor) -> Tensor:
        return self.module(**dict(zip(self._names, features)))


class ScoringGraph(nn.Module):
    """The graph for scoring: features, in the order of `names` -> each row's summed log-probability."""

    def __init__(self, network: T5, names: Sequence[str]):
        super().__init__()
        self.losses = TokenLoss(network)
        self._names = tuple(names)

    def forward(self, *features: Tensor) -> Tensor:
        return -self.losses(**dict(zip(self._names, features))).sum(1)


class EncoderGraph(nn.Module):
    """The graph for the encoder: inputs of [rows, inputs] each -> [rows, inputs, d_model]"""

    def __init__(self, network: T5):
        super().__init__()
        self.network = network

    def forward(self, tokens: Tensor, is_input: Tensor, *attributes: Tensor) -> Tensor:
        return self.network.encode(self.network.shared(tokens), FixedShapeLayout(is_input), *attributes)


class DecoderGraph(nn.Module):
    """The graph for a `DecoderStep`. Given a `memory_shape`, it reads the encoder's output from a buffer."""

    memory: Tensor

    def __init__(self, step: DecoderStep, memory_shape: Sequence[int] | None):
        super().__init__()
        self.step = step
        if memory_shape:
            self.register_buffer("memory", torch.zeros(*memory_shape, dtype=step.network.shared.weight.dtype))

    def forward(self, tokens: Tensor, parents: Tensor, position: Tensor, is_input: Tensor, *others: Tensor) -> Tensor:
        return self.step(tokens, parents, position, is_input, *self.buffers(recurse=False), *others)


def pad_rows(tensor: Tensor, rows: int) -> Tensor:
    """Adds rows of zeros, which are padding in every feature."""
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])
