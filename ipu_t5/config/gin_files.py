"""Reading gin files and bindings, with short names for the files that ship in `gin/`."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import tokenize
from pathlib import Path
from typing import IO, Any, Iterator, Sequence

import gin

from ipu_t5.core.checks import PathLike
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean

MODULE = "ipu_t5"
BUNDLED = Path(__file__).parent.parent / "gin"
if not BUNDLED.is_dir():  # A checkout without symbolic links.
    BUNDLED = Path(__file__).parent.parent.parent / "gin"


def parse_gin(files: Sequence[PathLike] | PathLike = (), bindings: Sequence[str] | str = ()) -> None:
    """Parses `files` in order and then `bindings`. Later ones win. Models made afterwards take their settings."""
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
    try:
        yield
    except UserError:
        raise
    except (ValueError, SyntaxError, KeyError, ImportError, OSError, TypeError, tokenize.TokenError) as error:
        cause = " ".join(str(error).split())
        if macro := re.search(r"configurable 'macro' .*? in scope '(.*?)'", cause):
            raise UserError(f"The gin macro %{macro[1]} has no value. Set it, as in {macro[1]} = 1.") from None
        remedy = "Check the spelling, and put quotes around text."
        raise UserError(f"gin refused {source}: {cause}{_near_parameters(cause) or ' ' + remedy}") from error


def is_ours(selector: str) -> bool:
    return getattr(gin.get_configurable(selector), "__module__", "").partition(".")[0] == MODULE


def _near_parameters(cause: str) -> str:
    match = re.match(r"Configurable '([\w.]+)' doesn't have a parameter named '(\w+)'", cause)
    return did_you_mean(match[2], inspect.signature(gin.get_configurable(match[1])).parameters) if match else ""


def find_file(name: str) -> Path | None:
    candidates = (Path(name).expanduser(), BUNDLED / name, BUNDLED.parent / name, BUNDLED.parent.parent / name)
    return next((path for path in candidates if path.is_file()), None)


def _open(name: str) -> IO[Any]:
    return (find_file(name) or Path(name)).open(encoding="utf-8-sig")


# Ahead of gin's own readers: one decodes by the locale, and the other crashes on `models/small.gin` when the user
# has a `models` folder. gin has no public way to go first.
gin.config._FILE_READERS.insert(0, (_open, lambda name: find_file(name) is not None))
