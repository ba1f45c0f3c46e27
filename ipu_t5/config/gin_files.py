"""Reading gin files and bindings, with short names for the files that ship in `gin/`."""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import re
import tokenize
from pathlib import Path
from typing import IO, Iterator, Sequence

import gin

from ipu_t5.checkpoints.gin_parser import read_text
from ipu_t5.config import gin_internals
from ipu_t5.core.checks import PathLike
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean
from ipu_t5.decoding.options import DEFAULT_OPTIONS

MODULE = "ipu_t5"  # The module in each of our gin selectors, wherever the code lives.
BUNDLED = Path(__file__).parent.parent / "gin"
if not BUNDLED.is_dir():  # A checkout without symbolic links.
    BUNDLED = Path(__file__).parent.parent.parent / "gin"


def parse_gin(files: Sequence[PathLike] | PathLike = (), bindings: Sequence[str] | str = ()) -> None:
    """Parses gin files in order, and then bindings. Later ones win. Models made afterwards take their settings.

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
    for binding in [bindings] if isinstance(bindings, str) else bindings:
        with gin_errors(repr(binding)):
            gin.parse_config(binding)


@contextlib.contextmanager
def gin_errors(source: str) -> Iterator[None]:
    """Turns an error in parsing or evaluating `source` into a `UserError` of one line."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, SyntaxError, KeyError, ImportError, OSError, TypeError, tokenize.TokenError) as error:
        cause = " ".join(str(error).split())
        if macro := re.search(r"configurable 'macro' .*? in scope '(.*?)'", cause):
            raise UserError(f"The gin macro %{macro[1]} has no value. Set it, as in {macro[1]} = 1.") from None
        remedy = "Check the spelling, and put quotes around text."
        raise UserError(f"gin refused {source}: {cause}{_parameter_hint(cause) or ' ' + remedy}") from error


def is_library_configurable(selector: str) -> bool:
    """Whether a configurable is defined in this package, and not by the user."""
    return getattr(gin.get_configurable(selector), "__module__", "").partition(".")[0] == MODULE


def _parameter_hint(cause: str) -> str:
    match = re.match(r"Configurable '([\w.]+)' doesn't (?:have a parameter named|include kwarg) '(\w+)'", cause)
    if not match:
        return ""
    names = list(inspect.signature(gin.get_configurable(match[1])).parameters)
    return did_you_mean(match[2], [*names, *DEFAULT_OPTIONS] if "options" in names else names)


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
