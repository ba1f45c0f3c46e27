"""`SeqioEvalSet`: the examples to evaluate a seqio Task on, with its postprocessor and metrics."""

from __future__ import annotations

import itertools
import random
from typing import Any, Dict, Iterator, Mapping, Sequence

import numpy as np

from ipu_t5.core.lengths import Lengths
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.eval_set import SEED, EvalSet, FirstRows, sample_indices
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.attribute_feature import row_attribute, steps_that_restore_names
from ipu_t5.data.seqio.reading import has_ready_made_ids, is_benchmark, read_task, reading_errors, to_example
from ipu_t5.data.seqio.task_texts import ENDLESS_ROWS, SeqioTexts, is_finite, longest_texts, takes_lengths
from ipu_t5.data.texts import TEXT_FEATURES, UNCUT
from ipu_t5.tokenizers.vocabulary import Vocabulary

Features = Dict[str, Any]  # One example, as seqio gives it in NumPy's types.


class SeqioEvalSet(EvalSet):
    """The `EvalSet` of a seqio Task that tokenizes with `vocabulary`."""

    def __init__(
        self,
        task: seqio.Task,
        split: str,
        vocabulary: Vocabulary,
        sequence_length: Mapping[str, int] | None,
        limit: int | None = None,
    ):
        self.is_benchmark = is_benchmark(task)
        self._task = task
        self._vocabulary = vocabulary
        if sequence_length is None and (self.is_benchmark or takes_lengths(task)):
            longest = longest_texts(task, split).lengths
            sequence_length = Lengths().grown_to_fit(longest, f"the {split!r} split of {task.name!r}")._asdict()
        with reading_errors(task.name, split):
            self._features = self._read(split, sequence_length or UNCUT, limit)
            examples = [to_example(features, vocabulary) for features in self._features]
        has_targets = all(
            "targets" in features for features in self._features
        )  # With required=False, it may have none.
        super().__init__(task.name, split, examples, sequence_length, task.metric_fns if has_targets else ())
        self.attributes = _attributes(self._features)
        self.writes_ids = has_ready_made_ids(task.output_features["targets"])
        self.has_original_text = all(
            isinstance(self._features[0].get(f"{name}_pretokenized"), bytes) for name in TEXT_FEATURES
        )
        self._feature_lengths = sequence_length or self.lengths._asdict()
        # seqio lists its wrappers of the plain functions last.
        self._metric_objects = task.metric_objs[: len(task.metric_objs) - len(task.metric_fns)] if has_targets else ()

    @property
    def has_metrics(self) -> bool:
        return bool(self.metric_functions or self._metric_objects)

    def label_words(self, given: bool | Sequence[str], of_model: Sequence[str] = ()) -> list[str]:
        declared = getattr(self._task.source, "label_words", None)
        return list(declared) if declared and isinstance(given, bool) else super().label_words(given, of_model)

    def texts(self, feature: str) -> list[Any]:
        return [self._text(features, feature) for features in self._features]

    def postprocess(self, texts: Sequence[Any], is_target: bool = False) -> list[Any]:
        pairs = zip(texts, self._features)
        return [self._task.postprocess_fn(text, example=features, is_target=is_target) for text, features in pairs]

    def predictions(self, texts: Sequence[str], ids: Sequence[Sequence[int]]) -> list[Any]:
        decode = self._task.output_features["targets"].vocabulary.decode
        return self.postprocess([decode(each) for each in ids] if self.writes_ids else texts)

    def _references(self) -> list[Any]:
        if not self.writes_ids:
            return self.texts("targets")
        decode = self._task.output_features["targets"].vocabulary.decode
        given = (features.get("targets_pretokenized") for features in self._features)
        return [decode(each.targets.tolist()) if ids is None else ids for ids, each in zip(given, self.examples)]

    def _keep(self, indices: Sequence[int]) -> None:
        self._features = [self._features[index] for index in indices]

    def _training_targets(self) -> Iterator[str] | None:
        if "train" not in self._task.splits:
            return None
        return (target for _, target in SeqioTexts(self._task, "train", self._feature_lengths))

    def _results(
        self, outputs: Sequence[tuple[list[int], float]], predictions: Sequence[Any], scores: Sequence[float]
    ) -> Iterator[Mapping[str, Any]]:
        yield from super()._results(outputs, predictions, scores)
        yield from (self._compute_metric_object(metric, outputs, scores) for metric in self._metric_objects)

    def _takes_scores(self) -> list[bool]:
        return [*super()._takes_scores(), *map(_takes_scores, self._metric_objects)]

    def _read(self, split: str, lengths: Mapping[str, int], limit: int | None) -> list[Features]:
        task = self._task
        if steps := steps_that_restore_names(task, split):
            task = internals.with_preprocessors(task, steps, after=len(task.preprocessors))
        dataset = read_task(task, split, lengths, shuffle=False, seed=SEED, num_epochs=1)
        if limit is None or isinstance(limit, FirstRows):
            features = list(dataset.take(-1 if limit is None else int(limit)).as_numpy_iterator())
            self.is_sample = len(features) == limit
            return features
        # A corpus such as C4's would take longer to read than to evaluate on.
        reads_all = is_finite(self._task, split) and not takes_lengths(self._task)
        rows = dataset.take(-1 if reads_all else max(limit, ENDLESS_ROWS)).as_numpy_iterator()
        sample, count = _reservoir_sample(rows, limit)
        self.is_sample = count > limit
        return sample

    def _compute_metric_object(
        self,
        metric: seqio.metrics.Metric,
        outputs: Sequence[tuple[list[int], float]],
        scores: Sequence[float],
    ) -> Mapping[str, Any]:
        model_output: Any = np.array(scores)
        if not _takes_scores(metric):
            longest = max(len(ids) for ids, _ in outputs)
            padding = self._vocabulary.pad_id or 0
            model_output = np.array(
                [np.pad(ids, (0, longest - len(ids)), constant_values=padding) for ids, _ in outputs]
            )
            if metric.model_output_type == seqio.metrics.ModelOutputType.PREDICTION_WITH_AUX:
                model_output = (model_output, {"scores": np.array([score for _, score in outputs])})
        filled = metric.from_model_output(self._features, model_output, self._task.output_features)
        if isinstance(filled, seqio.metrics.CollectingMetric):
            return filled.actual_compute(self._features, self._task.output_features)[0]
        return filled.compute()

    def _text(self, features: Features, name: str) -> Any:
        text = features.get(f"{name}_pretokenized")
        if text is None or (isinstance(text, np.ndarray) and text.dtype.kind in "iu"):
            return self._vocabulary.decode(np.asarray(features.get(name, ())).tolist())
        return text.decode(errors="replace") if isinstance(text, bytes) else text


def _attributes(rows: Sequence[Features]) -> list[Attribute]:
    """Each row's attribute, if all have one that is a string or a whole number."""
    found = [attribute for attribute in map(row_attribute, rows) if attribute is not None]
    return found if len(found) == len(rows) else []


def _takes_scores(metric: seqio.metrics.Metric) -> bool:
    return metric.model_output_type == seqio.metrics.ModelOutputType.SCORE


def _reservoir_sample(rows: Iterator[Features], limit: int) -> tuple[list[Features], int]:
    """A uniform sample in the rows' order, and the number of rows."""
    generator = random.Random(SEED)
    head = list(itertools.islice(rows, max(limit, ENDLESS_ROWS)))
    kept = [(index, head[index]) for index in sample_indices(len(head), limit, generator)]
    count = len(head)
    del head
    for row in rows:
        count += 1
        if (place := generator.randrange(count)) < limit:
            kept[place] = count - 1, row
    return [row for _, row in sorted(kept, key=lambda item: item[0])], count
