"""Stands in for `t5.models.mtf_model`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Sequence, TypeVar

import gin

from ipu_t5.checkpoints.gin_parser import Binding
from ipu_t5.checkpoints.initial_weights import began_from
from ipu_t5.checkpoints.manager import CheckpointManager, CheckpointSteps, Step
from ipu_t5.checkpoints.mesh.checkpoint import run_folder
from ipu_t5.checkpoints.prune_lock import pause_pruning
from ipu_t5.compat.mesh import gin_bridge, training
from ipu_t5.compat.mesh.config import IGNORED_DEVICES, MeshConfig, is_unknown
from ipu_t5.compat.mesh.gin_reader import GinReader, merge_bindings
from ipu_t5.compat.mesh.inference import Inference
from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.released_models import is_in_cloud, log_once, released_model
from ipu_t5.config.registry import default_estimator
from ipu_t5.core.checks import PathLike, check_int, checks_arguments
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchSize, Lengths, SequenceLength, feature_lengths, rows_per_step
from ipu_t5.core.logging import log
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.group_by_attribute import Grouping, check_grouping
from ipu_t5.inference.inputs import Texts
from ipu_t5.optim.optimizers import Optimizer
from ipu_t5.schedules import ScheduleSpec
from ipu_t5.training.objective import VariableFilter
from ipu_t5.training.open_tasks import TaskOrName

__all__ = ["MtfModel"]
__getattr__ = module_getattr(__name__)

T = TypeVar("T")

_LAYOUT_RULES = "ensemble:ensemble,batch:batch,d_ff:model,heads:model,vocab:model,experts:batch"


@gin.configurable(module="t5.models.mtf_model")
class MtfModel:
    """The T5 library's model class, on `ipu_t5.Model`. docs/migrating.md says where the two differ.

    Args:
        model_dir: A run's folder, which may be Mesh's, or a released model's gs://t5-data path.
        tpu: Ignored, as are `tpu_job_name`, `tpu_zone`, `gcp_project`, `tpu_topology`, `model_parallelism`,
            `layout_rules`, `mesh_shape`, `mesh_devices`, `autostack` and `iterations_per_loop`.
        batch_size: Rows in one optimizer step, or a pair such as ("tokens_per_batch", 65536).
        sequence_length: An int, or {"inputs": n, "targets": m}. None means 512.
        model_type: Only "bitransformer" is supported.
        learning_rate_schedule: A number, a function of the step, or a list to multiply. None means Noam's.
        keep_checkpoint_max: How many of the newest checkpoints to keep. None keeps all.
        save_checkpoints_steps: Steps between checkpoints.
        optimizer: One of ipu_t5's. None means Adafactor.
        predict_fn: Must be None, as must `ensemble_inputs`.
        variable_filter: A regular expression or a predicate, on Mesh's names of the variables to train.
        extra_gin_bindings: Bindings that win over gin's own and the model folder's.
        group_by_attribute: As in CAE-T5, gives each step one value of the `attribute` feature. See `ipu_t5.Model`.
    """

    def __init__(
        self,
        model_dir: PathLike,
        tpu: str | None,
        tpu_job_name: str | None = None,
        tpu_zone: str | None = None,
        gcp_project: str | None = None,
        tpu_topology: str | None = "v2-8",
        model_parallelism: int = 8,
        batch_size: BatchSize = ("sequences_per_batch", 1),
        sequence_length: SequenceLength = None,
        model_type: str = "bitransformer",
        layout_rules: str = _LAYOUT_RULES,
        mesh_shape: Any = None,
        mesh_devices: Sequence[str] | None = None,
        autostack: bool = True,
        learning_rate_schedule: ScheduleSpec | None = None,
        keep_checkpoint_max: int | None = None,
        save_checkpoints_steps: int = 5000,
        optimizer: Optimizer | str | None = None,
        predict_fn: Any = None,
        variable_filter: VariableFilter = None,
        ensemble_inputs: int | None = None,
        iterations_per_loop: int = 100,
        extra_gin_bindings: Sequence[str] | str | None = None,
        group_by_attribute: Grouping = False,
    ):
        devices = [tpu, tpu_job_name, tpu_zone, gcp_project, mesh_shape, mesh_devices]
        if any(devices) or (tpu_topology, model_parallelism) != ("v2-8", 8):
            log_once(IGNORED_DEVICES)
        if predict_fn is not None:
            raise UserError("predict_fn builds a Mesh graph, which ipu_t5 can't run. Leave it out.")
        self._model_dir = model_dir if released_model(model_dir) else run_folder(model_dir)
        self._settings: dict[str, Any] = {
            "sequence_length": feature_lengths(sequence_length),
            "model_type": model_type,
            "learning_rate_schedule": learning_rate_schedule,
            "keep_checkpoint_max": keep_checkpoint_max,
            "save_checkpoints_steps": save_checkpoints_steps,
            "optimizer": optimizer,
            "variable_filter": variable_filter,
            "ensemble_inputs": ensemble_inputs,
        }
        self.batch_size = batch_size
        self.group_by_attribute = check_grouping(group_by_attribute)
        lines = [extra_gin_bindings] if isinstance(extra_gin_bindings, str) else extra_gin_bindings or ()
        self._extra = [binding for line in lines for binding in GinReader().text(line, "extra_gin_bindings")]
        self._config(None)  # Refuses bad settings now.

    @property
    def batch_size(self) -> BatchSize:
        """Rows in one optimizer step."""
        return self._settings["batch_size"]

    @batch_size.setter
    def batch_size(self, batch_size: BatchSize) -> None:
        lengths = Lengths(*(self._settings["sequence_length"][name] for name in Lengths._fields))
        self._settings["batch_size"] = rows_per_step(batch_size, lengths, default_estimator().data_parallelism)

    @checks_arguments()
    def train(
        self,
        mixture_or_task_name: TaskOrName,
        steps: int,
        init_checkpoint: PathLike | None = None,
        split: str = "train",
    ) -> None:
        """Trains, resuming from the latest checkpoint.

        Args:
            mixture_or_task_name: A seqio Task or Mixture, or its name.
            steps: The total to reach, counting those of `init_checkpoint`.
            init_checkpoint: What a new run starts from.
            split: The one to train on.
        """
        self._train(None, mixture_or_task_name, steps, init_checkpoint, split)

    @checks_arguments()
    def finetune(
        self,
        mixture_or_task_name: TaskOrName,
        finetune_steps: int,
        pretrained_model_dir: PathLike,
        pretrained_checkpoint_step: Step = -1,
        split: str = "train",
    ) -> None:
        """Trains on from a pretrained model, with its gin settings. Calling it again resumes.

        Args:
            mixture_or_task_name: A seqio Task or Mixture, or its name.
            finetune_steps: The steps to add.
            pretrained_model_dir: A model's folder, or a released model's path.
            pretrained_checkpoint_step: One of its steps, or -1 for the latest.
            split: The one to train on.
        """
        check_int("finetune_steps", finetune_steps, minimum=0)
        latest = CheckpointManager(self._own_folder()).latest()
        origin = latest.state().get("origin", {}) if latest else {}
        is_released = is_in_cloud(pretrained_model_dir)
        # A resumed run's pretrained model may have moved on, or gone.
        if not is_released and began_from(origin, pretrained_model_dir, pretrained_checkpoint_step):
            self._train(self._model_dir, mixture_or_task_name, origin["first_step"] + finetune_steps, None, split)
            return
        with pause_pruning(pretrained_model_dir):
            checkpoint, first_step = training.resolve_checkpoint(pretrained_model_dir, pretrained_checkpoint_step)
            initial = pretrained_model_dir if is_released else checkpoint
            self._train(pretrained_model_dir, mixture_or_task_name, first_step + finetune_steps, initial, split)

    @checks_arguments()
    def eval(
        self,
        mixture_or_task_name: TaskOrName,
        checkpoint_steps: CheckpointSteps = None,
        summary_dir: PathLike | None = None,
        split: str = "validation",
        eval_with_score: bool = False,
        compute_sequence_length: bool = True,
    ) -> None:
        """Logs each Task's metrics, and writes them and the predictions to `summary_dir`.

        Args:
            mixture_or_task_name: A seqio Task or Mixture, or its name.
            checkpoint_steps: A step or the nearest saved, a list of those, -1 for the latest, or "all".
                None evaluates the latest and then waits for new ones, until interrupted.
            summary_dir: None means `<model_dir>/<split>_eval`.
            split: The one to evaluate on.
            eval_with_score: Gives the metrics the targets' log-likelihoods, in place of generated text.
            compute_sequence_length: Raises the lengths until no example is cut.
        """
        arguments = checkpoint_steps, summary_dir, split, eval_with_score, compute_sequence_length
        self._infer(Inference.eval, mixture_or_task_name, *arguments)

    @checks_arguments()
    def predict(
        self,
        input_file: PathLike,
        output_file: PathLike,
        checkpoint_steps: CheckpointSteps = -1,
        beam_size: int = 1,
        temperature: float = 1.0,
        keep_top_k: int = -1,
        vocabulary: seqio.Vocabulary | None = None,
    ) -> None:
        """Writes an output for each line of a file.

        Args:
            input_file: A file with one text to a line.
            output_file: Writes `<output_file>-<step>` for each checkpoint.
            checkpoint_steps: A step or the nearest saved, a list of those, -1 for the latest, or "all".
            beam_size: Above 1, uses beam search, which needs a `temperature` of 0.
            temperature: Above 0, as by default, samples.
            keep_top_k: Samples from so many of the likeliest tokens. -1 means all.
            vocabulary: A `seqio.Vocabulary`. None means the model's own, or for Mesh's checkpoints their Task's.
        """
        decoding = {"beam_size": beam_size, "temperature": temperature, "keep_top_k": keep_top_k}
        self._infer(Inference.predict, input_file, output_file, checkpoint_steps, vocabulary, **decoding)

    @checks_arguments()
    def score(
        self,
        inputs: Texts | None = None,
        targets: Texts | None = None,
        mixture_or_task_name: TaskOrName | None = None,
        mixture_or_task_split: str | None = None,
        scores_file: PathLike | None = None,
        checkpoint_steps: CheckpointSteps = -1,
        vocabulary: seqio.Vocabulary | None = None,
    ) -> tuple[list[float], list[str]]:
        """Returns `(scores, targets)`, a score being a target's log-probability.

        Args:
            inputs: A list of texts or a file. Give these and `targets`, or else a Task.
            targets: Likewise.
            mixture_or_task_name: A seqio Task or Mixture, or its name.
            mixture_or_task_split: Its split. None means "validation".
            scores_file: Writes `<scores_file>.scores`, `.targets` and `.lengths`.
            checkpoint_steps: One step, or -1 for the latest.
            vocabulary: A `seqio.Vocabulary`. None means the model's own, or for Mesh's checkpoints their Task's.
        """
        task = mixture_or_task_name, mixture_or_task_split
        return self._infer(Inference.score, inputs, targets, *task, scores_file, checkpoint_steps, vocabulary)

    @checks_arguments()
    def export(
        self,
        export_dir: PathLike | None = None,
        checkpoint_step: Step = -1,
        beam_size: int = 1,
        temperature: float = 1.0,
        keep_top_k: int = -1,
        vocabulary: seqio.Vocabulary | None = None,
        eval_with_score: bool = False,
        overwrite: bool = False,
    ) -> str:
        """Writes a Transformers folder, which can decode in any way and score too, and returns its path.

        Args:
            export_dir: None means `<model_dir>/export-<step>`.
            checkpoint_step: One step, or -1 for the latest.
            beam_size: Ignored, as are `temperature`, `keep_top_k` and `eval_with_score`.
            vocabulary: A `seqio.Vocabulary`. None means the model's own, or for Mesh's checkpoints their Task's.
            overwrite: As for `Model.export`.
        """
        return self._infer(Inference.export, export_dir, checkpoint_step, vocabulary, overwrite)

    def _train(
        self, settings_folder: PathLike | None, task: TaskOrName, steps: int, initial: PathLike | None, split: str
    ) -> None:
        name = Binding("", "MIXTURE_NAME", "", getattr(task, "name", task), "MtfModel")
        config = self._config(settings_folder, name, underneath=None if settings_folder else self._own_folder())
        with config.applied(training=True):
            training.train(config, self._own_folder(), task, steps, initial, split, grouping=self.group_by_attribute)

    def _infer(self, job: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        config = self._config(self._model_dir)
        with config.applied(training=False):
            return job(Inference(config, self._model_dir), *arguments, **keywords)

    def _own_folder(self) -> Path:
        if is_in_cloud(self._model_dir):
            raise UserError(f"Can't train in {self._model_dir}. Use a local model_dir, and finetune from this one.")
        return Path(self._model_dir)

    def _config(self, folder: PathLike | None, *last: Binding, underneath: Path | None = None) -> MeshConfig:
        """The merged bindings. Later ones win: `underneath`'s, gin's, `folder`'s, the extra ones, the arguments."""
        bindings = [*_saved_in(underneath), *gin_bridge.users_bindings(), *_saved_in(folder), *self._extra]
        for binding in self._extra:
            if binding.name == "run":
                log_once(f"{binding} doesn't affect MtfModel, which goes by its own arguments.")
        own = [Binding("", "run", name, value, "MtfModel") for name, value in self._settings.items()]
        return MeshConfig(merge_bindings([binding for binding in bindings if binding.name != "run"], own, last))


def _saved_in(folder: PathLike | None) -> list[Binding]:
    """The bindings in a model folder's gin file that apply here."""
    saved = GinReader().folder(folder) if folder else []
    if unknown := sorted({binding.key for binding in saved if is_unknown(binding)}):
        log.warning(f"Skipping {', '.join(unknown)} in {folder}: nothing here defines what they name.")
    # A folder's file mustn't tie this model to the devices that trained it.
    saved = [each for each in saved if not (each.argument and gin_bridge.is_native(each.selector))]
    return [each for each in saved if not is_unknown(each) and each.name != "MtfModel"]
