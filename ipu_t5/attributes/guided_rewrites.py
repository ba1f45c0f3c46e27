"""The rewrites that `Rewriting`'s model makes for its own training, with the markers to guide and to judge them."""

from __future__ import annotations

import collections
import itertools
from typing import NamedTuple, Sequence

import numpy as np

from ipu_t5.attributes.copy_bias import CopyBias
from ipu_t5.attributes.lexicon import normalized
from ipu_t5.attributes.markers import Markers
from ipu_t5.attributes.recipe import RecipeContext
from ipu_t5.attributes.source_spelling import spelt_as_source
from ipu_t5.attributes.words import is_word, split_words
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.estimators.interface import Predictor

_BEAMS = 3
_MORE_TOKENS = 5  # Than the longest source. Early on, a rewrite may never end.

# Guidance. A word is to change if its mark is above the first, and a mark counts up to the second.
_MARKED, _FULLY_MARKED = 1.1, 3.5
_CHANGE_BIAS = 2.0
_KEEP_BIAS = 0.7

# The terms of a rewrite's cost, in nats. They were chosen by reading rewrites of Yelp's development sentences.
_CONVINCING = 3.0  # Log-odds for the target. A shortfall costs.
_LEFTOVER_WEIGHT = 3.0  # The marks of the old attribute that are left.
_LOST_WEIGHT = 1.0  # Each unmarked word that goes.
_ADDED_WEIGHT = 0.4  # Each word that comes.
_REPEAT_WEIGHT = 2.0  # Each word that it says more often than the source, and more than once.
_NGRAM_WEIGHT = 0.3  # `NgramCounts.penalty`
_LIKELIHOOD_WEIGHT = 0.5  # The search's score. It only ranks the beams, since the guidance is in it.
_MAX_COST = 5.0
_TELLING = 1.8  # A source with no such mark gives nothing to turn, and a rewrite of it only drops in a marker.


class Request(NamedTuple):
    text: str
    origin: int
    target: int


class GuidedRewrite(NamedTuple):
    """A text that has its target throughout."""

    text: str
    is_good: bool  # Whether it is also faithful and fluent enough for the model to learn to write it.


def guided_rewrites(
    requests: Sequence[Request], markers: Markers, context: RecipeContext, predictor: Predictor
) -> list[GuidedRewrite | None]:
    """For each request, the best of a few beams, or None if none has the target throughout."""
    if not requests:
        return []
    vocabulary = context.vocabulary
    prompts = [_prompt(request, markers, context) for request in requests]
    cap = min(context.lengths.targets, max(len(prompt.inputs) for prompt in prompts) + _MORE_TOKENS)
    options = SearchConfig(beam_size=_BEAMS, n_best=_BEAMS, alpha=0.0, max_length=cap)
    results: list[GuidedRewrite | None] = []
    for request, beams in zip(requests, predictor.generate(prompts, options)):
        ranked = []
        is_marked = markers.top_mark(split_words(request.text), request.origin) > _TELLING
        for tokens, score in beams:
            text = "".join(spelt_as_source([vocabulary.decode(tokens)], request.text, vocabulary))
            words = _ended_as_source(split_words(text), request, markers)
            if tokens[-1] == vocabulary.eos_id and markers.is_clear(words, request.target):
                cost = _cost(request, words, markers)
                rewrite = GuidedRewrite("".join(words), is_marked and cost < _MAX_COST)
                ranked.append((cost - _LIKELIHOOD_WEIGHT * score, rewrite))
        results.append(min(ranked)[1] if ranked else None)
    return results


def _prompt(request: Request, markers: Markers, context: RecipeContext) -> Prompt:
    """A prompt that steers toward changing the marked words, which the model may not know yet, and keeping the rest."""
    vocabulary, words = context.vocabulary, split_words(request.text)
    source = vocabulary.sequence(vocabulary.encode(request.text)).tolist()
    excess = markers.marks(words, request.origin).clip(max=_FULLY_MARKED) - _MARKED
    salience = markers.lexicon.ngrams.salience(words, request.origin)[0]
    starts = [len(vocabulary.sequence(vocabulary.encode("".join(words[:end])))) - 1 for end in range(len(words) + 1)]
    biases, penalties = [0.0] * len(source), {}
    for start, end, over, alone in zip(starts, starts[1:], excess.tolist(), markers.scale * salience):
        if start < end <= len(source):
            biases[start] = -_CHANGE_BIAS * over if over > 0 else -_KEEP_BIAS * over / _MARKED
        letters = [token for token in source[start:end] if is_word(vocabulary.decode([token]))]
        if over > 0 and alone > _MARKED and letters:  # Or it would put a word in first, and then copy.
            penalties[letters[0]] = over
    inputs = vocabulary.encode(context.rewriter_config.codes[request.target] + request.text)
    return Prompt(vocabulary.sequence(inputs, context.lengths.inputs), processors=[CopyBias(source, biases, penalties)])


def _ended_as_source(rewrite: list[str], request: Request, markers: Markers) -> list[str]:
    """The rewrite with its source's closing punctuation in place of its own, unless that is a marker.

    An exclamation mark is a cheap way to seem a little more convincing, and the model would learn to end all with one.
    """
    source = split_words(request.text)
    old, new = (len(list(itertools.dropwhile(lambda w: not is_word(w), words[::-1]))) for words in (source, rewrite))
    if old == len(source) or normalized(source[old:]) == normalized(rewrite[new:]):
        return rewrite
    return rewrite if markers.marks(source, request.origin)[old:].max() > _MARKED else rewrite[:new] + source[old:]


def _cost(request: Request, rewrite: Sequence[str], markers: Markers) -> float:
    source = split_words(request.text)
    old, new = (collections.Counter(filter(is_word, normalized(words))) for words in (source, rewrite))
    marks = zip(normalized(source), markers.marks(source, request.origin))
    lost = sum(word in old and word not in new for word, mark in marks if mark < _MARKED)
    return float(
        np.logaddexp(0, _CONVINCING - markers.log_odds(rewrite, request.target))
        + _LEFTOVER_WEIGHT * (markers.marks(rewrite, request.origin) - _MARKED).clip(min=0).sum()
        + _LOST_WEIGHT * lost
        + _ADDED_WEIGHT * sum((new - old).values())
        + _REPEAT_WEIGHT * sum(max(0, count - max(1, old[word])) for word, count in new.items() if len(word) > 3)
        + _NGRAM_WEIGHT * markers.lexicon.ngrams.penalty(source, rewrite, request.target)
    )
