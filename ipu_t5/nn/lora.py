"""LoRA (Hu et al. 2021): its settings, its layer, and the new embedding rows that it trains beside a frozen table."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_t5.core.checks import check_float, check_int
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.meta_tensors import value_of
from ipu_t5.nn.dropout import dropout

ALL_LINEAR = "all-linear"
_MAX_RANK = 4096  # The widest T5's d_model, at which `B @ A` can be any matrix at all.


@dataclass(frozen=True)
class LoRA:
    """LoRA's settings. It freezes the model, and trains `alpha / rank * B @ A` as an addition to some matrices.

    Args:
        rank: The inner size of `B @ A`, at most 4,096.
        alpha: Scales the addition.
        dropout: The dropout rate on the addition's inputs.
        targets: As PEFT's `target_modules`: the last dotted parts of names, such as "q", "wo" or
            "EncDecAttention.k"; "all-linear" for every matrix in the layers; or a regular expression for whole names.
    """

    rank: int = 8
    alpha: float = 32.0
    dropout: float = 0.0
    targets: Sequence[str] | str = ("q", "v")

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", check_int("LoRA's rank", self.rank, maximum=_MAX_RANK))
        object.__setattr__(self, "alpha", check_float("LoRA's alpha", self.alpha, minimum=1e-6, below=1e6))
        object.__setattr__(self, "dropout", check_float("LoRA's dropout", self.dropout, below=1))
        targets = self.targets
        if isinstance(targets, str):
            try:
                re.compile(targets)
            except re.error as error:
                raise UserError(f"LoRA's targets isn't a regular expression ({error}). Give a list of names.") from None
        elif isinstance(targets, (list, tuple, set)) and targets and all(isinstance(name, str) for name in targets):
            object.__setattr__(self, "targets", tuple(sorted(set(targets))))
        else:
            raise UserError(f"LoRA's targets must be a list such as ['q', 'v'], or {ALL_LINEAR!r}, not {targets!r}.")

    def choose(self, names: Sequence[str]) -> list[str]:
        """The targets among the `names` of a network's projections."""
        if self.targets == ALL_LINEAR:
            return list(names)
        is_pattern = isinstance(self.targets, str)
        chosen: set[str] = set()
        for target in [self.targets] if isinstance(self.targets, str) else self.targets:
            pattern = re.compile(target if is_pattern else rf"(.*\.)?{re.escape(target)}")
            found = set(filter(pattern.fullmatch, names))
            if not found:
                ends = sorted({name.rpartition(".")[2] for name in names})
                raise UserError(
                    f"LoRA's target {target!r} matches no matrix in this model's layers."
                    f"{'' if is_pattern else did_you_mean(target, ends)} Give a list of some of {ends}, "
                    f"{ALL_LINEAR!r}, or a regular expression for whole names such as {names[0]!r}."
                )
            chosen |= found
        return [name for name in names if name in chosen]


class BaseWeights(NamedTuple):
    """The frozen weights that an adapter was trained on."""

    name: str | None  # A hub name or folder. None means that the run keeps a copy.
    fingerprint: str
    commit: str | None = None  # Of a hub name. Release 0.1.0 recorded none.


class LoRALayer(nn.Module):
    """A LoRA adapter: the low-rank term that is added to a projection's output. Its weights start empty."""

    def __init__(self, d_in: int, d_out: int, settings: LoRA):
        super().__init__()
        self.A = nn.Parameter(torch.empty(settings.rank, d_in, dtype=torch.float32))
        self.B = nn.Parameter(torch.empty(d_out, settings.rank, dtype=torch.float32))
        self.scale = settings.alpha / settings.rank
        self.dropout = settings.dropout

    def reset_parameters(self, generator: torch.Generator) -> None:
        """Draws PEFT's initial weights, with which it adds nothing until it has been trained."""
        bound = self.A.shape[1] ** -0.5
        self.A.detach().uniform_(-bound, bound, generator=generator)
        self.B.detach().zero_()

    @property
    def dropout_is_active(self) -> bool:
        return self.training and self.dropout > 0

    def forward(self, x: Tensor) -> Tensor:
        low_rank = F.linear(dropout(x, self.dropout) if self.dropout_is_active else x, self.A)  # [..., rank]
        return F.linear(low_rank * self.scale, self.B)


class TrainableEmbeddingRows(nn.Module):
    """Trainable embedding rows, which replace a table's from `start` on, and lengthen it if they pass its end.

    `weight` is in units of `scale`. A pretrained T5's embeddings are a hundred times the size of its other weights,
    and AdamW's steps would otherwise be too small to move them.
    """

    def __init__(self, start: int, weight: nn.Parameter, scale: float):
        super().__init__()
        self.start, self.stop = start, start + len(weight)
        self.weight = weight
        self.scale = scale

    def values(self) -> Tensor:
        """The rows as a table would hold them, [rows, d_model], with no gradient."""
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
        """`frozen`, with `new` in place of its entries from `start` to `stop` along `dim`."""
        parts = [frozen.narrow(dim, 0, self.start), new]
        if frozen.shape[dim] > self.stop:
            parts.append(frozen.narrow(dim, self.stop, frozen.shape[dim] - self.stop))
        return torch.cat(parts, dim)
