"""Cost models of T5: the memory that examples need, and what each layer costs for one fixed row."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from torch import nn

from ipu_t5.core.lengths import Lengths
from ipu_t5.models.architecture import Architecture
from ipu_t5.models.t5 import T5

_BYTES = 4


def training_bytes(architecture: Architecture, inputs: int, targets: int, flat: bool = False) -> int:
    """What one example of these lengths keeps for the backward pass."""
    a = architecture
    feed_forward = 3 * a.d_model + (4 if a.feed_forward_proj.startswith("gated") else 2) * a.d_ff
    attention = 3 * a.d_model + 5 * a.d_attention
    encoder = inputs * (attention + feed_forward + 2 * a.num_heads * inputs)
    decoder = targets * (2 * attention + feed_forward + 2 * a.num_heads * (inputs + targets))
    memory_keys_and_values = 2 * inputs * a.d_attention
    head = 0 if flat else 4 * targets * a.vocab_size  # The flat layout never holds all its logits.
    return _BYTES * (a.num_layers * encoder + a.decoder_layers * (decoder + memory_keys_and_values) + head)


def encoding_bytes(architecture: Architecture, inputs: int) -> int:
    """What one input needs within a layer of the encoder, without gradients."""
    return _BYTES * inputs * (3 * architecture.d_ff + 4 * architecture.num_heads * inputs)


def decoding_bytes(architecture: Architecture, inputs: int, outputs: int, beams: int) -> int:
    """What one input needs once it has been decoded to `outputs` tokens."""
    a = architecture
    caches = 2 * a.decoder_layers * a.d_attention * (inputs + beams * outputs)
    return _BYTES * (inputs * (a.d_model + 2 * a.d_attention) + caches + beams * a.vocab_size)


def runs_within(costs: Sequence[int], limit: int) -> Iterator[slice]:
    """Cuts a sequence into runs that each cost at most `limit`. An item above the limit is a run of its own."""
    start, total = 0, 0
    for index, cost in enumerate(costs):
        if index > start and total + cost > limit:
            yield slice(start, index)
            start, total = index, 0
        total += cost
    if costs:
        yield slice(start, len(costs))


class ActivationSizes(NamedTuple):
    """A count of numbers."""

    narrow: int = 0  # In the weights' type.
    wide: int = 0  # In float32, whatever the weights are.

    def bytes(self, weight_bytes: int) -> int:
        return self.narrow * weight_bytes + self.wide * 4


class LayerCost(NamedTuple):
    module: str  # The submodule whose call begins this part.
    group: str  # "embedding", "head", or the name of a stack of layers.
    parameters: int
    trained: int  # How many of the parameters get gradients.
    multiplications: int
    received: ActivationSizes  # What a pipeline stage that begins here must be sent.
    activations: ActivationSizes  # What the backward pass needs.
    output: int = 0  # Numbers in a layer's float32 result.
    cache: int = 0  # Numbers that decoding keeps for each beam.


class ModelProfile(NamedTuple):
    embedding: LayerCost
    layers: Sequence[LayerCost]
    head: LayerCost  # If `tied`, its parameters are counted with the embedding's.
    tied: bool
    vocab_size: int  # Of the head's own matrix, which new rows may pass.
    rows_per_row: int = 1  # The rows that go through the chain for each row of a batch, if an objective adds some.


def profile_of(network: T5, lengths: Lengths, prefix: str = "") -> ModelProfile:
    a, (inputs, targets) = network.architecture, lengths
    gated = a.feed_forward_proj.startswith("gated")

    def attention(queries: int, keys: int) -> tuple[int, int, int]:
        """Multiplications, and narrow and wide activations."""
        scores, projected = a.num_heads * queries * keys, 2 * (queries + keys) * a.d_attention
        return projected * a.d_model + 2 * scores * a.d_kv, projected + scores, scores + 2 * queries * a.d_model

    def feed_forward(tokens: int) -> tuple[int, int, int]:
        hidden = tokens * a.d_ff
        return (3 if gated else 2) * hidden * a.d_model, 2 * hidden, 2 * hidden * gated + 2 * tokens * a.d_model

    def stack(
        name: str, tokens: int, received: ActivationSizes, sublayers: list[tuple[int, int, int]]
    ) -> list[LayerCost]:
        work, narrow, wide = map(sum, zip(*sublayers))
        cache = 2 * tokens * a.d_attention if name == "decoder" else 0
        costs = (work, received, ActivationSizes(narrow, wide), tokens * a.d_model, cache)
        modules = [module for module in network.cut_points if module.startswith(name)]
        first, *others = map(network.get_submodule, modules)
        counts = [_count(first, *getattr(network, name).entrance), *map(_count, others)]
        return [
            LayerCost(prefix + module, name, count, trained, *costs)
            for module, (count, trained) in zip(modules, counts)
        ]

    # Besides the residual stream, a layer is sent its stack's position bias, and a decoder's the encoder's output.
    encoder = stack(
        "encoder",
        inputs,
        ActivationSizes(wide=(inputs + targets) * a.d_model + a.num_heads * inputs**2),
        [attention(inputs, inputs), feed_forward(inputs)],
    )
    decoder = stack(
        "decoder",
        targets,
        ActivationSizes(inputs * a.d_model, targets * (a.d_model + a.num_heads * targets + inputs)),
        [
            attention(targets, targets),
            *[attention(targets, inputs)] * (not a.cut_cross_attention),
            feed_forward(targets),
        ],
    )
    tied, logits = a.tie_word_embeddings, targets * a.vocab_size
    embedded = ActivationSizes(wide=(inputs + targets) * a.d_model)
    embedding = LayerCost(prefix + "shared", "embedding", *_count(network.shared), 0, ActivationSizes(), embedded)
    own, trained = (0, 0) if tied else _count(network.lm_head)
    hidden = ActivationSizes(targets * a.d_model)
    head = LayerCost(
        prefix + "lm_head", "head", own, trained, logits * a.d_model, hidden, ActivationSizes(logits, 2 * logits)
    )
    return ModelProfile(embedding, encoder + decoder, head, tied, len(network.lm_head.weight))


def _count(*modules: nn.Module) -> tuple[int, int]:
    parameters = [parameter for module in modules for parameter in module.parameters()]
    return sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
