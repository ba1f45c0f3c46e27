"""`HfPyTorchModel.model`: a Transformers model that a script may change, kept in step with weights on disk."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Callable, Mapping

import torch
from torch import Tensor

from ipu_t5.checkpoints import tokenizer_files, weights
from ipu_t5.checkpoints.manager import Checkpoint
from ipu_t5.checkpoints.weight_sources import WeightSource, network_from_source
from ipu_t5.core.lengths import DEFAULT_LENGTH
from ipu_t5.models.lora_adapters import merged
from ipu_t5.models.t5 import T5


class EditableModel:
    """A Transformers model with the weights of `source`, and the means to find what a script has changed in it."""

    def __init__(self, source: WeightSource, device: str | None):
        import transformers

        self._folder = tempfile.TemporaryDirectory()  # Transformers may keep the file mapped.
        weights.write_network(Path(self._folder.name), load_network(source), DEFAULT_LENGTH)
        # Transformers 4 would load in the caller's default dtype. Transformers 5 takes the file's, and renamed this.
        dtype = {"torch_dtype": torch.float32} if transformers.__version__.startswith("4.") else {}
        self.module = transformers.AutoModelForSeq2SeqLM.from_pretrained(self._folder.name, **dtype).to(device)

    def load(self, source: WeightSource) -> None:
        self.module.load_state_dict(dict(load_network(source).named_parameters()), strict=False)  # The rest are tied.

    def edited(self, source: WeightSource) -> T5 | None:
        """`source` with the script's changes, or None if it has made none."""
        ours = load_network(source)
        theirs = self.module.state_dict()
        if has_weights(ours, theirs):
            return None
        weights.copy_weights(ours, theirs, Path("HfPyTorchModel.model"))
        return ours

    def variable_filter(self) -> Callable[[str], bool] | None:
        """Accepts the parameters that the script hasn't frozen. None if it has frozen none."""
        frozen = {name for name, parameter in self.module.named_parameters() if not parameter.requires_grad}
        return (lambda name: name not in frozen) if frozen else None


def load_network(source: WeightSource) -> T5:
    """Our network with these weights, LoRA merged in. Random weights are those that `Model` draws by default."""
    return merged(network_from_source(source, dropout_rate=None, seed=0))


def has_weights(ours: T5, tensors: Mapping[str, Tensor]) -> bool:
    """Whether `tensors` holds each of the network's parameters, exactly."""
    return all(name in tensors and torch.equal(own, tensors[name].to(own)) for name, own in ours.named_parameters())


def write_checkpoint(folder: Path, ours: T5, origin: WeightSource) -> None:
    """Writes a network, with the vocabulary of `origin` if that has one."""
    weights.write_network(folder, ours, DEFAULT_LENGTH)
    if isinstance(origin, Checkpoint) and (vocabulary := tokenizer_files.read_vocabulary(origin.folder)):
        tokenizer_files.write_vocabulary(folder, vocabulary)
