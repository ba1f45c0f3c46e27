"""Runs the GPU tests, times training and decoding beside Transformers, and writes one file of results.

    make gpu-check

It runs from a checkout, installed or not, and needs no network, seqio, data or pretrained weights. Each part runs in a
process of its own, which is stopped when its share of the time is up, so a crash or a slow compiler costs only that
part's remaining rows.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

ROOT = Path(__file__).resolve().parent.parent
# The last file ends with the one test that compiles, so that a slow compiler costs no other.
TESTS = ["tests/nn/test_dropout.py", "tests/estimators/pytorch/test_trainer.py", "tests/estimators/test_cuda.py"]
# What the tests and the scripts import, besides what these bring with them.
PACKAGES = ("gin-config", "hypothesis", "pytest", "sentencepiece", "torch", "transformers")
# Each script, and its share of the time for each model. `gpu_cases.py` says what a script takes and prints.
SCRIPTS = {"Decoding": ("gpu_decoding.py", 1), "Training": ("gpu_training.py", 3)}
TESTS_SHARE = 3
SECONDS_TO_STOP = 5  # For an interrupted pytest to report the failures so far.
PEER = "Transformers"  # How the names of its settings begin.
DESCRIBE = (
    "import sys, torch, transformers, ipu_t5; "
    "print(f'{ipu_t5.TorchEstimator(sys.argv[1]).describe()}, torch {torch.__version__}, '"
    "f'Transformers {transformers.__version__}')"
)


class Outcome(NamedTuple):
    """What a part printed, and how it ended. The status is None if its time ran out."""

    lines: list[str]
    errors: list[str]
    status: int | None


def run(arguments: Sequence[Any], seconds: float) -> Outcome:
    """Runs Python with these arguments, and stops it and its compilers after so many `seconds`."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=errors,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_STOP)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        errors.seek(0)
        return Outcome(output.read().splitlines(), errors.read().splitlines(), status)


def table(results: Sequence[Mapping[str, Any]]) -> list[str]:
    """A row for each result, with its ratio to the best of Transformers' settings in the same case."""
    best: dict[str, float] = {}
    for result in results:
        if result["setting"].startswith(PEER) and "speeds" in result:
            best[result["case"]] = max(best.get(result["case"], 0), statistics.median(result["speeds"]))
    rows = [["Case", "Setting", "Real tokens a second", "Ratio", "Warm-up, seconds"], ["---"] * 5]
    cases = [result["case"] for result in results]
    for result in sorted(results, key=lambda result: cases.index(result["case"])):
        if speeds := result.get("speeds"):
            median = statistics.median(speeds)
            ratio = f"{median / best[result['case']]:.2f}" if result["case"] in best else ""
            cells = [f"{median:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})", ratio, f"{result['warm_up']:.1f}"]
        else:
            cells = [f"Failed: {result['error'].replace('|', '/')}", "", ""]
        rows.append([result["case"], result["setting"], *cells])
    return [f"| {' | '.join(row)} |" for row in rows]


def section(title: str, outcome: Outcome) -> tuple[list[str], bool]:
    """A part's lines in the file, and whether nothing of ipu_t5's failed in it."""
    if title == "Tests":  # Those that didn't run haven't passed.
        lines, has_failed = ["```", *outcome.lines[-300:], "```"], outcome.status is None
    else:
        results = [json.loads(line) for line in outcome.lines if line.startswith('{"case"')]
        lines = table(results)
        has_failed = any("error" in result and not result["setting"].startswith(PEER) for result in results)
    if outcome.status is None:
        lines += ["", "Its time ran out here, so it is incomplete. `--minutes` gives it more."]
    elif outcome.status or has_failed:
        lines += ["", f"It ended with status {outcome.status}.", "", "```", *outcome.errors[-40:], "```"]
    return ["", f"## {title}", "", *lines], not (outcome.status or has_failed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["t5-small", "flan-t5-base"], help="these, or tiny")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tests", nargs="+", default=TESTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=9.5, help="the most that it may take in all")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes

    if missing := [name for name in PACKAGES if not any(importlib.metadata.distributions(name=name))]:
        sys.exit(f"{sys.executable} lacks some packages. Run `make install-dev`, or: pip install {' '.join(missing)}")
    machine = run(["-c", DESCRIBE, arguments.device], 120)
    if machine.status != 0:
        sys.exit(machine.errors[-1] if machine.errors else "torch didn't start.")
    parts = [("Tests", ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments.tests], TESTS_SHARE)]
    for title, (script, share) in SCRIPTS.items():
        for model in arguments.models:
            options = ["--model", model, "--device", arguments.device, "--rounds", arguments.rounds]
            parts.append((f"{title}, {model}", [ROOT / "benchmarks" / script, *options], share))

    report, has_passed = ["# gpu-check", "", f"On {machine.lines[-1]}."], True
    for index, (title, command, share) in enumerate(parts):
        # What a part leaves of its time goes to the later ones.
        seconds = (deadline - time.monotonic()) * share / sum(share for *_, share in parts[index:])
        print(f"{title}: at most {seconds:.0f} s", file=sys.stderr)
        lines, is_sound = section(title, run(command, seconds))
        report += lines
        has_passed &= is_sound
        arguments.output.write_text("\n".join(report) + "\n", encoding="utf-8")
    print(*report, sep="\n")
    print(f"Written to {arguments.output}.", file=sys.stderr)
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
