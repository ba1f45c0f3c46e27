"""Structured output for `ModelRunner`: a processor for each prompt, and the check of what they gave."""

from __future__ import annotations

from typing import Sequence

from ipu_t5.data.tables.templates import Column, FilledText, Template
from ipu_t5.decoding.options import Decoding, SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.decoding.structured.constraint import Constraint, compiled
from ipu_t5.decoding.structured.processor import ConstraintProcessor
from ipu_t5.tokenizers.vocabulary import Vocabulary


def constraint_of(options: Decoding, vocabulary: Vocabulary) -> Constraint | None:
    """The constraint that the options have, if any. It refuses one that can't be enforced with this vocabulary."""
    name = options.constraint
    return compiled(vocabulary, name, getattr(options, name)) if name else None


def constrained(
    prompts: list[Prompt],
    texts: Sequence[str],
    options: SearchConfig,
    vocabulary: Vocabulary,
    templates: Sequence[Column | None],
) -> list[Prompt]:
    """The prompts, held to the options' constraint. Each was made from one of `texts`, perhaps by a template."""
    constraint = constraint_of(options, vocabulary)
    if not constraint:
        return prompts
    parsed = [Template(template, "inputs") for template in templates if template is not None]
    sources = (_cells(text, parsed) if options.extractive else () for text in texts)
    return [
        prompt._replace(processors=[*prompt.processors, ConstraintProcessor(constraint, options, cells)])
        for prompt, cells in zip(prompts, sources)
    ]


def processor_of(prompt: Prompt) -> ConstraintProcessor | None:
    """The one that `constrained` gave it."""
    return next((each for each in prompt.processors if isinstance(each, ConstraintProcessor)), None)


def _cells(text: str, templates: Sequence[Template]) -> Sequence[str]:
    """The parts of a text that aren't its template's own words."""
    filled = text if isinstance(text, FilledText) else next(filter(None, (x.fitted(text) for x in templates)), None)
    return list(filled.cells) if filled else [text]
