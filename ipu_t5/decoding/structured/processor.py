"""`ConstraintProcessor`: the logits processor that holds one input's outputs to a constraint, and to the length cap."""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from dataclasses import dataclass, field
from typing import Any, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import setting
from ipu_t5.decoding.logits import TokenFilter, top
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Hypothesis
from ipu_t5.decoding.structured.constraint import Constraint, State
from ipu_t5.decoding.structured.spans import Spans

_OVERRULED = -1e4  # The score of tokens that an earlier processor ruled out, when the constraint allows no others.
_DEAD_END = -1e9  # That of EOS, when no token is allowed. `checked` refuses the output.
_MIN_MARGIN = 32  # Tokens. One token can open an object that takes many to close.
_TRIED = 16  # Near the cap, how many of the likeliest tokens are tried, beyond those that a search needs.
_CHARACTERS_PER_TOKEN = 8  # An ending with more than so many for each token left is given up.


@dataclass
class _Output:
    """A beam's output so far.

    Attributes:
        check_at: The number of tokens left at which to look for an ending.
        ending: A known way to end it.
        children: The outputs one token longer that have been tried, with None for those that aren't allowed.
    """

    state: State
    check_at: int
    ending: list[int] | None = None
    children: dict[int, _Output | None] = field(default_factory=dict)


@dataclass
class _Progress:
    """A search's outputs at its last step, by their tokens."""

    spans: Spans | None
    outputs: dict[tuple[int, ...], _Output | None] = field(default_factory=dict)


@dataclass
class TimeBudget:
    """The processor time that a constraint may take in steps: so many `seconds`, and some more for each token."""

    seconds: float = math.inf
    seconds_per_token: float = 0.0
    _deadline: float = math.inf

    @contextlib.contextmanager
    def spending(self, tokens: int) -> Iterator[None]:
        self._deadline = time.thread_time() + self.seconds + tokens * self.seconds_per_token
        yield
        self.seconds = self._deadline - time.thread_time()
        self.check()

    def check(self) -> None:
        if time.thread_time() > self._deadline:
            raise UserError(
                "This constraint takes too long to enforce, as one does whose outputs barely fit the length cap. "
                "Raise that cap, or simplify the constraint."
            )


class ConstraintProcessor(TokenFilter):
    """Rules out the tokens that a constraint forbids, and near the cap, those after which an output couldn't end.

    It must come after any other processor. `texts` are those whose spans an extractive output may copy.

    Attributes:
        budget: Unlimited, unless a server sets one, since all the other searches in a step wait for this one.
    """

    def __init__(self, constraint: Constraint, options: SearchConfig, texts: Sequence[str]):
        self._constraint, self._texts = constraint, texts if options.extractive else None
        self.budget = TimeBudget()
        self._max_length, self._beam_size = options.max_length, options.beam_size
        self._is_greedy = options.beam_size == 1 and not options.temperature
        self._margin = max(_MIN_MARGIN, options.max_length // 4)
        self._start: int | None = None  # The output's place in a beam.
        self._progress: weakref.ref[_Progress] | None = None
        self._closed: set[tuple[int, ...]] = set()  # Outputs so far whose likeliest next token didn't fit the cap.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_progress": None}

    def allows(self, beam: Sequence[int], token: int) -> bool:
        with self.budget.spending(tokens=1):
            return self._allows(beam, token)

    def __call__(self, beams: Tensor, scores: Tensor) -> Tensor:
        with self.budget.spending(tokens=len(beams)):
            return self._masked(beams, scores)

    def _allows(self, beam: Sequence[int], token: int) -> bool:
        written, start_ids = self._written(beam), self._constraint.vocabulary.start_ids
        if len(written) < len(start_ids):
            return token == start_ids[len(written)]
        progress = self._advance([written])
        output, spans, left = progress.outputs[written], progress.spans, self._max_length - len(written)
        if output and self._is_near_cap(output, left, spans):  # First, since a child takes over its `check_at`.
            return self._fits(output, token, left, spans)
        return bool(output and self._child(output, token, spans))

    def _masked(self, beams: Tensor, scores: Tensor) -> Tensor:
        written = list(map(self._written, beams.tolist()))
        start_ids = self._constraint.vocabulary.start_ids
        if len(written[0]) < len(start_ids):
            return _only(scores, [np.arange(scores.shape[1]) == start_ids[len(written[0])]] * len(written))
        progress = self._advance(written)
        left = self._max_length - len(written[0])
        masks = np.zeros(scores.shape, bool)
        for row, output in enumerate(map(progress.outputs.get, written)):
            if output:
                allowed = self._constraint.allowed(output.state, progress.spans)[: masks.shape[1]]
                masks[row, : len(allowed)] = allowed
            if output and self._is_near_cap(output, left, progress.spans):
                self._keep_what_fits(written[row], output, masks[row], scores[row], progress.spans)
        scores = _only(scores, masks)
        for row in np.flatnonzero(~masks.any(1)).tolist():
            scores[row, self._constraint.vocabulary.eos_id] = _DEAD_END
        return scores

    def checked(self, hypotheses: Sequence[Hypothesis]) -> list[Hypothesis]:
        """The search's results, less any of beam search's that aren't valid. Any other that isn't is an error."""
        vocabulary, grammar = self._constraint.vocabulary, self._constraint.grammar
        valid = []
        for hypothesis in hypotheses:
            if grammar.accepts(vocabulary.decode(hypothesis.tokens)):
                valid.append(hypothesis)
            elif self._beam_size == 1 or (hypothesis is hypotheses[-1] and not valid):
                raise self._error(hypothesis.tokens)
        return valid

    def was_closed(self, tokens: Sequence[int]) -> bool:
        """Whether the cap may have made this output end sooner than the model would have."""
        return len(tokens) == self._max_length or any(tuple(tokens[: len(each)]) == each for each in self._closed)

    def _error(self, tokens: Sequence[int]) -> UserError:
        name, text = setting(self._constraint.grammar.name), self._constraint.vocabulary.decode(tokens)
        if len(tokens) == self._max_length:
            return UserError(
                f"An output couldn't be made to fit its {name} within the length cap of {self._max_length} tokens: "
                f"{text!r:.200}. Raise {setting('max_length')}."
            )
        source = "no span of its input" if self._texts is not None else "no token of the vocabulary"
        remedy = f", or leave out {setting('extractive')}" if self._texts is not None else ""
        return UserError(
            f"An output began {text!r:.200}, and {source} can end that to fit its {name}. Loosen that part of it, or "
            f"try a larger {setting('beam_size')}{remedy}."
        )

    def _written(self, beam: Sequence[int]) -> tuple[int, ...]:
        if self._start is None:
            self._start = len(beam)
        return tuple(beam[self._start :])

    def _advance(self, written: Sequence[tuple[int, ...]]) -> _Progress:
        """Finds each beam's output from its parent's, or if those have been dropped, from the start."""
        constraint = self._constraint
        progress = self._progress and self._progress()
        if not progress:
            progress = _Progress(None if self._texts is None else Spans(self._texts, constraint.grammar.spelling))
            self._progress = weakref.ref(progress)
        constraint.recent.append(progress)
        earlier, progress.outputs = progress.outputs, {}
        for tokens in written:
            known = tokens if tokens in earlier else tokens[:-1]
            if known in earlier:
                output, rest = earlier[known], tokens[len(known) :]
            else:
                output = _Output(constraint.start, self._max_length, constraint.shortest)
                rest = tokens[len(constraint.vocabulary.start_ids) :]
                if output.ending and not constraint.can_end_with(output.state, output.ending, progress.spans):
                    output.ending = None
            for token in rest:
                output = output and self._child(output, token, progress.spans)
            progress.outputs[tokens] = output
        return progress

    def _child(self, output: _Output, token: int, spans: Spans | None) -> _Output | None:
        if token not in output.children:
            state = self._constraint.after(output.state, token, spans)
            ending = output.ending[1:] if output.ending and output.ending[0] == token else None
            output.children[token] = state and _Output(state, output.check_at, ending)
        return output.children[token]

    def _ending(self, output: _Output, left: int, spans: Spans | None) -> list[int] | None:
        if output.ending is None:
            output.ending = self._constraint.ending(
                output.state, spans, _CHARACTERS_PER_TOKEN * left, self.budget.check
            )
        return output.ending

    def _is_near_cap(self, output: _Output, left: int, spans: Spans | None) -> bool:
        """Whether an ending only just fits in the tokens that are `left`. The more room, the later it looks again."""
        if left > output.check_at:
            return False
        ending = self._ending(output, left, spans)
        spare = left - len(ending or ()) - self._margin
        output.check_at = left - max(spare, 0) // 3
        return spare <= 0

    def _fits(self, output: _Output, token: int, left: int, spans: Spans | None) -> bool:
        """Whether `token` is allowed, and an ending fits after it."""
        child = self._child(output, token, spans)
        if not child or token == self._constraint.vocabulary.eos_id:
            return bool(child)
        same = output.ending  # Inside a string it still serves, and trying it is far quicker than finding one.
        if not child.ending and same and len(same) < left and self._constraint.can_end_with(child.state, same, spans):
            child.ending = same
        ending = self._ending(child, left, spans)
        return ending is not None and len(ending) < left

    def _keep_what_fits(
        self, written: tuple[int, ...], output: _Output, mask: np.ndarray, scores: Tensor, spans: Spans | None
    ) -> None:
        """Narrows `mask` to the likeliest few tokens after which an ending fits. If none does, it leaves it."""
        left = self._max_length - len(written)
        needed = 1 if self._is_greedy else 2 * self._beam_size if self._beam_size > 1 else _TRIED
        likeliest = [each for each in top(_only(scores[None], [mask]), needed + _TRIED)[1][0].tolist() if mask[each]]
        kept: list[int] = []
        for token in dict.fromkeys([*likeliest, *(output.ending or ())[:1]]):
            if self._fits(output, token, left, spans):
                kept.append(token)
            if len(kept) == needed:
                break
        if kept:
            if kept[0] != likeliest[0]:
                self._closed.add(written)
            mask[:] = False
            mask[kept] = True


def _only(scores: Tensor, masks: Sequence[np.ndarray] | np.ndarray) -> Tensor:
    """`scores`, [beams, vocab_size], with all ruled out but `masks`."""
    # Most masks allow few tokens, so copying those is several times faster than `masked_fill`.
    values = scores.cpu().numpy()
    kept = np.full(values.shape, -np.inf, values.dtype)
    for row, mask in enumerate(masks):
        ids = np.flatnonzero(mask)
        own = values[row][ids]
        kept[row][ids] = own if (own > -np.inf).any() else _OVERRULED
    return torch.from_numpy(kept).to(scores.device)
