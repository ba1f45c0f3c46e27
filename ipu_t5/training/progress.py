"""Reporting progress: a bar in a terminal or notebook, and plain lines in a log."""

from __future__ import annotations

import collections
import math
import time
from typing import Sequence

from tqdm import tqdm

from ipu_t5.core.logging import is_interactive, log, progress_bar
from ipu_t5.core.setting_names import setting
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.data.streams import Stream, TaskMixingStats
from ipu_t5.training.loop import LoopHook, StepRecord

_WINDOW = 20  # Steps that the loss and the speed are averaged over.
_SECONDS_BETWEEN_LINES = 10
_MAX_ATTRIBUTES_IN_A_LINE = 6
_SAME_RATE = 0.02  # A Task's share may move by so much of itself without a warning.


class ProgressReporter(LoopHook):
    """The hook that shows the step, the loss, the learning rate, the speed and the time left."""

    def __init__(self) -> None:
        self._recent: collections.deque[StepRecord] = collections.deque(maxlen=_WINDOW)
        self._losses: dict[Attribute, collections.deque[float]] = {}  # The recent ones of each attribute.
        self._bar: tqdm | None = None
        self._last_step = 0
        self._last_line = -math.inf

    def on_start(self, step: int, last_step: int) -> None:
        self._last_step = last_step
        if is_interactive():
            self._bar = progress_bar(total=last_step, initial=step, bar_format="{desc} {bar}")

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        self._recent.extend(records)
        for record in records:
            if "attribute" in record:
                self._losses.setdefault(record["attribute"], collections.deque(maxlen=_WINDOW)).append(record["loss"])
        if self._bar is not None:
            self._bar.set_description_str(self._summary(), refresh=False)
            self._bar.update(len(records))
        elif records[-1]["step"] == self._last_step or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            log.info(self._summary())
            self._last_line = time.monotonic()

    def on_exit(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if len(self._losses) > _MAX_ATTRIBUTES_IN_A_LINE:
            log.info(f"Recent losses by attribute: {self._by_attribute()}")

    def _by_attribute(self) -> str:
        return ", ".join(f"{name!r} {sum(losses) / len(losses):.4f}" for name, losses in self._losses.items())

    def _summary(self) -> str:
        last = self._recent[-1]
        loss, tokens, seconds = (
            sum(record[key] for record in self._recent) / len(self._recent) for key in ("loss", "tokens", "seconds")
        )
        left = tqdm.format_interval((self._last_step - last["step"]) * seconds)
        by_attribute = f" ({self._by_attribute()})" if 0 < len(self._losses) <= _MAX_ATTRIBUTES_IN_A_LINE else ""
        epoch = f"  epoch {last['epoch']:.2f}" if "epoch" in last else ""
        return (
            f"step {last['step']}/{self._last_step}{epoch}  loss {loss:.4f}{by_attribute}  "
            f"rate {last['learning_rate']:.2g}  {tokens / seconds:,.0f} tokens/s  {left} left"
        )


class MixtureReporter(LoopHook):
    """The hook that logs the share that each Task of a Mixture, and each attribute, should get, and then has got."""

    def __init__(self, stream: Stream):
        self._stream = stream

    def on_start(self, step: int, last_step: int) -> None:
        self._last_step = last_step
        for shares in self._shares():
            log.info("Mixing " + ", ".join(f"{share.task} {share.planned:.1%}" for share in shares) + ".")
        if self._stream.attribute_shares():
            self._report_changed_rates()

    def on_steps(self, records: Sequence[StepRecord]) -> None:
        if records[-1]["step"] == self._last_step and (shares := [each for kind in self._shares() for each in kind]):
            width = max(len(share.task) for share in shares)
            lines = [f"{'':<{width}}  planned  observed   epochs"]
            for task, planned, observed, epochs in shares:
                epochs_text = "unknown" if epochs is None else f"{epochs:.2f}"
                lines.append(f"{task:<{width}}  {planned:7.1%}  {observed:8.1%}  {epochs_text:>7}")
            log.info("\n".join(lines))

    def _shares(self) -> list[list[TaskMixingStats]]:
        """Those of the Tasks and those of the attributes, where there are several."""
        return [shares for shares in (self._stream.shares(), self._stream.attribute_shares()) if len(shares) > 1]

    def _report_changed_rates(self) -> None:
        rates = self._stream.rates
        changes = [
            f"{task} from {rates[task]:.1%} to {planned:.1%}"
            for task, planned, _, _ in self._stream.shares()
            if not math.isclose(planned, rates[task], rel_tol=_SAME_RATE)
        ]
        if changes:
            log.warning(
                f"Grouping by attribute changes the Mixture's rates: {', '.join(changes)}. "
                f"{setting('group_by_attribute', 'proportional')} keeps them."
            )
