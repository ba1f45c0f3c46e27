"""The metrics of a set of rewrites, overall and in each direction."""

from __future__ import annotations

import re
import statistics
from typing import Any, Mapping, NamedTuple, Sequence

from ipu_t5.attributes.judges import Classifier, HubClassifier, Judges, LanguageModel, QuickClassifier, SentenceEncoder
from ipu_t5.core.errors import UserError
from ipu_t5.data.grouping import Attribute
from ipu_t5.metrics.text import corpus_bleu
from ipu_t5.metrics.tokenization import UNICODE, bleu_tokenizers, word_tokenizers

_CLITIC = re.compile(r" (n't|'s|'re|'ve|'ll|'d|'m)\b", re.IGNORECASE)


class Rewrite(NamedTuple):
    """One text and its rewrite from the attribute `origin` toward `target`, with what the judges make of them."""

    origin: str
    target: str
    source: str
    rewrite: str
    reference: str | None = None
    judged: str | None = None  # The attribute that the classifier finds in the rewrite.
    perplexity: float | None = None
    similarity: float | None = None
    source_judged: str | None = None
    source_perplexity: float | None = None


class RewriteScorer:
    """Loads the judges, and computes the metrics of rewrites. `training_texts` are for the quick classifier."""

    def __init__(
        self, judges: Judges, attributes: Sequence[Attribute], training_texts: Mapping[Attribute, Sequence[str]] | None
    ):
        self._classifier: Classifier
        if judges.classifier is not None:
            self._classifier = HubClassifier(judges.classifier, attributes, judges.labels)
        elif training_texts:
            self._classifier = QuickClassifier(training_texts)
        else:
            raise UserError("With no 'train' split to fit a judge on, name one: judges=ipu_t5.Judges(classifier=...).")
        self._language_model = None if judges.language_model is None else LanguageModel(judges.language_model)
        self._encoder = None if judges.similarity is None else SentenceEncoder(judges.similarity)

    def judge(self, rows: Sequence[Rewrite]) -> list[Rewrite]:
        """The rows, with the judges' fields filled in."""
        sources = [_join_clitics(row.source) for row in rows]
        rewrites = [_join_clitics(row.rewrite) for row in rows]
        classify = self._classifier.attributes
        columns: dict[str, Any] = {"judged": classify(rewrites), "source_judged": classify(sources)}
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
            in_direction = _scores([row for row in rows if (row.origin, row.target) == direction], tokenizers)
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
    metrics = {
        "accuracy": 100 * statistics.fmean(row.judged == row.target for row in rows),
        "copy_accuracy": 100 * statistics.fmean(row.source_judged == row.target for row in rows),
        "self_bleu": _bleu([(row.source, row.rewrite) for row in rows], tokenizers),
    }
    if referenced := [(row.reference, row.rewrite) for row in rows if row.reference is not None]:
        metrics["reference_bleu"] = _bleu(referenced, tokenizers)
    for name in ("perplexity", "source_perplexity"):
        if getattr(rows[0], name) is not None:
            metrics[name] = statistics.median(getattr(row, name) for row in rows)
    if rows[0].similarity is not None:
        metrics["similarity"] = 100 * statistics.fmean(row.similarity for row in rows)
    metrics["geometric_mean"] = (metrics["accuracy"] * metrics["self_bleu"]) ** 0.5
    if "perplexity" in metrics and "similarity" in metrics:
        fluency = 100 * min(1.0, metrics["source_perplexity"] / metrics["perplexity"])
        metrics["judges_geometric_mean"] = (metrics["accuracy"] * max(0.0, metrics["similarity"]) * fluency) ** (1 / 3)
    return metrics


def _bleu(pairs: Sequence[tuple[str, str]], tokenizers: Mapping[str, str]) -> float:
    references, rewrites = ([_join_clitics(text).lower() for text in texts] for texts in zip(*pairs))
    return corpus_bleu([references], rewrites, [tokenizers[reference] for reference, _ in pairs])
