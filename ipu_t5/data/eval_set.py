"""One Task's split, read once and in order, together with the Task's own metrics."""

from __future__ import annotations

import collections
import copy
import functools
import random
from typing import Any, Mapping, Sequence

import numpy as np

from ipu_t5.data.backend import seqio
from ipu_t5.data.task_set import TEXT_FEATURES, empty_split_error, read_task, reading_errors, to_example
from ipu_t5.data.task_texts import TaskTexts
from ipu_t5.errors import UserError
from ipu_t5.vocabulary import Vocabulary

_MOST_LABELS = 100
_SEED = 42  # seqio's Evaluator's, so that a noised Task gives the same examples here as there.


class EvalSet:
    def __init__(
        self, task: Any, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int], limit: int | None = None
    ):
        self.name: str = task.name
        self._task, self._vocabulary, self._lengths = task, vocabulary, lengths
        with reading_errors(task.name, split):
            dataset = read_task(task, split, lengths, shuffle=False, seed=_SEED, num_epochs=1)
            self._features = list((dataset if limit is None else dataset.take(limit)).as_numpy_iterator())
        if not self._features:
            raise empty_split_error(task.name, split)
        self.examples = [to_example(features) for features in self._features]
        # seqio lists its wrappers of the plain functions last.
        self._metric_objects = task.metric_objs[: len(task.metric_objs) - len(task.metric_fns)]

    def sample(self, count: int) -> EvalSet:
        """At most `count` of the examples, in their order. It is the same choice every time."""
        chosen = sorted(random.Random(_SEED).sample(range(len(self.examples)), min(count, len(self.examples))))
        part = copy.copy(self)
        part._features, part.examples = [self._features[i] for i in chosen], [self.examples[i] for i in chosen]
        vars(part).pop("targets", None)
        return part

    @property
    def has_metrics(self) -> bool:
        return bool(self._task.metric_objs)

    @property
    def needs_scores(self) -> bool:
        return bool(self._task.score_metric_fns) or any(map(_takes_scores, self._metric_objects))

    @property
    def needs_predictions(self) -> bool:
        """True too for a Task with no metrics, whose predictions are still worth writing."""
        functions = self._task.predict_metric_fns or self._task.predict_with_aux_metric_fns
        return bool(functions) or not all(map(_takes_scores, self._metric_objects)) or not self.needs_scores

    @property
    def has_original_text(self) -> bool:
        return all(isinstance(self._features[0].get(f"{name}_pretokenized"), bytes) for name in TEXT_FEATURES)

    def label_words(self, given: bool | Sequence[str]) -> list[str]:
        """A classification Task's possible targets: those `given`, those that it declares, or those it trains on."""
        if not isinstance(given, bool):
            targets = {str(target).strip() for target in self.texts("targets")} - {"<unk>"}
            if targets and targets.isdisjoint(given):
                raise UserError(
                    f"No target of {self.name!r} is among {list(given)}. Use words such as {min(targets)!r}."
                )
            return list(given)
        if declared := getattr(self._task.source, "label_words", None):
            return list(declared)
        counts: collections.Counter[str] = collections.Counter()
        for _, target in TaskTexts(self._task, "train", self._lengths) if "train" in self._task.splits else ():
            counts[target.strip()] += 1
            if len(counts) > _MOST_LABELS:
                break
        if not 0 < len(counts) <= min(_MOST_LABELS, sum(counts.values()) // 2):
            raise UserError(
                f"{self.name!r} has no training split whose targets look like labels. "
                "Leave out rank_labels, or give it the list of words."
            )
        return sorted(counts)

    def texts(self, feature: str) -> list[Any]:
        """The text as it was before tokenizing and cutting, where the Task has kept it."""
        return [self._text(features, feature) for features in self._features]

    @functools.cached_property
    def targets(self) -> list[Any]:
        return self.postprocess(self.texts("targets"), is_target=True)

    def postprocess(self, texts: Sequence[Any], is_target: bool = False) -> list[Any]:
        pairs = zip(texts, self._features)
        return [self._task.postprocess_fn(text, example=features, is_target=is_target) for text, features in pairs]

    def metrics(
        self,
        outputs: Sequence[tuple[list[int], float]],
        predictions: Sequence[Any],
        scores: Sequence[float],
    ) -> dict[str, Any]:
        """Takes the decoded ids with their scores, their postprocessed text, and the targets' scores."""
        task, aux_values = self._task, {"scores": np.array([score for _, score in outputs])}
        results = [
            *(metric(self.targets, list(predictions)) for metric in task.predict_metric_fns),
            *(metric(self.targets, np.array(scores)) for metric in task.score_metric_fns),
            *(metric(self.targets, list(predictions), aux_values) for metric in task.predict_with_aux_metric_fns),
            *(self._compute(metric, outputs, aux_values, scores) for metric in self._metric_objects),
        ]
        merged: dict[str, Any] = {}
        for name, value in (item for result in results for item in result.items()):
            if name in merged or name in ("step", "task"):
                raise UserError(f"The results for {self.name!r} would have {name!r} twice. Rename that metric.")
            value = value.value if isinstance(value, seqio.metrics.Scalar) else value
            merged[name] = value.item() if getattr(value, "shape", None) == () else value
        return merged

    def _compute(self, metric: Any, outputs: Sequence[Any], aux_values: Any, scores: Sequence[float]) -> Any:
        model_output: Any = np.array(scores)
        if not _takes_scores(metric):
            longest = max(len(ids) for ids, _ in outputs)
            model_output = np.array([np.pad(ids, (0, longest - len(ids))) for ids, _ in outputs])
            if metric.model_output_type == seqio.metrics.ModelOutputType.PREDICTION_WITH_AUX:
                model_output = (model_output, aux_values)
        filled = metric.from_model_output(self._features, model_output, self._task.output_features)
        if isinstance(filled, seqio.metrics.CollectingMetric):
            return filled.actual_compute(self._features, self._task.output_features)[0]
        return filled.compute()

    def _text(self, features: Mapping[str, Any], name: str) -> Any:
        text = features.get(f"{name}_pretokenized")
        if text is None:
            return self._vocabulary.decode(features.get(name, ()))
        return text.decode(errors="replace") if isinstance(text, bytes) else text


def _takes_scores(metric: Any) -> bool:
    return metric.model_output_type == seqio.metrics.ModelOutputType.SCORE
