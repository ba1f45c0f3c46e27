"""The order of precedence: a run's saved settings, then each --gin_file, then --gin_param, then the other flags."""

from __future__ import annotations

import argparse
import copy
import re
from pathlib import Path
from typing import Any

import gin

from ipu_t5.checkpoints.mesh.checkpoint import run_folder
from ipu_t5.cli.arguments import TRAINING_COMMANDS
from ipu_t5.config.gin_files import gin_errors, parse_gin
from ipu_t5.config.operative_config import parse_operative_config
from ipu_t5.config.unused_bindings import check_macros_and_scopes_used, check_no_placeholders
from ipu_t5.core.checks import local_path
from ipu_t5.core.errors import UserError
from ipu_t5.core.processes import under_torchrun
from ipu_t5.inference.inputs import Inputs

_TASK = "Model.{}.mixture_or_task_name"
_NEEDS_NO_RUN = ("check", "plan", "compile")


def bound(key: str) -> Any:
    with gin_errors(key):
        return copy.deepcopy(_unevaluated(key))  # Copying is how gin evaluates macros.


def bind_users_settings(arguments: argparse.Namespace) -> None:
    for module in arguments.module_import:
        if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
            raise UserError(f"--module_import takes a module's name, such as my_tasks for my_tasks.py, not {module!r}.")
        parse_gin(bindings=f"import {module}")  # Through gin, so that the run's record has it.
    parse_gin(arguments.gin_file, arguments.gin_param)

    flags = {key: value for key, value in vars(arguments).items() if "." in key and value is not None}
    files = {split: file for split in ("train", "validation") if (file := flags.pop(f"add_task.{split}_file", None))}
    if files:
        _bind_files(arguments.command, files, flags)
    if options := {key.partition(".")[2]: flags.pop(key) for key in list(flags) if key.startswith("read_texts.")}:
        file = flags.get("Model.predict.input_file") or bound("Model.predict.input_file")
        flags["Model.predict.input_file"] = file and Inputs.of(file, **options)
    for name, kind in (("lora", "LoRA"), ("validation", "Validation")):
        # A flag comes after a gin file that turned the feature off.
        if any(key.startswith(f"{kind}.") for key in flags) and _unevaluated(f"Model.{name}") is None:
            gin.parse_config(f"Model.{name} = @{kind}()")
    for key, value in flags.items():
        gin.bind_parameter(key, None if key.endswith(".checkpoint_steps") and value == "follow" else value)


def bind_saved_settings_underneath(arguments: argparse.Namespace) -> None:
    """Only the user's settings say where the saved ones are, so they are bound once before those and once after."""
    command, model_dir = arguments.command, bound("Model.model_dir")
    if model_dir is None and command in _NEEDS_NO_RUN:
        model_dir = "runs/not-yet-started"  # These commands write nothing there.
        gin.bind_parameter("Model.model_dir", model_dir)
    if model_dir is None:
        raise UserError("Say where the run is, with --model_dir or by binding Model.model_dir.")
    takes_task = command in ("check", "eval") or (command == "score" and bound("Model.score.inputs") is None)
    if takes_task or command in TRAINING_COMMANDS:
        parse_operative_config(run_folder(model_dir), for_training=command in TRAINING_COMMANDS)
    bind_users_settings(arguments)
    check_macros_and_scopes_used(arguments.gin_file, arguments.gin_param)
    if takes_task or command in ("train", "finetune"):
        _settle_task(arguments, local_path(model_dir))
    check_no_placeholders(command)
    # Every run's record names its estimator, and an unchanged gin file must still spread out under torchrun.
    if under_torchrun() and repr(_unevaluated("Model.estimator")).endswith("TorchEstimator()"):
        gin.bind_parameter("Model.estimator", None)


def _settle_task(arguments: argparse.Namespace, model_dir: Path) -> None:
    key = _TASK.format(arguments.command)
    for trained in map(_TASK.format, ("train", "finetune")):
        if _unevaluated(key) is None:
            gin.bind_parameter(key, _unevaluated(trained))
    task = _unevaluated(key)
    if task is None:
        no_run = "" if model_dir.exists() or arguments.command in TRAINING_COMMANDS else f" (there is no {model_dir})"
        raise UserError(f"Say which Task, with --task or --train_file, or give a run's folder as model_dir{no_run}.")
    if isinstance(task, str) and task == _unevaluated("add_task.name") and "import " not in gin.config_str():
        gin.parse_config(f"{key} = @add_task()")  # No module of the user's can have registered that name.
    for flag, value in vars(arguments).items():
        if flag.startswith("add_task.") and value is not None and repr(_unevaluated(key)) != "@add_task()":
            raise UserError(f"--{flag.partition('.')[2]} is for a Task made from files. Give --train_file, not --task.")


def _bind_files(command: str, files: dict[str, str], flags: dict[str, Any]) -> None:
    """Replaces the splits that the user names, and keeps a run's others."""
    if _TASK.format(command) in flags:
        raise UserError("Give either --task, or --train_file and --validation_file.")
    if "train" in files or bound("add_task.name") is None:
        stem = Path(next(iter(files.values()))).name.partition(".")[0]
        gin.bind_parameter("add_task.name", re.sub(r"[^A-Za-z0-9_]+", "_", stem).strip("_") or "files")
    splits = {**(bound("add_task.splits") or {}), **files}
    if "validation" in files:
        gin.bind_parameter("add_task.validation_size", None)
    elif "add_task.validation_size" in flags:
        splits.pop("validation", None)
    gin.bind_parameter("add_task.splits", splits)
    gin.parse_config(f"{_TASK.format(command)} = @add_task()")


def _unevaluated(key: str) -> Any:
    selector, _, argument = key.rpartition(".")
    return gin.get_bindings(selector, resolve_references=False).get(argument)
