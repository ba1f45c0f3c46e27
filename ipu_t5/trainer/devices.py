"""The trainer's devices: the estimator that the arguments ask for, extended with plain forward passes."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Mapping, Union

import torch
from torch import Tensor, nn

from ipu_t5.core.errors import DeviceError, NoMemoryError, NotFiniteError, Remedy, UserError
from ipu_t5.core.global_generators import seeded_globally
from ipu_t5.estimators.distributed.estimator import DistributedEstimator
from ipu_t5.estimators.interface import Estimator
from ipu_t5.estimators.ipu.estimator import IPUEstimator
from ipu_t5.estimators.ipu.poptorch_backend import ipu_is_present
from ipu_t5.estimators.ipu.predictor import CompiledGraph
from ipu_t5.estimators.ipu.trainer import free_ipus
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.models.costs import ModelProfile
from ipu_t5.nn.features import Features
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.ipu_config import IPUConfig

NOT_FINITE_REMEDY = "with a lower learning_rate, or in float32: with fp32 on an IPU, and elsewhere without fp16."
_REMEDIES: Mapping[Remedy | str, str] = {
    Remedy.FLOAT16: "float16 (leave out fp32)",
    Remedy.NO_CLIPPING: "max_grad_norm=0",
    Remedy.SMALLER_BATCHES: (
        "a smaller per_device_train_batch_size, per_device_eval_batch_size, padded length or matmul_proportion"
    ),
    Remedy.MATCH_IPUS: "n_ipu to match it",
    Remedy.SIMULATE_IPUS: "ipu_target='ipu_model' to simulate IPUs on the CPU",
    Remedy.REHEARSE: "ipu_target='rehearsal' to try the settings without an IPU",
}


class TorchDevice(TorchEstimator):
    """A CPU or GPU, which can also run any module's forward pass."""

    def forward(
        self, module: nn.Module, features: Features, call: Callable[..., Any] | None = None, seed: int = 0
    ) -> Any:
        """Calls `module`, or one of its methods, without dropout or gradients. Results stay on the device."""
        placement = Placement.choose(self.device, self.precision, self.memory_gb, {})
        module.to(placement.device).eval()
        with seeded_globally(seed, placement.device), torch.no_grad(), placement.autocast():
            return (call or module)(**placement.to_device(features))


class IPUDevice(IPUEstimator):
    """IPUs, which can also compile and run any module's forward pass."""

    def forward(self, module: nn.Module, features: Features, profile: Callable[[], ModelProfile]) -> Tensor:
        """Runs `module`, whose output has a row for each of its input's. Call it within `keeping_attached`."""
        compiled = self.compile_forward(module, features, profile)
        rows = len(next(iter(features.values())))
        if self._attached != [compiled]:
            self._detach()
            compiled.graph.module.load_state_dict(module.state_dict())
            compiled.program.attach()
            self._attached.append(compiled)
        size = compiled.plan.rows_per_call
        calls = zip(*(tensor.split(size) for tensor in features.values()))
        with seeded_globally(0):  # Some models draw numbers even without dropout.
            return torch.cat([compiled.program(*(_pad_rows(x, size) for x in call)) for call in calls])[:rows]

    def fetch_weights(self) -> None:
        """Brings the host's weights up to date with any training in progress."""
        free_ipus()

    @contextlib.contextmanager
    def keeping_attached(self) -> Iterator[None]:
        """Lets `forward` keep the IPUs, and the weights that it first sent, until this ends."""
        self.fetch_weights()
        try:
            yield
        finally:
            self._detach()

    def compile_forward(
        self, module: nn.Module, features: Features, profile: Callable[[], ModelProfile]
    ) -> CompiledGraph:
        """Compiles `module` for features of these shapes, unless that has been done."""
        key = (module, *((name, x.shape[1:], x.dtype) for name, x in features.items()))
        if key not in self._forward_programs:
            self._detach()
            self._forward_programs[key] = self.compile_module(module, features, profile())
        return self._forward_programs[key]

    @property
    def _forward_programs(self) -> dict[Any, CompiledGraph]:
        return vars(self).setdefault("forwards", {})

    @property
    def _attached(self) -> list[CompiledGraph]:
        return vars(self).setdefault("attached", [])

    def _detach(self) -> None:
        while self._attached:
            self._attached.pop().program.detach()


Device = Union[TorchDevice, IPUDevice]


def choose_device(args: IPUTrainingArguments, config: IPUConfig, is_t5: bool, recompute: bool = False) -> Device:
    """IPUs if the arguments ask for them or there are any, and otherwise a GPU or the CPU."""
    target = "offline" if args.compile_only and args.ipu_target in (None, "hardware") else args.ipu_target
    if target is None and (args.use_cpu or not ipu_is_present()):
        precision = "float32"
        if args.fp16 or args.bf16:
            precision = "float16" if args.fp16 else "bfloat16"
        if is_t5:  # Our network cuts a step into passes by itself, and its loss doesn't depend on how.
            return TorchDevice(str(args.device), precision, recompute=args.gradient_checkpointing or recompute)
        return TorchDevice(str(args.device), precision, micro_batch_size=args.train_batch_size)
    if args.world_size > 1:
        raise UserError("One process drives all the IPUs. Start the script without torchrun, and set n_ipu.")
    if args.bf16:
        raise UserError("An IPU has no bfloat16. Leave out bf16 for float16, or use fp32.")
    return IPUDevice(
        config,
        precision="float32" if args.fp32 else "float16",
        target=target or "hardware",
        micro_batch_size=args.train_batch_size,
        inference_batch_size=args.eval_batch_size,
        loss_scaling=args.loss_scaling,
    )


def training_estimator(device: Device, args: IPUTrainingArguments) -> Estimator:
    """`device`, or under torchrun, a replica on each process's. A script's optimizer needs whole weights."""
    if isinstance(device, IPUDevice) or args.world_size == 1:
        return device
    return DistributedEstimator.like(device, replicas=args.world_size, timeout=args.ddp_timeout)


@contextlib.contextmanager
def trainer_remedies() -> Iterator[None]:
    """Raises an estimator's error again, with the same cause and with remedies that name the trainer's arguments."""
    try:
        yield
    except DeviceError as error:
        raise DeviceError.of(error.cause, [_REMEDIES.get(remedy, remedy) for remedy in error.remedies]) from error
    except NotFiniteError as error:
        if not error.finding:  # It has been worded already.
            raise
        raise NotFiniteError(
            f"{error.finding}, so training stopped without saving. Resume from the last checkpoint {NOT_FINITE_REMEDY}"
        ) from error
    except NoMemoryError as error:
        raise NoMemoryError(
            "The GPU ran out of memory, even for one example at a time. Resume with gradient_checkpointing=True, bf16 "
            "or shorter examples."
        ) from error


def cast_floats(features: Mapping[str, Any], dtype: torch.dtype) -> Features:
    return {name: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in features.items()}


def _pad_rows(tensor: Tensor, rows: int) -> Tensor:
    """Pads to `rows` by repeating the last row: unlike zeros, that is a valid input to any model."""
    return torch.cat([tensor, tensor[-1:].expand(rows - len(tensor), *tensor.shape[1:])])
