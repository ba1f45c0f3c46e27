"""Metrics for generated text: BLEU, chrF, ROUGE, SQuAD's and the loss. Each names its tokenizer in its result."""

from __future__ import annotations

import collections
import math
import re
import statistics
import string
from typing import Any, Mapping, Sequence, Union, cast

import numpy as np
import regex

from ipu_t5.core.checks import check_choice
from ipu_t5.metrics import tokenization
from ipu_t5.metrics.tokenization import ASCII, UNICODE, tokenizer_name

References = Union[Sequence[str], Sequence[Sequence[str]]]  # [rows], or [sets, rows].

ROUGE_KEYS = ("rouge1", "rouge2", "rougeLsum")

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_PUNCTUATION_AS_SPACES = str.maketrans(dict.fromkeys(string.punctuation + "\u2018\u2019\u00b4", " "))
_ANY_PUNCTUATION = regex.compile(r"\p{P}")
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


def bleu(targets: References, predictions: Sequence[str], tokenizer: str | None = None) -> dict[str, Any]:
    """sacreBLEU's cased corpus BLEU, as `bleu`.

    Args:
        targets: A reference for each prediction. For several, a list of such lists.
        predictions: The model's texts.
        tokenizer: One of sacreBLEU's, such as "13a". None takes "intl", or for targets in a script without spaces,
            "zh" or "char".
    """
    references = _reference_sets(targets)
    rows = [" ".join(filter(None, row)) for row in zip(*references)]
    tokenizers = [tokenizer] * len(rows) if tokenizer else tokenization.bleu_tokenizers(rows, "intl")
    return {"bleu": corpus_bleu(references, predictions, tokenizers), "bleu_tokenizer": tokenizer_name(tokenizers)}


def corpus_bleu(references: Sequence[Sequence[str]], predictions: Sequence[str], tokenizers: Sequence[str]) -> float:
    """Corpus BLEU, with one of sacreBLEU's tokenizers named for each row. `references` is [sets, rows]."""
    import sacrebleu

    by_name = {name: sacrebleu.BLEU(tokenize=name).tokenizer for name in set(tokenizers)}

    def tokenized(texts: Sequence[str]) -> list[str]:
        # sacreBLEU takes None for a missing reference.
        return [text and by_name[name](text.rstrip()) for name, text in zip(tokenizers, texts)]

    # `force` only silences advice about text that looks tokenized.
    scorer = sacrebleu.BLEU(tokenize="none", smooth_method="exp", force=True)
    return scorer.corpus_score(tokenized(predictions), list(map(tokenized, references))).score


def chrf(targets: References, predictions: Sequence[str]) -> dict[str, Any]:
    """sacreBLEU's corpus chrF, as `chrf`.

    Args:
        targets: A reference for each prediction. For several, a list of such lists.
        predictions: The model's texts.
    """
    import sacrebleu

    score = sacrebleu.CHRF().corpus_score(list(predictions), _reference_sets(targets)).score
    return {"chrf": score, "chrf_tokenizer": tokenizer_name(["char"])}


def rouge(
    targets: Sequence[str | Sequence[str]],
    predictions: Sequence[str],
    score_keys: Sequence[str] = ROUGE_KEYS,
    tokenizer: str | None = None,
) -> dict[str, Any]:
    """ROUGE F-measures without stemming, each the median of a seeded bootstrap.

    With the "ascii" tokenizer, sentences end at a newline or at " . ". With "unicode", also at any script's full stop.

    Args:
        targets: For each prediction, its reference or a list of them. The best match counts.
        predictions: The model's texts.
        score_keys: The kinds of ROUGE, by rouge-score's names, which are also the result's keys.
        tokenizer: "ascii" for the published rules, which know only English, or "unicode". None lets the targets choose.
    """
    rows = [[target] if isinstance(target, str) else list(target) for target in targets]
    tokenizers = _word_tokenizers([" ".join(row) for row in rows], tokenizer)
    scores = []
    for name, row, prediction in zip(tokenizers, rows, predictions):
        options = {}
        if name != ASCII:
            prediction, *row = (
                tokenization.split_sentences(tokenization.fold_case(text)) for text in (prediction, *row)
            )
            options["tokenizer"] = _UnicodeTokenizer()
        each = rouge_scores(row, [prediction] * len(row), score_keys, **options)
        scores.append({key: max((one[key] for one in each), key=lambda score: score.fmeasure) for key in score_keys})
    return {**bootstrapped_f_measures(scores), "rouge_tokenizer": tokenizer_name(tokenizers)}


def rouge_scores(
    targets: Sequence[str], predictions: Sequence[str], score_keys: Sequence[str], **options: Any
) -> list[dict[str, Any]]:
    """rouge-score's scores for each row. The `options` are `RougeScorer`'s."""
    from rouge_score import rouge_scorer, tokenizers

    # Left to pick its own tokenizer, it logs through absl, which then takes over the root logger.
    options.setdefault("tokenizer", tokenizers.DefaultTokenizer(options.get("use_stemmer", False)))
    scorer = rouge_scorer.RougeScorer(list(score_keys), **options)
    return [scorer.score(*(text.replace(" . ", " .\n") for text in pair)) for pair in zip(targets, predictions)]


def bootstrapped_f_measures(scores: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The median F-measure of a seeded bootstrap over `rouge_scores`, for each kind of ROUGE.

    It draws what rouge-score's `BootstrapAggregator` would from NumPy's global generator, which other threads share.
    """
    generator = np.random.RandomState(0)
    medians = {}
    for key in scores[0] if scores else ():
        measures = np.array([score[key].fmeasure for score in scores])
        means = [generator.choice(measures, len(measures)).mean() for _ in range(1000)]
        medians[key] = 100 * float(np.median(means))
    return medians


def squad(
    targets: Sequence[str | Sequence[str]], predictions: Sequence[str], tokenizer: str | None = None
) -> dict[str, Any]:
    """SQuAD's exact match and word F1, as `em` and `f1`. They ignore case, punctuation and articles.

    Args:
        targets: For each question, its answer or a list of them. The best match counts.
        predictions: The model's texts.
        tokenizer: "ascii" for the published rules, which know only English, or "unicode". None lets the targets choose.
    """
    return _answer_scores(targets, predictions, _NO_PUNCTUATION, tokenizer)


def trivia_qa(
    targets: Sequence[str | Sequence[str]], predictions: Sequence[str], tokenizer: str | None = None
) -> dict[str, Any]:
    """TriviaQA's `em` and `f1`: as `squad`, but punctuation separates words.

    Args:
        targets: For each question, its answer or a list of them. The best match counts.
        predictions: The model's texts.
        tokenizer: "ascii" for the published rules, which know only English, or "unicode". None lets the targets choose.
    """
    return _answer_scores(targets, predictions, _PUNCTUATION_AS_SPACES, tokenizer)


def token_loss(targets: Sequence[Mapping[str, Any]], scores: Sequence[float]) -> dict[str, float]:
    """The cross-entropy in nats for each target token, as `loss`.

    Args:
        targets: For each example, a dict with its number of "tokens", as the postprocessor `with_token_count` gives.
        scores: Each target's log-likelihood.
    """
    loss = -math.fsum(scores) / sum(target["tokens"] for target in targets)
    return {"loss": loss}


class _UnicodeTokenizer:
    """`tokenization.words`, in the form that rouge-score takes."""

    tokenize = staticmethod(tokenization.words)


def _word_tokenizers(references: Sequence[str], given: str | None) -> list[str]:
    if given is None:
        return tokenization.word_tokenizers(references)
    return [check_choice("tokenizer", given, [ASCII, UNICODE])] * len(references)


def _reference_sets(targets: References) -> list[list[str]]:
    if isinstance(targets[0], str):
        return [list(cast(Sequence[str], targets))]
    return [list(references) for references in targets]


def _answer_scores(
    targets: Sequence[str | Sequence[str]],
    predictions: Sequence[str],
    punctuation: Mapping[int, str | int | None],
    tokenizer: str | None,
) -> dict[str, Any]:
    rows = [[target] if isinstance(target, str) else list(target) for target in targets]
    references = [" ".join(row) for row in rows]
    tokenizers = _word_tokenizers(references, tokenizer)
    exact, overlap = [], []
    for name, row, reference, prediction in zip(tokenizers, rows, references, predictions):
        # Beside another script, "a" is no article: it is the A of a vitamin, say.
        has_articles = name == ASCII or not tokenization.has_other_script(reference)
        found, *answers = (_answer_words(text, name, punctuation, has_articles) for text in (prediction, *row))
        exact.append(found in answers)
        overlap.append(max(_word_f1(answer, found) for answer in answers))
    scores = {"em": 100 * statistics.fmean(exact), "f1": 100 * statistics.fmean(overlap)}
    return {**scores, "squad_tokenizer": tokenizer_name(tokenizers)}


def _answer_words(
    text: str, tokenizer: str, punctuation: Mapping[int, str | int | None], has_articles: bool
) -> list[str]:
    if tokenizer == UNICODE:
        text = tokenization.space_characters(_ANY_PUNCTUATION.sub(".", tokenization.fold_case(text)))
    text = text.lower().translate(punctuation)
    return (_ARTICLE.sub(" ", text) if has_articles else text).split()


def _word_f1(answer: Sequence[str], found: Sequence[str]) -> float:
    shared = sum((collections.Counter(answer) & collections.Counter(found)).values())
    return 2 * shared / (len(answer) + len(found)) if shared else 0.0
