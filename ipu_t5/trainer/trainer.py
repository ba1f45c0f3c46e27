"""`IPUTrainer`: the methods that scripts call."""

from __future__ import annotations

import contextlib
import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any, Callable, Sequence

import transformers
from torch import nn
from transformers import trainer_callback, trainer_utils

from ipu_t5.core.checks import check_writable_folder
from ipu_t5.core.errors import UserError
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.logging import log
from ipu_t5.estimators.ipu import config as estimator_config
from ipu_t5.trainer import local_paths, optimization, placing, saving
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.data import Batches, take_rows
from ipu_t5.trainer.devices import IPUs
from ipu_t5.trainer.evaluation import Evaluation
from ipu_t5.trainer.model_card import model_card
from ipu_t5.trainer.run import Run
from ipu_t5.trainer.wording import in_trainers_terms

# Transformers' Trainer calls these. This one doesn't, so a subclass that defines one wouldn't get what it expects.
_NEVER_CALLED = (
    *("compute_loss", "training_step", "prediction_step", "evaluation_loop", "create_optimizer_and_scheduler"),
    *("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "_get_train_sampler", "_get_eval_sampler"),
    *("get_decay_parameter_names", "get_optimizer_cls_and_kwargs", "_prepare_inputs", "_save", "_save_checkpoint"),
)


class IPUTrainer:
    """Trains and evaluates a Transformers model on IPUs if there are any, or else on a GPU or the CPU.

    The arguments are those of optimum-graphcore's class of this name, in its order. `processing_class` is the newer
    spelling of `tokenizer`. With no `ipu_config`, it is read from `args.ipu_config_name`, or left to the planner.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        ipu_config: estimator_config.IPUConfig | None = None,
        args: IPUTrainingArguments | None = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        eval_data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        tokenizer: Any = None,
        model_init: Callable[[], nn.Module] | None = None,
        compute_metrics: Callable[[Any], dict[str, Any]] | None = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        force_to_pipelined: bool = False,
        *,
        processing_class: Any = None,
    ):
        self.args = self._checked(args, ipu_config)
        transformers.set_seed(self.args.seed)
        transformers.logging.set_verbosity(self.args.get_process_log_level())
        if (model is None) == (model_init is None):
            raise UserError("IPUTrainer needs either model or model_init. Give one of them.")
        if tokenizer is not None and processing_class is not None and tokenizer is not processing_class:
            raise UserError("tokenizer is the older spelling of processing_class. Give one of them.")
        self.model: Any = model
        self.model_init = model_init
        if model_init:
            self.model = model_init()
        self.processing_class = tokenizer if processing_class is None else processing_class
        self.data_collator = data_collator or _default_collator(self.processing_class)
        self.eval_data_collator = eval_data_collator or self.data_collator
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.compute_metrics, self.preprocess_logits_for_metrics = compute_metrics, preprocess_logits_for_metrics
        self.optimizer, self.lr_scheduler = optimizers
        if self.lr_scheduler and not self.optimizer:
            self.optimizer = self.lr_scheduler.optimizer
        self._given_optimizer, self.given_scheduler = self.optimizer, self.lr_scheduler

        self.label_names = self.args.label_names or placing.default_label_names(self.model)
        self.ipu_config = placing.settled_config(ipu_config, self.args)
        self._force_to_pipelined = force_to_pipelined
        self._placed: list[Any] | None = None
        self._place_model()
        self._training_began = False
        self.ran_on_ipu = False
        check_writable_folder(self.args.output_dir).mkdir(parents=True, exist_ok=True)

        self.state, self.control = transformers.TrainerState(), transformers.TrainerControl()
        self.callback_handler = trainer_callback.CallbackHandler(
            self._all_callbacks(callbacks or []), self.model, self.processing_class, self.optimizer, self.lr_scheduler
        )
        self.fire("on_init_end")
        if self.args.compile_only:
            self._compile()
            sys.exit(0)  # As in optimum-graphcore, whose scripts would go on to train.

    @in_trainers_terms()
    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Sequence[str] | None = None
    ) -> Any:
        """Returns a `TrainOutput`. `resume_from_checkpoint` is a folder, or True for the latest in `output_dir`."""
        if trial is not None:
            raise UserError("IPUTrainer has no hyperparameter search. Make a trainer for each trial.")
        if self.eval_dataset is None and (self.args.eval_strategy != "no" or self.args.eval_on_start):
            raise UserError("The arguments ask for evaluation during training. Give the trainer an eval_dataset.")
        if self.model_init and self._training_began:  # Each run starts from a new model, as in Transformers.
            transformers.set_seed(self.args.seed)
            self.model = self.model_init()
        self._generation()  # Refuses bad options now, not at the first evaluation.
        self._place_model()
        began, batches = time.time(), self._training_batches()
        checkpoint = saving.find_checkpoint(resume_from_checkpoint, self.args.output_dir)
        saved = saving.read_optimizer(checkpoint) if checkpoint else None
        self._start_state(batches, checkpoint)
        optimizer = optimization.translate(self.optimizer, self.model, self.args.max_grad_norm)
        if checkpoint:
            saving.load_weights(checkpoint, self.model)
        with optimization.training_only(self.optimizer, self.model):
            workload = self._adapter.workload(batches.first(), batches.rows // self.ipu_config.device_iterations)
            with contextlib.closing(self._device.trainer(workload, optimizer, self.args.seed, saved)) as training:
                run = Run(self, self._adapter, training, batches, ignore_keys_for_eval)
                try:
                    run.train()
                finally:
                    self._fetch_weights()
        return self._finish(run, began)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Sequence[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Returns the loss and `compute_metrics`' results. Of a dictionary of data sets, it evaluates each."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if dataset is None:
            raise UserError("There is nothing to evaluate. Give an eval_dataset, here or to the trainer.")
        named = {f"_{name}": each for name, each in dataset.items()} if isinstance(dataset, dict) else {"": dataset}
        metrics: dict[str, float] = {}
        for suffix, each in named.items():
            own = self._predict(
                each, self._evaluation(ignore_keys, evaluating=True), metric_key_prefix + suffix
            ).metrics
            self.log(own)
            metrics.update(own)
        self.fire("on_evaluate", metrics)
        return metrics

    def predict(
        self, test_dataset: Any, ignore_keys: Sequence[str] | None = None, metric_key_prefix: str = "test"
    ) -> Any:
        """Returns a `PredictionOutput`, with a row for each example, in order."""
        output = self._predict(test_dataset, self._evaluation(ignore_keys, evaluating=False), metric_key_prefix)
        self.fire("on_predict", output.metrics)
        return output

    def save_model(self, output_dir: str | None = None) -> None:
        """Writes the model, its tokenizer or processor, the IPU config and the arguments, with no absolute path."""
        folder = check_writable_folder(output_dir or self.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        self._fetch_weights()
        saving.write_model(folder, self.model)
        if self.processing_class is not None:
            self.processing_class.save_pretrained(folder)
        self.ipu_config.save_pretrained(folder)
        arguments = {name: local_paths.last_name(value) for name, value in self.args.to_dict().items()}
        write_json(folder / saving.ARGUMENTS_FILE, arguments)
        local_paths.drop_from_configs(folder)
        local_paths.make_adapters_relative(folder)

    def save_state(self) -> None:
        self.state.save_to_json(str(Path(self.args.output_dir) / saving.STATE_FILE))

    def log(self, logs: dict[str, Any]) -> None:
        if self.state.epoch is not None:
            logs["epoch"] = self.state.epoch
        self.state.log_history.append({**logs, "step": self.state.global_step})
        self.fire("on_log", dict(logs))

    def log_metrics(self, split: str, metrics: dict[str, Any]) -> None:
        width = max(map(len, metrics), default=0)
        print(f"***** {split} metrics *****")
        for name, value in sorted(metrics.items()):
            print(f"  {name:<{width}} = {round(value, 4) if isinstance(value, float) else value}")

    def save_metrics(self, split: str, metrics: dict[str, Any], combined: bool = True) -> None:
        """Writes `<split>_results.json`, and if `combined`, adds them to `all_results.json`."""
        folder, metrics = Path(self.args.output_dir), trainer_utils.denumpify_detensorize(metrics)
        write_json(folder / f"{split}_results.json", metrics)
        if combined:
            path = folder / "all_results.json"
            write_json(path, {**(read_json(path) if path.exists() else {}), **metrics})

    def create_model_card(
        self,
        language: str | None = None,
        license: str | None = None,
        tags: str | list[str] | None = None,
        model_name: str | None = None,
        finetuned_from: str | None = None,
        tasks: str | list[str] | None = None,
        dataset_tags: str | list[str] | None = None,
        dataset: str | list[str] | None = None,
        dataset_args: str | list[str] | None = None,
    ) -> None:
        """Writes `README.md` in `output_dir`."""
        details = {name: value for name, value in locals().items() if name != "self"}
        (Path(self.args.output_dir) / "README.md").write_text(model_card(self, details), encoding="utf-8")

    def create_optimizer(self) -> Any:
        """The torch optimizer that says what to run. A subclass may set `self.optimizer` to another."""
        self.optimizer = self.optimizer or optimization.described_by(self.args, self.model)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None:
            self.lr_scheduler = optimization.scheduler_for(self.args, optimizer or self.optimizer, num_training_steps)
        return self.lr_scheduler

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def fire(self, event: str, *details: Any) -> None:
        """Tells the `TrainerCallback`s."""
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, *details)

    def is_world_process_zero(self) -> bool:
        return True

    is_local_process_zero = is_world_process_zero

    @property
    def tokenizer(self) -> Any:
        return self.processing_class

    @property
    def mixed_precision(self) -> bool:
        return self._device.precision != "float32" and getattr(self._device, "target", None) != "rehearsal"

    def _checked(self, args: Any, ipu_config: Any) -> IPUTrainingArguments:
        if hasattr(ipu_config, "output_dir"):
            raise UserError("IPUTrainer's second argument is ipu_config. Pass the training arguments as args=.")
        if args is not None and not isinstance(args, IPUTrainingArguments):
            raise UserError(f"args must be ipu_t5.trainer's IPUTrainingArguments, not {type(args).__name__}.")
        for name in (name for name in _NEVER_CALLED if hasattr(self, name)):
            raise UserError(
                f"{type(self).__name__} defines {name}, which IPUTrainer never calls. Put a loss of your own in the "
                "model's forward, and other changes in the data set, the collator, a callback or optimizers=."
            )
        return args or IPUTrainingArguments("tmp_trainer")

    @in_trainers_terms()
    def _place_model(self) -> None:
        """Again if the script has since replaced, resized or cast any weights, or put another model in place."""
        if self._placed != placing.fingerprint(self.model):
            self._device, self._adapter = placing.place_model(
                self.model, self.ipu_config, self.args, self.label_names, self._force_to_pipelined
            )
            self._placed = placing.fingerprint(self.model)

    def _all_callbacks(self, given: Sequence[Any]) -> list[Any]:
        reporting = []
        if self.args.report_to:
            reporting = transformers.integrations.get_reporting_integration_callbacks(self.args.report_to)
        progress = transformers.PrinterCallback if self.args.disable_tqdm else transformers.ProgressCallback
        return [transformers.DefaultFlowCallback, *reporting, *given, progress]

    def _batches(self, dataset: Any, collator: Any, rows: int, fewest: int) -> Batches:
        names = {*placing.argument_names(self.model), *self.label_names, "label", "label_ids"}
        columns = names if self.args.remove_unused_columns else None
        return Batches(dataset, collator, columns, self.args, rows, fewest, isinstance(self._device, IPUs))

    def _training_batches(self) -> Batches:
        if self.train_dataset is None:
            raise UserError("There is nothing to train on. Give the trainer a train_dataset.")
        rows = self.args.train_batch_size * self.ipu_config.batch_size_factor()
        fewest = rows if self.args.dataloader_drop_last else self.ipu_config.device_iterations
        return self._batches(self.train_dataset, self.data_collator, rows, fewest)

    def _evaluation_batches(self, dataset: Any) -> Batches:
        """`dataloader_drop_last` is for training: every example is evaluated."""
        rows = self.args.eval_batch_size * self.ipu_config.batch_size_factor(for_inference=True)
        return self._batches(dataset, self.eval_data_collator, rows, 1)

    def _start_state(self, batches: Batches, checkpoint: Path | None) -> None:
        """Sets the state, the optimizer and the schedule to where this call to `train` begins."""
        args, state = self.args, saving.read_state(checkpoint) if checkpoint else transformers.TrainerState()
        if args.max_steps <= 0 and batches.count is None:
            raise UserError("The train_dataset has no length, so epochs can't be counted. Set max_steps.")
        planned = state.max_steps
        state.max_steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * len(batches))
        if checkpoint:
            _warn_of_another_plan(checkpoint, state, planned, args.train_batch_size)
        state.num_train_epochs = math.ceil(state.max_steps / (batches.count or state.max_steps))
        state.train_batch_size, state.epoch = args.train_batch_size, state.epoch or 0
        for name in ("logging_steps", "eval_steps", "save_steps"):
            if (steps := getattr(args, name)) is not None:
                setattr(state, name, math.ceil(steps * state.max_steps) if steps < 1 else steps)
        self.state, self.control = state, transformers.TrainerControl()

        if self._training_began:  # What the last call made from the arguments has run its course.
            self.optimizer, self.lr_scheduler = self._given_optimizer, self.given_scheduler
        self._training_began = True
        self.create_optimizer()
        self.create_scheduler(state.max_steps)
        if not hasattr(self.lr_scheduler, "get_lr") or "Plateau" in type(self.lr_scheduler).__name__:
            raise UserError("The scheduler must depend on the step alone. Use one such as LambdaLR.")
        for _ in range(state.global_step - self.lr_scheduler.last_epoch):
            optimization.advance(self.lr_scheduler)
        handler = self.callback_handler
        handler.model = self.model
        handler.optimizer, handler.lr_scheduler, handler.train_dataloader = self.optimizer, self.lr_scheduler, batches

    def _finish(self, run: Run, began: float) -> Any:
        self._note_work(bool(run.losses))
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            log.info(f"Loading the best model, {self.state.best_model_checkpoint}.")
            saving.load_weights(Path(self.state.best_model_checkpoint), self.model)
        loss = statistics.fmean(run.losses) if run.losses else 0.0
        steps = len(run.losses) // self.ipu_config.device_iterations
        metrics = {**trainer_utils.speed_metrics("train", began, run.examples, steps), "train_loss": loss}
        self.log(metrics)
        self.fire("on_train_end")
        return trainer_utils.TrainOutput(self.state.global_step, loss, metrics)

    def _fetch_weights(self) -> None:
        if isinstance(self._device, IPUs):
            self._device.fetch_weights()

    def _note_work(self, done: bool) -> None:
        self.ran_on_ipu |= done and isinstance(self._device, IPUs) and self._device.is_hardware

    def _generation(self) -> Any:
        """The `GenerationConfig` to predict with, or None for logits."""
        if getattr(self.args, "predict_with_generate", False):
            raise UserError("predict_with_generate needs IPUSeq2SeqTrainer. Use that in place of IPUTrainer.")

    def _evaluation(self, ignore_keys: Sequence[str] | None, evaluating: bool) -> Evaluation:
        self._place_model()
        inputs = getattr(self.model, "main_input_name", "input_ids") if self.args.include_inputs_for_metrics else None
        loss_only = self.args.prediction_loss_only or (evaluating and self.compute_metrics is None)
        settings = (loss_only, self._generation(), ignore_keys, self.preprocess_logits_for_metrics)
        return Evaluation(self._adapter, self._device, self.label_names, inputs, *settings)

    @in_trainers_terms()
    def _predict(self, dataset: Any, evaluation: Evaluation, prefix: str) -> Any:
        began, batches = time.time(), self._evaluation_batches(dataset)
        self.callback_handler.eval_dataloader = batches
        evaluation.run(batches, lambda: self.fire("on_prediction_step"))
        self._note_work(True)
        predictions, labels = evaluation.joined("predictions"), evaluation.joined("labels")
        metrics = {} if evaluation.loss is None else {"loss": evaluation.loss}
        if self.compute_metrics and predictions is not None and labels is not None:
            computed = self.compute_metrics(
                transformers.EvalPrediction(predictions, labels, evaluation.joined("inputs"))
            )
            metrics = {**metrics, **trainer_utils.denumpify_detensorize(computed)}
        metrics = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": x for name, x in metrics.items()}
        steps = math.ceil(evaluation.examples / batches.rows)
        metrics.update(trainer_utils.speed_metrics(prefix, began, evaluation.examples, steps))
        return trainer_utils.PredictionOutput(predictions, labels, metrics)

    @in_trainers_terms()
    def _compile(self) -> None:
        assert isinstance(self._device, IPUs)
        if not self.ipu_config.cache_dir:
            log.warning("The executables won't be kept. To reuse them, set the IPU config's executable_cache_dir.")
        if self.train_dataset is not None:
            batches, described = self._training_batches(), self.create_optimizer()
            optimizer, example = optimization.translate(described, self.model, self.args.max_grad_norm), batches.first()
            rows = batches.rows // self.ipu_config.device_iterations
            with optimization.training_only(described, self.model):
                workload = self._adapter.workload(example, rows)
                self._device.compile_training(
                    workload, optimizer, self._adapter.step_batch(take_rows(example, slice(1)))
                )
        for dataset in self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]:
            if dataset is not None:
                self._evaluation(None, evaluating=True).compile(self._evaluation_batches(dataset))
        log.info("Compiled. Exiting, as compile_only asks.")


def _warn_of_another_plan(checkpoint: Path, state: Any, planned_steps: int, batch_size: int) -> None:
    if state.global_step >= state.max_steps:
        log.warning(f"{checkpoint} is at step {state.global_step} of {state.max_steps}, so nothing is left to train.")
    elif state.global_step and (planned_steps, state.train_batch_size) != (state.max_steps, batch_size):
        log.warning(
            f"{checkpoint} is from a run of {planned_steps} steps with micro-batches of {state.train_batch_size}, and "
            f"this one has {state.max_steps} and {batch_size}. It goes on from step {state.global_step} of the new "
            "schedule and data order."
        )


def _default_collator(processor: Any) -> Any:
    pads = isinstance(processor, (transformers.PreTrainedTokenizerBase, transformers.SequenceFeatureExtractor))
    return transformers.DataCollatorWithPadding(processor) if pads else transformers.default_data_collator
