"""A LoRA adapter, in the folder format of PEFT. Nothing here imports that library."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, Collection

from ipu_t5.checkpoints import adapters, locate, weights
from ipu_t5.checkpoints.json_files import read_json, write_json
from ipu_t5.checkpoints.mesh.checkpoint import MeshCheckpoint
from ipu_t5.checkpoints.run import Checkpoint
from ipu_t5.checkpoints.weights import PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE
from ipu_t5.errors import NotFoundError, UserError
from ipu_t5.messages import log
from ipu_t5.network.adapters import adapted_names, projection_names, tunable, with_lora
from ipu_t5.network.architecture import PLAIN
from ipu_t5.network.lora import Base, LoRA
from ipu_t5.network.t5 import T5

_FINGERPRINT_FILE = "base_fingerprint.json"  # Apart, since PEFT warns of any key that it doesn't know.
FILES = (PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE, _FINGERPRINT_FILE)

_THEIR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# Any other setting that is switched on is a variant of LoRA, which would be computed wrongly here.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "base_model_name_or_path"),
    *("revision", "r", "lora_alpha", "lora_dropout", "use_rslora", "init_lora_weights", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "qalora_group_size"),
}
_REMEDY = "Merge it with PEFT's merge_and_unload, and give the folder that you save."


def peft_base(network: T5, source: object) -> str:
    """Where PEFT will find the base of a `network` that was read from `source`. Refuses one that PEFT can't run."""
    if network.base is None or not isinstance(source, Checkpoint):
        raise UserError("This model has no adapter to export. Leave out adapter, or train with lora=ipu_t5.LoRA().")
    if network.architecture.kind != PLAIN:
        raise UserError("PEFT can't run CAE-T5's changes to the network. Leave out adapter, to export it merged.")
    return network.base.name or str(adapters.kept_copy(source.folder, network.base))


def write_peft_adapter(folder: Path, network: T5, place: str, max_length: int) -> None:
    """Writes `FILES`, and the defaults for decoding. `place` is the `peft_base`."""
    lora, base = network.lora, network.base
    assert lora and base
    if not locate.hub_name(place):
        log.info(f"The adapter's base is {place}, a folder on this machine. Whoever uses the adapter needs it too.")
    tensors = {
        "base_model.model.{}.lora_{}.weight".format(*name.split(".lora.")): parameter
        for name, parameter in tunable(network).items()
    }
    config = {
        **{"peft_type": "LORA", "task_type": "SEQ_2_SEQ_LM", "inference_mode": True, "bias": "none"},
        **{"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout, "base_model_name_or_path": place},
        "target_modules": _briefly(adapted_names(network), network),
    }
    weights.write_tensors(folder / PEFT_WEIGHTS_FILE, tensors)
    write_json(folder / PEFT_CONFIG_FILE, config)
    write_json(folder / _FINGERPRINT_FILE, base.fingerprint)
    weights.write_generation_config(folder, max_length)


def base_checkpoint(folder: Path) -> Checkpoint:
    name = _read_config(folder)["base_model_name_or_path"]
    remedy = f"Correct base_model_name_or_path in its {PEFT_CONFIG_FILE}."
    try:
        base = locate.locate_checkpoint(name)
    except NotFoundError:
        raise NotFoundError(f"{folder} is an adapter for {name}, which can't be found. {remedy}") from None
    if isinstance(base, MeshCheckpoint) or weights.is_adapter(base.folder):
        raise UserError(f"{folder} is an adapter for {name}, which isn't a whole Transformers model. {remedy}")
    return base


def read_peft_adapter(folder: Path, dropout_rate: float | None, defer: bool) -> T5:
    config, base = _read_config(folder), base_checkpoint(folder)
    tensors = {}
    for name, tensor in weights.read_tensors(weights.weight_file(folder)).items():
        if not (parts := _THEIR_NAME.fullmatch(name)):
            raise UserError(f"{folder} holds more than LoRA's matrices, such as {name}. {_REMEDY}")
        tensors[f"{parts[1]}.lora.{parts[2]}"] = tensor
    plain = weights.read_network(base.folder, dropout_rate, defer)
    targets = _briefly({name.partition(".lora.")[0] for name in tensors}, plain)
    lora = LoRA(config.get("r", 8), config.get("lora_alpha", 8), config.get("lora_dropout", 0.0), targets)
    if config.get("use_rslora"):
        lora = LoRA(lora.rank, lora.alpha * math.sqrt(lora.rank), lora.dropout, targets)
    network = with_lora(plain, lora)
    adapters.load_tunable(network, tensors, folder)

    found = adapters.fingerprint(network, dict(network.named_parameters()))
    if (folder / _FINGERPRINT_FILE).is_file() and read_json(folder / _FINGERPRINT_FILE) != found:
        raise UserError(
            f"{folder} was trained on other weights than those of {base.folder}. "
            f"Put its base back, or correct base_model_name_or_path in its {PEFT_CONFIG_FILE}."
        )
    network.base = Base(locate.hub_name(config["base_model_name_or_path"]) or str(base.folder.absolute()), found)
    return network


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / PEFT_CONFIG_FILE
    config = read_json(path)
    if not isinstance(config, dict) or not isinstance(config.get("base_model_name_or_path"), str):
        raise UserError(f"{path} doesn't name a base model. Give it a base_model_name_or_path.")
    foreign = [key for key, value in config.items() if value and key not in _UNDERSTOOD]
    foreign += ["peft_type"] * (config.get("peft_type") != "LORA")
    # The others, such as PiSSA, change the base too.
    foreign += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in (True, False, "gaussian"))
    if foreign:
        raise UserError(f"{folder} isn't plain LoRA: it has {foreign[0]}={config.get(foreign[0])!r}. {_REMEDY}")
    return config


def _briefly(names: Collection[str], network: T5) -> list[str]:
    """Just the last parts of the names, if those choose no others."""
    ends = {name.rpartition(".")[2] for name in names}
    chosen = {name for name in projection_names(network) if name.rpartition(".")[2] in ends}
    return sorted(ends if chosen == set(names) else names)
