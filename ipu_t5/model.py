"""The model object."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Sequence

import gin

from ipu_t5 import settings
from ipu_t5.attributes import rewriting
from ipu_t5.attributes.evaluation import transfer_evaluation
from ipu_t5.attributes.judges import Judges
from ipu_t5.attributes.training import as_planned, with_recipe
from ipu_t5.checkpoints.export import export_model, write_card
from ipu_t5.checkpoints.locate import hub_name, locate_checkpoint
from ipu_t5.checkpoints.mesh.checkpoint import run_folder
from ipu_t5.checkpoints.peft_format import peft_base
from ipu_t5.checkpoints.run import CheckpointSteps, RunFolder, Step
from ipu_t5.configuration.files import MODULE
from ipu_t5.configuration.record import WriteRecord
from ipu_t5.configuration.registry import configurable_method, current_bindings, default_estimator
from ipu_t5.data.grouping import Attribute, Grouping, checked_grouping
from ipu_t5.data.text_files import write_lines
from ipu_t5.decoding import Decoding
from ipu_t5.errors import UserError
from ipu_t5.estimators import Estimator
from ipu_t5.evaluation import texts
from ipu_t5.evaluation.evaluate import Evaluation, audit, read_eval_sets
from ipu_t5.evaluation.live_runs import Contents, LiveReader
from ipu_t5.evaluation.loaded_model import LoadedModel
from ipu_t5.inspection.audit import Auditor, TextPolicy
from ipu_t5.inspection.report import check_tasks
from ipu_t5.inspection.report_text import DataReport
from ipu_t5.loading import Loader, Start, TaskVocabulary, Weights, step_of
from ipu_t5.messages import log
from ipu_t5.network.adapters import with_lora
from ipu_t5.network.architecture import LORA, Architecture
from ipu_t5.network.lora import LoRA
from ipu_t5.network.t5 import T5
from ipu_t5.optimizers import Optimizer, as_optimizer
from ipu_t5.processes import Team
from ipu_t5.reports.card import model_card
from ipu_t5.reports.recorders import EvalRecorder, recorded
from ipu_t5.reports.results import Results
from ipu_t5.schedules import ScheduleSpec, as_schedule
from ipu_t5.settings import BatchSize, Lengths, PathLike, Rows, SequenceLength
from ipu_t5.training import adapting
from ipu_t5.training.callbacks import Callback, checked_callbacks
from ipu_t5.training.job import TrainingJob
from ipu_t5.training.loop import Record
from ipu_t5.training.objective import Objective
from ipu_t5.training.repair import with_repaired_vocabulary
from ipu_t5.training.validation import Validation
from ipu_t5.training.validator import OWED
from ipu_t5.training.workload import VariableFilter, as_predicate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ipu_t5.data.eval_set import EvalSet
    from ipu_t5.data.task_set import TaskSet


@gin.configurable(module=MODULE)
class Model:
    """A T5 and the folder that holds its checkpoints. Making one reads no weights and writes nothing.

    Args:
        model_dir: The run's folder.
        model_spec: A hub name or folder (pretrained weights), or a `transformers.T5Config` or `Architecture`
            (random weights). A checkpoint in `model_dir` wins over it. With neither, training starts from t5-small.
        vocabulary: A SentencePiece file, a hub name or a `seqio.Vocabulary`. None means the model's own.
        batch_size: Rows in one optimizer step, or one of Mesh's pairs such as ("tokens_per_batch", 65536).
        sequence_length: An int, or {"inputs": n, "targets": m}. None means 512.
        pack: Whether a row holds as many examples as fit, instead of one.
        learning_rate_schedule: A number, a schedule, or a list of them to multiply. None means the optimizer's own.
        optimizer: `Adafactor`, `AdamW`, `LAMB` or `SGD`, as an object or by name. None means the estimator's own.
        dropout_rate: None means the model's own.
        variable_filter: A regular expression or a predicate. Only parameters whose names match are trained.
        lora: Trains small adapters on a frozen model, by default with AdamW. Checkpoints then hold only those.
        group_by_attribute: Gives each step one value of the examples' `attribute` feature. They take turns equally,
            or with "proportional" by their sizes, or by weights such as {"formal": 2, "casual": 1}.
        estimator: Where to run. None picks the best device present.
        save_checkpoints_steps: Steps between checkpoints. The first and last steps are saved too.
        keep_checkpoint_max: How many of the newest checkpoints to keep. None keeps all.
        seed: Decides the initial weights, the order of the data, dropout and sampling.
        objective: The z-loss and label smoothing, or for an attribute Task a recipe: `Infilling` or `Cycle`.
        text_policy: Whether to refuse text that is cut or lost, and whether to repair the vocabulary.
        validation: Measures the model as it trains, keeps its best checkpoint, and can stop it early.
        callbacks: `Callback` objects, which hear of each step, validation and save, and can stop the run.
    """

    def __init__(
        self,
        model_dir: PathLike,
        model_spec: Any = None,
        *,
        vocabulary: Any = None,
        batch_size: BatchSize = 32,
        sequence_length: SequenceLength = None,
        pack: bool = False,
        learning_rate_schedule: ScheduleSpec | None = None,
        optimizer: Optimizer | str | None = None,
        dropout_rate: float | None = None,
        variable_filter: VariableFilter = None,
        lora: LoRA | None = None,
        group_by_attribute: Grouping = False,
        estimator: Estimator | None = None,
        save_checkpoints_steps: int = 1000,
        keep_checkpoint_max: int | None = None,
        seed: int = 0,
        objective: Objective | None = None,
        text_policy: TextPolicy | None = None,
        validation: Validation | None = None,
        callbacks: Sequence[Callback] = (),
    ):
        self.model_dir = run_folder(model_dir)
        self.estimator = settings.instance_of("estimator", estimator or default_estimator(), Estimator)
        self.sequence_length = sequence_length
        self.batch_size = batch_size
        self.pack = settings.instance_of("pack", pack, bool)
        self.learning_rate_schedule = learning_rate_schedule
        self.lora = LoRA() if lora is None and gin.get_bindings(LoRA) else lora  # Binding a setting asks for it.
        self.optimizer = as_optimizer(
            adapting.default_optimizer(self.estimator, self.lora) if optimizer is None else optimizer
        )
        self.objective = settings.instance_of("objective", objective or Objective(), Objective)
        self._auditor = Auditor(settings.instance_of("text_policy", text_policy or TextPolicy(), TextPolicy))
        self.dropout_rate = dropout_rate
        self.variable_filter = variable_filter
        self.group_by_attribute = group_by_attribute
        self.save_checkpoints_steps = save_checkpoints_steps
        self.keep_checkpoint_max = keep_checkpoint_max
        # Binding one of its settings asks for validation.
        self.validation = Validation() if validation is None and gin.get_bindings(Validation) else validation
        self.callbacks = callbacks
        self._seed = settings.whole_number("seed", seed, minimum=0)
        self._run = RunFolder(self.model_dir)
        self._loader = Loader(self._run, model_spec, vocabulary, self._seed, self.estimator.defers_weights)
        self._gin_bindings = current_bindings()
        self._has_named_device = False
        self._training_job()  # Refuses bad settings now.

    @property
    def batch_size(self) -> int:
        """Rows in one optimizer step."""
        return settings.rows_per_step(self._batch_size, self._lengths, self.estimator.data_parallelism)

    @batch_size.setter
    def batch_size(self, batch_size: BatchSize) -> None:
        settings.rows_per_step(batch_size, self._lengths, self.estimator.data_parallelism)
        self._batch_size = batch_size

    @property
    def sequence_length(self) -> dict[str, int]:
        return dict(self._sequence_length)

    @sequence_length.setter
    def sequence_length(self, sequence_length: SequenceLength) -> None:
        self._sequence_length = settings.feature_lengths(sequence_length)

    @configurable_method
    def check(
        self, mixture_or_task_name: Any, split: str | None = None, max_examples: int | None = 200_000
    ) -> DataReport:
        """Reports how each split of each Task would reach this model, and what is wrong with it. Print the result.

        It loads no weights. Of a split with over `max_examples` rows it reads a sample; None reads them all.
        """
        limit = None if max_examples is None else settings.whole_number("max_examples", max_examples)
        task_sets = _open_splits(mixture_or_task_name, split)
        vocabulary = self._loader.training_vocabulary(task_sets[0].own_vocabulary)
        return DataReport(check_tasks(task_sets, vocabulary, self._rows, limit))

    @configurable_method
    def train(
        self,
        mixture_or_task_name: Any,
        steps: int,
        init_checkpoint: PathLike | None = None,
        split: str = "train",
        *,
        first_step: int = 0,
    ) -> list[Record]:
        """Trains until the run has made `steps` in total, resuming from its latest checkpoint.

        A new run takes from `init_checkpoint` the weights that both have, and starts at `first_step`.

        Returns:
            For each step made: step, loss, learning_rate, examples, tokens and seconds.
        """
        steps = settings.whole_number("steps", steps, minimum=0)
        first_step = settings.whole_number("first_step", first_step, minimum=0)
        tasks = _open_tasks(mixture_or_task_name, split)
        return self._train(tasks, init_checkpoint, first_step, steps, "train")

    @configurable_method
    def finetune(
        self,
        mixture_or_task_name: Any,
        finetune_steps: int,
        pretrained_model_dir: PathLike,
        pretrained_checkpoint_step: Step = -1,
        split: str = "train",
    ) -> list[Record]:
        """Trains for `finetune_steps` past a pretrained model's step. Calling it again resumes. Returns as `train`."""
        finetune_steps = settings.whole_number("finetune_steps", finetune_steps, minimum=0)
        tasks = _open_tasks(mixture_or_task_name, split)
        initial, first_step = (
            pretrained_model_dir,
            self._loader.finetuned_from(pretrained_model_dir, pretrained_checkpoint_step),
        )
        if first_step is None:
            pretrained = locate_checkpoint(pretrained_model_dir, pretrained_checkpoint_step)
            self._loader.check_size(pretrained)
            initial, first_step = hub_name(pretrained_model_dir) or pretrained.folder, pretrained.step
        return self._train(tasks, initial, first_step, first_step + finetune_steps, "finetune")

    @configurable_method
    def eval(
        self,
        mixture_or_task_name: Any,
        checkpoint_steps: CheckpointSteps = -1,
        summary_dir: PathLike | None = None,
        split: str = "validation",
        *,
        beam_size: int = 1,
        temperature: float = 0.0,
        keep_top_k: int = -1,
        top_p: float = 1.0,
        alpha: float = 0.6,
        max_length: int | None = None,
        seed: int | None = None,
        rank_labels: bool | Sequence[str] = False,
        max_examples: int | None = None,
        timeout: float | None = None,
        judges: Judges | None = None,
        strength: float | None = None,
    ) -> list[dict[str, Any]]:
        """Computes each Task's own metrics, and writes its predictions to `summary_dir`.

        Args:
            checkpoint_steps: -1 for the latest, "best", a step or a list (the nearest are used), or "all". None
                evaluates the latest and then waits for new ones, until none has come for `timeout` seconds.
            summary_dir: None means `<model_dir>/<split>_eval`.
            rank_labels: Picks the likeliest of the Task's label words, or of these words, instead of generating.
            max_examples: Uses only the first so many of each Task, or so many of each attribute, evenly spread.
            judges: The models that judge an attribute Task's rewrites. The other options are `predict`'s.

        Returns:
            For each checkpoint and Task: step, task and the metrics.
        """
        options = Decoding(beam_size, temperature, keep_top_k, top_p, alpha, self._cap(max_length))
        limit = None if max_examples is None else settings.whole_number("max_examples", max_examples)
        folder = settings.writable_folder(summary_dir or self.model_dir / f"{split}_eval")
        recorder = EvalRecorder(self.model_dir, folder, split, options, rank_labels, limit)
        evaluation = Evaluation(options, self._sampling_seed(seed), folder, rank_labels, self._team, recorder)
        sources = self._loader.select(checkpoint_steps, timeout)
        tasks = _open_tasks(mixture_or_task_name, split)
        if transfer := transfer_evaluation(tasks, evaluation, limit, judges, strength, recorder.add):
            models = self._load_each(sources, checkpoint_steps, timeout)
            return Results(row for model in models for row in transfer.run(model))
        eval_sets: dict[int, list[EvalSet]] = {}  # By the vocabulary's size, which a repair changes within a run.
        results = Results()
        for model in self._load_each(sources, checkpoint_steps, timeout, tasks.own_vocabulary):
            vocabulary = model.vocabulary
            if vocabulary.size not in eval_sets:
                eval_sets = {
                    vocabulary.size: read_eval_sets(tasks, vocabulary, self.sequence_length, limit, scored=True)
                }
            results += evaluation.run(model, eval_sets[vocabulary.size])
            del model  # Frees these weights before the next are read.
        return results

    @configurable_method
    def predict(
        self,
        input_file: texts.Texts,
        output_file: PathLike | None = None,
        checkpoint_steps: CheckpointSteps = -1,
        beam_size: int = 1,
        temperature: float = 0.0,
        keep_top_k: int = -1,
        *,
        top_p: float = 1.0,
        alpha: float = 0.6,
        max_length: int | None = None,
        seed: int | None = None,
        n_best: int | None = None,
        return_scores: bool = False,
        inputs: int | str | None = None,
        json_lines: bool = False,
        attribute: Attribute | Sequence[Attribute] | None = None,
        strength: float | None = None,
    ) -> list[Any]:
        """Returns one string for each input, in order. It decodes greedily unless asked otherwise.

        Args:
            input_file: A list of texts, or a file with one to a line.
            output_file: Writes `<output_file>-<step>` for each checkpoint. The last one's outputs are returned.
            checkpoint_steps: As for `eval`.
            beam_size: Above 1, searches with Mesh's length penalty, ((5 + length) / 6) ** `alpha`.
            temperature: Above 0, samples, from the `keep_top_k` likeliest tokens and the `top_p` of probability.
            max_length: The most tokens to write, EOS included. None means the targets' sequence length.
            seed: For sampling. None means the model's.
            n_best: Returns a list of so many for each input, best first.
            return_scores: Returns `Prediction(text, score)` in place of each string.
            inputs: Reads `input_file` as a table, and takes this column or template, as `add_task` does.
            json_lines: Writes each output as JSON, so that its tabs and line breaks survive.
            attribute: For a model trained on an attribute Task: what to rewrite toward, or a list with one for each.
            strength: How much such a rewrite may change to get there. None means 1, and 0 copies.
        """
        count = 1 if n_best is None else n_best
        options = Decoding(beam_size, temperature, keep_top_k, top_p, alpha, self._cap(max_length), count)
        input_texts = texts.read_texts(input_file, inputs)
        prefix = None if output_file is None else settings.writable_file(output_file)
        sources = self._loader.select(checkpoint_steps)
        if prefix is None and not (isinstance(sources, list) and len(sources) == 1):
            raise UserError("predict returns one checkpoint's outputs. Choose one step, or give an output_file.")
        outputs = []
        for model in self._load_each(sources, checkpoint_steps):
            predictions = rewriting.predict(model, input_texts, options, self._sampling_seed(seed), attribute, strength)
            outputs = texts.shaped(predictions, as_lists=n_best is not None, with_scores=return_scores)
            if prefix:
                lines = map(texts.as_json if json_lines else texts.as_line, outputs)
                self._team.once(functools.partial(write_lines, Path(f"{prefix}-{model.step}"), lines))
                log.info(f"Wrote {prefix}-{model.step}")
        return outputs

    @configurable_method
    def score(
        self,
        inputs: texts.Texts | None = None,
        targets: texts.Texts | None = None,
        mixture_or_task_name: Any = None,
        mixture_or_task_split: str = "validation",
        scores_file: PathLike | None = None,
        checkpoint_steps: Step = -1,
    ) -> tuple[list[float], list[str]]:
        """Returns `(scores, targets)`, a score being a target's summed log-probability, EOS included.

        Give `inputs` and `targets`, as lists or files, or else a Task. With k times more targets than inputs, each
        input serves k targets in a row. `scores_file` is the prefix of `.scores`, `.targets` and `.lengths` files.
        """
        if (inputs is None, targets is None) != (mixture_or_task_name is not None,) * 2:
            raise UserError("score takes both inputs and targets, or else mixture_or_task_name.")
        prefix = None if scores_file is None else settings.writable_file(scores_file)
        if inputs is not None and targets is not None:
            input_texts, target_texts = texts.paired_texts(inputs, targets)
            model = self._loaded(LiveReader(self._loader, self._team).one(checkpoint_steps))
            examples = model.examples(input_texts, target_texts)
        else:
            tasks = _open_tasks(mixture_or_task_name, mixture_or_task_split)
            model = self._loaded(LiveReader(self._loader, self._team, tasks.own_vocabulary).one(checkpoint_steps))
            eval_sets = read_eval_sets(tasks, model.vocabulary, self.sequence_length)
            examples = [example for data in eval_sets for example in data.examples]
            target_texts = [text for data in eval_sets for text in data.texts("targets")]
            for data in eval_sets:
                audit(model, data)
        scores = model.score(examples)
        if prefix:
            lengths = [len(example.targets) for example in examples]
            self._team.once(functools.partial(texts.write_scores, prefix, scores, target_texts, lengths))
        return scores, target_texts

    @configurable_method
    def export(
        self,
        export_dir: PathLike | None = None,
        checkpoint_step: Step = -1,
        *,
        adapter: bool = False,
        beam_size: int = 1,
        temperature: float = 0.0,
        keep_top_k: int = -1,
        top_p: float = 1.0,
        alpha: float = 0.6,
        max_length: int | None = None,
    ) -> str:
        """Writes a folder that Transformers loads, by default `<model_dir>/export-<step>`, and returns its path.

        It gets a model card. The decoding options are `predict`'s, and become the defaults of `generate`.
        LoRA's adapters are merged into the weights, or with `adapter`, written alone for PEFT.
        """
        options = Decoding(beam_size, temperature, keep_top_k, top_p, alpha, self._cap(max_length))
        reader = LiveReader(self._loader, self._team)
        source, state, attachments, vocabulary, network = reader.one(checkpoint_step, exact=True)
        folder = settings.local_path(export_dir or self.model_dir / f"export-{step_of(source)}")
        base = peft_base(network, source) if settings.instance_of("adapter", adapter, bool) else None
        spec, kind = self._loader.model_spec, LORA if adapter else network.architecture.kind
        parts = (network, vocabulary, self._lengths.inputs, options, attachments, base)
        self._team.once(lambda: export_model(folder, *parts), patient=True)
        card = functools.partial(model_card, source, state, spec, folder, options, kind)
        self._team.once(lambda: write_card(folder, card()), patient=True)
        return os.fspath(folder)

    def plot(self, output_file: PathLike | None = None) -> Figure:
        """Draws the run's losses and metrics so far. `output_file` is a .png, .svg or .pdf to write as well."""
        from ipu_t5.reports.charts import plot  # Loads matplotlib.

        return plot(self.model_dir, output_file)

    @configurable_method
    def plan(self) -> str:
        """Returns how training would be spread over IPUs or processes. It needs neither an IPU nor poptorch."""
        return str(self.estimator.plan(self._training_job().workload(self._starting_network()), self.optimizer))

    @configurable_method
    def compile(self, beam_size: int = 1, max_length: int | None = None) -> None:
        """Fills the IPU estimator's executable cache for training, scoring and decoding. It needs no IPU."""
        network, options = self._starting_network(), Decoding(beam_size, max_length=self._cap(max_length))
        self.estimator.compile(self._training_job().workload(network), self.optimizer, network, self._lengths, options)

    def _starting_network(self) -> T5:
        network = self._loader.network(self._loader.training_weights(), self.dropout_rate)
        return with_lora(as_planned(self.objective, network), self.lora)

    def _train(
        self, tasks: TaskSet, initial: PathLike | None, first_step: int, last_step: int, method: str
    ) -> list[Record]:
        job = self._training_job()
        with job.claimed():
            latest = self._loader.latest()
            reached = latest.step if latest else first_step
            self._team.agree("the steps to train", (reached, last_step), "Give them one model_dir, on a shared disk.")
            owes_validation = latest and self.validation and OWED in latest.state()
            if reached > last_step or (reached == last_step and not owes_validation):
                log.warning(
                    f"Nothing to do: {self.model_dir} is at step {reached}, and this call trains up to step "
                    f"{last_step}. Ask for more steps in total, or use a new model_dir."
                )
                return []
            settings.writable_folder(self.model_dir)
            start = self._loader.start(initial, first_step, tasks.own_vocabulary, self.dropout_rate)
            start = with_repaired_vocabulary(start, tasks, job.rows, self._auditor.policy, self.lora, self._seed)
            job, start = with_recipe(job, tasks, start)
            start = adapting.adapted(start, self.lora, self.optimizer, self._seed)
            self._name_device()
            record = WriteRecord(self.model_dir, self._recorded_settings(start), tasks, start.origin, method)
            history = recorded(job, tasks, start, self.learning_rate_schedule).train(tasks, start, last_step, record)
            if history:
                self._loader.keep(self._run.exactly(-1), start.network)
        return Results(history)

    def _training_job(self) -> TrainingJob:
        rate, keep = self.learning_rate_schedule, self.keep_checkpoint_max
        if self.dropout_rate is not None:
            settings.real_number("dropout_rate", self.dropout_rate, below=1)
        if self.validation is not None:
            settings.instance_of("validation", self.validation, Validation)
        as_predicate(self.variable_filter)
        if self.lora is not None:
            settings.instance_of("lora", self.lora, LoRA)
        self.optimizer = as_optimizer(self.optimizer)
        return TrainingJob(
            run=self._run,
            estimator=self.estimator,
            rows=self._rows,
            objective=self.objective,
            optimizer=self.optimizer,
            schedule=as_schedule(self.optimizer.default_learning_rate if rate is None else rate),
            variable_filter=self.variable_filter,
            save_every=settings.whole_number("save_checkpoints_steps", self.save_checkpoints_steps),
            keep=None if keep is None else settings.whole_number("keep_checkpoint_max", keep),
            seed=self._seed,
            auditor=self._auditor,
            grouping=checked_grouping(self.group_by_attribute),
            callbacks=checked_callbacks(self.callbacks),
            validation=self.validation,
        )

    def _recorded_settings(self, start: Start) -> dict[str, Any]:
        spec = start.origin.get("model_spec")
        as_they_are = (
            *("batch_size", "sequence_length", "pack", "learning_rate_schedule", "optimizer", "objective"),
            *("variable_filter", "group_by_attribute", "save_checkpoints_steps", "keep_checkpoint_max"),
        )
        return {
            "model_dir": self.model_dir,
            "model_spec": Architecture(**spec) if isinstance(spec, dict) else spec,
            "vocabulary": self._loader.vocabulary_name() or start.origin.get("vocabulary"),
            **{name: getattr(self, name) for name in as_they_are},
            "estimator": self.estimator.for_the_record(),
            "dropout_rate": start.network.architecture.dropout_rate,
            "seed": self._seed,
            "text_policy": self._auditor.policy,
            **({"lora": self.lora} if self.lora else {}),
            **({"validation": self.validation} if self.validation else {}),
        }

    def _load_each(
        self,
        sources: Iterable[Weights],
        steps: CheckpointSteps,
        timeout: float | None = None,
        of_task: TaskVocabulary = lambda: None,
    ) -> Iterator[LoadedModel]:
        """`sources` are the selection for `steps`."""
        reader = LiveReader(self._loader, self._team, of_task)
        return map(self._loaded, reader.each(sources, lambda: self._loader.select(steps, timeout)))

    def _loaded(self, contents: Contents) -> LoadedModel:
        source, _, attachments, vocabulary, network = contents
        self._name_device()
        predictor = self.estimator.predictor(network, self._lengths)
        return LoadedModel(step_of(source), predictor, vocabulary, self._lengths, self._auditor, attachments)

    def _name_device(self) -> None:
        if not self._has_named_device:
            log.info(f"Running on {self.estimator.describe()}.")
            self._has_named_device = True

    @property
    def _team(self) -> Team:
        return self.estimator.team()

    @property
    def _lengths(self) -> Lengths:
        return Lengths(self._sequence_length["inputs"], self._sequence_length["targets"])

    @property
    def _rows(self) -> Rows:
        return Rows(self.batch_size, self.sequence_length, self.pack)

    def _cap(self, max_length: int | None) -> int:
        return self._lengths.targets if max_length is None else max_length

    def _sampling_seed(self, seed: int | None) -> int:
        return self._seed if seed is None else settings.whole_number("seed", seed, minimum=0)


def _open_tasks(mixture_or_task: Any, split: str) -> TaskSet:
    return _open_splits(mixture_or_task, str(split))[0]


def _open_splits(mixture_or_task: Any, split: str | None) -> list[TaskSet]:
    """None means every split."""
    from ipu_t5 import tasks  # These load seqio.
    from ipu_t5.data.task_set import TaskSet, find_provider

    tasks.register()
    splits = sorted(find_provider(mixture_or_task).splits) if split is None else [split]
    return [TaskSet(mixture_or_task, name, quiet=split is None) for name in splits]
