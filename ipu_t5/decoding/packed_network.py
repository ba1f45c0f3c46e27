"""A network's weights for inference on a CPU: packed for the native kernels, or in int8 for PyTorch."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_t5.core.lengths import MAX_GIVEN_LENGTH
from ipu_t5.core.meta_tensors import copy_module, value_of
from ipu_t5.models.lora_adapters import merged
from ipu_t5.models.t5 import T5, Block, Stack
from ipu_t5.nn.attention import PositionBias
from ipu_t5.nn.kernels import native
from ipu_t5.nn.kernels.native import CACHE_LINE, GROUP, aligned_empty, padded
from ipu_t5.nn.layers import Projection
from ipu_t5.nn.quantization import CHUNK, Int8Matrix, Int8Projection, Smoothing

# Matrices lie one after another in arenas of this size, on huge pages. Only what is written takes memory.
_ARENA_BYTES = 2**28
_LARGE_BYTES = 2**18  # A tiny model, with no matrix this large, needs no huge page.


def int8_network(network: T5) -> T5:
    """A copy for PyTorch, with any adapters merged, whose matrices are in int8."""
    network = merged(network)
    copy = _without_matrices(network, is_int8=True)
    for name, module in network.named_modules():
        if isinstance(module, Projection):
            owner, _, leaf = name.rpartition(".")
            setattr(copy.get_submodule(owner), leaf, Int8Projection(value_of(module.weight), module is network.lm_head))
    return copy


def _without_matrices(network: T5, is_int8: bool) -> T5:
    """A copy whose projections have no weights. In int8 its embedding is bfloat16, since a lookup takes no time."""
    matrices = {module.weight for module in network.modules() if isinstance(module, Projection)}

    def weights(parameter: Tensor) -> Tensor:
        is_embedding = parameter is network.shared.weight
        if parameter in matrices and not is_embedding:
            return torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        dtype = torch.bfloat16 if is_embedding and is_int8 else torch.float32
        return value_of(parameter).to("cpu", dtype, copy=parameter.is_meta)

    return copy_module(network, weights).eval().requires_grad_(False)


class PackedNetwork:
    """A network as the native `kernels` read it, with any adapters merged. It reads one matrix at a time.

    Attributes:
        encoder: The encoder's weights, which stay valid while this object lives.
        decoder: The decoder's, with the head.
        inputs: The rest of the network, in PyTorch: the embedding, and any conditioning.
    """

    def __init__(self, network: T5, kernels: native.Kernels, is_int8: bool):
        self.kernels, self.is_int8 = kernels, is_int8
        self._arrays: list[Tensor] = []  # What the structures point to.
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._max_distance = min(network.architecture.relative_attention_max_distance, MAX_GIVEN_LENGTH)
        self._biases: dict[PositionBias, int] = {}
        network = merged(network)
        self.inputs = _without_matrices(network, is_int8)
        head = self._head(network)  # The largest matrix is read first, while little else is in memory.
        final_norm = self._norm(network.encoder.final_layer_norm)
        self.encoder = self._stack(network.encoder, self.inputs.encoder, final_norm=final_norm)
        self.decoder = self._stack(network.decoder, self.inputs.decoder, **head)

    def _stack(self, stack: Stack, with_values: Stack, **ending: Any) -> native.Stack:
        a = self.inputs.architecture
        blocks = [
            self._block(block, self._position_bias(attention.position_bias))
            for block, attention in zip(stack.blocks, with_values.self_attentions)
        ]
        return native.Stack(
            blocks=(native.Block * len(blocks))(*blocks),
            depth=len(blocks),
            d_model=a.d_model,
            d_ff=a.d_ff,
            heads=a.num_heads,
            d_kv=a.d_kv,
            max_distance=self._max_distance,
            activation=native.ACTIVATIONS.index(a.activation),
            is_gated=a.is_gated,
            epsilon=a.layer_norm_epsilon,
            **ending,
        )

    def _block(self, block: Block, position_bias: int) -> native.Block:
        norms = [self._norm(layer.get_submodule("layer_norm")) for layer in block.layer.values()]
        attention, feed_forward = block.self_attention, block.feed_forward
        packed = native.Block(self_norm=norms[0], position_bias=position_bias, feed_forward_norm=norms[-1])
        packed.qkv, packed.self_out = self._fused(attention.q, attention.k, attention.v), self._fused(attention.o)
        if (cross := block.cross_attention) is not None:
            packed.cross_norm = norms[1]
            packed.cross_q, packed.cross_kv = self._fused(cross.q), self._fused(cross.k, cross.v)
            packed.cross_out = self._fused(cross.o)
        is_gated = self.inputs.architecture.is_gated
        packed.wi = (
            self._fused(feed_forward.wi_0, feed_forward.wi_1, pad=True) if is_gated else self._fused(feed_forward.wi)
        )
        packed.wo = self._fused(feed_forward.wo)
        return packed

    def _head(self, network: T5) -> dict[str, Any]:
        """The decoder's fields for its head. What scales the head's input is folded into the last norm."""
        weight = value_of(network.lm_head.weight)
        scales = network.scaled_for_head(self.inputs.decoder.final_layer_norm.weight)
        if not self.is_int8:
            return {"final_norm": self._address(scales), "head": self._matrix(weight)}
        smoothing = Smoothing.of(weight)
        return {
            "final_norm": self._address(scales * smoothing.spreads),
            "head_mean": self._address(smoothing.mean / smoothing.spreads),
            "head": self._matrix(weight, smoothing),
        }

    def _fused(self, *projections: Projection, pad: bool = False) -> native.Matrix:
        """Several projections of one input as one matrix. With `pad`, each begins at a multiple of `GROUP`."""
        weights = [value_of(projection.weight) for projection in projections]
        if pad:
            weights = [_with_padded_rows(weight) for weight in weights]
        return self._matrix(torch.cat(weights) if weights[1:] else weights[0])

    def _matrix(self, weight: Tensor, smoothing: Smoothing | None = None) -> native.Matrix:
        (d_out, d_in), panel = weight.shape, self.kernels.panel
        panels = padded(d_out) // panel
        if self.is_int8:
            shapes = [(panels, padded(d_in) // 2, panel), (panels, padded(d_in) // GROUP, panel)]
            targets = [self._allocate(shapes[0], torch.int16), self._allocate(shapes[1], torch.float32)]
        else:
            targets = [self._allocate((panels, d_in, panel), torch.float32)]
        for rows, *chunks in zip(weight.split(CHUNK), *(target.split(CHUNK // panel) for target in targets)):
            parts = [_with_padded_rows(smoothing.apply(rows) if smoothing else rows)]
            if self.is_int8:
                values, scales = Int8Matrix.of(parts[0])
                parts = [values.flatten(1).view(torch.int16), scales]  # A pair of weights moves as one number.
            for chunk, part in zip(chunks, parts):
                chunk.copy_(part.unflatten(0, (-1, panel)).transpose(1, 2))
        return native.Matrix(*(target.data_ptr() for target in targets), d_in=d_in, d_out=d_out)

    def _position_bias(self, bias: PositionBias) -> int:
        if bias not in self._biases:
            distances = torch.arange(-self._max_distance, self._max_distance + 1)
            self._biases[bias] = self._address(bias(torch.zeros(1, dtype=torch.int64), distances)[:, 0])
        return self._biases[bias]

    def _norm(self, norm: nn.Module) -> int:
        return self._address(value_of(norm.get_parameter("weight")))

    def _address(self, tensor: Tensor) -> int:
        return self._allocate(tensor.shape, torch.float32).copy_(tensor).data_ptr()

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor that begins a cache line, right after the last one, so that prefetching runs on from that."""
        size = math.prod(shape) * torch.empty(0, dtype=dtype).element_size()
        if size > len(self._arena):
            self._arena = aligned_empty(
                [max(size, _ARENA_BYTES if size >= _LARGE_BYTES else _LARGE_BYTES)], torch.uint8
            )
        self._arrays.append(self._arena[:size].view(dtype).view(*shape))
        self._arena = self._arena[size + -size % CACHE_LINE :]
        return self._arrays[-1]


def _with_padded_rows(weight: Tensor) -> Tensor:
    missing = -len(weight) % GROUP
    return F.pad(weight, (0, 0, 0, missing)) if missing else weight
