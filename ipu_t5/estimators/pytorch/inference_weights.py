"""The form in which a network's weights are used for inference on a CPU, which is kept until they change."""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ipu_t5.core.errors import UserError
from ipu_t5.core.meta_tensors import defer, drop_sources, has_sources, is_meta, materialize
from ipu_t5.core.probes import Results, probe
from ipu_t5.decoding.kv_cache.paged import Feed, KVCache, Step
from ipu_t5.decoding.native_decoder import NativeDecoder
from ipu_t5.decoding.packed_network import PackedNetwork, int8_network
from ipu_t5.decoding.search import Prompt
from ipu_t5.decoding.torch_decoder import TorchDecoder
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.models.architecture import Architecture
from ipu_t5.models.t5 import T5
from ipu_t5.nn.kernels import native

_MAX_PARAMETERS = 10**9  # Above this, a float32 copy beside weights that are in training costs too much memory.


class _CachedCopy(NamedTuple):
    network: T5 | PackedNetwork
    fingerprint: list[object]


_COPIES: weakref.WeakKeyDictionary[nn.Module, _CachedCopy] = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


def for_inference(network: T5, placement: Placement) -> T5 | PackedNetwork:
    """The network to run: a packed copy, a copy in int8, or else `network` itself, on its device."""
    with _LOCK:
        cached, is_deferred = _COPIES.get(network), is_meta(network)
        if cached and is_deferred:
            return cached.network
        if is_deferred and not has_sources(network):
            raise UserError(
                "This is a pickled or deep copy of a loaded model, whose packed weights can't be copied. "
                "Call ipu_t5.load in each process. Threads can share one model."
            )
        is_int8, kernels = placement.precision == "int8", _kernels(placement)
        parameters = [] if is_deferred else list(network.parameters())
        if not (is_int8 or (kernels and sum(map(torch.numel, parameters)) <= _MAX_PARAMETERS)):
            materialize(network, placement.device)
            return network.to(placement.device).eval()
        fingerprint = [kernels, is_int8, *map(_fingerprint, parameters)]
        if not cached or cached.fingerprint != fingerprint:
            del cached
            _COPIES.pop(network, None)  # Frees the old copy first.
            with torch.no_grad():
                copy = PackedNetwork(network, kernels, is_int8) if kernels else int8_network(network)
            cached = _COPIES[network] = _CachedCopy(copy, fingerprint)
        return cached.network


def pack_weights(network: T5, placement: Placement) -> None:
    """Does for a deferred network what its first prediction would, and closes its files."""
    with placement.exclusive():
        if placement.precision == "int8" or _kernels(placement):
            defer(network)  # Mesh's weights come whole, and would stay beside their copy.
        for_inference(network, placement)
    drop_sources(network)


def clear_inference_weights(module: nn.Module) -> None:
    """Frees the copies of any networks in `module`."""
    for inner in module.modules():
        _COPIES.pop(inner, None)


def _kernels(placement: Placement) -> native.Kernels | None:
    if placement.device.type != "cpu" or placement.precision not in ("float32", "int8"):
        return None
    return next((each for each in native.candidates() if _kernels_work(each, placement.precision == "int8")), None)


def _fingerprint(parameter: Tensor) -> object:
    # A write through `.data` leaves the version as it was, so some values are compared too.
    sample = parameter.detach().flatten()[:: parameter.numel() // 8 + 1]
    return parameter.data_ptr(), parameter._version, sample.tolist()


@probe("native kernels")
@torch.no_grad()
def _kernels_work(kernels: native.Kernels, is_int8: bool) -> Results:
    """They were compiled on the user's machine, perhaps for instructions that no test has run."""
    architecture = Architecture(vocab_size=40, d_model=24, d_kv=64, d_ff=160, num_heads=1, num_layers=1)
    network, tokens = T5.random(architecture, seed=0).eval(), np.arange(3, 22)
    network.encoder.blocks[0].feed_forward.wi.weight[16:] = 0  # So that its product is a sparse one.
    caches = [KVCache(architecture, 8, torch.float32, torch.device("cpu")) for _ in range(2)]
    logits = []
    for decoder in (
        NativeDecoder(PackedNetwork(network, kernels, is_int8), caches[0]),
        TorchDecoder(int8_network(network) if is_int8 else network, caches[1], max_bytes=2**20),
    ):
        table = decoder.cache.add(len(tokens), beams=1)
        decoder.cache.reserve(table, 1 + len(tokens))
        decoder.encode([Prompt(tokens)], [table])
        found = decoder.step(Step.of([Feed(table, [[0]], tokens.tolist())]), candidates=2)
        logits.append([found.values, torch.from_numpy(found.best_log_probs)])
    return logits[0], logits[1]
