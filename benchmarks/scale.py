"""How training scales over one-thread processes on this machine's CPU, in float32.

IPU_T5_DATA_DIR=... python benchmarks/scale.py speed    # Two replicas against one process. Needs two idle cores.
IPU_T5_DATA_DIR=... python benchmarks/scale.py input    # What the one process that reads the data can supply.
python benchmarks/scale.py memory                       # What each process holds under sharding. Needs Linux.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Iterable

if TYPE_CHECKING:
    from torch import Tensor

TASK = "glue_mrpc"


def speed(arguments: argparse.Namespace) -> dict[str, float]:
    """Trains for a few steps, and returns the real tokens in a second."""
    import ipu_t5

    estimator = ipu_t5.DistributedEstimator(shards=1, device="cpu", precision="float32")
    model = ipu_t5.Model(arguments.folder, arguments.model, batch_size=arguments.batch_size, estimator=estimator)
    timed = model.train(TASK, 1 + arguments.steps)[1:]
    return {"speed": sum(step["tokens"] for step in timed) / sum(step["seconds"] for step in timed)}


def memory(arguments: argparse.Namespace) -> dict[str, float]:
    """Loads a model, saves it, and makes two steps of AdamW. Made-up rows keep TensorFlow out of the figures."""
    import numpy as np
    import torch.distributed.fsdp
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import ipu_t5
    from ipu_t5.checkpoints.locate import locate_checkpoint
    from ipu_t5.checkpoints.weights import read_network, write_network
    from ipu_t5.core.batch import Batch, Example
    from ipu_t5.core.lengths import BatchShape
    from ipu_t5.training.objective import T5Workload

    def measure(optimizer: torch.optim.Optimizer, *_: object) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        found["weights"] = megabytes(weights)
        found["gradients"] = megabytes(weight.grad for weight in weights)
        found["optimizer"] = megabytes(slot for slots in optimizer.state.values() for slot in slots.values())

    found: dict[str, float] = {}
    register_optimizer_step_post_hook(measure)
    estimator = ipu_t5.DistributedEstimator(replicas=1, device="cpu", precision="float32")
    process_group = estimator.process_group()
    source = locate_checkpoint(arguments.model).folder
    before = process_megabytes("VmRSS")
    network = read_network(source, defer=estimator.defers_weights)
    workload = T5Workload(network, ipu_t5.Objective(), BatchShape(4, {"inputs": 8, "targets": 8}, False))
    with contextlib.closing(estimator.trainer(workload, ipu_t5.AdamW(), 0, None)) as trainer:
        process_group.on_rank_zero(lambda: write_network(Path(arguments.folder), network, 8))
        found["loading and saving"] = process_megabytes("VmHWM") - before
        for step in range(2):
            trainer.run(step, [Batch([[Example(np.arange(5, 13), np.arange(5, 13))]] * 4)], [1e-4])
        found["training"] = process_megabytes("VmHWM") - before
    by_rank = process_group.gather(found)
    return {name: max(each[name] for each in by_rank) for name in found}


def megabytes(tensors: Iterable[Tensor]) -> float:
    """The size of their whole storages, so that a view of something larger can't pass for a shard."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 1e6


def process_megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def examples_a_second(arguments: argparse.Namespace) -> float:
    """The examples read in a second of processor time, with TensorFlow's threads and the pickling of each batch."""
    from ipu_t5.checkpoints.locate import locate_vocabulary
    from ipu_t5.core.lengths import BatchShape
    from ipu_t5.data.streams import TrainingStream
    from ipu_t5.training.open_tasks import open_tasks

    rows = BatchShape(2048, {"inputs": 512, "targets": 114}, False)
    with contextlib.closing(
        TrainingStream(open_tasks(TASK, "train"), locate_vocabulary(arguments.model), rows, 0, None)
    ) as stream:
        stream.start(0, None, None)
        began = time.process_time()
        for _ in range(8):
            pickle.loads(pickle.dumps(next(stream)))
        return 8 * rows.size / (time.process_time() - began)


def under_torchrun(processes: int, **variables: str) -> dict[str, float]:
    """Runs this script again in so many processes, with these environment variables, and returns its figures."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", __file__, *sys.argv[1:], f"--folder={folder}"]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = {**os.environ, **variables, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
        finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    return json.loads(finished.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("speed", "input", "memory"))
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--batch_size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one untimed")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.what != "memory" and "IPU_T5_DATA_DIR" not in os.environ:
        parser.error("set IPU_T5_DATA_DIR to a folder with glue/MRPC/train.tsv")
    if arguments.folder:
        found = {"speed": speed, "memory": memory}[arguments.what](arguments)
        if os.environ["RANK"] == "0":
            print(json.dumps(found))
    elif arguments.what == "input":
        print(f"{examples_a_second(arguments):,.0f} examples of {TASK} in a second of one core.")
    elif arguments.what == "speed":
        one, two = (under_torchrun(processes)["speed"] for processes in (1, 2))
        print(
            f"One process: {one:,.0f} real tokens a second. Two replicas: {two:,.0f}, or {two / one:.2f} times as many."
        )
    else:
        columns = ("weights", "gradients", "optimizer", "loading and saving", "training")
        print("| Shards | Weights | Gradients | AdamW's state | Peak, loading and saving | Peak, training |")
        print("|---" * 6 + "|")
        for processes in (1, 2, 4):
            found = under_torchrun(processes, MALLOC_MMAP_THRESHOLD_="65536")  # Or glibc keeps what has been freed.
            print(f"| {processes} | " + " | ".join(f"{found[name]:,.0f} MB" for name in columns) + " |")


if __name__ == "__main__":
    main()
