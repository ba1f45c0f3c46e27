"""Ctrl-C, a notebook's interrupt and SIGTERM, held back until the step is finished and saved."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from typing import Any, Callable, Iterator, TypeVar

from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup

T = TypeVar("T")

_REASONS: dict[int, str] = {signal.SIGINT: "it was interrupted", signal.SIGTERM: "it was sent SIGTERM"}


class _CutShort(BaseException):
    """Passes through handlers of ordinary errors, as KeyboardInterrupt does."""


class Interrupts:
    def __init__(self, process_group: ProcessGroup):
        self._process_group, self._process = process_group, os.getpid()
        self._received, self._may_cut_short = 0, False
        self._usual: dict[int, Any] = {}

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Python lets only the main thread hear signals. In another, this does nothing."""
        try:
            for number in _REASONS if threading.current_thread() is threading.main_thread() else ():
                if (usual := signal.getsignal(number)) not in (None, signal.SIG_IGN):  # None was set outside Python.
                    self._usual[number] = usual
                    signal.signal(number, self._hear)
            yield
        finally:
            for number, usual in self._usual.items():
                signal.signal(number, usual)

    def reason_to_stop(self) -> str | None:
        """Every process must ask at the same step, since a signal reaches them at different times, or only one."""
        agreed = max(self._process_group.gather(self._received))
        self._received = self._received or agreed
        return _REASONS.get(agreed)

    def unless_signalled(self, work: Callable[[], T]) -> T | None:
        """For work that changes nothing, and might outlast a scheduler's grace. A team finishes what it has begun."""
        try:
            try:
                self._may_cut_short = self._process_group.size == 1
                return None if self.reason_to_stop() else work()
            finally:
                self._may_cut_short = False
        except _CutShort:
            return None

    def deliver(self) -> None:
        """Does what the signal would have done, so that a script doesn't go on as if training had finished."""
        if self._received:
            self._as_usual(self._received, None)

    def _hear(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # A fork, such as a worker of the user's metric, has nothing to save.
            signal.signal(number, self._usual[number])
            signal.raise_signal(number)
        elif not self._received:
            self._received = number
            with contextlib.suppress(RuntimeError):  # The signal may have come in the middle of another write.
                log.warning("Finishing this step and saving it. Press Ctrl-C again to stop at once, without saving.")
            if self._may_cut_short:
                raise _CutShort
        elif number == signal.SIGINT:  # Schedulers repeat SIGTERM without meaning more by it.
            self._as_usual(number, frame)

    def _as_usual(self, number: int, frame: Any) -> None:
        if callable(usual := self._usual.get(number)):
            usual(number, frame)
        else:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
