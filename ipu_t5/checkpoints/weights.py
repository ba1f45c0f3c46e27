"""Reading and writing a network's weights and config, in the folder format of Transformers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import mmap
import pickle
import weakref
from pathlib import Path
from typing import Any, Callable, Collection, Iterator, Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from ipu_t5.core import versions
from ipu_t5.core.errors import NotFoundError, UserError, first_line
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.meta_tensors import deferred_tensor, meta_copy, set_fetch, value_of
from ipu_t5.core.setting_names import setting
from ipu_t5.models.architecture import KINDS, LORA, PLAIN, UNQUANTIZED, Architecture
from ipu_t5.models.lora_adapters import merged
from ipu_t5.models.t5 import T5

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
PEFT_CONFIG_FILE = "adapter_config.json"
PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_WEIGHT_FILES = (PEFT_WEIGHTS_FILE, "adapter_model.bin")
PEFT_FINGERPRINT_FILE = "base_fingerprint.json"  # Apart, since PEFT warns of any key that it doesn't know.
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
_START_ID = "decoder_start_token_id"
_HEADLESS_CLASSES = ("EncoderModel", "Classification", "ForQuestionAnswering")
# Weights in other libraries' formats, by the ends of their files' names.
_OTHER_FORMATS = {".gguf": "GGUF", ".onnx": "ONNX", ".msgpack": "Flax", ".h5": "TensorFlow"}
_TYPE_CODES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's `config.json`."""
    config = read_json(folder / CONFIG_FILE)
    if not isinstance(config, dict):
        raise UserError(f"{folder / CONFIG_FILE} isn't a JSON object. Restore it, or use another checkpoint.")
    return config


def read_architecture(folder: Path) -> Architecture:
    """What the folder's config describes. A start id that it lacks may be in the generation config."""
    config = read_config(folder)
    if config.get(_START_ID) is None and (folder / GENERATION_CONFIG_FILE).is_file():
        generation = read_json(folder / GENERATION_CONFIG_FILE)
        config[_START_ID] = generation.get(_START_ID) if isinstance(generation, dict) else None
    try:
        return Architecture.from_config(config)
    except UserError as error:
        raise UserError(f"Can't use {folder / CONFIG_FILE}. {error}") from None


def check_has_decoder(folder: Path) -> None:
    """Refuses a T5 that was saved as an encoder alone, or with a head that writes no text."""
    classes = read_config(folder).get("architectures")
    for name in classes if isinstance(classes, list) else ():
        if str(name).endswith(_HEADLESS_CLASSES):
            raise UserError(
                f"{folder / CONFIG_FILE} describes a {name}, which writes no text. To start from the weights that fit, "
                f"pass a local folder with them as {setting('init_checkpoint')}, with a whole {setting('model_spec')}."
            )


def read_model_type(folder: Path) -> str:
    """One of `KINDS`, as the folder's config declares it."""
    declared = read_config(folder).get("model_type") if (folder / CONFIG_FILE).is_file() else None
    return declared if declared in KINDS else PLAIN


def is_peft(folder: Path) -> bool:
    """Whether the folder holds an adapter in PEFT's format."""
    return holds_peft_adapter(lambda name: (folder / name).is_file(), folder)


def holds_peft_adapter(has_file: Callable[[str], bool], place: object) -> bool:
    """As `is_peft`, for any `place` that has files. Many adapters come with a copy of their base's config."""
    if not has_file(PEFT_CONFIG_FILE):
        return False
    is_whole = has_file(CONFIG_FILE) and any(map(has_file, WEIGHT_FILES))
    if is_whole and any(map(has_file, PEFT_WEIGHT_FILES)):
        raise UserError(
            f"{place} has both whole weights and a PEFT adapter, which may or may not be merged into them. "
            f"Give a folder without {PEFT_CONFIG_FILE} for the whole weights, or without {CONFIG_FILE} for the adapter."
        )
    return not is_whole


def is_adapter(folder: Path) -> bool:
    """Whether it holds only an addition to another model's weights, in our format or in PEFT's."""
    return is_peft(folder) or read_model_type(folder) == LORA


def weight_file(folder: Path) -> Path:
    """The folder's file of weights, or the index of its shards."""
    names = PEFT_WEIGHT_FILES if is_peft(folder) else whole_weight_files(folder)
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise no_weights_error(folder, names[0], [path.name for path in folder.glob("*")])


def whole_weight_files(folder: Path) -> tuple[str, ...]:
    """The names that the weights of a folder with a `config.json` may have, best first."""
    own = FILE_OF_KIND.get(read_model_type(folder))
    return (own,) if own else WEIGHT_FILES


def no_weights_error(place: object, missing: str, files: Collection[str]) -> NotFoundError:
    """The error for a folder or repository that has these `files`, and lacks one that a model needs."""
    formats = sorted({kind for end, kind in _OTHER_FORMATS.items() for name in files if name.endswith(end)})
    if not formats:
        return NotFoundError(f"{place} has no {missing}. Copy the whole model folder, or use another checkpoint.")
    return NotFoundError(
        f"{place} has no {missing}, and ipu_t5 doesn't read its {' or '.join(formats)} weights. "
        "Use the PyTorch model that they were converted from or to."
    )


def shard_names(path: Path) -> list[str]:
    """The files that hold the tensors of one of `WEIGHT_FILES`."""
    if path.suffix != ".json":
        return [path.name]
    index = read_json(path)
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(shards, dict) and all(isinstance(x, str) and x == Path(x).name for x in shards.values())):
        raise UserError(f"{path} has no weight_map of the files beside it. Restore it, or use another checkpoint.")
    return sorted(set(shards.values()))


def read_weights(folder: Path, defer: bool = False) -> tuple[Architecture, dict[str, Tensor]]:
    """Returns the tensors under the names of `T5.named_parameters`, and the architecture that they bear out."""
    config = read_config(folder)
    architecture = read_architecture(folder)
    tensors: dict[str, Tensor] = {}
    for name in shard_names(weight_file(folder)):
        tensors.update((_deferred_tensors if defer else read_tensors)(folder / name))
    for name, tensor in tensors.items():
        if name.endswith("weight") and tensor.dtype not in _TYPE_CODES:
            raise UserError(f"{folder} has quantized weights: its {name} is {tensor.dtype}. {UNQUANTIZED}")
    tensors.pop(_NEVER_USED, None)
    for name in _EMBEDDING_COPIES:  # MADLAD-400 has its table under the decoder's name alone.
        if (copy := tensors.pop(name, None)) is not None and not _same(tensors.setdefault(_EMBEDDING, copy), copy):
            raise UserError(
                f"{folder} has several embedding tables that differ, such as {name}, and a T5 here has one. "
                "Run this model with Transformers."
            )

    # Only a config from Transformers 4 is believed when it says "untied". Otherwise the tensors decide.
    declared_untied = not config.get("tie_word_embeddings", True) and "scale_decoder_outputs" not in config
    tied = not declared_untied
    if tied and _HEAD in tensors:
        tensors.setdefault(_EMBEDDING, tensors[_HEAD])  # A tied table may have been saved under either name.
        tied = _same(tensors[_HEAD], tensors[_EMBEDDING])
    if tied:
        tensors.pop(_HEAD, None)
    _check_sizes(folder, architecture, tensors)
    return dataclasses.replace(architecture, tie_word_embeddings=tied), tensors


def _same(first: Tensor, second: Tensor) -> bool:
    return first is second or torch.equal(value_of(first), value_of(second).to(first.dtype))


def _check_sizes(folder: Path, architecture: Architecture, tensors: Mapping[str, Tensor]) -> None:
    """Compares the config's widths with the tensors', before a network of that size takes any memory."""
    a = architecture
    expected = {
        _EMBEDDING: (a.vocab_size, a.d_model),
        "encoder.block.0.layer.0.SelfAttention.q.weight": (a.d_attention, a.d_model),
        "encoder.block.0.layer.1.DenseReluDense.wo.weight": (a.d_model, a.d_ff),
    }
    for name, shape in expected.items():
        if name in tensors and tensors[name].shape != shape:
            raise UserError(
                f"{folder / CONFIG_FILE} describes a model of another size than its weights: {name} would be "
                f"{list(shape)}, and is {list(tensors[name].shape)}. Restore the config that was saved with them."
            )


def check_can_open(path: Path) -> None:
    """Refuses a pickle, or an index of pickles, where torch can't open one safely."""
    if path.name.endswith((".bin", ".bin.index.json")) and not versions.TORCH_LOADS_PICKLES_SAFELY:
        raise UserError(
            f"{path} is a pickle, which torch {torch.__version__} can't open safely. "
            "Convert it with `ipu-t5 export` on a machine with torch 2.6 or later."
        )


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Reads a safetensors file, or a pickle where torch can open one safely."""
    check_can_open(path)
    with _reading(path):
        if path.suffix == ".bin":
            return torch.load(path, map_location="cpu", weights_only=True)
        return safetensors.torch.load_file(path)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, safetensors.SafetensorError) as error:
        raise UserError(f"Can't read {path} ({first_line(error)}). Restore it, or use another checkpoint.") from None


def _deferred_tensors(path: Path) -> dict[str, Tensor]:
    """As `read_tensors`, but a safetensors file's floats are deferred. It stays open while any of them lives."""
    if path.suffix == ".bin":
        return read_tensors(path)
    dtypes = {code: dtype for dtype, code in _TYPE_CODES.items()}
    tensors = {}
    with _reading(path), safetensors.safe_open(path, "pt") as checked:
        file = _SafetensorsFile(path)
        for name in checked.keys():  # noqa: SIM118
            shape, dtype = file.header[name]["shape"], dtypes.get(file.header[name]["dtype"])
            if dtype is None or 0 in shape:
                tensors[name] = checked.get_tensor(name)
            else:
                tensors[name] = deferred_tensor(shape, dtype, functools.partial(file.map, name, dtype))
    return tensors


class _SafetensorsFile:
    """Maps one tensor at a time. safetensors maps a whole file, and then all that has been read stays in memory."""

    def __init__(self, path: Path):
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self.header = json.loads(self._file.read(int.from_bytes(self._file.read(8), "little")))
        self._data_start = self._file.tell()

    def map(self, name: str, dtype: torch.dtype) -> Tensor:
        start, end = (self._data_start + offset for offset in self.header[name]["data_offsets"])
        skipped = start % mmap.ALLOCATIONGRANULARITY
        memory = mmap.mmap(self._file.fileno(), end - start + skipped, access=mmap.ACCESS_COPY, offset=start - skipped)
        return torch.frombuffer(memory, dtype=dtype, offset=skipped).view(self.header[name]["shape"])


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
    on_host = {name: value_of(tensor).cpu().contiguous() for name, tensor in tensors.items()}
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
                set_fetch(parameter, functools.partial(value_of, tensors[name]))
            else:
                parameter.copy_(tensors[name])
    return [name for name in parameters if name not in tensors], [name for name in tensors if name not in parameters]


def read_network(folder: Path, dropout_rate: float | None = None, defer: bool = False) -> T5:
    """Loads a whole network. With `defer`, the weights stay in their files, and only what is used is read."""
    check_has_decoder(folder)
    return network_of(*read_weights(folder, defer), folder, dropout_rate, defer)


def network_of(
    architecture: Architecture, tensors: Mapping[str, Tensor], folder: Path, dropout_rate: float | None, defer: bool
) -> T5:
    """The network that has just these tensors, which are from `folder`."""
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
