"""Dense kernels for CPUs and GPUs: linear, RMSNorm and attention. Each falls back on its plain form.

Only the flat layout's tokens form a matrix. Fixed rows have one axis more, and keep to operations that an IPU traces.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ipu_t5.core import gpu_paths, versions
from ipu_t5.core.probes import Results, probe, trial_inputs, with_gradients
from ipu_t5.core.torch_defaults import autocast_dtype
from ipu_t5.nn.kernels import training
from ipu_t5.nn.kernels.native import Kernels
from ipu_t5.nn.kernels.onednn import linear_works, onednn_linear

# oneDNN compiles a kernel for each new shape, in about a millisecond. A smaller product wouldn't repay that.
_MIN_MULTIPLICATIONS = 2**24
_MIN_NATIVE_ROWS = 16  # Fewer don't repay copying the weights into panels.
# Half of float16's range. Fused attention's backward pass takes exp(score - logsumexp). For a query that sees nothing,
# a mask of 1e9 would put a rounding error of a hundred or so in that exponent.
SAFE_MASK = -32752.0


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` with no bias, by the fastest product at hand. [..., d_in] and [d_out, d_in] -> [..., d_out]"""
    if kernels := _product_kernels(x, weight):
        return _NativeLinear.apply(kernels, x, weight)
    return _OneDNNLinear.apply(x, weight) if _can_use_onednn(x, weight) else F.linear(x, weight)


def _product_kernels(x: Tensor, other: Tensor) -> Kernels | None:
    """The native kernels, where their product has been measured to beat MKL's and oneDNN's: on AMD's AVX2."""
    kernels = training.kernels_for(x, other)
    is_faster = kernels and kernels.name == "avx2" and versions.onednn_is_faster() and len(x) >= _MIN_NATIVE_ROWS
    return kernels if is_faster else None


class _NativeLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, weight: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)  # A frozen weight needs no input kept.
        return training.product(kernels, x, weight.t())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = training.product(ctx.kernels, gradient, weight) if ctx.needs_input_grad[1] else None
        grad_weight = training.product(ctx.kernels, gradient.t(), x) if ctx.needs_input_grad[2] else None
        return None, grad_x, grad_weight


def _can_use_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        x.dim() == 2
        and x.is_cpu
        and not gpu_paths.is_gpu(x.device)
        and x.dtype == weight.dtype == torch.float32
        and len(x) * weight.numel() >= _MIN_MULTIPLICATIONS
        and versions.onednn_is_faster()
        and autocast_dtype(x.device) is None
        and linear_works()
    )


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)  # A frozen weight needs no input kept.
        return onednn_linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = onednn_linear(gradient, weight.t()) if ctx.needs_input_grad[0] else None
        grad_weight = gradient.t() @ x if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """`total + a @ b`, in place, and in float32 whatever `a` and `b` are. None is zero."""
    if kernels := _product_kernels(a, b):
        return training.product(kernels, a, b, total)
    if total is None:
        return (a @ b).float()
    return total.addmm_(a, b) if a.dtype == total.dtype else total.add_(a @ b)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm over the last axis. The result has the dtype of `weight`."""
    if x.dim() == 2 and x.dtype == weight.dtype == torch.float32 and not versions.is_compiling():
        if versions.TORCH_FUSES_RMS_NORM and gpu_paths.takes("fused norm", x.device) and _torch_norm_works(x.device):
            return F.rms_norm(x, weight.shape, weight, epsilon)
        if not torch.is_grad_enabled():
            return (x * _inverse_rms(x, epsilon)).mul_(weight)
        if kernels := training.kernels_for(x, weight[None]):
            return training.RMSNorm.apply(kernels, x, weight, epsilon)
        if _fused_rms_norm_works(x.device):
            return _RMSNorm.apply(x, weight, epsilon)
    return _plain_rms_norm(x, weight, epsilon)


def _plain_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    normalized = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + epsilon)
    return normalized.to(weight.dtype) * weight


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return norm.square_().div_(x.shape[1]).add_(epsilon).rsqrt_()  # [tokens, 1]


class _RMSNorm(torch.autograd.Function):
    """RMSNorm that keeps only its input, and makes a quarter of the passes over memory that autograd would."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(x, epsilon)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]  # The gradients of the input, the weight and the bias.
        # LayerNorm's fused kernel, given a mean of 0, differs in one way: it centres the gradient. That is added back.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient.contiguous(), x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return grad_x.add_((gradient @ weight)[:, None] * scale, alpha=1 / len(weight)), grad_weight, None


@probe("RMSNorm's fused backward pass")
def _fused_rms_norm_works(device: torch.device) -> Results:
    inputs = trial_inputs((5, 16), (16,), device=device)
    fused = with_gradients(lambda x, weight: _RMSNorm.apply(x, weight, 1e-6), *inputs)
    return fused, with_gradients(lambda x, weight: _plain_rms_norm(x, weight, 1e-6), *inputs)


@probe("torch's fused RMSNorm")
def _torch_norm_works(device: torch.device) -> Results:
    inputs = trial_inputs((5, 16), (16,), device=device)
    fused = with_gradients(lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6), *inputs)
    return fused, with_gradients(lambda x, weight: _plain_rms_norm(x, weight, 1e-6), *inputs)


def dot_product_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """`softmax(queries @ keys.T + bias) @ values`, unscaled, as T5 has it.

    All three are [rows, heads, length, d_kv], and `bias` broadcasts to [rows, heads, queries, keys].
    """
    # On a CPU, the fused kernel has no gradient for the bias.
    is_suitable = queries.is_cuda or (queries.is_cpu and torch.is_inference_mode_enabled())
    if is_suitable and can_fuse_attention(queries.device, queries.dtype):
        needs_safe_mask = queries.dtype == torch.float16 or torch.is_grad_enabled()
        finite = bias.clamp(min=SAFE_MASK) if needs_safe_mask else bias
        return fused_attention(queries, keys, values, finite.to(queries.dtype).contiguous())
    return _plain_attention(queries, keys, values, bias)


def _plain_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    scores = (queries @ keys.transpose(-1, -2)).float() + bias
    return scores.softmax(-1).to(values.dtype) @ values


def can_fuse_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `fused_attention` works here, with gradients if they are on."""
    return versions.TORCH_FUSES_ATTENTION and _fused_attention_works(device, dtype, torch.is_grad_enabled())


def fused_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """`dot_product_attention` by torch's fused kernels, which never hold the scores.

    `bias` is contiguous, has the queries' dtype, and masks with `SAFE_MASK`. torch itself falls back on plain products
    where no kernel fits.
    """
    # CUDA's kernel prepares for a backward pass only if one of these three needs it.
    if bias.requires_grad and not (queries.requires_grad or keys.requires_grad or values.requires_grad):
        return _plain_attention(queries, keys, values, bias)
    if versions.is_compiling():  # Whoever compiles has ruled out cuDNN.
        return F.scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)
    with versions.without_cudnn_attention(queries.device):
        return F.scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)


@probe("fused attention")
def _fused_attention_works(device: torch.device, dtype: torch.dtype, needs_gradients: bool) -> Results:
    inputs = trial_inputs((2, 2, 5, 16), (2, 2, 7, 16), (2, 2, 7, 16), (2, 2, 5, 7), device=device)
    inputs[-1][0, :, :, 4:] = SAFE_MASK
    rounded = [tensor.to(dtype) for tensor in inputs]
    if needs_gradients:
        return with_gradients(fused_attention, *rounded), with_gradients(_plain_attention, *inputs)
    with torch.no_grad():
        return [fused_attention(*rounded)], [_plain_attention(*inputs)]
