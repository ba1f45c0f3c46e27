"""Indexing time, time to start and to resume, and peak memory, on a CSV file that is sorted by label.

    python benchmarks/large_file.py --rows 10000000

Each stage is a new process, which reads batches as training does, with no model. The same stages on 1,000 rows show
what the libraries alone cost. Run it with nothing else busy.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BATCH_SIZE = 32
BATCHES_COMPARED = 50  # More than the saved buffers hold.


def write_file(path: Path, rows: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write("id,text,label\n")
        for row in range(rows):
            label = "no" if row < rows / 2 else "yes"
            file.write(f'{row},"Review {row}: the café was busy, and the ""special"" took a while to come",{label}\n')


def run_stage(stage: str, folder: Path, batches: int) -> dict:
    import ipu_t5
    from ipu_t5.core.lengths import BatchShape
    from ipu_t5.data.seqio.task_set import TaskSet
    from ipu_t5.data.seqio.training_stream import TrainingStream
    from ipu_t5.tokenizers.vocabulary import ByteVocabulary

    began = time.perf_counter()
    task = ipu_t5.add_task("large", {"train": folder / "large.csv"}, inputs="review: {text}", targets="label")
    task.source.check()
    if stage == "index":
        return {"seconds": time.perf_counter() - began}

    vocabulary, position = ByteVocabulary(), folder / "position.json"
    rows = BatchShape(BATCH_SIZE, {"inputs": 128, "targets": 8}, pack=False)
    with contextlib.closing(TrainingStream(TaskSet("large", "train"), vocabulary, rows, seed=0)) as stream:

        def examples(count: int):
            return (example for batch in itertools.islice(stream, count) for example in batch.examples)

        stream.start(0, json.loads(position.read_text()) if stage == "resume" else None, folder)
        first = list(examples(1))
        result = {"seconds": time.perf_counter() - began}
        if stage == "start":
            began = time.perf_counter()
            labels = [len(example.targets) == len("yes") + 1 for example in examples(batches)]
            result["examples_a_second"] = len(labels) / (time.perf_counter() - began)
            result["share_of_yes_in_first_1000"] = sum(labels[:1000]) / len(labels[:1000])
            position.write_text(json.dumps(stream.save(folder)))
            first = list(examples(1))
        following = b"".join(example.inputs.tobytes() for example in [*first, *examples(BATCHES_COMPARED)])
    return {**result, "examples_after_the_save": hashlib.sha256(following).hexdigest()[:12]}


def measure(rows: int, batches: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_file(folder / "large.csv", rows)
        environment = {**os.environ, "IPU_T5_CACHE_DIR": str(folder / "cache")}
        for stage in ("index", "start", "resume"):
            command = [sys.executable, __file__, "--stage", stage, "--folder", name, "--batches", str(batches)]
            subprocess.run(command, env=environment, check=True)
        sizes = [sum(file.stat().st_size for file in folder.rglob(kind)) // 10**6 for kind in ("*.csv", "*.sqlite")]
        print(f"That was {rows:,} rows: a file of {sizes[0]} MB, and an index of {sizes[1]} MB.\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--batches", type=int, default=3000, help="how many to read before saving the position")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        result = run_stage(arguments.stage, arguments.folder, arguments.batches)
        result["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6
        rounded = {key: round(value, 2) if isinstance(value, float) else value for key, value in result.items()}
        print(arguments.stage, json.dumps(rounded))
    else:
        measure(1000, batches=200)
        measure(arguments.rows, arguments.batches)


if __name__ == "__main__":
    main()
