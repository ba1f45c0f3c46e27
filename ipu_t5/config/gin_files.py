"""Reading gin files and bindings, with short names for the files that ship in `gin/`."""

from __future__ import annotations

import contextlib
import contextvars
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

HEADER = "# To repeat this run: ipu-t5"  # Begins each gin file that a run writes.
NO_FILE = ""  # The source of a binding that was given by itself.
_GINS_ASIDES = re.compile(r"^malformed node or string.*?(?=Failed to parse)| In bindings string line 1 .*")
_LITERALS = {"true": "True", "false": "False", "none": "None", "null": "None"}
# A reference's selector, or a binding's. Text and comments are matched first, so that nothing within them is.
_SELECTOR = re.compile(
    r"""'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"|#.*"""
    r"|@(?:\w+/)*(?P<reference>[\w.]+)|^(?:\w+/)*(?P<binding>[\w.]+)(?=\.\w+ *=)",
    re.MULTILINE,
)
_OPEN_FILES: contextvars.ContextVar[tuple[Path, ...]] = contextvars.ContextVar("open_gin_files", default=())


@checks_arguments()
def parse_gin(files: Sequence[PathLike] | PathLike = (), bindings: Sequence[str] | str = ()) -> None:
    """Parses gin files in order, and then bindings. Later ones win. Models made afterwards take their settings.

    A model warns of a binding that can have no effect, such as one of an optimizer that it doesn't use.

    Args:
        files: One or several. Each is a path, a name on gin's search path, or a bundled file's name such as
            "models/small.gin".
        bindings: One or several, such as "Model.batch_size = 64".
    """
    for file in [files] if isinstance(files, (str, os.PathLike)) else files:
        if _reader_for(os.fspath(file)) is None:
            names = [path.relative_to(BUNDLED).as_posix() for path in BUNDLED.glob("*/*.gin")]
            hint = did_you_mean(os.fspath(file), names) or " Check the path."
            raise NotFoundError(
                f"There is no gin file {file}, here, on gin's search path or among the bundled ones.{hint}"
            )
        with gin_errors(str(file)):
            gin.parse_config_file(os.fspath(file))
        _remember(_file_bindings(os.fspath(file)))
    for binding in [bindings] if isinstance(bindings, str) else bindings:
        with gin_errors(repr(binding)):
            gin.parse_config(binding)
        _remember(text_bindings(binding, NO_FILE))
    gin_internals.check_no_macro_loop()


def with_full_selectors(text: str) -> str:
    """Our own gin text, with `ipu_t5.` before each of our configurables, so that no namesake is taken for one."""

    def qualified(match: re.Match[str]) -> str:
        selector = match.lastgroup and match[match.lastgroup]
        if not selector or f"{MODULE}.{selector}" not in gin_internals.matching_selectors(f"{MODULE}.{selector}"):
            return match[0]
        return f"{match[0][: -len(selector)]}{MODULE}.{selector}"

    return _SELECTOR.sub(qualified, text)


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
    if (found := _reader_for(file)) is None:
        return []
    with found[0](found[1]) as opened:
        text = opened.read()
        return text_bindings(
            text.decode() if isinstance(text, bytes) else text, file
        )  # A user's reader may give bytes.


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
        with gin_internals.original_errors(UserError):
            yield
    except UserError:
        raise
    except (NameError, AttributeError) as error:
        cause = " ".join(str(error).split())
        if not re.search("was not provided by an import statement|Couldn't resolve selector", cause):
            raise
        raise UserError(
            f"gin refused {source}: {cause.rstrip('.')}. With dynamic registration a name is a path from an import, as "
            "in `import ipu_t5` and then `ipu_t5.Model.batch_size = 8`."
        ) from error
    except RecursionError:
        raise UserError(f"In {source}, a macro, reference or included file leads back to itself.") from None
    except (ValueError, SyntaxError, KeyError, ImportError, OSError, TypeError, tokenize.TokenError) as error:
        cause = _GINS_ASIDES.sub("", " ".join(str(error).split()))
        if macro := re.search(r"configurable 'macro' .*? in scope '(.*?)'", cause):
            raise UserError(f"The gin macro %{macro[1]} has no value. Set it, as in {macro[1]} = 1.") from None
        raise UserError(f"gin refused {source}: {cause.rstrip('.')}.{_remedy(error, cause)}") from error


def is_library_configurable(selector: str) -> bool:
    """Whether a configurable is defined in this package, and not by the user."""
    matches = map(gin.get_configurable, gin_internals.matching_selectors(selector))
    return any(getattr(match, "__module__", "").partition(".")[0] == MODULE for match in matches)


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


def users_file(name: str) -> Path | None:
    """The file on disk that gin's search path has for this name, if any."""
    return next(filter(None, map(_on_disk, gin_internals.on_search_path(name))), None)


def _on_disk(place: str) -> Path | None:
    """The file at this path, or else in the package that the path names."""
    path = Path(place).expanduser()
    if not path.is_file():
        path = Path(gin_internals.package_file(place) or path)
    return path if path.is_file() else None


def _bundled_file(name: str) -> Path | None:
    """The bundled file of this name, unless the user has one anywhere that gin would look."""
    candidates = (BUNDLED / name, BUNDLED.parent / name, BUNDLED.parent.parent / name)
    path = next((path for path in candidates if path.is_file()), None)
    others = [can_open for _, can_open in gin_internals.file_readers() if can_open is not _can_open]
    places = gin_internals.on_search_path(name)
    return None if not path or users_file(name) or any(can(place) for can in others for place in places) else path


def _reader_for(name: str) -> tuple[gin_internals.OpenFile, str] | None:
    """The reader that gin would open this file with, and the place that it would give it."""
    readers, places = gin_internals.file_readers(), gin_internals.on_search_path(name)
    return next(((read, place) for place in places for read, can_open in readers if can_open(place)), None)


def _can_open(place: str) -> bool:
    return bool(_on_disk(place) or _bundled_file(place))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """The context in which a gin file is parsed. It refuses a file that is being parsed already."""
    within = _OPEN_FILES.get()
    if (resolved := path.resolve()) in within:
        others = [str(each) for each in within[within.index(resolved) + 1 :]]
        short = f"{path.parent.name}/{path.name}"
        remedy = f"To build on the bundled one, include '{MODULE}/gin/{short}'" if (BUNDLED / short).is_file() else ""
        through = f", through {' and '.join(others)}" if others else ""
        raise UserError(f"The gin file {path} includes itself{through}. {remedy or 'Remove that include'}.")
    token = _OPEN_FILES.set((*within, resolved))
    try:
        yield
    finally:
        _OPEN_FILES.reset(token)


@contextlib.contextmanager
def _open(place: str) -> Iterator[IO[str]]:
    path = _on_disk(place) or _bundled_file(place) or Path(place)
    text = read_text(path)
    is_ours = BUNDLED.resolve() in path.resolve().parents or HEADER in text
    file = io.StringIO(with_full_selectors(text) if is_ours else text)
    file.name = str(path)  # For gin's errors.
    with reading(path):
        yield file


# Of gin's own readers, one decodes by the locale. The other logs an error for each place that has no such package, and
# crashes on `models/small.gin` when the user has a `models` folder.
gin_internals.remove_disk_readers()
gin_internals.add_first_file_reader(_open, _can_open)
