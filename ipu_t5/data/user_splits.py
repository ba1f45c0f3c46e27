"""The splits that were given to `add_task`, as pairs of input and target text."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from ipu_t5.core.checks import check_int
from ipu_t5.data.tables import Column, ColumnRequest, Options, Row, RowCache, Source, is_on_disk, resolve_source
from ipu_t5.data.tables.row_cache import RowsOnDisk, take
from ipu_t5.data.tables.splitting import check_validation_size, train_test_split
from ipu_t5.data.tables.templates import Template
from ipu_t5.data.truncation import truncate_fields
from ipu_t5.tokenizers.vocabulary import Vocabulary


class UserSplits:
    """A user's splits, read when first needed, with any validation split held out of the training rows."""

    def __init__(
        self,
        task_name: str,
        sources: Mapping[str, Source],
        columns: Mapping[str, Column | None],
        options: Options,
        validation_size: float | None = None,
        seed: int = 0,
    ):
        self._sources = {str(split): resolve_source(source) for split, source in sources.items()}
        self.inputs = columns["inputs"]
        self._template = None if self.inputs is None else Template(self.inputs, "inputs")
        self._caches: dict[tuple[str, bool], RowCache] = {}  # By split, and by whether it has only the inputs' cells.
        for split, source in self._sources.items():
            name = f"The {split!r} split of {task_name!r}"
            self._caches[split, False] = RowCache(source, ColumnRequest(columns, options), name)
            if self._template:
                cells = {**columns, "inputs": self._template.cells_only()}
                self._caches[split, True] = RowCache(source, ColumnRequest(cells, options, quiet=True), name)
        self._size = check_validation_size(validation_size, self._sources)
        self._seed = check_int("seed", seed, minimum=0)
        self.names = [*self._sources, "validation"] if self._size else list(self._sources)
        holdout = {"validation_size": self._size, "seed": self._seed} if self._size else {}
        self._arguments = {**columns, **holdout, **options.given()}
        self._held_out: dict[bool, tuple[Sequence[Row], tuple[Sequence[Row], Sequence[Row]]]] = {}
        self._shortened: dict[str, tuple[Sequence[Row], Vocabulary, int, Sequence[Row]]] = {}

    def arguments(self) -> dict[str, Any] | None:
        """`add_task`'s arguments other than `name` and `metrics`, or None if a source is in memory."""
        return {"splits": self._sources, **self._arguments} if is_on_disk(self._sources) else None

    def pairs(self, split: str) -> Sequence[Row]:
        """A split's (input, target) texts, whole."""
        return self._rows(split, cells_only=False)

    def shortened_pairs(self, split: str, vocabulary: Vocabulary, length: int) -> Sequence[Row]:
        """The pairs, with long inputs cut field by field, if cutting off the end would lose more than it must."""
        whole = self.pairs(split)
        template = self._template
        if template is None or template.ends_in_its_field:
            return whole
        if split in self._shortened:
            of_rows, of_vocabulary, of_length, remembered = self._shortened[split]
            if of_rows is whole and of_vocabulary == vocabulary and of_length == length:
                return remembered

        def take_shortened(positions: np.ndarray) -> list[Row]:
            rows = take(whole, positions)
            long = np.flatnonzero(np.array(vocabulary.lengths([inputs for inputs, _ in rows])) > length)
            # Only a long row needs its cells, for which the source is read a second time.
            with_cells = take(self._rows(split, cells_only=True), positions[long]) if len(long) else []
            for index, (cells, targets) in zip(long, with_cells):
                rows[index] = truncate_fields(template.fill(template.split_cells(cells)), vocabulary, length), targets
            return rows

        found: Sequence[Row] = RowsOnDisk(len(whole), take_shortened)
        found = found if isinstance(whole, RowsOnDisk) else list(found)
        self._shortened[split] = whole, vocabulary, length, found
        return found

    def _rows(self, split: str, cells_only: bool) -> Sequence[Row]:
        if not self._size or split not in ("train", "validation"):
            return self._caches[split, cells_only].rows()
        rows = self._caches["train", cells_only].rows()
        if cells_only not in self._held_out or self._held_out[cells_only][0] is not rows:
            self._held_out[cells_only] = rows, train_test_split(rows, self._size, self._seed)
        kept, held_out = self._held_out[cells_only][1]
        return kept if split == "train" else held_out
