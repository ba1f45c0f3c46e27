"""Real processes on loopback, with the environment that torchrun gives them.

They are forked from one fresh interpreter that has done the imports, which would otherwise be most of the cost.
"""

import gc
import importlib
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

ROOT = Path(__file__).parents[3]
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NO_GCE_CHECK": "true"}
needs_new_torch = pytest.mark.skipif(torch.__version__ < "2.8", reason="needs FSDP2 and pipelining")


class Rank(NamedTuple):
    status: int
    result: object
    output: str


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(folder, *jobs, imports=()):
    """Runs each `(function, processes)` in turn, as `function(folder)`. Returns a list of `Rank`s for each."""
    (folder / "jobs").write_bytes(pickle.dumps((jobs, imports)))
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()", str(folder)]
    finished = subprocess.run(command, env={**os.environ, **ENVIRONMENT}, capture_output=True, text=True, timeout=800)
    assert finished.returncode == 0, finished.stderr
    return pickle.loads((folder / "ranks").read_bytes())


def results(ranks):
    assert all(rank.status == 0 for rank in ranks), "\n".join(rank.output for rank in ranks)
    return [rank.result for rank in ranks]


def serve():
    folder = Path(sys.argv[1])
    gc.disable()
    jobs, imports = pickle.loads((folder / "jobs").read_bytes())
    preload(imports)
    (folder / "ranks").write_bytes(pickle.dumps([_run_job(folder, *job) for job in jobs]))
    os._exit(0)  # Unloading the libraries takes seconds.


def preload(modules):
    """Imports them for forks to share. A fork's garbage collector would otherwise walk, and so copy, all of them."""
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _run_job(folder, function, size):
    port, files = free_port(), [folder / f"{function.__name__}-{rank}" for rank in range(size)]
    fork = multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=_run_rank, args=(function, folder, rank, size, port, files[rank]), daemon=True)
        for rank in range(size)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
        process.kill()
        process.join()
    return [
        Rank(p.exitcode, pickle.loads(file.read_bytes()) if file.exists() else None, _log(file).read_text())
        for p, file in zip(processes, files)
    ]


def _run_rank(function, folder, rank, size, port, file):
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in places.items()}, MASTER_ADDR="127.0.0.1")
    with _log(file).open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    file.write_bytes(pickle.dumps(function(folder)))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # Rank 0 holds the store, which the others may still need.


def _log(file):
    return file.with_suffix(".log")
