"""The cross-entropy loss, with z-loss and label smoothing: modules from a T5's features to its weighted losses."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from ipu_t5.core import gpu_paths
from ipu_t5.core.probes import Results, probe, trial_inputs, with_gradients
from ipu_t5.core.torch_defaults import autocast_dtype
from ipu_t5.models.t5 import T5
from ipu_t5.nn.kernels import training
from ipu_t5.nn.kernels.dense import add_product, linear
from ipu_t5.nn.layouts import FixedShapeLayout, Layout, flat_layouts

# The flat layout computes its logits a chunk of tokens at a time.
_MAX_CPU_LOGITS = 2**24
_MAX_GPU_LOGITS = 2**27
_MIN_TOKENS = 128


def token_losses(logits: Tensor, targets: Tensor, z_loss: float = 0.0, label_smoothing: float = 0.0) -> Tensor:
    """Each position's cross-entropy. [..., vocab_size] and [...] -> [...]

    Written out, because poptorch takes any `cross_entropy` for the final loss, and can't trace its smoothing.
    """
    logits = logits.float()
    log_probabilities = logits.log_softmax(-1)
    target_log_prob = log_probabilities.gather(-1, targets[..., None])[..., 0]
    losses = -target_log_prob
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * log_probabilities.mean(-1)
    if z_loss:
        log_z = logits.gather(-1, targets[..., None])[..., 0] - target_log_prob
        losses = losses + z_loss * log_z * log_z
    return losses


class TokenLoss(nn.Module):
    """A T5 with its loss. It takes `nn.features` in either layout, and returns each position's weighted loss.

    With `max_logits`, the flat layout computes no more than so many at a time, or one token's.
    """

    def __init__(self, network: T5, z_loss: float = 0.0, label_smoothing: float = 0.0, max_logits: int | None = None):
        super().__init__()
        self.network = network
        self._z_loss, self._label_smoothing, self._max_logits = z_loss, label_smoothing, max_logits

    def forward(
        self,
        encoder_input_tokens: Tensor,
        decoder_input_tokens: Tensor,
        decoder_target_tokens: Tensor,
        decoder_loss_weights: Tensor,
        encoder_segment_ids: Tensor | None = None,
        decoder_segment_ids: Tensor | None = None,
        lengths: Sequence[tuple[int, int]] = (),
        encoder_attributes: Tensor | None = None,
        decoder_attributes: Tensor | None = None,
    ) -> Tensor:
        encoder: Layout
        decoder: Layout
        if encoder_segment_ids is None or decoder_segment_ids is None:
            encoder, decoder = flat_layouts(lengths, encoder_input_tokens.device)
        else:
            encoder, decoder = FixedShapeLayout(encoder_segment_ids), FixedShapeLayout(decoder_segment_ids)
        hidden = self.network.hidden(
            encoder_input_tokens, decoder_input_tokens, encoder, decoder, encoder_attributes, decoder_attributes
        )
        return self._loss(hidden, decoder_target_tokens, decoder_loss_weights)

    def from_hidden(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """From the decoder's output, [..., d_model], to each position's weighted loss."""
        return token_losses(self.network.logits(hidden), targets, self._z_loss, self._label_smoothing) * weights

    def _loss(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        if hidden.dim() == 3:
            return self.from_hidden(hidden, targets, weights)
        return torch.cat(
            [self.from_hidden(hidden[chunk], targets[chunk], weights[chunk]) for chunk in self._chunks(hidden)]
        )

    def _chunks(self, hidden: Tensor) -> list[slice]:
        """Slices of the tokens, of even size, since a short last one would read the whole head for little."""
        max_logits = _MAX_GPU_LOGITS if gpu_paths.is_gpu(hidden.device) else _MAX_CPU_LOGITS
        max_tokens = max(_MIN_TOKENS, max_logits // self.network.architecture.vocab_size)
        if self._max_logits is not None:
            max_tokens = min(max_tokens, max(1, self._max_logits // self.network.architecture.vocab_size))
        size = math.ceil(len(hidden) / math.ceil(len(hidden) / max_tokens))
        return [slice(start, start + size) for start in range(0, len(hidden), size)]


class SummedLoss(TokenLoss):
    """A `TokenLoss` that returns the sum, so that micro-batches, replicas and stages simply add up."""

    def _loss(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        dtype = autocast_dtype(hidden.device) or self.network.lm_head.weight.dtype
        # In float16, a gradient taken before the loss is scaled would underflow.
        can_fuse = hidden.dim() == 2 and dtype != torch.float16 and torch.is_grad_enabled()
        if not (can_fuse and gpu_paths.is_on("fused head") and _head_and_loss_works(hidden.device)):
            return super()._loss(hidden, targets, weights).sum()
        head, new_rows = self.network.lm_head.matrix(), self.network.lm_head.new_rows
        trained, rows = head, slice(None)
        if new_rows is not None and not self.network.lm_head.weight.requires_grad:
            # A gradient for the frozen rows would be a third of the head's work.
            trained, rows = new_rows.weight * new_rows.scale, slice(new_rows.start, new_rows.stop)
        settings = self._z_loss, self._label_smoothing
        scaled = self.network.scaled_for_head(hidden).to(dtype)
        chunks = self._chunks(hidden)
        with torch.autocast(hidden.device.type, enabled=False) if dtype != head.dtype else contextlib.nullcontext():
            return _HeadAndLoss.apply(scaled, trained, head.detach(), rows, targets, weights, chunks, *settings)


class _HeadAndLoss(torch.autograd.Function):
    """The summed loss of `hidden @ head.T`. A chunk's gradient is taken at once, so that its logits needn't be kept.

    The head's gradient goes to `trained`, which holds its `rows`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        trained: Tensor,
        head: Tensor,
        rows: slice,
        targets: Tensor,
        weights: Tensor,
        chunks: list[slice],
        z_loss: float,
        label_smoothing: float,
    ) -> Tensor:
        matrix = head.to(hidden.dtype)
        total = weights.new_zeros(())
        grad_hidden = torch.empty_like(hidden)
        grad_head = None
        for chunk in chunks:
            logits = linear(hidden[chunk], matrix).float()  # [tokens, vocab_size]
            total += _loss_and_gradient(logits, targets[chunk, None], weights[chunk, None], z_loss, label_smoothing)
            gradient = logits.to(hidden.dtype)
            grad_hidden[chunk] = linear(gradient, matrix.t())
            if ctx.needs_input_grad[1]:
                grad_head = add_product(grad_head, gradient[:, rows].t(), hidden[chunk])
        ctx.gradients = grad_hidden, grad_head
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if tensor is None else tensor.mul_(scale) for tensor in ctx.gradients]
        del ctx.gradients  # They are scaled in place, and so serve only once.
        return *gradients, None, None, None, None, None, None, None


def _loss_and_gradient(logits: Tensor, targets: Tensor, weights: Tensor, z_loss: float, smoothing: float) -> Tensor:
    """Sums the weighted `token_losses`, and overwrites `logits` with the gradient. The others are [tokens, 1]."""
    if logits.is_contiguous() and (kernels := training.kernels_for(logits)):
        return training.loss_and_gradient(kernels, logits, targets, weights, z_loss, smoothing)
    target_logit = logits.gather(1, targets)
    log_probabilities = torch.log_softmax(logits, 1, out=logits)
    target_log_prob = log_probabilities.gather(1, targets)
    log_z = target_logit - target_log_prob
    losses = z_loss * log_z * log_z - (1 - smoothing) * target_log_prob
    if smoothing:
        losses -= smoothing * log_probabilities.mean(1, keepdim=True)
    # The floor keeps denormal numbers, which are very slow, out of the products that follow.
    gradient = log_probabilities.clamp_(min=-50).exp_().mul_(weights * (1 + 2 * z_loss * log_z))
    if smoothing:
        gradient.sub_(weights * (smoothing / logits.shape[1]))
    gradient.scatter_add_(1, targets, weights * (smoothing - 1))
    return (losses * weights).sum()


@probe("the fused head and loss")
def _head_and_loss_works(device: torch.device) -> Results:
    """It counts on `log_softmax` to overwrite its own input, which torch doesn't promise."""
    hidden, head, weights = trial_inputs((6, 8), (40, 8), (6,), device=device)
    targets, weights = torch.arange(6, device=device), weights.abs()
    fused = with_gradients(
        lambda a, b: _HeadAndLoss.apply(a, b, b.detach(), slice(None), targets, weights, [slice(6)], 0.1, 0.1),
        hidden,
        head,
    )
    return fused, with_gradients(
        lambda a, b: (token_losses(a @ b.t(), targets, 0.1, 0.1) * weights).sum(), hidden, head
    )
