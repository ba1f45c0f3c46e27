"""A strict stand-in for poptorch. It computes for real on the CPU, and is no IPU.

It raises wherever poptorch or PopART does, and also where they would silently do the wrong thing. Tests put it in
`sys.modules` as `poptorch`. It offers only what ipu_t5 and its own tests call.
"""

from tests.estimators.ipu.stand_in import machine, optim
from tests.estimators.ipu.stand_in.executor import inferenceModel, trainingModel
from tests.estimators.ipu.stand_in.machine import Error, ipuHardwareIsAvailable, ipuHardwareVersion
from tests.estimators.ipu.stand_in.options import (
    AutoStage,
    Options,
    OutputMode,
    PipelinedExecution,
    ReductionType,
    ShardedExecution,
    TensorLocationSettings,
)
from tests.estimators.ipu.stand_in.tracing import (
    BeginBlock,
    Block,
    MatMulSerializationMode,
    identity_loss,
    recomputationCheckpoint,
    serializedMatMul,
)

__version__ = "stand-in"
__all__ = [
    "AutoStage",
    "BeginBlock",
    "Block",
    "Error",
    "MatMulSerializationMode",
    "Options",
    "OutputMode",
    "PipelinedExecution",
    "ReductionType",
    "ShardedExecution",
    "TensorLocationSettings",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "machine",
    "optim",
    "recomputationCheckpoint",
    "serializedMatMul",
    "trainingModel",
]
