"""The look at the training split that comes before the first step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ipu_t5.inspection.audit import Audit, Auditor
from ipu_t5.settings import Rows
from ipu_t5.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ipu_t5.data.task_set import TaskSet

_SAMPLE = 10_000  # Rows read for a warning, shared among a Mixture's Tasks. Refusing reads them all.
_SMALLEST_SAMPLE = 500


def audit_training_text(tasks: TaskSet, vocabulary: Vocabulary, rows: Rows, auditor: Auditor, cuts: bool) -> None:
    """`cuts` says whether the lengths are the user's, and not those that were found to hold every text."""
    from ipu_t5.data.task_set import is_benchmark  # These load seqio.
    from ipu_t5.data.task_texts import TaskTexts

    trained = tasks.drawn_tasks(vocabulary)
    limit = None if auditor.policy.strict else max(_SMALLEST_SAMPLE, _SAMPLE // len(trained))
    for task, _ in trained:
        reads_all = cuts and _may_cut(task, tasks.split, rows)
        texts = TaskTexts(task, tasks.split, rows.feature_lengths, None if reads_all else limit)
        audit = Audit(texts.vocabulary, rows.lengths).add_task(texts)
        auditor.report(texts.subject, audit, published=is_benchmark(task))


def _may_cut(task: Any, split: str, rows: Rows) -> bool:
    """Whether it is in memory, and has a text that may be too long. Counting those exactly takes only seconds."""
    pairs = task.source.pairs(split) if hasattr(task.source, "pairs") else None
    inputs, targets = rows.lengths
    return isinstance(pairs, list) and any(len(pair[0]) >= inputs or len(pair[1]) >= targets for pair in pairs)
