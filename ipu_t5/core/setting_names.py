"""How messages name settings: as the front door in use spells them, and ours in place of another library's."""

from __future__ import annotations

import contextlib
import contextvars
import shlex
from typing import Any, Collection, Iterator, Mapping

from ipu_t5.core.errors import did_you_mean

_COMMAND_LINE: contextvars.ContextVar[Mapping[str, str] | None] = contextvars.ContextVar("command_line", default=None)
_RENAMED: contextvars.ContextVar[Mapping[str, str] | None] = contextvars.ContextVar("renamed", default=None)

# Our settings, each with the names that Transformers, PEFT and habit give to it or to the nearest thing.
_OTHER_NAMES = {
    "Model.model_dir": "output_dir logging_dir resume_from_checkpoint",
    "Model.model_spec": "model model_name model_name_or_path pretrained_model_name_or_path",
    "Model.vocabulary": "tokenizer tokenizer_name",
    "Model.batch_size": "per_device_train_batch_size train_batch_size gradient_accumulation_steps",
    "Model.sequence_length": "max_source_length max_target_length max_seq_length max_input_length truncation",
    "Model.learning_rate_schedule": "learning_rate lr lr_scheduler_type warmup_steps warmup_ratio",
    "Model.optimizer": "optim",
    "Model.dropout_rate": "dropout",
    "Model.pack": "packing",
    "Model.save_checkpoints_steps": "save_steps save_strategy",
    "Model.keep_checkpoint_max": "save_total_limit",
    "Model.seed": "data_seed random_state",
    "Model.train.steps": "max_steps train_steps",
    "Model.train.epochs": "num_train_epochs num_epochs",
    "Model.finetune.finetune_steps": "max_steps train_steps num_train_epochs num_epochs epochs",
    "Model.train.mixture_or_task_name": "task dataset train_dataset dataset_name",
    "Model.eval.summary_dir": "output_dir",
    "Model.predict.output_file": "output_dir",
    "Model.predict.n_best": "num_return_sequences",
    "Model.predict.return_scores": "output_scores",
    "Model.export.export_dir": "output_dir save_directory",
    "Model.export.overwrite": "overwrite_output_dir",
    "Decoding.beam_size": "num_beams generation_num_beams",
    "Decoding.max_length": "max_new_tokens max_tokens generation_max_length max_target_length",
    "Decoding.temperature": "do_sample",
    "Decoding.keep_top_k": "top_k",
    "Decoding.min_length": "min_new_tokens",
    "Decoding.logits_processors": "logits_processor",
    "Decoding.alpha": "length_penalty",
    "Validation.every": "eval_steps eval_strategy evaluation_strategy",
    "Validation.metric": "metric_for_best_model",
    "Validation.higher_is_better": "greater_is_better",
    "Validation.patience": "early_stopping_patience",
    "Validation.max_examples": "max_eval_samples",
    "Objective.label_smoothing": "label_smoothing_factor",
    "AdamW.weight_decay": "",
    "AdamW.max_grad_norm": "",
    "AdamW.betas": "adam_beta1 adam_beta2",
    "AdamW.eps": "adam_epsilon",
    "LoRA.rank": "r lora_r",
    "LoRA.alpha": "lora_alpha",
    "LoRA.dropout": "lora_dropout",
    "LoRA.targets": "target_modules",
    "TorchEstimator.device": "device_map use_cpu no_cuda",
    "TorchEstimator.precision": "bf16 fp16 dtype torch_dtype",
    "TorchEstimator.recompute": "gradient_checkpointing",
    "add_task.inputs": "text_column source_prefix",
    "add_task.targets": "label_column summary_column",
    "add_task.validation_size": "test_size",
    "add_task.metrics": "compute_metrics",
    "add_task.separator": "sep delimiter",
}


@contextlib.contextmanager
def on_command_line(spellings: Mapping[str, str]) -> Iterator[None]:
    """Makes messages name settings as a command does. `spellings` leads from Python's names to flags or gin's keys."""
    token = _COMMAND_LINE.set(spellings)
    try:
        yield
    finally:
        _COMMAND_LINE.reset(token)


@contextlib.contextmanager
def renamed_settings(**spellings: str) -> Iterator[None]:
    """Makes messages name the caller's own setting, where it stands for another function's argument."""
    token = _RENAMED.set(spellings)
    try:
        yield
    finally:
        _RENAMED.reset(token)


def setting(name: str, value: Any = ...) -> str:
    """A setting, perhaps with a value, as the user would write it: `header=False`, or for a command `--header false`.

    `name` is as a message to a Python user has it, such as "model_dir" or "Validation's patience".
    """
    spellings = _COMMAND_LINE.get() or {}
    if value is ...:
        return {**spellings, **(_RENAMED.get() or {})}.get(name, name)
    in_python = f"{name}={value!r}"
    if in_python in spellings or name not in spellings:  # A switch stands for a name and a value together.
        return spellings.get(in_python, in_python)
    if spellings[name].startswith("--"):
        return f"{spellings[name]} {shlex.quote(str(value).lower() if isinstance(value, bool) else str(value))}"
    return f'--gin_param "{spellings[name]} = {value!r}"'


def advice(*, python: str, command_line: str) -> str:
    """Whichever wording suits the front door in use, for a remedy that differs by more than a setting's name."""
    return python if _COMMAND_LINE.get() is None else command_line


def our_settings(name: str) -> list[str]:
    """The gin keys, such as "Decoding.beam_size", of the settings that a user may mean by an unknown `name`."""
    return [key for key, others in _OTHER_NAMES.items() if name in (key.rpartition(".")[2], *others.split())]


def suggest_argument(name: str, known: Collection[str]) -> str:
    """Returns a sentence, led by a space, with the argument that an unknown `name` may stand for, or else ""."""
    meant = [key.rpartition(".")[::2] for key in our_settings(name)]
    for _, argument in meant:
        if argument in known:
            return f" Did you mean {argument!r}?"
    if meant:
        owner, argument = meant[0]
        return f" Did you mean {argument!r}, an argument of {owner}?"
    return did_you_mean(name, known)


def suggest_trainers_argument(name: str, known: Collection[str]) -> str:
    """`suggest_argument` for `ipu_t5.trainer`, where the names are Transformers' and not ours."""
    synonyms = (other for key in our_settings(name) for other in _OTHER_NAMES[key].split() if other in known)
    return f" Did you mean {meant!r}?" if (meant := next(synonyms, None)) else did_you_mean(name, known)
