"""One call to `train`: the project's loop, with Transformers' events, logging and checkpoints as its callback.

A `Trainer` step is one call to an IPU, as in optimum-graphcore: `device_iterations` optimizer updates at one learning
rate. The loop counts updates. Other devices make the same updates, so that a script trains alike on all.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Sequence

import transformers

from ipu_t5.core.atomic_files import atomic_delete, atomic_directory, write_errors
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.seeds import derive_seed
from ipu_t5.estimators.interface import StepBatch, Trainer
from ipu_t5.nn.features import Features
from ipu_t5.trainer import optimization, saving
from ipu_t5.trainer.adapter import Adapter
from ipu_t5.trainer.data import Batches, count_rows, take_rows
from ipu_t5.training.checkpointing import check_finite
from ipu_t5.training.interrupts import Interrupts
from ipu_t5.training.loop import Hook, StepRecord, run_loop

if TYPE_CHECKING:
    from ipu_t5.trainer.trainer import IPUTrainer


class _EpochStopped(Exception):
    """A callback has asked for the epoch, or all training, to end."""


class Run(Hook):
    def __init__(self, owner: IPUTrainer, adapter: Adapter, trainer: Trainer, batches: Batches, ignore_keys: Any):
        self._owner, self._adapter, self._trainer, self._batches = owner, adapter, trainer, batches
        self._args, self._state, self._ignore_keys = owner.args, owner.state, ignore_keys
        self._updates = owner.ipu_config.device_iterations  # In a step.
        self._epoch_steps = batches.count or self._state.max_steps
        self._epoch, self._done = divmod(self._state.global_step, self._epoch_steps)
        if self._args.ignore_data_skip:
            self._done = 0
        self._settings = optimization.fixed_settings(owner.optimizer)
        self._unlogged: list[StepRecord] = []
        self._score: float | None = None  # At the last evaluation.
        self.losses: list[float] = []
        self.examples = 0
        self._interrupts = Interrupts(ProcessGroup())

    def train(self) -> None:
        """A signal waits for a checkpoint, unless the arguments ask for none."""
        with contextlib.nullcontext() if self._args.save_strategy == "no" else self._interrupts.held_back():
            self._train_epochs()
        self._interrupts.deliver()

    def _train_epochs(self) -> None:
        self._owner.fire("on_train_begin")
        if self._args.eval_on_start:
            self._owner.evaluate(ignore_keys=self._ignore_keys)
        last_epoch = self._state.num_train_epochs + self._args.ignore_data_skip
        while self._state.global_step < self._state.max_steps and self._epoch < last_epoch:
            if self._owner.control.should_training_stop:
                break
            self._owner.fire("on_epoch_begin")
            with contextlib.suppress(_EpochStopped):
                self._train_epoch()
            self._owner.fire("on_epoch_end")
            self._act()
            self._epoch, self._done = self._epoch + 1, 0

    def on_start(self, step: int, last_step: int) -> None:
        self._last_update = last_step
        self._owner.fire("on_step_begin")

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        self._unlogged += records
        self.losses += [record["loss"] for record in records]
        self.examples += sum(record["examples"] for record in records)
        if records[-1]["step"] % self._updates:
            return
        self._end_step()
        if self._owner.control.should_epoch_stop or self._owner.control.should_training_stop:
            raise _EpochStopped
        if records[-1]["step"] < self._last_update:
            self._owner.fire("on_step_begin")

    def _train_epoch(self) -> None:
        first = self._state.global_step
        last = min(self._state.max_steps, first + self._epoch_steps - self._done)
        collated = self._batches.epoch(self._epoch, self._done)
        batches = itertools.chain.from_iterable(map(self._split, collated))
        run_loop(self._trainer, batches, self._rate, first * self._updates, last * self._updates, [self])

    def _split(self, batch: Features) -> Iterator[StepBatch]:
        """A short last batch is shared evenly, so that no update is empty."""
        edges = [count_rows(batch) * index // self._updates for index in range(self._updates + 1)]
        return (self._adapter.step_batch(take_rows(batch, slice(*pair))) for pair in zip(edges, edges[1:]))

    def _rate(self, update: int, last_update: int) -> float:
        # Some models draw from numpy as they run. This comes after the batch is read, and just before the update.
        transformers.set_seed(derive_seed(self._args.seed, "update", update))
        return optimization.learning_rate(self._owner.optimizer)

    def _end_step(self) -> None:
        self._owner.fire("on_optimizer_step")
        optimization.advance(self._owner.lr_scheduler)
        if optimization.fixed_settings(self._owner.optimizer) != self._settings:
            raise UserError("Only the learning rate can be scheduled. For a cyclic one, set cycle_momentum=False.")
        self._done += 1
        self._state.global_step += 1
        self._state.epoch = self._epoch + self._done / self._epoch_steps
        self._owner.fire("on_step_end")
        if reason := self._interrupts.reason_to_stop():
            self._owner.control.should_save = self._owner.control.should_training_stop = True
        self._act()
        if reason:
            log.info(f"Stopped at step {self._state.global_step}, which is saved, because {reason}.")

    def _act(self) -> None:
        """Does what the callbacks have asked for."""
        owner = self._owner
        if owner.control.should_log and self._unlogged:
            loss, rate = statistics.fmean(x["loss"] for x in self._unlogged), self._unlogged[-1]["learning_rate"]
            self._unlogged = []
            owner.log({"loss": loss, "learning_rate": rate})
        if owner.control.should_evaluate:
            self._evaluate()
        is_best = self._is_best_so_far()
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

    def _is_best_so_far(self) -> bool:
        """Takes account of an evaluation that has just been made."""
        score, best, self._score = self._score, self._state.best_metric, None
        if score is None or math.isnan(score):
            return False
        if best is not None and not (score > best if self._args.greater_is_better else score < best):
            return False
        self._state.best_metric = score
        if hasattr(self._state, "best_global_step"):
            self._state.best_global_step = self._state.global_step
        return True

    def _save(self, is_best: bool) -> None:
        state, optimizer = self._state, self._trainer.state()
        check_finite(state.global_step, self._owner.model.parameters(), optimizer)
        destination = Path(self._args.output_dir) / f"checkpoint-{state.global_step}"
        if is_best:
            state.best_model_checkpoint = str(destination)
        errors = write_errors(destination.name, destination.parent, "The earlier checkpoints are untouched.")
        with errors, atomic_directory(destination) as folder:
            self._owner.save_model(str(folder))
            state.save_to_json(str(folder / saving.STATE_FILE))
            if not self._args.save_only_model:
                saving.write_optimizer(folder, optimizer)
            if destination.exists():  # An earlier run's, or this step's before its evaluation.
                atomic_delete(destination)
        best = [Path(state.best_model_checkpoint)] if state.best_model_checkpoint else []
        saving.prune(self._args.output_dir, self._args.save_total_limit, [destination, *best])
