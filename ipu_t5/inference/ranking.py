"""Reranking as monoT5 does it (Nogueira et al., 2020): the model answers whether a document is relevant to a query."""

from __future__ import annotations

import re
from typing import Sequence

import numpy as np

from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables.templates import Column, Template
from ipu_t5.inference.runner import ModelRunner
from ipu_t5.tokenizers.vocabulary import Vocabulary

_PROMPT = "Query: {query} Document: {document} Relevant:"
_WORDS = ("true", "false")

# Pairs of labels whose meaning is plain, with the one for a relevant document first.
_KNOWN_WORDS = (
    _WORDS,
    ("yes", "no"),
    ("1", "0"),
    ("relevant", "irrelevant"),
    ("relevant", "not relevant"),
    ("correct", "incorrect"),
)
_QUERY_NAMES = {"query", "question", "q"}
_DOCUMENT_NAMES = {"document", "doc", "passage", "answer", "candidate"}
_CAPTION = re.compile(r"(\w+):\s*$")


def ranking_inputs(
    runner: ModelRunner, query: str, documents: Sequence[str], prompt: str | None, words: Sequence[str] | None
) -> tuple[Sequence[str], list[np.ndarray]]:
    """The text to score for each document, and the ids of the two `words`. None means the model's own."""
    if not isinstance(query, str) or not query.strip():
        raise UserError(f"query must be one text that isn't blank, not {query!r:.80}. For several, rank once for each.")
    trained = _trained_prompt(runner.config) if prompt is None else None
    template, query_field = trained or _given_prompt(_PROMPT if prompt is None else prompt)
    if words is None:
        words = _trained_words(runner.config.labels) if trained or runner.config.labels else _WORDS
    answers = _answers(runner.vocabulary, _checked_words(words))
    texts = [
        template.fill([query if field == query_field else text for field in template.fields]) for text in documents
    ]
    return texts, answers


def relevance_scores(runner: ModelRunner, texts: Sequence[str], answers: Sequence[np.ndarray]) -> list[float]:
    """Each text's log-probability of the first of two `answers` against the second."""
    runner, inputs, _ = runner.tokenize("the documents to rank", texts)
    return [-float(np.logaddexp(0, no - yes)) for yes, no in runner.score_labels(inputs, answers)]


def _given_prompt(prompt: str) -> tuple[Template, Column]:
    if isinstance(prompt, str) and prompt.strip():
        template = Template(prompt, "prompt")
        if (field := _query_field(template)) is not None:
            return template, field
    raise UserError(
        f"{setting('prompt')} must have the fields {{query}} and {{document}}, as in {_PROMPT!r}, not {prompt!r:.80}."
    )


def _trained_prompt(config: InferenceConfig) -> tuple[Template, Column] | None:
    """The run's template and its query's field, or None if the model was given its texts as they were."""
    templates = [Template(each, "inputs") for each in config.templates if each is not None]
    templates = [template for template in templates if not template.has_one_field or "".join(template.literals)]
    if not templates:
        return None
    usable = [(template, field) for template in templates if (field := _query_field(template)) is not None]
    if len(usable) != 1:
        raise UserError(
            f"This model was trained on inputs of the form {' or '.join(map(repr, templates))}, so it isn't clear "
            f"where a query and a document go. Give {setting('prompt')}, with the fields {{query}} and {{document}}."
        )
    return usable[0]


def _query_field(template: Template) -> Column | None:
    """Which of a template's two fields is the query's, if their names say so, or else the captions before them."""
    fields = set(template.fields)
    if len(fields) != 2:
        return None
    names = [(field, str(field)) for field in fields]
    captions = [
        (field, found[1]) for field, found in zip(template.fields, map(_CAPTION.search, template.literals)) if found
    ]
    for clues in (names, captions):
        queries = {field for field, word in clues if word.casefold() in _QUERY_NAMES}
        queries.update(*(fields - {field} for field, word in clues if word.casefold() in _DOCUMENT_NAMES))
        if len(queries) == 1:
            return queries.pop()
    return None


def _checked_words(words: Sequence[str]) -> Sequence[str]:
    if not (
        isinstance(words, (list, tuple))
        and len(words) == 2
        and all(isinstance(word, str) and word.strip() for word in words)
    ):
        raise UserError(
            f"{setting('words')} must be the answer for a relevant document and then the other, such as {_WORDS}, "
            f"not {words!r:.80}."
        )
    return words


def _trained_words(labels: Sequence[str]) -> Sequence[str]:
    """A run's labels for a relevant document and for any other."""
    spellings = {label.casefold().replace("_", " "): label for label in labels}
    pairs = [(spellings[yes], spellings[no]) for yes, no in _KNOWN_WORDS if yes in spellings and no in spellings]
    if len(pairs) != 1 or len(labels) != 2:
        raise UserError(
            f"This model's labels are {list(labels)!r:.120}, so it isn't clear which word means relevant. "
            f"Give {setting('words')}: the label for a relevant document, and then the one for any other."
        )
    return pairs[0]


def _answers(vocabulary: Vocabulary, words: Sequence[str]) -> list[np.ndarray]:
    """The two words' ids, up to the first in which they differ. That is monoT5's first token, after any start ids."""
    yes, no = (vocabulary.sequence(vocabulary.encode(word)) for word in words)
    for length, (one, other) in enumerate(zip(yes, no), start=1):
        if one != other:
            return [yes[:length], no[:length]]
    raise UserError(
        f"This model's vocabulary spells {words[0]!r:.60} and {words[1]!r:.60} alike. Give other {setting('words')}."
    )
