"""From a script's torch optimizer and scheduler to our optimizer's settings.

The estimator owns the optimizer that really runs. A torch one, the user's or one made from the arguments, says what
that should be and carries the learning rate for Transformers' schedulers and callbacks. It never makes a step.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import warnings
from typing import Any, Iterator

import torch
import transformers
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from ipu_t5.core.errors import UserError
from ipu_t5.optim import optimizers
from ipu_t5.trainer.arguments import IPUTrainingArguments

_MUST_BE_OFF = ("amsgrad", "maximize", "nesterov", "dampening", "relative_step", "warmup_init")
_SETTINGS = ("lr", "betas", "eps", "momentum", "beta1", "scale_parameter", "clip_threshold", "decay_rate")


class LAMB(torch.optim.Optimizer):
    """A holder of LAMB's settings, since torch has no such optimizer."""

    def __init__(self, params: Any, **defaults: Any):
        super().__init__(params, defaults)


def default_optimizer(args: IPUTrainingArguments, model: nn.Module) -> torch.optim.Optimizer:
    """The torch optimizer that the arguments describe."""
    # Biases and norms are spared. Which layers count as norms changes between releases, so Transformers is asked.
    names = set(transformers.Trainer.get_decay_parameter_names(None, model) if args.weight_decay else ())
    decayed = [parameter for name, parameter in model.named_parameters() if name in names]
    spared = [parameter for name, parameter in model.named_parameters() if name not in names]
    groups = [{"params": decayed, "weight_decay": args.weight_decay}, {"params": spared, "weight_decay": 0.0}]
    if args.optim == "adafactor":
        return transformers.Adafactor(groups, lr=args.learning_rate, scale_parameter=False, relative_step=False)
    if args.optim == "sgd":
        return torch.optim.SGD(groups, lr=args.learning_rate)
    kind: Any = LAMB if args.lamb else torch.optim.AdamW
    return kind(groups, lr=args.learning_rate, betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon)


def default_scheduler(args: IPUTrainingArguments, optimizer: torch.optim.Optimizer, steps: int) -> LRScheduler:
    """The learning rate scheduler that the arguments describe, for a run of `steps`."""
    options = args.lr_scheduler_kwargs or {}
    try:
        return transformers.get_scheduler(
            args.lr_scheduler_type, optimizer, args.get_warmup_steps(steps), steps, options
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"lr_scheduler_kwargs={options} doesn't suit this lr_scheduler_type: {error}") from None


def step_scheduler(scheduler: LRScheduler) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*optimizer\.step\(\)")  # It sees that its optimizer never steps.
        scheduler.step()


def schedule_state(scheduler: LRScheduler) -> tuple[dict[str, Any], list[float]]:
    """Where a schedule is: the scheduler's own state, and the rates that it has given its optimizer."""
    return copy.deepcopy(scheduler.state_dict()), [group["lr"] for group in scheduler.optimizer.param_groups]


def restore_schedule(scheduler: LRScheduler, state: tuple[dict[str, Any], list[float]]) -> None:
    scheduler.load_state_dict(copy.deepcopy(state[0]))
    for group, rate in zip(scheduler.optimizer.param_groups, state[1]):
        group["lr"] = rate


def learning_rate(optimizer: torch.optim.Optimizer) -> float:
    return float(_shared_settings(optimizer)["lr"])


def fixed_settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The optimizer's settings that a scheduler must leave alone."""
    return {**_shared_settings(optimizer), "lr": None}


def convert_optimizer(
    optimizer: torch.optim.Optimizer, model: nn.Module, max_grad_norm: float | None
) -> optimizers.Optimizer:
    """Our optimizer with the same settings. One that we can't match is refused."""
    kind = type(optimizer).__name__
    settings = _shared_settings(optimizer)
    decays = {id(p): group.get("weight_decay", 0.0) for group in optimizer.param_groups for p in group["params"]}
    named = {name: decays[id(p)] for name, p in model.named_parameters() if id(p) in decays and p.requires_grad}
    if not named:
        raise UserError("There is nothing to train. Give the optimizer some of the model's unfrozen parameters.")
    decay = max(named.values())
    spared = tuple(name for name, value in named.items() if not value)
    if set(named.values()) - {0, decay}:
        raise UserError("The optimizer's groups have several rates of weight decay. Use one rate, and 0.")

    ours: Any
    if kind in ("AdamW", "LAMB") or (kind == "Adam" and not decay):
        ours = (optimizers.LAMB if kind == "LAMB" else optimizers.AdamW)(settings["betas"], settings["eps"])
    elif kind == "SGD":
        ours = optimizers.SGD(settings["momentum"])
    elif isinstance(optimizer, transformers.Adafactor):
        ours = _adafactor(settings)
    else:
        refused = "Adam with this weight decay" if kind == "Adam" else kind
        raise UserError(
            f"IPUTrainer can't run {refused}. Use AdamW, LAMB, SGD, "
            "Transformers' Adafactor, or Adam without weight decay."
        )
    limit = max_grad_norm if max_grad_norm and max_grad_norm > 0 else None
    return dataclasses.replace(ours, weight_decay=decay, no_decay=spared if decay else (), max_grad_norm=limit)


def check_runs_on_ipu(optimizer: optimizers.Optimizer) -> None:
    """Refuses Adafactor in the trainer's terms, before the estimator would in its own."""
    if isinstance(optimizer, optimizers.Adafactor):
        raise UserError(
            "An IPU runs only its own optimizers, and Adafactor isn't one. Use optim='adamw_torch' with a rate near "
            f"{optimizers.AdamW.default_learning_rate}, or lamb=True or optim='sgd'. Rates don't carry over."
        )


@contextlib.contextmanager
def freezing_unoptimized_parameters(optimizer: torch.optim.Optimizer, model: nn.Module) -> Iterator[None]:
    """Freezes, for a while, the parameters that the optimizer wasn't given."""
    given = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    others = [parameter for parameter in model.parameters() if parameter.requires_grad and id(parameter) not in given]
    for parameter in others:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in others:
            parameter.requires_grad_(True)


def _adafactor(settings: dict[str, Any]) -> optimizers.Adafactor:
    return optimizers.Adafactor(
        multiply_by_parameter_scale=settings["scale_parameter"],
        beta1=settings["beta1"] or 0.0,
        clipping_threshold=settings["clip_threshold"],
        min_dim_size_to_factor=1,
        epsilon1=settings["eps"][0],
        epsilon2=settings["eps"][1],
        decay_exponent=-settings["decay_rate"],
    )


def _shared_settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    groups = [group for group in optimizer.param_groups if group["params"]]
    for name in _MUST_BE_OFF:
        if any(group.get(name) for group in groups):
            raise UserError(f"IPUTrainer doesn't support the optimizer's {name}. Turn it off.")
    for name in _SETTINGS:
        if any(group.get(name) != groups[0].get(name) for group in groups):
            raise UserError(f"The optimizer's groups differ in {name}. They may differ only in having weight decay.")
    return {name: groups[0].get(name) for name in _SETTINGS}
