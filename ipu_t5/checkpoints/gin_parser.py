"""A Mesh gin file as data. Its imports are of packages that no longer load, so gin itself can't be given it."""

from __future__ import annotations

import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

from gin import config_parser

from ipu_t5.core.errors import UserError, first_line

CONFIG_FILE = "operative_config.gin"
OURS_BESIDE_MESH = "ipu_t5_operative_config.gin"  # A run's own record, where Mesh's has the usual name.


class Unbound:
    """The value of an argument that nothing sets. None is a value like any other."""


@dataclass(frozen=True, repr=False)
class Macro:
    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(frozen=True, repr=False)
class Reference:
    selector: str
    is_called: bool = False

    @property
    def name(self) -> str:
        return self.selector.rpartition("/")[2].rpartition(".")[2]

    def __repr__(self) -> str:
        return f"@{self.selector}{'()' if self.is_called else ''}"


class Binding(NamedTuple):
    """`scope/selector.argument = value`. A macro has no argument."""

    scope: str
    selector: str
    argument: str
    value: Any
    source: str

    @property
    def name(self) -> str:
        """Without its module, of which a file may write any tail: `run`, `utils.run` and so on."""
        return self.selector.rpartition(".")[2] if self.argument else self.selector

    @property
    def key(self) -> str:
        return f"{self.name}.{self.argument}" if self.argument else self.name

    def __str__(self) -> str:
        scope, argument = self.scope and f"{self.scope}/", self.argument and f".{self.argument}"
        return f"{scope}{self.selector}{argument} = {self.value!r}"


class Bindings:
    """Later ones replace earlier ones. A key is "configurable.argument", or a macro's name."""

    def __init__(self) -> None:
        self._bindings: dict[tuple[str, str], Binding] = {}

    def __iter__(self) -> Iterator[Binding]:
        return iter(list(self._bindings.values()))

    def add(self, binding: Binding) -> None:
        self._bindings[binding.scope, binding.key] = binding

    def find(self, key: str, scope: str = "") -> Binding | None:
        return self._bindings.get((scope, key)) or self._bindings.get(("", key))

    def get(self, key: str, default: Any = Unbound, scope: str = "") -> Any:
        """The value with its macros filled in. One that is just a macro with no value counts as unbound."""
        binding = self.find(key, scope)
        value = self.resolved(binding.value) if binding else Unbound
        return default if value is Unbound or isinstance(value, Macro) else value

    def resolved(self, value: Any, within: tuple[str, ...] = ()) -> Any:
        def fill(item: Any) -> Any:
            if not isinstance(item, Macro) or not (binding := self.find(item.name)):
                return item
            if item.name in within:
                raise UserError(f"{binding.source}: the macro {item} is defined by itself. Give it a value.")
            return self.resolved(binding.value, (*within, item.name))

        return map_leaves(fill, value)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)


def statements(text: str, source: str) -> list[Any]:
    """Each is a `Binding`, or one of gin's import or include statements."""
    try:
        parsed = list(config_parser.ConfigParser(text, _AsData()))
    except (SyntaxError, ValueError, TypeError, tokenize.TokenError) as error:
        line = f", line {error.lineno}," if isinstance(error, SyntaxError) and "\n" in text else ""
        cause = error.msg if isinstance(error, SyntaxError) else first_line(error)
        raise UserError(f"{source}{line} isn't valid gin ({cause}). Correct it, and put quotes around text.") from None
    return [
        Binding(each.scope, each.selector, each.arg_name, each.value, source)
        if isinstance(each, config_parser.BindingStatement)
        else each
        for each in parsed
        if not isinstance(each, config_parser.BlockDeclaration)
    ]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} isn't UTF-8 text. Restore it, or save it as UTF-8.") from None


def read_bindings(path: Path) -> Bindings:
    """An operative config's, or none if there is no such file."""
    bindings = Bindings()
    for statement in statements(read_text(path), str(path)) if path.is_file() else ():
        if isinstance(statement, Binding):
            bindings.add(statement)
    return bindings


class _AsData(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)
