"""`Model`: a run's folder, and the methods that train, evaluate, use and export its T5."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Mapping, Sequence

from ipu_t5.checkpoints.decoding_defaults import DecodingDefaults
from ipu_t5.checkpoints.export import export_model
from ipu_t5.checkpoints.history import History
from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.checkpoints.locate import find_checkpoint, hub_name
from ipu_t5.checkpoints.manager import CheckpointManager, CheckpointSteps, Step, check_step
from ipu_t5.checkpoints.mesh.checkpoint import run_folder
from ipu_t5.checkpoints.model_folder import push_model, write_card
from ipu_t5.checkpoints.peft_format import peft_base
from ipu_t5.checkpoints.prune_lock import resume_pruning
from ipu_t5.checkpoints.run_lock import RunLock
from ipu_t5.checkpoints.weight_sources import WeightSource, step_of, weightless_network
from ipu_t5.config import plugins
from ipu_t5.config.arguments import ModelArguments
from ipu_t5.config.gin_internals import bound_arguments
from ipu_t5.config.operative_config import OperativeConfigWriter
from ipu_t5.config.registry import configurable_class, configurable_method
from ipu_t5.core.checks import (
    MAX_STEPS,
    UNSET,
    PathLike,
    check_float,
    check_int,
    check_not_input,
    check_type,
    check_writable_file,
    check_writable_folder,
    checks_arguments,
    local_path,
)
from ipu_t5.core.errors import NotInstalledError, UserError
from ipu_t5.core.hub import check_upload_name
from ipu_t5.core.lengths import BatchSize, Lengths, SequenceLength
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.data.checks.report import DataReport, check_tasks
from ipu_t5.data.checks.text_policy import Auditor, TextPolicy
from ipu_t5.data.group_by_attribute import Attribute, Grouping
from ipu_t5.data.task_set import TaskSet
from ipu_t5.data.text_files import write_lines
from ipu_t5.decoding.options import DEFAULT_OPTIONS, Decoding, SearchConfig, given_options
from ipu_t5.estimators.interface import Estimator, PlanRequest, Workload
from ipu_t5.evaluation.evaluator import EvalSettings, score_tasks, summary_folder_name
from ipu_t5.inference import prediction
from ipu_t5.inference.constraints import constraint_of
from ipu_t5.inference.inputs import Inputs, Texts
from ipu_t5.inference.loading import CheckpointReader, LoadedCheckpoint, ModelLoader, TaskVocabulary
from ipu_t5.inference.text_model import TextModel
from ipu_t5.models.architecture import LORA
from ipu_t5.models.lora_adapters import with_lora
from ipu_t5.models.t5 import T5
from ipu_t5.nn.lora import LoRA
from ipu_t5.optim.optimizers import Optimizer
from ipu_t5.pretrained import text_model
from ipu_t5.reports.model_card import model_card
from ipu_t5.reports.notebook_tables import Results
from ipu_t5.reports.recorders import EvalRecorder, with_recorder
from ipu_t5.schedules import ScheduleSpec, as_schedule
from ipu_t5.training.callbacks import Callback, checked_callbacks
from ipu_t5.training.early_stopping import PENDING_VALIDATION
from ipu_t5.training.initial_state import InitialState, load_initial_state, with_trainable_parameters
from ipu_t5.training.job import TrainingJob
from ipu_t5.training.loop import StepRecord
from ipu_t5.training.objective import Objective, VariableFilter
from ipu_t5.training.open_tasks import TaskOrName, open_all_splits, open_tasks
from ipu_t5.training.run_settings import RunSettings
from ipu_t5.training.task_metadata import lengths_to_check, suggest_prefix_lm, with_inference_config
from ipu_t5.training.validation import Validation
from ipu_t5.training.vocabulary_repair import with_normalizer_of_tasks, with_repaired_vocabulary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ipu_t5.attributes.judges import Judges
    from ipu_t5.core.tensorflow import seqio
    from ipu_t5.inference.loading import ModelSpec


def _as_trained(network: T5, settings: RunSettings) -> T5:
    """The network with what training would add to it: a recipe's modules, and LoRA's adapters."""
    return with_lora(plugins.planned_network(settings.objective, network), settings.lora)


class _Setting:
    """An attribute of `Model` that is one of its run's settings, and can be set between calls."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Model | None, owner: type) -> Any:
        return self if model is None else getattr(model._arguments.current(self._name), self._name)

    def __set__(self, model: Model, value: Any) -> None:
        model._arguments.change(self._name, value)


@configurable_class
class Model:
    """A T5 and the folder that holds its checkpoints. Making one reads no weights and writes nothing.

    A setting that is left out is the one that the run was last trained with, or for a new run, the default given here.
    One that is given wins, and so does an explicit None.

    Args:
        model_dir: The run's folder.
        model_spec: What a new run starts from: a hub name or folder (pretrained weights), or a `transformers.T5Config`
            or `Architecture` (random weights). None means t5-small. A run that began from other weights is refused.
        revision: The branch, tag or commit of a `model_spec` on the hub. None means the newest. The run records the
            commit. Any other hub name takes one as in "owner/model@v1.0".
        vocabulary: A SentencePiece file, a hub name or a `seqio.Vocabulary`. None means the model's own.
        batch_size: Rows in one optimizer step, by default 32, or a pair such as ("tokens_per_batch", 65536).
        sequence_length: Cuts longer text: an int, or {"inputs": n, "targets": m}. None, the default, cuts nothing.
        pack: Whether a row holds as many examples as fit. By default it holds one.
        learning_rate_schedule: A number, a schedule, or a list of them to multiply. None means the optimizer's own.
        optimizer: `Adafactor`, `AdamW`, `LAMB` or `SGD`, as an object or by name. None means the estimator's own.
        dropout_rate: None means the model's own.
        variable_filter: A regular expression or a predicate. Only parameters whose names match are trained.
        lora: Trains small adapters on a frozen model, by default with AdamW. Checkpoints then hold only those.
        group_by_attribute: Gives each step one value of the examples' `attribute` feature. They take turns equally,
            or with "proportional" by their sizes, or by weights such as {"formal": 2, "casual": 1}.
        estimator: Where to run. None picks the best device present, as inference does by default.
        save_checkpoints_steps: Steps between checkpoints. None, the default, means 1000, or with `epochs` one epoch.
            The first and last steps are saved too, and the latest every five minutes.
        keep_checkpoint_max: How many of the newest checkpoints to keep. None keeps all.
        seed: Decides the initial weights, the order of the data, dropout and sampling. The default is 0.
        objective: The z-loss and label smoothing, or for rows with attributes a recipe, such as `Rewriting`.
        text_policy: Whether to refuse text that is cut or lost, and whether to repair the vocabulary.
        validation: Measures the model as it trains, keeps its best checkpoint, and can stop it early.
        callbacks: `Callback` objects, which hear of each step, validation and save, and can stop the run.
    """

    pack = _Setting()
    learning_rate_schedule = _Setting()
    optimizer = _Setting()
    dropout_rate = _Setting()
    variable_filter = _Setting()
    lora = _Setting()
    group_by_attribute = _Setting()
    save_checkpoints_steps = _Setting()
    keep_checkpoint_max = _Setting()
    objective = _Setting()
    text_policy = _Setting()
    validation = _Setting()

    def __init__(
        self,
        model_dir: PathLike,
        model_spec: ModelSpec = None,
        *,
        revision: str | None = None,
        vocabulary: PathLike | seqio.Vocabulary | None = None,
        batch_size: BatchSize = UNSET,
        sequence_length: SequenceLength = UNSET,
        pack: bool = UNSET,
        learning_rate_schedule: ScheduleSpec | None = UNSET,
        optimizer: Optimizer | str | None = UNSET,
        dropout_rate: float | None = UNSET,
        variable_filter: VariableFilter = UNSET,
        lora: LoRA | None = UNSET,
        group_by_attribute: Grouping = UNSET,
        estimator: Estimator | None = UNSET,
        save_checkpoints_steps: int | None = UNSET,
        keep_checkpoint_max: int | None = UNSET,
        seed: int = UNSET,
        objective: Objective | None = UNSET,
        text_policy: TextPolicy | None = UNSET,
        validation: Validation | None = UNSET,
        callbacks: Sequence[Callback] = (),
    ):
        self.model_dir = run_folder(model_dir)
        self._run = CheckpointManager(self.model_dir)
        self._arguments = ModelArguments(self._run, locals())
        checked_callbacks(callbacks)
        self.callbacks = callbacks
        seed = self._arguments.settings({}).seed
        self._loader = ModelLoader(self._run, model_spec, vocabulary, seed, self.estimator.defers_weights, revision)
        self._auditors: dict[TextPolicy, Auditor] = {}  # One for each policy, since it says each thing once.
        self._logged_devices: set[str] = set()

    @property
    def estimator(self) -> Estimator:
        """The one given, or else that of the best device present."""
        return self._arguments.estimator

    @estimator.setter
    def estimator(self, estimator: Estimator | None) -> None:
        self._arguments.change("estimator", estimator)

    @property
    def batch_size(self) -> int:
        """Rows in one optimizer step."""
        return self._arguments.batch_shape().size

    @batch_size.setter
    def batch_size(self, batch_size: BatchSize) -> None:
        self._arguments.change("batch_size", batch_size)

    @property
    def sequence_length(self) -> dict[str, int]:
        """The lengths that were given, or else the numbers that stand in for them in training."""
        return dict(self._arguments.batch_shape().feature_lengths)

    @sequence_length.setter
    def sequence_length(self, sequence_length: SequenceLength) -> None:
        self._arguments.change("sequence_length", sequence_length)

    @configurable_method
    def check(
        self, mixture_or_task_name: TaskOrName, split: str | None = None, max_examples: int | None = 200_000
    ) -> DataReport:
        """Reports how each split of each Task would reach this model, and what is wrong with it. Print the result.

        It loads no weights.

        Args:
            mixture_or_task_name: A `Dataset` or a source for one, a seqio Task or Mixture, or a name.
            split: The one to check. None means all.
            max_examples: Of a split with more rows, it reads a sample of so many. None reads them all.
        """
        limit = None if max_examples is None else check_int("max_examples", max_examples)
        if split is None:
            task_sets = open_all_splits(mixture_or_task_name, self._run)
        else:
            task_sets = [open_tasks(mixture_or_task_name, split, self._run)]
        with self._loader.pause_pruning():
            vocabulary = self._loader.training_vocabulary(task_sets[0].own_vocabulary)
        settings = self._arguments.current("batch_size", "sequence_length", "pack", "text_policy")
        rows = settings.rows(Lengths() if settings.sequence_length else lengths_to_check(task_sets, vocabulary))
        return DataReport(check_tasks(task_sets, vocabulary, rows, limit, policy=settings.text_policy))

    @configurable_method
    def train(
        self,
        mixture_or_task_name: TaskOrName,
        steps: int | None = None,
        init_checkpoint: PathLike | None = None,
        split: str = "train",
        *,
        first_step: int = 0,
        epochs: float | None = None,
    ) -> list[StepRecord]:
        """Trains until the run has made `steps` or `epochs` in total, resuming from its latest checkpoint.

        Args:
            mixture_or_task_name: A `Dataset` or a source for one, a seqio Task or Mixture, or a name.
            steps: The total to reach.
            init_checkpoint: A run, a checkpoint or a hub name. A new run takes from it the weights that both have.
            split: The one to train on.
            first_step: The step that a new run starts at.
            epochs: The total to reach on this data, in place of `steps`. By default the learning rate then falls to
                0 at the end, and a new run validates and saves after each epoch.

        Returns:
            For each step made: step, loss, learning_rate, examples, tokens, seconds, and if the data's size is known,
            epoch.
        """
        if steps is not None and epochs is not None:
            raise UserError(f"Give {setting('steps')} or {setting('epochs')}, not both.")
        if steps is None and epochs is None:
            remedy = advice(python=" Pass one, or bind it in gin, as in Model.train.steps = 200.", command_line="")
            raise UserError(f"train needs {setting('steps')} or {setting('epochs')}.{remedy}")
        steps = None if steps is None else check_int("steps", steps, 0, MAX_STEPS)
        epochs = None if epochs is None else check_float("epochs", epochs, minimum=1e-9, below=1e9)
        first_step = check_int("first_step", first_step, 0, MAX_STEPS)
        tasks = open_tasks(mixture_or_task_name, split, self._run)
        with self._loader.pause_pruning(init_checkpoint):
            self._process_group.on_rank_zero(lambda: self._loader.check_start(init_checkpoint), no_timeout=True)
            return self._train(tasks, init_checkpoint, first_step, steps, "train", epochs)

    @configurable_method
    def finetune(
        self,
        mixture_or_task_name: TaskOrName,
        finetune_steps: int,
        pretrained_model_dir: PathLike,
        pretrained_checkpoint_step: Step = UNSET,
        split: str = "train",
    ) -> list[StepRecord]:
        """Trains for `finetune_steps` past a pretrained model's step. Calling it again resumes.

        Args:
            mixture_or_task_name: A `Dataset` or a source for one, a seqio Task or Mixture, or a name.
            finetune_steps: The steps to add.
            pretrained_model_dir: A run, a Transformers or Mesh folder, or a hub name.
            pretrained_checkpoint_step: One of its steps, chosen as by `eval`'s `checkpoint_steps`.
            split: The one to train on.

        Returns:
            What `train` does.
        """
        finetune_steps = check_int("finetune_steps", finetune_steps, 0, MAX_STEPS)
        tasks = open_tasks(mixture_or_task_name, split, self._run)
        initial = pretrained_model_dir
        step = check_step(pretrained_checkpoint_step)
        on_rank_zero = self._process_group.on_rank_zero
        with self._loader.pause_pruning(pretrained_model_dir):
            first_step = on_rank_zero(lambda: self._loader.check_start(initial, step), no_timeout=True)
            if first_step is None:
                pretrained = find_checkpoint(pretrained_model_dir, step)
                self._loader.check_size(pretrained)
                initial = hub_name(pretrained_model_dir) or pretrained.folder
                first_step = pretrained.step
            return self._train(tasks, initial, first_step, first_step + finetune_steps, "finetune")

    @configurable_method
    def eval(
        self,
        mixture_or_task_name: TaskOrName,
        checkpoint_steps: CheckpointSteps = UNSET,
        summary_dir: PathLike | None = None,
        split: str = "validation",
        *,
        decoding: Decoding | None = None,
        seed: int | None = None,
        rank_labels: bool | Sequence[str] = False,
        max_examples: int | None = None,
        timeout: float | None = None,
        judges: Judges | None = None,
        strength: float | None = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Computes each Task's own metrics, and writes its predictions to `summary_dir`.

        Args:
            mixture_or_task_name: A `Dataset` or a source for one, a seqio Task or Mixture, or a name.
            checkpoint_steps: By default the best, if validation chose one and has seen the latest, and otherwise the
                latest. Or -1 for the latest, "best", a saved step, a list of those, or "all". None evaluates the
                latest and then waits for new ones.
            summary_dir: None means `<model_dir>/<split>_eval`.
            split: The one to evaluate on.
            decoding: How outputs are chosen. None means as the model's `generation_config.json` says, or greedily.
            seed: For sampling. None means the model's.
            rank_labels: Picks the likeliest of the Task's label words, or of these words, instead of generating.
            max_examples: Uses a random sample of so many from each Task, or of each attribute: the same one every time.
            timeout: Stops waiting when no new checkpoint has come for so many seconds. None waits for ever.
            judges: The models that judge an attribute Task's rewrites.
            strength: As for `predict`.
            **options: Any field of `Decoding`.

        Returns:
            For each checkpoint and Task: step, task and the metrics.
        """
        options = self._arguments.decoding_options(decoding, options)
        if rank_labels:  # It generates nothing, so the model's own settings mustn't stand in its way.
            options = {**DEFAULT_OPTIONS, **options}
        History(self.model_dir).check_own()
        recorder = EvalRecorder(self.model_dir, split, rank_labels, max_examples)
        settings = EvalSettings(options, rank_labels, max_examples, self._process_group, recorder)
        folder = check_writable_folder(summary_dir or self.model_dir / summary_folder_name(split))
        sources = self._loader.select(checkpoint_steps, timeout)
        tasks = open_tasks(mixture_or_task_name, split, self._run)
        evaluator = plugins.evaluator_for(tasks, settings, folder, judges, strength)
        results = Results()
        for model in self._load_each(sources, checkpoint_steps, options, 1, timeout, tasks.own_vocabulary):
            with recorder.recording():
                results += evaluator.run(model, self._arguments.sampling_seed(seed))
            del model  # Frees these weights before the next are read.
        return results

    @configurable_method
    def predict(
        self,
        input_file: Texts,
        output_file: PathLike | None = None,
        checkpoint_steps: CheckpointSteps = UNSET,
        beam_size: int = UNSET,
        temperature: float = UNSET,
        keep_top_k: int = UNSET,
        *,
        decoding: Decoding | None = None,
        seed: int | None = None,
        n_best: int | None = None,
        return_scores: bool = False,
        inputs: int | str | None = UNSET,
        json_lines: bool | None = None,
        attribute: Attribute | Sequence[Attribute] | None = None,
        strength: float | None = None,
        **options: Any,
    ) -> list[Any]:
        """Returns one string for each input, in order.

        Args:
            input_file: A list of texts, a file with one to a line, or a table. A text gets the template that the
                model was trained with, unless it already fits it, and a table fills it from its columns.
            output_file: Writes `<output_file>-<step>` for each checkpoint. The last one's outputs are returned.
            checkpoint_steps: As for `eval`.
            beam_size: As in `Decoding`.
            temperature: As in `Decoding`.
            keep_top_k: As in `Decoding`.
            decoding: How outputs are chosen. None means as the model's `generation_config.json` says, or greedily.
            seed: For sampling. None means the model's.
            n_best: Returns a list of so many for each input, best first.
            return_scores: Returns `Prediction(text, score)` in place of each string.
            inputs: The column that holds the texts, or another template, as for `add_task`. "{0}" or None means none.
            json_lines: Writes each output as JSON, to keep its tabs and line breaks. None does so if any has one.
            attribute: For a model trained on an attribute Task: what to rewrite toward, or a list with one for each.
            strength: How much such a rewrite may change to get there. None means 1, and 0 copies.
            **options: Any other field of `Decoding`.
        """
        options.update(beam_size=beam_size, temperature=temperature, keep_top_k=keep_top_k)
        options = self._arguments.decoding_options(decoding, options)
        given = Inputs.of(input_file)
        prefix = None if output_file is None else check_writable_file(output_file)
        sources = self._loader.select(checkpoint_steps)
        if prefix is None and not (isinstance(sources, list) and len(sources) == 1):
            raise UserError(
                f"predict returns one checkpoint's outputs. Choose one step, or give an {setting('output_file')}."
            )
        results = []
        for model in self._load_each(sources, checkpoint_steps, options, 1 if n_best is None else n_best):
            path = prefix and Path(f"{prefix}-{model.runner.step}")
            if path:
                check_not_input(path, input_file)
            results = model.predict(
                given,
                inputs=inputs,
                attribute=attribute,
                n_best=n_best,
                return_scores=return_scores,
                seed=self._arguments.sampling_seed(seed),
                strength=strength,
                **options,
            )
            if path:
                lines = prediction.as_lines(results, json_lines)
                self._process_group.on_rank_zero(functools.partial(write_lines, path, lines))
                log.info(f"Wrote {path}")
        return results

    @configurable_method
    def score(
        self,
        inputs: Texts | None = None,
        targets: Texts | None = None,
        mixture_or_task_name: TaskOrName | None = None,
        mixture_or_task_split: str = "validation",
        scores_file: PathLike | None = None,
        checkpoint_steps: Step = UNSET,
        *,
        template: int | str | None = UNSET,
    ) -> tuple[list[float], list[str]]:
        """Returns `(scores, targets)`, a score being a target's summed log-probability, EOS included.

        Args:
            inputs: A list of texts or a file, as for `predict`. Give these and `targets`, or else a Task.
            targets: Likewise. With k times more targets than inputs, each input serves k targets in a row.
            mixture_or_task_name: A `Dataset` or a source for one, a seqio Task or Mixture, or a name.
            mixture_or_task_split: Its split.
            scores_file: Writes `<scores_file>.scores`, `.targets` and `.lengths`.
            checkpoint_steps: One step, chosen as for `eval`.
            template: As `predict`'s `inputs`.
        """
        prefix = None if scores_file is None else check_writable_file(scores_file)
        for path in prediction.score_files(prefix) if prefix else ():
            check_not_input(path, inputs, targets)
        if inputs is not None and targets is not None and mixture_or_task_name is None:
            sources, candidates = Inputs.of(inputs), Inputs.of(targets)
            model = self._text_model(self._reader().read(checkpoint_steps))
            scored = model.score_targets(sources, candidates, template)
        elif inputs is None and targets is None and mixture_or_task_name is not None:
            tasks = open_tasks(mixture_or_task_name, mixture_or_task_split, self._run)
            model = self._text_model(self._reader(tasks.own_vocabulary).read(checkpoint_steps))
            scored = score_tasks(model.runner, tasks)
        else:
            texts = f"{setting('inputs')} and {setting('targets')}"
            raise UserError(f"score takes both {texts}, or else {setting('mixture_or_task_name')}.")
        if prefix:
            self._process_group.on_rank_zero(lambda: prediction.write_scores(prefix, scored))
        return scored.scores, scored.targets

    @configurable_method
    def export(
        self,
        export_dir: PathLike | None = None,
        checkpoint_step: Step = UNSET,
        *,
        adapter: bool = False,
        overwrite: bool = False,
        push_to_hub: str | None = None,
        private: bool = True,
        decoding: Decoding | None = None,
        **options: Any,
    ) -> str:
        """Writes a folder that Transformers loads, with a model card, and returns its path.

        Args:
            export_dir: None means `<model_dir>/export-<step>`.
            checkpoint_step: One step, chosen as for `eval`.
            adapter: Writes a LoRA run's adapters alone, for PEFT. By default they are merged into the weights.
            overwrite: Replaces another model's files, or edited ones. By default only an export's own are replaced.
            push_to_hub: A repository, such as "your-name/model", to upload the export to. It replaces the model there.
            private: Whether a repository that has to be made is private. One that exists stays as it is.
            decoding: Becomes the export's own, for `load` and Transformers' `generate`. None keeps the model's.
            **options: Any field of `Decoding`.
        """
        options = self._arguments.decoding_options(decoding, options)
        if push_to_hub is not None:
            check_upload_name(setting("push_to_hub"), push_to_hub)
        reader = CheckpointReader(self._loader, self._process_group)
        source, state, attachments, config, vocabulary, network = reader.read(checkpoint_step)
        config = self._arguments.inference_config(config)
        followed = dataclasses.replace(config, decoding=DecodingDefaults(config.decoding.options))
        search = followed.search_config(options)
        with contextlib.suppress(NotInstalledError):  # The export may be for a machine that has llguidance.
            constraint_of(search, vocabulary)  # Refuses one that would stop every prediction.
        if decoding is not None:  # Otherwise the export keeps, for Transformers, the settings that we lack.
            config = followed
        folder = local_path(export_dir or self.model_dir / f"export-{step_of(source)}")
        base = peft_base(network, source, folder, bool(push_to_hub)) if check_type("adapter", adapter, bool) else None
        kind = LORA if adapter else network.architecture.kind
        attachments = plugins.attachments_for_export(attachments)

        def write() -> None:
            export_model(folder, network, vocabulary, config, search, attachments, base, overwrite)
            write_card(folder, model_card(source, state, self._loader.model_spec, folder, search, kind))
            if push_to_hub:
                push_model(folder, push_to_hub, private is not False, f"Export step {step_of(source)}")

        self._process_group.on_rank_zero(write, no_timeout=True)
        return os.fspath(folder)

    @checks_arguments()
    def plot(self, output_file: PathLike | None = None) -> Figure:
        """Draws the run's losses and metrics so far.

        Args:
            output_file: A .png, .svg or .pdf file to write as well.
        """
        from ipu_t5.reports.plots import plot  # Loads matplotlib.

        return plot(self.model_dir, output_file)

    @configurable_method
    def plan(self) -> str:
        """Returns how the model would be spread over IPUs or processes. It needs only its config: no weights, no SDK.

        For IPUs, it says whether training and inference are estimated to fit, and if not, why, and with which settings
        they would. A layout that is far over an IPU's memory raises that as a `UserError`.
        """
        job = self._planned_job()
        with self._loader.pause_pruning():
            network = _as_trained(weightless_network(self._loader.training_weights()), job.settings)

        def workload(network: T5, lengths: Lengths) -> Workload:
            rows = job.rows._replace(feature_lengths={**job.rows.feature_lengths, **lengths._asdict()})
            return dataclasses.replace(job, rows=rows).workload(network)

        return job.estimator.plan_report(PlanRequest(network, job.rows.lengths, job.settings.optimizer, workload))

    @configurable_method
    def compile(self, beam_size: int = 1, max_length: int | None = None) -> None:
        """Fills the IPU estimator's executable cache for training, scoring and decoding. It needs no IPU.

        Args:
            beam_size: The beam to compile decoding for.
            max_length: As in `Decoding`.
        """
        job = self._planned_job()
        with self._loader.pause_pruning():
            network = self._loader.network(self._loader.training_weights(), job.settings.dropout_rate)
        network = _as_trained(network, job.settings)
        lengths = job.rows.lengths
        options = SearchConfig.of(given_options({"beam_size": beam_size, "max_length": max_length}), lengths.targets)
        job.estimator.compile(job.workload(network), job.settings.optimizer, network, lengths, options)

    def _planned_job(self) -> TrainingJob:
        settings = self._arguments.settings(self._run.saved_settings())
        return self._training_job(settings, self._arguments.saved_lengths(), 0, RunLock())

    def _train(
        self,
        tasks: TaskSet,
        initial: PathLike | None,
        first_step: int,
        last_step: int | None,
        method: str,
        epochs: float | None = None,
    ) -> list[StepRecord]:
        """What `train` and `finetune` share. `method` names the caller, for the operative config.

        With `epochs`, there is no `last_step` until the job has opened the data.
        """
        run_lock = RunLock()
        with run_lock.held(self._run, self._process_group):
            latest = self._loader.latest()
            saved = latest.state() if latest else {}
            step = latest.step if latest else first_step
            if last_step is not None and not self._has_work(step, last_step, PENDING_VALIDATION in saved):
                return []
            settings = self._arguments.settings(saved.get("settings", {}))
            if epochs and not saved and "validation" not in self._arguments.given and tasks.can_validate:
                settings = dataclasses.replace(settings, validation=settings.validation or Validation())
            check_writable_folder(self.model_dir)
            state = load_initial_state(self._loader, initial, first_step, tasks.own_vocabulary, settings.dropout_rate)
            remedy = f"Give them one {setting('revision')}."
            self._process_group.check_same("the hub's commit to start from", state.origin.get("commits"), remedy)
            tasks = plugins.tasks_for_objective(tasks, settings.objective, state.vocabulary)
            job, state = self._prepare_for(tasks, state, settings, run_lock)
            job = dataclasses.replace(job, epochs=epochs)
            resume_pruning()

            self._log_device(settings.estimator.describe())
            as_trained = settings.as_trained(job.rows, state.network.architecture.dropout_rate)
            vocabulary = self._loader.vocabulary_name()
            writer = OperativeConfigWriter(self.model_dir, as_trained, vocabulary, tasks, state.origin, method, epochs)
            history = with_recorder(job, tasks, state).train(tasks, state, last_step, writer)
            if history:
                self._loader.keep(self._run.find(-1), state.network, self.estimator)
        return Results(history)

    def _has_work(self, step: int, last_step: int, validation_is_pending: bool) -> bool:
        """Whether a run at `step` has steps left to make, or a validation that an earlier call didn't finish."""
        remedy = "Give them one model_dir, on a shared disk."
        self._process_group.check_same("the steps to train", (step, last_step), remedy)
        must_validate = validation_is_pending and self.validation is not None
        if step < last_step or (step == last_step and must_validate):
            return True
        log.warning(
            f"Nothing to do: {self.model_dir} is at step {step}, and this call trains up to step "
            f"{last_step}. Ask for more steps in total, or use a new {setting('model_dir')}."
        )
        return False

    def _prepare_for(
        self, tasks: TaskSet, state: InitialState, settings: RunSettings, run_lock: RunLock
    ) -> tuple[TrainingJob, InitialState]:
        """Suits the model to the Tasks: its vocabulary, its lengths, any recipe, and last the parameters to train."""
        processes = self._process_group
        rows = settings.rows(Lengths())
        suggest_prefix_lm(state, tasks)
        state = with_normalizer_of_tasks(state, tasks)
        state = with_repaired_vocabulary(state, tasks, rows, settings.text_policy, processes, settings.seed)
        state = with_inference_config(state, tasks, settings.sequence_length, processes)
        job = self._training_job(settings, state.inference.lengths, state.origin.get("first_step", 0), run_lock)
        job, state = plugins.with_recipe(job, tasks, state)
        return job, with_trainable_parameters(
            state, settings.lora, settings.optimizer, settings.variable_filter, settings.seed
        )

    def _training_job(self, settings: RunSettings, lengths: Lengths, first_step: int, run_lock: RunLock) -> TrainingJob:
        rows = settings.rows(lengths)
        schedule = as_schedule(settings.rate, first_step, bound_arguments)
        auditor = self._auditor(settings.text_policy)
        callbacks = checked_callbacks(self.callbacks)
        return TrainingJob(self._run, settings, rows, settings.objective, schedule, auditor, run_lock, callbacks)

    def _load_each(
        self,
        sources: Iterable[WeightSource],
        steps: CheckpointSteps,
        options: Mapping[str, Any],
        n_best: int,
        timeout: float | None = None,
        of_task: TaskVocabulary = lambda: None,
    ) -> Iterator[TextModel]:
        """Loads `sources`, which are the selection for `steps`, one at a time, unless they can't decode as asked."""

        def check(config: InferenceConfig) -> None:
            self._arguments.inference_config(config).search_config(options, n_best)

        reader = dataclasses.replace(self._reader(of_task), check=check)
        return map(self._text_model, reader.read_each(sources, lambda: self._loader.select(steps, timeout)))

    def _reader(self, of_task: TaskVocabulary = lambda: None) -> CheckpointReader:
        return CheckpointReader(self._loader, self._process_group, of_task, self.estimator)

    def _text_model(self, loaded: LoadedCheckpoint) -> TextModel:
        self._log_device(self.estimator.for_inference().describe())
        loaded = loaded._replace(inference=self._arguments.inference_config(loaded.inference))
        return text_model(loaded, self.estimator, self._auditor(self.text_policy))

    def _auditor(self, policy: TextPolicy) -> Auditor:
        return self._auditors.setdefault(policy, Auditor(policy))

    def _log_device(self, description: str) -> None:
        if description not in self._logged_devices:
            self._logged_devices.add(description)
            log.info(f"Running on {description}.")

    @property
    def _process_group(self) -> ProcessGroup:
        return self.estimator.process_group()
