"""Evaluating, predicting, scoring and exporting, with Mesh's ways of choosing checkpoints and vocabularies."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
import secrets
import tempfile
from pathlib import Path
from typing import Any, Generator, Iterable, Mapping, Sequence

from ipu_t5.checkpoints.history import add_events, result_entry
from ipu_t5.checkpoints.locate import locate_checkpoint
from ipu_t5.checkpoints.manager import Checkpoint, CheckpointSteps, Step, check_step
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager, MeshCheckpoint, check_shards_have_index, run_folder
from ipu_t5.checkpoints.prune_lock import pause_pruning
from ipu_t5.compat.mesh.config import MeshConfig
from ipu_t5.compat.mesh.training import check_same_architecture
from ipu_t5.compat.released_models import ReleasedModel, released_model
from ipu_t5.core.checks import PathLike, check_int, check_not_input, check_writable_folder, local_path
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.logging import log
from ipu_t5.core.processes import is_first_process, under_torchrun
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.eval_set import EvalSet, FirstRows
from ipu_t5.data.task_set import TaskSet
from ipu_t5.data.text_files import read_lines
from ipu_t5.data.texts import TEXT_FEATURES
from ipu_t5.data.vocabularies import ModelsOwnVocabulary
from ipu_t5.evaluation.evaluator import read_eval_sets, summary_folder_name, write_eval_files
from ipu_t5.inference.inputs import Texts
from ipu_t5.inference.loading import ModelLoader
from ipu_t5.model import Model
from ipu_t5.tokenizers.vocabulary import Vocabulary
from ipu_t5.training.open_tasks import TaskOrName, open_tasks


class Inference:
    """Mesh's inference jobs on one model folder. Use it inside `config.applied`."""

    def __init__(self, config: MeshConfig, model_dir: PathLike):
        self._config = config
        self._released = released_model(model_dir)
        folder = Path(_temporary_run(self._released).name) if self._released else run_folder(model_dir)
        self._run = MeshAwareManager(folder)
        with pause_pruning(folder):
            if latest := self._run.latest():
                check_same_architecture(config, latest)

    def eval(
        self,
        task: TaskOrName,
        steps: CheckpointSteps,
        summary_dir: PathLike | None,
        split: str,
        with_scores: bool,
        fit_lengths: bool,
    ) -> None:
        folder = self._output_folder(summary_dir, summary_folder_name(split), "summary_dir")
        tasks = open_tasks(task, split, self._run, quiet=True)
        limit = self._config.get("mesh_eval_dataset_fn.num_eval_examples")
        limit = None if limit in (-1, None) else FirstRows(check_int("num_eval_examples", limit))
        model = None
        with contextlib.closing(self._each(steps)) as checkpoints:
            for checkpoint in checkpoints:
                if model is None:
                    vocabulary = ModelLoader(self._run, None, None, 0).vocabulary(checkpoint, tasks.own_vocabulary)
                    lengths = self._config.lengths()
                    lengths = lengths_that_fit(tasks, vocabulary, lengths) if fit_lengths else lengths
                    model = Model(self._run.path, sequence_length=lengths)
                if with_scores:
                    eval_sets = read_eval_sets(tasks, vocabulary, lengths, scored=True)
                    results = [_eval_scores(model, data, checkpoint.step, split, folder) for data in eval_sets]
                else:
                    results = model.eval(task, checkpoint.step, folder, split, max_examples=limit, **self._decoding())
                report_metrics(folder, results)

    def predict(
        self,
        input_file: Texts,
        output_file: PathLike,
        steps: CheckpointSteps,
        vocabulary: seqio.Vocabulary | None,
        **given: Any,
    ) -> None:
        inputs = _lines(input_file)
        model = self._model(vocabulary)
        options = self._decoding(**given)
        with contextlib.closing(self._each(steps)) as checkpoints:
            for checkpoint in checkpoints:
                if checkpoint.step or steps not in ("all", None):
                    check_not_input(local_path(f"{output_file}-{checkpoint.step}"), input_file)
                    model.predict(inputs, output_file, checkpoint.step, inputs=None, json_lines=False, **options)

    def score(
        self,
        inputs: Texts | None,
        targets: Texts | None,
        task: TaskOrName | None,
        split: str | None,
        scores_file: PathLike | None,
        steps: CheckpointSteps,
        vocabulary: seqio.Vocabulary | None,
    ) -> tuple[list[float], list[str]]:
        with pause_pruning(self._run.path):
            step = self._one_step(steps, "Scoring")
            model = self._model(vocabulary)
            texts = _lines(inputs), _lines(targets)
            return model.score(*texts, task, split or "validation", scores_file or None, step, template=None)

    def export(
        self,
        export_dir: PathLike | None,
        steps: CheckpointSteps,
        vocabulary: seqio.Vocabulary | None,
        overwrite: bool = False,
    ) -> str:
        with pause_pruning(self._run.path):
            step = self._one_step(steps, "Exporting")
            is_the_run = export_dir and local_path(export_dir).resolve() == self._run.path.resolve()
            folder = self._output_folder(None if is_the_run else export_dir, f"export-{step}", "export_dir")
            path = self._model(vocabulary).export(folder, step, overwrite=overwrite)
        log.info(f"Wrote {path}, a folder for Transformers. It isn't a SavedModel, and holds no decoding settings.")
        return path

    def _each(self, steps: CheckpointSteps) -> Generator[Checkpoint, None, None]:
        """The chosen checkpoints. A run that is training prunes none of them before its turn has ended."""
        with pause_pruning(self._run.path):
            chosen = self._select(steps)
            if isinstance(chosen, list):
                yield from chosen
                return
        for checkpoint in chosen:
            with pause_pruning(self._run.path):
                if not checkpoint.is_gone():
                    yield checkpoint

    def _select(self, steps: CheckpointSteps) -> Iterable[Checkpoint]:
        if steps is None and not self._released and self._run.path.is_dir():
            log.info(
                f"Using the latest checkpoint in {self._run.path}, and then waiting for new ones. -1 doesn't wait."
            )
            return self._run.follow(None)
        if not self._run.latest():
            check_shards_have_index(self._run.path)
            raise NotFoundError(f"{self._run.path} has no checkpoint. Check model_dir, or train first.")
        if isinstance(steps, (list, tuple)):
            return self._run.select([self._nearest(step) for step in steps])
        if steps is None or isinstance(steps, str):
            return self._run.select(-1 if steps is None else steps)
        return self._run.select(self._nearest(steps))

    def _nearest(self, step: Any) -> Step:
        """The saved step that is nearest to `step`, which is what the T5 library takes."""
        if isinstance(step := check_step(step), str) or step == -1:
            return step
        distances = {checkpoint.step: abs(checkpoint.step - step) for checkpoint in self._run.checkpoints()}
        if (nearest := min(distances, key=distances.__getitem__)) != step:
            log.warning(f"{self._run.path} has no checkpoint at step {step}. Using the nearest, {nearest}.")
        return nearest

    def _one_step(self, steps: CheckpointSteps, job: str) -> int:
        first, *others = self._select(-1 if steps is None else steps)
        if others:
            raise UserError(f"{job} takes one checkpoint, and {steps!r} means {len(others) + 1}. Give one step.")
        return first.step

    def _model(self, vocabulary: seqio.Vocabulary | None) -> Model:
        if vocabulary is None or isinstance(vocabulary, ModelsOwnVocabulary):
            vocabulary = self._tasks_vocabulary()
        return Model(self._run.path, vocabulary=vocabulary, sequence_length=self._config.lengths())

    def _tasks_vocabulary(self) -> seqio.Vocabulary | None:
        """The vocabulary for Mesh's checkpoints, which only name the Task that has it. Ours hold their own."""
        has_meshs = any(isinstance(each, MeshCheckpoint) for each in self._run.checkpoints())
        return self._config.vocabulary() if has_meshs else None

    def _decoding(self, **given: Any) -> dict[str, Any]:
        """The decoding options and a seed. As in Mesh, each call samples anew, unless processes must agree."""
        return {**self._config.decoding(**given), "seed": None if under_torchrun() else secrets.randbits(31)}

    def _output_folder(self, given: PathLike | None, name: str, argument: str) -> Path:
        if not given and self._released:
            raise UserError(f"A released model has no folder to write into. Give {argument}.")
        return check_writable_folder(given or self._run.path / name)


def lengths_that_fit(tasks: TaskSet, vocabulary: Vocabulary, lengths: Mapping[str, int]) -> dict[str, int]:
    """Raises `lengths` until no example is cut. Padding costs nothing here, so they are never lowered."""
    longest = dict(lengths)
    for task in tasks.members:
        found = task.longest_examples(tasks.split, vocabulary)
        longest.update({name: max(longest[name], length) for name, length in zip(TEXT_FEATURES, found)})
    return longest


def report_metrics(folder: Path, results: Sequence[Mapping[str, Any]]) -> None:
    """Logs what `Model.eval` returns and writes it for TensorBoard, under the T5 library's tags.

    Events that `Model.eval` has written already are replaced, not repeated.
    """
    for result in results:
        tags = {f"eval/{result['task']}/{name}": result[name] for name in result if name not in ("step", "task")}
        for tag, value in tags.items():
            log.info(f"{tag} at step {result['step']}: {f'{value:.3f}' if isinstance(value, numbers.Real) else value}")
    if is_first_process():
        add_events(folder, [result_entry("eval", result) for result in results])


def _lines(source: Any) -> Any:
    return [line.strip() for line in read_lines(source)] if isinstance(source, (str, os.PathLike)) else source


def _eval_scores(model: Model, data: EvalSet, step: int, split: str, folder: Path) -> dict[str, Any]:
    """A Task's metrics, with the targets' log-likelihoods in place of the model's text."""
    scores, _ = model.score(mixture_or_task_name=data.name, mixture_or_task_split=split, checkpoint_steps=step)
    predictions = data.postprocess(scores)
    if is_first_process():
        write_eval_files(folder, data, step, outputs=scores, predictions=predictions)
    results = (metric(data.targets, predictions) for metric in data.metric_functions)
    return {"step": step, "task": data.name, **{name: value for each in results for name, value in each.items()}}


@functools.lru_cache(maxsize=None)
def _temporary_run(model: ReleasedModel) -> tempfile.TemporaryDirectory[str]:
    """A temporary folder in which the hub's model is a checkpoint, at the step that names its output files."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, f"model.ckpt-{model.step}").symlink_to(locate_checkpoint(model.repository).folder)
    return folder
