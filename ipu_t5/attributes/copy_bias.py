"""`CopyBias`, the logits processor that makes a rewrite follow its source more closely, or less."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Mapping, Sequence

from torch import Tensor


@dataclass(frozen=True)
class CopyBias:
    """Adds a bias to the score of the token that would go on copying the source."""

    source: Sequence[int]  # Ends with EOS.
    biases: Sequence[float]  # For each of those tokens.
    penalties: Mapping[int, float] = field(default_factory=dict)  # By id, wherever the output has got to.

    @classmethod
    def of_strength(cls, source: Sequence[int], strength: float) -> CopyBias:
        """Divides the odds of copying by the square of `strength`."""
        return cls(source, [-2 * math.log(strength)] * len(source))

    def __call__(self, beams: Tensor, scores: Tensor) -> Tensor:
        for row, beam in enumerate(beams.tolist()):
            if (place := self._place(beam[1:])) is not None:
                scores[row, self.source[place]] += self.biases[place]
        for token, penalty in self.penalties.items():
            scores[:, token] -= penalty
        return scores

    def _place(self, output: Sequence[int]) -> int | None:
        """The end of the longest run of the source that the output ends with. Of equal runs, the nearest wins."""
        if not output:
            return 0
        runs = [(self._run(output, end), -abs(end - len(output)), end) for end in range(len(self.source))]
        length, _, end = max(runs)
        return end if length else None

    def _run(self, output: Sequence[int], end: int) -> int:
        length = 0
        while length < min(end, len(output)) and self.source[end - 1 - length] == output[-1 - length]:
            length += 1
        return length
