"""`ipu-t5 demo`: t5-small learns something new, with no data to download."""

from __future__ import annotations

import logging
import tempfile
from typing import Any, Iterator

from ipu_t5 import hub
from ipu_t5.messages import log
from ipu_t5.model import Model
from ipu_t5.schedules import LinearDecay

_STEPS = 80
# At a constant rate the loss keeps spiking, and the last step may land on a spike.
_SCHEDULE = [0.003, LinearDecay(0.5)]
_SHOWN = 5


def run_demo(model_dir: str | None = None, seed: int | None = None) -> Iterator[str]:
    """Yields the lines to print. With no `seed`, the model takes gin's `Model.seed`, or else its default."""
    from ipu_t5.tasks import dates  # Loads seqio.

    seeded: dict[str, Any] = {} if seed is None else {"seed": seed}
    with tempfile.TemporaryDirectory() as scratch:
        model = Model(
            model_dir or scratch,
            hub.T5_SMALL,
            batch_size=16,
            sequence_length=24,
            learning_rate_schedule=_SCHEDULE,
            **seeded,
        )
        held_out = dates.read("validation")
        yield f"The task: {held_out[0][0]!r} -> {held_out[0][1]!r}"
        yield f"Held-out accuracy before training: {_untrained_accuracy(model, dates.NAME):.1f}"
        model.train(dates.NAME, _STEPS)
        (after,) = model.eval(dates.NAME)
        yield f"Held-out accuracy after {after['step']} steps: {after['accuracy']:.1f}"
        questions = [question for question, _ in held_out[:_SHOWN]]
        for question, answer in zip(questions, model.predict(questions)):
            yield f"  {question:<48} -> {answer}"


def _untrained_accuracy(model: Model, task: str) -> float:
    """Some untrained answers run on to the length cap. Being longer than any date, they are wrong, cut or not."""

    def is_not_about_the_cap(record: logging.LogRecord) -> bool:
        return "length cap" not in record.getMessage()

    log.addFilter(is_not_about_the_cap)
    try:
        (result,) = model.eval(task, checkpoint_steps=0)
    finally:
        log.removeFilter(is_not_about_the_cap)
    return float(result["accuracy"])
