"""oneDNN's matrix product in float32. No other module calls its private operations in torch."""

from __future__ import annotations

import torch
from torch import Tensor

from ipu_t5.core.probes import Results, probe, trial_inputs


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN's `x @ weight.T`, with no gradient. `weight` may be transposed."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


@probe("oneDNN's matrix product")
def linear_works() -> Results:
    x, weight = trial_inputs((5, 32), (24, 32))
    return [onednn_linear(x, weight), onednn_linear(x, weight.t().contiguous().t())], [x @ weight.t()] * 2
