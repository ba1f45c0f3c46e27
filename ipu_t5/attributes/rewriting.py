"""`predict` for a model that rewrites: which attribute each text asks for, and the pieces that it is rewritten in."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any, Iterable, Iterator, Sequence

from ipu_t5.attributes.editing import Editor
from ipu_t5.attributes.rewriter_config import INFILLING, RewriterConfig
from ipu_t5.attributes.words import ends_sentence, leading_space, split_words
from ipu_t5.checkpoints.attachments import Attachments
from ipu_t5.core.batch import truncate_and_append_eos
from ipu_t5.core.checks import check_float
from ipu_t5.core.errors import UserError
from ipu_t5.core.seeds import derive_seed
from ipu_t5.data.grouping import Attribute
from ipu_t5.decoding import Prompt, SearchConfig
from ipu_t5.inference.text_model import Prediction, TextModel

_MARKER = re.compile(r"\|dst_attribute:\s*([^|]*?)\s*\Z")
_A_SENTENCE = 64  # In tokens. A model that saw only shorter texts is given one sentence at a time.
_ROOM_FOR_GAPS = 0.8  # A sentinel may stand for less than a token's worth of text.


@dataclasses.dataclass(frozen=True)
class AttributeRewriter:
    """The `Rewriter` of a model that was trained on an attribute Task."""

    attachments: Attachments

    @functools.cached_property
    def config(self) -> RewriterConfig:
        config = RewriterConfig.read(self.attachments)
        assert config is not None
        return config

    def rewrite(
        self,
        model: TextModel,
        texts: Sequence[str],
        options: SearchConfig,
        seed: int,
        attribute: Attribute | Sequence[Attribute] | None,
        strength: float | None,
    ) -> list[list[Prediction]]:
        plain, targets = _requests(self.config, texts, attribute)
        return RewriteJob(model, self.config, options, seed, strength).rewrite(plain, targets)


@dataclasses.dataclass(frozen=True)
class RewriteJob:
    """Rewrites texts with one model and one set of options, a sentence or so at a time."""

    model: TextModel
    config: RewriterConfig
    options: SearchConfig
    seed: int
    strength: float | None = None

    def __post_init__(self) -> None:
        if self.strength is not None:
            check_float("strength", self.strength)
            if self.config.recipe != INFILLING:
                raise UserError("CAE-T5's recipe has no strength. Leave it out, or train with the default recipe.")

    def rewrite(self, texts: Sequence[str], targets: Sequence[int]) -> list[list[Prediction]]:
        """The `n_best` for each text. A blank text has no pieces, and so keeps its place."""
        pieces = [list(self._pieces(text)) for text in texts]
        asked = [(piece, target) for own, target in zip(pieces, targets) for piece in own]
        bare = [piece.strip() for piece, _ in asked]
        roomy = dataclasses.replace(self, model=self.model.holding("the texts to rewrite", bare))  # For a huge word.
        roomy.model.audit("the texts to rewrite", bare)
        found = iter(roomy._edit(asked) if self.config.recipe == INFILLING else roomy._decode(asked))
        results = []
        for text, own in zip(texts, pieces):
            tail = text[len(text.rstrip()) :] if own else ""
            bests = [next(found) for _ in own]
            ranks = [[best[min(rank, len(best) - 1)] for best in bests] for rank in range(self.options.n_best)]
            results.append(
                [Prediction("".join(p.text for p in rank) + tail, sum((p.score for p in rank), 0.0)) for rank in ranks]
            )
        return results

    def _edit(self, asked: Sequence[tuple[str, int]]) -> list[list[Prediction]]:
        strength = 1.0 if self.strength is None else self.strength
        return Editor(self.model, self.config, self.options, self.seed, strength).edit(asked)

    def _decode(self, asked: Sequence[tuple[str, int]]) -> list[list[Prediction]]:
        vocabulary, length = self.model.vocabulary, self.model.lengths.inputs
        codes = [vocabulary.encode(code) for code in self.config.codes]
        prompts = [
            Prompt(
                truncate_and_append_eos(vocabulary.encode(text.strip()), length),
                codes[to],
                derive_seed(self.seed, "sample", i),
                to,
            )
            for i, (text, to) in enumerate(asked)
        ]
        room = max(1, self.model.lengths.targets - max(map(len, codes)))
        options = self.options
        if options.max_length == self.model.lengths.targets:  # The code takes some of it, as it did in training.
            options = dataclasses.replace(options, max_length=room)
        return [
            [Prediction(leading_space(text) + vocabulary.decode(tokens), score) for tokens, score in best]
            for (text, _), best in zip(asked, self.model.answer(prompts, options))
        ]

    def _pieces(self, text: str) -> Iterator[str]:
        """Like the texts of training. It cuts at the ends of sentences, or failing that, of words."""
        vocabulary, words = self.model.vocabulary, split_words(text)
        room = min(self.model.lengths) - max(vocabulary.lengths(self.config.codes))
        usable = _ROOM_FOR_GAPS * room if self.config.recipe == INFILLING else room
        most = max(1, int(min(2 * self.config.longest, usable)))
        sizes = [length - 1 for length in vocabulary.lengths(words)]
        is_long = len(vocabulary.encode(text)) > min(1.5 * self.config.longest, most)
        knows_sentences = self.config.longest <= _A_SENTENCE
        start, size = 0, 0
        for place, word in enumerate(words):
            is_between = word[0].isspace() and ends_sentence(words[max(start, place - 3) : place])
            is_plain_end = is_between and knows_sentences and word.lstrip()[0].isupper()
            is_full = size + sizes[place] > most or (is_between and 4 * size > self.config.longest)
            if place > start and (is_plain_end or (is_long and is_full)):
                yield "".join(words[start:place])
                start, size = place, 0
            size += sizes[place]
        if words:
            yield "".join(words[start:])


def _requests(config: RewriterConfig, texts: Sequence[str], attribute: Any) -> tuple[list[str], list[int]]:
    """Each text without CAE-T5's marker, and the place of the attribute that it asks for."""
    is_one = isinstance(attribute, str) or not isinstance(attribute, Iterable)
    given = [attribute] * len(texts) if is_one else list(attribute)
    if len(given) != len(texts):
        raise UserError(f"There are {len(texts)} texts and {len(given)} attributes. Give one, or one for each text.")
    if not texts and attribute is not None and is_one:
        config.index(attribute)
    plain, targets = [], []
    for number, (text, name) in enumerate(zip(texts, given), start=1):
        target = None if name is None else config.index(name)
        if marker := _MARKER.search(text):
            text, target = text[: marker.start()].rstrip(), _marked(config, marker[1])
        if target is None and text.strip():
            raise UserError(
                f"This model rewrites toward an attribute, and text {number} asks for none. Pass attribute, one of "
                f"{list(config.attributes)}, or end each text with |dst_attribute:N."
            )
        plain.append(text)
        targets.append(target or 0)
    return plain, targets


def _marked(config: RewriterConfig, value: str) -> int:
    """An attribute's name, or else its place from 0."""
    is_place = value.isdecimal() and value not in map(str, config.attributes) and int(value) < len(config.attributes)
    return int(value) if is_place else config.index(value)
