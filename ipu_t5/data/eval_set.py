"""`EvalSet`: the examples to evaluate on, read once and in order, together with their Task's metrics."""

from __future__ import annotations

import abc
import collections
import copy
import functools
import inspect
import random
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ipu_t5.core.batch import Example
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.data.group_by_attribute import MAX_ATTRIBUTES, Attribute, in_order
from ipu_t5.metrics import Metric

SEED = 42  # seqio's Evaluator's, so that a noised Task gives the same examples here as there.
MAX_LABELS = 100  # That a report lists, or that a split's targets are checked against.
MAX_FOUND_LABELS = 10_000  # Among training targets. Reading stops there, since a source may be endless.

_SIGNATURES = (("targets", "predictions"), ("targets", "scores"), ("targets", "predictions", "aux_values"))


class FirstRows(int):
    """A limit that takes a split's first rows, as the T5 library's does, and not a sample."""


class EvalSet(abc.ABC):
    """A split's examples, or a sample of them.

    Attributes:
        lengths: The `sequence_length`, or without one, numbers that hold every example.
        is_sample: Whether a limit left any example out.
        has_original_text: Whether the inputs and targets can be had as they were before tokenizing.
        attributes: Each example's attribute, if they have them.
        writes_ids: Whether its postprocessor and metrics take ids, and not text.
        also_in_train: How many of the examples have an input that is trained on.
    """

    is_benchmark = False
    is_sample = False
    has_original_text = True
    attributes: Sequence[Attribute] = ()
    writes_ids = False
    also_in_train = 0

    def __init__(
        self,
        name: str,
        split: str,
        examples: Sequence[Example],
        sequence_length: Mapping[str, int] | None,
        metric_functions: Sequence[Metric],
    ):
        if not examples:
            raise empty_split_error(name, split)
        self.name = name
        self.split = split
        self.examples = examples
        self.metric_functions = sorted(metric_functions, key=lambda each: _SIGNATURES.index(metric_parameters(each)))
        longest = Lengths(*(max(len(getattr(each, side)) for each in examples) for side in Lengths._fields))
        subject = f"the {split!r} split of {name!r}"
        self.lengths = Lengths.of(sequence_length) if sequence_length else Lengths().grown_to_fit(longest, subject)

    @abc.abstractmethod
    def texts(self, feature: str) -> list[Any]:
        """The "inputs" or the "targets" as they were before tokenizing and cutting, where the Task has kept them."""

    @abc.abstractmethod
    def postprocess(self, texts: Sequence[Any], is_target: bool = False) -> list[Any]:
        """Applies the Task's postprocessor to a text for each example."""

    @abc.abstractmethod
    def _keep(self, indices: Sequence[int]) -> None:
        """Drops what it holds of each example, but for these."""

    @abc.abstractmethod
    def _training_targets(self) -> Iterator[str] | None:
        """The targets of the Task's training split, or None if it has none."""

    @property
    def has_metrics(self) -> bool:
        return bool(self.metric_functions)

    @property
    def needs_scores(self) -> bool:
        """Whether any metric takes the targets' log-likelihoods."""
        return any(self._takes_scores())

    @property
    def needs_predictions(self) -> bool:
        """Whether to decode. True too for a Task with no metrics, whose predictions are still worth writing."""
        return not all(self._takes_scores()) or not self.needs_scores

    @property
    def overlap(self) -> dict[str, int]:
        """What the results say beside the scores, if some of the examples are trained on."""
        return {"also_in_train": self.also_in_train} if self.also_in_train else {}

    @functools.cached_property
    def targets(self) -> list[Any]:
        """The postprocessed targets, as the metrics take them."""
        return self.postprocess(self._references(), is_target=True)

    def predictions(self, texts: Sequence[str], ids: Sequence[Sequence[int]]) -> list[Any]:
        """The postprocessed outputs, as the metrics take them. Each is given as text and as ids."""
        return self.postprocess(texts)

    def _references(self) -> list[Any]:
        return self.texts("targets")

    def by_attribute(self) -> dict[Attribute, tuple[list[int], EvalSet]]:
        """For each attribute, the places of its examples, and a set of just those. Empty if there are too many."""
        places = collections.defaultdict(list)
        for index, name in enumerate(self.attributes):
            places[name].append(index)
        parts = {}
        for name in in_order(places) if len(places) <= MAX_ATTRIBUTES else ():
            part = copy.copy(self)
            part.examples = [self.examples[index] for index in places[name]]
            part.attributes = ()
            part._keep(places[name])
            vars(part).pop("targets", None)
            parts[name] = places[name], part
        return parts

    def check_labels(self, of_model: Sequence[str], needs_labels: bool) -> None:  # noqa: B027
        """Refuses targets that no model which was trained on the Task's labels, or else on these, could match."""

    def label_words(self, given: bool | Sequence[str], of_model: Sequence[str] = ()) -> list[str]:
        """A classification Task's possible targets: those `given` or trained on, or else the model's."""
        if not isinstance(given, bool):
            targets = {str(target).strip() for target in self.texts("targets")} - {"<unk>"}
            if targets and targets.isdisjoint(given):
                raise UserError(
                    f"No target of {self.name!r} is among {list(given)}. Use words such as {min(targets)!r}."
                )
            return list(given)
        trained = self._training_targets()
        if labels := list(of_model) if trained is None else labels_among(trained, MAX_FOUND_LABELS):
            return labels
        raise UserError(
            f"{self.name!r} has no training split whose targets look like labels: at most {MAX_FOUND_LABELS:,} "
            "distinct ones, with two rows to each on average. Leave out rank_labels, or give it the list of words."
        )

    def metrics(
        self, outputs: Sequence[tuple[list[int], float]], predictions: Sequence[Any], scores: Sequence[float]
    ) -> dict[str, Any]:
        """Computes the Task's metrics.

        Args:
            outputs: For each example, the decoded ids and their score.
            predictions: Their text, postprocessed.
            scores: The targets' log-likelihoods.
        """
        merged: dict[str, Any] = {}
        for name, value in (item for result in self._results(outputs, predictions, scores) for item in result.items()):
            if name in merged or name in ("step", "task"):
                raise UserError(f"The results for {self.name!r} would have {name!r} twice. Rename that metric.")
            merged[name] = plain_value(value)
        return merged

    def _results(
        self, outputs: Sequence[tuple[list[int], float]], predictions: Sequence[Any], scores: Sequence[float]
    ) -> Iterator[Mapping[str, Any]]:
        for metric in self.metric_functions:
            arguments = {
                "targets": self._targets_for(metric, predictions),
                "predictions": list(predictions),
                "scores": np.array(scores),
                "aux_values": {"scores": np.array([score for _, score in outputs])},
            }
            yield metric(*(arguments[name] for name in metric_parameters(metric)))

    def _targets_for(self, metric: Metric, predictions: Sequence[Any]) -> Sequence[Any]:
        return self.targets

    def _takes_scores(self) -> list[bool]:
        """For each metric, whether it takes scores, and not predictions."""
        return ["scores" in metric_parameters(metric) for metric in self.metric_functions]


def plain_value(value: Any) -> Any:
    """A metric's value, as a plain number or string if it is one."""
    value = value.value if type(value).__name__ == "Scalar" else value  # seqio's wrapper of a number.
    value = value.item() if getattr(value, "shape", None) == () else value
    return str(value) if isinstance(value, str) else value  # A tokenizer's name is of a subclass.


def metric_parameters(metric: Metric) -> tuple[str, ...]:
    """The parameters that a metric needs values for. As in seqio, their names say what it takes."""
    parameters = inspect.signature(metric).parameters.values()
    names = tuple(p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
    if names not in _SIGNATURES:
        forms = " or ".join(f"({', '.join(signature)})" for signature in _SIGNATURES)
        raise UserError(f"A metric's positional arguments must be {forms}, not ({', '.join(names)}). Rename them.")
    return names


def labels_among(targets: Iterable[str], limit: int = MAX_LABELS) -> list[str]:
    """The distinct targets, in order, if they are few enough to be labels. Otherwise it stops early, with none."""
    counts: collections.Counter[str] = collections.Counter()
    for target in targets:
        counts[target.strip()] += 1
        if len(counts) > limit:
            return []
    return sorted(counts) if len(counts) <= sum(counts.values()) // 2 else []


def label_spelling(label: str) -> str:
    """A label without its case and its spaces, by which two spellings of one label are found."""
    return "".join(label.casefold().split())


def sample_indices(count: int, limit: int | None, generator: random.Random) -> Sequence[int]:
    """A random sample of row numbers, rising. The first so many won't do: files are often sorted by label."""
    if limit is None or isinstance(limit, FirstRows):
        return range(count)[:limit]
    return sorted(generator.sample(range(count), min(limit, count)))


def empty_split_error(name: str, split: str) -> UserError:
    return UserError(f"The {split!r} split of {name!r} has no examples. Check its files and its preprocessors.")
