"""Cost estimates for T5: the memory that an example needs, and each layer's profile for planning a pipeline."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from torch import nn

from ipu_t5.core.lengths import Lengths
from ipu_t5.models.architecture import Architecture
from ipu_t5.models.t5 import T5

_FLOAT32_BYTES = 4
_BYTES_PER_CACHED_SCORE = 64  # With its bias, and the several indices that find its key.


class ActivationSizes(NamedTuple):
    """A count of activations, by their dtype."""

    in_weight_dtype: int = 0
    in_float32: int = 0  # Whatever the weights' dtype is.

    def bytes(self, weight_bytes: int) -> int:
        return self.in_weight_dtype * weight_bytes + self.in_float32 * _FLOAT32_BYTES


class _Operations(NamedTuple):
    """What a sublayer, or several, computes and keeps for the backward pass. Both estimates are built from these."""

    multiplications: int
    activations: ActivationSizes


def _attention(a: Architecture, queries: int, keys: int) -> _Operations:
    scores = a.num_heads * queries * keys
    projected = 2 * (queries + keys) * a.d_attention
    activations = ActivationSizes(projected + scores, scores + 2 * queries * a.d_model)
    return _Operations(projected * a.d_model + 2 * scores * a.d_kv, activations)


def _feed_forward(a: Architecture, tokens: int) -> _Operations:
    hidden = tokens * a.d_ff
    matrices = 3 if a.is_gated else 2
    gate = 2 * hidden if a.is_gated else 0
    return _Operations(matrices * hidden * a.d_model, ActivationSizes(2 * hidden, gate + 2 * tokens * a.d_model))


def _layer(a: Architecture, tokens: int, memory_tokens: int | None = None) -> _Operations:
    """One block. Given `memory_tokens`, it has cross-attention to so many."""
    sublayers = [_attention(a, tokens, tokens), _feed_forward(a, tokens)]
    if memory_tokens is not None:
        sublayers.append(_attention(a, tokens, memory_tokens))
    multiplications, activations = zip(*sublayers)
    return _Operations(sum(multiplications), ActivationSizes(*map(sum, zip(*activations))))


def _kv_cache_size(a: Architecture, tokens: int) -> int:
    """The numbers in one layer's keys and values."""
    return 2 * tokens * a.d_attention


def training_bytes(architecture: Architecture, inputs: int, targets: int, flat: bool = False) -> int:
    """The bytes that one example of these lengths keeps for the backward pass, on a CPU or GPU."""
    a = architecture
    # Beyond what `_layer` counts, each token is allowed `d_model` for each sublayer, `d_attention` for self-attention,
    # and three times that for cross-attention.
    encoder = sum(_layer(a, inputs).activations) + inputs * (2 * a.d_model + a.d_attention)
    decoder = sum(_layer(a, targets, inputs).activations) + targets * (3 * a.d_model + 4 * a.d_attention)
    head = 0 if flat else 4 * targets * a.vocab_size  # The flat layout never holds all its logits.
    return _FLOAT32_BYTES * (a.num_layers * encoder + a.decoder_layers * decoder + head)


def encoding_bytes(architecture: Architecture, inputs: int) -> int:
    """The bytes that one input needs within a layer of the encoder, without gradients."""
    return _FLOAT32_BYTES * inputs * (3 * architecture.d_ff + 4 * architecture.num_heads * inputs)


def decoding_bytes(architecture: Architecture, keys: int) -> int:
    """The bytes that one token needs within a layer of PyTorch's decoder, if it sees so many keys in the KV cache."""
    a = architecture
    activations = 3 * a.d_ff + 4 * a.d_attention + 3 * a.d_model
    return _FLOAT32_BYTES * activations + _BYTES_PER_CACHED_SCORE * a.num_heads * keys


def slices_within(costs: Sequence[int], limit: int) -> Iterator[slice]:
    """Cuts a sequence into slices that each cost at most `limit`. An item above the limit is a slice of its own."""
    start, total = 0, 0
    for index, cost in enumerate(costs):
        if index > start and total + cost > limit:
            yield slice(start, index)
            start, total = index, 0
        total += cost
    if costs:
        yield slice(start, len(costs))


class LayerCost(NamedTuple):
    """What one part of a model costs for one fixed row: the embedding, a layer or the head."""

    module: str  # The submodule whose call begins this part.
    group: str  # "embedding", "head", T5's "encoder" or "decoder", or any other model's "layers".
    parameters: int
    trained: int  # How many of the parameters get gradients.
    multiplications: int
    received: ActivationSizes  # What a pipeline stage that begins here must be sent.
    activations: ActivationSizes  # What the backward pass needs.
    output: int = 0  # Numbers in a layer's float32 result.
    cache: int = 0  # Numbers that decoding keeps for each beam.


class ModelProfile(NamedTuple):
    """A model as a chain of parts and their costs, which is all that a pipeline's planner knows of it."""

    embedding: LayerCost
    layers: Sequence[LayerCost]
    head: LayerCost  # If `tied`, its parameters are counted with the embedding's.
    tied: bool
    vocab_size: int  # Of the head's own matrix, which new rows may pass.
    rows_per_row: int = 1  # The rows that go through the chain for each row of a batch, if an objective adds some.

    @property
    def is_t5(self) -> bool:
        return self.layers[0].group != "layers"


def profile_of(network: T5, lengths: Lengths, prefix: str = "") -> ModelProfile:
    """The network's profile for rows of these lengths. `prefix` goes before each module's name."""
    a = network.architecture
    inputs, targets = lengths

    def stack(name: str, tokens: int, layer: _Operations, received: ActivationSizes) -> list[LayerCost]:
        cache = _kv_cache_size(a, tokens) if name == "decoder" else 0
        costs = (layer.multiplications, received, layer.activations, tokens * a.d_model, cache)
        modules = [module for module in network.cut_points if module.startswith(name)]
        first, *others = map(network.get_submodule, modules)
        counts = [
            _count_parameters(first, *getattr(network, name).conditioning_modules),
            *map(_count_parameters, others),
        ]
        return [
            LayerCost(prefix + module, name, count, trained, *costs)
            for module, (count, trained) in zip(modules, counts)
        ]

    # Besides the residual stream, a layer is sent its stack's position bias, and a decoder's the encoder's output.
    biases = a.num_heads if a.shares_position_bias else 1  # A layer with a bias of its own is sent only the mask.
    embedded = ActivationSizes(in_float32=(inputs + targets) * a.d_model)
    to_encoder = ActivationSizes(in_float32=embedded.in_float32 + biases * inputs**2)
    to_decoder = ActivationSizes(inputs * a.d_model, targets * (a.d_model + biases * targets + inputs))
    encoder = stack("encoder", inputs, _layer(a, inputs), to_encoder)
    decoder = stack("decoder", targets, _layer(a, targets, None if a.cut_cross_attention else inputs), to_decoder)

    count, trained = _count_parameters(network.shared)
    embedding = LayerCost(prefix + "shared", "embedding", count, trained, 0, ActivationSizes(), embedded)

    count, trained = (0, 0) if a.tie_word_embeddings else _count_parameters(network.lm_head)
    logits = targets * a.vocab_size
    to_head = ActivationSizes(targets * a.d_model)
    head = LayerCost(
        prefix + "lm_head", "head", count, trained, logits * a.d_model, to_head, ActivationSizes(logits, 2 * logits)
    )
    return ModelProfile(embedding, encoder + decoder, head, a.tie_word_embeddings, len(network.lm_head.weight))


def _count_parameters(*modules: nn.Module) -> tuple[int, int]:
    """How many they have, and how many of those get gradients."""
    parameters = [parameter for module in modules for parameter in module.parameters()]
    return sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
