"""Bindings that gin accepts but that would do nothing: it takes any name for a macro or a scope."""

from __future__ import annotations

import inspect
import re
from typing import Any, Callable, Iterator, Sequence

import gin

from ipu_t5 import schedules
from ipu_t5.config.gin_files import find_file, is_ours
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.optim.optimizers import OPTIMIZERS

_INCLUDE = re.compile(r"""^\s*include\s+['"](.+?)['"]""", re.MULTILINE)


def check_macros_and_scopes_used(files: Sequence[str], bindings: Sequence[str]) -> None:
    """Call this once all is parsed."""
    sources = [text for file in files for text in _texts(file)]
    config = "\n".join([*sources, *bindings, gin.config_str()])
    macros = set(re.findall(r"%([\w./]+)", config))
    arguments = inspect.signature(gin.get_configurable("ipu_t5.Model")).parameters
    for text in [*sources, *bindings]:
        for scope, selector, argument in _bound_names(text):
            name = f"{scope}/{selector}" if scope else selector
            if not argument and name not in macros:
                hint = f" Did you mean Model.{name}?" if name in arguments else did_you_mean(name, macros)
                if hint or text in bindings:  # A file may well hold macros for other files' use.
                    raise UserError(f"Nothing uses the macro {name}, so setting it would change nothing.{hint}")
            if argument and scope and is_ours(selector) and not re.search(rf"[@/]{re.escape(scope)}/", config):
                raise UserError(f"Nothing runs in the scope {scope!r}. Write {selector}.{argument} without it.")


def check_training_settings_used(bindings: Sequence[str], optimizer: Callable[[], Any]) -> None:
    """Settings of an optimizer or a schedule that the model doesn't use."""
    optimizers = {kind.__name__ for kind in OPTIMIZERS.values()}
    for _, selector, argument in _bound_names("\n".join(bindings)):
        name = selector.rpartition(".")[2]
        if argument and name in optimizers and name != type(optimizer()).__name__:
            raise UserError(f"{name}.{argument} is set, but {name} isn't in use. Add Model.optimizer = @{name}().")
        if argument and inspect.isclass(getattr(schedules, name, None)) and name not in _referenced():
            raise UserError(
                f"{name}.{argument} is set, but {name} isn't in use. Add Model.learning_rate_schedule = @{name}()."
            )


def check_no_placeholders(method: str) -> None:
    """Names a `%gin.REQUIRED` that `method` would meet."""
    for key in re.findall(r"^(\S+) = \\?\s*%gin\.REQUIRED", gin.config_str(), re.MULTILINE):
        if not re.fullmatch(rf"Model\.(?!{method}\.)\w+\.\w+", key):
            raise UserError(
                f"{key} needs a value. A run's record leaves one open where it was a Python object. "
                "Give it with --gin_param or a flag, or use Python."
            )


def _referenced() -> list[str]:
    return re.findall(r"@[\w./]*?(\w+)\b(?![./])", gin.config_str())


def _texts(file: str) -> Iterator[str]:
    if path := find_file(file):
        text = path.read_text(encoding="utf-8-sig")
        if "__gin__" not in text:  # Dynamic registration gives names a meaning that only gin knows.
            yield text
        for included in _INCLUDE.findall(text):
            yield from _texts(included)


def _bound_names(text: str) -> Iterator[tuple[str, str, str]]:
    for statement in gin.config_parser.ConfigParser(text, gin.config.ParserDelegate()):
        if isinstance(statement, gin.config_parser.BindingStatement):
            yield statement[:3]
