"""Saving what can be saved when a step's loss or gradient isn't finite, or it doesn't fit in memory."""

from __future__ import annotations

import collections
import statistics
from typing import Iterator, Sequence

from ipu_t5.batch import Batch
from ipu_t5.deferred import value_of
from ipu_t5.errors import NoMemoryError, NotFiniteError
from ipu_t5.estimators.interface import Predictor
from ipu_t5.training.loop import Hook, Record
from ipu_t5.training.saving import Saver

SKIPPED = "skipped_batches"  # In a checkpoint's state: how many after its place in the data have failed.

_WINDOW = 200
_LARGEST_SOUND_WEIGHT = 1e5  # Far beyond it, layer norms overflow to zeros, and the loss looks ordinary again.


class Rescue(Hook):
    """Either the batch is at fault, and the steps before it are worth saving, or the weights have already diverged.

    Saving those would have every later attempt resume from them. The batch before, which went well, tells which it is.
    """

    def __init__(self, saver: Saver, predictor: Predictor):
        self._saver, self._predictor = saver, predictor
        self._batches: collections.deque[Batch] = collections.deque(maxlen=2)
        self._losses: collections.deque[float] = collections.deque(maxlen=_WINDOW)

    def watching(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._batches.append(batch)
            yield batch

    def on_steps(self, records: Sequence[Record]) -> None:
        self._losses.extend(record["loss"] for record in records)

    def on_refused_step(self, step: int, error: NotFiniteError | NoMemoryError) -> None:
        is_saved = step == self._saver.saved_step
        if isinstance(error, NoMemoryError):
            if not is_saved:
                self._saver.save(step)
                raise NoMemoryError(f"{error} Step {step} is saved, with the data at the next batch.") from None
            return
        if is_saved:  # Its checkpoint would lead back to this same batch.
            self._saver.amend(lambda state: {**state, SKIPPED: state.get(SKIPPED, 0) + 1})
        elif self._weights_are_sound():
            self._saver.save(step)
        else:
            return
        raise NotFiniteError(
            f"{error.finding}, so that step wasn't made. The weights are saved at step {step}. Run it again to go on "
            "from the next batch. If this recurs, use a lower learning rate, or precision='float32'."
        ) from None

    def _weights_are_sound(self) -> bool:
        weights = self._saver.start.network.parameters()
        if not all(value_of(weight).abs().max() < _LARGEST_SOUND_WEIGHT for weight in weights):
            return False
        batch = self._batches[0]
        loss = -sum(self._predictor.score(batch.examples)) / max(batch.loss_tokens, 1)
        return loss < 2 * statistics.median_low(self._losses) + 1
