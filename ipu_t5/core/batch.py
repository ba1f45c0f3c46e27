"""Examples and batches: token ids on the host, before any layout or device."""

from __future__ import annotations

import heapq
import math
from dataclasses import dataclass, field
from typing import Sequence

import numpy as np


@dataclass(frozen=True, eq=False)
class Example:
    """One pair of token sequences, neither of them empty or padded."""

    inputs: np.ndarray  # [input length]
    targets: np.ndarray  # [target length]
    weights: np.ndarray | None = None  # [target length]: each target token's weight in the loss. None means 1.
    prefix: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # Read by the decoder, never predicted.
    attribute: int = 0  # The index of the attribute to write in, for a network with attribute embeddings.

    @property
    def decoder_length(self) -> int:
        return len(self.prefix) + len(self.targets)

    @property
    def loss_tokens(self) -> int:
        """How many target tokens count in the loss."""
        return len(self.targets) if self.weights is None else int(np.count_nonzero(self.weights))


@dataclass(frozen=True)
class Batch:
    """The examples of one optimizer step, in rows. A row holds one example, or several when packed."""

    rows: Sequence[Sequence[Example]]
    attribute: str | int | None = None
    epoch: float | None = None  # The epochs that have been read once this batch has, if the data's size is known.

    @property
    def examples(self) -> list[Example]:
        return [example for row in self.rows for example in row]

    @property
    def num_examples(self) -> int:
        return sum(map(len, self.rows))

    @property
    def num_tokens(self) -> int:
        return sum(len(example.inputs) + len(example.targets) for example in self.examples)

    @property
    def loss_tokens(self) -> int:
        """The count that the step's summed loss is divided by."""
        return sum(example.loss_tokens for example in self.examples)

    def shares(self, count: int, equal_rows: bool = False) -> list[Batch]:
        """Splits it into `count` batches of about equal tokens, and with `equal_rows`, of about equal rows.

        Rows are dealt out longest first, each to the share with the fewest tokens. Some shares may stay empty.
        """
        max_rows = math.ceil(len(self.rows) / count) if equal_rows else math.inf
        tokens = [sum(len(example.inputs) + example.decoder_length for example in row) for row in self.rows]
        shares: list[list[Sequence[Example]]] = [[] for _ in range(count)]
        loads = [(0, share) for share in range(count)]
        for index in sorted(range(len(tokens)), key=lambda index: -tokens[index]):
            load, share = heapq.heappop(loads)
            shares[share].append(self.rows[index])
            if len(shares[share]) < max_rows:
                heapq.heappush(loads, (load + tokens[index], share))
        return [Batch(rows, self.attribute) for rows in shares]
