"""The choice of an estimator for a model that was given none."""

from __future__ import annotations

import importlib.util
import sys

from ipu_t5.core.processes import under_torchrun
from ipu_t5.estimators.interface import Estimator
from ipu_t5.estimators.pytorch.estimator import TorchEstimator


def best_estimator() -> Estimator:
    """The estimator for `estimator=None`: all the processes under torchrun, else an IPU, else a GPU, else the CPU.

    The distributed and IPU packages are imported only where they may be of use.
    """
    if under_torchrun():
        from ipu_t5.estimators.distributed.estimator import DistributedEstimator

        return DistributedEstimator()
    if sys.modules.get("poptorch") or importlib.util.find_spec("poptorch"):
        from ipu_t5.estimators.ipu.poptorch_backend import ipu_is_present

        if ipu_is_present():
            from ipu_t5.estimators.ipu.estimator import IPUEstimator

            return IPUEstimator()
    return TorchEstimator()
