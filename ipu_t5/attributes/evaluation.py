"""`eval` for attribute Tasks: rewriting each text toward every other attribute, and the metrics of the rewrites."""

from __future__ import annotations

import functools
import itertools
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from ipu_t5.attributes.corpus import Corpus, seeded_sample
from ipu_t5.attributes.judges import (
    CharNgramClassifier,
    Classifier,
    HubClassifier,
    Judges,
    LanguageModel,
    SentenceEncoder,
)
from ipu_t5.attributes.rewriter import AttributeRewriter, RewriteJob
from ipu_t5.attributes.rewriter_config import CYCLE, RewriterConfig
from ipu_t5.attributes.words import split_clauses
from ipu_t5.core.checks import check_type
from ipu_t5.core.errors import UserError
from ipu_t5.core.escaping import file_name
from ipu_t5.data.attribute_splits import Texts
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.data.protocol import Task
from ipu_t5.data.text_files import write_lines, write_table
from ipu_t5.evaluation.error_analysis import analyze_errors
from ipu_t5.evaluation.evaluator import EvalRecord, EvalSettings, output_folder
from ipu_t5.inference.runner import ModelRunner
from ipu_t5.inference.text_model import TextModel
from ipu_t5.metrics.text import corpus_bleu
from ipu_t5.metrics.tokenization import UNICODE, bleu_tokenizers, word_tokenizers

_CLITIC = re.compile(r" (n't|'s|'re|'ve|'ll|'d|'m)\b", re.IGNORECASE)

_COLUMNS = ("origin", "target", "source", "rewrite", "reference", "judged", "clause_error", "perplexity", "similarity")


class Rewrite(NamedTuple):
    """One text and its rewrite from the attribute `origin` toward `target`, with what the judges make of them."""

    origin: str
    target: str
    source: str
    rewrite: str
    references: tuple[str, ...] = ()
    judged: str | None = None  # The attribute that the classifier finds in the rewrite.
    clause_error: bool | None = None  # Whether it finds `origin` in the rewrite, or in any clause of it.
    perplexity: float | None = None
    similarity: float | None = None
    source_judged: str | None = None
    source_clause_error: bool | None = None
    source_perplexity: float | None = None
    reference_clause_error: bool | None = None

    @property
    def reference(self) -> str | None:
        return self.references[0] if self.references else None


class RewriteScorer:
    """Loads the judges, and computes the metrics of rewrites. `training_texts` are for the quick classifier."""

    def __init__(
        self,
        judges: Judges,
        attributes: Sequence[Attribute],
        training_texts: Mapping[Attribute, Sequence[str]] | None,
        device: str = "cpu",
    ):
        self._classifier: Classifier
        if judges.classifier is not None:
            self._classifier = HubClassifier(judges.classifier, attributes, judges.labels, device)
        elif training_texts:
            self._classifier = CharNgramClassifier(training_texts)
        else:
            raise UserError("With no 'train' split to fit a judge on, name one: judges=ipu_t5.Judges(classifier=...).")
        self._language_model = None if judges.language_model is None else LanguageModel(judges.language_model, device)
        self._encoder = None if judges.similarity is None else SentenceEncoder(judges.similarity, device)

    def judge(self, rows: Sequence[Rewrite]) -> list[Rewrite]:
        """The rows, with the judges' fields filled in."""
        sources = [_join_clitics(row.source) for row in rows]
        rewrites = [_join_clitics(row.rewrite) for row in rows]
        references = [row.reference and _join_clitics(row.reference) for row in rows]
        parts = {text: [text, *split_clauses(text)] for text in (*sources, *rewrites, *references) if text is not None}
        distinct = list(dict.fromkeys(itertools.chain.from_iterable(parts.values())))
        judged = dict(zip(distinct, self._classifier.attributes(distinct)))

        def clause_errors(texts: Sequence[str | None]) -> list[bool | None]:
            return [
                None if text is None else any(judged[part] == row.origin for part in parts[text])
                for row, text in zip(rows, texts)
            ]

        columns: dict[str, Any] = {
            "judged": [judged[text] for text in rewrites],
            "source_judged": [judged[text] for text in sources],
            "clause_error": clause_errors(rewrites),
            "source_clause_error": clause_errors(sources),
            "reference_clause_error": clause_errors(references),
        }
        if self._language_model:
            columns["perplexity"] = self._language_model.perplexities(rewrites).tolist()
            columns["source_perplexity"] = self._language_model.perplexities(sources).tolist()
        if self._encoder:
            columns["similarity"] = self._encoder.similarities(sources, rewrites).tolist()
        return [row._replace(**{name: column[i] for name, column in columns.items()}) for i, row in enumerate(rows)]

    def scores(self, rows: Sequence[Rewrite]) -> dict[str, Any]:
        """The metrics of judged rows. A direction's have names such as "negative_to_positive/accuracy"."""
        tokenizers = _tokenizers(rows)
        metrics: dict[str, Any] = _scores(rows, tokenizers)
        if self._classifier.held_out_accuracy is not None:
            metrics["judge_held_out_accuracy"] = self._classifier.held_out_accuracy
        for direction in dict.fromkeys((row.origin, row.target) for row in rows):
            own = [row for row in rows if (row.origin, row.target) == direction]
            in_direction = {"examples": len(own), **_scores(own, tokenizers)}
            metrics.update({f"{'_to_'.join(direction)}/{name}": value for name, value in in_direction.items()})
        return {**metrics, "bleu_tokenizer": "+".join(sorted(set(tokenizers.values())))}


def _join_clitics(text: str) -> str:
    """Undoes a tokenizer's "do n't", which judges have never seen and people's references don't have."""
    return _CLITIC.sub(r"\1", text)


def _tokenizers(rows: Sequence[Rewrite]) -> dict[str, str]:
    """sacreBLEU's tokenizer for each source and reference. The usual "13a" splits only ASCII punctuation."""
    texts = [text for row in rows for text in (row.source, row.reference) if text is not None]
    spaced = "intl" if set(word_tokenizers(texts)) == {UNICODE} else "13a"
    return dict(zip(texts, bleu_tokenizers(texts, spaced)))


def _scores(rows: Sequence[Any], tokenizers: Mapping[str, str]) -> dict[str, float]:
    """The rewrites' metrics, each followed by what copying the sources would score, unless that goes without saying."""
    copies = [
        row._replace(
            rewrite=row.source,
            judged=row.source_judged,
            clause_error=row.source_clause_error,
            perplexity=row.source_perplexity,
            similarity=None if row.similarity is None else 1.0,
        )
        for row in rows
    ]
    copying = _own_scores(copies, tokenizers)
    metrics = {}
    for name, value in _own_scores(rows, tokenizers).items():
        metrics[name] = value
        if name not in ("self_bleu", "similarity"):
            metrics["source_perplexity" if name == "perplexity" else f"copy_{name}"] = copying[name]
    if referenced := [row.reference_clause_error for row in rows if row.references]:
        metrics["reference_clause_errors"] = 100 * statistics.fmean(referenced)
    return metrics


def _own_scores(rows: Sequence[Any], tokenizers: Mapping[str, str]) -> dict[str, float]:
    metrics = {
        "accuracy": 100 * statistics.fmean(row.judged == row.target for row in rows),
        "clause_errors": 100 * statistics.fmean(row.clause_error for row in rows),
        "self_bleu": _bleu([([row.source], row.rewrite) for row in rows], tokenizers),
    }
    if referenced := [(row.references, row.rewrite) for row in rows if row.references]:
        metrics["reference_bleu"] = _bleu([(texts[:1], rewrite) for texts, rewrite in referenced], tokenizers)
        if any(len(texts) > 1 for texts, _ in referenced):
            metrics["multi_reference_bleu"] = _bleu(referenced, tokenizers)
    if rows[0].perplexity is not None:
        metrics["perplexity"] = statistics.median(row.perplexity for row in rows)
    if rows[0].similarity is not None:
        metrics["similarity"] = 100 * statistics.fmean(row.similarity for row in rows)
    metrics["geometric_mean"] = (metrics["accuracy"] * metrics["self_bleu"]) ** 0.5
    if "perplexity" in metrics and "similarity" in metrics:
        fluency = 100 * min(1.0, statistics.median(row.source_perplexity for row in rows) / metrics["perplexity"])
        metrics["judges_geometric_mean"] = (metrics["accuracy"] * max(0.0, metrics["similarity"]) * fluency) ** (1 / 3)
    return metrics


def _bleu(rows: Sequence[tuple[Sequence[str], str]], tokenizers: Mapping[str, str]) -> float:
    """Corpus BLEU, of rows that each have one or more references, and a rewrite."""
    references = itertools.zip_longest(*([_join_clitics(text).lower() for text in texts] for texts, _ in rows))
    rewrites = [_join_clitics(rewrite).lower() for _, rewrite in rows]
    return corpus_bleu(list(references), rewrites, [tokenizers[texts[0]] for texts, _ in rows])


@dataclass(frozen=True)
class TransferEvaluator:
    """The `Evaluator` for attribute Tasks. The settings' `max_examples` is of each attribute's texts."""

    tasks: Sequence[Task]
    split: str
    settings: EvalSettings
    summary_dir: Path | None  # None writes nothing.
    judges: Judges = field(default_factory=Judges)
    strength: float | None = None
    mixture: Sequence[Task] = ()  # All the Tasks of the Mixture, if `tasks` are only some.
    _scorers: dict[str, RewriteScorer] = field(default_factory=dict)  # Loaded once, for all checkpoints.

    def __post_init__(self) -> None:
        check_type("judges", self.judges, Judges)

    def run(self, text_model: TextModel, seed: int) -> list[dict[str, Any]]:
        if not isinstance(text_model.rewriter, AttributeRewriter):
            raise UserError(
                f"The model at step {text_model.runner.step} wasn't trained to rewrite, and "
                f"{self.tasks[0].name!r} is an attribute Task. Train on it first."
            )
        return self.evaluate(text_model.runner, text_model.rewriter.config, seed)

    def prepare(
        self, config: RewriterConfig, with_judges: bool = True, device: str = "cpu"
    ) -> dict[Task, list[Rewrite]]:
        """Reads the texts and loads the judges, which may refuse. Returns each Task's rows, still to be rewritten."""
        return {
            task: self.settings.process_group.on_rank_zero(
                functools.partial(self._prepare_task, task, config, with_judges, device)
            )
            for task in self.tasks
        }

    def evaluate(self, model: ModelRunner, config: RewriterConfig, seed: int) -> list[dict[str, Any]]:
        """As `run`, for a model that doesn't carry its `config` yet, as during training."""
        options = model.search_config(self.settings.options)
        job = RewriteJob(model, config, options, seed, self.strength)
        results = []
        for task, rows in self.prepare(config, device=str(model.predictor.device)).items():
            rewrites = job.rewrite([row.source for row in rows], [config.index(row.target) for row in rows])
            rows = [row._replace(rewrite=best.text) for row, (best, *_) in zip(rows, rewrites)]
            results.append(self.settings.process_group.on_rank_zero(functools.partial(self._score, task, job, rows)))
        return results

    def _prepare_task(self, task: Task, config: RewriterConfig, with_judges: bool, device: str) -> list[Rewrite]:
        source = task.attribute_splits
        assert source
        texts = source.texts(self.split)
        references = source.references(self.split)
        training = source.texts("train") if "train" in source.names else None
        if training and len(training) == 1:  # A Mixture may have a Task for each attribute.
            training = self._training_texts_of_all()
        attributes = [str(config.attributes[config.index(name)]) for name in training or config.attributes]
        by_name = {(str(origin), str(target)): group for (origin, target), group in references.items()}
        rows = []
        for origin, group in texts.items():
            config.index(origin)  # Refuses one that the model doesn't have.
            for direction in ((str(origin), target) for target in attributes if target != str(origin)):
                pairs = list(itertools.zip_longest(group, by_name.get(direction, ())))
                rows += [
                    Rewrite(*direction, text, "", rewrites or ())
                    for text, rewrites in seeded_sample(pairs, self.settings.max_examples)
                ]
        if not rows:
            raise UserError(f"The {self.split!r} split of {task.name!r} has no texts. Check its files.")
        if with_judges and task.name not in self._scorers:
            self._scorers[task.name] = RewriteScorer(self.judges, attributes, training, device)
        return rows

    def _training_texts_of_all(self) -> Texts | None:
        splits = (task.attribute_splits for task in self.mixture or self.tasks)
        parts = [each.texts("train") for each in splits if each and "train" in each.names]
        if len({str(name) for part in parts for name in part}) < 2:
            return None
        corpus = Corpus.of(parts, None)
        return dict(zip(corpus.attributes, map(list, corpus.texts)))

    def _score(self, opened: Task, job: RewriteJob, rows: Sequence[Rewrite]) -> dict[str, Any]:
        task, step = opened.name, job.model.step
        sample_size = len(rows) if self.settings.max_examples else None
        folder = output_folder(self.summary_dir, task, sample_size) if self.summary_dir else None
        _write_rewrites(folder, task, step, rows)  # First, so that a judge that fails doesn't cost the rewriting.
        judged = self._scorers[task].judge(rows)
        _write_rewrites(folder, task, step, judged)
        result = {"step": step, "task": task, **self._scorers[task].scores(judged)}
        origins = [job.config.attributes[job.config.index(row.origin)] for row in rows]
        own = opened.rewrite_metrics(origins, [row.source for row in rows], [row.rewrite for row in rows])
        result.update({f"own_{name}" if name in result else name: value for name, value in own.items()})
        if self.settings.on_record and folder:
            strength = {} if job.config.recipe == CYCLE else {"strength": job.given_strength}
            details = {**strength, **self.judges.names()}
            self.settings.on_record(EvalRecord(result, folder, len(rows), job.options, details, analyze_errors([])))
        return result


def _write_rewrites(folder: Path | None, task: str, step: int, rows: Sequence[Rewrite]) -> None:
    if folder is None:
        return
    columns = [name for name in _COLUMNS if any(getattr(row, name) is not None for row in rows)]
    cells = [["" if getattr(row, name) is None else getattr(row, name) for name in columns] for row in rows]
    task = file_name(task)
    write_table(folder / f"{task}_{step}_rewrites.tsv", [columns, *cells])
    write_lines(folder / f"{task}_targets", (row.source for row in rows), final_newline=False)
    write_lines(folder / f"{task}_{step}_predictions", (row.rewrite for row in rows), final_newline=False)
