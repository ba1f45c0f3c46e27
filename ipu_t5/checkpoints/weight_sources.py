"""Loading a network from any source: a Transformers folder, an adapter, a Mesh checkpoint, or random weights."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Hashable, Mapping, Union

import torch
from torch import Tensor

from ipu_t5.checkpoints import lora_adapters, peft_format, tokenizer_files, weights
from ipu_t5.checkpoints.manager import Checkpoint
from ipu_t5.checkpoints.mesh.checkpoint import MeshCheckpoint
from ipu_t5.core.checks import PathLike
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.meta_tensors import meta_copy, set_fetch, value_of
from ipu_t5.core.seeds import derive_seed
from ipu_t5.core.setting_names import setting
from ipu_t5.models.architecture import Architecture
from ipu_t5.models.lora_adapters import merged
from ipu_t5.models.resizing import lengthen_tables
from ipu_t5.models.t5 import T5

WeightSource = Union[Checkpoint, Architecture]  # An architecture stands for its random initial weights.


def step_of(source: WeightSource) -> int:
    return source.step if isinstance(source, Checkpoint) else 0


def cache_key(source: WeightSource) -> Hashable:
    """A cache key, which changes when the source's weights do."""
    return source.fingerprint() if isinstance(source, Checkpoint) else source


def architecture_of(source: WeightSource) -> Architecture:
    """The source's architecture. For an adapter that is its base's, with any new embedding rows."""
    if isinstance(source, Architecture):
        return source
    if isinstance(source, MeshCheckpoint):
        return source.architecture()
    architecture = weights.read_architecture(_base_if_peft(source).folder)
    if not weights.is_peft(source.folder):
        return architecture
    size = peft_format.vocab_size(source.with_weights().folder, architecture.vocab_size)
    return dataclasses.replace(architecture, vocab_size=size)


def vocabulary_folder(source: Checkpoint) -> Path:
    """The folder with a checkpoint's tokenizer files. PEFT saves none with an adapter, so then it is the base's."""
    return source.folder if tokenizer_files.has_vocabulary(source.folder) else _base_if_peft(source).folder


def network_from_source(
    source: WeightSource, dropout_rate: float | None, seed: int, defer: bool = False, base: PathLike | None = None
) -> T5:
    """Loads or initializes the network.

    With `defer`, weights may be fetched later, for an estimator that can't hold them all. Mesh's never are. `base` is
    a second place to look for the weights that an adapter belongs to.
    """
    if isinstance(source, Architecture):
        return weights.random_network(source.with_dropout(dropout_rate), derive_seed(seed, "weights"), defer)
    if isinstance(source, MeshCheckpoint):
        return source.network(dropout_rate)
    source.state()  # Refuses a kind or format that this release doesn't know.
    source.with_weights()
    if weights.is_peft(source.folder):
        return peft_format.read_peft_adapter(source.folder, dropout_rate, defer)
    if weights.is_adapter(source.folder):
        return lora_adapters.read_adapter(source.folder, dropout_rate, defer, base)
    return weights.read_network(source.folder, dropout_rate, defer)


def weightless_network(source: WeightSource) -> T5:
    """The source's network from its config alone, for planning. Its parameters are deferred, and fetch as ones."""
    if isinstance(source, Checkpoint) and not isinstance(source, MeshCheckpoint):
        source.state()  # Refuses a kind or format that this release doesn't know.
        weights.check_has_decoder(_base_if_peft(source).folder)
    network = meta_copy(T5(architecture_of(source)))
    for parameter in network.parameters():
        set_fetch(parameter, functools.partial(torch.ones(()).expand, parameter.shape))
    return network


def write_weights(checkpoint: Path, network: T5, max_length: int) -> None:
    """Writes all that training changes: the whole network, or with LoRA just the adapters."""
    write = lora_adapters.write_adapter if network.lora else weights.write_network
    write(checkpoint, network, max_length)


def load_matching_weights(network: T5, checkpoint: Checkpoint) -> None:
    """Loads the weights that both have, and lists the others. The tables grow to a repaired checkpoint's size."""
    size = architecture_of(checkpoint).vocab_size
    if size > network.architecture.vocab_size and tokenizer_files.has_added_pieces(checkpoint.folder):
        lengthen_tables(network, size)
    untouched, unused = weights.copy_weights(network, tensors_of(checkpoint), checkpoint.folder)
    if untouched:
        log.warning(
            f"Not in {checkpoint.folder}, and so left as {setting('model_spec')} has them: {', '.join(untouched)}"
        )
    if unused:
        log.warning(f"In {checkpoint.folder} but not in this model, and so not loaded: {', '.join(unused)}")


def check_same_size(checkpoint: Checkpoint, wanted: Architecture) -> None:
    """Checks that a checkpoint has the `wanted` architecture, apart from rows for pieces that it added."""
    found = architecture_of(checkpoint)
    if found.vocab_size > wanted.vocab_size and tokenizer_files.has_added_pieces(checkpoint.folder):
        wanted = dataclasses.replace(wanted, vocab_size=found.vocab_size)
    if differences := found.differences(wanted):
        raise UserError(
            f"{checkpoint.folder} holds a model of another size than {setting('model_spec')} ({differences}). "
            f"Leave out {setting('model_spec')} to use that checkpoint, or use another folder."
        )


def _base_if_peft(source: Checkpoint) -> Checkpoint:
    return peft_format.base_checkpoint(source.folder) if weights.is_peft(source.folder) else source


def tensors_of(checkpoint: Checkpoint) -> Mapping[str, Tensor]:
    """A checkpoint's whole weights under our names, with any adapter merged in."""
    if isinstance(checkpoint, MeshCheckpoint):
        return checkpoint.tensors()
    if weights.is_adapter(checkpoint.folder):
        network = merged(network_from_source(checkpoint, None, seed=0, defer=True))
        return {name: value_of(parameter) for name, parameter in network.named_parameters()}
    return weights.read_weights(checkpoint.with_weights().folder)[1]
