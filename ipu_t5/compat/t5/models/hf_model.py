"""Stands in for `t5.models.hf_model`."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import tempfile
from pathlib import Path
from typing import Any, Mapping

import torch

from ipu_t5.checkpoints import tokenizer_files, weights
from ipu_t5.checkpoints.locate import locate_checkpoint
from ipu_t5.checkpoints.manager import BEST, Checkpoint, CheckpointManager, Step
from ipu_t5.checkpoints.sources import Weights, architecture_of
from ipu_t5.compat import live_model
from ipu_t5.compat.mesh.config import text_policy
from ipu_t5.compat.mesh.summaries import report_metrics
from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.tasks import lengths_that_fit, open_tasks
from ipu_t5.compat.torch_optimizers import FromFactory
from ipu_t5.core.checks import PathLike, check_int, check_writable_file, check_writable_folder, local_path
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.json_files import write_json
from ipu_t5.core.lengths import DEFAULT_LENGTH
from ipu_t5.core.logging import log
from ipu_t5.data.text_files import read_lines, write_lines
from ipu_t5.data.vocabularies import ModelsOwnVocabulary
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.inference.loading import ModelLoader
from ipu_t5.model import Model
from ipu_t5.models.architecture import Architecture
from ipu_t5.training.objective import Objective

__all__ = ["HfPyTorchModel"]
__getattr__ = module_getattr(__name__)

_NAME = re.compile(r"model-(\d+)\.checkpoint")


class HfPyTorchModel:
    """The T5 library's PyTorch class, on `ipu_t5.Model`. docs/migrating.md says where the two differ."""

    def __init__(self, model_spec: Any, model_dir: PathLike, device: Any):
        self._folder = local_path(model_dir).absolute()
        self._spec = ModelLoader(CheckpointManager(self._folder), model_spec, None, 0).model_spec
        self._estimator = TorchEstimator(str(device))
        self._scratch = tempfile.TemporaryDirectory()
        self._loaded: Checkpoint | None = None  # None stands for the model_spec's weights.
        self._live: live_model.LiveModel | None = None
        self.load_latest_checkpoint()

    @property
    def step(self) -> int:
        return self._loaded.step if self._loaded else 0

    @property
    def model(self) -> Any:
        """The current weights, as a Transformers model. Later calls use those that a script changes or freezes."""
        self._live = self._live or live_model.LiveModel(self._weights(), self._estimator.device)
        return self._live.module

    def to_tensor(self, data: Any) -> torch.Tensor:
        return torch.as_tensor(data, dtype=torch.long, device=self._estimator.device)

    def save_checkpoint(self, step: int) -> None:
        """Saves the current weights under `step`. It never replaces other weights."""
        self._take_edits()
        network = live_model.network(self._weights())
        if check_int("step", step, minimum=0) not in self.get_all_checkpoint_steps():
            with CheckpointManager(check_writable_folder(self._folder)).writing(step, {}) as folder:
                live_model.write(folder, network, self._weights())
            self._link_checkpoints()
        elif not live_model.has_weights(network, live_model.network(self._find(step, self._folder)).state_dict()):
            raise UserError(f"{self._folder} already has other weights at step {step}. Save under another step.")
        if step == self.step:
            self._loaded = self._find(step, self._folder)

    def get_all_checkpoint_steps(self, model_dir: PathLike | None = None) -> list[int]:
        folder = local_path(model_dir or self._folder)
        pickles = (_NAME.fullmatch(path.name) for path in folder.glob("model-*.checkpoint") if path.is_file())
        return sorted(
            {*(int(match[1]) for match in pickles if match), *(c.step for c in CheckpointManager(folder).checkpoints())}
        )

    def get_latest_checkpoint_step(self, model_dir: PathLike | None = None) -> int | None:
        return max(self.get_all_checkpoint_steps(model_dir), default=None)

    def load_checkpoint(self, step: Step, model_dir: PathLike | None = None) -> None:
        self._load(self._find(step, local_path(model_dir or self._folder)))

    def load_latest_checkpoint(self) -> None:
        if (step := self.get_latest_checkpoint_step()) is not None:
            self.load_checkpoint(step)

    def train(
        self,
        mixture_or_task_name: Any,
        steps: int,
        save_steps: int,
        sequence_length: Mapping[str, int],
        split: str,
        batch_size: int,
        optimizer: Any,
        learning_rate_scheduler: Any = None,
    ) -> None:
        """Makes `steps` more. The last two arguments are factories, of parameters and of the optimizer."""
        self._take_edits()
        first, latest = self.step, CheckpointManager(self._folder).latest()
        if latest and latest != self._loaded:
            raise UserError(
                f"{self._folder} already has other weights, at step {latest.step}. "
                "To go on from them, call load_latest_checkpoint(). To go on from the current weights, first "
                f"call save_checkpoint({latest.step + 1}), or use a new model_dir."
            )
        if latest:
            latest.verified(to_resume=True)  # `Model` would go back to an earlier one, and these steps count from it.
        optimizer = FromFactory(optimizer, learning_rate_scheduler)
        rates = optimizer.rates(check_int("steps", steps, minimum=0))
        model = Model(
            self._folder,
            None if self._loaded else self._spec,
            batch_size=batch_size,
            sequence_length=sequence_length,
            learning_rate_schedule=lambda step: rates[step - first],
            optimizer=optimizer,
            variable_filter=self._live.variable_filter() if self._live else None,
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

    def finetune(
        self,
        mixture_or_task_name: Any,
        finetune_steps: int,
        pretrained_model_dir: PathLike,
        pretrained_checkpoint_step: Step = -1,
        **train_kwargs: Any,
    ) -> None:
        self.load_checkpoint(pretrained_checkpoint_step, pretrained_model_dir)
        self.train(mixture_or_task_name, finetune_steps, **train_kwargs)

    def eval(
        self,
        mixture_or_task_name: Any,
        sequence_length: Mapping[str, int],
        batch_size: int,
        checkpoint_steps: Any = None,
        summary_dir: PathLike | None = None,
        split: str = "validation",
        compute_sequence_length: bool = False,
        **generate_kwargs: Any,
    ) -> None:
        """None means the current weights. Other steps must be exact."""
        self._take_edits()
        options, folder = _decoding(generate_kwargs), local_path(summary_dir or self._folder / f"{split}_eval")
        steps = self.get_all_checkpoint_steps() if checkpoint_steps == "all" else checkpoint_steps
        steps = steps if isinstance(steps, (list, tuple)) else [steps]
        for checkpoint in [self._loaded if step is None else self._find(step, self._folder) for step in steps]:
            model = self._reader(checkpoint, sequence_length)
            if compute_sequence_length:
                tasks, spec = open_tasks(mixture_or_task_name, split), None if checkpoint else self._spec
                vocabulary = ModelLoader(CheckpointManager(model.model_dir), spec, None, 0).training_vocabulary(
                    tasks.own_vocabulary
                )
                model.sequence_length = lengths_that_fit(tasks, vocabulary, model.sequence_length)
            step = checkpoint.step if checkpoint else 0
            report_metrics(folder, model.eval(mixture_or_task_name, step, folder, split, **options))

    def predict(
        self,
        inputs: Any,
        sequence_length: Mapping[str, int],
        batch_size: int,
        output_file: PathLike | None = None,
        vocabulary: Any = None,
        **generate_kwargs: Any,
    ) -> list[str]:
        """`inputs` is a list or a file. `output_file` gets no step in its name."""
        self._take_edits()
        texts = [line.strip() for line in read_lines(inputs)] if isinstance(inputs, (str, os.PathLike)) else inputs
        path = output_file and check_writable_file(output_file)
        vocabulary = vocabulary["targets"] if isinstance(vocabulary, Mapping) else vocabulary
        model = self._reader(self._loaded, {"targets": DEFAULT_LENGTH, **sequence_length}, vocabulary)
        predictions = model.predict(texts, None, self.step, inputs=None, **_decoding(generate_kwargs))
        for text, prediction in zip(texts, predictions):
            log.info(f"{text}\n  -> {prediction}")
        if path:
            write_lines(Path(path), predictions, final_newline=False)
        return predictions

    def _weights(self) -> Weights:
        return self._loaded or self._spec_weights()

    def _spec_weights(self) -> Weights:
        return self._spec if isinstance(self._spec, Architecture) else locate_checkpoint(self._spec or "")

    def _load(self, checkpoint: Checkpoint) -> None:
        if self._live:
            self._live.load(checkpoint)
        self._loaded = checkpoint

    def _take_edits(self) -> None:
        if self._live and (network := self._live.edited(self._weights())):
            edited = self._scratch_checkpoint(self.step)
            live_model.write(edited.folder, network, self._weights())
            self._loaded = edited

    def _scratch_checkpoint(self, step: int) -> Checkpoint:
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name), f"model.ckpt-{step}")
        folder.mkdir()
        return Checkpoint(folder, step)

    def _reader(self, checkpoint: Checkpoint | None, lengths: Any, vocabulary: Any = None) -> Model:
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
        step = steps[-1] if step == -1 and steps else step
        if step not in steps:
            raise NotFoundError(f"{folder} has no checkpoint at step {step}. Those that it has are at {steps}.")
        if (folder / f"model.ckpt-{step}").is_dir():
            return CheckpointManager(folder.absolute()).exactly(step)
        return self._as_a_folder(folder.absolute() / f"model-{step}.checkpoint", int(step))

    def _as_a_folder(self, state_dict: Path, step: int) -> Checkpoint:
        """One of the T5 library's files, with the model_spec's config and vocabulary beside a link to it."""
        folder, spec = self._scratch_checkpoint(step).folder, self._spec_weights()
        write_json(folder / weights.CONFIG_FILE, architecture_of(spec).to_config())
        if isinstance(spec, Checkpoint) and (vocabulary := tokenizer_files.read_vocabulary(spec.folder)):
            tokenizer_files.write_vocabulary(folder, vocabulary)
        (folder / "pytorch_model.bin").symlink_to(state_dict)
        return Checkpoint(folder, step)

    def _link_checkpoints(self) -> None:
        """Under the names that scripts look for."""
        for checkpoint in CheckpointManager(self._folder).checkpoints():
            with contextlib.suppress(OSError):  # It is there already, or the file system has no links.
                (self._folder / f"model-{checkpoint.step}.checkpoint").symlink_to(checkpoint.folder.name)


def _decoding(generate_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """From the arguments of Transformers' `generate`."""
    given = {name: value for name, value in generate_kwargs.items() if value is not None and name != "use_cache"}
    length = given.pop("max_length", None)  # It counts the start token.
    options = {"max_length": given.pop("max_new_tokens", length and length - 1), "beam_size": given.pop("num_beams", 1)}
    temperature, top_k, top_p = given.pop("temperature", 1.0), given.pop("top_k", 50), given.pop("top_p", 1.0)
    if given.pop("do_sample", False):
        options.update(temperature=temperature, keep_top_k=top_k or -1, top_p=top_p, seed=secrets.randbits(31))
    if given:
        raise UserError(
            f"ipu_t5 can't honour {', '.join(given)}. Use max_length, max_new_tokens, num_beams, do_sample, "
            "temperature, top_k and top_p, or call generate on this object's `model`."
        )
    return options
