"""Several references for each row, in the form that each metric takes them."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

from ipu_t5.metrics import classification, text
from ipu_t5.metrics.groups import Metric


def targets_for(metric: Metric, references: Sequence[Sequence[str]], predictions: Sequence[Any]) -> Sequence[Any]:
    """The `targets` to give a metric, from a list of references for each row.

    BLEU and chrF take them by sets. A metric of labels takes the one that was predicted, or else the first. Any other,
    such as a user's own, takes the lists as they are.
    """
    function = getattr(metric, "func", metric)  # It may be a `functools.partial`.
    if function in (text.bleu, text.chrf):
        return list(map(list, itertools.zip_longest(*references)))
    if getattr(function, "__module__", None) == classification.__name__:
        return [found if found in row else row[0] for row, found in zip(references, predictions)]
    return references
