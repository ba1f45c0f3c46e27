"""A network as a chain of parts, with estimates of what each costs for one fixed row."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from torch import nn

from ipu_t5.network.t5 import T5
from ipu_t5.settings import Lengths


class Values(NamedTuple):
    """A count of numbers."""

    narrow: int = 0  # In the weights' type.
    wide: int = 0  # In float32, whatever the weights are.

    def bytes(self, weight_bytes: int) -> int:
        return self.narrow * weight_bytes + self.wide * 4


class Part(NamedTuple):
    module: str  # The submodule whose call begins this part.
    group: str  # "embedding", "head", or the name of a stack of layers.
    parameters: int
    trained: int  # How many of the parameters get gradients.
    multiplications: int
    received: Values  # What a pipeline stage that begins here must be sent.
    activations: Values  # What the backward pass needs.
    output: int = 0  # Numbers in a layer's float32 result.
    cache: int = 0  # Numbers that decoding keeps for each beam.


class Outline(NamedTuple):
    embedding: Part
    layers: Sequence[Part]
    head: Part  # If `tied`, its parameters are counted with the embedding's.
    tied: bool
    vocab_size: int  # Of the head's own matrix, which new rows may pass.
    rows_per_row: int = 1  # The rows that go through the chain for each row of a batch, if an objective adds some.


def outline_of(network: T5, lengths: Lengths, prefix: str = "") -> Outline:
    a, (inputs, targets) = network.architecture, lengths
    gated = a.feed_forward_proj.startswith("gated")

    def attention(queries: int, keys: int) -> tuple[int, int, int]:
        """Multiplications, and narrow and wide activations."""
        scores, projected = a.num_heads * queries * keys, 2 * (queries + keys) * a.d_attention
        return projected * a.d_model + 2 * scores * a.d_kv, projected + scores, scores + 2 * queries * a.d_model

    def feed_forward(tokens: int) -> tuple[int, int, int]:
        hidden = tokens * a.d_ff
        return (3 if gated else 2) * hidden * a.d_model, 2 * hidden, 2 * hidden * gated + 2 * tokens * a.d_model

    def stack(name: str, tokens: int, received: Values, sublayers: list[tuple[int, int, int]]) -> list[Part]:
        work, narrow, wide = map(sum, zip(*sublayers))
        cache = 2 * tokens * a.d_attention if name == "decoder" else 0
        costs = (work, received, Values(narrow, wide), tokens * a.d_model, cache)
        modules = [module for module in network.cut_points if module.startswith(name)]
        first, *others = map(network.get_submodule, modules)
        counts = [_count(first, *getattr(network, name).entrance), *map(_count, others)]
        return [
            Part(prefix + module, name, count, trained, *costs) for module, (count, trained) in zip(modules, counts)
        ]

    # Besides the residual stream, a layer is sent its stack's position bias, and a decoder's the encoder's output.
    encoder = stack(
        "encoder",
        inputs,
        Values(wide=(inputs + targets) * a.d_model + a.num_heads * inputs**2),
        [attention(inputs, inputs), feed_forward(inputs)],
    )
    decoder = stack(
        "decoder",
        targets,
        Values(inputs * a.d_model, targets * (a.d_model + a.num_heads * targets + inputs)),
        [
            attention(targets, targets),
            *[attention(targets, inputs)] * (not a.cut_cross_attention),
            feed_forward(targets),
        ],
    )
    tied, logits = a.tie_word_embeddings, targets * a.vocab_size
    embedded = Values(wide=(inputs + targets) * a.d_model)
    embedding = Part(prefix + "shared", "embedding", *_count(network.shared), 0, Values(), embedded)
    own, trained = (0, 0) if tied else _count(network.lm_head)
    hidden = Values(targets * a.d_model)
    head = Part(prefix + "lm_head", "head", own, trained, logits * a.d_model, hidden, Values(logits, 2 * logits))
    return Outline(embedding, encoder + decoder, head, tied, len(network.lm_head.weight))


def _count(*modules: nn.Module) -> tuple[int, int]:
    parameters = [parameter for module in modules for parameter in module.parameters()]
    return sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
