"""Changing a trained network's shape: more embedding rows, or CAE-T5's additions."""

from __future__ import annotations

import dataclasses
import math
from typing import Collection, Mapping

import torch
from torch import Tensor, nn

from ipu_t5.core.errors import UserError
from ipu_t5.core.meta_tensors import defer, is_meta, value_of
from ipu_t5.core.setting_names import setting
from ipu_t5.models.lora_adapters import attach_adapters, placed_like, with_adapters_merged
from ipu_t5.models.t5 import T5
from ipu_t5.nn.lora import TrainableEmbeddingRows

_ROWS_MULTIPLE = 128  # As in T5, so that the embedding table splits evenly over devices.

# Relative to a token's embedding. The source counts from the first step, and the decoder can still read its tokens.
_SUMMARY_SCALE = 0.5


def with_new_rows(network: T5, start: int, values: Mapping[str, Tensor]) -> T5:
    """A network whose `tables` have these `values` from row `start` on, as weights apart from the tables' own."""
    rows = {}
    for name, given in values.items():
        table = network.tables[name].weight
        size = float(value_of(table)[:start].float().square().mean().sqrt())
        scale = 2.0 ** round(math.log2(max(size, 1.0)))  # A power of two rounds nothing.
        rows[name] = TrainableEmbeddingRows(start, nn.Parameter(given.float().cpu() / scale), scale)
    stop = max(each.stop for each in rows.values())
    return placed_like(_resized(network, max(len(network.shared.weight), stop)).set_new_rows(rows), network)


def with_new_token_embeddings(network: T5, ids: range, unknown_id: int, seed: int) -> T5:
    """A network with untrained new rows for `ids`, which follow any new rows that it has."""
    generator = torch.Generator().manual_seed(seed)
    values = {}
    start = ids.start
    for name, module in network.tables.items():
        table = value_of(module.weight).float().cpu()
        # The model has met these characters as <unk>, so each starts near that, but not too near to tell.
        noise = torch.randn(len(ids), table.shape[1], generator=generator, dtype=torch.float32)
        values[name] = 0.7 * (table[unknown_id] + noise * table.std(0))
        if network.new_rows:
            start = min(rows.start for rows in network.new_rows.values())
            added = module.new_rows
            earlier = table if added is None else added.spliced(table, added.values().float().cpu(), dim=0)
            values[name] = torch.cat([earlier[start : ids.start], values[name]])
    return with_new_rows(network, start, values)


def with_trainable_rows(network: T5, ids: range, tables: Collection[str]) -> T5:
    """A plain `network`, with the rows for `ids` of these `tables` as new rows, so that they can be trained alone."""
    values = {name: value_of(network.tables[name].weight)[ids.start : ids.stop] for name in tables}
    return with_new_rows(network, ids.start, values) if values else network


def with_padded_tables(network: T5) -> T5:
    """A plain `network`, with its tables padded to a multiple of 128 rows."""
    size = network.architecture.vocab_size
    padded = _resized(network, size)
    lengthen_tables(padded, math.ceil(size / _ROWS_MULTIPLE) * _ROWS_MULTIPLE)
    return padded


def lengthen_tables(network: T5, vocab_size: int) -> None:
    """Gives a plain `network`, in place, tables of its own that end in average rows."""
    was_meta = is_meta(network)
    for module in network.tables.values():
        table = value_of(module.weight).float()
        module.weight = nn.Parameter(torch.cat([table, table.mean(0).expand(vocab_size - len(table), -1)]))
    if network.architecture.tie_word_embeddings:
        network.lm_head.weight = network.shared.weight
    network.architecture = dataclasses.replace(network.architecture, vocab_size=vocab_size)
    if was_meta:
        defer(network)


def _resized(network: T5, vocab_size: int) -> T5:
    """A network that shares all the weights, and whose architecture alone has another `vocab_size`."""
    resized = T5(dataclasses.replace(network.architecture, vocab_size=vocab_size))
    if network.lora:
        attach_adapters(resized, network.lora)
    resized.base = network.base
    return resized.share_weights(network)


def with_cae_changes(
    network: T5, cut_cross_attention: bool | None = None, attribute_embeddings: int | None = None, seed: int = 0
) -> T5:
    """A network with CAE-T5's changes, which shares the weights that it keeps. None leaves a setting as it is."""
    old = network.architecture
    requested = {"cut_cross_attention": cut_cross_attention, "attribute_embeddings": attribute_embeddings}
    new = dataclasses.replace(old, **{name: value for name, value in requested.items() if value is not None})  # type: ignore[arg-type]
    for name in requested:
        if getattr(old, name) and getattr(new, name) != getattr(old, name):
            raise UserError(
                f"This model was trained with {name}={getattr(old, name)}, which can't become {getattr(new, name)}. "
                f"Keep that setting, or start from a plain T5 in a new {setting('model_dir')}."
            )
    if new == old:
        return network

    changed = T5(new).share_weights(with_adapters_merged(network))
    token_rms = _rms(network.shared.weight)
    generator = torch.Generator().manual_seed(seed)
    for stack in (changed.encoder, changed.decoder):
        if stack.attribute_embedding is not None and not old.attribute_embeddings:
            stack.attribute_embedding.initialize(generator, token_rms)
        if stack.bottleneck is not None and not old.cut_cross_attention:
            # In t5-small, embeddings are a hundred times the size of the encoder's output.
            gain = _SUMMARY_SCALE * token_rms / _rms(network.encoder.final_layer_norm.weight)
            stack.bottleneck.initialize(generator, gain)
    return placed_like(changed, network)


def _rms(parameter: nn.Parameter) -> float:
    """The root mean square."""
    return float(torch.linalg.vector_norm(value_of(parameter).float(), dim=-1).norm()) / parameter.numel() ** 0.5
