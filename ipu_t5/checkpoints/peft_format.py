"""A LoRA adapter, in the folder format of PEFT. Nothing here imports that library."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import re
from pathlib import Path
from typing import Any, Collection, Mapping

import torch
from torch import Tensor

from ipu_t5.checkpoints import locate, lora_adapters, weights
from ipu_t5.checkpoints.manager import Checkpoint
from ipu_t5.checkpoints.mesh.checkpoint import MeshCheckpoint
from ipu_t5.checkpoints.weights import PEFT_CONFIG_FILE, PEFT_FINGERPRINT_FILE, PEFT_WEIGHT_FILES, PEFT_WEIGHTS_FILE
from ipu_t5.core import hub
from ipu_t5.core.checks import check_type
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.logging import log
from ipu_t5.core.meta_tensors import value_of
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.models.architecture import PLAIN, Architecture
from ipu_t5.models.lora_adapters import adapted_names, merged, projection_names, tunable_parameters, with_lora
from ipu_t5.models.t5 import T5
from ipu_t5.nn.lora import LoRA

FILES = (PEFT_CONFIG_FILE, *PEFT_WEIGHT_FILES, PEFT_FINGERPRINT_FILE)

_PEFT_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_TOKENS_KEY = "trainable_token_indices"
_PEFT_ROWS = "base_model.model.{}.token_adapter.trainable_tokens_delta"  # They replace a table's, despite the name.
_WHOLE_HEAD = "base_model.model.lm_head.weight"
_PREFIX = "base_model.model."
# How PEFT's releases name a module that is saved whole, and the frozen one beside it.
_TRAINED_COPY = re.compile(r"\.(modules_to_save(\.default)?|base_layer)(?=\.weight$)")
_FROZEN_COPY = ".original_module"
_SHARED, _HEAD = "shared.weight", "lm_head.weight"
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
    "modules_to_save",
    "ensure_weight_tying",
    "megatron_core",
    "qalora_group_size",
}
_REMEDY = "Merge it with PEFT's merge_and_unload, and give the folder that you save."


def peft_base(network: T5, source: object, folder: Path, for_hub: bool = False) -> str:
    """The base of a `network` that was read from `source`: a hub name, or a path from the export's `folder`.

    Refuses a network that PEFT can't run.
    """
    if network.lora and network.base is None:
        raise UserError(f"This adapter replaces some of its base's weights. Leave out {setting('adapter')}.")
    if network.base is None or not isinstance(source, Checkpoint):
        lora = advice(python="lora=ipu_t5.LoRA()", command_line="--lora_rank")
        raise UserError(f"This model has no adapter to export. Leave out {setting('adapter')}, or train with {lora}.")
    if network.architecture.kind != PLAIN:
        raise UserError(
            f"PEFT can't run CAE-T5's changes to the network. Leave out {setting('adapter')}, to export it merged."
        )
    place = network.base.name or str(lora_adapters.base_copy_folder(source.folder, network.base))
    if network.base.commit or locate.hub_name(place):
        return place
    if for_hub:
        raise UserError(
            f"This adapter's base is a local folder, which nobody could load from the hub. Leave out "
            f"{setting('adapter')} to push it merged, or train on a base that is on the hub."
        )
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
        **({"revision": base.commit} if base.commit else {}),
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
    write_json(folder / PEFT_FINGERPRINT_FILE, base.fingerprint)
    weights.write_generation_config(folder, network.architecture, max_length)


def vocab_size(folder: Path, base_size: int) -> int:
    """The rows of the embedding table, once the adapter has added to its base's or replaced it."""
    if ids := _new_ids(folder):
        return max(base_size, ids.stop)
    path = weights.weight_file(folder)
    return _saved_rows(path, path.stat().st_mtime_ns) or base_size


@functools.lru_cache(maxsize=16)
def _saved_rows(path: Path, version: int) -> int | None:
    """The rows of the tables that an adapter's file holds whole, if any. `version` only keys the cache."""
    tables = _whole_modules(weights.read_tensors(path))
    names = (_SHARED, _HEAD, *(f"{name}.weight" for name in _STACK_EMBEDDINGS))
    return next((len(tables[name]) for name in names if name in tables), None)


def base_checkpoint(folder: Path) -> Checkpoint:
    """Finds the whole model that a PEFT adapter names as its base. It downloads no weights."""
    name = _base_name(folder)
    remedy = f"Correct base_model_name_or_path in its {PEFT_CONFIG_FILE}, in a copy if it is on the hub."
    try:
        base = locate.find_checkpoint(name)
    except NotFoundError as error:
        cause = f" {error}" if locate.hub_name(name) else ""
        raise NotFoundError(f"{folder} is an adapter for {name}, which can't be found. {remedy}{cause}") from None
    except UserError as error:
        raise UserError(f"{folder} is an adapter for {name}. {error} For another base: {remedy}") from None
    if isinstance(base, MeshCheckpoint) or weights.is_adapter(base.folder):
        raise UserError(f"{folder} is an adapter for {name}, which isn't a whole Transformers model. {remedy}")
    return base


def read_peft_adapter(folder: Path, dropout_rate: float | None, defer: bool) -> T5:
    """Loads a PEFT adapter onto its base: LoRA's matrices, and any modules that it holds whole."""
    base = base_checkpoint(folder)
    if not (folder / PEFT_FINGERPRINT_FILE).is_file():
        return _adapted(folder, base, dropout_rate, defer)
    wanted = read_json(folder / PEFT_FINGERPRINT_FILE)
    for version in lora_adapters.versions_of(_base_name(folder)):
        network = _adapted(folder, version, dropout_rate, defer)
        if network.base and network.base.fingerprint == wanted:
            return network
    raise UserError(
        f"{folder} was trained on other weights than those of {_base_name(folder)}. "
        f"Put its base back, or correct base_model_name_or_path in its {PEFT_CONFIG_FILE}."
    )


def _adapted(folder: Path, base: Checkpoint, dropout_rate: float | None, defer: bool) -> T5:
    config = _read_config(folder)
    saved = weights.read_tensors(weights.weight_file(folder))
    ids = _new_ids(folder)
    rows = {module: saved.pop(_PEFT_ROWS.format(module), None) for module in config.get(_TOKENS_KEY) or ()}
    if ids and _WHOLE_HEAD in saved:
        rows["lm_head"] = saved.pop(_WHOLE_HEAD)[ids.start : ids.stop]
    matrices = {
        f"{parts[1]}.lora.{parts[2]}": saved.pop(parts[0]) for parts in map(_PEFT_NAME.fullmatch, list(saved)) if parts
    }
    whole = _whole_modules(saved)
    _check_runnable(folder, matrices, whole)

    weights.check_has_decoder(base.folder)
    architecture, tensors = weights.read_weights(base.with_weights().folder)
    if whole:
        architecture = _replace_modules(folder, architecture, tensors, dict(whole), config.get("modules_to_save") or ())
    plain = weights.network_of(architecture, tensors, folder if whole else base.folder, dropout_rate, defer)
    targets = _target_modules({name.partition(".lora.")[0] for name in matrices}, plain)
    lora = dataclasses.replace(_lora(config), targets=targets)
    new_rows = {f"{name}{lora_adapters.NEW_ROWS}": x for name in plain.tables if (x := rows.get(name)) is not None}
    network = lora_adapters.load_adapter_tensors(
        with_lora(plain, lora), {**matrices, **new_rows}, ids.start if ids else None, folder
    )
    if not whole:  # Otherwise no folder has its frozen weights, and a run that trains it on keeps a copy.
        found = lora_adapters.fingerprint(network, dict(network.named_parameters()))
        network.base = lora_adapters.base_at(base, found, str(base.folder.absolute()))
    return network


def _whole_modules(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights that an adapter holds whole, by Transformers' names. A trained copy wins over a frozen one."""
    whole = {}
    for name in sorted(saved, key=lambda name: _FROZEN_COPY not in name):
        if not _PEFT_NAME.fullmatch(name):
            whole[_TRAINED_COPY.sub("", name.replace(_FROZEN_COPY, "").replace(_PREFIX, "", 1))] = saved[name]
    return whole


def _check_runnable(folder: Path, matrices: Collection[str], whole: Mapping[str, Tensor]) -> None:
    """Refuses what our network has no place for, before the base's weights are downloaded."""
    others = [name for name in whole if not name.endswith(".weight") or ".lora_" in name]
    if extra := [*others, *(name for name in matrices if name.startswith("lm_head."))]:
        raise UserError(f"{folder} holds more than LoRA for the layers' matrices, such as {extra[0]}. {_REMEDY}")
    encoder, decoder = (whole.get(f"{name}.weight") for name in _STACK_EMBEDDINGS)
    if encoder is not decoder and (encoder is None or decoder is None or not torch.equal(encoder, decoder)):
        raise UserError(
            f"{folder} has trained one embed_tokens for the encoder and another for the decoder, and a T5 here has one "
            "embedding table. Run this adapter with PEFT, or train it on with ipu_t5.trainer.IPUTrainer."
        )


def _replace_modules(
    folder: Path,
    architecture: Architecture,
    tensors: dict[str, Tensor],
    whole: dict[str, Tensor],
    modules_to_save: Collection[str],
) -> Architecture:
    """Puts an adapter's `whole` weights among its base's `tensors`, and returns their new architecture."""
    original = tensors[_SHARED]
    shared = whole.pop(_SHARED, original)
    if "shared" in modules_to_save and shared.shape == original.shape:
        shared = original  # The stacks have modules of their own, so PEFT's copy of this one is never run.
    table, _ = (whole.pop(f"{name}.weight", shared) for name in _STACK_EMBEDDINGS)
    head = whole.pop(_HEAD, tensors.pop(_HEAD, shared))
    if unknown := sorted(whole.keys() - tensors.keys()):
        raise UserError(f"{folder} holds {unknown[0]}, which its base has no place for. Run this adapter with PEFT.")
    if len(table) != len(head):
        raise UserError(
            f"{folder} makes the embedding table {len(table):,} rows long and the head {len(head):,}. "
            "Save it again with save_embedding_layers=True."
        )
    is_tied = architecture.tie_word_embeddings and torch.equal(table.float(), head.float())
    if architecture.scale_decoder_outputs and not is_tied:  # Transformers 4 would tie any head whose input is scaled.
        head = head.float() * architecture.d_model**-0.5
        architecture = dataclasses.replace(architecture, scale_decoder_outputs=False)
    tensors.update(whole, **{_SHARED: table}, **({} if is_tied else {_HEAD: head}))
    return dataclasses.replace(architecture, vocab_size=len(table), tie_word_embeddings=is_tied)


def _base_name(folder: Path) -> str:
    """The base's hub name or path. Our relative paths count from `folder`, and PEFT's from the working folder."""
    config = _read_config(folder)
    name = config["base_model_name_or_path"]
    is_ours = (folder / PEFT_FINGERPRINT_FILE).is_file()
    beside = folder / name
    is_beside = (is_ours and name.startswith(".")) or (beside.is_dir() and not Path(name).exists())
    if is_beside:
        return str(beside.resolve())
    return name if Path(name).exists() else locate.hub_name(hub.with_revision(name, config.get("revision"))) or name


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
    if not isinstance(config, dict) or not (isinstance(name := config.get("base_model_name_or_path"), str) and name):
        raise UserError(f"{path} doesn't name a base model. Give it a base_model_name_or_path.")
    # PEFT has many ways to train rows, and only that of our own exports is understood.
    ours = {_TOKENS_KEY} if (folder / PEFT_FINGERPRINT_FILE).is_file() else set()
    unsupported = [key for key, value in config.items() if value and key not in _SUPPORTED_KEYS | ours]
    if config.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if config.get("init_lora_weights", True) not in (True, False, "gaussian"):  # Others, like PiSSA, change the base.
        unsupported.append("init_lora_weights")
    if unsupported:
        raise UserError(f"{folder} isn't plain LoRA: it has {unsupported[0]}={config.get(unsupported[0])!r}. {_REMEDY}")
    try:
        _lora(config)
        for key, kind in {"modules_to_save": list, "revision": str, _TOKENS_KEY: dict}.items():
            if config.get(key) and not isinstance(config[key], kind):
                raise UserError(f"{key} must be a {kind.__name__}, not {config[key]!r:.40}.")
    except UserError as error:
        raise UserError(f"Can't use {path}. {error} Restore it, or use another adapter.") from None
    return config


def _lora(config: Mapping[str, Any]) -> LoRA:
    """The rank, scale and dropout in an adapter's config. Its tensors show the targets."""
    lora = LoRA(config.get("r", 8), config.get("lora_alpha", 8), config.get("lora_dropout", 0.0))
    is_stabilized = check_type("use_rslora", config.get("use_rslora") or False, bool)
    return dataclasses.replace(lora, alpha=lora.alpha * math.sqrt(lora.rank)) if is_stabilized else lora


def _target_modules(names: Collection[str], network: T5) -> list[str]:
    """PEFT's `target_modules`: just the last parts of the names, if those choose no others."""
    ends = {name.rpartition(".")[2] for name in names}
    chosen = {name for name in projection_names(network) if name.rpartition(".")[2] in ends}
    return sorted(ends if chosen == set(names) else names)
