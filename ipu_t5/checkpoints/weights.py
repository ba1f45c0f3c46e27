"""Reading and writing a network's weights and config, in the folder format of Transformers."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import json
import pickle
from pathlib import Path
from typing import Any, Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from ipu_t5.core import versions
from ipu_t5.core.errors import NotFoundError, UserError, first_line
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.meta_tensors import meta_copy, set_fetch, value_of
from ipu_t5.core.setting_names import setting
from ipu_t5.models.architecture import KINDS, LORA, PLAIN, Architecture
from ipu_t5.models.lora_adapters import merged
from ipu_t5.models.t5 import T5

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
PEFT_CONFIG_FILE = "adapter_config.json"
PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
# Transformers' T5 classes load any model.safetensors, whatever the config says, and make up the weights that it lacks.
FILE_OF_KIND = {kind: f"{kind}.safetensors" for kind in KINDS if kind != PLAIN}
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    *FILE_OF_KIND.values(),
)

_EMBEDDING = "shared.weight"
_HEAD = "lm_head.weight"
_EMBEDDING_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_NEVER_USED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"  # In the first T5 uploads.
_TYPE_CODES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def read_architecture(folder: Path) -> Architecture:
    return Architecture.from_config(read_json(folder / CONFIG_FILE))


def read_model_type(folder: Path) -> str:
    """One of `KINDS`, as the folder's config declares it."""
    declared = read_json(folder / CONFIG_FILE).get("model_type") if (folder / CONFIG_FILE).is_file() else None
    return declared if declared in KINDS else PLAIN


def is_peft(folder: Path) -> bool:
    """Whether the folder holds an adapter in PEFT's format."""
    return (folder / PEFT_CONFIG_FILE).is_file() and not (folder / CONFIG_FILE).is_file()


def is_adapter(folder: Path) -> bool:
    """Whether it holds only an addition to another model's weights, in our format or in PEFT's."""
    return is_peft(folder) or read_model_type(folder) == LORA


def weight_file(folder: Path) -> Path:
    """The folder's file of weights, or the index of its shards."""
    own = PEFT_WEIGHTS_FILE if is_peft(folder) else FILE_OF_KIND.get(read_model_type(folder))
    names = [own] if own else WEIGHT_FILES
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise NotFoundError(f"{folder} has no {names[0]}. Copy the whole model folder, or use another checkpoint.")


def shard_names(path: Path) -> list[str]:
    """The files that hold the tensors of one of `WEIGHT_FILES`."""
    return sorted(set(read_json(path)["weight_map"].values())) if path.suffix == ".json" else [path.name]


def read_weights(folder: Path) -> tuple[Architecture, dict[str, Tensor]]:
    """Returns the tensors under the names of `T5.named_parameters`, and the architecture that they bear out."""
    config = read_json(folder / CONFIG_FILE)
    architecture = Architecture.from_config(config)
    tensors: dict[str, Tensor] = {}
    for name in shard_names(weight_file(folder)):
        tensors.update(read_tensors(folder / name))
    tensors.pop(_NEVER_USED, None)
    for name in _EMBEDDING_COPIES:
        if name in tensors:
            tensors.setdefault(_EMBEDDING, tensors.pop(name))

    # Only a config from Transformers 4 is believed when it says "untied". Otherwise the tensors decide.
    declared_untied = not config.get("tie_word_embeddings", True) and "scale_decoder_outputs" not in config
    tied = not declared_untied
    if tied and _HEAD in tensors:
        tensors.setdefault(_EMBEDDING, tensors[_HEAD])  # A tied table may have been saved under either name.
        tied = torch.equal(tensors[_HEAD], tensors[_EMBEDDING])
    if tied:
        tensors.pop(_HEAD, None)
    return dataclasses.replace(architecture, tie_word_embeddings=tied), tensors


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Reads a safetensors file, or a pickle where torch can open one safely."""
    if path.suffix == ".bin" and not versions.TORCH_LOADS_PICKLES_SAFELY:
        raise UserError(
            f"{path} is a pickle, which torch {torch.__version__} can't open safely. "
            "Convert it with `ipu-t5 export` on a machine with torch 2.6 or later."
        )
    try:
        if path.suffix == ".bin":
            return torch.load(path, map_location="cpu", weights_only=True)
        return safetensors.torch.load_file(path)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, safetensors.SafetensorError) as error:
        raise UserError(f"Can't read {path} ({first_line(error)}). Restore it, or use another checkpoint.") from None


def digest_of(tensors: Mapping[str, Tensor]) -> str:
    """A hash of the tensors' names, shapes and values, whatever their type and device."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{list(tensors[name].shape)}".encode())
        digest.update(value_of(tensors[name]).cpu().float().contiguous().numpy().data)
    return f"sha256:{digest.hexdigest()}"


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Writes a safetensors file. Deferred (meta) tensors are fetched one at a time."""
    if any(tensor.is_meta for tensor in tensors.values()):
        _write_one_at_a_time(path, tensors)
        return
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(on_host, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, and would lock colleagues out.


def _write_one_at_a_time(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Writes safetensors' format (a length, a JSON header, raw bytes), whose own writer needs all values at once."""
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # Keeps each one aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in widest_first:
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": _TYPE_CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in widest_first:
            file.write(value_of(tensor).to("cpu", tensor.dtype).reshape(-1).view(torch.uint8).numpy().data)


def copy_weights(network: T5, tensors: Mapping[str, Tensor], source: Path) -> tuple[list[str], list[str]]:
    """Loads the tensors that both sides have. Returns the names only in the network, and those only in `tensors`."""
    parameters = dict(network.named_parameters())
    with torch.no_grad():
        for name, parameter in parameters.items():
            if name not in tensors:
                continue
            if tensors[name].shape != parameter.shape:
                raise UserError(
                    f"{source} holds a model of another size: its {name} is {list(tensors[name].shape)}, and "
                    f"this model's is {list(parameter.shape)}. Use a checkpoint and a configuration of one size."
                )
            if parameter.is_meta:
                set_fetch(parameter, tensors[name].detach)
            else:
                parameter.copy_(tensors[name])
    return [name for name in parameters if name not in tensors], [name for name in tensors if name not in parameters]


def read_network(folder: Path, dropout_rate: float | None = None, defer: bool = False) -> T5:
    """Loads a whole network. With `defer`, the weights stay in memory-mapped files, and only what is used is read."""
    architecture, tensors = read_weights(folder)
    network = T5(architecture.with_dropout(dropout_rate))
    network = meta_copy(network) if defer else network
    missing, unknown = copy_weights(network, tensors, folder)
    if missing or unknown:
        problem = f"lacks {len(missing)} weights" if missing else f"has {len(unknown)} weights too many"
        raise UserError(
            f"{folder} {problem} for its {CONFIG_FILE}, such as {(missing or unknown)[0]}. "
            f"To load just those that fit, pass it as {setting('init_checkpoint')}, "
            f"together with a {setting('model_spec')}."
        )
    return network


def random_network(architecture: Architecture, seed: int, defer: bool = False) -> T5:
    """A network with random weights. With `defer`, each keeps only its generator's state, and is drawn when needed."""
    if not defer:
        return T5.random(architecture, seed)
    network = meta_copy(T5(architecture))
    state = torch.Generator().manual_seed(seed).get_state()
    for owner, names in itertools.groupby(dict(network.named_parameters()), key=lambda name: name.rpartition(".")[0]):
        layer = meta_copy(network.get_submodule(owner))
        leaves = [name.rpartition(".")[2] for name in names]
        for leaf in leaves:
            set_fetch(network.get_parameter(f"{owner}.{leaf}"), functools.partial(_draw, layer, leaf, state.clone()))
        _draw(layer, leaves[0], state, advance=True)
    return network


def _draw(layer: Any, name: str, state: Tensor, advance: bool = False) -> Tensor:
    """One of a layer's initial weights, from a generator's `state`."""
    layer = meta_copy(layer)
    for leaf, parameter in list(layer.named_parameters(recurse=False)):
        setattr(layer, leaf, nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype)))
    generator = torch.Generator().set_state(state)
    layer.initialize(generator)
    if advance:
        state.copy_(generator.get_state())
    return getattr(layer, name).detach()


def write_network(folder: Path, network: T5, max_length: int) -> None:
    """Writes whole weights, with any adapters merged into them."""
    architecture = network.architecture
    tensors: dict[str, Tensor] = dict(merged(network).named_parameters())
    if architecture.tie_word_embeddings and not architecture.scale_decoder_outputs:
        table = tensors[_EMBEDDING]  # Transformers 4 can't tie a head without scaling it.
        tensors[_HEAD] = table if table.is_meta else table.detach().clone()
    write_tensors(folder / FILE_OF_KIND.get(architecture.kind, WEIGHT_FILES[0]), tensors)
    write_json(folder / CONFIG_FILE, architecture.to_config())
    write_generation_config(folder, architecture, max_length)


def write_generation_config(folder: Path, architecture: Architecture, max_length: int) -> None:
    """Writes the special ids and the length that Transformers' `generate` needs."""
    # Transformers counts the start token, and would otherwise stop at 20.
    write_json(folder / GENERATION_CONFIG_FILE, {**architecture.special_ids, "max_length": max_length + 1})
