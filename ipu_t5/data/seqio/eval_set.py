"""`EvalSet`: the examples to evaluate on, read once and in order, together with their Task's metrics."""

from __future__ import annotations

import collections
import functools
import itertools
import random
from typing import Any, Dict, Iterator, Mapping, Sequence

import numpy as np

from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.seqio.data_sources import UserSource, with_pairs
from ipu_t5.data.seqio.task_set import (
    TEXT_FEATURES,
    UNCUT,
    empty_split_error,
    is_benchmark,
    read_task,
    reading_errors,
    to_example,
    truncated_pairs,
)
from ipu_t5.data.seqio.task_texts import ENDLESS_ROWS, TaskTexts, is_finite, longest_texts, takes_lengths
from ipu_t5.tokenizers.vocabulary import Vocabulary

Features = Dict[str, Any]  # One example, as seqio gives it in NumPy's types.

_MAX_LABELS = 100
_SEED = 42  # seqio's Evaluator's, so that a noised Task gives the same examples here as there.


class FirstRows(int):
    """A limit that takes a split's first rows, as the T5 library's does, and not a sample."""


class EvalSet:
    """A split's examples, or with a `limit` a sample of them, which is the same every time.

    Attributes:
        lengths: The `sequence_length`, or without one, numbers that hold every example.
        is_sample: Whether the limit left any example out.
    """

    def __init__(
        self,
        task: seqio.Task,
        split: str,
        vocabulary: Vocabulary,
        sequence_length: Mapping[str, int] | None,
        limit: int | None = None,
    ):
        self.name: str = task.name
        self.is_benchmark = is_benchmark(task)
        self.is_sample = False
        self._task = task
        self._vocabulary = vocabulary
        subject = f"the {split!r} split of {task.name!r}"
        if sequence_length is None and (self.is_benchmark or takes_lengths(task)):
            sequence_length = Lengths().grown_to_fit(longest_texts(task, split).lengths, subject)._asdict()
        with reading_errors(task.name, split):
            read = self._from_pairs if isinstance(task.source, UserSource) else self._through_seqio
            self._features = read(split, sequence_length or UNCUT, limit)
        if not self._features:
            raise empty_split_error(task.name, split)
        self.examples = [to_example(features) for features in self._features]
        longest = Lengths(*(max(len(getattr(each, side)) for each in self.examples) for side in Lengths._fields))
        self._lengths = sequence_length or Lengths().grown_to_fit(longest, subject)._asdict()
        self.lengths = Lengths.of(self._lengths)
        # seqio lists its wrappers of the plain functions last.
        self._metric_objects = task.metric_objs[: len(task.metric_objs) - len(task.metric_fns)]

    @property
    def has_metrics(self) -> bool:
        return bool(self._task.metric_objs)

    @property
    def needs_scores(self) -> bool:
        """Whether any metric takes the targets' log-likelihoods."""
        return bool(self._task.score_metric_fns) or any(map(_takes_scores, self._metric_objects))

    @property
    def needs_predictions(self) -> bool:
        """Whether to decode. True too for a Task with no metrics, whose predictions are still worth writing."""
        if self._task.predict_metric_fns or self._task.predict_with_aux_metric_fns:
            return True
        return not all(map(_takes_scores, self._metric_objects)) or not self.needs_scores

    @property
    def has_original_text(self) -> bool:
        """Whether the examples hold their inputs and targets as they were before tokenizing."""
        return all(isinstance(self._features[0].get(f"{name}_pretokenized"), bytes) for name in TEXT_FEATURES)

    def label_words(self, given: bool | Sequence[str], of_model: Sequence[str] = ()) -> list[str]:
        """A classification Task's possible targets: those `given`, declared or trained on, or else the model's."""
        if not isinstance(given, bool):
            targets = {str(target).strip() for target in self.texts("targets")} - {"<unk>"}
            if targets and targets.isdisjoint(given):
                raise UserError(
                    f"No target of {self.name!r} is among {list(given)}. Use words such as {min(targets)!r}."
                )
            return list(given)
        if declared := getattr(self._task.source, "label_words", None):
            return list(declared)
        if of_model and "train" not in self._task.splits:
            return list(of_model)
        counts: collections.Counter[str] = collections.Counter()
        if "train" in self._task.splits:
            for _, target in TaskTexts(self._task, "train", self._lengths):
                counts[target.strip()] += 1
                if len(counts) > _MAX_LABELS:
                    break
        if not 0 < len(counts) <= min(_MAX_LABELS, sum(counts.values()) // 2):
            raise UserError(
                f"{self.name!r} has no training split whose targets look like labels: at most {_MAX_LABELS} distinct "
                "ones, with two rows to each on average. Leave out rank_labels, or give it the list of words."
            )
        return sorted(counts)

    def texts(self, feature: str) -> list[Any]:
        """The text as it was before tokenizing and cutting, where the Task has kept it."""
        return [self._text(features, feature) for features in self._features]

    @functools.cached_property
    def targets(self) -> list[Any]:
        """The postprocessed targets, as the metrics take them."""
        return self.postprocess(self.texts("targets"), is_target=True)

    def postprocess(self, texts: Sequence[Any], is_target: bool = False) -> list[Any]:
        """Applies the Task's postprocessor to a text for each example."""
        pairs = zip(texts, self._features)
        return [self._task.postprocess_fn(text, example=features, is_target=is_target) for text, features in pairs]

    def metrics(
        self,
        outputs: Sequence[tuple[list[int], float]],
        predictions: Sequence[Any],
        scores: Sequence[float],
    ) -> dict[str, Any]:
        """Computes the Task's metrics.

        Args:
            outputs: For each example, the decoded ids and their score.
            predictions: Their text, postprocessed.
            scores: The targets' log-likelihoods.
        """
        task = self._task
        aux_values = {"scores": np.array([score for _, score in outputs])}
        results = [
            *(metric(self.targets, list(predictions)) for metric in task.predict_metric_fns),
            *(metric(self.targets, np.array(scores)) for metric in task.score_metric_fns),
            *(metric(self.targets, list(predictions), aux_values) for metric in task.predict_with_aux_metric_fns),
            *(self._compute_metric_object(metric, outputs, aux_values, scores) for metric in self._metric_objects),
        ]
        merged: dict[str, Any] = {}
        for name, value in (item for result in results for item in result.items()):
            if name in merged or name in ("step", "task"):
                raise UserError(f"The results for {self.name!r} would have {name!r} twice. Rename that metric.")
            value = value.value if isinstance(value, seqio.metrics.Scalar) else value
            value = value.item() if getattr(value, "shape", None) == () else value
            merged[name] = str(value) if isinstance(value, str) else value  # A tokenizer's name is of a subclass.
        return merged

    def _from_pairs(self, split: str, lengths: Mapping[str, int], limit: int | None) -> list[Features]:
        """Reads a user's rows, chosen by number, so that a sample of a large file costs no more than its size."""
        whole = self._task.source.pairs(split)
        cut = truncated_pairs(self._task, split, lengths)
        self.is_sample = limit is not None and limit < len(whole)
        chosen = _sample_indices(len(whole), limit, random.Random(_SEED))
        task = with_pairs(self._task, lambda _: [cut[index] for index in chosen])
        dataset = read_task(task, split, lengths, shuffle=False, seed=_SEED, num_epochs=1)
        features = list(dataset.as_numpy_iterator())
        if cut is not whole:
            for each, index in zip(features, chosen):
                each["inputs_pretokenized"] = whole[index][0].encode()
        return features

    def _through_seqio(self, split: str, lengths: Mapping[str, int], limit: int | None) -> list[Features]:
        dataset = read_task(self._task, split, lengths, shuffle=False, seed=_SEED, num_epochs=1)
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
        aux_values: Mapping[str, np.ndarray],
        scores: Sequence[float],
    ) -> Mapping[str, Any]:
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

    def _text(self, features: Features, name: str) -> Any:
        text = features.get(f"{name}_pretokenized")
        if text is None:
            return self._vocabulary.decode(features.get(name, ()))
        return text.decode(errors="replace") if isinstance(text, bytes) else text


def _takes_scores(metric: seqio.metrics.Metric) -> bool:
    return metric.model_output_type == seqio.metrics.ModelOutputType.SCORE


def _sample_indices(count: int, limit: int | None, generator: random.Random) -> Sequence[int]:
    """A random sample of row numbers, rising. The first so many won't do: files are often sorted by label."""
    if limit is None or isinstance(limit, FirstRows):
        return range(count)[:limit]
    return sorted(generator.sample(range(count), min(limit, count)))


def _reservoir_sample(rows: Iterator[Features], limit: int) -> tuple[list[Features], int]:
    """A uniform sample in the rows' order, and the number of rows."""
    generator = random.Random(_SEED)
    head = list(itertools.islice(rows, max(limit, ENDLESS_ROWS)))
    kept = [(index, head[index]) for index in _sample_indices(len(head), limit, generator)]
    count = len(head)
    del head
    for row in rows:
        count += 1
        if (place := generator.randrange(count)) < limit:
            kept[place] = count - 1, row
    return [row for _, row in sorted(kept, key=lambda item: item[0])], count
