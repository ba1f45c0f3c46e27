"""The variables in a TensorFlow checkpoint: `<prefix>.index`, and the shards `<prefix>.data-*` that it points into."""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ipu_t5.core.errors import NotFoundError, UserError, first_line

_REMEDY = "Copy it again, or use another checkpoint."

_BLOCK = re.compile(r"(encoder|decoder)/block_(\d+)/layer_(\d+)/(.+)")
_OUR_BLOCK = re.compile(r"(encoder|decoder)\.block\.(\d+)\.layer\.(\d+)\.(.+)\.weight")

# Ours, and then each of Mesh's spellings.
_IN_A_BLOCK = {
    "layer_norm": ("layer_norm/scale", "rms_norm/scale"),
    "SelfAttention.relative_attention_bias": ("SelfAttention/relative_attention_bias",),
    **{f"{kind}.{part}": (f"{kind}/{part}",) for kind in ("SelfAttention", "EncDecAttention") for part in "qkvo"},
    **{f"DenseReluDense.{part}": (f"DenseReluDense/{part}/kernel",) for part in ("wi", "wi_0", "wi_1", "wo")},
}
_OUTSIDE_BLOCKS = {
    "shared.weight": ("shared/embedding",),
    "lm_head.weight": ("decoder/logits/kernel",),
    "encoder.final_layer_norm.weight": ("encoder/final_layer_norm/scale", "encoder/rms_norm/scale"),
    "decoder.final_layer_norm.weight": ("decoder/final_layer_norm/scale", "decoder/rms_norm/scale"),
}
_OUR_NAMES = {theirs: ours for ours, spellings in {**_IN_A_BLOCK, **_OUTSIDE_BLOCKS}.items() for theirs in spellings}


def index_file(prefix: Path) -> Path:
    return Path(f"{prefix}.index")


class Variables:
    """A reader of one checkpoint's variables, whose errors name the file at fault."""

    def __init__(self, prefix: Path):
        from ipu_t5.core.tensorflow import tf  # Takes seconds to load.

        self._prefix = prefix
        self._tf = tf
        self._failures = (tf.errors.OpError, RuntimeError, IndexError, ValueError)
        try:
            self._reader = tf.compat.v1.train.NewCheckpointReader(str(prefix))
            self.shapes: dict[str, list[int]] = self._reader.get_variable_to_shape_map()
        except self._failures as error:
            raise UserError(f"{index_file(prefix)} is cut short or damaged ({first_line(error)}). {_REMEDY}") from None

    def read(self, name: str) -> np.ndarray:
        try:
            return self._reader.get_tensor(name)
        except self._failures as error:
            shard = self._shard_of(name)
            if not shard.exists():
                raise NotFoundError(f"{shard} is missing, and it holds {name}. {_REMEDY}") from None
            raise UserError(
                f"{shard} is cut short or damaged: {name} can't be read from it ({first_line(error)}). {_REMEDY}"
            ) from None

    def tensor(self, name: str) -> Tensor:
        return torch.from_numpy(np.array(self.read(name), np.float32))  # torch rejects numpy's bfloat16.

    def _shard_of(self, name: str) -> Path:
        """The shard that holds a variable. TensorFlow names only an absent one, so this asks a copy of the index."""
        with tempfile.TemporaryDirectory() as folder:
            shutil.copyfile(index_file(self._prefix), Path(folder, "alone.index"))
            try:
                self._tf.compat.v1.train.NewCheckpointReader(str(Path(folder, "alone"))).get_tensor(name)
            except self._failures as error:
                if match := re.search(r"\.data-\d+-of-\d+", str(error)):
                    return Path(f"{self._prefix}{match[0]}")
        return index_file(self._prefix)


def parameter_name(variable: str) -> str:
    """Our name for one of Mesh's variables. One that a T5 doesn't have keeps its own."""
    match = _BLOCK.fullmatch(variable)
    if match and match[4] in _OUR_NAMES:
        return f"{match[1]}.block.{int(match[2])}.layer.{int(match[3])}.{_OUR_NAMES[match[4]]}.weight"
    return _OUR_NAMES.get(variable, variable)


def variable_names(parameter: str) -> list[str]:
    """Each of Mesh's spellings of one of our parameters."""
    match = _OUR_BLOCK.fullmatch(parameter)
    if not match or match[4] not in _IN_A_BLOCK:
        return list(_OUTSIDE_BLOCKS.get(parameter, [parameter]))
    return [f"{match[1]}/block_{int(match[2]):03}/layer_{int(match[3]):03}/{tail}" for tail in _IN_A_BLOCK[match[4]]]


def is_transposed(variable: str) -> bool:
    """Whether Mesh's matrix is [inputs, outputs], the reverse of ours. Embeddings are [vocabulary, d_model] in both."""
    return variable != "shared/embedding"
