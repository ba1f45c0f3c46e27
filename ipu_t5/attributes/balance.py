"""Attributes with few texts: which are misspellings, and how often training draws extra texts for the others."""

from __future__ import annotations

import difflib
from typing import Mapping, Sequence

import numpy as np

from ipu_t5.attributes.corpus import Corpus
from ipu_t5.attributes.shared_phrases import distinct_texts
from ipu_t5.data.grouping import Attribute
from ipu_t5.errors import UserError
from ipu_t5.messages import log

_LOPSIDED = 10
_FEW_TEXTS = 5


def check_rare_attributes(corpus: Corpus) -> None:
    """Refuses a rare attribute that is a common one misspelt, and warns of the other rare ones."""
    sizes = {name: len(texts) for name, texts in zip(corpus.attributes, corpus.texts)}
    common = [name for name, size in sizes.items() if size > 2 * _FEW_TEXTS]
    rare = [name for name, size in sizes.items() if size < _FEW_TEXTS and common]
    for name, other in ((name, other) for name in rare for other in common if _are_alike(str(name), str(other))):
        raise UserError(
            f"The attribute {name!r} has only {sizes[name]} of the texts, and looks like a misspelling of {other!r}. "
            f"Correct it, or give it at least {_FEW_TEXTS} texts."
        )
    if rare:
        log.warning(f"The attributes {rare!r:.200} have under {_FEW_TEXTS} texts each, too few to learn them well.")


def extra_draws(corpus: Corpus, parts: Sequence[tuple[Mapping[Attribute, Sequence[str]], float]]) -> list[float]:
    """For each attribute, the chance that one of its texts takes an example's place in a step that isn't grouped.

    It brings each up to a tenth of the commonest's share. `parts` has each Task's texts and its share of the examples.
    """
    shares = dict.fromkeys(map(str, corpus.attributes), 0.0)
    for texts, rate in parts:
        for name, own in texts.items():
            shares[str(name)] += rate * len(own) / sum(map(len, texts.values()))
    lacking = (max(shares.values()) / _LOPSIDED - np.array(list(shares.values()))).clip(min=0)
    for index in lacking.nonzero()[0]:
        if len(distinct_texts(corpus.texts[index])) < _FEW_TEXTS:  # The network would learn so few by heart.
            lacking[index] = 0
    return (lacking / (sum(shares.values()) + lacking.sum())).tolist()


def _are_alike(first: str, second: str) -> bool:
    """As "postive" and "Positive" are to "positive". Names such as "level1" and "level2" are meant to differ."""
    first, second = first.casefold(), second.casefold()
    is_close = abs(len(first) - len(second)) <= 1 and difflib.SequenceMatcher(None, first, second).ratio() > 0.85
    return first == second or (is_close and (first + second).isalpha())
