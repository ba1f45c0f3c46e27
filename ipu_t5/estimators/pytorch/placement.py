"""The device, precision and memory that a `TorchEstimator` ends up with."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass, replace
from typing import Any, ContextManager, Iterator, Mapping

import torch
from torch import nn

from ipu_t5.core import versions
from ipu_t5.core.errors import UserError
from ipu_t5.core.global_generators import seeded_globally
from ipu_t5.core.logging import log
from ipu_t5.estimators.pytorch.allocator import keeping_freed_memory
from ipu_t5.models.losses import TokenLoss
from ipu_t5.nn.dropout import drawing_from
from ipu_t5.nn.features import Features, copy_to_device

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_GB = 2**30
_USABLE_SHARE = 0.8  # Of a GPU's free memory. The rest is for fragmentation, and for libraries' workspaces.
_GPU_LOCK = threading.RLock()


def find_device(name: str | torch.device | None) -> torch.device:
    """The device of that name, which must be present. None means CUDA if there is a GPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UserError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"There is no device {name!r}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs. "
            "Use device='cpu', or install a CUDA build of torch on a machine with a GPU."
        )
    return device


def check_trainable(precision: str) -> None:
    """Refuses a precision that has no backward pass."""
    if precision == "int8":
        raise UserError("precision='int8' is for inference only. Train with precision='auto'.")


@dataclass(frozen=True)
class Placement:
    """Where and how a job runs, with nothing left open."""

    device: torch.device
    precision: str
    max_bytes: int  # For the activations of one pass.
    tune_allocator: bool = True

    @classmethod
    def choose(
        cls,
        name: str | None,
        precision: str,
        memory_gb: float | None,
        saved: Mapping[str, Any],
        tune_allocator: bool = True,
    ) -> Placement:
        """Fills in what the user left open, with the `saved` choices of a resumed run where they still suit."""
        device = find_device(name)
        if saved.get("device") != device.type:
            saved = {}
        if precision == "auto":
            precision = _automatic_precision(device, saved.get("precision"))
        if precision == "float16":
            versions.check_float16(device)
        if precision == "int8" and device.type != "cpu":
            raise UserError(f"precision='int8' is for a CPU, not {device}. Use device='cpu', or precision='auto'.")
        if memory_gb is not None:
            return cls(device, precision, int(memory_gb * _GB), tune_allocator)
        affordable = torch.cuda.get_device_properties(device).total_memory // 3 if device.type == "cuda" else _GB
        return cls(device, precision, min(affordable, saved.get("max_bytes", affordable)), tune_allocator)

    @property
    def is_gpu(self) -> bool:
        """Whether the device has CUDA's memory and graphs."""
        return self.device.type == "cuda"

    @property
    def gpu_bytes(self) -> int:
        """All of the GPU's memory."""
        return torch.cuda.get_device_properties(self.device).total_memory

    @property
    def dtype(self) -> torch.dtype:
        """The type that matrices are multiplied in."""
        return PRECISIONS.get(self.precision, torch.float32)

    def within_free_memory(self, reused_bytes: int = 0) -> Placement:
        """On a GPU, with no more `max_bytes` than it now has free, and `reused_bytes` that the job already holds."""
        if not self.is_gpu:
            return self
        free, _ = torch.cuda.mem_get_info(self.device.index)  # torch 2.0 refuses a device with no number.
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return replace(self, max_bytes=min(self.max_bytes, int(_USABLE_SHARE * (free + cached + reused_bytes))))

    def settings(self) -> dict[str, Any]:
        """The choices to keep in `TrainerState.settings`, which `choose` reads when the run resumes."""
        return {"device": self.device.type, "precision": self.precision, "max_bytes": self.max_bytes}

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)}) in {self.precision}"
        threads = torch.get_num_threads()
        noun = "threads" if threads > 1 else "thread"
        return f"the CPU ({threads} {noun}) in {self.precision}"

    def to_device(self, features: Features) -> Features:
        """Moves the features' tensors to the device, without waiting for it."""
        return {
            name: copy_to_device(value, self.device) if torch.is_tensor(value) else value
            for name, value in features.items()
        }

    def tuned_allocator(self) -> ContextManager[None]:
        """The context for a whole job. On a CPU it keeps freed memory in the process, unless that is turned off."""
        if self.device.type == "cpu" and self.tune_allocator:
            return keeping_freed_memory(2 * self.max_bytes)
        return contextlib.nullcontext()

    def exclusive(self) -> ContextManager[object]:
        """The context for passes on the device. On a GPU, threads take turns in it.

        A process may record one CUDA graph at a time, and a job's budget is taken from the memory that is free.
        """
        return _GPU_LOCK if self.device.type == "cuda" else contextlib.nullcontext()

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """The context for a forward pass in this precision."""
        if self.precision in ("float32", "int8"):
            yield
            return
        # How the gradient of a weight that is used twice gets rounded depends on whether its copy is still cached.
        is_cached = self.device.type == "cuda" or not torch.is_grad_enabled()
        with self.exclusive(), torch.autocast(self.device.type, PRECISIONS[self.precision], cache_enabled=is_cached):
            yield


def seeded(module: nn.Module, device: torch.device, seed: int) -> ContextManager[None]:
    """The context for a step's passes through a workload's `module`, in which what it draws depends only on `seed`.

    Our T5 gets a generator of its own. Any other model draws from the global ones.
    """
    if any(isinstance(inner, TokenLoss) for inner in module.modules()):
        return drawing_from(torch.Generator(device).manual_seed(seed))
    return seeded_globally(seed, device)


def _automatic_precision(device: torch.device, saved: str | None) -> str:
    # Emulated bfloat16 can be hundreds of times slower than float32.
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = versions.cpu_has_bfloat16()
    best = "bfloat16" if native else "float32"
    if saved == "bfloat16" and not native:
        log.warning("This run was trained in bfloat16, which this device lacks. Continuing in float32.")
        return best
    if saved not in (None, best):
        log.info(f"Continuing in {saved}, as this run was trained so far.")
    return saved or best
