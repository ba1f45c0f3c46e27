"""Kills a tiny run with SIGKILL again and again, and checks that it ends exactly as an unbroken run does.

    python benchmarks/kills.py --kills 50

The run has dropout, packing, a mixture, validation and pruning, and saves at every step. Half of the kills come at a
random time. The others come at a random write of a checkpoint, rename or deletion, since those are too brief for chance
to hit. A run that finishes is compared, and then another begins. Trainers are forked, so this needs Linux.
"""

from __future__ import annotations

import argparse
import collections
import gc
import importlib
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import ipu_t5
from ipu_t5.tokenizers.vocabulary import ByteVocabulary

STEPS = 24
_OPERATIONS = {"write": ("open",), "rename": ("os.rename",), "delete": ("os.remove", "os.rmdir")}


def train(folder: Path, has_begun: Any, operation: str | None, countdown: int) -> None:
    """With an `operation`, it kills itself just before the `countdown`th of that kind."""

    def watch(event: str, arguments: Any) -> None:
        nonlocal countdown
        if event not in _OPERATIONS[operation or ""] or not has_begun.is_set():
            return
        if operation == "rename" or moment(folder) == ("in a save" if operation == "write" else "in a prune"):
            countdown -= 1
            if not countdown:
                os.kill(os.getpid(), signal.SIGKILL)

    class Begun(ipu_t5.Callback):
        def on_start(self, run: ipu_t5.TrainingRun) -> None:
            has_begun.set()

    if operation:
        sys.addaudithook(watch)
    torch.set_num_threads(1)
    logging.getLogger("ipu_t5").setLevel(logging.WARNING)
    rows = [(str(number**3), str(number % 7)) for number in range(50)]
    ipu_t5.add_task("cubes", {"train": rows, "validation": rows[:4]})
    ipu_t5.add_task("copies", {"train": [(text, text) for text, _ in rows[:30]], "validation": [("12", "12")]})
    model = ipu_t5.Model(
        folder,
        ipu_t5.Architecture(vocab_size=384, d_model=128, d_kv=8, d_ff=32, num_heads=2, num_layers=1),
        vocabulary=ByteVocabulary(),
        batch_size=2,
        sequence_length=16,
        pack=True,
        dropout_rate=0.1,
        learning_rate_schedule=0.3,  # So high that the best checkpoint is often not the latest.
        estimator=ipu_t5.TorchEstimator("cpu", "float32"),
        save_checkpoints_steps=1,
        keep_checkpoint_max=1,
        validation=ipu_t5.Validation(every=2, task="cubes", loss_only=True),
        callbacks=[Begun()],
    )
    model.train(ipu_t5.add_mixture("both", {"cubes": 2, "copies": 1}), STEPS)


class Flag:
    """multiprocessing's own events hold a lock, which a killed process would take with it."""

    def __init__(self) -> None:
        self._value = multiprocessing.RawValue("b", 0)

    def set(self) -> None:
        self._value.value = 1

    def is_set(self) -> bool:
        return bool(self._value.value)


def attempt(
    folder: Path, delay: float | None = None, operation: str | None = None, countdown: int = 0
) -> tuple[bool, float]:
    """Returns whether it was killed, and the seconds from its first step. A negative delay counts from its launch."""
    has_begun = Flag()
    process = multiprocessing.get_context("fork").Process(target=train, args=(folder, has_begun, operation, countdown))
    process.start()
    while process.is_alive() and not has_begun.is_set() and (delay is None or delay >= 0):
        time.sleep(0.002)
    began = time.monotonic()
    process.join(None if delay is None else abs(delay))
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"A trainer in {folder} failed, with status {process.exitcode}.")
    return process.exitcode != 0, time.monotonic() - began


def outcome(folder: Path) -> dict[str, Any]:
    state = json.loads((folder / f"model.ckpt-{STEPS}" / "training_state.json").read_text())
    files = [
        f"model.ckpt-{step}/{name}.safetensors"
        for step in (STEPS, state["validation"]["best_step"])
        for name in ("model", "optimizer")
    ]
    debris = [path.name for pattern in (".incomplete-model*", "damaged-*") for path in folder.glob(pattern)]
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    metrics = [(line["kind"], line["step"], line.get("metrics", line)["loss"]) for line in lines]
    found = {"metrics": metrics, "validation": state["validation"], "data": state["data"], "debris": debris}
    return {**found, **{name: (folder / name).read_bytes() for name in files}}


def moment(folder: Path) -> str:
    """Where a kill landed, by what it left."""
    left = [path.name for path in folder.glob(".incomplete-model*")]
    return "elsewhere" if not left else "in a prune" if left[0].endswith("-deleted") else "in a save"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw = random.Random(arguments.seed)
    for module in ("ipu_t5.model", "ipu_t5.tasks", "torch._dynamo"):  # Once, for all forks to share.
        importlib.import_module(module)
    gc.freeze()

    with tempfile.TemporaryDirectory() as name:
        _, seconds = attempt(Path(name, "unbroken"))
        expected, runs = outcome(Path(name, "unbroken")), 0
        kills: collections.Counter[str] = collections.Counter()
        while (count := sum(kills.values())) < arguments.kills:
            runs += 1
            folder, was_killed = Path(name, f"run{runs}"), True
            while was_killed:
                if (count := sum(kills.values())) == arguments.kills:
                    was_killed, _ = attempt(folder)
                elif count % 2:
                    was_killed, _ = attempt(folder, delay=draw.uniform(-0.05, 0.3) * seconds)
                else:
                    operation = list(_OPERATIONS)[-1 - count // 2 % len(_OPERATIONS)]
                    was_killed, _ = attempt(
                        folder, None, operation, draw.randint(1, 4 if operation == "rename" else 16)
                    )
                kills[moment(folder)] += was_killed
            found = outcome(folder)
            if differences := [key for key in expected if found.get(key) != expected[key]]:
                sys.exit(f"Run {runs} differs from the unbroken one in {differences}.")
    places = ", ".join(f"{number} {place}" for place, number in sorted(kills.items()))
    print(f"{count} kills ({places}) over {runs} runs of {STEPS} steps. Each ended bit-identical to an unbroken run.")


if __name__ == "__main__":
    main()
