"""`TextPolicy`, and the warnings about text that is truncated or has characters that the vocabulary loses."""

from __future__ import annotations

import collections
import unicodedata
from dataclasses import dataclass
from typing import Hashable, Iterable, Iterator, Sequence

from ipu_t5.core.checks import check_type
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchShape, Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.data.protocol import Task
from ipu_t5.data.task_set import TaskSet
from ipu_t5.data.texts import TaskTexts, chunks, references_of
from ipu_t5.tokenizers.normalization import is_harmless, is_indented
from ipu_t5.tokenizers.vocabulary import Vocabulary

_CHARACTERS_SHOWN = 8
INDENTATION = "  "  # Stands for runs of spaces, among lost characters.

_SAMPLE = 10_000  # Rows read for a warning, shared among a Mixture's Tasks. Refusing reads them all.
_MIN_SAMPLE = 500
_GROWTH = 10  # Of a count, before its warning is given again.


@dataclass(frozen=True)
class TextPolicy:
    """What to do about text that is too long, or that has characters which the vocabulary loses.

    Args:
        strict: Refuse such text with a `UserError`, instead of warning.
        repair_vocabulary: Before training, add the characters, line breaks and indentation that the training split
            needs. None does so for your own data, True for built-in benchmarks too, and False never.
    """

    strict: bool = False
    repair_vocabulary: bool | None = None

    def __post_init__(self) -> None:
        check_type("strict", self.strict, bool)
        if self.repair_vocabulary is not None:
            check_type("repair_vocabulary", self.repair_vocabulary, bool)


class SideAudit:
    """Counts of the lengths and lost characters of the inputs, the targets, or an unsupervised Task's passages."""

    def __init__(self, side: str, vocabulary: Vocabulary, limit: int):
        self.side = side
        self.limit = limit
        self.limited_by = "sequence_length"  # The setting that gave the limit.
        self._vocabulary = vocabulary
        self.lengths: collections.Counter[int] = collections.Counter()  # Texts of each length, EOS included.
        self.lost: collections.Counter[str] = collections.Counter()  # Texts with each lost character.
        self.lost_examples: dict[str, str] = {}
        self.count = 0
        self.texts_with_losses = 0
        self._seen: set[str] = {" "}

    def add(self, texts: Sequence[str]) -> None:
        self.lengths.update(self._vocabulary.lengths(texts))
        self.add_characters(texts)

    def add_characters(self, texts: Sequence[str]) -> None:
        self.count += len(texts)
        originals = texts
        texts = [unicodedata.normalize("NFC", without_markers(text, self._vocabulary)) for text in originals]
        new = set("".join(texts)) - self._seen
        self._seen |= new
        lost = {*self.lost, *filter(self._loses, new)}
        for original, text in zip(originals, texts):
            found = lost.intersection(text) if lost else set()
            if not self._vocabulary.keeps_spaces and is_indented(original):
                found.add(INDENTATION)
            if found:
                self.texts_with_losses += 1
            self.lost.update(sorted(found))
            for character in found:
                self.lost_examples.setdefault(character, original if character == INDENTATION else text)

    @property
    def cut(self) -> int:
        """The number of texts that are longer than the limit."""
        return sum(count for length, count in self.lengths.items() if length > self.limit)

    def problems(self) -> Iterator[str]:
        if self.cut:
            yield (
                f"{self.cut:,} of {self.count:,} {self.side} are cut to {self.limit} tokens "
                f"(a {setting(self.limited_by)} of {max(self.lengths)} would hold them all)"
            )
        if self.lost:
            shown = " ".join(repr(character) for character, _ in self.lost.most_common(_CHARACTERS_SHOWN))
            more = f" and {len(self.lost) - _CHARACTERS_SHOWN} more" if len(self.lost) > _CHARACTERS_SHOWN else ""
            yield (
                f"{self.texts_with_losses:,} of {self.count:,} {self.side} have characters that the vocabulary loses: "
                f"{shown}{more} (training on text that has them adds them, unless repair_vocabulary is False or the "
                "Task has a vocabulary of its own; for a built-in benchmark, set it to True)"
            )

    def _loses(self, character: str) -> bool:
        if self._vocabulary.lacks(character):
            return True
        return not (
            self._vocabulary.keeps(character) or is_harmless(character, self.side != "inputs", self._vocabulary)
        )


class Audit:
    """Counts of what some texts lose to truncation and to the vocabulary. Each `add` method returns the audit."""

    def __init__(self, vocabulary: Vocabulary, lengths: Lengths):
        self.inputs = SideAudit("inputs", vocabulary, lengths.inputs)
        self.targets = SideAudit("targets", vocabulary, lengths.targets)
        self.passages = SideAudit("passages", vocabulary, lengths.targets)

    def add(self, inputs: Sequence[str], targets: Sequence[str] = ()) -> Audit:
        for side, texts in ((self.inputs, inputs), (self.targets, targets)):
            for chunk in chunks(texts):
                side.add(chunk)
        return self

    def add_pairs(self, pairs: Iterable[Sequence[str]]) -> Audit:
        for chunk in chunks(pairs):
            self.add(*zip(*chunk))
        return self

    def add_task(self, texts: TaskTexts) -> Audit:
        return self.add_pairs(texts.originals()).add_passages(texts.passages())

    def add_passages(self, passages: Iterable[str]) -> Audit:
        for chunk in chunks(passages):
            self.passages.add_characters(chunk)
        return self

    def problems(self) -> list[str]:
        """A clause for each kind of loss, for a message."""
        return [*self.inputs.problems(), *self.targets.problems(), *self.passages.problems()]


@dataclass
class _Tally:
    """How many texts have had one problem, over all of a model's calls."""

    problem: str  # The end of a sentence that begins with the count.
    found: int = 0
    warned_at: int = 0
    is_up_to_date: bool = True  # Whether one warning has given the whole count.


class Auditor:
    """Applies a `TextPolicy` to audits for one model, and logs each message once."""

    def __init__(self, policy: TextPolicy):
        self.policy = policy
        self._logged: set[str] = set()
        self._tallies: dict[Hashable, _Tally] = {}

    def once(self, advice: str) -> str:
        """Returns `advice` the first time, and an empty string afterwards."""
        is_new = advice not in self._logged
        self._logged.add(advice)
        return advice if is_new else ""

    def is_news(self, found: int, problem: str, scope: Hashable = None) -> bool:
        """Counts texts that have a problem. True for the first, and whenever their number has grown tenfold since."""
        tally = self._tallies.setdefault((problem, scope), _Tally(problem))
        tally.is_up_to_date = not tally.found
        tally.found += found
        is_due = tally.found >= _GROWTH * tally.warned_at
        if is_due:
            tally.warned_at = tally.found
        return is_due

    def report_totals(self) -> None:
        """Warns of the whole count of each problem that came in several calls, and then counts afresh."""
        tallies, self._tallies = self._tallies, {}
        for tally in tallies.values():
            if not tally.is_up_to_date:
                log.warning(f"In all, {tally.found:,} {tally.problem}.")

    def report_call(self, subject: str, audit: Audit) -> None:
        """As `report`, for one of many calls, such as a loop makes. It warns only of what `is_news`."""
        news = [
            self.is_news(found, f"{side.side} among {subject} {problem}")
            for side in (audit.inputs, audit.targets)
            for found, problem in (
                (side.cut, f"were cut to {side.limit} tokens"),
                (side.texts_with_losses, "had characters that the vocabulary loses"),
            )
            if found
        ]
        if any(news) or self.policy.strict:
            self.report(subject, audit)

    def report(self, subject: str, audit: Audit, *, published: bool = False) -> None:
        """Warns of an audit's problems, or if the policy is strict, raises.

        What a benchmark loses to its `published` vocabulary and lengths is part of its figures, and no fault.
        """
        if not audit.problems():
            return
        message = f"In {subject}, {'; '.join(audit.problems())}."
        if self.policy.strict:
            remedy = advice(python="turn off strict", command_line="leave out --strict")
            raise UserError(f"{message} Fix that, or {remedy}.")
        if message not in self._logged:
            self._logged.add(message)
            if published:
                log.info(message)
            else:
                log.warning(message)


def without_markers(text: str, vocabulary: Vocabulary) -> str:
    """The text without what only looks lost: added tokens, T5's target for no label, and the last line's end."""
    return "" if text == "<unk>" else vocabulary.without_added_tokens(text).rstrip()


def audit_training_text(
    tasks: TaskSet, vocabulary: Vocabulary, shape: BatchShape, auditor: Auditor, cuts: bool
) -> None:
    """Reports what each training Task's text would lose.

    `cuts` says whether the lengths are the user's, and not those that were found to hold every text.
    """
    trained = tasks.drawn
    limit = None if auditor.policy.strict else max(_MIN_SAMPLE, _SAMPLE // len(trained))
    for task, _ in trained:
        reads_all = cuts and _may_cut(task, tasks.split, shape)
        texts = task.texts(tasks.split, vocabulary, shape.feature_lengths, None if reads_all else limit)
        audit = Audit(texts.vocabulary, shape.lengths).add_task(texts)
        auditor.report(texts.subject, audit, published=task.is_benchmark)


def _may_cut(task: Task, split: str, shape: BatchShape) -> bool:
    """Whether it is in memory, and has a text that may be too long. Counting those exactly takes only seconds."""
    pairs = task.pairs(split)
    inputs, targets = shape.lengths
    return isinstance(pairs, list) and any(
        len(text) >= inputs or max(map(len, references_of(target))) >= targets for text, target in pairs
    )
