"""Python runs this first in each process that a test starts, since this folder is on its PYTHONPATH."""

import tests  # noqa: F401  It tunes the garbage collector.
