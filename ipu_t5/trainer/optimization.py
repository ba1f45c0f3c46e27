"""A script's torch optimizer and scheduler, and the estimator's `Trainer` that trains with them.

On a CPU or GPU the optimizer itself makes the updates. An IPU runs only its own, which is given the same settings.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import re
import warnings
from typing import Any, Callable, Iterator, Sequence

import torch
import transformers
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.estimators.interface import LookingAhead, StepBatch, StepResult, TrainerState, Workload
from ipu_t5.optim import external, optimizers
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.devices import Device, IPUDevice, training_estimator
from ipu_t5.trainer.t5_wrapper import is_plain_t5

_OFF_ON_AN_IPU = ("amsgrad", "maximize", "nesterov", "dampening", "max_momentum")
_SHARED_ON_AN_IPU = ("lr", "initial_lr", "betas", "eps", "momentum")


class LAMB(torch.optim.Optimizer):
    """Our LAMB, with its settings in its groups, as a torch optimizer has them."""

    def step(self, closure: Any = None) -> Any:
        ours = optimizers.LAMB(self.defaults["betas"], self.defaults["eps"]).build(self.param_groups)
        ours.state = self.state
        ours.step()


def default_optimizer(
    args: IPUTrainingArguments, model: nn.Module, kind_and_options: tuple[Any, dict[str, Any]] | None
) -> torch.optim.Optimizer:
    """The optimizer that Transformers makes from the arguments, for the weights that aren't frozen."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    decayed = set(transformers.Trainer.get_decay_parameter_names(None, model) if args.weight_decay else trained)
    groups = [
        {"params": [x for name, x in trained.items() if name in decayed], "weight_decay": args.weight_decay},
        {"params": [x for name, x in trained.items() if name not in decayed], "weight_decay": 0.0},
    ]
    if not kind_and_options and args.optim.startswith("adamw"):
        betas, groups = (args.adam_beta1, args.adam_beta2), [{**group, "lr": args.learning_rate} for group in groups]
        adamw = optimizers.AdamW(betas, args.adam_epsilon)  # It builds torch's, fused if it can be.
        optimizer = LAMB(groups, {"betas": betas, "eps": args.adam_epsilon}) if args.lamb else adamw.build(groups)
        optimizer.defaults.update(lr=args.learning_rate, weight_decay=0.01)  # For a group that a callback adds.
        return optimizer
    kind, options = kind_and_options or transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
    for name in set(re.findall(r"(\w+) *=", args.optim_args or "")) - options.keys():
        raise UserError(f"Transformers doesn't give {kind.__name__} optim_args' {name}. Pass optimizers= instead.")
    return kind(**{"params": groups, **options})


def default_scheduler(args: IPUTrainingArguments, optimizer: torch.optim.Optimizer, steps: int) -> LRScheduler:
    """The learning rate scheduler that the arguments describe, for a run of `steps`."""
    if optimizer.defaults.get("relative_step"):  # It has no rate to schedule.
        return transformers.optimization.AdafactorSchedule(optimizer)
    options = args.lr_scheduler_kwargs or {}
    try:
        return transformers.get_scheduler(
            args.lr_scheduler_type, optimizer, args.get_warmup_steps(steps), steps, options
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"lr_scheduler_kwargs={options} doesn't suit this lr_scheduler_type: {error}") from None


def follows_metric(scheduler: object) -> bool:
    return isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau) or type(scheduler).__name__ == "GreedyLR"


def step_scheduler(scheduler: Any, score: float | None = None) -> None:
    """Tells it of a step, or with a `score`, of an evaluation. It heeds one or the other."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*optimizer\.step\(\)")  # On an IPU, or in a resume's replay.
        if follows_metric(scheduler) == (score is not None):
            scheduler.step(*([] if score is None else [score]))


def schedule_state(scheduler: LRScheduler) -> tuple[dict[str, Any], list[float]]:
    """Where a schedule is: the scheduler's own state, and the rates that it has given its optimizer."""
    return copy.deepcopy(scheduler.state_dict()), [group["lr"] for group in scheduler.optimizer.param_groups]


def restore_schedule(scheduler: LRScheduler, state: tuple[dict[str, Any], list[float]]) -> None:
    scheduler.load_state_dict(copy.deepcopy(state[0]))
    for group, rate in zip(scheduler.optimizer.param_groups, state[1]):
        group["lr"] = rate


def learning_rate(optimizer: Any) -> float:
    """The first group's. Where Adafactor chooses its own, it is that of the last update, as Transformers logs it."""
    group = next(group for group in optimizer.param_groups if group["params"])
    if group.get("relative_step") and "RMS" in (state := optimizer.state.get(group["params"][0], {})):
        return float(optimizer._get_lr(group, state))
    return float(group["lr"] or 0)


def ipu_optimizer(optimizer: Any, model: nn.Module, max_grad_norm: float | None) -> optimizers.Optimizer:
    """Our optimizer with the same settings. One that an IPU can't match is refused."""
    kind, groups = type(optimizer).__name__, [group for group in optimizer.param_groups if group["params"]]
    decays = {id(p): group.get("weight_decay", 0.0) for group in groups for p in group["params"]}
    named = {name: decays[id(p)] for name, p in model.named_parameters() if id(p) in decays and p.requires_grad}
    decay = max(named.values(), default=0.0)
    if kind not in ("AdamW", "LAMB", "SGD") and (kind != "Adam" or decay):
        raise UserError(
            f"An IPU can't run {'Adam with this weight decay' if kind == 'Adam' else kind}. Use optim='adamw_torch' "
            f"with a rate near {optimizers.AdamW.default_learning_rate}, or lamb=True or optim='sgd', or use_cpu=True."
        )
    for name in (name for name in _OFF_ON_AN_IPU if any(group.get(name) for group in groups)):
        remedy = "Give the scheduler cycle_momentum=False" if name == "max_momentum" else "Turn it off"
        raise UserError(f"An IPU's optimizers have no {name}. {remedy}, or set use_cpu=True.")
    if any(parameter._backward_hooks for parameter in model.parameters()):
        raise UserError("An IPU can't call a hook on a weight's gradient. Remove it, or set use_cpu=True.")
    differing = [name for name in _SHARED_ON_AN_IPU if any(x.get(name) != groups[0].get(name) for x in groups)]
    if differing or set(named.values()) - {0, decay}:
        name = differing[0] if differing else "weight_decay"
        raise UserError(f"The optimizer's groups differ in {name}. On an IPU they may differ only in being decayed.")
    adam: Any = optimizers.LAMB if kind == "LAMB" else optimizers.AdamW
    ours = optimizers.SGD(groups[0]["momentum"]) if kind == "SGD" else adam(groups[0]["betas"], groups[0]["eps"])
    spared = tuple(name for name, value in named.items() if decay and not value)
    return dataclasses.replace(ours, weight_decay=decay, no_decay=spared, max_grad_norm=max_grad_norm)


@contextlib.contextmanager
def freezing(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def unoptimized(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[nn.Parameter]:
    """The parameters that aren't frozen, and that the optimizer wasn't given. There must be others."""
    given = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    unfrozen = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if given.isdisjoint(map(id, unfrozen)):
        raise UserError("There is nothing to train. Give the optimizer some of the model's unfrozen parameters.")
    return [parameter for parameter in unfrozen if id(parameter) not in given]


@dataclasses.dataclass
class ScriptTrainer:
    """A device's `Trainer` for a script's model and optimizer, made anew when a callback (un)freezes weights."""

    device: Device
    workload: Callable[[], Workload]
    model: nn.Module
    optimizer: torch.optim.Optimizer
    args: IPUTrainingArguments
    before_update: Callable[[], None]
    is_on_our_network: bool
    _has_run = _is_in_device = False

    def open(self, saved: TrainerState | None, last_update: int) -> None:
        self._on_ipu, self._last_update = isinstance(self.device, IPUDevice), last_update
        if saved and not self._on_ipu:
            external.load_state(self.optimizer, dict(self.model.named_parameters()), *saved)
        self._build(saved)

    steps_per_call = property(lambda self: self._trainer.steps_per_call)
    is_mid_update = property(lambda self: self._is_in_device and self._trainer.is_mid_update)

    def run(self, steps_made: int, batches: Sequence[StepBatch], learning_rates: Sequence[float]) -> list[StepResult]:
        self._is_in_device = False
        if self.is_on_our_network and not is_plain_t5(self.model):
            raise UserError(
                "A callback has changed the T5's layers, hooks or dropout, which this library's network can't follow. "
                "Make that change, or register any hook, before calling train: Transformers' own code then runs."
            )
        if self._setup() != self._built_for:
            self._rebuild()
        self._has_run = self._is_in_device = True
        with freezing(self._unoptimized if self._on_ipu else ()):
            return self._trainer.run(steps_made, batches, learning_rates)

    def state(self) -> TrainerState:
        state = self._trainer.state()
        if self._on_ipu:
            return state
        settings, tensors = external.dump_state(self.optimizer, dict(self.model.named_parameters()))
        return TrainerState({**state.settings, **settings}, tensors)

    def close(self) -> None:
        self._trainer.close()

    def _setup(self) -> tuple[list[int], optimizers.Optimizer | None]:
        """What the device's trainer can't follow by itself."""
        optimizer = ipu_optimizer(self.optimizer, self.model, self.args.clipping_norm) if self._on_ipu else None
        held = [len(group["params"]) for group in self.optimizer.param_groups]
        return [*held, *(parameter.requires_grad for parameter in self.model.parameters())], optimizer

    def _build(self, saved: TrainerState | None) -> None:
        self._unoptimized, self._built_for = unoptimized(self.optimizer, self.model), self._setup()
        optimizer = self._built_for[1] or external.ExternalOptimizer(self._update, self.args.clipping_norm)
        if saved and not self._on_ipu:  # It keeps only the loss scale and the like.
            saved = TrainerState({**saved.settings, "optimizer": type(optimizer).__name__}, {})
        self.model.zero_grad()
        estimator = training_estimator(self.device, self.args)
        # Elsewhere their gradients count in the norm that is clipped, as in Transformers.
        with freezing(self._unoptimized if self._on_ipu else ()):
            self._trainer = estimator.trainer(self.workload(), optimizer, self.args.seed, saved)
        if isinstance(self._trainer, LookingAhead):
            self._trainer.look_ahead(self._last_update)

    def _rebuild(self) -> None:
        if self._on_ipu and self._has_run:
            raise UserError(
                "Only the learning rate can change while an IPU trains, and not which weights are frozen or the "
                "optimizer's other settings. Call train once for each such stage, or set use_cpu=True."
            )
        if len(unoptimized(self.optimizer, self.model)) > len(self._unoptimized):
            log.warning(
                "Weights were unfrozen that the optimizer doesn't hold, so as in Transformers they won't train. Give "
                "the trainer optimizers= with all of model.parameters(), or freeze them in on_train_begin."
            )
        saved = self._trainer.state()
        self._trainer.close()
        self._build(saved)

    def _update(self) -> None:
        self._is_in_device = False  # If a callback raises, the weights are whole.
        self.before_update()
        self._is_in_device = True
        self.optimizer.step()
