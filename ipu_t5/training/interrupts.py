"""Interrupts: the signals of a terminal, a notebook or a scheduler, deferred until the step is finished and saved."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any, Callable, Iterator, TypeVar

from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup

T = TypeVar("T")

# Slurm, LSF and Grid Engine warn of a time limit with SIGUSR1, SIGUSR2 or SIGXCPU. SIGBREAK is Windows's Ctrl-Break.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
_SIGNALS: dict[int, str] = {getattr(signal, name): name for name in _NAMES if hasattr(signal, name)}
_ALWAYS_STOP = ("SIGINT", "SIGTERM")  # A script's own handler may give the others another meaning.
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT", "SIGBREAK")  # Schedulers repeat the others without meaning more by it.
_ECHO_SECONDS = 0.1  # A wrapper such as `timeout` passes on a signal that the whole group has had already.


class StopWithoutSaving(KeyboardInterrupt):
    """A second Ctrl-C."""


class _Interrupted(BaseException):
    """Ends `run_interruptibly`'s work. Like KeyboardInterrupt, it passes through handlers of ordinary errors."""


class Interrupts:
    """Catches signals during training, so that the run can save before they take effect."""

    def __init__(self, process_group: ProcessGroup):
        self._process_group = process_group
        self._pid = os.getpid()
        self._received = 0  # The first signal's number.
        self._received_at = 0.0
        self._handlers_error: BaseException | None = None
        self._is_interruptible = False
        self._previous_handlers: dict[int, Any] = {}

    @contextlib.contextmanager
    def deferred_signals(self) -> Iterator[None]:
        """Catches signals within the block. Off the main thread, which alone gets them, this does nothing."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        try:
            for number in _SIGNALS if is_main_thread else ():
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
        if not agreed:
            return None
        return "it was interrupted" if agreed == signal.SIGINT else f"it was sent {_SIGNALS[agreed]}"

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
        if self._handlers_error:
            raise self._handlers_error
        if not self._received:
            return
        if callable(handler := self._previous_handlers.get(self._received)):
            handler(self._received, None)
        else:
            raise KeyboardInterrupt if self._received == signal.SIGINT else SystemExit(128 + self._received)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        handler = self._previous_handlers[number]
        if os.getpid() != self._pid:  # A fork, such as a worker of the user's metric, has nothing to save.
            signal.signal(number, handler)
            signal.raise_signal(number)
        elif callable(handler) and _SIGNALS[number] not in _ALWAYS_STOP:
            try:
                handler(number, frame)
            except BaseException as error:  # Such as from `sys.exit`. The step may be half made.
                self._handlers_error = error
                self._defer(number)
        elif not self._received:
            self._defer(number)
        elif _SIGNALS[number] in _FROM_KEYBOARD and time.monotonic() - self._received_at > _ECHO_SECONDS:
            if not callable(handler) or handler is signal.default_int_handler:
                raise StopWithoutSaving
            handler(number, frame)

    def _defer(self, number: int) -> None:
        self._received = number
        self._received_at = time.monotonic()
        advice = " Press Ctrl-C again to stop at once, without saving." if number == signal.SIGINT else ""
        with contextlib.suppress(RuntimeError):  # The signal may have come in the middle of another write.
            log.warning(f"Finishing this step and saving it.{advice}")
        if self._is_interruptible:
            raise _Interrupted


@contextlib.contextmanager
def blocked_signals() -> Iterator[None]:
    """Holds signals back, so that a worker started in the block gets none before its `leave_signals_to_parent`."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux":
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def leave_signals_to_parent() -> None:
    """Lets a worker process outlive a signal to the whole job, so that its parent can finish the step and save.

    Start the worker within `blocked_signals`.
    """
    for number in _SIGNALS.keys() - {signal.SIGTERM}:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # The parent ends its workers with SIGTERM, and only here is the sender known.

        def exit_when_parent_asks() -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
                pass
            os._exit(0)

        threading.Thread(target=exit_when_parent_asks, daemon=True).start()
