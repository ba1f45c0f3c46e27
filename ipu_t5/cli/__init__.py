"""The `ipu-t5` command. `arguments` has its flags, and `commands` what they do.

Nothing that loads torch is imported until the flags are parsed, so that help and a mistyped flag answer at once.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
from pathlib import Path
from typing import Callable, Sequence

from ipu_t5.cli.arguments import parse_arguments
from ipu_t5.config.gin_internals import original_error
from ipu_t5.core.errors import UserError
from ipu_t5.core.escaping import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` gives, by default the process's own, and returns its exit status."""

    def job() -> None:
        arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        from ipu_t5.cli import commands  # Loads torch.

        commands.run(arguments)

    return exit_status("ipu-t5", job)


def exit_status(program: str, job: Callable[[], None]) -> int:
    """Runs a command's job, and returns its exit status. A user's mistake gives a short message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # A file's name may be in any encoding.
    sys.path.append(str(Path.cwd()))  # For the user's own modules, as under `python -m`.
    try:
        job()
    except BrokenPipeError:  # The reader has had enough, as `head` does. This is the status that SIGPIPE would give.
        return 141
    except (UserError, OSError) as error:
        _report(f"{program}: {original_error(error)}")
        return 2
    except KeyboardInterrupt:
        _report(f"{program}: Interrupted.")
        return 130
    finally:
        _drop_unwritable_output()
    return 0


def _report(message: str) -> None:
    if sys.stderr:
        with contextlib.suppress(OSError, ValueError):  # The status has to say it alone.
            print(printable(message), file=sys.stderr)


def _drop_unwritable_output() -> None:
    """Empties a stream that can't be flushed. Python would try again on exit, complain, and make the status 120."""
    for stream in (each for each in (sys.stdout, sys.stderr) if each and not each.closed):
        try:
            stream.flush()
        except OSError:
            with Path(os.devnull).open("wb") as nowhere, contextlib.suppress(io.UnsupportedOperation):
                os.dup2(nowhere.fileno(), stream.fileno())
