"""Reading gin files and bindings, with short names for the files that ship in `gin/`."""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import re
import tokenize
from pathlib import Path
from typing import IO, Iterable, Iterator, Sequence

import gin
from gin import config_parser

from ipu_t5.checkpoints.gin_parser import Binding, Macro, Reference, map_leaves, parse_statements, read_text
from ipu_t5.config import gin_internals
from ipu_t5.core.checks import PathLike, checks_arguments
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean
from ipu_t5.core.setting_names import suggest_argument
from ipu_t5.decoding.options import DEFAULT_OPTIONS

MODULE = "ipu_t5"  # The module in each of our gin selectors, wherever the code lives.
BUNDLED = Path(__file__).parent.parent / "gin"
if not BUNDLED.is_dir():  # A checkout without symbolic links.
    BUNDLED = Path(__file__).parent.parent.parent / "gin"

NO_FILE = ""  # The source of a binding that was given by itself.
_GINS_ASIDES = re.compile(r"^malformed node or string.*?(?=Failed to parse)| In bindings string line 1 .*")
_LITERALS = {"true": "True", "false": "False", "none": "None", "null": "None"}


@checks_arguments()
def parse_gin(files: Sequence[PathLike] | PathLike = (), bindings: Sequence[str] | str = ()) -> None:
    """Parses gin files in order, and then bindings. Later ones win. Models made afterwards take their settings.

    A model warns of a binding that can have no effect, such as one of an optimizer that it doesn't use.

    Args:
        files: One or several. Each is a path, or a bundled file's name such as "models/small.gin".
        bindings: One or several, such as "Model.batch_size = 64".
    """
    for file in [files] if isinstance(files, (str, os.PathLike)) else files:
        if find_file(os.fspath(file)) is None:
            names = [path.relative_to(BUNDLED).as_posix() for path in BUNDLED.glob("*/*.gin")]
            hint = did_you_mean(os.fspath(file), names) or " Check the path."
            raise NotFoundError(f"There is no gin file {file}, here or among the bundled ones.{hint}")
        with gin_errors(str(file)):
            gin.parse_config_file(os.fspath(file))
        _remember(_file_bindings(os.fspath(file)))
    for binding in [bindings] if isinstance(bindings, str) else bindings:
        with gin_errors(repr(binding)):
            gin.parse_config(binding)
        _remember(text_bindings(binding, NO_FILE))


def text_bindings(text: str, source: str) -> list[Binding]:
    """The bindings of some gin text and of the files that it includes, as data."""
    statements = parse_statements(text, source)
    imports = [each.module for each in statements if isinstance(each, config_parser.ImportStatement)]
    is_dynamic = "__gin__.dynamic_registration" in imports  # Its names then have a meaning that only gin knows.
    bindings = []
    for statement in statements:
        if isinstance(statement, config_parser.IncludeStatement):
            bindings += _file_bindings(statement.filename)
        elif isinstance(statement, Binding) and not is_dynamic:
            bindings.append(statement)
    return bindings


def loose_bindings() -> list[Binding]:
    """The bindings of `parse_gin` that are still in force, and that nothing in their own file refers to."""
    bound = gin_internals.current_bindings()
    return [
        binding
        for (scope, selector, argument), binding in list(_loose_by_key().items())
        if map_leaves(gin_internals.as_data, bound.get((scope, selector), {}).get(argument, ...)) == binding.value
    ]


def names_used(values: Iterable[object]) -> set[str]:
    """What some of gin's values refer to, each written as `%macro`, `@configurable` or `scope/`."""
    leaves: list[object] = []
    map_leaves(leaves.append, list(values))
    names = {repr(leaf) for leaf in leaves if isinstance(leaf, Macro)}
    for reference in (leaf for leaf in leaves if isinstance(leaf, Reference)):
        names.update([f"@{reference.name}"], (f"{scope}/" for scope in reference.selector.split("/")[:-1]))
    return names


def names_needed(binding: Binding) -> set[str]:
    """What must be used for a binding to have any effect, written as by `names_used`."""
    if not binding.argument:
        return {f"%{_macro_name(binding)}"}
    return {f"@{binding.name}", *(f"{scope}/" for scope in binding.scope.split("/") if scope)}


def _macro_name(binding: Binding) -> str:
    return f"{binding.scope}/{binding.selector}" if binding.scope else binding.selector


def _file_bindings(file: str) -> list[Binding]:
    path = find_file(file)
    return text_bindings(read_text(path), file) if path else []


def _remember(bindings: Sequence[Binding]) -> None:
    """Notes which of one source's bindings are loose. The others are unused only if the user overrides their use."""
    used = names_used(binding.value for binding in bindings)
    for binding in bindings:
        if binding.argument:
            key = binding.scope, gin_internals.matching_selectors(binding.selector)[0], binding.argument
        else:
            key = _macro_name(binding), gin_internals.MACRO_SELECTOR, "value"
        if names_needed(binding) <= used:
            _loose_by_key().pop(key, None)
        else:
            _loose_by_key()[key] = binding


def _loose_by_key() -> dict[tuple[str, str, str], Binding]:
    """Our record, since gin keeps none of where a binding came from. As a singleton, `gin.clear_config` empties it."""
    return gin.config.singleton_value(f"{MODULE}.loose_bindings", dict)


@contextlib.contextmanager
def gin_errors(source: str) -> Iterator[None]:
    """Turns an error in parsing or evaluating `source` into a `UserError` of one line."""
    try:
        yield
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"In {source}, a macro, reference or included file leads back to itself.") from None
    except (ValueError, SyntaxError, KeyError, ImportError, OSError, TypeError, tokenize.TokenError) as error:
        cause = _GINS_ASIDES.sub("", " ".join(str(error).split()))
        if macro := re.search(r"configurable 'macro' .*? in scope '(.*?)'", cause):
            raise UserError(f"The gin macro %{macro[1]} has no value. Set it, as in {macro[1]} = 1.") from None
        raise UserError(f"gin refused {source}: {cause.rstrip('.')}.{_remedy(error, cause)}") from error


def is_library_configurable(selector: str) -> bool:
    """Whether a configurable is defined in this package, and not by the user."""
    return getattr(gin.get_configurable(selector), "__module__", "").partition(".")[0] == MODULE


def _remedy(error: Exception, cause: str) -> str:
    """A sentence on how to correct what gin refused, led by a space, or "" if its own words are all that is known."""
    if match := re.match(r"Configurable '([\w.]+)' doesn't (?:have a parameter named|include kwarg) '(\w+)'", cause):
        names = list(inspect.signature(gin.get_configurable(match[1])).parameters)
        return suggest_argument(match[2], [*names, *DEFAULT_OPTIONS] if "options" in names else names)
    if match := re.match(r"No configurable matching (?:reference )?'@?([\w./]+)", cause):
        hint = did_you_mean(re.split(r"[./]", match[1])[-1], gin_internals.configurable_names())
        return hint or " If it is one of your own, import its module first."
    if not isinstance(error, SyntaxError):
        return ""
    word = re.match(r"\w*", (error.text or "")[error.offset or 0 :])
    if literal := _LITERALS.get(word[0].lower() if word else ""):
        return f" Write {literal}, as in Python."
    return " Write name = value, and put quotes around text."


def find_file(name: str) -> Path | None:
    """The user's gin file of this name, or else the bundled one, or else None."""
    candidates = (Path(name).expanduser(), BUNDLED / name, BUNDLED.parent / name, BUNDLED.parent.parent / name)
    return next((path for path in candidates if path.is_file()), None)


def _open(name: str) -> IO[str]:
    path = find_file(name) or Path(name)
    file = io.StringIO(read_text(path))
    file.name = str(path)  # For gin's errors.
    return file


# Ahead of gin's own readers: one decodes by the locale, and the other crashes on `models/small.gin` when the user
# has a `models` folder.
gin_internals.add_first_file_reader(_open, lambda name: find_file(name) is not None)
