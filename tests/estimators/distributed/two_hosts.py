"""Two network namespaces as two hosts, of which the second is killed while training and then started again.

`unshare -rn python -m tests.estimators.distributed.two_hosts FOLDER` is the first host, and makes the second. To spare
imports, the first two torchruns and their workers are forks of it. The one that comes back is a fresh command.
"""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import ipu_t5
from tests import tiny
from tests.estimators.distributed.launch import preload

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # Reserved for examples. Nothing else can be reached from the namespaces.
STEPS, FATAL_STEP = 6, 3
CLONE_NEWNET = 0x40000000


def train(folder):
    """The script that torchrun starts. It says nothing of processes, except to bring on the failure."""

    def rate(step):
        if step == FATAL_STEP and os.environ.get("DOOMED"):
            os.kill(os.getppid(), signal.SIGKILL)  # This host's torchrun.
            os.kill(os.getpid(), signal.SIGKILL)
        return 0.01

    ipu_t5.add_task("words", {"train": tiny.pairs(200)})
    settings = {"estimator": None, "learning_rate_schedule": rate, "save_checkpoints_steps": 2}
    for name in ("broken", "unbroken"):
        tiny.model(folder / name, folder / "pieces", **settings).train("words", STEPS)


def main(folder):
    second = subprocess.Popen(["unshare", "-n", "sh", "-c", "echo; read _"], stdin=-1, stdout=-1)
    second.stdout.readline()
    enter = ([], ["nsenter", "-t", str(second.pid), "-n"])
    subprocess.run(f"ip link add wire0 type veth peer name wire1 netns {second.pid}".split(), check=True)
    for host, address in enumerate(ADDRESSES):
        for command in (f"addr add {address}/24 dev wire{host}", f"link set wire{host} up", "link set lo up"):
            subprocess.run([*enter[host], "ip", *command.split()], check=True)

    preload(["ipu_t5.data.seqio.providers", "torch.distributed.run", "torch._dynamo"])
    fork = multiprocessing.get_context("fork")
    first = fork.Process(target=forked_torchrun, args=(folder, 0, os.getpid()))
    doomed = fork.Process(target=forked_torchrun, args=(folder, 1, second.pid))
    first.start()
    doomed.start()
    processes = [first, doomed, second]
    try:
        doomed.join(300)
        assert doomed.exitcode == -signal.SIGKILL
        command = [*enter[1], sys.executable, "-m", "torch.distributed.run", *flags(1), "-m", __spec__.name, folder]
        with (folder / "host1.log").open("a") as log:
            again = subprocess.Popen(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "wire1"}, stdout=log, stderr=log)
        processes.append(again)
        assert again.wait(400) == 0
        first.join(60)
        assert first.exitcode == 0
    finally:
        for process in processes:
            process.terminate()


def flags(host):
    return ["--nnodes=2", "--max-restarts=3", f"--node-rank={host}", f"--master-addr={ADDRESSES[0]}"]


def forked_torchrun(folder, host, neighbour):
    """Runs in the network namespace of the process `neighbour`."""
    from torch.distributed import run

    with Path(f"/proc/{neighbour}/ns/net").open() as namespace, (folder / f"host{host}.log").open("a") as log:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(GLOO_SOCKET_IFNAME=f"wire{host}", DOOMED="1" if host else "")
    run.main([*flags(host), "--start-method=fork", "--run-path", __file__, str(folder)])


if __name__ == "__main__":
    (train if "RANK" in os.environ else main)(Path(sys.argv[1]))
