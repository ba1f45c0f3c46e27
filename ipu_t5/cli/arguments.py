"""The command line's flags. Each is an argument of `Model`, of one of its methods, or of an object that those take.

Nothing here may import torch, since `--help` waits for it.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import difflib
import inspect
import re
from typing import Any, Callable, DefaultDict, Dict, Iterator, NamedTuple, NoReturn, Sequence

from ipu_t5.core import __version__
from ipu_t5.core.errors import did_you_mean
from ipu_t5.core.escaping import printable
from ipu_t5.core.setting_names import our_settings
from ipu_t5.data.tables import Options
from ipu_t5.decoding.options import Decoding
from ipu_t5.serving.limits import Limits

Flags = DefaultDict[str, Dict[str, Any]]  # {what takes them, such as "Model.train" or "LoRA": {argument: value}}

TRAINING_COMMANDS = ("train", "finetune", "plan", "compile")


class Flag(NamedTuple):
    """A flag that takes a value, or with the type `bool`, a pair of switches."""

    name: str
    help: str
    type: Callable[[str], Any] = str
    argument: str | None = None  # The argument that it gives, if that isn't `name`.
    adds: bool = False  # Whether it takes several values, and may be repeated.


class Parser(argparse.ArgumentParser):
    """An argument parser that can list its flags, and whose errors are one line."""

    def flags(self) -> Iterator[tuple[str, argparse.Action]]:
        """Each flag, with its dashes, and its action."""
        return ((flag, action) for action in self._actions for flag in action.option_strings)

    def commands(self) -> dict[str, Parser]:
        """The parser of each command."""
        groups = (action for action in self._actions if isinstance(action, argparse._SubParsersAction))
        return {name: parser for group in groups for name, parser in group.choices.items()}

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\n")


class _Once(argparse.Action):
    """Stores a flag's value, or a switch's constant, and notes it if an earlier one would be lost."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        value = self.const if self.nargs == 0 else values
        first_flag, first_value = vars(namespace).setdefault("given", {}).setdefault(self.dest, (flag, value))
        if str(first_value) != str(value):
            repeated = f"{flag} is given twice, as {first_value!r} and {value!r}"
            namespace.conflict = repeated if flag == first_flag else f"{first_flag} and {flag} contradict each other"
        setattr(namespace, self.dest, value)


# argparse puts these functions' names in its errors, as in "invalid checkpoint_steps value".
def checkpoint_steps(text: str) -> int | list[int | str] | str | None:
    if text == "follow":
        return None
    if text == "all":
        return text
    steps = list(map(checkpoint_step, text.split(",")))
    return steps if len(steps) > 1 else steps[0]


def checkpoint_step(text: str) -> int | str:
    return text if text == "best" else int(text)


def lora_targets(text: str) -> str | list[str]:
    return text if text == "all-linear" else text.split(",")


def share_or_count(text: str) -> float:
    return int(text) if text.isdigit() else float(text)


def _field_flag(owner: type, field: dataclasses.Field) -> Flag:
    """The flag for a field of a dataclass. Its type is the field's, and its help is from the class's docstring."""
    entry = re.search(rf"^    {field.name}: (.*(\n {{8}}.*)*)", inspect.getdoc(owner) or "", re.MULTILINE)
    meaning = " ".join(entry[1].split()).replace("`", "").rstrip(".") if entry else ""
    parsers: dict[str, Callable[[str], Any]] = {"int": int, "float": float, "str": str, "bool": bool}
    kind = str(field.type).partition(" | ")[0]
    summary = meaning[:1].lower() + meaning[1:].replace("%", "%%")
    return Flag(field.name, summary, parsers.get(kind, str), adds=kind == "Sequence[str]")


_TASK = Flag("task", "a seqio Task or Mixture", argument="mixture_or_task_name")
_SEED = Flag("seed", "for the data's order, dropout and sampling", int)
_SPLIT = Flag("split", "the Task's split")
_CHECKPOINTS = Flag(
    "checkpoint_steps", "a step, best, -1 (the latest), a list like 1,2, all, or follow", checkpoint_steps
)
_DECODING_FLAGS = [
    _field_flag(Decoding, field) for field in dataclasses.fields(Decoding) if field.name != "logits_processors"
]
_STRENGTH = Flag("strength", "how much a rewrite may change: 0 copies, and 1 is usual", float)
_JUDGE_FLAGS = (
    Flag("classifier", "for accuracy; by default a quick one is fitted on the training split"),
    Flag("language_model", "for perplexity"),
    Flag("similarity", "a sentence encoder"),
)
_MODEL_FLAGS = (
    Flag("model_dir", "the run's folder"),
    Flag("model_spec", "a hub name or folder to start from"),
    Flag("revision", "its branch, tag or commit on the hub; by default the newest"),
    Flag("sequence_length", "cut inputs and targets to so many tokens; by default nothing is cut", int),
    _SEED,
)
_LOAD_FLAGS = (
    Flag("model", "a run, checkpoint, export, adapter or hub name, in place of --model_dir", argument="source"),
    Flag("precision", "auto, float32, bfloat16, float16 or int8"),
    Flag("device", "cpu, cuda or cuda:N; by default the best that is present"),
)
_SERVER_FLAGS = (
    Flag("host", "the address to listen on, by default 127.0.0.1; any but the loopback needs IPU_T5_API_KEY"),
    Flag("port", "by default 8000; 0 takes any that is free", int),
    Flag("allowed_host", "further names for the Host header, such as a proxy's", argument="allowed_hosts", adds=True),
)
_SERVED_MODEL_FLAGS = (
    Flag("checkpoint_step", "a step, best, or -1 for the latest", checkpoint_step, "checkpoint"),
    Flag("name", "what replies call the model; by default its hub name or its folder's name"),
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
    Flag("train_file", "files or globs to train on, in place of --task; repeating it adds more", adds=True),
    Flag("validation_file", "files or globs to evaluate on, likewise", adds=True),
    Flag("test_file", "files or globs to evaluate on once training has ended, likewise", adds=True),
    Flag("validation_size", "hold out this share or number of the training rows instead", share_or_count),
    Flag("inputs", "a column's name or position, or a template such as 'summarize: {article}'"),
    Flag("targets", "likewise"),
    Flag("metrics", "such as accuracy, or bleu,rouge", lambda text: text.split(",")),
    Flag("attribute", "the column that Model.group_by_attribute goes by"),
    *_READING_FLAGS,
)
_MODEL_COMMANDS = {
    "check": (
        "Report how a Task's text would reach the model, and what is wrong with it.",
        [_TASK, _SPLIT, Flag("max_examples", "the most rows to read of each split", int)],
    ),
    "train": (
        "Train up to a total number of steps or epochs, resuming if the run has begun.",
        [
            _TASK,
            Flag("steps", "the total to reach", int),
            Flag("epochs", "the total to reach, in place of --steps", share_or_count),
            Flag("init_checkpoint", "weights to start from"),
            _SPLIT,
        ],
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
            *_DECODING_FLAGS,
            _STRENGTH,
        ],
    ),
    "predict": (
        "Print an output for each line of a file, or with --model, add the outputs to a table.",
        [
            Flag("input_file", "a file with one text to a line, or a table; with --model, by default standard input"),
            Flag("inputs", "the column that holds the texts, or a template in place of the run's"),
            Flag("output_file", "write <output_file>-<step> instead of printing, or with --model, this very name"),
            _CHECKPOINTS,
            *_DECODING_FLAGS,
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
            Flag("push_to_hub", "also upload it to this repository, which is private if it is new"),
            Flag("checkpoint_step", "a step, best, or -1 for the latest", checkpoint_step),
            *_DECODING_FLAGS,
        ],
    ),
    "plan": ("Print how a model would be spread over IPUs, and whether it would fit.", []),
    "compile": (
        "Fill the IPU executable cache, with no IPU attached.",
        [Flag("beam_size", "the beam to decode with", int), Flag("max_length", "the most tokens to write", int)],
    ),
}


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    """Parses a command line. It exits with a message for an unknown flag, or for one that contradicts another."""
    parser = make_parser()
    if words and not words[0].startswith("-") and words[0] not in parser.commands():
        hint = did_you_mean(words[0], parser.commands()) or f" Use one of {', '.join(parser.commands())}."
        parser.error(f"There is no command {words[0]!r}.{hint}")
    arguments, unknown = parser.parse_known_args(words)
    command = parser.commands()[arguments.command]
    if unknown:
        word = next((word for word in unknown if word.startswith("-")), unknown[0])
        command.error(_describe_unknown(word.partition("=")[0], command, parser))
    if "conflict" in arguments:
        command.error(f"{arguments.conflict}. Leave one out.")
    return arguments


def _describe_unknown(word: str, command: Parser, parser: Parser) -> str:
    """The message for a word that a command doesn't take, with what the user may have meant."""
    own = dict(command.flags())
    if not word.startswith("-") or word in own:
        return f"{word!r} is out of place. Each flag follows the command, a switch takes no value, and most flags one."
    name = word.lstrip("-").replace("-", "_")
    keys = our_settings(name)
    # A method's flags are `Decoding`'s fields too, and two methods may share an argument.
    wanted = {*keys, *(key.split(".", 2)[-1] for key in keys if key.startswith(("Decoding.", "Model.train.")))}

    def meant(each: Parser) -> list[str]:
        return [
            flag
            for flag, action in each.flags()
            if flag == f"--{name}" or wanted & {action.dest, action.dest.split(".", 2)[-1]}
        ]

    takers = {other: flags[0] for other, each in parser.commands().items() if (flags := meant(each))}
    if flags := meant(command):
        hint = f" Did you mean {flags[-1]}?"  # The command's own come after `Model`'s.
    elif takers:
        flag = next(iter(takers.values()))
        hint = f" {'It' if flag == word else flag} is for {', '.join(each for each in takers if takers[each] == flag)}."
    elif keys and "--gin_param" in own:
        hint = f' Did you mean --gin_param "{keys[0]} = ..."?'
    else:
        near = difflib.get_close_matches(name, [flag.lstrip("-") for flag in own], n=1)
        hint = f" Did you mean --{near[0]}?" if near else ""
    return f"There is no flag {word}.{hint or ' --help lists them.'}"


def flags_by_setting(command: str) -> dict[str, str]:
    """The flag for each setting, under the names that messages and gin have for it. This command's come first."""
    commands = make_parser().commands()
    spellings: dict[str, str] = {}
    for parser in (commands[command], *commands.values()):
        for flag, action in parser.flags():
            owner, _, argument = action.dest.rpartition(".")
            is_bare = owner not in ("", "Validation", "LoRA")  # Their arguments' names are other owners' too.
            for name in (action.dest, argument if is_bare else f"{owner}'s {argument}"):
                spellings.setdefault(name, flag)
                if action.nargs == 0:
                    spellings.setdefault(f"{name}={action.const}", flag)
    return spellings


def make_parser() -> Parser:
    """The parser of `ipu-t5` and all its commands."""
    description = "Train and use T5 models on seqio tasks."
    parser = Parser(prog="ipu-t5", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")

    def add_command(name: str, summary: str, takes_gin: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.register("action", None, _Once)
        if takes_gin:
            _add_gin_flags(command)
        return command

    for name, (summary, flags) in _MODEL_COMMANDS.items():
        _add_model_flags(add_command(name, summary), name, flags)
    summary = "Answer over HTTP, with OpenAI's routes and a page for trying the model."
    _add_serve_flags(add_command("serve", summary, takes_gin=False))
    add_check_flags(add_command("ipu-check", "Run a tiny model through the Poplar SDK, and compare it with the CPU."))
    summary = "Write one HTML page about a run, or comparing several, and print its path."
    _add_report_flags(add_command("report", summary, takes_gin=False))
    add_command("tasks", "List the registered Tasks and Mixtures.")
    demo = add_command("demo", "Teach t5-small to normalize dates, in a minute or two.")
    _add_flags(demo, "Model", [Flag("model_dir", "where to keep the run, by default nowhere"), _SEED])
    return parser


def group_flags(arguments: argparse.Namespace) -> Flags:
    """The flags that were given, by what takes them."""
    flags: Flags = collections.defaultdict(dict)
    for destination, value in vars(arguments).items():
        owner, _, argument = destination.rpartition(".")
        if owner:
            flags[owner][argument] = value
    return flags


def add_check_flags(command: argparse.ArgumentParser) -> None:
    """Adds the flags of `ipu-check`."""
    targets = ("hardware", "ipu_model", "offline", "rehearsal")
    precisions = ("float32", "float16")
    command.add_argument("--target", choices=targets, default="hardware", help="where to run; offline only compiles")
    command.add_argument("--ipus", choices=(1, 2, 4), default=2, type=int, help="IPUs in the pipeline")
    command.add_argument("--precision", choices=precisions, default="float32", help="of the device's weights")


def _add_gin_flags(command: argparse.ArgumentParser) -> None:
    for flag, meaning in {
        "--gin_file": "a gin file, or a bundled one such as models/small.gin",
        "--gin_param": "a binding, such as 'Model.pack = True'",
        "--gin_search_paths": "folders to look for gin files in, with commas between",
        "--module_import": "a Python module that registers Tasks",
    }.items():
        command.add_argument(flag, action="append", default=[], help=meaning)


def _add_model_flags(command: argparse.ArgumentParser, name: str, method_flags: Sequence[Flag]) -> None:
    """Adds the flags of a command that calls the method of `Model` with that `name`."""
    _add_flags(command, "Model", _MODEL_FLAGS)
    if name in TRAINING_COMMANDS:
        _add_flags(command, "Model", _TRAINING_FLAGS)
    _add_flags(command, f"Model.{name}", method_flags)
    if name not in ("check", "export", "plan", "compile"):
        _add_switch(command, "TextPolicy.strict", "refuse text that would be cut or lost")
    if name in ("train", "finetune"):
        repair = "TextPolicy.repair_vocabulary"
        _add_switch(command, repair, "add the characters that the vocabulary lacks, even for a benchmark")
        _add_switch(command, repair, "never add any", value=False)
        _add_flags(command.add_argument_group("validating during training"), "Validation", _VALIDATION_FLAGS)
    if name in TRAINING_COMMANDS:
        _add_flags(command.add_argument_group("LoRA"), "LoRA", _LORA_FLAGS)
    if name in ("predict", "eval", "export"):
        _add_switch(command, "DecodingDefaults.ignore_generation_config", "leave out the model's own decoding settings")
    if name == "export":
        _add_switch(command, "Model.export.adapter", "write a LoRA run's adapter for PEFT, instead of merging it")
        _add_switch(command, "Model.export.overwrite", "replace files that ipu_t5 didn't write, too")
        _add_switch(command, "Model.export.private", "make a new repository on the hub public", value=False)
    if name == "eval":
        _add_switch(command, "Model.eval.rank_labels", "pick the likeliest label word instead of generating")
        _add_flags(command.add_argument_group("judges of rewrites, by hub name or folder"), "Judges", _JUDGE_FLAGS)
    if name == "predict":
        _add_flags(command, "load", _LOAD_FLAGS)
        _add_flags(command, "FilePrediction", [Flag("output_column", "with --model, the new column's name")])
        _add_switch(command, "Model.predict.json_lines", "write each output as JSON, keeping its line breaks")
        _add_flags(command.add_argument_group("reading the input file"), "read_texts", _READING_FLAGS)
    if _TASK in method_flags:
        own_files = command.add_argument_group("your own files")
        _add_flags(own_files, "add_task", _FILE_FLAGS)
        if name in TRAINING_COMMANDS:
            _add_switch(own_files, "add_task.balance", "train on each label equally often")


def _add_serve_flags(command: argparse.ArgumentParser) -> None:
    source, *placement = _LOAD_FLAGS
    _add_flags(command, "load", [source._replace(help=source.help.rpartition(",")[0]), *placement])
    _add_flags(command, "serve", _SERVED_MODEL_FLAGS)
    _add_flags(command, "Model", [flag for flag in _MODEL_FLAGS if flag.name in ("revision", "sequence_length")])
    _add_switch(command, "TextPolicy.strict", "refuse text that would be cut or lost")
    _add_switch(command, "DecodingDefaults.ignore_generation_config", "leave out the model's own decoding settings")
    _add_flags(command, "Server", _SERVER_FLAGS)
    _add_switch(command, "Server.allow_unauthenticated", "listen on any address with no API key")
    limits = [(_field_flag(Limits, field), field.default) for field in dataclasses.fields(Limits)]
    flags = [flag._replace(help=f"{flag.help}; by default {default}") for flag, default in limits]
    _add_flags(command.add_argument_group("limits"), "Limits", flags)


def _add_report_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder")
    command.add_argument("--model_dir", action="append", default=[], help="the same, as other commands take it")
    command.add_argument("--output_file", help="by default report.html, in the run's folder or for several, here")


def _add_flags(command: argparse._ActionsContainer, owner: str, flags: Sequence[Flag]) -> None:
    for flag in flags:
        if flag.type is bool:  # A model's own settings may have turned it on.
            _add_switch(command, f"{owner}.{flag.name}", flag.help)
            _add_switch(command, f"{owner}.{flag.name}", "the opposite", value=False)
            continue
        command.add_argument(
            f"--{flag.name}",
            dest=f"{owner}.{flag.argument or flag.name}",
            type=flag.type,
            default=argparse.SUPPRESS,  # A flag that is left out passes nothing, since None is a value like any other.
            help=flag.help,
            metavar=flag.name.upper(),
            action="extend" if flag.adds else _Once,
            nargs="+" if flag.adds else None,
        )


def _add_switch(command: argparse._ActionsContainer, destination: str, summary: str, value: bool = True) -> None:
    argument = destination.rpartition(".")[2]
    flag = f"--{argument}" if value else f"--no_{argument}"
    command.add_argument(
        flag, dest=destination, action=_Once, nargs=0, const=value, default=argparse.SUPPRESS, help=summary
    )
