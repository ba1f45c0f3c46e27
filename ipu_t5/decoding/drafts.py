"""Drafts from the input: where an output is copying its input, the input's next tokens are a good guess at its own."""

from __future__ import annotations

import collections
from typing import Sequence

_LONGEST_MATCH = 8  # The tokens that are compared to choose between places in the input.
_RECENT = 8  # The tokens by which an output is judged to be copying.


class InputDrafter:
    """Proposes the tokens that follow, in `inputs`, the place that best matches the end of an output."""

    def __init__(self, inputs: Sequence[int]):
        self._inputs = inputs
        self._places = collections.defaultdict(list)  # For each token, the indices just after it
        for index, token in enumerate(inputs, 1):
            self._places[token].append(index)
        self._pairs = set(zip(inputs, inputs[1:]))

    def propose(self, output: Sequence[int], limit: int) -> Sequence[int]:
        """At most `limit` tokens to follow `output`. There are none if its last token isn't in the input."""
        places = self._places.get(output[-1]) if output else None
        if not places:
            return ()
        # Of equal matches it takes the last, since a correction follows what it corrects.
        start = max(reversed(places), key=lambda place: self._match_length(output, place))
        return self._inputs[start : start + limit]

    def is_copying(self, output: Sequence[int]) -> bool:
        """Whether at least half of the recent pairs of tokens in `output` are in the input, so that a draft may pay."""
        recent = output[-_RECENT - 1 :]
        return 2 * sum(map(self._pairs.__contains__, zip(recent, recent[1:]))) >= len(recent) - 1

    def _match_length(self, output: Sequence[int], end: int) -> int:
        most = min(_LONGEST_MATCH, len(output), end)
        return next((back for back in range(most) if output[-1 - back] != self._inputs[end - 1 - back]), most)
