"""`Constraint`: which tokens may follow an output so far, and a short way to end it validly."""

from __future__ import annotations

import collections
import functools
import string
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import setting
from ipu_t5.decoding.structured.grammar import REMEDY, Grammar, Matcher
from ipu_t5.decoding.structured.spans import JsonPlace, Spans
from ipu_t5.tokenizers.vocabulary import Vocabulary

_ANY_CHARACTER = "\U0010fffd".encode()  # No enum, format or likely pattern begins with it, so only a free string may.
# The characters that an ending tries first. One of each class comes early, so that a loop such as [a-z]+@ is soon left.
_PREFERRED = "01naA.@-" + string.digits + string.ascii_letters + "_/+*#$%&'()!?;<=>^`|~,:]}\"[{ "
_MAX_ENDING = 2000  # Characters.
_KEPT_STATES = 2048  # Outputs in progress.


class State(NamedTuple):
    """An output so far. Its matcher is never advanced, only copied."""

    matcher: Matcher
    place: JsonPlace | None  # None unless it is JSON.
    node: int = 0  # In the trie of `Choices`.


class Constraint:
    """A grammar, with the rule that a free string is one of an input's `Spans`. It serves any number of searches.

    Attributes:
        shortest: Ids that make a short valid output, with EOS, or None if none were found.
        recent: Keeps alive the state of the searches that ran lately, since a processor isn't told when its own ends.
    """

    def __init__(self, vocabulary: Vocabulary, name: str, value: Any):
        self.vocabulary = vocabulary
        self.grammar = Grammar(vocabulary, name, value)
        self.recent: collections.deque[Any] = collections.deque(maxlen=_KEPT_STATES)
        self._arguments = vocabulary, name, value
        self._spelling = spelling = self.grammar.spelling
        self._with_quotes = np.array([index for index, token in enumerate(spelling.tokens) if b'"' in token], np.int64)
        singles = [token for token in spelling.ids if len(token) == 1 or len(token.decode(errors="replace")) == 1]
        preferred = dict.fromkeys([*(each.encode() for each in _PREFERRED), *singles])
        self._characters = np.array([spelling.ids[each] for each in preferred if each in spelling.ids], np.int64)
        self.shortest = self.ending(self.start, None)
        if self.shortest is None and self._is_stuck():
            raise UserError(
                f"Either nothing fits this {setting(name)}, or the model's vocabulary can't write some character that "
                f"it needs. {REMEDY}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return compiled, self._arguments

    @property
    def start(self) -> State:
        """The empty output. Its matcher is a copy, since llguidance lets only one thread at a time use one."""
        return State(self.grammar.start.deep_copy(), JsonPlace() if self.grammar.name == "json_schema" else None)

    def after(self, state: State, token: int, spans: Spans | None) -> State | None:
        """The state once `token` is written, or None if it may not be. EOS changes nothing."""
        if token == self.vocabulary.eos_id:
            return state if state.matcher.is_accepting() else None
        text = self._spelling.tokens[token] if token < len(self._spelling.tokens) else b""
        if not text or state.matcher.is_stopped():
            return None
        matcher = state.matcher.deep_copy()
        if not matcher.try_consume_tokens([token]):
            return None
        place = state.place and self._place_after(state, text, spans)
        return State(matcher, place) if place or not state.place else None

    def allowed(self, state: State, spans: Spans | None) -> np.ndarray:
        """Whether `after` would take each id, [vocabulary's size]."""
        allowed = self.grammar.allowed(state.matcher)
        allowed[self.vocabulary.eos_id] = state.matcher.is_accepting()  # llguidance offers it on giving up, too.
        if spans and state.place:
            # Only a token with a quote can enter or leave a string.
            crossing = self._with_quotes[allowed[self._with_quotes]].tolist()
            if state.place.places is not None:
                inside = spans.tokens_at(state.place.places)
                are_allowed = allowed[inside]
                allowed[:] = False
                allowed[inside] = are_allowed
            for token in crossing:
                allowed[token] = self._place_after(state, self._spelling.tokens[token], spans) is not None
        return allowed

    def can_end_with(self, state: State, ending: list[int], spans: Spans | None) -> bool:
        """Whether these ids, the last of which is EOS, are a valid way to end."""
        matcher = state.matcher.deep_copy()
        if matcher.try_consume_tokens(ending[:-1]) < len(ending) - 1 or not matcher.is_accepting():
            return False
        text = b"".join(self._spelling.tokens[token] for token in ending)
        return not spans or self._place_after(state, text, spans) is not None

    def ending(
        self, state: State, spans: Spans | None, limit: int = _MAX_ENDING, check: Callable[[], None] = lambda: None
    ) -> list[int] | None:
        """Ids that end the output soon and validly, with EOS, or None if it finds none within `limit` characters.

        It calls `check` for each character, which may raise to stop it.
        """
        text = b""
        for token in self._ending_characters(state, spans, limit):
            check()
            if token == self.vocabulary.eos_id:
                return [*(self._spelling.spell(text) or ()), token]
            text += self._spelling.tokens[token]
        return None

    def _ending_characters(self, state: State, spans: Spans | None, limit: int) -> Iterator[int]:
        """Closes what is open as soon as it may. Offered the same characters twice, it takes the next of them."""
        offers: collections.Counter[bytes] = collections.Counter()
        for _ in range(limit + 1):
            if state.matcher.is_accepting():
                yield self.vocabulary.eos_id
                return
            closers = b"" if not state.place else b'"' if state.place.in_string else b"}],:"
            tokens = [self._spelling.ids.get(bytes([byte])) for byte in closers]
            tried = ((token, self.after(state, token, spans)) for token in tokens if token is not None)
            token, following = next((pair for pair in tried if pair[1]), (0, None))
            if not following:
                options = self._characters[self.allowed(state, spans)[self._characters]]
                if not len(options):
                    return
                token = int(options[offers[options.tobytes()] % len(options)])
                offers[options.tobytes()] += 1
                following = self.after(state, token, spans)
            if not following:
                return
            yield token
            state = following

    def _is_stuck(self) -> bool:
        """Whether the way to an ending stops short, at a place where the vocabulary has no token."""
        return len(list(self._ending_characters(self.start, None, _MAX_ENDING))) < _MAX_ENDING

    def _place_after(self, state: State, text: bytes, spans: Spans | None) -> JsonPlace | None:
        assert state.place
        return state.place.after(
            text, spans, lambda so_far: self.grammar.can_follow(state.matcher, so_far + _ANY_CHARACTER)
        )


class Choices(Constraint):
    """Allows each choice only in the tokens that encoding gives it, which are those that a model learns.

    Any other spelling would let a lone space win the first step, and then single letters decide, nearly by chance.
    """

    def __init__(self, vocabulary: Vocabulary, name: str, value: Any):
        self._children: list[dict[int, int]] = [{}]  # For each node of a trie, the node that each id leads to.
        super().__init__(vocabulary, name, value)
        for ids in sorted(([*self._ids(choice), vocabulary.eos_id] for choice in value), key=len):
            node = 0
            for token in ids:
                if (node := self._children[node].setdefault(token, len(self._children))) == len(self._children):
                    self._children.append({})
        self.shortest = self.ending(self.start, None)

    def after(self, state: State, token: int, spans: Spans | None) -> State | None:
        if (node := self._children[state.node].get(token)) is None:
            return None
        return state if token == self.vocabulary.eos_id else state._replace(node=node)

    def allowed(self, state: State, spans: Spans | None) -> np.ndarray:
        allowed = np.zeros(len(self._spelling.tokens), bool)
        allowed[list(self._children[state.node])] = True
        return allowed

    def can_end_with(self, state: State, ending: list[int], spans: Spans | None) -> bool:
        node = state.node
        for token in ending:
            if not (node := self._children[node].get(token, 0)):
                return False
        return not self._children[node]

    def ending(
        self, state: State, spans: Spans | None, limit: int = _MAX_ENDING, check: Callable[[], None] = lambda: None
    ) -> list[int] | None:
        ids, node = [], state.node
        while self._children[node]:  # Choices were added shortest first, so a first child leads to the soonest end.
            token, node = next(iter(self._children[node].items()))
            ids.append(token)
        return ids

    def _ids(self, choice: str) -> Sequence[int]:
        """Its usual ids, unless encoding would change it, as it does a run of spaces."""
        ids = list(self.vocabulary.encode(choice))
        if self.vocabulary.decode(ids) == choice:
            return ids
        text = choice.encode()
        return self._spelling.spell(b" " * self._spelling.drops_space + text) or self._spelling.spell(text) or ()


@functools.lru_cache(maxsize=32)
def compiled(vocabulary: Vocabulary, name: str, value: Any) -> Constraint:
    """The constraint for the option of this `name` and `value`."""
    return (Choices if name == "choices" else Constraint)(vocabulary, name, value)
