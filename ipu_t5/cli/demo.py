"""`ipu-t5 demo`: t5-small learns something new, with no data to download."""

from __future__ import annotations

import tempfile
from typing import Any, Iterator

from ipu_t5.config.gin_internals import evaluate
from ipu_t5.config.registry import TOTALS, bindings_of
from ipu_t5.core import hub
from ipu_t5.core.checks import PathLike
from ipu_t5.data import dates
from ipu_t5.model import Model
from ipu_t5.schedules import LinearDecay

_STEPS = 80
# At a constant rate the loss keeps spiking, and the last step may land on a spike.
_SCHEDULE = [0.003, LinearDecay(0.5)]
_SHOWN = 5


def run_demo(model_dir: PathLike | None = None, seed: int | None = None) -> Iterator[str]:
    """Trains and evaluates, in `model_dir` or else a temporary folder, and yields the lines to print."""
    with tempfile.TemporaryDirectory() as scratch:
        usual = {"model_spec": hub.T5_SMALL, "batch_size": 16, "learning_rate_schedule": _SCHEDULE}
        settings: dict[str, Any] = {name: value for name, value in usual.items() if name not in bindings_of("Model")}
        if seed is not None:
            settings["seed"] = seed
        model = Model(model_dir or scratch, **settings)
        held_out = dates.read("validation")
        yield f"The task: {held_out[0][0]!r} -> {held_out[0][1]!r}"
        (before,) = model.eval(dates.NAME, checkpoint_steps=0)
        yield f"Held-out accuracy before training: {before['accuracy']:.1f}"
        bound = {total: evaluate(value) for total, value in bindings_of("Model.train").items() if total in TOTALS}
        model.train(dates.NAME, **bound or {"steps": _STEPS})
        (after,) = model.eval(dates.NAME)
        yield f"Held-out accuracy after {after['step']} steps: {after['accuracy']:.1f}"
        questions = [question for question, _ in held_out[:_SHOWN]]
        for question, answer in zip(questions, model.predict(questions)):
            yield f"  {question:<48} -> {answer}"
