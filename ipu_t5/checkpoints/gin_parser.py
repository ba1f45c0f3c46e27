"""Parsing gin files into data, without applying them.

Mesh's files import packages that no longer load, so gin itself can't be given them.
"""

from __future__ import annotations

import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

from gin import config_parser

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.input_files import InputFile, NotTextError

OPERATIVE_CONFIG_FILE = "operative_config.gin"
OWN_OPERATIVE_CONFIG_FILE = "ipu_t5_operative_config.gin"  # A run's own record, where Mesh's has the usual name.


class Unbound:
    """The value of an argument that nothing sets. None is a value like any other."""


@dataclass(frozen=True, repr=False)
class Macro:
    """A use of a macro: `%name`."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(frozen=True, repr=False)
class Reference:
    """A reference to a configurable: `@scope/module.name`, with `()` if it is called."""

    selector: str
    is_called: bool = False

    @property
    def name(self) -> str:
        return self.selector.rpartition("/")[2].rpartition(".")[2]

    def __repr__(self) -> str:
        return f"@{self.selector}{'()' if self.is_called else ''}"


class Binding(NamedTuple):
    """One statement, `scope/selector.argument = value`, and the `source` that has it. A macro's has no argument."""

    scope: str
    selector: str
    argument: str
    value: Any
    source: str

    @property
    def name(self) -> str:
        """The configurable's name without its module, of which a file may write any tail: `run`, `utils.run`."""
        return self.selector.rpartition(".")[2] if self.argument else self.selector

    @property
    def key(self) -> str:
        return f"{self.name}.{self.argument}" if self.argument else self.name

    def __str__(self) -> str:
        scope = f"{self.scope}/" if self.scope else ""
        argument = f".{self.argument}" if self.argument else ""
        return f"{scope}{self.selector}{argument} = {self.value!r}"


class Bindings:
    """Bindings by scope and key, where later ones replace earlier. A key is "configurable.argument", or a macro."""

    def __init__(self) -> None:
        self._bindings: dict[tuple[str, str], Binding] = {}

    def __iter__(self) -> Iterator[Binding]:
        return iter(list(self._bindings.values()))

    def add(self, binding: Binding) -> None:
        self._bindings[binding.scope, binding.key] = binding

    def find(self, key: str, scope: str = "") -> Binding | None:
        """The binding of `key` in `scope`, or else the one without a scope."""
        return self._bindings.get((scope, key)) or self._bindings.get(("", key))

    def get(self, key: str, default: Any = Unbound, scope: str = "") -> Any:
        """The value with its macros filled in. One that is just a macro with no value counts as unbound."""
        binding = self.find(key, scope)
        value = self.resolved(binding.value) if binding else Unbound
        return default if value is Unbound or isinstance(value, Macro) else value

    def resolved(self, value: Any, within: tuple[str, ...] = ()) -> Any:
        """`value` with its macros filled in. `within` names those being filled in, to catch a cycle."""

        def fill(item: Any) -> Any:
            if not isinstance(item, Macro) or not (binding := self.find(item.name)):
                return item
            if item.name in within:
                raise UserError(f"{binding.source}: the macro {item} is defined by itself. Give it a value.")
            return self.resolved(binding.value, (*within, item.name))

        return map_leaves(fill, value)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each item within nested dicts, lists and tuples."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)


def parse_statements(
    text: str, source: str
) -> list[Binding | config_parser.ImportStatement | config_parser.IncludeStatement]:
    """Parses gin text into bindings, imports and includes. `source` names it in errors."""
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
    """A gin file's text, in whatever encoding it was saved. Every gin file is read through this."""
    try:
        return "".join(InputFile(path).lines())
    except NotTextError as error:
        raise UserError(f"{error.cause} Restore it, or save it as UTF-8.") from None


def read_bindings(path: Path) -> Bindings:
    """The bindings of an operative config, or none if there is no such file."""
    bindings = Bindings()
    if not path.is_file():
        return bindings
    for statement in parse_statements(read_text(path), str(path)):
        if isinstance(statement, Binding):
            bindings.add(statement)
    return bindings


class _AsData(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        return Reference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)
