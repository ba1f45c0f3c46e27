"""The `ipu-t5` command. `arguments` has its flags, and `commands` what they do.

Nothing that loads torch is imported until the flags are parsed, so that help and a mistyped flag answer at once.
"""

from __future__ import annotations

import io
import sys
from pathlib import Path
from typing import Callable, Sequence

from ipu_t5.cli.arguments import make_parser
from ipu_t5.config.gin_internals import original_error
from ipu_t5.core.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` gives, by default the process's own, and returns its exit status."""
    arguments = make_parser().parse_args(argv)

    def job() -> None:
        from ipu_t5.cli import commands  # Loads torch.

        commands.run(arguments)

    return exit_status("ipu-t5", job)


def exit_status(program: str, job: Callable[[], None]) -> int:
    """Runs a command's job, and returns its exit status. A user's mistake gives a short message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    sys.path.append(str(Path.cwd()))  # For the user's own modules, as under `python -m`.
    try:
        job()
    except (UserError, OSError) as error:
        print(f"{program}: {original_error(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{program}: Interrupted.", file=sys.stderr)
        return 130
    return 0
