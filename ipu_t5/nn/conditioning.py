"""CAE-T5's additions to a stack's input (Laugier et al. 2021): an attribute, and one vector for the source."""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_t5.nn.layouts import Layout


class Conditions(NamedTuple):
    """What a stack's input is conditioned on. A plain T5 has neither.

    Each has the leading axes of the stack's tokens, or broadcasts to them.
    """

    attributes: Tensor | None = None  # [...]: the index of the attribute to write in.
    summary: Tensor | None = None  # [..., d_model]: the encoder's output at the first token of the example.

    def map(self, function: Callable[[Tensor], Tensor]) -> Conditions:
        """Applies `function` to those that are present."""
        return Conditions(*(None if tensor is None else function(tensor) for tensor in self))


class AttributeEmbedding(nn.Module):
    """An attribute's embedding, concatenated to each token's and projected back to `d_model`."""

    def __init__(self, attributes: int, d_model: int):
        super().__init__()
        self.table = nn.Parameter(torch.empty(attributes, d_model, dtype=torch.float32))
        self.projection = nn.Parameter(torch.empty(d_model, 2 * d_model, dtype=torch.float32))

    def initialize(self, generator: torch.Generator, std: float = 1.0) -> None:
        """Starts as the identity on the token's embedding.

        Adafactor would hardly move a table of zeros, so the zeros are in the projection, where they share a tensor with
        the identity.
        """
        self.table.detach().normal_(std=std, generator=generator)
        nn.init.eye_(self.projection)

    def forward(self, x: Tensor, attributes: Tensor) -> Tensor:
        token_weight, attribute_weight = self.projection.split(x.shape[-1], 1)
        shifts = F.linear(self.table, attribute_weight).float()  # [attributes, d_model]
        return F.linear(x.to(token_weight.dtype), token_weight).float() + F.embedding(attributes, shifts)


class Bottleneck(nn.Module):
    """A dense layer on the source's summary, which without cross-attention is all that the decoder gets of it."""

    def __init__(self, d_model: int):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(d_model, d_model, dtype=torch.float32))
        self.bias = nn.Parameter(torch.empty(d_model, dtype=torch.float32))

    def initialize(self, generator: torch.Generator, gain: float = 1.0) -> None:
        self.weight.detach().normal_(std=gain * len(self.weight) ** -0.5, generator=generator)
        nn.init.zeros_(self.bias)

    def forward(self, summary: Tensor) -> Tensor:
        return F.linear(summary, self.weight, self.bias).float()


def first_token_encodings(memory: Tensor, encoder: Layout, decoder: Layout) -> Tensor:
    """For each of the decoder's tokens, `memory` at the first token of its example."""
    blocks = []
    for block, sources, targets in zip(encoder.to_blocks(memory), encoder.segment_ids, decoder.segment_ids):
        previous = torch.cat([torch.zeros_like(sources[:, :1]), sources[:, :-1]], 1)
        firsts = torch.where(sources > previous, sources, torch.full_like(sources, -1))  # [rows, inputs]
        # A product with one-hot rows, since an IPU's shapes can't depend on where the examples begin.
        blocks.append((targets[:, :, None] == firsts[:, None, :]).to(block.dtype) @ block)
    return decoder.from_blocks(blocks)
