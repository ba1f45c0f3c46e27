"""Vocabulary repair: the characters that a run's data needs, added before its first step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipu_t5.deferred import fill
from ipu_t5.inspection.audit import TextPolicy
from ipu_t5.inspection.training_text import repaired_vocabulary, with_rows_for
from ipu_t5.loading import Start
from ipu_t5.network.lora import LoRA
from ipu_t5.seeds import derive_seed
from ipu_t5.settings import Rows
from ipu_t5.training.adapting import check_lora

if TYPE_CHECKING:
    from ipu_t5.data.task_set import TaskSet


def with_repaired_vocabulary(
    start: Start, tasks: TaskSet, rows: Rows, policy: TextPolicy, lora: LoRA | None, seed: int
) -> Start:
    """Adds the characters that the Tasks need, if the policy asks for it and the run hasn't done so already."""
    check_lora(lora, policy)
    if not policy.repair_vocabulary:
        return start
    data = [tasks.split, tasks.fingerprints()]
    if start.origin.get("repaired_for") == data:  # Spares each resume a pass over all of it.
        return start
    start = start._replace(origin={**start.origin, "repaired_for": data})
    repaired = repaired_vocabulary(tasks, start.vocabulary, rows)
    if repaired is None:
        return start
    fill(start.network)
    network = with_rows_for(start.network, start.vocabulary, repaired, derive_seed(seed, "repair"))
    return start._replace(network=network, vocabulary=repaired, inherited=None)
