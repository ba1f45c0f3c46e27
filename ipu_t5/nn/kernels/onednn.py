"""oneDNN's matrix products, in float32, bfloat16 and int8. No other module calls its private operations in torch."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from ipu_t5.core import versions
from ipu_t5.core.probes import Results, probe, trial_inputs

_TYPICAL_TOKENS = 128  # The batch that oneDNN chooses a layout for.
_ZERO_POINT = 128  # Of a token's features, which oneDNN takes as unsigned.

Product = Callable[[Tensor], Tensor]  # Multiplies [tokens, d_in] by a matrix that it holds.


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN's `x @ weight.T`, with no gradient. `weight` may be transposed, or prepacked."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@probe("oneDNN's matrix product")
def linear_works() -> Results:
    x, weight = trial_inputs((5, 32), (24, 32))
    return [onednn_linear(x, weight), onednn_linear(x, weight.t().contiguous().t())], [x @ weight.t()] * 2


def float32_product(weight: Tensor) -> Product:
    """A product with `weight`, [d_out, d_in], which is prepacked once."""
    prepacked_weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)
    return lambda x: onednn_linear(x, prepacked_weight)


def bfloat16_product(weight: Tensor) -> Product:
    """A product in bfloat16, which takes and gives float32."""
    product = float32_product(weight.bfloat16())
    return lambda x: product(x.bfloat16()).float()


@probe("oneDNN's prepacked weights")
def prepacking_works(dtype: torch.dtype) -> Results:
    x, weight = trial_inputs((5, 32), (24, 32))
    return [float32_product(weight.to(dtype))(x.to(dtype))], [x @ weight.t()]


def int8_product(weight: Tensor) -> Product:
    """A product in int8, with a scale for each output feature's weights, and one found anew for each token."""
    # Without VNNI, pairs of products are summed in 16 bits, which full-range weights would overflow.
    limit = 127 if versions.cpu_has_vnni() else 63
    scales = _max_abs(weight)[:, 0] / limit  # [d_out]
    make_product = _quantized_product if _int8_works(limit) else _plain_quantized_product
    quantized_product = make_product((weight / scales[:, None]).round_().to(torch.int8), scales)

    def product(x: Tensor) -> Tensor:
        token_scales = _max_abs(x).div_(127)  # [tokens, 1]
        # The cast rounds down. By way of int16 it is vectorized.
        unsigned = (x / token_scales).add_(_ZERO_POINT + 0.5).to(torch.int16).to(torch.uint8)
        return quantized_product(unsigned).mul_(token_scales)

    return product


def _quantized_product(weight: Tensor, scales: Tensor) -> Product:
    """A product of uint8 tokens with an int8 `weight`, whose rows have these `scales`. It gives float32."""
    prepacked_weight = torch.ops.onednn.qlinear_prepack(weight, None)
    zero_points = torch.zeros(len(scales), dtype=torch.int64)
    return lambda x: torch.ops.onednn.qlinear_pointwise(
        x, 1.0, _ZERO_POINT, prepacked_weight, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _plain_quantized_product(weight: Tensor, scales: Tensor) -> Product:
    matrix = weight.float().t()
    return lambda x: (x.float().sub_(_ZERO_POINT) @ matrix).mul_(scales)


@probe("oneDNN's int8 product")
def _int8_works(limit: int) -> Results:
    x, weight, scales = trial_inputs((5, 64), (24, 64), (24,))
    x[0], weight[0] = 1, 1  # The largest values, whose sums are the ones that could overflow.
    x, weight, scales = (x * 127 + _ZERO_POINT).to(torch.uint8), (weight * limit).to(torch.int8), scales + 2
    return [_quantized_product(weight, scales)(x)], [_plain_quantized_product(weight, scales)(x)]


def _max_abs(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(-1, keepdim=True), x.amin(-1, keepdim=True).neg_()).clamp_(min=1e-30)
