"""The look at the training split that comes before the first step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipu_t5.inspection.audit import Audit, Auditor
from ipu_t5.settings import Rows
from ipu_t5.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ipu_t5.data.task_set import TaskSet

_SAMPLE = 10_000  # Rows read for a warning, shared among a Mixture's Tasks. Refusing reads them all.
_SMALLEST_SAMPLE = 500


def audit_training_text(tasks: TaskSet, vocabulary: Vocabulary, rows: Rows, auditor: Auditor) -> None:
    from ipu_t5.data.task_set import is_benchmark  # These load seqio.
    from ipu_t5.data.task_texts import TaskTexts

    trained = tasks.drawn_tasks(vocabulary)
    limit = None if auditor.policy.strict else max(_SMALLEST_SAMPLE, _SAMPLE // len(trained))
    for task, _ in trained:
        texts = TaskTexts(task, tasks.split, rows.feature_lengths, limit)
        audit = Audit(texts.vocabulary, rows.lengths).add_task(texts)
        auditor.report(texts.subject, audit, published=is_benchmark(task))
