"""Stands in for `t5.models.hf_model`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import secrets
import tempfile
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import torch

from ipu_t5.checkpoints import tokenizer_files, weights
from ipu_t5.checkpoints.hub_checkpoint import pinned_hub_name
from ipu_t5.checkpoints.locate import hub_name, locate_checkpoint
from ipu_t5.checkpoints.manager import BEST, PROVISIONAL, Checkpoint, CheckpointManager, Step
from ipu_t5.checkpoints.prune_lock import pause_pruning
from ipu_t5.checkpoints.run_lock import locked
from ipu_t5.checkpoints.weight_sources import WeightSource, architecture_of
from ipu_t5.compat import editable_model
from ipu_t5.compat.mesh.config import text_policy
from ipu_t5.compat.mesh.inference import lengths_that_fit, report_metrics
from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.torch_optimizers import FromFactory
from ipu_t5.core.checks import (
    PathLike,
    check_int,
    check_not_input,
    check_type,
    check_writable_file,
    check_writable_folder,
    checks_arguments,
    local_path,
)
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.json_files import write_json
from ipu_t5.core.lengths import DEFAULT_LENGTH, MAX_GIVEN_LENGTH
from ipu_t5.core.logging import log
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.text_files import read_lines, write_lines
from ipu_t5.data.vocabularies import ModelsOwnVocabulary
from ipu_t5.decoding.options import MAX_BEAMS
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.evaluation.evaluator import summary_folder_name
from ipu_t5.inference.loading import ModelLoader, ModelSpec
from ipu_t5.model import Model
from ipu_t5.models.architecture import Architecture
from ipu_t5.training.objective import Objective
from ipu_t5.training.open_tasks import TaskOrName, open_tasks

__all__ = ["HfPyTorchModel"]
__getattr__ = module_getattr(__name__)

_NAME = re.compile(r"model-(\d+)\.checkpoint")
_GENERATE_LIMITS = {
    "max_length": (2, MAX_GIVEN_LENGTH),
    "max_new_tokens": (1, MAX_GIVEN_LENGTH),
    "num_beams": (1, MAX_BEAMS),
    "top_k": (0,),
}


class HfPyTorchModel:
    """The T5 library's PyTorch class, on `ipu_t5.Model`. docs/migrating.md says where the two differ.

    Args:
        model_spec: A hub name or folder, or a `transformers.T5Config` for random weights.
        model_dir: The folder for checkpoints. Its latest is loaded, if it has any.
        device: Where to run.
    """

    def __init__(self, model_spec: ModelSpec, model_dir: PathLike, device: torch.device | str):
        self._folder = local_path(model_dir).absolute()
        self._given_spec = ModelLoader(CheckpointManager(self._folder), model_spec, None, 0).model_spec
        self._estimator = TorchEstimator(str(device))
        self._scratch = tempfile.TemporaryDirectory()
        self._loaded: Checkpoint | None = None  # None stands for the model_spec's weights.
        self._editable: editable_model.EditableModel | None = None
        self.load_latest_checkpoint()

    @property
    def step(self) -> int:
        """The step of the current weights."""
        return self._loaded.step if self._loaded else 0

    @property
    def model(self) -> torch.nn.Module:
        """The current weights, as a Transformers model. Later calls use those that a script changes or freezes."""
        self._editable = self._editable or editable_model.EditableModel(self._weights(), self._estimator.device)
        return self._editable.module

    def to_tensor(self, data: Any) -> torch.Tensor:
        """`data` as a tensor of token ids, on the model's device."""
        return torch.as_tensor(data, dtype=torch.long, device=self._estimator.device)

    def save_checkpoint(self, step: int) -> None:
        """Saves the current weights under `step`. It never replaces other weights."""
        self._sync_edits()
        network = editable_model.load_network(self._weights())
        if check_int("step", step, minimum=0) not in self.get_all_checkpoint_steps():
            with locked(check_writable_folder(self._folder)), CheckpointManager(self._folder).writing(
                step, {}
            ) as folder:
                editable_model.write_checkpoint(folder, network, self._weights())
            self._link_checkpoints()
        elif not editable_model.has_weights(
            network, editable_model.load_network(self._find(step, self._folder)).state_dict()
        ):
            raise UserError(f"{self._folder} already has other weights at step {step}. Save under another step.")
        if step == self.step:
            self._loaded = self._find(step, self._folder)

    def get_all_checkpoint_steps(self, model_dir: PathLike | None = None) -> list[int]:
        """The saved steps in `model_dir`, by default the model's own, in order."""
        folder = local_path(model_dir or self._folder)
        pickles = (_NAME.fullmatch(path.name) for path in folder.glob("model-*.checkpoint") if path.is_file())
        return sorted(
            {*(int(match[1]) for match in pickles if match), *(c.step for c in CheckpointManager(folder).checkpoints())}
        )

    def get_latest_checkpoint_step(self, model_dir: PathLike | None = None) -> int | None:
        """The last saved step in `model_dir`, by default the model's own, or None."""
        return max(self.get_all_checkpoint_steps(model_dir), default=None)

    def load_checkpoint(self, step: Step, model_dir: PathLike | None = None) -> None:
        """Takes the weights of `step` in `model_dir`, by default the model's own. -1 means the latest."""
        folder = local_path(model_dir or self._folder)
        with pause_pruning(folder):
            checkpoint = self._find(step, folder)
            self._load(self._private_copy(checkpoint) if self._may_be_pruned(checkpoint) else checkpoint)

    def load_latest_checkpoint(self) -> None:
        """Takes the weights of the model's latest checkpoint, if it has any."""
        if (step := self.get_latest_checkpoint_step()) is not None:
            self.load_checkpoint(step)
            if self._loaded and self._loaded.is_untrained_start():  # No refusal: a script may evaluate, and then train.
                log.warning(f"{self._folder} has saved only its starting weights, so the model is as yet untrained.")

    @checks_arguments()
    def train(
        self,
        mixture_or_task_name: TaskOrName,
        steps: int,
        save_steps: int,
        sequence_length: Mapping[str, int],
        split: str,
        batch_size: int,
        optimizer: Callable[..., torch.optim.Optimizer],
        learning_rate_scheduler: Callable[..., torch.optim.lr_scheduler.LRScheduler] | None = None,
    ) -> None:
        """Trains on from the current weights.

        Args:
            mixture_or_task_name: A seqio Task or Mixture, or its name.
            steps: The steps to add.
            save_steps: Steps between checkpoints.
            sequence_length: {"inputs": n, "targets": m}.
            split: The one to train on.
            batch_size: Rows in one optimizer step.
            optimizer: Makes a torch optimizer from the parameters.
            learning_rate_scheduler: Makes a torch scheduler from that optimizer.
        """
        self._sync_edits()
        first = self.step
        latest = CheckpointManager(self._folder).latest()
        if latest and latest != self._loaded:
            raise UserError(
                f"{self._folder} already has other weights, at step {latest.step}. "
                "To go on from them, call load_latest_checkpoint(). To go on from the current weights, first "
                f"call save_checkpoint({latest.step + 1}), or use a new model_dir."
            )
        if latest:
            latest.verified(to_resume=True)  # `Model` would go back to an earlier one, and these steps count from it.
        factories = FromFactory(optimizer, learning_rate_scheduler)
        rates = factories.rates(check_int("steps", steps, minimum=0))
        model = Model(
            self._folder,
            None if self._loaded else self._spec,
            batch_size=batch_size,
            sequence_length=sequence_length,
            learning_rate_schedule=lambda step: rates[step - first],
            optimizer=factories,
            variable_filter=self._editable.variable_filter() if self._editable else None,
            estimator=self._estimator,
            save_checkpoints_steps=save_steps,
            objective=Objective(z_loss=0),
            pack=False,
            text_policy=text_policy(),
        )
        initial = self._loaded.folder if self._loaded and not latest else None
        try:
            model.train(mixture_or_task_name, first + steps, initial, split, first_step=first)
        finally:
            if reached := CheckpointManager(self._folder).latest():
                self._load(reached)
            self._link_checkpoints()

    @checks_arguments()
    def finetune(
        self,
        mixture_or_task_name: TaskOrName,
        finetune_steps: int,
        pretrained_model_dir: PathLike,
        pretrained_checkpoint_step: Step = -1,
        **train_kwargs: Any,
    ) -> None:
        """Loads a checkpoint from another folder, and trains on from it.

        Args:
            mixture_or_task_name: A seqio Task or Mixture, or its name.
            finetune_steps: The steps to add.
            pretrained_model_dir: The folder.
            pretrained_checkpoint_step: One of its steps, or -1 for the latest.
            **train_kwargs: The other arguments of `train`.
        """
        self.load_checkpoint(pretrained_checkpoint_step, pretrained_model_dir)
        self.train(mixture_or_task_name, finetune_steps, **train_kwargs)

    @checks_arguments()
    def eval(
        self,
        mixture_or_task_name: TaskOrName,
        sequence_length: Mapping[str, int],
        batch_size: int,
        checkpoint_steps: Any = None,
        summary_dir: PathLike | None = None,
        split: str = "validation",
        compute_sequence_length: bool = False,
        **generate_kwargs: Any,
    ) -> None:
        """Logs each Task's metrics, and writes them and the predictions to `summary_dir`.

        Args:
            mixture_or_task_name: A seqio Task or Mixture, or its name.
            sequence_length: {"inputs": n, "targets": m}.
            batch_size: Ignored, since batches are sized to fit.
            checkpoint_steps: A saved step, a list of those, or "all". None means the current weights.
            summary_dir: None means `<model_dir>/<split>_eval`.
            split: The one to evaluate on.
            compute_sequence_length: Raises the lengths until no example is cut.
            **generate_kwargs: `max_length`, `max_new_tokens`, `num_beams`, `do_sample`, `temperature`, `top_k`
                and `top_p`, as in Transformers' `generate`.
        """
        self._sync_edits()
        options = _decoding(generate_kwargs)
        folder = local_path(summary_dir or self._folder / summary_folder_name(split))
        steps = self.get_all_checkpoint_steps() if checkpoint_steps == "all" else checkpoint_steps
        steps = steps if isinstance(steps, (list, tuple)) else [steps]
        for checkpoint in [self._loaded if step is None else self._find(step, self._folder) for step in steps]:
            model = self._inference_model(checkpoint, sequence_length)
            if compute_sequence_length:
                tasks = open_tasks(mixture_or_task_name, split, quiet=True)
                spec = None if checkpoint else self._spec
                vocabulary = ModelLoader(CheckpointManager(model.model_dir), spec, None, 0).training_vocabulary(
                    tasks.own_vocabulary
                )
                model.sequence_length = lengths_that_fit(tasks, vocabulary, model.sequence_length)
            step = checkpoint.step if checkpoint else 0
            report_metrics(folder, model.eval(mixture_or_task_name, step, folder, split, **options))

    @checks_arguments()
    def predict(
        self,
        inputs: PathLike | Sequence[str],
        sequence_length: Mapping[str, int],
        batch_size: int,
        output_file: PathLike | None = None,
        vocabulary: seqio.Vocabulary | Mapping[str, seqio.Vocabulary] | None = None,
        **generate_kwargs: Any,
    ) -> list[str]:
        """Logs and returns an output for each input.

        Args:
            inputs: A list of texts, or a file with one to a line.
            sequence_length: {"inputs": n, "targets": m}.
            batch_size: Ignored, since batches are sized to fit.
            output_file: A file to write too. It gets no step in its name.
            vocabulary: A `seqio.Vocabulary`, or one for each feature. None means the model's own.
            **generate_kwargs: `max_length`, `max_new_tokens`, `num_beams`, `do_sample`, `temperature`, `top_k`
                and `top_p`, as in Transformers' `generate`.
        """
        self._sync_edits()
        texts = [line.strip() for line in read_lines(inputs)] if isinstance(inputs, (str, os.PathLike)) else inputs
        path = check_writable_file(output_file) if output_file else None
        if path:
            check_not_input(path, inputs)
        vocabulary = vocabulary["targets"] if isinstance(vocabulary, Mapping) else vocabulary
        model = self._inference_model(self._loaded, {"targets": DEFAULT_LENGTH, **sequence_length}, vocabulary)
        predictions = model.predict(texts, None, self.step, inputs=None, **_decoding(generate_kwargs))
        for text, prediction in zip(texts, predictions):
            log.info(f"{text}\n  -> {prediction}")
        if path:
            write_lines(path, predictions, final_newline=False)
        return predictions

    def _weights(self) -> WeightSource:
        return self._loaded or self._spec_weights()

    @functools.cached_property
    def _spec(self) -> PathLike | Architecture | None:
        """The `model_spec`. A hub name gets its commit, since each call makes a `Model` that would ask anew."""
        spec = self._given_spec
        return pinned_hub_name(name) if isinstance(spec, str) and (name := hub_name(spec)) else spec

    def _spec_weights(self) -> WeightSource:
        return self._spec if isinstance(self._spec, Architecture) else locate_checkpoint(self._spec or "")

    def _load(self, checkpoint: Checkpoint) -> None:
        if self._editable:
            self._editable.load(checkpoint)
        self._loaded = checkpoint

    def _sync_edits(self) -> None:
        """Makes a script's changes to `model` the current weights."""
        if self._editable and (network := self._editable.edited(self._weights())):
            edited = self._scratch_checkpoint(self.step)
            editable_model.write_checkpoint(edited.folder, network, self._weights())
            self._loaded = edited

    def _scratch_checkpoint(self, step: int) -> Checkpoint:
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name), f"model.ckpt-{step}")
        folder.mkdir()
        return Checkpoint(folder, step)

    def _may_be_pruned(self, checkpoint: Checkpoint) -> bool:
        """Whether it is another run's, which could delete it before a later call reads its weights."""
        state = checkpoint.state()
        is_temporary = state.get(PROVISIONAL) or state.get("settings", {}).get("keep_checkpoint_max")
        return checkpoint.folder.parent != self._folder and bool(is_temporary)

    def _private_copy(self, checkpoint: Checkpoint) -> Checkpoint:
        copy = self._scratch_checkpoint(checkpoint.step)
        editable_model.write_checkpoint(copy.folder, editable_model.load_network(checkpoint), checkpoint)
        return copy

    def _inference_model(
        self, checkpoint: Checkpoint | None, lengths: Mapping[str, int], vocabulary: seqio.Vocabulary | None = None
    ) -> Model:
        return Model(
            checkpoint.folder.parent if checkpoint else Path(self._scratch.name, "untrained"),
            None if checkpoint else self._spec,
            vocabulary=None if isinstance(vocabulary, ModelsOwnVocabulary) else vocabulary,
            sequence_length=lengths,
            estimator=self._estimator,
        )

    def _find(self, step: Step, folder: Path) -> Checkpoint:
        if step == BEST:
            return CheckpointManager(folder.absolute()).best()
        steps = self.get_all_checkpoint_steps(folder)
        number = steps[-1] if step == -1 and steps else step
        if number not in steps:
            raise NotFoundError(f"{folder} has no checkpoint at step {step}. Those that it has are at {steps}.")
        if (folder / f"model.ckpt-{number}").is_dir():
            return CheckpointManager(folder.absolute()).find(step)  # For -1, it refuses a run's untrained start.
        return self._checkpoint_from_state_dict(folder.absolute() / f"model-{number}.checkpoint", int(number))

    def _checkpoint_from_state_dict(self, state_dict: Path, step: int) -> Checkpoint:
        """One of the T5 library's files, with the model_spec's config and vocabulary beside a link to it."""
        folder = self._scratch_checkpoint(step).folder
        spec = self._spec_weights()
        write_json(folder / weights.CONFIG_FILE, architecture_of(spec).to_config())
        if isinstance(spec, Checkpoint) and (vocabulary := tokenizer_files.read_vocabulary(spec.folder)):
            tokenizer_files.write_vocabulary(folder, vocabulary)
        (folder / "pytorch_model.bin").symlink_to(state_dict)
        return Checkpoint(folder, step)

    def _link_checkpoints(self) -> None:
        """Links each checkpoint under the T5 library's name for it, which scripts look for."""
        for checkpoint in CheckpointManager(self._folder).checkpoints():
            with contextlib.suppress(OSError):  # It is there already, or the file system has no links.
                (self._folder / f"model-{checkpoint.step}.checkpoint").symlink_to(checkpoint.folder.name)


def _decoding(generate_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The decoding options that these arguments of Transformers' `generate` stand for."""
    given = {name: value for name, value in generate_kwargs.items() if value is not None and name != "use_cache"}
    for name, limits in _GENERATE_LIMITS.items():
        if name in given:
            check_int(name, given[name], *limits)
    if (do_sample := given.pop("do_sample", False)) not in (True, False):
        check_type("do_sample", do_sample, bool)
    for name, neutral in {"temperature": (0, 1), "top_k": (0, 50), "top_p": (1,)}.items():
        if name in given and given[name] not in neutral and not do_sample:
            log.warning(f"{name} has no effect without do_sample=True.")
    length = given.pop("max_length", None)  # It counts the start token.
    new_tokens = given.pop("max_new_tokens", length - 1 if length else length)
    options = {"max_length": new_tokens, "beam_size": given.pop("num_beams", 1)}
    temperature = given.pop("temperature", 1.0)
    top_k = given.pop("top_k", 50)
    top_p = given.pop("top_p", 1.0)
    if do_sample:
        options.update(temperature=temperature, keep_top_k=top_k or -1, top_p=top_p, seed=secrets.randbits(31))
    if given:
        raise UserError(
            f"ipu_t5 can't honour {', '.join(given)}. Use max_length, max_new_tokens, num_beams, do_sample, "
            "temperature, top_k and top_p, or call generate on this object's `model`."
        )
    return options
