"""`TorchEstimator`: the settings for plain PyTorch, on one CPU or GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable

from ipu_t5.core.checks import check_choice, check_float, check_int, check_type
from ipu_t5.core.lengths import Lengths
from ipu_t5.estimators.interface import MAX_ROWS, Estimator, Predictor, Trainer, TrainerState, Workload
from ipu_t5.estimators.pytorch.inference_weights import pack_weights
from ipu_t5.estimators.pytorch.placement import PRECISIONS, Placement, find_device
from ipu_t5.estimators.pytorch.predictor import TorchPredictor
from ipu_t5.estimators.pytorch.trainer import MicroBatching, TorchTrainer
from ipu_t5.models.t5 import T5
from ipu_t5.optim.optimizers import Optimizer


@dataclass(frozen=True)
class TorchEstimator(Estimator):
    """Runs a model in this process.

    Args:
        device: "cpu", "cuda" or "cuda:N". None means CUDA if there is a GPU.
        precision: For matrix products. Trained weights stay float32. Inference holds its matrices in this precision,
            as on a GPU does LoRA's frozen base. "auto" means bfloat16 where that is native, except that a CPU predicts
            and scores in float32. "int8" is for inference on a CPU.
        layout: "flat" spends nothing on padding. "rows" trains on the fixed shapes that an IPU needs.
        micro_batch_size: Rows in one forward and backward pass. None fits passes to `memory_gb`.
        memory_gb: About how much one pass may spend on activations, or a prediction on those and its KV cache.
             None means 1 on a CPU, and a third of a GPU. A prediction takes less if less of the GPU is free.
        recompute: Whether layers run again in the backward pass instead of keeping their activations.
        tune_allocator: Whether a job on a CPU keeps freed memory in the process, which is faster. That changes glibc's
            allocator settings, and two environment variables for oneDNN, for the whole process. False touches neither.
        compile_blocks: Whether training on a GPU runs a T5's blocks through `torch.compile`. None does so if the first
            20 steps show that ten minutes or more are left. If the compiler fails, the run goes on without it.
    """

    device: str | None = None
    precision: str = "auto"
    layout: str = "flat"
    micro_batch_size: int | None = None
    memory_gb: float | None = None
    recompute: bool = False
    tune_allocator: bool = True
    compile_blocks: bool | None = None

    def __post_init__(self) -> None:
        if self.device is not None:
            object.__setattr__(self, "device", str(find_device(self.device)))
        check_choice("precision", self.precision, ("auto", *PRECISIONS, "int8"))
        check_type("recompute", self.recompute, bool)
        check_type("tune_allocator", self.tune_allocator, bool)
        if self.compile_blocks is not None:
            check_type("compile_blocks", self.compile_blocks, bool)
        check_choice("layout", self.layout, ("flat", "rows"))
        if self.micro_batch_size is not None:
            object.__setattr__(
                self, "micro_batch_size", check_int("micro_batch_size", self.micro_batch_size, 1, MAX_ROWS)
            )
        if self.memory_gb is not None:
            check_float("memory_gb", self.memory_gb, below=10_000)

    @property
    def weight_packer(self) -> Callable[[T5], None]:
        return lambda network: pack_weights(network, self.for_inference()._placement())

    def for_inference(self) -> TorchEstimator:
        """The settings that it predicts and scores with. On a CPU, "auto" becomes float32.

        In bfloat16, an output would depend on the processor, and on the other texts in its batch.
        """
        if self.precision == "auto" and find_device(self.device).type == "cpu":
            return replace(self, precision="float32")
        return self

    def describe(self) -> str:
        return str(self._placement())

    def trainer(self, workload: Workload, optimizer: Optimizer, seed: int, saved: TrainerState | None) -> Trainer:
        micro_batching = MicroBatching(self.layout, self.micro_batch_size, self.recompute)
        trainer = TorchTrainer(workload, optimizer, seed, self._placement(saved), micro_batching, self.compile_blocks)
        if saved:
            trainer.restore(saved)
        return trainer

    def predictor(self, network: T5, lengths: Lengths) -> Predictor:
        return TorchPredictor(network, self.for_inference()._placement())

    def _placement(self, saved: TrainerState | None = None) -> Placement:
        settings = saved.settings if saved else {}
        return Placement.choose(self.device, self.precision, self.memory_gb, settings, self.tune_allocator)
