"""Saved models and `checkpoint-<step>` folders, laid out as by Transformers' `Trainer` but without its pickles.

A saved model is made to be shared, so this machine's absolute paths are kept out of it.
"""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers
from torch import Tensor, nn
from transformers.trainer_utils import get_last_checkpoint

from ipu_t5.checkpoints.manager import OPTIMIZER_FILE, CheckpointFolders
from ipu_t5.checkpoints.weights import (
    PEFT_CONFIG_FILE,
    WEIGHT_FILES,
    read_tensors,
    shard_names,
    weight_file,
    write_tensors,
)
from ipu_t5.core.checks import PathLike, local_path
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.logging import log
from ipu_t5.estimators.interface import TrainerState

TRAINER_STATE_FILE = "trainer_state.json"
ARGUMENTS_FILE = "training_args.json"
_OPTIMIZER_SETTINGS_FILE = "optimizer.json"

_CONFIG_FILES = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "ipu_config.json")
_PATH_KEYS = ("name_or_path", "_file", "_dir")  # By their endings, since a label or a token may look like a path.
_BASE_KEY = "base_model_name_or_path"


def checkpoint_folders(output_dir: str) -> CheckpointFolders:
    return CheckpointFolders(Path(output_dir), "checkpoint-")


def find_checkpoint(wanted: PathLike | bool | None, output_dir: str) -> Path | None:
    """The checkpoint to resume from. `wanted` is a folder, True for the latest, or false for none."""
    if not wanted:
        return None
    if wanted is True:
        if Path(output_dir).is_dir() and (latest := get_last_checkpoint(output_dir)):
            return Path(latest)
    elif (folder := local_path(wanted)).is_dir():
        return folder
    place = f"in {output_dir}" if wanted is True else f"at {wanted}"
    raise NotFoundError(f"There is no checkpoint {place}. Check the path, or leave out resume_from_checkpoint.")


def prune(folders: CheckpointFolders, limit: int, protected: list[Path]) -> None:
    """Applies `save_total_limit`. The `protected` checkpoints count towards it, but always stay."""
    resolved = {path.resolve() for path in protected}

    def is_protected(step: int) -> bool:
        return folders.path(step).resolve() in resolved

    def recency(step: int) -> float:  # By time and not by step, since an earlier run may have left later steps.
        return math.inf if is_protected(step) else folders.path(step).stat().st_mtime_ns

    folders.prune(limit, is_protected, order=recency)


def write_model(folder: Path, model: nn.Module) -> None:
    """Saves the model in its own way, if it has one, and unless it is Transformers' own, all its weights too."""
    if save_pretrained := getattr(model, "save_pretrained", None):
        save_pretrained(folder)
    if not isinstance(model, transformers.PreTrainedModel):
        safetensors.torch.save_model(model, str(folder / WEIGHT_FILES[0]))


def load_weights(folder: Path, model: nn.Module | transformers.PreTrainedModel) -> None:
    """Copies a folder's weights into the parameters that `model` has, which our network and the optimizer also hold."""
    tensors = {}
    for name in shard_names(weight_file(folder)):
        tensors.update(read_tensors(folder / name))
    if isinstance(model, transformers.PreTrainedModel) and tensors.keys() - model.state_dict().keys():
        # Transformers 5 writes some models under the names that Transformers 4 gave their weights.
        saved = type(model).from_pretrained(folder) if _same_kind(folder, model) else None
        tensors = tensors if saved is None else saved.state_dict()
    _check_fit(folder, model, tensors)
    model.load_state_dict(tensors, strict=False)


def write_optimizer(folder: Path, state: TrainerState) -> None:
    write_json(folder / _OPTIMIZER_SETTINGS_FILE, dict(state.settings))
    write_tensors(folder / OPTIMIZER_FILE, state.tensors)


def read_optimizer(folder: Path) -> TrainerState | None:
    """A checkpoint's optimizer state, or None, with a warning, if it has none of ours."""
    if not (folder / _OPTIMIZER_SETTINGS_FILE).exists():
        log.warning(
            f"{folder} has no optimizer state of IPUTrainer's. Training goes on from its weights with fresh state."
        )
        return None
    settings = read_json(folder / _OPTIMIZER_SETTINGS_FILE)
    if not isinstance(settings, dict) or "optimizer" not in settings:
        raise UserError(
            f"{folder / _OPTIMIZER_SETTINGS_FILE} names no optimizer. Restore it, or delete it for fresh state."
        )
    return TrainerState(settings, read_tensors(folder / OPTIMIZER_FILE))


def read_state(folder: Path) -> transformers.TrainerState:
    """A checkpoint's `TrainerState`, less other releases' fields. A folder of weights alone is at step 0."""
    state = transformers.TrainerState()
    if (folder / TRAINER_STATE_FILE).exists():
        values = read_json(folder / TRAINER_STATE_FILE)
        if not isinstance(values, dict) or not isinstance(values.get("global_step"), int):
            raise UserError(f"{folder / TRAINER_STATE_FILE} has no global_step. Restore it, or use another checkpoint.")
        vars(state).update({name: value for name, value in values.items() if name in vars(state)})
    if state.best_model_checkpoint:
        _find_best(state, folder)
    return state


def _find_best(state: transformers.TrainerState, folder: Path) -> None:
    """Finds the best checkpoint now, rather than at the end: the run may have moved, or its best been pruned."""
    recorded = Path(state.best_model_checkpoint)
    found = [path for path in (folder.parent / recorded.name, recorded) if path.is_dir()]
    state.best_model_checkpoint = str(found[0]) if found else None
    if not found:
        log.warning(f"The best checkpoint so far, {recorded}, is gone. The best will be chosen from those to come.")
        state.best_metric = None


def _same_kind(folder: Path, model: transformers.PreTrainedModel) -> bool:
    return read_json(folder / "config.json").get("model_type") == model.config.model_type


def _check_fit(folder: Path, model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Checks that `tensors` cover the model. It comes before loading, so that a refusal leaves the model as it was."""
    own = model.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in tensors if name in own and own[name].shape == tensors[name].shape}
    if missing := [name for name, parameter in model.named_parameters() if id(parameter) not in loaded]:
        raise UserError(f"{folder} has no {missing[0]} of this model's shape. Use a checkpoint of the same model.")


def is_absolute_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike)) and Path(value).is_absolute()


def shorten_paths(value: Any) -> Any:
    """The last part of an absolute path, or of each in a list. Any other value is left as it is."""
    if isinstance(value, list):
        return list(map(shorten_paths, value))
    return Path(value).name if is_absolute_path(value) else value


def drop_paths_from_configs(folder: Path) -> None:
    """Removes Transformers' notes of where a model and its tokenizer were loaded from. Loading needs neither."""
    for path in (folder / name for name in _CONFIG_FILES if (folder / name).exists()):
        values = read_json(path)
        if (kept := _without_paths(values)) != values:
            write_json(path, kept)


def make_adapters_relative(folder: Path) -> None:
    """Has each PEFT adapter name a local base by the path from its own folder, and PEFT's card by its name.

    A checkpoint's is left as PEFT wrote it, so that `from_pretrained` finds its base from any working folder.
    """
    for path in (*folder.glob(PEFT_CONFIG_FILE), *folder.glob(f"*/{PEFT_CONFIG_FILE}")):
        values = read_json(path)
        if _is_in_checkpoint(path, folder) or not is_absolute_path(base := values.get(_BASE_KEY)):
            continue
        relative = Path(os.path.relpath(base, path.parent)).as_posix()
        write_json(path, {**values, _BASE_KEY: relative})
        if (card := folder / "README.md").exists():
            card.write_text(card.read_text(encoding="utf-8").replace(base, shorten_paths(base)), encoding="utf-8")


def _is_in_checkpoint(path: Path, folder: Path) -> bool:
    """Whether an adapter's file is a checkpoint's. The folder of one that is being written has a prefix."""
    return any(re.search(r"checkpoint-\d+$", name) for name in (folder.name, path.parent.name))


def _without_paths(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {
        key: _without_paths(x) for key, x in values.items() if not (key.endswith(_PATH_KEYS) and is_absolute_path(x))
    }
