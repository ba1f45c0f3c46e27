"""The time from `ipu-t5 train --train_file` to its first step, and the peak memory by then.

    python benchmarks/first_step.py --checkout <a checkout of an earlier release>

Each run is a new process, on a spreadsheet of 2,000 short rows. The time is from the start of the script, and includes
the imports and saving the starting weights. The model must be in the hub's cache. Run it with nothing else busy.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import contest
import peer

ROWS = 2000


class StopAtFirstStep(logging.Handler):
    """Reports and ends the process at the first line of progress, which every release logs after its first step."""

    def __init__(self, began: float):
        super().__init__()
        self._began = began

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("step 1/"):
            contest.report(seconds=time.perf_counter() - self._began, tensorflow="tensorflow" in sys.modules)
            sys.stdout.flush()
            os._exit(0)


def measure(folder: str, round: int) -> None:
    logging.getLogger("ipu_t5").addHandler(StopAtFirstStep(time.perf_counter()))
    from ipu_t5 import cli

    flags = ["--model_dir", tempfile.mkdtemp(dir=folder), "--model_spec", peer.MODEL, "--steps", "100"]
    flags += ["--train_file", f"{folder}/reviews.csv", "--inputs", "sentiment: {text}", "--targets", "label"]
    sys.exit(cli.main(["train", *flags, "--validation_size", "0.1"]) or "It logged no first step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkout", help="measures ipu_t5 from this folder too")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        lines = [f"Order {row} came {'late,bad' if row % 2 else 'on time,good'}\n" for row in range(ROWS)]
        Path(folder, "reviews.csv").write_text("".join(["text,label\n", *lines]))
        entries = contest.with_checkout({"ipu_t5": {"folder": folder}}, arguments.checkout)
        results = contest.take_turns(entries, arguments.rounds)
    rows = [
        (name, contest.spread(r, "seconds", ".1f"), contest.peak(r), "yes" if r[0]["tensorflow"] else "no")
        for name, r in results.items()
    ]
    contest.print_table(("", "Seconds to the first step", "Peak memory, GB", "Loads TensorFlow"), rows)


if __name__ == "__main__":
    measure(**entry) if (entry := contest.my_entry()) else main()
