"""Continuous batching across requests. Each has a `RequestPredictor`, whose searches join a shared `Batcher`."""

from __future__ import annotations

import collections
import functools
import queue
import threading
from concurrent.futures import CancelledError
from typing import Callable, Iterator, NamedTuple, Sequence, Union

import numpy as np

from ipu_t5.core.batch import Example
from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import setting
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Hypothesis, Prompt, Scoring, Search, start_search
from ipu_t5.decoding.trie import Trie
from ipu_t5.estimators.interface import OnProgress
from ipu_t5.estimators.pytorch.predictor import TorchPredictor
from ipu_t5.models.costs import slices_within

# A call with more of any of these is a large one.
_SMALL_TOKENS = 512  # To encode or to score.
_SMALL_ROWS = 16
_SMALL_OUTPUT_TOKENS = 8192  # If every row ran to its cap.
_TOKENS_PER_STEP = 2048  # Of new inputs, since running searches wait while the encoder works.
_IDLE_SECONDS = 1.0


class EncoderPass(NamedTuple):
    """Work that needs no search, and runs between two steps."""

    tokens: int
    run: Callable[[], object]


Work = Union[Search, EncoderPass]


class Progress(NamedTuple):
    """The state of one of a call's searches or passes, after a step."""

    place: int
    tokens: list[int] | None  # The output so far, or None once it is done.


class _Event(NamedTuple):
    """`Progress` with no copy of the tokens, which would pile up behind a slow reader. A lone beam only grows."""

    place: int
    beam: list[int] | None = None
    output: slice = slice(0)


class Call:
    """One call's searches or passes. A `Batcher` runs them, and the request's thread iterates over their `Progress`.

    Attributes:
        unwanted: The places of those that needn't go on. Any thread may add to it.
    """

    def __init__(self, work: Sequence[Work], follows_steps: bool = False):
        self.work, self._follows_steps = work, follows_steps
        self.waiting = collections.deque(sorted(range(len(work)), key=lambda place: -_input_length(work[place])))
        self.unwanted: set[int] = set()
        self._events: queue.SimpleQueue[_Event | None] = queue.SimpleQueue()
        self._error: BaseException | None = None

    def __iter__(self) -> Iterator[Progress]:
        """Yields until each is done or unwanted."""
        while len(self.unwanted) < len(self.work) and (event := self._events.get()):
            if event.place not in self.unwanted:
                if event.beam is None:
                    self.unwanted.add(event.place)
                yield Progress(event.place, event.beam and event.beam[event.output])
        if self._error:
            raise self._error

    def report_end(self, place: int) -> None:
        self._events.put(_Event(place))

    def report_step(self, place: int, search: Search) -> None:
        beam = search.beams[0]
        if self._follows_steps and len(beam) > search.output_start:
            self._events.put(_Event(place, beam, slice(search.output_start, len(beam))))

    def fail(self, error: BaseException) -> None:
        """Ends all of its work, and has its reader raise `error`."""
        self._error = self._error or error
        self.unwanted.update(range(len(self.work)))
        self._events.put(None)


class Batcher:
    """A scheduler that calls join at any step. They take turns for its free rows, so none waits for all of another.

    A `resident` one works in whichever thread calls `run`. Any other has a thread of its own, only while it has work.
    """

    def __init__(self, predictor: TorchPredictor, pages: int, resident: bool):
        self._predictor, self._resident = predictor, resident
        self._scheduler = predictor.open_scheduler(pages)
        self._changed = threading.Condition()  # It guards the next three.
        self._calls: collections.deque[Call] = collections.deque()  # Those with work that hasn't begun.
        self._has_thread, self._is_closed = resident, False
        self._searches: dict[Search, tuple[Call, int]] = {}  # Those in the scheduler, each with its place in its call.

    @property
    def searches(self) -> int:
        """How many are in its scheduler."""
        return len(self._searches)

    def submit(self, call: Call) -> None:
        if not all(self._scheduler.can_hold(each) for each in call.work if isinstance(each, Search)):
            raise UserError(
                "One input's search wouldn't fit the server's KV cache. Shorten the input, or lower "
                f"{setting('max_length')} or {setting('beam_size')}."
            )
        with self._changed:
            self._calls.append(call)
            self._changed.notify()
            if not self._has_thread:
                threading.Thread(target=self.run, name="ipu_t5 batcher").start()
                self._has_thread = True

    def run(self) -> None:
        """Makes steps until it is closed, or unless it is resident, until it has been idle for a while."""
        while self._wait_for_work():
            with self._predictor.passes():
                while (self._calls or self._searches) and not self._is_closed:
                    self._admit()
                    self._step()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _wait_for_work(self) -> bool:
        with self._changed:
            timeout = None if self._resident else _IDLE_SECONDS
            has_work = self._changed.wait_for(lambda: self._calls or self._is_closed, timeout)
            self._has_thread = bool(has_work)
            return bool(has_work) and not self._is_closed

    def _admit(self) -> None:
        for search, (call, place) in list(self._searches.items()):
            if place in call.unwanted:
                self._remove(search)
        tokens = 0
        while self._calls and tokens < _TOKENS_PER_STEP and len(self._scheduler) < self._scheduler.max_rows:
            call, place = self._next_in_turn()
            if place in call.unwanted:
                continue
            work = call.work[place]
            tokens += _input_length(work)
            if isinstance(work, Search):
                self._scheduler.add(work)
                self._searches[work] = call, place
                continue
            try:
                work.run()
                call.report_end(place)
            except BaseException as error:
                call.fail(error)

    def _next_in_turn(self) -> tuple[Call, int]:
        with self._changed:
            call = self._calls.popleft()
            if len(call.waiting) > 1:
                self._calls.append(call)
            return call, call.waiting.popleft()

    def _step(self) -> None:
        try:
            ended = self._scheduler.step()
        except BaseException as error:  # A panic in a Rust library isn't an `Exception`.
            for search in [search for search in self._searches if search.has_failed] or list(self._searches):
                self._remove(search).fail(error)
            return
        for search in ended:
            call, place = self._searches.pop(search)
            call.report_end(place)
        for search, (call, place) in self._searches.items():
            call.report_step(place, search)

    def _remove(self, search: Search) -> Call:
        if search in self._scheduler:
            self._scheduler.remove(search)
        return self._searches.pop(search)[0]


class Batchers:
    """A model's batchers, whose caches hold a search of so many `pages`.

    On a CPU, a long input takes seconds to encode, and a full step ten times as long as a lone row. So large calls
    have a batcher of their own, which shares the processor with that of the `small` ones.

    OpenMP's threads stop spinning between products once a process has more of them than cores, which slows every step.
    So the thread that loaded the model, which has a team of them already, should be the one that runs `small`.
    """

    def __init__(self, predictor: TorchPredictor, pages: int):
        self.predictor = predictor
        self.small = Batcher(predictor, pages, resident=True)
        self.large = Batcher(predictor, pages, resident=False) if predictor.device.type == "cpu" else self.small

    @property
    def searches(self) -> int:
        return sum(batcher.searches for batcher in {self.small, self.large})

    def submit(self, call: Call) -> None:
        (self.small if _is_small(call.work) else self.large).submit(call)

    def close(self) -> None:
        self.small.close()
        self.large.close()


class RequestPredictor:
    """The `Predictor` of one request. Its methods block that request's thread, and any other may `cancel` them."""

    def __init__(self, batchers: Batchers):
        self._batchers, self._architecture = batchers, batchers.predictor.architecture
        self.device = batchers.predictor.device
        self._lock = threading.Lock()
        self._call: Call | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        """Frees the request's rows at the next step. Its thread gets a `CancelledError`."""
        with self._lock:
            self._is_cancelled = True
            if self._call:
                self._call.fail(CancelledError())

    def searches(self, prompts: Sequence[Prompt], options: SearchConfig) -> list[Search]:
        return [start_search(prompt, options, self._architecture) for prompt in prompts]

    def submit(self, work: Sequence[Work], follows_steps: bool = False) -> Call:
        with self._lock:
            if self._is_cancelled:
                raise CancelledError
            self._call = Call(work, follows_steps)
            if work:
                self._batchers.submit(self._call)
            return self._call

    def generate(
        self, prompts: Sequence[Prompt], options: SearchConfig, on_progress: OnProgress | None = None
    ) -> list[list[Hypothesis]]:
        self._run(searches := self.searches(prompts, options))
        return [search.finished for search in searches]

    def stream(self, prompt: Prompt, options: SearchConfig) -> Iterator[list[int]]:
        (search,) = self.searches([prompt], options)
        return (tokens or search.finished[0].tokens for _, tokens in self.submit([search], follows_steps=True))

    def score(self, examples: Sequence[Example], on_progress: OnProgress | None = None) -> list[float]:
        self._run(searches := [Scoring.of(example, self._architecture) for example in examples])
        return [search.scores(example.weights).item() for search, example in zip(searches, examples)]

    def score_labels(
        self, prompts: Sequence[Prompt], labels: Trie, on_progress: OnProgress | None = None
    ) -> list[np.ndarray]:
        self._run(searches := [Scoring(prompt, labels, self._architecture) for prompt in prompts])
        return [search.scores() for search in searches]

    def embed(self, prompts: Sequence[Prompt], on_progress: OnProgress | None = None) -> np.ndarray:
        means = np.empty((len(prompts), self._architecture.d_model), np.float32)

        def encode(batch: slice) -> None:
            means[batch] = self._batchers.predictor.embed(prompts[batch])

        lengths = [len(prompt.inputs) for prompt in prompts]
        batches = slices_within(lengths, _TOKENS_PER_STEP)
        self._run([EncoderPass(sum(lengths[batch]), functools.partial(encode, batch)) for batch in batches])
        return means

    def _run(self, work: Sequence[Work]) -> None:
        collections.deque(self.submit(work), maxlen=0)


def _is_small(work: Sequence[Work]) -> bool:
    options = [each.options for each in work if isinstance(each, Search)]
    scored = sum(len(each.trie) for each in work if isinstance(each, Scoring))
    return (
        sum(map(_input_length, work)) + scored <= _SMALL_TOKENS
        and sum(each.beams for each in options) <= _SMALL_ROWS
        and sum(each.beams * each.max_length for each in options) <= _SMALL_OUTPUT_TOKENS
    )


def _input_length(work: Work) -> int:
    return len(work.prompt.inputs) if isinstance(work, Search) else work.tokens
