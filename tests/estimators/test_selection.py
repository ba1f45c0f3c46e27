"""The choice of a default estimator. The IPU's tests cover finding one."""

import runpy
import sys

from ipu_t5 import DistributedEstimator, TorchEstimator
from ipu_t5.estimators import selection


def test_one_process_without_poptorch_needs_no_ipu_or_distributed_code(no_poptorch, monkeypatch):
    for name in ("distributed", "distributed.estimator", "ipu", "ipu.estimator", "ipu.poptorch_backend"):
        monkeypatch.setitem(sys.modules, f"ipu_t5.estimators.{name}", None)  # Importing it now raises.
    assert runpy.run_path(selection.__file__)["best_estimator"]() == TorchEstimator()


def test_torchrun_means_all_of_its_processes(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert selection.best_estimator() == DistributedEstimator()
