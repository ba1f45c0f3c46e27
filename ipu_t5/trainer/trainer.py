"""`IPUTrainer` and `IPUSeq2SeqTrainer`: the methods that scripts call."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import statistics
import sys
import time
from pathlib import Path
from types import MappingProxyType
from typing import Any, Callable, Iterator, Mapping, Sequence, Type, TypeVar, Union, cast

import torch
import transformers
from torch import nn
from transformers import SequenceFeatureExtractor, default_data_collator, trainer_pt_utils, trainer_utils

from ipu_t5.checkpoints.model_folder import push_model, write_card
from ipu_t5.core.atomic_files import output_file
from ipu_t5.core.checks import PathLike, check_keywords, check_writable_folder, checks_arguments
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.escaping import file_name, printable
from ipu_t5.core.global_generators import seeded_globally
from ipu_t5.core.logging import log
from ipu_t5.estimators.ipu import config as estimator_config
from ipu_t5.trainer import optimization, resuming, saving
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.batches import BatchLoader, take_rows
from ipu_t5.trainer.callbacks import CallbackHandler
from ipu_t5.trainer.checkpoints import Checkpoint, OutputFolder, RunState
from ipu_t5.trainer.devices import Device, IPUDevice, choose_device, trainer_remedies
from ipu_t5.trainer.evaluation_loop import EvaluationLoop
from ipu_t5.trainer.generation import Generation, set_generation_config
from ipu_t5.trainer.generic_wrapper import ComputeLoss, GenericWrapper, loss_of
from ipu_t5.trainer.ipu_config import IPUConfig, resolve_config, single_ipu_config
from ipu_t5.trainer.model_card import card_hyperparameters, model_card
from ipu_t5.trainer.model_wrapper import ModelWrapper
from ipu_t5.trainer.pipelining import registration_of
from ipu_t5.trainer.t5_wrapper import T5Wrapper, is_plain_t5, network_sharing_weights
from ipu_t5.trainer.training_loop import TrainingLoop

T = TypeVar("T")
_Callback = Union[transformers.TrainerCallback, Type[transformers.TrainerCallback]]


@checks_arguments(is_trainers=True)
class IPUTrainer:
    """Trains and evaluates a Transformers model on IPUs if there are any, or else on a GPU or the CPU.

    The arguments are those of optimum-graphcore's class of this name, in its order.

    Args:
        model: The model, which is trained in place. Give this or `model_init`.
        ipu_config: The layout on IPUs. None reads `args.ipu_config_name`, or leaves the layout to the planner.
        args: The training arguments. None means the defaults, with `tmp_trainer` as the output folder.
        data_collator: Makes a batch from a list of examples. The default pads, if there is a tokenizer.
        eval_data_collator: The same for evaluation. None means `data_collator`.
        train_dataset: The training examples: a sequence, a torch data set or a `datasets.Dataset`.
        eval_dataset: The examples for evaluation, or a dictionary of such data sets.
        tokenizer: The older spelling of `processing_class`.
        model_init: Makes a new model for each call to `train`.
        compute_metrics: Computes a dictionary of metrics from an `EvalPrediction`.
        callbacks: Transformers' `TrainerCallback`s, or their classes.
        optimizers: A torch optimizer and its scheduler. Either may be None, to be made from `args`.
        preprocess_logits_for_metrics: Reduces a batch's logits, given with its labels, to what the metrics need.
        force_to_pipelined: Puts a model that `register_model` doesn't know whole on one IPU, instead of refusing it.
        processing_class: The tokenizer or processor, which is saved with the model. None saves the collator's.
        optimizer_cls_and_kwargs: The optimizer's class and its arguments, in place of `args.optim`.
        compute_loss_func: Takes the model's outputs, the labels and `num_items_in_batch`, and returns the loss.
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
        model_init: Callable[..., nn.Module] | None = None,
        compute_metrics: Callable[[transformers.EvalPrediction], dict[str, Any]] | None = None,
        callbacks: Sequence[_Callback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        force_to_pipelined: bool = False,
        *,
        processing_class: Any = None,
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        compute_loss_func: Callable[..., torch.Tensor] | None = None,
    ):
        self.args = self._check_arguments(args, ipu_config)
        transformers.logging.set_verbosity(self.args.get_process_log_level())
        if (model is None) == (model_init is None):
            raise UserError("IPUTrainer needs either model or model_init. Give one of them.")
        if tokenizer is not None and processing_class is not None and tokenizer is not processing_class:
            raise UserError("tokenizer is the older spelling of processing_class. Give one of them.")
        self.model = cast(Any, model)
        self.model_init = model_init
        if model_init:
            self._make_model()
        self.processing_class = tokenizer if processing_class is None else processing_class
        pads = isinstance(self.processing_class, (transformers.PreTrainedTokenizerBase, SequenceFeatureExtractor))
        usual = transformers.DataCollatorWithPadding(self.processing_class) if pads else default_data_collator
        self.data_collator = data_collator or usual
        self.eval_data_collator = eval_data_collator
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.compute_metrics, self.compute_loss_func = compute_metrics, compute_loss_func
        smoothing = self.args.label_smoothing_factor
        self.label_smoother = trainer_pt_utils.LabelSmoother(smoothing) if smoothing else None
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        self.optimizer, self.lr_scheduler = optimizers
        if self.lr_scheduler and not self.optimizer:
            self.optimizer = self.lr_scheduler.optimizer
        if self.optimizer and optimizer_cls_and_kwargs:
            raise UserError("optimizers and optimizer_cls_and_kwargs exclude each other. Give one of them.")
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs
        self._given_optimizer, self._given_scheduler = self.optimizer, self.lr_scheduler
        self._schedule_start: tuple[dict[str, Any], list[float]] | None = None

        self.ipu_config = resolve_config(ipu_config, self.args)
        self._force_to_pipelined = force_to_pipelined
        self._wrapped: list[Any] | None = None
        self._prepare_model()
        self._shapes: dict[nn.Parameter, torch.Size] = {}  # At the last call to `train`.
        self._run_id: str | None = None
        self.ran_on_ipu = False
        check_writable_folder(self.args.output_dir).mkdir(parents=True, exist_ok=True)

        ranks = {name: getattr(self, name)() for name in ("is_local_process_zero", "is_world_process_zero")}
        self.state, self.control = transformers.TrainerState(**ranks), transformers.TrainerControl()
        self.callback_handler = CallbackHandler(
            self._all_callbacks(callbacks or []), self.model, self.processing_class, self.optimizer, self.lr_scheduler
        )
        self.fire("on_init_end")
        if self.args.compile_only:
            self._compile()
            sys.exit(0)  # As in optimum-graphcore, whose scripts would go on to train.

    @checks_arguments(is_trainers=True)
    @trainer_remedies()
    def train(
        self,
        resume_from_checkpoint: PathLike | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: Sequence[str] | None = None,
    ) -> trainer_utils.TrainOutput:
        """Trains the model, and returns the last step, the mean loss and the speed.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the latest in `output_dir`. None means that
                of the arguments.
            trial: Must be None, since there is no hyperparameter search.
            ignore_keys_for_eval: `evaluate`'s `ignore_keys`, for the evaluations during training.
        """
        if trial is not None:
            raise UserError("IPUTrainer has no hyperparameter search. Make a trainer for each trial.")
        if self.eval_dataset is None and (self.args.eval_strategy != "no" or self.args.eval_on_start):
            raise UserError("The arguments ask for evaluation during training. Give the trainer an eval_dataset.")
        if self.model_init and self._shapes:  # Each run starts from a new model, as in Transformers.
            self._make_model()
        has_tokens = isinstance(
            self.processing_class, (transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin)
        )
        if has_tokens and hasattr(self.model, "config") and hasattr(trainer_utils, "align_special_tokens"):
            trainer_utils.align_special_tokens(self.model, self.processing_class)
        self._evaluation_loop(None, evaluating=True)  # Refuses bad options now, not at the first evaluation.
        for message in self.args.unused():
            log.warning(message)
        if resume_from_checkpoint is None:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        output = OutputFolder(self.args)
        with contextlib.ExitStack() as stack:
            checkpoint = self._on_first_process(lambda: output.open(stack, resume_from_checkpoint, self._run_id))
            return self._train(output, checkpoint, ignore_keys_for_eval)

    @checks_arguments(is_trainers=True)
    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Sequence[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Returns the loss and `compute_metrics`' results, and logs them.

        Args:
            eval_dataset: A data set, a dictionary of them, or the name of one of the trainer's. None means the
                trainer's own.
            ignore_keys: Outputs of the model to leave out of the predictions.
            metric_key_prefix: What the metrics' names begin with.
        """
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            known = self.eval_dataset if isinstance(self.eval_dataset, dict) else {}
            if dataset not in known:
                hint = did_you_mean(dataset, known) or " Give the data set itself."
                raise UserError(f"The trainer has no eval_dataset called {dataset!r}.{hint}")
            dataset = known[dataset]
        if dataset is None:
            raise UserError("There is nothing to evaluate. Give an eval_dataset, here or to the trainer.")
        metrics: dict[str, float] = {}
        for suffix, each in _by_suffix(dataset).items():
            loop = self._evaluation_loop(ignore_keys, evaluating=True)
            own = self._predict(each, loop, metric_key_prefix + suffix).metrics
            self.log(own)
            metrics.update(own)
        self.fire("on_evaluate", metrics)
        return metrics

    @checks_arguments(is_trainers=True)
    def predict(
        self, test_dataset: Any, ignore_keys: Sequence[str] | None = None, metric_key_prefix: str = "test"
    ) -> trainer_utils.PredictionOutput:
        """Returns predictions, labels and metrics, with a row for each example of `test_dataset`, in order.

        Without labels, there is no loss, and `compute_metrics` isn't called. `ignore_keys` and `metric_key_prefix` are
        as in `evaluate`.
        """
        output = self._predict(test_dataset, self._evaluation_loop(ignore_keys, evaluating=False), metric_key_prefix)
        self.fire("on_predict", output.metrics)
        return output

    def save_model(self, output_dir: str | None = None) -> None:
        """Writes the model, its tokenizer or processor, the IPU config and the arguments, with no absolute path.

        It replaces only files that ipu_t5 wrote, unless the arguments have `overwrite_output_dir`. With no
        `output_dir` it takes theirs, and if they have `push_to_hub`, it uploads too.
        """
        if not self.args.should_save:
            return
        if output_dir is None and self.args.push_to_hub:
            self.push_to_hub("Model save")
            return
        destination = check_writable_folder(output_dir or self.args.output_dir)
        self._fetch_weights()
        self.model = getattr(self.model, "_orig_mod", self.model)
        tokenizer = getattr(self.data_collator, "tokenizer", None)
        with saving.staged_model(destination, self.model, self.args.overwrite_output_dir) as folder:
            saving.write_model(folder, self.model)
            if (processor := tokenizer if self.processing_class is None else self.processing_class) is not None:
                processor.save_pretrained(folder)
            self.ipu_config.save_pretrained(folder)
            arguments = {name: saving.shorten_paths(value) for name, value in self.args.to_dict().items()}
            saving.write_values(folder / saving.ARGUMENTS_FILE, arguments)
            saving.drop_paths_from_configs(folder)
            saving.make_adapters_relative(folder, destination)

    def push_to_hub(
        self, commit_message: str = "End of training", blocking: bool = True, token: str | None = None, **card: Any
    ) -> str | None:
        """Saves the model and its card in `output_dir`, uploads those files, and returns the commit's address.

        The repository is the arguments' `hub_model_id`. A new one is private, unless `hub_private_repo` is False.

        Args:
            commit_message: The commit's message.
            blocking: Ignored: it always waits for the upload.
            token: A token that may write there. None means `hub_token`, or else that of `hf auth login`.
            **card: Any argument of `create_model_card`.
        """
        repository = self.args.hub_repository()
        check_keywords("push_to_hub", card, list(inspect.signature(self.create_model_card).parameters), True)
        if not self.args.should_save:
            return None
        self.save_model(self.args.output_dir)
        self.create_model_card(**{"model_name": repository.rpartition("/")[2], **card})
        private = self.args.hub_private_repo is not False
        return push_model(Path(self.args.output_dir), repository, private, commit_message, token or self.args.hub_token)

    def save_state(self) -> None:
        """Writes `trainer_state.json` in `output_dir`."""
        if self.args.should_save:
            with output_file(Path(self.args.output_dir) / saving.TRAINER_STATE_FILE) as path:
                saving.write_values(path, vars(self.state))

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Adds `logs` and the epoch to `state.log_history`, and gives them to the callbacks. `start_time` is unused."""
        if self.state.epoch is not None:
            logs["epoch"] = self.state.epoch
        self.state.log_history.append({**logs, "step": self.state.global_step})
        self.fire("on_log", dict(logs))

    metrics_format = trainer_pt_utils.metrics_format  # Transformers 4's `log_metrics` calls it.

    def log_metrics(self, split: str, metrics: dict[str, Any]) -> None:
        """Prints `metrics` as a table, under a heading that names the `split`."""
        with contextlib.suppress(OSError, ValueError):  # The stream is closed, and the script has more to save.
            shown = {
                printable(name): x if isinstance(x, (int, float)) else printable(str(x)) for name, x in metrics.items()
            }
            trainer_pt_utils.log_metrics(self, printable(split), shown)

    @checks_arguments(is_trainers=True)
    def save_metrics(self, split: str, metrics: dict[str, Any], combined: bool = True) -> None:
        """Writes `metrics` to `<split>_results.json`, as named by `split`, and if `combined` to `all_results.json`."""
        if not self.args.should_save:
            return
        folder = Path(self.args.output_dir)
        metrics = trainer_utils.denumpify_detensorize(metrics)
        saving.update_results(folder / f"{file_name(split)}_results.json", metrics, keep_others=False)
        if combined:
            saving.update_results(folder / "all_results.json", metrics, keep_others=True)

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
        """Writes `README.md` in `output_dir`, with the results and hyperparameters. An edited one is kept.

        Args:
            language: The model's language.
            license: Its licence.
            tags: Tags for the hub.
            model_name: The card's title. None means the name of `output_dir`.
            finetuned_from: The base model's hub name. None means the one that the model was loaded from, if any.
            tasks: The hub's names for its tasks.
            dataset_tags: The hub's names for the data sets.
            dataset: The data sets' names, as the card shows them. None means `dataset_tags`.
            dataset_args: The data sets' configurations.
        """
        details = {name: value for name, value in locals().items() if name != "self"}
        hyperparameters = card_hyperparameters(
            self.args,
            self.ipu_config,
            self.create_optimizer(),
            self._given_scheduler,
            ran_on_ipu=self.ran_on_ipu,
            mixed_precision=self.mixed_precision,
        )
        if self.args.should_save:
            write_card(
                Path(self.args.output_dir), model_card(self.model, self.args, self.state, details, hyperparameters)
            )

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Returns `model`'s mean loss on `inputs`, which have `num_items_in_batch` labels. A subclass may replace it.

        With `return_outputs`, the model's outputs follow the loss.
        """
        labels = inputs.pop("labels", None) if self.compute_loss_func or self.label_smoother else None
        outputs = model(**inputs)
        if self.compute_loss_func:
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=num_items_in_batch)
        elif self.label_smoother and labels is not None:
            is_causal = model.can_generate() and not model.config.is_encoder_decoder
            loss = self.label_smoother(outputs, labels, shift_labels=is_causal)
        else:
            loss = loss_of(outputs, inputs)
        return (loss, outputs) if return_outputs else loss

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Returns the torch optimizer, by default from the arguments. A subclass may set `self.optimizer`."""
        self.optimizer = self.optimizer or optimization.default_optimizer(
            self.args, self.model, self.optimizer_cls_and_kwargs
        )
        return self.optimizer

    def create_scheduler(
        self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None
    ) -> torch.optim.lr_scheduler.LRScheduler:
        """Returns the given scheduler, or makes one of `num_training_steps` for `optimizer` or the trainer's own."""
        if self.lr_scheduler is None:
            self.lr_scheduler = optimization.default_scheduler(
                self.args, optimizer or self.optimizer, num_training_steps
            )
        return self.lr_scheduler

    def add_callback(self, callback: _Callback) -> None:
        """Adds a `callback`, or one of that class."""
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: _Callback) -> transformers.TrainerCallback | None:
        """Removes a `callback`, or the first of that class, and returns it, or None if it isn't there."""
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: _Callback) -> None:
        """Removes a `callback`, or the first of that class."""
        self.callback_handler.remove_callback(callback)

    def fire(self, event: str, *details: Any) -> None:
        """Sends an event, such as "on_step_end", to the `TrainerCallback`s."""
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, *details)

    def is_world_process_zero(self) -> bool:
        return self.args.process_index == 0

    def is_local_process_zero(self) -> bool:
        return self.args.local_process_index == 0

    @property
    def tokenizer(self) -> Any:
        return self.processing_class

    @property
    def mixed_precision(self) -> bool:
        return self._device.precision != "float32" and getattr(self._device, "target", None) != "rehearsal"

    def _check_arguments(self, args: object, ipu_config: object) -> IPUTrainingArguments:
        if hasattr(ipu_config, "output_dir"):
            raise UserError("IPUTrainer's second argument is ipu_config. Pass the training arguments as args=.")
        if args is not None and not isinstance(args, IPUTrainingArguments):
            raise UserError(f"args must be ipu_t5.trainer's IPUTrainingArguments, not {type(args).__name__}.")
        # A subclass wouldn't get what it expects of a method that only Transformers' Trainer calls.
        added = [name for name in dir(type(self)) if not hasattr(IPUSeq2SeqTrainer, name)]
        if defined := [name for name in added if callable(getattr(transformers.Seq2SeqTrainer, name, None))]:
            raise UserError(
                f"{type(self).__name__} defines {defined[0]}, which IPUTrainer never calls. Put a loss of your own in "
                "compute_loss, and other changes in the data set, the collator, a callback or optimizers=."
            )
        return args or IPUTrainingArguments("tmp_trainer")

    def _make_model(self) -> None:
        assert self.model_init
        with seeded_globally(self.args.seed):
            self.model = self.model_init(*[None] * trainer_utils.number_of_arguments(self.model_init))  # No trial.

    @trainer_remedies()
    def _prepare_model(self) -> None:
        """Chooses a device and wraps the model, again if the script has since changed its layers or weights."""
        self.model = model = getattr(self.model, "_orig_mod", self.model)  # `torch.compile` hides names and arguments.
        is_usual = getattr(self.compute_loss, "__func__", None) is IPUTrainer.compute_loss
        own_loss = None if is_usual and not self.compute_loss_func else self.compute_loss
        wrapped = [id(model), is_plain_t5(model), own_loss, *((id(x), x.shape, x.dtype) for x in model.parameters())]
        if self._wrapped == wrapped:
            return
        if not self._wrapped or self._wrapped[0] != id(model):  # As Transformers' Trainer does, once for a model.
            names = [x for x in _argument_names(model) if "label" in x or x in ("start_positions", "end_positions")]
            self.label_names = self.args.label_names or names or ["labels"]
            if given := getattr(self.args, "generation_config", None):
                set_generation_config(model, given)
            sets_cache = hasattr(transformers.TrainingArguments, "use_cache") and not self.model_init
            if sets_cache and hasattr(model, "config"):
                model.config.use_cache = self.args.use_cache
        self._device, self._wrapper = _wrap_model(
            model, self.ipu_config, self.args, self.label_names, self._force_to_pipelined, own_loss
        )
        self._wrapped = [*wrapped[:3], *((id(x), x.shape, x.dtype) for x in model.parameters())]

    def _on_first_process(self, job: Callable[[], T]) -> T:
        return self.args.process_group.on_rank_zero(job, no_timeout=True)

    def _all_callbacks(self, given: Sequence[_Callback]) -> list[_Callback]:
        reporting = []
        if self.args.report_to:
            reporting = transformers.integrations.get_reporting_integration_callbacks(self.args.report_to)
        progress = transformers.PrinterCallback if self.args.disable_tqdm else transformers.ProgressCallback
        return [transformers.DefaultFlowCallback, *reporting, *given, progress]

    def _batches(
        self, dataset: Any, collator: Any, rows: int, parts: int = 1, drops_short: bool = False
    ) -> BatchLoader:
        names = {*_argument_names(self.model), *self.label_names, "label", "label_ids"}
        columns = names if self.args.remove_unused_columns else None
        on_ipu = isinstance(self._device, IPUDevice)
        return BatchLoader(dataset, collator, columns, self.args, rows, parts, drops_short, on_ipu)

    def _training_batches(self) -> BatchLoader:
        if self.train_dataset is None:
            raise UserError("There is nothing to train on. Give the trainer a train_dataset.")
        rows = self.args.train_batch_size * self.ipu_config.batch_size_factor() * self.args.world_size
        parts = self.ipu_config.device_iterations
        return self._batches(self.train_dataset, self.data_collator, rows, parts, self.args.dataloader_drop_last)

    def _evaluation_batches(self, dataset: Any) -> BatchLoader:
        """`dataloader_drop_last` is for training: every example is evaluated."""
        rows = self.args.eval_batch_size * self.ipu_config.batch_size_factor(for_inference=True)
        return self._batches(dataset, self.eval_data_collator or self.data_collator, rows)

    def _train(
        self, output: OutputFolder, checkpoint: Checkpoint | None, ignore_keys: Sequence[str] | None
    ) -> trainer_utils.TrainOutput:
        began = time.time()
        batches = self._training_batches()
        run = self._on_first_process(lambda: (checkpoint and checkpoint.run_state()) or RunState())
        saved = None
        if checkpoint:
            resuming.check_same_origin(self.model, run, checkpoint)
            saved = checkpoint.optimizer_state()
        self.state = resuming.starting_state(self.args, batches, checkpoint, run, self._goal(), self.callback_handler)
        self.control = transformers.TrainerControl()
        self._initialize_optimizer(is_resumed=checkpoint is not None)
        handler = self.callback_handler
        handler.model, handler.train_dataloader = self.model, batches
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler
        resuming.load_start(self.model, checkpoint, run)
        self._on_first_process(lambda: self._check_savable(output))
        first = batches.first()
        if self._run_id != run.run_id:  # This trainer's earlier call may have moved a stream or a collator on.
            resuming.note_first_examples(run, first, self.args)
        workload = functools.partial(self._wrapper.workload, first, batches.rows // batches.parts)
        before_update = functools.partial(self.fire, "on_pre_optimizer_step")
        is_ours = isinstance(self._wrapper, T5Wrapper)
        training = optimization.ScriptTrainer(
            self._device, workload, self.model, self.optimizer, self.args, before_update, is_ours
        )
        training.open(saved, self.state.max_steps * batches.parts)
        with contextlib.closing(training):
            self._on_first_process(lambda: output.make_room(run.run_id, self.state.global_step, checkpoint))
            self._run_id = resuming.RUN_IDS[self.model] = run.run_id
            loop = TrainingLoop(self, self._wrapper, training, batches, output, run, ignore_keys)
            try:
                loop.train()
            finally:
                self._fetch_weights()
            with loop.saving_on_failure():
                return self._finish(loop, began)

    def _check_savable(self, output: OutputFolder) -> None:
        if self.state.global_step >= self.state.max_steps:
            return
        self.callback_handler.check_savable()
        trained = sum(x.numel() for group in self.optimizer.param_groups for x in group["params"] if x.requires_grad)
        settings = self.optimizer.defaults
        slots = 2 if "betas" in settings else bool(settings.get("momentum") or settings.get("beta1"))
        has_optimizer = not self.args.save_only_model and self.args.save_strategy != "no"
        # A new run is likely to end with `save_model`, which it would be too late to refuse then.
        overwrite = self.args.overwrite_output_dir or bool(self.state.global_step or self._run_id)
        saving.try_saving(output.path, self.model, self.save_model, 4 * trained * slots * has_optimizer, overwrite)

    def _goal(self) -> dict[str, Any] | None:
        """What decides the best checkpoint, by the arguments' names."""
        args = self.args
        if not args.best_metric_key or self.eval_dataset is None:
            return None
        datasets = _by_suffix(self.eval_dataset)
        generation = self._generation()
        return {
            "metric_for_best_model": args.best_metric_key,
            "greater_is_better": bool(args.greater_is_better),
            "load_best_model_at_end": bool(args.saves_best),
            "label_smoothing_factor": args.label_smoothing_factor,
            "eval_dataset": {name: self._evaluation_batches(each).fingerprint() for name, each in datasets.items()},
            "generation_config": generation and generation.described(),
        }

    def _initialize_optimizer(self, is_resumed: bool) -> None:
        """Makes the optimizer and the schedule, and brings the schedule to the state's step."""
        earlier = self.optimizer
        if self._shapes:  # The arguments, or which weights are frozen, may have changed since the last call.
            self.optimizer, self.lr_scheduler = self._given_optimizer, self._given_scheduler
        self.create_optimizer()
        if is_resumed:
            self.optimizer.state.clear()
        elif type(earlier) is type(self.optimizer):  # As in Transformers, its averages carry over.
            kept = (x for x in self.model.parameters() if x in earlier.state and x.shape == self._shapes.get(x))
            self.optimizer.state.update({x: earlier.state[x] for x in kept})
        self._shapes = {x: x.shape for x in self.model.parameters()}  # Embeddings are resized in place.
        optimization.unoptimized(self.optimizer, self.model)
        self.create_scheduler(self.state.max_steps)
        if self._given_scheduler:
            self._schedule_start = self._schedule_start or optimization.schedule_state(self.lr_scheduler)
            if is_resumed:  # An earlier call may have taken it beyond the checkpoint.
                optimization.restore_schedule(self.lr_scheduler, self._schedule_start)
        resuming.advance_schedule(self.lr_scheduler, self.state, self.args)

    def _finish(self, loop: TrainingLoop, began: float) -> trainer_utils.TrainOutput:
        self._note_ipu_use(bool(loop.losses))
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            loop.load_best()
        loss = statistics.fmean(loop.losses) if loop.losses else 0.0
        steps = len(loop.losses) // self.ipu_config.device_iterations
        metrics = {**trainer_utils.speed_metrics("train", began, loop.examples, steps), "train_loss": loss}
        self.log(metrics)
        self.fire("on_train_end")
        self.args.process_group.barrier()  # The script may go on to read the last checkpoint.
        return trainer_utils.TrainOutput(self.state.global_step, loss, metrics)

    def _fetch_weights(self) -> None:
        if isinstance(self._device, IPUDevice):
            self._device.fetch_weights()

    def _note_ipu_use(self, done: bool) -> None:
        self.ran_on_ipu |= done and isinstance(self._device, IPUDevice) and self._device.is_hardware

    def _generation(self) -> Generation | None:
        """How to generate predictions, or None for logits."""
        if getattr(self.args, "predict_with_generate", False):
            raise UserError("predict_with_generate needs IPUSeq2SeqTrainer. Use that in place of IPUTrainer.")
        return None

    def _evaluation_loop(self, ignore_keys: Sequence[str] | None, evaluating: bool) -> EvaluationLoop:
        self._prepare_model()
        inputs = getattr(self.model, "main_input_name", "input_ids") if self.args.include_inputs_for_metrics else None
        loss_only = self.args.prediction_loss_only or (evaluating and self.compute_metrics is None)
        generation = self._generation()
        if generation and not loss_only and isinstance(self._device, IPUDevice):
            if not isinstance(self._wrapper, T5Wrapper):
                raise UserError("Only a T5 generates on an IPU. Leave out predict_with_generate, or set use_cpu=True.")
            generation.search()  # Refuses what an IPU lacks.
        outputs = (loss_only, None if loss_only else generation, ignore_keys, self.preprocess_logits_for_metrics)
        return EvaluationLoop(self._wrapper, self._device, self.label_names, inputs, *outputs)

    @trainer_remedies()
    def _predict(self, dataset: Any, evaluation: EvaluationLoop, prefix: str) -> trainer_utils.PredictionOutput:
        began = time.time()
        batches = self._evaluation_batches(dataset)
        self.callback_handler.eval_dataloader = batches
        evaluation.run(batches, lambda: self.fire("on_prediction_step"), self.args.process_group)
        self._note_ipu_use(True)
        predictions, labels = evaluation.concatenated("predictions"), evaluation.concatenated("labels")
        metrics = {} if evaluation.loss is None else {"loss": evaluation.loss}
        if self.compute_metrics and predictions is not None and labels is not None:
            computed = self.compute_metrics(
                transformers.EvalPrediction(predictions, labels, evaluation.concatenated("inputs"))
            )
            metrics = {**metrics, **trainer_utils.denumpify_detensorize(computed)}
        metrics = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": x for name, x in metrics.items()}
        steps = math.ceil(evaluation.examples / batches.rows)
        metrics.update(trainer_utils.speed_metrics(prefix, began, evaluation.examples, steps))
        return trainer_utils.PredictionOutput(predictions, labels, metrics)

    @trainer_remedies()
    def _compile(self) -> None:
        assert isinstance(self._device, IPUDevice)
        if not self.ipu_config.cache_dir:
            log.warning("The executables won't be kept. To reuse them, set the IPU config's executable_cache_dir.")
        if self.train_dataset is not None:
            batches = self._training_batches()
            optimizer = optimization.ipu_optimizer(self.create_optimizer(), self.model, self.args.clipping_norm)
            example = batches.first()
            with optimization.freezing(optimization.unoptimized(self.optimizer, self.model)):
                workload = self._wrapper.workload(example, batches.rows // batches.parts)
                self._device.compile_training(
                    workload, optimizer, self._wrapper.step_batch(take_rows(example, slice(1)))
                )
        for dataset in _by_suffix(self.eval_dataset).values():
            if dataset is not None:
                self._evaluation_loop(None, evaluating=True).compile(self._evaluation_batches(dataset))
        log.info("Compiled. Exiting, as compile_only asks.")


def _by_suffix(dataset: Any) -> dict[str, Any]:
    """One evaluation set or a dictionary of them, by what each adds to the prefix of its metrics."""
    return {f"_{name}": each for name, each in dataset.items()} if isinstance(dataset, dict) else {"": dataset}


class IPUSeq2SeqTrainer(IPUTrainer):
    """An `IPUTrainer` whose predictions are generated tokens, if `predict_with_generate` is set."""

    _generation_options: Mapping[str, Any] = MappingProxyType({})

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: Sequence[str] | None = None,
        metric_key_prefix: str = "eval",
        **gen_kwargs: Any,
    ) -> dict[str, float]:
        """Evaluates as `IPUTrainer.evaluate` does with `eval_dataset`, `ignore_keys` and `metric_key_prefix`.

        `gen_kwargs` are arguments of `generate`, such as `max_length` and `num_beams`.
        """
        with self._generating_with(gen_kwargs):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: Sequence[str] | None = None,
        metric_key_prefix: str = "test",
        **gen_kwargs: Any,
    ) -> trainer_utils.PredictionOutput:
        """Predicts as `IPUTrainer.predict` does with `test_dataset`, `ignore_keys` and `metric_key_prefix`.

        `gen_kwargs` are arguments of `generate`, such as `max_length` and `num_beams`.
        """
        with self._generating_with(gen_kwargs):
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    @contextlib.contextmanager
    def _generating_with(self, options: Mapping[str, Any]) -> Iterator[None]:
        self._generation_options = {k: v for k, v in options.items() if v is not None or k == "max_new_tokens"}
        try:
            yield
        finally:
            self._generation_options = {}

    def _generation(self) -> Generation | None:
        args: Any = self.args
        if not getattr(args, "predict_with_generate", False):
            if self._generation_options:
                log.warning(f"{min(self._generation_options)} has no effect without predict_with_generate=True.")
            return None
        length = None if self._generation_options.get("max_new_tokens") else args.generation_max_length
        defaults = {"max_length": length, "num_beams": args.generation_num_beams}
        return Generation(self.model, {**{name: x for name, x in defaults.items() if x}, **self._generation_options})


def _wrap_model(
    model: Any, config: IPUConfig, args: IPUTrainingArguments, labels: list[str], force: bool, loss: ComputeLoss | None
) -> tuple[Device, ModelWrapper]:
    if getattr(getattr(model, "config", None), "quantization_config", None):
        raise UserError("IPUTrainer can't train quantized weights. Load the model that they were made from.")
    network = None if loss else network_sharing_weights(model)
    recomputes = any(
        vars(x).get(f"{name}_checkpointing") for x in model.modules() for name in ("gradient", "activation")
    )
    device = choose_device(args, config, is_t5=network is not None, recompute=recomputes)
    if isinstance(device, IPUDevice) and loss:
        raise UserError("An IPU can't run a compute_loss or compute_loss_func. Leave it out, or set use_cpu=True.")
    if isinstance(device, IPUDevice) and network is None and registration_of(model) is None:
        device = choose_device(args, single_ipu_config(config, type(model).__name__, force), is_t5=False)
    # The host's weights are float32 on every device. An IPU has a copy in its own precision.
    model.float().to("cpu" if isinstance(device, IPUDevice) else args.device)
    log.info(f"Running on {device.describe()}.")
    if network is None:
        return device, GenericWrapper(model, device, args, labels, loss)
    return device, T5Wrapper(network, device, args)


def _argument_names(model: Any) -> list[str]:
    """The arguments of the model's `forward`, seen through a PEFT wrapper."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return list(inspect.signature(model.forward).parameters)
