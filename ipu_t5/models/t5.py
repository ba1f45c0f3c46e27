"""The T5 network. Attribute names are Transformers', so that `state_dict` needs no translation."""

from __future__ import annotations

from typing import Mapping, NamedTuple, cast

import torch
from torch import Tensor, nn

from ipu_t5.models.architecture import Architecture
from ipu_t5.nn.attention import (
    AbsorbedCrossAttention,
    Attention,
    AttentionBackend,
    FusedAttention,
    NativeAttention,
    PackedAttention,
    PositionBias,
)
from ipu_t5.nn.conditioning import AttributeEmbedding, Bottleneck, Conditions, first_token_encodings
from ipu_t5.nn.kernels.native import Kernels
from ipu_t5.nn.kernels.training import kernels_for_training
from ipu_t5.nn.layers import Dropout, Embedding, FeedForward, Head, RMSNorm, add_with_dropout, no_dropout
from ipu_t5.nn.layouts import DrawnDropout, Layout, LayoutDropout, PackedRowsLayout, UnpaddedLayout
from ipu_t5.nn.lora import BaseWeights, LoRA, TrainableEmbeddingRows


class BlockContext(NamedTuple):
    """What every block of a stack needs besides its input."""

    self_attention: AttentionBackend
    cross_attention: AttentionBackend | None = None
    dropout: Dropout = no_dropout
    conditions: Conditions = Conditions()


def _attention(architecture: Architecture) -> Attention:
    return Attention(architecture.d_model, architecture.num_heads, architecture.d_kv, architecture.dropout_rate)


class SelfAttentionLayer(nn.Module):
    """Layer norm, then self-attention."""

    def __init__(self, architecture: Architecture):
        super().__init__()
        self.layer_norm = RMSNorm(architecture.d_model, architecture.layer_norm_epsilon)
        self.SelfAttention = _attention(architecture)

    def forward(self, x: Tensor, context: BlockContext) -> Tensor:
        return self.SelfAttention(self.layer_norm(x), context.self_attention)


class CrossAttentionLayer(nn.Module):
    """Layer norm, then attention to the encoder's output."""

    def __init__(self, architecture: Architecture):
        super().__init__()
        self.layer_norm = RMSNorm(architecture.d_model, architecture.layer_norm_epsilon)
        self.EncDecAttention = _attention(architecture)

    def forward(self, x: Tensor, context: BlockContext) -> Tensor:
        return self.EncDecAttention(self.layer_norm(x), context.cross_attention)


class FeedForwardLayer(nn.Module):
    """Layer norm, then the feed-forward layer."""

    def __init__(self, architecture: Architecture):
        super().__init__()
        self.layer_norm = RMSNorm(architecture.d_model, architecture.layer_norm_epsilon)
        self.DenseReluDense = FeedForward(
            architecture.d_model, architecture.d_ff, architecture.activation, architecture.is_gated
        )

    def forward(self, x: Tensor, context: BlockContext) -> Tensor:
        return self.DenseReluDense(self.layer_norm(x), context.dropout)


class Block(nn.Module):
    """One Transformer layer. Each of its sublayers adds to the residual stream."""

    def __init__(self, architecture: Architecture, is_decoder: bool):
        super().__init__()
        self.layer = nn.ModuleDict({"0": SelfAttentionLayer(architecture)})
        if is_decoder and not architecture.cut_cross_attention:
            self.layer["1"] = CrossAttentionLayer(architecture)
        self.layer["2" if is_decoder else "1"] = FeedForwardLayer(architecture)
        self._architecture = architecture

    @property
    def self_attention(self) -> Attention:
        return cast(Attention, self.layer["0"].SelfAttention)

    @property
    def cross_attention(self) -> Attention | None:
        layers = [layer for layer in self.layer.values() if isinstance(layer, CrossAttentionLayer)]
        return layers[0].EncDecAttention if layers else None

    @property
    def feed_forward(self) -> FeedForward:
        return cast(FeedForward, self.layer[max(self.layer.keys())].DenseReluDense)

    def forward(self, x: Tensor, context: BlockContext) -> Tensor:
        return self.run_layers(x, self._with_dropout_drawn(context))

    def run_layers(self, x: Tensor, context: BlockContext) -> Tensor:
        """The part of `forward` that a GPU may compile."""
        for layer in self.layer.values():
            x = add_with_dropout(x, layer(x, context), context.dropout)
        return x

    def _with_dropout_drawn(self, context: BlockContext) -> BlockContext:
        """On a GPU, the masks are drawn beforehand: that takes fewer launches, and a graph can't use our generator."""
        own, cross, a = context.self_attention, context.cross_attention, self._architecture
        if not isinstance(own, FusedAttention) or context.dropout is no_dropout:
            return context
        width = len(self.layer) * a.d_model + a.d_ff
        return context._replace(
            self_attention=own.with_dropout(a.num_heads, a.dropout_rate),
            cross_attention=cross.with_dropout(a.num_heads, a.dropout_rate)
            if isinstance(cross, FusedAttention)
            else None,
            dropout=DrawnDropout(*own.queries.dropout_masks(own.bias, width, a.dropout_rate)),
        )


class Stack(nn.Module):
    """The encoder or the decoder: from token embeddings, through the blocks, to a final layer norm."""

    def __init__(self, architecture: Architecture, is_decoder: bool):
        super().__init__()
        depth = architecture.decoder_layers if is_decoder else architecture.num_layers
        self.block = nn.ModuleList(Block(architecture, is_decoder) for _ in range(depth))
        self.final_layer_norm = RMSNorm(architecture.d_model, architecture.layer_norm_epsilon)
        self._shares_bias = architecture.shares_position_bias
        sizes = architecture.relative_attention_num_buckets, architecture.relative_attention_max_distance
        for index, attention in enumerate(self.self_attentions):
            # Transformers keeps a shared table in the first block.
            if is_owner := index == 0 or not self._shares_bias:
                bias = PositionBias(*sizes, architecture.num_heads, causal=is_decoder)
            attention.set_position_bias(bias, is_owner)
        attributes, d_model = architecture.attribute_embeddings, architecture.d_model
        self.attribute_embedding = AttributeEmbedding(attributes, d_model) if attributes else None
        self.bottleneck = Bottleneck(d_model) if is_decoder and architecture.cut_cross_attention else None

    @property
    def conditioning_modules(self) -> list[nn.Module]:
        """CAE-T5's modules, which `prepare_input` runs. A plain T5 has none."""
        return [module for module in (self.attribute_embedding, self.bottleneck) if module is not None]

    @property
    def blocks(self) -> list[Block]:
        return cast("list[Block]", list(self.block))

    @property
    def self_attentions(self) -> list[Attention]:
        """Each block's self-attention."""
        return [block.self_attention for block in self.blocks]

    @property
    def shared_position_bias(self) -> PositionBias | None:
        """The bias that all its layers share. None if each has its own, as in UMT5."""
        first = cast(Attention, self.get_submodule("block.0.layer.0.SelfAttention"))
        return first.position_bias if self._shares_bias else None

    def self_attention_backend(self, layout: Layout) -> AttentionBackend:
        """Self-attention for one pass over whole sequences."""
        if isinstance(layout, PackedRowsLayout):
            return FusedAttention.for_self_attention(layout, self.shared_position_bias)
        if isinstance(layout, UnpaddedLayout) and (kernels := self.attention_kernels(layout)):
            return NativeAttention(kernels, layout, layout, self.shared_position_bias)
        return PackedAttention.for_self_attention(layout, self.shared_position_bias)

    def attention_kernels(self, layout: UnpaddedLayout) -> Kernels | None:
        """The native kernels, if they can take this pass's attention."""
        return kernels_for_training(layout.segment_ids[0].new_empty(1, 1, dtype=self.final_layer_norm.weight.dtype))

    def forward(self, x: Tensor, context: BlockContext) -> Tensor:
        x = self.prepare_input(x, context)
        for block in self.block:
            x = block(x, context)
        return context.dropout(self.final_layer_norm(x))

    def prepare_input(self, x: Tensor, context: BlockContext) -> Tensor:
        """From token embeddings to the first block's input: any conditioning, and then dropout."""
        return context.dropout(self.condition(x, context.conditions))

    def condition(self, x: Tensor, conditions: Conditions) -> Tensor:
        """Token embeddings, with what CAE-T5 adds to them."""
        if self.attribute_embedding is not None:
            x = self.attribute_embedding(x, conditions.attributes)
        if self.bottleneck is not None:
            x = x + self.bottleneck(conditions.summary)
        return x


class T5(nn.Module):
    """The encoder-decoder, from tokens to logits. Tokens are [rows, length] or [tokens], as their layout says.

    Its weights start empty: load them, or make it with `random`.
    """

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
        self.base: BaseWeights | None = None

    @classmethod
    def random(cls, architecture: Architecture, seed: int) -> T5:
        """A network with Mesh's initial weights."""
        network = cls(architecture)
        generator = torch.Generator().manual_seed(seed)
        for module in network.modules():
            is_tied_head = module is network.lm_head and architecture.tie_word_embeddings
            if (initialize := getattr(module, "initialize", None)) and not is_tied_head:
                initialize(generator)
        return network

    @property
    def tables(self) -> dict[str, Embedding | Head]:
        """The embedding and the head, which have a row for each id. A tied head is left out."""
        head = {} if self.architecture.tie_word_embeddings else {"lm_head": self.lm_head}
        return {"shared": self.shared, **head}

    @property
    def new_rows(self) -> dict[str, TrainableEmbeddingRows]:
        """The new rows of those `tables` that have any."""
        return {name: table.new_rows for name, table in self.tables.items() if table.new_rows is not None}

    def set_new_rows(self, rows: Mapping[str, TrainableEmbeddingRows]) -> T5:
        """Replaces its new rows with `rows`, whose parameters it shares. Returns itself."""
        head = "shared" if self.architecture.tie_word_embeddings else "lm_head"
        for table, given in ((self.shared, rows.get("shared")), (self.lm_head, rows.get(head))):
            table.new_rows = None if given is None else TrainableEmbeddingRows(given.start, given.weight, given.scale)
        return self

    def share_weights(self, other: T5) -> T5:
        """Shares the parameters of `other` wherever their names agree, and its new rows. Returns itself."""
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
        """Returns the encoder's output, [..., d_model], for token embeddings of that shape."""
        return self.encoder(embedded, self.encoder_context(layout, attributes))

    def encoder_context(self, layout: Layout, attributes: Tensor | None) -> BlockContext:
        """The `BlockContext` for one pass of the encoder."""
        self_attention = self.encoder.self_attention_backend(layout)
        return BlockContext(self_attention, None, self._dropout(layout), Conditions(attributes))

    def decoder_context(
        self, decoder: Layout, encoder: Layout, memory: Tensor, attributes: Tensor | None
    ) -> BlockContext:
        """The `BlockContext` for one pass of the decoder over whole targets. `memory` is the encoder's output."""
        self_attention = self.decoder.self_attention_backend(decoder)
        dropout = self._dropout(decoder)
        if self.architecture.cut_cross_attention:
            conditions = Conditions(attributes, first_token_encodings(memory, encoder, decoder))
            return BlockContext(self_attention, None, dropout, conditions)
        return BlockContext(
            self_attention, self._cross_attention(decoder, encoder, memory), dropout, Conditions(attributes)
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """The decoder's output, [..., d_model] -> [..., vocab_size]"""
        return self.lm_head(self.scaled_for_head(hidden))

    def scaled_for_head(self, hidden: Tensor) -> Tensor:
        """The decoder's output, as the head takes it."""
        return hidden * self.architecture.d_model**-0.5 if self.architecture.scale_decoder_outputs else hidden

    def _cross_attention(self, decoder: Layout, encoder: Layout, memory: Tensor) -> AttentionBackend:
        if isinstance(encoder, PackedRowsLayout) and isinstance(decoder, PackedRowsLayout):
            return FusedAttention.for_cross_attention(decoder, encoder, memory)
        # The absorbed form needs each projection as one matrix, which an adapter's dropout rules out.
        has_lora_dropout = self.training and self.lora is not None and self.lora.dropout > 0
        if isinstance(encoder, UnpaddedLayout) and isinstance(decoder, UnpaddedLayout):
            sizes = self.architecture.num_heads, self.architecture.d_kv, zip(encoder.lengths, decoder.lengths)
            if not has_lora_dropout and AbsorbedCrossAttention.is_cheaper(*sizes):
                return AbsorbedCrossAttention(decoder, encoder, memory)
            if kernels := self.decoder.attention_kernels(decoder):
                return NativeAttention(kernels, decoder, encoder, memory=memory)
        return PackedAttention.for_cross_attention(decoder, encoder, memory)

    def _dropout(self, layout: Layout) -> Dropout:
        rate = self.architecture.dropout_rate
        return LayoutDropout(layout, rate) if self.training and rate else no_dropout
