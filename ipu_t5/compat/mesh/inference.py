"""Evaluating, predicting, scoring and exporting, with Mesh's ways of choosing checkpoints and vocabularies."""

from __future__ import annotations

import functools
import os
import secrets
import tempfile
from pathlib import Path
from typing import Any, Iterable

from ipu_t5.checkpoints.locate import locate_checkpoint
from ipu_t5.checkpoints.manager import Checkpoint, CheckpointSteps, Step, checked_step
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager, MeshCheckpoint, check_shards_have_index, run_folder
from ipu_t5.compat.mesh.config import MeshConfig
from ipu_t5.compat.mesh.summaries import report_metrics
from ipu_t5.compat.mesh.training import check_same_architecture
from ipu_t5.compat.released import Released, released_model
from ipu_t5.compat.tasks import lengths_that_fit, open_tasks
from ipu_t5.core.checks import check_int, check_writable_folder, local_path
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.logging import log
from ipu_t5.core.processes import is_first_process, under_torchrun
from ipu_t5.data.seqio.eval_set import EvalSet, FirstRows
from ipu_t5.data.seqio.task_set import find_provider
from ipu_t5.data.text_files import read_lines
from ipu_t5.data.vocabularies import ModelsOwnVocabulary
from ipu_t5.evaluation.evaluator import read_eval_sets, write_eval_files
from ipu_t5.inference.loading import ModelLoader
from ipu_t5.model import Model


class Inference:
    """Use one inside `config.in_force`."""

    def __init__(self, config: MeshConfig, model_dir: Any):
        self._config, self._released = config, released_model(model_dir)
        folder = Path(_as_a_run(self._released).name) if self._released else run_folder(model_dir)
        self._run = MeshAwareManager(folder)
        if latest := self._run.latest():
            check_same_architecture(config, latest)

    def eval(
        self, task: Any, steps: CheckpointSteps, summary_dir: Any, split: str, with_scores: bool, fit_lengths: bool
    ) -> None:
        folder = self._output(summary_dir, f"{split}_eval", "summary_dir")
        checkpoints, tasks = self._select(steps), open_tasks(task, split)
        limit = self._config.get("mesh_eval_dataset_fn.num_eval_examples")
        limit = None if limit in (-1, None) else FirstRows(check_int("num_eval_examples", limit))
        model = None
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

    def predict(self, input_file: Any, output_file: Any, steps: CheckpointSteps, vocabulary: Any, **given: Any) -> None:
        inputs, model, options = _lines(input_file), self._model(vocabulary), self._decoding(**given)
        for checkpoint in self._select(steps):
            if checkpoint.step or steps not in ("all", None):
                model.predict(inputs, output_file, checkpoint.step, inputs=None, json_lines=False, **options)

    def score(
        self, inputs: Any, targets: Any, task: Any, split: str | None, scores_file: Any, steps: Any, vocabulary: Any
    ) -> tuple[list[float], list[str]]:
        step, model = self._one(steps, "Scoring"), self._model(vocabulary)
        texts = _lines(inputs), _lines(targets)
        return model.score(*texts, task, split or "validation", scores_file or None, step, template=None)

    def export(self, export_dir: Any, steps: Any, vocabulary: Any) -> str:
        step = self._one(steps, "Exporting")
        is_the_run = export_dir and local_path(export_dir).resolve() == self._run.path.resolve()
        folder = self._output(None if is_the_run else export_dir, f"export-{step}", "export_dir")
        path = self._model(vocabulary).export(folder, step)
        log.info(f"Wrote {path}, a folder for Transformers. It isn't a SavedModel, and holds no decoding settings.")
        return path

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
        return self._run.select(-1 if steps is None else steps if isinstance(steps, str) else self._nearest(steps))

    def _nearest(self, step: Any) -> Step:
        """As in the T5 library, a step that wasn't saved stands for the nearest that was."""
        if isinstance(step := checked_step(step), str) or step == -1:
            return step
        distances = {checkpoint.step: abs(checkpoint.step - step) for checkpoint in self._run.checkpoints()}
        if (nearest := min(distances, key=distances.__getitem__)) != step:
            log.warning(f"{self._run.path} has no checkpoint at step {step}. Using the nearest, {nearest}.")
        return nearest

    def _one(self, steps: CheckpointSteps, job: str) -> int:
        first, *others = self._select(-1 if steps is None else steps)
        if others:
            raise UserError(f"{job} takes one checkpoint, and {steps!r} means {len(others) + 1}. Give one step.")
        return first.step

    def _model(self, vocabulary: Any) -> Model:
        if vocabulary is None or isinstance(vocabulary, ModelsOwnVocabulary):
            vocabulary = self._tasks_vocabulary()
        return Model(self._run.path, vocabulary=vocabulary, sequence_length=self._config.lengths())

    def _tasks_vocabulary(self) -> Any:
        """Our checkpoints hold their vocabulary. Mesh's only name the Task that has it."""
        has_meshs = any(isinstance(each, MeshCheckpoint) for each in self._run.checkpoints())
        return self._config.vocabulary() if has_meshs else None

    def _decoding(self, **given: Any) -> dict[str, Any]:
        """As in Mesh, each call draws new samples, unless several processes must agree on them."""
        return {**self._config.decoding(**given), "seed": None if under_torchrun() else secrets.randbits(31)}

    def _output(self, given: Any, name: str, argument: str) -> Path:
        if not given and self._released:
            raise UserError(f"A released model has no folder to write into. Give {argument}.")
        return check_writable_folder(given or self._run.path / name)


def _lines(source: Any) -> Any:
    return [line.strip() for line in read_lines(source)] if isinstance(source, (str, os.PathLike)) else source


def _eval_scores(model: Model, data: EvalSet, step: int, split: str, folder: Path) -> dict[str, Any]:
    """The targets' log-likelihoods take the place of the model's text."""
    scores, _ = model.score(mixture_or_task_name=data.name, mixture_or_task_split=split, checkpoint_steps=step)
    predictions = data.postprocess(scores)
    if is_first_process():
        write_eval_files(folder, data, step, outputs=scores, predictions=predictions)
    results = (metric(data.targets, predictions) for metric in find_provider(data.name).metric_fns)
    return {"step": step, "task": data.name, **{name: value for each in results for name, value in each.items()}}


@functools.lru_cache(maxsize=None)
def _as_a_run(model: Released) -> Any:
    """A temporary folder in which the hub's model is a checkpoint, at the step that names its output files."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, f"model.ckpt-{model.step}").symlink_to(locate_checkpoint(model.repository).folder)
    return folder
