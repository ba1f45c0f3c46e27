"""The command line's grammar. Every flag is shorthand for one gin binding."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any, Callable, NamedTuple, Sequence

import ipu_t5
from ipu_t5.cli import ipu_check
from ipu_t5.data.tables import Options

_SUMMARY = "Write one HTML page about a run, or comparing several, and print its path."


class Flag(NamedTuple):
    name: str
    help: str
    type: Callable[[str], Any] = str
    argument: str | None = None  # The argument that it binds, if that isn't `name`.


TRAINING_COMMANDS = ("train", "finetune", "plan", "compile")


def checkpoint_steps(text: str) -> int | list[int | str] | str | None:
    if text in ("all", "follow"):
        return text
    steps = list(map(checkpoint_step, text.split(",")))
    return steps if len(steps) > 1 else steps[0]


def checkpoint_step(text: str) -> int | str:
    return text if text == "best" else int(text)


def lora_targets(text: str) -> str | list[str]:
    return text if text == "all-linear" else text.split(",")


def share_or_count(text: str) -> float:
    return int(text) if text.isdigit() else float(text)


_TASK = Flag("task", "a seqio Task or Mixture", argument="mixture_or_task_name")
_REPAIR = "TextPolicy.repair_vocabulary"
_SEED = Flag("seed", "for the data's order, dropout and sampling", int)
_SPLIT = Flag("split", "the Task's split")
_CHECKPOINTS = Flag(
    "checkpoint_steps", "a step, best, -1 (the latest), a list like 1,2, all, or follow", checkpoint_steps
)
_DECODING = (
    Flag("beam_size", "above 1, use beam search", int),
    Flag("temperature", "above 0, sample", float),
    Flag("keep_top_k", "sample from so many tokens", int),
    Flag("top_p", "sample from so much probability", float),
    Flag("max_length", "the most tokens to write", int),
)
_STRENGTH = Flag("strength", "how much a rewrite may change: 0 copies, and 1 is usual", float)
_JUDGES = (
    Flag("classifier", "for accuracy; by default a quick one is fitted on the training split"),
    Flag("language_model", "for perplexity"),
    Flag("similarity", "a sentence encoder"),
)
_MODEL_FLAGS = (
    Flag("model_dir", "the run's folder"),
    Flag("model_spec", "a hub name or folder to start from"),
    Flag("sequence_length", "cut inputs and targets to so many tokens; by default nothing is cut", int),
    _SEED,
)
_TRAINING_FLAGS = (
    Flag("batch_size", "rows in a step", int),
    Flag("learning_rate", "a constant rate", float, "learning_rate_schedule"),
)
_VALIDATION_FLAGS = (
    Flag("validate_every", "steps between validations", int, "every"),
    Flag("validation_examples", "validate on a sample of so many", int, "max_examples"),
    Flag("best_metric", "what chooses the best checkpoint, by default loss", argument="metric"),
    Flag("patience", "stop after so many validations without an improvement", int),
)
_LORA_FLAGS = (
    Flag("lora_rank", "train LoRA adapters of this rank, not the whole model", int, "rank"),
    Flag("lora_targets", "the matrices to adapt, such as q,v or all-linear", lora_targets, "targets"),
)
_READING_FLAGS = [Flag(field.name, "only if the file leaves it in doubt") for field in dataclasses.fields(Options)]
_FILE_FLAGS = (
    Flag("train_file", "a file or glob to train on, in place of --task"),
    Flag("validation_file", "a file or glob to evaluate on"),
    Flag("validation_size", "hold out this share or number of the training rows instead", share_or_count),
    Flag("inputs", "a column's name or position, or a template such as 'summarize: {article}'"),
    Flag("targets", "likewise"),
    Flag("metrics", "such as accuracy, or bleu,rouge", lambda text: text.split(",")),
    *_READING_FLAGS,
)
_METHODS = {
    "check": (
        "Report how a Task's text would reach the model, and what is wrong with it.",
        [_TASK, _SPLIT, Flag("max_examples", "the most rows to read of each split", int)],
    ),
    "train": (
        "Train up to a total number of steps, resuming if the run has begun.",
        [_TASK, Flag("steps", "the total to reach", int), Flag("init_checkpoint", "weights to start from"), _SPLIT],
    ),
    "finetune": (
        "Train for a number of steps past a pretrained model's.",
        [
            _TASK,
            Flag("steps", "steps to add", int, "finetune_steps"),
            Flag("pretrained_model_dir", "a run folder, a Transformers folder or a hub name"),
            Flag("pretrained_checkpoint_step", "its step, best, or -1 for the latest", checkpoint_step),
            _SPLIT,
        ],
    ),
    "eval": (
        "Print a Task's metrics, as a line of JSON for each checkpoint and Task.",
        [
            _TASK,
            _CHECKPOINTS,
            Flag("summary_dir", "where to write predictions"),
            _SPLIT,
            Flag("max_examples", "use a random sample of so many", int),
            *_DECODING,
            _STRENGTH,
        ],
    ),
    "predict": (
        "Print an output for each line of a file.",
        [
            Flag("input_file", "a file with one text to a line, or a table"),
            Flag("inputs", "the column that holds the texts, or a template in place of the run's"),
            Flag("output_file", "write <output_file>-<step> instead of printing"),
            _CHECKPOINTS,
            *_DECODING,
            Flag("attribute", "rewrite toward this, with a model trained on an attribute Task"),
            _STRENGTH,
        ],
    ),
    "score": (
        "Print each target's log-probability.",
        [
            Flag("input_file", "a file with one input to a line", argument="inputs"),
            Flag("target_file", "a file with one target to a line", argument="targets"),
            Flag("template", "a template for the inputs, in place of the run's"),
            _TASK,
            _SPLIT._replace(argument="mixture_or_task_split"),
            Flag("scores_file", "also write <scores_file>.scores, .targets and .lengths"),
            Flag("checkpoint_steps", "a step, best, or -1 for the latest", checkpoint_step),
        ],
    ),
    "export": (
        "Write a folder that Transformers loads, and print its path.",
        [
            Flag("export_dir", "the folder to write"),
            Flag("checkpoint_step", "a step, best, or -1 for the latest", checkpoint_step),
            *_DECODING,
        ],
    ),
    "plan": ("Print how a model would be spread over IPUs.", []),
    "compile": (
        "Fill the IPU executable cache, with no IPU attached.",
        [Flag("beam_size", "the beam to decode with", int), Flag("max_length", "the most tokens to write", int)],
    ),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ipu-t5", description=ipu_t5.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=ipu_t5.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        repeatable: dict[str, Any] = {"action": "append", "default": []}
        command.add_argument("--gin_file", **repeatable, help="a gin file, or a bundled one such as models/small.gin")
        command.add_argument("--gin_param", **repeatable, help="a binding, such as 'Model.pack = True'")
        command.add_argument("--module_import", **repeatable, help="a Python module that registers Tasks")
        return command

    for name, (summary, flags) in _METHODS.items():
        command = add_command(name, summary)
        _add_flags(command, "Model", _MODEL_FLAGS + (_TRAINING_FLAGS if name in TRAINING_COMMANDS else ()))
        _add_flags(command, f"Model.{name}", flags)
        if name not in ("check", "export", "plan", "compile"):
            _add_switch(command, "TextPolicy.strict", "refuse text that would be cut or lost")
        if name in ("train", "finetune"):
            _add_switch(command, _REPAIR, "add the characters that the vocabulary lacks, even for a benchmark")
            command.add_argument(
                "--no_repair_vocabulary", dest=_REPAIR, action="store_const", const=False, help="never add any"
            )
            _add_flags(command.add_argument_group("validating during training"), "Validation", _VALIDATION_FLAGS)
        if name in TRAINING_COMMANDS:
            _add_flags(command.add_argument_group("LoRA"), "LoRA", _LORA_FLAGS)
        if name == "export":
            _add_switch(command, "Model.export.adapter", "write a LoRA run's adapter for PEFT, instead of merging it")
        if name == "eval":
            _add_switch(command, "Model.eval.rank_labels", "pick the likeliest label word instead of generating")
            _add_flags(command.add_argument_group("judges of rewrites, by hub name or folder"), "Judges", _JUDGES)
        if name == "predict":
            _add_switch(command, "Model.predict.json_lines", "write each output as JSON, keeping its line breaks")
            _add_flags(command.add_argument_group("reading the input file"), "read_texts", _READING_FLAGS)
        if _TASK in flags:
            _add_flags(command.add_argument_group("your own files"), "add_task", _FILE_FLAGS)
    ipu_check.add_check_flags(add_command("ipu-check", ipu_check.CHECK_SUMMARY))
    add_report_command(commands)
    add_command("tasks", "List the registered Tasks and Mixtures.")
    demo = add_command("demo", "Teach t5-small to normalize dates, in a minute or two.")
    _add_flags(demo, "Model", [Flag("model_dir", "where to keep the run, by default nowhere"), _SEED])
    return parser


def _add_switch(command: argparse.ArgumentParser, binding: str, summary: str) -> None:
    command.add_argument(
        f"--{binding.rpartition('.')[2]}", dest=binding, action="store_const", const=True, help=summary
    )


def _add_flags(command: Any, selector: str, flags: Sequence[Flag]) -> None:
    for flag in flags:
        binding = f"{selector}.{flag.argument or flag.name}"
        command.add_argument(f"--{flag.name}", dest=binding, type=flag.type, help=flag.help, metavar=flag.name.upper())


def add_report_command(commands: Any) -> None:
    command = commands.add_parser("report", help=_SUMMARY, description=_SUMMARY, allow_abbrev=False)
    command.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder")
    command.add_argument("--model_dir", action="append", default=[], help="the same, as other commands take it")
    command.add_argument("--output_file", help="by default report.html, in the run's folder or for several, here")
