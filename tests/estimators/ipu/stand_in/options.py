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
    "scheduleNonWeightUpdateGradientConsumersEarly": bool,
    "subgraphCopyingStrategy": int,
}


class PipelinedExecution:
    def __init__(self, auto_stage=AutoStage.SameAsIpu):
        self.auto_stage = auto_stage


class ShardedExecution(PipelinedExecution):
    pass


class TensorLocationSettings:
    on_chip, sharded = True, False

    def useOnChipStorage(self, use=True):
        self.on_chip = use
        return self

    def useReplicatedTensorSharding(self, use=True):
        self.sharded = use
        return self


class Options:
    def __init__(self):
        self.frozen = False
        self.values = SimpleNamespace(popart={}, pod_ipus=None)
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
        self.Training = SimpleNamespace(
            gradientAccumulation=option("accumulation", int, 1),
            accumulationAndReplicationReductionType=option("reduction", ReductionType, ReductionType.Mean),
            setAutomaticLossScaling=option("auto_loss_scaling", bool, False),
        )
        self.Precision = SimpleNamespace(
            enableStochasticRounding=option("stochastic_rounding", bool, False),
            setPartialsType=option("partials", torch.dtype, torch.float32),
        )
        self.TensorLocations = SimpleNamespace(
            setOptimizerLocation=option("optimizer_location", TensorLocationSettings, TensorLocationSettings())
        )
        self._Popart = SimpleNamespace(set=self._set_popart)

    def _option(self, name, kind, default=None):
        def set_option(value):
            self._check(name, value, kind)
            if kind is int and value < 1:
                raise Error(f"{name} must be positive, not {value}")
            if name == "proportions" and not all(re.fullmatch(r"IPU\d+", key) for key in value):
                raise Error(f"Memory proportions are keyed IPU0, IPU1..., not {list(value)}")
            setattr(self.values, name, value)
            return self

        setattr(self.values, name, default)
        return set_option

    def _set_popart(self, key, value):
        if key not in _POPART_TYPES:
            raise Error(f"Unknown PopART option {key}")
        self._check(key, value, _POPART_TYPES[key])
        self.values.popart[key] = value

    def _check(self, name, value, kind):
        if self.frozen:
            raise Error("These Options are frozen: an executor has them")
        if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
            raise Error(f"{name} has the wrong type: {value!r}")
