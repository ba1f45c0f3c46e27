"""Training on a large CSV file that is sorted by label: its memory, its time to start, and resuming after a kill.

    python benchmarks/large_file.py --rows 1000000 4000000

Each stage is a new process that trains a tiny model, with 1,000 rows held out. The first indexes the file. The second
starts a new run from the index, and is killed between two checkpoints. The third resumes it, and must reach the first
one's weights, bit for bit. A file of 10,000 rows shows what the libraries alone cost. Run it with nothing else busy.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import contest

STEPS = 300
SAVE_EVERY = 100
KILLED_AT = 250


def write_file(path: Path, rows: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write("id,text,label\n")
        for row in range(rows):
            label = "no" if row < rows / 2 else "yes"
            file.write(f'{row},"Review {row}: the café was busy, and the ""special"" took a while to come",{label}\n')


def train(folder: str, run: str, kill: bool = False) -> None:
    import ipu_t5

    class Watch(ipu_t5.Callback):
        def on_step(self, run: ipu_t5.TrainingRun, record: dict) -> None:
            times.append(time.perf_counter())
            if kill and record["step"] == KILLED_AT:
                os.kill(os.getpid(), signal.SIGKILL)

    tiny = ipu_t5.Architecture(d_model=8, d_kv=4, d_ff=16, num_heads=2, num_layers=1)
    model = ipu_t5.Model(Path(folder, run), tiny, save_checkpoints_steps=SAVE_EVERY, callbacks=[Watch()])
    times = [time.perf_counter()]
    table = ipu_t5.Dataset(Path(folder, "large.csv"), inputs="review: {text}", targets="label", validation_size=1000)
    model.train(table, STEPS)
    contest.report(seconds=times[1] - times[0], steps=len(times) - 1)


def measure(rows: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        write_file(Path(folder, "large.csv"), rows)
        os.environ["IPU_T5_CACHE_DIR"] = f"{folder}/cache"
        whole = contest.run({"folder": folder, "run": "whole"})
        killed = subprocess.run([sys.executable, __file__, "--kill_in", folder], capture_output=True, text=True)
        if killed.returncode != -signal.SIGKILL:
            sys.exit(killed.stderr)
        resumed = contest.run({"folder": folder, "run": "killed"})
        weights = {
            Path(folder, run, f"model.ckpt-{STEPS}", "model.safetensors").read_bytes() for run in ("whole", "killed")
        }
        if len(weights) > 1 or resumed["steps"] != STEPS - KILLED_AT // SAVE_EVERY * SAVE_EVERY:
            sys.exit(f"With {rows:,} rows, the resumed run isn't the unbroken one.")
        sizes = [sum(file.stat().st_size for file in Path(folder).rglob(kind)) / 1e6 for kind in ("*.csv", "*.sqlite")]
    figures = [f"{result['seconds']:.1f} s, {result['gb']:.2f} GB" for result in (whole, resumed)]
    return [f"{rows:,}", *(f"{size:.0f}" for size in sizes), *figures, "bit for bit"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--kill_in", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.kill_in:
        train(arguments.kill_in, "killed", kill=True)
    header = ("Rows", "File, MB", "Index, MB", "First step and peak memory", "The same, resumed", "Weights")
    contest.print_table(header, [measure(rows) for rows in (10_000, *arguments.rows)])


if __name__ == "__main__":
    train(**entry) if (entry := contest.my_entry()) else main()
