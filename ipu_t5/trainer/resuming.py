"""Where a call to `train` begins: its state, weights and schedule, and the checks that a resume is the same run."""

from __future__ import annotations

import math
import weakref
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from ipu_t5.checkpoints.weights import PEFT_WEIGHTS_FILE, WEIGHT_FILES, digest_of
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.nn.features import Features
from ipu_t5.trainer import optimization
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.batches import BatchLoader, batch_digest
from ipu_t5.trainer.callbacks import CallbackHandler
from ipu_t5.trainer.checkpoints import Checkpoint, RunState
from ipu_t5.trainer.saving import load_weights, shorten_paths

# The run that last trained each model. Such a model no longer has the weights that it was loaded with.
RUN_IDS: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def starting_state(
    args: IPUTrainingArguments,
    batches: BatchLoader,
    checkpoint: Checkpoint | None,
    run: RunState,
    goal: dict[str, Any] | None,
    callbacks: CallbackHandler,
) -> transformers.TrainerState:
    """The trainer's state at the first step to make. It brings `run` and the callbacks there too."""
    state = checkpoint.trainer_state() if checkpoint else transformers.TrainerState()
    if args.max_steps <= 0 and batches.count is None:
        raise UserError("The train_dataset has no length, so epochs can't be counted. Set max_steps.")
    planned = state.max_steps
    state.max_steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * len(batches))
    order = {  # What decides the batches, in the words of a warning.
        "the train_dataset's length": batches.examples,
        "the total batch": [batches.rows, batches.parts],
        "the seed": args.seed if args.data_seed is None else args.data_seed,
        "train_sampling_strategy": args.train_sampling_strategy,
        "dataloader_drop_last": bool(args.dataloader_drop_last),
    }
    if checkpoint:
        _warn_of_changed_schedule(state, run, checkpoint, planned, args.train_batch_size)
        _carry_over_place(state, run, checkpoint, order, batches.count or state.max_steps)
        if _carry_over_best(state, run, checkpoint, goal) and args.restore_callback_states_from_checkpoint:
            callbacks.restore(state.stateful_callbacks or {})
    run.goal, run.data_order = goal, order
    state.num_train_epochs = math.ceil(state.max_steps / (batches.count or state.max_steps))
    state.train_batch_size, state.epoch = args.train_batch_size, state.epoch or 0
    state.is_world_process_zero, state.is_local_process_zero = not args.process_index, not args.local_process_index
    for name in ("logging_steps", "eval_steps", "save_steps"):
        if (steps := getattr(args, name)) is not None:
            setattr(state, name, math.ceil(steps * state.max_steps) if steps < 1 else steps)
    return state


def advance_schedule(scheduler: Any, state: transformers.TrainerState, args: IPUTrainingArguments) -> None:
    """Replays the steps, or the evaluations, that a resumed run has made."""
    if optimization.follows_metric(scheduler):
        if not args.best_metric_key or args.eval_strategy == "no":
            raise UserError("The scheduler follows a metric. Set an eval_strategy and a metric_for_best_model.")
        for entry in state.log_history:
            optimization.step_scheduler(scheduler, entry.get(args.best_metric_key) if entry["step"] else None)
        return
    if 0 < state.global_step < scheduler.last_epoch:
        raise UserError(
            f"The scheduler is at step {scheduler.last_epoch}, and the checkpoint at {state.global_step}. "
            "Make a new optimizer and scheduler."
        )
    for _ in range(state.global_step - scheduler.last_epoch):
        optimization.step_scheduler(scheduler)


def load_start(model: nn.Module, checkpoint: Checkpoint | None, run: RunState) -> None:
    """Loads any checkpoint's weights, and says where the run's come from."""
    if checkpoint:
        load_weights(checkpoint.folder, model)
        log.info(f"Resuming from {checkpoint.folder}, at step {checkpoint.step() or 0}.")
        return
    run.origin = {"name": shorten_paths(_source_of(model)), "matrices": _matrix_digests(model)}
    source = "an earlier call to train" if model in RUN_IDS else _source_of(model)
    log.info(f"Starting from the weights of {source or 'the model as the script built it'}.")


def _source_of(model: nn.Module) -> str | None:
    """The hub name or the folder that a model says its weights are from."""
    name = str(getattr(getattr(model, "config", None), "_name_or_path", None) or "")
    is_config_alone = Path(name).exists() and not any(
        (Path(name) / file).exists() for file in (*WEIGHT_FILES, PEFT_WEIGHTS_FILE)
    )
    return None if not name or is_config_alone else name


def check_same_origin(model: nn.Module, run: RunState, checkpoint: Checkpoint) -> None:
    """Refuses a model that was loaded from other weights than the run's, since resuming would discard them.

    A head is new each time that a script runs, so most of the matrices decide.
    """
    source = _source_of(model)
    if not source or not run.origin or RUN_IDS.get(model) == run.run_id:
        return
    if Path(source).is_dir():
        is_of_run = Checkpoint(Path(source)).run_id() == run.run_id
        if is_of_run or Path(source).resolve() == checkpoint.folder.resolve().parent:
            return
    elif source == run.origin["name"]:
        return
    given = _matrix_digests(model)
    if 2 * len(given.items() & run.origin["matrices"].items()) < len(given):
        raise UserError(
            f"{checkpoint.folder} is of a run that began from {run.origin['name'] or 'random weights'}, and the model "
            f"has other weights, from {source}. To go on, load the model as that run did, or from the checkpoint. To "
            "train these weights, use another output_dir, without resume_from_checkpoint."
        )


def _matrix_digests(model: nn.Module) -> dict[str, str]:
    """A short hash of each matrix, rounded so that it doesn't matter whether it was loaded in bfloat16.

    LoRA's are left out: with one seed they are the same on any base, and they may outnumber its matrices.
    """
    matrices = {name: x for name, x in model.named_parameters() if x.dim() > 1 and "lora_" not in name}
    return {name: digest_of({"": x.detach().bfloat16()})[-8:] for name, x in matrices.items()}


def _carry_over_best(
    state: transformers.TrainerState, run: RunState, checkpoint: Checkpoint, goal: dict[str, Any] | None
) -> bool:
    """Keeps the best score if new ones compare with it, and its checkpoint is sound. Returns whether they compare."""
    best = None
    if recorded := state.best_model_checkpoint:  # The run may have moved.
        places = (checkpoint.folder.parent / Path(recorded).name, Path(recorded))
        found = (Checkpoint(path) for path in places if path.is_dir())
        best = next((each for each in found if each.run_id() in (run.run_id, None)), None)
    changes = _changes_of_goal(state, run, goal) if state.best_metric is not None else []
    if changes:
        if best and (step := best.step()):
            run.former_best_steps.append(step)
        kept = f" The best so far, {best.folder}, is kept." if best else ""
        log.warning(f"Earlier scores don't compare with those to come, since {' and '.join(changes)} changed.{kept}")
    elif recorded and (problem := "gone" if best is None else best.damage(weights_only=True) and "damaged"):
        log.warning(f"The best checkpoint so far, {recorded}, is {problem}. The best will be one of those to come.")
    else:
        state.best_model_checkpoint = best and str(best.folder)
        return True
    state.best_metric = state.best_model_checkpoint = None
    if hasattr(state, "best_global_step"):
        state.best_global_step = None
    return not changes


def _changes_of_goal(state: transformers.TrainerState, run: RunState, goal: dict[str, Any] | None) -> list[str]:
    if not goal:
        return ["metric_for_best_model"]
    if run.goal:
        return [name for name in goal if goal[name] != run.goal.get(name)]
    # With no goal on record, the log shows whether this metric and direction lead to the same best.
    name = goal["metric_for_best_model"]
    scores = [entry[name] for entry in state.log_history if isinstance(entry.get(name), (int, float))]
    best = (max if goal["greater_is_better"] else min)((x for x in scores if not math.isnan(x)), default=None)
    return [] if best == state.best_metric else ["metric_for_best_model or greater_is_better"]


def _warn_of_changed_schedule(
    state: transformers.TrainerState, run: RunState, checkpoint: Checkpoint, planned_steps: int, batch_size: int
) -> None:
    step = state.global_step
    if step >= state.max_steps and not set(run.pending) - {"on_epoch_end"}:
        log.warning(f"{checkpoint.folder} is at step {step} of {state.max_steps}, so nothing is left to train.")
    elif step and (planned_steps != state.max_steps or (not run.data_order and state.train_batch_size != batch_size)):
        log.warning(
            f"{checkpoint.folder} is from a run of {planned_steps} steps with micro-batches of "
            f"{state.train_batch_size}, and this one has {state.max_steps} and {batch_size}. "
            f"It goes on from step {step} of the new schedule."
        )


def _carry_over_place(
    state: transformers.TrainerState, run: RunState, checkpoint: Checkpoint, order: dict[str, Any], epoch_steps: int
) -> None:
    """Keeps the place in the data if the batches are the same, and otherwise works it out from the step."""
    if run.data_order == order:
        return
    if run.data_order:
        changes = " and ".join(name for name in order if order[name] != run.data_order.get(name))
        log.warning(
            f"Since {checkpoint.folder} was saved, {changes} changed. "
            f"Training goes on from step {state.global_step} of the new order of batches."
        )
    run.epoch, run.steps_in_epoch = divmod(state.global_step, epoch_steps)
    run.updates_in_step = 0
    run.first_examples = None  # One warning will do, and another seed changes their random transforms.


def note_first_examples(run: RunState, first: Features, args: IPUTrainingArguments) -> None:
    """Records a hash of the train_dataset's first batch, and warns if the run has had another."""
    digest = batch_digest(first)
    args.process_group.check_same("the first examples", digest, "Give each the whole train_dataset, in one order.")
    if run.first_examples not in (None, digest):
        log.warning(
            "The train_dataset's first examples aren't those that this run has had. Training goes on from the same "
            "place in the new data."
        )
    run.first_examples = digest
