"""`ipu-t5 report`, which reads what runs have recorded, and so needs no model and no gin."""

from __future__ import annotations

from typing import Any

_SUMMARY = "Write one HTML page about a run, or comparing several, and print its path."


def add_report_command(commands: Any) -> None:
    command = commands.add_parser("report", help=_SUMMARY, description=_SUMMARY, allow_abbrev=False)
    command.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder")
    command.add_argument("--model_dir", action="append", default=[], help="the same, as other commands take it")
    command.add_argument("--output_file", help="by default report.html, in the run's folder or for several, here")
