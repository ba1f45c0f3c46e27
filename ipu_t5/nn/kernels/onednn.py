"""oneDNN's matrix products, in float32, bfloat16 and int8. No other module calls its private operations in torch."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from ipu_t5.core import versions

_TYPICAL_TOKENS = 128  # The batch that oneDNN chooses a layout for.

Product = Callable[[Tensor], Tensor]  # Multiplies [tokens, d_in] by a matrix that it holds.


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN's `x @ weight.T`, with no gradient. `weight` may be transposed, or prepacked."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def float32_product(weight: Tensor) -> Product:
    """A product with `weight`, [d_out, d_in], which is prepacked once."""
    prepacked_weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)
    return lambda x: onednn_linear(x, prepacked_weight)


def bfloat16_product(weight: Tensor) -> Product:
    """A product in bfloat16, which takes and gives float32."""
    product = float32_product(weight.bfloat16())
    return lambda x: product(x.bfloat16()).float()


def int8_product(weight: Tensor) -> Product:
    """A product in int8, with a scale for each output feature's weights, and one found anew for each token."""
    # Without VNNI, pairs of products are summed in 16 bits, which full-range weights would overflow.
    scales = _max_abs(weight)[:, 0] / (127 if versions.cpu_has_vnni() else 63)  # [d_out]
    prepacked_weight = torch.ops.onednn.qlinear_prepack((weight / scales[:, None]).round_().to(torch.int8), None)
    zero_points = torch.zeros(len(scales), dtype=torch.int64)

    def product(x: Tensor) -> Tensor:
        token_scales = _max_abs(x).div_(127)  # [tokens, 1]
        # The cast rounds down. By way of int16 it is vectorized.
        unsigned = (x / token_scales).add_(128.5).to(torch.int16).to(torch.uint8)
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, prepacked_weight, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        ).mul_(token_scales)

    return product


def _max_abs(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(-1, keepdim=True), x.amin(-1, keepdim=True).neg_()).clamp_(min=1e-30)
