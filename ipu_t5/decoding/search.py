"""The searches: greedy, sampling, beam search and scoring. Each is one input's state, and knows nothing of devices.

Whatever runs them gets logits for their `beams`, and calls `advance_searches`, until each `is_done`.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import itertools
import math
from functools import cached_property
from typing import Iterator, NamedTuple, Sequence

import numpy as np
import torch

from ipu_t5.core.batch import Example
from ipu_t5.core.errors import UserError
from ipu_t5.decoding.drafts import InputDrafter
from ipu_t5.decoding.logits import Logits, LogitsProcessor, TokenFilter, draw, top
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.processors import processors_for
from ipu_t5.decoding.trie import Trie
from ipu_t5.models.architecture import Architecture

FORCED_DRAFT = 8  # The least that draft="input" proposes, however full the step is.
_SCORED_PER_STEP = 64  # Of a trie's nodes. Each has a row of logits.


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
        output_start: Where the output begins in a beam.
        draft: Tokens that may follow a lone beam, for the next step to check.
        draft_positions: The position of each, if the draft is a tree. See `Feed`.
        finished: The best outputs so far, best first. Once it `is_done`, they are its result.
        max_rows: The most rows of logits that it needs in a step, drafts aside.
        candidates: How many of the likeliest tokens it needs for each row.
        has_failed: Whether the error that ended a step was its own, such as one from its processors.
    """

    def __init__(self, prompt: Prompt, options: SearchConfig, architecture: Architecture):
        self.prompt, self.options = prompt, options
        self.beams = [[architecture.decoder_start_token_id, *map(int, prompt.prefix)]]
        self.draft: Sequence[int] = ()
        self.draft_positions: Sequence[int] = ()
        self.finished: list[Hypothesis] = []
        self.max_rows = options.beams
        self.candidates = 1
        self.has_failed = False
        self.output_start = len(self.beams[0])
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
        return self.output_start + self.options.max_length - 1

    def propose(self, spare_rows: int) -> None:  # noqa: B027
        """May set `draft`. The step has `spare_rows` that cost little."""

    @abc.abstractmethod
    def advance(self, ids: np.ndarray, log_probs: np.ndarray) -> Sequence[int]:
        """Takes the candidates for its rows, [rows, candidates or more] each. Returns each new beam's parent."""

    def _ends(self, token: int, length: int) -> bool:
        """Whether `token` ends an output, as a beam's `length`th."""
        return token == self._eos_id or length - self.output_start == self.options.max_length

    def _finish(self, beam: list[int], score: float, keep: int) -> None:
        found = [*self.finished, Hypothesis(beam[self.output_start :], score)]
        self.finished = sorted(found, key=lambda hypothesis: -hypothesis.score)[:keep]


def start_search(prompt: Prompt, options: SearchConfig, architecture: Architecture) -> Search:
    """The search that `options` ask for."""
    kind = BeamSearch if options.beam_size > 1 else Sampling if options.temperature else GreedySearch
    if processors := processors_for(options, len(prompt.prefix), architecture.eos_token_id):
        prompt = prompt._replace(processors=[*processors, *prompt.processors])
    return kind(prompt, options, architecture)


class GreedySearch(Search):
    """Takes the likeliest token each time. It keeps as much of a draft as it would have chosen itself."""

    _total = 0.0

    def propose(self, spare_rows: int) -> None:
        mode = self.options.draft
        limit = max(spare_rows, FORCED_DRAFT) if mode == "input" else spare_rows
        limit = min(limit, self.max_positions - len(self.beams[0]))
        if mode == "none" or limit <= 0 or self.prompt.processors:  # A processor sees only tokens that were chosen.
            return
        output = self.beams[0][self.output_start :]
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
        self._points = self._generator.random(options.n_best)  # Drawn ahead, so that a step can be tried again.

    def uniform(self) -> np.ndarray:
        """A number from 0 to 1 for each open sample, which doesn't depend on when the others ended."""
        return self._points[self._open]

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
        self._points = self._generator.random(self.options.n_best)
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
                    score = total / self._length_penalty(length - self.output_start)
                    self._finish([*self.beams[parent], token], score, wanted)
            elif len(beams) < options.beam_size:
                beams.append([*self.beams[parent], token])
                totals.append(total)
                parents.append(parent)
        if not (beams and self._can_improve(totals[0], length - self.output_start)):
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
        if options.early_stopping:
            return False
        # A beam's total only falls, so its best hope is the mildest penalty that it can reach. Mesh allows an output
        # 1.5 times its input plus 10. Hoping for a far larger cap would keep every search running long after its end.
        # Transformers hopes for no milder penalty than the present one.
        horizon = min(options.max_length, max(1.5 * len(self.prompt.inputs) + 10, length + 1))
        return (
            best_total / self._length_penalty(length if options.as_transformers else horizon) > self.finished[-1].score
        )


class Scoring(Search):
    """Finds the scores of given outputs. It walks their trie depth first, with the next few nodes as its draft.

    Its candidates are the tokens that `forced` gives, [tokens], and not some for each row.

    Attributes:
        trie: The outputs.
        log_probs: One for each of the trie's `tokens`, once it `is_done`.
    """

    def __init__(self, prompt: Prompt, trie: Trie, architecture: Architecture):
        super().__init__(prompt, SearchConfig(max_length=trie.longest), architecture)
        self.max_rows = self.rows_for(trie)
        self.log_probs = np.zeros(len(trie.tokens))
        self.trie = trie
        self._node = 0  # The one that its beam ends at.

    @classmethod
    def of(cls, example: Example, architecture: Architecture) -> Scoring:
        """The search that scores one example's target."""
        prompt = Prompt(example.inputs, example.prefix.tolist(), attribute=example.attribute)
        return cls(prompt, Trie([example.targets]), architecture)

    @staticmethod
    def rows_for(trie: Trie) -> int:
        """The rows of a step. Steps are of even size, since a small last one would cost almost as much as the rest."""
        return math.ceil(len(trie) / math.ceil(len(trie) / _SCORED_PER_STEP))

    @classmethod
    def slots_for(cls, prompt: Prompt, trie: Trie) -> int:
        """The most slots that its beam and its draft take together."""
        return len(prompt.prefix) + min(len(trie), trie.longest + cls.rows_for(trie))

    @property
    def max_positions(self) -> int:
        return self.slots_for(self.prompt, self.trie)

    @property
    def forced(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens to score in the next step: the row that each follows, and its id."""
        indices = self.trie.following(self._node, self._node + self.rows)
        return self.trie.nodes[indices] - self._node, self.trie.tokens[indices]

    def scores(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Each target's summed log-probability, in which each token has its weight, or 1."""
        return self.trie.totals(self.log_probs if weights is None else self.log_probs * weights)

    def propose(self, spare_rows: int) -> None:
        trie, first = self.trie, self._node
        nodes = range(first + 1, min(first + self.max_rows, len(trie)))
        self.draft = [trie.last_token(node) for node in nodes]
        has_branches = bool(nodes) and trie.depths[nodes[-1]] - trie.depths[first] < len(nodes)
        self.draft_positions = [self.output_start - 1 + trie.depths[node] for node in nodes] if has_branches else ()

    def advance(self, ids: np.ndarray, log_probs: np.ndarray) -> Sequence[int]:
        end = self._node + self.rows
        self.log_probs[self.trie.following(self._node, end)] = log_probs
        self._node, self.draft, self.draft_positions = end, (), ()
        if end == len(self.trie):
            self.beams = []
            return ()
        self.beams[0][self.output_start :] = self.trie.prefix(end)
        return (0,)


def advance_searches(searches: Sequence[Search], logits: Logits) -> list[Sequence[int]]:
    """Advances each search by its rows of `logits`. Returns, for each, the old beam that each new one continues."""
    ends = list(itertools.accumulate(search.rows for search in searches))
    rows = dict(zip(searches, map(slice, [0, *ends], ends)))
    ids, log_probs = logits.best_ids, logits.best_log_probs
    special = {s: own for s, own in rows.items() if isinstance(s, Sampling) or _needs_processing(s, ids, own.start)}
    if special:
        _replace_candidates(special, logits)
    forced = _forced_candidates({s: own.start for s, own in rows.items() if isinstance(s, Scoring)}, logits)
    return [search.advance(*forced.get(search, (ids[own], log_probs[own]))) for search, own in rows.items()]


def _forced_candidates(first_rows: dict[Scoring, int], logits: Logits) -> dict[Search, tuple[np.ndarray, np.ndarray]]:
    """The ids and log-probabilities of each search's forced tokens, fetched from the device together."""
    if not first_rows:
        return {}
    own_rows, own_ids = zip(*(search.forced for search in first_rows))
    rows = np.concatenate([own + first for own, first in zip(own_rows, first_rows.values())])
    log_probs = (logits.values[rows, np.concatenate(own_ids)] - logits.normalizers[rows]).cpu().numpy()
    return dict(
        zip(first_rows, zip(own_ids, np.split(log_probs, np.cumsum([len(ids) for ids in own_ids[:-1]], dtype=int))))
    )


def _needs_processing(search: Search, best_ids: np.ndarray, row: int) -> bool:
    """Whether its processors may change what it takes. `row` is its first in `best_ids`, [rows, candidates]."""
    processors = search.prompt.processors
    if processors and isinstance(search, GreedySearch):
        best = int(best_ids[row, 0])
        with _marking_failure(search):
            return not all(isinstance(each, TokenFilter) and each.allows(search.beams[0], best) for each in processors)
    return bool(processors)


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
            with _marking_failure(search):
                for processor in search.prompt.processors:
                    if not isinstance(changed := processor(beams, scores[own]), torch.Tensor):
                        raise UserError(
                            f"One of the logits_processors returned {changed!r:.60}. Return the new scores."
                        )
                    scores[own] = changed
        chosen = indices(processed)
        log_probs[chosen], ids[chosen] = (tensor.cpu().numpy() for tensor in top(scores[chosen], ids.shape[1]))
        for search in processed:
            with _marking_failure(search):
                _check_can_go_on(search, log_probs[rows[search], 0])

    by_options = collections.defaultdict(list)
    for search in rows:
        if isinstance(search, Sampling):
            by_options[search.options.temperature, search.options.keep_top_k, search.options.top_p].append(search)
    for alike in by_options.values():
        chosen = indices(alike)
        ids[chosen, 0] = draw(scores, chosen, np.concatenate([search.uniform() for search in alike]), alike[0].options)

    chosen = indices([search for search in rows if not isinstance(search, BeamSearch)])
    taken = logits.values[chosen, ids[chosen, 0].astype(np.int64)]
    log_probs[chosen, 0] = (taken - logits.normalizers[chosen]).cpu().numpy()


@contextlib.contextmanager
def _marking_failure(search: Search) -> Iterator[None]:
    try:
        yield
    except Exception:
        search.has_failed = True
        raise


def _check_can_go_on(search: Search, best_scores: np.ndarray) -> None:
    """Refuses to pick a token that was ruled out. Beam search needs only one beam that is open or finished."""
    is_open = best_scores > -math.inf
    if not (is_open.any() or search.finished if isinstance(search, BeamSearch) else is_open.all()):
        raise UserError(
            "The decoding options rule out every next token of an output. Loosen or leave out min_length, "
            "no_repeat_ngram_size or one of the logits_processors."
        )
