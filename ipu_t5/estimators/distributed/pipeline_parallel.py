"""Pipeline parallelism: each process runs some of the layers, on the 1F1B schedule."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ContextManager, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_t5.core.batch import Batch
from ipu_t5.core.errors import UserError
from ipu_t5.core.global_generators import seeded_globally
from ipu_t5.core.meta_tensors import meta_copy
from ipu_t5.estimators.distributed.data_parallel import ParallelStrategy
from ipu_t5.estimators.distributed.sharding import shard_and_load
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.estimators.pytorch.recompute import recomputing
from ipu_t5.models.costs import LayerCost
from ipu_t5.models.losses import TokenLoss
from ipu_t5.models.t5 import BlockContext
from ipu_t5.nn.layouts import FixedShapeLayout

if TYPE_CHECKING:
    from torch.distributed.pipelining import Schedule1F1B


class StageModule(nn.Module):
    """One pipeline stage of a T5. It takes and passes on both stacks' states, [rows, length, d_model] each.

    The encoder's state becomes its output at its last layer, and the decoder's is just embeddings until its first.
    Every stage is given the features, and makes its own masks.
    """

    def __init__(self, loss: TokenLoss, parts: Sequence[LayerCost], placement: Placement):
        super().__init__()
        self.loss = loss
        self._placement = placement
        self._groups = {part.group for part in parts}
        self._layers = {
            stack: [int(part.module.rpartition(".")[2]) for part in parts if part.group == stack]
            for stack in ("encoder", "decoder")
        }
        self._drop_unused_weights([loss.get_submodule(part.module) for part in parts])

    def forward(self, *states: Tensor, **features: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        network = self.loss.network
        encoder = FixedShapeLayout(features["encoder_segment_ids"])
        decoder = FixedShapeLayout(features["decoder_segment_ids"])
        with self._placement.autocast():
            if "embedding" in self._groups:
                states = tuple(network.shared(features[f"{stack}_input_tokens"]) for stack in self._layers)
            inputs, targets = states
            if self._layers["encoder"]:
                context = network.encoder_context(encoder, features.get("encoder_attributes"))
                inputs = self._run_stack("encoder", inputs, context)
            if self._layers["decoder"]:
                context = network.decoder_context(decoder, encoder, inputs, features.get("decoder_attributes"))
                targets = self._run_stack("decoder", targets, context)
            if "head" not in self._groups:
                # Copies, since a state that only passes through is still the buffer that it was received in.
                return inputs.float().clone(), targets.float().clone()
            return self.loss.from_hidden(targets, features["decoder_target_tokens"], features["decoder_loss_weights"])

    def _run_stack(self, name: str, x: Tensor, context: BlockContext) -> Tensor:
        stack = getattr(self.loss.network, name)
        for index in self._layers[name]:
            if index == 0:
                x = stack.prepare_input(x, context)
            x = stack.block[index](x, context)
        return context.dropout(stack.final_layer_norm(x)) if self._has_last_layer(name) else x

    def _has_last_layer(self, name: str) -> bool:
        return len(getattr(self.loss.network, name).block) - 1 in self._layers[name]

    def _drop_unused_weights(self, used: list[nn.Module]) -> None:
        for name, layers in self._layers.items():
            stack = getattr(self.loss.network, name)
            used.extend(stack.self_attentions[index].position_bias for index in layers)
            if 0 in layers:
                used.extend(stack.conditioning_modules)
            if self._has_last_layer(name):
                used.append(stack.final_layer_norm)
        kept = {inner for module in used for inner in module.modules()}
        for module in self.loss.modules():
            for name, _ in list(module.named_parameters(recurse=False)):
                if module not in kept:
                    setattr(module, name, None)


class PipelineParallel(ParallelStrategy):
    """A pipeline over fixed rows, on a copy of the module. Its stages may be replicated or sharded too."""

    def _build(self) -> nn.Module:
        if not isinstance(self.workload.module, TokenLoss):
            raise UserError("Only a T5 can be cut into stages here. Use replicas or shards for this model.")
        copy = meta_copy(self.workload.module)
        self._stage = StageModule(copy, self.grid.dims.pipeline[self.grid.stage].parts, self.placement).train()
        shard_and_load(self._stage, copy, self.workload, self.grid, self.placement)
        self._schedule: Schedule1F1B | None = None
        self._shape = (0, 0)  # The number of micro-batches, and the rows in each.
        return copy

    def seeded(self, seed: int) -> ContextManager[None]:
        # A new schedule makes a trial pass, and winds back only the global generators after it.
        return seeded_globally(seed, self.placement.device)

    def run(self, batch: Batch, scale: float) -> Tensor:
        shares = batch.shares(self.grid.dp_size, equal_rows=True)
        count, rows = self._micro_batch_shape(max(len(share.rows) for share in shares))
        features = self.workload.fixed_rows(shares[self.grid.dp_rank])
        # Each is [rows, length], and a row of zeros is padding.
        padded = {name: F.pad(value, (0, 0, 0, count * rows - len(value))) for name, value in features.items()}
        features = self.placement.to_device(padded)
        # A schedule's shapes freeze at its first step, and it doesn't check them.
        if self._schedule is None or (count, rows) != self._shape:
            self._schedule = self._new_schedule(count)
            self._shape = (count, rows)
        losses: list[Tensor] = []
        scales = torch.full((count,), scale, dtype=torch.float32, device=self.grid.device)
        # The first stage needs some tensor to begin from, and the last a target for each micro-batch.
        start = [scales] if self.grid.stage == 0 else []
        with recomputing(self.module, self._recomputed):
            self._schedule.step(*start, target=scales, losses=losses, **features)
        return sum((loss.detach() for loss in losses), scales.new_zeros(())) / scale

    def _micro_batch_shape(self, rows: int) -> tuple[int, int]:
        """The number of micro-batches, and the rows in each. Spare rows are empty."""
        stages = self.grid.dims.stages
        # The first stage holds a micro-batch for every stage, so about one whole model's worth of activations.
        affordable = self._max_bytes // self.workload.row_bytes()
        # With four micro-batches to a stage, filling and draining take under a fifth of the step.
        size = self.micro_batch_size or max(1, min(affordable, rows // (4 * stages)))
        return max(stages, math.ceil(rows / size)), size

    def _new_schedule(self, count: int) -> Schedule1F1B:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        grid = self.grid
        stage = PipelineStage(self._stage, grid.stage, grid.dims.stages, grid.device, group=grid.groups["stages"])
        return Schedule1F1B(stage, count, lambda losses, scale: losses.sum() * scale[0], scale_grads=False)
