"""Flags and --gin_param bindings that a command accepts, but has no use for. A gin file may serve several commands."""

from __future__ import annotations

from typing import Sequence

from ipu_t5.checkpoints.gin_parser import Binding
from ipu_t5.cli.arguments import TRAINING_COMMANDS, Flags
from ipu_t5.config import gin_internals
from ipu_t5.config.arguments import NAMES
from ipu_t5.config.gin_files import NO_FILE, is_library_configurable, names_used, text_bindings
from ipu_t5.config.unused_bindings import CHOICES, TASK_MAKERS
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import setting

_DECODING_COMMANDS = ("predict", "eval", "export")
_TRAINING_ONLY = {*NAMES, "callbacks"} - {"batch_size", "pack", "sequence_length", "estimator", "seed", "text_policy"}
# The commands that use a configurable, or one argument of it, where not all do.
_USERS = {
    **{f"Model.{argument}": TRAINING_COMMANDS for argument in _TRAINING_ONLY},
    **{name: TRAINING_COMMANDS for key, names in CHOICES.items() if key != "estimator" for name in names},
    **dict.fromkeys(["Model.batch_size", "Model.pack"], (*TRAINING_COMMANDS, "check")),
    **dict.fromkeys(["Validation", "LoRA"], TRAINING_COMMANDS),
    **dict.fromkeys(TASK_MAKERS, ("check", "train", "finetune", "eval", "score")),
    "Decoding": _DECODING_COMMANDS,
    "Judges": ("eval", "train", "finetune"),
}
_IDLE_FLAGS = {
    "check": ["Model.seed"],
    "plan": ["Model.seed", "Model.learning_rate_schedule"],
    "compile": ["Model.learning_rate_schedule"],
    "score": ["add_task.metrics"],
}


def check_flags_used(command: str, flags: Flags, parameters: Sequence[str], scores_files: bool) -> None:
    """Refuses a flag that was meant to change the result and can't, and warns of whatever else has no effect.

    Args:
        command: The command's name.
        flags: Its flags.
        parameters: Its --gin_param bindings.
        scores_files: Whether it is `score`, of files of texts and not of a Task.
    """
    given = [f"{owner}.{argument}" for owner, keywords in flags.items() for argument in keywords]
    for key in given:
        if scores_files and key.startswith(("add_task.", "Model.score.mixture_or_task")):
            raise UserError(f"{setting(key)} is for scoring a Task. Leave it out, or leave out --input_file.")
        if key in ("Model.score.template", "Model.score.targets") and not scores_files:
            raise UserError(f"{setting(key)} goes with --input_file. Give that too, or leave it out to score a Task.")
    idle = [setting(key) for key in _IDLE_FLAGS.get(command, ()) if key in given]
    bindings = [binding for text in parameters for binding in text_bindings(text, NO_FILE) if binding.source == NO_FILE]
    idle += [f"{each.selector}.{each.argument}" for each in bindings if each.argument and _is_idle(each, command)]
    for name in dict.fromkeys(idle):
        log.warning(f"{name} has no effect on {command}.")


def _is_idle(binding: Binding, command: str) -> bool:
    if not is_library_configurable(binding.selector):
        return False
    if command in ("tasks", "ipu-check"):
        return (command, binding.name) != ("ipu-check", "IPUConfig")
    commands = {"train", "eval", "predict"} if command == "demo" else {command}
    if ".Model." in gin_internals.matching_selectors(binding.selector)[0]:  # A method's argument.
        names_the_task = binding.argument == "mixture_or_task_name" and binding.name in ("train", "finetune")
        return binding.name not in commands and not (names_the_task and command in _USERS["add_task"])
    if binding.name == "Decoding" and "@Decoding" in names_used(gin_internals.bound_references()):
        return False
    return commands.isdisjoint(_USERS.get(binding.key) or _USERS.get(binding.name) or commands)
