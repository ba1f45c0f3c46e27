"""Batches from a script's data set and collator, in an order that can be resumed."""

from __future__ import annotations

import hashlib
import itertools
import multiprocessing
import pickle
import types
from dataclasses import dataclass
from typing import Any, Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers.trainer_pt_utils import get_length_grouped_indices
from transformers.trainer_utils import has_length

from ipu_t5.checkpoints.weights import digest_of
from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.global_generators import seeded_globally
from ipu_t5.core.seeds import derive_seed
from ipu_t5.nn.features import Features
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.training.interrupts import blocked_signals, leave_signals_to_parent

_PROBED_EXAMPLES = 8


def count_rows(batch: Features) -> int:
    return next(len(value) for value in batch.values() if torch.is_tensor(value) and value.dim())


def take_rows(batch: Features, rows: slice) -> Features:
    """A slice of a batch's rows. Values that don't have one entry for each row are kept whole."""
    count = count_rows(batch)
    by_row = {name: x for name, x in batch.items() if isinstance(x, list) or (torch.is_tensor(x) and x.dim())}
    return {**batch, **{name: x[rows] for name, x in by_row.items() if len(x) == count}}


def split_rows(batch: Features, count: int) -> list[Features]:
    """`count` parts, as even as can be."""
    edges = [count_rows(batch) * index // count for index in range(count + 1)]
    return [take_rows(batch, slice(*pair)) for pair in zip(edges, edges[1:])]


def batch_digest(batch: Features) -> str:
    return digest_of({name: x.detach() for name, x in batch.items() if torch.is_tensor(x)})


@dataclass(frozen=True)
class _Collate:
    collator: Callable[[list[Any]], Any]
    columns: Collection[str] | None  # Those to keep.

    def __call__(self, examples: list[Any]) -> Features:
        if self.columns is not None:
            examples = [{k: x[k] for k in x if k in self.columns} if isinstance(x, Mapping) else x for x in examples]
        batch = self.collator(examples)
        if not isinstance(batch, Mapping) or not any(isinstance(x, (np.ndarray, torch.Tensor)) for x in batch.values()):
            raise UserError(
                "The collator must return a dictionary of tensors, named as the model's arguments are. If it makes "
                "them from other columns, set remove_unused_columns=False."
            )
        return {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in batch.items() if v is not None}


@dataclass(frozen=True)
class _SeededBatches(Dataset):
    """Collated batches. Each seeds its own random transforms, so that neither workers nor resuming change them."""

    dataset: Any
    collate: _Collate
    batches: Sequence[tuple[int, list[int]]]  # A seed and the examples' indices.

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Features:
        seed, indices = self.batches[index]
        several = getattr(self.dataset, "__getitems__", None)
        with seeded_globally(seed):
            return self.collate(several(indices) if several else [self.dataset[index] for index in indices])


class BatchLoader:
    """Loads batches of `rows` examples. Each is for `parts` updates, so a last one of fewer rows is dropped."""

    def __init__(
        self,
        dataset: Any,
        collator: Callable[[list[Any]], Any],
        columns: Collection[str] | None,
        args: IPUTrainingArguments,
        rows: int,
        parts: int,
        drops_short: bool,
        on_ipu: bool,
    ):
        self.rows, self.parts = rows, parts
        self._min_rows = min_rows = rows if drops_short else parts
        self._args = args
        self._on_ipu = on_ipu
        self._original = dataset
        self.dataset = _without_other_columns(dataset, columns)
        self._collate = _Collate(collator, columns)
        self._is_stream = isinstance(dataset, IterableDataset)
        self._shapes: dict[str, list[int]] | None = None
        self.examples = len(dataset) if has_length(dataset) else None
        self.count: int | None = None  # Of batches.
        if self.examples is not None:
            full, left_over = divmod(self.examples, rows)
            self.count = full + 1 if left_over >= min_rows else full
        if self.count == 0:
            remedy = (
                "Use a smaller batch or more examples, without dataloader_drop_last" if self.examples else "Add some"
            )
            raise UserError(f"The data set has {self.examples} examples, and a batch needs {min_rows}. {remedy}.")
        self._workers = self._worker_options()

    def __len__(self) -> int:
        if self.count is None:
            raise TypeError("This data set has no length.")
        return self.count

    def __iter__(self) -> Iterator[Features]:
        """The batches in the data set's own order."""
        return self._read(None, 0)

    def first(self) -> Features:
        """A batch to plan and compile with. On an IPU, it also finds dynamic padding before anything is compiled."""
        with seeded_globally(self._seed("first")):
            examples = list(itertools.islice(self._examples(), _PROBED_EXAMPLES))
            if not examples:
                raise UserError("The data set has no examples. Add some.")
            if self._on_ipu:
                for example in examples:
                    self._checked(self._collate([example]))
            return self._checked(self._collate(examples))

    def fingerprint(self) -> str:
        """A hash of what the collator makes of the examples, whatever the batch size and the seed."""
        digest = hashlib.sha256()
        examples = self._examples()
        groups = iter(lambda: list(itertools.islice(examples, _PROBED_EXAMPLES)), [])
        for batch in _seeding_each(map(self._collate, groups), seed=0):
            digest.update(batch_digest(batch).encode())
        return digest.hexdigest()[:16]

    def epoch(self, epoch: int, skipped: int) -> Iterator[Features]:
        """An epoch's batches after the first `skipped`. A data set without a length is one endless epoch."""
        if self.count is not None:
            return self._read(epoch, skipped)
        return itertools.islice(self._endless_epochs(), skipped, None)

    def _examples(self) -> Iterator[Any]:
        yield from self.dataset if self._is_stream else map(self.dataset.__getitem__, range(self.examples or 0))

    def _endless_epochs(self) -> Iterator[Features]:
        for epoch in itertools.count():
            batch = None
            for batch in self._read(epoch, 0):
                yield batch
            if batch is None:
                raise UserError(f"Pass {epoch + 1} over the data set gave no batch. Make it one that can start again.")

    def _read(self, epoch: int | None, skipped: int) -> Iterator[Features]:
        loader: Iterable[Features]
        purpose = "evaluation" if epoch is None else epoch
        # Without a generator of its own, a loader draws its workers' seeds from the user's.
        options = {"generator": torch.Generator().manual_seed(self._seed("workers", purpose)), **self._workers}
        if self._is_stream:
            if epoch is not None and hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            unseeded = DataLoader(self.dataset, self.rows, collate_fn=self._collate, **options)
            stream = _start(unseeded) if self._workers else _seeding_each(unseeded, self._seed("stream", purpose))
            loader = itertools.islice((x for x in stream if count_rows(x) >= self._min_rows), skipped, None)
        else:
            order = self._order(epoch)
            batches = [
                (self._seed("batch", purpose, index), order[index * self.rows :][: self.rows])
                for index in range(skipped, len(self))
            ]
            seeded = _SeededBatches(self.dataset, self._collate, [(seed, x.tolist()) for seed, x in batches])
            loader = _start(DataLoader(seeded, batch_size=None, collate_fn=dict, **options))
        return map(self._checked, loader)

    def _order(self, epoch: int | None) -> torch.Tensor:
        strategy = self._args.train_sampling_strategy
        if epoch is None or strategy == "sequential":
            return torch.arange(len(self.dataset))
        generator = torch.Generator().manual_seed(self._seed("order", epoch))
        if strategy == "random":
            return torch.randperm(len(self.dataset), generator=generator)
        return torch.tensor(get_length_grouped_indices(self._lengths(), self.rows, generator=generator))

    def _lengths(self) -> list[int]:
        if self._args.length_column_name in getattr(self._original, "column_names", ()):
            return list(self._original[self._args.length_column_name])
        with seeded_globally(self._seed("lengths")):
            return [
                max(len(x) for x in example.values() if hasattr(x, "__len__") and np.ndim(x))
                for example in self._examples()
            ]

    def _seed(self, *purpose: str | int) -> int:
        return derive_seed(self._args.seed if self._args.data_seed is None else self._args.data_seed, *purpose)

    def _checked(self, batch: Features) -> Features:
        """Checks that a batch for an IPU has the same tensors and shapes as the first."""
        if not self._on_ipu:
            return batch
        if others := [name for name, value in batch.items() if not torch.is_tensor(value)]:
            raise UserError(
                f"An IPU takes only tensors, and the batch's {others[0]!r} isn't one. Drop it in the collator."
            )
        shapes = {name: list(value.shape[1:]) for name, value in batch.items()}
        self._shapes = self._shapes or shapes
        if changed := [name for name in {**shapes, **self._shapes} if shapes.get(name) != self._shapes.get(name)]:
            name = changed[0]
            raise UserError(
                f"An IPU needs fixed shapes, but a row of {name} was {self._shapes.get(name)} in one batch and "
                f"{shapes.get(name)} in another. Pad and cut to one length, labels too: give the tokenizer or feature "
                "extractor padding='max_length', max_length=N and truncation=True. Many scripts have a "
                "--pad_to_max_length flag for that."
            )
        return {name: batch[name] for name in self._shapes}  # Inputs reach the device by position.

    def _worker_options(self) -> dict[str, Any]:
        if not self._args.dataloader_num_workers:
            return {}
        # A fork would inherit the IPUs' driver state.
        method = "spawn" if self._on_ipu else multiprocessing.get_context().get_start_method()
        if method != "fork":
            try:
                pickle.Pickler(types.SimpleNamespace(write=lambda data: None)).dump((self.dataset, self._collate))
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise UserError(
                    f"Loader workers are sent the data set, its transforms and the collator, and one of them can't be "
                    f"pickled ({first_line(error)}). Use a class or function from the top of a module in place of a "
                    "lambda or inner function, or set dataloader_num_workers=0."
                ) from None
        count = self._args.dataloader_num_workers
        return {"num_workers": count, "multiprocessing_context": method, "worker_init_fn": _start_worker}


def _start(loader: DataLoader) -> Iterator[Features]:
    with blocked_signals():
        return iter(loader)


def _start_worker(index: int) -> None:
    leave_signals_to_parent()  # Its death would be an error in the trainer, perhaps in the middle of an update.


def _seeding_each(batches: Iterable[Features], seed: int) -> Iterator[Features]:
    """The batches, each read with the global generators seeded for it."""
    with seeded_globally(seed):
        iterator = iter(batches)
    for index in itertools.count():
        with seeded_globally(derive_seed(seed, index)):
            batch = next(iterator, None)
        if batch is None:
            return
        yield batch


def _without_other_columns(dataset: Any, columns: Collection[str] | None) -> Any:
    """Drops the columns that the model won't read, so that they aren't decoded. A transform may need any column."""
    is_table = hasattr(dataset, "remove_columns") and not isinstance(dataset, IterableDataset)
    if columns is None or not is_table or getattr(dataset, "format", {}).get("type") == "custom":
        return dataset
    if not set(columns) & set(dataset.column_names):
        raise UserError(
            f"None of the columns {dataset.column_names} is an argument of the model. Preprocess the data set, or if "
            "the collator does that, set remove_unused_columns=False."
        )
    return dataset.remove_columns([name for name in dataset.column_names if name not in columns])
