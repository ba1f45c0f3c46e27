"""Forward and backward passes through a pipeline of processes, on the 1F1B schedule."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from ipu_t5.core.errors import UserError
from ipu_t5.core.meta_tensors import meta_copy
from ipu_t5.estimators.distributed.data_parallel import ParallelStrategy
from ipu_t5.estimators.distributed.sharding import lay_out
from ipu_t5.estimators.ipu.graphs import pad_rows
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.estimators.pytorch.recompute import recomputing
from ipu_t5.models.costs import LayerCost
from ipu_t5.models.losses import TokenLoss
from ipu_t5.models.t5 import Context
from ipu_t5.nn.layouts import FixedRows


class StageModule(nn.Module):
    """A stretch of a T5. It takes and passes on both stacks' states, [rows, length, d_model] each.

    The encoder's state becomes its output at its last layer, and the decoder's is just embeddings until its first.
    Every stage is given the features, and makes its own masks.
    """

    def __init__(self, loss: TokenLoss, parts: Sequence[LayerCost], placement: Placement):
        super().__init__()
        self.loss, self._placement = loss, placement
        self._groups = {part.group for part in parts}
        self._layers = {
            stack: [int(part.module.rpartition(".")[2]) for part in parts if part.group == stack]
            for stack in ("encoder", "decoder")
        }
        self._drop_others_weights([loss.get_submodule(part.module) for part in parts])

    def forward(self, *states: Tensor, **features: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        network = self.loss.network
        encoder, decoder = FixedRows(features["encoder_segment_ids"]), FixedRows(features["decoder_segment_ids"])
        with self._placement.autocast():
            if "embedding" in self._groups:
                states = tuple(network.shared(features[f"{stack}_input_tokens"]) for stack in self._layers)
            inputs, targets = states
            if self._layers["encoder"]:
                context = network.encoder_context(encoder, features.get("encoder_attributes"))
                inputs = self._run("encoder", inputs, context)
            if self._layers["decoder"]:
                context = network.decoder_context(decoder, encoder, inputs, features.get("decoder_attributes"))
                targets = self._run("decoder", targets, context)
            if "head" not in self._groups:
                # Copies, since a state that only passes through is still the buffer that it was received in.
                return inputs.float().clone(), targets.float().clone()
            return self.loss.of_hidden(targets, features["decoder_target_tokens"], features["decoder_loss_weights"])

    def _run(self, name: str, x: Tensor, context: Context) -> Tensor:
        stack = getattr(self.loss.network, name)
        for index in self._layers[name]:
            x = stack.block[index](x if index else stack.enter(x, context), context)
        return context.dropout(stack.final_layer_norm(x)) if self._ends(name) else x

    def _ends(self, name: str) -> bool:
        return len(getattr(self.loss.network, name).block) - 1 in self._layers[name]

    def _drop_others_weights(self, used: list[nn.Module]) -> None:
        for name, layers in self._layers.items():
            stack = getattr(self.loss.network, name)
            used += [stack.position_bias] * bool(layers) + [stack.final_layer_norm] * self._ends(name)
            used += stack.entrance * (0 in layers)
        kept = {inner for module in used for inner in module.modules()}
        for module in self.loss.modules():
            for name, _ in list(module.named_parameters(recurse=False)):
                if module not in kept:
                    setattr(module, name, None)


class PipelineParallel(ParallelStrategy):
    def _build(self) -> nn.Module:
        if not isinstance(self.workload.module, TokenLoss):
            raise UserError("Only a T5 can be cut into stages here. Use replicas or shards for this model.")
        copy = meta_copy(self.workload.module)
        self._stage = StageModule(copy, self.mesh.grid.cuts[self.mesh.stage].parts, self.placement).train()
        lay_out(self._stage, copy, self.workload, self.mesh, self.placement)
        self._schedule: Any = None
        self._shape = (0, 0)
        return copy

    def run(self, batch: Any, scale: float) -> Tensor:
        shares = batch.shares(self.mesh.ways, equal_rows=True)
        count, rows = self._micro_batches(max(len(share.rows) for share in shares))
        features = self.workload.fixed_rows(shares[self.mesh.share])
        features = self.placement.send({name: pad_rows(value, count * rows) for name, value in features.items()})
        if (count, rows) != self._shape:  # A schedule's shapes freeze at its first step, and it doesn't check them.
            self._schedule, self._shape = self._new_schedule(count), (count, rows)
        losses: list[Tensor] = []
        scales = torch.full((count,), scale, device=self.mesh.device)
        # The first stage needs some tensor to begin from, and the last a target for each micro-batch.
        start = [scales] if self.mesh.stage == 0 else []
        with recomputing(self.module, self._recomputed):
            self._schedule.step(*start, target=scales, losses=losses, **features)
        return sum((loss.detach() for loss in losses), scales.new_zeros(())) / scale

    def _micro_batches(self, rows: int) -> tuple[int, int]:
        """How many, and the rows in each. Spare rows are empty."""
        stages = self.mesh.grid.stages
        # The first stage holds a micro-batch for every stage, so about one whole model's worth of activations.
        affordable = self._max_bytes // self.workload.row_bytes()
        # With four micro-batches to a stage, filling and draining take under a fifth of the step.
        size = self.micro_batch_size or max(1, min(affordable, rows // (4 * stages)))
        return max(stages, math.ceil(rows / size)), size

    def _new_schedule(self, count: int) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        mesh = self.mesh
        stage = PipelineStage(self._stage, mesh.stage, mesh.grid.stages, mesh.device, group=mesh.groups["stages"])
        return Schedule1F1B(stage, count, lambda losses, scale: losses.sum() * scale[0], scale_grads=False)
