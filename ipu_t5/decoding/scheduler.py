"""The scheduler, which runs any number of searches on one decoder by continuous batching."""

from __future__ import annotations

import collections
import contextlib
from typing import Iterable, Iterator, Protocol, Sequence

import torch

from ipu_t5.core.errors import ONE_INPUT_IS_TOO_LARGE, UserError
from ipu_t5.core.logging import log
from ipu_t5.decoding.kv_cache.paged import Feed, KVCache, SlotTable, Step, pages_for
from ipu_t5.decoding.logits import Logits
from ipu_t5.decoding.search import Prompt, Search, advance_searches

# Searches wait until this share of the rows is free, since the encoder is faster on several inputs than on one.
_ADMITTED_SHARE = 1 / 8
_MIN_MEMORY_SHARE = 1 / 64  # Of a decoder's passes, after a GPU has run out of memory again and again.


class Decoder(Protocol):
    """A network that decodes on a paged KV cache.

    Attributes:
        cache: Its cache.
        cheap_rows: The rows up to which a step costs little more than one row does. Drafts fill those that are spare.
    """

    cache: KVCache
    cheap_rows: int

    def encode(self, prompts: Sequence[Prompt], tables: Sequence[SlotTable]) -> None:
        """Runs the encoder, stores each input's keys and values in its table's slots, and sets its conditions."""

    def step(self, step: Step, candidates: int) -> Logits:
        """Runs the decoder, stores the tokens' keys and values, and finds `candidates` for each of the outputs."""

    def limit_memory(self, share: float) -> None:
        """Keeps its passes to this share of their usual memory."""


class Scheduler:
    """Runs searches in the order that they come. One joins or leaves at any step, and waits for no other.

    A step has at most `max_rows`, unless one search needs more. When the cache is full, the newest search gives up its
    slots, and later computes them again. The cache must be large enough for any one search.

    If a GPU runs out of memory, it goes on with half the rows and half the memory for a pass, until it is next idle.
    """

    def __init__(self, decoder: Decoder, max_rows: int):
        self._decoder, self._cache, self.max_rows = decoder, decoder.cache, max_rows
        self._waiting: collections.deque[Search] = collections.deque()
        self._running: dict[Search, SlotTable] = {}  # Oldest first.
        self._row_limit, self._memory_share = max_rows, 1.0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def __contains__(self, search: Search) -> bool:
        return search in self._running or search in self._waiting

    def can_hold(self, search: Search) -> bool:
        """Whether the cache is large enough for this search alone."""
        return pages_for(len(search.prompt.inputs), search.options.beams, search.max_positions) <= self._cache.pages

    def add(self, search: Search) -> None:
        if not self.can_hold(search):
            raise ValueError("The KV cache is too small for this search.")
        if not self:
            self._lift_limits()
        self._waiting.append(search)

    def remove(self, search: Search) -> None:
        """Abandons a search that isn't done."""
        if search in self._running:
            self._cache.release(self._running.pop(search))
        else:
            self._waiting.remove(search)

    def run(self, searches: Iterable[Search]) -> Iterator[Search]:
        """Yields each search as it ends. It takes them from `searches` only as they are needed."""
        for search in searches:
            self.add(search)
            while len(self._waiting) > self.max_rows:
                yield from self.step()
        while self:
            yield from self.step()

    def step(self) -> list[Search]:
        """Admits what there is room for, and advances every running search. Returns those that have ended.

        If a search's processors raise, or it doesn't fit in memory even alone, it `has_failed` and none has advanced.
        The others can go on once it is removed.
        """
        while True:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):  # All work on the device comes before any advances.
                return self._step()
            self._halve_limits()  # Only out here has the traceback let go of the step's tensors.

    def _step(self) -> list[Search]:
        self._admit()
        if not self._running:
            return []
        rows = sum(len(search.beams) for search in self._running)
        spare_rows = (self._decoder.cheap_rows - rows) // len(self._running)
        for search in list(self._running):
            if search in self._running:
                search.propose(spare_rows)
                self._reserve(search)

        searches = list(self._running)
        step = Step.of([Feed(table, s.beams, s.draft, s.draft_positions) for s, table in self._running.items()])
        logits = self._decoder.step(step, max(search.candidates for search in searches))
        for search, parents in zip(searches, advance_searches(searches, logits)):
            if search.is_done:
                self.remove(search)
            else:
                self._running[search].continue_from(parents, len(search.beams[0]) - 1)
        return [search for search in searches if search.is_done]

    def _admit(self) -> None:
        if not self._waiting:
            return
        free_rows = self._row_limit - sum(search.max_rows for search in self._running)
        if self._running and free_rows < min(len(self._waiting), self._row_limit * _ADMITTED_SHARE):
            return
        # A page for each beam is left free, so that a search isn't admitted only to be put off again.
        spare_pages = sum(search.options.beams for search in self._running)
        admitted = []
        while self._waiting:
            search = self._waiting[0]
            length, beams, positions = len(search.prompt.inputs), search.options.beams, len(search.beams[0])
            spare_pages += beams
            free_rows -= search.max_rows
            has_room = free_rows >= 0 and pages_for(length, beams, positions) + spare_pages <= self._cache.free_pages
            if self._running and not has_room:
                break
            self._running[search] = self._cache.add(length, beams)
            self._cache.reserve(self._running[search], positions)
            admitted.append(self._waiting.popleft())
        if admitted:
            self._decoder.encode([search.prompt for search in admitted], [self._running[search] for search in admitted])

    def _reserve(self, search: Search) -> None:
        """Finds slots for a search's next tokens, by putting off newer searches, or at last this one."""
        table, positions = self._running[search], len(search.beams[0]) + len(search.draft)
        while search in self._running and not self._cache.reserve(table, positions):
            self._put_off_newest()

    def _put_off_newest(self) -> None:
        search, table = self._running.popitem()
        self._cache.release(table)
        search.draft = ()
        self._waiting.appendleft(search)

    def _halve_limits(self) -> None:
        """After a step ran out of memory, puts off all its searches, since their slots may be half written."""
        searches = list(self._running)
        for search in searches:
            self._put_off_newest()
            search.has_failed = False  # Memory may have run out in its processors, through no fault of theirs.
        if len(searches) > 1:
            log.warning(f"The GPU ran out of memory on {len(searches):,} inputs at once. Going on with half as many.")
        elif self._memory_share == _MIN_MEMORY_SHARE:
            searches[0].has_failed = True
            self._lift_limits()
            raise UserError(ONE_INPUT_IS_TOO_LARGE)
        self._row_limit = sum(search.max_rows for search in searches) // 2
        self._memory_share = max(self._memory_share / 2, _MIN_MEMORY_SHARE)
        self._decoder.limit_memory(self._memory_share)

    def _lift_limits(self) -> None:
        if self._memory_share < 1:
            self._row_limit, self._memory_share = self.max_rows, 1.0
            self._decoder.limit_memory(1.0)
