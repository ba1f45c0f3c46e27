"""`Options`: misspelt methods, wrong types and late changes raise. So do the mistakes that poptorch lets through."""

import enum
import re
from types import SimpleNamespace

import torch

from tests.estimators.ipu.stand_in.machine import Error

AutoStage = enum.Enum("AutoStage", "SameAsIpu AutoIncrement")
OutputMode = enum.Enum("OutputMode", "All Sum Final")
ReductionType = enum.Enum("ReductionType", "Mean Sum")

_POPART_TYPES = {
    "disableGradAccumulationTensorStreams": bool,
    "enableExplicitIR": bool,
    "outlineThreshold": float,
    "saveInitializersToFile": str,
    "scheduleNonWeightUpdateGradientConsumersEarly": bool,
    "subgraphCopyingStrategy": int,
}


class PipelinedExecution:
    def __init__(self, auto_stage=AutoStage.SameAsIpu, /):
        if not isinstance(auto_stage, AutoStage):
            raise Error(f"Expected an AutoStage, not {auto_stage!r}")
        self.auto_stage = auto_stage


class ShardedExecution(PipelinedExecution):
    pass


class TensorLocationSettings:
    on_chip, sharded = True, False

    def useOnChipStorage(self, use=True):
        self.on_chip = _bool(use)
        return self

    def useReplicatedTensorSharding(self, use=True):
        self.sharded = _bool(use)
        return self


def _bool(value):
    if not isinstance(value, bool):
        raise Error(f"Expected a bool, not {value!r}")
    return value


class Options:
    def __init__(self):
        self.values = SimpleNamespace(popart={}, pod_ipus=None, frozen=False)
        option = self._option
        self.replicationFactor = option("replicas", int, 1)
        self.deviceIterations = option("iterations", int, 1)
        self.autoRoundNumIPUs = option("round_ipus", bool, False)
        self.outputMode = option("output_mode", OutputMode)
        self.setExecutionStrategy = option("strategy", PipelinedExecution, PipelinedExecution())
        self.setAvailableMemoryProportion = option("proportions", dict, {})
        self.showCompilationProgressBar = option("progress_bar", bool, True)
        self.enableExecutableCaching = option("cache", str)
        self.useIpuModel = option("ipu_model", bool, False)
        self.useOfflineIpuTarget = option("offline", int)
        self.broadcastBuffers = option("broadcast_buffers", bool, True)
        self.updatableNamedBuffers = option("updatable", list, [])
        self.Training = training = SimpleNamespace()
        training.gradientAccumulation = option("accumulation", int, 1, training)
        training.accumulationAndReplicationReductionType = option(
            "reduction", ReductionType, ReductionType.Mean, training
        )
        training.setAutomaticLossScaling = option("auto_loss_scaling", bool, False, training)
        self.Precision = precision = SimpleNamespace()
        precision.enableStochasticRounding = option("stochastic_rounding", bool, False, precision)
        precision.setPartialsType = option("partials", torch.dtype, torch.float32, precision)
        self.TensorLocations = locations = SimpleNamespace()
        locations.setOptimizerLocation = option(
            "optimizer_location", TensorLocationSettings, TensorLocationSettings(), locations
        )
        self._Popart = SimpleNamespace(set=self._set_popart)

    def __setattr__(self, name, value):
        if "_Popart" in vars(self) and name not in vars(self):
            raise Error(f"Invalid option {name}")
        super().__setattr__(name, value)

    def _option(self, name, kind, default=None, owner=None):
        """A setter. As in poptorch, it returns the group of options that it belongs to."""

        def set_option(value, /):
            self._check(name, value, kind)
            if kind is int and value < 1:
                raise Error(f"{name} must be positive, not {value}")
            if name == "proportions" and not all(re.fullmatch(r"IPU\d+", key) for key in value):
                raise Error(f"Memory proportions are keyed IPU0, IPU1..., not {list(value)}")
            if name == "proportions" and not all(isinstance(share, (int, float)) for share in value.values()):
                raise Error(f"Memory proportions are numbers, not {list(value.values())}")
            if name == "updatable" and not all(isinstance(buffer, str) for buffer in value):
                raise Error(f"Buffers are given by name, not as {value}")
            if name == "partials" and value not in (torch.float16, torch.float32):
                raise Error(f"Partials are float16 or float32, not {value}")
            setattr(self.values, name, value)
            return owner or self

        setattr(self.values, name, default)
        return set_option

    def _set_popart(self, key, value):
        if key not in _POPART_TYPES:
            raise Error(f"Unknown PopART option {key}")
        self._check(key, value, _POPART_TYPES[key])
        if key == "subgraphCopyingStrategy" and value not in (0, 1):
            raise Error(f"{value} is out of range for {key}")
        self.values.popart[key] = value

    def _check(self, name, value, kind):
        if self.values.frozen:
            raise Error("These Options are frozen: an executor has them")
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            raise Error(f"{name} has the wrong type: {value!r}")
