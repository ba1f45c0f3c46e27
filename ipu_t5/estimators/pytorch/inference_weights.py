"""The form in which a network's weights are used for inference, which is kept between calls, with a GPU's decoder."""

from __future__ import annotations

import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Sequence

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
from ipu_t5.estimators.pytorch.device_weights import DeviceCopy, is_on
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.models.architecture import Architecture
from ipu_t5.models.t5 import T5
from ipu_t5.nn.kernels import native

_MAX_PARAMETERS = 10**9  # Above this, a float32 copy beside weights that are in training costs too much memory.
# The shares of a GPU that may stay in use between calls, besides one copy of each model's weights.
_IDLE_SHARE = 1 / 6  # In all. It is what a KV cache takes by default.
_TRAINING_IDLE_SHARE = 1 / 16  # For a network that is itself on the GPU, as it is while it trains.


@dataclass
class _CachedCopy:
    network: T5 | PackedNetwork
    form: list[object]  # What it was made for, and where the original's weights lay.
    values: list[object]  # Changes when theirs do.
    on_device: DeviceCopy | None = None
    idle_decoder: TorchDecoder | None = None  # On a GPU, the last call's, with its KV cache and its CUDA graphs.


_COPIES: weakref.WeakKeyDictionary[nn.Module, _CachedCopy] = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


def for_inference(network: T5, placement: Placement) -> T5 | PackedNetwork:
    """The network to run: a packed copy, a copy in int8, a `DeviceCopy`, or else `network` itself, on the CPU."""
    with _LOCK:
        cached, is_deferred = _COPIES.get(network), is_meta(network)
        if cached and is_deferred:
            return cached.network
        if is_deferred and not has_sources(network):
            raise UserError(
                "This is a pickled or deep copy of a loaded model, whose packed weights can't be copied. "
                "Call ipu_t5.load in each process. Threads can share one model."
            )
        parameters = [] if is_deferred else list(network.parameters())
        if not _needs_copy(placement, sum(map(torch.numel, parameters))):
            materialize(network, placement.device)
            return network.to(placement.device).eval()
        form: list[object] = [
            _kernels(placement),
            placement.device,
            placement.precision,
            *map(Tensor.data_ptr, parameters),
        ]
        values = _fingerprint(parameters)
        if cached and cached.form == form and cached.values != values and cached.on_device:
            cached.on_device.refresh()
            cached.values = values
        if not cached or (cached.form, cached.values) != (form, values):
            del cached
            _COPIES.pop(network, None)  # Frees the old copy first.
            copy = _copy(network, placement)
            if isinstance(copy, DeviceCopy):
                cached = _COPIES[network] = _CachedCopy(copy.network, form, values, copy)
            else:
                cached = _COPIES[network] = _CachedCopy(copy, form, values)
        return cached.network


def pack_weights(network: T5, placement: Placement) -> None:
    """Does for a deferred network what its first prediction would, and closes its files."""
    with placement.exclusive():
        if _needs_copy(placement, parameters=0):
            defer(network)  # Mesh's weights come whole, and would stay beside their copy.
        for_inference(network, placement)
    drop_sources(network)


def clear_inference_weights(module: nn.Module) -> None:
    """Frees the copies of any networks in `module`, and every network's idle decoder."""
    with _LOCK:
        for inner in module.modules():
            _COPIES.pop(inner, None)
        for cached in _COPIES.values():
            cached.idle_decoder = None


def take_idle_decoder(network: T5) -> TorchDecoder | None:
    """The decoder that an earlier call left for this network, which is now the caller's alone."""
    with _LOCK:
        if not (cached := _COPIES.get(network)):
            return None
        decoder, cached.idle_decoder = cached.idle_decoder, None
        return decoder


def keep_idle_decoder(network: T5, decoder: TorchDecoder) -> None:
    """Leaves a decoder for the network's next call."""
    with _LOCK:
        if (cached := _COPIES.get(network)) and cached.network is decoder.network:
            cached.idle_decoder = decoder


def limit_idle_memory(network: T5, placement: Placement) -> None:
    """After a call on a GPU, frees what would take too much of it from training or from other models."""
    with _LOCK:
        cached = _COPIES.get(network)
        if not (placement.is_gpu and cached and cached.on_device):
            return
        total = placement.gpu_bytes
        if is_on(network.shared.weight, placement.device):
            room = _TRAINING_IDLE_SHARE * total - cached.on_device.own_bytes
            if room < 0:
                del _COPIES[network]
            if _idle_bytes(cached) > room:
                cached.idle_decoder = None
        room = _IDLE_SHARE * total
        for each in (cached, *(other for other in _COPIES.values() if other is not cached)):
            if _idle_bytes(each) > room:
                each.idle_decoder = None
            room -= _idle_bytes(each)


def _idle_bytes(cached: _CachedCopy) -> int:
    return cached.idle_decoder.cache.bytes if cached.idle_decoder else 0


def _needs_copy(placement: Placement, parameters: int) -> bool:
    """Whether to run a copy of a network that already holds so many `parameters`."""
    if placement.is_gpu or placement.precision != "float32":
        return True
    return bool(_kernels(placement)) and parameters <= _MAX_PARAMETERS


@torch.no_grad()
def _copy(network: T5, placement: Placement) -> T5 | PackedNetwork | DeviceCopy:
    is_int8 = placement.precision == "int8"
    if kernels := _kernels(placement):
        return PackedNetwork(network, kernels, is_int8)
    if is_int8:
        return int8_network(network)
    max_merged_bytes = int(_TRAINING_IDLE_SHARE * placement.gpu_bytes / 2) if placement.is_gpu else sys.maxsize
    return DeviceCopy(network, placement, max_merged_bytes)


def _kernels(placement: Placement) -> native.Kernels | None:
    if placement.is_gpu or placement.precision not in ("float32", "int8"):
        return None
    return next((each for each in native.candidates() if _kernels_work(each, placement.precision == "int8")), None)


def _fingerprint(parameters: Sequence[Tensor]) -> list[object]:
    # A write through `.data` leaves the version as it was, so some values are compared too, in one read of a device.
    samples: dict[torch.device, list[Tensor]] = {}
    for parameter in parameters:
        samples.setdefault(parameter.device, []).append(parameter.detach().flatten()[:: parameter.numel() // 8 + 1])
    return [*(parameter._version for parameter in parameters), *(torch.cat(each).tolist() for each in samples.values())]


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
