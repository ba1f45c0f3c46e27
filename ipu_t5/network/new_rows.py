"""Rows of a frozen embedding table or head that are trained: those of the pieces that a run has added."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_t5.deferred import value_of


class NewRows(nn.Module):
    """Stands in for a table's rows from `start` on, and makes the table longer if they pass its end.

    `weight` is in units of `scale`. A pretrained T5's embeddings are a hundred times the size of its other weights,
    and AdamW's steps would otherwise be too small to move them.
    """

    def __init__(self, start: int, weight: nn.Parameter, scale: float):
        super().__init__()
        self.start, self.stop, self.weight, self.scale = start, start + len(weight), weight, scale

    def values(self) -> Tensor:
        """[rows, d_model], with no gradient."""
        return value_of(self.weight) * self.scale

    def into_table(self, table: Tensor) -> Tensor:
        """[frozen rows, d_model] -> [all rows, d_model]"""
        return self.spliced(table, self.weight * self.scale, dim=0)

    def into_logits(self, logits: Tensor, x: Tensor) -> Tensor:
        """`logits` are the frozen head's for `x`. [..., frozen rows] -> [..., all rows]"""
        return self.spliced(logits, F.linear(x, self.weight * self.scale), dim=-1)

    def look_up(self, tokens: Tensor, table: Tensor) -> Tensor:
        """[...] -> [..., d_model]"""
        is_new = ((tokens >= self.start) & (tokens < self.stop)).to(tokens.dtype)
        old = F.embedding(tokens * (1 - is_new), table).float()
        new = F.embedding((tokens - self.start) * is_new, self.weight).float() * self.scale
        return torch.where(is_new[..., None] > 0, new, old)

    def spliced(self, frozen: Tensor, new: Tensor, dim: int) -> Tensor:
        parts, spare = [frozen.narrow(dim, 0, self.start), new], frozen.shape[dim] - self.stop
        return torch.cat([*parts, frozen.narrow(dim, self.stop, spare)] if spare > 0 else parts, dim)
