"""A user's splits, as pairs of input and target text."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ipu_t5.data.tables import Column, Options, Request, Row, Source, Store, is_on_disk, settled
from ipu_t5.data.tables.order import carve, checked_size
from ipu_t5.settings import whole_number


class UserSplits:
    def __init__(
        self,
        task_name: str,
        sources: Mapping[str, Source],
        columns: Mapping[str, Column | None],
        options: Options,
        validation_size: float | None = None,
        seed: int = 0,
    ):
        self._sources = {str(split): settled(source) for split, source in sources.items()}
        self._stores = {
            split: Store(source, Request(columns, options), f"The {split!r} split of {task_name!r}")
            for split, source in self._sources.items()
        }
        self._size = checked_size(validation_size, self._sources)
        self._seed = whole_number("seed", seed, minimum=0)
        self.names = [*self._sources, *(["validation"] if self._size else [])]
        carving = {"validation_size": self._size, "seed": self._seed} if self._size else {}
        self._arguments = {**columns, **carving, **options.given()}
        self._carved: tuple[Sequence[Row], tuple[Sequence[Row], Sequence[Row]]] | None = None

    def arguments(self) -> dict[str, Any] | None:
        return {"splits": self._sources, **self._arguments} if is_on_disk(self._sources) else None

    def pairs(self, split: str) -> Sequence[Row]:
        if not self._size or split not in ("train", "validation"):
            return self._stores[split].rows()
        rows = self._stores["train"].rows()
        if self._carved is None or self._carved[0] is not rows:
            self._carved = rows, carve(rows, self._size, self._seed)
        kept, held_out = self._carved[1]
        return kept if split == "train" else held_out
