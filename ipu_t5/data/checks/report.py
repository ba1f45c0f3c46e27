"""The report of `Model.check`: lengths, lost characters, duplicates, leaks and labels, for each split of each Task."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import re
from dataclasses import dataclass
from typing import Iterable, Iterator, List, Mapping, NamedTuple, Sequence

import numpy as np

from ipu_t5.core.batch import Example
from ipu_t5.core.errors import NotFoundError
from ipu_t5.core.lengths import MAX_LENGTH, BatchShape
from ipu_t5.core.logging import log
from ipu_t5.data.checks.text_policy import Audit, SideAudit, TextPolicy
from ipu_t5.data.checks.vocabulary_coverage import describe_pieces, needed_pieces, tasks_to_read
from ipu_t5.data.eval_set import MAX_LABELS, label_spelling
from ipu_t5.data.group_by_attribute import MAX_ATTRIBUTES, Attribute, in_order
from ipu_t5.data.packing import pack_rows
from ipu_t5.data.task_set import TaskSet, splits_of
from ipu_t5.data.texts import TaskTexts, chunks
from ipu_t5.tokenizers.vocabulary import PieceVocabulary, Vocabulary

_EXAMPLES_SHOWN = 3
_PACKING_SAMPLE = 5000  # Examples that the packing is tried on.
_LOST_SPACES = re.compile(r"\A | \Z|  ")

_WIDTH = 100
_ITEMS_SHOWN = 10
_ATTRIBUTES_SHOWN = 50


class Finding(NamedTuple):
    """How many rows have some flaw, and the first of them."""

    rows: int
    example: str


@dataclass(frozen=True)
class SideReport:
    """What `Model.check` found in a split's inputs, or in its targets."""

    percentiles: dict[int, int]  # Lengths in tokens, EOS included. The 100th is the length that would suffice.
    limit: int
    cut: int
    empty: int
    lost_characters: dict[str, Finding]
    lost_spaces: Finding | None  # Runs of spaces, or spaces at either end.


@dataclass(frozen=True)
class SplitReport:
    """What `Model.check` found in one split of one Task."""

    task: str
    split: str
    rows: int | None  # None if the source doesn't say, and only a sample was read.
    rows_read: int
    inputs: SideReport
    targets: SideReport
    duplicates: Finding | None  # Rows that repeat an earlier one.
    conflicts: Finding | None  # Rows whose input came earlier, only with other targets.
    also_in_train: Finding | None  # Among the training rows that were read.
    labels: dict[str, int] | None  # None if the targets don't look like labels.
    packing: tuple[float, float]  # The share of a fixed row's slots that hold real tokens: unpacked, and packed.
    examples: list[tuple[str, str]]  # As the model will see them.
    added_pieces: Sequence[str] = ()  # What training will add to the vocabulary. The other fields count on these.
    similar_labels: Sequence[Sequence[str]] = ()  # Groups that differ only by case or spaces, training's included.
    attributes: Mapping[Attribute, int] | None = None  # The rows of each, if they have one.


def check_tasks(
    task_sets: Sequence[TaskSet], vocabulary: Vocabulary, shape: BatchShape, limit: int | None, *, policy: TextPolicy
) -> list[SplitReport]:
    """A report for each Task in each of `task_sets`, which are the splits of one Task or Mixture."""
    vocabulary, added = _vocabulary_as_trained(task_sets[0], vocabulary, shape, limit, policy)
    by_task: dict[str, dict[str, TaskTexts]] = collections.defaultdict(dict)
    attributes = {}
    missing = []
    for tasks in task_sets:
        for task in tasks.members:
            try:
                by_task[task.name][tasks.split] = task.texts(tasks.split, vocabulary, shape.feature_lengths, limit)
                attributes[task.name, tasks.split] = _in_order(task.attribute_counts(tasks.split, vocabulary, limit))
            except NotFoundError as error:
                missing.append(error)
    if not any(by_task.values()):
        raise missing[0]
    for absent in missing:
        log.warning(f"Leaving out a split. {absent}")
    reports = [report for name, splits in by_task.items() for report in _report_task(name, splits, shape)]
    return [
        dataclasses.replace(
            each, added_pieces=added.get(each.task, ()), attributes=attributes.get((each.task, each.split))
        )
        for each in reports
    ]


def _in_order(counts: Mapping[Attribute, int]) -> dict[Attribute, int] | None:
    return {name: counts[name] for name in in_order(counts)} if 0 < len(counts) <= MAX_ATTRIBUTES else None


def _vocabulary_as_trained(
    any_split: TaskSet,
    vocabulary: Vocabulary,
    shape: BatchShape,
    limit: int | None,
    policy: TextPolicy,
) -> tuple[Vocabulary, dict[str, list[str]]]:
    """The vocabulary that a run on the "train" split would have, and the new pieces by the Tasks that were read."""
    if "train" in splits_of(any_split.provider) and isinstance(vocabulary, PieceVocabulary):
        tasks = any_split.with_split("train", quiet=True)
        with contextlib.suppress(NotFoundError):  # The report itself says which splits are missing.
            if pieces := needed_pieces(tasks, vocabulary, shape, policy, limit):
                return vocabulary.with_pieces(pieces), dict.fromkeys(tasks_to_read(tasks, policy), pieces)
    return vocabulary, {}


def _report_task(name: str, splits: dict[str, TaskTexts], shape: BatchShape) -> list[SplitReport]:
    """A report for each split. "train" is read first, so that the others can be compared with it."""
    reports = []
    trained: set[int] = set()
    trained_labels: Iterable[str] = ()
    for split in sorted(splits, key=lambda split: split != "train"):
        statistics = _SplitStatistics(splits[split].vocabulary, shape, trained)
        for chunk in chunks(splits[split]):
            statistics.add(chunk)
        reports.append(statistics.report(name, split, splits[split], trained_labels))
        if split == "train":
            trained = statistics.inputs_seen
            trained_labels = reports[-1].labels or ()
    return reports


def _similar_labels(labels: Iterable[str], trained: Iterable[str]) -> list[list[str]]:
    """The spellings of each of `labels` that has several, among those and the ones that are `trained` on."""
    spellings = collections.defaultdict(list)
    for label in dict.fromkeys([*trained, *labels]):
        spellings[label_spelling(label)].append(label)
    own = set(labels)
    return [group for group in spellings.values() if len(group) > 1 and own.intersection(group)]


class _SplitStatistics:
    """Gathers one split's `SplitReport`. To find repeats it keeps hashes, not text."""

    def __init__(self, vocabulary: Vocabulary, shape: BatchShape, trained: set[int]):
        self._vocabulary = vocabulary
        self._shape = shape
        self._trained = trained
        self._audit = Audit(vocabulary, shape.lengths)
        self.inputs_seen: set[int] = set()
        self._pairs_seen: set[int] = set()
        self._findings: dict[str, Finding] = {}
        self._labels: collections.Counter[str] = collections.Counter()
        self._first: list[Sequence[str]] = []

    def add(self, pairs: Sequence[Sequence[str]]) -> None:
        self._audit.add_pairs(pairs)
        self._first += pairs[: _PACKING_SAMPLE - len(self._first)]
        for source, target in pairs:
            if hash((source, target)) in self._pairs_seen:
                self._note("duplicates", source)
            elif source and hash(source) in self.inputs_seen:
                self._note("conflicts", source)
            if source and hash(source) in self._trained:
                self._note("also_in_train", source)
            for side, text in (("inputs", source), ("targets", target)):
                if not text.strip():
                    self._note(f"empty {side}", text)
                elif not self._vocabulary.keeps_spaces and _LOST_SPACES.search(text):
                    self._note(f"spaces in {side}", text)
            self._pairs_seen.add(hash((source, target)))
            self.inputs_seen.add(hash(source))
            if len(self._labels) <= MAX_LABELS:
                self._labels[target] += 1

    def report(self, task: str, split: str, texts: TaskTexts, trained_labels: Iterable[str]) -> SplitReport:
        count = self._audit.inputs.count
        examples = [self._example(*pair) for pair in self._first]
        self._audit.add_passages(texts.passages())
        if texts.is_original:
            decode = self._vocabulary.decode
            shown = [(decode(example.inputs), decode(example.targets)) for example in examples[:_EXAMPLES_SHOWN]]
        else:
            shown = [(source, target) for source, target in self._first[:_EXAMPLES_SHOWN]]
        has_labels = 0 < len(self._labels) <= min(MAX_LABELS, count // 2)
        return SplitReport(
            task=task,
            split=split,
            rows=texts.rows if texts.is_sample else count,
            rows_read=count,
            inputs=self._side(
                self._audit.inputs, texts, self._audit.inputs if texts.is_original else self._audit.passages
            ),
            targets=self._side(self._audit.targets, texts, self._audit.targets if texts.is_original else None),
            duplicates=self._findings.get("duplicates"),
            conflicts=self._findings.get("conflicts"),
            also_in_train=self._findings.get("also_in_train"),
            labels=dict(self._labels.most_common()) if has_labels else None,
            packing=_packing_efficiency(examples, self._shape),
            examples=shown,
            similar_labels=_similar_labels(self._labels, trained_labels) if has_labels or trained_labels else [],
        )

    def _note(self, kind: str, text: str) -> None:
        rows, example = self._findings.get(kind, (0, text))
        self._findings[kind] = Finding(rows + 1, example)

    def _side(self, audit: SideAudit, texts: TaskTexts, characters: SideAudit | None) -> SideReport:
        """One side's report. Generated text has already lost its characters, so only its passages can show a loss."""
        counts = texts.generated_lengths.get(audit.side) or audit.lengths
        lengths = np.array(sorted(counts.elements()) or [0])
        lost = characters.lost.most_common() if characters else []
        return SideReport(
            percentiles={p: int(np.percentile(lengths, p, method="inverted_cdf")) for p in (50, 90, 99, 100)},
            limit=audit.limit,
            cut=audit.cut if texts.is_original else 0,
            empty=self._findings.get(f"empty {audit.side}", Finding(0, "")).rows,
            lost_characters={c: Finding(rows, characters.lost_examples[c]) for c, rows in lost if characters},
            lost_spaces=self._findings.get(f"spaces in {audit.side}") if texts.is_original else None,
        )

    def _example(self, *texts: str) -> Example:
        encode = self._vocabulary.encode
        inputs, targets = (self._vocabulary.sequence(encode(text), n) for text, n in zip(texts, self._shape.lengths))
        return Example(inputs, targets)


def _packing_efficiency(examples: Sequence[Example], shape: BatchShape) -> tuple[float, float]:
    """The share of a fixed row's slots that hold real tokens: unpacked, and packed."""
    if not examples:
        return 0.0, 0.0

    def tokens(some: Iterable[Example]) -> int:
        return sum(len(example.inputs) + len(example.targets) for example in some)

    endless: Iterator[Example] = itertools.cycle(examples)
    packed: list[list[Example]] = []
    while sum(map(len, packed)) < len(examples):
        batch, left_over = pack_rows(endless, shape.size, shape.lengths)
        packed += batch
        assert left_over
        endless = itertools.chain([left_over], endless)
    slots = sum(shape.lengths)
    return tokens(examples) / (len(examples) * slots), tokens(itertools.chain(*packed)) / (len(packed) * slots)


class DataReport(List[SplitReport]):
    """A list of `SplitReport`, which reads well when printed or shown in a notebook."""

    def __repr__(self) -> str:
        return "\n\n".join("\n".join(_split_lines(report)) for report in self)


def _split_lines(report: SplitReport) -> Iterator[str]:
    size = "an unknown number of" if report.rows is None else f"{report.rows:,}"
    sample = "" if report.rows == report.rows_read else f", of which {report.rows_read:,} were read"
    yield f"{report.task}, {report.split}: {size} rows{sample}"
    if not report.rows_read:
        yield "  ! The split is empty."
        return
    if report.added_pieces and report.split == "train":
        yield f"  training will add to the vocabulary: {describe_pieces(report.added_pieces)}"
    yield from _side_lines("inputs", report.inputs)
    yield from _side_lines("targets", report.targets)
    yield from _finding_lines("repeat an earlier row", report.duplicates)
    yield from _finding_lines("give an earlier input another target", report.conflicts)
    yield from _finding_lines("have an input that is also in the rows read of train", report.also_in_train)
    if report.labels:
        shares = [f"{_quoted(label)} {count / report.rows_read:.1%}" for label, count in report.labels.items()]
        rest = f", ... {shares[-1]} ({len(shares)} in all)" if len(shares) > _ITEMS_SHOWN else ""
        yield f"  labels: {', '.join(shares[:_ITEMS_SHOWN])}{rest}"
    if report.attributes:
        total = sum(report.attributes.values())
        counts = [f"{name!r:.60} {count:,} ({count / total:.1%})" for name, count in report.attributes.items()]
        rest = f", ... ({len(counts)} in all)" if len(counts) > _ATTRIBUTES_SHOWN else ""
        yield f"  attributes: {', '.join(counts[:_ATTRIBUTES_SHOWN])}{rest}"
    for spellings in report.similar_labels[:_ITEMS_SHOWN]:
        yield f"  ! The labels {' and '.join(map(_quoted, spellings))} differ only by case or spaces."
    yield f"  fixed rows would be {report.packing[0]:.0%} full, or {report.packing[1]:.0%} with pack=True"
    yield "  as the model sees it:"
    yield from (f"    {_quoted(source)} -> {_quoted(target)}" for source, target in report.examples)


def _side_lines(side: str, report: SideReport) -> Iterator[str]:
    median, p90, p99, longest = report.percentiles.values()
    yield f"  {side}, in tokens with EOS: median {median}, 90% {p90}, 99% {p99}, longest {longest}"
    if report.cut and report.limit == MAX_LENGTH:
        yield f"  ! {report.cut:,} {side} have over {MAX_LENGTH:,} tokens. That takes a sequence_length."
    elif report.cut:
        yield f"  ! {report.cut:,} {side} would be cut at {report.limit}. A length of {longest} would hold them all."
    if report.empty:
        yield f"  ! {report.empty:,} {side} are empty."
    for character, (rows, text) in list(report.lost_characters.items())[:_ITEMS_SHOWN]:
        start = max(0, text.index(character) - 20)
        yield f"  ! {rows:,} {side} lose {character!r}, as in {text[start : start + 41]!r}"
    if len(report.lost_characters) > _ITEMS_SHOWN:
        yield f"  ! The {side} lose {len(report.lost_characters) - _ITEMS_SHOWN} more characters."
    if spaces := report.lost_spaces:  # No fault: indentation that is lost is among the characters.
        yield f"  {spaces.rows:,} {side} lose repeated or outer spaces, such as {_quoted(spaces.example)}"


def _finding_lines(what: str, finding: Finding | None) -> Iterator[str]:
    if finding:
        yield f"  ! {finding.rows:,} rows {what}, such as {_quoted(finding.example)}"


def _quoted(text: str) -> str:
    return repr(text if len(text) <= _WIDTH else f"{text[: _WIDTH - 30]} [...] {text[-23:]}")
