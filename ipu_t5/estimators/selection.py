"""The default estimator."""

from __future__ import annotations

from ipu_t5.core.processes import under_torchrun
from ipu_t5.estimators.distributed.estimator import DistributedEstimator
from ipu_t5.estimators.interface import Estimator
from ipu_t5.estimators.ipu.config import IPUConfig
from ipu_t5.estimators.ipu.estimator import IPUEstimator
from ipu_t5.estimators.ipu.poptorch_backend import ipu_is_present
from ipu_t5.estimators.pytorch.estimator import TorchEstimator

__all__ = ["DistributedEstimator", "Estimator", "IPUConfig", "IPUEstimator", "TorchEstimator", "best_estimator"]


def best_estimator() -> Estimator:
    """The estimator for `estimator=None`: all the processes under torchrun, else an IPU, else a GPU, else the CPU."""
    if under_torchrun():
        return DistributedEstimator()
    return IPUEstimator() if ipu_is_present() else TorchEstimator()
