"""poptorch: finding it, and turning a plan into its options and optimizers. No other module imports it."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any, Iterator, Mapping, Sequence, cast

import torch
from torch import Tensor, nn

from ipu_t5.core.checks import check_writable_folder, local_path
from ipu_t5.core.errors import DeviceError, Remedy, UserError, WriteError, first_line
from ipu_t5.core.logging import log
from ipu_t5.core.processes import under_poprun
from ipu_t5.estimators.ipu.config import IPUConfig
from ipu_t5.estimators.ipu.optimizers import IPUOptimizer, poptorch_arguments, state_bytes
from ipu_t5.estimators.ipu.poprun import poprun_process_group
from ipu_t5.estimators.planning.plan import Plan, reserved_ipus
from ipu_t5.optim.optimizers import Optimizer

_JUST_IN_TIME = 1  # PopART's SubgraphCopyingStrategy.


def load_poptorch() -> ModuleType:
    """Imports poptorch, or says how to get it."""
    try:
        poptorch = importlib.import_module("poptorch")
        if not hasattr(poptorch, "Options"):  # A clone of its repository in the working folder imports, but is empty.
            raise ImportError("found only a folder of that name")
        return poptorch
    except (ImportError, AssertionError) as error:  # It asserts that torch is the release that it was built for.
        raise DeviceError.of(
            f"An IPU needs poptorch, which can't be imported ({first_line(error)}). Enable the Poplar SDK and install "
            "its poptorch wheel, as docs/ipu.md shows.",
            [Remedy.REHEARSE],
        ) from error


def ipu_is_present() -> bool:
    """Whether poptorch loads, and has hardware to run on."""
    try:
        poptorch = load_poptorch()
    except UserError as error:
        if getattr(error.__cause__, "name", None) != "poptorch":
            log.warning(f"Not looking for an IPU: poptorch is installed, but fails to load ({error.__cause__}).")
        return False
    return bool(poptorch.ipuHardwareIsAvailable() or under_poprun())


class Poptorch:
    """The `Backend` for hardware, the IPU Model and offline compilation."""

    device_name = "an IPU"

    def __init__(self, config: IPUConfig, target: str, dtype: torch.dtype, loss_scaling: float):
        self._poptorch = load_poptorch()
        self._config = config
        self._dtype = dtype
        self._loss_scaling = loss_scaling
        simulates = any(os.environ.get(name, "0") != "0" for name in ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL"))
        self.target = "ipu_model" if target == "hardware" and simulates else target
        self.version = str(self._poptorch.__version__)
        self._pod = poprun_process_group()
        if self._pod and self.target == "ipu_model":
            raise UserError("The IPU Model can't join poprun's instances. Start it directly, or use hardware.")
        if self.target == "hardware" and not self._pod:  # poprun has found the devices.
            self._check_hardware(1)

    def begin_stage(self, module: nn.Module, name: str, ipu: int) -> None:
        self._poptorch.BeginBlock(module, name, ipu_id=ipu)

    def checkpoint(self, x: Any) -> Any:
        if isinstance(x, tuple):  # From a layer of Transformers 4. poptorch would split a tuple of one into rows.
            return (self.checkpoint(x[0]), *x[1:])
        return self._poptorch.recomputationCheckpoint(x)

    def matmul_in_pieces(self, x: Tensor, weight: Tensor, pieces: int) -> Tensor:
        return self._poptorch.serializedMatMul(x, weight, self._poptorch.MatMulSerializationMode.OutputChannels, pieces)

    def final_loss(self, loss: Tensor) -> Tensor:
        return self._poptorch.identity_loss(loss, reduction="none")

    def training_program(self, graph: nn.Module, plan: Plan, optimizer: Optimizer, rate: float) -> TrainingExecutor:
        poptorch, config = self._poptorch, self._config
        options = self._options(plan)
        # By default a stage takes its IPU's number, and a head on IPU 0 would fall back into the first stage.
        options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
        options.Training.gradientAccumulation(plan.accumulation)
        options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Mean)
        if self._dtype == torch.float16:
            # With no float32 copy of the weights, an update below their precision would otherwise always be lost.
            options.Precision.enableStochasticRounding(True)
            if config.auto_loss_scaling:
                options.Training.setAutomaticLossScaling(True)
        location = poptorch.TensorLocationSettings().useOnChipStorage(not config.optimizer_state_offchip)
        sharded = config.replicated_tensor_sharding and plan.replicas > 1
        options.TensorLocations.setOptimizerLocation(location.useReplicatedTensorSharding(sharded))
        options._Popart.set("disableGradAccumulationTensorStreams", True)
        options._Popart.set("scheduleNonWeightUpdateGradientConsumersEarly", True)
        trained = {name: parameter for name, parameter in graph.named_parameters() if parameter.requires_grad}
        settings = cast(IPUOptimizer, optimizer)  # Planning refuses any other.
        arguments = poptorch_arguments(settings, self._dtype, self._loss_scaling)
        built = getattr(poptorch.optim, type(settings).__name__)(settings.groups(trained), lr=rate, **arguments)
        state = state_bytes(settings, self._dtype) * sum(parameter.numel() for parameter in trained.values())
        folder = _keep_weights_in_a_file(options, graph, state)
        return TrainingExecutor(poptorch.trainingModel(graph, options, built), poptorch.Error, folder, built)

    def inference_program(self, graph: nn.Module, plan: Plan, updatable: Sequence[str] = ()) -> InferenceExecutor:
        poptorch = self._poptorch
        options = self._options(plan)
        # A pipeline would need a device iteration for each stage, and a cache allows only one.
        options.setExecutionStrategy(poptorch.ShardedExecution(poptorch.AutoStage.AutoIncrement))
        options.broadcastBuffers(False)  # Each replica has a cache of its own.
        if updatable:
            options.updatableNamedBuffers(list(updatable))
        if self._config.explicit_ir_inference:
            options._Popart.set("enableExplicitIR", True)
        folder = _keep_weights_in_a_file(options, graph)
        return InferenceExecutor(poptorch.inferenceModel(graph, options), poptorch.Error, folder)

    def _options(self, plan: Plan) -> Any:
        if self._pod:
            options = self._pod.options()
        else:
            options = self._poptorch.Options()
            options.replicationFactor(plan.replicas)
        options.deviceIterations(plan.device_iterations)
        options.autoRoundNumIPUs(True)
        options.outputMode(self._poptorch.OutputMode.All)  # Any other would lose some steps' losses.
        shares = zip(plan.ipu_ids, plan.matmul_proportions)
        options.setAvailableMemoryProportion({f"IPU{ipu}": share for ipu, share in shares})
        if self._dtype == torch.float16 and self._config.enable_half_partials:
            options.Precision.setPartialsType(torch.float16)
        # These two trade a little time for memory, as optimum-graphcore does.
        options._Popart.set("outlineThreshold", 10.0)
        options._Popart.set("subgraphCopyingStrategy", _JUST_IN_TIME)
        options.showCompilationProgressBar(not self._pod or self._pod.rank == 0)
        if self._config.cache_dir and self.target != "ipu_model":
            options.enableExecutableCaching(str(self._cache_folder(self._config.cache_dir)))
        options.useIpuModel(self.target == "ipu_model")
        if self.target == "offline":
            if (width := plan.ipu_ids[-1] + 1) != reserved_ipus(width):
                log.warning(f"Hardware won't reuse an executable for {width} IPUs in a replica. Use a power of two.")
            present = self._poptorch.ipuHardwareIsAvailable()
            options.useOfflineIpuTarget(self._poptorch.ipuHardwareVersion() if present else 2)
        elif self.target == "hardware" and not self._pod:
            self._check_hardware(reserved_ipus(plan.ipus_per_replica * plan.replicas))
        return options

    def _cache_folder(self, path: str) -> Path:
        """PopART would find a bad one only after compiling. A run may still read from a cache that it can't add to."""
        folder = local_path(path)
        return folder if folder.is_dir() and self.target != "offline" else check_writable_folder(folder)

    def _check_hardware(self, ipus: int) -> None:
        if not self._poptorch.ipuHardwareIsAvailable(ipus):
            raise DeviceError.of(
                f"poptorch finds no {'IPU' if ipus == 1 else f'device of {ipus} IPUs'}. See what gc-monitor lists.",
                [Remedy.MATCH_IPUS, Remedy.SIMULATE_IPUS],
            )


def _keep_weights_in_a_file(options: Any, graph: nn.Module, optimizer_bytes: int = 0) -> tempfile.TemporaryDirectory:
    """Sets the options to hand PopART the weights in a file, and returns the file's temporary folder.

    They would otherwise be part of an ONNX protobuf, which can't exceed 2 GB. PopART adds the optimizer's state to the
    file, doesn't notice a full disk, and reads the file only while compiling. Its name isn't in the cache's key.
    """
    needed = optimizer_bytes + sum(x.numel() * x.element_size() for x in (*graph.parameters(), *graph.buffers()))
    if needed > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise WriteError(
            f"Compiling needs {needed / 1e6:,.0f} MB in {tempfile.gettempdir()} for a copy of the weights, and "
            f"{free / 1e6:,.0f} MB is free. Make room there, or set TMPDIR to a folder on another disk."
        )
    folder = tempfile.TemporaryDirectory(prefix="ipu_t5-")
    options._Popart.set("saveInitializersToFile", str(Path(folder.name, "initializers")))
    return folder


class _Executor:
    """A `Program` around a `poptorch.PoplarExecutor`."""

    def __init__(self, executor: Any, error_type: type[Exception], weights_folder: tempfile.TemporaryDirectory):
        self._executor = executor
        self._error_type = error_type
        self._weights_folder = weights_folder

    def compile(self, *inputs: Tensor) -> None:
        with self._weights_folder, self._explaining_errors():
            self._executor.compile(*inputs)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._executor(*inputs)

    def attach(self) -> None:
        if not self._executor.isAttachedToDevice():
            with self._explaining_errors():  # Another process may have taken the IPUs since they were freed.
                self._executor.attachToDevice()

    def detach(self) -> None:
        if self._executor.isAttachedToDevice():
            self._executor.detachFromDevice()

    def close(self) -> None:
        self._executor.destroy()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except self._error_type as error:
            text = str(error).lower()
            if "out of memory" in text or "memory_allocation" in text:
                switches = ["optimizer_state_offchip=True", "recompute_checkpoint_every_layer=True"]
                raise DeviceError.of(
                    f"The model doesn't fit the IPUs ({first_line(error)}).",
                    [Remedy.FLOAT16, *switches, Remedy.SMALLER_BATCHES, "more IPUs in a replica"],
                ) from error
            if "failed to acquire" in text:
                raise UserError(
                    f"The IPUs are busy ({first_line(error)}). See who holds them with gc-monitor, or set "
                    "POPTORCH_WAIT_FOR_IPU=1 to wait."
                ) from error
            raise


class InferenceExecutor(_Executor):
    """poptorch's `InferenceProgram`."""

    def send_buffers(self) -> None:
        self._executor.copyNamedBuffersToDevice()


class TrainingExecutor(_Executor):
    """poptorch's `TrainingProgram`."""

    def __init__(self, executor: Any, error_type: type[Exception], folder: tempfile.TemporaryDirectory, optimizer: Any):
        super().__init__(executor, error_type, folder)
        self._optimizer = optimizer

    def prepare(self, learning_rate: float, seed: int) -> None:
        self.attach()  # First, because attaching writes back the rate that was in force at detaching.
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._executor.setOptimizer(self._optimizer)
        self._executor.rng_state = [seed]

    def fetch_weights(self) -> None:
        if self._executor.isAttachedToDevice():  # Detaching has fetched them.
            self._executor.copyWeightsToHost()

    def optimizer_state(self) -> dict[str, Tensor]:
        return dict(self._optimizer.state_dict()["ipu_state"] or {})

    def restore(self, state: Mapping[str, Tensor]) -> bool:
        fresh = self._optimizer.state_dict()
        slots = fresh["ipu_state"] or {}
        # poptorch copies raw bytes, and checks neither shapes nor types.
        if _shapes(state) != _shapes(slots):
            return False
        # Clipping decides the first moment's type, and may have been turned on or off since.
        converted = {name: tensor.to(slots[name].dtype).contiguous() for name, tensor in state.items()}
        # `ipu_param` stays this program's own, so that no old rate comes back with the state.
        self._optimizer.load_state_dict({**fresh, "ipu_state": converted})
        self._executor.setOptimizer(self._optimizer)  # Writes it now. Later, it would undo a change of rate.
        return True


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
