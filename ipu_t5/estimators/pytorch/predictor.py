"""Generation and scoring on one device, within its budget of memory."""

from __future__ import annotations

import contextlib
import heapq
from typing import Callable, Iterator, NamedTuple, Sequence, TypeVar

import numpy as np
import torch

from ipu_t5.core.batch import Example
from ipu_t5.core.errors import ONE_INPUT_IS_TOO_LARGE, UserError
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import setting
from ipu_t5.decoding.kv_cache.paged import KVCache, page_bytes, pages_for
from ipu_t5.decoding.native_decoder import NativeDecoder
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.packed_network import PackedNetwork
from ipu_t5.decoding.scheduler import Scheduler
from ipu_t5.decoding.search import FORCED_DRAFT, Hypothesis, Prompt, Scoring, Search, start_search
from ipu_t5.decoding.torch_decoder import TorchDecoder, power_of_two
from ipu_t5.decoding.trie import Trie
from ipu_t5.estimators.interface import OnProgress
from ipu_t5.estimators.pytorch.cuda_graphs import GraphRecorder
from ipu_t5.estimators.pytorch.inference_weights import (
    for_inference,
    keep_idle_decoder,
    limit_idle_memory,
    take_idle_decoder,
)
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.models.architecture import Architecture
from ipu_t5.models.costs import encoding_bytes, slices_within, training_bytes
from ipu_t5.models.losses import TokenLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import flat_features

Kind = TypeVar("Kind", bound=Search)
Result = TypeVar("Result")

_GB = 2**30
_MAX_SEARCH_BYTES = 8 * _GB  # The most that one input's KV cache may come to, unless the budget is larger.
_LOGIT_BYTES = 12  # A logit, and the copies that a search may make of it.
# The rows in a step. With more, a step is no more efficient, and its KV cache is larger.
_NATIVE_ROWS_PER_THREAD = 24
_MAX_ROWS = 512
_INT8_CACHE_BYTES_PER_THREAD = 48 * 2**20  # int8 is efficient from a few rows on, and is chosen to save memory too.


class _Batching(NamedTuple):
    """A `Scheduler`'s arguments."""

    decoder: NativeDecoder | TorchDecoder
    max_rows: int


class TorchPredictor:
    """The `Predictor` of a `TorchEstimator`."""

    def __init__(self, network: T5, placement: Placement):
        self._network = network
        self._placement = placement

    @property
    def architecture(self) -> Architecture:
        return self._network.architecture

    @property
    def device(self) -> torch.device:
        return self._placement.device

    def open_scheduler(self, pages: int) -> Scheduler:
        """A scheduler for searches that are yet to come, of at most `pages` each. Step it within `passes`."""
        with self._inference() as network:
            return Scheduler(*self._batching(network, [pages] * _MAX_ROWS, beams=1))

    def generate(
        self, prompts: Sequence[Prompt], options: SearchConfig, on_progress: OnProgress | None = None
    ) -> list[list[Hypothesis]]:
        architecture = self._network.architecture
        pages = self._checked_pages(prompts, options)
        with self._inference() as network:
            return self._search(
                self._batching(network, pages, options.beams, draft=FORCED_DRAFT if options.draft == "input" else 0),
                [len(prompt.inputs) for prompt in prompts],
                lambda index: start_search(prompts[index], options, architecture),
                lambda _, search: search.finished,
                on_progress,
            )

    def stream(self, prompt: Prompt, options: SearchConfig) -> Iterator[list[int]]:
        pages = self._checked_pages([prompt], options)
        search = start_search(prompt, options, self._network.architecture)
        with self._inference() as network:
            batching = self._batching(network, pages, beams=1)
        scheduler = Scheduler(*batching)
        scheduler.add(search)
        while scheduler:
            with self.passes():  # The caller's code runs between steps, and mustn't inherit it.
                scheduler.step()
            yield search.finished[0].tokens if search.is_done else search.beams[0][search.output_start :]
        self._keep(batching.decoder)
        limit_idle_memory(self._network, self._placement)

    def score(self, examples: Sequence[Example], on_progress: OnProgress | None = None) -> list[float]:
        with self._inference() as network:
            if isinstance(network, T5):
                return self._score_whole_targets(network, examples, on_progress)
            pages = [pages_for(len(example.inputs), 1, example.decoder_length) for example in examples]
            return self._search(
                self._batching(network, pages, beams=1),
                [len(example.inputs) for example in examples],
                lambda index: Scoring.of(examples[index], self._network.architecture),
                lambda index, search: search.scores(examples[index].weights).item(),
                on_progress,
            )

    def score_labels(
        self, prompts: Sequence[Prompt], labels: Trie, on_progress: OnProgress | None = None
    ) -> list[np.ndarray]:
        pages = [pages_for(len(prompt.inputs), 1, Scoring.slots_for(prompt, labels)) for prompt in prompts]
        with self._inference() as network:
            return self._search(
                self._batching(network, pages, beams=1),
                [len(prompt.inputs) for prompt in prompts],
                lambda index: Scoring(prompts[index], labels, self._network.architecture),
                lambda _, search: search.scores(),
                on_progress,
            )

    def embed(self, prompts: Sequence[Prompt], on_progress: OnProgress | None = None) -> np.ndarray:
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].inputs))
        means = np.empty((len(prompts), self.architecture.d_model), np.float32)
        with self._inference() as network:
            max_bytes = self._placement.within_free_memory().max_bytes // 4
            decoder = self._decoder(network, self._cache(0, 0), max_bytes)

            def embed(batch: slice) -> None:
                outputs = decoder.encoder_outputs([prompts[index] for index in order[batch]])
                means[order[batch]] = torch.stack([output.float().mean(0) for output in outputs]).cpu().numpy()

            costs = [encoding_bytes(self.architecture, len(prompts[index].inputs)) for index in order]
            _run_in_batches(embed, costs, max_bytes, on_progress)
        return means

    def _search(
        self,
        batching: _Batching,
        lengths: Sequence[int],
        start: Callable[[int], Kind],
        result: Callable[[int, Kind], Result],
        on_progress: OnProgress | None,
    ) -> list[Result]:
        """The `result` of `start(index)` for each input. The longest go first, so that few rows idle at the end."""
        started: dict[Search, tuple[int, Kind]] = {}

        def searches() -> Iterator[Search]:
            for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
                search = start(index)
                started[search] = index, search
                yield search

        results: dict[int, Result] = {}
        for index, ended in map(started.pop, Scheduler(*batching).run(searches())):
            results[index] = result(index, ended)
            if on_progress:
                on_progress(1)
        self._keep(batching.decoder)
        return [results[index] for index in range(len(lengths))]

    def _batching(self, network: T5 | PackedNetwork, pages: Sequence[int], beams: int, draft: int = 0) -> _Batching:
        """A decoder for searches that need at most so many `pages` each, and may add a `draft` even to a full step.

        Half of the budget is for the KV cache, a quarter for logits, and a quarter for a pass's activations.
        """
        architecture, idle = self._network.architecture, take_idle_decoder(self._network)
        budget = self._placement.within_free_memory(idle.cache.bytes if idle else 0).max_bytes
        rows = min(_MAX_ROWS, budget // 4 // (_LOGIT_BYTES * architecture.vocab_size * (1 + draft)))
        cache_bytes = budget // 2
        if isinstance(network, PackedNetwork):
            rows = min(rows, _NATIVE_ROWS_PER_THREAD * torch.get_num_threads())
            if network.is_int8:
                cache_bytes = min(cache_bytes, _INT8_CACHE_BYTES_PER_THREAD * torch.get_num_threads())
        useful = sum(count + beams for count in heapq.nlargest(max(1, rows // beams), pages))
        affordable, least = cache_bytes // page_bytes(architecture, self._cache_dtype), max(pages, default=0)
        if idle and idle.cache.pages >= max(min(useful, affordable), least):
            idle.cache.clear()
            idle.limit_memory(1.0)
            idle.max_bytes = budget // 4
            return _Batching(idle, rows)
        del idle  # Frees its cache first.
        if self._placement.is_gpu:  # So that few later calls need a larger cache, and with it new graphs.
            useful = power_of_two(useful)
        cache = self._cache(max(min(useful, affordable), least), least)
        return _Batching(self._decoder(network, cache, budget // 4), rows)

    def _cache(self, pages: int, least: int) -> KVCache:
        """A KV cache of so many `pages`, or if the device has no room for that, of fewer, down to the `least`."""
        while True:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                return KVCache(self.architecture, pages, self._cache_dtype, self._placement.device)
            if pages == least:
                raise UserError(ONE_INPUT_IS_TOO_LARGE)
            pages = max(pages // 2, least)

    def _decoder(self, network: T5 | PackedNetwork, cache: KVCache, max_bytes: int) -> NativeDecoder | TorchDecoder:
        if isinstance(network, PackedNetwork):
            return NativeDecoder(network, cache)
        return TorchDecoder(network, cache, max_bytes, GraphRecorder(self.device) if self._placement.is_gpu else None)

    def _keep(self, decoder: NativeDecoder | TorchDecoder) -> None:
        """On a GPU, leaves a decoder that has finished to the next call, which then has no graphs to record."""
        if self._placement.is_gpu and isinstance(decoder, TorchDecoder):
            keep_idle_decoder(self._network, decoder)

    @property
    def _cache_dtype(self) -> torch.dtype:
        return self._placement.dtype if self._placement.is_gpu else torch.float32

    def _checked_pages(self, prompts: Sequence[Prompt], options: SearchConfig) -> list[int]:
        """The most pages that each prompt's search may need. It refuses one that is past the limit."""
        pages = [pages_for(len(p.inputs), options.beams, len(p.prefix) + options.max_length) for p in prompts]
        needed = max(pages, default=0) * page_bytes(self._network.architecture, self._cache_dtype)
        if needed > (limit := max(self._placement.max_bytes, _MAX_SEARCH_BYTES)):
            beams = setting("beam_size" if options.beam_size > 1 else "n_best", options.beams)
            raise UserError(
                f"With {beams} and {setting('max_length', options.max_length)}, one input may need a KV cache of "
                f"{needed / _GB:,.0f} GB, and the limit is {limit / _GB:,.0f} GB. "
                "Lower either, or raise the estimator's memory_gb to that."
            )
        return pages

    def _score_whole_targets(
        self, network: T5, examples: Sequence[Example], on_progress: OnProgress | None
    ) -> list[float]:
        """Scores by training's forward pass, which is PyTorch's fastest way."""
        lengths = [(len(example.inputs), example.decoder_length) for example in examples]
        order = sorted(range(len(examples)), key=lengths.__getitem__)
        costs = [training_bytes(network.architecture, *lengths[index], flat=True) for index in order]
        results: dict[int, float] = {}
        max_bytes = self._placement.within_free_memory().max_bytes

        def score(batch: slice) -> None:
            indices = order[batch]
            # The costs count every layer's activations, and only one's are held. That leaves half for the logits.
            loss = TokenLoss(network, max_logits=max_bytes // 2 // _LOGIT_BYTES)
            features = flat_features([examples[index] for index in indices], network.architecture)
            losses = loss(**self._placement.to_device(features)).cpu()
            for index, token_losses in zip(indices, losses.split([lengths[index][1] for index in indices])):
                results[index] = -float(token_losses.sum())

        _run_in_batches(score, costs, max_bytes, on_progress)
        return [results[index] for index in range(len(examples))]

    @contextlib.contextmanager
    def _inference(self) -> Iterator[T5 | PackedNetwork]:
        """The context for inference, which yields the network to run."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._placement.exclusive())
            network = for_inference(self._network, self._placement)
            stack.callback(limit_idle_memory, self._network, self._placement)
            if isinstance(network, T5):
                stack.enter_context(self._placement.tuned_allocator())
            stack.enter_context(self.passes())
            yield network

    @contextlib.contextmanager
    def passes(self) -> Iterator[None]:
        """The context for passes through that network."""
        with self._placement.exclusive(), self._placement.autocast(), torch.inference_mode():
            yield


def _run_in_batches(
    run: Callable[[slice], None], costs: Sequence[int], max_bytes: int, on_progress: OnProgress | None
) -> None:
    """Runs slices of items whose `costs` come to `max_bytes` at most, and to half as much whenever memory runs out."""
    done = 0
    while done < len(costs):
        start = done
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            for batch in slices_within(costs[start:], max_bytes):
                run(slice(done, start + batch.stop))
                done = start + batch.stop
                if on_progress:
                    on_progress(batch.stop - batch.start)
            return
        count = batch.stop - batch.start
        if count == 1:
            raise UserError(ONE_INPUT_IS_TOO_LARGE)
        log.warning(f"The GPU ran out of memory on {count:,} inputs at once. Going on with half as many.")
        max_bytes = sum(costs[done : done + count]) // 2
