"""What each command does. Most make a `Model` and call one method, with the flags as ordinary arguments.

Whatever no flag gives comes from gin, as it does in Python. So the order of precedence is a run's operative config,
then each --gin_file, then --gin_param, then the other flags.
"""

from __future__ import annotations

import argparse
import importlib
import json
import math
import sys
from pathlib import Path
from typing import Any, Iterable

import gin

from ipu_t5.checkpoints.gin_parser import Reference
from ipu_t5.checkpoints.manager import CheckpointManager
from ipu_t5.checkpoints.mesh.checkpoint import run_folder
from ipu_t5.cli.arguments import TRAINING_COMMANDS, Flags, flags_by_setting, group_flags, parse_arguments
from ipu_t5.cli.demo import run_demo
from ipu_t5.cli.predict import predict_lines
from ipu_t5.cli.serve import serve
from ipu_t5.cli.tasks import task_lines
from ipu_t5.cli.unused_flags import check_flags_used
from ipu_t5.config import gin_internals, unused_bindings
from ipu_t5.config.arguments import NAMES
from ipu_t5.config.gin_files import MODULE, gin_errors, parse_gin
from ipu_t5.config.operative_config import parse_operative_config
from ipu_t5.config.registry import TOTALS, bindings_of
from ipu_t5.config.stages import EarlierStages
from ipu_t5.core.checks import PathLike, local_path
from ipu_t5.core.errors import UserError
from ipu_t5.core.escaping import printable
from ipu_t5.core.logging import log
from ipu_t5.core.processes import is_first_process, under_torchrun
from ipu_t5.core.setting_names import on_command_line
from ipu_t5.data.checks.text_policy import TextPolicy
from ipu_t5.data.dataset import name_of_source
from ipu_t5.data.registry import is_provider
from ipu_t5.data.tables import resolve_source
from ipu_t5.decoding.options import DEFAULT_OPTIONS, Decoding
from ipu_t5.inference.inputs import Inputs
from ipu_t5.inference.prediction import as_line, as_lines
from ipu_t5.model import Model
from ipu_t5.nn.lora import LoRA
from ipu_t5.pretrained import estimator_for
from ipu_t5.training.open_tasks import TaskOrName
from ipu_t5.training.run_settings import arguments_of
from ipu_t5.training.validation import Validation

_TASK = "mixture_or_task_name"
_NEED_NO_RUN = ("check", "plan", "compile")
_NO_RUN = "runs/not-yet-started"  # Those commands write nothing there.
_READ_BY_PROGRAMS = ("predict", "export", "report")  # In a pipe, their texts and paths stay exact.
_SPLIT_ARGUMENTS = {"eval": "split", "score": "mixture_or_task_split"}
_SETTINGS_WITH_FLAGS = {"text_policy": TextPolicy, "lora": LoRA, "validation": Validation}


def run(arguments: argparse.Namespace) -> None:
    """Does what the parsed command line asks, and prints the result."""
    if arguments.command not in ("report", "serve"):
        _parse_users_gin(arguments)
    is_exact = arguments.command in _READ_BY_PROGRAMS and not (sys.stdout and sys.stdout.isatty())
    with on_command_line(_spellings(arguments)):
        for line in _output_lines(arguments):
            if is_first_process():
                print(line if is_exact else printable(line), flush=True)


def _spellings(arguments: argparse.Namespace) -> dict[str, str]:
    """How messages should name each setting: by its flag, unless it has none, or the user gave it in gin."""
    spellings = {name: f"Model.{name}" for name in (*NAMES, "vocabulary")}
    spellings.update(flags_by_setting(arguments.command))
    if arguments.command in ("train", "finetune"):  # They decode only to validate.
        spellings.update({name: f"Validation.{name}" for name in (*DEFAULT_OPTIONS, "rank_labels")})
    given = {argument for keywords in group_flags(arguments).values() for argument in keywords}
    for owner in ("add_task", "Decoding", "Model", f"Model.{arguments.command}", "Validation", "LoRA"):
        for argument in bindings_of(owner).keys() - given:
            spellings[f"{owner}'s {argument}" if owner in ("Validation", "LoRA") else argument] = f"{owner}.{argument}"
    return spellings


def _output_lines(arguments: argparse.Namespace) -> Iterable[str]:
    if arguments.command == "report":
        from ipu_t5.reports.web_page import write_report

        runs = [*arguments.runs, *arguments.model_dir]
        return [write_report(runs, arguments.output_file)] if is_first_process() else []
    flags = group_flags(arguments)
    if arguments.command == "serve":
        serve(flags)
        return []
    scores_files = arguments.command == "score" and _argument(flags, "Model.score", "inputs") is not None
    check_flags_used(arguments.command, flags, arguments.gin_param, scores_files)
    if arguments.command == "tasks":
        return task_lines()
    if arguments.command == "ipu-check":
        from ipu_t5.cli.ipu_check import run_check  # Loads the IPU code.

        return run_check(arguments)
    if arguments.command == "demo":
        return run_demo(**{**flags["Model"], "model_dir": _argument(flags, "Model", "model_dir")})
    if "source" in flags["load"]:
        return predict_lines(flags)
    if flags["FilePrediction"]:
        raise UserError("--output_column is for a table, which only --model writes. Give that, or leave it out.")
    if arguments.command in ("train", "finetune"):
        _make_earlier_stages(arguments, flags)
    return _call_model(arguments.command, flags)


def _parse_users_gin(arguments: argparse.Namespace) -> None:
    for folder in (folder for folders in arguments.gin_search_paths for folder in folders.split(",")):
        gin.add_config_file_search_path(folder)
    for module in arguments.module_import:
        if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
            raise UserError(f"--module_import takes a module's name, such as my_tasks for my_tasks.py, not {module!r}.")
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UserError(
                f"--module_import {module} failed: {error}. Check the name, and the working folder."
            ) from None
        parse_gin(bindings=f"import {module}")  # Through gin too, so that the run's operative config has it.
    parse_gin(arguments.gin_file, arguments.gin_param)


def _make_earlier_stages(arguments: argparse.Namespace, flags: Flags) -> None:
    """Trains the stages that come before an operative config's own, if the command is one that repeats its run."""
    given = {f"{owner}.{argument}" for owner, keywords in flags.items() for argument in keywords}
    if given != {"Model.model_dir"} or arguments.gin_param or len(arguments.gin_file) != 1:
        return  # It isn't clear which stages the other settings are for, so `Model` refuses.
    model_dir = flags["Model"]["model_dir"]
    calls = EarlierStages(**bindings_of("EarlierStages")).to_make(CheckpointManager(run_folder(model_dir)))
    for command, name, last_step in calls:
        file = Path(arguments.gin_file[0]).with_name(name)
        log.info(f"Repeating the run's earlier stage up to step {last_step}, from {file}.")
        with gin_internals.using_bindings({}):
            run(parse_arguments([command, f"--gin_file={file}", f"--model_dir={model_dir}"]))


def _call_model(command: str, flags: Flags) -> Iterable[str]:
    """Calls the method that has the command's name, and returns its result as lines."""
    model_dir = _model_dir(command, flags)
    if model_dir is gin.REQUIRED:
        unused_bindings.check_no_placeholders(command)
    scores_a_task = command == "score" and _argument(flags, "Model.score", "inputs") is None
    takes_task = command in ("check", "train", "finetune", "eval") or scores_a_task
    is_whole_stage = bool(bindings_of("EarlierStages"))  # What the stage before it bound mustn't show through.
    if (takes_task or command in TRAINING_COMMANDS) and not is_whole_stage:
        users_bindings = gin_internals.current_bindings()  # These came first, since they may say where the run is.
        parse_operative_config(run_folder(model_dir), for_training=command in TRAINING_COMMANDS)
        if "decoding" in users_bindings.get(("", f"{MODULE}.Validation"), {}):  # It stands for the run's options.
            gin_internals.unbind(f"{MODULE}.Validation", DEFAULT_OPTIONS)
        if users_bindings.get(("", f"{MODULE}.Model.train"), {}).keys() & TOTALS:
            gin_internals.unbind(f"{MODULE}.Model.train", TOTALS)
        gin_internals.add_bindings(users_bindings)
    if flags["add_task"].keys() & {"test_file", "validation_file"} == {"test_file"} and command in _SPLIT_ARGUMENTS:
        flags[f"Model.{command}"].setdefault(_SPLIT_ARGUMENTS[command], "test")
    flags["add_task"] = _add_task_keywords(flags)
    for name, given in flags.items():
        # gin evaluates a binding even if an argument beats it, and it may be a macro or a placeholder with no value.
        gin_internals.unbind(f"{MODULE}.{name}", given)
    gin_internals.unbind(f"{MODULE}.Decoding", flags[f"Model.{command}"] if command != "compile" else ())
    if flags["add_task"]:  # gin itself makes the call for a reference, as in `Validation.task = @add_task()`.
        gin_internals.add_bindings({("", f"{MODULE}.add_task"): flags["add_task"]})
    unused_bindings.check_no_placeholders(command)

    model = _make_model(model_dir, flags)
    keywords = _method_keywords(command, flags)
    if takes_task:
        keywords[_TASK] = _task(command, flags, model_dir)
    for unused in model._arguments.unused_bindings(command):
        if unused.is_mistake:  # The method warns of the others.
            raise UserError(unused.message)
    result = getattr(model, command)(**keywords)
    if command in ("train", "finetune") and _has_test_file(keywords[_TASK]):
        return [_metrics_line({**each, "split": "test"}) for each in model.eval(keywords[_TASK], split="test")]
    return _result_lines(command, flags, result)


def _has_test_file(task: Any) -> bool:
    """Whether it is the Task of the file flags or of `add_task`'s bindings, and has a test split."""
    return is_provider(task) and task.name == bindings_of("add_task").get("name") and "test" in task.splits


def _argument(flags: Flags, name: str, argument: str) -> Any:
    """The value that a flag gives to an argument of the configurable `name`, or else gin's, or else None."""
    if argument in flags[name]:
        return flags[name][argument]
    with gin_errors(f"{name}.{argument}"):
        return gin_internals.evaluate(bindings_of(name).get(argument))


def _model_dir(command: str, flags: Flags) -> PathLike:
    model_dir = _argument(flags, "Model", "model_dir")
    if model_dir is None and command not in _NEED_NO_RUN:
        raise UserError(f"Say where the run is, with --model_dir{' or --model' if command == 'predict' else ''}.")
    return _NO_RUN if model_dir is None else model_dir


def _make_model(model_dir: PathLike, flags: Flags) -> Model:
    keywords = {**flags["Model"], "model_dir": model_dir}
    # Every operative config names its estimator, and an unchanged gin file must still spread out under torchrun.
    estimator = gin_internals.as_data(bindings_of("Model").get("estimator"))
    if under_torchrun() and isinstance(estimator, Reference) and estimator.name == "TorchEstimator":
        keywords["estimator"] = None
    with gin_errors("the settings"):
        if flags["load"]:
            keywords["estimator"] = estimator_for(flags["load"].get("precision", "auto"), flags["load"].get("device"))
        model = Model(**keywords)
        for name, cls in _SETTINGS_WITH_FLAGS.items():
            if changes := flags[cls.__name__]:  # The other fields stay as gin or the run has them.
                current = getattr(model, name)
                kept = {} if current is None else arguments_of(current)
                setattr(model, name, cls(**{**kept, **changes}))
    return model


def _method_keywords(command: str, flags: Flags) -> dict[str, Any]:
    """The arguments that flags give to the command's method, apart from a Task."""
    keywords = dict(flags[f"Model.{command}"])
    if flags["read_texts"] and (file := _argument(flags, "Model.predict", "input_file")):
        keywords["input_file"] = Inputs.of(file, **flags["read_texts"])
    if flags["DecodingDefaults"] and _argument(flags, f"Model.{command}", "decoding") is None:
        bound = {name: _argument(flags, f"Model.{command}", name) for name in DEFAULT_OPTIONS}
        keywords["decoding"] = Decoding(**{name: value for name, value in bound.items() if value is not None})
    if flags["Judges"]:
        from ipu_t5.attributes.judges import Judges

        keywords["judges"] = Judges(**flags["Judges"])
    return keywords


def _add_task_keywords(flags: Flags) -> dict[str, Any]:
    """The arguments that flags give to `add_task`. Files replace their own split, and a run keeps its others."""
    options = dict(flags["add_task"])
    files = {split: paths for split in ("train", "validation", "test") if (paths := options.pop(f"{split}_file", None))}
    if not files:
        return options
    earlier = _argument(flags, "add_task", "splits") or {}
    splits = dict(earlier)
    splits.update(
        {split: paths[0] if len(paths) == 1 else list(dict.fromkeys(paths)) for split, paths in files.items()}
    )
    keywords: dict[str, Any] = {"splits": splits}
    if "train" in files or _argument(flags, "add_task", "name") is None:
        keywords["name"] = name_of_source(Path(next(iter(files.values()))[0]))
    if "validation" in files:
        keywords["validation_size"] = None
    elif "validation_size" in options:
        splits.pop("validation", None)
    stated = bindings_of("add_task").get("encoding")
    if stated and earlier:  # It holds for the files that it was stated for, and a new one has only the flag's.
        by_split = stated if isinstance(stated, dict) else dict.fromkeys(earlier, stated)
        kept = {split: by_split.get(split) for split in splits if _paths(splits[split]) == _paths(earlier.get(split))}
        encodings = {**kept, **(dict.fromkeys(files, options.pop("encoding")) if "encoding" in options else {})}
        keywords["encoding"] = {split: encoding for split, encoding in encodings.items() if encoding} or None
    return {**keywords, **options}


def _paths(source: Any) -> Any:
    return source and resolve_source(source)


def _task(command: str, flags: Flags, model_dir: PathLike) -> TaskOrName:
    """The Task that the flags name or make from files, or else gin's for this method, or else the one trained on."""
    named = flags[f"Model.{command}"].get(_TASK)
    keywords = flags["add_task"]
    if "splits" in keywords and named is not None:
        raise UserError("Give either --task, or --train_file and --validation_file.")
    candidates = [named, *(bindings_of(f"Model.{method}").get(_TASK) for method in (command, "train", "finetune"))]
    task = next((candidate for candidate in candidates if candidate is not None), None)
    with gin_errors(f"the arguments of {command}"):
        if "splits" in keywords or _means_add_task(task):
            return gin.get_configurable(f"{MODULE}.add_task")()
        if task is not None and keywords:
            raise UserError(f"--{next(iter(keywords))} is for a Task made from files. Give --train_file, not --task.")
        task = gin_internals.evaluate(task)
    if task is None or task is gin.REQUIRED:
        folder = local_path(model_dir)
        no_run = "" if folder.exists() or command in TRAINING_COMMANDS else f" (there is no {folder})"
        raise UserError(f"Say which Task, with --task or --train_file, or give a run's folder as --model_dir{no_run}.")
    return task


def _means_add_task(task: Any) -> bool:
    """Whether a Task is `@add_task()`, or has the name bound for it and no module of the user's can have made it."""
    if isinstance(task, str):
        return task == bindings_of("add_task").get("name") and not gin_internals.has_imports()
    return gin_internals.as_data(task) in [
        Reference(name, is_called=True) for name in ("add_task", f"{MODULE}.add_task")
    ]


def _result_lines(command: str, flags: Flags, result: Any) -> Iterable[str]:
    if command == "eval":
        return map(_metrics_line, result)
    if command == "score":
        scores, _ = result
        return map(as_line, scores)
    if command == "predict" and _argument(flags, "Model.predict", "output_file") is None:
        return as_lines(result, _argument(flags, "Model.predict", "json_lines"))
    return [str(result)] if command in ("check", "export", "plan") else []


def _metrics_line(metrics: dict[str, Any]) -> str:
    """One line of JSON. JSON has no NaN, so an undefined metric is null."""
    undefined = [name for name, value in metrics.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps({**metrics, **dict.fromkeys(undefined)}, default=str)
