"""The model card: Transformers' own, with optimum-graphcore's hyperparameters."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerState
from transformers.modelcard import TrainingSummary, parse_log_history

from ipu_t5.reports.recorders import Hyperparameters
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.ipu_config import IPUConfig
from ipu_t5.trainer.saving import is_absolute_path, shorten_paths


def model_card(
    model: nn.Module,
    args: IPUTrainingArguments,
    state: TrainerState,
    details: dict[str, Any],
    hyperparameters: dict[str, Any],
) -> str:
    """The card's text. `details` holds `create_model_card`'s arguments."""
    source = getattr(getattr(model, "config", None), "_name_or_path", "")
    base = details["finetuned_from"] or (source if source and not Path(source).is_dir() else None)
    details = {name: shorten_paths(value) for name, value in details.items()}
    tags = [details["tags"]] if isinstance(details["tags"], str) else details["tags"] or []
    _, eval_lines, eval_results = parse_log_history(state.log_history)
    eval_results = _results_of_best(args, state) or eval_results
    filled = {
        "model_name": details["model_name"] or Path(args.output_dir).name,
        "finetuned_from": None if is_absolute_path(base) else base,  # The card links to it on the hub.
        "tags": list(dict.fromkeys([*tags, *(getattr(model, "model_tags", None) or ()), "generated_from_trainer"])),
        "dataset": details["dataset"] or details["dataset_tags"],
        "license": details["license"] or "",  # Given None, it would ask the hub.
    }
    summary = TrainingSummary(
        **{**details, **filled},
        eval_results=eval_results,
        eval_lines=_table(eval_lines or []),
        hyperparameters=hyperparameters,
    )
    summary.license = details["license"]
    return summary.to_model_card()


def _table(rows: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """The rows with the same columns in the same order, and no text that would end a cell."""

    def cell(value: Any) -> Any:
        return value if isinstance(value, (int, float)) else " ".join(str(value).split()).replace("|", r"\|")

    columns = dict.fromkeys(name for row in rows for name in row)
    return [{cell(name): cell(row.get(name, "")) for name in columns} for row in rows] or None


def _results_of_best(args: IPUTrainingArguments, state: TrainerState) -> dict[str, Any] | None:
    """The best model's results, if it was loaded and not evaluated since: the last results are then another's."""
    history = state.log_history
    best = state.best_model_checkpoint
    if not (args.load_best_model_at_end and best and history and "train_runtime" in history[-1]):
        return None
    until_best = [entry for entry in history[:-1] if entry["step"] <= int(best.rpartition("-")[2])]
    return parse_log_history([*until_best, history[-1]])[2]


def card_hyperparameters(
    args: IPUTrainingArguments,
    config: IPUConfig,
    optimizer: torch.optim.Optimizer,
    own_schedule: torch.optim.lr_scheduler.LRScheduler | None,
    *,
    ran_on_ipu: bool,
    mixed_precision: bool,
) -> dict[str, Any]:
    """The hyperparameters that a card lists. `own_schedule` is the script's scheduler, if it gave one."""
    group = optimizer.param_groups[0]
    accumulation = config.gradient_accumulation_steps
    moments = f" with betas={group['betas']} and epsilon={group['eps']}".replace(", ", ",") if "betas" in group else ""
    return Hyperparameters(
        learning_rate=group.get("initial_lr", group["lr"]),
        train_batch_size=args.train_batch_size,
        eval_batch_size=args.eval_batch_size,
        seed=args.seed,
        distributed_type="IPU" if ran_on_ipu else f"{args.world_size} processes" if args.world_size > 1 else None,
        gradient_accumulation_steps=accumulation if accumulation > 1 else None,
        total_train_batch_size=args.train_batch_size * config.batch_size_factor() * args.world_size,
        total_eval_batch_size=args.eval_batch_size * config.batch_size_factor(for_inference=True) * args.world_size,
        optimizer=type(optimizer).__name__ + moments,
        lr_scheduler_type=type(own_schedule).__name__ if own_schedule else args.to_dict()["lr_scheduler_type"],
        lr_scheduler_warmup_ratio=None if own_schedule else args.warmup_ratio or None,
        lr_scheduler_warmup_steps=None if own_schedule else args.warmup_steps or None,
        training_steps=args.max_steps if args.max_steps > 0 else None,
        num_epochs=None if args.max_steps > 0 else args.num_train_epochs,
        training_precision="Mixed Precision" if mixed_precision else "Full Precision",
        label_smoothing_factor=args.label_smoothing_factor or None,
    ).listed()
