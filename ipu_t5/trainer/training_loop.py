"""The loop behind `IPUTrainer.train`: the library's own, with Transformers' events, logs and checkpoints hooked in.

A `Trainer` step is one call to an IPU, as in optimum-graphcore: `device_iterations` optimizer updates at one learning
rate. The loop counts updates. Other devices make the same updates, so that a script trains alike on all.

What follows a step is listed in `RunState.pending` until it is done. A checkpoint can so be saved whatever has raised,
and a resume first does what is left.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import time
from pathlib import Path
from typing import Any, Iterator, Protocol, Sequence

import torch
import transformers
from torch import nn

from ipu_t5.checkpoints.best_metric import is_improvement
from ipu_t5.core.errors import NotFiniteError, UserError, WriteError, first_line
from ipu_t5.core.logging import log
from ipu_t5.estimators.interface import StepBatch, Trainer
from ipu_t5.nn.features import Features
from ipu_t5.trainer import optimization, saving
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.batches import BatchLoader, split_rows
from ipu_t5.trainer.callbacks import CallbackHandler
from ipu_t5.trainer.checkpoints import Checkpoint, OutputFolder, RunState, write_optimizer
from ipu_t5.trainer.devices import NOT_FINITE_REMEDY
from ipu_t5.trainer.model_wrapper import ModelWrapper
from ipu_t5.training.checkpointing import SaveClock, check_finite, has_diverged
from ipu_t5.training.interrupts import Interrupts, StopWithoutSaving
from ipu_t5.training.loop import LoopHook, StepRecord, run_loop


class LoopOwner(Protocol):
    """What the loop uses of its `IPUTrainer`."""

    args: IPUTrainingArguments
    model: nn.Module
    optimizer: torch.optim.Optimizer
    lr_scheduler: torch.optim.lr_scheduler.LRScheduler
    state: transformers.TrainerState
    control: transformers.TrainerControl
    callback_handler: CallbackHandler

    def fire(self, event: str) -> None: ...

    def log(self, logs: dict[str, Any]) -> None: ...

    def evaluate(self, *, ignore_keys: Sequence[str] | None) -> dict[str, float]: ...

    def save_model(self, output_dir: str) -> None: ...


class _Signalled(Exception):
    """A signal has come, so nothing more is to be done but saving."""


class TrainingLoop(LoopHook):
    """One call to `train`. It runs `run_loop` once for each epoch, and is that loop's hook."""

    def __init__(
        self,
        owner: LoopOwner,
        wrapper: ModelWrapper,
        trainer: Trainer,
        batches: BatchLoader,
        output: OutputFolder,
        run: RunState,
        ignore_keys: Sequence[str] | None,
    ):
        self._owner = owner
        self._wrapper = wrapper
        self._trainer = trainer
        self._batches = batches
        self._output = output
        self._run = run
        self._ignore_keys = ignore_keys
        self._args = owner.args
        self._state = owner.state
        self._updates_per_step = batches.parts
        self._epoch_steps = batches.count or self._state.max_steps
        if trainer.steps_per_call > 1:  # An IPU can't begin within a step.
            run.updates_in_step = 0
        self._at_start = {name: x.requires_grad for name, x in owner.model.named_parameters()}
        self._interrupts = Interrupts(owner.args.process_group)
        self._clock = SaveClock()
        self._saved_step = self._state.global_step
        self._has_failed_to_save = False
        self._is_whole = True  # Whether the weights are those that the state describes.
        self._recent_batches: collections.deque[Features] = collections.deque(maxlen=2)
        self.losses: list[float] = []
        self.examples = 0

    def train(self) -> None:
        """Trains to the last step. A signal takes effect once the steps made are saved."""
        with self._interrupts.deferred_signals(), self.saving_on_failure():
            with contextlib.suppress(_Signalled):
                self._train_epochs()
            if (reason := self._interrupts.reason_to_stop()) and self._state.global_step != self._saved_step:
                self._save()
                log.info(f"Stopped at step {self._saved_step}, which is saved, because {reason}.")
                self._owner.fire("on_save")
        self._interrupts.deliver()

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Saves the steps made if the block raises, and leaves its error as the one that the user sees."""
        try:
            yield
        except BaseException as error:
            is_unsaved = self._state.global_step != self._saved_step and not self._has_failed_to_save
            if not (is_unsaved and self._is_whole) or isinstance(error, StopWithoutSaving):
                raise
            if self._save_after(error) and isinstance(error, NotFiniteError):
                raise NotFiniteError(
                    f"{error.finding}, so that step wasn't made. Those before it are saved in "
                    f"{self._output.at(self._saved_step).folder}. Look for a bad example, or resume {NOT_FINITE_REMEDY}"
                ) from None
            raise

    def load_best(self) -> None:
        self._args.process_group.barrier()  # The first process may still be saving it.
        best = Checkpoint(Path(self._state.best_model_checkpoint)).verified(weights_only=True)
        log.info(f"Loading the best model, {best.folder}.")
        self._is_whole = False
        saving.load_weights(best.folder, self._owner.model)

    def on_start(self, step: int, last_step: int) -> None:
        self._last_update = last_step
        self._owner.fire("on_step_begin")

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        run = self._run
        self._is_whole = True
        for record in records:
            self.losses.append(record["loss"])
            self.examples += record["examples"]
            run.unlogged_loss += record["loss"]
        run.unlogged_updates += len(records)
        run.learning_rate = records[-1]["learning_rate"]
        run.updates_in_step = records[-1]["step"] % self._updates_per_step
        if run.updates_in_step:
            return
        self._count_step()
        self._output.delete_overwritten()
        self._send("on_step_end")
        self._is_epoch_stopped = self._owner.control.should_epoch_stop or self._owner.control.should_training_stop
        if records[-1]["step"] < self._last_update and not self._is_epoch_stopped:
            self._owner.fire("on_step_begin")

    def on_error(self, step: int, error: BaseException) -> None:
        self._is_whole = True

    def _train_epochs(self) -> None:
        owner, run = self._owner, self._run
        owner.fire("on_train_begin")
        if self._state.global_step:
            for name, parameter in owner.model.named_parameters():  # Callbacks won't repeat what they did earlier.
                parameter.requires_grad_(run.requires_grad.get(name, parameter.requires_grad))
            self._finish_pending()
        elif self._args.eval_on_start:
            self._interrupts.run_interruptibly(lambda: owner.evaluate(ignore_keys=self._ignore_keys))
        if run.steps_in_epoch >= self._epoch_steps:
            run.epoch, run.steps_in_epoch = run.epoch + 1, 0
        if self._args.ignore_data_skip and run.steps_in_epoch:
            run.steps_in_epoch = run.updates_in_step = 0
            run.restarted_epochs += 1
        for epoch in range(run.epoch, self._state.num_train_epochs + run.restarted_epochs):
            if self._is_over():
                break
            if epoch > run.epoch:
                run.epoch, run.steps_in_epoch = epoch, 0
            owner.fire("on_epoch_begin")
            self._train_epoch()
            self._send("on_epoch_end")

    def _finish_pending(self) -> None:
        """Does what the resumed step was still owed."""
        owner, run = self._owner, self._run
        if owner.callback_handler.has_stopped_early():
            owner.control.should_training_stop = True
        if "on_step_end" in run.pending:
            self._send("on_step_end")
        elif "evaluate" in run.pending:
            owner.control.should_evaluate, owner.control.should_save = True, "save" in run.pending
            self._log_evaluate_save()
        if "on_epoch_end" in run.pending and (run.steps_in_epoch >= self._epoch_steps or self._is_over()):
            self._send("on_epoch_end")

    def _is_over(self) -> bool:
        stops = self._owner.control.should_training_stop or self._interrupts.reason_to_stop()
        return bool(stops) or self._state.global_step >= self._state.max_steps

    def _train_epoch(self) -> None:
        run, per_step = self._run, self._updates_per_step
        first = self._state.global_step
        last = min(self._state.max_steps, first + self._epoch_steps - run.steps_in_epoch)
        batches = self._batches.epoch(run.epoch, run.steps_in_epoch)
        updates = (update for batch in batches for update in split_rows(batch, per_step))
        self._is_epoch_stopped = False
        run_loop(
            self._trainer,
            map(self._step_batch, itertools.islice(updates, run.updates_in_step, None)),
            self._learning_rate,
            first * per_step + run.updates_in_step,
            last * per_step,
            [self],
            lambda: self._is_epoch_stopped,
        )

    def _step_batch(self, batch: Features) -> StepBatch:
        self._recent_batches.append(batch)
        return self._wrapper.step_batch(batch)

    def _learning_rate(self, update: int, last_update: int) -> float:
        self._is_whole = False  # The update comes next. `on_steps` or `on_error` says that it has left them whole.
        return optimization.learning_rate(self._owner.optimizer)

    def _count_step(self) -> None:
        owner, run = self._owner, self._run
        try:
            owner.fire("on_optimizer_step")
            optimization.step_scheduler(owner.lr_scheduler)
        finally:
            run.steps_in_epoch += 1
            run.pending = ["on_step_end", "on_epoch_end"]
            self._state.global_step += 1
            self._state.epoch = run.epoch + run.steps_in_epoch / self._epoch_steps

    def _send(self, event: str) -> None:
        """Sends an event that ends a step or an epoch, and does what the callbacks then ask for."""
        self._owner.fire(event)
        self._done(event)
        self._log_evaluate_save()

    def _done(self, *tasks: str) -> None:
        self._run.pending = [task for task in self._run.pending if task not in tasks]

    def _log_evaluate_save(self) -> None:
        owner, run = self._owner, self._run
        if owner.control.should_evaluate:
            self._done("evaluate", "save")
            run.pending += ["evaluate", "save"] if owner.control.should_save else ["evaluate"]
        if owner.control.should_log and run.unlogged_updates:
            loss = run.unlogged_loss / run.unlogged_updates
            run.unlogged_loss, run.unlogged_updates = 0.0, 0
            owner.log({"loss": loss, "learning_rate": run.learning_rate})
        is_best = False
        if owner.control.should_evaluate:
            self._save_by_the_clock()  # Evaluation may take long.
            is_best = self._update_best(score := self._evaluate())
            if score is not None:
                optimization.step_scheduler(owner.lr_scheduler, score)
        self._done("evaluate", "save")
        # The best model is saved even between the usual checkpoints, or there would be nothing to load at the end.
        if owner.control.should_save or (is_best and self._args.saves_best):
            self._save(is_best)
            owner.fire("on_save")
        else:
            self._save_by_the_clock()
        if self._interrupts.reason_to_stop():
            raise _Signalled

    def _evaluate(self) -> float | None:
        """Returns the score. An evaluation that is cut short leaves no trace, since a resume repeats it."""
        owner = self._owner
        entries, callback_states = len(self._state.log_history), owner.callback_handler.states()
        try:
            results = self._interrupts.run_interruptibly(lambda: [owner.evaluate(ignore_keys=self._ignore_keys)])
            if results is None:
                raise _Signalled
            if not (name := self._args.best_metric_key):
                return None
            if name not in results[0]:
                raise UserError(
                    f"metric_for_best_model is {name!r}, but evaluation gave {list(results[0])}. Choose one of those, "
                    "and give resume_from_checkpoint=True."
                )
            return float(results[0][name])
        except BaseException:
            del self._state.log_history[entries:]
            owner.callback_handler.restore(callback_states)
            raise

    def _update_best(self, score: float | None) -> bool:
        """Records a new evaluation's score if it is the best so far, and returns whether it is."""
        if not is_improvement(score, self._state.best_metric, bool(self._args.greater_is_better)):
            return False
        self._state.best_metric = score
        if hasattr(self._state, "best_global_step"):
            self._state.best_global_step = self._state.global_step
        return True

    def _save_by_the_clock(self) -> None:
        if self._args.save_strategy == "no" or self._state.global_step == self._saved_step or not self._clock.is_due():
            return
        try:
            self._save(is_provisional=True)
        except WriteError as error:  # The script didn't ask for this one, and there may be room by the next.
            log.warning(f"Training goes on without a checkpoint of step {self._state.global_step}. {error}")

    def _save_after(self, error: BaseException) -> bool:
        """Saves, unless the weights have diverged, and returns whether it has."""
        try:
            if isinstance(error, NotFiniteError) and (not error.finding or self._has_diverged()):
                return False
            self._save()
        except Exception as failure:
            log.warning(f"Step {self._state.global_step} couldn't be saved. {first_line(failure)}")
            return False
        log.info(
            f"Stopped at step {self._saved_step}, which is saved. To go on, give "
            f"resume_from_checkpoint='{self._output.at(self._saved_step).folder}'."
        )
        return True

    def _has_diverged(self) -> bool:
        def loss_on_last_batch() -> float:
            score = self._wrapper.score(self._recent_batches[0], False, None, False)
            return (score.loss or 0.0) / max(score.labels, 1)

        return has_diverged(self._owner.model.parameters(), loss_on_last_batch, self.losses)

    def _save(self, is_best: bool = False, is_provisional: bool = False) -> None:
        owner, state, step = self._owner, self._state, self._state.global_step
        began = time.monotonic()
        now = {name: x.requires_grad for name, x in owner.model.named_parameters()}
        changed = {
            name: x for name, x in now.items() if x != self._at_start.get(name) or name in self._run.requires_grad
        }
        run = dataclasses.replace(self._run, is_provisional=is_provisional, requires_grad=changed)
        if owner.control.should_epoch_stop:
            run.steps_in_epoch = self._epoch_steps
        if is_best:
            state.best_model_checkpoint = str(self._output.at(step).folder)
        state.stateful_callbacks = owner.callback_handler.states()
        if not self._args.should_save:  # The first process has all that there is to save, and needs no help.
            self._saved_step = step
            return
        try:
            optimizer = self._trainer.state()
            check_finite(step, owner.model.parameters(), optimizer)
            with self._output.writing(step, run) as folder:
                owner.save_model(str(folder))
                saving.write_values(folder / saving.TRAINER_STATE_FILE, vars(state))
                if not self._args.save_only_model:
                    write_optimizer(folder, optimizer)
        except BaseException:
            self._has_failed_to_save = not is_provisional
            raise
        finally:
            self._clock.restart(time.monotonic() - began)
        self._saved_step = step
        self._output.prune(step, state.best_model_checkpoint, run.former_best_steps)
