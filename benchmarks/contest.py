"""Contestants that take turns, each in a new process, and the table of their results."""

from __future__ import annotations

import json
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, Mapping, Sequence

Result = Mapping[str, Any]
_FLAG = "--contestant="


def my_entry() -> Any:
    """In a contestant's process, what `run` was given for it. Otherwise None."""
    return json.loads(sys.argv[-1][len(_FLAG) :]) if sys.argv[-1].startswith(_FLAG) else None


def report(**figures: Any) -> None:
    """Ends a contestant's work."""
    print(json.dumps({**figures, "gb": _peak_bytes() / 1e9}))


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage starts from the parent's peak, and the parent may have converted a model.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def run(entry: Any) -> Result:
    """Runs one contestant. If its entry names a `checkout`, ipu_t5 is imported from there."""
    environment = dict(os.environ)
    if isinstance(entry, dict) and "checkout" in entry:
        entry = dict(entry)
        environment["PYTHONPATH"] = entry.pop("checkout")
    command = [sys.executable, sys.argv[0], _FLAG + json.dumps(entry)]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    result = json.loads(finished.stdout.splitlines()[-1])
    print(entry, result, file=sys.stderr)
    return result


def with_checkout(entries: Mapping[str, Mapping[str, Any]], checkout: str | None) -> dict[str, Mapping[str, Any]]:
    """The entries, and each of ipu_t5's once more from another checkout, such as the last release."""
    ours = {name: entry for name, entry in entries.items() if checkout and name.startswith("ipu_t5")}
    return {**entries, **{f"{name}, from {checkout}": {**entry, "checkout": checkout} for name, entry in ours.items()}}


def take_turns(entries: Mapping[str, Mapping[str, Any]], rounds: int) -> dict[str, list[Result]]:
    results = [{name: run({**entry, "round": number}) for name, entry in entries.items()} for number in range(rounds)]
    return {name: [of_round[name] for of_round in results] for name in entries}


def median(results: Sequence[Result], figure: str) -> float:
    return statistics.median(result[figure] for result in results)


def spread(results: Sequence[Result], figure: str, form: str) -> str:
    values = [result[figure] for result in results]
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def peak(results: Sequence[Result]) -> str:
    return f"{max(result['gb'] for result in results):.2f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print("\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), end="\n\n", flush=True)
