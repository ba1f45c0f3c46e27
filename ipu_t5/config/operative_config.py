"""`operative_config.gin`: the settings that a run really used, in a form that repeats it.

gin's own operative config leaves out arguments that were passed in Python, and is shared by all models in a process.
"""

from __future__ import annotations

import ast
import dataclasses
import hashlib
import numbers
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Mapping

import gin
from gin import config_parser

from ipu_t5.checkpoints.gin_parser import (
    OPERATIVE_CONFIG_FILE,
    OWN_OPERATIVE_CONFIG_FILE,
    Reference,
    map_leaves,
    parse_statements,
    read_text,
)
from ipu_t5.checkpoints.initial_weights import recorded
from ipu_t5.checkpoints.locate import hub_name
from ipu_t5.checkpoints.manager import CheckpointManager
from ipu_t5.checkpoints.mesh.checkpoint import mesh_checkpoints
from ipu_t5.config import gin_internals
from ipu_t5.config.gin_files import HEADER, gin_errors, is_library_configurable, with_full_selectors
from ipu_t5.config.registry import is_settings_class, is_settings_class_name
from ipu_t5.config.stages import Stage, write_stages
from ipu_t5.core.checks import PathLike
from ipu_t5.core.errors import UserError
from ipu_t5.data import registry
from ipu_t5.data.protocol import Provider
from ipu_t5.data.task_set import TaskSet
from ipu_t5.models.architecture import Architecture
from ipu_t5.schedules import depends_on_total
from ipu_t5.training.run_settings import RunSettings, arguments_of

if TYPE_CHECKING:
    from ipu_t5.core.tensorflow import seqio


_PLACEHOLDER = "%gin.REQUIRED"
_HELD_BY_CHECKPOINTS = (
    "Model.vocabulary = ",
    "Model.model_spec = ",
    "Model.revision = ",
    "Model.train.init_checkpoint = ",
    "Model.validation = None",
    "EarlierStages.",
)


@dataclasses.dataclass(frozen=True)
class EvaluatedReference:
    """A value that gin should compute as `@name()`."""

    name: str
    arguments: Mapping[str, Any]


@dataclasses.dataclass
class OperativeConfigWriter:
    """Writes a run's operative config, which it is asked to do once training is sure to start."""

    folder: Path
    settings: RunSettings
    vocabulary: PathLike | seqio.Vocabulary | None
    tasks: TaskSet
    origin: Mapping[str, Any]
    method: str
    epochs: float | None = None

    def arguments(self) -> dict[str, Any]:
        """`Model`'s arguments. LoRA and validation are left out when off, so that binding a field turns them on."""
        spec = self.origin.get("model_spec")
        settings = self.settings.by_name()
        off_by_default = ("lora",) if self.epochs else ("lora", "validation")
        return {
            "model_dir": self.folder,
            "model_spec": Architecture(**spec) if isinstance(spec, dict) else spec,
            **({"revision": commit} if (commit := self.origin.get("commits", {}).get("model_spec")) else {}),
            "vocabulary": self.vocabulary or self.origin.get("vocabulary"),
            **{name: value for name, value in settings.items() if value or name not in off_by_default},
        }

    def write(self, last_step: int) -> None:
        """Writes the file, for a call that trains up to `last_step`, and those of the run's earlier stages."""
        task = describe_task(self.tasks.provider, self.tasks.was_named)
        data = {"mixture_or_task_name": task, "split": self.tasks.split}
        arguments: dict[str, Any] = dict(data)
        initial = recorded(self.origin, "init_checkpoint")
        first_step = self.origin.get("first_step", 0)
        # What the run began with decides. `finetune` takes the first step from a checkpoint, which the hub's lack.
        starts_at_its_step = bool(first_step and initial and not hub_name(initial))
        is_finetuning = starts_at_its_step or bool(initial and not first_step and self.method == "finetune")
        is_finetuning = is_finetuning and not self.epochs  # Only `train` counts those.
        if is_finetuning:
            arguments.update(pretrained_model_dir=initial, finetune_steps=last_step - first_step)
        else:
            arguments.update(
                init_checkpoint=initial, **({"epochs": self.epochs} if self.epochs else {"steps": last_step})
            )
            if first_step:
                arguments["first_step"] = first_step
        method = "finetune" if is_finetuning else "train"
        step = max((checkpoint.step for checkpoint in CheckpointManager(self.folder).checkpoints()), default=first_step)
        stage = Stage(
            method,
            gin_bindings(method, self.arguments(), arguments),
            last_step,
            bool(self.epochs) or depends_on_total(self.settings.rate, gin_internals.bound_arguments),
            settings=_hash(gin_bindings("train", self._deciding_settings(), data)),
            task=_hash(gin_bindings("train", {}, data)),
            data=_hash(repr(sorted(self.tasks.fingerprints().items()))),
            first_step=step,
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        write_stages(operative_config_path(self.folder), stage, first_step)

    def _deciding_settings(self) -> dict[str, Any]:
        """The settings that can change the weights. Validation can only by stopping the run."""
        settings = self.settings
        return {
            **settings.by_name(),
            "save_checkpoints_steps": None,
            "keep_checkpoint_max": None,
            "counts_epochs": bool(self.epochs),
            "text_policy": settings.text_policy.repair_vocabulary,
            "validation": settings.validation if settings.validation and settings.validation.patience else None,
        }


def _hash(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


def is_operative_config(path: Path) -> bool:
    """Whether `path` is an operative config that ipu_t5 wrote, and not Mesh."""
    return path.is_file() and HEADER.encode() in path.read_bytes()


def operative_config_path(folder: Path) -> Path:
    """Where a run's operative config goes. A file of that name that was there first, such as Mesh's, is kept."""
    usual = folder / OPERATIVE_CONFIG_FILE
    beside_it = folder / OWN_OPERATIVE_CONFIG_FILE
    if beside_it.exists():
        return beside_it
    if is_operative_config(usual):
        return usual
    was_there_first = usual.exists() and not CheckpointManager(folder).checkpoints()
    return beside_it if was_there_first or mesh_checkpoints(folder) else usual


def gin_bindings(method: str, settings: Mapping[str, Any], arguments: Mapping[str, Any]) -> str:
    """The gin text that makes a `Model` with `settings`, and calls its `method` with `arguments`."""
    writer = _BindingWriter()
    writer.bind("Model", settings)
    writer.bind(f"Model.{method}", arguments)
    return "\n\n".join("\n".join(lines) for lines in (list(_users_own_statements()), *writer.sections) if lines)


def describe_task(provider: Provider, by_name: bool = False) -> str | EvaluatedReference:
    """A Task's name, or the call that makes it, if that can be written down."""
    if by_name and gin_internals.has_imports():
        return provider.name  # The file imports the user's modules, and they remain the Task's one definition.
    call = provider.defining_call
    return EvaluatedReference(*call) if call else provider.name


def parse_operative_config(folder: Path, for_training: bool) -> None:
    """Binds what a run's operative config holds, if it has one, over any bindings that gin has.

    Inference takes only what defines the Task. `Model` reads the rest of what it needs from the checkpoint.
    """
    path = operative_config_path(folder)
    if not path.is_file():
        return
    # Checkpoints hold their weights and vocabulary, so the files that those came from may have gone or changed.
    held = _HELD_BY_CHECKPOINTS if CheckpointManager(folder).checkpoints() else ()
    lines = read_text(path).split("\n")
    lines = ["" if line.startswith(held) and _PLACEHOLDER not in line else line for line in lines]
    if not for_training:
        lines = [line if _defines_the_task(line) else "" for line in lines]
    _check_runs_no_code("\n".join(lines), path)
    with gin_errors(str(path)):
        gin.parse_config(with_full_selectors("\n".join(lines)))


def _defines_the_task(line: str) -> bool:
    name = line.partition(" = ")[0].rpartition("/")[2]
    configurable = name.partition(".")[0]
    is_setting = configurable in ("Model", "Architecture", "EarlierStages") or is_settings_class_name(configurable)
    return not is_setting or name.endswith(".mixture_or_task_name")


class _BindingWriter:
    """Writes each binding on one line, which `parse_operative_config` relies on."""

    def __init__(self) -> None:
        self.sections: list[list[str]] = []
        self._uses: dict[str, int] = {}
        self._in_scope = False

    def bind(self, selector: str, arguments: Mapping[str, Any]) -> None:
        lines: list[str] = []
        self.sections.append(lines)
        for name, value in arguments.items():
            literal = self._literal(value)
            if literal is None:
                # A placeholder, so that repeating the run stops here instead of silently using a default.
                literal = f"{_PLACEHOLDER}  # Was a Python {type(value).__name__}, which gin can't write."
            lines.append(f"{selector}.{name} = {literal}")

    def _literal(self, value: Any) -> str | None:
        if registry.is_provider(value):  # A member of a mixture, or the Task to validate on.
            value = describe_task(registry.find(value))
        if is_settings_class(value):
            value = value()
        if is_settings_class(type(value)) or type(value) is Architecture:
            value = EvaluatedReference(type(value).__name__, arguments_of(value))
        if isinstance(value, EvaluatedReference):
            return self._reference(value)
        if isinstance(value, os.PathLike):
            return repr(str(Path(value).absolute()))
        if value is None or isinstance(value, (str, bool)):
            return repr(value)
        if isinstance(value, numbers.Real):
            return repr(int(value) if isinstance(value, numbers.Integral) else float(value))
        if isinstance(value, Mapping):
            items = {repr(key): self._literal(item) for key, item in value.items()}
            return None if None in items.values() else "{" + ", ".join(f"{k}: {v}" for k, v in items.items()) + "}"
        if isinstance(value, (list, tuple)):
            literals = [self._literal(item) for item in value]
            return None if None in literals else "[" + ", ".join(map(str, literals)) + "]"
        selector = gin_internals.lasting_selector(value)  # The user's own, as in `@my_schedule`.
        return selector and f"@{selector}"

    def _reference(self, call: EvaluatedReference) -> str:
        # The first has no scope, so that a user's plain binding replaces the saved one, unless it would inherit one.
        self._uses[call.name] = uses = self._uses.get(call.name, 0) + 1
        outer = self._in_scope
        self._in_scope = outer or uses > 1
        selector = f"number{uses}/{call.name}" if self._in_scope else call.name
        self.bind(selector, call.arguments)
        self._in_scope = outer
        return f"@{selector}()"


def _users_own_statements() -> Iterator[str]:
    """The imports, macros and bindings that configure the user's own code, such as a Task's preprocessors.

    A record can't turn on dynamic registration, which could run anything. So what only that has registered is left as a
    comment, and a value that refers to it as a placeholder.
    """
    yield from (f"import {module}" for module in gin_internals.imported_modules())
    macros: list[str] = []
    bindings: list[str] = []
    for (scope, full_selector), arguments in sorted(gin_internals.current_bindings().items()):
        is_macro = full_selector == gin_internals.MACRO_SELECTOR
        if not is_macro and is_library_configurable(full_selector):
            continue
        selector = gin_internals.lasting_selector(full_selector)
        for argument, value in sorted(arguments.items()):
            if not _is_gin_literal(value):  # Python has bound it, and will again.
                continue
            is_lasting = all(map(gin_internals.lasting_selector, gin.config.iterate_references(value)))
            key = scope if is_macro else f"{scope}/{selector or full_selector}.{argument}".lstrip("/")
            line = f"{key} = {map_leaves(_with_lasting_selector, value)!r}"
            if not selector or (is_macro and not is_lasting):
                line = f"# With dynamic registration: {line}"
            elif not is_lasting:
                line = f"{key} = {_PLACEHOLDER}  # Was {value!r}, with dynamic registration."
            (macros if is_macro else bindings).append(line)
    if bindings:
        yield from macros + bindings


def _is_gin_literal(value: Any) -> bool:
    plain = map_leaves(lambda leaf: None if isinstance(leaf, gin.config.ConfigurableReference) else leaf, value)
    try:
        return bool(ast.literal_eval(repr(plain)) == plain) and not isinstance(plain, set)
    except (ValueError, SyntaxError):
        return False


def _with_lasting_selector(leaf: Any) -> Any:
    if not isinstance(data := gin_internals.as_data(leaf), Reference):
        return data
    return Reference("/".join([*leaf.scopes, gin_internals.lasting_selector(leaf) or leaf.selector]), data.is_called)


def _check_runs_no_code(text: str, path: Path) -> None:
    """Refuses a file that would run code which came with the run.

    Importing the user's own modules, from outside the folder, is fine: that is how the file finds their Tasks.
    """
    for statement in parse_statements(text, str(path)):
        if isinstance(statement, config_parser.IncludeStatement):
            raise UserError(f"{path} includes another file, as no run's record does. Remove that line.")
        if not isinstance(statement, config_parser.ImportStatement):
            continue
        if statement.module.partition(".")[0] == "__gin__":  # Dynamic registration can call any function at all.
            raise UserError(f"{path} turns on gin's dynamic registration, which could run anything. Remove that line.")
        if _would_run_from(statement.module, path.parent.resolve()):
            raise UserError(
                f"{path} imports {statement.module}, which is code in the run's own folder, and ipu_t5 runs none "
                f"unasked. If you trust it, pass --module_import {statement.module}."
            )


def _would_run_from(module: str, folder: Path) -> bool:
    """Whether importing `module` would run a file in `folder`. A package that is imported already runs nothing more."""
    parts = module.split(".")
    search = sys.path
    for count, part in enumerate(parts, start=1):
        if loaded := sys.modules.get(".".join(parts[:count])):
            search = list(getattr(loaded, "__path__", ()))
            continue
        spec = PathFinder.find_spec(part, search)
        if spec and spec.origin and _is_within(Path(spec.origin), folder):
            return True
        # A namespace package's own list would work itself out again from `sys.path`.
        search = [str(Path(place, part)) for place in search]
    return False


def _is_within(file: Path, folder: Path) -> bool:
    """Whether a file, or a link to it, is in `folder`.

    An environment that lives in the folder, as with model_dir=".", is the user's own, and doesn't count.
    """
    is_inside = any(folder == parent.resolve() for parent in [*file.absolute().parents, *file.resolve().parents])
    return is_inside and not (folder in Path(sys.prefix).resolve().parents and Path(sys.prefix) in file.parents)
