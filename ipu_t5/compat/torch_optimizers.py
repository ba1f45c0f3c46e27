"""`HfPyTorchModel`'s optimizer and scheduler factories, as an optimizer and a schedule for `Model`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, Callable, ClassVar, Iterable

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ipu_t5.core.errors import UserError
from ipu_t5.optim.optimizers import Optimizer


@dataclass(frozen=True)
class FromFactory(Optimizer):
    """An optimizer made by a script's function of the parameters, with a scheduler made by a function of that."""

    factory: Callable[..., torch.optim.Optimizer]
    scheduler_factory: Callable[..., LRScheduler] | None = None

    default_learning_rate: ClassVar[float] = 0.0

    @property
    def full_size_slots(self) -> int:
        return 0  # None is saved.

    def build(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        return _Unsaved(list(parameters), self)

    def scheduler(self, optimizer: torch.optim.Optimizer) -> LRScheduler | None:
        return self.scheduler_factory(optimizer) if self.scheduler_factory else None

    def rates(self, steps: int) -> list[float]:
        """The learning rate at each step, for the log. It runs the scheduler on an optimizer with nothing to update."""
        if not callable(self.factory):
            raise UserError(
                "optimizer must make one from parameters, as functools.partial(torch.optim.AdamW, lr=1e-4)."
            )
        optimizer = self.factory([torch.zeros(1, dtype=torch.float32, requires_grad=True)])
        scheduler = self.scheduler(optimizer)
        rates = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About stepping the scheduler without the optimizer.
            for _ in range(steps):
                rates.append(float(optimizer.param_groups[0]["lr"] or 0))
                if scheduler:
                    scheduler.step()
        return rates


class _Unsaved(torch.optim.Optimizer):
    """Wraps the script's optimizer and hides its state, which needn't be tensors. The T5 library never saved it."""

    def __init__(self, parameters: list[Tensor], factories: FromFactory):
        super().__init__(parameters, {"lr": 0.0})
        self._real = factories.factory(parameters)
        self._scheduler = factories.scheduler(self._real)  # It may set more than the rate, as OneCycleLR does.

    def step(self, closure: Any = None) -> Any:
        self._real.step()
        if self._scheduler:
            self._scheduler.step()
