"""The library that `csrc/` compiles to: loading it, and its structures, which `csrc/t5.h` describes.

It links to neither torch nor Python. ctypes releases the GIL for each call.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
import sysconfig
from ctypes import POINTER, c_bool, c_char_p, c_double, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import numpy as np
import torch  # Loaded first, so that the library finds torch's OpenMP and shares its threads.

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.logging import log

GROUP = 128
CACHE_LINE = 64
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
KERNELS_VARIABLE = "IPU_T5_KERNELS"
LIBRARY = Path(__file__).parent / "csrc" / f"libt5{sysconfig.get_config_var('EXT_SUFFIX')}"


def padded(width: int) -> int:
    return width + -width % GROUP


def aligned_empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor that begins a cache line. It is NumPy's, which unlike torch puts a large array on huge pages."""
    size = math.prod(shape) * torch.empty(0, dtype=dtype).element_size()
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(*shape)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "weights scales"), *_fields(c_int32, "d_in d_out"))


class Block(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "self_norm position_bias"),
        *_fields(Matrix, "qkv self_out"),
        ("cross_norm", c_void_p),
        *_fields(Matrix, "cross_q cross_kv cross_out"),
        ("feed_forward_norm", c_void_p),
        *_fields(Matrix, "wi wo"),
    )


class Stack(ctypes.Structure):
    _fields_ = (
        ("blocks", POINTER(Block)),
        ("final_norm", c_void_p),
        ("head", Matrix),
        ("head_mean", c_void_p),
        *_fields(c_int32, "depth d_model d_ff heads d_kv max_distance activation is_gated"),
        ("epsilon", c_float),
    )


class Pass(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "embedded tokens slots cache"), *_fields(c_int32, "count page threads"))


class Output(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "tokens logits normalizers best_ids best_log_probs"),
        *_fields(c_int32, "count best"),
    )


class _KernelsHeader(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("panel", c_int32))


class Kernels(NamedTuple):
    """The library's functions for one instruction set. `panel` is the outputs in a panel of its matrices."""

    name: str
    panel: int
    library: ctypes.CDLL
    address: int

    def encode(self, encoder: Stack, decoder: Stack, tokens: Pass, memory: int) -> None:
        _check(self.library.t5_encode(self.address, encoder, decoder, tokens, memory))

    def decode(self, decoder: Stack, tokens: Pass, output: Output) -> None:
        _check(self.library.t5_decode(self.address, decoder, tokens, output))

    def run(
        self,
        name: str,
        tasks: int,
        matrices: Sequence[torch.Tensor | None],
        numbers: Sequence[float] = (),
        scratch: int = 0,
    ) -> None:
        """Runs a kernel of `csrc/training.h`, which says what it takes. `scratch` is in floats, for each thread."""
        views = [number for matrix in matrices for number in _view(matrix)]
        arrays = (c_int64 * len(views))(*views), (c_double * len(numbers))(*numbers)
        _check(self.library.t5_run(self.address, name.encode(), *arrays, tasks, scratch, torch.get_num_threads()))


def _view(matrix: torch.Tensor | None) -> tuple[int, ...]:
    if matrix is None:
        return (0,) * 5
    if not (matrix.is_cpu and matrix.dim() == 2 and matrix.dtype in (torch.float32, torch.int64)):
        raise TypeError(f"The native kernels take no {matrix.dtype} {list(matrix.shape)} on {matrix.device}.")
    return (matrix.data_ptr(), *matrix.shape, *matrix.stride())


def _check(had_memory: bool) -> None:
    if not had_memory:
        raise MemoryError("There isn't enough memory for a pass through the network.")


@functools.lru_cache(maxsize=None)
def available(path: Path = LIBRARY) -> dict[str, Kernels]:
    """The kernels that this processor can run, fastest first. There are none if the library wasn't built."""
    try:
        library = ctypes.CDLL(str(path))
        run, shares = library.t5_run, library.t5_shares_threads  # One built from older source lacks them.
    except (OSError, AttributeError) as error:
        cause = f"don't load ({first_line(error)})" if path.exists() else "weren't built"
        log.warning(
            f"Running on PyTorch alone, which is slower, since ipu_t5's native kernels {cause}. "
            "To have them, install a C compiler with OpenMP, such as GCC, and then install ipu_t5 again."
        )
        return {}
    library.t5_kernels.argtypes, library.t5_kernels.restype = [c_int], POINTER(_KernelsHeader)
    library.t5_encode.argtypes = [c_void_p, POINTER(Stack), POINTER(Stack), POINTER(Pass), c_void_p]
    library.t5_decode.argtypes = [c_void_p, POINTER(Stack), POINTER(Pass), POINTER(Output)]
    run.argtypes = [c_void_p, c_char_p, POINTER(c_int64), POINTER(c_double), c_int, c_size_t, c_int]
    shares.argtypes = [c_void_p, c_int]
    run.restype = shares.restype = library.t5_encode.restype = library.t5_decode.restype = c_bool
    headers = [pointer.contents for pointer in itertools.takewhile(bool, map(library.t5_kernels, itertools.count()))]
    return {h.name.decode(): Kernels(h.name.decode(), h.panel, library, ctypes.addressof(h)) for h in headers}


@functools.lru_cache(maxsize=None)
def shares_threads(kernels: Kernels, threads: int) -> bool:
    """Whether the kernels run on torch's own threads. With another OpenMP than torch's, such as Clang's, they don't."""
    if threads == 1:
        return True
    try:
        is_in_parallel_region = ctypes.CDLL(torch._C.__file__)._ZN2at18in_parallel_regionEv  # at::in_parallel_region()
    except (OSError, AttributeError):
        return False
    return bool(kernels.library.t5_shares_threads(is_in_parallel_region, threads))


def candidates() -> list[Kernels]:
    """The kernels to try, in order: those that the environment names, or else all. "none" means PyTorch's path."""
    name = os.environ.get(KERNELS_VARIABLE)
    if not name or name == "none":
        return [] if name else list(available().values())
    if name not in available():
        choices = ", ".join([*available(), "none"])
        raise UserError(f"{KERNELS_VARIABLE} is {name!r}. On this machine it can be {choices}, or unset.")
    return [available()[name]]
