"""What this torch and this processor can do. An IPU host has Python 3.8 and torch 2.0.1."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Iterator, Mapping

import torch
from packaging.version import Version

from ipu_t5.core.errors import UserError
from ipu_t5.core.probes import Results, falling_back, probe, trial_inputs

_TORCH = Version(torch.__version__).release[:2]

# Before 2.6, a crafted file could run code despite `weights_only=True` (CVE-2025-32434).
TORCH_LOADS_PICKLES_SAFELY = _TORCH >= (2, 6)
TORCH_FUSES_ATTENTION = _TORCH >= (2, 1)  # With a bias, and without scaling the scores.
TORCH_FUSES_ADAMW = _TORCH >= (2, 1)  # In 2.0, its `step` slot has another shape than the plain form's.
TORCH_INITIALIZES_FROM_GENERATORS = _TORCH >= (2, 2)  # Whether `nn.init`'s functions take one.
TORCH_FUSES_RMS_NORM = _TORCH >= (2, 9)  # On a GPU.
TORCH_COMPILES_BLOCKS = _TORCH >= (2, 8)  # With one graph for all the blocks of a stack.
# Lets other threads use the GPU during a recording.
CUDA_GRAPH_OPTIONS: Mapping[str, Any] = {"capture_error_mode": "thread_local"} if _TORCH >= (2, 1) else {}

_ATTENTION_BACKENDS_LOCK = threading.RLock()  # The choice of backends is the whole process's.


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller. It fuses plain forms by itself, and can't trace a probe."""
    return TORCH_COMPILES_BLOCKS and torch.compiler.is_dynamo_compiling()


@functools.lru_cache(maxsize=None)
def cpu_has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 natively. An older torch can't tell, and so says no."""
    checks = ("_is_amx_tile_supported", "_is_avx512_bf16_supported")
    with falling_back("bfloat16 on the CPU"):
        return any(getattr(torch.cpu, check)() for check in checks if hasattr(torch.cpu, check)) and _bfloat16_works()
    return False


@probe("bfloat16 on the CPU")
def _bfloat16_works() -> Results:
    a, b = trial_inputs((32, 64), (64, 32))
    return [a.bfloat16() @ b.bfloat16()], [a @ b]


@functools.lru_cache(maxsize=None)
def _x86_features() -> Mapping[str, Any]:
    """The processor's features, as torch lists them.

    Empty on other processors, and where torch is too old to tell or has no oneDNN. That means the plain kernels.
    """
    with falling_back("the list of the processor's features"):
        features = dict(getattr(torch.cpu, "get_capabilities", dict)())
        return features if features.get("avx2") and torch.backends.mkldnn.is_available() else {}
    return {}


def onednn_is_faster() -> bool:
    """Whether oneDNN multiplies float32 faster than torch's default, MKL, which favours Intel's processors."""
    return "AMD" in str(_x86_features().get("cpu_name")) and bool(torch.backends.mkldnn.enabled)


def cpu_has_amx() -> bool:
    """Whether the processor has Intel's matrix units."""
    return bool(_x86_features().get("amx_tile"))


@contextlib.contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """Rules out cuDNN's fused attention, which torch prefers on recent GPUs, and which plans anew for each shape."""
    if device.type != "cuda" or _TORCH < (2, 5):
        yield
        return
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with _ATTENTION_BACKENDS_LOCK, sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def clear_cublas_workspaces() -> None:
    """Makes the next product on each stream allocate a new workspace, as `torch.compile` does before it records."""
    if clear := getattr(torch._C, "_cuda_clearCublasWorkspaces", None):
        clear()


def check_float16(device: torch.device) -> None:
    """Refuses float16 on a CPU where torch is too old for it."""
    if device.type == "cpu" and _TORCH < (2, 3):
        raise UserError(f"torch {torch.__version__} has no float16 on a CPU. Use precision='float32'.")


def check_parallelism(sharded: bool, pipelined: bool) -> None:
    """Refuses sharding and pipelines where torch is too old. Replicas work on any release.

    FSDP2 and pipelines came before torch 2.8, but have changed since.
    """
    if (sharded or pipelined) and _TORCH < (2, 8):
        mode = "Pipeline stages need" if pipelined else "Sharding needs"
        raise UserError(
            f"{mode} torch 2.8 or later, and this is {torch.__version__}. Upgrade it, or use replicas only."
        )
