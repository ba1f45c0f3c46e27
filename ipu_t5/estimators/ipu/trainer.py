"""The trainer for IPUs, which makes several optimizer steps in each call to the device."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.meta_tensors import copy_module
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.seeds import derive_seed
from ipu_t5.estimators.interface import StepBatch, StepResult, TrainerState, Workload
from ipu_t5.estimators.ipu.backend import Backend, TrainingProgram
from ipu_t5.estimators.ipu.config import IPUConfig
from ipu_t5.estimators.ipu.graphs import TrainingGraph, annotate_pipeline_stages, device_copy, pad_rows
from ipu_t5.estimators.planning.plan import Plan
from ipu_t5.optim.optimizers import Optimizer

# Between their calls, only trainers hold IPUs. The IPUs are the process's, whichever estimator took them.
_TRAINERS: weakref.WeakSet[PipelineTrainer] = weakref.WeakSet()


def free_ipus(keep: PipelineTrainer | None = None) -> None:
    """Detaches every trainer but `keep` from its IPUs, and brings its network's weights up to date."""
    for trainer in list(_TRAINERS):
        if trainer is not keep:
            trainer.pause()


@dataclasses.dataclass(frozen=True)
class TrainingSetup:
    """All that decides the compiled training graph, besides the model."""

    config: IPUConfig
    plan: Plan
    optimizer: Optimizer
    dtype: torch.dtype
    loss_scaling: float


class PipelineTrainer:
    """The `Trainer` for IPUs.

    Under poprun, the plan is one instance's, and each process takes its share of every step's rows.
    """

    def __init__(
        self,
        workload: Workload,
        setup: TrainingSetup,
        backend: Backend,
        seed: int,
        process_group: ProcessGroup | None = None,
    ):
        self._process_group = process_group or ProcessGroup()
        self.steps_per_call = setup.plan.device_iterations
        self.is_mid_update = False
        self._workload = workload
        self._setup = setup
        self._backend = backend
        self._seed = seed if setup.config.seed is None else setup.config.seed
        if self._process_group.rank:
            self._seed = derive_seed(self._seed, "instance", self._process_group.rank)
        self._device_module = device_copy(workload.module, setup.dtype).train()
        self._program: TrainingProgram | None = None
        self._compiled_steps = 0
        self._pending_state: Mapping[str, Tensor] = {}  # Optimizer state that waits for a program.
        self._host_is_stale = False
        _TRAINERS.add(self)

    def run(self, steps_made: int, batches: Sequence[StepBatch], learning_rates: Sequence[float]) -> list[StepResult]:
        plan = self._setup.plan
        rate = learning_rates[0]  # The device can't change it within a call.
        self.is_mid_update = self._process_group.size > 1  # The other instances may have begun theirs.
        names, inputs = self._inputs(batches)
        free_ipus(keep=self)
        program = self._program_for(len(batches), names, inputs, rate)
        program.prepare(rate, derive_seed(self._seed, "dropout", steps_made))
        self.is_mid_update = True
        losses = program(*inputs).double().reshape(len(batches), plan.accumulation * plan.replicas).mean(1)
        self._host_is_stale = True
        return [StepResult(sum(each) / len(each), rate) for each in zip(*self._process_group.gather(losses.tolist()))]

    def compile(self, batch: StepBatch) -> None:
        """Compiles for full calls, with any batch as an example of the shapes."""
        names, inputs = self._inputs([batch] * self.steps_per_call)
        self._program_for(self.steps_per_call, names, inputs, self._setup.optimizer.default_learning_rate)

    def state(self) -> TrainerState:
        self._update_host()
        return TrainerState(self._settings(), self._program.optimizer_state() if self._program else self._pending_state)

    def restore(self, saved: TrainerState) -> None:
        ours = self._settings()
        if all(saved.settings.get(key) == value for key, value in ours.items()):
            self._pending_state = saved.tensors
        elif saved.tensors:
            log.warning(
                f"The checkpoint's optimizer state is from {_describe(saved.settings)}, and can't carry over to "
                f"{_describe(ours)}. Training goes on from its weights with fresh state."
            )

    def pause(self) -> None:
        """Fetches the weights and frees the IPUs, which the next call takes again."""
        if self._program:
            self._update_host()
            self._program.detach()

    def close(self) -> None:
        _TRAINERS.discard(self)
        if self._program:
            self._program.close()
            self._program = None

    def _inputs(self, batches: Sequence[StepBatch]) -> tuple[list[str], list[Tensor]]:
        """The features' names, and the call's inputs: a scale and then those features, [rows in a call, ...] each."""
        plan = self._setup.plan
        share = slice(self._process_group.rank, None, self._process_group.size)
        steps = [{name: x[share] for name, x in self._workload.fixed_rows(batch).items()} for batch in batches]
        if (rows := max(len(x) for step in steps for x in step.values())) > plan.rows_per_step:
            raise UserError(
                f"A step has {rows} rows, but an IPU's shapes are fixed, and this plan holds {plan.rows_per_step}. "
                "Set the objective's rows_per_row to the most rows that its prepare makes of one."
            )
        features = [torch.cat([pad_rows(step[name], plan.rows_per_step) for step in steps]) for name in steps[0]]
        # The device averages micro-batches equally. Scaled like this, their sums average to the mean over tokens.
        micro_batches = plan.accumulation * plan.replicas * self._process_group.size
        scales = torch.tensor([micro_batches / max(batch.loss_tokens, 1) for batch in batches], dtype=torch.float32)
        return list(steps[0]), [scales.repeat_interleave(plan.rows_per_step), *features]

    def _program_for(self, steps: int, names: Sequence[str], inputs: Sequence[Tensor], rate: float) -> TrainingProgram:
        if self._program and steps == self._compiled_steps:
            return self._program
        if self._program:
            # Blank steps can't fill up the call: momentum and weight decay would go on moving the weights.
            log.info(
                f"The last call makes {steps} of {self.steps_per_call} steps, and needs a program of its own. "
                "To spare that, train for a multiple of device_iterations."
            )
            self._pending_state = self.state().tensors
            self._program.close()
            self._program = None

        setup, backend = self._setup, self._backend
        plan = dataclasses.replace(setup.plan, device_iterations=steps)
        graph = TrainingGraph(copy_module(self._device_module), names, backend)
        annotate_pipeline_stages(graph, graph.module, plan, backend, setup.config.recompute_checkpoint_every_layer)
        program = backend.training_program(graph, plan, setup.optimizer, rate)
        log.info("Compiling for training.")
        program.compile(*inputs)
        self._program = program
        self._compiled_steps = steps
        if self._pending_state and not program.restore(self._pending_state):
            log.warning(
                "The checkpoint's optimizer state doesn't match this program's, as happens when the trained parameters "
                "or their sharding change. Training goes on from its weights with fresh state."
            )
        self._pending_state = {}
        return program

    def _update_host(self) -> None:
        """Copies the trained weights back to the workload. The others stay, so that float16 never rounds them."""
        if self._program and self._host_is_stale:
            self._program.fetch_weights()
            with torch.no_grad():
                for on_host, on_device in zip(self._workload.module.parameters(), self._device_module.parameters()):
                    if on_host.requires_grad:
                        on_host.copy_(on_device)
            self._host_is_stale = False

    def _settings(self) -> dict[str, Any]:
        setup = self._setup
        return {
            "optimizer": f"{type(setup.optimizer).__name__} on {self._backend.device_name}",
            "device": "ipu",
            "precision": str(setup.dtype).rpartition(".")[2],
            "loss_scaling": setup.loss_scaling,  # SGD's velocity is kept scaled by it.
        }


def _describe(settings: Mapping[str, Any]) -> str:
    if settings.get("device") != "ipu":
        return f"{settings.get('optimizer')} on a CPU or GPU"
    return f"{settings['optimizer']} in {settings['precision']} with loss_scaling={settings['loss_scaling']:g}"
