"""The `ipu_t5` logger, and progress bars.

Records propagate to an application's own handlers. Unless one of those shows a record, it is printed on stderr, so
that a plain script needs no set-up and no line appears twice.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
import sys
import warnings
from typing import Any, Iterator

from tqdm import TqdmWarning, tqdm

from ipu_t5.core.escaping import printable
from ipu_t5.core.processes import is_first_process

_IS_SILENCED = contextvars.ContextVar("is_silenced", default=False)


class _FallbackHandler(logging.Handler):
    """Prints a record on stderr, unless the application has a handler that shows it."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = [*log.handlers, *logging.root.handlers] if log.propagate else log.handlers
        showing = [handler for handler in handlers if handler is not self and _would_show(handler, record)]
        if sys.stderr is None or not all(map(_is_pythons_default, showing)):
            return
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        line = prefix + self.format(record)
        with contextlib.suppress(OSError, ValueError):  # A closed pipe or terminal is no reason to lose a run.
            tqdm.write(line, file=sys.stderr)  # Steps around a live progress bar.
        record.printed_by_ipu_t5 = True
        for handler in showing:
            handler.addFilter(_is_not_printed_yet)


def _would_show(handler: logging.Handler, record: logging.LogRecord) -> bool:
    """Whether `handler` would put `record` on the console. One of an unknown kind, as absl's and rich's are, would."""
    if record.levelno < handler.level or isinstance(handler, (logging.NullHandler, logging.FileHandler)):
        return False
    if any(cls.__module__ == "logging.handlers" for cls in type(handler).__mro__):  # Queues, sockets, mail and so on.
        return False
    if isinstance(handler, logging.StreamHandler):
        return handler.stream in (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    return True


def _is_pythons_default(handler: logging.Handler) -> bool:
    """Whether `handler` is what a bare `logging.basicConfig()` leaves, which is no sign of an application's wishes.

    Colab has one, and absl, gin and any call of `logging.info` add one, often in the middle of a run.
    """
    has_default_format = getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT
    return type(handler) is logging.StreamHandler and has_default_format and logging.root.level == logging.WARNING


def _is_not_printed_yet(record: logging.LogRecord) -> bool:
    return not hasattr(record, "printed_by_ipu_t5")


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log = logging.getLogger("ipu_t5")
if log.level == logging.NOTSET and logging.root.level == logging.WARNING:  # The application has chosen no level.
    log.setLevel(logging.INFO)
log.addHandler(_FallbackHandler())
log.addFilter(lambda record: record.levelno >= logging.ERROR or is_first_process())
log.addFilter(lambda record: not _IS_SILENCED.get())
log.addFilter(_make_printable)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Within it, this thread logs nothing and shows no progress bar."""
    token = _IS_SILENCED.set(True)
    try:
        yield
    finally:
        _IS_SILENCED.reset(token)


def is_interactive() -> bool:
    """Whether someone is watching, in a terminal or a notebook, and hasn't turned the logger down."""
    is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
    is_watched = (is_open and sys.stderr.isatty()) or "ipykernel" in sys.modules
    return is_watched and log.isEnabledFor(logging.INFO) and is_first_process() and not _IS_SILENCED.get()


def progress_bar(desc: str = "", **options: Any) -> tqdm:
    """A tqdm bar, which stays out of piped output."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TqdmWarning)  # A notebook without widgets gets a text bar, which will do.
        from tqdm.auto import tqdm as any_tqdm
    return any_tqdm(desc=printable(desc), disable=not is_interactive(), dynamic_ncols=True, **options)


@contextlib.contextmanager
def no_transformers_bars() -> Iterator[None]:
    """Turns Transformers' progress bars off within the block."""
    from transformers.utils import logging as their_logging

    has_bars = their_logging.is_progress_bar_enabled()
    their_logging.disable_progress_bar()
    try:
        yield
    finally:
        if has_bars:
            their_logging.enable_progress_bar()
