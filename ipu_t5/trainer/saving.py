"""Models and `checkpoint-<step>` folders, laid out as Transformers' `Trainer` has them but without its pickles."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers
from torch import nn

from ipu_t5.checkpoints.manager import OPTIMIZER_FILE
from ipu_t5.checkpoints.weights import WEIGHT_FILES, read_tensors, shard_names, weight_file, write_tensors
from ipu_t5.core.atomic_files import atomic_delete
from ipu_t5.core.checks import local_path
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.logging import log
from ipu_t5.estimators.interface import TrainerState

STATE_FILE = "trainer_state.json"
ARGUMENTS_FILE = "training_args.json"
_SETTINGS_FILE = "optimizer.json"
_NAME = re.compile(r"checkpoint-(\d+)")


def checkpoints(output_dir: str) -> list[Path]:
    """By step."""
    found = [path for path in Path(output_dir).glob("checkpoint-*") if _NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def find_checkpoint(wanted: Any, output_dir: str) -> Path | None:
    """`wanted` is a folder, or True for the latest."""
    if not wanted:
        return None
    found = checkpoints(output_dir)[-1:] if wanted is True else [local_path(wanted)]
    if not found or not found[0].is_dir():
        place = f"in {output_dir}" if wanted is True else f"at {wanted}"
        raise NotFoundError(f"There is no checkpoint {place}. Check the path, or leave out resume_from_checkpoint.")
    return found[0]


def prune(output_dir: str, limit: int | None, spared: list[Path]) -> None:
    """Deletes the oldest checkpoints beyond `limit`. The `spared` count, but always stay."""
    found = sorted(checkpoints(output_dir), key=lambda path: path.stat().st_mtime_ns)
    kept = {path.resolve() for path in spared}
    for path in [path for path in found if path.resolve() not in kept][: max(0, len(found) - limit) if limit else 0]:
        atomic_delete(path)


def write_model(folder: Path, model: Any) -> None:
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    if not isinstance(model, transformers.PreTrainedModel):
        safetensors.torch.save_model(model, str(folder / WEIGHT_FILES[0]))


def load_weights(folder: Path, model: Any) -> None:
    """Copies them into the parameters that `model` has, which our network and the optimizer also hold."""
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
    write_json(folder / _SETTINGS_FILE, dict(state.settings))
    write_tensors(folder / OPTIMIZER_FILE, state.tensors)


def read_optimizer(folder: Path) -> TrainerState | None:
    if not (folder / _SETTINGS_FILE).exists():
        log.warning(
            f"{folder} has no optimizer state of IPUTrainer's. Training goes on from its weights with fresh state."
        )
        return None
    settings = read_json(folder / _SETTINGS_FILE)
    if not isinstance(settings, dict) or "optimizer" not in settings:
        raise UserError(f"{folder / _SETTINGS_FILE} names no optimizer. Restore it, or delete it for fresh state.")
    return TrainerState(settings, read_tensors(folder / OPTIMIZER_FILE))


def read_state(folder: Path) -> Any:
    """A folder of weights alone is at step 0. Fields from other releases of Transformers are dropped."""
    state = transformers.TrainerState()
    if (folder / STATE_FILE).exists():
        values = read_json(folder / STATE_FILE)
        if not isinstance(values, dict) or not isinstance(values.get("global_step"), int):
            raise UserError(f"{folder / STATE_FILE} has no global_step. Restore it, or use another checkpoint.")
        vars(state).update({name: value for name, value in values.items() if name in vars(state)})
    if state.best_model_checkpoint:
        _find_best(state, folder)
    return state


def _find_best(state: Any, folder: Path) -> None:
    """The run may have been moved or copied since, or its best pruned. Otherwise that would show only at the end."""
    recorded = Path(state.best_model_checkpoint)
    found = [path for path in (folder.parent / recorded.name, recorded) if path.is_dir()]
    state.best_model_checkpoint = str(found[0]) if found else None
    if not found:
        log.warning(f"The best checkpoint so far, {recorded}, is gone. The best will be chosen from those to come.")
        state.best_metric = None


def _same_kind(folder: Path, model: Any) -> bool:
    return read_json(folder / "config.json").get("model_type") == model.config.model_type


def _check_fit(folder: Path, model: nn.Module, tensors: dict[str, Any]) -> None:
    """Before anything is loaded, so that a refusal leaves the model as it was."""
    own = model.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in tensors if name in own and own[name].shape == tensors[name].shape}
    for name in (name for name, parameter in model.named_parameters() if id(parameter) not in loaded):
        raise UserError(f"{folder} has no {name} of this model's shape. Use a checkpoint of the same model.")
