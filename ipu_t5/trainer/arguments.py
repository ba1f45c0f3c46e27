"""`IPUTrainingArguments`: the arguments that are supported, ignored or refused, and their checks.

They don't extend Transformers' own, whose fields change with each release.
"""

# HfArgumentParser evaluates these annotations, on Python 3.8 too, so they are neither postponed nor in newer syntax.
# ruff: noqa: RUF009

import contextlib
import dataclasses
import enum
import json
import logging
import math
import os
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional, Union

import torch
import transformers
from transformers.trainer_utils import IntervalStrategy, SchedulerType
from transformers.training_args import ParallelMode

from ipu_t5.core.checks import (
    MAX_SEED,
    MAX_STEPS,
    check_choice,
    check_float,
    check_int,
    check_type,
    checks_arguments,
    local_path,
)
from ipu_t5.core.errors import UserError
from ipu_t5.core.hub import check_upload_name
from ipu_t5.core.lengths import MAX_BATCH_SIZE, MAX_GIVEN_LENGTH
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.decoding.options import MAX_BEAMS
from ipu_t5.estimators.distributed.process_group import join, world_size

_INTERVALS = ("no", "steps", "epoch")
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adafactor", "sgd", "rmsprop", "adagrad")
_SCHEDULERS_NEEDING_METRICS = ("reduce_lr_on_plateau", "greedy")
_LOG_LEVELS = {**transformers.logging.get_log_levels_dict(), "passive": None}
_RANGES = {  # Of the whole numbers.
    "per_device_train_batch_size": (1, MAX_BATCH_SIZE),
    "per_device_eval_batch_size": (1, MAX_BATCH_SIZE),
    "gradient_accumulation_steps": (1, MAX_BATCH_SIZE),
    "n_ipu": (1, 65_536),
    "dataloader_num_workers": (0, 1024),
    "ddp_timeout": (1, 10**7),
    "max_steps": (-1, MAX_STEPS),
    "save_total_limit": (0, MAX_STEPS),
    "seed": (0, 2**32 - 1),  # NumPy's limit, for `model_init`.
    "data_seed": (0, MAX_SEED),
    "generation_max_length": (2, MAX_GIVEN_LENGTH),
    "generation_num_beams": (1, MAX_BEAMS),
}


def _option(default: Any, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": text})


@dataclasses.dataclass
class SupportedArguments:
    """The arguments that have their usual effect."""

    output_dir: str = _option("trainer_output", "Where checkpoints, metrics and the model are written.")
    overwrite_output_dir: bool = _option(False, "Delete an earlier run's checkpoints, and replace any model's files.")
    do_train: bool = False
    do_eval: bool = False
    do_predict: bool = False
    resume_from_checkpoint: Optional[str] = _option(None, "A checkpoint folder, unless train is given another.")

    ipu_config_name: Optional[str] = _option(None, "An ipu_config.json, its folder or its hub repository.")
    ipu_config_overrides: Optional[str] = _option(None, "Such as 'device_iterations=4,layers_per_ipu=[3 3 3 3]'.")
    ipu_target: Optional[str] = _option(None, "hardware, ipu_model or rehearsal. By default, IPUs if there are any.")
    n_ipu: Optional[int] = _option(None, "The IPUs to fill with replicas.")
    compile_only: bool = _option(False, "Compile for IPUs, and exit.")
    fp32: bool = _option(False, "Use float32 on an IPU, instead of float16.")
    loss_scaling: Optional[float] = _option(None, "The loss scale on an IPU. By default, 16 in float16.")
    auto_loss_scaling: bool = False
    gradient_checkpointing: bool = _option(False, "Recompute activations layer by layer, to save memory.")
    use_cpu: bool = False
    no_cuda: bool = False
    fp16: bool = _option(False, "Multiply in float16 on a CPU or GPU.")
    bf16: bool = _option(False, "Multiply in bfloat16 on a CPU or GPU.")

    per_device_train_batch_size: int = _option(1, "The micro-batch. The IPU config's factor multiplies it.")
    per_device_eval_batch_size: int = _option(1, "The micro-batch for evaluation.")
    gradient_accumulation_steps: Optional[int] = _option(None, "By default, the IPU config's.")
    num_train_epochs: float = 3.0
    max_steps: int = _option(-1, "If positive, it replaces num_train_epochs.")

    optim: str = _option("adamw_torch", "adamw_torch, adafactor, sgd, rmsprop or adagrad.")
    adafactor: bool = False
    lamb: bool = _option(False, "Use LAMB instead of AdamW.")
    learning_rate: float = 5e-5
    weight_decay: float = _option(0.0, "For all but biases and norms.")
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: Optional[float] = _option(1.0, "0 turns clipping off.")
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: Union[dict, str, None] = _option(None, "A dictionary, or its JSON.")
    warmup_ratio: float = 0.0
    warmup_steps: float = _option(0, "Steps, or below 1 a share of all steps. It wins over warmup_ratio.")
    label_smoothing_factor: float = 0.0

    seed: int = 42
    data_seed: Optional[int] = None
    train_sampling_strategy: str = _option("random", "random, sequential or group_by_length.")
    group_by_length: bool = False
    length_column_name: str = "length"
    dataloader_drop_last: bool = False
    dataloader_num_workers: int = 0
    remove_unused_columns: bool = True
    label_names: Optional[List[str]] = None
    ignore_data_skip: bool = False

    eval_strategy: Optional[str] = _option(None, "no (the default), steps or epoch.")
    evaluation_strategy: Optional[str] = _option(None, "The older spelling of eval_strategy.")
    eval_steps: Optional[float] = None
    eval_delay: float = 0
    eval_on_start: bool = False
    prediction_loss_only: bool = False
    include_inputs_for_metrics: bool = False
    include_for_metrics: Optional[List[str]] = None

    log_level: str = "passive"
    logging_dir: Optional[str] = None
    logging_strategy: str = "steps"
    logging_first_step: bool = False
    logging_steps: float = 500
    disable_tqdm: Optional[bool] = None
    report_to: Optional[List[str]] = _option(None, "Integrations such as tensorboard. By default, none.")
    run_name: Optional[str] = None
    project: str = "huggingface"

    save_strategy: str = _option("steps", "no, steps, epoch or best. Under any, an error or a signal saves.")
    save_steps: float = 500
    save_total_limit: Optional[int] = None
    save_only_model: bool = False
    load_best_model_at_end: bool = False
    metric_for_best_model: Optional[str] = None
    greater_is_better: Optional[bool] = None


@dataclasses.dataclass
class IgnoredArguments:
    """The arguments that are accepted and ignored: they change no result, or matter only beside a refused one."""

    pad_on_batch_axis: bool = _option(False, "Ignored: a short batch is always padded, and the padding dropped.")
    dataloader_mode: str = "sync"
    dataloader_pin_memory: bool = True
    dataloader_persistent_workers: bool = False
    dataloader_prefetch_factor: Optional[int] = None
    eval_accumulation_steps: Optional[int] = None
    skip_memory_metrics: bool = True
    logging_nan_inf_filter: bool = False
    log_level_replica: str = "warning"
    log_on_each_node: bool = True
    save_on_each_node: bool = False
    save_safetensors: bool = True
    torch_compile: bool = False
    local_rank: int = -1
    ddp_find_unused_parameters: Optional[bool] = None


@dataclasses.dataclass
class HubArguments:
    """The arguments of `IPUTrainer.push_to_hub`."""

    hub_model_id: Optional[str] = _option(None, "The repository. By default, the name of output_dir.")
    hub_strategy: str = _option("every_save", "Ignored: nothing is pushed during training.")
    hub_token: Optional[str] = dataclasses.field(default=None, repr=False)
    hub_private_repo: Optional[bool] = _option(None, "A new repository is private unless this is false.")
    push_to_hub: bool = _option(False, "Have save_model(), with no folder, upload the model too.")


@dataclasses.dataclass
class UnsupportedArguments:
    """The arguments that are refused unless they keep their defaults. Each one's help is the remedy."""

    lamb_no_bias_correction: bool = _option(False, "Use lamb, which corrects the bias.")
    deepspeed: Optional[str] = _option(None, "Use ipu_t5.Model to train on several GPUs.")
    fsdp: Optional[str] = _option(None, "Use ipu_t5.Model to train on several GPUs.")
    auto_find_batch_size: bool = _option(False, "Set per_device_train_batch_size.")
    fp16_full_eval: bool = _option(False, "Use fp16.")
    bf16_full_eval: bool = _option(False, "Use bf16.")
    tf32: Optional[bool] = _option(None, "Call torch.set_float32_matmul_precision in the script.")
    full_determinism: bool = _option(False, "Call transformers.enable_full_determinism in the script.")
    optim_args: Optional[str] = _option(None, "It is for sgd, rmsprop and adagrad. Pass any other as optimizers=.")
    neftune_noise_alpha: Optional[float] = _option(None, "Leave it out.")
    past_index: int = _option(-1, "Leave it out.")
    debug: str = _option("", "Leave it out.")
    batch_eval_metrics: bool = _option(False, "Use preprocess_logits_for_metrics to save memory.")


@dataclasses.dataclass
class PositionalArguments(UnsupportedArguments, HubArguments, IgnoredArguments, SupportedArguments):
    """Those that keep their released positions. A new one goes in `IPUTrainingArguments`, whose own come last."""

    restore_callback_states_from_checkpoint: bool = _option(True, "Such as early stopping's count of misses.")


@dataclasses.dataclass
class GenerationArguments(PositionalArguments):
    """The arguments of `IPUSeq2SeqTrainer`'s generation."""

    predict_with_generate: bool = _option(False, "Give compute_metrics generated tokens instead of logits.")
    generation_max_length: Optional[int] = _option(None, "The start token counts. By default, the model's own.")
    generation_num_beams: Optional[int] = None
    generation_config: Optional[str] = _option(None, "A GenerationConfig, or its file, folder or hub repository.")
    sortish_sampler: bool = _option(False, "Ignored: inputs are always sorted by length for generation.")


@checks_arguments(is_trainers=True)
@dataclasses.dataclass
class IPUTrainingArguments(PositionalArguments):
    """The arguments of optimum-graphcore's class of this name, and of `transformers.TrainingArguments`.

    A script's `--help` describes them, and docs/trainer.md lists those that are ignored or refused.
    """

    activation_checkpointing: bool = _option(False, "The newer spelling of gradient_checkpointing.")
    use_cache: bool = _option(False, "Goes into the model's config, where Transformers' Trainer does that.")
    ddp_timeout: int = _option(1800, "Under torchrun, the seconds to wait for a process that has gone silent.")
    gradient_checkpointing_kwargs: Union[dict, str, None] = _option(None, "Ignored: it changes no result.")

    def __post_init__(self) -> None:
        self._check_types()
        for field in dataclasses.fields(UnsupportedArguments):
            is_read = field.name == "optim_args" and self.optim in ("sgd", "rmsprop", "adagrad")
            if (value := getattr(self, field.name)) and value != field.default and not is_read:
                raise UserError(f"IPUTrainer doesn't support {field.name}={value!r}. {field.metadata['help']}")
        self.output_dir = str(local_path(self.output_dir or "trainer_output"))
        if self.push_to_hub:
            self.hub_repository()
        self._check_numbers()
        self._resolve_optimizer()
        self._resolve_intervals()
        self._resolve_best_model()
        self._resolve_reporting()
        if sum([self.fp16, self.bf16, self.fp32]) > 1:
            raise UserError("fp16, bf16 and fp32 exclude each other. Give one at most.")
        if self.ipu_target is not None:
            check_choice("ipu_target", self.ipu_target, ("hardware", "ipu_model", "rehearsal"))
        self.gradient_checkpointing = self.gradient_checkpointing or self.activation_checkpointing
        if self.group_by_length:
            self.train_sampling_strategy = "group_by_length"
        check_choice(
            "train_sampling_strategy", self.train_sampling_strategy, ("random", "sequential", "group_by_length")
        )
        for name in self.include_for_metrics or ():
            check_choice("include_for_metrics", name, ("inputs",))
            self.include_inputs_for_metrics = True

    @property
    def best_metric_key(self) -> Optional[str]:
        """`metric_for_best_model`, as evaluation names it."""
        name = self.metric_for_best_model
        return f"eval_{name}" if name and not name.startswith("eval_") else name

    @property
    def saves_best(self) -> bool:
        return self.load_best_model_at_end or self.save_strategy == "best"

    @property
    def n_gpu(self) -> int:
        return int(torch.cuda.is_available() and not (self.use_cpu or self.no_cuda))

    @property
    def device(self) -> torch.device:
        """The device on which the host keeps the model."""
        return torch.device(f"cuda:{self.local_process_index}" if self.n_gpu else "cpu")

    @property
    def clipping_norm(self) -> Optional[float]:
        return self.max_grad_norm if 0 < (self.max_grad_norm or 0) < math.inf else None

    @property
    def process_group(self) -> ProcessGroup:
        """The processes that torchrun started, or else this one. The first call waits for them all."""
        return join(self.ddp_timeout) if self.world_size > 1 else ProcessGroup()

    # Scripts and integrations ask for these.
    train_batch_size = property(lambda self: self.per_device_train_batch_size)
    eval_batch_size = property(lambda self: self.per_device_eval_batch_size)
    world_size = property(lambda self: world_size())
    process_index = property(lambda self: self.process_group.rank)
    local_process_index = property(lambda self: self.process_index and int(os.environ.get("LOCAL_RANK", "1")))
    should_log = should_save = property(lambda self: self.process_index == 0)
    parallel_mode = property(lambda self: ParallelMode("distributed" if self.world_size > 1 else "not_parallel"))
    to_json_string = transformers.TrainingArguments.to_json_string
    to_sanitized_dict = transformers.TrainingArguments.to_sanitized_dict

    def hub_repository(self) -> str:
        """The repository that the model is pushed to."""
        return check_upload_name("hub_model_id", self.hub_model_id or Path(self.output_dir).absolute().name)

    def get_process_log_level(self) -> int:
        return _LOG_LEVELS[self.log_level] or transformers.logging.get_verbosity()

    @contextlib.contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        """A block that the other processes enter once the first has left it, of each machine if `local`."""
        is_main = not (self.local_process_index if local else self.process_index)
        with contextlib.ExitStack() as after:
            meet = self.process_group.barrier
            after.callback(meet) if is_main else meet()
            yield

    def get_warmup_steps(self, num_training_steps: int) -> int:
        if self.warmup_steps >= 1:
            return int(self.warmup_steps)
        return math.ceil(num_training_steps * (self.warmup_steps or self.warmup_ratio))

    def to_dict(self) -> Dict[str, Any]:
        """The arguments in JSON's types, and without the hub token."""
        values = {field.name: _json_value(getattr(self, field.name)) for field in dataclasses.fields(self)}
        return {**values, "hub_token": None}

    def unused(self) -> List[str]:
        """Describes the arguments that were given, and that have no effect without another."""
        needs = {}
        if self.eval_strategy != "steps":
            needs["eval_steps"] = "eval_strategy='steps'"
        if self.eval_strategy == "no":
            needs.update(dict.fromkeys(("metric_for_best_model", "eval_delay"), "an eval_strategy"))
        if not self.metric_for_best_model:
            needs["greater_is_better"] = "metric_for_best_model"
        if not getattr(self, "predict_with_generate", False):
            needs.update(dict.fromkeys(("generation_max_length", "generation_num_beams"), "predict_with_generate=True"))
        if self.save_strategy in ("epoch", "best") and self.save_steps != SupportedArguments.save_steps:
            needs["save_steps"] = "save_strategy='steps'"
        if self.lr_scheduler_type == SchedulerType.CONSTANT:
            needs.update(dict.fromkeys(("warmup_steps", "warmup_ratio"), "lr_scheduler_type='constant_with_warmup'"))
        elif self.warmup_steps:
            needs["warmup_ratio"] = "warmup_steps=0"
        return [f"{name} has no effect without {other}." for name, other in needs.items() if getattr(self, name, None)]

    def _check_types(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type in (bool, Optional[bool]) and value not in (True, False, None):
                check_type(field.name, value, bool)
        for name in ("label_names", "include_for_metrics"):
            if isinstance(value := getattr(self, name), str):
                raise UserError(f"{name} must be a list, such as [{value!r}].")
        if not isinstance(self.metric_for_best_model, (str, type(None))):
            raise UserError(f"metric_for_best_model must be a metric's name, not {self.metric_for_best_model!r}.")

    def _check_numbers(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name in _RANGES and (value is not None or field.default is not None):
                check_int(field.name, value, *_RANGES[field.name])
        for name in ("learning_rate", "weight_decay", "adam_epsilon"):
            check_float(name, getattr(self, name))
        for name in ("warmup_steps", "num_train_epochs"):
            check_float(name, getattr(self, name), below=MAX_STEPS)
        for name in ("eval_delay", "loss_scaling"):
            check_float(name, getattr(self, name) or 0)
        for name in ("adam_beta1", "adam_beta2"):
            check_float(name, getattr(self, name), below=1)
        if self.max_grad_norm not in (None, -1, math.inf):  # Scripts turn clipping off with these too.
            check_float("max_grad_norm", self.max_grad_norm)
        check_float("label_smoothing_factor", self.label_smoothing_factor, below=1)
        if check_float("warmup_ratio", self.warmup_ratio) > 1:
            raise UserError(
                f"warmup_ratio is a share of all steps, so {self.warmup_ratio} is too much. Use warmup_steps."
            )

    def _resolve_optimizer(self) -> None:
        self.optim = check_choice("optim", "adafactor" if self.adafactor else _json_value(self.optim), _OPTIMIZERS)
        if self.lamb and not self.optim.startswith("adamw"):
            raise UserError(f"lamb and optim={self.optim!r} exclude each other. Give one.")
        schedules = [kind.value for kind in SchedulerType]
        self.lr_scheduler_type = SchedulerType(
            check_choice("lr_scheduler_type", _json_value(self.lr_scheduler_type), schedules)
        )
        if isinstance(self.lr_scheduler_kwargs, str):
            try:
                self.lr_scheduler_kwargs = json.loads(self.lr_scheduler_kwargs)
            except ValueError as error:
                raise UserError(f'lr_scheduler_kwargs must be JSON, such as {{"num_cycles": 2}} ({error}).') from None

    def _resolve_intervals(self) -> None:
        new, old = _json_value(self.eval_strategy), _json_value(self.evaluation_strategy)
        if new and old and new != old:
            raise UserError(f"eval_strategy={new!r} contradicts its older spelling, evaluation_strategy={old!r}.")
        self.eval_strategy = IntervalStrategy(check_choice("eval_strategy", new or old or "no", _INTERVALS))
        self.evaluation_strategy = self.eval_strategy
        self.logging_strategy = IntervalStrategy(
            check_choice("logging_strategy", _json_value(self.logging_strategy), _INTERVALS)
        )
        self.save_strategy = check_choice("save_strategy", _json_value(self.save_strategy), (*_INTERVALS, "best"))
        self.do_eval = self.do_eval or self.eval_strategy != "no"
        if self.eval_strategy == "steps":
            self.eval_steps = self.eval_steps or self.logging_steps
        for kind in ("logging", "eval", "save"):
            if getattr(self, f"{kind}_strategy") == "steps":
                steps = check_float(f"{kind}_steps", getattr(self, f"{kind}_steps"))
                if (steps == 0 and kind != "save") or (steps > 1 and steps % 1):
                    raise UserError(f"{kind}_steps must be a whole number or a share of all steps, not {steps:g}.")
                setattr(self, f"{kind}_steps", int(steps) if steps >= 1 else steps)

    def _resolve_best_model(self) -> None:
        if self.lr_scheduler_type in _SCHEDULERS_NEEDING_METRICS:
            self.metric_for_best_model = self.metric_for_best_model or "loss"
            if self.eval_strategy == "no":
                raise UserError("This lr_scheduler_type follows a metric. Set an eval_strategy.")
        if self.saves_best:
            self.metric_for_best_model = self.metric_for_best_model or "loss"
            if self.eval_strategy == "no" or self.save_strategy not in ("best", self.eval_strategy):
                raise UserError(
                    "To keep the best model, set eval_strategy and save_strategy both to 'steps' or both to 'epoch', "
                    f"not {_json_value(self.eval_strategy)!r} and {self.save_strategy!r}."
                )
        if self.metric_for_best_model and self.greater_is_better is None:
            self.greater_is_better = not self.metric_for_best_model.endswith("loss")

    def _resolve_reporting(self) -> None:
        check_choice("log_level", self.log_level, list(_LOG_LEVELS))
        if self.disable_tqdm is None:
            self.disable_tqdm = self.get_process_log_level() > logging.WARNING
        names = [self.report_to] if isinstance(self.report_to, str) else list(self.report_to or ())
        if names == ["all"]:
            names = transformers.integrations.get_available_reporting_integrations()
        self.report_to = [name for name in names if name != "none"]
        self.run_name = self.run_name or self.output_dir
        self.logging_dir = str(self.logging_dir or Path(self.output_dir) / "runs")


@checks_arguments(is_trainers=True)
@dataclasses.dataclass
class IPUSeq2SeqTrainingArguments(IPUTrainingArguments, GenerationArguments):
    """`IPUTrainingArguments`, and the arguments for generation."""


def _json_value(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Path):
        return str(value)
    return value.to_dict() if isinstance(value, transformers.GenerationConfig) else value
