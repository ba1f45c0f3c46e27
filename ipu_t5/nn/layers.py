"""The position-wise layers: projections, the embedding, the head, RMSNorm and the feed-forward layer.

Their weights are float32 and start empty: load them or call `initialize`.
"""

from __future__ import annotations

import math
from typing import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_t5.core import gpu_paths, versions
from ipu_t5.core.torch_defaults import autocast_dtype
from ipu_t5.nn.kernels import training
from ipu_t5.nn.kernels.dense import linear, rms_norm
from ipu_t5.nn.kernels.sparse import ActiveNeurons, SparseFeedForward, sparse_feed_forward_works
from ipu_t5.nn.layouts import LayoutDropout, UnpaddedLayout
from ipu_t5.nn.lora import LoRALayer, TrainableEmbeddingRows

Dropout = Callable[[Tensor], Tensor]

_FLOAT16_LIMIT = 64512.0  # Just below float16's largest number.
_HEADROOM = 16.0  # A power of two, so that scaling by it rounds nothing.
_MAX_FLOAT16_INPUT = 64.0  # A product may then be a thousand times its largest input.
_MIN_SPARSE_TOKENS = 64  # For fewer, transposing `wo` costs more than skipping zeros saves.


def no_dropout(x: Tensor) -> Tensor:
    return x


def add_with_dropout(residual: Tensor, x: Tensor, dropout: Dropout) -> Tensor:
    """`residual + dropout(x)`"""
    kernels = None if dropout is no_dropout else training.kernels_for(residual, x)
    if kernels and (masks := _masks(dropout, x, x.shape[1])):
        return training.ResidualDropout.apply(kernels, residual, x, *masks)
    return residual + dropout(x)


def _masks(dropout: Dropout, like: Tensor, width: int) -> tuple[Tensor, Tensor] | None:
    """Draws `dropout`'s masks for [tokens, width], and gives each token's row in them. None if it has no such form."""
    if dropout is no_dropout:
        return like.new_ones(1, width), like.new_zeros(len(like), dtype=torch.int64)
    if isinstance(dropout, LayoutDropout) and isinstance(dropout.layout, UnpaddedLayout):
        return dropout.layout.dropout_masks(like, width, dropout.rate)
    return None


class Projection(nn.Module):
    """A linear map with no bias, and perhaps a LoRA adapter. `std` is that of its initial weights."""

    def __init__(self, d_in: int, d_out: int, std: float | None = None):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(d_out, d_in, dtype=torch.float32))
        self.lora: LoRALayer | None = None
        self._std = std

    def initialize(self, generator: torch.Generator) -> None:
        if self._std is not None:
            self.weight.detach().normal_(std=self._std, generator=generator)
        else:
            _truncated_normal_(self.weight.detach(), self.weight.shape[1] ** -0.5, generator)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight) if self.lora is None else linear(x, self.weight) + self.lora(x)

    @property
    def has_matrix(self) -> bool:
        """Whether `matrix` gives what `forward` does. An adapter's dropout treats each token differently."""
        return self.lora is None or not self.lora.dropout_is_active

    def matrix(self) -> Tensor:
        """The whole map, [d_out, d_in]. Fast paths read this, since `weight` leaves out an adapter."""
        return self.weight if self.lora is None else self.weight + self.lora.B @ (self.lora.A * self.lora.scale)


def can_join(projections: Sequence[Projection], x: Tensor) -> bool:
    """Whether these projections of `x` should be one product. Only a training pass repays copying their weights."""
    is_suitable = x.dim() == 2 and torch.is_grad_enabled() and gpu_paths.takes("joined products", x.device)
    return is_suitable and all(each.lora is None for each in projections)


def project_jointly(projections: Sequence[Projection], x: Tensor) -> Tensor:
    """The results of projections of one size. [..., d_in] -> [..., projections, d_out]"""
    if not can_join(projections, x):
        return torch.stack([projection(x) for projection in projections], -2)
    # The weights stay apart, under Transformers' names. Their gradients are views of one product.
    return linear(x, torch.cat([each.weight for each in projections])).unflatten(-1, (len(projections), -1))


def _truncated_normal_(tensor: Tensor, std: float, generator: torch.Generator) -> None:
    """Fills `tensor` from a normal distribution that is cut off at two standard deviations."""
    if versions.TORCH_INITIALIZES_FROM_GENERATORS:
        nn.init.trunc_normal_(tensor, std=std, a=-2 * std, b=2 * std, generator=generator)
    else:  # What such a torch does with its global generator.
        bound = math.erf(math.sqrt(2))
        tensor.uniform_(-bound, bound, generator=generator).erfinv_().mul_(std * math.sqrt(2)).clamp_(-2 * std, 2 * std)


class OutputProjection(Projection):
    """A projection into the residual stream, whose results in a pretrained T5 outgrow float16."""

    def forward(self, x: Tensor) -> Tensor:
        # The input is shrunk, not the weights, so that neither the optimizer nor a checkpoint sees a change.
        if autocast_dtype(x.device) == torch.float16:  # Each token is shrunk as far as it needs, so none is clamped.
            peaks = torch.linalg.vector_norm(x.detach(), math.inf, dim=-1, keepdim=True).float()
            scale = (peaks / _MAX_FLOAT16_INPUT).clamp(min=1)  # [..., 1]. The gradient grows by as much.
            return super().forward((x / scale).to(torch.float16)) * scale
        if self.weight.dtype != torch.float16:
            return super().forward(x)
        shrunk = (x * (1 / _HEADROOM)).clamp(-_FLOAT16_LIMIT, _FLOAT16_LIMIT).to(torch.float16)
        return super().forward(shrunk).clamp(-_FLOAT16_LIMIT, _FLOAT16_LIMIT).float() * _HEADROOM


class Head(Projection):
    """The projection onto the vocabulary."""

    def __init__(self, d_model: int, vocab_size: int):
        super().__init__(d_model, vocab_size)
        self.new_rows: TrainableEmbeddingRows | None = None

    def forward(self, x: Tensor) -> Tensor:
        logits = super().forward(x)
        return logits if self.new_rows is None else self.new_rows.into_logits(logits, x)

    def matrix(self) -> Tensor:
        return self.weight if self.new_rows is None else self.new_rows.into_table(self.weight)


class Embedding(nn.Module):
    """The token embedding table, and any new rows that are trained apart from it."""

    def __init__(self, vocab_size: int, d_model: int):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, d_model, dtype=torch.float32))
        self.new_rows: TrainableEmbeddingRows | None = None

    def initialize(self, generator: torch.Generator) -> None:
        self.weight.detach().normal_(generator=generator)

    def forward(self, tokens: Tensor) -> Tensor:
        # The residual stream starts here, and is float32 whatever the weights are: it outgrows float16.
        if self.new_rows is not None:
            return self.new_rows.look_up(tokens, self.weight)
        return F.embedding(tokens, self.weight).float()


class RMSNorm(nn.Module):
    """T5's layer norm, which has no bias and doesn't subtract the mean."""

    def __init__(self, d_model: int, epsilon: float):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(d_model, dtype=torch.float32))
        self._epsilon = epsilon

    def initialize(self, generator: torch.Generator) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self._epsilon)


def _tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": _tanh_gelu,
    "silu": F.silu,
}


class FeedForward(nn.Module):
    """T5's feed-forward layer. `activation` is one of `ACTIVATIONS`."""

    def __init__(self, d_model: int, d_ff: int, activation: str, gated: bool):
        super().__init__()
        self._activation = ACTIVATIONS[activation]
        self._gated = gated
        self._fused_activation = activation if activation in training.GATED_ACTIVATIONS else None
        if self._gated:
            self.wi_0 = Projection(d_model, d_ff)
            self.wi_1 = Projection(d_model, d_ff)
        else:
            self.wi = Projection(d_model, d_ff)
        self.wo = OutputProjection(d_ff, d_model)
        self._is_sparse = activation == "relu" and not gated  # Whether the kernel that skips zeros may run.

    def forward(self, x: Tensor, dropout: Dropout) -> Tensor:
        if not self._gated:
            hidden, gate = self.wi(x), None
        elif can_join((self.wi_0, self.wi_1), x):
            hidden, gate = project_jointly((self.wi_0, self.wi_1), x).unbind(-2)
        else:
            hidden, gate = self.wi_0(x), self.wi_1(x)
        d_ff = hidden.shape[-1]
        kernels = gate is not None and self._fused_activation and training.kernels_for_training(hidden, gate)
        if kernels and (masks := _masks(dropout, hidden, d_ff)):
            return self.wo(training.GatedActivation.apply(kernels, self._fused_activation, hidden, gate, *masks))
        active = ActiveNeurons.find(hidden) if self._may_skip_zeros(hidden) else None
        if active and (masks := _masks(dropout, x, d_ff)):
            dropout_scale = active.gather(*masks)
            return SparseFeedForward.apply(x, self.wi.matrix(), self.wo.matrix(), active, dropout_scale)
        if hidden.dtype == torch.float16 and (self._gated or self._activation is not F.relu):
            hidden = hidden.float()  # GELU cubes its input, and a gate multiplies two large numbers.
        hidden = self._activation(hidden) if gate is None else self._activation(hidden) * gate
        return self.wo(dropout(hidden))

    def _may_skip_zeros(self, hidden: Tensor) -> bool:
        is_flat_on_cpu = hidden.dim() == 2 and hidden.is_cpu and not gpu_paths.is_gpu(hidden.device)
        if not (self._is_sparse and is_flat_on_cpu and self.wo.weight.dtype == torch.float32):
            return False
        if hidden.dtype != torch.float32 and versions.cpu_has_amx():  # Its dense products are faster still.
            return False
        is_worthwhile = len(hidden) >= _MIN_SPARSE_TOKENS and self.wi.has_matrix and self.wo.has_matrix
        return is_worthwhile and sparse_feed_forward_works()
