"""`eval` for attribute Tasks: rewrites each text toward every other attribute, and has the rewrites judged."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Sequence

from ipu_t5.attributes.corpus import seeded_sample
from ipu_t5.attributes.judges import Judges
from ipu_t5.attributes.rewriter_config import RewriterConfig
from ipu_t5.attributes.rewriting import AttributeRewriter, RewriteJob
from ipu_t5.attributes.scores import Rewrite, RewriteScorer
from ipu_t5.core.checks import check_type
from ipu_t5.core.errors import UserError
from ipu_t5.data.text_files import write_lines
from ipu_t5.decoding import SearchConfig
from ipu_t5.evaluation.error_analysis import analyze_errors
from ipu_t5.evaluation.evaluator import EvalRecord, EvalSettings, output_folder
from ipu_t5.inference.outputs import as_line
from ipu_t5.inference.text_model import TextModel

if TYPE_CHECKING:
    from ipu_t5.data.seqio.attribute_task import AttributeSource

_COLUMNS = ("origin", "target", "source", "rewrite", "reference", "judged", "perplexity", "similarity")


@dataclass(frozen=True)
class TransferEvaluator:
    """The `Evaluator` for attribute Tasks. The settings' `max_examples` is of each attribute's texts."""

    sources: dict[str, AttributeSource]  # By Task.
    split: str
    settings: EvalSettings
    summary_dir: Path | None  # None writes nothing.
    judges: Judges = field(default_factory=Judges)
    strength: float | None = None
    _scorers: dict[str, RewriteScorer] = field(default_factory=dict)  # Loaded once, for all checkpoints.

    def __post_init__(self) -> None:
        check_type("judges", self.judges, Judges)

    def run(self, model: TextModel, seed: int) -> list[dict[str, Any]]:
        if not isinstance(model.rewriter, AttributeRewriter):
            raise UserError(
                f"The model at step {model.step} wasn't trained to rewrite, and {next(iter(self.sources))!r} is an "
                "attribute Task. Train on it first."
            )
        return self.evaluate(model, model.rewriter.config, seed)

    def prepare(self, config: RewriterConfig, with_judges: bool = True) -> dict[str, list[Rewrite]]:
        """Reads the texts and loads the judges, which may refuse. Returns each Task's rows, still to be rewritten."""
        return {
            task: self.settings.process_group.on_rank_zero(
                functools.partial(self._prepare_task, task, config, with_judges)
            )
            for task in self.sources
        }

    def evaluate(self, model: TextModel, config: RewriterConfig, seed: int) -> list[dict[str, Any]]:
        """As `run`, for a model that doesn't carry its `config` yet, as during training."""
        options = SearchConfig.of(self.settings.decoding, model.lengths.targets)
        job = RewriteJob(model, config, options, seed, self.strength)
        results = []
        for task, rows in self.prepare(config).items():
            rewrites = job.rewrite([row.source for row in rows], [config.index(row.target) for row in rows])
            rows = [row._replace(rewrite=best.text) for row, (best, *_) in zip(rows, rewrites)]
            results.append(self.settings.process_group.on_rank_zero(functools.partial(self._score, task, job, rows)))
        return results

    def _prepare_task(self, task: str, config: RewriterConfig, with_judges: bool) -> list[Rewrite]:
        source = self.sources[task]
        texts = source.texts(self.split)
        references = source.references(self.split)
        training = source.texts("train") if "train" in source.splits else None
        attributes = [str(config.attributes[config.index(name)]) for name in training or config.attributes]
        by_name = {(str(origin), str(target)): group for (origin, target), group in references.items()}
        rows = []
        for origin, group in texts.items():
            config.index(origin)  # Refuses one that the model doesn't have.
            for direction in ((str(origin), target) for target in attributes if target != str(origin)):
                pairs = list(itertools.zip_longest(group, by_name.get(direction, ())))
                rows += [
                    Rewrite(*direction, text, "", reference)
                    for text, reference in seeded_sample(pairs, self.settings.max_examples)
                ]
        if not rows:
            raise UserError(f"The {self.split!r} split of {task!r} has no texts. Check its files.")
        if with_judges and task not in self._scorers:
            self._scorers[task] = RewriteScorer(self.judges, attributes, training)
        return rows

    def _score(self, task: str, job: RewriteJob, rows: Sequence[Rewrite]) -> dict[str, Any]:
        step = job.model.step
        sample_size = len(rows) if self.settings.max_examples else None
        folder = output_folder(self.summary_dir, task, sample_size) if self.summary_dir else None
        _write_rewrites(folder, task, step, rows)  # First, so that a judge that fails doesn't cost the rewriting.
        judged = self._scorers[task].judge(rows)
        _write_rewrites(folder, task, step, judged)
        result = {"step": step, "task": task, **self._scorers[task].scores(judged)}
        if self.settings.on_record and folder:
            strength = {"strength": 1.0 if self.strength is None else self.strength} if job.config.lexicon else {}
            details = {**strength, **self.judges.names()}
            self.settings.on_record(EvalRecord(result, folder, len(rows), job.options, details, analyze_errors([])))
        return result


def _write_rewrites(folder: Path | None, task: str, step: int, rows: Sequence[Rewrite]) -> None:
    if folder is None:
        return
    columns = [name for name in _COLUMNS if any(getattr(row, name) is not None for row in rows)]
    cells = [["" if getattr(row, name) is None else getattr(row, name) for name in columns] for row in rows]
    write_lines(folder / f"{task}_{step}_rewrites.tsv", map(as_line, [columns, *cells]))
    write_lines(folder / f"{task}_targets", (row.source for row in rows), final_newline=False)
    write_lines(folder / f"{task}_{step}_predictions", (row.rewrite for row in rows), final_newline=False)
