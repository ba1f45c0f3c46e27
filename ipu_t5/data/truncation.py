"""Truncating a templated input: its longest field is shortened, and the template's own words are kept."""

from __future__ import annotations

from typing import Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.data.tables.templates import FilledText
from ipu_t5.tokenizers.vocabulary import Vocabulary


def truncate_fields(text: FilledText, vocabulary: Vocabulary, length: int) -> str:
    """The text, in at most `length` tokens with EOS. Several long fields end up equally long."""
    excess = vocabulary.lengths([text])[0] - length
    if excess <= 0:
        return text
    tokens = [vocabulary.encode(cell) for cell in text.cells]
    cap = max(map(len, tokens))
    while excess > 0:  # Tokens can merge or split where a field meets the template, so it may take another round.
        if not cap:
            raise UserError(
                f"The template {text.template} takes {length + excess} tokens without its fields, and the inputs' "
                f"sequence_length is {length}. Raise that, or shorten the template."
            )
        cap = _lower_cap(cap, [len(ids) for ids in tokens], excess)
        cells = [_truncate_cell(cell, ids, cap, vocabulary) for cell, ids in zip(text.cells, tokens)]
        result = text.template.fill(cells)
        excess = vocabulary.lengths([result])[0] - length
    return result


def _truncate_cell(cell: str, ids: list[int], cap: int, vocabulary: Vocabulary) -> str:
    """As much of a cell as takes `cap` of its `ids`."""
    if len(ids) <= cap:
        return cell
    if cell.startswith(decoded := vocabulary.decode(ids[:cap])):
        return decoded
    # The vocabulary rewrites it, as it does runs of spaces, so the place must be searched for.
    too_short, enough = 0, len(cell)
    while enough - too_short > 1:
        middle = (too_short + enough) // 2
        has_them = vocabulary.encode(cell[:middle])[:cap] == ids[:cap]
        too_short, enough = (too_short, middle) if has_them else (middle, enough)
    return cell[:enough]


def _lower_cap(cap: int, sizes: Sequence[int], excess: int) -> int:
    """The highest cap on each of `sizes` that takes away `excess` more tokens than `cap` does."""
    while cap and excess > 0:
        excess -= sum(size >= cap for size in sizes)
        cap -= 1
    return cap
