"""`IPUEstimator`, which plans, compiles and runs a model on Graphcore IPUs, through poptorch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from typing import Iterator, Mapping

import torch
from torch import Tensor, nn

from ipu_t5.core.batch import Batch
from ipu_t5.core.checks import check_choice, check_float, check_int, check_type
from ipu_t5.core.errors import DeviceError, Remedy, UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.estimators.distributed_predictor import DistributedPredictor
from ipu_t5.estimators.interface import (
    MAX_ROWS,
    Estimator,
    PlanRequest,
    Predictor,
    StepBatch,
    Trainer,
    TrainerState,
    Workload,
)
from ipu_t5.estimators.ipu.backend import Backend
from ipu_t5.estimators.ipu.config import IPUConfig
from ipu_t5.estimators.ipu.cpu_emulation import CPUEmulation
from ipu_t5.estimators.ipu.graphs import ForwardGraph, device_copy
from ipu_t5.estimators.ipu.optimizers import check_optimizer
from ipu_t5.estimators.ipu.plan_report import plan_report
from ipu_t5.estimators.ipu.planner import Planner
from ipu_t5.estimators.ipu.poprun import poprun_process_group
from ipu_t5.estimators.ipu.poptorch_backend import Poptorch
from ipu_t5.estimators.ipu.predictor import CompiledGraph, InferenceProgramCache, IPUPredictor, compile_inference
from ipu_t5.estimators.ipu.remedies import Changes, fields_of
from ipu_t5.estimators.ipu.trainer import PipelineTrainer, TrainingSetup, free_ipus
from ipu_t5.estimators.planning.plan import IPU_BYTES, MAX_IPUS, Plan, megabytes, reserved_ipus
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.models.architecture import Architecture
from ipu_t5.models.costs import ModelProfile, profile_of
from ipu_t5.models.lora_adapters import merged
from ipu_t5.models.t5 import T5
from ipu_t5.optim.optimizers import AdamW, Optimizer

TARGETS = ("hardware", "ipu_model", "offline", "rehearsal")
_FLOAT16_LOSS_SCALING = 16.0  # At 1, Flan-T5 loses small gradients. At 1,024, t5-small can overflow.


class _HostPredictor(DistributedPredictor):
    """Inference on the hosts' CPUs, under poprun.

    poprun fixes every graph's size and ties the instances' calls together, which suits only training.
    """

    _has_warned = False

    def _predictor(self) -> Predictor:
        if not self._has_warned:
            log.warning("Under poprun, inference runs on the hosts' CPUs. To use IPUs for it, start it without poprun.")
            self._has_warned = True
        free_ipus()
        return super()._predictor()


@dataclasses.dataclass(frozen=True)
class IPUEstimator(Estimator):
    """Runs a model as a pipeline over IPUs.

    Args:
        config: An `IPUConfig`. None leaves everything to the planner.
        ipus: The most IPUs to use, which the planner may fill with replicas. None means as many as the config asks
            for, or else the fewest that the model is estimated to fit.
        precision: "float32" or "float16", for the weights on the device. "auto" means float32, or a resumed run's own.
        target: "hardware"; "ipu_model", the SDK's simulator; "offline", which only compiles; or "rehearsal", which
            runs the plan on the CPU and needs no SDK.
        micro_batch_size: Rows in one pass of training. None leaves it to the planner.
        inference_batch_size: Rows in one pass of scoring or decoding. None leaves it to the planner.
        loss_scaling: Keeps float16 gradients from vanishing. None means 16 in float16, and otherwise 1.
    """

    config: IPUConfig = None  # type: ignore[assignment]
    ipus: int | None = None
    precision: str = "auto"
    target: str = "hardware"
    micro_batch_size: int | None = None
    inference_batch_size: int | None = None
    loss_scaling: float | None = None

    def __post_init__(self) -> None:
        config = IPUConfig() if self.config is None else self.config
        object.__setattr__(self, "config", check_type("config", config, IPUConfig))
        check_choice("An IPU's precision", self.precision, ("auto", "float32", "float16"))
        check_choice("target", self.target, TARGETS)
        for name in ("ipus", "micro_batch_size", "inference_batch_size"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name), maximum=MAX_ROWS))
        if self.ipus and (self.ipus != reserved_ipus(self.ipus) or self.ipus > MAX_IPUS):
            nearest = min(reserved_ipus(self.ipus) // 2, MAX_IPUS)
            raise UserError(f"ipus must be a power of two up to {MAX_IPUS}, such as {nearest}, not {self.ipus}.")
        if self.loss_scaling is not None:
            check_float("loss_scaling", self.loss_scaling, minimum=1e-6, below=1e10)

    @property
    def data_parallelism(self) -> int:
        return pod.replicas if (pod := poprun_process_group()) else self.config.replication_factor

    @property
    def is_hardware(self) -> bool:
        """Whether it runs on real IPUs. poptorch's environment variables can turn "hardware" into the simulator."""
        backend = self._backend()
        return isinstance(backend, Poptorch) and backend.target == "hardware"

    def process_group(self) -> ProcessGroup:
        return poprun_process_group() or ProcessGroup()

    def default_optimizer(self) -> Optimizer:
        log.info(
            f"An IPU has no Adafactor, so training uses AdamW, whose default rate is {AdamW.default_learning_rate}. "
            "Rates meant for Adafactor don't carry over."
        )
        return AdamW()

    def describe(self) -> str:
        backend = self._backend()
        if not isinstance(backend, Poptorch):
            return "the CPU in float32, as a rehearsal of an IPU plan. This is not an IPU"
        places = {"hardware": "IPUs", "ipu_model": "the IPU Model, a simulator on the CPU,", "offline": "no device"}
        instances = f", in {pod.size} poprun instances" if (pod := poprun_process_group()) else ""
        return f"{places[backend.target]} with poptorch {backend.version}{instances}"

    def plan(self, workload: Workload, optimizer: Optimizer) -> Plan:
        rows = math.ceil(workload.batch_size / self.process_group().size)
        return self._planner(workload.profile()).training(rows, check_optimizer(optimizer), self.micro_batch_size)

    def inference_plan(self, profile: ModelProfile, beams: int = 1) -> Plan:
        """The plan for scoring, and for decoding with so many beams."""
        return self._planner(profile).inference(beams, self.inference_batch_size)

    def plan_report(self, request: PlanRequest) -> str:
        def make_plans(changes: Changes, workload: Workload, profile: ModelProfile) -> Iterator[Plan]:
            config = dataclasses.replace(self.config, **{**self.config.as_given(), **fields_of("IPUConfig", changes)})
            changed = dataclasses.replace(self, config=config, **fields_of("IPUEstimator", changes))
            yield changed.plan(workload, request.optimizer)
            if not poprun_process_group():  # There, inference runs on the hosts' CPUs.
                yield changed.inference_plan(profile)

        settings = {f"IPUEstimator.{name}": value for name, value in vars(self).items()}
        settings.update({f"IPUConfig.{name}": value for name, value in self.config.as_given().items()})
        return plan_report(request, settings, make_plans)

    def trainer(self, workload: Workload, optimizer: Optimizer, seed: int, saved: TrainerState | None) -> Trainer:
        self._check_can_run()
        trainer = self._with_saved_choices(saved)._trainer(workload, optimizer, seed)
        if saved:
            trainer.restore(saved)
        return trainer

    def predictor(self, network: T5, lengths: Lengths) -> Predictor:
        self._check_can_run()
        if pod := poprun_process_group():
            return _HostPredictor(pod, TorchEstimator("cpu"), network, lengths)
        return IPUPredictor(network, functools.partial(self._programs, network, lengths))

    def compile(
        self, workload: Workload, optimizer: Optimizer, network: T5, lengths: Lengths, options: SearchConfig
    ) -> None:
        if not (self.config.cache_dir or os.environ.get("POPTORCH_CACHE_DIR")):
            raise UserError("There is nowhere to keep the executables. Set IPUConfig's executable_cache_dir.")
        dataclasses.replace(self, target="offline").compile_all(workload, optimizer, network, lengths, options)

    def compile_all(
        self, workload: Workload, optimizer: Optimizer, network: T5, lengths: Lengths, options: SearchConfig
    ) -> None:
        """Compiles the four graphs for this estimator's own target, and runs none of them."""
        self.compile_training(workload, optimizer, Batch([[]]))
        if poprun_process_group():
            return
        with contextlib.closing(self._programs(network, lengths)) as programs:
            programs.scorer()
            self.compile_generation(network, lengths, options)

    def compile_training(self, workload: Workload, optimizer: Optimizer, batch: StepBatch) -> None:
        """Compiles the training graph, with `batch` as an example of the shapes."""
        with contextlib.closing(self._trainer(workload, optimizer, seed=0)) as trainer:
            trainer.compile(batch)

    def compile_generation(self, network: T5, lengths: Lengths, options: SearchConfig) -> None:
        """Compiles the encoder's and the decoder's graphs, which `predictor` then uses."""
        programs = self._programs(network, lengths)
        programs.encoder()
        programs.decoder(options.beams, options.max_length)

    def compile_module(self, module: nn.Module, features: Mapping[str, Tensor], profile: ModelProfile) -> CompiledGraph:
        """Compiles the forward pass of a copy of any module, which becomes the result's `graph.module`.

        Args:
            module: Takes `features` as keywords, and returns a row for each of theirs.
            features: One row or more, as an example of the shapes. The program takes them by position.
            profile: The module's, to plan by.
        """
        backend = self._backend()
        plan = self._accepted(self.inference_plan(profile))
        graph = ForwardGraph(device_copy(module, self._dtype), list(features)).requires_grad_(False)
        inputs = [x[:1].repeat_interleave(plan.rows_per_call, 0) for x in features.values()]
        return compile_inference("evaluation", graph, graph.module, plan, backend, inputs)

    def _trainer(self, workload: Workload, optimizer: Optimizer, seed: int) -> PipelineTrainer:
        backend = self._backend()
        plan = self.plan(workload, optimizer)
        setup = TrainingSetup(self.config, self._accepted(plan), optimizer, self._dtype, self._loss_scaling)
        return PipelineTrainer(workload, setup, backend, seed, self.process_group())

    def _programs(self, network: T5, lengths: Lengths) -> InferenceProgramCache:
        """The inference programs. The last model's are kept, so that the next call or checkpoint compiles nothing."""
        key = (network.architecture.with_dropout(0.0), lengths)
        if key not in self._cached_programs:
            while self._cached_programs:
                self._cached_programs.popitem()[1].close()
            profile = profile_of(merged(network), lengths)
            plan = functools.lru_cache(None)(lambda beams: self._accepted(self.inference_plan(profile, beams)))
            self._cached_programs[key] = InferenceProgramCache(network, lengths, self._dtype, self._backend(), plan)
        return self._cached_programs[key]

    @functools.cached_property
    def _cached_programs(self) -> dict[tuple[Architecture, Lengths], InferenceProgramCache]:
        return {}

    def _with_saved_choices(self, saved: TrainerState | None) -> IPUEstimator:
        """A copy with the precision and loss scale of the run so far, where these were left open."""
        if saved is None or saved.settings.get("device") != "ipu":
            return self
        precision = saved.settings["precision"] if self.precision == "auto" else self.precision
        if precision != self._precision:
            log.info(f"Continuing in {precision}, as this run was trained so far.")
        same = precision == saved.settings["precision"] and self.loss_scaling is None
        scaling = saved.settings["loss_scaling"] if same else self.loss_scaling
        return dataclasses.replace(self, precision=precision, loss_scaling=scaling)

    def _accepted(self, plan: Plan) -> Plan:
        """Logs a plan that is about to be compiled, and returns it.

        It is refused if weights and state alone don't fit. An estimate with activations gives only a warning, and
        leaves the last word to Poplar.
        """
        training = plan.batch_size is not None
        heading = f"The plan for {'training' if training else 'inference'} in {self._precision}"
        if plan.fits:
            log.info(f"{heading}:\n{plan}\n{plan.verdict()}")
            return plan
        log.info(f"{heading}:\n{plan}")
        remedies: list[Remedy | str] = [Remedy.FLOAT16] if self._precision == "float32" else []
        if plan.costs.state_bytes:
            remedies.append("optimizer_state_offchip=True")
        if plan.costs.clipping_bytes:
            remedies.append(Remedy.NO_CLIPPING)
        remedies.append("more IPUs in a replica")
        if (resident := max(plan.resident_memory)) > IPU_BYTES:
            held = "Weights, gradients and optimizer state" if training else "Weights"
            raise DeviceError.of(f"{plan.verdict()} {held} alone take {megabytes(resident)} on one IPU.", remedies)
        if training and not plan.costs.checkpoint_layers:
            remedies.append("recompute_checkpoint_every_layer=True")
        log.warning(str(DeviceError.of(f"{plan.verdict()} So compiling may fail.", [*remedies, "shorter rows"])))
        return plan

    def _check_can_run(self) -> None:
        if self.target == "offline":
            raise UserError("target='offline' only compiles. Use Model.compile with it, or another target to run.")
        if self.target == "rehearsal" and self.process_group().size > 1:
            raise UserError("A rehearsal can't join poprun's instances. Start it directly.")

    def _planner(self, profile: ModelProfile) -> Planner:
        config, ipus = self.config, self.ipus
        if pod := poprun_process_group():
            config = pod.local_config(config)
            ipus = pod.local_replicas * pod.ipus_per_replica
        return Planner(config, profile, getattr(torch, self._precision), ipus)

    def _backend(self) -> Backend:
        if self.target == "rehearsal":
            return CPUEmulation()
        return Poptorch(self.config, self.target, self._dtype, self._loss_scaling)

    @property
    def _precision(self) -> str:
        return "float32" if self.precision == "auto" else self.precision

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float16 if self._precision == "float16" and self.target != "rehearsal" else torch.float32

    @property
    def _loss_scaling(self) -> float:
        return float(self.loss_scaling or (_FLOAT16_LOSS_SCALING if self._dtype == torch.float16 else 1))
