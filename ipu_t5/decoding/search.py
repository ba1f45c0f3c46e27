"""The searches: greedy, sampling, beam search and scoring. Each is one input's state, and knows nothing of devices.

Whatever runs them gets logits for their `beams`, and calls `advance_searches`, until each `is_done`.
"""

from __future__ import annotations

import abc
import collections
import itertools
import math
from functools import cached_property
from typing import NamedTuple, Sequence

import numpy as np
import torch

from ipu_t5.decoding.drafts import InputDrafter
from ipu_t5.decoding.logits import Logits, LogitsProcessor, draw, top
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.models.architecture import Architecture

_FORCED_DRAFT = 8  # The least that draft="input" proposes, however full the step is.
_SCORED_PER_STEP = 64  # Of a target's tokens. Each has a row of logits.


class Prompt(NamedTuple):
    """One input to decode."""

    inputs: np.ndarray
    prefix: Sequence[int] = ()  # Forced on the decoder, and left out of the output.
    seed: int = 0  # Each prompt has its own, so that its samples don't depend on the batch that it falls in.
    attribute: int = 0  # The index of the attribute to write in, for a network with attribute embeddings.
    processors: Sequence[LogitsProcessor] = ()


class Hypothesis(NamedTuple):
    """One output of a search."""

    tokens: list[int]  # Ends with EOS, unless the length cap cut it off.
    score: float  # The summed log-probability. In beam search, it is divided by the length penalty.


class Search(abc.ABC):
    """The search for one prompt's outputs.

    Attributes:
        beams: The decoder's tokens for each open output: the start token, the prefix, and the output so far.
        draft: Tokens that may follow a lone beam, for the next step to check.
        finished: The best outputs so far, best first. Once it `is_done`, they are its result.
        max_rows: The most rows of logits that it needs in a step, drafts aside.
        candidates: How many of the likeliest tokens it needs for each row.
    """

    def __init__(self, prompt: Prompt, options: SearchConfig, architecture: Architecture):
        self.prompt, self.options = prompt, options
        self.beams = [[architecture.decoder_start_token_id, *map(int, prompt.prefix)]]
        self.draft: Sequence[int] = ()
        self.finished: list[Hypothesis] = []
        self.max_rows = options.beams
        self.candidates = 1
        self._start = len(self.beams[0])  # The output's place in a beam.
        self._eos_id = architecture.eos_token_id

    @property
    def is_done(self) -> bool:
        return not self.beams

    @property
    def rows(self) -> int:
        """The rows of logits that its next step needs."""
        return len(self.beams) + len(self.draft)

    @property
    def max_positions(self) -> int:
        """The most tokens that the decoder is given for a beam."""
        return self._start + self.options.max_length - 1

    def propose(self, spare_rows: int) -> None:  # noqa: B027
        """May set `draft`. The step has `spare_rows` that cost little."""

    @abc.abstractmethod
    def advance(self, ids: np.ndarray, log_probs: np.ndarray) -> Sequence[int]:
        """Takes the candidates for its rows, [rows, candidates or more] each. Returns each new beam's parent."""

    def _ends(self, token: int, length: int) -> bool:
        """Whether `token` ends an output, as a beam's `length`th."""
        return token == self._eos_id or length - self._start == self.options.max_length

    def _finish(self, beam: list[int], score: float, keep: int) -> None:
        found = [*self.finished, Hypothesis(beam[self._start :], score)]
        self.finished = sorted(found, key=lambda hypothesis: -hypothesis.score)[:keep]


def start_search(prompt: Prompt, options: SearchConfig, architecture: Architecture) -> Search:
    """The search that `options` ask for."""
    kind = BeamSearch if options.beam_size > 1 else Sampling if options.temperature else GreedySearch
    return kind(prompt, options, architecture)


class GreedySearch(Search):
    """Takes the likeliest token each time. It keeps as much of a draft as it would have chosen itself."""

    _total = 0.0

    def propose(self, spare_rows: int) -> None:
        mode = self.options.draft
        limit = max(spare_rows, _FORCED_DRAFT) if mode == "input" else spare_rows
        limit = min(limit, self.max_positions - len(self.beams[0]))
        if mode == "none" or limit <= 0 or self.prompt.processors:  # A processor sees only tokens that were chosen.
            return
        output = self.beams[0][self._start :]
        if mode == "input" or self._drafter.is_copying(output):
            self.draft = self._drafter.propose(output, limit)

    def advance(self, ids: np.ndarray, log_probs: np.ndarray) -> Sequence[int]:
        (beam,), drafted, self.draft = self.beams, self.draft, ()
        for token, log_prob, guess in itertools.zip_longest(ids[:, 0].tolist(), log_probs[:, 0].tolist(), drafted):
            beam.append(token)
            self._total += log_prob
            if self._ends(token, len(beam)):
                self._finish(self.beams.pop(), self._total, keep=1)
                return ()
            if token != guess:
                break
        return (0,)

    @cached_property
    def _drafter(self) -> InputDrafter:
        return InputDrafter(self.prompt.inputs.tolist())


class Sampling(Search):
    """`n_best` independent samples. Each row's first candidate is a draw, at the point that `uniform` gave."""

    def __init__(self, prompt: Prompt, options: SearchConfig, architecture: Architecture):
        super().__init__(prompt, options, architecture)
        self.beams = [list(self.beams[0]) for _ in range(options.n_best)]
        self._generator = np.random.default_rng(prompt.seed)
        self._open = list(range(options.n_best))  # The number of each beam's sample.
        self._totals = [0.0] * options.n_best

    def uniform(self) -> np.ndarray:
        """A number from 0 to 1 for each open sample, which doesn't depend on when the others ended."""
        return self._generator.random(self.options.n_best)[self._open]

    def advance(self, ids: np.ndarray, log_probs: np.ndarray) -> Sequence[int]:
        parents = []
        for row, (token, log_prob) in enumerate(zip(ids[:, 0].tolist(), log_probs[:, 0].tolist())):
            beam, sample = self.beams[row], self._open[row]
            beam.append(token)
            self._totals[sample] += log_prob
            if self._ends(token, len(beam)):
                self._finish(beam, self._totals[sample], keep=self.options.n_best)
            else:
                parents.append(row)
        self.beams, self._open = [self.beams[row] for row in parents], [self._open[row] for row in parents]
        return parents


class BeamSearch(Search):
    """Beam search, by Mesh TensorFlow's rules or by Transformers'."""

    def __init__(self, prompt: Prompt, options: SearchConfig, architecture: Architecture):
        super().__init__(prompt, options, architecture)
        self.candidates = 2 * options.beam_size  # So that a full beam remains even if every old beam ends here.
        self._totals = [0.0]  # The summed log-probability of each beam.

    def advance(self, ids: np.ndarray, log_probs: np.ndarray) -> Sequence[int]:
        options, length = self.options, len(self.beams[0]) + 1
        # In Transformers only a candidate within the beam may finish, and a search goes on until it has a beam of them.
        may_finish = options.beam_size if options.as_transformers else self.candidates
        wanted = options.beam_size if options.as_transformers else options.n_best
        beams: list[list[int]] = []
        totals, parents = [], []
        for rank, (total, parent, token) in enumerate(self._best_extensions(ids, log_probs)):
            if self._ends(token, length):
                if rank < may_finish:
                    score = total / self._length_penalty(length - self._start)
                    self._finish([*self.beams[parent], token], score, wanted)
            elif len(beams) < options.beam_size:
                beams.append([*self.beams[parent], token])
                totals.append(total)
                parents.append(parent)
        if not (beams and self._can_improve(totals[0], length - self._start)):
            beams, parents = [], []
            del self.finished[options.n_best :]
        self.beams, self._totals = beams, totals
        return parents

    def _best_extensions(self, ids: np.ndarray, log_probs: np.ndarray) -> list[tuple[float, int, int]]:
        """The total, parent and token of the likeliest one-token extensions of the beams, less any ruled out."""
        extended = log_probs[:, : self.candidates] + np.array(self._totals, np.float32)[:, None]
        totals, indices = torch.from_numpy(extended.ravel()).topk(min(self.candidates, extended.size))
        parents, columns = np.divmod(indices.numpy(), extended.shape[1])
        found = zip(totals.tolist(), parents.tolist(), ids[parents, columns].tolist())
        return [extension for extension in found if extension[0] != -math.inf]

    def _length_penalty(self, length: float) -> float:
        return (length if self.options.as_transformers else (5 + length) / 6) ** self.options.alpha

    def _can_improve(self, best_total: float, length: int) -> bool:
        """Whether an open beam, the best of which has `best_total`, may yet beat the finished outputs."""
        options = self.options
        if len(self.finished) < (options.beam_size if options.as_transformers else options.n_best):
            return True
        # A beam's total only falls, so its best hope is the mildest penalty that it can reach. Mesh allows an output
        # 1.5 times its input plus 10. Hoping for a far larger cap would keep every search running long after its end.
        # Transformers hopes for no milder penalty than the present one.
        horizon = min(options.max_length, max(1.5 * len(self.prompt.inputs) + 10, length + 1))
        return (
            best_total / self._length_penalty(length if options.as_transformers else horizon) > self.finished[-1].score
        )


class Scoring(Search):
    """Finds the score of a given output, in which each token has its weight, or 1.

    Each row's first candidate is the token that `forced` gives.
    """

    def __init__(self, prompt: Prompt, targets: Sequence[int], architecture: Architecture, weights: np.ndarray | None):
        super().__init__(prompt, SearchConfig(max_length=len(targets)), architecture)
        self.max_rows = min(len(targets), _SCORED_PER_STEP)
        self._targets, self._weights = list(targets), weights
        self._log_probs: list[float] = []

    @property
    def forced(self) -> list[int]:
        """The targets of the next step."""
        done = len(self._log_probs)
        return self._targets[done : done + self.max_rows]

    def propose(self, spare_rows: int) -> None:
        self.draft = self.forced[:-1]

    def advance(self, ids: np.ndarray, log_probs: np.ndarray) -> Sequence[int]:
        self.beams[0] += self.forced
        self._log_probs += log_probs[:, 0].tolist()
        self.draft = ()
        if self.forced:
            return (0,)
        weighted = self._log_probs if self._weights is None else np.multiply(self._log_probs, self._weights)
        self._finish(self.beams.pop(), math.fsum(weighted), keep=1)
        return ()


def advance_searches(searches: Sequence[Search], logits: Logits) -> list[Sequence[int]]:
    """Advances each search by its rows of `logits`. Returns, for each, the old beam that each new one continues."""
    ends = list(itertools.accumulate(search.rows for search in searches))
    rows = dict(zip(searches, map(slice, [0, *ends], ends)))
    ids, log_probs = logits.best_ids, logits.best_log_probs
    special = {s: own for s, own in rows.items() if s.prompt.processors or isinstance(s, (Sampling, Scoring))}
    if special:
        _replace_candidates(special, logits)
    return [search.advance(ids[own], log_probs[own]) for search, own in rows.items()]


def _replace_candidates(rows: dict[Search, slice], logits: Logits) -> None:
    """Overwrites the candidates of searches that don't simply take the likeliest tokens.

    All of a kind are handled at once, so that a GPU is waited for only a few times.
    """
    ids, log_probs, scores = logits.best_ids, logits.best_log_probs, logits.values

    def indices(searches: Sequence[Search]) -> np.ndarray:
        return np.array([row for search in searches for row in range(rows[search].start, rows[search].stop)], np.int64)

    if processed := [search for search in rows if search.prompt.processors]:
        scores = scores.clone()
        for search in processed:
            own, beams = rows[search], torch.tensor(search.beams, device=scores.device)
            if isinstance(search, BeamSearch):  # As in Transformers, it processes and sums log-probabilities.
                scores[own] -= logits.normalizers[own, None]
            for processor in search.prompt.processors:
                scores[own] = processor(beams, scores[own])
        chosen = indices(processed)
        log_probs[chosen], ids[chosen] = (tensor.cpu().numpy() for tensor in top(scores[chosen], ids.shape[1]))

    by_options = collections.defaultdict(list)
    for search in rows:
        if isinstance(search, Sampling):
            by_options[search.options.temperature, search.options.keep_top_k, search.options.top_p].append(search)
        elif isinstance(search, Scoring):
            ids[rows[search], 0] = search.forced
    for alike in by_options.values():
        chosen = indices(alike)
        ids[chosen, 0] = draw(scores, chosen, np.concatenate([search.uniform() for search in alike]), alike[0].options)

    chosen = indices([search for search in rows if not isinstance(search, BeamSearch)])
    taken = logits.values[chosen, ids[chosen, 0].astype(np.int64)]
    log_probs[chosen, 0] = (taken - logits.normalizers[chosen]).cpu().numpy()
