"""Stands in for `t5.models.mtf_model`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import gin

from ipu_t5.checkpoints.gin_parser import Binding
from ipu_t5.checkpoints.manager import CheckpointManager, CheckpointSteps, Step
from ipu_t5.checkpoints.mesh.checkpoint import run_folder
from ipu_t5.checkpoints.origin import began_from
from ipu_t5.compat.mesh import live_gin, training
from ipu_t5.compat.mesh.config import IGNORED_DEVICES, MeshConfig, is_unknown
from ipu_t5.compat.mesh.files import GinReader, layered
from ipu_t5.compat.mesh.inference import Inference
from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.released import is_in_cloud, note, released_model
from ipu_t5.config.registry import default_estimator
from ipu_t5.core.checks import PathLike, check_int
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchSize, Lengths, SequenceLength, feature_lengths, rows_per_step
from ipu_t5.core.logging import log

__all__ = ["MtfModel"]
__getattr__ = module_getattr(__name__)

_LAYOUT_RULES = "ensemble:ensemble,batch:batch,d_ff:model,heads:model,vocab:model,experts:batch"


@gin.configurable(module="t5.models.mtf_model")
class MtfModel:
    """The T5 library's model class, on `ipu_t5.Model`. docs/migrating.md says where the two differ."""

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
        learning_rate_schedule: Any = None,
        keep_checkpoint_max: int | None = None,
        save_checkpoints_steps: int = 5000,
        optimizer: Any = None,
        predict_fn: Any = None,
        variable_filter: Any = None,
        ensemble_inputs: int | None = None,
        iterations_per_loop: int = 100,
        extra_gin_bindings: Sequence[str] | str | None = None,
    ):
        devices = [tpu, tpu_job_name, tpu_zone, gcp_project, mesh_shape, mesh_devices]
        if any(devices) or (tpu_topology, model_parallelism) != ("v2-8", 8):
            note(IGNORED_DEVICES)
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
        lines = [extra_gin_bindings] if isinstance(extra_gin_bindings, str) else extra_gin_bindings or ()
        self._extra = [binding for line in lines for binding in GinReader().text(line, "extra_gin_bindings")]
        self._config(None)  # Refuses bad settings now.

    @property
    def batch_size(self) -> Any:
        """Rows in one optimizer step."""
        return self._settings["batch_size"]

    @batch_size.setter
    def batch_size(self, batch_size: BatchSize) -> None:
        lengths = Lengths(*(self._settings["sequence_length"][name] for name in Lengths._fields))
        self._settings["batch_size"] = rows_per_step(batch_size, lengths, default_estimator().data_parallelism)

    def train(
        self, mixture_or_task_name: Any, steps: int, init_checkpoint: PathLike | None = None, split: str = "train"
    ) -> None:
        """`steps` is the total to reach, counting those of `init_checkpoint`."""
        self._train(None, mixture_or_task_name, steps, init_checkpoint, split)

    def finetune(
        self,
        mixture_or_task_name: Any,
        finetune_steps: int,
        pretrained_model_dir: PathLike,
        pretrained_checkpoint_step: Step = -1,
        split: str = "train",
    ) -> None:
        check_int("finetune_steps", finetune_steps, minimum=0)
        latest, initial, first_step = CheckpointManager(self._own_folder()).latest(), None, None
        origin = latest.state().get("origin", {}) if latest else {}
        # A resumed run's pretrained model may have moved on, or gone.
        if not is_in_cloud(pretrained_model_dir) and began_from(
            origin, pretrained_model_dir, pretrained_checkpoint_step
        ):
            first_step = origin["first_step"]
        if first_step is None:
            initial, first_step = training.with_its_step(pretrained_model_dir, pretrained_checkpoint_step)
        initial = pretrained_model_dir if is_in_cloud(pretrained_model_dir) else initial
        folder = pretrained_model_dir if initial else self._model_dir
        self._train(folder, mixture_or_task_name, first_step + finetune_steps, initial, split)

    def eval(
        self,
        mixture_or_task_name: Any,
        checkpoint_steps: CheckpointSteps = None,
        summary_dir: PathLike | None = None,
        split: str = "validation",
        eval_with_score: bool = False,
        compute_sequence_length: bool = True,
    ) -> None:
        """With no `checkpoint_steps`, it evaluates the latest and then waits for new ones, until interrupted."""
        arguments = checkpoint_steps, summary_dir, split, eval_with_score, compute_sequence_length
        self._infer(Inference.eval, mixture_or_task_name, *arguments)

    def predict(
        self,
        input_file: PathLike,
        output_file: PathLike,
        checkpoint_steps: CheckpointSteps = -1,
        beam_size: int = 1,
        temperature: float = 1.0,
        keep_top_k: int = -1,
        vocabulary: Any = None,
    ) -> None:
        """Writes `<output_file>-<step>`. It samples, unless `temperature` is 0."""
        decoding = {"beam_size": beam_size, "temperature": temperature, "keep_top_k": keep_top_k}
        self._infer(Inference.predict, input_file, output_file, checkpoint_steps, vocabulary, **decoding)

    def score(
        self,
        inputs: Any = None,
        targets: Any = None,
        mixture_or_task_name: Any = None,
        mixture_or_task_split: str | None = None,
        scores_file: PathLike | None = None,
        checkpoint_steps: CheckpointSteps = -1,
        vocabulary: Any = None,
    ) -> tuple[list[float], list[str]]:
        task = mixture_or_task_name, mixture_or_task_split
        return self._infer(Inference.score, inputs, targets, *task, scores_file, checkpoint_steps, vocabulary)

    def export(
        self,
        export_dir: PathLike | None = None,
        checkpoint_step: Step = -1,
        beam_size: int = 1,
        temperature: float = 1.0,
        keep_top_k: int = -1,
        vocabulary: Any = None,
        eval_with_score: bool = False,
    ) -> str:
        """Writes a Transformers folder, which can decode in any way and score too, and returns its path."""
        return self._infer(Inference.export, export_dir, checkpoint_step, vocabulary)

    def _train(self, settings_folder: Any, task: Any, steps: int, initial: Any, split: str) -> None:
        name = Binding("", "MIXTURE_NAME", "", getattr(task, "name", task), "MtfModel")
        config = self._config(settings_folder, name, underneath=None if settings_folder else self._own_folder())
        with config.in_force(training=True):
            training.train(config, self._own_folder(), task, steps, initial, split)

    def _infer(self, job: Any, *arguments: Any, **keywords: Any) -> Any:
        config = self._config(self._model_dir)
        with config.in_force(training=False):
            return job(Inference(config, self._model_dir), *arguments, **keywords)

    def _own_folder(self) -> Path:
        if is_in_cloud(self._model_dir):
            raise UserError(f"Can't train in {self._model_dir}. Use a local model_dir, and finetune from this one.")
        return Path(self._model_dir)

    def _config(self, folder: Any, *last: Binding, underneath: Path | None = None) -> MeshConfig:
        """In rising order: `underneath`'s file, gin's own state, `folder`'s file, the extra bindings, the arguments."""
        bindings = [*_saved_in(underneath), *live_gin.snapshot(), *_saved_in(folder), *self._extra]
        for binding in self._extra:
            if binding.name == "run":
                note(f"{binding} doesn't affect MtfModel, which goes by its own arguments.")
        own = [Binding("", "run", name, value, "MtfModel") for name, value in self._settings.items()]
        return MeshConfig(layered([binding for binding in bindings if binding.name != "run"], own, last))


def _saved_in(folder: Any) -> list[Binding]:
    saved = GinReader().folder(folder) if folder else []
    if unknown := sorted({binding.key for binding in saved if is_unknown(binding)}):
        log.warning(f"Skipping {', '.join(unknown)} in {folder}: nothing here defines what they name.")
    # A folder's file mustn't tie this model to the devices that trained it.
    saved = [each for each in saved if not (each.argument and live_gin.is_native(each.selector))]
    return [each for each in saved if not is_unknown(each) and each.name != "MtfModel"]
