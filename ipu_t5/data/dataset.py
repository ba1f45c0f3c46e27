"""`Dataset`: a user's own files, lists or frames, as pairs of input and target text."""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
import functools
import hashlib
import re
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence, TypeVar

import numpy as np

from ipu_t5.core.checks import check_choice, check_seed, check_type, checks_arguments
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.logging import log
from ipu_t5.data.eval_set import empty_split_error, metric_parameters
from ipu_t5.data.held_out import KeySet, SplitRecord, as_keys, check_validation_size, digest, input_key
from ipu_t5.data.protocol import DefiningCall, Task, TaskProvider
from ipu_t5.data.table_task import RowGroups, TableAttributeTask, TableTask, fingerprint_of
from ipu_t5.data.tables import Column, ColumnRequest, Options, Row, RowCache, Source, is_on_disk, resolve_source
from ipu_t5.data.tables.row_cache import CachedRows, RowsOnDisk, mapped, take
from ipu_t5.data.tables.sources import files_of
from ipu_t5.data.tables.templates import Template
from ipu_t5.data.texts import Pair, references_of
from ipu_t5.data.truncation import truncate_fields
from ipu_t5.metrics import Metric, as_metrics, metric_name
from ipu_t5.tokenizers.vocabulary import Vocabulary

Self = TypeVar("Self", bound="TableProvider")

OPTION_NAMES = [field.name for field in dataclasses.fields(Options)]
MAX_BALANCED_LABELS = 10_000
_USUAL_SPLITS = ("train", "validation", "test")
_NAME = re.compile(r"[\w.:#]+")  # As seqio has it.


class TableProvider(TaskProvider):
    """The definition of a `TableTask`.

    Attributes:
        is_named: Whether it was given its name, under which another may replace it.
    """

    is_named = False
    metric_functions: Sequence[Metric] = ()

    @abc.abstractmethod
    def open(self, record: SplitRecord) -> TableTask: ...

    def as_attribute_task(self, opened: Task, split: str, vocabulary: Vocabulary) -> Task | None:
        assert isinstance(opened, TableTask)
        return TableAttributeTask(opened) if opened.attributes(split) else None

    def renamed(self: Self, name: str, is_named: bool = True) -> Self:
        """A copy with another name."""
        changed = copy.copy(self)
        changed.name = check_name(name)
        changed.is_named = is_named
        return changed


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UserError(f"The name {name!r} contains invalid characters. Use only letters, digits and _ . : #")
    return name


@checks_arguments(OPTION_NAMES)
class Dataset(TableProvider):
    """Your own files, lists or frames, to train and evaluate on. It goes wherever a Task's name goes.

    Making one reads nothing, and using it needs neither seqio nor TensorFlow. In results it has its first file's name.

    Args:
        splits: Such as {"train": source, "validation": source}, or a lone source, which is the training split. A
            source is a file (TSV, CSV, JSON Lines, JSON, Parquet or xlsx, perhaps compressed), a glob or a list of
            files; line-aligned files as {"inputs": file, "targets": file}; a list of pairs or dicts; a pandas frame;
            or a Hugging Face dataset.
        inputs: A column's name, its position from 0, or a template such as "summarize: {article}". A source with
            two columns, or with columns named inputs and targets, needs neither this nor `targets`.
        targets: The column or template of the text to write, in the same forms as `inputs`. A column may hold a list
            of references for each row, or objects, which are written as JSON.
        metrics: Names from `ipu_t5.metrics`, or seqio metric functions.
        validation_size: Moves this share, or this number, of the "train" rows into a "validation" split.
        seed: Chooses the rows that `validation_size` moves.
        balance: Trains on each label equally often, by repeating the rows of the rare ones.
        attribute: The column that `Model`'s `group_by_attribute` goes by.
        **options: For what a file leaves in doubt, such as `encoding` or `header`. See `ipu_t5.data.tables.Options`.
            `encoding` may also be a dict, by split.
    """

    def __init__(
        self,
        splits: Mapping[str, Source] | Source,
        *,
        inputs: Column | None = None,
        targets: Column | None = None,
        metrics: Sequence[str | Metric] | str | Metric = ("accuracy",),
        validation_size: float | None = None,
        seed: int = 0,
        balance: bool = False,
        attribute: Column | None = None,
        **options: Any,
    ):
        self.metric_functions = as_metrics(metrics)
        for metric in self.metric_functions:
            metric_parameters(metric)
        self._encodings = dict(options.pop("encoding")) if isinstance(options.get("encoding"), Mapping) else {}
        self._options = Options.from_keywords(**options)
        self._columns = {
            "inputs": inputs,
            "targets": targets,
            **({} if attribute is None else {"attribute": attribute}),
        }
        fields = ColumnRequest(self._columns, self._options).names
        by_split: Any = splits if are_splits(splits, fields) else {"train": splits}
        self._sources = {str(split): resolve_source(source) for split, source in by_split.items()}
        for split, encoding in self._encodings.items():
            check_choice("A split in encoding", split, list(self._sources))
            Options(encoding=encoding)
        self.inputs = inputs
        self.validation_size = check_validation_size(validation_size, self._sources)
        self.seed = check_seed(seed)
        self.balance = check_type("balance", balance, bool)
        self.splits = (*self._sources, "validation") if self.validation_size else tuple(self._sources)
        self.name = name_of_source(self._sources.get("train", next(iter(self._sources.values()))))
        self._caches: dict[tuple[str, bool], RowCache] = {}

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}, with the splits {', '.join(self.splits)}>"

    def open(self, record: SplitRecord) -> DatasetTask:
        return DatasetTask(self, record)

    @property
    def defining_call(self) -> DefiningCall | None:
        metrics = list(map(metric_name, self.metric_functions))
        if not is_on_disk(self._sources) or None in metrics:
            return None
        arguments: dict[str, Any] = {"name": self.name, "splits": self._sources, **self._columns}
        if self.validation_size:
            arguments.update(validation_size=self.validation_size, seed=self.seed)
        if self.balance:
            arguments.update(balance=True)
        if self._encodings:
            arguments.update(encoding=self._encodings)
        return "add_task", {**arguments, **self._options.given(), "metrics": metrics}

    def read(self, split: str, lenient: bool) -> CachedRows:
        """A source's rows as its files are now. Each is the input's cells, the target, and any attribute."""
        source = _without_other_splits(self._sources, split)
        cache = self._caches.get((split, lenient))
        if cache is None or (is_on_disk(source) and source != cache.source):
            cells = None if self.inputs is None else Template(self.inputs, "inputs").cells_only()
            options = dataclasses.replace(self._options, encoding=self._encodings.get(split, self._options.encoding))
            request = ColumnRequest({**self._columns, "inputs": cells}, options, lenient=lenient)
            cache = self._caches[split, lenient] = RowCache(
                source, request, f"The {split!r} split of {self.name!r}", _digests
            )
        return cache.read()


def are_splits(given: Any, fields: Sequence[str] = ()) -> bool:
    """Whether it is a source for each split. A dict may also be one source, with its columns as the keys."""
    if not isinstance(given, Mapping) or not given:
        return False
    has_columns = {"inputs", "targets"} <= given.keys() or any(field in given for field in fields)
    return not has_columns or any(split in given for split in _USUAL_SPLITS)


def name_of_source(source: Any) -> str:
    """A name for a Task, from that of its first file."""
    if not is_on_disk(source):
        return "dataset"
    if not isinstance(source, Path):
        return name_of_source(next(iter(source.values() if isinstance(source, dict) else source)))
    return re.sub(r"[^A-Za-z0-9_]+", "_", source.name.partition(".")[0]).strip("_") or "files"


def _digests(row: Row) -> bytes:
    """A row's key, and a hash of its label."""
    return input_key(row[0]) + digest(references_of(row[1])[0].strip())


def _without_other_splits(sources: Mapping[str, Any], split: str) -> Any:
    """A split's source, whose globs leave out the files that other splits name. Training's yield to globs too."""
    others: set[Path] = set()
    for path in (path for name, source in sources.items() if name != split for path in _paths(source)):
        if split == "train" or path.exists():
            with contextlib.suppress(NotFoundError):  # That matters only to a call that reads it.
                others.update(file.resolve() for file in files_of(path))

    def narrowed(source: Any) -> Any:
        if isinstance(source, dict):
            return {name: narrowed(column) for name, column in source.items()}
        if not others or not is_on_disk(source) or all(path.exists() for path in _paths(source)):
            return source
        files = [
            file for path in _paths(source) for file in files_of(path) if file == path or file.resolve() not in others
        ]
        if not files:
            raise UserError(f"{_paths(source)[0]} matches only files of other splits than {split!r}. Narrow those.")
        return source if files == files_of(source) else files

    return narrowed(sources[split])


def _paths(source: Any) -> list[Path]:
    """A source's paths, with its globs as they are."""
    if isinstance(source, Path) or not is_on_disk(source):
        return [source] if isinstance(source, Path) else []
    return [path for part in (source.values() if isinstance(source, dict) else source) for path in _paths(part)]


class _Split(NamedTuple):
    """The rows of one split, which are all of a source's or a part."""

    rows: Sequence[Row]
    pairs: Sequence[Pair]
    source: CachedRows
    held_out: np.ndarray  # Of the source's rows: those that it has, or if it isn't validation, those that it lacks.
    is_held_out: bool

    def keys(self) -> np.ndarray:
        return self._part(as_keys([self.source.digests()])[0::2])

    def labels(self) -> np.ndarray:
        return self._part(as_keys([self.source.digests()])[1::2])

    def _part(self, values: np.ndarray) -> np.ndarray:
        return values[self.held_out] if self.is_held_out else np.delete(values, self.held_out)


class DatasetTask(TableTask):
    """A `Dataset`, as one call reads it: each source once, and without the rows that the run holds out."""

    def __init__(self, dataset: Dataset, record: SplitRecord):
        self.name = dataset.name
        self.splits = dataset.splits
        self.template = dataset.inputs
        self.metric_functions = dataset.metric_functions
        self._dataset = dataset
        self._record = record
        self._template = Template(0 if dataset.inputs is None else dataset.inputs, "inputs")
        self._splits: dict[str, _Split] = {}
        self._fingerprints: dict[str, str] = {}

    def pairs(self, split: str) -> Sequence[Pair]:
        return self._split(split).pairs

    def attributes(self, split: str) -> Sequence[str] | None:
        rows = self._split(split).rows
        return mapped(rows, lambda row: row[2].strip()) if not rows or len(rows[0]) > 2 else None

    def hold_out(self) -> None:
        if self._dataset.validation_size:
            self._split("train")

    def record_training(self, split: str) -> None:
        self._record.add_training(self.fingerprint(split), self._split(split).keys)

    def is_mostly_new(self, split: str) -> bool:
        return self._record.is_mostly_new(self.fingerprint(split), self._split(split).keys)

    def check(self) -> None:
        for split in self.splits:
            self._split(split)
        if "test" in self.splits:  # Otherwise its faults would show only once training is over.
            if not self.known_size("test"):
                raise empty_split_error(self.name, "test")
            if self.has_metrics:
                self.is_unlabelled("test", self.pairs("test"), (), needs_labels=False)

    def fingerprint(self, split: str) -> str:
        if split not in self._fingerprints:
            _, pairs, source, held_out, _ = self._split(split)
            if source.checksum is None:
                facts: Sequence[Any] = pairs
            else:
                facts = [source.checksum, self.template, hashlib.sha256(held_out.tobytes()).hexdigest()]
            self._fingerprints[split] = fingerprint_of([len(pairs), *facts])
        return self._fingerprints[split]

    def shortened_inputs(self, split: str, position: int, vocabulary: Vocabulary, length: int) -> str | None:
        if self._template.ends_in_its_field:
            return None
        cells = self._template.split_cells(self._split(split).rows[position][0])
        return truncate_fields(self._template.fill(cells), vocabulary, length)

    def also_in_train(self, split: str, positions: np.ndarray) -> int:
        if split == "train":
            return 0
        trained = self._record.trained
        if not len(trained.keys) and "train" in self.splits:  # The run has no record, or hasn't begun.
            with contextlib.suppress(NotFoundError):
                trained = KeySet(self._split("train").keys())
        return int(trained.has(self._split(split).keys()[positions]).sum())

    def row_groups(self, split: str, positions: Sequence[int]) -> RowGroups:
        if not self._dataset.balance:
            return [positions]
        labels = self._split(split).labels()
        distinct = len(np.unique(labels))
        if distinct > min(MAX_BALANCED_LABELS, len(labels) // 2):
            raise UserError(
                f"balance is for up to {MAX_BALANCED_LABELS:,} labels that recur, and the {len(labels):,} rows of "
                f"{self.name!r} have {distinct:,} different targets. Choose the labels' column, or leave balance out."
            )
        rows = np.asarray(positions)
        rows = rows[np.argsort(labels[rows], kind="stable")]
        return np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1)  # type: ignore[return-value]

    def _split(self, split: str) -> _Split:
        if split in self._splits:
            return self._splits[split]
        size, lenient = self._dataset.validation_size, self._record.began_without
        if split != "train" and not (size and split == "validation"):
            self._splits[split] = self._part(self._dataset.read(split, lenient), np.zeros(0, np.int64), False)
            return self._splits[split]
        source = self._dataset.read("train", lenient)
        held_out = self._divide(source)
        self._splits["train"] = self._part(source, np.sort(held_out), False)
        if size:
            self._splits["validation"] = self._part(source, held_out, True)
        return self._splits[split]

    def _divide(self, source: CachedRows) -> np.ndarray:
        """The positions of the source's rows that are held out."""
        record, size, seed = self._record, self._dataset.validation_size, self._dataset.seed
        if not (size or record.began_without or len(record.held_out)):
            return np.zeros(0, np.int64)
        if not source.rows:
            raise empty_split_error(self.name, "train")
        keys, labels = as_keys([source.digests()]).reshape(-1, 2).T
        if record.began_without:
            record.recover(self.name, mapped(source.rows, self._pair), keys, size, seed, for_attributes=False)
        held_out = record.divide_table(self.name, keys, labels, size, seed)
        if len(held_out) and not size:
            if len(held_out) == len(keys):
                raise UserError(
                    f"This run holds out every row of {self.name!r}. To train on them, use a new model_dir."
                )
            log.info(f"Leaving {len(held_out):,} rows out of {self.name!r}, since this run holds their inputs out.")
        return held_out

    def _part(self, source: CachedRows, held_out: np.ndarray, is_held_out: bool) -> _Split:
        rows = source.rows
        if is_held_out:
            rows = RowsOnDisk(len(held_out), lambda at: take(source.rows, held_out[at]))
        elif len(held_out):
            skips = functools.partial(np.searchsorted, held_out - np.arange(len(held_out)), side="right")
            rows = RowsOnDisk(len(rows) - len(held_out), lambda at: take(source.rows, at + skips(at)))
        if source.checksum is None:
            rows = list(rows)
        return _Split(rows, mapped(rows, self._pair), source, held_out, is_held_out)

    @functools.cached_property
    def _fill(self) -> Any:
        return self._template.filler(range(len(self._template.fields)), escapes=not self._record.began_without)

    def _pair(self, row: Row) -> Pair:
        return row[0] if self._template.is_column else self._fill(*self._template.split_cells(row[0])), row[1]
