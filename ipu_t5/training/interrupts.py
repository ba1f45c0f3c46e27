"""Interrupts: Ctrl-C, a notebook's interrupt and SIGTERM, deferred until the step is finished and saved."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any, Callable, Iterator, TypeVar

from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup

T = TypeVar("T")

_REASONS: dict[int, str] = {signal.SIGINT: "it was interrupted", signal.SIGTERM: "it was sent SIGTERM"}


class _Interrupted(BaseException):
    """Ends `run_interruptibly`'s work. Like KeyboardInterrupt, it passes through handlers of ordinary errors."""


class Interrupts:
    """Catches signals during training, so that the run can save before they take effect."""

    def __init__(self, process_group: ProcessGroup):
        self._process_group = process_group
        self._pid = os.getpid()
        self._received = 0  # The first signal's number.
        self._is_interruptible = False
        self._previous_handlers: dict[int, Any] = {}

    @contextlib.contextmanager
    def deferred_signals(self) -> Iterator[None]:
        """Catches signals within the block. Off the main thread, which alone gets them, this does nothing."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        try:
            for number in _REASONS if is_main_thread else ():
                handler = signal.getsignal(number)
                if handler not in (None, signal.SIG_IGN):  # None was set outside Python.
                    self._previous_handlers[number] = handler
                    signal.signal(number, self._handle)
            yield
        finally:
            for number, handler in self._previous_handlers.items():
                signal.signal(number, handler)

    def reason_to_stop(self) -> str | None:
        """Why to stop, if any process has had a signal.

        Every process must ask at the same step, since a signal reaches them at different times, or only one.
        """
        agreed = max(self._process_group.gather(self._received))
        self._received = self._received or agreed
        return _REASONS.get(agreed)

    def run_interruptibly(self, work: Callable[[], T]) -> T | None:
        """Returns what `work` does, or None if a signal comes first.

        It is for work that changes nothing, and might outlast a scheduler's grace. Several processes finish what they
        have begun, since none could leave the others waiting.
        """
        try:
            try:
                self._is_interruptible = self._process_group.size == 1
                return None if self.reason_to_stop() else work()
            finally:
                self._is_interruptible = False
        except _Interrupted:
            return None

    def deliver(self) -> None:
        """Does what the signal would have done, so that a script doesn't go on as if training had finished."""
        if self._received:
            self._call_previous_handler(self._received, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A fork, such as a worker of the user's metric, has nothing to save.
            signal.signal(number, self._previous_handlers[number])
            signal.raise_signal(number)
        elif not self._received:
            self._received = number
            with contextlib.suppress(RuntimeError):  # The signal may have come in the middle of another write.
                log.warning("Finishing this step and saving it. Press Ctrl-C again to stop at once, without saving.")
            if self._is_interruptible:
                raise _Interrupted
        elif number == signal.SIGINT:  # Schedulers repeat SIGTERM without meaning more by it.
            self._call_previous_handler(number, frame)

    def _call_previous_handler(self, number: int, frame: FrameType | None) -> None:
        if callable(handler := self._previous_handlers.get(number)):
            handler(number, frame)
        else:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
