"""The encoder-decoder. Attribute names are Transformers', so that `state_dict` needs no translation."""

from __future__ import annotations

import functools
from typing import Mapping, NamedTuple, cast

import torch
from torch import Tensor, nn

from ipu_t5.models.architecture import Architecture
from ipu_t5.nn.attention import AbsorbedCrossAttention, Attention, AttentionBackend, PackedAttention, PositionBias
from ipu_t5.nn.conditioning import AttributeEmbedding, Bottleneck, Conditions, summaries
from ipu_t5.nn.layers import Dropout, Embedding, FeedForward, Head, RMSNorm
from ipu_t5.nn.layouts import Flat, Layout
from ipu_t5.nn.lora import Base, LoRA, NewRows


def no_dropout(x: Tensor) -> Tensor:
    return x


class Context(NamedTuple):
    """What every block of a stack needs besides its input."""

    own: AttentionBackend
    cross: AttentionBackend | None = None
    dropout: Dropout = no_dropout
    conditions: Conditions = Conditions()


class SelfAttentionLayer(nn.Module):
    def __init__(self, architecture: Architecture):
        super().__init__()
        self.layer_norm = RMSNorm(architecture)
        self.SelfAttention = Attention(architecture)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.SelfAttention(self.layer_norm(x), context.own)


class CrossAttentionLayer(nn.Module):
    def __init__(self, architecture: Architecture):
        super().__init__()
        self.layer_norm = RMSNorm(architecture)
        self.EncDecAttention = Attention(architecture)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.EncDecAttention(self.layer_norm(x), context.cross)


class FeedForwardLayer(nn.Module):
    def __init__(self, architecture: Architecture):
        super().__init__()
        self.layer_norm = RMSNorm(architecture)
        self.DenseReluDense = FeedForward(architecture)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.DenseReluDense(self.layer_norm(x), context.dropout)


class Block(nn.Module):
    def __init__(self, architecture: Architecture, is_decoder: bool):
        super().__init__()
        self.layer = nn.ModuleDict({"0": SelfAttentionLayer(architecture)})
        if is_decoder and not architecture.cut_cross_attention:
            self.layer["1"] = CrossAttentionLayer(architecture)
        self.layer["2" if is_decoder else "1"] = FeedForwardLayer(architecture)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for layer in self.layer.values():
            x = x + context.dropout(layer(x, context))
        return x


class Stack(nn.Module):
    def __init__(self, architecture: Architecture, is_decoder: bool):
        super().__init__()
        depth = architecture.decoder_layers if is_decoder else architecture.num_layers
        self.block = nn.ModuleList(Block(architecture, is_decoder) for _ in range(depth))
        self.final_layer_norm = RMSNorm(architecture)
        # The whole stack shares one table, which Transformers keeps in the first block.
        self._first_attention.add_module("relative_attention_bias", PositionBias(architecture, causal=is_decoder))
        attributes, d_model = architecture.attribute_embeddings, architecture.d_model
        self.attribute_embedding = AttributeEmbedding(attributes, d_model) if attributes else None
        self.bottleneck = Bottleneck(d_model) if is_decoder and architecture.cut_cross_attention else None

    @property
    def entrance(self) -> list[nn.Module]:
        """The modules that `enter` runs."""
        return [module for module in (self.attribute_embedding, self.bottleneck) if module is not None]

    @property
    def position_bias(self) -> PositionBias:
        return cast(PositionBias, self._first_attention.relative_attention_bias)

    @property
    def _first_attention(self) -> nn.Module:
        return self.get_submodule("block.0.layer.0.SelfAttention")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.enter(x, context)
        for block in self.block:
            x = block(x, context)
        return context.dropout(self.final_layer_norm(x))

    def enter(self, x: Tensor, context: Context) -> Tensor:
        """From token embeddings to the first block's input."""
        if self.attribute_embedding is not None:
            x = self.attribute_embedding(x, context.conditions.attributes)
        if self.bottleneck is not None:
            x = x + self.bottleneck(context.conditions.summary)
        return context.dropout(x)


class T5(nn.Module):
    """Tokens to logits. Tokens are [rows, length] or [tokens], as their layout says."""

    def __init__(self, architecture: Architecture):
        super().__init__()
        self.architecture = architecture
        self.shared = Embedding(architecture.vocab_size, architecture.d_model)
        self.encoder = Stack(architecture, is_decoder=False)
        self.decoder = Stack(architecture, is_decoder=True)
        self.lm_head = Head(architecture.d_model, architecture.vocab_size)
        if architecture.tie_word_embeddings:
            self.lm_head.weight = self.shared.weight
        self.lora: LoRA | None = None  # With adapters: their settings, and what they are added to.
        self.base: Base | None = None

    @classmethod
    def random(cls, architecture: Architecture, seed: int) -> T5:
        """A network with Mesh's initial weights."""
        network = cls(architecture)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for module in network.modules():
                is_tied_head = module is network.lm_head and architecture.tie_word_embeddings
                if (initialize := getattr(module, "initialize", None)) and not is_tied_head:
                    initialize()
        return network

    @property
    def tables(self) -> dict[str, Embedding | Head]:
        """The modules that have a row for each id. A tied head has none of its own."""
        head = {} if self.architecture.tie_word_embeddings else {"lm_head": self.lm_head}
        return {"shared": self.shared, **head}

    @property
    def new_rows(self) -> dict[str, NewRows]:
        """Of those `tables` that have any."""
        return {name: table.new_rows for name, table in self.tables.items() if table.new_rows is not None}

    def set_new_rows(self, rows: Mapping[str, NewRows]) -> T5:
        """Takes the very parameters of `rows`, in place of any others."""
        head = "shared" if self.architecture.tie_word_embeddings else "lm_head"
        for table, own in ((self.shared, rows.get("shared")), (self.lm_head, rows.get(head))):
            table.new_rows = own and NewRows(own.start, own.weight, own.scale)
        return self

    def share_weights(self, other: T5) -> T5:
        """Takes the very parameters of `other`, where their names agree, and its new rows."""
        self.set_new_rows(other.new_rows)
        parameters = dict(other.named_parameters(remove_duplicate=False))
        for name in dict(self.named_parameters(remove_duplicate=False)).keys() & parameters.keys():
            owner, _, leaf = name.rpartition(".")
            setattr(self.get_submodule(owner), leaf, parameters[name])
        return self.train(other.training)

    @property
    def cut_points(self) -> list[str]:
        """The modules at which a pipeline stage may begin, in the order that they run."""
        return [name for name, module in self.named_modules() if isinstance(module, Block)]

    def forward(self, encoder_tokens: Tensor, decoder_tokens: Tensor, encoder: Layout, decoder: Layout) -> Tensor:
        """Returns logits, [..., vocab_size], for each of `decoder_tokens`."""
        return self.logits(self.hidden(encoder_tokens, decoder_tokens, encoder, decoder))

    def hidden(
        self,
        encoder_tokens: Tensor,
        decoder_tokens: Tensor,
        encoder: Layout,
        decoder: Layout,
        encoder_attributes: Tensor | None = None,
        decoder_attributes: Tensor | None = None,
    ) -> Tensor:
        """Returns the decoder's output, [..., d_model]. Attribute embeddings need each token's attribute."""
        # One lookup serves both stacks, since all users of a weight must share an IPU.
        embedded = self.shared(torch.cat([encoder_tokens, decoder_tokens], -1))
        inputs, targets = embedded.split([encoder_tokens.shape[-1], decoder_tokens.shape[-1]], -2)
        memory = self.encode(inputs, encoder, encoder_attributes)
        return self.decoder(targets, self.decoder_context(decoder, encoder, memory, decoder_attributes))

    def encode(self, embedded: Tensor, layout: Layout, attributes: Tensor | None = None) -> Tensor:
        return self.encoder(embedded, self.encoder_context(layout, attributes))

    def encoder_context(self, layout: Layout, attributes: Tensor | None) -> Context:
        own = PackedAttention.within(layout, self.encoder.position_bias)
        return Context(own, None, self._dropout(layout), Conditions(attributes))

    def decoder_context(self, decoder: Layout, encoder: Layout, memory: Tensor, attributes: Tensor | None) -> Context:
        own, dropout = PackedAttention.within(decoder, self.decoder.position_bias), self._dropout(decoder)
        if self.architecture.cut_cross_attention:
            return Context(own, None, dropout, Conditions(attributes, summaries(memory, encoder, decoder)))
        return Context(own, self._cross(decoder, encoder, memory), dropout, Conditions(attributes))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.scaled_for_head(hidden))

    def scaled_for_head(self, hidden: Tensor) -> Tensor:
        return hidden * self.architecture.d_model**-0.5 if self.architecture.scale_decoder_outputs else hidden

    def _cross(self, decoder: Layout, encoder: Layout, memory: Tensor) -> AttentionBackend:
        is_for_labels = (
            isinstance(encoder, Flat)
            and isinstance(decoder, Flat)
            and not (self.training and self.lora and self.lora.dropout)  # It needs each projection as one matrix.
            and AbsorbedCrossAttention.pays(self.architecture, zip(encoder.lengths, decoder.lengths))
        )
        return (AbsorbedCrossAttention if is_for_labels else PackedAttention.across)(decoder, encoder, memory)

    def _dropout(self, layout: Layout) -> Dropout:
        rate = self.architecture.dropout_rate
        return functools.partial(layout.dropout, rate=rate) if self.training and rate else no_dropout
