"""The model card: Transformers' own, with optimum-graphcore's hyperparameters."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.modelcard import TrainingSummary, parse_log_history

from ipu_t5.reports.hyperparameters import Hyperparameters
from ipu_t5.trainer.local_paths import is_absolute, last_name

if TYPE_CHECKING:
    from ipu_t5.trainer.trainer import IPUTrainer


def model_card(trainer: IPUTrainer, details: dict[str, Any]) -> str:
    source = getattr(getattr(trainer.model, "config", None), "_name_or_path", "")
    base = details["finetuned_from"] or (source if source and not Path(source).is_dir() else None)
    details = {name: last_name(value) for name, value in details.items()}
    tags = [details["tags"]] if isinstance(details["tags"], str) else details["tags"] or []
    _, eval_lines, eval_results = parse_log_history(trainer.state.log_history)
    eval_results = _results_of_best(trainer) or eval_results
    filled = {
        "model_name": details["model_name"] or Path(trainer.args.output_dir).name,
        "finetuned_from": None if is_absolute(base) else base,  # The card links to it on the hub.
        "tags": list(dict.fromkeys([*tags, "generated_from_trainer"])),
        "dataset": details["dataset"] or details["dataset_tags"],
        "license": details["license"] or "",  # Given None, it would ask the hub.
    }
    summary = TrainingSummary(
        **{**details, **filled}, eval_results=eval_results, eval_lines=eval_lines, hyperparameters=_settings(trainer)
    )
    summary.license = details["license"]
    return summary.to_model_card()


def _results_of_best(trainer: IPUTrainer) -> dict[str, Any] | None:
    """If the best model was loaded and hasn't been evaluated since, the last results are another model's."""
    history, best = trainer.state.log_history, trainer.state.best_model_checkpoint
    if not (trainer.args.load_best_model_at_end and best and history and "train_runtime" in history[-1]):
        return None
    until_best = [entry for entry in history[:-1] if entry["step"] <= int(best.rpartition("-")[2])]
    return parse_log_history([*until_best, history[-1]])[2]


def _settings(trainer: IPUTrainer) -> dict[str, Any]:
    args, config, optimizer = trainer.args, trainer.ipu_config, trainer.create_optimizer()
    group, accumulation = optimizer.param_groups[0], config.gradient_accumulation_steps
    moments = f" with betas={group['betas']} and epsilon={group['eps']}".replace(", ", ",") if "betas" in group else ""
    own_schedule = trainer.given_scheduler
    return Hyperparameters(
        learning_rate=group.get("initial_lr", group["lr"]),
        train_batch_size=args.train_batch_size,
        eval_batch_size=args.eval_batch_size,
        seed=args.seed,
        distributed_type="IPU" if trainer.ran_on_ipu else None,
        gradient_accumulation_steps=accumulation if accumulation > 1 else None,
        total_train_batch_size=args.train_batch_size * config.batch_size_factor(),
        total_eval_batch_size=args.eval_batch_size * config.batch_size_factor(for_inference=True),
        optimizer=type(optimizer).__name__ + moments,
        lr_scheduler_type=type(own_schedule).__name__ if own_schedule else args.to_dict()["lr_scheduler_type"],
        lr_scheduler_warmup_ratio=None if own_schedule else args.warmup_ratio or None,
        lr_scheduler_warmup_steps=None if own_schedule else args.warmup_steps or None,
        training_steps=args.max_steps if args.max_steps > 0 else None,
        num_epochs=None if args.max_steps > 0 else args.num_train_epochs,
        training_precision="Mixed Precision" if trainer.mixed_precision else "Full Precision",
        label_smoothing_factor=args.label_smoothing_factor or None,
    ).listed()
