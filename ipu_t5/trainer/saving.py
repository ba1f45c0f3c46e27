"""Saved models, metrics and states, laid out as by Transformers' `Trainer` but without its pickles.

A saved model is made to be shared, so this machine's absolute paths are kept out of it.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import re
import shutil
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import safetensors.torch
import transformers
from torch import Tensor, nn

from ipu_t5.checkpoints import model_folder, peft_format
from ipu_t5.checkpoints.weights import (
    CONFIG_FILE,
    PEFT_CONFIG_FILE,
    PEFT_WEIGHTS_FILE,
    WEIGHT_FILES,
    is_peft,
    read_tensors,
    shard_names,
    weight_file,
)
from ipu_t5.core.atomic_files import INCOMPLETE_PREFIX, file_names, free_bytes, output_file, staged_files, write_errors
from ipu_t5.core.errors import UserError, WriteError
from ipu_t5.core.global_generators import seeded_globally
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.logging import no_transformers_bars

TRAINER_STATE_FILE = "trainer_state.json"
ARGUMENTS_FILE = "training_args.json"

_CONFIG_FILES = (CONFIG_FILE, "tokenizer_config.json", "preprocessor_config.json", "ipu_config.json")
_PATH_KEYS = ("name_or_path", "_file", "_dir")  # By their endings, since a label or a token may look like a path.
_BASE_KEY = "base_model_name_or_path"
_INCIDENTAL_KEYS = (
    *("architectures", "dtype", "torch_dtype", "_attn_implementation_autoset"),  # Set by saving a model,
    *("padding", "truncation", "use_cache"),  # by using a tokenizer, and by the trainer.
)


@contextlib.contextmanager
def staged_model(folder: Path, model: nn.Module, overwrite: bool) -> Iterator[Path]:
    """Yields a staging folder for a model's files. Unless `overwrite`, they replace nothing of the user's."""
    if _is_unfinished_checkpoint(folder):  # It is new, and will appear all at once.
        yield folder
        return
    with model_folder.replacing_model(folder, _obsolete_files(model)) as staging:
        yield staging
        card = staging / model_folder.CARD_FILE  # PEFT writes one, which says less than any that is there.
        text = card.read_text(encoding="utf-8") if card.exists() else None
        card.unlink(missing_ok=True)
        if not overwrite:
            _check_nothing_is_lost(folder, staging, model)
    if text and not (folder / card.name).exists():
        model_folder.write_card(folder, text)


def try_saving(
    folder: Path, model: nn.Module, save_model: Callable[[str], None], optimizer_bytes: int, overwrite: bool
) -> None:
    """Saves the model and deletes it again, so that what would fail at the first save fails before the first step."""
    with write_errors("a checkpoint", folder), staged_files(folder) as staging:
        trial = staging / f"{INCOMPLETE_PREFIX}checkpoint-0"
        trial.mkdir()
        try:
            save_model(str(trial))
        except (UserError, OSError, safetensors.SafetensorError):
            raise
        except Exception as error:
            raise UserError(
                "The model, its configs or its processing_class can't be saved, so training hasn't begun. "
                f"{type(error).__name__}: {error}"
            ) from error
        if (free := free_bytes(folder)) < optimizer_bytes:
            raise WriteError(
                f"The disk of {folder} lacks {(optimizer_bytes - free) / 2**20:,.1f} MB for a checkpoint. Free some "
                "space, or use another output_dir or save_only_model=True."
            )
        (trial / model_folder.CARD_FILE).unlink(missing_ok=True)
        for path in trial.rglob("*.safetensors"):  # Training will change them, even if the folder has these now.
            path.write_bytes(b"")
        if not overwrite:
            _check_nothing_is_lost(folder, trial, model)
        shutil.rmtree(trial)


def _check_nothing_is_lost(folder: Path, staging: Path, model: nn.Module) -> None:
    """Refuses to replace a user's file. One that the script has saved by itself, with the same content, is no loss."""
    names = {*file_names(staging), *_obsolete_files(model)}
    foreign = model_folder.foreign_files(folder, names)
    lost = [name for name in foreign if not _has_same_content(folder / name, staging / name)]
    model_folder.check_no_loss(folder, lost, "Use another output_dir, or overwrite_output_dir=True.")


def _obsolete_files(model: nn.Module) -> tuple[str, ...]:
    """Another model's files that would be loaded in place of this one's, or over them."""
    config = (CONFIG_FILE,) if hasattr(model, "save_pretrained") else ()
    return (*WEIGHT_FILES, *peft_format.FILES, *config)


def _has_same_content(old: Path, new: Path) -> bool:
    def content(path: Path) -> Any:
        values = read_json(path)
        if not isinstance(values, dict):
            return values
        return {key: x for key, x in values.items() if key not in _INCIDENTAL_KEYS and not key.endswith(_PATH_KEYS)}

    with contextlib.suppress(UserError, FileNotFoundError):
        return content(old) == content(new) if old.suffix == ".json" else filecmp.cmp(old, new, shallow=False)
    return False


def _is_unfinished_checkpoint(folder: Path) -> bool:
    return folder.name.startswith(f"{INCOMPLETE_PREFIX}checkpoint-")


def write_values(path: Path, values: Mapping[str, Any]) -> None:
    """Writes metrics or a state as JSON. An array becomes a list, and what else JSON lacks becomes text."""
    write_json(path, _as_json(values))


def update_results(path: Path, metrics: Mapping[str, Any], keep_others: bool) -> None:
    """Writes a file of metrics atomically. It refuses to replace a file that holds anything else."""
    earlier = {}
    if path.exists():
        try:
            earlier = {**read_json(path)}
        except (UserError, TypeError):
            raise UserError(f"{path} isn't a file of metrics, so it isn't replaced. Move it or delete it.") from None
    with output_file(path) as temporary:
        write_values(temporary, {**earlier, **metrics} if keep_others else metrics)


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_json(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_as_json, value))
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def write_model(folder: Path, model: nn.Module) -> None:
    """Saves the model in its own way, if it has one, and all its weights too where that may not have them.

    Transformers saves only the adapter of a model that has one, and a resume also needs a new or trained head.
    """
    if save_pretrained := getattr(model, "save_pretrained", None):
        with no_transformers_bars():  # Their stream may have been closed.
            save_pretrained(folder)
    if not isinstance(model, transformers.PreTrainedModel) or (is_peft(folder) and _is_unfinished_checkpoint(folder)):
        safetensors.torch.save_model(model, str(folder / WEIGHT_FILES[0]))


def load_weights(folder: Path, model: nn.Module | transformers.PreTrainedModel) -> None:
    """Copies a folder's weights into the parameters that `model` has, which our network and the optimizer also hold."""
    whole = folder / WEIGHT_FILES[0]
    if is_peft(folder) and not whole.exists():
        _load_adapter(folder, model)
        return
    tensors = {}
    for name in shard_names(whole if is_peft(folder) else weight_file(folder)):
        tensors.update(read_tensors(folder / name))
    if isinstance(model, transformers.PreTrainedModel) and tensors.keys() - model.state_dict().keys():
        # Transformers 5 writes some models under the names that Transformers 4 gave their weights.
        with no_transformers_bars(), seeded_globally(0):
            saved = type(model).from_pretrained(folder) if _same_kind(folder, model) else None
        tensors = tensors if saved is None else saved.state_dict()
    _check_fit(folder, model, tensors)
    model.load_state_dict(tensors, strict=False)


def _load_adapter(folder: Path, model: Any) -> None:
    """Loads a checkpoint that has only an adapter, as Transformers' `Trainer` writes it."""
    if not getattr(model, "peft_config", None):
        raise UserError(f"{folder} holds a PEFT adapter, and the model has none. Give it one, as that run did.")
    import peft

    tensors = read_tensors(folder / PEFT_WEIGHTS_FILE)
    if is_bare := isinstance(model, transformers.PreTrainedModel):
        tensors = {re.sub(r"^base_model\.model\.", "", name): x for name, x in tensors.items()}
    adapter = (model.active_adapters() if is_bare else model.active_adapters)[0]
    own = peft.get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    if missing := [name for name, x in own.items() if name not in tensors or tensors[name].shape != x.shape]:
        raise UserError(f"{folder} has no {missing[0]} of this model's shape. Use a checkpoint of the same model.")
    peft.set_peft_model_state_dict(model, tensors, adapter)


def _same_kind(folder: Path, model: transformers.PreTrainedModel) -> bool:
    return not is_peft(folder) and read_json(folder / CONFIG_FILE).get("model_type") == model.config.model_type


def _check_fit(folder: Path, model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Checks that `tensors` are the model's. It comes before loading, so that a refusal leaves the model as it was."""
    own = model.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in tensors if name in own and own[name].shape == tensors[name].shape}
    if missing := [name for name, parameter in model.named_parameters() if id(parameter) not in loaded]:
        raise UserError(f"{folder} has no {missing[0]} of this model's shape. Use a checkpoint of the same model.")
    # Vectors and integers may be buffers that another release of Transformers saved.
    if extra := [name for name, x in tensors.items() if name not in own and x.dim() == 2 and x.is_floating_point()]:
        raise UserError(f"{folder} has {extra[0]}, and the model doesn't. Use a checkpoint of the same model.")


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


def make_adapters_relative(folder: Path, destination: Path) -> None:
    """Has each PEFT adapter name a local base by the path from its folder in `destination`, and PEFT's card by name.

    A checkpoint's is left as PEFT wrote it, so that `from_pretrained` finds its base from any working folder.
    """
    if re.search(r"checkpoint-\d+$", destination.name):
        return
    for path in folder.rglob(PEFT_CONFIG_FILE):
        values = read_json(path)
        if not is_absolute_path(base := values.get(_BASE_KEY)):
            continue
        relative = Path(os.path.relpath(base, destination / path.parent.relative_to(folder))).as_posix()
        write_json(path, {**values, _BASE_KEY: relative})
        if (card := folder / model_folder.CARD_FILE).exists():
            card.write_text(card.read_text(encoding="utf-8").replace(base, shorten_paths(base)), encoding="utf-8")


def _without_paths(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {
        key: _without_paths(x) for key, x in values.items() if not (key.endswith(_PATH_KEYS) and is_absolute_path(x))
    }
