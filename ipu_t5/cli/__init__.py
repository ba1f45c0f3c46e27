"""The `ipu-t5` command."""

from __future__ import annotations

import argparse
import io
import json
import math
import re
import sys
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence

from ipu_t5.cli.arguments import make_parser
from ipu_t5.cli.bindings import bind_saved_settings_underneath, bind_users_settings, bound
from ipu_t5.cli.demo import run_demo
from ipu_t5.cli.ipu_check import run_check
from ipu_t5.cli.tasks import task_lines
from ipu_t5.config.gin_files import gin_errors
from ipu_t5.config.unused_bindings import check_training_settings_used
from ipu_t5.core.errors import UserError
from ipu_t5.core.processes import is_first_process
from ipu_t5.inference.outputs import as_line, as_lines
from ipu_t5.model import Model
from ipu_t5.reports.web_page import write_report


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    return exit_status("ipu-t5", lambda: _print(_run(arguments)))


def exit_status(program: str, job: Callable[[], None]) -> int:
    """Runs a command's job. A user's mistake gives a short message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    sys.path.append(str(Path.cwd()))  # For the user's own modules, as under `python -m`.
    try:
        job()
    except (UserError, OSError) as error:
        message = re.sub(r"\s+In call to configurable .*", "", str(error))
        print(f"{program}: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{program}: Interrupted.", file=sys.stderr)
        return 130
    return 0


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        if is_first_process():
            print(line, flush=True)


def _run(arguments: argparse.Namespace) -> Iterable[str]:
    """Returns the lines for stdout."""
    command = arguments.command
    if command == "report":
        return (
            [write_report([*arguments.runs, *arguments.model_dir], arguments.output_file)] if is_first_process() else []
        )
    bind_users_settings(arguments)
    if command == "tasks":
        return task_lines()
    if command == "ipu-check":
        return run_check(arguments)
    if command == "demo":
        return run_demo(bound("Model.model_dir"))
    bind_saved_settings_underneath(arguments)
    with gin_errors("the settings"):
        model = Model()  # type: ignore[call-arg]
    check_training_settings_used(arguments.gin_param, lambda: model.optimizer)
    result = getattr(model, command)()
    if command == "eval":
        return map(_metrics_line, result)
    if command == "predict" and bound("Model.predict.output_file") is None:
        return as_lines(result, bound("Model.predict.json_lines"))
    if command == "score":
        return map(as_line, result[0])
    return [] if command in ("train", "finetune", "predict") or result is None else [str(result)]


def _metrics_line(metrics: dict[str, Any]) -> str:
    """JSON has no NaN, so an undefined metric is null."""
    undefined = [name for name, value in metrics.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps({**metrics, **dict.fromkeys(undefined)}, default=str)
