"""A LoRA adapter, in the folder format of PEFT. Nothing here imports that library."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import Any, Collection

import torch
from torch import Tensor

from ipu_t5.checkpoints import locate, lora_adapters, weights
from ipu_t5.checkpoints.manager import Checkpoint
from ipu_t5.checkpoints.mesh.checkpoint import MeshCheckpoint
from ipu_t5.checkpoints.weights import PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.logging import log
from ipu_t5.core.meta_tensors import value_of
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.models.architecture import PLAIN
from ipu_t5.models.lora_adapters import adapted_names, merged, projection_names, tunable_parameters, with_lora
from ipu_t5.models.t5 import T5
from ipu_t5.nn.lora import BaseWeights, LoRA

_FINGERPRINT_FILE = "base_fingerprint.json"  # Apart, since PEFT warns of any key that it doesn't know.
FILES = (PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE, _FINGERPRINT_FILE)

_PEFT_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_TOKENS_KEY = "trainable_token_indices"
_PEFT_ROWS = "base_model.model.{}.token_adapter.trainable_tokens_delta"  # They replace a table's, despite the name.
_WHOLE_HEAD = "base_model.model.lm_head.weight"
_STACK_EMBEDDINGS = ("encoder.embed_tokens", "decoder.embed_tokens")
# Any other setting that is switched on is a variant of LoRA, which would be computed wrongly here.
_SUPPORTED_KEYS = {
    "peft_type",
    "peft_version",
    "task_type",
    "auto_mapping",
    "inference_mode",
    "base_model_name_or_path",
    "revision",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "init_lora_weights",
    "bias",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "megatron_core",
    "qalora_group_size",
}
_REMEDY = "Merge it with PEFT's merge_and_unload, and give the folder that you save."


def peft_base(network: T5, source: object, folder: Path) -> str:
    """The base of a `network` that was read from `source`: a hub name, or a path from the export's `folder`.

    Refuses a network that PEFT can't run.
    """
    if network.base is None or not isinstance(source, Checkpoint):
        lora = advice(python="lora=ipu_t5.LoRA()", command_line="--lora_rank")
        raise UserError(f"This model has no adapter to export. Leave out {setting('adapter')}, or train with {lora}.")
    if network.architecture.kind != PLAIN:
        raise UserError(
            f"PEFT can't run CAE-T5's changes to the network. Leave out {setting('adapter')}, to export it merged."
        )
    place = network.base.name or str(lora_adapters.base_copy_folder(source.folder, network.base))
    if locate.hub_name(place):
        return place
    relative = Path(os.path.relpath(Path(place).resolve(), folder.resolve())).as_posix()
    return relative if relative.startswith("../") else f"./{relative}"  # So that it can't pass for a hub name.


def write_peft_adapter(folder: Path, network: T5, place: str, max_length: int) -> None:
    """Writes `FILES`, and the defaults for decoding. `place` is the `peft_base`."""
    lora = network.lora
    base = network.base
    assert lora and base
    if place.startswith("."):
        log.info(f"The adapter's base is {place}, counting from its own folder. Move and share the two together.")
    tensors: dict[str, Tensor] = {
        "base_model.model.{}.lora_{}.weight".format(*name.split(".lora.")): parameter
        for name, parameter in tunable_parameters(network).items()
        if ".lora." in name
    }
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM",
        "inference_mode": True,
        "bias": "none",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "base_model_name_or_path": place,
        "target_modules": _target_modules(adapted_names(network), network),
    }
    if rows := _peft_rows(network):
        if "lm_head" in rows and network.architecture.vocab_size > len(network.lm_head.weight):
            # In making the tables longer, Transformers 5 replaces an untied head with the embeddings. So it goes whole.
            del rows["lm_head"]
            config["modules_to_save"] = ["lm_head"]
            tensors[_WHOLE_HEAD] = value_of(merged(network).lm_head.weight)
        config[_TOKENS_KEY] = {module: list(ids) for module, (ids, _) in rows.items()}
        tensors.update({_PEFT_ROWS.format(module): values for module, (_, values) in rows.items()})
    weights.write_tensors(folder / PEFT_WEIGHTS_FILE, tensors)
    write_json(folder / PEFT_CONFIG_FILE, config)
    write_json(folder / _FINGERPRINT_FILE, base.fingerprint)
    weights.write_generation_config(folder, network.architecture, max_length)


def min_vocab_size(folder: Path) -> int:
    """The rows that the embeddings must have, for the adapter's new ones."""
    return _new_ids(folder).stop


def base_checkpoint(folder: Path) -> Checkpoint:
    """Finds the whole model that a PEFT adapter names as its base."""
    name = _base_name(folder)
    remedy = f"Correct base_model_name_or_path in its {PEFT_CONFIG_FILE}."
    try:
        base = locate.locate_checkpoint(name)
    except NotFoundError:
        raise NotFoundError(f"{folder} is an adapter for {name}, which can't be found. {remedy}") from None
    if isinstance(base, MeshCheckpoint) or weights.is_adapter(base.folder):
        raise UserError(f"{folder} is an adapter for {name}, which isn't a whole Transformers model. {remedy}")
    return base


def read_peft_adapter(folder: Path, dropout_rate: float | None, defer: bool) -> T5:
    """Loads a PEFT adapter onto its base. Anything but plain LoRA is refused."""
    config = _read_config(folder)
    base = base_checkpoint(folder)
    peft_tensors = weights.read_tensors(weights.weight_file(folder))
    ids = _new_ids(folder)
    plain = weights.read_network(base.folder, dropout_rate, defer)
    rows = {}
    for module in config.get(_TOKENS_KEY) or ():
        if (values := peft_tensors.pop(_PEFT_ROWS.format(module), None)) is not None and module in plain.tables:
            rows[f"{module}{lora_adapters.NEW_ROWS}"] = values
    if ids and _WHOLE_HEAD in peft_tensors:
        rows[f"lm_head{lora_adapters.NEW_ROWS}"] = peft_tensors.pop(_WHOLE_HEAD)[ids.start : ids.stop]
    tensors = {}
    for name, tensor in peft_tensors.items():
        if not (parts := _PEFT_NAME.fullmatch(name)):
            raise UserError(f"{folder} holds more than LoRA's matrices, such as {name}. {_REMEDY}")
        tensors[f"{parts[1]}.lora.{parts[2]}"] = tensor
    targets = _target_modules({name.partition(".lora.")[0] for name in tensors}, plain)
    lora = LoRA(config.get("r", 8), config.get("lora_alpha", 8), config.get("lora_dropout", 0.0), targets)
    if config.get("use_rslora"):
        lora = LoRA(lora.rank, lora.alpha * math.sqrt(lora.rank), lora.dropout, targets)
    network = lora_adapters.load_adapter_tensors(
        with_lora(plain, lora), {**tensors, **rows}, ids.start if ids else None, folder
    )

    found = lora_adapters.fingerprint(network, dict(network.named_parameters()))
    if (folder / _FINGERPRINT_FILE).is_file() and read_json(folder / _FINGERPRINT_FILE) != found:
        raise UserError(
            f"{folder} was trained on other weights than those of {base.folder}. "
            f"Put its base back, or correct base_model_name_or_path in its {PEFT_CONFIG_FILE}."
        )
    network.base = BaseWeights(locate.hub_name(_base_name(folder)) or str(base.folder.absolute()), found)
    return network


def _base_name(folder: Path) -> str:
    """The base's hub name or path. Our relative paths count from `folder`, and PEFT's from the working folder."""
    name = _read_config(folder)["base_model_name_or_path"]
    is_ours = (folder / _FINGERPRINT_FILE).is_file()
    beside = folder / name
    is_beside = (is_ours and name.startswith(".")) or (beside.is_dir() and not Path(name).exists())
    return str(beside.resolve()) if is_beside else name


def _peft_rows(network: T5) -> dict[str, tuple[range, Tensor]]:
    """The new rows' ids and values, by Transformers' modules."""
    rows = {name: (range(own.start, own.stop), own.values()) for name, own in network.new_rows.items()}
    if not rows or network.architecture.tie_word_embeddings:
        return rows
    # Transformers 5 calls every head tied, and PEFT then ties the tables' new rows unless their ids differ. So each
    # stack's table is named, and the decoder's rows begin with one of the base's own.
    ids, values = rows["shared"]
    encoder, decoder = _STACK_EMBEDDINGS
    unchanged = value_of(network.shared.weight)[ids.start - 1 : ids.start].to(values)
    longer = range(ids.start - 1, ids.stop), torch.cat([unchanged, values])
    return {**rows, encoder: (ids, values.clone()), decoder: longer}


def _new_ids(folder: Path) -> range:
    """The token ids of the adapter's new embedding rows."""
    tokens = _read_config(folder).get(_TOKENS_KEY)
    listed = tokens and tokens["shared"]
    return range(listed[0], listed[-1] + 1) if listed else range(0)


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / PEFT_CONFIG_FILE
    config = read_json(path)
    if not isinstance(config, dict) or not isinstance(config.get("base_model_name_or_path"), str):
        raise UserError(f"{path} doesn't name a base model. Give it a base_model_name_or_path.")
    # PEFT has many ways to train rows, and only that of our own exports is understood.
    ours = (
        {_TOKENS_KEY, "modules_to_save"}
        if (folder / _FINGERPRINT_FILE).is_file() and config.get(_TOKENS_KEY)
        else set()
    )
    unsupported = [key for key, value in config.items() if value and key not in _SUPPORTED_KEYS | ours]
    if config.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if config.get("init_lora_weights", True) not in (True, False, "gaussian"):  # Others, like PiSSA, change the base.
        unsupported.append("init_lora_weights")
    if unsupported:
        raise UserError(f"{folder} isn't plain LoRA: it has {unsupported[0]}={config.get(unsupported[0])!r}. {_REMEDY}")
    return config


def _target_modules(names: Collection[str], network: T5) -> list[str]:
    """PEFT's `target_modules`: just the last parts of the names, if those choose no others."""
    ends = {name.rpartition(".")[2] for name in names}
    chosen = {name for name in projection_names(network) if name.rpartition(".")[2] in ends}
    return sorted(ends if chosen == set(names) else names)
