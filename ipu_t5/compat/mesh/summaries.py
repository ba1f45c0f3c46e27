"""Results in the log and in TensorBoard, under the T5 library's tags."""

from __future__ import annotations

import numbers
from pathlib import Path
from typing import Any, Mapping, Sequence

from ipu_t5.checkpoints.history import add_events, result_entry
from ipu_t5.core.logging import log
from ipu_t5.core.processes import is_first_process


def report_metrics(folder: Path, results: Sequence[Mapping[str, Any]]) -> None:
    """Takes what `Model.eval` returns. Events that it has written already are replaced, not repeated."""
    for result in results:
        tags = {f"eval/{result['task']}/{name}": result[name] for name in result if name not in ("step", "task")}
        for tag, value in tags.items():
            log.info(f"{tag} at step {result['step']}: {f'{value:.3f}' if isinstance(value, numbers.Real) else value}")
    if is_first_process():
        add_events(folder, [result_entry("eval", result) for result in results])
