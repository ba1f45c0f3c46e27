"""Sequence lengths and batch sizes, and the forms in which users give them."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Tuple, Union

from ipu_t5.core.checks import check_choice, check_int
from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import setting

SequenceLength = Union[int, Mapping[str, int], None]
BatchSize = Union[int, Tuple[str, int]]

DEFAULT_LENGTH = 512
MAX_LENGTH = 4096  # The most tokens in a text, unless the user gives a sequence_length. Attention's cost is quadratic.
MAX_GIVEN_LENGTH = 131_072  # For a sequence_length or a max_length. One head's attention would then take 64 GB.
MAX_BATCH_SIZE = 65_536  # Rows. T5's largest batches, of 2**20 tokens, have 2,048.
_BATCH_UNITS = ("sequences_per_batch", "tokens_per_batch", "sequences_per_replica", "tokens_per_replica")


class Lengths(NamedTuple):
    """The most tokens, EOS included, that a row holds on each side."""

    inputs: int = DEFAULT_LENGTH
    targets: int = DEFAULT_LENGTH

    @classmethod
    def of(cls, feature_lengths: Mapping[str, int]) -> Lengths:
        return cls(feature_lengths["inputs"], feature_lengths["targets"])

    def grown_to_fit(self, longest: Lengths, subject: str) -> Lengths:
        """Returns lengths that fit the `longest` text of each side. `subject` names the texts, for the error.

        Each is doubled until it does, so that fixed shapes seldom change.
        """
        grown = []
        for side, length, needed in zip(self._fields, self, longest):
            if needed > max(length, MAX_LENGTH):
                raise UserError(
                    f"In {subject}, one of the {side} has over {MAX_LENGTH:,} tokens, which is the limit when there is "
                    f"no {setting('sequence_length')}. Give a larger one to keep it whole, or any other to cut it."
                )
            while length < needed:
                length *= 2
            grown.append(length)
        return Lengths(*grown)


class BatchShape(NamedTuple):
    """The shape of a step's batch: its number of rows, their lengths, and whether they are packed."""

    size: int
    feature_lengths: Mapping[str, int]
    pack: bool

    @property
    def lengths(self) -> Lengths:
        return Lengths.of(self.feature_lengths)


def feature_lengths(sequence_length: SequenceLength) -> dict[str, int]:
    """Returns a length for `inputs`, `targets` and any further feature that the user named."""
    if not isinstance(sequence_length, Mapping):
        length = DEFAULT_LENGTH if sequence_length is None else sequence_length
        return dict.fromkeys(Lengths._fields, check_int("sequence_length", length, maximum=MAX_GIVEN_LENGTH))
    if not {"inputs", "targets"} <= set(sequence_length):
        raise UserError(
            f"sequence_length needs both 'inputs' and 'targets', as in {{'inputs': 512, 'targets': 64}}, "
            f"not {dict(sequence_length)!r}."
        )
    return {
        name: check_int(f"sequence_length[{name!r}]", length, maximum=MAX_GIVEN_LENGTH)
        for name, length in sequence_length.items()
    }


def rows_per_step(batch_size: BatchSize, lengths: Lengths, replicas: int = 1) -> int:
    """Resolves an int, or one of Mesh's `(unit, count)` pairs, to rows over all devices."""
    if not isinstance(batch_size, (tuple, list)) or len(batch_size) != 2:
        return check_int("batch_size", batch_size, maximum=MAX_BATCH_SIZE)
    unit = check_choice("batch_size's unit", batch_size[0], _BATCH_UNITS)
    count = check_int("batch_size", batch_size[1]) * (replicas if unit.endswith("replica") else 1)
    rows, remainder = divmod(count, 1 if unit.startswith("sequences") else max(lengths))
    if rows > MAX_BATCH_SIZE:
        raise UserError(f"batch_size {tuple(batch_size)!r} makes {rows:,} rows. Use at most {MAX_BATCH_SIZE:,}.")
    if remainder:
        raise UserError(
            f"batch_size {tuple(batch_size)!r} isn't a whole number of rows. "
            f"Use a multiple of the longest sequence length, {max(lengths)}."
        )
    return rows
