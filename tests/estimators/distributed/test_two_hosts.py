"""A run over two hosts resumes after one dies, and ends with the same bytes."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.estimators.distributed import two_hosts
from tests.estimators.distributed.launch import ENVIRONMENT


def can_make_hosts():
    probe = ["unshare", "-rn", "ip", "link", "add", "wire0", "type", "veth", "peer", "name", "wire1"]
    return all(map(shutil.which, ("unshare", "nsenter", "ip"))) and not subprocess.run(probe).returncode


@pytest.mark.slow
def test_a_run_over_two_hosts_survives_the_death_of_one(tmp_path, pieces):
    if not can_make_hosts():
        pytest.skip("needs network namespaces")
    shutil.copy(pieces, tmp_path / "pieces")
    command = ["unshare", "-rn", sys.executable, "-m", two_hosts.__name__, str(tmp_path)]
    status = subprocess.run(command, env={**os.environ, **ENVIRONMENT}).returncode
    said = "".join(log.read_text() for log in sorted(tmp_path.glob("host?.log")))
    assert status == 0, said
    assert "another process has died" in said and "2 replicas" in said and "couldn't be saved" not in said
    assert re.search("broken from step [23]", said)  # The survivor saves step 3, unless the death cut that short.
    for file in ("model.safetensors", "optimizer.safetensors"):  # With dropout.
        broken, unbroken = (tmp_path / name / f"model.ckpt-{two_hosts.STEPS}" / file for name in ("broken", "unbroken"))
        assert broken.read_bytes() == unbroken.read_bytes()
