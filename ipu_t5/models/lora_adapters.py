"""Adding LoRA adapters to a network, and merging them into its weights. Only `attach_adapters` works in place."""

from __future__ import annotations

import dataclasses
from typing import Sequence

import torch
from torch import Tensor, nn

from ipu_t5.core.meta_tensors import Fetch, defer, is_meta, set_fetch, value_of
from ipu_t5.models.t5 import T5
from ipu_t5.nn.layers import Projection
from ipu_t5.nn.lora import LoRA, LoRALayer, TrainableEmbeddingRows


def with_lora(network: T5, lora: LoRA | None, seed: int = 0) -> T5:
    """A network with these adapters, or with None none. It computes the same, and shares the weights that it keeps.

    Adapters of this shape are kept. Any others are merged, and new ones start. New rows train on with either.
    """
    if lora is None:
        return merged(network)
    if network.lora == lora:
        return network
    keeps_adapters = has_matching_adapters(network, lora)
    source = network if keeps_adapters else with_adapters_merged(network)
    adapted = T5(network.architecture)
    generator = torch.Generator().manual_seed(seed)
    for adapter in attach_adapters(adapted, lora):
        adapter.reset_parameters(generator)
    adapted.share_weights(source)
    adapted.base = source.base
    return placed_like(adapted, network)


def attach_adapters(network: T5, lora: LoRA) -> list[LoRALayer]:
    """Adds empty adapters, in place."""
    projections = _projections(network)
    adapters = []
    for name in lora.choose(list(projections)):
        d_out, d_in = projections[name].weight.shape
        projections[name].lora = adapter = LoRALayer(d_in, d_out, lora)
        adapters.append(adapter)
    network.lora = lora
    return adapters


def has_matching_adapters(network: T5, lora: LoRA) -> bool:
    """Whether it has adapters, and they differ from these in dropout at most."""
    current = network.lora
    if current is None:
        return False
    names = projection_names(network)
    return (current.rank, current.alpha, current.choose(names)) == (lora.rank, lora.alpha, lora.choose(names))


def projection_names(network: T5) -> list[str]:
    """The names of the projections that can have an adapter."""
    return list(_projections(network))


def adapted_names(network: T5) -> list[str]:
    """The names of the projections that have an adapter."""
    return [name for name, projection in _projections(network).items() if projection.lora is not None]


def tunable_parameters(network: T5) -> dict[str, nn.Parameter]:
    """The parameters that training may change. With LoRA, CAE-T5's are among them, since they start untrained."""
    if network.lora is None:
        return dict(network.named_parameters())
    adapters = [module for module in network.modules() if isinstance(module, (LoRALayer, TrainableEmbeddingRows))]
    modules = [*adapters, *network.encoder.conditioning_modules, *network.decoder.conditioning_modules]
    trained = {parameter for module in modules for parameter in module.parameters()}
    return {name: parameter for name, parameter in network.named_parameters() if parameter in trained}


def base_of(network: T5) -> T5:
    """The network without its adapters and its new rows."""
    architecture = dataclasses.replace(network.architecture, vocab_size=len(network.shared.weight))
    return T5(architecture).share_weights(network).set_new_rows({})


def merged(network: T5) -> T5:
    """A network with its adapters and new rows merged into its weights. Only matrices that change take new memory."""
    if not network.new_rows:
        return with_adapters_merged(network)
    plain = T5(network.architecture).share_weights(with_adapters_merged(network)).set_new_rows({})
    for name, rows in network.new_rows.items():
        frozen = network.tables[name].weight
        shape = (network.architecture.vocab_size, frozen.shape[1])
        plain.tables[name].weight = _computed_parameter(_fetch_spliced(frozen, rows), shape, frozen)
    if network.architecture.tie_word_embeddings:
        plain.lm_head.weight = plain.shared.weight
    return plain


def with_adapters_merged(network: T5) -> T5:
    """As `merged`, but its new rows stay apart."""
    if network.lora is None:
        return network
    plain = T5(network.architecture).share_weights(network)
    projections = _projections(network)
    for name in adapted_names(network):
        weight = projections[name].weight
        plain.get_submodule(name).weight = _computed_parameter(_fetch_merged(projections[name]), weight.shape, weight)
    return plain


def placed_like(network: T5, original: T5) -> T5:
    """Moves the network's new parameters to the device of `original`, or defers them if those are deferred."""
    if is_meta(original):
        defer(network)
        return network
    return network.to(original.shared.weight.device)


def _computed_parameter(compute: Fetch, shape: Sequence[int], original: Tensor) -> nn.Parameter:
    """A parameter with the values of `compute`. It is deferred if the `original` is."""
    parameter = nn.Parameter(original.new_empty(shape) if original.is_meta else compute())
    if parameter.is_meta:
        set_fetch(parameter, compute)
    return parameter


def _fetch_spliced(table: Tensor, rows: TrainableEmbeddingRows) -> Fetch:
    def splice() -> Tensor:
        frozen = value_of(table).float()
        return rows.spliced(frozen, rows.values().to(frozen), dim=0)

    return splice


def _fetch_merged(projection: Projection) -> Fetch:
    adapter = projection.lora
    assert adapter is not None

    def merge() -> Tensor:
        weight, left, right = (value_of(tensor).float() for tensor in (projection.weight, adapter.B, adapter.A))
        return torch.addmm(weight, left.to(weight.device), right.to(weight.device), alpha=adapter.scale)

    return merge


def _projections(network: T5) -> dict[str, Projection]:
    """The layers' projections, by name. The head is left out, since it is often the embedding table too."""
    modules = network.named_modules()
    return {name: module for name, module in modules if isinstance(module, Projection) and name != "lm_head"}
