"""The loop behind `IPUTrainer.train`: the library's own, with Transformers' events, logs and checkpoints hooked in.

A `Trainer` step is one call to an IPU, as in optimum-graphcore: `device_iterations` optimizer updates at one learning
rate. The loop counts updates. Other devices make the same updates, so that a script trains alike on all.
"""

from __future__ import annotations

import contextlib
import itertools
import statistics
from pathlib import Path
from typing import Any, Iterator, Protocol, Sequence

import torch
import transformers
from torch import nn

from ipu_t5.checkpoints.best_metric import is_improvement
from ipu_t5.core.atomic_files import atomic_delete
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.seeds import derive_seed
from ipu_t5.estimators.interface import StepBatch, Trainer
from ipu_t5.nn.features import Features
from ipu_t5.trainer import optimization, saving
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.batches import BatchLoader, count_rows, take_rows
from ipu_t5.trainer.ipu_config import IPUConfig
from ipu_t5.trainer.model_wrapper import ModelWrapper
from ipu_t5.training.checkpointing import check_finite
from ipu_t5.training.interrupts import Interrupts
from ipu_t5.training.loop import LoopHook, StepRecord, run_loop


class LoopOwner(Protocol):
    """What the loop uses of its `IPUTrainer`."""

    args: IPUTrainingArguments
    ipu_config: IPUConfig
    model: nn.Module
    optimizer: torch.optim.Optimizer
    lr_scheduler: torch.optim.lr_scheduler.LRScheduler
    state: transformers.TrainerState
    control: transformers.TrainerControl

    def fire(self, event: str) -> None: ...

    def log(self, logs: dict[str, Any]) -> None: ...

    def evaluate(self, *, ignore_keys: Sequence[str] | None) -> dict[str, float]: ...

    def save_model(self, output_dir: str) -> None: ...


class _EpochStopped(Exception):
    """A callback has asked for the epoch, or all training, to end."""


class TrainingLoop(LoopHook):
    """One call to `train`. It runs `run_loop` once for each epoch, and is that loop's hook."""

    def __init__(
        self,
        owner: LoopOwner,
        wrapper: ModelWrapper,
        trainer: Trainer,
        batches: BatchLoader,
        ignore_keys: Sequence[str] | None,
    ):
        self._owner = owner
        self._wrapper = wrapper
        self._trainer = trainer
        self._batches = batches
        self._ignore_keys = ignore_keys
        self._args = owner.args
        self._state = owner.state
        self._updates_per_step = owner.ipu_config.device_iterations
        self._epoch_steps = batches.count or self._state.max_steps
        self._epoch, self._steps_done = divmod(self._state.global_step, self._epoch_steps)
        if self._args.ignore_data_skip:
            self._steps_done = 0
        self._settings = optimization.fixed_settings(owner.optimizer)
        self._unlogged: list[StepRecord] = []
        self._score: float | None = None  # At the last evaluation.
        self.losses: list[float] = []
        self.examples = 0
        self._interrupts = Interrupts(ProcessGroup())

    def train(self) -> None:
        """Trains to the last step. A signal waits for a checkpoint, unless the arguments ask for none."""
        with contextlib.nullcontext() if self._args.save_strategy == "no" else self._interrupts.deferred_signals():
            self._train_epochs()
        self._interrupts.deliver()

    def _train_epochs(self) -> None:
        self._owner.fire("on_train_begin")
        if self._args.eval_on_start:
            self._owner.evaluate(ignore_keys=self._ignore_keys)
        last_epoch = self._state.num_train_epochs
        if self._args.ignore_data_skip:  # The resumed epoch starts again, so the steps may reach into one more.
            last_epoch += 1
        while self._state.global_step < self._state.max_steps and self._epoch < last_epoch:
            if self._owner.control.should_training_stop:
                break
            self._owner.fire("on_epoch_begin")
            with contextlib.suppress(_EpochStopped):
                self._train_epoch()
            self._owner.fire("on_epoch_end")
            self._log_evaluate_save()
            self._epoch += 1
            self._steps_done = 0

    def on_start(self, step: int, last_step: int) -> None:
        self._last_update = last_step
        self._owner.fire("on_step_begin")

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        self._unlogged += records
        self.losses += [record["loss"] for record in records]
        self.examples += sum(record["examples"] for record in records)
        if records[-1]["step"] % self._updates_per_step:
            return
        self._end_step()
        if self._owner.control.should_epoch_stop or self._owner.control.should_training_stop:
            raise _EpochStopped
        if records[-1]["step"] < self._last_update:
            self._owner.fire("on_step_begin")

    def _train_epoch(self) -> None:
        first = self._state.global_step
        last = min(self._state.max_steps, first + self._epoch_steps - self._steps_done)
        collated = self._batches.epoch(self._epoch, self._steps_done)
        batches = itertools.chain.from_iterable(map(self._split, collated))
        run_loop(
            self._trainer,
            batches,
            self._learning_rate,
            first * self._updates_per_step,
            last * self._updates_per_step,
            [self],
        )

    def _split(self, batch: Features) -> Iterator[StepBatch]:
        """Splits a step's batch into its updates. A short last batch is shared evenly, so that no update is empty."""
        edges = [count_rows(batch) * index // self._updates_per_step for index in range(self._updates_per_step + 1)]
        return (self._wrapper.step_batch(take_rows(batch, slice(*pair))) for pair in zip(edges, edges[1:]))

    def _learning_rate(self, update: int, last_update: int) -> float:
        # Some models draw from numpy as they run. This comes after the batch is read, and just before the update.
        transformers.set_seed(derive_seed(self._args.seed, "update", update))
        return optimization.learning_rate(self._owner.optimizer)

    def _end_step(self) -> None:
        self._owner.fire("on_optimizer_step")
        optimization.step_scheduler(self._owner.lr_scheduler)
        if optimization.fixed_settings(self._owner.optimizer) != self._settings:
            raise UserError("Only the learning rate can be scheduled. For a cyclic one, set cycle_momentum=False.")
        self._steps_done += 1
        self._state.global_step += 1
        self._state.epoch = self._epoch + self._steps_done / self._epoch_steps
        self._owner.fire("on_step_end")
        if reason := self._interrupts.reason_to_stop():
            self._owner.control.should_save = self._owner.control.should_training_stop = True
        self._log_evaluate_save()
        if reason:
            log.info(f"Stopped at step {self._state.global_step}, which is saved, because {reason}.")

    def _log_evaluate_save(self) -> None:
        """Does what the callbacks have asked for."""
        owner = self._owner
        if owner.control.should_log and self._unlogged:
            loss = statistics.fmean(record["loss"] for record in self._unlogged)
            rate = self._unlogged[-1]["learning_rate"]
            self._unlogged = []
            owner.log({"loss": loss, "learning_rate": rate})
        if owner.control.should_evaluate:
            self._evaluate()
        is_best = self._update_best()
        # The best model is saved even between the usual checkpoints, or there would be nothing to load at the end.
        wanted = self._args.load_best_model_at_end or self._args.save_strategy == "best"
        if owner.control.should_save or (is_best and wanted):
            self._save(is_best)
            owner.fire("on_save")

    def _evaluate(self) -> None:
        metrics = self._owner.evaluate(ignore_keys=self._ignore_keys)
        if not (name := self._args.metric_for_best_model):
            return
        name = name if name.startswith("eval_") else f"eval_{name}"
        if name not in metrics:
            self._save(is_best=False)
            raise UserError(
                f"metric_for_best_model is {name!r}, but evaluation gave {list(metrics)}. Choose one of those, and "
                f"resume from the checkpoint just saved in {self._args.output_dir}."
            )
        self._score = float(metrics[name])

    def _update_best(self) -> bool:
        """Records a new evaluation's score if it is the best so far, and returns whether it is."""
        score, self._score = self._score, None
        if not is_improvement(score, self._state.best_metric, bool(self._args.greater_is_better)):
            return False
        self._state.best_metric = score
        if hasattr(self._state, "best_global_step"):
            self._state.best_global_step = self._state.global_step
        return True

    def _save(self, is_best: bool) -> None:
        state = self._state
        optimizer = self._trainer.state()
        check_finite(state.global_step, self._owner.model.parameters(), optimizer)
        folders = saving.checkpoint_folders(self._args.output_dir)
        destination = folders.path(state.global_step)
        if is_best:
            state.best_model_checkpoint = str(destination)
        with folders.writing(state.global_step) as folder:
            self._owner.save_model(str(folder))
            state.save_to_json(str(folder / saving.TRAINER_STATE_FILE))
            if not self._args.save_only_model:
                saving.write_optimizer(folder, optimizer)
            if destination.exists():  # An earlier run's, or this step's before its evaluation.
                atomic_delete(destination)
        if limit := self._args.save_total_limit:
            best = [Path(state.best_model_checkpoint)] if state.best_model_checkpoint else []
            saving.prune(folders, limit, protected=[destination, *best])
