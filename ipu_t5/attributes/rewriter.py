"""`predict` for a model that rewrites: the attribute that each text asks for, its pieces, and their rewrites."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from typing import Iterable, Iterator, Sequence

from ipu_t5.attributes.copy_bias import CopyBias
from ipu_t5.attributes.infilling_editor import InfillingEditor
from ipu_t5.attributes.rewriter_config import CYCLE, INFILLING, RewriterConfig
from ipu_t5.attributes.source_spelling import spelt_as_source
from ipu_t5.attributes.words import (
    ends_sentence,
    leading_space,
    split_words,
)
from ipu_t5.checkpoints.attachments import Attachments
from ipu_t5.core.checks import check_float
from ipu_t5.core.errors import UserError
from ipu_t5.core.seeds import derive_seed
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.inference.prediction import Prediction
from ipu_t5.inference.runner import ModelRunner

_MARKER = re.compile(r"\|dst_attribute:\s*([^|]*?)\s*\Z")
_SENTENCE_LENGTH = 64  # In tokens. A model that saw only shorter texts is given one sentence at a time.
_WRAPPED_LINE = 8  # In words. A shorter line ended because its writer meant it to.
_INFILLING_LENGTH_SHARE = 0.8  # A sentinel may stand for less than a token's worth of text.


@dataclasses.dataclass(frozen=True)
class AttributeRewriter:
    """The `Rewriter` of a model that was trained on an attribute Task."""

    attachments: Attachments

    @functools.cached_property
    def config(self) -> RewriterConfig:
        config = RewriterConfig.read(self.attachments)
        assert config is not None
        return config

    @property
    def attributes(self) -> Sequence[Attribute]:
        return self.config.attributes

    def rewrite(
        self,
        model: ModelRunner,
        texts: Sequence[str],
        options: SearchConfig,
        seed: int,
        attribute: Attribute | Sequence[Attribute] | None,
        strength: float | None,
    ) -> list[list[Prediction]]:
        plain, targets = _parse_requests(self.config, texts, attribute)
        return RewriteJob(model, self.config, options, seed, strength).rewrite(plain, targets)

    def stream(
        self,
        model: ModelRunner,
        text: str,
        options: SearchConfig,
        seed: int,
        attribute: Attribute | None,
        strength: float | None,
    ) -> Iterator[str]:
        (plain,), (target,) = _parse_requests(self.config, [text], attribute)
        return RewriteJob(model, self.config, options, seed, strength).stream(plain, target)


@dataclasses.dataclass(frozen=True)
class RewriteJob:
    """Rewrites texts with one model and one set of options, a sentence or so at a time."""

    model: ModelRunner
    config: RewriterConfig
    options: SearchConfig
    seed: int
    strength: float | None = None

    def __post_init__(self) -> None:
        if name := self.options.constraint:
            raise UserError(f"A rewrite is put together from several outputs, so it takes no {name}. Leave that out.")
        if self.strength is not None:
            check_float("strength", self.strength)
            if self.config.recipe == CYCLE:
                raise UserError("CAE-T5's recipe has no strength. Leave it out, or train with the default recipe.")

    @property
    def given_strength(self) -> float:
        return 1.0 if self.strength is None else self.strength

    def rewrite(self, texts: Sequence[str], targets: Sequence[int]) -> list[list[Prediction]]:
        """The `n_best` for each text. A blank text has no pieces, and so keeps its place."""
        pieces = [list(self._pieces(text)) for text in texts]
        requests = [(piece, target) for text_pieces, target in zip(pieces, targets) for piece in text_pieces]
        job = self._fitted_to([piece for piece, _ in requests])
        rewritten = iter(job._edit(requests) if self.config.recipe == INFILLING else job._decode(requests))
        results = []
        for text, text_pieces in zip(texts, pieces):
            tail = text[len(text.rstrip()) :] if text_pieces else ""
            bests = [next(rewritten) for _ in text_pieces]
            ranks = [[best[min(rank, len(best) - 1)] for best in bests] for rank in range(self.options.n_best)]
            results.append(
                [Prediction("".join(p.text for p in rank) + tail, sum((p.score for p in rank), 0.0)) for rank in ranks]
            )
        return results

    def stream(self, text: str, target: int) -> Iterator[str]:
        """What `rewrite` gives one text, in pieces that aren't empty."""
        pieces = list(self._pieces(text))
        if self.config.recipe == INFILLING or self.options.beam_size > 1 or self.strength == 0 or not pieces:
            return filter(None, [self.rewrite([text], [target])[0][0].text])
        job = self._fitted_to(pieces)
        prompts, options = job._prompts([(piece, target) for piece in pieces])
        outputs = (self._spelt(job.model.stream(prompt, options), piece) for piece, prompt in zip(pieces, prompts))
        return filter(None, itertools.chain(itertools.chain.from_iterable(outputs), [text[len(text.rstrip()) :]]))

    def _fitted_to(self, pieces: Sequence[str]) -> RewriteJob:
        """This job, once the pieces are checked. A single huge word can't be split, and may need longer rows."""
        model = self.model.tokenize("the texts to rewrite", [piece.strip() for piece in pieces]).model
        return dataclasses.replace(self, model=model)

    def _edit(self, requests: Sequence[tuple[str, int]]) -> list[list[Prediction]]:
        return InfillingEditor(self.model, self.config, self.options, self.seed, self.given_strength).edit(requests)

    def _decode(self, requests: Sequence[tuple[str, int]]) -> list[list[Prediction]]:
        """The way of `Rewriting` and `Cycle`, whose decoders write the whole text."""
        if self.strength == 0:
            return [[Prediction(text, 0.0)] for text, _ in requests]
        decode = self.model.vocabulary.decode
        return [
            [Prediction("".join(self._spelt([decode(tokens)], text)), score) for tokens, score in best]
            for (text, _), best in zip(requests, self.model.search(*self._prompts(requests)))
        ]

    def _spelt(self, output: Iterable[str], source: str) -> Iterator[str]:
        yield leading_space(source)
        yield from spelt_as_source(output, source.strip(), self.model.vocabulary)

    def _prompts(self, requests: Sequence[tuple[str, int]]) -> tuple[list[Prompt], SearchConfig]:
        """The prompts and their options. `Rewriting` gives the code to the encoder, and `Cycle` to the decoder."""
        vocabulary, lengths, options = self.model.vocabulary, self.model.lengths, self.options
        codes = [vocabulary.encode(code) for code in self.config.codes]
        prompts = []
        for index, (text, target) in enumerate(requests):
            seed, tokens = derive_seed(self.seed, "sample", index), vocabulary.encode(text.strip())
            if self.config.recipe == CYCLE:
                prompts.append(Prompt(vocabulary.sequence(tokens, lengths.inputs), codes[target], seed, target))
                continue
            inputs = vocabulary.sequence(vocabulary.encode(self.config.codes[target] + text.strip()), lengths.inputs)
            bias = CopyBias.of_strength(vocabulary.sequence(tokens).tolist(), self.given_strength)
            prompts.append(Prompt(inputs, seed=seed, processors=[] if self.given_strength == 1 else [bias]))
        if self.config.recipe == CYCLE and options.max_length == lengths.targets:  # The code takes some.
            options = dataclasses.replace(options, max_length=max(1, lengths.targets - max(map(len, codes))))
        return prompts, options

    def _pieces(self, text: str) -> Iterator[str]:
        """Splits a text into pieces as long as the training texts, at the ends of sentences, or else of words."""
        vocabulary = self.model.vocabulary
        words = split_words(text)
        max_length = min(self.model.lengths) - max(vocabulary.lengths(self.config.codes))
        usable = _INFILLING_LENGTH_SHARE * max_length if self.config.recipe == INFILLING else max_length
        max_size = max(1, int(min(2 * self.config.longest, usable)))
        sizes = [length - vocabulary.special_length for length in vocabulary.lengths(words)]
        is_long = len(vocabulary.encode(text)) > min(1.5 * self.config.longest, max_size)
        trained_on_sentences = self.config.longest <= _SENTENCE_LENGTH
        start = size = 0
        for place, word in enumerate(words):
            is_sentence_end = word[0].isspace() and ends_sentence(words[max(start, place - 3) : place])
            is_new = (is_sentence_end and word.lstrip()[0].isupper()) or _starts_line(words, place)
            is_clear_end = trained_on_sentences and is_new
            is_full = size + sizes[place] > max_size or (is_sentence_end and 4 * size > self.config.longest)
            if place > start and (is_clear_end or (is_long and is_full)):
                yield "".join(words[start:place])
                start = place
                size = 0
            size += sizes[place]
        if words:
            yield "".join(words[start:])


def _starts_line(words: Sequence[str], place: int) -> bool:
    """Whether a word starts a line of its own, such as a list's, and doesn't go on with a sentence that was wrapped."""
    breaks = leading_space(words[place]).count("\n")
    if breaks != 1 or not words[place].lstrip()[0].islower():
        return breaks > 0
    return "\n" in "".join(words[max(0, place - _WRAPPED_LINE) : place]) or place < _WRAPPED_LINE


def _parse_requests(
    config: RewriterConfig, texts: Sequence[str], attribute: Attribute | Sequence[Attribute] | None
) -> tuple[list[str], list[int]]:
    """Each text without CAE-T5's marker, and the place of the attribute that it asks for."""
    given: list[Attribute | None]
    if isinstance(attribute, Iterable) and not isinstance(attribute, str):
        given = list(attribute)
    else:
        given = [attribute] * len(texts)
        if not texts and attribute is not None:
            config.index(attribute)  # Refuses an unknown one, even with nothing to rewrite.
    if len(given) != len(texts):
        raise UserError(f"There are {len(texts)} texts and {len(given)} attributes. Give one, or one for each text.")
    plain, targets = [], []
    for number, (text, name) in enumerate(zip(texts, given), start=1):
        target = None if name is None else config.index(name)
        if marker := _MARKER.search(text):
            text = text[: marker.start()].rstrip()
            target = _marked_attribute(config, marker[1])
        if target is None and text.strip():
            raise UserError(
                f"This model rewrites toward an attribute, and text {number} asks for none. Pass attribute, one of "
                f"{list(config.attributes)}, or end each text with |dst_attribute:N."
            )
        plain.append(text)
        targets.append(target or 0)
    return plain, targets


def _marked_attribute(config: RewriterConfig, value: str) -> int:
    """The place of the attribute that a marker gives, by its name or else by its place from 0."""
    is_name = value in map(str, config.attributes) and not config.counts_from_one
    is_place = value.isdecimal() and not is_name and int(value) < len(config.attributes)
    return int(value) if is_place else config.index(value)
