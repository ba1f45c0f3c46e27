"""Evaluating one model on one Task, with the T5 library's output files."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.data.text_files import write_lines
from ipu_t5.decoding import Decoding, Hypothesis
from ipu_t5.inference.text_model import TextModel
from ipu_t5.tokenizers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ipu_t5.data.seqio.eval_set import EvalSet
    from ipu_t5.data.seqio.task_set import TaskSet


def read_eval_sets(
    tasks: TaskSet,
    vocabulary: Vocabulary,
    sequence_length: Mapping[str, int] | None,
    limit: int | None = None,
    scored: bool = False,
) -> list[EvalSet]:
    """With `scored`, a Mixture's Tasks that have no metrics are left out, provided that some other has."""
    from ipu_t5.data.seqio.eval_set import EvalSet  # Loads seqio.

    chosen = tasks.tasks(vocabulary)
    if scored and any(task.metric_objs for task in chosen):
        for task in chosen:
            if not task.metric_objs:
                log.warning(f"Leaving out {task.name!r}, which has no metrics.")
        chosen = [task for task in chosen if task.metric_objs]
    return [EvalSet(task, tasks.split, vocabulary, sequence_length, limit) for task in chosen]


def audit(model: TextModel, data: EvalSet, cap: int | None = None) -> None:
    if data.has_original_text:
        texts = data.texts("inputs"), data.texts("targets")
        model.with_lengths(data.lengths).audit(f"the examples of {data.name!r}", *texts, cap, data.is_benchmark)


def check_rank_labels(given: Any) -> None:
    is_words = isinstance(given, (list, tuple)) and all(isinstance(word, str) for word in given)
    if not isinstance(given, bool) and not is_words:
        raise UserError(f"rank_labels must be True, False or a list of label words, not {given!r}.")


def decoded_texts(
    model: TextModel, data: EvalSet, options: Decoding, seed: int, words: Sequence[str]
) -> tuple[list[str], list[Hypothesis]]:
    """The best output for each example, as text and as ids. With `words`, it is the likeliest of those."""
    inputs = [example.inputs for example in data.examples]
    if words:
        ranked = model.rank(inputs, words)
        return [text for text, _ in ranked], [output for _, output in ranked]
    outputs = [best for best, *_ in model.generate(inputs, options, seed)]
    return [model.vocabulary.decode(output.tokens) for output in outputs], outputs


def folder_for(summary_dir: Path, task: str, sample_size: int | None) -> Path:
    """Where an evaluation's files go. A sample's get a folder of their own, if they would replace a fuller set."""
    earlier = summary_dir / f"{task}_targets"
    is_smaller = sample_size and earlier.is_file() and len(earlier.read_bytes().splitlines()) > sample_size
    return summary_dir / f"sample_of_{sample_size}" if is_smaller else summary_dir


class Outcome(NamedTuple):
    """One Task's evaluation. The lists have an item for each example, or none if nothing was decoded."""

    result: dict[str, Any]  # What `eval` returns for it.
    data: EvalSet
    texts: Sequence[str]  # As decoded.
    scores: Sequence[float]  # Of those outputs.
    predictions: Sequence[Any]  # Postprocessed.
    folder: Path  # Where its files are.


@dataclass(frozen=True)
class Evaluator:
    options: Decoding
    seed: int
    folder: Path
    rank_labels: bool | Sequence[str] = False
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    on_outcome: Callable[[Outcome], None] | None = None  # Called on the first process only.

    def __post_init__(self) -> None:
        check_rank_labels(self.rank_labels)

    def run(self, model: TextModel, eval_sets: Sequence[EvalSet]) -> list[dict[str, Any]]:
        # Whatever can refuse does so before the first Task is decoded.
        for data in eval_sets:
            audit(model, data, self.options.max_length)
        ranked = self.rank_labels
        words = [data.label_words(ranked, model.config.labels) if ranked else () for data in eval_sets]
        return [self._evaluate(model.with_lengths(data.lengths), data, own) for data, own in zip(eval_sets, words)]

    def _evaluate(self, model: TextModel, data: EvalSet, words: Sequence[str]) -> dict[str, Any]:
        files = {"inputs": data.texts("inputs"), "targets": data.targets}
        outputs: list[Any] = []
        texts: list[str] = []
        predictions, scores = [], []
        if data.needs_predictions:
            texts, outputs = decoded_texts(model, data, self.options, self.seed, words)
            predictions = data.postprocess(texts)
            files.update({f"{model.step}_outputs": texts, f"{model.step}_predictions": predictions})
        if data.needs_scores:
            scores = files[f"{model.step}_scores"] = model.score(data.examples)
        # Written first, so that a metric that raises doesn't cost the decoding.
        folder = self.process_group.on_rank_zero(lambda: self._write(data, files))

        metrics = data.metrics(outputs, predictions, scores)
        if not metrics:
            log.warning(f"{data.name!r} gave no metrics for this split. Its predictions are in {folder}.")
        result = {"step": model.step, "task": data.name, **metrics}
        if listener := self.on_outcome:
            outcome = Outcome(result, data, texts, [score for _, score in outputs], predictions, folder)
            self.process_group.on_rank_zero(lambda: listener(outcome), no_timeout=True)
        return result

    def _write(self, data: EvalSet, files: Mapping[str, Sequence[Any]]) -> Path:
        folder = folder_for(self.folder, data.name, len(data.examples) if data.is_sample else None)
        for suffix, values in files.items():
            write_lines(folder / f"{data.name}_{suffix}", values, final_newline=False)
        return folder
