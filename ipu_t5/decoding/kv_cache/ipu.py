"""The KV cache for an IPU, which compiles: one step of the decoder with fixed shapes, and its cache in buffers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ipu_t5.models.t5 import T5, BlockContext
from ipu_t5.nn.attention import MASKED, Attention, PositionBias
from ipu_t5.nn.conditioning import Conditions, first_token_encodings
from ipu_t5.nn.kernels.dense import dot_product_attention
from ipu_t5.nn.layouts import FixedShapeLayout


class DecoderStep(nn.Module):
    """One step of the decoder for `rows` inputs with `beams` each, with a cache of `capacity` positions."""

    def __init__(self, network: T5, rows: int, beams: int, capacity: int):
        super().__init__()
        self.network = network
        self._capacity = capacity
        a = network.architecture
        shape = (rows * beams, a.num_heads, capacity, a.d_kv)
        self.caches = nn.ModuleList(_LayerBuffers(shape, network.shared.weight.dtype) for _ in range(a.decoder_layers))

    def forward(
        self,
        tokens: Tensor,
        parents: Tensor,
        position: Tensor,
        is_input: Tensor,
        memory: Tensor,
        attributes: Tensor | None = None,
    ) -> Tensor:
        """Returns float32 logits, [rows, beams, vocab_size]. Position 0 starts afresh.

        Args:
            tokens: [rows, beams]
            parents: [rows, beams]: which of its row's beams each beam continues.
            position: [rows], all the same. It is a tensor, since a number would be compiled in.
            is_input: [rows, inputs]: 0 for padding.
            memory: [rows, inputs, d_model]: the encoder's output.
            attributes: [rows, 1], for a network that embeds them.
        """
        beams = tokens.shape[1]
        relative = torch.arange(self._capacity, device=tokens.device) - position[:1]  # [capacity]
        # One-hot, [rows, beams, old beams]. poptorch would merge gathers, and so stack a copy of every layer's cache.
        sources = (parents[..., None] == torch.arange(beams, device=tokens.device)).to(memory.dtype)
        self_attention = _SelfAttentionCache(self.caches, sources, relative)
        cross_attention = summary = None
        if self.network.architecture.cut_cross_attention:
            summary = first_token_encodings(
                memory, FixedShapeLayout(is_input), FixedShapeLayout(is_input[:, :1])
            )  # [rows, 1, d_model]
        else:
            cross_attention = _CrossAttention(memory, (is_input == 0).float()[:, None, None, :] * MASKED)
        context = BlockContext(self_attention, cross_attention, conditions=Conditions(attributes, summary))
        return self.network.logits(self.network.decoder(self.network.shared(tokens), context)).float()


class _LayerBuffers(nn.Module):
    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype):
        super().__init__()
        self.register_buffer("keys", torch.zeros(shape, dtype=dtype))
        self.register_buffer("values", torch.zeros(shape, dtype=dtype))


class _SelfAttentionCache:
    """The self-attention KV cache for one step, which reorders each layer's buffers and writes to them."""

    def __init__(self, caches: nn.ModuleList, sources: Tensor, relative: Tensor):
        self._caches = iter(caches)  # The layers ask in order.
        self._sources = sources
        self._relative = relative  # [capacity]: each slot's position, less the newest's
        self._is_past = (relative < 0)[:, None]
        self._biases: dict[PositionBias, Tensor] = {}

    def _bias(self, position_bias: PositionBias) -> Tensor:
        """[heads, 1, capacity]. The first layer that asks computes it, and that layer holds the table."""
        if position_bias not in self._biases:
            last = self._relative.shape[0] - 1
            slots = torch.arange(last + 1, device=self._relative.device)
            # The last position's bias, shifted. Its buckets are constants, so no device's logarithm can misround them.
            bias = position_bias(slots[last:], slots).index_select(2, (self._relative + last).clamp(max=last))
            self._biases[position_bias] = bias + (self._relative > 0).float() * MASKED
        return self._biases[position_bias]

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        newest = x.reshape(-1, 1, x.shape[-1])  # [rows * beams, 1, d_model]
        keys, values = map(self._extend, next(self._caches).buffers(), attention.keys_and_values(newest))
        bias = self._bias(attention.position_bias)
        attended = dot_product_attention(attention.queries(newest).transpose(1, 2), keys, values, bias)
        return attended.reshape(*x.shape[:2], attended.shape[1], attended.shape[3])

    def _extend(self, cache: Tensor, newest: Tensor) -> Tensor:
        rows, beams, _ = self._sources.shape
        past = cache if beams == 1 else (self._sources @ cache.reshape(rows, beams, -1)).reshape(cache.shape)
        # Later slots take the newest too. The bias hides them, and so position 0 wipes out the previous batch.
        extended = torch.where(self._is_past, past, newest.transpose(1, 2))
        cache.copy_(extended)
        return extended


class _CrossAttention:
    """Cross-attention that projects the encoder's output anew at each step, to spare every layer a cache of it."""

    def __init__(self, memory: Tensor, bias: Tensor):
        self._memory, self._bias = memory, bias

    def attend(self, attention: Attention, x: Tensor) -> Tensor:
        keys, values = (tensor.transpose(1, 2) for tensor in attention.keys_and_values(self._memory))
        return dot_product_attention(attention.queries(x).transpose(1, 2), keys, values, self._bias).transpose(1, 2)
