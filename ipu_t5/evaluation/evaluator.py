"""Evaluating a model on Tasks, for `eval` and for validation, with the T5 library's output files."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Protocol, Sequence

from ipu_t5.core.checks import check_int
from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.escaping import file_name
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.setting_names import setting
from ipu_t5.data.checks.text_policy import Audit
from ipu_t5.data.eval_set import EvalSet
from ipu_t5.data.task_set import TaskSet
from ipu_t5.data.text_files import write_lines
from ipu_t5.decoding.options import DEFAULT_OPTIONS, SearchConfig
from ipu_t5.decoding.search import Hypothesis
from ipu_t5.evaluation.classification_report import classification_report
from ipu_t5.evaluation.error_analysis import EvalCase, analyze_errors
from ipu_t5.inference.prediction import Scores
from ipu_t5.inference.runner import ModelRunner
from ipu_t5.inference.text_model import TextModel
from ipu_t5.tokenizers.vocabulary import Vocabulary

MAX_TASKS_REPORTED = 3  # With more, the log has no classification reports. The web page has them all.


def read_eval_sets(
    tasks: TaskSet,
    vocabulary: Vocabulary,
    sequence_length: Mapping[str, int] | None,
    limit: int | None = None,
    scored: bool = False,
) -> list[EvalSet]:
    """Each Task's examples. With `scored`, Tasks that have no metrics are left out, provided that some other has."""
    chosen = tasks.members
    if scored and any(task.has_metrics for task in chosen):
        for task in chosen:
            if not task.has_metrics:
                log.warning(f"Leaving out {task.name!r}, which has no metrics.")
        chosen = [task for task in chosen if task.has_metrics]
    return [task.eval_set(tasks.split, vocabulary, sequence_length, limit) for task in chosen]


def audit_eval_set(model: ModelRunner, data: EvalSet, max_length: int | None = None) -> None:
    """Warns of the examples' text that is cut or lost, or refuses it. `max_length` replaces the targets' length."""
    if data.has_original_text:
        lengths = data.lengths._replace(targets=max_length or data.lengths.targets)
        audit = Audit(model.vocabulary, lengths).add(data.texts("inputs"), data.texts("targets"))
        if lengths != data.lengths:
            audit.targets.limited_by = "max_length"
        model.auditor.report(f"the examples of {data.name!r}", audit, published=data.is_benchmark)


def score_tasks(model: ModelRunner, tasks: TaskSet) -> Scores:
    """Scores the targets of each Task in turn."""
    eval_sets = read_eval_sets(tasks, model.vocabulary, model.config.sequence_length)
    for data in eval_sets:
        audit_eval_set(model, data)
    return Scores(
        [score for data in eval_sets for score in model.with_lengths(data.lengths).score(data.examples)],
        [text for data in eval_sets for text in data.texts("targets")],
        [len(example.targets) for data in eval_sets for example in data.examples],
    )


def check_rank_labels(given: object) -> None:
    """Checks the `rank_labels` argument of `eval` and `Validation`."""
    is_words = isinstance(given, (list, tuple)) and all(isinstance(word, str) for word in given)
    if not isinstance(given, bool) and not is_words:
        raise UserError(f"rank_labels must be True, False or a list of label words, not {given!r}.")


class ModelOutputs(NamedTuple):
    """What a model makes of an `EvalSet`. Each list has an item for each example, or none if it wasn't needed."""

    texts: list[str]
    hypotheses: list[Hypothesis]  # The same outputs, as ids and scores.
    predictions: list[Any]  # The texts, postprocessed.
    scores: list[float]  # The targets' log-probabilities.

    def metrics(self, data: EvalSet) -> dict[str, Any]:
        return data.metrics(self.hypotheses, self.predictions, self.scores)

    def loss(self, data: EvalSet) -> float:
        """The mean over the target tokens."""
        return -sum(self.scores) / max(1, sum(example.loss_tokens for example in data.examples))

    def by_attribute(self, data: EvalSet, with_metrics: bool = True) -> dict[str, Any]:
        """Each attribute's count, loss and metrics, under names such as "formal/loss"."""
        results = {}
        for attribute, (places, part) in data.by_attribute().items():
            own = ModelOutputs._make([values[place] for place in places] if values else [] for values in self)
            found = {"examples": len(places), "loss": own.loss(part)}
            try:
                found.update(own.metrics(part) if with_metrics else {})
            except Exception as error:  # A correlation, say, needs two examples. The whole split's stands all the same.
                log.warning(f"The metrics of {data.name!r} fail on the attribute {attribute!r}: {first_line(error)}")
            results.update({f"{attribute}/{name}": x for name, x in found.items() if isinstance(x, numbers.Real)})
        return results

    def error_analysis(self, data: EvalSet, known_labels: Sequence[str]) -> dict[str, Any]:
        scores = [hypothesis.score for hypothesis in self.hypotheses]
        texts = data.texts("targets"), self.texts
        values = texts if data.writes_ids else (data.targets, self.predictions)
        rows = zip(data.texts("inputs"), *texts, scores, *values)
        return analyze_errors([EvalCase(*row) for row in rows], known_labels)


def model_outputs(
    model: ModelRunner, data: EvalSet, options: SearchConfig | None, seed: int, labels: Sequence[str], with_scores: bool
) -> ModelOutputs:
    """Decodes, unless `options` is None, and scores if asked. With `labels`, an output is the likeliest of those."""
    model = model.with_lengths(data.lengths)
    inputs = [example.inputs for example in data.examples]
    scores = model.score(data.examples) if with_scores else []
    if options is None or not data.needs_predictions:
        return ModelOutputs([], [], [], scores)
    if labels:
        ranked = model.rank_labels(inputs, labels)
        texts = [text for text, _ in ranked]
        hypotheses = [hypothesis for _, hypothesis in ranked]
    else:
        hypotheses = [best for best, *_ in model.generate(inputs, options, seed, data.texts("inputs"), data.name)]
        texts = [model.vocabulary.decode(hypothesis.tokens) for hypothesis in hypotheses]
    return ModelOutputs(texts, hypotheses, data.predictions(texts, [each.tokens for each in hypotheses]), scores)


def summary_folder_name(split: str) -> str:
    """The name, in a run's folder, of the default `summary_dir`."""
    return f"{file_name(str(split))}_eval"


def write_eval_files(summary_dir: Path, data: EvalSet, step: int, **columns: Sequence[Any]) -> Path:
    """Writes the inputs, the targets and `<task>_<step>_<column>` as the T5 library does, and returns their folder."""
    folder = output_folder(summary_dir, data.name, len(data.examples) if data.is_sample else None)
    files: dict[str, Sequence[Any]] = {"inputs": data.texts("inputs"), "targets": data.targets}
    files.update({f"{step}_{name}": values for name, values in columns.items()})
    for suffix, values in files.items():
        write_lines(folder / f"{file_name(data.name)}_{suffix}", values, final_newline=False)
    return folder


def output_folder(summary_dir: Path, task: str, sample_size: int | None) -> Path:
    """Where an evaluation's files go. A sample's get a folder of their own, if they would replace a fuller set."""
    earlier = summary_dir / f"{file_name(task)}_targets"
    is_smaller = sample_size and earlier.is_file() and len(earlier.read_bytes().splitlines()) > sample_size
    return summary_dir / f"sample_of_{sample_size}" if is_smaller else summary_dir


class EvalRecord(NamedTuple):
    """One Task's evaluation, with what a run's history keeps of it."""

    result: dict[str, Any]  # What `eval` returns for it.
    folder: Path  # Where its files are.
    examples: int
    options: SearchConfig
    details: Mapping[str, Any]  # What else decided the result.
    error_analysis: Mapping[str, Any]  # As `analyze_errors` returns them.


@dataclass(frozen=True)
class EvalSettings:
    """The arguments of one call to `eval`, for any kind of Task."""

    options: Mapping[str, Any]  # Those of `Decoding` that were chosen.
    rank_labels: bool | Sequence[str]
    max_examples: int | None
    process_group: ProcessGroup
    on_record: Callable[[EvalRecord], None] | None = None  # Called on the first process only.

    def __post_init__(self) -> None:
        check_rank_labels(self.rank_labels)
        changed = [name for name, default in DEFAULT_OPTIONS.items() if self.options.get(name, default) != default]
        if self.rank_labels and (idle := [setting(name) for name in changed]):
            log.warning(f"{setting('rank_labels')} generates nothing, so it has no use for {' or '.join(idle)}.")
        if self.max_examples is not None:
            check_int("max_examples", self.max_examples)


class Evaluator(Protocol):
    """Evaluates one model after another on the same Tasks."""

    def run(self, text_model: TextModel, seed: int) -> list[dict[str, Any]]:
        """Returns step, task and the metrics, for each Task."""


class TaskEvaluator:
    """The `Evaluator` that computes each Task's own metrics."""

    def __init__(self, tasks: TaskSet, settings: EvalSettings, summary_dir: Path):
        self._tasks = tasks
        self._settings = settings
        self._summary_dir = summary_dir
        self._eval_sets: list[EvalSet] = []
        self._tokenization: tuple[int, Mapping[str, int] | None] | None = None

    def run(self, text_model: TextModel, seed: int) -> list[dict[str, Any]]:
        model = text_model.runner
        options = model.search_config(self._settings.options)
        rank_labels = self._settings.rank_labels
        eval_sets = self._read(model)
        # Whatever can refuse does so before the first Task is decoded.
        for data in eval_sets:
            data.check_labels(model.config.labels, needs_labels=False)
            audit_eval_set(model, data, options.max_length)
        labels = [data.label_words(rank_labels, model.config.labels) if rank_labels else () for data in eval_sets]
        for data, words in zip(eval_sets, labels):
            model.with_lengths(data.lengths).label_ids(words, "rank_labels")
        return [self._evaluate(model, data, options, seed, words) for data, words in zip(eval_sets, labels)]

    def _read(self, model: ModelRunner) -> list[EvalSet]:
        """The examples. They are read again only if the vocabulary or the lengths have changed within the run."""
        lengths = model.config.sequence_length
        limit = self._settings.max_examples
        if self._tokenization != (model.vocabulary.size, lengths):
            self._eval_sets = read_eval_sets(self._tasks, model.vocabulary, lengths, limit, scored=True)
            self._tokenization = (model.vocabulary.size, lengths)
        return self._eval_sets

    def _evaluate(
        self, model: ModelRunner, data: EvalSet, options: SearchConfig, seed: int, labels: Sequence[str]
    ) -> dict[str, Any]:
        outputs = model_outputs(model, data, options, seed, labels, data.needs_scores or bool(data.attributes))
        on_rank_zero = self._settings.process_group.on_rank_zero
        columns: dict[str, Sequence[Any]] = {"scores": outputs.scores} if data.needs_scores else {}
        if data.needs_predictions:
            columns.update(outputs=outputs.texts, predictions=outputs.predictions)
        # Written first, so that a metric that raises doesn't cost the decoding.
        folder = on_rank_zero(lambda: write_eval_files(self._summary_dir, data, model.step, **columns))

        metrics = outputs.metrics(data)
        if not metrics:
            log.warning(f"{data.name!r} gave no metrics for this split. Its predictions are in {folder}.")
        result = {"step": model.step, "task": data.name, **metrics, **data.overlap, **outputs.by_attribute(data)}
        if on_record := self._settings.on_record:

            def record() -> None:
                analysis = outputs.error_analysis(data, model.config.labels)
                on_record(EvalRecord(result, folder, len(data.examples), options, {}, analysis))
                if "confusion" in analysis and len(self._eval_sets) <= MAX_TASKS_REPORTED:
                    heading = f"The {data.split} split of {data.name} at step {model.step}"
                    log.info(f"{heading}:\n{classification_report(analysis)}")

            on_rank_zero(record, no_timeout=True)
        return result
