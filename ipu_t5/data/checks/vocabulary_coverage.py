"""Finding the pieces that a vocabulary lacks for a run's training text, without tokenizing it."""

from __future__ import annotations

import collections
import unicodedata
from typing import Iterable, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchShape
from ipu_t5.data.checks.text_policy import TextPolicy, without_markers
from ipu_t5.data.task_set import TaskSet
from ipu_t5.data.texts import chunks
from ipu_t5.tokenizers.normalization import is_blank, is_harmless, is_indented
from ipu_t5.tokenizers.vocabulary import SPACE_RUNS, PieceVocabulary, Vocabulary

_MAX_LABELS = 10_000
_PASSAGES_AT_ONCE = 100
_PIECES_SHOWN = 40
_ASCII = bytes(range(128))


def tasks_to_read(tasks: TaskSet, policy: TextPolicy) -> list[str]:
    """The names of the Tasks whose text may add pieces."""
    drawn = [task for task, _ in tasks.drawn]
    if policy.repair_vocabulary is None:
        return [task.name for task in drawn if not (task.is_benchmark or task.own_vocabulary())]
    return [task.name for task in drawn] if policy.repair_vocabulary else []


def needed_pieces(
    tasks: TaskSet, vocabulary: Vocabulary, shape: BatchShape, policy: TextPolicy, limit: int | None = None
) -> list[str]:
    """The pieces to give to `PieceVocabulary.with_pieces`. A `limit` caps the rows read of each Task."""
    names = tasks_to_read(tasks, policy)
    if not names or not isinstance(vocabulary, PieceVocabulary):  # Bytes lose nothing, and code can't be told.
        return []
    needed: set[str] = set()
    for task in tasks.members:
        if task.name not in names:
            continue
        texts = task.texts(tasks.split, vocabulary, shape.feature_lengths, limit)
        scanner = _PieceScanner(vocabulary)
        for chunk in chunks(texts.untokenized()):
            scanner.add_pairs(*zip(*chunk))
        for passages in chunks(texts.passages(), _PASSAGES_AT_ONCE):
            scanner.add(passages, in_targets=True)
        if (pieces := scanner.pieces()) and task.own_vocabulary():
            raise UserError(
                f"{task.name!r} tokenizes with a vocabulary of its own, so repairing the model's wouldn't help it. "
                "Give its features ipu_t5.data.vocabularies.ModelsOwnVocabulary(), or use add_task."
            )
        needed |= pieces
    return sorted(needed)


def describe_pieces(pieces: Sequence[str]) -> str:
    """The pieces in words, for a message."""
    characters = [piece for piece in pieces if piece not in SPACE_RUNS]
    shown = " ".join(map(repr, characters[:_PIECES_SHOWN]))
    if len(characters) > _PIECES_SHOWN:
        shown += f" and {len(characters) - _PIECES_SHOWN:,} more"
    if len(characters) == len(pieces):
        return shown
    return f"{shown}, and indentation" if shown else "indentation"


class _PieceScanner:
    """Collects the pieces that one Task's text needs. It takes many texts at a time, which is much faster in Python."""

    def __init__(self, vocabulary: PieceVocabulary):
        self._vocabulary = vocabulary
        self._seen: dict[bool, set[str]] = {False: set(), True: set()}  # In the inputs, and in the targets.
        self._verbatim: set[str] = set()  # Those that must no longer be rewritten.
        self._normalized: set[str] = set()  # Those that are left after any harmless rewriting.
        self._labels: set[str] = set()
        self._is_indented = False

    def add_pairs(self, inputs: Sequence[str], targets: Sequence[str]) -> None:
        self.add(inputs, in_targets=False)
        self.add(targets, in_targets=True)
        if len(self._labels) <= _MAX_LABELS:
            self._labels.update(targets)

    def add(self, texts: Sequence[str], in_targets: bool) -> None:
        self._is_indented = self._is_indented or is_indented("\n".join(texts))
        text = " ".join([without_markers(text, self._vocabulary) for text in texts])
        composed = unicodedata.normalize("NFC", text)
        seen = self._seen[in_targets]
        for character in _characters(composed, seen) - seen:
            seen.add(character)
            if not self._vocabulary.rewrites(character):
                self._normalized.add(character)
            elif is_harmless(character, in_targets, self._vocabulary):
                self._normalized.update(self._vocabulary.normalize(character))
            else:
                self._verbatim.add(character)
        if not unicodedata.is_normalized("NFKC", text):  # What the normalizer composes depends on the neighbours.
            for character in self._verbatim:
                text = text.replace(character, " ")
            self._normalized |= _characters(self._vocabulary.normalize(text), self._normalized)

    def pieces(self) -> set[str]:
        vocabulary = self._vocabulary
        characters = {*self._verbatim, *filter(vocabulary.lacks, self._normalized), *self._telling_labels_apart()}
        spaces = SPACE_RUNS if self._is_indented and not vocabulary.keeps_spaces else ()
        return set(filter(vocabulary.can_add, [*characters, *spaces]))

    def _telling_labels_apart(self) -> Iterable[str]:
        """The characters whose rewriting would make one label of two. Stray spaces don't make a label another."""
        if len(self._labels) > _MAX_LABELS:
            return
        alike = collections.defaultdict(list)
        for label in self._labels:
            alike[self._vocabulary.normalize(label)].append(unicodedata.normalize("NFC", label))
        for first, *others in alike.values():
            for other in others:
                one, another = (set(enumerate(c for c in label if not is_blank(c))) for label in (first, other))
                differing = {character for _, character in one ^ another}
                yield from filter(self._vocabulary.rewrites, differing - {"\n", "\t"})


def _characters(text: str, seen: set[str]) -> set[str]:
    """The characters of `text`, perhaps less some that were `seen`. Deleting bytes is much faster than making a set."""
    known = bytes(byte for byte in _ASCII if chr(byte) in seen)
    return set(text.encode(errors="ignore").translate(None, known).decode())
