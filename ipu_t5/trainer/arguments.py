"""The training arguments. They don't extend Transformers' own, whose fields change with each release."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
import logging
import math
from pathlib import Path
from typing import Any, ContextManager

import torch
import transformers
from transformers.trainer_utils import IntervalStrategy, SchedulerType

from ipu_t5.core.checks import check_choice, check_float, check_int, local_path
from ipu_t5.core.errors import UserError
from ipu_t5.trainer.fields import GenerationArguments, IgnoredArguments, SupportedArguments, UnsupportedArguments

_INTERVALS = ("no", "steps", "epoch")
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adafactor", "sgd")
_NEED_METRICS = ("reduce_lr_on_plateau", "greedy")
_LOG_LEVELS = {**transformers.logging.get_log_levels_dict(), "passive": None}


@dataclasses.dataclass
class IPUTrainingArguments(UnsupportedArguments, IgnoredArguments, SupportedArguments):
    """The arguments of optimum-graphcore's class of this name, and of `transformers.TrainingArguments`."""

    # Scripts and integrations ask for these. There is always one process.
    should_log = should_save = True
    world_size, process_index, local_process_index = 1, 0, 0
    parallel_mode = transformers.training_args.ParallelMode.NOT_PARALLEL

    def __post_init__(self) -> None:
        for field in dataclasses.fields(UnsupportedArguments):
            if (value := getattr(self, field.name)) and value != field.default:
                raise UserError(f"IPUTrainer doesn't support {field.name}={value!r}. {field.metadata['help']}")
        self.output_dir = str(local_path(self.output_dir or "trainer_output"))
        self._check_numbers()
        self._settle_optimizer()
        self._settle_intervals()
        self._settle_best_model()
        self._settle_reporting()
        if self.fp16 + self.bf16 + self.fp32 > 1:
            raise UserError("fp16, bf16 and fp32 exclude each other. Give one at most.")
        if self.ipu_target is not None:
            check_choice("ipu_target", self.ipu_target, ("hardware", "ipu_model", "rehearsal"))
        if self.group_by_length:
            self.train_sampling_strategy = "group_by_length"
        check_choice(
            "train_sampling_strategy", self.train_sampling_strategy, ("random", "sequential", "group_by_length")
        )
        for name in self.include_for_metrics or ():
            self.include_inputs_for_metrics = bool(check_choice("include_for_metrics", name, ("inputs",)))

    @property
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size

    @property
    def eval_batch_size(self) -> int:
        return self.per_device_eval_batch_size

    @property
    def n_gpu(self) -> int:
        return int(torch.cuda.is_available() and not (self.use_cpu or self.no_cuda))

    @property
    def device(self) -> torch.device:
        """Where the host keeps the model."""
        return torch.device("cuda" if self.n_gpu else "cpu")

    def get_process_log_level(self) -> int:
        return _LOG_LEVELS[self.log_level] or transformers.logging.get_verbosity()

    def main_process_first(self, local: bool = True, desc: str = "work") -> ContextManager[None]:
        return contextlib.nullcontext()

    def get_warmup_steps(self, num_training_steps: int) -> int:
        if self.warmup_steps >= 1:
            return int(self.warmup_steps)
        return math.ceil(num_training_steps * (self.warmup_steps or self.warmup_ratio))

    def to_dict(self) -> dict[str, Any]:
        """In JSON's types, and without the hub token."""
        values = {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}
        return {**values, "hub_token": None}

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def to_sanitized_dict(self) -> dict[str, Any]:
        return {name: x if isinstance(x, (int, float, str)) else str(x) for name, x in self.to_dict().items()}

    def _check_numbers(self) -> None:
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
            check_int(name, getattr(self, name))
        for name in ("gradient_accumulation_steps", "n_ipu"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))
        for name in ("learning_rate", "weight_decay", "warmup_steps", "num_train_epochs"):
            check_float(name, getattr(self, name))
        for name in ("seed", "dataloader_num_workers"):
            check_int(name, getattr(self, name), minimum=0)
        check_int("max_steps", self.max_steps, minimum=-1)
        check_int("save_total_limit", self.save_total_limit or 0, minimum=0)
        check_float("label_smoothing_factor", self.label_smoothing_factor, below=1)
        if check_float("warmup_ratio", self.warmup_ratio) > 1:
            raise UserError(
                f"warmup_ratio is a share of all steps, so {self.warmup_ratio} is too much. Use warmup_steps."
            )

    def _settle_optimizer(self) -> None:
        self.optim = check_choice("optim", "adafactor" if self.adafactor else _plain(self.optim), _OPTIMIZERS)
        if self.lamb and not self.optim.startswith("adamw"):
            raise UserError(f"lamb and optim={self.optim!r} exclude each other. Give one.")
        schedules = [kind.value for kind in SchedulerType if kind.value not in _NEED_METRICS]
        self.lr_scheduler_type = SchedulerType(
            check_choice("lr_scheduler_type", _plain(self.lr_scheduler_type), schedules)
        )
        if isinstance(self.lr_scheduler_kwargs, str):
            try:
                self.lr_scheduler_kwargs = json.loads(self.lr_scheduler_kwargs)
            except ValueError as error:
                raise UserError(f'lr_scheduler_kwargs must be JSON, such as {{"num_cycles": 2}} ({error}).') from None

    def _settle_intervals(self) -> None:
        new, old = _plain(self.eval_strategy), _plain(self.evaluation_strategy)
        if new and old and new != old:
            raise UserError(f"eval_strategy={new!r} contradicts its older spelling, evaluation_strategy={old!r}.")
        self.eval_strategy = IntervalStrategy(check_choice("eval_strategy", new or old or "no", _INTERVALS))
        self.evaluation_strategy = self.eval_strategy
        self.logging_strategy = IntervalStrategy(
            check_choice("logging_strategy", _plain(self.logging_strategy), _INTERVALS)
        )
        self.save_strategy = check_choice("save_strategy", _plain(self.save_strategy), (*_INTERVALS, "best"))
        self.do_eval = self.do_eval or self.eval_strategy != "no"
        if self.eval_strategy == "steps":
            self.eval_steps = self.eval_steps or self.logging_steps
        for kind in ("logging", "eval", "save"):
            if getattr(self, f"{kind}_strategy") == "steps":
                steps = check_float(f"{kind}_steps", getattr(self, f"{kind}_steps"))
                if (steps == 0 and kind != "save") or (steps > 1 and steps % 1):
                    raise UserError(f"{kind}_steps must be a whole number or a share of all steps, not {steps:g}.")
                setattr(self, f"{kind}_steps", int(steps) if steps >= 1 else steps)

    def _settle_best_model(self) -> None:
        if self.load_best_model_at_end or self.save_strategy == "best":
            self.metric_for_best_model = self.metric_for_best_model or "loss"
            if self.eval_strategy == "no" or self.save_strategy not in ("best", self.eval_strategy):
                raise UserError(
                    "To keep the best model, set eval_strategy and save_strategy both to 'steps' or both to 'epoch', "
                    f"not {_plain(self.eval_strategy)!r} and {self.save_strategy!r}."
                )
        if self.metric_for_best_model and self.greater_is_better is None:
            self.greater_is_better = not self.metric_for_best_model.endswith("loss")

    def _settle_reporting(self) -> None:
        check_choice("log_level", self.log_level, list(_LOG_LEVELS))
        if self.disable_tqdm is None:
            self.disable_tqdm = self.get_process_log_level() > logging.WARNING
        names = [self.report_to] if isinstance(self.report_to, str) else list(self.report_to or ())
        if names == ["all"]:
            names = transformers.integrations.get_available_reporting_integrations()
        self.report_to = [name for name in names if name != "none"]
        self.run_name = self.run_name or self.output_dir
        self.logging_dir = str(self.logging_dir or Path(self.output_dir) / "runs")


@dataclasses.dataclass
class IPUSeq2SeqTrainingArguments(GenerationArguments, IPUTrainingArguments):
    """Adds the arguments for generation."""


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Path):
        return str(value)
    return value.to_dict() if isinstance(value, transformers.GenerationConfig) else value
