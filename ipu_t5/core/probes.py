"""Probes: one trial of each private or version-dependent torch operation, before a fast path relies on it.

A fresh install may have a newer torch than any that was tested. A fast path whose probe fails gives way to its plain
form, for the rest of the process.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Sequence, Tuple

import torch
from torch import Tensor

from ipu_t5.core.errors import first_line
from ipu_t5.core.logging import log
from ipu_t5.core.torch_defaults import torch_defaults

Results = Tuple[Sequence[Tensor], Sequence[Tensor]]  # The fast form's, and the plain form's.

# Of a result's largest value. float32's leaves room for a user's choice of TensorFloat-32.
_TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 1e-2}
_FLOAT32_TOLERANCE = 3e-3


def probe(name: str) -> Callable[[Callable[..., Results]], Callable[..., bool]]:
    """Turns a trial, which computes something tiny in both forms, into a function that says whether they agree.

    The trial runs once for each set of arguments. If it raises an error, they don't.
    """

    def decorate(trial: Callable[..., Results]) -> Callable[..., bool]:
        @functools.lru_cache(maxsize=None)
        def works(*arguments: Any) -> bool:
            with falling_back(name), torch_defaults(), _own_saved_tensors():
                _check_agreement(*trial(*arguments))
                return True
            return False

        return works

    return decorate


@contextlib.contextmanager
def falling_back(name: str) -> Iterator[None]:
    """Logs and suppresses an error from trying the operation called `name`."""
    try:
        yield
    except torch.cuda.OutOfMemoryError:  # That says nothing of the operation.
        raise
    except Exception as error:
        log.info(f"Doing without {name}, which may be slower. In torch {torch.__version__}: {first_line(error)}")


def trial_inputs(*shapes: Sequence[int], device: torch.device | str = "cpu") -> list[Tensor]:
    """A float32 tensor of each shape, with values from -1 to 1 that every floating type holds exactly."""
    generator = torch.Generator().manual_seed(0)
    return [(torch.randint(-8, 9, tuple(shape), generator=generator).float() / 8).to(device) for shape in shapes]


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """The function's result, and a gradient for each of its inputs."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    weights = torch.arange(result.numel(), device=result.device).view(result.shape) % 3 + 1
    return [result.detach(), *torch.autograd.grad(result, leaves, weights.to(result.dtype))]


def _own_saved_tensors() -> torch.autograd.graph.saved_tensors_hooks:
    """Hides the trial from a recomputed layer around it, which must save the same tensors each time that it runs."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)


def _check_agreement(fast: Sequence[Tensor], plain: Sequence[Tensor]) -> None:
    if [tensor.shape for tensor in fast] != [tensor.shape for tensor in plain]:
        raise ArithmeticError("its result has another shape than the plain form's.")
    for found, expected in zip(fast, plain):
        tolerance = _TOLERANCES.get(found.dtype, _FLOAT32_TOLERANCE) * expected.abs().max().item()
        if not (found.float() - expected.float()).abs().max().item() <= tolerance:  # A NaN fails too.
            raise ArithmeticError("its result differs from the plain form's.")
