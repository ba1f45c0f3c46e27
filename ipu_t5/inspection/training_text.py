"""The look at the training split that comes before the first step."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import torch

from ipu_t5.errors import UserError
from ipu_t5.inspection.audit import Audit, Auditor
from ipu_t5.messages import log
from ipu_t5.network.adapters import merged
from ipu_t5.network.t5 import T5
from ipu_t5.settings import Rows
from ipu_t5.vocabulary import SentencePieceVocabulary, Vocabulary

if TYPE_CHECKING:
    from ipu_t5.data.task_set import TaskSet

_SAMPLE = 10_000  # Rows read for a warning, shared among a Mixture's Tasks. Refusing and repairing read them all.
_SMALLEST_SAMPLE = 500
_ROWS_MULTIPLE = 128  # As in T5, so that the embedding table splits evenly over devices.


def audit_training_text(tasks: TaskSet, vocabulary: Vocabulary, rows: Rows, auditor: Auditor) -> None:
    from ipu_t5.data.task_texts import TaskTexts  # Loads seqio.

    trained = tasks.drawn_tasks(vocabulary)
    limit = None if auditor.policy.strict else max(_SMALLEST_SAMPLE, _SAMPLE // len(trained))
    for task, _ in trained:
        texts = TaskTexts(task, tasks.split, rows.feature_lengths, limit)
        audit = Audit(texts.vocabulary, rows.lengths).add_task(texts)
        auditor.report(texts.subject, audit)


def repaired_vocabulary(tasks: TaskSet, vocabulary: Vocabulary, rows: Rows) -> SentencePieceVocabulary | None:
    """`vocabulary`, with each character that it loses from the Tasks' text as a new piece. None if it loses none."""
    from ipu_t5.data.task_texts import TaskTexts  # Loads seqio.

    missing: set[str] = set()
    for task, _ in tasks.drawn_tasks(vocabulary):
        texts = TaskTexts(task, tasks.split, rows.feature_lengths)
        audit = Audit(texts.vocabulary, rows.lengths).add_task(texts)
        lost = audit.lost - {"\0", "▁"}  # SentencePiece keeps these for itself.
        if lost and texts.vocabulary is not vocabulary:
            raise UserError(
                f"{task.name!r} tokenizes with a vocabulary of its own, so repairing the model's wouldn't help it. "
                "Give its features ipu_t5.data.vocabularies.ModelsOwnVocabulary(), or use add_task."
            )
        missing |= lost
    if not missing:
        return None
    if not isinstance(vocabulary, SentencePieceVocabulary) or not vocabulary.sentinel_ids:
        raise UserError(f"Only a SentencePiece vocabulary with sentinels can be repaired, not a {vocabulary}.")
    log.info(f"Adding {len(missing)} characters to the vocabulary: {' '.join(map(repr, sorted(missing))):.300}")
    return vocabulary.with_pieces(sorted(missing))


def with_rows_for(network: T5, old: Vocabulary, new: SentencePieceVocabulary, seed: int) -> T5:
    """A copy of `network` that can read and write the pieces which `new` adds to `old`."""
    network, size = merged(network), network.architecture.vocab_size
    needed = size if new.size <= size else -(-new.size // _ROWS_MULTIPLE) * _ROWS_MULTIPLE
    grown = T5(dataclasses.replace(network.architecture, vocab_size=needed))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in grown.named_parameters():
            before = network.get_parameter(name).cpu()
            parameter[: len(before)] = before
            if name in ("shared.weight", "lm_head.weight"):
                # The model has met these characters as <unk>, so each starts near that, but not too near to tell.
                unknown = before[new.processor.unk_id()]
                noise = torch.randn(new.size - old.size, len(unknown), generator=generator)
                parameter[len(before) :] = before.mean(0)
                parameter[old.size : new.size] = 0.7 * (unknown + noise * before.std(0))
    return grown
