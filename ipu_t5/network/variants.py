"""A trained network, changed into one of another architecture."""

from __future__ import annotations

import dataclasses

import torch
from torch import nn

from ipu_t5.deferred import value_of
from ipu_t5.errors import UserError
from ipu_t5.network.adapters import placed_like, without_adapters
from ipu_t5.network.t5 import T5

# Of a token embedding's size. The source is heard from the first step, and the decoder can still read its tokens.
_SUMMARY_SIZE = 0.5


def with_changes(
    network: T5, cut_cross_attention: bool | None = None, attribute_embeddings: int | None = None, seed: int = 0
) -> T5:
    """A network with CAE-T5's changes, which shares the weights that it keeps. None leaves a setting as it is."""
    old = network.architecture
    wishes = {"cut_cross_attention": cut_cross_attention, "attribute_embeddings": attribute_embeddings}
    new = dataclasses.replace(old, **{name: value for name, value in wishes.items() if value is not None})  # type: ignore[arg-type]
    for name in wishes:
        if getattr(old, name) and getattr(new, name) != getattr(old, name):
            raise UserError(
                f"This model was trained with {name}={getattr(old, name)}, which can't become {getattr(new, name)}. "
                "Keep that setting, or start from a plain T5 in a new model_dir."
            )
    if new == old:
        return network

    changed, token_size = T5(new).share_weights(without_adapters(network)), _size(network.shared.weight)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for stack in (changed.encoder, changed.decoder):
            if stack.attribute_embedding is not None and not old.attribute_embeddings:
                stack.attribute_embedding.initialize(token_size)
            if stack.bottleneck is not None and not old.cut_cross_attention:
                # In t5-small, embeddings are a hundred times the size of the encoder's output.
                stack.bottleneck.initialize(_SUMMARY_SIZE * token_size / _size(network.encoder.final_layer_norm.weight))
    return placed_like(changed, network)


def _size(parameter: nn.Parameter) -> float:
    """The root mean square."""
    return float(torch.linalg.vector_norm(value_of(parameter).float(), dim=-1).norm()) / parameter.numel() ** 0.5
