"""Prepacked and int8 weights: a copy of a network for inference on a CPU.

Each matrix of the copy is laid out beforehand as oneDNN's kernel wants it.
"""

from __future__ import annotations

import threading
import weakref
from typing import Callable, NamedTuple

import torch
from torch import Tensor, nn

from ipu_t5.core import versions
from ipu_t5.core.meta_tensors import copy_module
from ipu_t5.models.lora_adapters import merged
from ipu_t5.models.t5 import T5
from ipu_t5.nn.attention import Attention
from ipu_t5.nn.kernels.onednn import Product, bfloat16_product, float32_product, int8_product, prepacking_works
from ipu_t5.nn.layers import FeedForward, Projection

_MAX_PARAMETERS = 10**9  # Above this, a second copy in floating point costs too much memory.


class _CachedCopy(NamedTuple):
    network: T5
    fingerprint: list[object]


_COPIES: weakref.WeakKeyDictionary[nn.Module, _CachedCopy] = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


def prepacked(network: T5, precision: str) -> T5 | None:
    """The network's prepacked copy, which is kept until the weights change. None if the network itself should run."""
    parameters = list(network.parameters())
    is_worthwhile = versions.cpu_can_prepack(precision) and sum(map(torch.numel, parameters)) <= _MAX_PARAMETERS
    if precision != "int8" and not (is_worthwhile and prepacking_works(getattr(torch, precision))):
        return None
    fingerprint = [precision, *map(_fingerprint, parameters)]
    with _LOCK:
        if network not in _COPIES or _COPIES[network].fingerprint != fingerprint:
            clear_prepacked_cache(network)
            _COPIES[network] = _CachedCopy(_prepack(merged(network), precision), fingerprint)
        return _COPIES[network].network


def clear_prepacked_cache(module: nn.Module) -> None:
    """Frees the prepacked copies of any networks in `module`."""
    for inner in module.modules():
        _COPIES.pop(inner, None)


def _fingerprint(parameter: Tensor) -> object:
    # A write through `.data` leaves the version as it was, so some values are compared too.
    sample = parameter.detach().flatten()[:: parameter.numel() // 8 + 1]
    return parameter.data_ptr(), parameter._version, sample.tolist()


def _prepack(network: T5, precision: str) -> T5:
    make_product = _PRODUCTS[precision]
    prepacked_network = copy_module(network).eval()
    for parent_name, parent in list(prepacked_network.named_modules()):
        if isinstance(parent, Attention) and parent_name.endswith("SelfAttention"):
            parent.qkv = _PrepackedProjection([parent.q, parent.k, parent.v], make_product)
        if isinstance(parent, FeedForward):
            parent.is_sparse &= precision == "float32" or not versions.cpu_has_amx()
            parent.wo_transposed = parent.wo.weight.detach().t().contiguous() if parent.is_sparse else None
        for name, child in parent.named_children():
            if isinstance(child, Projection):
                is_int8_head = name == "lm_head" and precision == "int8"
                setattr(parent, name, _PrepackedProjection([child], _int8_head if is_int8_head else make_product))
    return prepacked_network


class _PrepackedProjection(nn.Module):
    """Several projections of one input as one product. It is prepacked when first used, since some never are."""

    def __init__(self, projections: list[Projection], make_product: Callable[[Tensor], Product]):
        super().__init__()
        self._weights = [projection.weight.detach() for projection in projections]
        self._make_product = make_product
        self.weight = self._weights[0]
        self._product: Product | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self._product is None:
            self._product = self._make_product(torch.cat(self._weights) if len(self._weights) > 1 else self.weight)
        return self._product(x)

    def matrix(self) -> Tensor:
        return self.weight


def _int8_head(weight: Tensor) -> Product:
    """The head's product in int8. It gives the logits less their mean, which no softmax sees.

    A few of the decoder's features are a hundred times the rest, which would round to nothing beside them. The head's
    weights for those few hardly vary between tokens. So each feature is scaled by how much its weights do.
    """
    centred = weight - weight.mean(0)
    spreads = centred.square().mean(0).sqrt_().clamp_(min=1e-12)  # [d_model]
    product = int8_product(centred.div_(spreads))
    return lambda x: product(x * spreads)


_PRODUCTS = {"float32": float32_product, "bfloat16": bfloat16_product, "int8": int8_product}
