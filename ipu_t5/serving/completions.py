"""A request's outputs as they are written: their pieces of text, stop sequences, finish reasons and token counts."""

from __future__ import annotations

import bisect
import dataclasses
import secrets
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.data.tables.templates import Template
from ipu_t5.data.truncation import truncate_fields
from ipu_t5.decoding.options import CONSTRAINTS, DEFAULT_OPTIONS, SearchConfig
from ipu_t5.decoding.structured.processor import TimeBudget
from ipu_t5.inference.constraints import processor_of
from ipu_t5.inference.runner import ModelRunner, settled_text
from ipu_t5.inference.text_model import TextModel, check_no_rewriting
from ipu_t5.serving.batching import RequestPredictor
from ipu_t5.tokenizers.vocabulary import Vocabulary

# The processor time that a request's constraint may take, while other requests wait for the step.
CONSTRAINT_SECONDS = 2.0
CONSTRAINT_SECONDS_PER_TOKEN = 0.02


class Piece(NamedTuple):
    """More text for one choice. Its last has a `finish_reason`, and the count of all its `tokens`."""

    choice: int
    text: str
    finish_reason: str | None = None
    tokens: int = 0


@dataclasses.dataclass(frozen=True)
class Completion:
    """What a request asks to have written for each of its texts.

    Attributes:
        options: Those of `Decoding`'s that it gave. The others are the model's own.
        n: The choices for each text.
        seed: None means another in each request.
        stop: Texts before the first of which a choice ends.
        streams: Whether a choice should come in many pieces.
    """

    options: Mapping[str, Any]
    n: int
    seed: int | None
    stop: Sequence[str]
    streams: bool
    attribute: Attribute | None
    strength: float | None

    def pieces(self, model: TextModel, predictor: RequestPredictor, texts: Sequence[str]) -> Iterator[Piece]:
        """Yields the pieces of every choice. A text's `n` choices are numbered in a row."""
        seed = secrets.randbits(64) if self.seed is None else self.seed
        if model.rewriter:
            return self._rewrites(model, texts, seed)
        check_no_rewriting(self.attribute, self.strength)
        return self._outputs(model.runner, predictor, texts, seed)

    def _search_config(self, runner: ModelRunner) -> SearchConfig:
        """The search for one text. OpenAI's API samples by default, so `n` or `top_p` alone means that here too."""
        options = dict(self.options)
        if options.get("temperature") == 0:  # The likeliest token is in any nucleus.
            options = {name: value for name, value in options.items() if name not in ("top_p", "keep_top_k")}
        elif "temperature" not in options and options.get("beam_size", 1) == 1:
            own = runner.search_config({})
            is_narrowed = options.get("top_p", 1) != 1 or options.get("keep_top_k", -1) != -1
            if not own.temperature and (is_narrowed or self.n > options.get("beam_size", own.beam_size)):
                options["temperature"] = 1.0
        search = runner.search_config(options)
        if search.beam_size == 1 and options.get("alpha", DEFAULT_OPTIONS["alpha"]) != DEFAULT_OPTIONS["alpha"]:
            raise UserError("Only beam search uses alpha. Set a beam_size too, such as 4, or leave it out.")
        return dataclasses.replace(search, n_best=self.n) if search.beam_size > 1 else search

    def _outputs(
        self, runner: ModelRunner, predictor: RequestPredictor, texts: Sequence[str], seed: int
    ) -> Iterator[Piece]:
        options, vocabulary = self._search_config(runner), runner.vocabulary
        if self.options.keys() & set(CONSTRAINTS) and not all(map(str.strip, texts)):
            raise UserError("A blank prompt gets a blank output, whatever the constraint. Leave that prompt out.")
        _, inputs, _ = runner.tokenize("the prompts", texts)
        choices = [_Choice(number, self.stop, vocabulary) for number in range(len(texts) * self.n)]
        # Beam search finds all of a text's choices. Otherwise each has a search, so that it keeps its number.
        groups = [choices[first : first + options.n_best] for first in range(0, len(choices), options.n_best)]
        groups = [group for group in groups if texts[group[0].number // self.n].strip()]
        sources = [group[0].number // self.n for group in groups]
        prompts = runner.prompts([inputs[i] for i in sources], options, seed, [texts[i] for i in sources])
        budget = TimeBudget(CONSTRAINT_SECONDS, CONSTRAINT_SECONDS_PER_TOKEN)
        for processor in filter(None, map(processor_of, prompts)):
            processor.budget = budget
        searches = predictor.searches(prompts, options)
        call = predictor.submit(searches, follows_steps=options.beam_size == 1 and bool(self.streams or self.stop))
        for place, tokens in call:
            if tokens is None:
                found = runner.checked(prompts[place], searches[place].finished)
                for rank, choice in enumerate(groups[place]):  # A constraint may allow fewer outputs than `n`.
                    tokens = found[min(rank, len(found) - 1)].tokens
                    yield choice.stopped(tokens) or choice.ended(tokens, runner.was_cut(prompts[place], tokens))
            elif last := groups[place][0].stopped(tokens):
                call.unwanted.add(place)
                yield last
            elif self.streams and (piece := groups[place][0].continued(tokens)).text:
                yield piece
        yield from (choice.ended([], False) for choice in choices if not texts[choice.number // self.n].strip())

    def _rewrites(self, model: TextModel, texts: Sequence[str], seed: int) -> Iterator[Piece]:
        """A rewrite is put together from several searches, so `max_length` cuts the whole, and not those."""
        assert model.rewriter
        runner = model.runner
        options = {name: value for name, value in self.options.items() if name != "max_length"}
        search = dataclasses.replace(self, options=options)._search_config(runner)
        if self.streams and len(texts) == self.n == 1 and not self.stop and options == self.options:
            sent = ""
            for text in model.rewriter.stream(runner, texts[0], search, seed, self.attribute, self.strength):
                sent += text
                yield Piece(0, text)
            yield Piece(0, "", "stop", runner.vocabulary.lengths([sent])[0])
            return
        copies = [text for text in texts for _ in range(self.n // search.n_best)]
        found = model.rewriter.rewrite(runner, copies, search, seed, self.attribute, self.strength)
        for number, (text, _) in enumerate(prediction for best in found for prediction in best):
            yield self._cut(number, text, runner.vocabulary)

    def _cut(self, number: int, text: str, vocabulary: Vocabulary) -> Piece:
        """A rewrite up to its cap or stop. It stays text, since its line breaks and emoji might not survive as ids."""
        (count,), reason = vocabulary.lengths([text]), "stop"
        if count > (cap := self.options.get("max_length", count)):
            text = truncate_fields(Template("{0}", "inputs").fill([text]), vocabulary, cap + vocabulary.special_length)
            count, reason = cap, "length"
        if (end := _first_stop(text, self.stop)) is not None:
            text, reason = text[:end], "stop"
            count = min(count, *vocabulary.lengths([text]))
        return Piece(number, text, reason, count)


class _Choice:
    """One output, and how much of its text has been sent. Each method takes all its tokens so far."""

    def __init__(self, number: int, stop: Sequence[str], vocabulary: Vocabulary):
        self.number, self._stop, self._vocabulary = number, stop, vocabulary
        self._sent = 0

    def continued(self, tokens: list[int]) -> Piece:
        """The new text, short of any that may yet change, or turn out to begin a stop sequence."""
        text = settled_text(self._vocabulary, tokens)
        starts = (start for start in range(self._sent, len(text)) if self._may_stop_at(text[start:]))
        start, self._sent = self._sent, max(self._sent, next(starts, len(text)))
        return Piece(self.number, text[start : self._sent])

    def stopped(self, tokens: list[int]) -> Piece | None:
        """The last piece, if there is a stop sequence. It doesn't depend on how many tokens came in a step."""
        if not self._stop or self._stop_index(tokens) is None:
            return None
        count = bisect.bisect_left(range(len(tokens)), True, key=lambda n: self._stop_index(tokens[:n]) is not None)
        text = self._vocabulary.decode(tokens[:count])[self._sent : self._stop_index(tokens[:count])]
        return Piece(self.number, text, "stop", count)

    def ended(self, tokens: list[int], was_cut: bool) -> Piece:
        text = self._vocabulary.decode(tokens)[self._sent :]
        return Piece(self.number, text, "length" if was_cut else "stop", len(tokens))

    def _may_stop_at(self, rest: str) -> bool:
        return any(stop.startswith(rest) for stop in self._stop)

    def _stop_index(self, tokens: list[int]) -> int | None:
        return _first_stop(self._vocabulary.decode(tokens), self._stop)


def _first_stop(text: str, stops: Sequence[str]) -> int | None:
    return min((text.index(stop) for stop in stops if stop in text), default=None)
