"""int8 weights, and the plain PyTorch form of a product with them.

Only weights are rounded to 8 bits, with a scale for each `GROUP` of an output's weights. T5's activations have a few
features that are hundreds of times the rest, which 8 bits can't hold.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_t5.nn.kernels.dense import linear
from ipu_t5.nn.kernels.native import GROUP

CHUNK = 8 * GROUP  # The rows of a matrix that are converted at once, so that no whole copy of it is made.


class Int8Matrix(NamedTuple):
    """A matrix in int8. Its last group is padded with zeros."""

    values: Tensor  # [d_out, groups, GROUP]
    scales: Tensor  # [d_out, groups]

    @classmethod
    def of(cls, weight: Tensor) -> Int8Matrix:
        groups = F.pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
        scales = groups.abs().amax(2).clamp_(min=1e-30).div_(127)
        return cls((groups / scales[..., None]).round_().to(torch.int8), scales)


class Smoothing(NamedTuple):
    """A change to the head that lets it be rounded: `weight == apply(weight) * spreads + mean`.

    The head's weights for the decoder's few huge features hardly vary between tokens, and rounding errors in them would
    swamp the logits. So each feature's weights are centred, and scaled by how much they do vary.
    """

    mean: Tensor  # [d_model]
    spreads: Tensor  # [d_model]

    @classmethod
    def of(cls, weight: Tensor) -> Smoothing:
        mean = torch.stack([rows.float().sum(0) for rows in weight.split(CHUNK)]).sum(0) / len(weight)
        squares = torch.stack([(rows - mean).square_().sum(0) for rows in weight.split(CHUNK)]).sum(0)
        return cls(mean, (squares / len(weight)).sqrt_().clamp_(min=1e-12))

    def apply(self, weight: Tensor) -> Tensor:
        return (weight - self.mean).div_(self.spreads)


class Int8Projection(nn.Module):
    """A `Projection` whose weights are kept in int8, and become float32 only for each product."""

    def __init__(self, weight: Tensor, is_head: bool):
        super().__init__()
        self._d_in = weight.shape[1]
        self._smoothing = Smoothing.of(weight) if is_head else None
        chunks = [Int8Matrix.of(self._smoothing.apply(w) if self._smoothing else w) for w in weight.split(CHUNK)]
        self.weight, self._scales = map(torch.cat, zip(*chunks))

    def forward(self, x: Tensor) -> Tensor:
        result = x.new_empty(*x.shape[:-1], len(self.weight))  # Pieces made between the chunks would fragment the heap.
        for part, values, scales in zip(result.split(CHUNK, -1), self.weight.split(CHUNK), self._scales.split(CHUNK)):
            part.copy_(linear(x, self._dequantized(values, scales)))
        return result

    def matrix(self) -> Tensor:
        """The whole map in float32, [d_out, d_in]."""
        return self._dequantized(self.weight, self._scales)

    def _dequantized(self, values: Tensor, scales: Tensor) -> Tensor:
        matrix = values.float().mul_(scales[..., None]).flatten(1)[:, : self._d_in]
        return matrix.mul_(self._smoothing.spreads).add_(self._smoothing.mean) if self._smoothing else matrix
