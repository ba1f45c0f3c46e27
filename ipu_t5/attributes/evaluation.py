"""`eval` for attribute Tasks: rewrites each text toward every other attribute, and has the rewrites judged."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Dict, Sequence

from ipu_t5.attributes.corpus import seeded_sample
from ipu_t5.attributes.judges import Judges
from ipu_t5.attributes.rewriter_config import RewriterConfig
from ipu_t5.attributes.rewriting import Rewriter
from ipu_t5.attributes.scores import Rewrite, RewriteScorer
from ipu_t5.core.checks import check_type
from ipu_t5.core.errors import UserError
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.data.text_files import write_lines
from ipu_t5.decoding import Decoding
from ipu_t5.evaluation.evaluator import Evaluator, folder_for
from ipu_t5.inference.outputs import as_line
from ipu_t5.inference.text_model import TextModel

if TYPE_CHECKING:
    from ipu_t5.data.seqio.attribute_task import AttributeSource
    from ipu_t5.data.seqio.task_set import TaskSet

# Takes the folder of its files, the result, the number of rewrites, and the method.
OnResult = Callable[[Path, Dict[str, Any], int, Dict[str, Any]], None]

_COLUMNS = ("origin", "target", "source", "rewrite", "reference", "judged", "perplexity", "similarity")


def transfer_evaluation(
    tasks: TaskSet,
    plain: Evaluator,
    limit: int | None,
    judges: Judges | None,
    strength: float | None,
    on_result: OnResult,
) -> TransferEvaluation | None:
    """None for ordinary Tasks."""
    from ipu_t5.data.seqio.attribute_task import attribute_sources  # Loads seqio.

    sources = attribute_sources(tasks)
    if not sources:
        if judges is not None or strength is not None:
            raise UserError(f"judges and strength are for attribute Tasks, and {tasks.name!r} isn't. Leave them out.")
        return None
    if plain.rank_labels:
        raise UserError(f"{tasks.name!r} is an attribute Task, and has no labels to rank. Leave out rank_labels.")
    as_for_any = (plain.options, plain.seed, plain.folder, plain.process_group)
    return TransferEvaluation(sources, tasks.split, limit, *as_for_any, judges or Judges(), strength, on_result)


@dataclass(frozen=True)
class TransferEvaluation:
    sources: dict[str, AttributeSource]  # By Task.
    split: str
    limit: int | None  # Of each attribute's texts.
    options: Decoding
    seed: int
    folder: Path | None
    process_group: ProcessGroup
    judges: Judges = field(default_factory=Judges)
    strength: float | None = None
    on_result: OnResult | None = None
    _panels: dict[str, RewriteScorer] = field(default_factory=dict)  # Loaded once, for all checkpoints.

    def __post_init__(self) -> None:
        check_type("judges", self.judges, Judges)

    def run(self, model: TextModel) -> list[dict[str, Any]]:
        rewriter_config = RewriterConfig.read(model.attachments)
        if rewriter_config is None:
            raise UserError(
                f"The model at step {model.step} wasn't trained to rewrite, and {next(iter(self.sources))!r} is an "
                "attribute Task. Train on it first."
            )
        return self.results(model, rewriter_config)

    def open(self, rewriter_config: RewriterConfig, with_judges: bool = True) -> dict[str, list[Rewrite]]:
        """Does whatever can refuse, and returns each Task's rows, still to be rewritten."""
        return {
            task: self.process_group.on_rank_zero(functools.partial(self._open, task, rewriter_config, with_judges))
            for task in self.sources
        }

    def results(self, model: TextModel, rewriter_config: RewriterConfig) -> list[dict[str, Any]]:
        rewriter, results = Rewriter(model, rewriter_config, self.options, self.seed, self.strength), []
        for task, rows in self.open(rewriter_config).items():
            found = rewriter.rewrite([row.source for row in rows], [rewriter_config.index(row.target) for row in rows])
            rows = [row._replace(rewrite=best.text) for row, (best, *_) in zip(rows, found)]
            results.append(
                self.process_group.on_rank_zero(functools.partial(self._score, task, model.step, rewriter_config, rows))
            )
        return results

    def _open(self, task: str, rewriter_config: RewriterConfig, with_judges: bool) -> list[Rewrite]:
        source = self.sources[task]
        texts, references = source.texts(self.split), source.references(self.split)
        training = source.texts("train") if "train" in source.splits else None
        attributes = [
            str(rewriter_config.attributes[rewriter_config.index(name)])
            for name in training or rewriter_config.attributes
        ]
        by_name = {(str(origin), str(target)): own for (origin, target), own in references.items()}
        rows = []
        for origin, own in texts.items():
            rewriter_config.index(origin)
            for direction in ((str(origin), target) for target in attributes if target != str(origin)):
                pairs = list(itertools.zip_longest(own, by_name.get(direction, ())))
                rows += [Rewrite(*direction, text, "", known) for text, known in seeded_sample(pairs, self.limit)]
        if not rows:
            raise UserError(f"The {self.split!r} split of {task!r} has no texts. Check its files.")
        if with_judges and task not in self._panels:
            self._panels[task] = RewriteScorer(self.judges, attributes, training)
        return rows

    def _score(self, task: str, step: int, rewriter_config: RewriterConfig, rows: Sequence[Rewrite]) -> dict[str, Any]:
        folder = self.folder and folder_for(self.folder, task, len(rows) if self.limit else None)
        _write(folder, task, step, rows)  # First, so that a judge that fails doesn't cost the rewriting.
        judged = self._panels[task].judge(rows)
        _write(folder, task, step, judged)
        result = {"step": step, "task": task, **self._panels[task].scores(judged)}
        if self.on_result and folder:
            strength = {"strength": 1.0 if self.strength is None else self.strength} if rewriter_config.lexicon else {}
            self.on_result(folder, result, len(rows), {**strength, **self.judges.names()})
        return result


def _write(folder: Path | None, task: str, step: int, rows: Sequence[Rewrite]) -> None:
    if folder is None:
        return
    columns = [name for name in _COLUMNS if any(getattr(row, name) is not None for row in rows)]
    cells = [["" if getattr(row, name) is None else getattr(row, name) for name in columns] for row in rows]
    write_lines(folder / f"{task}_{step}_rewrites.tsv", map(as_line, [columns, *cells]))
    write_lines(folder / f"{task}_targets", (row.source for row in rows), final_newline=False)
    write_lines(folder / f"{task}_{step}_predictions", (row.rewrite for row in rows), final_newline=False)
