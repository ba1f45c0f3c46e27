"""What the library says on stderr: the `ipu_t5` logger, and progress bars."""

from __future__ import annotations

import logging
import sys
import warnings
from typing import Any

from tqdm import TqdmWarning, tqdm

from ipu_t5.core.processes import is_first_process


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)  # Steps around a live progress bar.


log = logging.getLogger("ipu_t5")
log.setLevel(logging.INFO)
log.addHandler(_StderrHandler())
log.addFilter(lambda record: record.levelno >= logging.ERROR or is_first_process())
log.propagate = False  # absl and Colab put handlers on the root logger, which would repeat every line.


def is_interactive() -> bool:
    """Whether someone is watching, in a terminal or a notebook, and hasn't turned the logger down."""
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return is_watched and log.isEnabledFor(logging.INFO) and is_first_process()


def progress_bar(**options: Any) -> Any:
    """A tqdm bar, which stays out of piped output."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TqdmWarning)  # A notebook without widgets gets a text bar, which will do.
        from tqdm.auto import tqdm as any_tqdm
    return any_tqdm(disable=not is_interactive(), dynamic_ncols=True, **options)
