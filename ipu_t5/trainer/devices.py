"""The estimator that the arguments ask for, and plain forward passes on it."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable, Iterator, Mapping, Sequence, Union

import torch
from torch import Tensor, nn

from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.logging import log
from ipu_t5.decoding import SearchConfig
from ipu_t5.estimators.interface import StepBatch, Workload
from ipu_t5.estimators.ipu import graphs
from ipu_t5.estimators.ipu.config import Mode
from ipu_t5.estimators.ipu.estimator import IPUEstimator
from ipu_t5.estimators.ipu.planner import Planner
from ipu_t5.estimators.ipu.poptorch_backend import ipu_is_present
from ipu_t5.estimators.ipu.predictor import Compiled
from ipu_t5.estimators.ipu.trainer import free_ipus
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.models.costs import ModelProfile
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import Features
from ipu_t5.optim.optimizers import Optimizer
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.config import IPUConfig


class Host(TorchEstimator):
    """A CPU or GPU."""

    def forward(self, module: nn.Module, features: Features, call: Callable[..., Any] | None = None) -> Any:
        """Calls `module`, or one of its methods, without dropout or gradients. Results stay on the device."""
        placement = Placement.choose(self.device, self.precision, self.memory_gb, {})
        module.to(placement.device).eval()
        with torch.no_grad(), placement.autocast():
            return (call or module)(**placement.send(features))


class IPUs(IPUEstimator):
    def forward(self, module: nn.Module, features: Features, profile: Callable[[], ModelProfile]) -> Tensor:
        """Runs `module`, whose output has a row for each of its input's. Call it within `holding`."""
        compiled, rows = self.compile_forward(module, features, profile), len(next(iter(features.values())))
        if self._held != [compiled]:
            self._release()
            compiled.graph.module.load_state_dict(module.state_dict())
            compiled.program.attach()
            self._held.append(compiled)
        size = compiled.plan.rows_per_call
        calls = zip(*(tensor.split(size) for tensor in features.values()))
        return torch.cat([compiled.program(*(_filled(x, size) for x in call)) for call in calls])[:rows]

    def fetch_weights(self) -> None:
        """Brings the host's weights up to date with any training in progress."""
        free_ipus()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """`forward` keeps the IPUs, and the weights that it first sent, until this ends."""
        self.fetch_weights()
        try:
            yield
        finally:
            self._release()

    def compile_forward(self, module: nn.Module, features: Features, profile: Callable[[], ModelProfile]) -> Compiled:
        key = (module, *((name, x.shape[1:], x.dtype) for name, x in features.items()))
        if key not in self._forwards:
            self._release()
            backend = self._backend()
            plan = self._announced(self._planner(profile()).inference(1, self.inference_batch_size))
            graph = _ByPosition(graphs.device_copy(module, self._dtype), list(features)).eval().requires_grad_(False)
            graphs.annotate(graph, graph.module, plan, backend)
            program = backend.inference_program(graph, plan)
            log.info("Compiling for evaluation.")
            program.compile(*(_filled(x[:1], plan.rows_per_call) for x in features.values()))
            program.detach()
            self._forwards[key] = Compiled(graph, plan, program)
        return self._forwards[key]

    def compile_training(self, workload: Workload, optimizer: Optimizer, batch: StepBatch) -> None:
        with contextlib.closing(self._trainer(workload, optimizer, seed=0)) as trainer:
            trainer.compile(batch)

    def compile_generation(self, network: T5, lengths: Lengths, options: SearchConfig) -> None:
        programs = self._programs(network, lengths)
        programs.encoder()
        programs.decoder(options.beams, options.max_length)

    @property
    def is_hardware(self) -> bool:
        return getattr(self._backend(), "target", None) == "hardware"

    def _planner(self, profile: ModelProfile) -> Planner:
        planner = super()._planner(profile)
        return planner if profile.layers[0].group != "layers" else _ClassifierPlanner(**vars(planner))

    @property
    def _forwards(self) -> dict[Any, Compiled]:
        return vars(self).setdefault("forwards", {})

    @property
    def _held(self) -> list[Compiled]:
        return vars(self).setdefault("held", [])

    def _release(self) -> None:
        while self._held:
            self._held.pop().program.detach()


class _ClassifierPlanner(Planner):
    def _head(self, mode: Mode, width: int) -> tuple[list[int], int]:
        """As in optimum-graphcore, a head with weights of its own follows the last layer. It is never serialized."""
        return [0 if self.profile.tied else width - 1], 1


class _ByPosition(nn.Module):
    def __init__(self, module: nn.Module, names: Sequence[str]):
        super().__init__()
        self.module, self._names = module, tuple(names)

    def forward(self, *features: Tensor) -> Tensor:
        return self.module(**dict(zip(self._names, features)))


Device = Union[Host, IPUs]


def choose_device(args: IPUTrainingArguments, config: IPUConfig, is_t5: bool) -> Device:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError(
            "IPUTrainer runs in one process. Start the script directly, or use ipu_t5.Model under torchrun."
        )
    target = "offline" if args.compile_only and args.ipu_target in (None, "hardware") else args.ipu_target
    if target is None and (args.use_cpu or not ipu_is_present()):
        precision = "float16" if args.fp16 else "bfloat16" if args.bf16 else "float32"
        # Our network cuts a step into passes by itself, and its loss doesn't depend on how.
        return Host(str(args.device), precision, micro_batch_size=None if is_t5 else args.train_batch_size)
    if args.bf16:
        raise UserError("An IPU has no bfloat16. Leave out bf16 for float16, or use fp32.")
    return IPUs(
        config,
        precision="float32" if args.fp32 else "float16",
        target=target or "hardware",
        micro_batch_size=args.train_batch_size,
        inference_batch_size=args.eval_batch_size,
        loss_scaling=args.loss_scaling,
    )


def cast(features: Mapping[str, Any], dtype: torch.dtype) -> Features:
    return {name: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in features.items()}


def _filled(tensor: Tensor, rows: int) -> Tensor:
    """Repeats the last row: unlike zeros, that is a valid input to any model."""
    return torch.cat([tensor, tensor[-1:].expand(rows - len(tensor), *tensor.shape[1:])])
