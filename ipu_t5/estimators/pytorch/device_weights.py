"""A network's weights on a device, with the matrices in 16 bits wherever nothing trains them.

Autocast would round those matrices for each product, so holding them rounded loses nothing. Embeddings, norms and
position biases stay float32.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Iterator

import torch
from torch import Tensor, nn

from ipu_t5.core.errors import UserError
from ipu_t5.core.meta_tensors import copy_module, is_meta, materialize, meta_copy, rounded, set_fetch, value_of
from ipu_t5.core.setting_names import setting
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.models.lora_adapters import adapted_names, attach_adapters, merged
from ipu_t5.models.t5 import T5
from ipu_t5.nn.layers import Projection


class DeviceCopy:
    """A copy of a network for inference, with its adapters merged. It shares what already has the right form.

    Attributes:
        network: The copy. Its weights stay at their addresses, where CUDA graphs read them.
        own_bytes: The memory that it doesn't share.
    """

    def __init__(self, original: T5, placement: Placement, max_merged_bytes: int):
        """Adapters stay apart if merging them would unshare more than `max_merged_bytes` of a base that is in use."""
        deferred, sources = _deferred_copy(original, placement.device)
        adapted = [original.get_parameter(f"{name}.weight") for name in adapted_names(original)]
        unshared = sum(_bytes(weight) for weight in adapted if _is_placed(weight, placement.device, placement.dtype))
        self.network = (merged(deferred) if unshared <= max_merged_bytes else deferred).eval()
        self._copied: list[tuple[Tensor, Tensor]] = []  # Each weight that isn't shared, and its deferred source.

        @functools.lru_cache(maxsize=None)
        def place(parameter: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
            source = sources.get(parameter)
            if source is not None and _is_placed(source, placement.device, dtype):
                return nn.Parameter(source.detach(), requires_grad=False)
            values = torch.empty(parameter.shape, dtype=dtype, device=placement.device).copy_(value_of(parameter))
            self._copied.append((values, parameter))
            return nn.Parameter(values, requires_grad=False)

        with explaining_no_room(placement):
            for module in self.network.modules():
                dtype = placement.dtype if isinstance(module, Projection) else torch.float32  # So a tied head is apart.
                for name, parameter in list(module.named_parameters(recurse=False)):
                    setattr(module, name, place(parameter, dtype))
        self.own_bytes = sum(_bytes(values) for values, _ in self._copied)
        if is_meta(original):  # Its weights never change, and its files are to be closed.
            self._copied.clear()

    @torch.inference_mode()
    def refresh(self) -> None:
        """Takes the original's present values."""
        for values, source in self._copied:
            values.copy_(value_of(source))


def gathered_copy(network: T5, placement: Placement) -> T5:
    """A deferred network's weights, in a form that a `DeviceCopy` shares. Each is fetched once, in a fixed order."""
    unadapted = {module.weight for module in network.modules() if isinstance(module, Projection) and not module.lora}
    matrices = unadapted - {network.shared.weight}

    def fetch(weight: Tensor) -> Tensor:
        return value_of(weight).to(placement.device, placement.dtype if weight in matrices else weight.dtype, copy=True)

    with explaining_no_room(placement):
        return copy_module(network, fetch)


@contextlib.contextmanager
def placed_for_training(module: nn.Module, placement: Placement) -> Iterator[None]:
    """Moves a module to its device. On a GPU, the matrices that LoRA freezes take the placement's precision.

    Afterwards such a module has its exact weights again, on the CPU or deferred, as they came.
    """
    frozen = _frozen_projections(module) if placement.is_gpu and placement.dtype != torch.float32 else []
    with contextlib.ExitStack() as stack:
        if frozen and not is_meta(module):
            stack.callback(module.cpu)
        with explaining_no_room(placement):
            for projection in frozen:
                stack.enter_context(rounded(projection, placement.device, placement.dtype))
            materialize(module, placement.device)
            module.to(placement.device)
        yield


@contextlib.contextmanager
def explaining_no_room(placement: Placement) -> Iterator[None]:
    """The context for moving weights to a device, which says what to do if they don't fit."""
    try:
        yield
    except torch.cuda.OutOfMemoryError:
        remedy = "Free its memory, or use a smaller model or a larger GPU."
        if placement.dtype == torch.float32:
            remedy += f" For inference and LoRA, {setting('precision', 'float16')} halves them."
        raise UserError(f"The model's weights don't fit in {placement.device}. {remedy}") from None


def _frozen_projections(module: nn.Module) -> list[Projection]:
    """The base's projections, in any network with adapters. A head that is the embedding too is left out."""
    return [
        inner
        for network in module.modules()
        if isinstance(network, T5) and network.lora
        for inner in network.modules()
        if isinstance(inner, Projection)
        and not inner.weight.requires_grad
        and inner.weight is not network.shared.weight
    ]


def _deferred_copy(network: T5, device: torch.device) -> tuple[T5, dict[Tensor, Tensor]]:
    """A copy that fetches the network's exact weights to `device`, and the source of each of its parameters."""
    bare = T5(network.architecture)  # Without what a trainer has attached to the network's modules.
    if network.lora:
        attach_adapters(bare, network.lora)
    deferred = meta_copy(bare.share_weights(network))
    sources: dict[Tensor, Tensor] = dict(zip(deferred.parameters(), bare.parameters()))
    for parameter, source in sources.items():
        set_fetch(parameter, functools.partial(_fetch_to, device, source))
    return deferred, sources


def _fetch_to(device: torch.device, source: Tensor) -> Tensor:
    return value_of(source).to(device)


def _is_placed(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype and is_on(tensor, device)


def is_on(tensor: Tensor, device: torch.device) -> bool:
    """Whether it is on `device`, for which "cuda" means the current GPU."""
    is_current_gpu = device.type == "cuda" and device.index is None
    return tensor.device == (torch.device("cuda", torch.cuda.current_device()) if is_current_gpu else device)


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
