"""Reading the gin files that were written for Mesh, in order, into one set of bindings."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Sequence

from gin import config_parser

from ipu_t5.checkpoints.gin_parser import (
    OPERATIVE_CONFIG_FILE,
    Binding,
    Bindings,
    Macro,
    parse_statements,
    read_bindings,
    read_text,
)
from ipu_t5.checkpoints.mesh.checkpoint import mesh_checkpoint_at, starting_prefix
from ipu_t5.compat.mesh import bundled_gin_files
from ipu_t5.compat.released_models import is_in_cloud, released_model
from ipu_t5.config.gin_files import users_file
from ipu_t5.config.gin_internals import on_search_path
from ipu_t5.config.operative_config import is_operative_config
from ipu_t5.core.checks import PathLike
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean, first_line

SAVED_FILE = "mesh_config.gin"  # The bindings that a run was trained with, in Mesh's terms.
NATIVE_RUN = "trained_without_mesh_settings"  # A macro that names the operative config of a run without that file.

# Setting one of these macros always takes effect, though an operative config may have its value in its place.
_MACRO_USES = {
    "init_checkpoint": ("init_checkpoint", Macro("init_checkpoint")),
    "tokens_per_batch": ("batch_size", ("tokens_per_batch", Macro("tokens_per_batch"))),
    "eval_checkpoint_step": ("eval_checkpoint_step", Macro("eval_checkpoint_step")),
    "infer_checkpoint_step": ("eval_checkpoint_step", Macro("infer_checkpoint_step")),
}


class GinReader:
    """Reads Mesh's gin files and bindings as data. `prefixes` are folders to look in before gin's search path."""

    def __init__(self, prefixes: Sequence[str] = ()):
        self._prefixes = prefixes

    def file(self, name: str, within: tuple[str, ...] = ()) -> list[Binding]:
        """The bindings of a file and its includes. `within` is the chain of files that included it."""
        if name in within:
            raise UserError(f"The gin file {name} includes itself. Remove that include.")
        # An operative config lists the modules of the process that wrote it, which are no business of this one.
        is_saved = any(file.endswith((OPERATIVE_CONFIG_FILE, SAVED_FILE)) for file in (*within, name))
        path = self._find(name, in_packages=not is_saved)
        if path and is_operative_config(path):
            return _native_run_bindings(path)
        text = read_text(path) if path else built_in_text(name)
        return self.text(text, name, (*within, name), run_imports=not is_saved)

    def text(self, text: str, source: str, within: tuple[str, ...] = (), run_imports: bool = True) -> list[Binding]:
        """The bindings in gin text that came from `source`. It imports the user's modules, but not Mesh or T5."""
        bindings = []
        for statement in parse_statements(text, source):
            if isinstance(statement, config_parser.IncludeStatement):
                bindings += self.file(statement.filename, within)
            elif isinstance(statement, Binding):
                bindings.append(statement)
            elif run_imports and statement.module.partition(".")[0] not in ("mesh_tensorflow", "t5", "__gin__"):
                import_module(statement.module, source)
        keys = {binding.key for binding in bindings}
        for macro, (argument, value) in _MACRO_USES.items():
            if macro in keys and f"run.{argument}" not in keys:
                bindings.append(Binding("", "run", argument, value, source))
        return bindings

    def folder(self, folder: PathLike) -> list[Binding]:
        """The settings that a model was trained with, if its folder has any."""
        if is_in_cloud(folder):
            return self.file(f"{str(folder).rstrip('/')}/{OPERATIVE_CONFIG_FILE}")
        path = Path(folder).expanduser()
        is_beside_gin = starting_prefix(path) or mesh_checkpoint_at(path)
        folders = [path.parent, path] if is_beside_gin else [path]
        paths = [each / name for each in folders for name in (OPERATIVE_CONFIG_FILE, SAVED_FILE)]
        return [binding for path in paths if not is_operative_config(path) for binding in read_bindings(path)]

    def _find(self, name: str, in_packages: bool) -> Path | None:
        """The user's file of this name. Looking in a package imports it."""
        if is_in_cloud(name):
            return None
        places = [*(Path(prefix, name) for prefix in ("", *self._prefixes)), *map(Path, on_search_path(name))]
        found = next((path for place in places if (path := place.expanduser()).is_file()), None)
        return found or (users_file(name) if in_packages else None)


def built_in_text(name: str) -> str:
    """The text of one of the T5 library's gin files, or of a released model's operative config."""
    folder, _, file = name.rpartition("/")
    if is_in_cloud(name):
        released_model(folder if file == OPERATIVE_CONFIG_FILE else name)  # Refuses any other file.
        return bundled_gin_files.released_config(folder)
    if name not in bundled_gin_files.FILES:
        hint = did_you_mean(name, bundled_gin_files.FILES) or " Check the path."
        raise NotFoundError(f"There is no gin file {name}, here or among the T5 library's that ipu_t5 has.{hint}")
    return bundled_gin_files.FILES[name]


def import_module(name: str, source: str) -> None:
    """Imports a module of the user's, which `source` asked for."""
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"{source}: can't import {name} ({first_line(error)}).") from None


def merge_bindings(*layers: Sequence[Binding]) -> Bindings:
    """One set of bindings from several. Later layers win, and Mesh's own links from macros are underneath."""
    bindings = Bindings()
    for binding in (
        each for layer in [parse_statements(bundled_gin_files.LINKS, "defaults"), *layers] for each in layer
    ):
        bindings.add(binding)
    return bindings


def _native_run_bindings(record: Path) -> list[Binding]:
    """What a user means by `--gin_file=<model_dir>/operative_config.gin`, when that file is ipu_t5's record."""
    if record.with_name(SAVED_FILE).is_file():
        return list(read_bindings(record.with_name(SAVED_FILE)))
    ours = read_bindings(record)
    source = str(record)
    task = ours.get("train.mixture_or_task_name", ours.get("finetune.mixture_or_task_name", None))
    return [
        Binding("", NATIVE_RUN, "", source, source),
        Binding("", "run", "sequence_length", ours.get("Model.sequence_length", None), source),
        *([Binding("", "MIXTURE_NAME", "", task, source)] if isinstance(task, str) else []),
    ]
